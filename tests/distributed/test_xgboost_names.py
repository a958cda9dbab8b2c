"""The estimators of ``gpuboost.dask``, and pooled categories on a cluster."""

import pickle

import numpy as np
import pytest

import gpuboost as xgb
from gpuboost.data import category_pooling
from tests.distributed.partitioning import distribute_rows


@pytest.mark.usefixtures("set_worker_count")
def test_dask_estimator_pools_categories_by_global_counts(client, monkeypatch):
    monkeypatch.setattr(category_pooling, "MAX_LEVELS", 2)
    # The category 9 is the most frequent one, but occurs only once in each partition.
    X = np.array([9, 1, 1, 9, 2, 2, 9, 3, 3, 9, 4, 5], float)[:, None]
    y = X[:, 0] % 4
    params = {"n_estimators": 2, "feature_types": ["c"], "device": "numpy"}
    model = xgb.dask.DaskXGBRegressor(**params)
    model.client = client
    X_dask = distribute_rows(client, X, [3, 6, 9], 3)
    model.fit(X_dask, y)
    expected = xgb.XGBRegressor(**params).fit(X, y)
    assert model.get_booster().model.schema.columns[0].levels == (1, 9)
    assert model.get_booster().save_raw() == expected.get_booster().save_raw()
    predictions = pickle.loads(pickle.dumps(model)).predict(X_dask).compute()
    np.testing.assert_array_equal(predictions, expected.predict(X))
