"""Search a column's bin edges with vector comparisons and no branches.

The edges form a static 16-ary search tree. Level 0 is the edges themselves, and each higher level
holds every 16th key of the one below, up to a short root level. A value is compared with every root
key. Its rank in one level then selects the 16 keys to compare it with in the next.
"""

import numpy as np
from numpy import uint64

from gpuboost.backends.numba.runtime.intrinsics import disable_vectorization, prefetch_l2
from gpuboost.backends.numba.runtime.jit import jit_inline
from gpuboost.backends.numba.runtime.simd import (
    count_true_lanes,
    gather_four_lanes,
    load_vector,
    select_lanes,
    store_vector,
)
from gpuboost.utils.arrays import compute_segment_offsets, concatenate_ranges

_FANOUT_BITS = 4
_FANOUT = 1 << _FANOUT_BITS
_MAX_LEVELS = 5
_MAX_ROOT_KEYS = 48
_KEYS_PER_VECTOR = 32

# Level `depth` is the root.
SEARCH_TREE_DTYPE = np.dtype(
    [("level_offsets", "u8", _MAX_LEVELS), ("depth", "i8"), ("n_root_keys", "i8")]
)


def build_search_trees(
    edge_keys: np.ndarray, edge_counts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return a ``SEARCH_TREE_DTYPE`` record for each column, and the keys of all their levels.

    ``edge_keys`` concatenates the columns' sorted unsigned keys. The returned keys are signed, with
    the top bit flipped, since AVX2 has only signed comparisons. Levels are padded with the maximum
    key, which exceeds that of any number or category code.
    """
    depths = (np.frexp(edge_counts // _MAX_ROOT_KEYS)[1] + _FANOUT_BITS - 1) // _FANOUT_BITS
    search_trees = np.zeros(len(edge_counts), SEARCH_TREE_DTYPE)
    search_trees["depth"] = depths
    search_trees["n_root_keys"] = edge_counts >> (_FANOUT_BITS * depths)

    key_limits = np.iinfo(f"i{edge_keys.itemsize}")
    signed_keys = edge_keys.view(key_limits.dtype) ^ key_limits.min
    edge_offsets = compute_segment_offsets(edge_counts)
    levels = []
    level_offset = 0
    for level in range(depths.max(initial=0) + 1):
        shift = _FANOUT_BITS * level
        key_counts = edge_counts >> shift
        column_offsets = compute_segment_offsets((key_counts // _FANOUT + 1) * _FANOUT)
        ranks = ((concatenate_ranges(np.zeros_like(key_counts), key_counts) + 1) << shift) - 1
        source_indices = np.repeat(edge_offsets[:-1], key_counts) + ranks
        target_indices = concatenate_ranges(column_offsets[:-1], key_counts)
        level_keys = np.full(column_offsets[-1], key_limits.max, key_limits.dtype)
        level_keys[target_indices] = signed_keys[source_indices]
        levels.append(level_keys)
        search_trees["level_offsets"][:, level] = level_offset + column_offsets[:-1]
        level_offset += column_offsets[-1]
    return search_trees, np.concatenate(levels)


@jit_inline
def gather_column_block(
    values: np.ndarray,
    offset: int,
    row_stride: int,
    n_rows: int,
    column_index: int,
    target: np.ndarray,
) -> None:
    """Copy ``n_rows`` values of a column, starting at ``values[offset]``, to ``target``.

    Each call also prefetches every eighth row of the next block, chosen by ``column_index``.
    """
    for i in range(uint64(column_index & 7), n_rows, uint64(8)):
        prefetch_l2(values, uint64(offset) + (i + n_rows) * uint64(row_stride))
    n_vector_rows = n_rows - n_rows % uint64(4)
    index = uint64(offset)
    stride = uint64(row_stride)
    for i in range(uint64(0), n_vector_rows, uint64(4)):
        third_index = index + stride + stride
        vector = gather_four_lanes(values, index, index + stride, third_index, third_index + stride)
        store_vector(target, i, vector)
        index += uint64(4) * stride
    for i in range(n_vector_rows, n_rows):
        disable_vectorization()
        target[i] = values[uint64(offset) + i * stride]


@jit_inline
def search_bin_indices(
    block_keys: np.ndarray,
    n_rows: int,
    search_tree: np.record,
    search_keys: np.ndarray,
    bin_indices: np.ndarray,
) -> None:
    """Set ``bin_indices[i]`` to the number of edges that are at most ``block_keys[0, i]``.

    ``block_keys`` has the dtype of ``search_keys`` and two rows, whose length is a multiple of 32.
    Both rows are overwritten.
    """
    keys = block_keys[0]
    ranks = block_keys[1]
    root_keys = search_keys[search_tree.level_offsets[search_tree.depth] :]
    for i in range(uint64(0), n_rows, uint64(_KEYS_PER_VECTOR)):
        signed_keys = load_vector(keys, i, _KEYS_PER_VECTOR) + np.iinfo(block_keys.dtype).min
        root_ranks = signed_keys * 0 + search_tree.n_root_keys  # broadcasts in the keys' type
        for root_key in root_keys[: search_tree.n_root_keys]:
            root_ranks = select_lanes(signed_keys < root_key, root_ranks - 1, root_ranks)
        store_vector(keys, i, signed_keys)
        store_vector(ranks, i, root_ranks)
    for level in range(search_tree.depth - 1, -1, -1):
        level_keys = search_keys[search_tree.level_offsets[level] :]
        for i in range(n_rows):
            offset = uint64(ranks[i]) * uint64(_FANOUT)
            n_greater = count_true_lanes(load_vector(level_keys, offset, _FANOUT) > keys[i])
            ranks[i] = offset + uint64(_FANOUT) - n_greater
    for i in range(n_rows):
        bin_indices[i] = ranks[i]
