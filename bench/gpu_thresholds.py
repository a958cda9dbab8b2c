"""Time small workloads on "cuda" and on "cpu", to find where ``device="auto"`` should switch."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from bench.gpu_cases import Case, make_params
from bench.gpu_comparison import measure_min_seconds
from bench.gpu_data import DataSpec, generate_data
from bench.gpu_libraries import load_library

COLUMN_COUNTS = 10, 100
DEPTHS = 3, 6, 10
_FIT_ROW_COUNTS = 300, 3000, 30_000, 300_000
_INFERENCE_ROW_COUNTS = 1, 30, 300, 3000, 30_000, 300_000
_MODEL_ROW_COUNT = 30_000
_ROUND_COUNT = 100
_BUDGET_SECONDS = 0.1


def _compare_devices(
    prepare_call: Callable[[str, int], Callable[[], Any]], row_counts: Iterable[int]
) -> dict[str, list[float]]:
    """Return [cuda, cpu] milliseconds by row count for ``prepare_call(device, row_count)``.

    Stops once the CPU takes longer than both ``_BUDGET_SECONDS`` and 3 times the GPU's time.
    """
    timings: dict[str, list[float]] = {}
    for row_count in row_counts:
        seconds = {}
        for device in ("cuda", "cpu"):
            call = prepare_call(device, row_count)
            if not timings:
                call()  # a warm-up call excludes compilation from the time
            seconds[device] = measure_min_seconds(call, _BUDGET_SECONDS)
        timings[str(row_count)] = [1e3 * seconds["cuda"], 1e3 * seconds["cpu"]]
        if seconds["cpu"] > max(_BUDGET_SECONDS, 3 * seconds["cuda"]):
            break
    return timings


def measure_thresholds(
    column_count: int, max_depth: int, max_row_count: int, max_round_count: int
) -> dict[str, Any]:
    """Time fits of 10 and 100 rounds, and inference from host rows with a 100-round model."""
    spec = DataSpec(max(_FIT_ROW_COUNTS), column_count)
    case = Case("", spec, _ROUND_COUNT, make_params(max_depth))
    case = case.limit_size(max_row_count, max_round_count)
    data = generate_data(case.spec)
    libraries = {device: load_library("gpuboost", device) for device in ("cuda", "cpu")}

    def prepare_fit(round_count: int, device: str, row_count: int) -> Callable[[], Any]:
        limited_case = case.limit_size(row_count, round_count)
        return partial(libraries[device].fit, limited_case, data.take_rows(row_count))

    boosters = {
        device: prepare_fit(_ROUND_COUNT, device, _MODEL_ROW_COUNT)() for device in libraries
    }

    def prepare_predict(device: str, row_count: int) -> Callable[[], Any]:
        return partial(libraries[device].predict, boosters[device], data.X[:row_count])

    def prepare_shap(device: str, row_count: int) -> Callable[[], Any]:
        return partial(libraries[device].compute_shap, boosters[device], data.X[:row_count])

    fit_row_counts = [count for count in _FIT_ROW_COUNTS if count <= max_row_count]
    inference_row_counts = [count for count in _INFERENCE_ROW_COUNTS if count <= max_row_count]
    result: dict[str, Any] = {"nodes": len(boosters["cuda"].model.forest.left)}
    for round_count in sorted({min(count, max_round_count) for count in (10, _ROUND_COUNT)}):
        timings = _compare_devices(partial(prepare_fit, round_count), fit_row_counts)
        result[f"fit{round_count}_ms"] = timings
    result["predict_ms"] = _compare_devices(prepare_predict, inference_row_counts)
    result["shap_ms"] = _compare_devices(prepare_shap, inference_row_counts)
    return result
