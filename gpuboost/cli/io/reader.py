"""Infer the column types of a source once, then read it as typed batches any number of times."""

import mmap
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from gpuboost.cli.io.base_source import DataSource
from gpuboost.cli.io.type_inference import ColumnProfile, select_parsers, try_cast_to_float
from gpuboost.cli.io.value_parsers import (
    DECIMAL_COMMA_PARSER,
    DECIMAL_POINT_PARSER,
    NULL_STRING,
    TrainingFormats,
    ValueParser,
    get_candidate_parsers,
    nullify_missing_sentinels,
)
from gpuboost.cli.messages import format_count, format_list, print_diagnostic

# A table with at least this many values (rows x columns) is memory-mapped and used in batches.
LARGE_TABLE_VALUE_COUNT = 50_000_000


@dataclass(frozen=True)
class ColumnType:
    """The type to read a column as.

    Attributes
    ----------
    kind : str
        "any" (inferred from the values), "number", "text", a temporal kind of ``ColumnSchema``, or
        one of the two kinds that have ``levels``. A value outside ``levels`` is an error for
        "ordered", and missing for "category".
    levels : tuple of str
        The categories of an "ordered" or "category" column.
    """

    kind: str
    levels: tuple[str, ...] = ()


def is_text_type(data_type: pa.DataType) -> bool:
    """Return whether ``data_type`` is a string type or a dictionary of strings."""
    if pa.types.is_dictionary(data_type):
        data_type = data_type.value_type
    return data_type in (pa.string(), pa.large_string(), pa.string_view())


def _normalize_text(strings: pa.Array) -> pa.Array:
    """Trim whitespace, replace non-breaking spaces, and apply Unicode NFD normalization."""
    strings = pc.replace_substring(pc.utf8_trim_whitespace(strings), "\u00a0", " ")
    return pc.utf8_normalize(strings, "NFD")


def _compute_nonempty_row_mask(batch: pa.RecordBatch) -> pa.Array | None:
    """Return a mask of the rows that have a non-blank field, or None if every row has one."""
    row_mask = pa.repeat(False, len(batch))
    for column in batch.columns:
        is_nonblank = pc.not_equal(pc.utf8_trim_whitespace(column), "").fill_null(False)
        row_mask = pc.or_(row_mask, is_nonblank)
        if row_mask.false_count == 0:
            return None
    return row_mask


def _is_compatible_parser(parser: ValueParser, kind: str) -> bool:
    if kind in ("any", parser.kind):
        return True
    return kind == "number" and parser.kind == "boolean"


class TypedReader:
    """Converts the columns in ``column_types`` from the raw values of ``source``.

    The constructor makes one full pass over ``source``, which selects a parser for each text
    column and validates every value against it. The reader is valid while ``source`` is open.

    ``training_formats`` resolves ambiguous values. ``keep_empty_rows`` is the default for the file
    option of that name.

    Attributes
    ----------
    n_rows : int
        The row count, excluding skipped empty rows.
    """

    def __init__(
        self,
        source: DataSource,
        column_types: Mapping[str, ColumnType],
        training_formats: TrainingFormats | None = None,
        *,
        keep_empty_rows: bool = False,
    ) -> None:
        source.check_columns_exist(list(column_types))
        self.source = source
        self.column_types = dict(column_types)
        self.n_rows = 0
        self._training_formats = training_formats or TrainingFormats()
        if source.file_options.keep_empty_rows is not None:
            keep_empty_rows = source.file_options.keep_empty_rows
        self._keep_empty_rows = keep_empty_rows
        # A file with one column has no delimiter, and its empty rows are missing values.
        self._delimiter = source.delimiter if len(source.column_names) > 1 else None
        user_na_values = [value.strip() for value in source.file_options.na or ()]
        self._has_user_na_values = bool(user_na_values)
        self._na_values = pa.array(["", *user_na_values])
        # Both counts refer to the most recent pass over `source`.
        self._n_empty_rows = 0
        self._unseen_category_counts: Counter[str] = Counter()

        profiles = self._create_profiles()
        for batch in self._iter_raw_batches():
            for profile in profiles:
                profile.add_batch(self._convert_to_strings(batch[profile.name]), self.n_rows)
            self.n_rows += len(batch)
        try:
            self._parsers = select_parsers(
                profiles, self._delimiter or source.file_options.delimiter, self._training_formats
            )
        except ValueError as error:
            raise ValueError(f"{source.path}: {error}") from None
        empty_rows = f"{format_count(self._n_empty_rows, 'row')} of empty fields"
        if self._n_empty_rows and not keep_empty_rows:
            print_diagnostic(f"{source.path}: skipped {empty_rows}; see --keep-empty-rows")
        elif self._n_empty_rows and source.file_options.keep_empty_rows is None:
            print_diagnostic(
                f"{source.path}: read {empty_rows} as missing values; see --skip-empty-rows"
            )

    def get_formats(self) -> TrainingFormats:
        """Return the formats that a model trained on these rows must store."""
        file_options = self.source.file_options
        if DECIMAL_COMMA_PARSER in self._parsers.values():
            return TrainingFormats(",", self._delimiter, file_options.date_format)
        return TrainingFormats(file_options.decimal, None, file_options.date_format)

    def _create_profiles(self) -> list[ColumnProfile]:
        """Return an empty profile for each column that requires a parser."""
        file_options = self.source.file_options
        parsers = get_candidate_parsers(
            file_options.decimal, file_options.date_format, self._training_formats.date_format
        )
        profiles = []
        for name, column_type in self.column_types.items():
            kind = column_type.kind
            if self._requires_parser(name, kind):
                candidates = [parser for parser in parsers if _is_compatible_parser(parser, kind)]
                profiles.append(ColumnProfile(name, kind, candidates))
        return profiles

    def _requires_parser(self, name: str, kind: str) -> bool:
        if kind == "any":  # Parquet columns keep their stored types
            return self.source.delimiter is not None
        is_stored_as_text = is_text_type(self.source.schema.field(name).type)
        return is_stored_as_text and kind not in ("text", "ordered", "category")

    def _iter_raw_batches(self, extra_columns: Sequence[str] = ()) -> Iterator[pa.RecordBatch]:
        """Yield the non-empty batches of the source, without the rows that must be skipped."""
        self._n_empty_rows = 0
        for batch in self.source.iter_batches([*self.column_types, *extra_columns]):
            row_mask = _compute_nonempty_row_mask(batch) if self._delimiter else None
            if row_mask is not None:
                self._n_empty_rows += row_mask.false_count
                if not self._keep_empty_rows:
                    batch = batch.filter(row_mask)
            if len(batch):
                yield batch

    def _convert_to_strings(self, raw_values: pa.Array) -> pa.Array:
        """Return trimmed strings, with null for empty strings and ``--na`` values."""
        strings = pc.utf8_trim_whitespace(raw_values.cast(pa.string()))
        return pc.if_else(pc.is_in(strings, self._na_values), NULL_STRING, strings)

    def _encode_categories(self, name: str, raw_values: pa.Array) -> pa.Array:
        """Return a dictionary array whose dictionary starts with the levels of column ``name``.

        A value matches a level exactly or, if there is no exact match, after ``_normalize_text``.
        """
        column_type = self.column_types[name]
        is_ordered = column_type.kind == "ordered"
        strings = self._convert_to_strings(raw_values)
        levels = pa.array(column_type.levels, pa.string())
        codes = pc.index_in(raw_values.cast(pa.string()), levels)
        if codes.null_count:
            normalized_codes = pc.index_in(_normalize_text(strings), _normalize_text(levels))
            codes = pc.coalesce(codes, normalized_codes)
        unseen_values = nullify_missing_sentinels(strings.filter(codes.is_null())).drop_null()
        if len(unseen_values) and is_ordered:
            raise ValueError(
                f"{self.source.path}: column {name!r} has {unseen_values[0].as_py()!r}, "
                f"which is not one of its --ordered levels: {format_list(column_type.levels)}"
            )
        self._unseen_category_counts[name] += len(unseen_values)
        if len(unseen_values):
            # The model treats these as missing. They are appended so that `explain` can print them.
            levels = pa.concat_arrays([levels, unseen_values.unique()])
            codes = pc.coalesce(codes, pc.index_in(strings, levels))
        return pa.DictionaryArray.from_arrays(codes, levels, ordered=is_ordered)

    def _parse_values(self, parser: ValueParser, raw_values: pa.Array) -> pa.Array:
        strings = self._convert_to_strings(raw_values)
        if parser is DECIMAL_POINT_PARSER:
            numbers = try_cast_to_float(strings)
            if numbers is not None:
                return numbers
        encoded_strings = strings.dictionary_encode()  # each distinct value is parsed once
        distinct_values = parser.parse(nullify_missing_sentinels(encoded_strings.dictionary))
        return distinct_values.take(encoded_strings.indices)

    def _convert_column(self, name: str, raw_values: pa.Array) -> pa.Array:
        kind = self.column_types[name].kind
        if kind in ("ordered", "category"):
            return self._encode_categories(name, raw_values)
        parser = self._parsers.get(name)
        if parser is not None:
            return self._parse_values(parser, raw_values)
        if kind == "any" and getattr(raw_values.type, "ordered", False):
            return raw_values
        if kind == "text" or is_text_type(raw_values.type):
            return self._convert_to_strings(raw_values)
        if self._has_user_na_values and not pa.types.is_nested(raw_values.type):
            is_missing = self._convert_to_strings(raw_values).is_null()
            return pc.if_else(is_missing, pa.scalar(None, raw_values.type), raw_values)
        return raw_values

    def iter_batches_with_raw_columns(
        self, raw_column_names: Sequence[str]
    ) -> Iterator[tuple[pa.RecordBatch, pa.RecordBatch]]:
        """Yield each typed batch with the unconverted ``raw_column_names`` of the same rows."""
        self._unseen_category_counts.clear()
        for batch in self._iter_raw_batches(raw_column_names):
            columns = {name: self._convert_column(name, batch[name]) for name in self.column_types}
            yield pa.record_batch(columns), batch.select(raw_column_names)

    def iter_batches(self) -> Iterator[pa.RecordBatch]:
        """Yield the typed batches in file order."""
        for typed_batch, _ in self.iter_batches_with_raw_columns([]):
            yield typed_batch

    def read_table(self) -> pa.Table:
        """Return all rows. A large table is mapped from a temporary file, so it may exceed RAM."""
        if not self.n_rows:
            raise ValueError(f"{self.source.path} has no rows")
        batches = self.iter_batches()
        if self.n_rows * len(self.column_types) < LARGE_TABLE_VALUE_COUNT:
            return pa.Table.from_batches(list(batches))
        with tempfile.TemporaryFile() as file:
            first_batch = next(batches)
            with pa.ipc.new_stream(file, first_batch.schema) as stream:
                stream.write_batch(first_batch)
                for batch in batches:
                    stream.write_batch(batch)
            file.flush()
            memory_map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return pa.ipc.open_stream(pa.py_buffer(memory_map)).read_all()

    def warn_unseen_categories(self) -> None:
        """Print, per column, how many values of the last pass were outside the model's levels."""
        column_summaries = [
            f"{name} ({count:,})" for name, count in self._unseen_category_counts.items() if count
        ]
        if column_summaries:
            print_diagnostic(
                "values in categories not seen in training are treated as missing: "
                f"{format_list(column_summaries)}"
            )
