"""Add vector leaves to margins, after each tree has been traversed once.

``node_values`` is ``PackedForest.node_values``: (n_chunks, n_nodes, OUTPUTS_PER_CHUNK).
"""

import numpy as np
from numpy import uint64

from gpuboost.backends.numba.runtime.intrinsics import disable_vectorization, prefetch_l2
from gpuboost.backends.numba.runtime.jit import jit_inline
from gpuboost.backends.numba.runtime.simd import load_vector, store_vector
from gpuboost.model.packed_forest import OUTPUTS_PER_CHUNK, PackedForest

_MAX_BATCH_TREES = 256  # trees whose leaves a block of rows finds before it adds their values
_GROUP_TREES = 4  # trees that a row sums in a register; one chunk of their leaves fits the L1 cache


def count_batch_trees(packed_forest: PackedForest) -> int:
    """Return the number of trees whose leaf indices a block of rows must hold at once."""
    if not packed_forest.has_vector_leaves:
        return 1
    return min(max(len(packed_forest.trees), 1), _MAX_BATCH_TREES)


def estimate_addition_ns_per_row(packed_forest: PackedForest) -> float:
    n_chunks = len(packed_forest.node_values) if packed_forest.has_vector_leaves else 1
    return n_chunks * len(packed_forest.trees)


@jit_inline
def _load_leaf_chunk(chunk_values: np.ndarray, node_index: int) -> np.ndarray:
    offset = uint64(node_index) * uint64(OUTPUTS_PER_CHUNK)
    return load_vector(chunk_values, offset, OUTPUTS_PER_CHUNK)


@jit_inline
def add_leaf_vector(node_values: np.ndarray, node_index: int, margins: np.ndarray) -> None:
    """Add one leaf to the ``margins`` of one row, which are padded to whole chunks."""
    for chunk_index in range(len(node_values)):
        offset = chunk_index * OUTPUTS_PER_CHUNK
        leaf_chunk = _load_leaf_chunk(node_values[chunk_index], node_index)
        store_vector(margins, offset, load_vector(margins, offset, OUTPUTS_PER_CHUNK) + leaf_chunk)


@jit_inline
def add_leaf_batch(
    node_values: np.ndarray, leaves: np.ndarray, n_rows: int, margins: np.ndarray, start: int
) -> None:
    """Add ``leaves`` (n_trees, at least n_rows) to ``margins[:, start : start + n_rows]``."""
    n_trees = len(leaves)
    n_grouped_trees = n_trees - n_trees % _GROUP_TREES
    chunk_size = uint64(OUTPUTS_PER_CHUNK)
    sums = np.zeros(n_rows * chunk_size)  # (n_rows, OUTPUTS_PER_CHUNK)
    for chunk_index in range(len(node_values)):
        chunk_values = node_values[chunk_index]
        first_output = chunk_index * OUTPUTS_PER_CHUNK
        n_lanes = uint64(min(len(margins) - first_output, OUTPUTS_PER_CHUNK))
        chunk_margins = margins[first_output:]
        for i in range(n_rows):
            for lane in range(n_lanes):
                disable_vectorization()
                sums[i * chunk_size + lane] = chunk_margins[lane, uint64(start) + i]
        for first_tree in range(0, n_grouped_trees, _GROUP_TREES):
            group_leaves = leaves[first_tree:]
            next_leaves = leaves[min(first_tree + _GROUP_TREES, n_trees - _GROUP_TREES) :]
            for i in range(n_rows):
                # A sample of the next group's leaves includes those that most rows reach.
                next_leaf = uint64(next_leaves[i % uint64(_GROUP_TREES), i])
                prefetch_l2(chunk_values, next_leaf * chunk_size)
                total = load_vector(sums, i * chunk_size, OUTPUTS_PER_CHUNK)
                for tree_index in range(_GROUP_TREES):
                    total = total + _load_leaf_chunk(chunk_values, group_leaves[tree_index, i])
                store_vector(sums, i * chunk_size, total)
        for tree_index in range(n_grouped_trees, n_trees):
            for i in range(n_rows):
                total = load_vector(sums, i * chunk_size, OUTPUTS_PER_CHUNK)
                leaf_chunk = _load_leaf_chunk(chunk_values, leaves[tree_index, i])
                store_vector(sums, i * chunk_size, total + leaf_chunk)
        for i in range(n_rows):
            for lane in range(n_lanes):
                disable_vectorization()
                chunk_margins[lane, uint64(start) + i] = sums[i * chunk_size + lane]
