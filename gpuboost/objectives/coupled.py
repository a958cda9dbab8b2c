"""Gradients of a loss on one label column in which each output depends on a row's other outputs."""

from typing import Any

import numpy as np

from gpuboost.backends.workspace import Workspace
from gpuboost.codegen.tracer import F64, I64, F32Array, Formula
from gpuboost.data.reductions import compute_power_of_two_bound
from gpuboost.objectives.base import GradientComputer
from gpuboost.objectives.device_labels import DeviceLabels

_COST_PER_OUTPUT = 3


def store_gradient_pair(
    gradients: F32Array, n_rows: I64, output: Any, row: I64, grad: F64, hess: F64
) -> None:
    gradients[2 * output * n_rows + row] = grad.astype(np.float32)
    gradients[(2 * output + 1) * n_rows + row] = hess.astype(np.float32)


class CoupledGradients(GradientComputer):
    """Launches a kernel per row. Its arguments are those of ``launch_gradient_kernel``.

    The kernel multiplies each weight by ``weight_scale``, and each gradient by its output's
    ``loss_params["gradient_scale"]``, so that float32 holds any unit.
    """

    def __init__(self, device_labels: DeviceLabels, loss_params: np.ndarray) -> None:
        super().__init__(len(loss_params))
        label_info = device_labels.label_info
        weights = label_info.get_weight_vector()
        if weights is not None:
            self.hess_factor = compute_power_of_two_bound(weights, label_info.communicator)
        self.grad_factors = (self.hess_factor / loss_params["gradient_scale"]).tolist()
        self._weight_scale = 1 / self.hess_factor
        self._weights = device_labels.weights
        self._labels, _ = device_labels.get_label_bounds()
        self._loss_params = device_labels.backend.upload_array(loss_params)

    def launch_gradient_kernel(self, workspace: Workspace, kernel: Formula, *inputs: Any) -> None:
        """Write ``workspace.gradients``. ``inputs`` are the kernel's last arguments."""
        workspace.backend.launch_elementwise(
            kernel,
            workspace.n_rows,
            workspace.margins,
            self._labels,
            self._weights,
            self._weight_scale,
            self._loss_params,
            workspace.n_rows,
            workspace.gradients,
            *inputs,
            cost=_COST_PER_OUTPUT * workspace.n_outputs,
        )
