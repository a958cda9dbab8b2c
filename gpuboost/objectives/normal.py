"""Regression of a normal distribution: output 0 is the mean, and output 1 the log variance."""

from fractions import Fraction

import numpy as np

from gpuboost.backends.workspace import Workspace
from gpuboost.codegen.tracer import F64, I64, F32Array, F64Array, LossParamsArray
from gpuboost.data.dataset import Dataset, LabelInfo
from gpuboost.data.reductions import (
    apply_elementwise,
    compute_fraction_log,
    compute_weighted_mean,
    multiply_by_weight,
)
from gpuboost.formulas.math import exp, minimum
from gpuboost.objectives.base import GradientComputer, Objective
from gpuboost.objectives.coupled import CoupledGradients, store_gradient_pair
from gpuboost.objectives.device_labels import DeviceLabels, create_loss_params
from gpuboost.objectives.elementwise import compute_gradient_scales
from gpuboost.objectives.intercept import compute_deviation

# Added to each squared residual, as in XGBoost, so that an exact fit has a finite log variance.
_MIN_VARIANCE = 2.0**-23
_MIN_UNSCALED_VARIANCE = 2.0**-10  # for labels of less variance, `_MIN_VARIANCE` is scaled down
_MAX_HESSIAN = 2.0**60


def _write_normal_gradients(
    row: I64,
    margins: F64Array,
    labels: F64Array,
    weights: F64Array,
    weight_scale: F64,
    loss_params: LossParamsArray,
    n_rows: I64,
    gradients: F32Array,
    mean_loss_scale: F64,
    min_variance: F64,
) -> None:
    """The log variance has XGBoost's curvature, which bounds its step to (-3, 1.5)."""
    weight = weights[row] * weight_scale
    residual = margins[row] - labels[row]
    precision = exp(-margins[n_rows + row])
    mean_hess = minimum(precision * mean_loss_scale, _MAX_HESSIAN) * weight
    mean_grad = residual * loss_params["gradient_scale"][0] * mean_hess
    store_gradient_pair(gradients, n_rows, 0, row, mean_grad, mean_hess)
    ratio = minimum((residual * residual + min_variance) * precision, _MAX_HESSIAN)
    variance_grad = (1.0 - ratio) * 0.5 * weight
    variance_hess = (1.0 + 2.0 * ratio) * (1 / 6) * weight
    store_gradient_pair(gradients, n_rows, 1, row, variance_grad, variance_hess)


def _compute_label_moments(label_info: LabelInfo) -> tuple[float, float]:
    """Return the weighted mean and variance of the labels."""
    (labels,) = label_info.get_label_vectors()
    weights = label_info.get_weight_vector()
    mean = float(compute_weighted_mean(labels, weights, label_info.communicator))
    deviations = apply_elementwise(compute_deviation, labels, scalar=mean)
    squares = apply_elementwise(multiply_by_weight, deviations, deviations)
    return mean, float(compute_weighted_mean(squares, weights, label_info.communicator))


def _select_variance_unit(variance: float) -> float:
    """Return 1, or less if the labels' ``variance`` is tiny and not 0."""
    return min(variance / _MIN_UNSCALED_VARIANCE, 1.0) or 1.0


class NormalLikelihood(Objective):
    """The negative log-likelihood of a normal distribution."""

    default_metric = "normal-nloglik"

    def count_outputs(self, label_info: LabelInfo) -> int:
        super().count_outputs(label_info)  # validates num_class
        return 2

    def estimate_output_count(self, dataset: Dataset) -> int:
        return 2

    def is_valid_output_count(self, n_outputs: int) -> bool:
        return n_outputs == 2

    def count_label_predictions(self, n_outputs: int) -> int:
        return 1

    def get_output_names(self, n_outputs: int) -> list[str]:
        return ["mean", "log_variance"]

    def compute_intercepts(self, label_info: LabelInfo, n_outputs: int) -> np.ndarray:
        mean, variance = _compute_label_moments(label_info)
        variance += _MIN_VARIANCE * _select_variance_unit(variance)
        return np.array([mean, compute_fraction_log(Fraction(variance))])

    def create_gradient_computer(
        self, device_labels: DeviceLabels, base_margins: np.ndarray
    ) -> GradientComputer:
        return NormalGradients(self, device_labels, base_margins)

    def make_ideal_predictions(self, labels: np.ndarray, n_outputs: int) -> np.ndarray:
        log_variance = np.log(0.01 * labels.var() or _MIN_VARIANCE)
        return np.r_[labels, np.full(labels.shape, log_variance)]


class NormalGradients(CoupledGradients):
    """The mean's hessian is the inverse variance, so its loss has a scale of its own."""

    def __init__(
        self, objective: NormalLikelihood, device_labels: DeviceLabels, base_margins: np.ndarray
    ) -> None:
        label_info = device_labels.label_info
        loss_params = create_loss_params(2, 0.0)
        loss_params["gradient_scale"][:1] = compute_gradient_scales(label_info, base_margins[:1])
        super().__init__(device_labels, loss_params)
        loss_scale = objective.compute_loss_scale(device_labels, base_margins)
        self.scale_loss(loss_scale)

        _, variance = _compute_label_moments(label_info)
        variance_unit = _select_variance_unit(variance)
        self._min_variance = _MIN_VARIANCE * variance_unit
        self._mean_loss_scale = variance_unit
        if variance > 1:
            mean_scale = objective.compute_loss_scale(device_labels, base_margins, 1 / variance)
            self._mean_loss_scale = mean_scale / loss_scale

    def compute_gradients(self, workspace: Workspace) -> None:
        self.launch_gradient_kernel(
            workspace, _write_normal_gradients, self._mean_loss_scale, self._min_variance
        )
