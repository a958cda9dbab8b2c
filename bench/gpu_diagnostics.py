"""Measurements of gpuboost alone: kernel profiles, counts, startup time and model identity."""

import os
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from bench import gpu_counts
from bench.gpu_cases import Case
from bench.gpu_comparison import measure_min_seconds, prepare_fit, prepare_inference, run_warm_up
from bench.gpu_data import generate_data
from bench.gpu_libraries import load_library
from bench.measure import describe_machine
from gpuboost.devices import selection

_MAX_IDENTITY_VALUE_COUNT = 60_000_000  # enough for every thread block to iterate more than once
_MIN_REPORTED_FRACTION = 0.002
_STARTUP_TIMEOUT_SECONDS = 80
_STARTUP_SCRIPT = """
import time, numpy, gpuboost
X = numpy.random.default_rng(0).normal(size=(2000, 28)).astype("f4")
start_time = time.perf_counter()
gpuboost.GPUBoostClassifier(n_estimators=3, device="cuda").fit(X, X[:, 0] > 0).predict(X)
print(time.perf_counter() - start_time)
"""


def _get_backend() -> Any:
    return selection.select_backend("cuda", None)


def describe_hardware() -> dict[str, str]:
    return {"gpu": _get_backend().device_description, "host": describe_machine()}


def check_identity(case: Case) -> dict[str, bool]:
    """Check that three rounds on "cuda" and on "cpu" give the same model and predictions."""
    case = case.limit_size(_MAX_IDENTITY_VALUE_COUNT // case.spec.column_count, 3)
    data = generate_data(case.spec)
    outputs = []
    for device in ("cuda", "cpu"):
        library = load_library("gpuboost", device)
        fit_result = prepare_fit(library, case, data)()
        if case.fold_count:
            outputs.append([fit_result])
            continue
        output = [fit_result.save_raw(), library.predict(fit_result, data.X_test).tobytes()]
        if case.has_shap_timing:
            output.append(library.compute_shap(fit_result, data.X_test[:1000]).tobytes())
        outputs.append(output)
    return {"identical": outputs[0] == outputs[1]}


def _profile_kernels(function: Callable[[], Any]) -> Counter[str]:
    """Run ``function``, and return the total milliseconds of each kernel."""
    backend = _get_backend()
    with backend.activate_context(), backend.profile_kernels() as milliseconds:
        function()
    return milliseconds


def _rank_kernels(milliseconds: Mapping[str, float]) -> dict[str, float]:
    """Return the total, then the kernels above ``_MIN_REPORTED_FRACTION`` of it, slowest first."""
    total = sum(milliseconds.values())
    ranked_milliseconds = {"total": total}
    for name in sorted(milliseconds, key=milliseconds.__getitem__, reverse=True):
        if milliseconds[name] < _MIN_REPORTED_FRACTION * total:
            break
        ranked_milliseconds[name] = milliseconds[name]
    return ranked_milliseconds


def profile_case(case: Case) -> dict[str, Any]:
    """Return the wall time and kernel times of setup, of one round and of inference.

    The difference between the full fit and a one-round fit separates setup from rounds. Wall times
    come from fits without the profiler, because it disables CUDA graphs.
    """
    library = load_library("gpuboost")
    data = generate_data(case.spec)
    run_warm_up(library, case, data)
    fit = prepare_fit(library, case, data)
    fit_result = fit()
    fit_seconds = measure_min_seconds(fit, budget_seconds=1.0)
    fit_kernels = _profile_kernels(fit)
    result: dict[str, Any] = {"fit_s": fit_seconds}
    if case.round_count is None or case.round_count == 1:
        result["fit_kernels_ms"] = _rank_kernels(fit_kernels)
    else:
        short_fit = prepare_fit(library, replace(case, round_count=1), data)
        short_seconds = measure_min_seconds(short_fit, budget_seconds=1.0)
        short_kernels = _profile_kernels(short_fit)
        extra_round_count = case.round_count - 1
        round_seconds = (fit_seconds - short_seconds) / extra_round_count
        round_kernels = {
            name: (total - short_kernels[name]) / extra_round_count
            for name, total in fit_kernels.items()
        }
        setup_kernels = {name: short_kernels[name] - round_kernels[name] for name in round_kernels}
        result["setup_ms"] = 1e3 * (short_seconds - round_seconds)
        result["round_ms"] = 1e3 * round_seconds
        result["setup_kernels_ms"] = _rank_kernels(setup_kernels)
        result["round_kernels_ms"] = _rank_kernels(round_kernels)
    if not case.fold_count:
        for name, call in prepare_inference(library, case, fit_result, data.X_test).items():
            if name != "device_predict":  # it launches the same kernels as "host_predict"
                result[f"{name}_kernels_ms"] = _rank_kernels(_profile_kernels(call))
    return result


def count_round_operations(case: Case) -> dict[str, Any]:
    """Return the host operations per round of ``case``, on at most 5,000 rows."""
    if case.round_count is None:
        return {"skipped": "the round count is not fixed"}
    case = case.limit_size(5000, case.round_count)
    library = load_library("gpuboost")
    data = generate_data(case.spec)

    def fit_rounds(round_count: int) -> Any:
        return prepare_fit(library, replace(case, round_count=round_count), data)()

    return gpu_counts.count_operations_per_round(_get_backend(), fit_rounds)


def inspect_machine_code() -> dict[str, Any]:
    """Return the machine code statistics for the architecture of the current GPU."""
    architecture = _get_backend().device_description.split(", ")[1]
    return gpu_counts.compute_machine_code_statistics(architecture)


def measure_startup() -> dict[str, float]:
    """Time the first fit and prediction of a new process, with cold and then warm caches."""
    with tempfile.TemporaryDirectory() as cache_directory:
        variables = "CUPY_CACHE_DIR", "GPUBOOST_CACHE_DIR", "CUDA_CACHE_PATH"
        environment = os.environ | dict.fromkeys(variables, cache_directory)
        command = [sys.executable, "-c", _STARTUP_SCRIPT]
        return {
            name: float(
                subprocess.check_output(command, env=environment, timeout=_STARTUP_TIMEOUT_SECONDS)
            )
            for name in ("cold_s", "cached_s")
        }
