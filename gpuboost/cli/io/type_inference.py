"""Select a parser for each text column, based on all of its values."""

import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from gpuboost.cli.io.value_parsers import (
    DECIMAL_COMMA_PARSER,
    DECIMAL_POINT_PARSER,
    LENIENT_PATTERNS,
    USER_DATE_PARSER_NAME,
    TrainingFormats,
    ValueParser,
    match_full_pattern,
    nullify_missing_sentinels,
)
from gpuboost.cli.messages import format_list, print_diagnostic
from gpuboost.data.temporal import TEMPORAL_KIND_DESCRIPTIONS

_MAX_PRINTED_VALUE_LENGTH = 60


class ValueOccurrence(NamedTuple):
    """A value and its location, for error messages. The first data row is row 1."""

    row_number: int
    text: str


def try_cast_to_float(strings: pa.Array) -> pa.Array | None:
    """Cast to float64 without regular expressions, or return None if any value is invalid."""
    try:
        strings[:64].cast("double")  # a failing cast is slow, so test a short prefix first
        return strings.cast("double")
    except pa.ArrowInvalid:
        return None


@dataclass
class ColumnProfile:
    """Statistics of one text column, accumulated batch by batch.

    Attributes
    ----------
    name : str
        The column name.
    kind : str
        The required ``ColumnType.kind``, or "any" if the type is to be inferred.
    candidate_parsers : list of ValueParser
        The parsers that have accepted every value so far, in order of preference.
    parser_failures : dict
        For each eliminated parser, the first value that it rejected.
    ambiguous_value : ValueOccurrence or None
        The first value for which the two preferred candidates gave different results.
    has_commas : bool
        Whether any value contains a comma.
    zero_padded_value : str or None
        The first value with a leading zero, such as "007".
    has_non_digits : bool
        Whether any value contains a character other than a digit.
    value_counts : Counter
        The number of non-missing values under "all", and under each key of ``LENIENT_PATTERNS``
        the number that match that pattern.
    distinct_value_counts : Counter
        The same counts over the distinct values of each batch.
    """

    name: str
    kind: str
    candidate_parsers: list[ValueParser]
    parser_failures: dict[ValueParser, ValueOccurrence] = field(default_factory=dict)
    ambiguous_value: ValueOccurrence | None = None
    has_commas: bool = False
    zero_padded_value: str | None = None
    has_non_digits: bool = False
    value_counts: Counter[str] = field(default_factory=Counter)
    distinct_value_counts: Counter[str] = field(default_factory=Counter)

    def _add_counts(self, key: str, n_values: int, n_distinct_values: int) -> None:
        self.value_counts[key] += n_values
        self.distinct_value_counts[key] += n_distinct_values

    def _detect_zero_padding(self, strings: pa.Array) -> None:
        if self.kind != "any" or self.has_non_digits:
            return
        # `pc.all` returns null if every value is null.
        self.has_non_digits = pc.all(pc.ascii_is_decimal(strings)).as_py() is False
        is_zero_padded = pc.and_(
            pc.starts_with(strings, "0"), pc.greater(pc.binary_length(strings), 1)
        )
        if self.zero_padded_value is None and pc.any(is_zero_padded).as_py():
            self.zero_padded_value = strings.filter(is_zero_padded)[0].as_py()

    def _try_add_numeric_batch(self, strings: pa.Array) -> bool:
        """Fast path for a batch of plain numbers that cannot eliminate any candidate parser.

        Returns whether the batch was added.
        """
        if DECIMAL_POINT_PARSER not in self.candidate_parsers:
            return False
        if any(parser.kind != "number" for parser in self.candidate_parsers):
            return False
        if try_cast_to_float(strings) is None:
            return False
        allows_decimal_comma = DECIMAL_COMMA_PARSER in self.candidate_parsers
        if allows_decimal_comma and pc.any(pc.match_substring(strings, ".")).as_py():
            return False
        n_values = len(strings) - strings.null_count
        self._add_counts("all", n_values, n_values)
        self._add_counts("numbers", n_values, n_values)
        self._detect_zero_padding(strings)
        return True

    def add_batch(self, strings: pa.Array, row_offset: int) -> None:
        """Update the profile with trimmed ``strings`` that follow ``row_offset`` earlier rows."""
        if self._try_add_numeric_batch(strings):
            return
        non_missing_values = nullify_missing_sentinels(strings).drop_null()
        distinct_values, frequencies = pc.value_counts(non_missing_values).flatten()
        if len(distinct_values) == 0:
            return

        def find_first_occurrence(distinct_value_mask: pa.Array) -> ValueOccurrence:
            value = distinct_values.filter(distinct_value_mask)[0]
            row_index = row_offset + pc.index(strings, value).as_py()
            return ValueOccurrence(row_index + 1, value.as_py())

        self._add_counts("all", pc.sum(frequencies).as_py(), len(distinct_values))
        for key, pattern in LENIENT_PATTERNS.items():
            match_frequencies = frequencies.filter(match_full_pattern(distinct_values, pattern))
            n_matches = pc.sum(match_frequencies, min_count=0).as_py()
            self._add_counts(key, n_matches, len(match_frequencies))

        parse_results = []
        for parser in list(self.candidate_parsers):
            parsed_values = parser.parse(distinct_values)
            if parsed_values.null_count:
                self.candidate_parsers.remove(parser)
                self.parser_failures[parser] = find_first_occurrence(parsed_values.is_null())
            else:
                parse_results.append(parsed_values)
        if self.ambiguous_value is None and len(parse_results) > 1:
            first_result, second_result = parse_results[:2]
            if first_result.type == second_result.type:
                is_different = pc.not_equal(first_result, second_result)
                if pc.any(is_different).as_py():
                    self.ambiguous_value = find_first_occurrence(is_different)

        if pc.any(pc.match_substring(distinct_values, ",")).as_py():
            self.has_commas = True
        self._detect_zero_padding(distinct_values)

    def get_majority_type(self) -> str | None:
        """Return the key of ``LENIENT_PATTERNS`` that over half of the (distinct) values match."""
        for key in LENIENT_PATTERNS:
            for counts in (self.value_counts, self.distinct_value_counts):
                if 2 * counts[key] > counts["all"]:
                    return key
        return None

    def format_occurrence(self, occurrence: ValueOccurrence) -> str:
        text = occurrence.text[:_MAX_PRINTED_VALUE_LENGTH]
        return f"column {self.name!r} has {text!r} in row {occurrence.row_number}"


def _format_parse_failure(profile: ColumnProfile, inferred_column_names: Sequence[str]) -> str:
    """Return the error message for a column that no parser accepts.

    It reports the value that eliminated the last parser. ``inferred_column_names`` are all failing
    columns whose type is inferred, for the ``--categorical`` hint.
    """
    is_inferred = profile.kind == "any"
    if is_inferred:
        expected_type = profile.get_majority_type()
        requirement = f"contains mostly {expected_type}"
    else:
        expected_type = TEMPORAL_KIND_DESCRIPTIONS.get(profile.kind, "numbers")
        requirement = f"must contain {expected_type}"
    failure = max(profile.parser_failures.values())  # the highest row number

    quoted_value = shlex.quote(failure.text[:_MAX_PRINTED_VALUE_LENGTH])
    hints = [f"if it denotes a missing value, pass --na {quoted_value}"]
    if expected_type == "numbers":
        if match_full_pattern(pa.array([failure.text]), LENIENT_PATTERNS["numbers"])[0].as_py():
            hints = ["write numbers without units and with one decimal separator (see --decimal)"]
    elif profile.kind != "duration":
        hints.append("for another date format, pass --date-format, such as %d/%m/%y")
    if is_inferred:
        quoted_names = shlex.quote(",".join(inferred_column_names))
        hints.append(f"for categories, pass --categorical {quoted_names}")
    return f"{profile.format_occurrence(failure)}, but {requirement}: {'; '.join(hints)}"


def _check_columns_parsable(profiles: Sequence[ColumnProfile]) -> None:
    """Raise ``ValueError`` if no parser accepts a column that is not categorical.

    A column is categorical only if its type is inferred and at most half of its values resemble
    numbers or dates.
    """
    failed_profiles = [
        profile
        for profile in profiles
        if not profile.candidate_parsers and (profile.kind != "any" or profile.get_majority_type())
    ]
    if failed_profiles:
        inferred_names = [profile.name for profile in failed_profiles if profile.kind == "any"]
        raise ValueError(_format_parse_failure(failed_profiles[0], inferred_names))


def _select_number_parser(
    profiles: Sequence[ColumnProfile], delimiter: str | None, training_formats: TrainingFormats
) -> ValueParser:
    """Return the parser for the file's decimal separator.

    A file has one separator, so a column that is valid with only one determines it for all. If
    there is no such column, the separator of training applies.
    """
    evidence_by_parser = {}
    for profile in profiles:
        for parser, other_parser in (
            (DECIMAL_POINT_PARSER, DECIMAL_COMMA_PARSER),
            (DECIMAL_COMMA_PARSER, DECIMAL_POINT_PARSER),
        ):
            if parser in profile.candidate_parsers and other_parser in profile.parser_failures:
                failure = profile.parser_failures[other_parser]
                evidence_by_parser[parser] = profile.format_occurrence(failure)
    if len(evidence_by_parser) > 1:
        raise ValueError(
            f"{evidence_by_parser[DECIMAL_POINT_PARSER]}, but "
            f"{evidence_by_parser[DECIMAL_COMMA_PARSER]}: "
            "use one decimal separator, or pass --categorical"
        )
    if evidence_by_parser:
        return next(iter(evidence_by_parser))
    if training_formats.decimal == ".":
        return DECIMAL_POINT_PARSER
    has_training_comma = training_formats.decimal == ","
    # A change to comma-delimited fields suggests another locale, so the file remains ambiguous.
    if has_training_comma and (delimiter != "," or training_formats.delimiter == ","):
        return DECIMAL_COMMA_PARSER

    for profile in profiles:
        allows_both_separators = (
            DECIMAL_POINT_PARSER in profile.candidate_parsers
            and DECIMAL_COMMA_PARSER in profile.candidate_parsers
        )
        may_use_decimal_comma = profile.has_commas or delimiter == ";" or has_training_comma
        if allows_both_separators and may_use_decimal_comma and profile.ambiguous_value is not None:
            raise ValueError(
                f"{profile.format_occurrence(profile.ambiguous_value)}, which may contain a "
                "decimal separator or a thousands separator: pass --decimal . or --decimal ,"
            )
    return DECIMAL_POINT_PARSER


def _check_date_order_unambiguous(profile: ColumnProfile) -> None:
    """Raise ``ValueError`` if day-first and month-first parsing are both valid and differ."""
    ambiguous_value = profile.ambiguous_value
    if ambiguous_value is None or len(profile.candidate_parsers) <= 1:
        return
    separator = next(character for character in ambiguous_value.text if not character.isdigit())
    suggested_options = [
        f"--date-format {parser.name.replace('/', separator)}"
        for parser in profile.candidate_parsers
    ]
    raise ValueError(
        f"{profile.format_occurrence(ambiguous_value)}, which may have the day or the month "
        f"first: pass {' or '.join(suggested_options)}"
    )


def select_parsers(
    profiles: Sequence[ColumnProfile], delimiter: str | None, training_formats: TrainingFormats
) -> dict[str, ValueParser | None]:
    """Map each column name to its parser, or to None if the column is categorical.

    Raises ``ValueError`` if a column has an invalid value or an ambiguous format.
    """
    _check_columns_parsable(profiles)
    number_parser = _select_number_parser(profiles, delimiter, training_formats)
    parsers: dict[str, ValueParser | None] = {}
    zero_padded_columns = []
    for profile in profiles:
        candidates = profile.candidate_parsers
        parser = number_parser if number_parser in candidates else next(iter(candidates), None)
        user_date_parsers = [
            candidate for candidate in candidates if candidate.name == USER_DATE_PARSER_NAME
        ]
        if user_date_parsers and profile.value_counts["all"]:
            parser = user_date_parsers[0]
        elif parser is not None and parser.kind == "number":
            if profile.zero_padded_value is not None and not profile.has_non_digits:
                parser = None
                zero_padded_columns.append(f"{profile.name} ({profile.zero_padded_value})")
        else:
            _check_date_order_unambiguous(profile)
        parsers[profile.name] = parser
    if zero_padded_columns:
        print_diagnostic(
            "columns with leading zeros are read as categories: "
            f"{format_list(zero_padded_columns)}; pass --numeric to read them as numbers"
        )
    return parsers
