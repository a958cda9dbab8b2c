"""Measure one library on one case: fit time, test loss, GPU memory, prediction and SHAP time."""

import gc
import importlib
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from sklearn.metrics import log_loss, ndcg_score, root_mean_squared_error

from bench.gpu_cases import Case
from bench.gpu_data import QUERY_SIZE, GeneratedData, generate_data
from bench.gpu_libraries import Library, load_library

_WARM_UP_ROW_COUNT = 20_000
_WARM_UP_ROUND_COUNT = 3
_LOSS_ROW_COUNT = 100_000
_FIT_BUDGET_SECONDS = 1.0
_PREDICT_BUDGET_SECONDS = 0.2
_MAX_REPETITION_COUNT = 3
_MEMORY_POLL_SECONDS = 0.002


def time_call(function: Callable[[], Any]) -> tuple[float, Any]:
    """Return the wall time of ``function`` in seconds, and its result."""
    start_time = time.perf_counter()
    result = function()
    return time.perf_counter() - start_time, result


def measure_min_seconds(function: Callable[[], Any], budget_seconds: float) -> float:
    """Return the minimum time of up to ``_MAX_REPETITION_COUNT`` calls of ``function``.

    No call after the first starts once ``budget_seconds`` have been spent.
    """
    durations = [time_call(function)[0]]
    while len(durations) < _MAX_REPETITION_COUNT and sum(durations) < budget_seconds:
        durations.append(time_call(function)[0])
    return min(durations)


@contextmanager
def _poll_free_memory() -> Iterator[list[int]]:
    """Yield a list to which a thread appends samples of the GPU's free bytes.

    The first sample is taken on entry. Memory in CuPy's pool counts as used.
    """
    cupy = importlib.import_module("cupy")
    gc.collect()
    cupy.get_default_memory_pool().free_all_blocks()
    samples = [cupy.cuda.runtime.memGetInfo()[0]]
    stop_event = threading.Event()

    def poll_memory() -> None:
        while not stop_event.wait(_MEMORY_POLL_SECONDS):
            samples.append(cupy.cuda.runtime.memGetInfo()[0])

    thread = threading.Thread(target=poll_memory)
    thread.start()
    try:
        yield samples
    finally:
        stop_event.set()
        thread.join()


def compute_loss(case: Case, labels: np.ndarray, predictions: np.ndarray) -> float:
    """Return the log loss, RMSE, mean pinball loss or 1 - NDCG@10, depending on the objective."""
    predictions = predictions.astype(np.float64)
    if case.spec.kind == "ranking":
        gains = np.exp2(labels).reshape(-1, QUERY_SIZE) - 1
        return 1 - float(ndcg_score(gains, predictions.reshape(gains.shape), k=10))
    if "quantile_alpha" in case.params:
        alphas = np.array(case.params["quantile_alpha"])
        residuals = labels[:, None] - predictions
        return float(np.maximum(alphas * residuals, (alphas - 1) * residuals).mean())
    if not case.spec.class_count:
        return float(root_mean_squared_error(labels, predictions))
    if predictions.ndim == 2:
        predictions /= predictions.sum(axis=1, keepdims=True)
    return float(log_loss(labels, predictions, labels=range(case.spec.class_count)))


def prepare_fit(library: Library, case: Case, data: GeneratedData) -> Callable[[], Any]:
    """Return the call to time. It returns a booster or, for cross-validation, the test loss."""
    if not case.fold_count:
        return partial(library.fit, case, data)
    fold_indices = np.arange(len(data.y)) % case.fold_count
    folds = [
        (np.flatnonzero(fold_indices != fold), np.flatnonzero(fold_indices == fold))
        for fold in range(case.fold_count)
    ]
    return partial(library.cross_validate, case, data, folds)


def prepare_inference(
    library: Library, case: Case, booster: Any, X: Any
) -> dict[str, Callable[[], Any]]:
    """Return the inference calls of ``case`` by name. They return after the GPU has finished."""
    if not library.can_predict_on_gpu():
        return {}
    calls: dict[str, Callable[[], Any]] = {"host_predict": partial(library.predict, booster, X)}
    if isinstance(X, np.ndarray):
        cupy = importlib.import_module("cupy")
        device_rows = cupy.array(X)

        def predict_on_device() -> None:
            library.predict(booster, device_rows)
            cupy.cuda.get_current_stream().synchronize()

        calls["device_predict"] = predict_on_device
    if case.has_shap_timing:
        calls["shap"] = partial(library.compute_shap, booster, X)
    return calls


def run_warm_up(library: Library, case: Case, data: GeneratedData) -> None:
    """Load and compile kernels by running every timed call on a few rows."""
    sample = data.take_rows(_WARM_UP_ROW_COUNT)
    short_case = case.limit_size(_WARM_UP_ROW_COUNT, _WARM_UP_ROUND_COUNT)
    booster = library.fit(short_case, sample)
    library.check_device(booster)
    if not case.fold_count:
        for call in prepare_inference(library, case, booster, sample.X_test).values():
            call()


def measure_case(case: Case, library_name: str) -> dict[str, Any]:
    """Return the measurements by name. The suffixes ``_s`` and ``_mb`` are seconds and MB."""
    warnings.filterwarnings("ignore", module="xgboost|falcata|lightgbm")
    library = load_library(library_name)
    skip_reason = library.get_skip_reason(case)
    if skip_reason:
        return {"skipped": skip_reason}
    data = generate_data(case.spec)
    run_warm_up(library, case, data)
    fit = prepare_fit(library, case, data)
    with _poll_free_memory() as free_bytes:
        first_seconds, fit_result = time_call(fit)
    fit_seconds = first_seconds
    if first_seconds < _FIT_BUDGET_SECONDS or library.min_fit_count > 1:
        repeat_seconds = measure_min_seconds(fit, _FIT_BUDGET_SECONDS - first_seconds)
        fit_seconds = min(first_seconds, repeat_seconds)
    result = {"fit_s": fit_seconds, "peak_mb": (free_bytes[0] - min(free_bytes)) / 1e6}
    if case.fold_count:
        return result | {"loss": fit_result}
    sample = data.take_rows(_LOSS_ROW_COUNT)
    result["loss"] = compute_loss(case, sample.y_test, library.predict(fit_result, sample.X_test))
    result["rounds"] = library.count_rounds(fit_result)
    for name, call in prepare_inference(library, case, fit_result, data.X_test).items():
        result[f"{name}_s"] = measure_min_seconds(call, _PREDICT_BUDGET_SECONDS)
    return result
