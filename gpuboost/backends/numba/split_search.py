"""The loops of split search: bound each feature's score, and evaluate those that may be best.

Threads divide (feature group, task) work items as in ``dense_histograms``, so a thread mostly reads
histogram bins that it wrote. Each thread keeps its best split of each node, and one thread then
selects among those. Side 0 of a task is the node built from rows, and side 1 is its sibling.

``search_inputs`` is ``(features, sampled_features, all_tree_params, histograms, packing_shift)``.
"""

from functools import cache

import numpy as np
from numpy import uint64

from gpuboost.backends.numba import gain_bounds
from gpuboost.backends.numba.gain_bounds import (
    FLOAT32_ROUNDING_TOLERANCE,
    compute_gain_bound_terms,
    is_gain_bound_valid,
)
from gpuboost.backends.numba.histogram_tasks import TASK_COUNT, is_node_splittable, slice_task_nodes
from gpuboost.backends.numba.runtime.jit import (
    JitFunction,
    jit_formula,
    jit_inline_specialized,
    prefetch_array,
    split_range,
    unbound_placeholder,
)
from gpuboost.backends.numba.runtime.thread_pool import jit_parallel
from gpuboost.backends.numba.split_evaluation import (
    build_feature_evaluator,
    compute_node_sums,
    get_bin_sums,
    get_feature_histogram,
    write_category_bitset,
)
from gpuboost.codegen.structs import ONE_HOT, ORDERED, PARTITION
from gpuboost.formulas import gain
from gpuboost.formulas.gain import NO_SPLIT

compute_min_split_score = jit_formula(gain.compute_min_split_score)
compute_split_gain = jit_formula(gain.compute_split_gain)

# Bound by `build_search_loops`, so that a fit compiles only the code that it uses.
IS_PACKED = False
IS_BOUNDED = False
HAS_PARTITIONS = False
compute_prefix_sums = unbound_placeholder
compute_gain_upper_bound = unbound_placeholder
evaluate_feature = unbound_placeholder
search_node = unbound_placeholder


def _search_node(
    best_split: np.record,
    node: np.record,
    built_node: np.record,
    positions: np.ndarray,
    feature_mask: np.ndarray,
    search_inputs: tuple,
    buffers: tuple,
) -> None:
    """Update ``best_split`` with the features at ``positions`` in ``sampled_features``.

    If ``built_node`` is the sibling of ``node``, its histogram is subtracted first.
    """
    features, sampled_features, all_tree_params, histograms, packing_shift = search_inputs
    tree_params = all_tree_params[node.tree]
    grad_shift = 0 if IS_PACKED else packing_shift + tree_params.grad_extra_bits
    hess_shift = 0 if IS_PACKED else packing_shift + tree_params.hess_extra_bits
    shifts = grad_shift, hess_shift
    evaluation_buffers, upper_bounds, prefix_sums = buffers
    first_histogram = get_feature_histogram(
        histograms, node.slot, features[sampled_features[positions[0]]], IS_PACKED
    )
    grad, hess = compute_node_sums(node, first_histogram, IS_PACKED)
    has_upper_bounds = not IS_BOUNDED and is_gain_bound_valid(hess, tree_params)
    bound_terms = compute_gain_bound_terms(grad, hess, shifts, tree_params)
    min_score = (
        compute_min_split_score(grad, hess, tree_params) * (1 - FLOAT32_ROUNDING_TOLERANCE)
        if has_upper_bounds
        else 0.0
    )
    best_index = 0  # of the highest finite bound
    for index, position in enumerate(positions):
        feature = features[sampled_features[position]]
        histogram = get_feature_histogram(histograms, node.slot, feature, IS_PACKED)
        built_histogram = get_feature_histogram(histograms, built_node.slot, feature, IS_PACKED)
        n_subtracted_halves = (node.slot != built_node.slot) * (2 - IS_PACKED)
        for half in range(n_subtracted_halves):
            target = histogram[half]
            source = built_histogram[half]
            for bin_index in range(uint64(feature.n_bins)):
                target[bin_index] -= source[bin_index]
        upper_bounds[index] = NO_SPLIT
        if len(feature_mask) and not feature_mask[position]:
            continue
        if not has_upper_bounds or feature.kind != ORDERED:
            upper_bounds[index] = np.inf
            continue
        compute_prefix_sums(histogram, shifts, prefix_sums)
        missing_grad, missing_hess = get_bin_sums(histogram, 0, IS_PACKED)
        for missing_right in range(2 if missing_grad | missing_hess else 1):
            excluded_sums = (
                missing_right * (missing_grad >> grad_shift),
                missing_right * (missing_hess >> hess_shift),
            )
            upper_bounds[index] = max(
                upper_bounds[index],
                compute_gain_upper_bound(prefix_sums, feature.n_bins, excluded_sums, bound_terms),
            )
        if upper_bounds[index] > upper_bounds[best_index] or upper_bounds[best_index] == np.inf:
            best_index = index
    # The feature with the highest bound goes first, since its score prunes most of the others.
    for iteration in range(len(positions)):
        index = best_index if iteration == 0 else iteration - (iteration <= best_index)
        if upper_bounds[index] >= max(min_score, best_split.score):
            feature_index = sampled_features[positions[index]]
            histogram = get_feature_histogram(
                histograms, node.slot, features[feature_index], IS_PACKED
            )
            evaluate_feature(
                best_split,
                feature_index,
                features[feature_index],
                histogram,
                (grad, hess),
                node,
                tree_params,
                evaluation_buffers,
            )


def _search_splits(
    thread_index: int,
    n_threads: int,
    tasks: np.ndarray,
    task_totals: np.ndarray,
    n_sides: int,
    nodes: np.ndarray,
    groups: np.ndarray,
    sampled_positions: np.ndarray,
    feature_mask: np.ndarray,
    search_inputs: tuple,
    best_splits: np.ndarray,
    thread_buffers: tuple,
) -> None:
    """Write ``best_splits[thread_index, n_sides * task_index + side]`` for all tasks and sides."""
    candidates, scores, upper_bounds, prefix_sums = thread_buffers
    sampled_features = search_inputs[1]
    n_sampled_features = len(sampled_features)
    left_sums = candidates[thread_index, 0], candidates[thread_index, 1]
    evaluation_buffers = left_sums, candidates[thread_index, 2], scores[thread_index]
    buffers = evaluation_buffers, upper_bounds[thread_index], prefix_sums[thread_index]
    if thread_index and task_totals[TASK_COUNT]:  # thread 0 accessed these arrays last
        prefetch_array(best_splits[thread_index, : task_totals[TASK_COUNT] * n_sides])
        prefetch_array(slice_task_nodes(tasks[: task_totals[TASK_COUNT]], nodes))
    for result_index in range(task_totals[TASK_COUNT] * n_sides):
        best_splits[thread_index, result_index].score = NO_SPLIT
        best_splits[thread_index, result_index].feature = -1
    total_cost = 0
    item_end = 0
    for group in groups:
        total_cost += task_totals[TASK_COUNT] * group.search_cost
    thread_begin, thread_end = split_range(total_cost, thread_index, n_threads)
    for group in groups:
        positions = sampled_positions[group.sampled_begin : group.sampled_end]
        item_cost = group.search_cost
        for task_index in range(task_totals[TASK_COUNT]):
            item_begin = item_end
            item_end = item_end + item_cost
            if max(item_begin, thread_begin) >= min(item_end, thread_end):
                continue
            begin = max(thread_begin - item_begin, 0) * len(positions) // item_cost
            end = min(thread_end - item_begin, item_cost) * len(positions) // item_cost
            task = tasks[task_index]
            for side in range(n_sides if begin < end else 0):
                node = nodes[task.sibling if side else task.node]
                all_tree_params = search_inputs[2]
                if is_node_splittable(node, all_tree_params):
                    # `feature_mask` is in node order, in which the sibling may come first.
                    mask_row = n_sides * task_index + (side ^ (0 <= task.sibling < task.node))
                    best_split = best_splits[thread_index, n_sides * task_index + side]
                    node_feature_mask = feature_mask[mask_row * n_sampled_features :]
                    search_node(
                        best_split,
                        node,
                        nodes[task.node],
                        positions[begin:end],
                        node_feature_mask,
                        search_inputs,
                        buffers,
                    )


def _select_best_splits(
    thread_index: int,
    n_threads: int,
    tasks: np.ndarray,
    task_totals: np.ndarray,
    n_sides: int,
    nodes: np.ndarray,
    search_inputs: tuple,
    best_splits: np.ndarray,
    category_bitsets: np.ndarray,
) -> None:
    """Write each node's sums and the best of the threads' splits to it, on one thread."""
    features, sampled_features, all_tree_params, histograms, _ = search_inputs
    for result_index in range(task_totals[TASK_COUNT] * n_sides):
        task_index, side = divmod(result_index, n_sides)
        node_index = tasks[task_index].sibling if side else tasks[task_index].node
        node = nodes[node_index]
        best_split = best_splits[0, result_index]
        if not is_node_splittable(node, all_tree_params):
            continue
        for candidate in best_splits[1:, result_index]:
            # A higher score, or an equal score and a lower feature.
            if (candidate.score, best_split.feature) > (best_split.score, candidate.feature):
                best_split = candidate
        # Without a split, the feature is -1, and any sampled feature gives the node's sums.
        feature_index = max(best_split.feature, sampled_features[0])
        tree_params = all_tree_params[node.tree]
        node.feature = feature_index
        feature = features[node.feature]
        histogram = get_feature_histogram(histograms, node.slot, feature, IS_PACKED)
        node.grad, node.hess = compute_node_sums(node, histogram, IS_PACKED)
        split_gain = compute_split_gain(best_split.score, node.grad, node.hess, tree_params)
        split_bin = best_split.split_bin
        node.gain = split_gain
        if node.gain == 0:
            continue
        node.left_grad, node.left_hess = best_split.left_grad, best_split.left_hess
        missing_left = best_split.missing_left
        has_bitset = feature.kind == PARTITION
        node.missing_left = missing_left
        node.has_bitset = has_bitset
        node.low, node.span = (
            (max(split_bin, 1), min(split_bin, 1)) if feature.kind == ONE_HOT else (1, split_bin)
        )
        if HAS_PARTITIONS:  # noqa: SIM102 (a separate condition, so that Numba prunes the branch)
            if node.has_bitset:
                node.span = feature.n_bins - 1
                write_category_bitset(
                    histogram, best_split, tree_params, IS_PACKED, category_bitsets[node_index]
                )


@cache
def build_search_loops(
    is_packed: bool, is_bounded: bool, has_partitions: bool
) -> tuple[JitFunction, JitFunction]:
    """Return ``_search_splits`` and ``_select_best_splits``, specialized for one fit."""
    node_search = jit_inline_specialized(
        _search_node,
        IS_PACKED=is_packed,
        IS_BOUNDED=is_bounded,
        compute_prefix_sums=jit_inline_specialized(
            gain_bounds.compute_prefix_sums, IS_PACKED=is_packed
        ),
        compute_gain_upper_bound=jit_inline_specialized(
            gain_bounds.compute_gain_upper_bound, IS_PACKED=is_packed
        ),
        evaluate_feature=build_feature_evaluator(is_packed, is_bounded, has_partitions),
    )
    search_loop = jit_parallel(_search_splits, search_node=node_search)
    selection_loop = jit_parallel(
        _select_best_splits, IS_PACKED=is_packed, HAS_PARTITIONS=has_partitions
    )
    return search_loop, selection_loop
