"""Expectile regression, in XGBoost's parameterization, in which expectiles cannot cross.

Margin 0 is the first expectile. Each later margin gives the *gap* to the previous expectile.
"""

from collections.abc import Sequence

import numpy as np

from gpuboost.backends.workspace import Workspace
from gpuboost.codegen.tracer import (
    F32,
    F64,
    I64,
    F32Array,
    F64Array,
    LossParams,
    LossParamsArray,
    repeat_step,
)
from gpuboost.data.dataset import LabelInfo
from gpuboost.data.reductions import (
    apply_elementwise,
    compute_max_abs,
    compute_weighted_mean,
    multiply_by_weight,
)
from gpuboost.formulas import links
from gpuboost.formulas.math import exp, log
from gpuboost.objectives.base import GradientComputer, ObjectiveParameter
from gpuboost.objectives.coupled import CoupledGradients, store_gradient_pair
from gpuboost.objectives.device_labels import DeviceLabels
from gpuboost.objectives.elementwise import compute_gradient_scales, to_gradient_pair
from gpuboost.objectives.intercept import compute_deviation, compute_positive_indicator
from gpuboost.objectives.regression import AsymmetricObjective, validate_alphas

_MIN_LABEL_DEVIATION = 1000 * links.MIN_GAP


def compute_expectile_weight(residual: F64, alpha: F64) -> F64:
    """The weight of the squared ``residual``, which is the prediction minus the label."""
    return np.where(residual >= 0.0, 1.0 - alpha, alpha)


def _write_gap_expectiles(
    row: I64, margins: F64Array, previous: F64Array, expectiles: F64Array, slopes: F64Array
) -> None:
    """Write one output's expectile, and its derivative with respect to that output's margin."""
    gap, slopes[row] = links.compute_gap_and_slope(margins[row])
    expectiles[row] = previous[row] + gap


def _write_expectile_gradients(
    row: I64,
    margins: F64Array,
    labels: F64Array,
    weights: F64Array,
    weight_scale: F64,
    loss_params: LossParamsArray,
    n_rows: I64,
    gradients: F32Array,
    expectiles: F64Array,
    slopes: F64Array,
    n_gaps: I64,
) -> None:
    """A margin moves its expectile and all later ones. The hessian is Gauss-Newton's diagonal."""

    def add_loss(
        output: I64, expectile: F64, slope: F64, grad: F64, hess: F64, row: I64
    ) -> tuple[F64, F64]:
        residual = expectile - labels[row]
        weight = compute_expectile_weight(residual, loss_params["alpha"][output])
        weight = weight * (weights[row] * weight_scale)
        grad = grad + weight * residual * loss_params["gradient_scale"][0]
        hess = hess + weight
        store_gradient_pair(gradients, n_rows, output, row, slope * grad, slope * slope * hess)
        return grad, hess

    def add_gap_loss(iteration: I64, grad: F64, hess: F64, row: I64) -> tuple[F64, F64]:
        output = n_gaps - iteration
        index = (output - 1) * n_rows + row
        return add_loss(output, expectiles[index], slopes[index], grad, hess, row)

    grad, hess = repeat_step(n_gaps, add_gap_loss, (0.0, 0.0), row)
    add_loss(0, margins[row], 1.0, grad, hess, row)


class ExpectileError(AsymmetricObjective):
    """Half the squared error, weighted by alpha below the label and by 1 - alpha above it."""

    default_metric = "expectile"
    link = links.CUMULATIVE_GAP_LINK
    alpha_parameter_name = "expectile_alpha"
    expectile_alpha = ObjectiveParameter(
        None,
        "float or list of float, optional",
        "The expectiles that ``reg:expectileerror`` predicts, in ascending order. The predictions "
        "never cross.",
        validate_alphas,
    )

    @staticmethod
    def compute_gradient(
        margin: F64, label: F64, upper: F64, loss_params: LossParams
    ) -> tuple[F32, F32]:
        """For a single expectile."""
        weight = compute_expectile_weight(margin - label, loss_params["alpha"])
        return to_gradient_pair(weight * (margin - label) * loss_params["gradient_scale"], weight)

    @classmethod
    def convert_base_scores(cls, base_scores: Sequence[float]) -> np.ndarray:
        gaps = np.maximum(np.diff(base_scores) - links.MIN_GAP, links.MIN_GAP)
        return np.r_[base_scores[0], gaps + log(1.0 - exp(-gaps))]

    def compute_intercepts(self, label_info: LabelInfo, n_outputs: int) -> np.ndarray:
        """One Newton step from the mean toward each expectile, as in XGBoost."""
        communicator = label_info.communicator
        (labels,) = label_info.get_label_vectors()
        weights = label_info.get_weight_vector()
        mean = float(compute_weighted_mean(labels, weights, communicator))
        deviations = apply_elementwise(compute_deviation, labels, scalar=mean)
        max_deviation = compute_max_abs(deviations, communicator)
        if n_outputs > 1 and 0 < max_deviation < _MIN_LABEL_DEVIATION:
            raise ValueError(
                f"y is within {max_deviation:g} of its mean, but several expectile_alpha predict "
                f"values at least {links.MIN_GAP:g} apart. Rescale y, or fit one at a time"
            )
        is_above = apply_elementwise(compute_positive_indicator, deviations)
        excesses = apply_elementwise(multiply_by_weight, deviations, is_above)
        above_fraction = float(compute_weighted_mean(is_above, weights, communicator))
        mean_excess = float(compute_weighted_mean(excesses, weights, communicator))
        alphas = np.array(self.alphas)
        hessians = alphas * above_fraction + (1 - alphas) * (1 - above_fraction)
        steps = (2 * alphas - 1) * mean_excess / np.where(hessians > 0, hessians, 1.0)
        return self.convert_base_scores((mean + steps).tolist())

    def create_gradient_computer(
        self, device_labels: DeviceLabels, base_margins: np.ndarray
    ) -> GradientComputer:
        if len(base_margins) == 1:
            return super().create_gradient_computer(device_labels, base_margins)
        loss_params = self.build_loss_params(len(base_margins))
        label_info = device_labels.label_info
        loss_params["gradient_scale"] = compute_gradient_scales(label_info, base_margins[:1])
        gradients = ExpectileGradients(device_labels, loss_params)
        gradients.scale_loss(self.compute_loss_scale(device_labels, base_margins))
        return gradients


class ExpectileGradients(CoupledGradients):
    """The gradients of two or more expectiles."""

    def __init__(self, device_labels: DeviceLabels, loss_params: np.ndarray) -> None:
        super().__init__(device_labels, loss_params)
        shape = (len(loss_params) - 1, device_labels.n_rows)  # from output 1
        self._expectiles = device_labels.backend.zeros(shape, np.float64)
        self._slopes = device_labels.backend.zeros(shape, np.float64)

    def compute_gradients(self, workspace: Workspace) -> None:
        n_gaps = workspace.n_outputs - 1
        for gap_index in range(n_gaps):
            workspace.backend.launch_elementwise(
                _write_gap_expectiles,
                workspace.n_rows,
                workspace.margins[gap_index + 1],
                self._expectiles[gap_index - 1] if gap_index else workspace.margins[0],
                self._expectiles[gap_index],
                self._slopes[gap_index],
                cost=6,
            )
        self.launch_gradient_kernel(
            workspace, _write_expectile_gradients, self._expectiles, self._slopes, n_gaps
        )
