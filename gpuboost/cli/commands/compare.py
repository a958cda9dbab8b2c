"""``gpuboost compare``: time each backend and XGBoost, and check that the backends agree."""

import hashlib
import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from gpuboost.cli.commands.info import probe_backends
from gpuboost.cli.evaluation import compute_metrics, encode_labels, predict_margins
from gpuboost.cli.labeled_data import LabeledData
from gpuboost.cli.messages import format_count, print_diagnostic, print_field, print_table
from gpuboost.cli.options import ColumnRoles, FileOptions
from gpuboost.cli.tasks import TrainingProblem, load_training_problem
from gpuboost.devices.selection import select_backend
from gpuboost.estimators.base import Estimator
from gpuboost.parameters.model_params import ModelParams

_Result = TypeVar("_Result")


class _BenchmarkResult(NamedTuple):
    """The measurements for one library on one device."""

    name: str
    fit_seconds: float
    predict_seconds: float
    metrics: dict[str, float]  # the first entry is the objective's default metric
    model_digest: str  # a prefix of the model's SHA-256; empty for XGBoost


def _time_call(function: Callable[[], _Result]) -> tuple[_Result, float]:
    """Return the result of ``function()`` and the elapsed time in seconds."""
    start_time = time.perf_counter()
    result = function()
    return result, time.perf_counter() - start_time


def _benchmark_gpuboost(
    problem: TrainingProblem, train_data: LabeledData, eval_data: LabeledData, device: str
) -> tuple[Estimator, _BenchmarkResult]:
    if device != "numpy":  # a warm-up run, so that the timings exclude compilation
        warmup_estimator = problem.fit_estimator(train_data, device=device, n_estimators=2)
        predict_margins(warmup_estimator.get_booster(), eval_data)
    estimator, fit_seconds = _time_call(partial(problem.fit_estimator, train_data, device=device))
    booster = estimator.get_booster()
    margins, predict_seconds = _time_call(partial(predict_margins, booster, eval_data))
    metrics = compute_metrics(booster.model, eval_data, margins)
    model_digest = hashlib.sha256(booster.save_raw()).hexdigest()[:16]
    result = _BenchmarkResult(
        f"gpuboost {device}", fit_seconds, predict_seconds, metrics, model_digest
    )
    return estimator, result


def _build_xgboost_params(estimator: Estimator, device: str) -> dict[str, Any]:
    """Return the parameters for ``xgboost.train`` that correspond to the fitted ``estimator``."""
    if getattr(estimator, "class_weight", None) or estimator.early_stopping_rounds:
        raise ValueError(
            "its workload would not be equivalent with --class-weight or --early-stopping-rounds"
        )
    model = estimator.get_booster().model
    objective = model.params.objective
    params = estimator.get_xgb_params() | {"device": device, "objective": objective}
    params["num_class"] = len(model.base_margins) if "multi:" in objective else 0
    if isinstance(params.get("monotone_constraints"), list):
        params["monotone_constraints"] = tuple(params["monotone_constraints"])
    return params


def _benchmark_xgboost(
    estimator: Estimator, train_data: LabeledData, eval_data: LabeledData, device: str
) -> _BenchmarkResult:
    """Run XGBoost with the parameters, round count and feature encoding of ``estimator``.

    The timings include feature encoding, as gpuboost's do.
    """
    import xgboost

    model = estimator.get_booster().model
    params = _build_xgboost_params(estimator, device)
    feature_types = ["c" if kind == "category" else "q" for kind in model.schema.column_kinds]
    has_constraints = any(name.endswith("_constraints") for name in params)
    feature_names = model.schema.display_names if has_constraints else None

    def train_booster(n_rounds: int) -> Any:
        labels = encode_labels(model, train_data)
        dataset = train_data.to_dataset(labels, train_data.load_features())
        dataset = dataset.sort_by_group(drop_zero_weights=True)
        label_info = dataset.build_label_info(has_interval_labels=False)
        weights = label_info.weights
        if weights is not None and label_info.group_offsets is not None:
            weights = weights[label_info.group_offsets[:-1]]  # XGBoost takes one weight per query
        dmatrix = xgboost.QuantileDMatrix(
            dataset.build_matrix(model.schema, "cpu"),
            dataset.label,
            weight=weights,
            qid=dataset.group_ids,
            feature_names=feature_names,
            feature_types=feature_types,
            enable_categorical=True,
            max_bin=model.params.max_bin,
            nthread=estimator.n_jobs,
        )
        return xgboost.train(params, dmatrix, n_rounds)

    def predict_eval_margins(xgboost_booster: Any) -> Any:
        dataset = eval_data.to_dataset(encode_labels(model, eval_data), eval_data.load_features())
        matrix = dataset.build_matrix(model.schema, "cpu")
        margins = xgboost_booster.inplace_predict(matrix, predict_type="margin")
        return margins.reshape(len(eval_data), -1)

    train_booster(n_rounds=1)  # warm-up
    xgboost_booster, fit_seconds = _time_call(partial(train_booster, model.n_rounds))
    margins, predict_seconds = _time_call(partial(predict_eval_margins, xgboost_booster))
    metrics = compute_metrics(model, eval_data, margins.astype(float))
    return _BenchmarkResult(f"xgboost {device}", fit_seconds, predict_seconds, metrics, "")


def _resolve_devices(requested_devices: str | None) -> list[str]:
    """Return the backend names for a comma-separated device list; by default, all usable ones."""
    backends = probe_backends()
    if requested_devices:
        devices = requested_devices.split(",")
    else:
        devices = [device for device, backend in backends.items() if not isinstance(backend, str)]
    return [select_backend(device, None).name for device in devices]


def _print_results(results: list[_BenchmarkResult]) -> None:
    metric_name = next(iter(results[0].metrics))
    rows = [["", "fit (s)", "predict (s)", metric_name, "model's SHA-256"]]
    for result in results:
        rows.append(
            [
                result.name,
                f"{result.fit_seconds:.3f}",
                f"{result.predict_seconds:.3f}",
                f"{result.metrics[metric_name]:.5g}",
                result.model_digest,
            ]
        )
    print_table(rows)


def run_compare(
    input_path: Path,
    file_options: FileOptions,
    column_roles: ColumnRoles,
    params: dict[str, Any],
    *,
    requested_devices: str | None,
    holdout_fraction: float,
) -> None:
    """Print the benchmark table. Raises ``RuntimeError`` if the backends' models differ."""
    devices = _resolve_devices(requested_devices)
    params = {"n_estimators": ModelParams.n_estimators} | params
    problem = load_training_problem(input_path, file_options, column_roles, params)
    train_data, eval_data = problem.split_holdout(holdout_fraction)
    if eval_data is None:
        eval_data = train_data
        eval_description = "the same"
    else:
        eval_description = f"{format_count(len(eval_data), 'row')} held out"
    n_rounds = problem.params["n_estimators"]
    print_field(
        "job", f"{n_rounds} rounds on {len(train_data):,} rows, scored on {eval_description}"
    )

    results = []
    for device in devices:
        print_field("timing", f"gpuboost {device}")
        estimator, result = _benchmark_gpuboost(problem, train_data, eval_data, device)
        results.append(result)
    model_digests = {result.model_digest for result in results}

    xgboost_devices = dict.fromkeys(device.replace("numpy", "cpu") for device in devices)
    for device in xgboost_devices:
        try:
            if not find_spec("xgboost"):
                raise ValueError("it is not installed")
            print_field("timing", f"xgboost {device}")
            results.append(_benchmark_xgboost(estimator, train_data, eval_data, device))
        except (ValueError, TypeError) as error:
            print_diagnostic(f"skipped XGBoost: {str(error).splitlines()[0]}")

    _print_results(results)
    if len(model_digests) > 1:
        raise RuntimeError("The backends' models differ, which is a bug in gpuboost")
    if len(devices) > 1:
        print_field("models", f"identical on {', '.join(devices)}")
