"""Detect the delimiter and the header of a text file from its first lines.

The expected column names distinguish a header from a title line.
"""

from collections import Counter
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from itertools import islice
from typing import IO

from gpuboost.cli.io.record_blocks import Record, RecordBlockReader
from gpuboost.cli.options import FileOptions

_DEFAULT_DELIMITERS = (",", "\t", ";", "|")
_MAX_HEADER_CANDIDATES = 100
_SAMPLE_RECORD_COUNT = 500
_SAMPLE_BLOCK_LENGTH = 1 << 14


def _read_sample_records(
    stream: IO[str], delimiter: str, file_options: FileOptions
) -> list[Record]:
    """Return the first records that have a non-blank field, or else the first empty record."""
    reader = RecordBlockReader(stream, delimiter, file_options.quoting, file_options.skip or 0)
    records = (
        record
        for block in reader.iter_blocks(_SAMPLE_BLOCK_LENGTH)
        for record in block.iter_records()
        if record.fields not in ([], [""])
    )
    sample = list(islice(records, _SAMPLE_RECORD_COUNT))
    return [record for record in sample if any(record.fields)] or sample[:1]


def _get_candidate_delimiters(delimiter: str | None) -> tuple[str, ...]:
    """Return the delimiters to try, for the value of ``--delimiter``."""
    if delimiter is None:
        return _DEFAULT_DELIMITERS
    if delimiter in ("tab", "\\t"):
        return ("\t",)
    if len(delimiter) != 1 or delimiter in '"\r\n':
        raise ValueError(f"--delimiter must be one character or tab; got {delimiter!r}")
    return (delimiter,)


def detect_header(
    open_text: Callable[[], AbstractContextManager[IO[str]]],
    file_options: FileOptions,
    expected_names: Collection[str],
) -> Record:
    """Return the header record, or the first data record if the file has no header.

    Each candidate delimiter and record is scored by these criteria, in order, and the first with
    the highest score is returned:

    1. The number of ``expected_names`` among its fields.
    2. Whether it has more than one field. In a header, only non-blank fields count.
    3. Whether it has the most common field count.
    4. The fraction of the delimiter's records that have the most common field count.
    """
    expected_name_set = set(expected_names if file_options.has_header_row else ())
    may_have_title = file_options.has_header_row and file_options.skip is None
    n_candidates = _MAX_HEADER_CANDIDATES if may_have_title else 1
    scored_records = []
    for delimiter in _get_candidate_delimiters(file_options.delimiter):
        with open_text() as stream:
            records = _read_sample_records(stream, delimiter, file_options)
        if not records:
            continue
        # Counting in reverse resolves a tie in favor of the last records, which are data rows.
        field_counts = Counter(len(record.fields) for record in reversed(records))
        common_field_count, n_matching_records = field_counts.most_common(1)[0]
        for record in records[:n_candidates]:
            n_nonblank_fields = len([field for field in record.fields if field])
            n_fields = n_nonblank_fields if file_options.has_header_row else len(record.fields)
            score = (
                len(expected_name_set.intersection(record.fields)),
                n_fields > 1,
                len(record.fields) == common_field_count,
                n_matching_records / len(records),
            )
            scored_records.append((score, record))
    if not scored_records:
        raise ValueError("the file is empty")
    _, header = max(scored_records, key=lambda scored_record: scored_record[0])
    return header
