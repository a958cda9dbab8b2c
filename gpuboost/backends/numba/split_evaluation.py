"""Score the splits of one feature exactly: list the candidates, then score them in one loop.

A *candidate* is a set of non-missing bins that go left. ``left_sums`` holds each candidate's sums,
and ``split_bins`` the last bin that it includes. Candidate 0 is the empty set.
"""

import numpy as np
from numpy import uint64

from gpuboost.backends.numba.histogram_accumulation import unpack_gradient_pair
from gpuboost.backends.numba.runtime.intrinsics import bitcast_to_int64, convert_int_to_float64
from gpuboost.backends.numba.runtime.jit import (
    JitFunction,
    jit_formula,
    jit_inline,
    jit_inline_specialized,
    unbound_placeholder,
)
from gpuboost.codegen.structs import ORDERED, PARTITION
from gpuboost.formulas import gain

compute_split_score = jit_formula(gain.compute_split_score)
compute_bounded_split_score = jit_formula(gain.compute_bounded_split_score)
compute_node_weight = jit_formula(gain.compute_node_weight)

# Bound by `build_feature_evaluator`, so that a fit compiles only the code that it uses.
IS_PACKED = False
IS_BOUNDED = False
HAS_PARTITIONS = False
list_bin_candidates = unbound_placeholder
score_candidates = unbound_placeholder

_NO_SPLIT_BITS = int(np.float64(gain.NO_SPLIT).view(np.int64))

# One thread's best split of a node. See `structs.SPLIT_CANDIDATE` for the fields.
BEST_SPLIT_DTYPE = np.dtype(
    [
        ("score", "f8"),
        ("left_grad", "i8"),
        ("left_hess", "i8"),
        ("feature", "i4"),
        ("split_bin", "i4"),
        ("missing_left", "i4"),
        ("is_descending", "i4"),
    ]
)

# A feature's gradient sums and hessian sums. If the histogram is packed, both are the packed sums.
# Only the first array has the feature's length.
FeatureHistogram = tuple[np.ndarray, np.ndarray]


@jit_inline
def get_feature_histogram(
    histograms: np.ndarray, slot: int, feature: np.record, is_packed: bool
) -> FeatureHistogram:
    grad_offset = feature.bin_offset
    hess_offset = grad_offset if is_packed else grad_offset + histograms.shape[1] // 2
    grad_sums = histograms[slot, grad_offset : grad_offset + feature.n_bins]
    return grad_sums, histograms[slot, hess_offset:]


@jit_inline
def get_bin_sums(histogram: FeatureHistogram, bin_index: int, is_packed: bool) -> tuple[int, int]:
    """Return the gradient sum and the hessian sum of a bin."""
    return (
        unpack_gradient_pair(histogram[0][bin_index])
        if is_packed
        else (histogram[0][bin_index], histogram[1][bin_index])
    )


@jit_inline
def _compute_category_sort_key(
    histogram: FeatureHistogram,
    bin_index: int,
    is_descending: int,
    tree_params: np.record,
    is_packed: bool,
) -> float:
    """Return the category's weight, negated if ``is_descending``, or NaN if its hessian is 0."""
    grad, hess = get_bin_sums(histogram, bin_index, is_packed)
    if hess:
        sort_key = compute_node_weight(grad, hess, tree_params) * (-1.0 if is_descending else 1.0)
    else:
        sort_key = np.nan
    return sort_key


@jit_inline
def _list_partition_candidates(
    histogram: FeatureHistogram,
    tree_params: np.record,
    is_packed: bool,
    left_sums: FeatureHistogram,
    split_bins: np.ndarray,
    sort_keys: np.ndarray,
) -> int:
    """List the candidates of a ``PARTITION`` feature, and return their count.

    Candidate 2k - 1 is the k categories of lowest weight, and candidate 2k the k of highest weight.
    """
    n_sorted = 0
    for is_descending in range(2):
        n_sorted = 0
        for bin_index in range(1, len(histogram[0])):
            sort_key = _compute_category_sort_key(
                histogram, bin_index, is_descending, tree_params, is_packed
            )
            if sort_key != sort_key:  # NaN
                continue
            # An insertion sort that keeps the first `max_cat_threshold` categories.
            candidate = 1 + is_descending + 2 * n_sorted
            while candidate > 2 and sort_keys[candidate - 2] > sort_key:
                previous_key = sort_keys[candidate - 2]
                previous_bin = split_bins[candidate - 2]
                sort_keys[candidate] = previous_key
                split_bins[candidate] = previous_bin
                candidate -= 2
            sort_keys[candidate] = sort_key
            split_bins[candidate] = bin_index
            n_sorted = min(n_sorted + 1, tree_params.max_cat_threshold)
        grad_sum = 0
        hess_sum = 0
        for candidate in range(1 + is_descending, 1 + 2 * n_sorted, 2):
            grad_sum += histogram[0][split_bins[candidate]]
            hess_sum += histogram[1][split_bins[candidate]]
            left_sums[0][candidate] = grad_sum
            left_sums[1][candidate] = hess_sum
    return 1 + 2 * n_sorted


@jit_inline
def compute_node_sums(
    node: np.record, histogram: FeatureHistogram, is_packed: bool
) -> tuple[int, int]:
    """Return a node's gradient and hessian sums. A root's are summed from any of its histograms."""
    grad = node.grad
    hess = node.hess
    for bin_index in range(0 if node.depth else len(histogram[0])):
        bin_grad, bin_hess = get_bin_sums(histogram, uint64(bin_index), is_packed)
        grad += bin_grad
        hess += bin_hess
    return grad, hess


def _list_bin_candidates(
    histogram: FeatureHistogram,
    is_cumulative: bool,
    left_sums: FeatureHistogram,
    split_bins: np.ndarray,
) -> int:
    """List a candidate for each nonempty bin, and return the candidate count.

    It is the bin alone or, if ``is_cumulative``, the bin and all lower bins other than bin 0.
    """
    grad_sums, hess_sums = histogram
    left_grads, left_hessians = left_sums
    n_candidates = uint64(1)
    left_grad = 0
    left_hess = 0
    keep_mask = -np.int64(is_cumulative)
    for bin_index in range(uint64(1), uint64(len(grad_sums))):
        bin_value = grad_sums[bin_index]
        split_bins[n_candidates] = bin_index
        left_grad = (left_grad & keep_mask) + bin_value
        left_grads[n_candidates] = left_grad
        if not IS_PACKED:
            left_hess = (left_hess & keep_mask) + hess_sums[bin_index]
            left_hessians[n_candidates] = left_hess
            bin_value |= hess_sums[bin_index]
        n_candidates += uint64(bin_value != 0)
    return np.int64(n_candidates)


def _score_candidates(
    left_sums: FeatureHistogram,
    n_candidates: int,
    left_missing_sums: tuple[int, int],
    node_sums: tuple[int, int],
    constraints: tuple[float, float, int],
    tree_params: np.record,
    scores: np.ndarray,
) -> int:
    """Score each candidate with ``left_missing_sums`` added. Return the bits of the highest score.

    The only negative score is ``NO_SPLIT``, so scores have the same order as their bits, and an
    integer maximum vectorizes.
    """
    left_grads, left_hessians = left_sums
    grad, hess = node_sums
    lower, upper, direction = constraints
    max_score_bits = _NO_SPLIT_BITS
    for candidate in range(uint64(n_candidates)):
        if IS_PACKED:
            sums = unpack_gradient_pair(left_grads[candidate])
        else:
            sums = left_grads[candidate], left_hessians[candidate]
        left_grad = convert_int_to_float64(sums[0] + left_missing_sums[0])
        left_hess = convert_int_to_float64(sums[1] + left_missing_sums[1])
        if IS_BOUNDED:
            # Candidate 0 separates the missing values from the rest, which has no direction.
            split_direction = direction * (candidate > 0)
            score = compute_bounded_split_score(
                left_grad, left_hess, grad, hess, lower, upper, split_direction, tree_params
            )
        else:
            score = compute_split_score(left_grad, left_hess, grad, hess, tree_params)
        scores[candidate] = score
        max_score_bits = max(max_score_bits, bitcast_to_int64(score))
    return max_score_bits


def _evaluate_feature(
    best_split: np.record,
    feature_index: int,
    feature: np.record,
    histogram: FeatureHistogram,
    node_sums: tuple[int, int],
    node: np.record,
    tree_params: np.record,
    buffers: tuple,
) -> None:
    """Score every split of a feature, and overwrite ``best_split`` if one is better.

    Ties go to the lowest feature, then to the first candidate, then to missing values going right.
    """
    left_sums, split_bins, scores = buffers
    if HAS_PARTITIONS and feature.kind == PARTITION:
        n_candidates = _list_partition_candidates(
            histogram, tree_params, IS_PACKED, left_sums, split_bins, scores
        )
    else:
        is_cumulative = feature.kind == ORDERED
        n_candidates = list_bin_candidates(histogram, is_cumulative, left_sums, split_bins)
    missing_grad, missing_hess = get_bin_sums(histogram, 0, IS_PACKED)
    best_candidate = n_candidates
    constraints = node.lower, node.upper, feature.direction
    for missing_left in range(2 if missing_grad | missing_hess else 1):
        left_missing_sums = missing_grad * missing_left, missing_hess * missing_left
        best_score_bits = bitcast_to_int64(best_split.score)
        score_bits = score_candidates(
            left_sums, n_candidates, left_missing_sums, node_sums, constraints, tree_params, scores
        )
        if score_bits < best_score_bits + (best_split.feature < feature_index):
            continue
        first_match = n_candidates
        for candidate in range(uint64(n_candidates)):
            is_match = bitcast_to_int64(scores[candidate]) == score_bits
            first_match = min(first_match, np.int64(candidate) if is_match else n_candidates)
        if score_bits > best_score_bits or first_match < best_candidate:
            best_candidate = first_match
            left_grad, left_hess = get_bin_sums(left_sums, first_match, IS_PACKED)
            best_split.score = scores[first_match]
            best_split.feature = feature_index
            best_split.missing_left = missing_left
            best_split.left_grad = left_grad + left_missing_sums[0]
            best_split.left_hess = left_hess + left_missing_sums[1]
            best_split.split_bin = split_bins[first_match]
            best_split.is_descending = 1 - first_match % 2


@jit_inline
def write_category_bitset(
    histogram: FeatureHistogram,
    best_split: np.record,
    tree_params: np.record,
    is_packed: bool,
    category_bitset: np.ndarray,
) -> None:
    """Set the bits of the categories that sort no later than ``best_split.split_bin``."""
    for word_index in range(len(category_bitset)):
        category_bitset[word_index] = 0
    last_key = _compute_category_sort_key(
        histogram, best_split.split_bin, best_split.is_descending, tree_params, is_packed
    )
    for bin_index in range(1, len(histogram[0]) if best_split.split_bin else 0):
        sort_key = _compute_category_sort_key(
            histogram, bin_index, best_split.is_descending, tree_params, is_packed
        )
        if sort_key < last_key or (sort_key == last_key and bin_index <= best_split.split_bin):
            category_bitset[bin_index >> 5] |= 1 << (bin_index & 31)


def build_feature_evaluator(is_packed: bool, is_bounded: bool, has_partitions: bool) -> JitFunction:
    """Return ``_evaluate_feature``, specialized for one fit."""
    return jit_inline_specialized(
        _evaluate_feature,
        IS_PACKED=is_packed,
        HAS_PARTITIONS=has_partitions,
        list_bin_candidates=jit_inline_specialized(_list_bin_candidates, IS_PACKED=is_packed),
        score_candidates=jit_inline_specialized(
            _score_candidates, IS_PACKED=is_packed, IS_BOUNDED=is_bounded
        ),
    )
