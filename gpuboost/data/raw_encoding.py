"""The GPU counterpart of ``data.encoding``, which returns a ``RawMatrix`` for kernels to decode.

A column that needs a conversion the kernels do not implement, such as rounding to a lower
precision, is encoded on the host. The public functions return None if the whole table must be.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse

from gpuboost.data.adapters.columns import (
    CategoricalValues,
    ColumnValues,
    get_float_dtype,
    to_float_array,
)
from gpuboost.data.adapters.table import Table
from gpuboost.data.category_codes import are_category_codes
from gpuboost.data.column_encoding import (
    EMPTY_COLUMN,
    encode_column,
    infer_categorical_column,
    infer_temporal_column,
)
from gpuboost.data.encoding import get_column_indices, has_numeric_codes, infer_array_columns
from gpuboost.data.raw_matrix import RAW_DTYPES, RawMatrix
from gpuboost.data.schema import MAX_LEVELS, ColumnSchema, Schema
from gpuboost.data.temporal import TemporalValues
from gpuboost.utils.device_arrays import to_host

# Takes a matrix and the number of possible codes of each categorical column, by column index.
# Returns the codes that occur in each of those columns, or None if one has any other value.
CodeFinder = Callable[[RawMatrix, dict[int, int]], dict[int, np.ndarray] | None]

_MAX_CATEGORICAL_COLUMNS = 1024  # a `CodeFinder` allocates MAX_LEVELS bytes of flags per column
_PROBE_ROWS = 4096
_MISSING_CODE = -1.0


def _round_sentinel(missing: float | None, dtype: np.dtype) -> float:
    """Round ``missing`` to the precision in which values of ``dtype`` are compared with it."""
    with np.errstate(over="ignore"):
        return np.nan if missing is None else float(get_float_dtype(dtype).type(missing))


def _needs_host_conversion(dtype: np.dtype, precision: str) -> bool:
    """Return whether the kernels cannot read ``dtype``, or ``precision`` requires rounding it."""
    return dtype not in RAW_DTYPES or np.dtype(precision).itemsize < get_float_dtype(dtype).itemsize


def _is_raw_array(table: Table) -> bool:
    is_dense = table.is_numeric_array and not scipy.sparse.issparse(table.data)
    return is_dense and table.data.dtype in RAW_DTYPES


def _build_level_indices(column: ColumnSchema) -> np.ndarray:
    """Map each code to its level index, or to NaN, for a column whose levels are integer codes."""
    levels = np.array(column.levels, np.intp)
    level_indices = np.full(levels.max(initial=0) + 1, np.nan, np.float32)
    level_indices[levels] = np.arange(len(levels))
    return level_indices


def _wrap_columns(
    arrays: list[Any],
    missing_sentinels: list[float],
    row_indices: np.ndarray | None,
    level_indices: dict[int, np.ndarray],
) -> RawMatrix:
    """Wrap 1-D arrays in a matrix of the narrowest float dtype that represents all of them."""
    # float32 represents every code below 2**24 exactly, and rounds no other integer to such a code.
    float_dtypes = {
        get_float_dtype(array.dtype)
        for column_index, array in enumerate(arrays)
        if array.dtype.kind == "f" or not 0 < len(level_indices.get(column_index, ())) < 2**24
    }
    dtype = np.result_type(np.float32, *float_dtypes)
    return RawMatrix(arrays, dtype, np.array(missing_sentinels), row_indices, level_indices)


def _wrap_array(
    array: Any,
    missing: float | None,
    row_indices: np.ndarray | None,
    categorical_columns: dict[int, ColumnSchema],
) -> RawMatrix:
    """Wrap a 2-D array in which ``categorical_columns`` contain integer codes."""
    missing_sentinels = np.full(array.shape[1], _round_sentinel(missing, array.dtype))
    level_indices = {
        column_index: _build_level_indices(column)
        for column_index, column in categorical_columns.items()
    }
    dtype = get_float_dtype(array.dtype)
    return RawMatrix(array, dtype, missing_sentinels, row_indices, level_indices)


def _transform_column(
    values: ColumnValues, column: ColumnSchema, missing: float | None, description: str
) -> tuple[Any, float, np.ndarray | None]:
    """Return the source array, its missing-value sentinel and, for codes, the level indices."""
    if isinstance(values, CategoricalValues):
        if values.levels and not column.is_numeric:
            all_levels = CategoricalValues(np.arange(len(values.levels)), values.levels)
            try:
                level_indices = encode_column(all_levels, column, missing, description)
            except TypeError:
                pass  # a type mismatch is an error only if a level occurs, which the host checks
            else:
                return values.codes, _MISSING_CODE, level_indices
        values = CategoricalValues(to_host(values.codes), values.levels)
    elif not isinstance(values, TemporalValues):
        if column.is_float and not _needs_host_conversion(values.dtype, column.kind):
            return values, _round_sentinel(missing, values.dtype), None
        if column.levels and are_category_codes(column.levels) and values.dtype in RAW_DTYPES:
            return values, np.nan, _build_level_indices(column)
        values = to_float_array(to_host(values))
    return encode_column(values, column, missing, description), np.nan, None


def _transform_frame(
    table: Table,
    schema: Schema,
    missing: float | None,
    row_indices: np.ndarray | None,
    read_column: Callable[[int], ColumnValues],
) -> RawMatrix:
    arrays = []
    missing_sentinels = []
    level_indices = {}
    source_indices = get_column_indices(table, schema)
    for column_index, column in enumerate(schema.columns):
        if column.kind == "empty":
            arrays.append(np.broadcast_to(np.float32(np.nan), table.n_rows))
            missing_sentinels.append(np.nan)
            continue
        source_index = source_indices[column_index]
        if column.has_large_levels:
            values = table.restore_large_integers(source_index, table.read_column(source_index))
        else:
            values = read_column(source_index)
        array, sentinel, column_level_indices = _transform_column(
            values, column, missing, table.describe_column(source_index)
        )
        arrays.append(array)
        missing_sentinels.append(sentinel)
        if column_level_indices is not None:
            level_indices[column_index] = column_level_indices
    return _wrap_columns(arrays, missing_sentinels, row_indices, level_indices)


def transform_raw_table(
    table: Table, schema: Schema, missing: float | None, row_indices: np.ndarray | None
) -> RawMatrix | None:
    """Return the raw form of ``encoding.transform_table``, or None if there is none."""
    if missing is None:
        missing = schema.missing
    if table.is_frame:
        return _transform_frame(table, schema, missing, row_indices, table.read_raw_column)
    has_schema_order = get_column_indices(table, schema) == list(range(table.n_columns))
    precision = schema.common_precision
    if not has_schema_order or precision is None or not _is_raw_array(table):
        return None
    if _needs_host_conversion(table.data.dtype, precision):
        return None
    if not has_numeric_codes(schema, precision, missing):
        return None
    return _wrap_array(table.data, missing, row_indices, schema.unordered_columns)


def _is_all_missing(values: Any, missing: float | None, row_indices: np.ndarray | None) -> bool:
    """Return whether all selected rows are missing. The first rows usually avoid a full scan."""
    sentinel = _round_sentinel(missing, values.dtype)

    def are_rows_missing(rows: Any) -> bool:
        floats = to_float_array(to_host(rows))
        return bool((np.isnan(floats) | (floats == sentinel)).all())

    if row_indices is None:
        return are_rows_missing(values[:_PROBE_ROWS]) and are_rows_missing(values)
    first_rows = values[row_indices[:_PROBE_ROWS]]
    return are_rows_missing(first_rows) and are_rows_missing(values[row_indices])


def _infer_and_transform_array(
    table: Table, missing: float | None, row_indices: np.ndarray | None, find_codes: CodeFinder
) -> tuple[Schema, RawMatrix] | None:
    code_counts = dict.fromkeys(sorted(table.categorical_indices), MAX_LEVELS)
    codes_by_column = find_codes(_wrap_array(table.data, missing, row_indices, {}), code_counts)
    if codes_by_column is None or any(len(codes) == 0 for codes in codes_by_column.values()):
        return None
    columns = infer_array_columns(table, missing, row_indices)
    for column_index, codes in codes_by_column.items():
        columns[column_index] = ColumnSchema("category", tuple(codes.tolist()))
    schema = Schema(tuple(columns), table.feature_names, missing)
    return schema, _wrap_array(table.data, missing, row_indices, schema.unordered_columns)


def _infer_categorical_columns(
    values_by_column: dict[int, Any],
    missing: float | None,
    row_indices: np.ndarray | None,
    find_codes: CodeFinder,
) -> dict[int, ColumnSchema] | None:
    """Infer the levels of a frame's categorical columns with one call of ``find_codes``.

    Each of ``values_by_column`` is a ``CategoricalValues`` or a numeric array of codes.
    """
    arrays = []
    missing_sentinels = []
    code_counts = []
    for values in values_by_column.values():
        if isinstance(values, CategoricalValues):
            arrays.append(values.codes)
            missing_sentinels.append(_MISSING_CODE)
            code_counts.append(len(values.levels))
        else:
            arrays.append(values)
            missing_sentinels.append(_round_sentinel(missing, values.dtype))
            code_counts.append(MAX_LEVELS)
    matrix = _wrap_columns(arrays, missing_sentinels, row_indices, {})
    observed_codes = find_codes(matrix, dict(enumerate(code_counts)))
    if observed_codes is None:
        return None

    columns = {}
    for column_index, codes in zip(values_by_column, observed_codes.values(), strict=True):
        values = values_by_column[column_index]
        if not len(codes):
            columns[column_index] = EMPTY_COLUMN
        elif isinstance(values, CategoricalValues):
            observed_values = CategoricalValues(codes, values.levels, values.is_ordered)
            columns[column_index] = infer_categorical_column(observed_values)
        else:
            columns[column_index] = ColumnSchema("category", tuple(codes.tolist()))
    return columns


def _infer_and_transform_frame(
    table: Table, missing: float | None, row_indices: np.ndarray | None, find_codes: CodeFinder
) -> tuple[Schema, RawMatrix] | None:
    column_values = [table.read_raw_column(index) for index in range(table.n_columns)]
    row_selector = slice(None) if row_indices is None else row_indices
    columns: dict[int, ColumnSchema] = {}
    categorical_values: dict[int, ColumnValues] = {}
    for column_index, values in enumerate(column_values):
        if isinstance(values, CategoricalValues):
            categorical_values[column_index] = values
        elif isinstance(values, TemporalValues):
            columns[column_index], _ = infer_temporal_column(values, row_selector)
        elif table.get_numeric_column_schema(column_index).kind == "float16":
            return None
        elif column_index in table.categorical_indices:
            categorical_values[column_index] = values
        elif _is_all_missing(values, missing, row_indices):
            columns[column_index] = EMPTY_COLUMN
        else:
            columns[column_index] = table.get_numeric_column_schema(column_index)
    if categorical_values:
        categorical_columns = _infer_categorical_columns(
            categorical_values, missing, row_indices, find_codes
        )
        if categorical_columns is None:
            return None
        columns.update(categorical_columns)
    ordered_columns = tuple(columns[index] for index in range(table.n_columns))
    schema = Schema(ordered_columns, table.feature_names, missing)
    return schema, _transform_frame(table, schema, missing, row_indices, column_values.__getitem__)


def infer_raw_schema_and_transform(
    table: Table, missing: float | None, row_indices: np.ndarray | None, find_codes: CodeFinder
) -> tuple[Schema, RawMatrix] | None:
    """Return the raw form of ``encoding.infer_schema_and_transform``, or None if there is none."""
    if len(table.categorical_indices) > _MAX_CATEGORICAL_COLUMNS:
        return None
    if table.is_frame:
        return _infer_and_transform_frame(table, missing, row_indices, find_codes)
    if _is_raw_array(table):
        return _infer_and_transform_array(table, missing, row_indices, find_codes)
    return None
