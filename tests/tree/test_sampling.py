"""Row sampling and column sampling."""

from collections import Counter

import numpy as np
import pytest

from gpuboost import GPUBoostRegressor
from gpuboost.formulas.random import permute_index
from tests.datasets import make_linear_data
from tests.tree.helpers import fit_forest, list_leaf_paths, make_nonlinear_data


def test_subsample_differs_between_trees():
    X, y = make_linear_data(20_000)
    forest = fit_forest(X, y, n_estimators=10, subsample=0.3)
    root_covers = forest.cover[forest.tree_offsets[:-1]]
    assert root_covers == pytest.approx(6000, rel=0.05)
    assert len(set(root_covers)) > 5


def test_subsample_is_determined_by_random_state():
    X, y = make_linear_data()

    def predict_with_seed(seed):
        model = GPUBoostRegressor(n_estimators=1, subsample=0.5, random_state=seed)
        return model.fit(X, y).predict(X).tolist()

    predictions = predict_with_seed(1)
    assert predict_with_seed(1) == predictions
    assert predict_with_seed(2) != predictions


def count_used_features(**params):
    """Return the maximum feature count of a tree, that of its level 4, and that of the forest."""
    n_trees = 30
    X, y = make_nonlinear_data(n_columns=10)
    forest = fit_forest(X, y, n_estimators=n_trees, learning_rate=0, **params)
    tree_features = []
    level_features = []
    for tree_index in range(n_trees):
        paths = list_leaf_paths(forest.select_trees(np.array([tree_index])))
        tree_features.append({feature for path in paths for feature in path})
        level_features.append({path[4] for path in paths if len(path) > 4})
    forest_features = set.union(*tree_features)
    return max(map(len, tree_features)), max(map(len, level_features)), len(forest_features)


def test_column_sampling_fractions_are_nested():
    assert count_used_features(colsample_bytree=0.3) == (3, 3, 10)
    assert count_used_features(colsample_bytree=0.6, colsample_bylevel=0.34) == (6, 2, 10)
    assert count_used_features(colsample_bylevel=0.5, colsample_bynode=0.2)[1:] == (5, 10)


def test_colsample_bynode_samples_features_uniformly():
    X, y = make_nonlinear_data(n_columns=10)
    forest = fit_forest(X, y, n_estimators=500, max_depth=1, colsample_bynode=0.1)
    root_features = forest.feature[::3]
    assert min(Counter(root_features).values()) > 30


@pytest.mark.parametrize("n_indices", [1, 2, 7, 100])
def test_permute_index_is_a_permutation(n_indices):
    with np.errstate(over="ignore"):
        order = permute_index(np.arange(n_indices), np.int64(n_indices), np.uint64(5), np.True_)
    assert sorted(order) == list(range(n_indices))
