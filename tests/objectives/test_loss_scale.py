"""Fits whose hessians are tiny, because of the unit of the weights or of the labels."""

import numpy as np
import pytest

from gpuboost import DMatrix, GPUBoostRegressor, train

ROW_COUNT = 512
RANDOM = np.random.default_rng(0)
X = RANDOM.integers(8, size=(ROW_COUNT, 2)).astype(float)
SIGNAL = X[:, 0] - 3.5 + RANDOM.normal(size=ROW_COUNT) * 0.2
PARAMS = {"max_depth": 3, "device": "numpy"}


@pytest.mark.parametrize(
    ("objective", "labels"),
    [
        ("reg:pseudohubererror", 2e5 * np.exp(SIGNAL / 6)),
        ("reg:squaredlogerror", 2e5 * np.exp(SIGNAL / 6)),
        ("reg:squaredlogerror", 2e5 * np.exp(SIGNAL)),
        ("reg:squaredlogerror", 40 * np.exp(SIGNAL / 2)),
        ("reg:squaredlogerror", 1e40 * np.exp(SIGNAL / 6)),
        ("count:poisson", 1e-5 * np.exp(SIGNAL / 6)),
        ("reg:logistic", 5e-4 * np.exp(SIGNAL / 6)),
        ("reg:tweedie", 1e-9 * np.exp(SIGNAL / 6)),
    ],
)
def test_labels_of_any_unit_are_fitted(objective, labels):
    booster = train({"objective": objective, **PARAMS}, DMatrix(X, labels), 40)
    log_errors = np.log(booster.predict(X) / labels)
    assert np.sqrt(np.mean(log_errors**2)) < 0.25 * np.log(labels).std()


@pytest.mark.parametrize(
    ("objective", "labels"),
    [
        ("reg:squarederror", SIGNAL),
        ("binary:logistic", SIGNAL > 0),
        ("multi:softprob", np.digitize(SIGNAL, [-1, 1])),
        ("survival:cox", np.exp(SIGNAL)),
    ],
)
def test_weights_that_sum_to_one_act_as_weights_of_mean_one(objective, labels):
    params = {"objective": objective, **PARAMS}
    weights = np.where(X[:, 1] > 2, 1.25, 0.5)
    expected = train(params, DMatrix(X, labels, weight=weights), 3).predict(X)
    actual = train(params, DMatrix(X, labels, weight=weights / ROW_COUNT), 3).predict(X)
    assert expected.std() > 0.1
    np.testing.assert_allclose(actual, expected, rtol=1e-6)


@pytest.mark.parametrize("objective", ["reg:pseudohubererror", "reg:squaredlogerror"])
def test_large_labels_among_zeros_are_fitted(objective):
    is_positive = X[:, 0] == 7
    labels = np.where(is_positive, 2e5, 0)
    predictions = train({"objective": objective, **PARAMS}, DMatrix(X, labels), 100).predict(X)
    assert predictions[is_positive].min() > 1e5
    assert np.abs(predictions[~is_positive]).max() < 1


def test_squared_log_error_reaches_labels_far_from_base_score():
    labels = 2e5 * np.exp(SIGNAL / 6)
    params = {"objective": "reg:squaredlogerror", "base_score": 0.5, **PARAMS}
    log_errors = np.log(train(params, DMatrix(X, labels), 100).predict(X) / labels)
    assert np.sqrt(np.mean(log_errors**2)) < 0.25 * np.log(labels).std()


@pytest.mark.parametrize("objective", ["binary:logistic", "multi:softprob", "count:poisson"])
def test_small_weights_do_not_hide_a_rare_class(objective):
    features = np.tile(X, (4, 1))
    labels = (features[:, 0] == 7) & (features[:, 1] == 7)
    params = {"objective": objective, **PARAMS}
    weights = np.full(len(labels), 1 / 32)  # they sum to 64
    expected = train(params, DMatrix(features, labels), 3).predict(X)
    actual = train(params, DMatrix(features, labels, weight=weights), 3).predict(X)
    np.testing.assert_allclose(actual, expected, rtol=1e-6)


def test_regularization_that_matches_tiny_weights_keeps_its_unit():
    weights = np.full(ROW_COUNT, 1 / ROW_COUNT)
    params = {"min_child_weight": 100 / ROW_COUNT / 64, "reg_lambda": 0, **PARAMS}
    booster = train(params, DMatrix(X, SIGNAL, weight=weights), 1)
    assert booster.model.forest.cover[0] == pytest.approx(1)


def test_scaled_loss_gives_one_model_on_every_backend(on_fast_device):
    dtrain = DMatrix(X, 2e5 * np.exp(SIGNAL))
    params = {"objective": "reg:squaredlogerror", **PARAMS}
    assert (
        train(params | on_fast_device, dtrain, 3).save_raw() == train(params, dtrain, 3).save_raw()
    )


def test_custom_objective_whose_hessians_prevent_every_split_is_rejected():
    def compute_tiny_gradients(y_true, y_pred):
        return 1e-4 * (y_pred - y_true), np.full(len(y_true), 1e-4)

    model = GPUBoostRegressor(objective=compute_tiny_gradients, n_estimators=2, **PARAMS)
    with pytest.raises(ValueError, match=r"hessians sum to 0\.0512.*min_child_weight"):
        model.fit(X, SIGNAL)
    assert model.set_params(min_child_weight=0, reg_lambda=0).fit(X, SIGNAL).score(X, SIGNAL) > 0.5


def test_aft_reads_negative_infinity_as_left_censoring():
    upper_bounds = np.exp(SIGNAL)
    models = []
    for censored_bound in (0.0, -np.inf):
        lower_bounds = np.where(X[:, 1] < 3, censored_bound, upper_bounds)
        dtrain = DMatrix(X, label_lower_bound=lower_bounds, label_upper_bound=upper_bounds)
        models.append(train({"objective": "survival:aft", **PARAMS}, dtrain, 2).save_raw())
    assert models[0] == models[1]
