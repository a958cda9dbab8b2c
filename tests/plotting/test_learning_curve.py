"""Tests of ``plot_learning_curve``."""

import numpy as np
import pytest

from gpuboost import DMatrix, GPUBoostRegressor, cv, plot_learning_curve
from tests.plotting.figure_assertions import get_legend_labels


@pytest.mark.parametrize(("metric", "expected_metric"), [(None, "logloss"), ("auc", "auc")])
def test_early_stopping_round_is_marked(binary_classifier, metric, expected_metric):
    history = binary_classifier.evals_result()
    best_round = binary_classifier.best_iteration
    ax = plot_learning_curve(binary_classifier, metric=metric)
    assert ax.get_ylabel() == expected_metric
    for line, scores_by_metric in zip(ax.lines, history.values(), strict=False):
        assert line.get_ydata().tolist() == scores_by_metric[expected_metric]
    best_score = history["validation_1"][expected_metric][best_round]
    assert get_legend_labels(ax) == [*history, f"best round {best_round}: {best_score:.4g}"]
    assert ax.lines[-1].get_xdata()[0] == best_round


@pytest.mark.parametrize(
    ("metric", "maximize", "expected_labels"),
    [
        ("rmse", None, ["best round 2: 1"]),
        ("auc", None, ["best round 1: 3"]),
        ("ndcg@5-", None, ["best round 1: 3"]),
        ("mlogloss", None, ["best round 2: 1"]),
        ("profit", None, []),
        ("profit", True, ["best round 1: 3"]),
    ],
)
def test_best_round_follows_metric_direction(metric, maximize, expected_labels):
    ax = plot_learning_curve({"valid": {metric: [2, 3, 1, np.nan]}}, maximize=maximize)
    assert get_legend_labels(ax) == ["valid", *expected_labels]


@pytest.mark.parametrize("as_pandas", [True, False])
def test_cv_result_has_standard_deviation_bands(dataset, as_pandas):
    X, y = dataset
    result = cv({"max_depth": 2}, DMatrix(X, y), 5, as_pandas=as_pandas)
    ax = plot_learning_curve(result)
    means = np.array(result["test-rmse-mean"])
    deviations = np.array(result["test-rmse-std"])
    best_round_label = f"best round {means.argmin()}: {means.min():.4g}"
    assert get_legend_labels(ax) == ["train", "test", best_round_label]
    band_ys = ax.collections[1].get_paths()[0].vertices[:, 1]
    assert set(band_ys) == set(means - deviations) | set(means + deviations)


@pytest.mark.parametrize(("n_estimators", "early_stopping_rounds"), [(15, None), (60, 2)])
def test_continued_training_offsets_rounds(dataset, n_estimators, early_stopping_rounds):
    X, y = dataset
    initial_model = GPUBoostRegressor(n_estimators=3, max_depth=2).fit(X[:400], y[:400])
    model = GPUBoostRegressor(
        n_estimators=n_estimators, early_stopping_rounds=early_stopping_rounds
    )
    model.fit(X[:400], y[:400], eval_set=[(X[400:], y[400:])], xgb_model=initial_model)
    curve, best_marker, _ = plot_learning_curve(model).lines
    assert curve.get_xdata()[0] == 3
    assert best_marker.get_xdata()[0] == 3 + curve.get_ydata().argmin()


def test_source_without_history_raises(large_tree_regressor):
    for source in (large_tree_regressor, large_tree_regressor.get_booster(), {}):
        with pytest.raises(ValueError, match=r"no evaluation history.*eval_set"):
            plot_learning_curve(source)


def test_invalid_arguments_raise(binary_classifier):
    with pytest.raises(ValueError, match=r"metric must be one of \('auc', 'logloss'\)"):
        plot_learning_curve(binary_classifier, metric="rmse")
    with pytest.raises(TypeError, match="not list"):
        plot_learning_curve([0.5, 0.4])
