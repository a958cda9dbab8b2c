"""Call a user's objective or metric function with data in the user's own layout."""

import copy
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from gpuboost.backends.protocol import Array, Backend
from gpuboost.backends.workspace import Workspace
from gpuboost.codegen.tracer import I64, F32Array, F64Array, I32Array
from gpuboost.data.dataset import Dataset
from gpuboost.data.gathering import gather_row_metadata
from gpuboost.data.row_values import RowValues
from gpuboost.model.model import Model
from gpuboost.objectives.base import GradientComputer
from gpuboost.objectives.device_labels import upload_as_dtype
from gpuboost.utils.device_arrays import to_host

# `function(margins, dataset) -> (grad, hess)`, as XGBoost's `train` takes it.
CustomObjective = Callable[[Any, Any], tuple[Any, Any]]

_MIN_CHECKED_ROWS = 64  # on fewer, ordinary hessians may prevent every split too


def _scatter_to_user_rows(
    index: I64,
    values: F64Array,
    original_rows: I32Array,
    n_rows: I64,
    n_original_rows: I64,
    results: F64Array,
) -> None:
    original_row = original_rows[index % n_rows].astype(np.int64)
    results[index // n_rows * n_original_rows + original_row] = values[index]


class UserDatasetView:
    """A dataset as the user's functions receive it.

    It has all rows, in their original order, and CuPy arrays if the labels came in one.
    """

    def __init__(
        self, backend: Backend, original_dataset: Dataset, reordered_dataset: Dataset
    ) -> None:
        self.backend = backend
        self.original_dataset = original_dataset
        self.reordered_dataset = reordered_dataset
        self.is_reordered = reordered_dataset is not original_dataset
        # Not a `cached_property`: before Python 3.12, its lock deadlocks ranks in one process.
        self._gathered_dataset: Dataset | None = None

    def _to_cupy(self, row_values: RowValues | None) -> Any:
        if row_values is None:
            return None
        vector = row_values.get_values()
        return self.backend.to_user_array(upload_as_dtype(self.backend, vector, vector.dtype))

    def _to_user_dataset(self, dataset: Dataset) -> Dataset:
        if not dataset.is_label_on_gpu:
            return dataset
        dataset = copy.copy(dataset)
        dataset.label = self._to_cupy(dataset.label_values)
        dataset.weight = self._to_cupy(dataset.weight_values)
        return dataset

    @cached_property
    def user_dataset(self) -> Dataset:
        return self._to_user_dataset(self.original_dataset)

    def gather_user_arguments(self, values: Array) -> tuple[Any, Dataset]:
        """Return the predictions and the dataset of all ranks. A collective operation."""
        communicator = self.original_dataset.communicator
        if communicator.world_size == 1:
            return self.to_user_predictions(values), self.user_dataset
        has_rows = self.original_dataset.num_row() > 0
        local_predictions = to_host(self.to_user_predictions(values)) if has_rows else None
        arrays = communicator.allgather(local_predictions)
        predictions = np.concatenate([array for array in arrays if array is not None])
        if self.original_dataset.is_label_on_gpu:
            predictions = self.backend.to_user_array(self.backend.upload_array(predictions))
        if self._gathered_dataset is None:
            gathered_dataset = gather_row_metadata(self.original_dataset)
            self._gathered_dataset = self._to_user_dataset(gathered_dataset)
        return predictions, self._gathered_dataset

    @cached_property
    def original_row_indices(self) -> Array:
        """The index in ``original_dataset`` of each row of ``reordered_dataset``."""
        if self.is_reordered:
            row_indices = np.asarray(self.reordered_dataset.parent_row_indices, np.int32)
        else:
            row_indices = np.arange(self.original_dataset.num_row(), dtype=np.int32)
        return self.backend.upload_array(row_indices)

    def _restore_row_order(self, values: Array) -> Array:
        n_outputs, n_rows = values.shape
        n_original_rows = self.original_dataset.num_row()
        results = self.backend.zeros((n_outputs, n_original_rows), np.float64)
        self.backend.launch_elementwise(
            _scatter_to_user_rows,
            n_outputs * n_rows,
            values,
            self.original_row_indices,
            n_rows,
            n_original_rows,
            results,
        )
        return results

    def to_user_predictions(self, values: Array) -> Any:
        """From (n_outputs, n_rows) to (n_rows,) or (n_rows, n_outputs). Dropped rows get 0."""
        if self.is_reordered:
            values = self._restore_row_order(values)
        if self.original_dataset.is_label_on_gpu:
            predictions = self.backend.to_user_array(values)
        else:
            predictions = self.backend.download_array(values)
        return predictions[0] if values.shape[0] == 1 else predictions.T


def _gather_custom_gradients(
    row: I64,
    original_rows: I32Array,
    grads: F64Array,
    hessians: F64Array,
    n_outputs: I64,
    output: I64,
    n_rows: I64,
    gradients: F32Array,
) -> None:
    index = original_rows[row].astype(np.int64) * n_outputs + output
    hess = np.where(hessians[index] < 0.0, 0.0, hessians[index])  # NaN stays, and is reported
    gradients[row] = grads[index].astype(np.float32)
    gradients[n_rows + row] = hess.astype(np.float32)


class CustomGradients(GradientComputer):
    """Gradients from the user's function, which applies any weights itself."""

    is_replayable = False

    def __init__(
        self, custom_objective: CustomObjective, user_view: UserDatasetView, n_outputs: int
    ) -> None:
        super().__init__(n_outputs)
        self._custom_objective = custom_objective
        self._user_view = user_view

    def compute_gradients(self, workspace: Workspace) -> None:
        if not workspace.n_rows:
            return
        backend = workspace.backend
        n_outputs = workspace.n_outputs
        margins = self._user_view.to_user_predictions(workspace.margins)
        result = self._custom_objective(margins, self._user_view.user_dataset)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError("The custom objective must return (grad, hess)")
        grads, hessians = (backend.from_user_array(values, np.float64) for values in result)
        for name, array in (("grad", grads), ("hess", hessians)):
            if array.shape not in ((len(margins), n_outputs), (len(margins) * n_outputs,)):
                raise ValueError(
                    f"The custom objective's {name} has shape {array.shape}, not {margins.shape}"
                )
        for output in range(n_outputs):
            backend.launch_elementwise(
                _gather_custom_gradients,
                workspace.n_rows,
                self._user_view.original_row_indices,
                grads,
                hessians,
                n_outputs,
                output,
                workspace.n_rows,
                workspace.gradients[output],
            )


def check_hessians_allow_splits(model: Model, n_rows: int) -> None:
    """Raise ``ValueError`` if a custom objective's hessians were too small for any tree to split.

    A built-in loss is scaled instead, but the unit of a user's function is unknown.
    """
    forest = model.forest
    if n_rows < _MIN_CHECKED_ROWS or not model.n_rounds or (forest.left >= 0).any():
        return
    total_hessian = forest.cover.max()
    min_child_weight = model.params.min_child_weight
    if 0 < total_hessian < 2 * min(min_child_weight, 1.0):
        raise ValueError(
            f"No tree could split: the custom objective's hessians sum to {total_hessian:.3g} over "
            f"{n_rows} rows, and each child needs min_child_weight={min_child_weight:g}. Scale "
            "the objective or the weights up, or lower min_child_weight and reg_lambda."
        )
