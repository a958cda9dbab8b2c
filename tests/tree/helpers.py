"""Data and forest inspection for the tree growth tests."""

import numpy as np

from gpuboost import GPUBoostRegressor


def make_nonlinear_data(n_rows=2000, n_columns=6, seed=0):
    """Return X with 80 distinct values per column, and a target that is monotone in none."""
    rng = np.random.default_rng(seed)
    X = rng.integers(-40, 40, (n_rows, n_columns)) / 16
    y = np.sin(2 * X).sum(axis=1) + X[:, 0] * X[:, 1] + rng.normal(size=n_rows)
    return X, y


def fit_forest(X, y, n_estimators=1, **params):
    model = GPUBoostRegressor(n_estimators=n_estimators, **params).fit(X, y)
    return model.get_booster().model.forest


def list_leaf_paths(forest):
    """Return, for each leaf, the features of the splits from the root to it."""
    paths = []
    stack = [(root, ()) for root in forest.tree_offsets[:-1]]
    while stack:
        node, path = stack.pop()
        if forest.left[node] < 0:
            paths.append(path)
            continue
        left_child = forest.left_child_indices[node]
        child_path = (*path, forest.feature[node])
        stack.append((left_child, child_path))
        stack.append((left_child + 1, child_path))
    return paths
