"""Vectorized parsers for the supported text formats of numbers, booleans, dates and durations."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from gpuboost.cli.io.duckdb_connection import connect_duckdb

NULL_STRING = pa.scalar(None, pa.string())
USER_DATE_PARSER_NAME = "--date-format"

# These denote a missing value in a numeric, boolean or temporal column. In a text column they are
# ordinary categories.
_MISSING_SENTINELS = pa.array(
    ["na", "n/a", "#n/a", "<na>", "nan", "-nan", "nat", "null", "none", "\\n", "?", "-", "--", "."]
)

# Fragments of regular expressions, in RE2 syntax.
_THOUSANDS_SEPARATOR = "[ '\u2019\u00a0\u202f]"  # in addition to the point or the comma
_OPTIONAL_SIGN = "[-+\u2212]?"
_OPTIONAL_UNIT = r"[\s\pZ]*(\p{Sc}|%)?[\s\pZ]*"  # a currency symbol or a percent sign
_OPTIONAL_TIME = r"([ T]+\d\d?:\d\d(:\d\d(\.\d+)?)?( ?[AP]M)?)?"
_ISO_DATE = r"\d{4}-\d\d?-\d\d?"
_YEAR_FIRST_DATE = r"\d{4}[-/.]\d\d?[-/.]\d\d?"
_MONTH_NAME_DATE = r"\d\d?[ -][a-z]{3,9},?[ -]\d{4}|[a-z]{3,9} \d\d?,? \d{4}"
_DAY_AND_MONTH = r"\d\d?[-/.]\d\d?[-/.]"  # in either order
_MONTH_ABBREVIATION = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"

# Formats for strptime.
_TIME_FORMATS = ("", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p")
_UNAMBIGUOUS_DATE_FORMATS = [
    "%Y-%m-%d",
    "%Y/%m/%d",
    "%Y.%m.%d",
    "%d %b %Y",
    "%d %B %Y",
    "%d-%b-%Y",
    "%d-%B-%Y",
    "%b %d, %Y",
    "%B %d, %Y",
    "%b %d %Y",
    "%B %d %Y",
]

_get_cached_connection = cache(connect_duckdb)


@dataclass(frozen=True)
class ValueParser:
    """A parser for one text format.

    Attributes
    ----------
    name : str
        The decimal separator, the date format, or a description of the format.
    kind : str
        "number", "boolean", or a temporal kind of ``ColumnSchema``.
    parse : callable
        Converts a string array to a typed array of equal length, with null for invalid values.
    """

    name: str
    kind: str
    parse: Callable[[pa.Array], pa.Array]


@dataclass(frozen=True)
class TrainingFormats:
    """The text formats of a training file, which resolve ambiguous values in later files.

    Each field is stored as a model attribute of the same name.

    Attributes
    ----------
    decimal : str or None
        The value of ``--decimal``, or "," if that was inferred.
    delimiter : str or None
        The field delimiter, if ``decimal`` is ",".
    date_format : str or None
        The value of ``--date-format``.
    """

    decimal: str | None = None
    delimiter: str | None = None
    date_format: str | None = None


def match_full_pattern(strings: pa.Array, pattern: str) -> pa.Array:
    """Return a mask of the ``strings`` that match ``pattern`` entirely, ignoring case."""
    return pc.match_substring_regex(strings, f"^(?:{pattern})$", ignore_case=True)


def nullify_missing_sentinels(strings: pa.Array) -> pa.Array:
    """Replace missing-value sentinels, such as "NA" and "?", with null."""
    return pc.if_else(pc.is_in(pc.ascii_lower(strings), _MISSING_SENTINELS), NULL_STRING, strings)


def _build_unsigned_number_pattern(decimal_separator: str, thousands_separator: str) -> str:
    digit_group = rf"({_THOUSANDS_SEPARATOR}|[{thousands_separator}])\d{{3}}"
    integer_part = rf"\d+|[1-9]\d{{0,2}}({digit_group})+"
    mantissa = rf"({integer_part})([{decimal_separator}]\d*)?|[{decimal_separator}]\d+"
    return rf"({mantissa})(e[-+]?\d+)?"


def _parse_numbers(
    strings: pa.Array, *, decimal_separator: str, thousands_separator: str
) -> pa.Array:
    unsigned_number = _build_unsigned_number_pattern(decimal_separator, thousands_separator)
    is_number = match_full_pattern(strings, f"{_OPTIONAL_SIGN}({unsigned_number}|inf|infinity)")
    strings = pc.if_else(is_number, strings, NULL_STRING)
    strings = pc.replace_substring_regex(
        strings, f"{_THOUSANDS_SEPARATOR}|[{thousands_separator}]", ""
    )
    strings = pc.replace_substring(strings, decimal_separator, ".")
    strings = pc.replace_substring(strings, "\u2212", "-")  # the Unicode minus sign
    return strings.cast("double")


def _parse_booleans(strings: pa.Array) -> pa.Array:
    return pc.index_in(pc.utf8_lower(strings), pa.array(["false", "true"])).cast("bool")


def _parse_temporal_values(
    strings: pa.Array,
    *,
    pattern: str,
    sql_expression: str,
    sql_parameters: list[Any],
    result_type: pa.DataType,
) -> pa.Array:
    """Parse the ``strings`` that match ``pattern`` with DuckDB.

    ``sql_expression`` converts the string column ``raw_value`` to microseconds, and
    ``sql_parameters`` are the values of its placeholders.
    """
    strings = pc.if_else(match_full_pattern(strings, pattern), strings, NULL_STRING)
    if strings.null_count == len(strings):
        return pa.nulls(len(strings), result_type)
    # DuckDB 1.2 parses fractional seconds correctly only with six digits, so pad and truncate.
    strings = pc.replace_substring_regex(strings, r"(:\d\d\.\d+)", r"\100000")
    strings = pc.replace_substring_regex(strings, r"(:\d\d\.\d{6})\d+", r"\1")
    query = f"SELECT ({sql_expression})::BIGINT AS epoch_offset FROM raw_values"
    with _get_cached_connection().cursor() as cursor:
        cursor.register("raw_values", pa.table({"raw_value": strings}))
        microseconds = cursor.execute(query, sql_parameters).fetchnumpy()["epoch_offset"]
    return pa.array(microseconds, pa.int64()).cast(result_type)


def _create_date_parser(name: str, pattern: str, date_formats: list[str]) -> ValueParser:
    """Return a parser for values that match ``pattern`` and one of ``date_formats``.

    A format that has no time of day also accepts each of ``_TIME_FORMATS`` as a suffix.
    """
    datetime_formats = []
    for date_format in date_formats:
        if "%M" in date_format:
            datetime_formats.append(date_format)
        else:
            datetime_formats.extend(date_format + time_format for time_format in _TIME_FORMATS)
    # The ISO 8601 separator "T" is replaced with a space, unless the format contains it.
    separator_pattern = "^$" if "T" in date_formats[0] else r"(\d)T(\d)"
    has_time_zone = "%z" in date_formats[0]
    parse = partial(
        _parse_temporal_values,
        pattern=pattern,
        sql_expression=(
            r"epoch_us(try_strptime(regexp_replace(raw_value, ?, '\1 \2'), ?::VARCHAR[]))"
        ),
        sql_parameters=[separator_pattern, datetime_formats],
        result_type=pa.timestamp("us", "UTC" if has_time_zone else None),
    )
    return ValueParser(name, "datetime_utc" if has_time_zone else "datetime", parse)


DECIMAL_POINT_PARSER = ValueParser(
    ".", "number", partial(_parse_numbers, decimal_separator=".", thousands_separator=",")
)
DECIMAL_COMMA_PARSER = ValueParser(
    ",", "number", partial(_parse_numbers, decimal_separator=",", thousands_separator=".")
)
_BOOLEAN_PARSER = ValueParser("true or false", "boolean", _parse_booleans)
_UNAMBIGUOUS_DATE_PARSER = _create_date_parser(
    "date", f"({_YEAR_FIRST_DATE}|{_MONTH_NAME_DATE}){_OPTIONAL_TIME}", _UNAMBIGUOUS_DATE_FORMATS
)
_YEAR_LAST_PATTERN = rf"{_DAY_AND_MONTH}\d{{4}}{_OPTIONAL_TIME}"
_DAY_FIRST_PARSER = _create_date_parser(
    "%d/%m/%Y", _YEAR_LAST_PATTERN, ["%d/%m/%Y", "%d-%m-%Y", "%d.%m.%Y"]
)
_MONTH_FIRST_PARSER = _create_date_parser(
    "%m/%d/%Y", _YEAR_LAST_PATTERN, ["%m/%d/%Y", "%m-%d-%Y", "%m.%d.%Y"]
)
_ZONED_TIMESTAMP_PARSER = ValueParser(
    "instant",
    "datetime_utc",
    partial(
        _parse_temporal_values,
        pattern=rf"{_ISO_DATE}[ T][\d:.]+(Z| UTC|[-+]\d\d(:?\d\d)?)",
        sql_expression="epoch_us(TRY_CAST(raw_value AS TIMESTAMPTZ))",
        sql_parameters=[],
        result_type=pa.timestamp("us", "UTC"),
    ),
)
_DURATION_PARSER = ValueParser(
    "duration",
    "duration",
    partial(
        _parse_temporal_values,
        pattern=r"(-?\d+ days?,? \+?)?-?\d+:\d\d(:\d\d(\.\d+)?)?|-?\d+ days?",
        sql_expression="round(1e6 * epoch(TRY_CAST(translate(raw_value, ',+', '') AS INTERVAL)))",
        sql_parameters=[],
        result_type=pa.duration("us"),
    ),
)

# These match values that resemble numbers or dates, such as "$5" or "13/02/24", even if no parser
# accepts them. The keys appear in error messages.
LENIENT_PATTERNS = {
    "numbers": (
        rf"\(?{_OPTIONAL_SIGN}{_OPTIONAL_UNIT}{_OPTIONAL_SIGN}"
        rf"({_build_unsigned_number_pattern('.', ',')}|{_build_unsigned_number_pattern(',', '.')})"
        rf"{_OPTIONAL_UNIT}[-)]?"
    ),
    "dates": (
        rf"({_YEAR_FIRST_DATE}"
        rf"|{_DAY_AND_MONTH}(\d\d){{1,2}}"
        rf"|\d\d?[ -]({_MONTH_ABBREVIATION})\w*,?[ -]\d{{2,4}}"
        rf"|({_MONTH_ABBREVIATION})\w*\.? \d\d?,? \d{{2,4}})"
        r"([ T,].*)?"
    ),
}


def _create_user_date_parser(date_format: str) -> ValueParser:
    # Require four digits for %Y, which would otherwise parse "24" as the year 24.
    pattern = r".*\d{4}.*" if "%Y" in date_format else ".*"
    return _create_date_parser(USER_DATE_PARSER_NAME, pattern, [date_format])


def get_candidate_parsers(
    decimal: str | None, date_format: str | None, training_date_format: str | None = None
) -> list[ValueParser]:
    """Return the parsers that ``--decimal`` and ``--date-format`` allow, in order of preference.

    Unlike ``date_format``, ``training_date_format`` does not exclude the other date formats.
    """
    if decimal not in (None, ".", ","):
        raise ValueError(f"--decimal must be '.' or ','; got {decimal!r}")
    number_parsers = [
        parser
        for parser in (DECIMAL_POINT_PARSER, DECIMAL_COMMA_PARSER)
        if decimal in (None, parser.name)
    ]
    if date_format:
        date_parsers = [_create_user_date_parser(date_format), _UNAMBIGUOUS_DATE_PARSER]
    else:
        date_parsers = [_UNAMBIGUOUS_DATE_PARSER, _DAY_FIRST_PARSER, _MONTH_FIRST_PARSER]
        if training_date_format:
            date_parsers.append(_create_user_date_parser(training_date_format))
    return [
        *number_parsers,
        _BOOLEAN_PARSER,
        *date_parsers,
        _ZONED_TIMESTAMP_PARSER,
        _DURATION_PARSER,
    ]
