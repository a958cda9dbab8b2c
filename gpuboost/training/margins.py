"""Evaluate finished trees on the rows of a fit, and add them to its margins."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from gpuboost.backends.protocol import Array, Backend
from gpuboost.codegen.tracer import F64, I64, F64Array
from gpuboost.data.partitioned_table import map_matrix_partitions
from gpuboost.formulas.links import IDENTITY_LINK
from gpuboost.model.forest import Forest
from gpuboost.model.model import Model
from gpuboost.training.binned_dataset import EncodedTable
from gpuboost.utils.device_arrays import get_array_device_id, to_host


def predict_host_margins(
    backend: Backend, model: Model, matrix: Any, base_margins: np.ndarray
) -> np.ndarray:
    """Return the (n_outputs, n_rows) margins of ``model`` on an encoded ``matrix``."""

    def predict_partition(partition: Any, partition_margins: np.ndarray) -> np.ndarray:
        packed_forest = model.get_packed_forest(partition.dtype)
        margins = backend.predict(partition, packed_forest, partition_margins, IDENTITY_LINK)
        return to_host(margins).T

    return np.ascontiguousarray(map_matrix_partitions(predict_partition, matrix, base_margins).T)


def _add_scaled_values(index: I64, values: F64Array, factor: F64, margins: F64Array) -> None:
    margins[index] = margins[index] + factor * values[index]


class MarginEditor:
    """The margins of one dataset, for a fit that changes trees after they were added.

    It reads the feature values, since the thresholds of an initial model need not be bin edges.
    """

    def __init__(self, backend: Backend, encoded: EncodedTable, margins: Array) -> None:
        self.backend = backend
        self.margins = margins
        self._encoded = encoded

    @cached_property
    def _matrix(self) -> Any:
        """The encoded matrix. A dense one stays in device memory if it fits."""
        matrix = self._encoded.matrix
        if self.backend.is_host or not isinstance(matrix, np.ndarray):
            return matrix
        columns = self.backend.upload_if_fits(matrix.T)
        return (
            matrix if self.backend.is_streamed(columns) else self.backend.to_user_array(columns).T
        )

    def predict_trees(self, model: Model, forest: Forest) -> Array:
        """Return the summed leaf values of ``forest``, which has some of the trees of ``model``."""
        backend = self.backend
        model = replace(model, forest=forest)
        zeros = np.zeros((len(model.base_margins), 1))
        if get_array_device_id(self._matrix) is not None:
            packed_forest = model.get_packed_forest(self._matrix.dtype)
            values = backend.predict(self._matrix, packed_forest, zeros, IDENTITY_LINK)
            return backend.from_user_array(values, np.float64)
        return backend.upload_array(predict_host_margins(backend, model, self._matrix, zeros))

    def add_values(self, values: Array, factor: float) -> None:
        """Add ``factor`` times a result of ``predict_trees`` to the margins."""
        n_outputs, n_rows = self.margins.shape
        self.backend.launch_elementwise(
            _add_scaled_values, n_outputs * n_rows, values, factor, self.margins
        )
