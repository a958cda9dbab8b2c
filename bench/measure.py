"""Measure wall time and peak host memory, and describe the machine that measured them."""

import contextlib
import multiprocessing
import platform
import re
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from bench import baselines
from bench.data import TrainTestSplit
from gpuboost.parameters.n_jobs import resolve_thread_count

_WARM_UP_ROW_COUNT = 2000
_PACKAGE_PREFIXES = ("xgboost", "falcata", "lightgbm", "catboost", "numba", "numpy", "cupy")


@dataclass(frozen=True)
class Measurement:
    """The times, test loss and memory of one estimator on one data set."""

    warm_up_seconds: float  # of a one-round fit and a prediction, including compilation
    fit_seconds: float
    predict_seconds: float
    test_loss: float
    peak_megabytes: float  # peak resident memory above its value before the fit; Linux only, or NaN


def measure_median_seconds(
    function: Callable[[], Any], max_repetitions: int = 1, budget_seconds: float = 15
) -> float:
    """Return the median time of up to ``max_repetitions`` calls of ``function``.

    No call starts after ``budget_seconds`` have been spent.
    """
    durations: list[float] = []
    while len(durations) < max_repetitions and sum(durations) < budget_seconds:
        start_time = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start_time)
    return statistics.median(durations)


def _read_status_megabytes(field: str) -> float:
    """Return a memory field of /proc/self/status, or NaN if that file cannot be read."""
    try:
        status = Path("/proc/self/status").read_text()
    except OSError:
        return float("nan")
    return int(re.findall(rf"{field}:\s*(\d+)", status)[0]) / 1e3


def _reset_peak_memory() -> None:
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")  # sets VmHWM to the current VmRSS


def _measure_in_current_process(
    name: str,
    load_split: Callable[[], TrainTestSplit],
    params: dict[str, Any],
    max_repetitions: int,
) -> Measurement:
    split = load_split()
    warm_up_params = params | {"n_estimators": 1}
    model = baselines.create_estimator(name, split.is_classification, **warm_up_params)

    def run_warm_up() -> None:
        model.fit(split.X[:_WARM_UP_ROW_COUNT], split.y[:_WARM_UP_ROW_COUNT])
        split.predict_test_rows(model)

    warm_up_seconds = measure_median_seconds(run_warm_up)
    model = baselines.create_estimator(name, split.is_classification, **params)
    _reset_peak_memory()
    initial_megabytes = _read_status_megabytes("VmRSS")
    fit_seconds = measure_median_seconds(lambda: model.fit(split.X, split.y), max_repetitions)
    peak_megabytes = _read_status_megabytes("VmHWM") - initial_megabytes
    predict_seconds = measure_median_seconds(
        lambda: split.predict_test_rows(model), max_repetitions
    )
    return Measurement(
        warm_up_seconds=warm_up_seconds,
        fit_seconds=fit_seconds,
        predict_seconds=predict_seconds,
        test_loss=split.compute_test_loss(model),
        peak_megabytes=peak_megabytes,
    )


def measure_estimator(
    name: str,
    load_split: Callable[[], TrainTestSplit],
    params: dict[str, Any],
    max_repetitions: int,
) -> Measurement:
    """Measure the estimator ``name`` in a new process, which isolates its memory and warm-up.

    ``load_split`` runs in that process, so it must be picklable.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        future = pool.submit(_measure_in_current_process, name, load_split, params, max_repetitions)
        return future.result()


def describe_machine(n_threads: int | None = None) -> str:
    """Return one line with the CPU model, the thread count and the versions of the libraries."""
    processor = platform.processor()
    with contextlib.suppress(OSError, IndexError):
        processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    packages = {f"{package.name} {package.version}" for package in metadata.distributions()}
    versions = sorted(package for package in packages if package.startswith(_PACKAGE_PREFIXES))
    return f"{processor}, {resolve_thread_count(n_threads)} threads; {', '.join(versions)}"
