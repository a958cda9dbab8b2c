"""Early stopping infers whether a user's metric is maximized or minimized."""

import numpy as np
import pytest
from sklearn.metrics import accuracy_score, log_loss, mean_absolute_error, r2_score, roc_auc_score

from gpuboost import GPUBoostClassifier, GPUBoostRegressor
from gpuboost.callback import EarlyStopping
from tests.datasets import make_linear_data

X, Y = make_linear_data(600, noise=2.0)
LABELS_BY_TASK = {
    "regression": Y,
    "binary": np.digitize(Y, [0]),
    "multiclass": np.digitize(Y, [0, 2]),
}


def fit_with_eval_set(model, y=Y):
    return model.fit(X[:400], y[:400], eval_set=[(X[400:], y[400:])])


def compute_negative_mae(y, predictions):
    return -mean_absolute_error(y, predictions)


def compute_accuracy(y, probabilities):
    if probabilities.ndim > 1:
        return accuracy_score(y, probabilities.argmax(axis=1))
    return accuracy_score(y, probabilities > 0.5)


@pytest.mark.parametrize(
    ("metric", "task", "find_best_index"),
    [
        (roc_auc_score, "binary", np.argmax),
        (compute_accuracy, "binary", np.argmax),
        (compute_accuracy, "multiclass", np.argmax),
        (log_loss, "binary", np.argmin),
        (log_loss, "multiclass", np.argmin),
        (r2_score, "regression", np.argmax),
        (compute_negative_mae, "regression", np.argmax),
        (mean_absolute_error, "regression", np.argmin),
        ("auc", "binary", np.argmax),
    ],
)
def test_metric_direction_is_inferred(metric, task, find_best_index):
    estimator_class = GPUBoostRegressor if task == "regression" else GPUBoostClassifier
    model = estimator_class(
        n_estimators=100, max_depth=1, eval_metric=metric, early_stopping_rounds=8
    )
    history = fit_with_eval_set(model, LABELS_BY_TASK[task]).evals_result()
    last_metric_scores = list(history["validation_0"].values())[-1]
    assert model.best_iteration == find_best_index(last_metric_scores) > 0


def test_ambiguous_direction_requires_maximize():
    def compute_std(y, predictions):
        return round(np.std(predictions), 9)

    model = GPUBoostRegressor(n_estimators=9, eval_metric=compute_std, early_stopping_rounds=3)
    with pytest.raises(ValueError, match=r"'compute_std'.*maximize"):
        fit_with_eval_set(model)
    model.set_params(early_stopping_rounds=None)
    for maximize, expected_iteration in ((True, 8), (False, 0)):
        model.set_params(callbacks=[EarlyStopping(3, maximize=maximize)])
        assert fit_with_eval_set(model).best_iteration == expected_iteration


@pytest.mark.parametrize("alpha", [0.05, 0.25, 0.9])
def test_quantile_coverage_error_is_minimized(alpha):
    def compute_coverage_error(y, predictions):
        return abs(np.mean(y <= predictions) - alpha)

    model = GPUBoostRegressor(
        objective="reg:quantileerror",
        quantile_alpha=alpha,
        eval_metric=compute_coverage_error,
        early_stopping_rounds=5,
    )
    history = fit_with_eval_set(model).evals_result()
    assert model.best_score == min(history["validation_0"]["compute_coverage_error"])


@pytest.mark.parametrize("label_threshold", [-2, -1, 0, 1, 2, 3])
def test_rounding_error_does_not_determine_direction(label_threshold):
    def compute_bias(y, probabilities):
        return abs(probabilities.mean() - y.mean())

    model = GPUBoostClassifier(n_estimators=5, eval_metric=compute_bias, early_stopping_rounds=2)
    with pytest.raises(ValueError, match="cannot infer"):
        model.fit(X, label_threshold < Y)
