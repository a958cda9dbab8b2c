"""``process_type="update"``: refreshing and pruning the trees of a model."""

import numpy as np
import pandas as pd
import pytest

from gpuboost import Booster, DMatrix, GPUBoostClassifier, GPUBoostRegressor, train
from tests.datasets import assert_same_as_numpy
from tests.tree.helpers import make_nonlinear_data

X, Y = make_nonlinear_data(400, 4)
X_NEW, Y_NEW = make_nonlinear_data(300, 4, seed=1)
PARAMS = {"max_depth": 4, "device": "numpy"}
REFRESH = {"process_type": "update", "updater": "refresh", "device": "numpy"}
PRUNE = REFRESH | {"updater": "prune"}


@pytest.fixture(scope="module")
def booster():
    return train(PARAMS, DMatrix(X, Y), 4)


@pytest.mark.filterwarnings("ignore:.*updater")
@pytest.mark.parametrize(
    "params",
    [
        {"updater": "refresh", "alpha": 2, "lambda": 3, "eta": 0.5},
        {"updater": "refresh", "max_delta_step": 0.5},
        {"updater": "refresh", "refresh_leaf": False},
        {"updater": "refresh,prune", "gamma": 5, "max_depth": 3},
    ],
)
def test_update_matches_xgboost(params):
    xgboost = pytest.importorskip("xgboost")
    initial = xgboost.train({"max_depth": 4, "nthread": 1}, xgboost.DMatrix(X, Y), 4)
    weights = np.linspace(1, 2, len(Y_NEW))
    params = params | {"process_type": "update", "nthread": 1}
    expected = xgboost.train(
        params, xgboost.DMatrix(X_NEW, Y_NEW, weight=weights), 4, xgb_model=initial
    )
    dtrain = DMatrix(X_NEW, Y_NEW, weight=weights)
    actual = train(params | {"device": "numpy"}, dtrain, 4, xgb_model=initial.save_raw())
    np.testing.assert_allclose(actual.predict(X), expected.inplace_predict(X), atol=1e-5)
    for importance_type in ("total_gain", "total_cover"):
        expected_scores = expected.get_score(importance_type=importance_type)
        actual_scores = actual.get_score(importance_type=importance_type)
        assert actual_scores == pytest.approx(expected_scores, rel=1e-4)


@pytest.mark.parametrize("objective", ["reg:absoluteerror", "rank:ndcg", "multi:softprob"])
def test_refresh_on_training_data_reproduces_model(objective):
    qid = np.arange(len(Y)) // 20 if objective == "rank:ndcg" else None
    dtrain = DMatrix(X, np.digitize(Y, [-1, 1]), qid=qid)
    initial = train(PARAMS | {"objective": objective, "num_parallel_tree": 2}, dtrain, 3)
    refreshed = train(REFRESH, dtrain, 3, xgb_model=initial)
    np.testing.assert_allclose(refreshed.predict(X), initial.predict(X), atol=1e-5)


def test_refresh_keeps_splits_and_scores_each_round(booster):
    original_bytes = booster.save_raw()
    dtrain = DMatrix(X_NEW[:20], Y_NEW[:20] + 5)  # some leaves have no rows
    history = {}
    evals = [(DMatrix(X, Y), "old")]
    refreshed = train(REFRESH, dtrain, 4, evals, evals_result=history, xgb_model=booster)
    assert booster.save_raw() == original_bytes
    np.testing.assert_array_equal(
        refreshed.predict(X, pred_leaf=True), booster.predict(X, pred_leaf=True)
    )
    errors = [refreshed[:n_rounds].predict(X) - Y for n_rounds in range(1, 5)]
    np.testing.assert_allclose(
        history["old"]["rmse"], np.sqrt(np.mean(np.square(errors), axis=1)), rtol=1e-6
    )
    loaded = Booster({"device": "numpy"}, model_file=refreshed.save_raw())
    contributions = loaded.predict(X, pred_contribs=True)
    np.testing.assert_allclose(contributions.sum(axis=1), refreshed.predict(X), atol=1e-9)


def test_pruning_first_tree_equals_growing_shallower_tree():
    frame = pd.DataFrame({"x": X[:, 0], "category": pd.Categorical(np.floor(X[:, 1] * 2))})
    params = PARAMS | {"max_cat_to_onehot": 1}
    deep = train(params, DMatrix(frame, Y), 1)
    pruned = train(PRUNE | {"max_depth": 2}, DMatrix(frame, Y), 1, xgb_model=deep)
    assert pruned.save_raw() == train(params | {"max_depth": 2}, DMatrix(frame, Y), 1).save_raw()
    assert train(PRUNE, DMatrix(frame, Y), 1, xgb_model=deep).save_raw() == deep.save_raw()


def test_estimator_updates_all_rounds_unless_n_estimators_is_set(booster):
    estimator = GPUBoostRegressor(**REFRESH).fit(X_NEW, Y_NEW, xgb_model=booster)
    expected = train(REFRESH, DMatrix(X_NEW, Y_NEW), 4, xgb_model=booster)
    np.testing.assert_array_equal(estimator.predict(X), expected.predict(X))
    with pytest.warns(UserWarning, match="lacks the last 3 rounds"):
        estimator.set_params(n_estimators=1).fit(X_NEW, Y_NEW, xgb_model=booster)
    np.testing.assert_array_equal(estimator.predict(X), expected[:1].predict(X))


@pytest.mark.parametrize(
    ("params", "n_rounds", "message"),
    [
        (REFRESH, 5, "cannot run 5 rounds: xgb_model has only 4"),
        ({"process_type": "update"}, 4, "needs updater"),
        ({"updater": "refresh"}, 4, "cannot grow trees"),
        ({"updater": "grow_histmaker,refresh", "subsample": 0.5}, 4, "outside their subsample"),
        (REFRESH | {"monotone_constraints": [1]}, 4, "could violate monotone_constraints"),
    ],
)
def test_invalid_update_is_rejected(booster, params, n_rounds, message):
    with pytest.raises(ValueError, match=message):
        train(params, DMatrix(X, Y), n_rounds, xgb_model=booster)


def test_update_without_model_is_rejected():
    with pytest.raises(ValueError, match="needs the model to update as xgb_model"):
        GPUBoostRegressor(**REFRESH).fit(X, Y)


def test_refresh_reports_gradients_that_are_not_finite(booster):
    with pytest.raises(ValueError, match="custom objective returned NaN"):
        train(
            REFRESH, DMatrix(X, Y), 4, xgb_model=booster, obj=lambda y, _: (y * np.nan, y * 0 + 1)
        )


def test_update_matches_numpy(on_fast_device):
    initial = GPUBoostClassifier(n_estimators=3, **PARAMS).fit(X, Y > 0)
    estimator = GPUBoostClassifier(process_type="update", updater="refresh,prune", gamma=1)
    assert_same_as_numpy(
        estimator, on_fast_device, X_NEW, Y_NEW > 0, xgb_model=initial, eval_set=[(X, Y > 0)]
    )


@pytest.mark.filterwarnings("ignore:.*updater")
def test_ensemble_accepts_only_refresh_of_statistics():
    members = [{"weight": 0.5, "n_estimators": 1}]
    ensemble = train(PARAMS | {"ensemble": members}, DMatrix(X, Y), 2)
    for params in (REFRESH, PRUNE):
        with pytest.raises(ValueError, match="xgb_model is an ensemble"):
            train(params, DMatrix(X, Y), 2, xgb_model=ensemble)
    refreshed = train(REFRESH | {"refresh_leaf": False}, DMatrix(X, Y), 2, xgb_model=ensemble)
    np.testing.assert_array_equal(refreshed.predict(X), ensemble.predict(X))
