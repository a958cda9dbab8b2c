"""Growth policies, leaf limits and leaf values."""

import heapq
from functools import cache

import numpy as np
import pytest

from gpuboost import GPUBoostRegressor
from tests.datasets import make_linear_data
from tests.emulator import fake_cupy
from tests.tree.helpers import fit_forest, make_nonlinear_data


@cache
def fit_tree_without_leaf_limit(max_depth):
    X, y = make_nonlinear_data()
    return fit_forest(X, y, max_depth=max_depth, colsample_bynode=0.5)


def list_sequential_split_gains(tree, max_leaves, grow_policy):
    """Return the gains of the splits of ``tree`` that a sequential search makes, in its order."""
    gains = []
    heap = [(0, 0)]  # (negated priority, node)
    while heap and len(gains) < max_leaves - 1:
        _, node = heapq.heappop(heap)
        gains.append(tree.gain[node])
        for child in (tree.left[node], tree.left[node] + 1):
            if tree.left[child] >= 0:
                priority = tree.gain[child] if grow_policy == "lossguide" else 0
                heapq.heappush(heap, (-priority, child))
    return gains


@pytest.mark.parametrize("max_leaves", [1, 2, 7, 40, 200])
@pytest.mark.parametrize("max_depth", [0, 8])
@pytest.mark.parametrize("grow_policy", ["lossguide", "depthwise"])
def test_max_leaves_matches_sequential_growth(max_leaves, max_depth, grow_policy):
    X, y = make_nonlinear_data()
    full_tree = fit_tree_without_leaf_limit(max_depth)
    expected_gains = list_sequential_split_gains(full_tree, max_leaves, grow_policy)
    tree = fit_forest(
        X,
        y,
        grow_policy=grow_policy,
        max_leaves=max_leaves,
        max_depth=max_depth,
        colsample_bynode=0.5,
    )
    split_nodes = np.flatnonzero(tree.left >= 0)
    split_order = np.argsort(tree.left[split_nodes])
    assert tree.gain[split_nodes[split_order]].tolist() == expected_gains


@pytest.mark.parametrize(
    "params",
    [
        {"grow_policy": "lossguide", "max_leaves": 20, "max_depth": 0},
        {"subsample": 0.5},
        {"subsample": 0.5, "grow_policy": "lossguide", "max_leaves": 9, "num_parallel_tree": 2},
    ],
)
def test_training_margins_match_predictions(on_device, params):
    X, y = make_nonlinear_data()
    model = GPUBoostRegressor(n_estimators=3, **params, **on_device)
    history = model.fit(X, y, eval_set=[(X, y), (X.copy(), y)]).evals_result()
    assert history["validation_0"] == history["validation_1"]
    expected_rmse = np.sqrt(np.mean((model.predict(X) - y) ** 2))
    assert history["validation_0"]["rmse"][-1] == pytest.approx(expected_rmse, rel=1e-7)


def test_lossguide_does_not_download_once_per_leaf(emulator):
    X, y = make_nonlinear_data()
    fake_cupy.call_counts.clear()
    forest = fit_forest(X, y, grow_policy="lossguide", max_leaves=255, max_depth=0, device="cuda")
    assert len(forest.left) == 509
    assert fake_cupy.call_counts["download"] < 50


def test_parallel_trees_are_averaged():
    X, y = make_linear_data()
    single_model = GPUBoostRegressor(n_estimators=2, num_parallel_tree=1).fit(X, y)
    parallel_model = GPUBoostRegressor(n_estimators=2, num_parallel_tree=4).fit(X, y)
    assert parallel_model.apply(X).shape == (300, 8)
    assert parallel_model.get_booster().num_boosted_rounds() == 2
    assert parallel_model.predict(X) == pytest.approx(single_model.predict(X), abs=1e-6)


def test_max_delta_step_bounds_leaf_values(on_device):
    X, y = make_linear_data()
    forest = fit_forest(X, y, max_delta_step=0.5, learning_rate=0.1, **on_device)
    assert np.abs(forest.value).max() == 0.05


@pytest.mark.parametrize(
    "params",
    [
        {"monotone_constraints": (1, -1, 0, 0, 0, 0)},
        {"max_delta_step": 0.7},
        {"reg_alpha": 3},
        {"max_delta_step": 0.7, "reg_alpha": 3},
        {"interaction_constraints": "[[0, 1], [1, 2, 3]]"},
        {"grow_policy": "lossguide", "max_leaves": 20, "max_depth": 0},
        {"max_leaves": 11},
    ],
)
def test_predictions_match_xgboost(params):
    # With both of these parameters, XGBoost 3.2 and 3.5 grow different trees.
    has_both = {"max_delta_step", "reg_alpha"} <= params.keys()
    xgboost = pytest.importorskip("xgboost", minversion="3.5" if has_both else None)
    X, y = make_nonlinear_data()
    params = {"n_estimators": 5, "max_depth": 4, "min_child_weight": 10, **params}
    actual = GPUBoostRegressor(**params).fit(X, y).predict(X)
    expected = xgboost.XGBRegressor(**params).fit(X, y).predict(X)
    np.testing.assert_allclose(actual, expected, atol=1e-4)
