"""Schema inference for one column, and encoding of its values as floats.

Throughout, ``description`` identifies the column in error messages, and ``missing`` is the
missing-value sentinel or None.
"""

from contextlib import suppress
from typing import cast

import numpy as np

from gpuboost.data.adapters.columns import (
    MAX_EXACT_INTEGER,
    CategoricalValues,
    ColumnValues,
    Level,
    is_beyond_exact_range,
    to_categorical_values,
    to_float_array,
)
from gpuboost.data.schema import ColumnKind, ColumnSchema
from gpuboost.data.temporal import TEMPORAL_KIND_DESCRIPTIONS, TemporalValues

EMPTY_COLUMN = ColumnSchema("empty")


def build_categorical_column(levels: set) -> ColumnSchema:
    """Return an unordered categorical column with sorted levels: numbers first, then strings."""
    sorted_levels = sorted(levels, key=lambda level: (isinstance(level, str), level))
    return ColumnSchema("category", tuple(sorted_levels))


def find_observed_codes(values: CategoricalValues) -> list[int]:
    """Return the ascending codes that occur in ``values``, without the missing code."""
    return np.flatnonzero(np.bincount(values.codes.astype(np.intp) + 1)[1:]).tolist()


def infer_categorical_column(values: CategoricalValues) -> ColumnSchema:
    """Return the schema of a categorical column.

    An ordered column keeps all its levels in their order. An unordered column has the levels that
    occur, sorted by value, so the result does not depend on the container's codes.
    ``category_pooling`` limits their number afterwards.
    """
    levels = values.levels
    if values.is_ordered:
        return ColumnSchema("ordinal", tuple(dict.fromkeys(levels)))
    observed_levels = {levels[code] for code in find_observed_codes(values)}
    return build_categorical_column(observed_levels)


def infer_temporal_column(
    values: TemporalValues, row_selector: slice | np.ndarray
) -> tuple[ColumnSchema, np.ndarray]:
    """Return the schema and the values, in seconds, of the selected rows of a temporal column."""
    seconds = values.seconds[row_selector]
    if np.isnan(seconds).all():
        return EMPTY_COLUMN, seconds
    return ColumnSchema(cast(ColumnKind, values.kind)), seconds


def describe_column_kind(column: ColumnSchema) -> str:
    """Describe the type of a training column, for error messages."""
    if column.is_numeric:
        return TEMPORAL_KIND_DESCRIPTIONS.get(column.kind, "numbers")
    if column.kind == "ordinal":
        return "ordered categories"
    return "text" if any(isinstance(level, str) for level in column.levels) else "categories"


def _describe_values(values: ColumnValues) -> str | None:
    """Describe the type of ``values``, for error messages. Returns None if all are missing."""
    if isinstance(values, TemporalValues):
        return None if np.isnan(values.seconds).all() else TEMPORAL_KIND_DESCRIPTIONS[values.kind]
    if isinstance(values, CategoricalValues):
        return "text or categories" if (values.codes >= 0).any() else None
    return None if np.isnan(values).all() else "numbers"


def encode_numeric_values(values: np.ndarray, precision: str, missing: float | None) -> np.ndarray:
    """Round ``values`` to ``precision`` and replace ``missing`` by NaN. May return ``values``."""
    with np.errstate(over="ignore"):
        if precision in ("float16", "float32"):
            values = values.astype(precision, copy=False)
        if missing is not None:
            is_missing = values == values.dtype.type(missing)
            # On a GPU, testing `any()` would synchronize the stream.
            if not isinstance(values, np.ndarray) or is_missing.any():
                values = np.where(is_missing, np.nan, values)
    return to_float_array(values)


def _encode_temporal_values(
    values: ColumnValues, column: ColumnSchema, n_rows: int, description: str
) -> np.ndarray:
    """Encode a column if ``values`` or ``column`` is temporal.

    Their kinds must be equal, unless one of them has only missing values.
    """
    if isinstance(values, TemporalValues) and values.kind == column.kind:
        return values.seconds
    if column.kind != "empty":
        actual_kind = _describe_values(values)
        if actual_kind is not None:
            raise TypeError(
                f"{description} holds {actual_kind}, "
                f"but it held {describe_column_kind(column)} in training"
            )
    return np.full(n_rows, np.nan, np.float32)


def _get_level_code(level: Level, column: ColumnSchema) -> float:
    """Return the index of ``level`` in ``column.levels``, or NaN if it was not seen in training."""
    if isinstance(level, float) and level not in column.level_to_code and abs(level) < 3e38:
        # A float32 0.1 that was widened to float64 still matches the level 0.1.
        float32_level = np.float32(level)
        if float(float32_level) == level:
            level = float(str(float32_level))
    elif (
        type(level) is int and abs(level) > MAX_EXACT_INTEGER and level not in column.level_to_code
    ):
        # An integer matches the float level that it rounds to, but no other integer.
        code = column.level_to_code.get(float(level))
        return code if code is not None and isinstance(column.levels[code], float) else np.nan
    return column.level_to_code.get(level, np.nan)


def _check_categories_are_codes(values: CategoricalValues, description: str) -> None:
    """Check that each category that occurs equals its code, for a column with unnamed levels.

    The model was trained on the codes, and the mapping from categories to those codes is not known.
    """
    for code in find_observed_codes(values):
        if values.levels[code] != code:
            raise TypeError(
                f"{description} has the category {values.levels[code]!r}, but the model file "
                "does not name this column's categories. Pass the integer codes used in training "
                "(pandas' .cat.codes)"
            )


def _encode_categorical_values(
    values: CategoricalValues, column: ColumnSchema, missing: float | None, description: str
) -> np.ndarray:
    """Encode categorical values as the level indices, or as the numbers, that ``column`` has."""
    if column.kind == "empty":
        return np.full(len(values.codes), np.nan, np.float32)

    # In these sets, True denotes string levels and False for numeric levels.
    actual_types = {isinstance(level, str) for level in values.levels}
    if column.is_numeric:
        expected_types = {False}
    else:
        expected_types = {isinstance(level, str) for level in column.levels}
    if expected_types and actual_types.isdisjoint(expected_types) and (values.codes >= 0).any():
        if True in actual_types:
            raise TypeError(f"{description} holds text, but it held numbers in training")
        raise TypeError(f"{description} holds numbers, but it held text in training")

    # The last entry of each lookup table is for the missing code, -1.
    if column.is_numeric:
        if len(actual_types) > 1:
            raise TypeError(f"{description} holds some text, but it held numbers in training")
        numeric_levels = [np.nan if isinstance(level, str) else level for level in values.levels]
        lookup_table = np.array([*numeric_levels, np.nan], np.float64)
        return encode_numeric_values(lookup_table[values.codes], column.kind, missing)
    level_codes = [_get_level_code(level, column) for level in values.levels]
    return np.array([*level_codes, np.nan], np.float32)[values.codes]


def encode_column(
    values: ColumnValues, column: ColumnSchema, missing: float | None, description: str
) -> np.ndarray:
    """Encode one column as floats of shape (n_rows,). An unseen category becomes NaN."""
    if isinstance(values, TemporalValues):
        return _encode_temporal_values(values, column, len(values.seconds), description)
    if column.is_temporal:
        n_rows = len(values.codes if isinstance(values, CategoricalValues) else values)
        return _encode_temporal_values(values, column, n_rows, description)
    if isinstance(values, np.ndarray):
        if column.is_numeric or column.kind == "empty":
            return encode_numeric_values(values, column.kind, missing)
        if is_beyond_exact_range(values).any() and any(
            type(level) is int and abs(level) > MAX_EXACT_INTEGER for level in column.levels
        ):
            raise TypeError(
                f"{description} has categories beyond 2**53, which floats cannot distinguish: "
                "pass it with an integer or a categorical dtype"
            )
        values = to_categorical_values(values)
    elif column.has_unnamed_levels:
        _check_categories_are_codes(values, description)
    return _encode_categorical_values(values, column, missing, description)


def convert_partition_key(values: ColumnValues, column: ColumnSchema) -> ColumnValues:
    """Return a Parquet partition key as text or as integers, whichever ``column`` had in training.

    Its inferred type depends on which directories exist: "11" is text only beside "01".
    """
    is_text_expected = any(isinstance(level, str) for level in column.levels)
    if is_text_expected and isinstance(values, np.ndarray):
        values = to_categorical_values(values)
        return CategoricalValues(values.codes, [str(level) for level in values.levels], False)
    if not is_text_expected and isinstance(values, CategoricalValues):
        with suppress(ValueError):  # `encode_column` reports other text
            return CategoricalValues(values.codes, [int(level) for level in values.levels], False)
    return values
