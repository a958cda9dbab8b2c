"""A dataset's labels and weights in a backend's memory, uploaded on first use."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from gpuboost.backends.protocol import Array, Backend
from gpuboost.codegen import structs
from gpuboost.codegen.tracer import I64, F64Array, Formula, LossParamsArray, bind_formula
from gpuboost.data.dataset import LabelInfo
from gpuboost.data.reductions import compute_exact_sum
from gpuboost.data.row_values import Vector

_State = TypeVar("_State")


def create_loss_params(n_outputs: int, parameter: float) -> np.ndarray:
    """``LOSS_PARAMS`` per output, with ``parameter`` and otherwise neutral values."""
    loss_params = np.zeros(n_outputs, structs.LOSS_PARAMS)
    loss_params["output"] = range(n_outputs)
    loss_params["parameter"] = parameter
    loss_params["gradient_scale"] = 1
    loss_params["positive_weight"] = 1
    loss_params["alpha"] = 0.5
    return loss_params


def upload_as_dtype(backend: Backend, values: Vector, dtype: Any) -> Array:
    """A host array or a device vector as a backend array, which may share its memory."""
    if isinstance(values, np.ndarray):
        return backend.upload_array(np.require(values, dtype, ("C", "W")))
    return values.astype(dtype).array


def _write_weighted_terms(
    row: I64,
    predictions: F64Array,
    labels: F64Array,
    upper_bounds: F64Array,
    weights: F64Array,
    loss_params: LossParamsArray,
    terms: F64Array,
    compute_term: Formula,
) -> None:
    term = compute_term(predictions[row], labels[row], upper_bounds[row], loss_params[0])
    terms[row] = np.where(weights[row] > 0.0, weights[row] * term, 0.0)


def _build_host_weights(device_labels: "DeviceLabels") -> np.ndarray:
    weights = device_labels.label_info.weights
    return np.ones(device_labels.n_rows) if weights is None else np.array(weights)


def _upload_weights(device_labels: "DeviceLabels") -> Array:
    weights = device_labels.label_info.get_weight_vector()
    if weights is None:
        return device_labels.backend.broadcast_margins(np.ones((1, 1)), device_labels.n_rows)[0]
    return upload_as_dtype(device_labels.backend, weights, np.float64)


def _compute_total_weight(device_labels: "DeviceLabels") -> float:
    communicator = device_labels.label_info.communicator
    weights = device_labels.label_info.get_weight_vector()
    if weights is None:
        return float(communicator.allreduce_sum(device_labels.n_rows))
    return float(compute_exact_sum(weights, communicator))


class DeviceLabels:
    """The labels of one dataset for one fit, with a cache of what is derived from them."""

    def __init__(self, backend: Backend, label_info: LabelInfo) -> None:
        self.backend = backend
        self.label_info = label_info
        self.n_rows = len(label_info.label_values.get_values())
        self._bounds_by_dtype: dict[np.dtype, tuple[Array, Array]] = {}
        self._loss_params_by_bytes: dict[bytes, Array] = {}
        self._derived_states: dict[Callable, Any] = {}

    def get_derived_state(self, build: Callable[["DeviceLabels"], _State]) -> _State:
        """``build(self)``, computed once. Objectives and metrics keep their state here.

        ``build`` may run collective operations, so ``cached_property`` cannot be used: in Python
        3.11 all instances share its lock, and ranks in one process would deadlock.
        """
        if build not in self._derived_states:
            self._derived_states[build] = build(self)
        return self._derived_states[build]

    @property
    def host_weights(self) -> np.ndarray:
        return self.get_derived_state(_build_host_weights)

    @property
    def weights(self) -> Array:
        """float64 (n_rows,); ones if the dataset has no weights."""
        return self.get_derived_state(_upload_weights)

    @property
    def total_weight(self) -> float:
        """Over all workers."""
        return self.get_derived_state(_compute_total_weight)

    def _upload_label_bounds(self, dtype: np.dtype) -> tuple[Array, Array]:
        label_info = self.label_info
        if label_info.is_on_device:
            labels = label_info.get_label_vectors()[0].astype(dtype).to_row_matrix()
        else:
            labels = upload_as_dtype(self.backend, label_info.labels, dtype)
        if label_info.upper_bounds is None:
            return labels, labels
        return labels, self.backend.upload_array(np.array(label_info.upper_bounds, dtype))

    def get_label_bounds(self, dtype: Any = np.float64) -> tuple[Array, Array]:
        """The labels and their upper bounds, each (1 or n_outputs, n_rows)."""
        dtype = np.dtype(dtype)
        if dtype not in self._bounds_by_dtype:
            self._bounds_by_dtype[dtype] = self._upload_label_bounds(dtype)
        return self._bounds_by_dtype[dtype]

    def get_device_loss_params(self, loss_params: np.ndarray) -> Array:
        """A read-only copy in the backend's memory, which is uploaded once."""
        key = loss_params.tobytes()
        if key not in self._loss_params_by_bytes:
            self._loss_params_by_bytes[key] = self.backend.upload_array(loss_params)
        return self._loss_params_by_bytes[key]

    def accumulate_metric_terms(
        self,
        compute_term: Formula,
        predictions: Array,
        loss_params: Array,
        output: int,
        buckets: Array,
    ) -> None:
        """Add each row's weighted term for ``output`` to the exact sum in ``buckets``."""
        labels, upper_bounds = self.get_label_bounds()
        label_column = output % len(labels)
        terms = self.backend.empty((self.n_rows,), np.float64)
        self.backend.launch_elementwise(
            bind_formula(_write_weighted_terms, compute_term=compute_term),
            self.n_rows,
            predictions[output],
            labels[label_column],
            upper_bounds[label_column],
            self.weights,
            loss_params[output : output + 1],
            terms,
            cost=2,
        )
        self.backend.accumulate_exact_sum(terms, buckets)
