"""Encode a table as one float matrix, with NaN for missing values and level indices for categories.

The matrix is float32 if that is exact and float64 otherwise, and is C- or Fortran-contiguous. It
may be the caller's array, so it must not be written to. A numeric array on a GPU stays a CuPy
array, and a sparse one becomes a ``SparseMatrix``.

Throughout, ``missing`` is the missing-value sentinel or None, and ``row_indices`` selects the rows
to encode, or all rows if it is None.
"""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.sparse

from gpuboost.data import category_codes
from gpuboost.data.adapters.columns import (
    CategoricalValues,
    ColumnValues,
    to_categorical_values,
    to_float_array,
)
from gpuboost.data.adapters.parquet import is_partition_key
from gpuboost.data.adapters.table import Table
from gpuboost.data.column_encoding import (
    EMPTY_COLUMN,
    convert_partition_key,
    encode_column,
    encode_numeric_values,
    infer_categorical_column,
    infer_temporal_column,
)
from gpuboost.data.empty_columns import find_empty_columns
from gpuboost.data.schema import MAX_LEVELS, ColumnSchema, Schema
from gpuboost.data.sparse import SparseMatrix
from gpuboost.data.temporal import TemporalValues


def parse_missing_sentinel(missing: Any) -> float | None:
    """Validate the ``missing`` parameter. Returns None if NaN is the only missing value."""
    if missing is None or missing is np.nan:
        return None
    if not isinstance(missing, numbers.Real):
        raise TypeError(f"missing must be a number, not {missing!r}")
    return None if math.isnan(missing) else float(missing)


def read_training_column(
    table: Table,
    column_index: int,
    is_categorical: bool,
    missing: float | None,
    row_selector: slice | np.ndarray,
    is_implicit_missing: bool = False,
) -> ColumnValues:
    """Read the selected rows of a column. Numbers have NaN for ``missing``.

    If ``is_categorical``, integers beyond 2**53 are returned as categories, which are exact.
    """
    values = table.read_column(column_index, is_implicit_missing)
    if isinstance(values, np.ndarray):
        precision = table.get_numeric_column_schema(column_index).kind
        values = encode_numeric_values(values, precision, missing)
        if is_categorical:
            values = table.restore_large_integers(column_index, values)
    if isinstance(values, TemporalValues):
        return TemporalValues(values.seconds[row_selector], values.kind)
    if isinstance(values, CategoricalValues):
        return CategoricalValues(values.codes[row_selector], values.levels, values.is_ordered)
    return values[row_selector]


def infer_and_encode_column(
    table: Table,
    column_index: int,
    missing: float | None,
    row_selector: slice | np.ndarray,
    is_implicit_missing: bool = False,
) -> tuple[ColumnSchema, np.ndarray]:
    """Infer the schema of one column from the selected rows, and return it with their values."""
    is_categorical = column_index in table.categorical_indices
    values = read_training_column(
        table, column_index, is_categorical, missing, row_selector, is_implicit_missing
    )
    description = table.describe_column(column_index)
    if isinstance(values, TemporalValues):
        return infer_temporal_column(values, slice(None))
    if isinstance(values, np.ndarray):
        if not is_categorical:
            is_empty = np.isnan(values[0]) and np.isnan(values).all()  # usually avoids the scan
            if is_empty:
                return EMPTY_COLUMN, values
            return table.get_numeric_column_schema(column_index), values
        values = to_categorical_values(values)
    has_values = (values.codes >= 0).any()
    column = infer_categorical_column(values) if has_values else EMPTY_COLUMN
    return column, encode_column(values, column, missing, description)


def infer_array_columns(
    table: Table,
    missing: float | None,
    row_indices: np.ndarray | None,
    is_implicit_missing: bool = False,
) -> list[ColumnSchema]:
    """Return the schema of each column of a numeric array, ignoring its feature types."""
    columns = [table.get_numeric_column_schema(0)] * table.n_columns
    for column_index in find_empty_columns(table.data, missing, row_indices, is_implicit_missing):
        columns[column_index] = EMPTY_COLUMN
    return columns


def _infer_and_encode_array(
    table: Table, missing: float | None, row_indices: np.ndarray | None, n_threads: int
) -> tuple[Schema, Any] | None:
    """Infer the schema of a numeric array and encode all its columns at once.

    Returns None if a categorical column is empty or has values other than category codes. The
    array must then be read column by column.
    """
    numeric_columns = (table.get_numeric_column_schema(0),) * table.n_columns
    numeric_schema = Schema(numeric_columns, table.feature_names, missing)
    matrix = transform_table(table, numeric_schema, missing, row_indices)

    columns = infer_array_columns(table, missing, row_indices)
    categorical_indices = sorted(table.categorical_indices)
    unique_values = category_codes.find_unique_values(matrix, categorical_indices, n_threads)
    columns_to_recode = {}
    for column_index, codes in zip(categorical_indices, unique_values, strict=True):
        if not len(codes) or not category_codes.are_category_codes(codes[: MAX_LEVELS + 1]):
            return None
        columns[column_index] = ColumnSchema("category", tuple(map(int, codes)))
        if codes[-1] != len(codes) - 1:  # otherwise each code is its own level index
            columns_to_recode[column_index] = columns[column_index]
    schema = Schema(tuple(columns), table.feature_names, missing)
    return schema, category_codes.recode_categories(matrix, columns_to_recode)


def infer_schema_and_transform(
    table: Table, missing: float | None, row_indices: np.ndarray | None, n_threads: int = 1
) -> tuple[Schema, Any]:
    """Infer the schema from the selected training rows, and return it with their matrix."""
    if table.is_numeric_array:
        schema_and_matrix = _infer_and_encode_array(table, missing, row_indices, n_threads)
        if schema_and_matrix is not None:
            return schema_and_matrix
    row_selector = slice(None) if row_indices is None else row_indices
    columns = []
    encoded_columns = []
    for column_index in range(table.n_columns):
        column, values = infer_and_encode_column(table, column_index, missing, row_selector)
        columns.append(column)
        encoded_columns.append(values)
    return Schema(tuple(columns), table.feature_names, missing), np.stack(encoded_columns).T


def index_column_names(names: Sequence[str], model_names: Sequence[str]) -> dict[str, int]:
    """Return the index of each of ``names``, also by the name that LightGBM stores for it.

    LightGBM replaces spaces with underscores. An exact name takes precedence, and a column that
    is in ``model_names`` has no second name.
    """
    indices = {name: index for index, name in enumerate(names)}
    unmatched_names = sorted(indices.keys() - model_names)
    return {name.replace(" ", "_"): indices[name] for name in unmatched_names} | indices


def get_column_indices(table: Table, schema: Schema) -> list[int]:
    """Return the index in ``table`` of each schema column, matched by name if both have names."""
    if table.feature_names is not None and schema.feature_names is not None:
        name_to_index = index_column_names(table.feature_names, schema.feature_names)
        missing_names = [name for name in schema.feature_names if name not in name_to_index]
        if missing_names:
            raise ValueError(
                "feature_names mismatch: "
                f"X lacks columns that the model was trained on: {missing_names}"
            )
        return [name_to_index[name] for name in schema.feature_names]
    is_padded = table.has_implicit_columns and table.n_columns < len(schema.columns)
    if table.n_columns != len(schema.columns) and not is_padded:
        raise ValueError(
            f"X has {table.n_columns} features, but gpuboost is expecting "
            f"{len(schema.columns)} features as input"
        )
    return list(range(len(schema.columns)))


def _ensure_contiguous(matrix: np.ndarray) -> np.ndarray:
    """Return ``matrix`` if it is aligned and contiguous in either order, else a C-order copy."""
    flags = matrix.flags
    is_contiguous = flags.c_contiguous or flags.f_contiguous
    is_aligned = getattr(flags, "aligned", True)  # CuPy does not have this flag
    return matrix if is_contiguous and is_aligned else matrix.copy(order="C")


def _encode_numeric_array(
    array: Any, precision: str, missing: float | None, implicit_value: float
) -> Any:
    """Encode a dense or CSR array. ``implicit_value`` is the value of CSR's implicit entries."""
    if not scipy.sparse.issparse(array):
        return _ensure_contiguous(encode_numeric_values(to_float_array(array), precision, missing))
    stored_values = encode_numeric_values(to_float_array(array.data), precision, missing)
    implicit_values = np.full(1, implicit_value, stored_values.dtype)
    fill_value = encode_numeric_values(implicit_values, precision, missing)[0]
    csr = scipy.sparse.csr_array((stored_values, array.indices, array.indptr), array.shape)
    return SparseMatrix(csr if array.has_sorted_indices else csr.sorted_indices(), fill_value)


def has_numeric_codes(schema: Schema, precision: str, missing: float | None) -> bool:
    """Return whether all unordered levels are category codes that numeric encoding preserves."""

    def are_levels_preserved(levels: tuple) -> bool:
        if not category_codes.are_category_codes(levels):
            return False
        encoded_levels = encode_numeric_values(np.array(levels, np.float64), precision, missing)
        return np.array_equal(encoded_levels, levels)

    cache = schema.numeric_code_cache
    cache_key = (precision, missing)
    if cache_key not in cache:
        cache[cache_key] = all(
            are_levels_preserved(column.levels) for column in schema.unordered_columns.values()
        )
    return cache[cache_key]


def transform_table(
    table: Table, schema: Schema, missing: float | None, row_indices: np.ndarray | None
) -> Any:
    """Encode ``table`` with a training schema. ``missing`` overrides the schema's sentinel."""
    table = table.pad_columns(len(schema.columns))
    column_indices = get_column_indices(table, schema)
    if missing is None:
        missing = schema.missing

    precision = schema.common_precision if table.is_numeric_array else None
    if precision is not None and has_numeric_codes(schema, precision, missing):
        array = table.data if row_indices is None else table.data[row_indices]
        if column_indices != list(range(table.n_columns)):
            array = array[:, column_indices]
        implicit_value = np.nan if schema.is_implicit_missing else 0
        matrix = _encode_numeric_array(array, precision, missing, implicit_value)
        return category_codes.recode_categories(matrix, schema.unordered_columns)

    row_selector = slice(None) if row_indices is None else row_indices
    encoded_columns = []
    for column_index, column in zip(column_indices, schema.columns, strict=True):
        if column.kind == "empty":
            encoded_values = np.full(table.n_rows, np.nan, np.float32)
        else:
            values = table.read_column(column_index, schema.is_implicit_missing)
            if column.has_large_levels:
                values = table.restore_large_integers(column_index, values)
            if table.is_frame and is_partition_key(table.data.to_native(), column_index):
                values = convert_partition_key(values, column)
            description = table.describe_column(column_index)
            encoded_values = encode_column(values, column, missing, description)
        encoded_columns.append(encoded_values[row_selector])
    return np.stack(encoded_columns).T
