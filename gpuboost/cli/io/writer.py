"""Write Arrow batches to stdout, or atomically to a CSV, TSV or Parquet file."""

import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import IO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from gpuboost.cli.io.reader import is_text_type
from gpuboost.cli.io.sources import PARQUET_SUFFIXES
from gpuboost.cli.io.text_source import COMPRESSION_BY_SUFFIX
from gpuboost.cli.io.value_parsers import match_full_pattern
from gpuboost.serialization.files import replace_file_atomically

BatchWriter = Callable[[pa.RecordBatch], None]

_DELIMITER_BY_SUFFIX = {".csv": ",", ".tsv": "\t", ".txt": ",", "": ","}
_FORMULA_PREFIX_PATTERN = r"^(\s*[-+=@]|[\t\r])"
_SIGNED_NUMBER_PATTERN = r"\s*[-+](\d[\d.,]*|[.,]\d+)(e[-+]?\d+)?\s*"
_SPECIAL_CHARACTER_PATTERN = '[",;\t\r\n]'


def check_output_path(path: Path, input_paths: Iterable[Path | None]) -> None:
    """Raise ``ValueError`` if ``path`` is not writable, or if writing it would modify an input."""
    if path.exists() and not path.is_file():
        raise ValueError(f"--output {path} is not a regular file")
    for input_path in input_paths:
        if input_path is None:
            continue
        if path.exists() and input_path.exists() and path.samefile(input_path):
            raise ValueError(f"--output {path} is also an input")
        if input_path.is_dir() and path.resolve().is_relative_to(input_path.resolve()):
            raise ValueError(f"--output {path} is inside the input directory {input_path}")
    try:
        tempfile.TemporaryFile(dir=path.resolve().parent).close()
        if path.exists():
            path.open("r+b").close()
    except OSError as error:
        raise ValueError(f"--output {path} cannot be written: {error.strerror}") from None


def get_output_format(path: Path) -> tuple[str | None, str | None]:
    """Return the delimiter (None for Parquet) and the compression codec for ``path``."""
    suffix = path.suffix.lower()
    if suffix in PARQUET_SUFFIXES:
        return None, None
    compression = COMPRESSION_BY_SUFFIX.get(suffix)
    if compression:
        suffix = Path(path.stem).suffix.lower()
    if suffix not in _DELIMITER_BY_SUFFIX:
        raise ValueError(f"--output {path} must end in .csv, .tsv, .csv.gz or .parquet")
    return _DELIMITER_BY_SUFFIX[suffix], compression


def _escape_formulas(strings: pa.Array) -> pa.Array:
    """Prefix an apostrophe to values that a spreadsheet would evaluate, except signed numbers."""
    has_formula_prefix = pc.match_substring_regex(strings, _FORMULA_PREFIX_PATTERN)
    is_signed_number = match_full_pattern(strings, _SIGNED_NUMBER_PATTERN)
    is_formula = pc.and_not(has_formula_prefix, is_signed_number)
    return pc.if_else(is_formula, pc.binary_join_element_wise("'", strings, ""), strings)


def _quote_fields(strings: pa.Array) -> pa.Array:
    """Apply CSV quoting to values that contain a quote, a delimiter or a line break."""
    escaped_strings = pc.replace_substring(strings, '"', '""')
    quoted_strings = pc.binary_join_element_wise('"', escaped_strings, '"', "")
    requires_quotes = pc.match_substring_regex(strings, _SPECIAL_CHARACTER_PATTERN)
    return pc.if_else(requires_quotes, quoted_strings, strings)


def _format_offset_timestamps(timestamps: pa.Array) -> pa.Array:
    """Format timestamps whose time zone is an offset such as "+01:00", which Arrow 19 cannot."""
    offset = timestamps.type.tz.replace(":", "")
    duration = pa.scalar(datetime.strptime(offset, "%z").utcoffset(), pa.duration("s"))
    local_times = pc.add(timestamps.cast(pa.timestamp(timestamps.type.unit)), duration)
    return pc.binary_join_element_wise(local_times.cast(pa.string()), offset, "").fill_null("")


def _format_fields(values: pa.Array) -> pa.Array:
    """Convert a column to CSV fields. A null becomes an empty field."""
    if pa.types.is_duration(values.type):  # Arrow's cast would write an integer with no unit
        return pa.array(
            ["" if value is None else str(value).replace(",", "") for value in values.to_pylist()]
        )
    if pa.types.is_timestamp(values.type) and (values.type.tz or "").startswith(("+", "-")):
        return _format_offset_timestamps(values)
    if pa.types.is_nested(values.type):
        values = pa.array(["" if value is None else str(value) for value in values.to_pylist()])
    strings = values.cast(pa.string()).fill_null("")
    if is_text_type(values.type) or not pa.types.is_primitive(values.type):
        return _quote_fields(_escape_formulas(strings))
    return strings


def _create_text_writer(file: IO[bytes], schema: pa.Schema, delimiter: str) -> BatchWriter:
    """Write the header line to ``file``, and return a function that appends a batch."""

    def write_lines(lines: list[str]) -> None:
        file.write("\n".join([*lines, ""]).encode())

    def write_batch(batch: pa.RecordBatch) -> None:
        formatted_columns = [_format_fields(column) for column in batch.columns]
        write_lines(pc.binary_join_element_wise(*formatted_columns, delimiter).to_pylist())

    header_fields = _format_fields(pa.array(schema.names)).to_pylist()
    write_lines([delimiter.join(header_fields)])
    return write_batch


@contextmanager
def open_batch_writer(path: Path | None, schema: pa.Schema) -> Iterator[BatchWriter]:
    """Yield a function that writes a batch to ``path``, or to stdout as CSV if ``path`` is None.

    The batches go to a temporary file, which replaces ``path`` only if the context exits normally.
    """
    if path is None:
        yield _create_text_writer(sys.stdout.buffer, schema, ",")
        return
    delimiter, compression = get_output_format(path)
    with (
        replace_file_atomically(path) as temporary_path,
        pa.output_stream(str(temporary_path), compression) as file,
    ):
        if delimiter:
            yield _create_text_writer(file, schema, delimiter)
        else:
            with pq.ParquetWriter(file, schema) as parquet_writer:
                yield parquet_writer.write_batch
