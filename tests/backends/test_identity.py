"""Every backend saves a byte-identical model and returns identical predictions."""

import numpy as np
import pytest

from gpuboost import GPUBoostClassifier, GPUBoostRegressor
from gpuboost.backends.cuda import CudaBackend, chunks
from gpuboost.backends.numpy import HostBackendMixin
from tests.datasets import (
    assert_same_as_numpy,
    get_saved_model_bytes,
    make_linear_data,
    make_random_case,
)
from tests.emulator import fake_cupy

BASIC_SEEDS = range(51)
ADVANCED_SEEDS = range(100, 151)


def get_forest(model):
    return model.get_booster().model.forest


@pytest.mark.parametrize("seed", BASIC_SEEDS)
def test_random_case_matches_numpy(on_fast_device, seed):
    fake_cupy.set_schedule_seed(seed)
    estimator, X, y, weights = make_random_case(seed)
    assert_same_as_numpy(estimator, on_fast_device, X, y, cache_key=seed, sample_weight=weights)


@pytest.mark.parametrize("seed", ADVANCED_SEEDS)
def test_sampling_constraints_and_leaf_limits_match_numpy(on_fast_device, seed):
    fake_cupy.set_schedule_seed(seed)
    estimator, X, y, weights = make_random_case(seed, has_advanced_params=True)
    eval_set = [(X[::-1], y[::-1])]
    assert_same_as_numpy(
        estimator, on_fast_device, X, y, cache_key=seed, sample_weight=weights, eval_set=eval_set
    )


def test_random_cases_cover_every_split_type():
    forests = [
        get_forest(estimator.fit(X, y, weights))
        for estimator, X, y, weights in map(make_random_case, BASIC_SEEDS)
    ]
    assert sum(len(forest.left) > 20 for forest in forests) > 25
    assert sum((forest.n_categories > 1).any() for forest in forests) > 3
    assert sum((forest.n_categories == 1).any() for forest in forests) > 3
    assert sum((forest.categories > 255).any() for forest in forests) > 0
    assert sum(forest.missing_left.any() for forest in forests) > 20
    assert sum(np.isneginf(forest.threshold).any() for forest in forests) > 3


@pytest.mark.parametrize(("n_rows", "n_columns"), [(600_000, 2), (300_000, 20)])
def test_histogram_sums_beyond_32_bits_match_numpy(on_fast_device, n_rows, n_columns):
    # Nearly all rows are in one bin of column 1, and a few rows have large weights.
    X, y = make_linear_data(n_rows, n_columns)
    X[:, 1] = X[:, 1] > 3
    weights = np.where(np.arange(n_rows) % 997 == 0, 300.0, 1.0)
    estimator = GPUBoostRegressor(n_estimators=1, max_depth=2, base_score=-50.0)
    cache_key = ("32-bit overflow", n_columns)
    assert_same_as_numpy(estimator, on_fast_device, X, y, cache_key, sample_weight=weights)


def test_trees_deeper_than_max_async_depth_match_numpy(on_fast_device):
    X, y = make_linear_data(3000, noise=1.0)
    estimator = GPUBoostRegressor(n_estimators=2, max_depth=0, reg_lambda=0, max_bin=32)
    forest = get_forest(assert_same_as_numpy(estimator, on_fast_device, X, y, "deep trees"))
    assert forest.tree_depths.max() > CudaBackend.max_async_depth + 2
    assert len(forest.left) > 6000


@pytest.mark.parametrize(
    "growth_params",
    [{}, {"grow_policy": "lossguide", "max_leaves": 60}],
    ids=["depthwise", "lossguide"],
)
def test_histogram_budget_does_not_change_model(on_device, growth_params, monkeypatch):
    X, y = make_linear_data(500, noise=1.0)
    model = GPUBoostRegressor(
        n_estimators=2, max_depth=8, colsample_bynode=0.7, **growth_params, **on_device
    )
    expected = get_saved_model_bytes(model.fit(X, y))
    assert len(get_forest(model).left) > 200
    for budget_bytes in (1, 40_000, 150_000, 400_000):
        for backend_class in (HostBackendMixin, CudaBackend):
            monkeypatch.setattr(
                backend_class, "get_histogram_budget", lambda self, budget=budget_bytes: budget
            )
        assert get_saved_model_bytes(model.fit(X, y)) == expected, budget_bytes


@pytest.mark.parametrize("order", ["C", "F"])
def test_chunked_upload_matches_numpy(on_fast_device, order, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 1000)
    X, y = make_linear_data(500)
    estimator = GPUBoostClassifier(n_estimators=2)
    assert_same_as_numpy(estimator, on_fast_device, np.array(X, order=order), y > 0)


def test_tiles_of_several_widths_match_numpy(on_fast_device):
    X, y = make_linear_data(9000, 12)
    X[:, :9] = np.round(X[:, :9] * 70)  # one tile gets 8 features, and the others one or two
    estimator = GPUBoostRegressor(n_estimators=2, max_depth=3, max_bin=9000)
    assert_same_as_numpy(estimator, on_fast_device, X, y, "tile widths")


def test_thousands_of_categories_match_numpy(on_fast_device):
    codes = np.random.default_rng(0).integers(3000, size=6000)
    X = np.array([[f"c{code}"] for code in codes], object)
    estimator = GPUBoostRegressor(n_estimators=2, max_depth=3, max_cat_to_onehot=1)
    model = assert_same_as_numpy(estimator, on_fast_device, X, np.sin(codes), "many categories")
    assert get_forest(model).n_categories.max() == 64
