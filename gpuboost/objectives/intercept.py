"""Statistics of the labels for intercepts, and inverse links for ``base_score``.

Every result is independent of the order of the rows and of the number of workers.
"""

import math
from fractions import Fraction

import numpy as np

from gpuboost.codegen.tracer import F64
from gpuboost.collective.communicator import Communicator
from gpuboost.data.dataset import LabelInfo
from gpuboost.data.reductions import (
    apply_elementwise,
    compute_fraction_log,
    compute_max_abs,
    compute_weighted_mean,
    quantize_weights,
)
from gpuboost.data.row_values import Vector
from gpuboost.formulas.keys import decode_key64, encode_key64
from gpuboost.formulas.math import exp, log1p

MIN_MEAN = Fraction(1, 10**12)  # replaces a mean or a class frequency of zero under a logarithm


def logit(probability: float | Fraction) -> float:
    if not 0 < probability < 1:
        raise ValueError(f"base_score must be strictly between 0 and 1, not {probability}")
    return compute_fraction_log(Fraction(probability) / (1 - Fraction(probability)))


def compute_log_base_margin(base_score: float, shift: int = 0) -> float:
    """log(base_score + shift)."""
    if base_score + shift <= 0:
        raise ValueError(f"base_score must be above {-shift}, not {base_score}")
    return compute_fraction_log(Fraction(base_score) + shift)


def compute_log1p(label: F64, unused: F64, scalar: F64) -> F64:
    return log1p(label)


def compute_deviation(label: F64, unused: F64, mean: F64) -> F64:
    return label.astype(np.float64) - mean


def compute_mean_log1p(labels: Vector, weights: Vector | None, communicator: Communicator) -> float:
    logs = apply_elementwise(compute_log1p, labels)
    return float(compute_weighted_mean(logs, weights, communicator))


def compute_weighted_quantile(
    labels: Vector, weights: Vector | None, alpha: float, communicator: Communicator
) -> float:
    """The lowest label with at least the fraction ``alpha`` of the weight at or below it."""
    if weights is None:
        integer_weights = None
        local_weight = len(labels)
    else:
        integer_weights = quantize_weights(weights, communicator)
        local_weight = int(integer_weights.sum())
    total_weight = communicator.allreduce_sum(local_weight)
    rank = max(math.ceil(Fraction(alpha) * total_weight), 1)
    if not isinstance(labels, np.ndarray):
        return decode_key64(labels.find_order_statistic(integer_weights, rank))
    keys = encode_key64(labels.astype(np.float64), np.False_)
    (key,) = communicator.compute_order_statistics(keys, integer_weights, np.array([rank]))
    return decode_key64(int(key))


def estimate_label_unit(label_info: LabelInfo) -> float:
    """1 for counts and classes, however rare. For labels all below 1, the largest of them."""
    communicator = label_info.communicator
    maxima = [compute_max_abs(labels, communicator) for labels in label_info.get_label_vectors()]
    return min(1.0, *(maximum_label or 1.0 for maximum_label in maxima))


def compute_positive_indicator(label: F64, unused: F64, scalar: F64) -> F64:
    return np.where(label > 0.0, 1.0, 0.0)


def estimate_positive_label(label_info: LabelInfo) -> float:
    """The geometric mean of ``label + 1`` without the zero labels, at its largest over columns."""
    communicator = label_info.communicator
    weights = label_info.get_weight_vector()
    mean_log = 0.0
    for labels in label_info.get_label_vectors():
        indicators = apply_elementwise(compute_positive_indicator, labels)
        positive_fraction = float(compute_weighted_mean(indicators, weights, communicator)) or 1.0
        column_mean_log = compute_mean_log1p(labels, weights, communicator) / positive_fraction
        mean_log = max(mean_log, column_mean_log)
    return float(exp(np.float64(mean_log)))
