"""Validation splits and prediction intervals on a cluster equal those on one device."""

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.model_selection import GroupKFold

from gpuboost import GPUBoostClassifier, GPUBoostRegressor
from gpuboost.data import split_groups
from gpuboost.engine import calibration
from gpuboost.tuning import interval_calibration
from tests.datasets import get_saved_model_bytes, make_linear_data
from tests.distributed.partitioning import distribute_rows

SPLIT_INDICES = [3, 3, 90, 91, 301]  # these divide runs


@pytest.mark.usefixtures("set_worker_count")
@pytest.mark.parametrize(("cv", "groups"), [(None, None), (GroupKFold(3), np.arange(480) % 40)])
def test_holdout_set_does_not_depend_on_partitions(client, monkeypatch, cv, groups):
    monkeypatch.setattr(split_groups, "_MIN_SAMPLE_ROWS", 300)
    monkeypatch.setattr(split_groups, "_SAMPLE_SIZE_FACTOR", 0)
    X, signal = make_linear_data(100, 6)
    X = np.repeat(X, 4, axis=0) + 0.02 * make_linear_data(400, 6, seed=1)[0]
    rows = np.arange(480) % 400  # runs, of which some are duplicated
    X, y = X[rows], np.repeat(signal > 0, 4)[rows]
    estimator = GPUBoostClassifier(
        n_estimators=1, max_depth=1, early_stopping_rounds=1, cv=cv, device="numpy"
    )
    expected = clone(estimator).fit(X, y, groups=groups)
    assert "row hash" in expected.get_booster().attr("held_out")
    estimator.fit(distribute_rows(client, X, SPLIT_INDICES, 3), y, groups=groups)
    assert get_saved_model_bytes(estimator) == get_saved_model_bytes(expected)


@pytest.mark.usefixtures("set_worker_count", "short_search")
def test_intervals_do_not_depend_on_partitions(client, monkeypatch):
    monkeypatch.setattr(interval_calibration, "_MAX_STEPS", 1)
    monkeypatch.setattr(calibration, "_MIN_ADJUSTED_ROWS", 0)
    monkeypatch.setattr(calibration, "_TRAINING_ERROR_ROWS", 200)
    X, y = make_linear_data(400)
    y += 5 * (X[:, 2] > 0) * np.random.default_rng(1).normal(size=400)
    weights = np.arange(400) % 4
    estimator = GPUBoostRegressor(max_depth=1, learning_rate=0.5, device="numpy")
    expected = clone(estimator).fit(X, y, weights)
    X_dask = distribute_rows(client, X, SPLIT_INDICES, 2)
    estimator.fit(X_dask, y, weights)
    assert get_saved_model_bytes(estimator) == get_saved_model_bytes(expected)
    bounds = estimator.predict_interval(X_dask, 0.8).compute()
    np.testing.assert_array_equal(bounds, expected.predict_interval(X, 0.8))
