"""Objectives whose gradient at a row depends on that row alone."""

import math
from typing import Any, ClassVar

import numpy as np

from gpuboost.backends.protocol import LossInputs
from gpuboost.backends.workspace import Workspace
from gpuboost.codegen.tracer import F32, F64, Formula, LossParams, get_formula_arguments
from gpuboost.collective.communicator import Communicator
from gpuboost.data import label_validation
from gpuboost.data.dataset import LabelInfo
from gpuboost.data.reductions import apply_elementwise, compute_power_of_two_bound
from gpuboost.data.row_values import Vector
from gpuboost.formulas.math import maximum
from gpuboost.objectives.base import GradientComputer, Objective
from gpuboost.objectives.device_labels import DeviceLabels, create_loss_params, upload_as_dtype
from gpuboost.objectives.scan_sort import allocate_sum_buckets


def to_gradient_pair(grad: Any, hess: Any) -> tuple[F32, F32]:
    """Round to float32, in which gradients are stored."""
    return grad.astype(np.float32), hess.astype(np.float32)


def scale_weight(weight: F64, unused: F64, weight_bound: F64) -> F64:
    return maximum(weight / weight_bound, 2.0**-100)


def compute_sqrt_abs_residual(margin: F64, label: F64, upper: F64, loss_params: LossParams) -> F64:
    """The residual scale is the square of this term's mean, which is robust to outliers."""
    return np.sqrt(np.abs(margin - label))


class ElementwiseObjective(Objective):
    """Subclasses define ``default_metric``, ``compute_gradient`` and usually an intercept."""

    has_output_per_label_column = True
    # Whether the gradient is in the label's unit. It must then be multiplied by
    # `loss_params["gradient_scale"]`, which brings it into the range of float32.
    is_label_scaled: ClassVar[bool] = False
    # Whether `loss_params["residual_scale"]` is measured before each round.
    has_residual_scale: ClassVar[bool] = False

    # A formula `(margin, label, upper, loss_params) -> (grad, hess)`, before weighting. `upper`
    # is the upper bound of an interval label, and `loss_params` the output's `LOSS_PARAMS`.
    compute_gradient: Formula

    def get_loss_parameter(self) -> float:
        """The value of ``loss_params["parameter"]``. NaN fails a formula that reads it unset."""
        return math.nan

    def build_loss_params(self, n_outputs: int) -> np.ndarray:
        return create_loss_params(n_outputs, self.get_loss_parameter())

    def select_margin_unit(self, label_info: LabelInfo, is_loss_scaled: bool) -> float:
        """A power of two. The formula differentiates with respect to ``margin / unit``, and
        receives the unit as ``loss_params["gradient_scale"]``. Not for ``is_label_scaled``."""
        return 1.0

    def compute_intercept(
        self, labels: Vector, weights: Vector | None, communicator: Communicator
    ) -> float:
        """The constant margin that minimizes the loss on one column of labels."""
        return 0.0

    def compute_intercepts(self, label_info: LabelInfo, n_outputs: int) -> np.ndarray:
        weights = label_info.get_weight_vector()
        return np.array(
            [
                self.compute_intercept(labels, weights, label_info.communicator)
                for labels in label_info.get_label_vectors()
            ]
        )

    def create_gradient_computer(
        self, device_labels: DeviceLabels, base_margins: np.ndarray
    ) -> GradientComputer:
        return ElementwiseGradients(self, device_labels, base_margins)


def compute_gradient_scales(label_info: LabelInfo, base_margins: np.ndarray) -> list[float]:
    """Per output, the inverse of a power of two that bounds the initial residuals."""
    communicator = label_info.communicator
    label_vectors = label_info.get_label_vectors()
    scales = []
    for output, base_margin in enumerate(base_margins):
        labels = label_vectors[output % len(label_vectors)]
        min_magnitude = label_validation.LABEL_RANGE[0]
        label_validation.check_min_magnitude("y", labels, min_magnitude, communicator)
        extremes = [labels.min(initial=base_margin), labels.max(initial=base_margin)]
        residuals = np.array(extremes, np.float64) - base_margin
        scales.append(1 / compute_power_of_two_bound(residuals, communicator))
    return scales


class ElementwiseGradients(GradientComputer):
    """Weights and residuals are divided by powers of two, so that float32 holds any unit."""

    is_elementwise = True

    def __init__(
        self, objective: ElementwiseObjective, device_labels: DeviceLabels, base_margins: np.ndarray
    ) -> None:
        super().__init__(len(base_margins))
        self._device_labels = device_labels
        self._has_residual_scale = objective.has_residual_scale
        backend = device_labels.backend
        label_info = device_labels.label_info

        weights = label_info.get_weight_vector()
        if weights is None:
            weights = np.empty(0, np.float32)
        else:
            self.hess_factor = compute_power_of_two_bound(weights, label_info.communicator)
            weights = apply_elementwise(scale_weight, weights, scalar=self.hess_factor)

        loss_scale = objective.compute_loss_scale(device_labels, base_margins)
        margin_unit = objective.select_margin_unit(label_info, is_loss_scaled=loss_scale != 1)
        loss_params = objective.build_loss_params(len(base_margins))
        loss_params["gradient_scale"] = margin_unit
        if objective.is_label_scaled:
            loss_params["gradient_scale"] = compute_gradient_scales(label_info, base_margins)
        self.grad_factors = (self.hess_factor / loss_params["gradient_scale"]).tolist()
        self.hess_factor /= margin_unit * margin_unit
        self.scale_loss(loss_scale)

        label_dtype = get_formula_arguments(objective.compute_gradient)[1].dtype
        labels, upper_bounds = device_labels.get_label_bounds(label_dtype)
        device_weights = upload_as_dtype(backend, weights, np.float32)
        self._loss_params = backend.upload_array(loss_params)
        self._loss_inputs = LossInputs(
            objective.compute_gradient,
            objective.is_multiclass,
            labels,
            upper_bounds,
            device_weights,
            self._loss_params,
        )
        if not objective.has_residual_scale:
            self.next_gradient_inputs = self._loss_inputs

    def _update_residual_scales(self, workspace: Workspace) -> None:
        backend = workspace.backend
        device_labels = self._device_labels
        buckets = allocate_sum_buckets(backend, workspace.n_outputs)
        for output in range(workspace.n_outputs):
            device_labels.accumulate_metric_terms(
                compute_sqrt_abs_residual,
                workspace.margins,
                self._loss_params,
                output,
                buckets[output],
            )
        device_labels.label_info.communicator.allreduce_sum_in_place(backend, buckets)
        backend.write_residual_scales(buckets, device_labels.total_weight, self._loss_params)

    def compute_gradients(self, workspace: Workspace) -> None:
        if self._has_residual_scale:
            self._update_residual_scales(workspace)
        workspace.backend.compute_gradients(workspace, self._loss_inputs)
