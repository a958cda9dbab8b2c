"""Reductions of labels and weights whose results do not depend on row order or on the machine.

A ``Vector`` is reduced on the device that holds it: by NumPy, or by the kernels of ``vectors.cu``.
A function that takes a ``communicator`` is a collective operation over the values of all ranks.
"""

import decimal
import math
from fractions import Fraction
from typing import Any

import numpy as np

from gpuboost.codegen.tracer import F64, Formula
from gpuboost.collective.communicator import LOCAL_COMMUNICATOR, Communicator
from gpuboost.data.row_values import Vector

_ROWS_PER_CHUNK = 1 << 15  # a chunk fits in cache, and the float64 sum of its limbs is exact
_LIMB_BITS = 36


def compute_max_abs(values: Vector, communicator: Communicator = LOCAL_COMMUNICATOR) -> float:
    """Return the largest absolute value, or 0 if there are no values."""
    local_max_abs = max(float(values.max(initial=0)), -float(values.min(initial=0)))
    return communicator.allreduce_max(local_max_abs)


def compute_power_of_two_bound(
    values: Vector, communicator: Communicator = LOCAL_COMMUNICATOR
) -> float:
    """Return the smallest power of two that exceeds every absolute value."""
    _, exponent = math.frexp(compute_max_abs(values, communicator))
    return math.ldexp(1.0, exponent)


def compute_exact_sum(values: Vector, communicator: Communicator = LOCAL_COMMUNICATOR) -> Fraction:
    """Sum ``values`` exactly, after rounding each to 2**-72 of their power-of-two bound."""
    bound = compute_power_of_two_bound(values, communicator)
    if isinstance(values, np.ndarray):
        local_sum = _sum_limbs(values, bound)
    else:
        local_sum = values.sum_limbs(bound, _LIMB_BITS)
    return Fraction(communicator.allreduce_sum(local_sum), 1 << (2 * _LIMB_BITS)) * Fraction(bound)


def _sum_limbs(values: np.ndarray, bound: float) -> int:
    """Sum ``values / bound`` as fixed-point integers with two limbs of ``_LIMB_BITS`` bits."""
    total = 0
    buffers = np.empty((2, min(len(values), _ROWS_PER_CHUNK)))
    for offset in range(0, len(values), _ROWS_PER_CHUNK):
        chunk = values[offset : offset + _ROWS_PER_CHUNK]
        remainders, limbs = buffers[:, : len(chunk)]
        np.divide(chunk, bound, out=remainders, dtype=np.float64)
        for shift in (_LIMB_BITS, 0):
            remainders *= 2.0**_LIMB_BITS
            np.rint(remainders, out=limbs)
            remainders -= limbs
            total += int(limbs.sum()) << shift
    return total


def apply_elementwise(
    function: Formula, values: Vector, other_values: Vector = None, scalar: float = 0.0
) -> Vector:
    """Compute ``function(values, other_values, scalar)`` on the device that holds ``values``."""
    if other_values is None:
        other_values = values
    if isinstance(values, np.ndarray):
        return function(values, other_values, scalar)
    return values.apply_elementwise(function, other_values, scalar)


def multiply_by_weight(value: F64, weight: F64, scalar: F64) -> F64:
    """A formula for ``apply_elementwise``. ``scalar`` is unused."""
    return value.astype(np.float64) * weight


def select_class_weight(label: F64, weight: F64, class_index: F64) -> F64:
    """A formula for ``apply_elementwise``: ``weight`` for the rows of one class, else 0."""
    return np.where(label == class_index, weight, 0.0)


def _sum_by_class_on_device(labels: Vector, weights: Vector, n_classes: int) -> list[Fraction]:
    """Labels are on a GPU only if there is a single rank, so no allreduce is needed."""
    if weights is not None:
        labels = labels.astype(np.float64)
        return [
            compute_exact_sum(labels.apply_elementwise(select_class_weight, weights, class_index))
            for class_index in range(n_classes)
        ]
    observed_classes, observed_counts = labels.count_distinct_values()
    class_counts = np.zeros(n_classes, np.int64)
    class_counts[observed_classes.astype(np.intp)] = observed_counts
    return [Fraction(count) for count in class_counts.tolist()]


def sum_by_class(
    labels: Vector, weights: Vector, n_classes: int, communicator: Communicator
) -> list[Fraction]:
    """Return the exact sum of each class's weights. ``labels`` are integers in [0, n_classes)."""
    if not isinstance(labels, np.ndarray):
        return _sum_by_class_on_device(labels, weights, n_classes)
    class_indices = labels.astype(np.min_scalar_type(n_classes))
    class_counts = np.bincount(class_indices, minlength=n_classes)
    if weights is None:
        return [Fraction(count) for count in communicator.allreduce_sum(class_counts).tolist()]
    sorted_weights = weights[np.argsort(class_indices, kind="stable")]
    weights_by_class = np.split(sorted_weights, np.cumsum(class_counts)[:-1])
    return [compute_exact_sum(class_weights, communicator) for class_weights in weights_by_class]


def compute_weighted_mean(
    values: Vector, weights: Vector, communicator: Communicator = LOCAL_COMMUNICATOR
) -> Fraction:
    """Return the mean as a ratio of exact sums. If ``weights`` is None, all weights are 1."""
    if weights is None:
        return compute_exact_sum(values, communicator) / communicator.allreduce_sum(len(values))
    products = apply_elementwise(multiply_by_weight, values, weights)
    return compute_exact_sum(products, communicator) / compute_exact_sum(weights, communicator)


def compute_fraction_log(value: Fraction) -> float:
    """Return the natural logarithm. ``decimal`` rounds it correctly, unlike the C library."""
    context = decimal.Context(prec=40)
    return float(context.ln(context.divide(value.numerator, value.denominator)))


def quantize_weights(weights: Vector, communicator: Communicator = LOCAL_COMMUNICATOR) -> Any:
    """Scale weights to int64 values of at most 2**30. A positive weight becomes at least 1."""
    bound = compute_power_of_two_bound(weights, communicator)
    if isinstance(weights, np.ndarray):
        return np.ceil(weights / bound * 2.0**30).astype(np.int64)
    return weights.compute_integer_weights(bound)
