"""Predict many rows: bin each block by the model's thresholds, then use SIMD evaluation.

See ``predict_plan`` for the terms. If binning costs more than it saves, or a split has a category
bitset, ``predict_traversal`` is used instead.
"""

from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy import uint64

from gpuboost.backends.links import apply_link
from gpuboost.backends.numba import predict_traversal
from gpuboost.backends.numba.bin_search import gather_column_block, search_bin_indices
from gpuboost.backends.numba.predict_plan import PAGE_ROWS, SimdPlan, build_simd_plan
from gpuboost.backends.numba.predict_simd import (
    ROWS_PER_VECTOR,
    accumulate_leaf_values,
    compute_leaf_indices,
)
from gpuboost.backends.numba.predict_vector import (
    add_leaf_batch,
    count_batch_trees,
    estimate_addition_ns_per_row,
)
from gpuboost.backends.numba.runtime.intrinsics import disable_vectorization
from gpuboost.backends.numba.runtime.jit import jit_inline, split_range, unbound_placeholder
from gpuboost.backends.numba.runtime.simd import allocate_aligned_bytes
from gpuboost.backends.numba.runtime.thread_pool import jit_parallel
from gpuboost.data.strides import flatten_with_strides
from gpuboost.formulas.keys import get_key_formula
from gpuboost.formulas.links import Link
from gpuboost.model.packed_forest import PackedForest

_CHUNK_ROWS = 128  # rows of a block that are binned together
_MIN_SIMD_ROWS = ROWS_PER_VECTOR
_PLAN_NANOSECONDS_PER_NODE = 150

encode_key = unbound_placeholder
HAS_VECTOR_LEAVES = False

_plan_cache: WeakKeyDictionary[PackedForest, SimdPlan | None] = WeakKeyDictionary()


@jit_inline
def _traverse_one_level(
    steps: np.ndarray,
    block_bins: np.ndarray,
    n_rows: int,
    has_min_bins: bool,
    node_indices: np.ndarray,
) -> None:
    for i in range(n_rows):
        disable_vectorization()
        step = steps[node_indices[i]]
        bin_index = block_bins[uint64(step.column_offset) + i]
        is_right = np.uint8(bin_index - step.first_right) <= step.right_span
        if has_min_bins:
            is_right &= bin_index >= step.min_bin
        node_indices[i] = step.left + is_right


def _add_margins_by_simd(
    thread_index: int,
    n_threads: int,
    values: np.ndarray,
    row_stride: int,
    column_stride: int,
    plan: tuple,
    bin_buffers: np.ndarray,
    n_batch_trees: int,
    margins: np.ndarray,
) -> None:
    """Each thread's row of ``bin_buffers`` holds a block's pages, and then its leaf indices."""
    (
        page_features,
        search_trees,
        search_keys,
        splits,
        exit_nodes,
        steps,
        split_offsets,
        traversal_depths,
        has_min_bins,
        exit_values,
        node_values,
        tree_outputs,
    ) = plan
    batch_nodes = np.empty((n_batch_trees, PAGE_ROWS), np.uint32)
    begin, end = split_range(margins.shape[1], thread_index, n_threads)
    block_bins = bin_buffers[thread_index]
    leaf_indices = bin_buffers[thread_index, -PAGE_ROWS:]
    chunk_values = np.empty(_CHUNK_ROWS, values.dtype)
    chunk_keys = np.empty((2, _CHUNK_ROWS), search_keys.dtype)
    for start in range(begin, end, PAGE_ROWS):
        block_size = min(PAGE_ROWS, end - start)
        for chunk_start in range(0, block_size, _CHUNK_ROWS):
            n_chunk_rows = uint64(min(_CHUNK_ROWS, block_size - chunk_start))
            for page in range(len(page_features)):
                row_offset = (start + chunk_start) * row_stride
                offset = row_offset + page_features[page].column * column_stride
                gather_column_block(values, offset, row_stride, n_chunk_rows, page, chunk_values)
                is_category = page_features[page].is_category != 0
                for i in range(n_chunk_rows):
                    chunk_keys[0, i] = encode_key(chunk_values[i], is_category)
                search_tree = search_trees[page]
                chunk_bins = block_bins[page * PAGE_ROWS + chunk_start :]
                search_bin_indices(chunk_keys, n_chunk_rows, search_tree, search_keys, chunk_bins)
        for tree_index in range(len(tree_outputs)):
            split_begin = split_offsets[tree_index]
            split_end = split_offsets[tree_index + 1]
            n_rows = uint64(block_size)
            tree_splits = splits[split_begin:split_end]
            n_padded_rows = max(n_rows, uint64(ROWS_PER_VECTOR))
            compute_leaf_indices(tree_splits, block_bins, n_padded_rows, leaf_indices)
            if not HAS_VECTOR_LEAVES:
                block_margins = margins[tree_outputs[tree_index], start:]
                if not traversal_depths[tree_index]:
                    leaf_values = exit_values[split_begin + tree_index :]
                    accumulate_leaf_values(leaf_values, leaf_indices, n_rows, block_margins)
                    continue
            batch_index = tree_index % n_batch_trees
            node_indices = batch_nodes[batch_index]
            tree_exit_nodes = exit_nodes[split_begin + tree_index :]
            for i in range(n_rows):
                disable_vectorization()
                node_indices[i] = tree_exit_nodes[leaf_indices[i]]
            for _ in range(traversal_depths[tree_index]):
                # A constant flag removes the branch from the inlined loop.
                if has_min_bins[tree_index]:
                    _traverse_one_level(steps, block_bins, n_rows, True, node_indices)
                else:
                    _traverse_one_level(steps, block_bins, n_rows, False, node_indices)
            if not HAS_VECTOR_LEAVES:
                accumulate_leaf_values(node_values, node_indices, n_rows, block_margins)
            elif batch_index == n_batch_trees - 1 or tree_index == len(tree_outputs) - 1:
                add_leaf_batch(node_values, batch_nodes[: batch_index + 1], n_rows, margins, start)


def _get_simd_plan_if_faster(packed_forest: PackedForest, n_rows: int) -> SimdPlan | None:
    """Return the forest's plan once its estimated savings exceed the cost of building it."""
    n_nodes = len(packed_forest.nodes)
    traversal_ns_per_row = predict_traversal.estimate_traversal_ns_per_row(packed_forest)
    binning_ns_per_row = len(packed_forest.used_features)
    simd_ns_per_row = min(0.004 * n_nodes, 0.4 * packed_forest.total_depth)
    saved_ns_per_row = traversal_ns_per_row - binning_ns_per_row - simd_ns_per_row
    if n_rows < _MIN_SIMD_ROWS or saved_ns_per_row <= 0:
        return None
    # Savings accumulate, so that a model that serves many small calls also gets a plan.
    packed_forest.simd_savings_nanoseconds += n_rows * saved_ns_per_row
    if packed_forest not in _plan_cache:
        if packed_forest.simd_savings_nanoseconds < _PLAN_NANOSECONDS_PER_NODE * n_nodes:
            return None
        _plan_cache[packed_forest] = build_simd_plan(packed_forest)
    return _plan_cache[packed_forest]


def predict(
    backend: Any, matrix: Any, packed_forest: PackedForest, base_margins: np.ndarray, link: Link
) -> np.ndarray:
    n_rows = len(matrix)
    margins = backend.broadcast_margins(base_margins, n_rows)
    is_dense = isinstance(matrix, np.ndarray)
    plan = _get_simd_plan_if_faster(packed_forest, n_rows) if is_dense else None
    if plan is None:
        predict_traversal.add_margins_by_traversal(backend, matrix, packed_forest, margins)
    else:
        n_pages = len(plan.page_features)
        addition_ns_per_row = estimate_addition_ns_per_row(packed_forest)
        n_threads = backend.choose_thread_count(n_rows * (n_pages + addition_ns_per_row))
        bin_buffers = allocate_aligned_bytes((n_threads, (n_pages + 1) * PAGE_ROWS))
        loop = jit_parallel(
            _add_margins_by_simd,
            encode_key=get_key_formula(matrix.dtype),
            HAS_VECTOR_LEAVES=packed_forest.has_vector_leaves,
        )
        arguments = tuple(plan), bin_buffers, count_batch_trees(packed_forest), margins
        backend.run_on_threads(loop, n_threads, *flatten_with_strides(matrix), *arguments)
    return apply_link(backend, link, margins)
