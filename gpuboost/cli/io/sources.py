"""Detect the format of an input path, and open the corresponding ``DataSource``."""

import re
import shutil
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from gpuboost.cli.io.base_source import DataSource, translate_read_errors
from gpuboost.cli.io.parquet_source import ParquetSource
from gpuboost.cli.io.text_source import TextSource
from gpuboost.cli.messages import format_count, print_diagnostic
from gpuboost.cli.options import FileOptions

PARQUET_SUFFIXES = (".parquet", ".pq")
_UNSUPPORTED_SUFFIXES = (".xlsx", ".xls", ".ods", ".zip", ".xz", ".json", ".jsonl", ".feather")
# The control byte distinguishes a Parquet file from a CSV header that starts with "PAR1".
_PARQUET_SIGNATURE = re.compile(rb"PAR1[\x00-\x08\x0e-\x1f]")
# A scheme has at least two characters, which excludes a Windows drive letter.
_URL_SCHEME = re.compile(r"\w\w+:/")


@contextmanager
def _open_seekable_path(path: Path) -> Iterator[Path]:
    """Yield ``path`` or, if it is a pipe, which can be read only once, a temporary copy."""
    if path.is_dir() or path.is_file():
        yield path
        return
    with open(path, "rb") as pipe, TemporaryDirectory(prefix="gpuboost-") as temporary_directory:
        copy_path = Path(temporary_directory, "input")
        with open(copy_path, "wb") as copy_file:
            shutil.copyfileobj(pipe, copy_file)
        yield copy_path


def _has_parquet_signature(path: Path) -> bool:
    with open(path, "rb") as file:
        return _PARQUET_SIGNATURE.match(file.read(5)) is not None


def _create_source(
    path: Path, file_options: FileOptions, seekable_path: Path, expected_names: Collection[str]
) -> DataSource:
    """Return a Parquet or text source, depending on the suffix and first bytes of the input."""
    suffix = path.suffix.lower()
    if suffix in _UNSUPPORTED_SUFFIXES and not path.is_dir():
        raise ValueError(f"{suffix} files are not supported; save the data as CSV, TSV or Parquet")
    if path.is_dir() or suffix in PARQUET_SUFFIXES or _has_parquet_signature(seekable_path):
        return ParquetSource(path, file_options, seekable_path)
    source = TextSource(path, file_options, seekable_path, expected_names)
    if source.n_title_lines and set(expected_names) <= set(source.column_names):
        print_diagnostic(
            f"{path}: skipped {format_count(source.n_title_lines, 'line')} before the "
            "header; --skip sets the line count"
        )
    return source


def _check_unique_column_names(source: DataSource) -> None:
    for name, count in Counter(source.column_names).items():
        if count > 1:
            raise ValueError(
                f"{source.path} has more than one column named {name!r}. If it has no header, "
                "pass --no-header; to rename columns, pass --skip 1 --names a,b,..."
            )


@contextmanager
def open_source(
    path: Path, file_options: FileOptions, expected_names: Collection[str] = ()
) -> Iterator[DataSource]:
    """Open a text file, a Parquet file or a Parquet directory for the duration of the context.

    ``expected_names`` are column names that help to locate the header of a text file.
    """
    if _URL_SCHEME.match(str(path)) and not path.exists():
        raise ValueError(f"{path}: URLs are not supported; download the file first")
    with _open_seekable_path(path) as seekable_path:
        with translate_read_errors(path, file_options):
            source = _create_source(path, file_options, seekable_path, expected_names)
        _check_unique_column_names(source)
        yield source
