"""Partition row indices among the nodes of a tree group.

The rows are divided into *shards* of consecutive rows, and each shard is partitioned independently:
no thread needs another's rows, and a shard's columns and margins stay in cache. In each shard, a
node at depth d holds ``all_row_indices[tree, d % 2, begin:end]``, where ``begin, end`` is
``spans[node, shard]``. A root's span holds the sampled rows. The shard's unsampled rows follow it,
and are never moved.
"""

import numpy as np
from numpy import uint64

from gpuboost.backends.numba.runtime.jit import jit_formula, jit_inline, prefetch_array, split_range
from gpuboost.backends.numba.runtime.simd import (
    convert_vector,
    load_vector,
    shuffle_lanes,
    store_vector,
)
from gpuboost.backends.numba.runtime.thread_pool import ParallelExecutor, jit_parallel
from gpuboost.backends.numba.sparse import get_bin_index, prefetch_bin_index, to_jit_columns
from gpuboost.backends.numba.state import NumbaWorkspace, RowPartitions
from gpuboost.formulas import random
from gpuboost.formulas.keys import is_routed_left32
from gpuboost.parameters.model_params import MAX_BINS

_SHARD_ROWS = 1 << 16
_MIN_SPAN_ROWS = 512  # of an average leaf in one shard
_SAMPLING_BLOCK_ROWS = 1024
PREFETCH_DISTANCE_ROWS = 48  # the row indices are padded by this many entries

# Lookup tables, indexed by a mask in which bit i is set if row i of eight goes left. A permutation
# lists the left rows in order, and then the right rows in reverse.
_MASK_BITS = (np.arange(256)[:, None] >> np.arange(8)) & 1
_SORT_KEYS = np.where(_MASK_BITS, np.arange(8), 16 - np.arange(8))
_PERMUTATIONS = np.argsort(_SORT_KEYS).astype(np.uint8, "C")
_LEFT_COUNTS = _MASK_BITS.sum(axis=1).astype(np.uint8)

is_routed_left = jit_formula(is_routed_left32)
is_row_sampled = jit_formula(random.is_row_sampled)


def get_row_partitions(
    executor: ParallelExecutor, workspace: NumbaWorkspace
) -> tuple[np.ndarray, np.ndarray]:
    """Return ``all_row_indices`` and ``spans``, which are allocated on first use."""
    state = workspace.backend_state
    if state.row_partitions is None:
        n_rows = workspace.n_rows
        n_trees = workspace.tree_group_size
        n_threads = executor.choose_thread_count(n_rows * n_trees)
        rows_per_shard = max(_SHARD_ROWS, _MIN_SPAN_ROWS * workspace.estimated_max_leaves)
        shards_per_thread = (n_rows // rows_per_shard + n_threads - 1) // n_threads
        n_shards = n_threads * max(1, shards_per_thread)
        state.row_partitions = RowPartitions(
            rows=np.zeros((n_trees, 2, n_rows + PREFETCH_DISTANCE_ROWS), np.uint32),
            spans=workspace.node_storage.create_table(np.uint32, (n_shards, 2)),
        )
    return state.row_partitions.rows, state.row_partitions.spans.array


@jit_inline
def get_row_indices(all_row_indices: np.ndarray, tree_index: int, depth: int) -> np.ndarray:
    return all_row_indices[tree_index, depth % 2]


@jit_inline
def initialize_node(
    node: np.record, tree_index: int, parent_index: int, depth: int, grad: int, hess: int
) -> None:
    """Make ``node`` a leaf with no split candidate."""
    node.tree = tree_index
    node.parent = parent_index
    node.depth = depth
    node.grad = grad
    node.hess = hess
    node.left = -1
    node.gain = 0.0


@jit_parallel
def _create_roots(
    thread_index: int,
    n_threads: int,
    n_trees: int,
    nodes: np.ndarray,
    all_tree_params: np.ndarray,
    batch_offsets: np.ndarray,
    spans: np.ndarray,
    n_rows: int,
) -> None:
    """Write batch 0, with spans that cover the whole shards, on one thread."""
    batch_offsets[0] = 0
    batch_offsets[1] = n_trees
    for tree_index in range(n_trees):
        initialize_node(nodes[tree_index], tree_index, -1, 0, 0, 0)
        lower = -all_tree_params[tree_index].max_abs_weight
        upper = all_tree_params[tree_index].max_abs_weight
        nodes[tree_index].lower = lower
        nodes[tree_index].upper = upper
        for shard in range(spans.shape[1]):
            begin, end = split_range(n_rows, shard, spans.shape[1])
            spans[tree_index, shard, 0] = begin
            spans[tree_index, shard, 1] = end


@jit_parallel
def _sample_root_rows(
    thread_index: int,
    n_threads: int,
    all_tree_params: np.ndarray,
    subsample: float,
    global_row_indices: np.ndarray,
    all_row_indices: np.ndarray,
    spans: np.ndarray,
) -> None:
    """Write each shard's row indices, sampled rows first, and end the root's span after those."""
    sample_mask = np.empty(_SAMPLING_BLOCK_ROWS, np.uint8)
    n_items = len(all_tree_params) * spans.shape[1]
    for item_index in range(*split_range(n_items, thread_index, n_threads)):
        shard, tree_index = divmod(item_index, len(all_tree_params))
        seed = all_tree_params[tree_index].seed
        target = all_row_indices[tree_index, 0]
        begin = np.int64(spans[tree_index, shard, 0])
        end = np.int64(spans[tree_index, shard, 1])
        if subsample == 1:
            for row_index in range(uint64(begin), uint64(end)):
                target[row_index] = row_index
            continue
        left = uint64(begin)
        right = uint64(end - 1)
        for start in range(begin, end, _SAMPLING_BLOCK_ROWS):
            n_rows = uint64(min(_SAMPLING_BLOCK_ROWS, end - start))
            for i in range(n_rows):
                row_index = uint64(start) + i
                global_index = (
                    uint64(global_row_indices[row_index]) if len(global_row_indices) else row_index
                )
                sample_mask[i] = is_row_sampled(global_index, seed, subsample)
            # Branchless: each row is written at both ends, and only one end advances.
            for i in range(n_rows):
                row_index = uint64(start) + i
                target[left] = row_index
                target[right] = row_index
                left += uint64(sample_mask[i])
                right += uint64(sample_mask[i]) - uint64(1)
        spans[tree_index, shard, 1] = left


@jit_parallel
def _select_nonzero_rows(
    thread_index: int,
    n_threads: int,
    gradient_pairs: np.ndarray,
    all_row_indices: np.ndarray,
    spans: np.ndarray,
) -> None:
    """Like ``_sample_root_rows``, for the sample of rows whose quantized pair is not 0."""
    n_items = len(gradient_pairs) * spans.shape[1]
    for item_index in range(*split_range(n_items, thread_index, n_threads)):
        shard, tree_index = divmod(item_index, len(gradient_pairs))
        pairs = gradient_pairs[tree_index]
        target = all_row_indices[tree_index, 0]
        left = uint64(spans[tree_index, shard, 0])
        end = uint64(spans[tree_index, shard, 1])
        right = end - uint64(1)
        for row_index in range(left, end):
            is_sampled = uint64(pairs[row_index] != 0)
            target[left] = row_index
            target[right] = row_index
            left += is_sampled
            right += is_sampled - uint64(1)
        spans[tree_index, shard, 1] = left


def initialize_root_nodes(
    executor: ParallelExecutor, workspace: NumbaWorkspace, n_trees: int
) -> None:
    all_row_indices, spans = get_row_partitions(executor, workspace)
    executor.run_on_threads(
        _create_roots,
        1,
        n_trees,
        workspace.nodes,
        workspace.tree_params,
        workspace.batch_offsets,
        spans,
        workspace.n_rows,
    )
    if workspace.config.skips_zero_gradients:
        gradient_pairs = workspace.backend_state.gradient_pairs[:n_trees]
        executor.run_parallel(
            _select_nonzero_rows, gradient_pairs.size, gradient_pairs, all_row_indices, spans
        )
        return
    executor.run_parallel(
        _sample_root_rows,
        workspace.n_rows * n_trees,
        workspace.tree_params[:n_trees],
        workspace.subsample,
        workspace.global_row_indices,
        all_row_indices,
        spans,
    )


@jit_inline
def compute_left_bin_mask(
    node: np.record, category_bitset: np.ndarray, n_bins: int, left_bin_mask: np.ndarray
) -> None:
    """Set ``left_bin_mask`` to 1 for the bins that go left, so every kind of split is a lookup."""
    low = node.low
    span = node.span
    is_missing_left = node.missing_left != 0
    for bin_index in range(uint64(n_bins)):
        left_bin_mask[bin_index] = is_routed_left(bin_index, low, span, is_missing_left)
    if node.has_bitset:
        for bin_index in range(1, n_bins):
            left_bin_mask[bin_index] = (category_bitset[bin_index >> 5] >> (bin_index & 31)) & 1


@jit_inline
def _partition_span(
    source: np.ndarray,
    begin: int,
    end: int,
    columns: np.ndarray,
    feature_index: int,
    left_bin_mask: np.ndarray,
    target: np.ndarray,
) -> int:
    """Partition ``source[begin:end]`` into ``target``, and return where the right rows begin.

    Left rows fill it from the front and right rows from the back. Each row is written at both ends,
    and only one end advances. Eight rows move at a time while the two stores cannot overlap.
    """
    left = begin
    right = end
    position = begin
    n_lanes = uint64(8)
    while position + uint64(16) <= end:
        left_mask = uint64(0)
        for i in range(8):
            if i % 2:
                prefetched_row = source[position + uint64(PREFETCH_DISTANCE_ROWS + i)]
                prefetch_bin_index(columns, feature_index, prefetched_row)
            bin_index = get_bin_index(columns, feature_index, source[position + uint64(i)])
            left_mask |= uint64(left_bin_mask[bin_index]) << uint64(i)
        permutation = convert_vector(load_vector(_PERMUTATIONS, left_mask * n_lanes, 8), np.uint32)
        permuted_rows = shuffle_lanes(load_vector(source, position, 8), permutation)
        n_left = uint64(_LEFT_COUNTS[left_mask])
        store_vector(target, left, permuted_rows)
        store_vector(target, right - n_lanes, permuted_rows)
        left = left + n_left
        right = right + n_left - n_lanes
        position = position + n_lanes
    for tail_position in range(position, end):
        row_index = source[tail_position]
        target[left] = row_index
        target[right - uint64(1)] = row_index
        is_left = uint64(left_bin_mask[get_bin_index(columns, feature_index, row_index)])
        left = left + is_left
        right = right + is_left - uint64(1)
    return left


@jit_parallel
def _partition_shards(
    thread_index: int,
    n_threads: int,
    batch: int,
    batch_offsets: np.ndarray,
    nodes: np.ndarray,
    category_bitsets: np.ndarray,
    features: np.ndarray,
    columns: np.ndarray,
    all_row_indices: np.ndarray,
    spans: np.ndarray,
) -> None:
    left_bin_mask = np.empty(MAX_BINS, np.uint8)
    if thread_index:  # thread 0 wrote the nodes
        prefetch_array(nodes[batch_offsets[batch - 1] : batch_offsets[batch + 1]])
    for shard in range(*split_range(spans.shape[1], thread_index, n_threads)):
        for left_index in range(batch_offsets[batch], batch_offsets[batch + 1], 2):
            parent_index = nodes[left_index].parent
            parent = nodes[parent_index]
            category_bitset = category_bitsets[parent_index]
            n_bins = features[parent.feature].n_bins
            compute_left_bin_mask(parent, category_bitset, n_bins, left_bin_mask)
            source = get_row_indices(all_row_indices, parent.tree, parent.depth)
            target = get_row_indices(all_row_indices, parent.tree, parent.depth + 1)
            begin = uint64(spans[parent_index, shard, 0])
            end = uint64(spans[parent_index, shard, 1])
            middle = _partition_span(
                source, begin, end, columns, parent.feature, left_bin_mask, target
            )
            spans[left_index, shard, 0] = begin
            spans[left_index, shard, 1] = middle
            spans[left_index + 1, shard, 0] = middle
            spans[left_index + 1, shard, 1] = end


@jit_inline
def count_node_rows(spans: np.ndarray, node_index: int) -> int:
    n_rows = 0
    for shard in range(spans.shape[1]):
        n_rows += np.int64(spans[node_index, shard, 1]) - np.int64(spans[node_index, shard, 0])
    return n_rows


@jit_parallel
def _write_node_row_counts(
    thread_index: int,
    n_threads: int,
    batch: int,
    batch_offsets: np.ndarray,
    spans: np.ndarray,
    node_row_counts: np.ndarray,
) -> None:
    for node_index in range(batch_offsets[batch], batch_offsets[batch + 1]):
        node_row_counts[node_index - batch_offsets[batch]] = count_node_rows(spans, node_index)


def partition_rows(
    executor: ParallelExecutor, workspace: NumbaWorkspace, batch: int, level_width: int
) -> None:
    all_row_indices, spans = get_row_partitions(executor, workspace)
    executor.run_parallel(
        _partition_shards,
        workspace.n_rows * workspace.tree_group_size,
        batch,
        workspace.batch_offsets,
        workspace.nodes,
        workspace.category_bitsets,
        workspace.features,
        to_jit_columns(workspace.binned_matrix.columns),
        all_row_indices,
        spans,
    )
    executor.run_on_threads(
        _write_node_row_counts, 1, batch, workspace.batch_offsets, spans, workspace.node_row_counts
    )
