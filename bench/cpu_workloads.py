"""CPU workloads other than dense fits: prediction, text, sparse input, scaling and startup.

A workload is a function of ``row_scale``, a multiplier of its row counts, and ``n_jobs``. It yields
table rows, whose descriptions give the unscaled sizes.
"""

import statistics
import tempfile
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from bench import baselines
from bench.data import TrainTestSplit, generate_dense_split, generate_sparse_split
from bench.markdown import ResultRow
from bench.measure import Measurement, measure_estimator, measure_median_seconds
from bench.startup import measure_startup

_CALLS_PER_LATENCY_SAMPLE = 50


class PredictionCase(NamedTuple):
    """The shape of a batch to predict, and the model that predicts it."""

    n_rows: int
    n_columns: int
    n_classes: int  # 0 for regression
    max_depth: int


_PREDICTION_CASES = (
    PredictionCase(n_rows=1_000_000, n_columns=28, n_classes=2, max_depth=6),
    PredictionCase(n_rows=1_000_000, n_columns=28, n_classes=2, max_depth=8),
    PredictionCase(n_rows=1_000_000, n_columns=28, n_classes=2, max_depth=10),
    PredictionCase(n_rows=1000, n_columns=28, n_classes=2, max_depth=6),
    PredictionCase(n_rows=100_000, n_columns=200, n_classes=0, max_depth=6),
    PredictionCase(n_rows=100_000, n_columns=16, n_classes=7, max_depth=6),
)


def _format_time_row(description: str, seconds: float, xgboost_seconds: float) -> ResultRow:
    time_text = f"{seconds * 1e6:.1f} us" if seconds < 1e-3 else f"{seconds:.3f} s"
    return ResultRow(description, time_text, f"{xgboost_seconds / seconds:.1f}x XGBoost")


def _format_memory_row(measurement: Measurement, xgboost_measurement: Measurement) -> ResultRow:
    return ResultRow(
        "peak memory of that fit",
        f"{measurement.peak_megabytes:.0f} MB",
        f"XGBoost {xgboost_measurement.peak_megabytes:.0f} MB",
    )


def _measure_after_warm_up(function: Callable[..., Any], *arguments: Any) -> float:
    """Return the median seconds of ``function(*arguments)``, after untimed warm-up calls."""
    call = partial(function, *arguments)
    call()  # may trigger JIT compilation
    measure_median_seconds(call, max_repetitions=30, budget_seconds=0.1)
    return measure_median_seconds(call, max_repetitions=7, budget_seconds=2)


def _measure_latency(function: Callable[..., Any], *arguments: Any) -> float:
    """Return the median seconds of a call that is too short to be timed individually."""
    call = partial(function, *arguments)
    call()  # may trigger JIT compilation
    sample_seconds = timeit.repeat(call, number=_CALLS_PER_LATENCY_SAMPLE, repeat=9)
    return statistics.median(sample_seconds) / _CALLS_PER_LATENCY_SAMPLE


def _fit_model(name: str, split: TrainTestSplit, n_jobs: int, max_depth: int = 6) -> Any:
    model = baselines.create_estimator(
        name, split.is_classification, n_estimators=100, max_depth=max_depth, n_jobs=n_jobs
    )
    return model.fit(split.X, split.y)


def _generate_text_frames(n_rows: int) -> tuple[Any, Any, np.ndarray]:
    """Return a 22-column frame with 8 text columns, its categorical equivalent, and labels."""
    import pandas as pd

    split = generate_dense_split(n_rows, 22)
    text_frame = pd.DataFrame(split.X, columns=[f"x{index}" for index in range(22)])
    text_columns = text_frame.columns[:8]
    for column_index, name in enumerate(text_columns):
        n_categories = 5 + 6 * column_index
        categories = np.array([f"level {code}" for code in range(n_categories)])
        codes = np.clip((split.X[:, column_index] + 2) * n_categories / 4, 0, n_categories - 1)
        text_frame[name] = categories[codes.astype(int)]
    categorical_frame = text_frame.astype(dict.fromkeys(text_columns, "category"))
    return text_frame, categorical_frame, split.y


def measure_batch_prediction(row_scale: float, n_jobs: int) -> Iterator[ResultRow]:
    for case in _PREDICTION_CASES:
        split = generate_dense_split(int(50_000 * row_scale), case.n_columns, case.n_classes)
        X = generate_dense_split(max(int(case.n_rows * row_scale), 200), case.n_columns, seed=1).X
        booster = _fit_model("gpuboost cpu", split, n_jobs, case.max_depth).get_booster()
        xgboost_booster = _fit_model("xgboost cpu", split, n_jobs, case.max_depth).get_booster()
        description = f"predict {case.n_rows:,} x {case.n_columns}, depth {case.max_depth}"
        if case.n_classes > 2:
            description += f", {case.n_classes} classes"
        seconds = _measure_after_warm_up(booster.inplace_predict, X)
        xgboost_seconds = _measure_after_warm_up(xgboost_booster.inplace_predict, X)
        row = _format_time_row(description, seconds, xgboost_seconds)
        if baselines.is_installed("catboost"):
            catboost_model = _fit_model("catboost cpu", split, n_jobs, case.max_depth)
            catboost_seconds = _measure_after_warm_up(catboost_model.predict, X, "RawFormulaVal")
            comparison = f"{row.comparison}, {catboost_seconds / seconds:.1f}x CatBoost"
            row = row._replace(comparison=comparison)
        yield row


def _measure_first_calls(load_model: Callable[[], Any], X: np.ndarray) -> float:
    """Return the mean seconds of a loaded model's first three calls, as a median over loads."""
    boosters = (load_model() for _ in range(9))
    return statistics.median(
        timeit.timeit(partial(booster.inplace_predict, X), number=3) / 3 for booster in boosters
    )


def measure_first_batches(row_scale: float, n_jobs: int) -> Iterator[ResultRow]:
    import xgboost

    import gpuboost

    split = generate_dense_split(int(50_000 * row_scale), 28)
    X = generate_dense_split(max(int(120_000 * row_scale), 1000), 28, seed=1).X
    for n_trees, max_depth, batch_sizes in ((100, 6, (10, 100, 300, 1000)), (34, 8, (120_000,))):
        params = {"objective": "binary:logistic", "max_depth": max_depth}
        load_functions = []
        for library in (gpuboost, xgboost):
            settings = {"device": "cpu", "nthread": n_jobs}
            booster = library.train(params | settings, library.DMatrix(split.X, split.y), n_trees)
            load_functions.append(partial(library.Booster, settings, model_file=booster.save_raw()))
        for n_rows in batch_sizes:
            yield _format_time_row(
                f"first batches of {n_rows:,} x 28, {n_trees} trees of depth {max_depth}",
                *(_measure_first_calls(load_model, X[:n_rows]) for load_model in load_functions),
            )


def measure_vector_leaf_prediction(row_scale: float, n_jobs: int) -> Iterator[ResultRow]:
    """Both libraries predict with the same model, which gpuboost trains and exports."""
    import xgboost

    import gpuboost

    X = generate_dense_split(max(int(100_000 * row_scale), 2000), 28).X
    params = {"multi_strategy": "multi_output_tree", "device": "cpu", "n_jobs": n_jobs}
    for n_outputs in (3, 10, 100):
        targets = np.sin(X[:20_000] @ np.random.default_rng(0).normal(0, 0.25, (28, n_outputs)))
        booster = gpuboost.train(params, gpuboost.DMatrix(X[:20_000], targets), 100)
        with tempfile.TemporaryDirectory() as directory:
            path = f"{directory}/model.ubj"
            booster.save_model(path)
            xgboost_booster = xgboost.Booster({"nthread": n_jobs}, model_file=path)
        for rows, size in ((X, "100,000"), (X[:100], "100"), (X[:1], "1")):
            yield _format_time_row(
                f"predict {size} x 28, vector leaves of {n_outputs}",
                _measure_after_warm_up(booster.inplace_predict, rows),
                _measure_after_warm_up(xgboost_booster.inplace_predict, rows),
            )


def measure_one_row_prediction(row_scale: float, n_jobs: int) -> Iterator[ResultRow]:
    n_rows = int(20_000 * row_scale)
    split = generate_dense_split(n_rows, 22)
    model = _fit_model("gpuboost cpu", split, n_jobs)
    xgboost_model = _fit_model("xgboost cpu", split, n_jobs)
    X_row = split.X_test[:1]
    yield _format_time_row(
        "one row: array, `inplace_predict`",
        _measure_latency(model.get_booster().inplace_predict, X_row),
        _measure_latency(xgboost_model.get_booster().inplace_predict, X_row),
    )
    yield _format_time_row(
        "one row: array, `predict_proba`",
        _measure_latency(model.predict_proba, X_row),
        _measure_latency(xgboost_model.predict_proba, X_row),
    )

    text_frame, categorical_frame, y = _generate_text_frames(n_rows)
    split = TrainTestSplit(categorical_frame, y, X_test=None, y_test=y, n_classes=2)
    model = _fit_model("gpuboost cpu", split, n_jobs)
    xgboost_model = _fit_model("xgboost cpu", split, n_jobs)
    yield _format_time_row(
        "one row: dict with text (XGBoost: a frame)",
        _measure_latency(model.predict_proba, text_frame.iloc[0].to_dict()),
        _measure_latency(xgboost_model.predict_proba, categorical_frame[:1]),
    )


def measure_text_columns(row_scale: float, n_jobs: int) -> Iterator[ResultRow]:
    """Compare gpuboost on text columns with XGBoost on the same columns as categories."""
    text_frame, categorical_frame, y = _generate_text_frames(int(300_000 * row_scale))
    params = {"n_estimators": 100, "n_jobs": n_jobs}
    model = baselines.create_estimator("gpuboost cpu", is_classifier=True, **params)
    xgboost_model = baselines.create_estimator("xgboost cpu", is_classifier=True, **params)
    description = "300K x 22 with 8 text columns (XGBoost: categorical)"
    yield _format_time_row(
        f"fit {description}",
        _measure_after_warm_up(model.fit, text_frame, y),
        _measure_after_warm_up(xgboost_model.fit, categorical_frame, y),
    )
    yield _format_time_row(
        f"predict {description}",
        _measure_after_warm_up(model.predict_proba, text_frame),
        _measure_after_warm_up(xgboost_model.predict_proba, categorical_frame),
    )


def measure_sparse_input(row_scale: float, n_jobs: int) -> Iterator[ResultRow]:
    """Measure a sparse fit and prediction. ``row_scale`` also scales the column count."""
    load_split = partial(generate_sparse_split, int(100_000 * row_scale), int(20_000 * row_scale))
    params = {"n_estimators": 20, "n_jobs": n_jobs}
    measurement = measure_estimator("gpuboost cpu", load_split, params, max_repetitions=1)
    baseline = measure_estimator("xgboost cpu", load_split, params, max_repetitions=1)
    yield _format_time_row(
        "fit sparse 100K x 20K, 0.1% density, 20 rounds",
        measurement.fit_seconds,
        baseline.fit_seconds,
    )
    yield _format_time_row(
        "predict the sparse test rows", measurement.predict_seconds, baseline.predict_seconds
    )
    yield _format_memory_row(measurement, baseline)


def measure_scaling(row_scale: float, n_jobs: int) -> Iterator[ResultRow]:
    """Measure how fit time and peak memory grow with 10 times the rows or the columns."""

    def measure_shape(name: str, n_rows: int, n_columns: int) -> Measurement:
        load_split = partial(generate_dense_split, int(n_rows * row_scale), n_columns)
        params = {"n_estimators": 30, "n_jobs": n_jobs}
        return measure_estimator(name, load_split, params, max_repetitions=3)

    reference = measure_shape("gpuboost cpu", 300_000, 20)
    for dimension, n_rows, n_columns in (("rows", 3_000_000, 20), ("columns", 300_000, 200)):
        measurement = measure_shape("gpuboost cpu", n_rows, n_columns)
        baseline = measure_shape("xgboost cpu", n_rows, n_columns)
        time_ratio = measurement.fit_seconds / reference.fit_seconds
        memory_ratio = measurement.peak_megabytes / reference.peak_megabytes
        yield ResultRow(
            f"10x the {dimension} of 300K x 20, 30 rounds",
            f"{measurement.fit_seconds:.2f} s",
            f"{time_ratio:.1f}x time, {memory_ratio:.1f}x memory",
        )
        yield _format_memory_row(measurement, baseline)


def measure_numpy_backend(row_scale: float, n_jobs: int) -> Iterator[ResultRow]:
    split = generate_dense_split(int(100_000 * row_scale), 28)
    seconds = measure_median_seconds(partial(_fit_model, "gpuboost numpy", split, n_jobs))
    xgboost_seconds = measure_median_seconds(partial(_fit_model, "xgboost cpu", split, n_jobs))
    yield ResultRow(
        'fit 100K x 28 with `device="numpy"`',
        f"{seconds:.1f} s",
        f"{seconds / xgboost_seconds:.1f}x XGBoost's time",
    )


# The keys are the names that `--only` matches.
WORKLOADS = {
    "batch_prediction": measure_batch_prediction,
    "first_batches": measure_first_batches,
    "vector_leaf_prediction": measure_vector_leaf_prediction,
    "one_row": measure_one_row_prediction,
    "text_columns": measure_text_columns,
    "sparse_input": measure_sparse_input,
    "memory_and_scaling": measure_scaling,
    "numpy_backend": measure_numpy_backend,
    "startup": measure_startup,
}
