"""Prediction intervals, quantile calibration and the record of a search."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn.base import clone

from gpuboost import GPUBoostClassifier, GPUBoostRegressor
from gpuboost.callback import TrainingCallback, TrainingCheckPoint
from gpuboost.serialization.interval_model import ErrorScale, IntervalModel
from gpuboost.tuning.interval_calibration import adjust_to_final_model
from tests.datasets import get_saved_model_bytes, make_linear_data

QUANTILES = {"objective": "reg:quantileerror", "quantile_alpha": [0.1, 0.9]}


def make_heteroscedastic_data(n_rows, seed):
    """The noise is ten times larger where ``X[:, 2] > 0``, which does not affect the mean."""
    X, signal = make_linear_data(n_rows, noise=0, seed=seed)
    noise = np.random.default_rng(seed + 9).normal(size=n_rows)
    return X, signal + np.where(X[:, 2] > 0, 5, 0.5) * noise


X, Y = make_heteroscedastic_data(400, seed=0)


def is_covered(bounds, y):
    return (bounds[..., 0] <= y) & (y <= bounds[..., 1])


@pytest.fixture(scope="module")
def model():
    estimator = GPUBoostRegressor(max_depth=2, cv=3, eval_metric="mae", device="cpu")
    return estimator.fit(*make_heteroscedastic_data(2000, seed=1))


def test_intervals_have_nominal_coverage_and_follow_noise(model):
    X_test, y_test = make_heteroscedastic_data(5000, seed=2)
    for coverage in (0.5, 0.99, 0.9):
        bounds = model.predict_interval(X_test, coverage)
        assert is_covered(bounds, y_test).mean() == pytest.approx(coverage, abs=0.03)
    is_noisy = X_test[:, 2] > 0
    widths = np.diff(bounds)
    assert widths[is_noisy].mean() > 4 * widths[~is_noisy].mean()
    assert is_covered(bounds, y_test)[is_noisy].mean() == pytest.approx(0.9, abs=0.05)
    assert is_covered(bounds, model.predict(X_test)).all()


def test_intervals_accept_every_input(model):
    expected = model.predict_interval(X)
    numpy_model = copy.deepcopy(model).set_params(device="numpy")
    sparse_bounds = numpy_model.predict_interval(scipy.sparse.csr_array(X[:50]))
    np.testing.assert_array_equal(sparse_bounds, expected[:50])
    assert model.predict_interval(X[:0]).shape == (0, 2)
    shifted = model.predict_interval(X, base_margin=np.full(400, model.intercept_ + 0.001))
    np.testing.assert_allclose(shifted, expected + 0.001, atol=0.01)
    with pytest.raises(ValueError, match="too few rows"):
        model.predict_interval(X, 0.9999)


def test_intervals_narrow_with_gap_between_training_and_validation_errors():
    ones = np.ones(1)
    intervals = IntervalModel(ErrorScale(ones, ones), ones, ones, False, mean_root_error=2.0)
    scores = [
        adjust_to_final_model(intervals, error * ones, ones, unseen_fraction=0.25).scores[0]
        for error in (9, 4, 0)
    ]
    assert scores == pytest.approx([1, 1, np.sqrt(0.9)])


def test_search_results_use_eval_metric(model):
    results = pd.DataFrame(model.cv_results_)
    best = results.iloc[model.best_index_]
    assert (best["metric"], best["rank_test_score"]) == ("mae", 1)
    assert best["params"] == model.best_params_
    assert model.best_score_ == best["mean_test_score"] == results["mean_test_score"].min()
    assert best.filter(like="split").mean() == pytest.approx(model.best_score_, rel=0.01)
    assert model.best_score_ == pytest.approx(2.75 * np.sqrt(2 / np.pi), rel=0.1)


def test_record_survives_saving_and_pickling(model):
    loaded = GPUBoostRegressor().load_model(get_saved_model_bytes(model))
    for estimator in (loaded, pickle.loads(pickle.dumps(model))):
        np.testing.assert_array_equal(estimator.predict_interval(X), model.predict_interval(X))
        assert estimator.best_score_ == model.best_score_


def test_record_is_not_served_for_other_trees(model, short_search):
    class StopTraining(TrainingCallback):
        def after_iteration(self, model, epoch, evals_log):
            return True

    for estimator in (
        GPUBoostRegressor(n_estimators=1).fit(X, Y),
        GPUBoostRegressor(n_estimators=1).fit(X, Y, xgb_model=model),
        GPUBoostRegressor().load_model(model.get_booster()[:5].save_raw()),
        clone(model).set_params(callbacks=[StopTraining()]).fit(X, Y),
    ):
        assert not hasattr(estimator, "best_score_")
        with pytest.raises(ValueError, match="no prediction intervals"):
            estimator.predict_interval(X)


@pytest.mark.usefixtures("short_search")
def test_each_target_has_intervals():
    X_test, y_test = make_heteroscedastic_data(3000, seed=2)
    model = GPUBoostRegressor(max_depth=2, learning_rate=0.3).fit(X, np.c_[Y, 100 * np.abs(Y)])
    bounds = model.predict_interval(X_test, 0.8)
    coverages = is_covered(bounds, np.c_[y_test, 100 * np.abs(y_test)]).mean(axis=0)
    np.testing.assert_allclose(coverages, 0.8, atol=0.06)
    assert bounds[:, 1].min() >= 0


@pytest.mark.usefixtures("short_search")
def test_maximized_metric_ranks_highest_score_first():
    model = GPUBoostClassifier(eval_metric="auc", max_depth=2).fit(X, Y > 0)
    results = model.cv_results_
    assert model.best_score_ == results["mean_test_score"].max() > 0.6
    assert results["rank_test_score"][model.best_index_] == 1


@pytest.mark.usefixtures("short_search")
def test_gpu_input_with_duplicates_gives_intervals_of_numpy(cuda_backend):
    cupy = cuda_backend._cupy
    rows = np.arange(420) % 400
    estimator = GPUBoostRegressor(max_depth=1, learning_rate=0.5, device="numpy")
    expected = clone(estimator).fit(X[rows], Y[rows])
    estimator.set_params(device="cuda").fit(cupy.array(X[rows]), Y[rows])
    assert get_saved_model_bytes(estimator) == get_saved_model_bytes(expected)
    bounds = estimator.predict_interval(cupy.array(X)).get()
    np.testing.assert_array_equal(bounds, expected.predict_interval(X))
    assert np.ptp(np.diff(bounds)) > 5


@pytest.mark.usefixtures("short_search")
def test_default_quantiles_are_calibrated_and_reproducible():
    X_test, y_test = make_heteroscedastic_data(3000, seed=2)
    model = GPUBoostRegressor(**QUANTILES).fit(X, Y)
    predictions = model.predict(X_test)
    np.testing.assert_allclose((y_test[:, None] < predictions).mean(axis=0), [0.1, 0.9], atol=0.035)
    assert len(model.best_params_["quantile_calibration"]) == 2
    refitted = GPUBoostRegressor(**QUANTILES, **model.best_params_).fit(X, Y)
    np.testing.assert_array_equal(refitted.predict(X_test), predictions)


@pytest.mark.parametrize("multi_strategy", ["one_output_per_tree", "multi_output_tree"])
def test_quantile_calibration_is_applied_once(multi_strategy):
    params = {"n_estimators": 2, "multi_strategy": multi_strategy, "device": "numpy", **QUANTILES}
    margins = GPUBoostRegressor(**params).fit(X, Y).predict(X, output_margin=True)
    model = GPUBoostRegressor(quantile_calibration=[(0.5, -1), (2, 3)], **params).fit(X, Y)
    expected = margins * [0.5, 2] + [-1, 3]
    np.testing.assert_allclose(model.predict(X, output_margin=True), expected)
    continued = GPUBoostRegressor(n_estimators=1).fit(X, Y, xgb_model=model)
    np.testing.assert_allclose(
        continued.predict(X, output_margin=True, iteration_range=(0, 2)), expected
    )
    with pytest.raises(ValueError, match="for each quantile_alpha"):
        GPUBoostRegressor(quantile_calibration=[(1, 0)], **params).fit(X, Y)


def test_resumed_checkpoint_of_search_is_calibrated(tmp_path, short_search):
    X = np.random.default_rng(0).normal(size=(100, 2))
    y = X[:, 0] + np.sin(9 * X[:, 1])
    params = {"objective": "reg:quantileerror", "quantile_alpha": 0.9, "device": "numpy"}
    callbacks = [TrainingCheckPoint(tmp_path, interval=1)]
    model = GPUBoostRegressor(learning_rate=0.3, max_depth=1, callbacks=callbacks, **params)
    n_rounds = model.fit(X, y).get_booster().num_boosted_rounds()
    resumed = GPUBoostRegressor(n_estimators=n_rounds - 2, **params)
    resumed.fit(X, y, xgb_model=tmp_path / "model_1.json")
    np.testing.assert_array_equal(resumed.predict_interval(X), model.predict_interval(X))


def test_resumed_checkpoint_applies_an_explicit_calibration_once(tmp_path):
    X, y = make_linear_data()
    params = QUANTILES | {"quantile_calibration": [[1.1, -2], [0.9, 3]], "device": "numpy"}
    callbacks = [TrainingCheckPoint(tmp_path, interval=1)]
    model = GPUBoostRegressor(n_estimators=4, callbacks=callbacks, **params).fit(X, y)
    resumed = GPUBoostRegressor(n_estimators=2, **params)
    resumed.fit(X, y, xgb_model=tmp_path / "model_1.json")
    assert get_saved_model_bytes(resumed) == get_saved_model_bytes(model)
    continued = GPUBoostRegressor(n_estimators=1, **params).fit(X, y, xgb_model=resumed)
    np.testing.assert_array_equal(continued.predict(X, iteration_range=(0, 4)), model.predict(X))


def test_intervals_of_a_logistic_regression_are_probabilities():
    X, y = make_linear_data(n_rows=80)
    model = GPUBoostRegressor(objective="reg:logistic", max_depth=1, learning_rate=0.3)
    bounds = model.fit(X, (y > 0).astype(float)).predict_interval(X, coverage=0.95)
    assert (bounds.min(), bounds.max()) == (0, 1)
