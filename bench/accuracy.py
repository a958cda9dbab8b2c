"""Compare test loss and CPU time on real data sets, with every library at its defaults."""

import importlib
import json
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from bench.data import (
    MIN_COMPARABLE_LOSS,
    TrainTestSplit,
    generate_dense_split,
    list_dataset_paths,
    load_first_split,
)
from bench.markdown import print_header, print_row
from bench.measure import describe_machine
from bench.public_tables import load_public_splits

_BASELINES = ("xgboost", "lightgbm", "catboost")
_ESTIMATOR_CLASS_PREFIXES = {
    "gpuboost": "GPUBoost",
    "xgboost": "XGB",
    "lightgbm": "LGBM",
    "catboost": "CatBoost",
}
_WARM_UP_ROW_COUNT = 300
_SYNTHETIC_COLUMN_COUNT = 28


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--data",
        type=Path,
        help="directory of Parquet files with a `target` column, in place of the public tables",
    )
    parser.add_argument("--only", default="", help="run the data sets whose name contains this")
    parser.add_argument(
        "--recorded", type=Path, help="JSON file of losses: {data set: {library: {loss: ...}}}"
    )
    parser.add_argument(
        "--untimed",
        nargs="*",
        default=[],
        help="data sets whose baseline losses are read from --recorded, or `all`",
    )
    parser.add_argument(
        "--rows", type=int, default=10**6, help="rows of a synthetic data set to time; 0 skips it"
    )


def _convert_categories_to_text(X: Any) -> Any:
    """Convert categorical columns to strings, because CatBoost rejects a missing category."""
    text_columns = {name: X[name].astype(str).fillna("") for name in X.select_dtypes("category")}
    return X.assign(**text_columns)


def _measure_default_fit(library: str, split: TrainTestSplit) -> tuple[float, float]:
    """Return the fit time in CPU seconds on one thread, and the test loss of ``library``."""
    params: dict[str, Any] = {"n_jobs": 1}
    if library == "catboost":
        params = {
            "cat_features": list(split.X.select_dtypes("category")),
            "thread_count": 1,
            "verbose": False,
            "allow_writing_files": False,
        }
        split = split.transform_features(_convert_categories_to_text)
    elif library == "lightgbm":
        params["verbose"] = -1
    class_suffix = "Classifier" if split.is_classification else "Regressor"
    class_name = _ESTIMATOR_CLASS_PREFIXES[library] + class_suffix
    model = getattr(importlib.import_module(library), class_name)(**params)
    if library == "gpuboost":
        model.set_params(device="cpu", verbosity=0)
        # A warm-up fit excludes JIT compilation from the time.
        model.fit(split.X[:_WARM_UP_ROW_COUNT], split.y[:_WARM_UP_ROW_COUNT])
    start_time = time.process_time()
    model.fit(split.X, split.y)
    seconds = time.process_time() - start_time
    return seconds, split.compute_test_loss(model)


def _format_loss(loss: float) -> str:
    return f"{loss:.5g}" if loss > 1 else f"{loss:.4f}"


def _load_splits(data_directory: Path | None) -> Iterator[tuple[str, TrainTestSplit]]:
    if data_directory is None:
        return load_public_splits()
    return ((path.stem, load_first_split(path)) for path in list_dataset_paths(data_directory))


def _compare_on_real_data(options: Namespace) -> None:
    """Print one row per data set, then the geometric means of the ratios to CatBoost."""
    recorded_results = json.loads(options.recorded.read_text()) if options.recorded else {}
    print_header(
        "data set",
        "shape",
        "gpuboost loss",
        "XGBoost",
        "LightGBM",
        "CatBoost",
        "ratio to CatBoost",
        "ratio to best",
        "gpuboost s",
        "CatBoost s",
    )
    loss_ratios = []
    time_ratios = []
    for name, split in _load_splits(options.data):
        if options.only not in name:
            continue
        seconds, loss = _measure_default_fit("gpuboost", split)

        baseline_seconds = {}
        baseline_losses = {}
        for library in _BASELINES:
            if name in options.untimed or "all" in options.untimed:
                baseline_losses[library] = recorded_results[name][library]["loss"]
            else:
                fit_result = _measure_default_fit(library, split)
                baseline_seconds[library], baseline_losses[library] = fit_result

        row = [
            name,
            "{:,} x {}".format(*split.X.shape),
            _format_loss(loss),
            *map(_format_loss, baseline_losses.values()),
        ]
        if baseline_losses["catboost"] > MIN_COMPARABLE_LOSS:
            loss_ratios.append(loss / baseline_losses["catboost"])
            row += [f"{loss_ratios[-1]:.3f}", f"{loss / min(baseline_losses.values()):.3f}"]
        else:
            row += ["-", "-"]
        row.append(f"{seconds:.1f}")
        if baseline_seconds:
            time_ratios.append(seconds / baseline_seconds["catboost"])
            row.append(f"{baseline_seconds['catboost']:.1f}")
        else:
            row.append("-")
        print_row(*row)

    loss_summary = f"{geometric_mean(loss_ratios or [1]):.3f}"
    time_summary = f"{geometric_mean(time_ratios):.2f} of CatBoost's" if time_ratios else "-"
    print_row("geometric mean", "", "", "", "", "", loss_summary, "", time_summary, "")


def _compare_on_synthetic_data(n_rows: int) -> None:
    split = generate_dense_split(n_rows, _SYNTHETIC_COLUMN_COUNT)
    seconds, loss = _measure_default_fit("gpuboost", split)
    xgboost_seconds, xgboost_loss = _measure_default_fit("xgboost", split)
    print(
        f"\n{n_rows:,} x {_SYNTHETIC_COLUMN_COUNT}: {seconds:.1f} s, "
        f"{seconds / xgboost_seconds:.1f}x the time of XGBoost's 100 rounds; "
        f"loss {loss:.4f} against {xgboost_loss:.4f}"
    )


def run_benchmark(options: Namespace) -> None:
    print(describe_machine(n_threads=1), end="\n\n")
    _compare_on_real_data(options)
    if options.rows:
        _compare_on_synthetic_data(options.rows)
