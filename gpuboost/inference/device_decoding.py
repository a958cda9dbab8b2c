"""Convert a table to a feature matrix on the GPU, so that the host makes no pass over its rows."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpuboost.data.adapters.table import Table
from gpuboost.data.dataset import Dataset
from gpuboost.data.partitioned_table import map_matrix_partitions
from gpuboost.data.raw_encoding import transform_raw_table
from gpuboost.data.raw_matrix import RawMatrix
from gpuboost.data.schema import Schema
from gpuboost.utils.device_arrays import to_host

# Takes a float matrix and its base margins, and returns a result per row.
RowFunction = Callable[[Any, np.ndarray], Any]

_MIN_HOST_VALUES = 1 << 17  # the host converts a smaller table faster than a GPU is set up
_BLOCK_BYTES = 256 << 20  # of decoded values, and of results with their converted copy


def _build_raw_matrix(dataset: Dataset, table: Table, schema: Schema) -> RawMatrix | None:
    """None if ``table`` needs no conversion, or one that only the host can make."""
    matrix = transform_raw_table(table, schema, dataset.missing, dataset.row_indices)
    if matrix is None:
        return None
    has_other_dtypes = isinstance(matrix.source, list) or matrix.source.dtype != matrix.dtype
    has_sentinels = not np.isnan(matrix.missing_sentinels).all()
    return matrix if has_other_dtypes or matrix.level_indices or has_sentinels else None


def decode_dataset(dataset: Dataset, schema: Schema, backend: Any) -> Any:
    """The feature matrix. A table on ``backend``'s GPU is converted there, keeping subnormals."""
    table = dataset.table
    if isinstance(table, Table) and backend.name == f"cuda:{table.device_id}":
        raw_matrix = _build_raw_matrix(dataset, table, schema)
        if raw_matrix is not None:
            return backend.decode_matrix(raw_matrix)
    return dataset.build_matrix(schema, backend.name)


def _map_host_blocks(
    function: RowFunction,
    matrix: RawMatrix,
    backend: Any,
    base_margins: np.ndarray,
    result_width: int,
) -> np.ndarray:
    """Upload, decode and evaluate a host matrix in blocks that bound the device memory."""
    n_rows, n_columns = matrix.shape
    rows_per_block = max(_BLOCK_BYTES // (n_columns * matrix.dtype.itemsize + 12 * result_width), 1)
    results = []
    for start in range(0, n_rows, rows_per_block):
        rows = slice(start, start + rows_per_block)
        block_margins = base_margins if base_margins.shape[1] == 1 else base_margins[:, rows]
        block = matrix.slice_rows(rows)
        results.append(to_host(function(backend.decode_matrix(block), block_margins)))
    return results[0] if len(results) == 1 else np.concatenate(results)


def map_rows(
    function: RowFunction,
    dataset: Dataset,
    schema: Schema,
    backend: Any,
    base_margins: np.ndarray,
    result_width: int,
) -> Any:
    """Apply ``function(matrix, base_margins)``, which returns ``result_width`` values per row."""
    if isinstance(dataset.table, Table) and not backend.is_host:
        table = dataset.table.to_device(backend.name)
        is_on_device = table.device_id is not None
        if is_on_device or dataset.num_row() * table.n_columns >= _MIN_HOST_VALUES:
            raw_matrix = _build_raw_matrix(dataset, table, schema)
            if raw_matrix is not None and is_on_device:
                return function(backend.decode_matrix(raw_matrix), base_margins)
            if raw_matrix is not None:
                return _map_host_blocks(function, raw_matrix, backend, base_margins, result_width)
    return map_matrix_partitions(function, dataset.build_matrix(schema, backend.name), base_margins)
