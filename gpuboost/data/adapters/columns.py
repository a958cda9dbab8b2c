"""Read one column of an array or a data frame as numeric, categorical or temporal values.

In every function, ``description`` identifies the column in error messages.
"""

import datetime as dt
import numbers
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from gpuboost.data import temporal
from gpuboost.data.raw_matrix import RAW_DTYPES
from gpuboost.data.temporal import TemporalValues

Level = str | int | float | bool  # the value of a category, as the model file stores it

MAX_EXACT_INTEGER = 2**53  # of float64

# The NumPy dtype that determines how each numeric Narwhals dtype is promoted, by lowercase name.
_NUMPY_DTYPES = {dtype.name: dtype for dtype in [*RAW_DTYPES, np.dtype(np.float16)]}
_NUMPY_DTYPES["boolean"] = np.dtype(bool)


@dataclass(frozen=True)
class CategoricalValues:
    """A dictionary-encoded column."""

    codes: np.ndarray  # (n_rows,) indices into `levels`; -1 is missing
    levels: list[Level]
    is_ordered: bool = False


ColumnValues = np.ndarray | CategoricalValues | TemporalValues


def get_float_dtype(dtype: np.dtype) -> np.dtype:
    """Return float32 if it represents every value of ``dtype`` exactly, else float64."""
    max_exact_itemsize = 4 if dtype.kind == "f" else 2
    return np.dtype(np.float32 if dtype.itemsize <= max_exact_itemsize else np.float64)


def to_float_array(values: np.ndarray) -> np.ndarray:
    """Convert to the dtype from ``get_float_dtype``, without a copy if possible."""
    return values.astype(get_float_dtype(values.dtype), copy=False)


def is_beyond_exact_range(values: np.ndarray) -> np.ndarray:
    """Return a mask of the finite floats that may be the rounding of a different integer."""
    return np.isfinite(values) & (np.abs(values) >= MAX_EXACT_INTEGER)


def get_numpy_dtype(values: np.ndarray | nw.Series) -> np.dtype | None:
    """Return the NumPy dtype of a column that can hold numbers, and None for any other column.

    Objects, decimals and 128-bit integers are float64.
    """
    dtype = values.dtype
    if isinstance(values, nw.Series) and values.implementation.is_pandas():
        native_dtype = values.to_native().dtype
        dtype = native_dtype if isinstance(native_dtype, np.dtype) else dtype
    if isinstance(dtype, np.dtype):
        if dtype.kind == "O":
            return np.dtype(np.float64)
        return dtype if dtype.kind in "biuf" else None
    default_dtype = np.dtype(np.float64) if dtype.is_numeric() else None
    return _NUMPY_DTYPES.get(str(dtype).lower(), default_dtype)


def fill_masked_values(values: Any) -> Any:
    """Replace the masked entries of a masked array with NaN or NaT. Other input is unchanged."""
    if not isinstance(values, np.ma.MaskedArray):
        return values
    if values.dtype.kind in "Mm":
        return np.where(values.mask, np.array("NaT", values.dtype), values.data)
    if values.dtype.kind in "biuf":
        floats = np.ma.filled(to_float_array(values), np.nan)
        if values.dtype.kind == "f" or not is_beyond_exact_range(floats).any():
            return floats
    return np.ma.filled(values.astype(object), np.nan)


def get_float_precision(dtype: Any) -> Any:
    """Return the precision of a NumPy or Narwhals dtype: "float16", "float32" or "float64"."""
    name = dtype.name if isinstance(dtype, np.dtype) else str(dtype).lower()
    return name if name in ("float16", "float32") else "float64"


def _is_low_precision(dtype: Any) -> bool:
    return get_float_precision(dtype) != "float64"


def is_missing(value: Any) -> bool:
    """Return whether ``value`` is None or a scalar that is not equal to itself (NaN, NA, NaT)."""
    if value is None:
        return True
    comparison = value == value
    if isinstance(comparison, bool | np.bool_) and comparison:
        return False
    return np.ndim(comparison) == 0


def _to_level(value: Any) -> Level:
    """Convert a category to a ``Level``. Intervals, dates and other objects become strings."""
    if type(value) is str:
        return value
    if isinstance(value, dt.date | dt.timedelta | np.datetime64 | np.timedelta64):
        kind, seconds = temporal.read_temporal_scalar(value) or ("", 0)
        return temporal.format_temporal_value(seconds, kind)
    if isinstance(value, np.floating):
        value = float(str(value))  # the shortest decimal that round-trips in the value's dtype
    if isinstance(value, float) and value.is_integer() and abs(value) <= MAX_EXACT_INTEGER:
        return int(value)
    if isinstance(value, np.number | np.bool_ | np.str_):
        value = value.item()
    if isinstance(value, int) or (isinstance(value, float) and np.isfinite(value)):
        return value
    if hasattr(value, "closed") and isinstance(value.left, numbers.Real):
        # Intervals with equal integer and float bounds must format identically.
        value = type(value)(float(value.left), float(value.right), value.closed)
    if isinstance(value, str):
        return str.__str__(value)  # bypass the `__str__` of a subclass, such as an enum
    return str(value)


def to_categorical_values(values: np.ndarray) -> CategoricalValues:
    """Encode a numeric column as categories. A float32 0.1 becomes the level 0.1."""
    unique_values, codes = np.unique(values, return_inverse=True)  # NaN appears once, last
    levels = [_to_level(value) for value in unique_values[~np.isnan(unique_values)]]
    return CategoricalValues(np.where(codes < len(levels), codes, -1), levels)


def restore_large_integers(
    floats: np.ndarray, original_values: np.ndarray
) -> np.ndarray | CategoricalValues:
    """Encode ``floats`` as categories, taking the integers beyond 2**53 from ``original_values``.

    Returns ``floats`` itself if the original values in that range are floats too.
    """
    is_large = is_beyond_exact_range(floats)
    large_values = original_values[is_large].tolist()
    if all(isinstance(value, float | np.floating) for value in large_values):
        return floats
    small_values = to_categorical_values(np.where(is_large, np.nan, floats))
    codes_by_level: dict[int, int] = {}
    large_codes = [
        codes_by_level.setdefault(int(value), len(codes_by_level)) for value in large_values
    ]
    codes = small_values.codes
    codes[is_large] = len(small_values.levels) + np.array(large_codes)
    return CategoricalValues(codes, [*small_values.levels, *codes_by_level])


def _is_numeric_scalar(value: Any) -> bool:
    is_number = isinstance(value, numbers.Real | Decimal | np.bool_)
    return is_number and not isinstance(value, np.timedelta64)


def _create_type_error(description: str, actual_type: str) -> TypeError:
    # scikit-learn's estimator checks match "argument must be .* string.* number".
    return TypeError(
        f"{description} holds {actual_type}, but each argument must be a string, a date or a number"
    )


def _remove_missing_levels(codes: np.ndarray, is_missing_level: list[bool]) -> np.ndarray:
    """Renumber ``codes`` to index only the non-missing levels. All other codes become -1."""
    is_missing_code = np.array([*is_missing_level, True])  # the last entry is for the code -1
    new_codes = np.where(is_missing_code, -1, np.cumsum(~is_missing_code) - 1)
    return new_codes[codes]


def _read_temporal_objects(values: list[Any], description: str) -> tuple[str, list[float]] | None:
    """Return the temporal kind and the values in seconds, or None if the first is not temporal."""
    if not values:
        return None
    first_scalar = temporal.read_temporal_scalar(values[0])
    if first_scalar is None:
        return None
    kind = first_scalar[0]
    seconds = []
    for value in values:
        scalar = temporal.read_temporal_scalar(value)
        if scalar is None or scalar[0] != kind:
            raise TypeError(
                f"{description} mixes {temporal.TEMPORAL_KIND_DESCRIPTIONS[kind]} with {value!r}"
            )
        seconds.append(scalar[1])
    return kind, seconds


def _read_factorized_objects(
    codes: np.ndarray, unique_values: list[Any], description: str
) -> ColumnValues:
    """Read the column ``unique_values[codes]``, in which the code -1 is missing.

    The non-missing values must be all numeric, all strings or all of one temporal kind.
    """
    is_missing_level = [is_missing(value) for value in unique_values]
    valid_values = [
        value for index, value in enumerate(unique_values) if not is_missing_level[index]
    ]
    codes = _remove_missing_levels(codes, is_missing_level)

    temporal_values = _read_temporal_objects(valid_values, description)
    if temporal_values is not None:
        kind, seconds = temporal_values
        return TemporalValues(np.array([*seconds, np.nan])[codes], kind)
    for value in valid_values:
        if not (isinstance(value, str) or _is_numeric_scalar(value)):
            if temporal.read_temporal_scalar(value):
                raise TypeError(f"{description} mixes {valid_values[0]!r} with {value!r}")
            raise _create_type_error(description, f"a {type(value).__name__}")

    strings = [value for value in valid_values if isinstance(value, str)]
    if not strings:
        return np.array([*valid_values, np.nan], dtype=np.float64)[codes]
    if len(strings) < len(valid_values):
        numeric_value = next(value for value in valid_values if _is_numeric_scalar(value))
        raise TypeError(
            f"{description} mixes numbers ({numeric_value!r}) with text ({strings[0]!r}): "
            "convert it to a single type"
        )
    return CategoricalValues(codes, [_to_level(value) for value in strings])


def read_array_column(values: np.ndarray, description: str) -> ColumnValues:
    """Read a 1-D NumPy array of any dtype."""
    if values.dtype.kind in "biuf":
        return to_float_array(values)
    if values.dtype.kind in "Mm":
        return temporal.read_temporal_array(values, description)
    if values.dtype.kind == "c":
        raise ValueError(f"Complex data not supported: {description} has dtype {values.dtype}")
    if values.dtype.kind not in "OUT":
        raise _create_type_error(description, f"dtype {values.dtype}")
    codes_by_value: dict[Any, int] = {}
    try:
        codes = [codes_by_value.setdefault(value, len(codes_by_value)) for value in values.tolist()]
    except TypeError as error:  # "unhashable type: ..."
        raise _create_type_error(description, f"an {error}") from None
    code_array = np.array(codes, dtype=np.intp)
    return _read_factorized_objects(code_array, list(codes_by_value), description)


def _read_arrow_series(series: nw.Series) -> ColumnValues:
    """Read a numeric or dictionary column through PyArrow.

    Narwhals' casts reject large integers, and convert categories of every type to strings.
    """
    array = series.to_arrow()
    if series.dtype != nw.Categorical:
        float_type = "float32" if _is_low_precision(series.dtype) else "float64"
        return array.cast(float_type, safe=False).to_numpy(zero_copy_only=False)
    dictionary = array.dictionary
    if hasattr(dictionary.type, "extension_name"):  # a pandas type, such as an interval
        categories = dictionary.to_pandas().array
    else:
        categories = dictionary.to_pylist()
    if str(dictionary.type) == "float":  # `to_pylist` widened float32 to float64
        categories = [None if value is None else np.float32(value) for value in categories]
    codes = array.indices.cast("int64").fill_null(-1).to_numpy()
    codes = _remove_missing_levels(codes, [value is None for value in categories])
    levels = [_to_level(value) for value in categories if value is not None]
    return CategoricalValues(codes, levels, bool(array.type.ordered))


def read_levels(categories: Any) -> list[Level]:
    """Convert a pandas Index of categories to levels."""
    values = categories.to_numpy() if categories.dtype.kind == "f" else categories.tolist()
    return [_to_level(value) for value in values]


def _read_pandas_series(series: Any, narwhals_dtype: Any, description: str) -> ColumnValues:
    """Read a native pandas Series.

    Narwhals' conversions reject non-string categories, or convert them to strings.
    """
    if isinstance(series.dtype, np.dtype) and series.dtype.kind in "biuf":
        return to_float_array(series.to_numpy())
    if narwhals_dtype.is_numeric() or narwhals_dtype == nw.Boolean:
        float_type = np.float32 if _is_low_precision(narwhals_dtype) else np.float64
        return series.to_numpy(float_type, na_value=np.nan)
    array = series.array
    if hasattr(array, "categories"):
        return CategoricalValues(array.codes, read_levels(array.categories), bool(array.ordered))
    try:
        codes, unique_values = series.factorize()
    except (TypeError, NotImplementedError) as error:
        raise _create_type_error(description, f"values that cannot be compared ({error})") from None
    return _read_factorized_objects(codes, unique_values.tolist(), description)


def read_integer_series(series: nw.Series) -> np.ndarray | None:
    """Return an integer or boolean column in its original dtype.

    Return None if the column has another type, has nulls, or has no dtype in ``RAW_DTYPES``.
    """
    if not (series.dtype.is_integer() or series.dtype == nw.Boolean):
        return None
    if series.implementation.is_pandas():
        has_numpy_dtype = isinstance(series.to_native().dtype, np.dtype)
    else:
        has_numpy_dtype = series.dtype not in (nw.Int128, nw.UInt128) and not series.null_count()
    if not has_numpy_dtype:
        return None
    values = series.to_numpy()
    return values if values.dtype in RAW_DTYPES else None


def _read_string_series(series: nw.Series) -> CategoricalValues:
    """Encode a String, Categorical or Enum column through Narwhals."""
    dtype = series.dtype
    strings = series.cast(nw.String)
    # Only an Enum is ordered. `nw.is_ordered_categorical` is also true for a Categorical before
    # Polars 1.32, whose order is merely that of first appearance.
    levels: list[Any]
    if isinstance(dtype, nw.Enum):
        levels = list(dtype.categories)
    else:
        levels = strings.drop_nulls().unique().to_list()
    codes = strings.replace_strict(levels, list(range(len(levels))), return_dtype=nw.Int32)
    return CategoricalValues(codes.fill_null(-1).to_numpy(), levels, dtype == nw.Enum)


def read_series(series: nw.Series, description: str) -> ColumnValues:
    """Read a data frame column in host memory."""
    dtype = series.dtype
    implementation = series.implementation
    is_numeric = dtype.is_numeric() or dtype == nw.Boolean
    if not is_numeric:
        temporal_values = temporal.read_temporal_series(series, description)
        if temporal_values is not None:
            return temporal_values
    if implementation.is_pyarrow() and (is_numeric or dtype == nw.Categorical):
        return _read_arrow_series(series)
    if implementation.is_pandas():
        if dtype == nw.Categorical and hasattr(series.to_native().dtype, "pyarrow_dtype"):
            return _read_arrow_series(series)
        return _read_pandas_series(series.to_native(), dtype, description)

    series = series.alias("values")  # Polars interprets some names as regular expressions
    if is_numeric:
        return series.cast(nw.Float32 if _is_low_precision(dtype) else nw.Float64).to_numpy()
    if series.null_count() == len(series):
        return np.full(len(series), np.nan, dtype=np.float32)
    if dtype in (nw.Time, nw.Object):
        return read_array_column(np.fromiter(series.to_list(), object, len(series)), description)
    if dtype not in (nw.String, nw.Categorical, nw.Enum):
        native_dtype = getattr(series.to_native(), "type", dtype)
        raise _create_type_error(description, f"dtype {native_dtype}")
    return _read_string_series(series)
