"""Fast paths for input whose validation and dispatch would cost more than the trees.

That is a few rows on the host, or a NumPy or CuPy matrix that needs no conversion. Any other input
takes the general path, which also raises the errors.
"""

import math
import sys
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from gpuboost.backends.loop_cache import CompilationDeferred, limit_compilation
from gpuboost.backends.protocol import Backend
from gpuboost.data.schema import Schema
from gpuboost.devices import cpu_tiers, selection
from gpuboost.devices.cost import CostEstimate
from gpuboost.formulas.links import Link
from gpuboost.model.model import Model
from gpuboost.utils.device_arrays import get_array_device_id

_MAX_ROWS = 24
_MAX_MATRIX_ROWS = 8192
_NUMBER_TYPES = frozenset([float, int, bool, np.float64, np.float32, np.int64, np.int32, np.bool_])
_ZERO_COST = CostEstimate(0, 0.0)


class _SmallBatchRunner:
    """Checks a small array or a dict against a model's schema, and runs the compiled predictor."""

    def __init__(self, model: Model, link: Link) -> None:
        from gpuboost.backends.numba.predict_small_batch import SmallBatchPredictor

        schema = model.schema
        missing_sentinel = math.nan if schema.missing is None else schema.missing
        self.predict = SmallBatchPredictor(model, link, missing_sentinel)

        self._dtypes: list[np.dtype] = [np.dtype(np.float64)]
        # A float32 row holds the sentinel rounded, which a float64 column would not recognize.
        if schema.missing is None or schema.common_precision == "float32":
            self._dtypes.insert(0, np.dtype(np.float32))
        accepts_arrays = schema.common_precision and "category" not in schema.column_kinds
        self._row_shape = (len(schema.columns),) if accepts_arrays else None

        # Per column: its name, its category codes if it has any, and the types of value it takes.
        self._columns: list[tuple[str, dict | None, frozenset[type]]] = []
        for name, column in zip(schema.feature_names or (), schema.columns, strict=False):
            if column.is_float:
                self._columns.append((name, None, _NUMBER_TYPES))
            else:
                # The general path matches floats, and large integers, after rounding.
                inexact_types = {float, int} if column.has_large_levels else {float}
                level_types = frozenset(map(type, column.levels)) - inexact_types
                self._columns.append((name, column.level_to_code, level_types))

    def load_cached_loops(self, n_columns: int) -> bool:
        """Accept only the dtypes whose loop is cached, and return whether there is one."""
        for dtype in list(self._dtypes):
            try:
                with limit_compilation(0):
                    self.predict(np.empty((0, n_columns), dtype))
            except CompilationDeferred:
                self._dtypes.remove(dtype)
        if np.dtype(np.float64) not in self._dtypes:
            self._columns = []  # a dict is encoded as float64
        return bool(self._dtypes)

    def _encode_row(self, row: dict) -> np.ndarray | None:
        values = []
        for name, level_to_code, value_types in self._columns:
            value = row.get(name, row)  # the default is of no accepted type
            if value is None:
                values.append(math.nan)
            elif type(value) not in value_types:
                return None
            elif level_to_code is None:
                values.append(value)
            else:
                values.append(level_to_code.get(value, math.nan))
        return np.array([values], np.float64) if values else None

    def __call__(self, X: Any) -> np.ndarray | None:
        if type(X) is dict:
            X = self._encode_row(X)
        elif X.shape[1:] != self._row_shape or X.dtype not in self._dtypes or not X.flags.carray:
            return None
        return None if X is None else self.predict(X)


_predictor_cache: WeakKeyDictionary[Model, dict[Link, _SmallBatchRunner]] = WeakKeyDictionary()


def _create_runner(model: Model, link: Link, device: str | None) -> _SmallBatchRunner | None:
    """Return None if the model has no small-batch path, or if it would have to be compiled."""
    if "float16" in model.schema.column_kinds:
        return None
    if cpu_tiers.must_wait_for_compiler(device, _ZERO_COST):
        return _SmallBatchRunner(model, link) if cpu_tiers.is_numba_usable() else None
    if not cpu_tiers.can_load_loops():
        return None
    runner = _SmallBatchRunner(model, link)
    if runner.load_cached_loops(len(model.schema.columns)):
        return runner
    cpu_tiers.postpone_loading()
    return None


def _needs_no_conversion(schema: Schema, X: Any) -> bool:
    return (
        X.shape[1:] == (len(schema.columns),)
        and schema.common_precision in ("float32", "float64")
        and X.dtype == schema.common_precision
        and schema.missing is None
        and not schema.unordered_columns
    )


def _predict_matrix(backend: Backend, model: Model, X: Any, link: Link) -> Any:
    packed_forest = model.get_packed_forest(X.dtype)
    with backend.activate_context():
        return backend.predict(X, packed_forest, model.base_margins[:, None], link).T


def _predict_cupy_matrix(model: Model, X: Any, link: Link, device: str | None) -> Any:
    if not _needs_no_conversion(model.schema, X) or device in ("cpu", "numpy"):
        return None
    device_id = get_array_device_id(X)
    try:
        backend = selection.select_backend(device, 1, _ZERO_COST, device_id)
    except selection.NoGPUError:
        return None
    return _predict_matrix(backend, model, X, link) if backend.name == f"cuda:{device_id}" else None


def _predict_host_matrix(
    model: Model, X: np.ndarray, link: Link, device: str | None, n_jobs: int | None
) -> np.ndarray | None:
    if not (len(X) and X.flags.aligned and _needs_no_conversion(model.schema, X)):
        return None
    cost = CostEstimate.estimate_prediction(len(X), len(model.forest.tree_sizes))
    backend = selection.select_backend(device, n_jobs, cost)
    return _predict_matrix(backend, model, X, link) if backend.is_host else None


def predict_fast_path(
    model: Model, X: Any, link: Link, device: str | None, n_jobs: int | None
) -> np.ndarray | None:
    """The margins (n_rows, n_outputs) through ``link``, or None if no fast path applies."""
    is_array = type(X) is np.ndarray
    if is_array:
        if X.ndim != 2 or len(X) > _MAX_MATRIX_ROWS:
            return None
    elif type(X) is not dict:
        is_cupy = type(X) is getattr(sys.modules.get("cupy"), "ndarray", None)
        return _predict_cupy_matrix(model, X, link, device) if is_cupy else None
    if device not in (None, "auto", "cpu"):
        return None
    if is_array and len(X) > _MAX_ROWS:
        return _predict_host_matrix(model, X, link, device, n_jobs)
    runners = _predictor_cache.get(model)
    if runners is None or link not in runners:
        runner = _create_runner(model, link, device)
        if runner is None:
            return _predict_host_matrix(model, X, link, device, n_jobs) if is_array else None
        runners = _predictor_cache.setdefault(model, {})
        runners[link] = runner
    return runners[link](X)
