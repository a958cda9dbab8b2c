"""Compare SHAP time with XGBoost, Woodelf and shap, on models that XGBoost trains."""

from argparse import ArgumentParser, Namespace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import gpuboost
from bench import baselines
from bench.data import generate_dense_split
from bench.markdown import print_header, print_row
from bench.measure import describe_machine, measure_median_seconds

_TRAINING_ROW_COUNT = 50_000
_COMPARED_ROW_COUNT = 50  # rows whose SHAP values are compared with XGBoost's
_BACKGROUND_ROW_COUNT = 100  # the most that shap uses by default
_SHAP_ROW_COUNT = 100  # shap is timed on these rows, since its time per row is constant


class ShapCase(NamedTuple):
    """The shape of the rows to explain, and the model that is explained."""

    n_rows: int
    n_columns: int
    n_classes: int  # 0 for regression
    n_rounds: int
    max_depth: int
    has_interactions: bool = False
    model_output: str = "raw"


_CASES = (
    ShapCase(n_rows=10_000, n_columns=28, n_classes=2, n_rounds=200, max_depth=6),
    ShapCase(n_rows=10_000, n_columns=28, n_classes=2, n_rounds=200, max_depth=8),
    ShapCase(n_rows=2000, n_columns=150, n_classes=0, n_rounds=100, max_depth=10),
    ShapCase(n_rows=5000, n_columns=12, n_classes=7, n_rounds=50, max_depth=5),
    ShapCase(n_rows=1, n_columns=28, n_classes=2, n_rounds=200, max_depth=6),
    ShapCase(
        n_rows=1000, n_columns=28, n_classes=2, n_rounds=200, max_depth=6, has_interactions=True
    ),
)
_INTERVENTIONAL_CASES = (
    ShapCase(n_rows=5000, n_columns=28, n_classes=2, n_rounds=100, max_depth=6),
    ShapCase(n_rows=2000, n_columns=150, n_classes=0, n_rounds=50, max_depth=10),
    ShapCase(n_rows=2000, n_columns=12, n_classes=7, n_rounds=30, max_depth=5),
    ShapCase(n_rows=1, n_columns=28, n_classes=2, n_rounds=100, max_depth=6),
    ShapCase(
        n_rows=2000,
        n_columns=28,
        n_classes=2,
        n_rounds=100,
        max_depth=6,
        model_output="probability",
    ),
)


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--scale", type=float, default=1, help="multiplier of the row and round counts"
    )
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])


def _should_measure_woodelf(case: ShapCase) -> bool:
    is_eligible = case.n_classes <= 2 and case.n_rows > 1 and case.max_depth < 10
    return is_eligible and baselines.is_installed("woodelf")


def _measure_woodelf_seconds(model: Any, X: np.ndarray, has_interactions: bool) -> float:
    import pandas as pd
    from woodelf import WoodelfExplainer

    frame = pd.DataFrame(X, columns=[f"f{index}" for index in range(X.shape[1])])
    explainer = WoodelfExplainer(model)
    compute_shap = explainer.shap_interaction_values if has_interactions else explainer.shap_values
    return measure_median_seconds(partial(compute_shap, frame, verbose=False))


def _prepare_case(case: ShapCase, scale: float, device: str) -> tuple[Any, Any, Any, np.ndarray]:
    """Return XGBoost's estimator, the imported booster, the rows to explain and the background.

    The row and round counts are multiplied by ``scale``.
    """
    split = generate_dense_split(int(_TRAINING_ROW_COUNT * scale), case.n_columns, case.n_classes)
    X = split.X_test[: max(int(case.n_rows * scale), 1)]
    n_rounds = max(int(case.n_rounds * scale), 1)
    xgboost_model = baselines.create_estimator(
        f"xgboost {device}",
        split.is_classification,
        n_estimators=n_rounds,
        max_depth=case.max_depth,
        learning_rate=0.1,
    )
    xgboost_booster = xgboost_model.fit(split.X, split.y).get_booster()
    booster = gpuboost.Booster({"device": device}, model_file=xgboost_booster.save_raw())
    return xgboost_model, booster, X, split.X[:_BACKGROUND_ROW_COUNT]


def _describe_case(case: ShapCase, booster: gpuboost.Booster, n_rows: int) -> str:
    n_trees = len(booster.model.forest.tree_sizes)
    description = f"{n_rows:,} x {case.n_columns}, {n_trees} trees of depth {case.max_depth}"
    if case.has_interactions:
        description += ", interactions"
    if case.model_output != "raw":
        description += f", {case.model_output}"
    return description


def _compare_with_shap(case: ShapCase, scale: float, device: str) -> None:
    """Print the row of an interventional ``case``."""
    import shap

    xgboost_model, booster, X, background = _prepare_case(case, scale, device)
    explain_rows = partial(booster.explain, background=background, model_output=case.model_output)
    explainer = shap.TreeExplainer(xgboost_model, background, model_output=case.model_output)
    X_sample = X[:_SHAP_ROW_COUNT]
    compute_reference = partial(explainer.shap_values, X_sample, check_additivity=False)
    differences = explain_rows(X_sample).values - compute_reference()  # also compiles the kernels
    seconds = measure_median_seconds(partial(explain_rows, X), max_repetitions=5, budget_seconds=2)
    shap_seconds = measure_median_seconds(compute_reference) * len(X) / len(X_sample)
    print_row(
        _describe_case(case, booster, len(X)),
        f"{seconds:.3g}",
        f"{shap_seconds / seconds:.1f}",
        f"{np.abs(differences).max():.0e}",
    )


def _compare_on_case(case: ShapCase, scale: float, device: str) -> None:
    """Print the row of a path-dependent ``case``."""
    import xgboost

    xgboost_model, booster, X, _ = _prepare_case(case, scale, device)
    xgboost_booster = xgboost_model.get_booster()
    output_option = "pred_interactions" if case.has_interactions else "pred_contribs"
    predict_options: dict[str, Any] = {output_option: True}
    # The warm-up uses a slice of the booster: it triggers JIT compilation, but the first timed call
    # must still build the traversal plan.
    booster[:1].predict(X, **predict_options)

    def compute_shap(rows: np.ndarray) -> Any:
        return booster.predict(rows, **predict_options)

    def compute_xgboost_shap(dmatrix: Any) -> Any:
        return xgboost_booster.predict(dmatrix, **predict_options)

    first_seconds = measure_median_seconds(partial(compute_shap, X))
    later_seconds = measure_median_seconds(
        partial(compute_shap, X), max_repetitions=5, budget_seconds=2
    )
    xgboost_seconds = measure_median_seconds(
        partial(compute_xgboost_shap, xgboost.DMatrix(X)), max_repetitions=5, budget_seconds=2
    )
    X_sample = X[:_COMPARED_ROW_COUNT]
    differences = compute_shap(X_sample) - compute_xgboost_shap(xgboost.DMatrix(X_sample))
    woodelf_speedup = "-"
    if _should_measure_woodelf(case):
        woodelf_seconds = _measure_woodelf_seconds(xgboost_model, X, case.has_interactions)
        woodelf_speedup = f"{woodelf_seconds / first_seconds:.1f}"

    print_row(
        _describe_case(case, booster, len(X)),
        f"{first_seconds:.3g}",
        f"{later_seconds:.3g}",
        f"{xgboost_seconds / first_seconds:.1f} to {xgboost_seconds / later_seconds:.1f}",
        woodelf_speedup,
        f"{np.abs(differences).max():.0e}",
    )


def run_benchmark(options: Namespace) -> None:
    print(describe_machine(), end="\n\n")
    print_header(
        "case",
        "first call s",
        "later calls s",
        "speedup over XGBoost",
        "speedup over Woodelf",
        "max difference",
    )
    for case in _CASES:
        _compare_on_case(case, options.scale, options.device)
    if baselines.is_installed("shap"):
        print()
        print_header("interventional case", "s", "speedup over shap", "max difference")
        for case in _INTERVENTIONAL_CASES:
            _compare_with_shap(case, options.scale, options.device)
