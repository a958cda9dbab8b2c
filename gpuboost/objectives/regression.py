"""Regression objectives.

Where XGBoost 3.5 replaces a second derivative with a safer curvature, these do too.
"""

from typing import Any, ClassVar

import numpy as np

from gpuboost.codegen.tracer import F32, F64, LossParams
from gpuboost.collective.communicator import Communicator
from gpuboost.data.dataset import Dataset, LabelInfo
from gpuboost.data.reductions import (
    compute_fraction_log,
    compute_power_of_two_bound,
    compute_weighted_mean,
)
from gpuboost.data.row_values import Vector
from gpuboost.formulas import links
from gpuboost.formulas.math import exp, log, log1p, maximum
from gpuboost.objectives import intercept, label_constraints
from gpuboost.objectives.base import ObjectiveParameter
from gpuboost.objectives.elementwise import ElementwiseObjective, to_gradient_pair
from gpuboost.parameters.validation import make_interval_validator, validate_real_numbers

# Both as in XGBoost.
_QUANTILE_BANDWIDTH = 0.04
_QUANTILE_MIN_CURVATURE = 3e-4

# Above this, XGBoost's lower bound on the squared log error's hessian is no longer negligible.
_MAX_UNSCALED_MARGIN = 128

# The spread of the labels is their interquartile range or, if that is 0, a wider range.
_HUBER_SPREAD_TAILS = (1 / 4, 1 / 16, 1 / 64, 1 / 256)


class SquaredError(ElementwiseObjective):
    """(margin - label)**2 / 2."""

    default_metric = "rmse"
    is_label_scaled = True

    @staticmethod
    def compute_gradient(
        margin: F64, label: F64, upper: F64, loss_params: LossParams
    ) -> tuple[F32, F32]:
        one = label == label  # a formula has no constant results
        return to_gradient_pair((margin - label) * loss_params["gradient_scale"], one)

    def compute_intercept(
        self, labels: Vector, weights: Vector | None, communicator: Communicator
    ) -> float:
        return float(compute_weighted_mean(labels, weights, communicator))


class SquaredLogError(ElementwiseObjective):
    """(log1p(margin) - log1p(label))**2 / 2."""

    default_metric = "rmsle"
    label_constraint = label_constraints.ABOVE_MINUS_ONE

    @staticmethod
    def compute_gradient(
        margin: F64, label: F64, upper: F64, loss_params: LossParams
    ) -> tuple[F32, F32]:
        shifted = maximum(margin + 1.0, 1e-6)
        error = log(shifted / (label + 1.0))
        unit = loss_params["gradient_scale"]
        scaled = shifted / unit
        # The second derivative vanishes at an error of 1. With large labels, nothing else limits
        # the step, so a curvature is used whose step cannot take the margin below -1.
        curvature = np.where(unit > 1.0, 1.0 + np.abs(error), 1.0 - error)
        return to_gradient_pair(error / scaled, maximum(curvature / (scaled * scaled), 1e-6))

    def estimate_hessian_unit(self, label_info: LabelInfo, base_margins: np.ndarray) -> float:
        shifted = intercept.estimate_positive_label(label_info)
        return 1.0 / (shifted * shifted)

    def select_margin_unit(self, label_info: LabelInfo, is_loss_scaled: bool) -> float:
        shifted = intercept.estimate_positive_label(label_info)
        if is_loss_scaled or shifted > _MAX_UNSCALED_MARGIN + 1:
            return compute_power_of_two_bound(np.array([shifted]))
        return 1.0

    def compute_intercept(
        self, labels: Vector, weights: Vector | None, communicator: Communicator
    ) -> float:
        mean_log = intercept.compute_mean_log1p(labels, weights, communicator)
        return float(exp(np.float64(mean_log))) - 1


class SquaredLog1pError(ElementwiseObjective):
    """The loss of ``SquaredLogError``, with the margin as log1p of the prediction."""

    default_metric = "rmsle"
    link = links.EXPM1_LINK
    label_constraint = label_constraints.ABOVE_MINUS_ONE

    @staticmethod
    def compute_gradient(
        margin: F64, label: F64, upper: F64, loss_params: LossParams
    ) -> tuple[F32, F32]:
        return to_gradient_pair(margin - log1p(label), label == label)

    @staticmethod
    def convert_base_score(base_score: float) -> float:
        return intercept.compute_log_base_margin(base_score, shift=1)

    def compute_intercept(
        self, labels: Vector, weights: Vector | None, communicator: Communicator
    ) -> float:
        return intercept.compute_mean_log1p(labels, weights, communicator)


def _compute_huber_gradient(residual: F64, slope: F64, gradient_scale: F64) -> tuple[F32, F32]:
    """The hessian is that of a parabola which majorizes the pseudo-Huber loss."""
    ratio = residual / maximum(slope, 1e-150)
    hess = 1.0 / np.sqrt(1.0 + ratio * ratio)
    return to_gradient_pair(residual * hess * gradient_scale, hess)


class _MedianInterceptObjective(ElementwiseObjective):
    is_label_scaled = True

    def compute_intercept(
        self, labels: Vector, weights: Vector | None, communicator: Communicator
    ) -> float:
        return intercept.compute_weighted_quantile(labels, weights, 0.5, communicator)


class PseudoHuberError(_MedianInterceptObjective):
    """slope**2 * (sqrt(1 + ((margin - label) / slope)**2) - 1)."""

    default_metric = "mphe"
    huber_slope = ObjectiveParameter(
        1.0,
        "float, default=1",
        "The residual at which ``reg:pseudohubererror`` and ``mphe`` become linear.",
        make_interval_validator("(0, inf)"),
    )

    def get_loss_parameter(self) -> float:
        return self.huber_slope

    def estimate_hessian_unit(self, label_info: LabelInfo, base_margins: np.ndarray) -> float:
        """Far from the label, the hessian is the slope over the absolute residual."""
        communicator = label_info.communicator
        weights = label_info.get_weight_vector()
        residual = self.huber_slope
        for labels in label_info.get_label_vectors():
            for tail in _HUBER_SPREAD_TAILS:
                lower, upper = (
                    intercept.compute_weighted_quantile(labels, weights, alpha, communicator)
                    for alpha in (tail, 1 - tail)
                )
                if upper > lower:
                    residual = max(residual, (upper - lower) / 2)
                    break
        return self.huber_slope / residual

    @staticmethod
    def compute_gradient(
        margin: F64, label: F64, upper: F64, loss_params: LossParams
    ) -> tuple[F32, F32]:
        slope = loss_params["parameter"]
        return _compute_huber_gradient(margin - label, slope, loss_params["gradient_scale"])


class AbsoluteError(_MedianInterceptObjective):
    """Pseudo-Huber with a slope that follows the residuals, so it tends to the absolute error."""

    default_metric = "mae"
    has_residual_scale = True

    @staticmethod
    def compute_gradient(
        margin: F64, label: F64, upper: F64, loss_params: LossParams
    ) -> tuple[F32, F32]:
        slope = loss_params["residual_scale"]
        return _compute_huber_gradient(margin - label, slope, loss_params["gradient_scale"])


def validate_alphas(name: str, value: Any) -> list[float]:
    alphas = validate_real_numbers(name, value, "[0, 1]")
    if alphas != sorted(alphas):
        raise ValueError(f"{name} must be in ascending order, not {alphas}")
    return alphas


class AsymmetricObjective(ElementwiseObjective):
    """One label column, and one output for each value of the parameter that sets the asymmetry."""

    alpha_parameter_name: ClassVar[str]
    has_output_per_label_column = False
    is_label_scaled = True

    @property
    def alphas(self) -> list[float]:
        return getattr(self, self.alpha_parameter_name) or []

    def build_loss_params(self, n_outputs: int) -> np.ndarray:
        loss_params = super().build_loss_params(n_outputs)
        loss_params["alpha"] = self.alphas
        return loss_params

    def count_outputs(self, label_info: LabelInfo) -> int:
        super().count_outputs(label_info)  # validates num_class
        if not self.alphas:
            raise ValueError(f"{self.name} needs {self.alpha_parameter_name}")
        return len(self.alphas)

    def estimate_output_count(self, dataset: Dataset) -> int:
        return len(self.alphas) or 1

    def is_valid_output_count(self, n_outputs: int) -> bool:
        return n_outputs == len(self.alphas)

    def get_output_names(self, n_outputs: int) -> list[str]:
        if len(set(self.alphas)) < n_outputs:
            return super().get_output_names(n_outputs)
        return list(map(str, self.alphas))


class QuantileError(AsymmetricObjective):
    """The pinball loss times the residual scale, with its kink smoothed by log cosh."""

    default_metric = "quantile"
    link = links.SORT_LINK
    has_residual_scale = True
    alpha_parameter_name = "quantile_alpha"
    quantile_alpha = ObjectiveParameter(
        None,
        "float or list of float, optional",
        "The quantiles that ``reg:quantileerror`` predicts, in ascending order. The predictions "
        "never cross.",
        validate_alphas,
    )

    @staticmethod
    def compute_gradient(
        margin: F64, label: F64, upper: F64, loss_params: LossParams
    ) -> tuple[F32, F32]:
        residual_scale = loss_params["residual_scale"]
        x = (margin - label) / maximum(_QUANTILE_BANDWIDTH * residual_scale, 1e-150)
        decay = exp(-2.0 * np.abs(x))
        tanh_over_x = (1.0 - decay) / ((1.0 + decay) * np.abs(x))
        curvature = np.where(np.abs(x) < 1e-5, 1.0, tanh_over_x)
        scale = 0.5 * residual_scale * loss_params["gradient_scale"]
        grad = scale * (x * curvature + (1.0 - 2.0 * loss_params["alpha"]))
        hess = maximum(curvature, _QUANTILE_MIN_CURVATURE) * (0.5 / _QUANTILE_BANDWIDTH)
        return to_gradient_pair(grad, hess)

    def compute_intercepts(self, label_info: LabelInfo, n_outputs: int) -> np.ndarray:
        (labels,) = label_info.get_label_vectors()
        weights = label_info.get_weight_vector()
        return np.array(
            [
                intercept.compute_weighted_quantile(labels, weights, alpha, label_info.communicator)
                for alpha in self.quantile_alpha
            ]
        )

    def make_ideal_predictions(self, labels: np.ndarray, n_outputs: int) -> np.ndarray:
        """Slightly above the label on a fraction ``alpha`` of the rows, and below on the rest."""
        uniform_sequence = np.arange(labels.shape[1]) * 0.6180339887 % 1
        return labels + (np.c_[self.quantile_alpha] - uniform_sequence) * 1e-3 * np.ptp(labels)


class LogLinkObjective(ElementwiseObjective):
    """The prediction is exp(margin), a mean."""

    link = links.EXP_LINK

    @staticmethod
    def convert_base_score(base_score: float) -> float:
        return intercept.compute_log_base_margin(base_score)

    def compute_intercept(
        self, labels: Vector, weights: Vector | None, communicator: Communicator
    ) -> float:
        mean = compute_weighted_mean(labels, weights, communicator)
        return compute_fraction_log(mean or intercept.MIN_MEAN)

    def make_ideal_predictions(self, labels: np.ndarray, n_outputs: int) -> np.ndarray | None:
        return np.maximum(labels, 1e-6)


class Poisson(LogLinkObjective):
    """The Poisson negative log-likelihood."""

    default_metric = "poisson-nloglik"
    label_constraint = label_constraints.NON_NEGATIVE

    @staticmethod
    def compute_gradient(
        margin: F64, label: F64, upper: F64, loss_params: LossParams
    ) -> tuple[F32, F32]:
        mean = exp(margin)
        return to_gradient_pair(mean - label, (2.0 * mean + label) * (1 / 3))

    def estimate_hessian_unit(self, label_info: LabelInfo, base_margins: np.ndarray) -> float:
        return intercept.estimate_label_unit(label_info)

    def estimate_imbalance_factor(self, base_margins: np.ndarray) -> float:
        return float(exp(np.float64(min(base_margins.min(), 0.0))))


class Gamma(LogLinkObjective):
    """The gamma negative log-likelihood."""

    default_metric = "gamma-deviance"
    label_constraint = label_constraints.POSITIVE

    @staticmethod
    def compute_gradient(
        margin: F64, label: F64, upper: F64, loss_params: LossParams
    ) -> tuple[F32, F32]:
        ratio = label * exp(-margin)
        return to_gradient_pair(1.0 - ratio, (1.0 + 2.0 * ratio) * (1 / 3))


class Tweedie(LogLinkObjective):
    """The Tweedie negative log-likelihood, between Poisson's (power 1) and gamma's (power 2)."""

    default_metric = "tweedie-nloglik"
    label_constraint = label_constraints.NON_NEGATIVE
    tweedie_variance_power = ObjectiveParameter(
        1.5,
        "float, default=1.5",
        "The variance power of ``reg:tweedie``, in [1, 2).",
        make_interval_validator("[1, 2)"),
    )

    def get_loss_parameter(self) -> float:
        return self.tweedie_variance_power

    def get_default_metric_name(self) -> str:
        return f"{self.default_metric}@{self.tweedie_variance_power:g}"

    @staticmethod
    def compute_gradient(
        margin: F64, label: F64, upper: F64, loss_params: LossParams
    ) -> tuple[F32, F32]:
        power = loss_params["parameter"]
        label_term = label * exp((1.0 - power) * margin)
        mean_term = exp((2.0 - power) * margin)
        hess = ((3.0 - power) * mean_term + power * label_term) * (1 / 3)
        return to_gradient_pair(mean_term - label_term, hess)

    def estimate_hessian_unit(self, label_info: LabelInfo, base_margins: np.ndarray) -> float:
        log_unit = log(np.float64(intercept.estimate_label_unit(label_info)))
        return float(exp((2.0 - self.tweedie_variance_power) * log_unit))
