"""Evaluate a tree on a block of rows with vector instructions, one split at a time.

Leaves are numbered from left to right, and a node's *leaf position* is the number of its leftmost
leaf. Each row holds the leaf position of its current node. A split moves the rows that are at its
position and go right to the position of its right child. Every split tests every row, but at 32 or
64 rows per instruction, which is faster than traversal for trees of up to 256 leaves. Where
possible, a split is *fused* with its two children into one pass, at half the cost of three.
"""

from typing import Any

import numpy as np
from numpy import int8, uint8, uint64

from gpuboost.backends.numba.runtime.intrinsics import disable_vectorization
from gpuboost.backends.numba.runtime.jit import jit_inline
from gpuboost.backends.numba.runtime.simd import (
    bitcast_vector,
    broadcast_scalar,
    gather_four_lanes,
    load_vector,
    select_lanes,
    store_vector,
)

MAX_SIMD_LEAVES = 256
ROWS_PER_VECTOR = 64
_UNFUSED, _FUSED_PARENT, _FUSED_CHILD = range(3)

# Bins from `first_right` to `first_right + right_span` go right, wrapping around from 255 to 0,
# unless they are below `min_bin`. A tree's splits are stored in preorder.
SIMD_SPLIT_DTYPE = np.dtype(
    [
        ("column_offset", "u8"),  # of its feature, in the flat array of bins
        ("leaf_position", "u1"),
        ("right_leaf_position", "u1"),
        ("first_right", "u1"),
        ("right_span", "u1"),
        ("min_bin", "u1"),  # 1 sends missing values left
        ("fusion_role", "u1"),
    ],
    align=True,
)


@jit_inline
def set_split_condition(split: np.record, low: int, span: int, is_missing_left: bool) -> None:
    """Send the bins in [low, low + span) left, where ``1 <= low`` and ``low + span <= 256``."""
    # In this case, the right range can end before it wraps around to bin 0.
    excludes_missing_bin = is_missing_left and low == 1 and span < 255
    split.first_right = (low + span) & 255
    split.right_span = 255 - span - excludes_missing_bin
    split.min_bin = is_missing_left and not excludes_missing_bin


@jit_inline
def fuse_splits(splits: np.ndarray) -> None:
    """Set the ``fusion_role`` of each of a tree's ``splits``, from the bottom up."""
    for index in range(len(splits) - 1, -1, -1):
        split = splits[index]
        right_index = index + np.int64(split.right_leaf_position - split.leaf_position)
        split.fusion_role = _UNFUSED
        if (  # both children are splits
            index + 1 < right_index < len(splits)
            and splits[right_index].leaf_position == split.right_leaf_position
        ):
            left = splits[index + 1]
            right = splits[right_index]
            if not (
                left.fusion_role | right.fusion_role | split.min_bin | left.min_bin | right.min_bin
            ):
                split.fusion_role = _FUSED_PARENT
                left.fusion_role = _FUSED_CHILD
                right.fusion_role = _FUSED_CHILD


@jit_inline
def _get_signed_condition(split: np.record, bins: np.ndarray) -> tuple[np.ndarray, int, int]:
    """Return the split's column and range, biased by 128 since AVX2 compares only signed bytes."""
    return bins[split.column_offset :], uint8(split.first_right + 128), int8(split.right_span - 128)


@jit_inline
def _compute_left_mask(condition: tuple[np.ndarray, int, int], first_row: int) -> Any:
    """Return which of a vector of rows go left, ignoring ``min_bin``."""
    column, first_right, right_span = condition
    bin_indices = load_vector(column, first_row, ROWS_PER_VECTOR)
    return bitcast_vector(bin_indices - first_right, int8) > right_span


@jit_inline
def compute_leaf_indices(
    splits: np.ndarray, bins: np.ndarray, n_rows: int, leaf_indices: np.ndarray
) -> None:
    """Write the leaf position that each row reaches. ``n_rows`` is at least ``ROWS_PER_VECTOR``.

    The last vector overlaps the previous one, which is safe because a split is idempotent.
    """
    vector_offsets = range(uint64(0), n_rows, uint64(ROWS_PER_VECTOR))
    last_start = n_rows - uint64(ROWS_PER_VECTOR)
    for i in range(n_rows):
        leaf_indices[i] = 0
    for index, split in enumerate(splits):
        condition = _get_signed_condition(split, bins)
        position = split.leaf_position
        right_position = split.right_leaf_position
        if split.fusion_role == _FUSED_PARENT:
            left = splits[index + 1]
            right = splits[index + np.int64(right_position - position)]
            left_condition = _get_signed_condition(left, bins)
            right_condition = _get_signed_condition(right, bins)
            left_right_position = left.right_leaf_position
            right_right_position = right.right_leaf_position
            for start in vector_offsets:
                i = min(start, last_start)
                if_left = select_lanes(
                    _compute_left_mask(left_condition, i),
                    broadcast_scalar(position, ROWS_PER_VECTOR),
                    left_right_position,
                )
                if_right = select_lanes(
                    _compute_left_mask(right_condition, i),
                    broadcast_scalar(right_position, ROWS_PER_VECTOR),
                    right_right_position,
                )
                updated = select_lanes(_compute_left_mask(condition, i), if_left, if_right)
                current = load_vector(leaf_indices, i, ROWS_PER_VECTOR)
                store_vector(leaf_indices, i, select_lanes(current == position, updated, current))
        elif split.fusion_role == _UNFUSED:
            has_min_bin = split.min_bin
            for start in vector_offsets:
                i = min(start, last_start)
                current = load_vector(leaf_indices, i, ROWS_PER_VECTOR)
                updated = select_lanes(_compute_left_mask(condition, i), current, right_position)
                if has_min_bin:
                    is_missing = load_vector(condition[0], i, ROWS_PER_VECTOR) == 0
                    updated = select_lanes(is_missing, current, updated)
                store_vector(leaf_indices, i, select_lanes(current == position, updated, current))


@jit_inline
def accumulate_leaf_values(
    leaf_values: np.ndarray, leaf_indices: np.ndarray, n_rows: int, margins: np.ndarray
) -> None:
    """Add ``leaf_values[leaf_indices[i]]`` to ``margins[i]``, for each ``i`` below ``n_rows``."""
    n_vector_rows = n_rows - n_rows % uint64(4)
    for i in range(uint64(0), n_vector_rows, uint64(4)):
        values = gather_four_lanes(
            leaf_values,
            leaf_indices[i],
            leaf_indices[i + uint64(1)],
            leaf_indices[i + uint64(2)],
            leaf_indices[i + uint64(3)],
        )
        store_vector(margins, i, load_vector(margins, i, 4) + values)
    for i in range(n_vector_rows, n_rows):
        disable_vectorization()
        margins[i] += leaf_values[uint64(leaf_indices[i])]


@jit_inline
def compute_preorder_layout(
    left_children: np.ndarray, root: int, preorder: np.ndarray, leaf_positions: np.ndarray
) -> int:
    """List a tree's nodes in ``preorder``, set their ``leaf_positions``, and return their count.

    ``left_children`` is -1 for a leaf. The end of ``preorder`` is used as a stack.
    """
    stack_top = len(preorder) - 1
    n_nodes = 0
    n_leaves = 0
    preorder[stack_top] = root
    while stack_top < len(preorder):
        node_index = preorder[stack_top]
        preorder[n_nodes] = node_index
        leaf_positions[node_index] = n_leaves
        n_nodes += 1
        stack_top += 1
        if left_children[node_index] < 0:
            n_leaves += 1
        else:
            right_index = left_children[node_index] + 1
            left_index = left_children[node_index]
            preorder[stack_top - 1] = right_index
            preorder[stack_top - 2] = left_index
            stack_top -= 2
    return n_nodes
