"""The base class of input sources, and the resolution of column names against a source."""

import csv
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa

from gpuboost.cli.messages import format_list
from gpuboost.cli.options import FileOptions
from gpuboost.parameters.validation import format_name_suggestion

_VALUES_PER_BATCH = 1 << 20
_MIN_ROWS_PER_BATCH = 256
_MAX_ROWS_PER_BATCH = 1 << 16


def split_name_list(text: str) -> list[str]:
    """Split a comma-separated list of names, each of which may be quoted as in CSV."""
    fields = next(csv.reader([text], skipinitialspace=True), [])
    return [field.strip() for field in fields]


@contextmanager
def translate_read_errors(path: Path, file_options: FileOptions) -> Iterator[None]:
    """Convert an I/O, decoding or syntax error to a ``ValueError`` that names ``path``."""
    try:
        yield
    except UnicodeError:
        raise ValueError(
            f"{path} is not {file_options.encoding} text. Specify its encoding, "
            "such as --encoding cp1252 or --encoding utf-16."
        ) from None
    except (ValueError, OSError) as error:
        raise ValueError(f"Cannot read {path}: {error}") from None


class DataSource(ABC):
    """An input that yields Arrow batches of raw values: strings for CSV, stored types for Parquet.

    Attributes
    ----------
    path : Path
        The input file or directory.
    file_options : FileOptions
        The parsing options.
    schema : pyarrow.Schema
        The names and raw types of all columns.
    unnamed_columns : list of str
        The generated names of the columns that have no name, such as a data frame's index.
    delimiter : str or None
        The field delimiter of a text file. None for Parquet.
    """

    def __init__(
        self,
        path: Path,
        file_options: FileOptions,
        schema: pa.Schema,
        unnamed_columns: list[str],
        delimiter: str | None = None,
    ) -> None:
        self.path = path
        self.file_options = file_options
        self.schema = schema
        self.unnamed_columns = unnamed_columns
        self.delimiter = delimiter

    @property
    def column_names(self) -> list[str]:
        return self.schema.names

    @property
    def rows_per_batch(self) -> int:
        n_rows = _VALUES_PER_BATCH // len(self.schema)
        return max(_MIN_ROWS_PER_BATCH, min(_MAX_ROWS_PER_BATCH, n_rows))

    @abstractmethod
    def iter_batches(self, column_names: Sequence[str]) -> Iterator[pa.RecordBatch]:
        """Yield all rows in order. A batch includes ``column_names``, and may include others."""

    def check_columns_exist(self, names: Sequence[str]) -> None:
        """Raise ``ValueError``, with a hint at the likely cause, if any of ``names`` is missing."""
        available_names = set(self.column_names)
        missing_names = [name for name in names if name not in available_names]
        if not missing_names:
            return
        first_missing_name = missing_names[0]
        case_variants = [
            name for name in self.column_names if name.lower() == first_missing_name.lower()
        ]
        if case_variants:
            hint = f" Column names are case-sensitive: the file has {case_variants[0]!r}."
            if self.delimiter:
                hint += " To rename columns, pass --skip 1 --names a,b,..."
        else:
            hint = format_name_suggestion(first_missing_name, available_names)
            if not hint:
                hint = f" Its columns are {format_list(self.column_names)}."
            if self.delimiter and len(missing_names) == len(names):
                hint += " If the header was misread, see --no-header, --skip and --delimiter."
        quoted_names = [repr(name) for name in missing_names]
        raise ValueError(f"{self.path} has no column {format_list(quoted_names)}.{hint}")

    def resolve_column_names(self, option_values: Sequence[str] | None) -> list[str]:
        """Return the distinct columns that a repeatable option names, and check that they exist.

        Each of ``option_values`` is an exact column name or else a comma-separated list of names.
        """
        names = []
        for option_value in option_values or ():
            if option_value in self.column_names:
                names.append(option_value)
            else:
                names.extend(split_name_list(option_value))
        self.check_columns_exist(names)
        return list(dict.fromkeys(names))
