"""Accelerated failure time: log(time) = margin + scale * noise, for times known within intervals.

A label is [lower, upper]: equal for an observed time, and 0 or infinite at a censored end.
"""

from typing import Any, NamedTuple

import numpy as np

from gpuboost.codegen.tracer import F32, F64, Formula, LossParams, bind_formula
from gpuboost.data.dataset import LabelInfo
from gpuboost.data.reductions import compute_weighted_mean
from gpuboost.formulas.math import clamp, compute_mills_ratio, exp, log, maximum
from gpuboost.objectives.base import MIN_HESSIAN, ObjectiveParameter
from gpuboost.objectives.elementwise import to_gradient_pair
from gpuboost.objectives.regression import LogLinkObjective
from gpuboost.parameters.model_params import ModelParams
from gpuboost.parameters.validation import make_choice_validator, make_interval_validator

# Both as in XGBoost.
_MAX_DERIVATIVE = 15.0
_MIN_LIKELIHOOD = 1e-12

_MIN_INTERVAL_WIDTH = 1e-6  # a narrower interval counts as an observed time


class DistributionValues(NamedTuple):
    """The noise distribution at z. Both tails are computed directly, so neither cancels."""

    cdf: Any
    survival: Any
    density: Any
    score: Any  # the derivative of -log(density)
    curvature: Any  # its second derivative


def evaluate_normal(z: F64) -> DistributionValues:
    density = exp(-0.5 * z * z) * 0.3989422804014327
    tail = density * compute_mills_ratio(np.abs(z))
    cdf = np.where(z < 0.0, tail, 1.0 - tail)
    survival = np.where(z < 0.0, 1.0 - tail, tail)
    return DistributionValues(cdf, survival, density, z, (z == z).astype(np.float64))


def evaluate_logistic(z: F64) -> DistributionValues:
    odds = exp(z)
    survival = 1.0 / (1.0 + odds)
    cdf = odds * survival
    return DistributionValues(cdf, survival, cdf * survival, cdf - survival, 2.0 * cdf * survival)


def evaluate_extreme(z: F64) -> DistributionValues:
    rate = exp(z)
    survival = np.where(rate < 700.0, exp(-rate), 0.0)
    cdf = np.where(rate < 1e-5, rate * (1.0 - 0.5 * rate), 1.0 - survival)
    return DistributionValues(cdf, survival, rate * survival, rate - 1.0, rate)


_DISTRIBUTIONS = {
    "normal": evaluate_normal,
    "logistic": evaluate_logistic,
    "extreme": evaluate_extreme,
}
# Beyond these values of z, a tail underflows. An interval wholly outside is shifted back to them.
_Z_RANGES = {
    evaluate_normal: (-30.0, 30.0),
    evaluate_logistic: (-30.0, 30.0),
    evaluate_extreme: (-30.0, 6.0),
}


def _evaluate_interval(
    margin: F64, lower: F64, upper: F64, scale: F64, distribution: Formula
) -> tuple:
    """The distribution at both bounds, the probability between them, and whether they are equal."""
    lower_z = np.where(lower > 0.0, (log(lower) - margin) / scale, -1e6)
    upper_z = np.where(upper < 1e300, (log(upper) - margin) / scale, 1e6)
    min_z, max_z = _Z_RANGES[distribution]
    shift = maximum(min_z - upper_z, 0.0) - maximum(lower_z - max_z, 0.0)
    left = distribution(lower_z + shift)
    right = distribution(upper_z + shift)
    probability = np.where(left.cdf > 0.5, left.survival - right.survival, right.cdf - left.cdf)
    return left, right, maximum(probability, 1e-300), upper_z - lower_z < _MIN_INTERVAL_WIDTH


def _compute_aft_gradient(
    margin: F64, label: F64, upper: F64, loss_params: LossParams, distribution: Formula
) -> tuple[F32, F32]:
    scale = loss_params["parameter"]
    left, right, probability, is_observed = _evaluate_interval(
        margin, label, upper, scale, distribution
    )
    censored_grad = (right.density - left.density) / probability
    score_difference = right.density * right.score - left.density * left.score
    censored_hess = censored_grad * censored_grad + score_difference / probability
    grad = np.where(is_observed, -left.score, censored_grad) / scale
    hess = np.where(is_observed, left.curvature, censored_hess) / (scale * scale)
    return to_gradient_pair(
        clamp(grad, -_MAX_DERIVATIVE, _MAX_DERIVATIVE), clamp(hess, MIN_HESSIAN, _MAX_DERIVATIVE)
    )


def _compute_aft_nloglik(
    margin: F64, label: F64, upper: F64, loss_params: LossParams, distribution: Formula
) -> F64:
    scale = loss_params["parameter"]
    left, _, probability, is_observed = _evaluate_interval(
        margin, label, upper, scale, distribution
    )
    likelihood = np.where(is_observed, left.density / (scale * label), probability)
    return -log(maximum(likelihood, _MIN_LIKELIHOOD))


class AcceleratedFailureTime(LogLinkObjective):
    """The negative log-likelihood of an interval that contains the survival time."""

    default_metric = "aft-nloglik"
    is_survival = True
    has_interval_labels = True
    has_output_per_label_column = False
    aft_loss_distribution = ObjectiveParameter(
        "normal",
        '{"normal", "logistic", "extreme"}, default="normal"',
        "The noise distribution of ``survival:aft``.",
        make_choice_validator(*_DISTRIBUTIONS),
    )
    aft_loss_distribution_scale = ObjectiveParameter(
        1.0,
        "float, default=1",
        "The scale of the noise distribution of ``survival:aft``.",
        make_interval_validator("(0, inf)"),
    )

    def __init__(self, params: ModelParams) -> None:
        super().__init__(params)
        distribution = _DISTRIBUTIONS[self.aft_loss_distribution]
        self.compute_gradient = bind_formula(_compute_aft_gradient, distribution=distribution)
        self.compute_nloglik = bind_formula(_compute_aft_nloglik, distribution=distribution)

    def get_loss_parameter(self) -> float:
        return self.aft_loss_distribution_scale

    def compute_intercepts(self, label_info: LabelInfo, n_outputs: int) -> np.ndarray:
        """The mean logarithm of the lower bounds. A left-censored row gives its upper bound."""
        assert label_info.upper_bounds is not None
        (lower_bounds,) = label_info.get_label_vectors()
        upper_bounds = np.nan_to_num(label_info.upper_bounds[0], posinf=1.0)
        times = np.where(lower_bounds > 0, lower_bounds, upper_bounds)
        log_times = log(np.where(times > 0, times, 1.0))
        weights = label_info.get_weight_vector()
        return np.array([float(compute_weighted_mean(log_times, weights, label_info.communicator))])

    def make_ideal_predictions(self, labels: np.ndarray, n_outputs: int) -> None:
        """A censored time has no ideal prediction."""
