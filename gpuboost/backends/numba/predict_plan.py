"""Convert a packed forest to splits on one-byte bins, for SIMD evaluation.

A *page* is a used feature binned by at most 255 of the model's own thresholds. A feature with more
thresholds has several pages. Of a large tree, only the top levels use SIMD evaluation, and
traversal continues from there. An *exit node* is a node at which SIMD evaluation ends.
"""

from typing import NamedTuple

import numpy as np

from gpuboost.backends.numba.bin_search import build_search_trees
from gpuboost.backends.numba.predict_simd import (
    MAX_SIMD_LEAVES,
    SIMD_SPLIT_DTYPE,
    compute_preorder_layout,
    fuse_splits,
    set_split_condition,
)
from gpuboost.backends.numba.runtime.jit import jit_nogil
from gpuboost.model.packed_forest import PackedForest
from gpuboost.utils.arrays import compute_segment_offsets

# A block's bins are stored page by page, with this stride. Each split has a fixed cost per block,
# and with a power of two, all pages would map to the same cache sets.
PAGE_ROWS = 2176
_SIMD_DEPTH = 6  # of a large tree
_SIMD_SPLITS_PER_STEP = 192  # SIMD evaluation of this many splits costs about one traversal step

# The rows of a `conditions` array: each node's split, in the bins of its page.
_PAGE, _LOW, _SPAN, _MISSING_LEFT = range(4)

# A node of a large tree, with the condition fields of SIMD_SPLIT_DTYPE. A leaf sends every row
# right, to itself.
_TRAVERSAL_STEP_DTYPE = np.dtype(
    [
        ("column_offset", "u4"),
        ("left", "u4"),
        ("first_right", "u1"),
        ("right_span", "u1"),
        ("min_bin", "u1"),
    ],
    align=True,
)


class SimdPlan(NamedTuple):
    """The arrays of SIMD prediction. The compiled loop unpacks them in this order."""

    page_features: np.ndarray  # PACKED_FEATURE (n_pages,)
    search_trees: np.ndarray  # of each page; see `bin_search`
    search_keys: np.ndarray
    splits: np.ndarray  # SIMD_SPLIT_DTYPE, tree by tree
    exit_nodes: np.ndarray  # by leaf position; those of tree t start at `split_offsets[t] + t`
    steps: np.ndarray  # for each node
    split_offsets: np.ndarray  # (n_trees + 1,)
    traversal_depths: np.ndarray  # each tree's number of steps after SIMD evaluation
    has_min_bins: np.ndarray  # whether any step of each tree has a nonzero `min_bin`
    exit_values: np.ndarray  # `node_values[exit_nodes]`; empty with vector leaves
    node_values: np.ndarray
    tree_outputs: np.ndarray


@jit_nogil
def _pack_trees(
    trees: np.ndarray,
    left_children: np.ndarray,
    conditions: np.ndarray,
    scratch: np.ndarray,
    splits: np.ndarray,
    exit_nodes: np.ndarray,
    steps: np.ndarray,
    split_offsets: np.ndarray,
    traversal_depths: np.ndarray,
    has_min_bins: np.ndarray,
) -> None:
    """Fill the arrays from ``splits`` onward. Large trees are truncated in ``left_children``."""
    leaf_positions = scratch[0]
    preorder = scratch[1]
    depths = scratch[2]
    n_splits = 0
    for tree_index in range(len(trees)):
        root = trees[tree_index].root
        traversal_depth = trees[tree_index].depth - _SIMD_DEPTH
        n_nodes = compute_preorder_layout(left_children, root, preorder, leaf_positions)
        exit_offset = n_splits + tree_index
        if traversal_depth > 0 and n_nodes // 2 >= min(
            2**_SIMD_DEPTH + traversal_depth * _SIMD_SPLITS_PER_STEP, MAX_SIMD_LEAVES
        ):
            traversal_depths[tree_index] = traversal_depth
            depths[root] = 0
            for node_index in preorder[:n_nodes]:
                step = steps[node_index]
                left = left_children[node_index]
                step.left = node_index - 1
                step.right_span = 255
                if left >= 0:
                    step.column_offset = conditions[_PAGE, node_index] * PAGE_ROWS
                    step.left = left
                    set_split_condition(
                        step,
                        conditions[_LOW, node_index],
                        conditions[_SPAN, node_index],
                        conditions[_MISSING_LEFT, node_index] != 0,
                    )
                    has_min_bins[tree_index] |= step.min_bin != 0
                    child_depth = depths[node_index] + 1
                    depths[left] = child_depth
                    depths[left + 1] = child_depth
                    left_children[node_index] = left if depths[node_index] < _SIMD_DEPTH else -1
            n_nodes = compute_preorder_layout(left_children, root, preorder, leaf_positions)
        for node_index in preorder[:n_nodes]:
            if left_children[node_index] < 0:
                exit_nodes[exit_offset + leaf_positions[node_index]] = node_index
                continue
            split = splits[n_splits]
            n_splits += 1
            column_offset = conditions[_PAGE, node_index] * PAGE_ROWS
            leaf_position = leaf_positions[node_index]
            split.column_offset = column_offset
            split.leaf_position = leaf_position
            split.right_leaf_position = leaf_positions[left_children[node_index] + 1]
            set_split_condition(
                split,
                conditions[_LOW, node_index],
                conditions[_SPAN, node_index],
                conditions[_MISSING_LEFT, node_index] != 0,
            )
        fuse_splits(splits[split_offsets[tree_index] : n_splits])
        split_offsets[tree_index + 1] = n_splits


def _compute_dense_ranks(
    groups: np.ndarray, keys: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each key's dense rank in its group, the sorted unique keys, and each group's count."""
    # A vectorized sort and a radix sort are several times faster than `lexsort`.
    order = np.argsort(keys)
    order = order[np.argsort(groups.astype(np.min_scalar_type(groups.max()))[order], kind="stable")]
    sorted_groups = groups[order]
    sorted_keys = keys[order]
    is_first = np.append(True, (np.diff(sorted_groups) != 0) | (np.diff(sorted_keys) != 0))
    unique_counts = np.bincount(sorted_groups[is_first])
    global_ranks = np.empty(len(keys), np.int64)
    global_ranks[order] = np.cumsum(is_first) - 1
    ranks = global_ranks - compute_segment_offsets(unique_counts)[groups]
    return ranks, sorted_keys[is_first], unique_counts


def build_simd_plan(packed_forest: PackedForest) -> SimdPlan | None:
    """Return None if the forest has no split, or has a category bitset."""
    nodes = packed_forest.nodes
    n_nodes = len(nodes)
    n_trees = len(packed_forest.trees)
    split_nodes = np.flatnonzero(nodes["left"] != np.arange(n_nodes))
    n_splits = len(split_nodes)
    if not n_splits or (nodes["first_bit"] >= 0).any():
        return None

    # A page's edges are both ends of each of its ranges, and key 1, which separates missing values.
    split_features = nodes["used_feature"][split_nodes].astype(np.int64)
    low_keys = np.maximum(nodes["low"][split_nodes], 1)
    high_keys = nodes["low"][split_nodes] + nodes["span"][split_nodes]
    high_ranks, _, _ = _compute_dense_ranks(split_features, high_keys)
    low_ranks, _, _ = _compute_dense_ranks(split_features, low_keys)
    is_category = packed_forest.used_features["is_category"][split_features]
    high_keys_per_page = np.where(is_category, 127, 254)
    page_ids, split_pages = np.unique(
        (split_features << 32) | ((high_ranks // high_keys_per_page) << 16) | (low_ranks // 127),
        return_inverse=True,
    )
    n_pages = len(page_ids)
    edge_ranks, edge_keys, edge_counts = _compute_dense_ranks(
        np.concatenate([split_pages, split_pages, np.arange(n_pages)]),
        np.concatenate([low_keys, high_keys, np.ones(n_pages, low_keys.dtype)]),
    )
    search_trees, search_keys = build_search_trees(edge_keys, edge_counts)

    low_bins, high_bins = np.split(edge_ranks[: 2 * n_splits] + 1, 2)
    conditions = np.zeros((4, n_nodes), np.int64)
    conditions[_PAGE, split_nodes] = split_pages
    conditions[_LOW, split_nodes] = low_bins
    conditions[_SPAN, split_nodes] = high_bins - low_bins
    conditions[_MISSING_LEFT, split_nodes] = nodes["missing_left"][split_nodes]
    left_children = np.full(n_nodes, -1, np.int32)
    left_children[split_nodes] = nodes["left"][split_nodes]

    splits = np.zeros(n_splits, SIMD_SPLIT_DTYPE)
    exit_nodes = np.zeros(n_splits + n_trees, np.uint32)
    steps = np.zeros(n_nodes, _TRAVERSAL_STEP_DTYPE)
    split_offsets = np.zeros(n_trees + 1, np.int64)
    traversal_depths = np.zeros(n_trees, np.int64)
    has_min_bins = np.zeros(n_trees, bool)
    _pack_trees(
        packed_forest.trees,
        left_children,
        conditions,
        np.empty((3, 2 * n_nodes), np.int32),
        splits,
        exit_nodes,
        steps,
        split_offsets,
        traversal_depths,
        has_min_bins,
    )
    node_values = packed_forest.node_values
    return SimdPlan(
        page_features=packed_forest.used_features[page_ids >> 32],
        search_trees=search_trees,
        search_keys=search_keys,
        splits=splits,
        exit_nodes=exit_nodes,
        steps=steps,
        split_offsets=split_offsets,
        traversal_depths=traversal_depths,
        has_min_bins=has_min_bins,
        exit_values=np.empty(0) if packed_forest.has_vector_leaves else node_values[exit_nodes],
        node_values=node_values,
        tree_outputs=packed_forest.trees["output"].copy(),
    )
