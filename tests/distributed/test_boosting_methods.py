"""Dropout, weighted sampling and tree updates give the single-device model on a cluster."""

import pytest

from gpuboost import DMatrix, train
from gpuboost.distributed import DaskDMatrix
from gpuboost.training import gradient_sampling
from tests.distributed.partitioning import distribute_rows
from tests.tree.helpers import make_nonlinear_data

X, Y = make_nonlinear_data(500, 4)
FEATURE_WEIGHTS = [1, 2, 3, 4]
PARAMS = {"max_depth": 3, "colsample_bynode": 0.5, "device": "numpy"}


@pytest.mark.parametrize(
    "params",
    [
        {"rate_drop": 0.5, "subsample": 0.4, "sampling_method": "gradient_based"},
        {"process_type": "update", "updater": "refresh,prune", "gamma": 3},
    ],
)
def test_cluster_matches_local_training(client, on_device, set_worker_count, monkeypatch, params):
    monkeypatch.setattr(gradient_sampling, "_MIN_REFERENCE_ROWS", 100)
    monkeypatch.setattr(gradient_sampling, "_MIN_SAMPLED_REFERENCE_ROWS", 1)
    set_worker_count(3)
    initial = train(PARAMS, DMatrix(X[:200], Y[:200]), 3)
    dtrain = DMatrix(X, Y, feature_weights=FEATURE_WEIGHTS)
    expected = train(PARAMS | params, dtrain, 3, xgb_model=initial)
    collections = [distribute_rows(client, values, [3, 3, 90, 400], 3) for values in (X, Y)]
    dtrain = DaskDMatrix(client, *collections, feature_weights=FEATURE_WEIGHTS)
    actual = train(PARAMS | params | on_device, dtrain, 3, xgb_model=initial)
    assert actual.save_raw() == expected.save_raw()
