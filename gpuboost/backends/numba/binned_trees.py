"""The loops that add a finished tree group to the margins of a binned matrix.

Small trees use SIMD evaluation (see ``predict_simd``). For other trees, the training rows use the
row partitions, and all remaining rows use traversal.

Compiled code makes the choice, so that it can be replayed: ``pack_simd_trees`` writes it to
``strategy_flags``, and the loops of the other strategy return at once. ``traversal_inputs`` is
``(steps, strategy_flags, nodes, category_bitsets)``.
"""

import numpy as np
from numpy import uint64

from gpuboost.backends.numba.partition import (
    PREFETCH_DISTANCE_ROWS,
    compute_left_bin_mask,
    get_row_indices,
    is_routed_left,
)
from gpuboost.backends.numba.predict_simd import (
    ROWS_PER_VECTOR,
    accumulate_leaf_values,
    compute_leaf_indices,
    compute_preorder_layout,
    fuse_splits,
    set_split_condition,
)
from gpuboost.backends.numba.runtime.intrinsics import prefetch_l1, select
from gpuboost.backends.numba.runtime.jit import jit_inline, split_range
from gpuboost.backends.numba.runtime.thread_pool import jit_parallel
from gpuboost.backends.numba.sparse import get_bin_index, prefetch_bin_index
from gpuboost.parameters.model_params import MAX_BINS

_TRAVERSAL_BLOCK_ROWS = 256
_SIMD_BLOCK_ROWS = 4096

# Indices into `strategy_flags`. The last two describe the trees for traversal.
USES_SIMD = 0
_MAX_DEPTH = 1
_HAS_BITSETS = 2

# The fields of a node that traversal reads. A leaf sends every row left, to itself.
TRAVERSAL_STEP_DTYPE = np.dtype(
    [("feature", "u4"), ("low", "u4"), ("span", "u4"), ("left", "u4"), ("missing_left", "?")],
    align=True,
)


@jit_parallel
def add_values_by_partition(
    thread_index: int,
    n_threads: int,
    strategy_flags: np.ndarray,
    last_batch: int,
    batch_offsets: np.ndarray,
    nodes: np.ndarray,
    category_bitsets: np.ndarray,
    features: np.ndarray,
    columns: np.ndarray,
    all_row_indices: np.ndarray,
    spans: np.ndarray,
    margins: np.ndarray,
) -> None:
    """Add each leaf's value to its sampled rows. Those of ``last_batch`` are in their parents."""
    if strategy_flags[USES_SIMD]:
        return
    left_bin_mask = np.empty(MAX_BINS, np.uint8)
    n_partitioned_nodes = batch_offsets[last_batch]
    for shard in range(*split_range(spans.shape[1], thread_index, n_threads)):
        for node_index in range(n_partitioned_nodes):
            node = nodes[node_index]
            row_indices = get_row_indices(all_row_indices, node.tree, node.depth)
            tree_margins = margins[node.tree]
            begin = uint64(spans[node_index, shard, 0])
            end = uint64(spans[node_index, shard, 1])
            if node.left < 0:
                value = node.value
                for position in range(begin, end):
                    tree_margins[row_indices[position]] += value
            elif node.left >= n_partitioned_nodes:
                compute_left_bin_mask(
                    node, category_bitsets[node_index], features[node.feature].n_bins, left_bin_mask
                )
                feature_index = node.feature
                left_value = nodes[node.left].value
                right_value = nodes[node.left + 1].value
                for position in range(begin, end):
                    row_index = row_indices[position]
                    prefetched_row = row_indices[position + uint64(PREFETCH_DISTANCE_ROWS)]
                    prefetch_bin_index(columns, feature_index, prefetched_row)
                    prefetch_l1(tree_margins, prefetched_row)
                    tree_margins[row_index] += select(
                        left_bin_mask[get_bin_index(columns, feature_index, row_index)] != 0,
                        left_value,
                        right_value,
                    )


@jit_parallel
def pack_traversal_steps(
    thread_index: int, n_threads: int, n_trees: int, traversal_inputs: tuple
) -> None:
    """Fill ``steps`` and the traversal entries of ``strategy_flags``, on one thread."""
    steps, strategy_flags, nodes, _ = traversal_inputs
    max_depth = 0
    has_bitsets = False
    n_nodes = n_trees
    node_index = 0
    while node_index < n_nodes:
        node = nodes[node_index]
        step = steps[node_index]
        step.feature = 0
        step.low = 1
        step.span = 1 << 30
        step.left = node_index
        step.missing_left = True
        if node.left >= 0:
            step.feature, step.left = node.feature, node.left
            step.low, step.span, step.missing_left = node.low, node.span, node.missing_left != 0
            max_depth = max(max_depth, node.depth + 1)
            has_bitsets = has_bitsets or node.has_bitset != 0
            n_nodes = max(n_nodes, node.left + 2)
        node_index += 1
    strategy_flags[_MAX_DEPTH] = max_depth
    strategy_flags[_HAS_BITSETS] = has_bitsets


@jit_inline
def _traverse_block(
    row_indices: np.ndarray,
    root_index: int,
    traversal_inputs: tuple,
    columns: np.ndarray,
    tree_margins: np.ndarray,
    node_indices: np.ndarray,
) -> None:
    """Add one tree to the margins of ``row_indices``. ``node_indices`` is scratch memory."""
    steps, strategy_flags, nodes, category_bitsets = traversal_inputs
    n_rows = uint64(len(row_indices))
    max_depth = strategy_flags[_MAX_DEPTH]
    has_bitsets = strategy_flags[_HAS_BITSETS]
    for i in range(n_rows):
        node_indices[i] = root_index
    for _ in range(max_depth):
        for i in range(n_rows):
            step = steps[node_indices[i]]
            bin_index = get_bin_index(columns, step.feature, row_indices[i])
            is_left = is_routed_left(bin_index, step.low, step.span, step.missing_left)
            if (
                has_bitsets
                and bin_index
                and step.left != node_indices[i]
                and nodes[node_indices[i]].has_bitset
            ):
                bitset_word = category_bitsets[node_indices[i], bin_index >> 5]
                is_left = ((bitset_word >> (bin_index & 31)) & 1) != 0
            node_indices[i] = step.left + 1 - is_left
    for i in range(n_rows):
        tree_margins[row_indices[i]] += nodes[node_indices[i]].value


@jit_parallel
def traverse_all_rows(
    thread_index: int,
    n_threads: int,
    traversal_inputs: tuple,
    columns: np.ndarray,
    margins: np.ndarray,
) -> None:
    strategy_flags = traversal_inputs[1]
    if strategy_flags[USES_SIMD]:
        return
    begin, end = split_range(margins.shape[1], thread_index, n_threads)
    row_indices = np.empty(_TRAVERSAL_BLOCK_ROWS, np.uint32)
    node_indices = np.empty(_TRAVERSAL_BLOCK_ROWS, np.uint32)
    for start in range(begin, end, _TRAVERSAL_BLOCK_ROWS):
        for i in range(_TRAVERSAL_BLOCK_ROWS):
            row_indices[i] = start + i
        for tree_index in range(len(margins)):
            block_rows = row_indices[: end - start]
            _traverse_block(
                block_rows, tree_index, traversal_inputs, columns, margins[tree_index], node_indices
            )


@jit_parallel
def traverse_unsampled_rows(
    thread_index: int,
    n_threads: int,
    traversal_inputs: tuple,
    columns: np.ndarray,
    margins: np.ndarray,
    all_row_indices: np.ndarray,
    spans: np.ndarray,
) -> None:
    """Add each tree to the rows that follow its root's span in each shard."""
    strategy_flags = traversal_inputs[1]
    if strategy_flags[USES_SIMD]:
        return
    node_indices = np.empty(_TRAVERSAL_BLOCK_ROWS, np.uint32)
    for shard in range(*split_range(spans.shape[1], thread_index, n_threads)):
        shard_end = split_range(margins.shape[1], shard, spans.shape[1])[1]
        for tree_index in range(len(margins)):
            for start in range(spans[tree_index, shard, 1], shard_end, _TRAVERSAL_BLOCK_ROWS):
                stop = min(start + _TRAVERSAL_BLOCK_ROWS, shard_end)
                block_rows = all_row_indices[tree_index, 0, start:stop]
                tree_margins = margins[tree_index]
                _traverse_block(
                    block_rows, tree_index, traversal_inputs, columns, tree_margins, node_indices
                )


@jit_parallel
def pack_simd_trees(
    thread_index: int,
    n_threads: int,
    nodes: np.ndarray,
    n_rows: int,
    max_splits: int,
    splits: np.ndarray,
    leaf_values: np.ndarray,
    split_counts: np.ndarray,
    strategy_flags: np.ndarray,
    layout_scratch: np.ndarray,
) -> None:
    """Fill each tree's ``splits``, ``split_counts`` and ``leaf_values``, on one thread.

    ``USES_SIMD`` is set only if no tree has a category bitset or more than ``max_splits`` splits.
    """
    strategy_flags[USES_SIMD] = False
    left_children = layout_scratch[0]
    leaf_positions = layout_scratch[1]
    preorder = layout_scratch[2]
    n_nodes = len(split_counts)
    node_index = 0
    for tree_index in range(len(split_counts)):
        split_counts[tree_index] = 0
    while node_index < n_nodes:
        node = nodes[node_index]
        if node.left >= 0:
            split_counts[node.tree] += 1
            if node.has_bitset or split_counts[node.tree] > max_splits:
                return
            n_nodes = max(n_nodes, node.left + 2)
        left_children[node_index] = node.left
        node_index += 1
    for tree_index in range(len(split_counts)):
        n_splits = 0
        n_tree_nodes = compute_preorder_layout(left_children, tree_index, preorder, leaf_positions)
        for preorder_index in range(n_tree_nodes):
            node = nodes[preorder[preorder_index]]
            leaf_position = leaf_positions[preorder[preorder_index]]
            if node.left < 0:
                leaf_values[tree_index, leaf_position] = node.value
                continue
            split = splits[tree_index, n_splits]
            n_splits += 1
            split.column_offset = node.feature * n_rows
            split.leaf_position = leaf_position
            split.right_leaf_position = leaf_positions[node.left + 1]
            set_split_condition(
                split, np.int64(node.low), np.int64(node.span), node.missing_left != 0
            )
        fuse_splits(splits[tree_index, :n_splits])
    strategy_flags[USES_SIMD] = True


@jit_parallel
def add_values_by_simd(
    thread_index: int,
    n_threads: int,
    splits: np.ndarray,
    leaf_values: np.ndarray,
    split_counts: np.ndarray,
    strategy_flags: np.ndarray,
    flat_columns: np.ndarray,
    margins: np.ndarray,
) -> None:
    n_rows = margins.shape[1] * strategy_flags[USES_SIMD]  # 0 if the trees were not packed
    begin, end = split_range(n_rows, thread_index, n_threads)
    leaf_indices = np.empty(_SIMD_BLOCK_ROWS, np.uint8)
    for start in range(begin, end, _SIMD_BLOCK_ROWS):
        stop = min(start + _SIMD_BLOCK_ROWS, end)
        # A block shorter than a vector is extended, backward if possible.
        first_row = max(min(start, stop - ROWS_PER_VECTOR), 0)
        for tree_index in range(len(margins)):
            tree_splits = splits[tree_index, : split_counts[tree_index]]
            n_extended_rows = uint64(max(stop - first_row, ROWS_PER_VECTOR))
            compute_leaf_indices(
                tree_splits, flat_columns[first_row:], n_extended_rows, leaf_indices
            )
            block_margins = margins[tree_index, start:]
            accumulate_leaf_values(
                leaf_values[tree_index],
                leaf_indices[start - first_row :],
                uint64(stop - start),
                block_margins,
            )
