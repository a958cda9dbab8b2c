"""Define the layout of a histogram slot, and launch the loops that build histograms.

A slot holds the gradient sums of all bins and then their hessian sums. With few rows and coarse
quantization scales, no sum can overflow 32 bits, and the first half holds both, *packed* like the
gradient pair of a row.
"""

import numpy as np

from gpuboost.backends.numba.dense_histograms import add_partial_histograms, build_dense_histograms
from gpuboost.backends.numba.feature_groups import get_feature_group_layout
from gpuboost.backends.numba.histogram_accumulation import (
    BUNDLE_HISTOGRAM_STRIDE,
    HISTOGRAM_BLOCK_ROWS,
)
from gpuboost.backends.numba.histogram_tasks import create_histogram_tasks
from gpuboost.backends.numba.partition import get_row_partitions
from gpuboost.backends.numba.runtime.simd import allocate_aligned_bytes
from gpuboost.backends.numba.runtime.thread_pool import ParallelExecutor
from gpuboost.backends.numba.sparse import build_sparse_histograms, to_jit_columns
from gpuboost.backends.numba.state import HistogramBuffers, NumbaWorkspace
from gpuboost.backends.protocol import HistogramBatch, HistogramFormat, SparseColumns
from gpuboost.codegen.structs import TILE_WIDTH

_MAX_PACKED_ROWS = 120_000  # times 2**14, plus rounding errors, this is below 2**31


def compute_packing_shift(workspace: NumbaWorkspace) -> int:
    """Return the right shift that fits every sum on a coarse scale in 32 bits."""
    return int(workspace.tree_params["n_rows"][0] // (_MAX_PACKED_ROWS + 1)).bit_length()


def has_packed_histograms(workspace: NumbaWorkspace) -> bool:
    """Return whether the histograms of the current tree group are packed."""
    n_rows = workspace.config.n_global_rows
    return n_rows <= _MAX_PACKED_ROWS and not workspace.backend_state.needs_wide_sums[0]


def get_histogram_thread_count(executor: ParallelExecutor, workspace: NumbaWorkspace) -> int:
    """Return the thread count of both histogram building and split search.

    It is constant during a fit, so that histogram bins stay in the cache of one thread.
    """
    state = workspace.backend_state
    if state.n_histogram_threads is None:
        n_nodes = min(workspace.estimated_max_leaves, workspace.n_rows / 16) / 4
        cost_per_feature = (
            workspace.n_rows / 8 + n_nodes * workspace.n_histogram_bins / workspace.n_features / 2
        )
        cost = len(state.gradient_pairs) * (workspace.n_sampled_features + 4) * cost_per_feature
        state.n_histogram_threads = executor.choose_thread_count(cost)
    return state.n_histogram_threads


def _get_histogram_buffers(
    executor: ParallelExecutor, workspace: NumbaWorkspace
) -> HistogramBuffers:
    state = workspace.backend_state
    if state.histogram_buffers is None:
        n_threads = executor.n_threads
        row_buffers = np.zeros((n_threads, 2, HISTOGRAM_BLOCK_ROWS), np.uint32)
        # These must start at zero. `flush_bundle_histograms` resets them.
        n_bundle_bins = (TILE_WIDTH + 1) * BUNDLE_HISTOGRAM_STRIDE
        bundle_bytes = allocate_aligned_bytes((n_threads, 8 * n_bundle_bins), np.zeros)
        bundle_histograms = bundle_bytes.view(np.int64)
        bin_buffers = allocate_aligned_bytes((n_threads, HISTOGRAM_BLOCK_ROWS * TILE_WIDTH))
        pair_buffers = allocate_aligned_bytes((n_threads, HISTOGRAM_BLOCK_ROWS * 8)).view(np.int64)
        state.histogram_buffers = HistogramBuffers(
            thread_buffers=(row_buffers, bundle_histograms, bin_buffers, pair_buffers),
            partial_histograms=np.zeros((n_threads, 2 * workspace.n_histogram_bins), np.int64),
            partial_targets=np.zeros((n_threads, 2), np.int64),
        )
    return state.histogram_buffers


def get_flat_histograms(workspace: NumbaWorkspace) -> np.ndarray:
    """Return the slots as an int64 (n_slots, 2 * n_histogram_bins) view."""
    return workspace.histograms.reshape(workspace.n_slots, -1)


def get_histogram_view(executor: ParallelExecutor, workspace: NumbaWorkspace) -> np.ndarray:
    histograms = get_flat_histograms(workspace)
    if has_packed_histograms(workspace):
        return histograms[:, : workspace.n_histogram_bins]
    return histograms


def get_histogram_format(executor: ParallelExecutor, workspace: NumbaWorkspace) -> HistogramFormat:
    return HistogramFormat.PACKED if has_packed_histograms(workspace) else HistogramFormat.PLANAR


def list_histogram_tasks(
    executor: ParallelExecutor, workspace: NumbaWorkspace, histogram_batch: HistogramBatch
) -> None:
    """Assign the nodes' slots, and write the batch's tasks to the backend state."""
    state = workspace.backend_state
    _, spans = get_row_partitions(executor, workspace)
    executor.run_on_threads(
        create_histogram_tasks,
        1,
        histogram_batch.batch,
        histogram_batch.first_task,
        histogram_batch.n_tasks,
        histogram_batch.first_slot,
        histogram_batch.uses_subtraction,
        workspace.batch_offsets,
        workspace.nodes,
        workspace.node_row_counts,
        spans,
        workspace.tree_params,
        state.tasks.array,
        state.task_costs.array,
        state.task_totals,
    )


def build_histograms(
    executor: ParallelExecutor, workspace: NumbaWorkspace, histogram_batch: HistogramBatch
) -> None:
    state = workspace.backend_state
    all_row_indices, spans = get_row_partitions(executor, workspace)
    list_histogram_tasks(executor, workspace, histogram_batch)
    n_threads = get_histogram_thread_count(executor, workspace)
    is_packed = has_packed_histograms(workspace)
    histograms = get_flat_histograms(workspace)
    binned_matrix = workspace.binned_matrix
    gradient_pairs = state.gradient_pairs[workspace.component_index :]
    if isinstance(binned_matrix.columns, SparseColumns):
        executor.run_on_threads(
            build_sparse_histograms,
            n_threads,
            state.task_totals,
            is_packed,
            state.tasks.array,
            state.task_costs.array,
            workspace.nodes,
            to_jit_columns(binned_matrix.columns),
            gradient_pairs,
            all_row_indices,
            spans,
            histograms,
        )
        return

    groups, bundled_features, _ = get_feature_group_layout(workspace)
    buffers = _get_histogram_buffers(executor, workspace)
    partial_targets = buffers.partial_targets[:n_threads]
    executor.run_on_threads(
        build_dense_histograms,
        n_threads,
        state.task_totals,
        is_packed,
        state.tasks.array,
        state.task_costs.array,
        workspace.nodes,
        workspace.tree_params,
        workspace.features,
        binned_matrix.columns,
        binned_matrix.tiles,
        groups,
        bundled_features,
        gradient_pairs,
        all_row_indices,
        spans,
        buffers.thread_buffers,
        histograms,
        buffers.partial_histograms,
        partial_targets,
    )
    if n_threads > 1:
        cost = (n_threads - 1) * workspace.n_histogram_bins / len(groups)
        executor.run_parallel(
            add_partial_histograms,
            cost,
            is_packed,
            workspace.features,
            groups,
            bundled_features,
            histograms,
            buffers.partial_histograms,
            partial_targets,
        )
