"""``early_stopping_rounds``, with an eval set and with a holdout set."""

import pickle

import numpy as np
import pytest

from gpuboost import GPUBoostClassifier, GPUBoostRegressor
from tests.datasets import get_saved_model_bytes, make_linear_data

X, Y = make_linear_data(600, noise=2.0)


def test_early_stopping_truncates_model_at_best_iteration(on_device):
    X_train, X_valid = np.split(X, [400])
    y_train, y_valid = np.split(Y, [400])
    model = GPUBoostRegressor(n_estimators=200, max_depth=3, early_stopping_rounds=4, **on_device)
    model.fit(X_train, y_train, eval_set=[(X_train, y_train), (X_valid, y_valid)])
    scores = model.evals_result()["validation_1"]["rmse"]
    assert model.best_iteration == np.argmin(scores) == len(scores) - 5

    loaded = GPUBoostRegressor().load_model(get_saved_model_bytes(model))
    unpickled = pickle.loads(pickle.dumps(model))
    for estimator in (model, loaded, unpickled):
        assert estimator.best_iteration == np.argmin(scores)
        assert estimator.best_score == min(scores)
        assert estimator.get_booster().num_boosted_rounds() == model.best_iteration + 1
        rmse = np.sqrt(np.mean((estimator.predict(X_valid) - y_valid) ** 2))
        assert rmse == pytest.approx(min(scores))


def test_holdout_split_keeps_class_with_one_row():
    y = np.where(Y > 0, "high", "low").astype("U4")
    y[5] = "rare"
    model = GPUBoostClassifier(n_estimators=300, early_stopping_rounds=5).fit(X, y)
    assert model.best_iteration < 50
    assert list(model.evals_result()["validation_0"]) == ["mlogloss"]
    assert model.classes_.tolist() == ["high", "low", "rare"]
    with pytest.raises(ValueError, match="too few rows"):
        model.fit(X[:2], ["a", "b"])


def test_validation_fraction_sets_holdout_size():
    model = GPUBoostRegressor(n_estimators=100, early_stopping_rounds=5, validation_fraction=0.25)
    assert model.fit(X, Y).get_booster().model.forest.cover[0] == 450


def test_holdout_split_raises_if_initial_model_used_all_rows():
    initial = GPUBoostRegressor(n_estimators=3).fit(X, Y)
    with pytest.raises(ValueError, match="needs an eval_set"):
        GPUBoostRegressor(early_stopping_rounds=2).fit(X, Y, xgb_model=initial)
