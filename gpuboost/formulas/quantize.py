"""Quantize a tree's gradients and hessians to integers, so that sums are exact in any order.

Gradients and hessians each have a power-of-two scale. It is computed from the number of values with
each float32 exponent, which is also independent of the row order.

- The *coarse scale* is approximately the largest for which the quantized values q satisfy
  max|q| <= 2**30 and sum|q| <= max(2**30, n_rows * 2**14). Backends sum these values in 32 bits.
- The *fine scale* is up to 2**20 times larger, with max|q| <= 2**30 and sum|q| <= 2**50, and its
  gradients are rounded stochastically. It needs 64-bit accumulators, which are slower, so it is
  chosen only if the coarse scale would lose a group of rows.

A subnormal value is always quantized to 0, so flushing it to zero on a GPU has no effect.
"""

import numpy as np

from gpuboost.codegen.tracer import (
    F32,
    F64,
    I32,
    I64,
    Bool,
    I64Array,
    TreeParams,
    formula,
)
from gpuboost.formulas.math import compute_power_of_two, maximum, minimum
from gpuboost.formulas.random import hash_counter

_BOUND_FRACTION_BITS = 20  # magnitude bounds are fixed-point numbers
_MAX_VALUE_BITS = 30
_MAX_FINE_SUM_BITS = 50  # sums and their differences convert to float64 exactly
_MAX_SCALE_EXPONENT = 100
# vector_leaves.cu adds values of 38 bits, and stochastic rounding may carry into one more bit.
_MAX_LEAF_VALUE_BITS = 37

# A value is *small* if it is below 2**4 on the coarse scale, so that its error may exceed 3%.
_SMALL_VALUE_BITS = 4
_REFERENCE_BITS = 7  # values from 2**4 to 2**7 give the density that is expected near 0
_MIN_DENSITY_RATIO = 4
_MIN_GROUP_FRACTION_BITS = 7
_MIN_GROUP_ROWS = 4
_SUFFICIENT_GROUP_ROWS = 32  # a group of this size counts, however small a fraction of the rows
_CONVERGED_BITS = 34  # a value that is this many bits below the mean magnitude counts as 0
_SATURATED_HESSIAN = 2.0**-7  # for a weight of 1
_N_SUMMED_EXPONENTS = 24  # lower exponents add little to a sum


@formula
def get_biased_exponent(value: F32) -> I32:
    """Return the biased exponent: 0 for zero and subnormals, 255 for infinities and NaN."""
    return (value.view(np.int32) >> 23) & 0xFF


@formula
def compute_magnitude_bound(n_values: I64, exponent: I64, max_exponent: I64) -> I64:
    """Return a bound on the sum of absolute values of ``n_values`` values with this ``exponent``.

    The unit is 2**-20 times the bound on one value with ``max_exponent``. Exponents are biased.
    """
    shift = minimum(maximum(max_exponent - exponent, 0), 62)
    return np.where(exponent > 0, (n_values << _BOUND_FRACTION_BITS) >> shift, 0)


def _floor_log2(value: F64) -> I64:
    """Return floor(log2(value)) of a positive ``value``, or -1023 for 0."""
    return (value.view(np.int64) >> 52) - 1023


def _compute_max_coarse_sum(n_rows: I64) -> F64:
    return maximum(n_rows << 14, 1 << 30).astype(np.float64)


def _compute_scale_exponent(max_exponent: I64, magnitude_bound: I64, max_sum: F64) -> I64:
    """Return log2 of the largest scale that keeps the sum of absolute values within ``max_sum``."""
    fixed_point_max_sum = max_sum * 2.0**_BOUND_FRACTION_BITS
    max_quantized_value = fixed_point_max_sum / maximum(magnitude_bound, 1).astype(np.float64)
    n_bits = minimum(_floor_log2(max_quantized_value), _MAX_VALUE_BITS)
    return minimum(n_bits - (max_exponent - 126), _MAX_SCALE_EXPONENT)


def _count_values_below(cumulative_counts: I64Array, log2_bound: I64) -> I64:
    """Return the number of values whose magnitude is below ``2**log2_bound``.

    ``log2_bound`` must be in [-126, 129]. The log2 of a coarse unit is in [-100, 116].
    """
    return cumulative_counts[log2_bound + 126]


@formula
def count_unusable_rows(
    cumulative_counts: I64Array, max_exponent: I64, magnitude_bound: I64, tree_params: TreeParams
) -> I64:
    """Return the number of rows whose hessians are too small to justify a fine scale.

    The arguments describe the hessians: see ``choose_quantization_scale``. Two sets of rows count:

    - Those with small hessians, if their sum is negligible beside ``min_hess`` or ``reg_lambda``.
    - Those whose loss is saturated, such as confident predictions of the logistic loss: no weight
      is low enough to explain their hessians. Saturation is ignored if the coarse scale cannot
      represent its threshold, as with large Poisson counts.
    """
    hess_factor = tree_params["hess_factor"]
    max_sum = _compute_max_coarse_sum(tree_params["n_rows"])
    log2_unit = -_compute_scale_exponent(max_exponent, magnitude_bound, max_sum)
    log2_small = log2_unit + _SMALL_VALUE_BITS

    # An upper bound on the sum of the small hessians, from two exponents at a time.
    shifts = range(0, _N_SUMMED_EXPONENTS + 1, 2)
    counts = [_count_values_below(cumulative_counts, log2_small - shift) for shift in shifts]
    relative_sum = sum(
        (count - lower_count).astype(np.float64) * 2.0**-shift
        for shift, count, lower_count in zip(shifts, counts, counts[1:], strict=False)
    )
    small_sum = relative_sum * compute_power_of_two(log2_small, np.float64)
    min_usable_sum = maximum(tree_params["min_hess"], tree_params["reg_lambda"] * 2.0**-6)
    n_negligible = np.where(small_sum * hess_factor < min_usable_sum, counts[0], 0)

    log2_saturated = _floor_log2(tree_params["min_weight"] * _SATURATED_HESSIAN / hess_factor)
    # The second bound is for a custom loss whose hessians are all small.
    log2_saturated = maximum(minimum(log2_saturated, max_exponent - 126 - _SMALL_VALUE_BITS), -126)
    n_saturated = _count_values_below(cumulative_counts, log2_saturated)
    return maximum(n_negligible, np.where(log2_saturated >= log2_unit, n_saturated, 0))


def _has_unresolved_group(
    cumulative_counts: I64Array,
    max_exponent: I64,
    magnitude_bound: I64,
    log2_unit: I64,
    n_unusable_rows: I64,
) -> Bool:
    """Return whether the values cluster near 0, on the scale with this unit.

    Any continuous distribution has some values near 0, and their rounding errors cancel. A group of
    rows on a smaller scale shows as a higher density there than among the next larger values.
    """
    n_nonzero = maximum(cumulative_counts[255] - cumulative_counts[0], 1)
    mean_bound = magnitude_bound.astype(np.float64) / n_nonzero.astype(np.float64)
    mean_exponent = max_exponent + _floor_log2(mean_bound) - _BOUND_FRACTION_BITS
    n_converged = cumulative_counts[maximum(mean_exponent - _CONVERGED_BITS, 0)]
    n_ignored = maximum(n_converged, n_unusable_rows)

    def count_rows_below(n_bits: int) -> I64:
        return maximum(_count_values_below(cumulative_counts, log2_unit + n_bits) - n_ignored, 0)

    min_group_rows = maximum(n_nonzero >> _MIN_GROUP_FRACTION_BITS, _MIN_GROUP_ROWS)
    min_group_rows = minimum(min_group_rows, _SUFFICIENT_GROUP_ROWS)
    n_small_rows = count_rows_below(_SMALL_VALUE_BITS)
    n_reference_rows = count_rows_below(_REFERENCE_BITS) - n_small_rows
    reference_width = 2**_REFERENCE_BITS - 2**_SMALL_VALUE_BITS

    def is_cluster(n_rows: I64, n_bits: int) -> Bool:
        is_dense = n_rows * reference_width >= n_reference_rows * (_MIN_DENSITY_RATIO << n_bits)
        return is_dense & (n_rows >= min_group_rows)

    return is_cluster(count_rows_below(0), 0) | is_cluster(n_small_rows, _SMALL_VALUE_BITS)


def compute_quantization_scale(
    max_exponent: I64, magnitude_bound: I64, n_rows: I64, factor: F64
) -> tuple[F32, F64]:
    """Return the coarse scale and its unit. See ``choose_quantization_scale``."""
    max_sum = _compute_max_coarse_sum(n_rows)
    scale_exponent = _compute_scale_exponent(max_exponent, magnitude_bound, max_sum)
    unit = factor * compute_power_of_two(-scale_exponent, np.float64)
    # Derived from an argument, because the emitters have no literal for NaN.
    not_a_number = (max_exponent | (0x7FF8 << 48)).view(np.float64)
    scale = compute_power_of_two(scale_exponent, np.float32)
    return scale, np.where(max_exponent < 255, unit, not_a_number)


@formula
def choose_quantization_scale(
    cumulative_counts: I64Array,
    max_exponent: I64,
    magnitude_bound: I64,
    n_unusable_rows: I64,
    n_rows: I64,
    factor: F64,
) -> tuple[F32, F64, I32, I32]:
    """Return the scale, the unit, log2 of the scale over the coarse one, and whether it is fine.

    ``cumulative_counts[e]`` is the number of values with a biased exponent of at most e,
    ``max_exponent`` is the highest biased exponent of any value, and ``magnitude_bound`` is the sum
    of ``compute_magnitude_bound`` over all exponents.

    The unit is ``factor / scale``: the true value of the integer 1. It is NaN if a value is not
    finite. The NaN propagates to the leaf values, where the host detects it.
    """
    scale, unit = compute_quantization_scale(max_exponent, magnitude_bound, n_rows, factor)
    coarse_exponent = get_biased_exponent(scale).astype(np.int64) - 127
    fine_exponent = _compute_scale_exponent(max_exponent, magnitude_bound, 2.0**_MAX_FINE_SUM_BITS)
    is_fine = _has_unresolved_group(
        cumulative_counts, max_exponent, magnitude_bound, -coarse_exponent, n_unusable_rows
    )
    extra_bits = np.where(is_fine, fine_exponent - coarse_exponent, 0)
    return (
        scale * compute_power_of_two(extra_bits, np.float32),
        unit * compute_power_of_two(-extra_bits, np.float64),
        extra_bits.astype(np.int32),
        is_fine.astype(np.int32),
    )


@formula
def round_gradient_stochastically(grad: F32, row_index: I64, tree_params: TreeParams) -> F32:
    """Return one of the two nearest multiples of ``1 / grad_scale``, with the mean ``grad``.

    ``row_index`` is global. Row sampling uses the high bits of the same hash.
    """
    random_bits = hash_counter(tree_params["seed"] + row_index.astype(np.uint64))
    threshold = ((random_bits & 0xFFFFFF) + 1).astype(np.float32) * 2.0**-24
    scaled_grad = grad * tree_params["grad_scale"]
    nearest = np.rint(scaled_grad)
    error = scaled_grad - nearest
    other = np.where(error > 0.0, nearest + 1.0, nearest - 1.0)
    rounded = np.where(np.abs(error) >= threshold, other, nearest)
    return rounded / tree_params["grad_scale"]


def _round_to_int32(scaled_value: F32) -> I32:
    """Return the nearest integer, or 0 for NaN and for magnitudes above 2**30."""
    is_in_range = np.abs(scaled_value) <= 2.0**30
    return np.rint(np.where(is_in_range, scaled_value, 0.0)).astype(np.int32)


@formula
def quantize_gradient_pair(grad: F32, hess: F32, tree_params: TreeParams) -> I64:
    """Return a row's quantized pair, packed as ``(grad << 32) + hess``.

    A positive hessian (2**-120 or more) is quantized to at least 1.
    """
    quantized_grad = _round_to_int32(grad * tree_params["grad_scale"])
    quantized_hess = _round_to_int32(hess * tree_params["hess_scale"])
    quantized_hess = maximum(quantized_hess, (hess >= 2.0**-120).astype(np.int32))
    return quantized_grad.astype(np.int64) * (1 << 32) + quantized_hess.astype(np.int64)


@formula
def unpack_gradient_pair(pair: I64) -> tuple[I64, I64]:
    """Return the gradient and hessian of a packed pair, or of a sum in which neither overflowed."""
    return pair >> 32, pair & 0xFFFFFFFF


def choose_leaf_scale(max_exponent: I64, n_rows: I64, factor: F64) -> tuple[F64, F64]:
    """Return the scale and the unit of one output's sums in vector leaves, which have 64 bits.

    ``choose_quantization_scale`` describes the arguments and the unit.
    """
    n_bits = minimum(61 - _floor_log2(n_rows.astype(np.float64)), _MAX_LEAF_VALUE_BITS)
    scale = compute_power_of_two(n_bits - (max_exponent - 126), np.float64)
    not_a_number = (max_exponent | (0x7FF8 << 48)).view(np.float64)
    return scale, np.where(max_exponent < 255, factor / scale, not_a_number)


def widen_to_float64(value: F32) -> F64:
    """Convert ``value`` with subnormals flushed to zero, as on a GPU."""
    return np.where(get_biased_exponent(value) > 0, value, 0.0).astype(np.float64)


@formula
def quantize_leaf_pair(grad: F32, hess: F32, grad_scale: F64, hess_scale: F64) -> tuple[I64, I64]:
    """Like ``quantize_gradient_pair``, on the scales of ``choose_leaf_scale`` and not packed."""

    def quantize(value: F32, scale: F64) -> I64:
        finite_value = np.where(get_biased_exponent(value) < 255, widen_to_float64(value), 0.0)
        return np.rint(finite_value * scale).astype(np.int64)

    min_hess = (hess >= 2.0**-120).astype(np.int64)
    return quantize(grad, grad_scale), maximum(quantize(hess, hess_scale), min_hess)
