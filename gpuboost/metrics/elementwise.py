"""Metrics that are a weighted mean of one term per row and output.

A term is a formula of ``(prediction, label, upper, loss_params)``, as a gradient is.
"""

import math
from dataclasses import dataclass, field

import numpy as np

from gpuboost.backends.protocol import Array
from gpuboost.codegen.tracer import F64, Formula, LossParams
from gpuboost.formulas.exact_sum import round_exact_sums
from gpuboost.formulas.links import Link
from gpuboost.formulas.math import compute_log_factorial, exp, log, log1p, maximum
from gpuboost.metrics.base import Metric, MetricInputs, PendingScore
from gpuboost.objectives.base import Objective, ObjectiveParameter
from gpuboost.objectives.device_labels import DeviceLabels, create_loss_params
from gpuboost.objectives.expectile import compute_expectile_weight
from gpuboost.objectives.scan_sort import allocate_sum_buckets

_MIN_PROBABILITY = 1e-16  # as in XGBoost


def create_pending_mean(
    device_labels: DeviceLabels, buckets: Array, n_means: int = 1, is_root: bool = False
) -> PendingScore:
    """The exact sum in ``buckets``, divided by the total weight and by ``n_means``."""

    def finalize_score(host_buckets: np.ndarray) -> float:
        communicator = device_labels.label_info.communicator
        (total,) = round_exact_sums(communicator.allreduce_sum(host_buckets))
        mean = total / device_labels.total_weight / n_means
        return math.sqrt(mean) if is_root else mean

    return PendingScore([buckets], finalize_score)


def launch_weighted_mean(
    inputs: MetricInputs,
    compute_term: Formula,
    loss_params: np.ndarray,
    link: Link | None = None,
    is_root: bool = False,
) -> PendingScore:
    """The mean of ``compute_term`` over rows and outputs. Classes are summed, not averaged."""
    device_labels = inputs.device_labels
    n_outputs = inputs.objective.count_label_predictions(len(inputs.margins))
    link = link or inputs.objective.get_response_link()
    n_means = 1 if inputs.objective.is_multiclass else n_outputs
    device_loss_params = device_labels.get_device_loss_params(loss_params)
    buckets = allocate_sum_buckets(device_labels.backend)
    for output in range(n_outputs):
        device_labels.accumulate_metric_terms(
            compute_term, inputs.get_predictions(link), device_loss_params, output, buckets[0]
        )
    return create_pending_mean(device_labels, buckets, n_means, is_root)


@dataclass(frozen=True)
class MeanMetric(Metric):
    compute_term: Formula
    link: Link | None = None  # by default, the objective's response link
    is_root: bool = False  # whether the score is the square root of the mean
    # The value of `loss_params["parameter"]`, unless the name has an "@" argument.
    parameter: ObjectiveParameter | float = 0.0
    argument_range: tuple[float, float] | None = None  # half-open; None if "@" is not accepted

    def has_valid_suffix(self) -> bool:
        if self.argument is None or self.argument_range is None:
            return super().has_valid_suffix()
        minimum, limit = self.argument_range
        return minimum <= self.argument < limit and not self.has_minus_suffix

    def build_loss_params(self, objective: Objective, n_outputs: int) -> np.ndarray:
        if self.argument is not None:
            return create_loss_params(n_outputs, self.argument)
        if isinstance(self.parameter, ObjectiveParameter):
            return create_loss_params(n_outputs, self.parameter.get_value(objective.params))
        return create_loss_params(n_outputs, self.parameter)

    def launch_evaluation(self, inputs: MetricInputs) -> PendingScore:
        loss_params = self.build_loss_params(inputs.objective, len(inputs.margins))
        # The threshold of "error@t" is on the scale of the predictions, also if they are margins.
        link = self.link if self.argument is None else inputs.objective.link
        return launch_weighted_mean(inputs, self.compute_term, loss_params, link, self.is_root)


@dataclass(frozen=True)
class AsymmetricMetric(MeanMetric):
    """Uses an alpha of 0.5, unless ``alpha_parameter`` has one value per scored output."""

    alpha_parameter: ObjectiveParameter = field(kw_only=True)

    def build_loss_params(self, objective: Objective, n_outputs: int) -> np.ndarray:
        loss_params = super().build_loss_params(objective, n_outputs)
        alphas = self.alpha_parameter.get_value(objective.params) or ()
        if len(alphas) == objective.count_label_predictions(n_outputs):
            loss_params["alpha"][: len(alphas)] = alphas
        return loss_params


def _compute_negative_log(probability: F64) -> F64:
    return -log(maximum(probability, _MIN_PROBABILITY))


def compute_squared_error(prediction: F64, label: F64, upper: F64, loss_params: LossParams) -> F64:
    return (prediction - label) * (prediction - label)


def compute_squared_log_error(
    prediction: F64, label: F64, upper: F64, loss_params: LossParams
) -> F64:
    log_prediction = log1p(maximum(prediction, 1e-6 - 1))
    return compute_squared_error(log_prediction, log1p(label), upper, loss_params)


def compute_absolute_error(prediction: F64, label: F64, upper: F64, loss_params: LossParams) -> F64:
    return np.abs(prediction - label)


def compute_relative_error(prediction: F64, label: F64, upper: F64, loss_params: LossParams) -> F64:
    return np.abs((prediction - label) / label)


def compute_pseudo_huber_loss(
    prediction: F64, label: F64, upper: F64, loss_params: LossParams
) -> F64:
    squared_error = compute_squared_error(prediction, label, upper, loss_params)
    slope = loss_params["parameter"]
    return squared_error / (np.sqrt(1.0 + squared_error / (slope * slope)) + 1.0)


def compute_pinball_loss(prediction: F64, label: F64, upper: F64, loss_params: LossParams) -> F64:
    alpha = loss_params["alpha"]
    return (label - prediction) * np.where(label > prediction, alpha, alpha - 1.0)


def compute_expectile_loss(prediction: F64, label: F64, upper: F64, loss_params: LossParams) -> F64:
    residual = prediction - label
    return compute_expectile_weight(residual, loss_params["alpha"]) * residual * residual


def compute_log_loss(prediction: F64, label: F64, upper: F64, loss_params: LossParams) -> F64:
    positive_loss = label * _compute_negative_log(prediction)
    return positive_loss + (1.0 - label) * _compute_negative_log(1.0 - prediction)


def compute_binary_error(prediction: F64, label: F64, upper: F64, loss_params: LossParams) -> F64:
    return np.where(prediction > loss_params["parameter"], 1.0 - label, label)


def compute_multiclass_log_loss(
    prediction: F64, label: F64, upper: F64, loss_params: LossParams
) -> F64:
    return np.where(label == loss_params["output"], _compute_negative_log(prediction), 0.0)


def compute_multiclass_error(
    prediction: F64, label: F64, upper: F64, loss_params: LossParams
) -> F64:
    """``prediction`` is 1 for the predicted class and 0 for the others."""
    return np.where(label == loss_params["output"], 1.0 - prediction, 0.0)


def compute_poisson_nloglik(
    prediction: F64, label: F64, upper: F64, loss_params: LossParams
) -> F64:
    return compute_log_factorial(label) + prediction + label * _compute_negative_log(prediction)


def compute_gamma_nloglik(prediction: F64, label: F64, upper: F64, loss_params: LossParams) -> F64:
    return label / maximum(prediction, 1e-300) + log(prediction)


def compute_gamma_deviance(prediction: F64, label: F64, upper: F64, loss_params: LossParams) -> F64:
    ratio = label / maximum(prediction, 1e-300)
    return 2.0 * (ratio - log(ratio) - 1.0)


def compute_tweedie_nloglik(
    prediction: F64, label: F64, upper: F64, loss_params: LossParams
) -> F64:
    power = loss_params["parameter"]
    log_mean = log(prediction)
    label_factor = np.where(power == 1.0, log_mean, exp((1.0 - power) * log_mean) / (1.0 - power))
    return exp((2.0 - power) * log_mean) / (2.0 - power) - label * label_factor


def compute_interval_accuracy(
    prediction: F64, label: F64, upper: F64, loss_params: LossParams
) -> F64:
    return ((label <= prediction) & (prediction <= upper)).astype(np.float64)
