"""Convert a dense matrix of feature values to bin indices."""

import numpy as np
from numpy import uint64

from gpuboost.backends.numba.bin_search import (
    build_search_trees,
    gather_column_block,
    search_bin_indices,
)
from gpuboost.backends.numba.runtime.jit import split_range, unbound_placeholder
from gpuboost.backends.numba.runtime.thread_pool import ParallelExecutor, jit_parallel
from gpuboost.data.bin_edges import BinEdges
from gpuboost.data.strides import flatten_with_strides
from gpuboost.formulas.keys import get_key_formula

_BLOCK_ROWS = 256

encode_key = unbound_placeholder


def _bin_rows(
    thread_index: int,
    n_threads: int,
    values: np.ndarray,
    row_stride: int,
    column_stride: int,
    search_trees: np.ndarray,
    search_keys: np.ndarray,
    columns: np.ndarray,
) -> None:
    begin, end = split_range(columns.shape[1], thread_index, n_threads)
    block_values = np.empty(_BLOCK_ROWS, values.dtype)
    block_keys = np.empty((2, _BLOCK_ROWS), search_keys.dtype)
    for start in range(begin, end, _BLOCK_ROWS):
        n_rows = uint64(min(_BLOCK_ROWS, end - start))
        for feature_index in range(len(columns)):
            offset = start * row_stride + feature_index * column_stride
            gather_column_block(values, offset, row_stride, n_rows, feature_index, block_values)
            for i in range(n_rows):
                block_keys[0, i] = encode_key(block_values[i], False)
            search_tree = search_trees[feature_index]
            bin_indices = columns[feature_index, start:]
            search_bin_indices(block_keys, n_rows, search_tree, search_keys, bin_indices)


def bin_matrix(executor: ParallelExecutor, matrix: np.ndarray, bin_edges: BinEdges) -> np.ndarray:
    columns = np.empty(matrix.shape[::-1], bin_edges.dtype)
    # Bin 0 holds the missing values, and has no lower edge.
    edge_keys = np.delete(bin_edges.compute_edge_keys(matrix.dtype), bin_edges.bin_offsets)
    search_trees, search_keys = build_search_trees(edge_keys, bin_edges.bin_counts - 1)
    values, row_stride, column_stride = flatten_with_strides(matrix)
    loop = jit_parallel(_bin_rows, encode_key=get_key_formula(matrix.dtype))
    executor.run_parallel(
        loop, matrix.size, values, row_stride, column_stride, search_trees, search_keys, columns
    )
    return columns
