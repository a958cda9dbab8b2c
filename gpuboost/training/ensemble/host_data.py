"""The bins and the gradients of a dataset, as host arrays."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import cast

import numpy as np

from gpuboost.backends.numpy import NumpyBackend
from gpuboost.backends.protocol import Array, Backend, SparseColumns
from gpuboost.backends.workspace import Workspace
from gpuboost.data.bin_edges import BinEdges
from gpuboost.data.dataset import Dataset
from gpuboost.data.schema import Schema
from gpuboost.objectives.base import Objective
from gpuboost.objectives.device_labels import DeviceLabels


@dataclass(frozen=True, eq=False)
class HostBins:
    """This rank's rows of a dataset that is sorted by group, with their bin indices."""

    dataset: Dataset
    schema: Schema
    bin_edges: BinEdges
    columns: np.ndarray  # (n_features, n_rows)


def download_columns(backend: Backend, columns: Array, bin_edges: BinEdges) -> np.ndarray:
    """Return ``BinnedMatrix.columns`` as a dense host array, which must not be written to."""
    if isinstance(columns, np.ndarray):
        return columns
    if not isinstance(columns, SparseColumns):
        return backend.download_array(columns)
    row_offsets, bin_indices, features = backend.download_arrays(
        [columns.row_offsets, columns.bin_indices, columns.features]
    )
    dense_columns = np.empty(columns.shape, bin_edges.dtype)
    dense_columns[:] = features["implicit_bin"][:, None]
    feature_indices = np.searchsorted(bin_edges.bin_offsets, bin_indices, side="right") - 1
    row_indices = np.repeat(np.arange(columns.shape[1]), np.diff(row_offsets))
    feature_bins = bin_indices - bin_edges.bin_offsets[feature_indices]
    dense_columns[feature_indices, row_indices] = feature_bins
    return dense_columns


class HostGradients:
    """Computes an elementwise objective's gradients with the NumPy backend, at any margins."""

    def __init__(self, objective: Objective, dataset: Dataset, base_margins: np.ndarray) -> None:
        self._backend = NumpyBackend()
        label_info = objective.build_label_info(dataset.upload_label_info(self._backend))
        device_labels = DeviceLabels(self._backend, label_info)
        self._computer = objective.create_gradient_computer(device_labels, base_margins)
        shape = (len(base_margins), dataset.num_row())
        self.initial_margins = np.broadcast_to(dataset.get_initial_margins(base_margins), shape)

    def compute_gradients(self, offsets: np.ndarray | float) -> tuple[np.ndarray, np.ndarray]:
        """Return weighted gradients and hessians at ``initial_margins`` plus ``offsets``.

        Both, like ``offsets``, are float64 (n_rows, n_outputs). A collective operation.
        """
        n_outputs, n_rows = self.initial_margins.shape
        gradients = np.empty((n_outputs, 2, n_rows), np.float32)
        margins = np.ascontiguousarray(self.initial_margins + np.transpose(offsets))
        # Gradient computers read only these attributes of a workspace.
        workspace = SimpleNamespace(
            backend=self._backend, n_outputs=n_outputs, margins=margins, gradients=gradients
        )
        with self._backend.activate_context():
            self._computer.compute_gradients(cast(Workspace, workspace))
        grad, hess = np.ascontiguousarray(gradients.transpose(1, 2, 0), np.float64)
        return grad * self._computer.grad_factors, hess * self._computer.hess_factor
