"""Score the splits of a tree with vector leaves. ``protocol.VectorSearch`` defines the candidates.

As in ``split_search``, each feature's score is first bounded in float32, and only the features that
may be a node's best are scored exactly. A bin that is empty in every component repeats an earlier
candidate, so only the *listed* positions, whose bins are not empty, are scored.

``histograms`` is (n_components, n_slots, 2, n_histogram_bins). If ``IS_PACKED``, only the first
of its two statistics is used.
"""

from functools import cache

import numpy as np
from numpy import float32, uint64

from gpuboost.backends.numba import gain_bounds
from gpuboost.backends.numba.gain_bounds import (
    compute_gain_bound_terms,
    get_max_lane,
    is_gain_bound_valid,
)
from gpuboost.backends.numba.histogram_accumulation import unpack_gradient_pair
from gpuboost.backends.numba.histogram_tasks import is_node_splittable
from gpuboost.backends.numba.histograms import (
    compute_packing_shift,
    get_histogram_thread_count,
    has_packed_histograms,
)
from gpuboost.backends.numba.runtime.intrinsics import convert_int_to_float64
from gpuboost.backends.numba.runtime.jit import (
    JitFunction,
    jit_formula,
    jit_inline,
    jit_inline_specialized,
    jit_internal,
    split_range,
    unbound_placeholder,
)
from gpuboost.backends.numba.runtime.simd import (
    broadcast_scalar,
    load_vector,
    store_vector,
    vector_maximum,
)
from gpuboost.backends.numba.runtime.thread_pool import ParallelExecutor, jit_parallel
from gpuboost.backends.numba.split_evaluation import get_bin_sums
from gpuboost.backends.numba.state import NumbaWorkspace
from gpuboost.backends.protocol import HistogramBatch, VectorSearch
from gpuboost.codegen.structs import ONE_HOT, ORDERED, PARTITION
from gpuboost.formulas import gain
from gpuboost.formulas.gain import NO_SPLIT

_MIN_RELATIVE_SCALE = 2.0**-40  # of a component's score bound, so that float32 does not underflow
# One component's `shifts` and `compute_gain_bound_terms`, with a `score_scale` of at most 1.
_BOUND_TERMS_DTYPE = np.dtype(
    [(name, "i8") for name in ("grad_shift", "hess_shift", "grad", "hess")]
    + [(name, "f8") for name in ("reg_alpha", "hess_fraction", "lambda_fraction", "score_scale")]
)

compute_component_score = jit_formula(gain.compute_component_score)
compute_bounded_component_score = jit_formula(gain.compute_bounded_component_score)
compute_node_cover = jit_formula(gain.compute_node_cover)
validate_vector_score = jit_formula(gain.validate_vector_score)

# Bound by `_build_search_loop`, so that a fit compiles only the code that it uses.
IS_BOUNDED = False
IS_PACKED = False
compute_prefix_sums = unbound_placeholder
add_component_bounds = unbound_placeholder
add_component_scores = unbound_placeholder
bound_feature = unbound_placeholder
score_feature = unbound_placeholder


@jit_inline
def _subtract_slot(
    histograms: np.ndarray, n_statistics: int, slot: int, built_slot: int, feature: np.record
) -> None:
    offset = uint64(feature.bin_offset)
    for component in range(uint64(len(histograms))):
        for statistic in range(uint64(n_statistics)):
            for bin_index in range(offset, offset + uint64(feature.n_bins)):
                built_sum = histograms[component, uint64(built_slot), statistic, bin_index]
                histograms[component, uint64(slot), statistic, bin_index] -= built_sum


@jit_inline
def _write_bound_terms(
    node_sums: np.ndarray,
    component_params: np.ndarray,
    packing_shift: int,
    is_packed: bool,
    all_terms: np.ndarray,
) -> float:
    """Fill a node's ``all_terms``. Return the unit of its score bounds, or 0 if none holds."""
    max_scale = 0.0
    is_valid = True
    for component in range(len(component_params)):
        params = component_params[component]
        terms = all_terms[component]
        terms.grad_shift = 0 if is_packed else packing_shift + params.grad_extra_bits
        terms.hess_shift = 0 if is_packed else packing_shift + params.hess_extra_bits
        hess = node_sums[component, 1]
        values = compute_gain_bound_terms(
            node_sums[component, 0], hess, (terms.grad_shift, terms.hess_shift), params
        )
        terms.grad, terms.hess, _, terms.reg_alpha = values[0], values[1], values[2], values[3]
        terms.hess_fraction, terms.lambda_fraction, terms.score_scale = (
            values[4],
            values[5],
            values[6],
        )
        is_valid = is_valid and is_gain_bound_valid(hess, params) and terms.lambda_fraction > 0
        max_scale = max(max_scale, terms.score_scale)
    for terms in all_terms:
        terms.score_scale = max(terms.score_scale / max_scale, _MIN_RELATIVE_SCALE)
    # Adding each component rounds once more.
    return max_scale * (1 + len(all_terms) * 2.0**-22) if is_valid else 0.0


def _bound_feature(
    histograms: np.ndarray,
    slot: int,
    feature: np.record,
    all_terms: np.ndarray,
    prefix_sums: np.ndarray,
    score_bounds: np.ndarray,
) -> float:
    """Return a bound on an ``ORDERED`` feature's score, in the unit of ``_write_bound_terms``.

    ``score_bounds`` has a row for each direction of the missing values. It is zero between calls.
    """
    bins = slice(feature.bin_offset, feature.bin_offset + feature.n_bins)
    missing_bits = 0
    for component in range(len(all_terms)):
        missing_bits |= histograms[component, slot, 0, feature.bin_offset]
        missing_bits |= histograms[component, slot, 0 if IS_PACKED else 1, feature.bin_offset]
    n_directions = 2 if missing_bits else 1
    for component in range(len(all_terms)):
        terms = all_terms[component]
        histogram = (
            histograms[component, slot, 0, bins],
            histograms[component, slot, 0 if IS_PACKED else 1, bins],
        )
        compute_prefix_sums(histogram, (terms.grad_shift, terms.hess_shift), prefix_sums)
        missing_grad, missing_hess = get_bin_sums(histogram, 0, IS_PACKED)
        bound_terms = (
            terms.grad,
            terms.hess,
            0.0,
            terms.reg_alpha,
            terms.hess_fraction,
            terms.lambda_fraction,
            terms.score_scale,
        )
        for missing_right in range(n_directions):
            excluded_sums = (
                missing_right * (missing_grad >> terms.grad_shift),
                missing_right * (missing_hess >> terms.hess_shift),
            )
            add_component_bounds(
                prefix_sums, feature.n_bins, excluded_sums, bound_terms, score_bounds[missing_right]
            )
    zeros = broadcast_scalar(float32(0), 8)
    max_bounds = zeros
    for missing_right in range(n_directions):
        for first_bin in range(0, feature.n_bins, 8):
            index = missing_right * score_bounds.shape[1] + first_bin
            max_bounds = vector_maximum(load_vector(score_bounds, index, 8), max_bounds)
            store_vector(score_bounds, index, zeros)
    return get_max_lane(max_bounds)


@jit_inline
def _list_nonempty_bins(
    feature: np.record, category_keys: np.ndarray, bin_bits: np.ndarray, listed_bins: np.ndarray
) -> int:
    """Write the bin of each listed position, from entry 1. Return the count with position 0."""
    end = feature.n_bins - (feature.kind != ONE_HOT)
    n_listed = uint64(1)
    if feature.kind == PARTITION:
        for position in range(1, min(end, np.int64(category_keys[0] & uint64(0xFFFF)) + 1)):
            listed_bins[n_listed] = category_keys[position] & uint64(0xFFFF)
            n_listed += uint64(1)
    else:
        for bin_index in range(uint64(1), uint64(max(end, 1))):
            listed_bins[n_listed] = bin_index
            n_listed += uint64(bin_bits[bin_index] != 0)
    return np.int64(n_listed)


@jit_inline
def _accumulate_listed_bins(
    sums: np.ndarray, listed_bins: np.ndarray, is_cumulative: bool, left_sums: np.ndarray
) -> None:
    """Write the left sums at each listed position, without the missing values."""
    keep_mask = -np.int64(is_cumulative)
    left_sum = 0
    for index in range(uint64(1), uint64(len(listed_bins))):
        left_sum = (left_sum & keep_mask) + sums[listed_bins[index]]
        left_sums[index] = left_sum


def _add_component_scores(
    left_grads: np.ndarray,
    left_hessians: np.ndarray,
    left_missing_sums: tuple[int, int],
    node_sums: tuple[int, int],
    constraints: tuple[float, float, int],
    params: np.record,
    scores: np.ndarray,
    left_covers: np.ndarray,
) -> None:
    """Add one component's terms to ``scores`` and ``left_covers``, at each listed position.

    If ``IS_PACKED``, the gradient sums hold both statistics.
    """
    grad, hess = node_sums
    lower, upper, direction = constraints
    for index in range(uint64(len(scores))):
        first_word = left_grads[index] + left_missing_sums[0]
        if IS_PACKED:
            sums = unpack_gradient_pair(first_word)
        else:
            sums = first_word, left_hessians[index] + left_missing_sums[1]
        left_grad = convert_int_to_float64(sums[0])
        left_hess = convert_int_to_float64(sums[1])
        if IS_BOUNDED:
            # Position 0 separates the missing values from the rest, which has no direction.
            score = compute_bounded_component_score(
                left_grad, left_hess, grad, hess, lower, upper, direction * (index > 0), params
            )
        else:
            score = compute_component_score(left_grad, left_hess, grad, hess, params)
        left_cover = compute_node_cover(left_hess, params)
        scores[index] += score
        left_covers[index] += left_cover


def _score_feature(
    histograms: np.ndarray,
    slot: int,
    feature: np.record,
    keys: np.ndarray,
    node_inputs: tuple,
    buffers: tuple,
) -> tuple[float, int, float]:
    """Return the score, the index and the left cover of a feature's best candidate."""
    component_params, node_sums, node_bounds = node_inputs
    bin_bits, listed_bins, left_sums, scores, left_covers = buffers
    n_statistics = 1 if IS_PACKED else 2
    for bin_index in range(uint64(feature.n_bins)):
        bin_bits[bin_index] = 0
    for component in range(len(component_params)):
        for statistic in range(n_statistics):
            sums = histograms[component, slot, statistic, feature.bin_offset :]
            for bin_index in range(uint64(feature.n_bins)):
                bin_bits[bin_index] |= sums[bin_index]
    n_listed = _list_nonempty_bins(feature, keys, bin_bits, listed_bins)
    n_directions = 2 if bin_bits[0] else 1  # of the missing values
    for missing_left in range(n_directions):
        for index in range(uint64(n_listed)):
            scores[missing_left, index] = 0
            left_covers[missing_left, index] = 0

    cover = 0.0
    for component in range(len(component_params)):
        params = component_params[component]
        for statistic in range(n_statistics):
            _accumulate_listed_bins(
                histograms[component, slot, statistic, feature.bin_offset :],
                listed_bins[:n_listed],
                feature.kind != ONE_HOT,
                left_sums[statistic],
            )
        missing_grad = histograms[component, slot, 0, feature.bin_offset]
        missing_hess = histograms[component, slot, n_statistics - 1, feature.bin_offset]
        cover += compute_node_cover(node_sums[component, 1], params)
        for missing_left in range(n_directions):
            add_component_scores(
                left_sums[0],
                left_sums[1],
                (missing_grad * missing_left, missing_hess * missing_left),
                (node_sums[component, 0], node_sums[component, 1]),
                (node_bounds[component, 0], node_bounds[component, 1], feature.direction),
                params,
                scores[missing_left, :n_listed],
                left_covers[missing_left],
            )

    min_cover = component_params[0].min_hess * len(component_params)
    max_set_size = component_params[0].max_cat_threshold
    is_partition = feature.kind == PARTITION
    n_categories = np.int64(keys[0] & uint64(0xFFFF)) if is_partition else 0
    best_score = NO_SPLIT
    best_candidate = 0  # by listed position
    for missing_left in range(n_directions):
        for index in range(uint64(n_listed)):
            score = scores[missing_left, index]
            if score < best_score:
                continue
            score = validate_vector_score(score, left_covers[missing_left, index], cover, min_cover)
            position = np.int64(index)
            candidate = 2 * position + missing_left
            is_better = (score, best_candidate) > (best_score, candidate)
            if is_better and min(position, n_categories - position) <= max_set_size:
                best_score = score
                best_candidate = candidate
    position, missing_left = divmod(best_candidate, 2)
    left_cover = left_covers[missing_left, position]
    if position and not is_partition:
        position = np.int64(listed_bins[position])
    return best_score, 2 * position + missing_left, left_cover


def _score_nodes(
    thread_index: int,
    n_threads: int,
    histogram_batch: HistogramBatch,
    batch_offsets: np.ndarray,
    nodes: np.ndarray,
    features: np.ndarray,
    sampled_features: np.ndarray,
    feature_mask: np.ndarray,
    histograms: np.ndarray,
    packing_shift: int,
    search: VectorSearch,
    thread_buffers: tuple,
) -> None:
    """Threads divide (task, feature) items. ``search.scores`` first holds the features' bounds."""
    all_terms = thread_buffers[0][thread_index]
    prefix_sums = thread_buffers[1][thread_index]
    score_bounds = thread_buffers[2][thread_index]
    buffers = (
        thread_buffers[3][thread_index],
        thread_buffers[4][thread_index],
        thread_buffers[5][thread_index],
        thread_buffers[6][thread_index],
        thread_buffers[7][thread_index],
    )
    n_features = len(sampled_features)
    n_sides = 1 + np.int64(histogram_batch.uses_subtraction)
    batch = histogram_batch.batch
    first_node = batch_offsets[batch] + n_sides * histogram_batch.first_task
    n_tasks = min(histogram_batch.n_tasks, (batch_offsets[batch + 1] - first_node) // n_sides)
    item_begin, item_end = split_range(max(n_tasks, 0) * n_features, thread_index, n_threads)
    for node_position in range(n_sides * n_tasks):
        task_index = node_position // n_sides
        begin = max(item_begin - task_index * n_features, 0)
        end = min(item_end - task_index * n_features, n_features)
        node_index = first_node + node_position
        node = nodes[node_index]
        if begin >= end or not is_node_splittable(node, search.component_params):
            continue
        node_sums = search.node_sums[node_index]
        node_inputs = search.component_params, node_sums, search.node_bounds[node_index]
        scores = search.scores[node_position]
        built_slot = histogram_batch.first_slot + task_index
        bound_unit = 0.0
        if not IS_BOUNDED:
            bound_unit = _write_bound_terms(
                node_sums, search.component_params, packing_shift, IS_PACKED, all_terms
            )
        best_index = begin  # of the highest finite bound
        for index in range(begin, end):
            feature = features[sampled_features[index]]
            if node.slot != built_slot:
                _subtract_slot(histograms, 1 if IS_PACKED else 2, node.slot, built_slot, feature)
            scores[index] = np.inf
            if len(feature_mask) and not feature_mask[node_position * n_features + index]:
                scores[index] = NO_SPLIT
            elif bound_unit and feature.kind == ORDERED:
                scores[index] = bound_unit * bound_feature(
                    histograms, node.slot, feature, all_terms, prefix_sums, score_bounds
                )
                if scores[index] > scores[best_index] or scores[best_index] == np.inf:
                    best_index = index

        # The feature with the highest bound goes first, since its score prunes most of the others.
        best_score = 0.0
        for iteration in range(begin, end):
            index = best_index if iteration == begin else iteration - (iteration <= best_index)
            if scores[index] < best_score:
                scores[index] = NO_SPLIT
                continue
            feature_index = sampled_features[index]
            keys = search.category_keys[node_position, search.category_offsets[feature_index] :]
            scores[index], candidate, left_cover = score_feature(
                histograms, node.slot, features[feature_index], keys, node_inputs, buffers
            )
            search.candidates[node_position, index] = candidate
            search.left_covers[node_position, index] = left_cover
            best_score = max(best_score, scores[index])


@cache
def _build_search_loop(is_packed: bool, is_bounded: bool) -> JitFunction:
    """Return ``_score_nodes``, specialized for one fit."""
    flags = {"IS_PACKED": is_packed, "IS_BOUNDED": is_bounded}
    bound_function = jit_inline_specialized(
        _bound_feature,
        IS_PACKED=is_packed,
        compute_prefix_sums=jit_inline_specialized(
            gain_bounds.compute_prefix_sums, IS_PACKED=is_packed
        ),
        add_component_bounds=jit_inline_specialized(
            gain_bounds.add_component_bounds, IS_PACKED=is_packed
        ),
    )
    score_function = jit_internal(
        _score_feature,
        IS_PACKED=is_packed,
        add_component_scores=jit_inline_specialized(_add_component_scores, **flags),
    )
    return jit_parallel(
        _score_nodes, bound_feature=bound_function, score_feature=score_function, **flags
    )


def _get_thread_buffers(workspace: NumbaWorkspace, n_threads: int) -> tuple:
    state = workspace.backend_state
    if state.vector_search_buffers is None:
        n_bins = int(workspace.binned_matrix.bin_counts.max()) + 16
        state.vector_search_buffers = (
            np.zeros((n_threads, workspace.n_components), _BOUND_TERMS_DTYPE),
            np.zeros((n_threads, 2 * n_bins), np.int32),  # prefix_sums
            np.zeros((n_threads, 2, n_bins), np.float32),  # score_bounds
            np.zeros((n_threads, n_bins), np.int64),  # bin_bits: 0 for an empty bin
            np.zeros((n_threads, n_bins), np.uint32),  # listed_bins
            np.zeros((n_threads, 2, n_bins), np.int64),  # left_sums, by statistic
            np.zeros((n_threads, 2, n_bins)),  # scores, by `missing_left`
            np.zeros((n_threads, 2, n_bins)),  # left_covers, by `missing_left`
        )
    return state.vector_search_buffers


def score_vector_splits(
    executor: ParallelExecutor,
    workspace: NumbaWorkspace,
    histogram_batch: HistogramBatch,
    search: VectorSearch,
) -> None:
    n_threads = get_histogram_thread_count(executor, workspace)
    executor.run_on_threads(
        _build_search_loop(has_packed_histograms(workspace), workspace.is_bounded),
        n_threads,
        histogram_batch,
        workspace.batch_offsets,
        workspace.nodes,
        workspace.features,
        workspace.sampled_features,
        workspace.feature_mask,
        workspace.histograms.reshape(workspace.n_components, workspace.n_slots, 2, -1),
        compute_packing_shift(workspace),
        search,
        _get_thread_buffers(workspace, n_threads),
    )
