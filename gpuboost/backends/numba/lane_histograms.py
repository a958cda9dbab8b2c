"""Build the dense histograms of four components at once, with one vector add per row and bundle.

A *lane group* is ``N_LANES`` consecutive components, whose packed gradient pairs are interleaved.
The steps are those of ``dense_histograms`` and ``histogram_accumulation``, and the slots have the
same layout. Threads divide the bundles of all lane groups, so no histogram is partial.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy import uint64

from gpuboost.backends.numba.dense_histograms import read_row_block
from gpuboost.backends.numba.feature_groups import get_feature_group_layout
from gpuboost.backends.numba.histogram_accumulation import (
    BUNDLE_HISTOGRAM_STRIDE,
    HISTOGRAM_BLOCK_ROWS,
    compute_magnitude_bound,
    copy_tile_row,
    unpack_gradient_pair,
)
from gpuboost.backends.numba.histogram_tasks import TASK_COUNT
from gpuboost.backends.numba.histograms import (
    get_histogram_thread_count,
    has_packed_histograms,
    list_histogram_tasks,
)
from gpuboost.backends.numba.partition import get_row_indices, get_row_partitions
from gpuboost.backends.numba.runtime.intrinsics import prefetch_l1
from gpuboost.backends.numba.runtime.jit import jit_inline, jit_internal, split_range
from gpuboost.backends.numba.runtime.simd import (
    allocate_aligned_bytes,
    broadcast_scalar,
    load_vector,
    store_vector,
)
from gpuboost.backends.numba.runtime.thread_pool import ParallelExecutor, jit_parallel
from gpuboost.backends.numba.state import LaneBuffers, NumbaWorkspace
from gpuboost.backends.protocol import HistogramBatch, SparseColumns
from gpuboost.backends.workspace import build_view_histograms
from gpuboost.codegen.structs import TILE_WIDTH

N_LANES = 4
_BUNDLE_WORDS = N_LANES * BUNDLE_HISTOGRAM_STRIDE
_PREFETCH_DISTANCE_ROWS = 24
_INT32_MAX = 2**31 - 1


@jit_parallel
def _interleave_pairs(
    thread_index: int, n_threads: int, gradient_pairs: np.ndarray, lane_pairs: np.ndarray
) -> None:
    """Copy (n_components, n_rows) to (n_lane_groups, n_rows, N_LANES). Unused lanes stay 0."""
    begin, end = split_range(gradient_pairs.shape[1], thread_index, n_threads)
    for start in range(begin, end, HISTOGRAM_BLOCK_ROWS):
        for component in range(len(gradient_pairs)):
            source = gradient_pairs[component, start:]
            target = lane_pairs[component // N_LANES, start:]
            lane = uint64(component % N_LANES)
            for i in range(uint64(min(HISTOGRAM_BLOCK_ROWS, end - start))):
                target[i, lane] = source[i]


@jit_inline
def _gather_rows(
    tile: np.ndarray,
    lane_pairs: np.ndarray,
    row_indices: np.ndarray,
    block_bins: np.ndarray,
    block_pairs: np.ndarray,
) -> None:
    n_rows = uint64(len(row_indices))
    for i in range(n_rows):
        next_row = uint64(row_indices[min(i + uint64(_PREFETCH_DISTANCE_ROWS), n_rows - uint64(1))])
        prefetch_l1(tile, next_row * uint64(tile.shape[1]))
        prefetch_l1(lane_pairs, next_row * uint64(N_LANES))
        row_index = uint64(row_indices[i])
        copy_tile_row(tile, row_index, block_bins, i)
        pairs = load_vector(lane_pairs, row_index * uint64(N_LANES), N_LANES)
        store_vector(block_pairs, i * uint64(N_LANES), pairs)


@jit_inline
def _add_lanes(sums: np.ndarray, histogram_index: int, bin_index: int, pairs: Any) -> None:
    index = uint64(histogram_index * _BUNDLE_WORDS) + uint64(bin_index) * uint64(N_LANES)
    store_vector(sums, index, load_vector(sums, index, N_LANES) + pairs)


@jit_inline
def _accumulate_block(
    sums: np.ndarray,
    block_bins: np.ndarray,
    width: int,
    block_pairs: np.ndarray,
    bundles: np.ndarray,
) -> None:
    """Add each row's lanes to histogram k of ``sums``, at the row's bin of ``bundles[k]``.

    A pass over the block serves four bundles, whose histograms fit the L1 cache.
    """
    n_rows = uint64(len(block_pairs) // N_LANES)
    n_grouped_bundles = len(bundles) - len(bundles) % 4
    for first in range(0, n_grouped_bundles, 4):
        pass_sums = sums[first * _BUNDLE_WORDS :]
        offsets = bundles[first], bundles[first + 1], bundles[first + 2], bundles[first + 3]
        for i in range(n_rows):
            pairs = load_vector(block_pairs, i * uint64(N_LANES), N_LANES)
            for k in range(4):
                _add_lanes(pass_sums, k, block_bins[i * uint64(width) + offsets[k]], pairs)
    for k in range(n_grouped_bundles, len(bundles)):
        offset = bundles[k]
        for i in range(n_rows):
            pairs = load_vector(block_pairs, i * uint64(N_LANES), N_LANES)
            _add_lanes(sums, k, block_bins[i * uint64(width) + offset], pairs)


@jit_inline
def _extract_leading_feature(sums: np.ndarray, start: int, stride: int, n_bins: int) -> None:
    """Like the function in ``histogram_accumulation``, to the last histogram of ``sums``."""
    zeros = broadcast_scalar(np.int64(0), N_LANES)
    for bin_index in range(n_bins):
        total = zeros
        for index in range(stride):
            target = start + N_LANES * index
            source = target + N_LANES * bin_index * stride
            values = load_vector(sums, source, N_LANES)
            total = total + values
            store_vector(sums, source, zeros)
            store_vector(sums, target, load_vector(sums, target, N_LANES) + values)
        store_vector(sums, len(sums) - _BUNDLE_WORDS + N_LANES * bin_index, total)


@jit_internal
def _flush_sums(
    sums: np.ndarray,
    bundled_features: np.ndarray,
    bundle_range: tuple[int, int],
    features: np.ndarray,
    histograms: np.ndarray,
    grad_offset: int,
    hess_offset: int,
    keep_mask: int,
) -> None:
    """Move ``sums`` to the flat ``histograms`` of each lane's component, and leave zeros behind.

    The offsets are those of the node's sums. If they are equal, whole words are moved, once.
    Otherwise, ``keep_mask`` is 0 to overwrite the histograms, or -1 to add to them.
    """
    for bundled_feature in bundled_features:
        if not bundle_range[0] <= bundled_feature.histogram_index < bundle_range[1]:
            continue
        start = (bundled_feature.histogram_index - bundle_range[0]) * _BUNDLE_WORDS
        if not bundled_feature.is_last:
            _extract_leading_feature(sums, start, bundled_feature.stride, bundled_feature.n_bins)
            start = len(sums) - _BUNDLE_WORDS
        n_bins = uint64(bundled_feature.n_bins)
        bin_offset = features[bundled_feature.feature].bin_offset
        first_bin = bin_offset + bundled_feature.min_bin
        for lane in range(uint64(len(histograms))):
            # The loops below skip bin 0 if `min_bin` is 1.
            histograms[lane, grad_offset + bin_offset] &= keep_mask
            histograms[lane, hess_offset + bin_offset] &= keep_mask
            grad_start = uint64(grad_offset + first_bin)
            hess_start = uint64(hess_offset + first_bin)
            source_start = uint64(start) + lane
            if grad_offset == hess_offset:
                for bin_index in range(n_bins):
                    word = sums[source_start + bin_index * uint64(N_LANES)]
                    histograms[lane, grad_start + bin_index] = word
                continue
            for bin_index in range(n_bins):
                word = sums[source_start + bin_index * uint64(N_LANES)]
                grad, hess = unpack_gradient_pair(word)
                grad_sum = (histograms[lane, grad_start + bin_index] & keep_mask) + grad
                hess_sum = (histograms[lane, hess_start + bin_index] & keep_mask) + hess
                histograms[lane, grad_start + bin_index] = grad_sum
                histograms[lane, hess_start + bin_index] = hess_sum
        for index in range(n_bins * uint64(N_LANES)):
            sums[uint64(start) + index] = 0


@jit_parallel
def _build_lane_histograms(
    thread_index: int,
    n_threads: int,
    task_totals: np.ndarray,
    is_packed: bool,
    tasks: np.ndarray,
    task_costs: np.ndarray,
    nodes: np.ndarray,
    needs_wide_sums: np.ndarray,
    features: np.ndarray,
    tiles: np.ndarray,
    groups: np.ndarray,
    bundled_features: np.ndarray,
    all_row_indices: np.ndarray,
    spans: np.ndarray,
    buffers: LaneBuffers,
    histograms: np.ndarray,
    n_histogram_bins: int,
) -> None:
    """``histograms`` has a row for each component. Every feature group is a tile."""
    sums = buffers.sums[thread_index]
    block_rows = buffers.rows[thread_index]
    n_lane_groups = len(buffers.lane_pairs)
    n_bundles = 0
    for group in groups:
        n_bundles += group.n_bundles
    thread_begin, thread_end = split_range(n_lane_groups * n_bundles, thread_index, n_threads)
    # On a fine scale, one pass sums the gradients and another the hessians, in all 64 bits.
    n_passes = 1 + needs_wide_sums[0]
    item_end = 0
    for item_index in range(n_lane_groups * len(groups)):
        lane_group, group_index = divmod(item_index, len(groups))
        group = groups[group_index]
        item_begin = item_end
        item_end = item_end + group.n_bundles
        bundle_range = max(thread_begin - item_begin, 0), min(thread_end, item_end) - item_begin
        if bundle_range[0] >= bundle_range[1]:
            continue
        bundles = group.bundles[bundle_range[0] : bundle_range[1]]
        group_features = bundled_features[group.feature_begin : group.feature_end]
        tile = tiles[group_features[0].tile]
        lane_pairs = buffers.lane_pairs[lane_group]
        lane_histograms = histograms[N_LANES * lane_group : N_LANES * (lane_group + 1)]
        for iteration in range(task_totals[TASK_COUNT] * n_passes):
            task_index, statistic = divmod(iteration, n_passes)
            if not task_costs[task_index]:
                continue
            node = nodes[tasks[task_index].node]
            row_indices = get_row_indices(all_row_indices, 0, node.depth)
            is_one_word = is_packed or n_passes > 1
            grad_offset = (2 * node.slot + statistic) * n_histogram_bins
            hess_offset = grad_offset + (0 if is_one_word else n_histogram_bins)
            cursor = np.int64(0), np.int64(0), len(row_indices)
            headroom = _INT32_MAX  # the magnitude that can be added before a flush
            keep_mask = np.int64(0)
            block_bins = buffers.bins[thread_index]
            block_pairs = buffers.pairs[thread_index, :0]
            while True:
                if not len(block_pairs):
                    n_rows, cursor = read_row_block(
                        row_indices, spans[tasks[task_index].node], cursor, block_rows
                    )
                    block_bins = buffers.bins[thread_index]
                    block_pairs = buffers.pairs[thread_index, : N_LANES * n_rows]
                    _gather_rows(tile, lane_pairs, block_rows[:n_rows], block_bins, block_pairs)
                    for i in range(uint64(len(block_pairs) if n_passes > 1 else 0)):
                        grad, hess = unpack_gradient_pair(block_pairs[i])
                        block_pairs[i] = hess if statistic else grad
                n_rows = len(block_pairs) // N_LANES
                magnitude = 0
                while not is_one_word:
                    magnitude = compute_magnitude_bound(block_pairs[: N_LANES * n_rows])
                    if magnitude <= _INT32_MAX or n_rows == 1:
                        break
                    n_rows //= 2
                if magnitude > headroom or not n_rows:
                    _flush_sums(
                        sums,
                        group_features,
                        bundle_range,
                        features,
                        lane_histograms,
                        grad_offset,
                        hess_offset,
                        keep_mask,
                    )
                    headroom = _INT32_MAX
                    keep_mask = np.int64(-1)
                if not n_rows:
                    break
                width = tile.shape[1]
                _accumulate_block(sums, block_bins, width, block_pairs[: N_LANES * n_rows], bundles)
                block_bins = block_bins[n_rows * width :]
                block_pairs = block_pairs[N_LANES * n_rows :]
                headroom -= magnitude


def _allocate_words(*shape: int) -> np.ndarray:
    """Return int64 zeros that are aligned to a cache line."""
    return allocate_aligned_bytes((*shape[:-1], 8 * shape[-1]), np.zeros).view(np.int64)


def _get_lane_buffers(workspace: NumbaWorkspace, n_threads: int) -> LaneBuffers:
    state = workspace.backend_state
    if state.lane_buffers is None:
        n_lane_groups = -(-workspace.n_components // N_LANES)
        state.lane_buffers = LaneBuffers(
            lane_pairs=_allocate_words(n_lane_groups, workspace.n_rows, N_LANES),
            sums=_allocate_words(n_threads, (TILE_WIDTH + 1) * _BUNDLE_WORDS),
            rows=np.zeros((n_threads, HISTOGRAM_BLOCK_ROWS), np.uint32),
            bins=allocate_aligned_bytes((n_threads, HISTOGRAM_BLOCK_ROWS * TILE_WIDTH)),
            pairs=_allocate_words(n_threads, HISTOGRAM_BLOCK_ROWS * N_LANES),
        )
    return state.lane_buffers


def build_component_histograms(
    executor: ParallelExecutor,
    workspace: NumbaWorkspace,
    views: Sequence[NumbaWorkspace],
    histogram_batch: HistogramBatch,
) -> None:
    binned_matrix = workspace.binned_matrix
    n_threads = get_histogram_thread_count(executor, workspace)
    is_tiled = not isinstance(binned_matrix.columns, SparseColumns)
    is_tiled = is_tiled and not len(binned_matrix.wide_features)
    # With many threads for few bundles, it is faster to divide the rows of one component.
    has_enough_bundles = len(views) * workspace.n_sampled_features >= 2 * n_threads
    if not is_tiled or not has_enough_bundles or not workspace.n_rows:
        build_view_histograms(workspace, views, histogram_batch)
        return
    state = workspace.backend_state
    buffers = _get_lane_buffers(workspace, n_threads)
    if histogram_batch.batch == 0:
        pairs = state.gradient_pairs
        executor.run_parallel(_interleave_pairs, pairs.size, pairs, buffers.lane_pairs)
    list_histogram_tasks(executor, workspace, histogram_batch)
    groups, bundled_features, _ = get_feature_group_layout(workspace)
    executor.run_on_threads(
        _build_lane_histograms,
        n_threads,
        state.task_totals,
        has_packed_histograms(workspace),
        state.tasks.array,
        state.task_costs.array,
        workspace.nodes,
        state.needs_wide_sums,
        workspace.features,
        binned_matrix.tiles,
        groups,
        bundled_features,
        *get_row_partitions(executor, workspace),
        buffers,
        workspace.histograms.reshape(len(views), -1),
        workspace.n_histogram_bins,
    )
