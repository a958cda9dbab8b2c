"""Binning and prediction for sparse matrices, implemented once for all backends."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpuboost.backends.protocol import Array, Backend, SparseColumns
from gpuboost.codegen.tracer import (
    I64,
    U64,
    F64Array,
    FeatureArray,
    I32Array,
    U64Array,
    repeat_step,
)
from gpuboost.data.bin_edges import BinEdges
from gpuboost.data.sparse import SparseMatrix
from gpuboost.formulas.keys import encode_key64
from gpuboost.formulas.links import Link
from gpuboost.model.packed_forest import PackedForest


@dataclass(frozen=True)
class BackendCsrMatrix:
    """A ``SparseMatrix`` in a backend's memory."""

    row_offsets: Array  # int64
    column_indices: Array  # int32
    values: Array  # float64
    fill_value: float  # the value of an implicit entry
    shape: tuple[int, int]  # (n_rows, n_features)


def upload_sparse_matrix(backend: Any, matrix: SparseMatrix) -> BackendCsrMatrix:
    """Upload ``matrix`` with float64 values. A GPU converts them after the transfer."""
    row_offsets, column_indices, values = matrix.get_csr_arrays()
    if backend.is_host:
        values = values.astype(np.float64)
    else:
        values = backend.upload_vector(values, np.float64).array
    return BackendCsrMatrix(
        row_offsets=backend.upload_array(row_offsets),
        column_indices=backend.upload_array(column_indices),
        values=values,
        fill_value=matrix.fill_value,
        shape=matrix.shape,
    )


def _bin_sparse_entry(
    entry_index: I64,
    values: F64Array,
    column_indices: I32Array,
    features: FeatureArray,
    edge_keys: U64Array,
    bin_indices: I32Array,
) -> None:
    """Find an entry's histogram bin by binary search among the ``edge_keys`` of its column."""

    def bisect_range(iteration: I64, first_bin: I64, n_bins: I64, key: U64) -> tuple[I64, I64]:
        half_size = n_bins >> 1
        middle_bin = first_bin + half_size
        return np.where(edge_keys[middle_bin] <= key, middle_bin, first_bin), n_bins - half_size

    column_index = column_indices[entry_index]
    first_bin = features["bin_offset"][column_index].astype(np.int64)
    n_bins = features["n_bins"][column_index].astype(np.int64)
    is_category = entry_index < 0  # always false, in a form that can be traced
    key = encode_key64(values[entry_index], is_category)
    n_iterations = np.where(n_bins > 256, 16, 8)
    bin_index, _ = repeat_step(n_iterations, bisect_range, (first_bin, n_bins), key)
    bin_indices[entry_index] = bin_index.astype(np.int32)


def bin_sparse_matrix(
    backend: Backend, matrix: BackendCsrMatrix, bin_edges: BinEdges
) -> SparseColumns:
    """Bin the stored entries, and find the bin of each feature's implicit entries."""
    edge_keys = bin_edges.compute_edge_keys(np.dtype(np.float64))
    fill_key = encode_key64(np.float64(matrix.fill_value), np.False_)
    n_lower_edges = np.add.reduceat(edge_keys <= fill_key, bin_edges.bin_offsets, dtype=np.int32)
    host_features = bin_edges.build_ordered_features()
    host_features["implicit_bin"] = n_lower_edges - 1

    features = backend.upload_array(host_features)
    bin_indices = backend.empty(matrix.values.shape, np.int32)
    backend.launch_elementwise(
        _bin_sparse_entry,
        len(bin_indices),
        matrix.values,
        matrix.column_indices,
        features,
        backend.upload_array(edge_keys),
        bin_indices,
        cost=20,
    )
    n_rows, n_features = matrix.shape
    return SparseColumns(matrix.row_offsets, bin_indices, features, (n_features, n_rows))


def predict_in_dense_blocks(
    backend: Backend,
    matrix: SparseMatrix,
    packed_forest: PackedForest,
    base_margins: np.ndarray,
    link: Link,
) -> np.ndarray:
    """Implement ``Backend.predict`` by densifying the used features, a block of rows at a time."""
    block_features = packed_forest.used_features.copy()
    block_features["column"] = np.arange(len(block_features))
    block_forest = replace(packed_forest, used_features=block_features)
    has_row_margins = base_margins.shape[1] > 1
    predictions = np.empty((len(base_margins), len(matrix)))
    for row_slice, block in matrix.iter_dense_blocks(packed_forest.used_features["column"]):
        block_margins = base_margins[:, row_slice] if has_row_margins else base_margins
        predictions[:, row_slice] = backend.predict(block, block_forest, block_margins, link)
    return predictions
