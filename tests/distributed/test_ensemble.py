"""An ensemble on a Dask cluster is the single-device model."""

from sklearn.base import clone

from gpuboost import GPUBoostRegressor
from gpuboost.training.ensemble import additive_base
from tests.datasets import get_saved_model_bytes
from tests.distributed.partitioning import distribute_rows
from tests.training.test_ensemble import PARAMS, make_data


def test_ensemble_with_sampled_base_matches_single_device(client, set_worker_count, monkeypatch):
    set_worker_count(2)
    monkeypatch.setattr(additive_base, "_MAX_VALUES", 800)
    monkeypatch.setattr(additive_base, "_NEWTON_STEPS", 2)  # each takes dozens of allreduces
    X, y = make_data()
    weights = 1.0 * (y > 0) + (y > -2)
    estimator = GPUBoostRegressor(**PARAMS | {"n_estimators": 8, "subsample": 0.8})
    expected = get_saved_model_bytes(clone(estimator).fit(X, y, weights))
    model = estimator.fit(distribute_rows(client, X, [3, 3, 90], 2), y, weights)
    assert get_saved_model_bytes(model) == expected
