"""Convert dates and durations to float64 seconds, independent of their unit and container.

Dates are relative to the Unix epoch, and have microsecond resolution until the year 2242.
Throughout, ``description`` identifies the column in error messages.
"""

import datetime as dt
from dataclasses import dataclass
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

# The description of each temporal column kind in error messages. A date with a time zone is an
# instant and a date without one is not, so they are different kinds.
TEMPORAL_KIND_DESCRIPTIONS = {
    "datetime": "dates without a time zone",
    "datetime_utc": "dates with a time zone",
    "duration": "durations",
}
_TICKS_PER_SECOND = {"ms": 10**3, "us": 10**6, "ns": 10**9}
_SECONDS_PER_DAY = 86400
_EPOCH = dt.datetime(1970, 1, 1)


@dataclass(frozen=True)
class TemporalValues:
    """A column of dates or durations."""

    seconds: np.ndarray  # float64 (n_rows,); NaN for missing values
    kind: str  # a key of TEMPORAL_KIND_DESCRIPTIONS


def read_temporal_array(
    values: np.ndarray, description: str, has_time_zone: bool = False
) -> TemporalValues:
    """Convert timedelta64 values, or datetime64 values, which are in UTC if ``has_time_zone``."""
    is_duration = values.dtype.kind == "m"
    unit, _ = np.datetime_data(values.dtype)
    if is_duration and unit in ("Y", "M"):
        raise TypeError(
            f"{description} holds durations in months or years, which have no fixed length: "
            "convert them to numbers"
        )
    tick_unit = unit if unit in _TICKS_PER_SECOND else "s"
    ticks_per_second = _TICKS_PER_SECOND.get(unit, 1)
    ticks = values.astype(f"{values.dtype.kind}8[{tick_unit}]").view("i8")
    integer_seconds, remaining_ticks = np.divmod(ticks, ticks_per_second)
    seconds = integer_seconds + remaining_ticks / ticks_per_second
    seconds = np.where(np.isnat(values), np.nan, seconds)
    if is_duration:
        return TemporalValues(seconds, "duration")
    return TemporalValues(seconds, "datetime_utc" if has_time_zone else "datetime")


def read_temporal_series(series: nw.Series, description: str) -> TemporalValues | None:
    """Convert a data frame column. Returns None if its dtype is not temporal."""
    dtype = series.dtype
    if dtype == nw.Unknown and str(getattr(series.to_native(), "type", "")).startswith("date64"):
        timestamps = series.to_native().cast("timestamp[ms]")  # Narwhals lacks Arrow's date64
        return read_temporal_array(timestamps.to_numpy(), description)
    if dtype not in (nw.Datetime, nw.Date, nw.Duration):
        return None
    has_time_zone = bool(getattr(dtype, "time_zone", None))
    if has_time_zone:
        series = series.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
    native_dtype = getattr(series.to_native(), "dtype", None)
    if hasattr(native_dtype, "pyarrow_dtype"):  # pandas would return an object array
        values = series.to_arrow().to_numpy(zero_copy_only=False)
    else:
        values = series.to_numpy()
    return read_temporal_array(values, description, has_time_zone)


def read_temporal_scalar(value: Any) -> tuple[str, float] | None:
    """Return the kind and the seconds of ``value``, or None if it is not temporal.

    A time of day is the duration since midnight.
    """
    if isinstance(value, np.datetime64 | np.timedelta64):
        values = read_temporal_array(np.array([value]), "X")
        return values.kind, values.seconds[0]
    if hasattr(type(value), "start_time"):  # a pandas Period
        value = value.start_time
    kind = "duration"
    if isinstance(value, dt.time) and value.tzinfo is None:
        value = dt.datetime.combine(_EPOCH, value) - _EPOCH
    elif isinstance(value, dt.datetime) and value.utcoffset() is not None:
        kind = "datetime_utc"
        value = value - _EPOCH.replace(tzinfo=dt.UTC)
    elif isinstance(value, dt.date):
        kind = "datetime"
        value = value - (_EPOCH if isinstance(value, dt.datetime) else _EPOCH.date())
    if not isinstance(value, dt.timedelta):
        return None
    nanoseconds = 1000 * value.microseconds + getattr(value, "nanoseconds", 0)
    return kind, _SECONDS_PER_DAY * value.days + value.seconds + nanoseconds / 1e9


def format_temporal_value(seconds: float, kind: str) -> str:
    """Format a duration like ``timedelta``, and a date as ISO 8601.

    The time is omitted from a date without a time zone if it is midnight.
    """
    try:
        duration = dt.timedelta(seconds=seconds)
        if kind == "duration":
            return f"-{-duration}" if seconds < 0 else str(duration)
        text = (_EPOCH + duration).isoformat(" ")
    except (OverflowError, ValueError):  # not finite, or outside the years 1 to 9999
        return str(seconds)
    return f"{text}Z" if kind == "datetime_utc" else text.removesuffix(" 00:00:00")
