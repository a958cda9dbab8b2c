"""Format the results of the GPU benchmark: progress lines and the Markdown table."""

from statistics import geometric_mean
from typing import Any

from bench.gpu_cases import CASES
from bench.markdown import format_header, format_row

CaseResults = dict[str, dict[str, Any]]  # of one case, by library

_BASELINE_TITLES = {"xgboost": "XGBoost", "falcata": "Falcata", "lightgbm": "LightGBM"}
_INFERENCE_TITLES = {"host_predict_s": "Host predict ms", "device_predict_s": "Device predict ms"}


def format_value(value: Any) -> str:
    """Format a nested result on one line, with three significant digits."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} {format_value(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "/".join(map(format_value, value))
    if isinstance(value, float):
        return f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return str(value)


def _compute_speedup(results: CaseResults, baseline: str, key: str) -> float | None:
    if any(key not in results.get(library, {}) for library in ("gpuboost", baseline)):
        return None
    return results[baseline][key] / results["gpuboost"][key]


def _format_time(results: CaseResults, library: str, key: str, scale: float = 1.0) -> str:
    result = results.get(library, {})
    if key not in result:
        return "failed" if "failed" in result else "-"
    return format_value(scale * result[key])


def _append_speedup(text: str, speedup: float | None) -> str:
    return text if speedup is None else f"{text} ({speedup:.1f}x)"


def _format_inference(results: CaseResults, key: str) -> str:
    text = _format_time(results, "gpuboost", key, 1e3)
    return _append_speedup(text, _compute_speedup(results, "xgboost", key))


def _join_values(results: CaseResults, libraries: list[str], key: str, format_spec: str) -> str:
    values = [results.get(library, {}).get(key) for library in libraries]
    return " / ".join("-" if value is None else format(value, format_spec) for value in values)


def _format_summary(
    results_by_case: dict[str, CaseResults], columns: list[tuple[str, str]]
) -> list[str]:
    """Return the rows of mean and minimum speedup for the (baseline, key) ``columns``.

    Cases at default parameters are excluded, because the libraries do different work in them.
    """
    comparable_results = [
        results for name, results in results_by_case.items() if CASES[name].round_count is not None
    ]
    means = ["Geometric mean", ""]
    minima = ["Minimum", ""]
    for baseline, key in columns:
        all_speedups = [_compute_speedup(results, baseline, key) for results in comparable_results]
        speedups = [speedup for speedup in all_speedups if speedup is not None]
        means.append(f"{geometric_mean(speedups):.2f}x of {len(speedups)}" if speedups else "-")
        minima.append(f"{min(speedups):.2f}x" if speedups else "-")
    return [format_row([*row, "", ""]) for row in (means, minima)]


def format_table(results_by_case: dict[str, CaseResults], libraries: list[str]) -> str:
    """Return the Markdown table of the compare section, followed by its footnotes."""
    baselines = [library for library in libraries if library != "gpuboost"]
    libraries = ["gpuboost", *baselines]
    header = ["Case", "Fit s", *(f"{_BASELINE_TITLES[baseline]} s" for baseline in baselines)]
    header += [*_INFERENCE_TITLES.values(), "Test loss", "Peak GPU MB"]
    lines = [format_header(header)]
    footnotes = [
        "gpuboost's speedup is in parentheses; for predictions, it is relative to XGBoost.",
        f"Loss and memory are in the order {', '.join(libraries)}.",
    ]
    for name, results in results_by_case.items():
        row = [f"`{name}` {CASES[name].description}", _format_time(results, "gpuboost", "fit_s")]
        for baseline in baselines:
            speedup = _compute_speedup(results, baseline, "fit_s")
            row.append(_append_speedup(_format_time(results, baseline, "fit_s"), speedup))
        row += [_format_inference(results, key) for key in _INFERENCE_TITLES]
        row.append(_join_values(results, libraries, "loss", ".4f"))
        row.append(_join_values(results, libraries, "peak_mb", ".0f"))
        lines.append(format_row(row))
        if CASES[name].has_shap_timing:
            footnotes.append(
                f"SHAP values in `{name}`, in ms: {_format_inference(results, 'shap_s')}."
            )
        if CASES[name].round_count is None:
            footnotes.append(f"The last two rows omit `{name}`, where the libraries' work differs.")
    columns = [(baseline, "fit_s") for baseline in baselines]
    columns += [("xgboost", key) for key in _INFERENCE_TITLES]
    lines += _format_summary(results_by_case, columns)
    return "\n".join([*lines, "", *footnotes])
