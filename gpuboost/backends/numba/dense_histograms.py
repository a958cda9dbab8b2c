"""Build the histograms of a dense matrix.

A *work item* is one task on one feature group. The items are concatenated by cost and divided into
equal ranges, one for each thread. A thread whose range starts inside an item sums into a *partial
histogram*, which is added to the slot afterward.

A *cursor* selects some of a node's rows: it is a shard, the number of rows to skip from the start
of that shard, and the maximum number of rows to read. A ``work_item`` argument is the node's row
indices, its spans, a cursor, the tree's gradient pairs, and the histogram to write.
"""

from typing import Any

import numpy as np
from numpy import uint64

from gpuboost.backends.numba.histogram_accumulation import (
    HISTOGRAM_BLOCK_ROWS,
    accumulate_row_block,
    compute_magnitude_bound,
    flush_bundle_histograms,
    gather_tile_rows,
    unpack_gradient_pair,
)
from gpuboost.backends.numba.histogram_tasks import (
    TASK_COUNT,
    TOTAL_COST,
    has_wide_values,
    slice_task_nodes,
)
from gpuboost.backends.numba.partition import get_row_indices
from gpuboost.backends.numba.runtime.jit import jit_inline, prefetch_array, split_range
from gpuboost.backends.numba.runtime.thread_pool import jit_parallel

_PREFETCH_THRESHOLD_BYTES = 1 << 22  # a smaller tile and its gradient pairs stay in cache
_INT32_MAX = 2**31 - 1
_BOTH_STATISTICS = -1


@jit_inline
def read_row_block(
    row_indices: np.ndarray,
    node_spans: np.ndarray,
    cursor: tuple[int, int, int],
    block_rows: np.ndarray,
) -> tuple[int, tuple[int, int, int]]:
    """Copy a node's next row indices to ``block_rows``. Return their count and the new cursor."""
    shard, n_skipped, max_rows = cursor
    n_rows = 0
    while shard < len(node_spans) and n_rows < min(max_rows, HISTOGRAM_BLOCK_ROWS):
        n_shard_rows: Any = np.int64(node_spans[shard, 1]) - np.int64(node_spans[shard, 0])
        if n_skipped >= n_shard_rows:
            shard += 1
            n_skipped -= n_shard_rows
            continue
        n_copied = min(n_shard_rows - n_skipped, min(max_rows, HISTOGRAM_BLOCK_ROWS) - n_rows)
        source = row_indices[node_spans[shard, 0] + n_skipped :]
        target = block_rows[n_rows:]
        for i in range(uint64(n_copied)):
            target[i] = source[i]
        n_rows += n_copied
        n_skipped += n_copied
    return n_rows, (shard, n_skipped, max_rows - n_rows)


@jit_inline
def _accumulate_wide_rows(
    grad_sums: np.ndarray,
    hess_sums: np.ndarray,
    column: np.ndarray,
    gradient_pairs: np.ndarray,
    row_indices: np.ndarray,
) -> None:
    """If ``hess_sums`` is empty, ``grad_sums`` receives packed pairs."""
    for row_index in row_indices:
        if len(hess_sums):
            grad, hess = unpack_gradient_pair(gradient_pairs[row_index])
            grad_sums[column[row_index]] += grad
            hess_sums[column[row_index]] += hess
        else:
            grad_sums[column[row_index]] += gradient_pairs[row_index]


@jit_inline
def _build_wide_histogram(
    work_item: tuple,
    feature: np.record,
    column: np.ndarray,
    is_packed: bool,
    row_buffers: np.ndarray,
) -> None:
    """Sum a work item whose group is one feature that is in no tile."""
    row_indices, node_spans, cursor, gradient_pairs, histogram = work_item
    grad_sums = histogram[feature.bin_offset :][: feature.n_bins]
    hess_offset = len(histogram) // 2 + feature.bin_offset
    hess_sums = histogram[hess_offset:][: 0 if is_packed else len(grad_sums)]
    for sums in (grad_sums, hess_sums):
        for bin_index in range(uint64(len(sums))):
            sums[bin_index] = 0
    n_rows = 1
    while n_rows:
        n_rows, cursor = read_row_block(row_indices, node_spans, cursor, row_buffers[0])
        _accumulate_wide_rows(grad_sums, hess_sums, column, gradient_pairs, row_buffers[0, :n_rows])


@jit_inline
def _build_tile_histogram(
    work_item: tuple,
    is_root: bool,
    tile: np.ndarray,
    bundles: np.ndarray,
    bundled_features: np.ndarray,
    features: np.ndarray,
    is_packed: bool,
    statistic: int,
    buffers: tuple,
) -> None:
    """Sum a work item whose group is a tile.

    ``statistic`` is ``_BOTH_STATISTICS``, 0 for the gradients alone or 1 for the hessians alone.
    Row indices are double-buffered: each iteration reads one block and adds the previous one.
    """
    row_indices, node_spans, cursor, gradient_pairs, histogram = work_item
    row_buffers, bundle_histograms, bin_buffer, pair_buffer = buffers
    # One statistic has all 64 bits of a word, and is flushed like a packed pair.
    is_one_word = is_packed or statistic != _BOTH_STATISTICS
    histogram = histogram[max(statistic, 0) * (len(histogram) // 2) :]
    width = tile.shape[1]
    headroom = _INT32_MAX  # the magnitude that can be added before a flush
    n_next_rows = 0
    iteration = 0
    keep_mask = np.int64(0)  # a literal would compile `flush_bundle_histograms` twice
    should_prefetch = tile.size + 8 * len(tile) > _PREFETCH_THRESHOLD_BYTES and not is_root
    while n_next_rows or iteration == 0:
        block_rows = row_buffers[iteration % 2, :n_next_rows]
        iteration += 1
        n_next_rows, cursor = read_row_block(
            row_indices, node_spans, cursor, row_buffers[iteration % 2]
        )
        prefetched_rows = row_buffers[iteration % 2, : n_next_rows if should_prefetch else 0]
        prefetch_inputs = tile, gradient_pairs, prefetched_rows
        block_bins = bin_buffer
        block_pairs = pair_buffer[: len(block_rows)]
        # A root's row indices ascend, so this detects consecutive rows, which need no copy.
        if is_root and len(block_rows) and block_rows[-1] - block_rows[0] == len(block_rows) - 1:
            block_bins = tile[block_rows[0] :].reshape(-1)
            block_pairs = gradient_pairs[block_rows[0] :][: len(block_rows)]
        else:
            gather_tile_rows(tile, gradient_pairs, block_rows, block_bins, block_pairs)
        n_rows = len(block_pairs)
        if statistic != _BOTH_STATISTICS:
            for i in range(uint64(n_rows)):
                grad, hess = unpack_gradient_pair(block_pairs[i])
                pair_buffer[i] = hess if statistic else grad
            block_pairs = pair_buffer[:n_rows]
        while n_rows:
            magnitude = 0 if is_one_word else compute_magnitude_bound(block_pairs[:n_rows])
            if magnitude > _INT32_MAX and n_rows > 1:
                n_rows //= 2
                continue
            if magnitude > headroom:
                flush_bundle_histograms(
                    bundle_histograms, bundled_features, features, histogram, keep_mask, is_one_word
                )
                headroom = _INT32_MAX
                keep_mask = -1
            accumulate_row_block(
                bundle_histograms, block_bins, block_pairs[:n_rows], bundles, prefetch_inputs
            )
            block_bins = block_bins[n_rows * width :]
            block_pairs = block_pairs[n_rows:]
            headroom -= magnitude
            n_rows = len(block_pairs)
    flush_bundle_histograms(
        bundle_histograms, bundled_features, features, histogram, keep_mask, is_one_word
    )


@jit_parallel
def build_dense_histograms(
    thread_index: int,
    n_threads: int,
    task_totals: np.ndarray,
    is_packed: bool,
    tasks: np.ndarray,
    task_costs: np.ndarray,
    nodes: np.ndarray,
    all_tree_params: np.ndarray,
    features: np.ndarray,
    columns: np.ndarray,
    tiles: np.ndarray,
    groups: np.ndarray,
    bundled_features: np.ndarray,
    all_gradient_pairs: np.ndarray,
    all_row_indices: np.ndarray,
    spans: np.ndarray,
    thread_buffers: tuple,
    histograms: np.ndarray,
    partial_histograms: np.ndarray,
    partial_targets: np.ndarray,
) -> None:
    """Sum one thread's range of the work items. ``add_partial_histograms`` must run afterward."""
    buffers = (
        thread_buffers[0][thread_index],
        thread_buffers[1][thread_index],
        thread_buffers[2][thread_index],
        thread_buffers[3][thread_index],
    )
    total_cost = 0
    item_end = 0
    for group in groups:
        total_cost += task_totals[TOTAL_COST] * group.row_cost
    thread_begin, thread_end = split_range(total_cost, thread_index, n_threads)
    partial_targets[thread_index, 0] = -1
    if thread_index and task_totals[TASK_COUNT]:  # thread 0 wrote these arrays
        prefetch_array(task_costs[: task_totals[TASK_COUNT]])
        prefetch_array(slice_task_nodes(tasks[: task_totals[TASK_COUNT]], nodes))
        prefetch_array(slice_task_nodes(tasks[: task_totals[TASK_COUNT]], spans))
    for group_index, group in enumerate(groups):
        group_features = bundled_features[group.feature_begin : group.feature_end]
        for task_index in range(task_totals[TASK_COUNT]):
            item_begin = item_end
            item_end = item_end + task_costs[task_index] * group.row_cost
            if max(item_begin, thread_begin) >= min(item_end, thread_end):
                continue
            node = nodes[tasks[task_index].node]
            histogram = histograms[node.slot]
            n_skipped = max(thread_begin - item_begin, 0) // group.row_cost
            if item_begin < thread_begin:
                histogram = partial_histograms[thread_index]
                partial_targets[thread_index, 0] = node.slot
                partial_targets[thread_index, 1] = group_index
            max_rows = (thread_end - item_begin) // group.row_cost - n_skipped
            cursor = np.int64(0), n_skipped, max_rows
            row_indices = get_row_indices(all_row_indices, node.tree, node.depth)
            gradient_pairs = all_gradient_pairs[node.tree]
            node_spans = spans[tasks[task_index].node]
            work_item = row_indices, node_spans, cursor, gradient_pairs, histogram
            first_feature = group_features[0]
            if first_feature.tile >= 0:
                tile = tiles[first_feature.tile]
                bundles = group.bundles[: group.n_bundles]
                is_root = node.depth == 0
                is_wide = has_wide_values(all_tree_params[node.tree])
                for pass_index in range(1 + is_wide):
                    statistic = pass_index if is_wide else _BOTH_STATISTICS
                    _build_tile_histogram(
                        work_item,
                        is_root,
                        tile,
                        bundles,
                        group_features,
                        features,
                        is_packed,
                        statistic,
                        buffers,
                    )
            else:
                column = columns[first_feature.feature]
                feature = features[first_feature.feature]
                row_buffers = buffers[0]
                _build_wide_histogram(work_item, feature, column, is_packed, row_buffers)


@jit_parallel
def add_partial_histograms(
    thread_index: int,
    n_threads: int,
    is_packed: bool,
    features: np.ndarray,
    groups: np.ndarray,
    bundled_features: np.ndarray,
    histograms: np.ndarray,
    partial_histograms: np.ndarray,
    partial_targets: np.ndarray,
) -> None:
    """Add each partial histogram to its slot. Threads divide the features of its group."""
    for partial_index in range(len(partial_targets)):
        slot = partial_targets[partial_index, 0]
        if slot >= 0:
            group = groups[partial_targets[partial_index, 1]]
            n_features = group.feature_end - group.feature_begin
            begin, end = split_range(n_features, thread_index, n_threads)
            thread_features = bundled_features[
                group.feature_begin + begin : group.feature_begin + end
            ]
            for bundled_feature in thread_features:
                feature = features[bundled_feature.feature]
                n_halves = 2 - is_packed if bundled_feature.histogram_index >= 0 else 0
                for half in range(n_halves):
                    offset = feature.bin_offset + half * partial_histograms.shape[1] // 2
                    target = histograms[slot, offset:]
                    source = partial_histograms[partial_index, offset:]
                    for bin_index in range(uint64(feature.n_bins)):
                        target[bin_index] += source[bin_index]
