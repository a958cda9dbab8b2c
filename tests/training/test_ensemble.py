"""The parameter ``ensemble``: members, the additive base and derived features."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn.base import clone
from sklearn.metrics import log_loss, root_mean_squared_error

import gpuboost
from gpuboost import GPUBoostClassifier, GPUBoostRanker, GPUBoostRegressor
from tests.datasets import assert_same_as_numpy, compute_r2_score, get_saved_model_bytes

MEMBERS = [
    {"weight": 0.5, "n_estimators": 2, "additive_base": True, "target_statistics": True},
    {"weight": 0.25, "n_estimators": 1, "max_cat_to_onehot": 2},
    {"weight": 0.25, "n_estimators": 1, "random_thresholds": True, "target_statistics": True},
]
PARAMS = {"ensemble": MEMBERS, "n_estimators": 4 + 8, "learning_rate": 0.1, "max_depth": 3}
BASE_ONLY = {"ensemble": [{"additive_base": True}], "n_estimators": 4}


def make_data(n_rows=300, seed=0):
    """Return four features, one with missing values and one categorical, and an additive target."""
    rng = np.random.default_rng(seed)
    numbers = rng.normal(size=(n_rows, 3))
    codes = rng.integers(12, size=n_rows)
    y = 2 * numbers[:, 0] + np.sin(2 * numbers[:, 1]) + codes % 3 + 0.2 * rng.normal(size=n_rows)
    numbers[::9, 2] = np.nan
    y[::9] += 1
    frame = pd.DataFrame(numbers, columns=["linear", "wave", "sparse"])
    return frame.assign(city=[f"c{code}" if code else None for code in codes]), y


def test_ensemble_matches_numpy(on_fast_device):
    X, y = make_data(150)
    weights = np.arange(150) % 3
    estimator = GPUBoostClassifier(**PARAMS | {"n_estimators": 8, "subsample": 0.8})
    fit_arguments = {"sample_weight": weights, "eval_set": [(X[:40], y[:40] > 0)]}
    assert_same_as_numpy(estimator, on_fast_device, X, y > 1, cache_key="ensemble", **fit_arguments)


def test_base_recovers_additive_target_with_one_feature_per_tree():
    model = GPUBoostRegressor(**BASE_ONLY).fit(*make_data(1000))
    X_test, y_test = make_data(2000, seed=1)
    assert root_mean_squared_error(y_test, model.predict(X_test)) < 0.27  # the noise is 0.2
    splits = model.get_booster().trees_to_dataframe().query("Feature != 'Leaf'")
    assert splits.groupby("Tree").Feature.nunique().tolist() == [1, 1, 1, 1]
    assert splits.Feature.iloc[0] == "linear"
    assert model.feature_importances_.argmax() in (0, 3)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_every_prefix_of_rounds_has_its_recorded_score(n_classes):
    """Training routes rows by derived bins, and prediction by the converted trees."""
    (X, y), (X_test, y_test) = make_data(), make_data(seed=1)
    X_test.loc[:20, "city"] = "unseen"
    X_test.loc[10:30, "wave"] = np.nan
    y, y_test = (np.digitize(values, [0, 2][: n_classes - 1]) for values in (y, y_test))
    model = GPUBoostClassifier(**PARAMS).fit(X, y, eval_set=[(X, y), (X_test, y_test)])
    for (features, labels), history in zip(
        [(X, y), (X_test, y_test)], model.evals_result().values(), strict=True
    ):
        expected = [
            log_loss(labels, model.predict_proba(features, iteration_range=(0, end)))
            for end in range(1, 13)
        ]
        np.testing.assert_allclose(*history.values(), expected, rtol=1e-6)


def test_ensemble_is_the_weighted_sum_of_its_members():
    X, y = make_data()
    members = [
        {"weight": 0.75, "n_estimators": 4},
        {"weight": 0.5, "n_estimators": 2, "max_depth": 1},
    ]
    model = GPUBoostRegressor(ensemble=members, n_estimators=6, learning_rate=0.15).fit(X, y)
    deep = GPUBoostRegressor(n_estimators=4, learning_rate=0.2).fit(X, y)
    shallow = GPUBoostRegressor(n_estimators=2, learning_rate=0.3, max_depth=1).fit(X, y)
    expected = 0.75 * deep.predict(X) + 0.5 * shallow.predict(X) - 0.25 * y.mean()
    np.testing.assert_allclose(model.predict(X), expected, atol=1e-9)


def test_target_statistics_do_not_reveal_training_labels():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"id": rng.integers(300, size=600).astype(str), "x": rng.normal(size=600)})
    y = rng.normal(size=600)
    model = GPUBoostRegressor(ensemble=[{"target_statistics": True}], n_estimators=1, max_depth=1)
    gain = model.fit(X, y).get_booster().model.forest.gain[0]
    assert gain < 0.05 * 600  # in-sample category means would explain a quarter of the variance


def test_ensemble_honors_constraints():
    X, y = make_data()
    model = GPUBoostRegressor(
        **PARAMS,
        monotone_constraints={"wave": 1, "linear": -1},
        interaction_constraints=[["linear", "city"], ["wave", "sparse"]],
    ).fit(X, y)
    grid = np.linspace(-3, 3, 40)
    for name, direction in (("wave", 1), ("linear", -1)):
        rows = X.iloc[:20].loc[np.repeat(range(20), 40)].assign(**{name: np.tile(grid, 20)})
        assert (direction * np.diff(model.predict(rows).reshape(20, 40)) >= 0).all()
    splits = model.get_booster().trees_to_dataframe().query("Feature != 'Leaf'")
    is_first_group = splits.Feature.isin(["linear", "city"])
    assert (is_first_group.groupby(splits.Tree).nunique() == 1).all()


def test_ensemble_is_saved_explained_and_exported(tmp_path):
    xgboost = pytest.importorskip("xgboost")
    X, y = make_data()
    X = X.astype({"city": "category", "linear": "f4", "wave": "f4", "sparse": "f4"})
    model = GPUBoostRegressor(**PARAMS).fit(X, y)
    predictions = model.predict(X)
    explanation = model.explain(X)
    np.testing.assert_allclose(explanation.values.sum(1) + explanation.base_values, predictions)
    loaded = GPUBoostRegressor().load_model(get_saved_model_bytes(model))
    assert get_saved_model_bytes(clone(loaded).fit(X, y)) == get_saved_model_bytes(model)
    model.save_model(tmp_path / "model.json", format="xgboost")
    exported = xgboost.Booster({"nthread": 1}, model_file=tmp_path / "model.json")
    np.testing.assert_allclose(exported.inplace_predict(X), predictions, atol=1e-4)


@pytest.mark.parametrize("layout", ["sparse", "batches"])
def test_train_gives_the_same_trees_on_other_inputs(layout):
    X, y = make_data()
    matrix = np.maximum(X.iloc[:, :3].to_numpy(), 0)
    expected = GPUBoostRegressor(**PARAMS).fit(matrix, y).predict(matrix)
    params = {name: value for name, value in PARAMS.items() if name != "n_estimators"}
    if layout == "sparse":
        dmatrix = gpuboost.DMatrix(scipy.sparse.csr_array(matrix), y)
    else:
        dmatrix = gpuboost.DMatrix(
            [{"data": matrix[rows], "label": y[rows]} for rows in np.s_[:70, 70:]]
        )
    booster = gpuboost.train(params, dmatrix, 12)
    np.testing.assert_array_equal(booster.inplace_predict(matrix), expected)


def test_ensemble_boosts_from_base_margin_and_from_initial_model():
    X, y = make_data()
    initial = GPUBoostRegressor(n_estimators=2, max_depth=3).fit(X, y)
    margins = initial.predict(X)
    continued = GPUBoostRegressor(**PARAMS).fit(X, y, xgb_model=initial)
    offset_model = GPUBoostRegressor(**PARAMS).fit(X, y, base_margin=margins)
    expected = offset_model.predict(X, base_margin=margins)
    np.testing.assert_allclose(continued.predict(X), expected, atol=1e-9)
    assert compute_r2_score(y, expected) > compute_r2_score(y, margins) + 0.1


@pytest.mark.parametrize(
    ("params", "error_type", "message"),
    [
        ({"ensemble": []}, TypeError, "at least one dict"),
        ({"ensemble": [{"wieght": 1}]}, ValueError, r"ensemble\[0\] has the unknown key 'wieght'"),
        ({"ensemble": [{"weight": 0}]}, ValueError, r"ensemble\[0\]\['weight'\]"),
        ({"n_estimators": None}, ValueError, "ensemble needs n_estimators"),
        ({"num_parallel_tree": 2}, ValueError, "cannot be combined with num_parallel_tree=2"),
    ],
)
def test_invalid_ensemble_is_rejected(params, error_type, message):
    with pytest.raises(error_type, match=message):
        GPUBoostRegressor(**PARAMS | params).fit(*make_data(20))


def test_additive_base_is_rejected_for_ranking():
    X, y = make_data(20)
    with pytest.raises(ValueError, match="rank:ndcg does not support"):
        GPUBoostRanker(**BASE_ONLY).fit(X, y > 0, qid=np.arange(20) // 5)


def test_early_stopping_does_not_count_rounds_of_base():
    X = np.random.default_rng(0).normal(size=(400, 20))
    y = X[:, 0] + 2 * X[:, 1] * X[:, 2]
    params = BASE_ONLY | {"n_estimators": 26, "early_stopping_rounds": 5, "device": "numpy"}
    model = GPUBoostRegressor(**params).fit(X[:300], y[:300], eval_set=[(X[300:], y[300:])])
    assert model.best_iteration >= 20
