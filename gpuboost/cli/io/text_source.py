"""The input source for delimited text files."""

import io
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import IO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from gpuboost.cli.io.base_source import DataSource, split_name_list, translate_read_errors
from gpuboost.cli.io.dialect import detect_header
from gpuboost.cli.io.record_blocks import LineError, RecordBlock, RecordBlockReader
from gpuboost.cli.options import FileOptions

COMPRESSION_BY_SUFFIX = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}

_CHARACTERS_PER_BLOCK = 1 << 23
_UNIT_SEPARATOR = "\x1f"  # replaces a non-ASCII delimiter, which Arrow does not support


def _handle_invalid_row(row: pyarrow.csv.InvalidRow) -> str:
    """Skip a line of whitespace. Any other row with the wrong field count is an error."""
    return "skip" if row.actual_columns == 1 and row.text.isspace() else "error"


def _check_field_counts(block: RecordBlock, n_columns: int) -> None:
    """Raise ``LineError`` for the first non-blank record without ``n_columns`` fields."""
    for record in block.iter_records():
        n_fields = len(record.fields)
        if n_fields != n_columns and record.fields not in ([], [""]):
            raise LineError(
                record.start_line,
                f"expected {n_columns} fields delimited by {block.delimiter!r}, but found "
                f"{n_fields}. Correct the line, or see --delimiter, --skip and --no-quoting.",
            )


def _parse_block(block: RecordBlock, schema: pa.Schema) -> pa.Table:
    """Return the records of ``block`` as strings, with null for an empty field."""
    delimiter = block.delimiter if block.delimiter.isascii() else _UNIT_SEPARATOR
    # Arrow removes one byte-order mark, so adding one preserves the first field.
    data = block.text.replace(block.delimiter, delimiter).encode("utf-8-sig")
    try:
        table = pyarrow.csv.open_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(
                column_names=schema.names, block_size=len(data), use_threads=False
            ),
            pyarrow.csv.ParseOptions(
                delimiter=delimiter,
                newlines_in_values=True,
                ignore_empty_lines=len(schema) > 1,
                invalid_row_handler=_handle_invalid_row,
            ),
            pyarrow.csv.ConvertOptions(
                column_types=schema, null_values=[""], strings_can_be_null=True
            ),
        ).read_all()
    except pa.ArrowInvalid:
        _check_field_counts(block, len(schema))
        raise
    if delimiter == block.delimiter:
        return table
    columns = [pc.replace_substring(column, delimiter, block.delimiter) for column in table.columns]
    return pa.table(columns, schema=schema)


class TextSource(DataSource):
    """A delimited text file. All columns are strings.

    Each pass decompresses and decodes ``seekable_path``, which is ``path`` or, for a pipe, a copy.

    Attributes
    ----------
    n_title_lines : int
        The number of lines before the header, if header detection skipped any that is not blank.
    """

    def __init__(
        self,
        path: Path,
        file_options: FileOptions,
        seekable_path: Path,
        expected_names: Collection[str],
    ) -> None:
        self.path = path
        self.file_options = file_options
        self._seekable_path = seekable_path
        self._file_version = self._get_file_version()
        self._has_byte_order_mark = False
        with self._open_text() as stream:
            first_line = stream.readline()
        if "\0" in first_line:  # such as UTF-16 without a byte-order mark, decoded as UTF-8
            raise UnicodeError
        self._has_byte_order_mark = first_line.startswith("\ufeff")
        header = detect_header(self._open_text, file_options, expected_names)
        self._delimiter = header.delimiter
        self.n_title_lines = 0

        n_columns = len(header.fields)
        default_names = [f"column{index + 1}" for index in range(n_columns)]
        self._n_lines_before_data = file_options.skip or 0
        if file_options.has_header_row:
            header_names = header.fields
            self._n_lines_before_data = header.end_line
            if file_options.skip is None and self._has_text_before(header.start_line):
                self.n_title_lines = header.start_line
        elif file_options.names:
            header_names = split_name_list(file_options.names)
            if len(header_names) != n_columns:
                raise ValueError(
                    f"--names lists {len(header_names)} columns, but the file has {n_columns}"
                )
        else:
            header_names = default_names

        schema_fields = []
        unnamed_columns = []
        for header_name, default_name in zip(header_names, default_names, strict=True):
            schema_fields.append((header_name or default_name, pa.string()))
            if not header_name:
                unnamed_columns.append(default_name)
        schema = pa.schema(schema_fields)
        super().__init__(path, file_options, schema, unnamed_columns, header.delimiter)

    def _has_text_before(self, line_index: int) -> bool:
        with self._open_text() as stream:
            lines = islice(stream, line_index)
            return any(line.replace(self._delimiter, "").strip() for line in lines)

    def _get_file_version(self) -> tuple[int, int]:
        status = self._seekable_path.stat()
        return status.st_size, status.st_mtime_ns

    @contextmanager
    def _open_text(self) -> Iterator[IO[str]]:
        """Open the decoded text at its start, without newline translation."""
        encoding = self.file_options.encoding
        compression = COMPRESSION_BY_SUFFIX.get(self.path.suffix.lower())
        with open(self._seekable_path, "rb") as file:
            file.seek(0)  # on macOS, every handle of /dev/stdin shares one offset
            byte_stream = pa.CompressedInputStream(file, compression) if compression else file
            with io.TextIOWrapper(byte_stream, encoding, newline="") as stream:
                if self._has_byte_order_mark:
                    stream.read(1)
                yield stream

    def iter_batches(self, column_names: Sequence[str]) -> Iterator[pa.RecordBatch]:
        with translate_read_errors(self.path, self.file_options), self._open_text() as stream:
            block_reader = RecordBlockReader(
                stream,
                self._delimiter,
                self.file_options.quoting,
                self._n_lines_before_data,
                len(self.schema),
            )
            for block in block_reader.iter_blocks(_CHARACTERS_PER_BLOCK):
                yield from _parse_block(block, self.schema).to_batches(self.rows_per_batch)
            if self._get_file_version() != self._file_version:
                raise ValueError("the file was modified while it was being read")
