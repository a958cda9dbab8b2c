"""Bound the scores of all splits of a feature from above, so that few are scored exactly.

The bound is ``gain.compute_split_score`` in float32, eight thresholds at a time, with a margin for
every rounding error. A feature whose bound is below another's exact score cannot have the best
split, so skipping it does not change the model.

Sums are computed as packed pairs. If they would not fit, each bin is shifted right first, which
lowers a sum by less than 1 per bin: the *truncation error*. ``shifts`` holds the shift of the
gradient sums and that of the hessian sums.
"""

import math
from typing import Any

import numpy as np
from numpy import float32, int32, uint64

from gpuboost.backends.numba.runtime.jit import jit_inline
from gpuboost.backends.numba.runtime.simd import (
    bitcast_vector,
    broadcast_scalar,
    concatenate_vectors,
    convert_vector,
    extract_lane,
    load_partial_vector,
    load_vector,
    multiply_add,
    select_lanes,
    shuffle_lanes,
    store_vector,
    vector_maximum,
)

FLOAT32_ROUNDING_TOLERANCE = 2.0**-18  # several times the error of a dozen float32 operations
_MAX_SCALE = 2.0**200  # within this factor of 1, exact scores neither overflow nor underflow
_MIN_FRACTION = 2.0**-60  # a product of two is still a normal float32
# The int32 lanes of eight packed pairs, in the order that needs the fewest shuffle instructions.
_HESS_LANES = (0, 2, 8, 10, 4, 6, 12, 14)
_GRAD_LANES = (1, 3, 9, 11, 5, 7, 13, 15)

IS_PACKED = False  # bound by `specialize_function`


@jit_inline
def is_gain_bound_valid(hess: int, tree_params: np.record) -> bool:
    """Return whether the bounds hold for a node with this hessian sum. False if a unit is NaN."""
    denominator = hess * tree_params.hess_unit + tree_params.reg_lambda
    has_valid_units = (
        1 / _MAX_SCALE < tree_params.grad_unit < _MAX_SCALE
        and 1 / _MAX_SCALE < tree_params.hess_unit < _MAX_SCALE
    )
    return has_valid_units and 0 < denominator < _MAX_SCALE


@jit_inline
def compute_gain_bound_terms(
    grad: int, hess: int, shifts: tuple[int, int], tree_params: np.record
) -> tuple:
    """Return a node's constants for ``compute_gain_upper_bound``, in units of the shifted sums.

    The children's denominators are expressed as fractions of the node's, to stay in float32 range.
    """
    grad_shift, hess_shift = shifts
    grad_unit = tree_params.grad_unit * (1 << grad_shift)
    hess_unit = tree_params.hess_unit * (1 << hess_shift)
    denominator = hess * tree_params.hess_unit + tree_params.reg_lambda
    hess_fraction = hess_unit / denominator
    lambda_fraction = tree_params.reg_lambda / denominator
    min_hess = max(tree_params.min_hess, tree_params.hess_unit) / hess_unit
    reg_alpha = tree_params.reg_alpha / grad_unit
    score_scale = grad_unit * grad_unit / denominator
    return (
        grad >> grad_shift,
        hess >> hess_shift,
        min(min_hess * (1 - FLOAT32_ROUNDING_TOLERANCE), 2.0**31 - 1),
        min(reg_alpha * (1 - FLOAT32_ROUNDING_TOLERANCE), 2.0**40),
        hess_fraction * (hess_fraction > _MIN_FRACTION),
        lambda_fraction * (lambda_fraction > _MIN_FRACTION),
        score_scale * (1 + FLOAT32_ROUNDING_TOLERANCE),
    )


@jit_inline
def _load_eight_bins(sums: np.ndarray, first_bin: int, n_remaining: int) -> Any:
    """Lanes beyond ``n_remaining`` are 0."""
    if n_remaining >= 8:
        return bitcast_vector(load_vector(sums, first_bin, 8), uint64)
    return bitcast_vector(load_partial_vector(sums, first_bin, n_remaining, 8), uint64)


def compute_prefix_sums(histogram: tuple, shifts: tuple[int, int], prefix_sums: np.ndarray) -> None:
    """Write the int32 prefix sums of a ``FeatureHistogram``, starting at bin 0.

    Every eight bins produce eight gradient sums and then eight hessian sums, in a permuted order.
    """
    n_bins = len(histogram[0])
    carry = broadcast_scalar(uint64(0), 4)
    for first_bin in range(0, n_bins, 8):
        pairs = _load_eight_bins(histogram[0], first_bin, n_bins - first_bin)
        if not IS_PACKED:
            hess_sums = _load_eight_bins(histogram[1], first_bin, n_bins - first_bin)
            pairs = ((pairs >> shifts[0]) << 32) + (hess_sums >> shifts[1])
        # This lane order needs the fewest moves between the halves of a register.
        odd_bins = shuffle_lanes(pairs, (1, 5, 3, 7))
        local_sums = shuffle_lanes(pairs, (0, 4, 2, 6)) + odd_bins
        local_sums = local_sums + shuffle_lanes(local_sums, (-1, -1, 0, 1))
        local_sums = local_sums + shuffle_lanes(local_sums, (-1, 2, -1, 2))
        odd_sums = carry + local_sums
        carry = carry + shuffle_lanes(local_sums, (3, 3, 3, 3))
        even_sums = odd_sums - odd_bins
        halves = bitcast_vector(concatenate_vectors(odd_sums, even_sums), int32)
        store_vector(prefix_sums, 2 * first_bin, shuffle_lanes(halves, _GRAD_LANES))
        store_vector(prefix_sums, 2 * first_bin + 8, shuffle_lanes(halves, _HESS_LANES))


@jit_inline
def _bound_gradients(grad_sums: Any, margin: float) -> Any:
    """Return ``max(abs(grad_sums) + margin, 0)`` in float32, up to sign: the caller squares it."""
    float_sums = convert_vector(grad_sums, float32)
    if margin == 0:
        return float_sums
    absolute_sums = bitcast_vector(bitcast_vector(float_sums, int32) & 0x7FFFFFFF, float32)
    return vector_maximum(absolute_sums + margin, 0)


@jit_inline
def _bound_eight_scores(
    prefix_sums: np.ndarray,
    offset: int,
    excluded_sums: tuple[int, int],
    bound_terms: tuple,
    truncation_error: int,
    is_packed: bool,
) -> tuple[Any, Any, Any]:
    """Return bounds on the scores over ``score_scale``, and on the left and right hessian sums."""
    grad, hess, min_hess, reg_alpha, hess_fraction, lambda_fraction, _ = bound_terms
    grad_margin = float32(truncation_error - reg_alpha)
    hess_fractions = broadcast_scalar(float32(hess_fraction), 8)
    lambda_fractions = broadcast_scalar(float32(lambda_fraction), 8)
    left_grad = load_vector(prefix_sums, offset, 8) - excluded_sums[0]
    left_hess = load_vector(prefix_sums, offset + 8, 8) - (excluded_sums[1] + truncation_error)
    right_hess = broadcast_scalar(int32(hess - 2 * truncation_error), 8) - left_hess
    left_cover = convert_vector(left_hess, float32)
    right_cover = convert_vector(right_hess, float32)
    if not is_packed:
        left_cover = vector_maximum(left_cover, min_hess)
        right_cover = vector_maximum(right_cover, min_hess)
    left_denominator = multiply_add(left_cover, hess_fractions, lambda_fractions)
    right_denominator = multiply_add(right_cover, hess_fractions, lambda_fractions)
    left_bound = _bound_gradients(left_grad, grad_margin)
    right_bound = _bound_gradients(broadcast_scalar(int32(grad), 8) - left_grad, grad_margin)
    numerator = multiply_add(
        left_bound * left_bound, right_denominator, right_bound * right_bound * left_denominator
    )
    return numerator / (left_denominator * right_denominator), left_hess, right_hess


@jit_inline
def get_max_lane(values: Any) -> float:
    """Return the maximum of eight lanes."""
    values = vector_maximum(values, shuffle_lanes(values, (4, 5, 6, 7, 0, 1, 2, 3)))
    values = vector_maximum(values, shuffle_lanes(values, (2, 3, 0, 1, 2, 3, 0, 1)))
    return max(extract_lane(values, 0), extract_lane(values, 1))


def compute_gain_upper_bound(
    prefix_sums: np.ndarray, n_bins: int, excluded_sums: tuple[int, int], bound_terms: tuple
) -> float:
    """Return an upper bound on the score of every threshold, or 0 if no threshold is valid.

    The left child is a prefix sum minus ``excluded_sums``, a shifted gradient and hessian sum.
    """
    _, _, min_hess, _, _, _, score_scale = bound_terms
    truncation_error = 0 if IS_PACKED else n_bins + 1
    max_scores = broadcast_scalar(float32(0), 8)
    max_invalid_hess = math.ceil(min_hess) - 2 * truncation_error - 1
    for offset in range(0, 2 * n_bins, 16):
        scores, left_hess, right_hess = _bound_eight_scores(
            prefix_sums, offset, excluded_sums, bound_terms, truncation_error, IS_PACKED
        )
        is_valid = (left_hess > max_invalid_hess) & (right_hess > max_invalid_hess)
        max_scores = vector_maximum(select_lanes(is_valid, scores, 0), max_scores)
    return get_max_lane(max_scores) * score_scale


def add_component_bounds(
    prefix_sums: np.ndarray,
    n_bins: int,
    excluded_sums: tuple[int, int],
    bound_terms: tuple,
    score_bounds: np.ndarray,
) -> None:
    """Add a bound on ``compute_component_score`` at each threshold to the float32 ``score_bounds``.

    In ``bound_terms``, the minimum hessian sum must be 0, and the lambda fraction positive.
    """
    truncation_error = 0 if IS_PACKED else n_bins + 1
    score_scales = broadcast_scalar(float32(bound_terms[6]), 8)
    for first_bin in range(0, n_bins, 8):
        scores, _, _ = _bound_eight_scores(
            prefix_sums, 2 * first_bin, excluded_sums, bound_terms, truncation_error, IS_PACKED
        )
        sums = multiply_add(scores, score_scales, load_vector(score_bounds, first_bin, 8))
        store_vector(score_bounds, first_bin, sums)
