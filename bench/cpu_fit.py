"""Compare CPU fit times with the fastest baseline, at equal rounds and depth."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import numpy as np

from bench import baselines
from bench.data import TrainTestSplit, generate_dense_split, list_dataset_paths, load_first_split
from bench.markdown import print_header, print_row
from bench.measure import measure_median_seconds

_BASELINES = ("xgboost", "lightgbm", "lightgbm-quantized", "catboost")
_DEFAULT_PARAMS = {"n_estimators": 100, "max_depth": 6, "learning_rate": 0.1}
_MIN_ROW_COUNT = 300


@dataclass(frozen=True)
class FitCase:
    """A data set, loaded on demand, and the parameters that override ``_DEFAULT_PARAMS``."""

    name: str
    load_split: Callable[[], TrainTestSplit]
    params: dict[str, Any] = field(default_factory=dict)
    has_eval_set: bool = False


def _insert_missing_values(X: np.ndarray) -> np.ndarray:
    return np.where(np.random.default_rng(0).random(X.shape) < 0.3, np.nan, X)


def _convert_to_int8(X: np.ndarray) -> np.ndarray:
    return np.rint(X * np.linspace(1, 20, X.shape[1])).astype(np.int8)


def _convert_to_column_major_float64(X: np.ndarray) -> np.ndarray:
    return np.array(X, dtype=np.float64, order="F")


def list_fit_cases(row_scale: float, data_directory: Path | None) -> list[FitCase]:
    """Return the synthetic cases, then one case per data set in ``data_directory``."""

    def make_loader(
        n_rows: int,
        n_columns: int,
        n_classes: int = 2,
        transform: Callable[[Any], Any] | None = None,
    ) -> Callable[[], TrainTestSplit]:
        def load_split() -> TrainTestSplit:
            n_scaled_rows = max(int(n_rows * row_scale), _MIN_ROW_COUNT)
            split = generate_dense_split(n_scaled_rows, n_columns, n_classes)
            return split if transform is None else split.transform_features(transform)

        return load_split

    cases = [
        FitCase("1M x 28", make_loader(1_000_000, 28)),
        FitCase("1M x 28, depth 10", make_loader(1_000_000, 28), {"max_depth": 10}),
        FitCase("100K x 500", make_loader(100_000, 500)),
        FitCase("5M x 10", make_loader(5_000_000, 10)),
        FitCase("20K x 20", make_loader(20_000, 20)),
        FitCase("2K x 10", make_loader(2000, 10)),
        FitCase("50K x 16, 26 classes", make_loader(50_000, 16, n_classes=26)),
        FitCase(
            "500K x 28, 255 leaves",
            make_loader(500_000, 28),
            {"grow_policy": "lossguide", "max_leaves": 255, "max_depth": 0},
        ),
        FitCase(
            "500K x 28, sampled",
            make_loader(500_000, 28),
            {"subsample": 0.5, "colsample_bytree": 0.5},
        ),
        FitCase("500K x 28, eval set", make_loader(500_000, 28), has_eval_set=True),
        FitCase(
            "300K x 45, float64 by column",
            make_loader(300_000, 45, n_classes=0, transform=_convert_to_column_major_float64),
        ),
        FitCase(
            "200K x 70, 30% missing", make_loader(200_000, 70, transform=_insert_missing_values)
        ),
        FitCase(
            "400K x 36 int8, 3 classes, depth 8",
            make_loader(400_000, 36, n_classes=3, transform=_convert_to_int8),
            {"max_depth": 8},
        ),
        FitCase(
            "8K x 120, depth 4, sampled columns",
            make_loader(8000, 120, n_classes=0),
            {"max_depth": 4, "colsample_bytree": 0.7},
        ),
    ]
    if data_directory is not None:
        for path in list_dataset_paths(data_directory):
            cases.append(FitCase(path.stem, partial(load_first_split, path)))
    return cases


def _convert_categories_to_codes(X: Any) -> Any:
    """Replace categories by integer codes, which CatBoost fits far faster than categories."""
    if isinstance(X, np.ndarray):
        return X
    return X.assign(**{name: X[name].cat.codes for name in X.select_dtypes("category")})


def _measure_fit(
    library: str, case: FitCase, split: TrainTestSplit, n_jobs: int
) -> tuple[float, float]:
    """Return the median fit time in seconds and the test loss of ``library``."""
    if library == "catboost":
        split = split.transform_features(_convert_categories_to_codes)
    params = _DEFAULT_PARAMS | {"n_jobs": n_jobs} | case.params
    model = baselines.create_estimator(f"{library} cpu", split.is_classification, **params)
    fit_model = partial(baselines.fit_estimator, model, split, case.has_eval_set)
    if library == "gpuboost":
        # A one-round warm-up fit excludes JIT compilation from the time.
        model.set_params(n_estimators=1)
        fit_model()
        model.set_params(**params)
    seconds = measure_median_seconds(fit_model, max_repetitions=5, budget_seconds=2)
    return seconds, split.compute_test_loss(model)


def _compare_on_case(case: FitCase, n_jobs: int) -> float:
    """Print the row of ``case``, and return gpuboost's speedup over the fastest baseline."""
    split = case.load_split()
    seconds, loss = _measure_fit("gpuboost", case, split, n_jobs)
    baseline_seconds: dict[str, float] = {}
    baseline_losses: dict[str, float] = {}
    for library in _BASELINES:
        if not baselines.is_installed(library.removesuffix("-quantized")):
            continue
        try:
            fit_result = _measure_fit(library, case, split, n_jobs)
        except Exception as error:  # LightGBM's quantized mode fails an internal check on some data
            print(f"{library} failed on {case.name}: {error}", file=sys.stderr)
        else:
            baseline_seconds[library], baseline_losses[library] = fit_result
    fastest_baseline = min(baseline_seconds, key=lambda library: baseline_seconds[library])
    speedup = baseline_seconds[fastest_baseline] / seconds
    print_row(
        case.name,
        f"{seconds:.3f}",
        f"{baseline_seconds['xgboost'] / seconds:.1f}",
        fastest_baseline,
        f"{speedup:.1f}",
        f"{loss:.4g}",
        f"{baseline_losses[fastest_baseline]:.4g}",
    )
    return speedup


def compare_fit_times(
    row_scale: float, data_directory: Path | None, name_filter: str, n_jobs: int
) -> dict[str, float]:
    """Print a table of the cases whose name contains ``name_filter``.

    Returns gpuboost's speedup over the fastest baseline, by case name.
    """
    print_header(
        "case",
        "gpuboost s",
        "speedup over XGBoost",
        "fastest baseline",
        "speedup over fastest",
        "gpuboost loss",
        "baseline loss",
    )
    speedups = {}
    for case in list_fit_cases(row_scale, data_directory):
        if name_filter in case.name:
            speedups[case.name] = _compare_on_case(case, n_jobs)
    if speedups:
        print_row("geometric mean", "", "", "", f"{geometric_mean(speedups.values()):.1f}", "", "")
    return speedups
