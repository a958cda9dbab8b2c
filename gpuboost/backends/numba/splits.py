"""Launch split search, and append the children of the nodes that are split."""

import numpy as np

from gpuboost.backends.numba.feature_groups import get_feature_group_layout
from gpuboost.backends.numba.histograms import (
    compute_packing_shift,
    get_flat_histograms,
    get_histogram_thread_count,
    has_packed_histograms,
)
from gpuboost.backends.numba.partition import initialize_node
from gpuboost.backends.numba.runtime.jit import jit_formula
from gpuboost.backends.numba.runtime.simd import allocate_aligned_bytes
from gpuboost.backends.numba.runtime.thread_pool import ParallelExecutor, jit_parallel
from gpuboost.backends.numba.split_evaluation import BEST_SPLIT_DTYPE
from gpuboost.backends.numba.split_search import build_search_loops
from gpuboost.backends.numba.state import NumbaWorkspace, SplitSearch
from gpuboost.backends.protocol import HistogramBatch
from gpuboost.formulas import gain

compute_child_bounds = jit_formula(gain.compute_child_bounds)
compute_node_cover = jit_formula(gain.compute_node_cover)
compute_leaf_value = jit_formula(gain.compute_leaf_value)


def _create_split_search(executor: ParallelExecutor, workspace: NumbaWorkspace) -> SplitSearch:
    n_threads = get_histogram_thread_count(executor, workspace)
    max_candidates = 2 * int(workspace.binned_matrix.bin_counts.max()) + 16
    # The left gradient sum, the left hessian sum and the split bin of each candidate.
    candidates = np.zeros((n_threads, 3, max_candidates), np.int64)
    scores = np.zeros((n_threads, max_candidates))
    upper_bounds = np.zeros((n_threads, workspace.n_features + 8))
    prefix_sums = allocate_aligned_bytes((n_threads, max_candidates // 16 * 64 + 64)).view(np.int32)
    return SplitSearch(
        packing_shift=compute_packing_shift(workspace),
        best_splits=np.zeros((n_threads, 2 * workspace.n_slots + 2), BEST_SPLIT_DTYPE),
        thread_buffers=(candidates, scores, upper_bounds, prefix_sums),
    )


def find_splits(
    executor: ParallelExecutor, workspace: NumbaWorkspace, histogram_batch: HistogramBatch
) -> None:
    state = workspace.backend_state
    if state.split_search is None:
        state.split_search = _create_split_search(executor, workspace)
    split_search = state.split_search
    search_loop, selection_loop = build_search_loops(
        has_packed_histograms(workspace), workspace.is_bounded, workspace.n_bitset_words > 0
    )
    groups, _, sampled_positions = get_feature_group_layout(workspace)
    n_threads = len(split_search.best_splits)
    n_sides = 2 if histogram_batch.uses_subtraction else 1
    search_inputs = (
        workspace.features,
        workspace.sampled_features,
        workspace.tree_params,
        get_flat_histograms(workspace),
        split_search.packing_shift,
    )
    executor.run_on_threads(
        search_loop,
        n_threads,
        state.tasks.array,
        state.task_totals,
        n_sides,
        workspace.nodes,
        groups,
        sampled_positions,
        workspace.feature_mask,
        search_inputs,
        split_search.best_splits,
        split_search.thread_buffers,
    )
    executor.run_on_threads(
        selection_loop,
        1,
        state.tasks.array,
        state.task_totals,
        n_sides,
        workspace.nodes,
        search_inputs,
        split_search.best_splits,
        workspace.category_bitsets,
    )


@jit_parallel
def _append_children(
    thread_index: int,
    n_threads: int,
    batch: int,
    selected_nodes: np.ndarray,
    is_entire_batch: bool,
    batch_offsets: np.ndarray,
    nodes: np.ndarray,
    features: np.ndarray,
    all_tree_params: np.ndarray,
) -> None:
    """Create batch ``batch + 1``, with its values and covers (and the roots'), on one thread."""
    batch_begin = batch_offsets[batch]
    batch_end = batch_offsets[batch + 1]
    n_nodes = np.int64(batch_end)
    for index in range(batch_end - batch_begin if is_entire_batch else len(selected_nodes)):
        parent_index = batch_begin + index if is_entire_batch else selected_nodes[index]
        parent = nodes[parent_index]
        tree_index = parent.tree
        tree_params = all_tree_params[parent.tree]
        if parent.gain > 0:
            left = nodes[n_nodes]
            right = nodes[n_nodes + 1]
            depth = parent.depth + 1
            parent.left = n_nodes
            n_nodes += 2
            initialize_node(
                left, tree_index, parent_index, depth, parent.left_grad, parent.left_hess
            )
            right_grad = parent.grad - left.grad
            right_hess = parent.hess - left.hess
            initialize_node(right, tree_index, parent_index, depth, right_grad, right_hess)
            # A split that only separates the missing values has no direction.
            direction = features[parent.feature].direction * (parent.span > 0)
            left.lower, left.upper, right.lower, right.upper = compute_child_bounds(
                left.grad,
                left.hess,
                parent.grad,
                parent.hess,
                parent.lower,
                parent.upper,
                direction,
                tree_params,
            )
    batch_offsets[batch + 2] = n_nodes
    first_node = batch_end if batch else 0
    for node in nodes[first_node:n_nodes]:
        tree_params = all_tree_params[node.tree]
        node.value = compute_leaf_value(node.grad, node.hess, node.lower, node.upper, tree_params)
        node.cover = compute_node_cover(node.hess, tree_params)


def apply_splits(
    executor: ParallelExecutor,
    workspace: NumbaWorkspace,
    batch: int,
    selected_nodes: np.ndarray | None,
) -> None:
    is_entire_batch = selected_nodes is None
    if is_entire_batch:
        selected_nodes = workspace.sampled_features  # not read; any int32 array has the right type
    executor.run_on_threads(
        _append_children,
        1,
        batch,
        selected_nodes,
        is_entire_batch,
        workspace.batch_offsets,
        workspace.nodes,
        workspace.features,
        workspace.tree_params,
    )
