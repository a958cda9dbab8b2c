"""Predict by traversal, which supports every model and any number of rows.

A block of rows descends each tree together, one level at a time and without branches.
``block_keys`` is a flat (n_used_features, block rows) array, and ``forest_arrays`` is the trees,
nodes, category bits and node values of a ``PackedForest``.
"""

from typing import Any

import numpy as np
from numpy import uint64

from gpuboost.backends.numba.bin_search import gather_column_block
from gpuboost.backends.numba.predict_vector import (
    add_leaf_batch,
    count_batch_trees,
    estimate_addition_ns_per_row,
)
from gpuboost.backends.numba.runtime.intrinsics import disable_vectorization
from gpuboost.backends.numba.runtime.jit import (
    jit_inline,
    jit_inline_specialized,
    split_range,
    unbound_placeholder,
)
from gpuboost.backends.numba.runtime.thread_pool import ParallelExecutor, jit_parallel
from gpuboost.data.sparse import SparseMatrix
from gpuboost.data.strides import flatten_with_strides
from gpuboost.formulas.keys import get_key_formula, get_routing_formula
from gpuboost.model.packed_forest import PackedForest

_BLOCK_ROWS = 128

encode_key = unbound_placeholder
is_routed_left = unbound_placeholder
traverse_block = unbound_placeholder
HAS_VECTOR_LEAVES = False


@jit_inline
def get_child_index(node: np.record, key: int, is_left: bool, category_bits: np.ndarray) -> int:
    """``is_left`` is the result of the node's range test. A clear category bit overrides it."""
    uses_bitset = is_left & (node.first_bit >= 0) & (key != 0)
    bit_index = (node.first_bit + np.int64(key - node.low)) * uses_bitset
    range_child = node.left + 1 - is_left
    is_bit_clear = ((category_bits[uint64(bit_index >> 3)] >> (bit_index & 7)) & 1) == 0
    return range_child + (uses_bitset & is_bit_clear)


def _traverse_block(
    block_keys: np.ndarray,
    n_rows: int,
    forest_arrays: tuple,
    batch_nodes: np.ndarray,
    margins: np.ndarray,
    start: int,
) -> None:
    """Add every tree to ``margins[:, start : start + n_rows]``. ``batch_nodes`` is scratch."""
    trees, nodes, category_bits, node_values = forest_arrays
    for tree_index, tree in enumerate(trees):
        batch_index = tree_index % len(batch_nodes)
        node_indices = batch_nodes[batch_index]
        for i in range(n_rows):
            node_indices[i] = tree.root
        for _ in range(tree.depth if tree.has_only_ranges else 0):
            for i in range(n_rows):
                disable_vectorization()
                node = nodes[node_indices[i]]
                key = block_keys[uint64(node.used_feature) * uint64(_BLOCK_ROWS) + i]
                node_indices[i] = node.left + 1 - is_routed_left(key, node.low, node.span, False)
        for _ in range(0 if tree.has_only_ranges else tree.depth):
            for i in range(n_rows):
                disable_vectorization()
                node = nodes[node_indices[i]]
                key = block_keys[uint64(node.used_feature) * uint64(_BLOCK_ROWS) + i]
                is_left = is_routed_left(key, node.low, node.span, node.missing_left != 0)
                node_indices[i] = get_child_index(node, key, is_left, category_bits)
        if not HAS_VECTOR_LEAVES:
            block_margins = margins[tree.output, start:]
            for i in range(n_rows):
                disable_vectorization()
                block_margins[i] += node_values[node_indices[i]]
        elif batch_index == len(batch_nodes) - 1 or tree_index == len(trees) - 1:
            add_leaf_batch(node_values, batch_nodes[: batch_index + 1], n_rows, margins, start)


def _traverse_dense_rows(
    thread_index: int,
    n_threads: int,
    values: np.ndarray,
    row_stride: int,
    column_stride: int,
    used_features: np.ndarray,
    forest_arrays: tuple,
    key_buffers: np.ndarray,
    n_batch_trees: int,
    margins: np.ndarray,
) -> None:
    begin, end = split_range(margins.shape[1], thread_index, n_threads)
    block_keys = key_buffers[thread_index]
    batch_nodes = np.empty((n_batch_trees, _BLOCK_ROWS), np.uint32)
    block_values = np.empty(_BLOCK_ROWS, values.dtype)
    for start in range(begin, end, _BLOCK_ROWS):
        n_rows = uint64(min(_BLOCK_ROWS, end - start))
        for index in range(len(used_features)):
            offset = start * row_stride + used_features[index].column * column_stride
            gather_column_block(values, offset, row_stride, n_rows, index, block_values)
            is_category = used_features[index].is_category != 0
            feature_keys = block_keys[index * _BLOCK_ROWS :]
            for i in range(n_rows):
                feature_keys[i] = encode_key(block_values[i], is_category)
        traverse_block(block_keys, n_rows, forest_arrays, batch_nodes, margins, start)


def _traverse_sparse_rows(
    thread_index: int,
    n_threads: int,
    row_offsets: np.ndarray,
    column_indices: np.ndarray,
    values: np.ndarray,
    fill_value: float,
    column_to_used_feature: np.ndarray,
    used_features: np.ndarray,
    forest_arrays: tuple,
    key_buffers: np.ndarray,
    n_batch_trees: int,
    margins: np.ndarray,
) -> None:
    """``block_keys`` holds the key of ``fill_value``. Each block sets and resets its entries."""
    begin, end = split_range(margins.shape[1], thread_index, n_threads)
    block_keys = key_buffers[thread_index]
    batch_nodes = np.empty((n_batch_trees, _BLOCK_ROWS), np.uint32)
    for key_index in range(len(block_keys)):
        is_category = used_features[key_index // _BLOCK_ROWS].is_category != 0
        block_keys[key_index] = encode_key(fill_value, is_category)
    for start in range(begin, end, _BLOCK_ROWS):
        n_rows = min(_BLOCK_ROWS, end - start)
        for is_resetting in range(2):
            for i in range(n_rows):
                for entry in range(row_offsets[start + i], row_offsets[start + i + 1]):
                    index = column_to_used_feature[column_indices[entry]]
                    if index >= 0:
                        value = fill_value if is_resetting else values[entry]
                        is_category = used_features[index].is_category != 0
                        block_keys[index * _BLOCK_ROWS + i] = encode_key(value, is_category)
            if not is_resetting:
                traverse_block(
                    block_keys, uint64(n_rows), forest_arrays, batch_nodes, margins, start
                )


def estimate_traversal_ns_per_row(packed_forest: PackedForest) -> float:
    return (
        0.9 * packed_forest.total_depth
        + len(packed_forest.trees)
        + 0.7 * len(packed_forest.used_features)
    )


def add_margins_by_traversal(
    executor: ParallelExecutor, matrix: Any, packed_forest: PackedForest, margins: np.ndarray
) -> None:
    """Add the leaf values of a dense or sparse ``matrix`` to (n_outputs, n_rows) ``margins``."""
    dtype = matrix.dtype
    used_features = packed_forest.used_features
    traversal_ns_per_row = estimate_traversal_ns_per_row(packed_forest)
    ns_per_row = traversal_ns_per_row + estimate_addition_ns_per_row(packed_forest)
    n_threads = executor.choose_thread_count(len(matrix) * ns_per_row)
    if isinstance(matrix, SparseMatrix):
        column_to_used_feature = np.full(matrix.shape[1], -1, np.int32)
        column_to_used_feature[used_features["column"]] = np.arange(len(used_features))
        traverse_rows = _traverse_sparse_rows
        matrix_arguments = (*matrix.get_csr_arrays(), matrix.fill_value, column_to_used_feature)
    else:
        traverse_rows = _traverse_dense_rows
        matrix_arguments = flatten_with_strides(matrix)
    loop = jit_parallel(
        traverse_rows,
        encode_key=get_key_formula(dtype),
        traverse_block=jit_inline_specialized(
            _traverse_block,
            is_routed_left=get_routing_formula(dtype),
            HAS_VECTOR_LEAVES=packed_forest.has_vector_leaves,
        ),
    )
    forest_arrays = (
        packed_forest.trees,
        packed_forest.nodes,
        packed_forest.category_bits,
        packed_forest.node_values,
    )
    key_buffers = np.empty((n_threads, len(used_features) * _BLOCK_ROWS), f"u{dtype.itemsize}")
    arguments = used_features, forest_arrays, key_buffers, count_batch_trees(packed_forest), margins
    executor.run_on_threads(loop, n_threads, *matrix_arguments, *arguments)
