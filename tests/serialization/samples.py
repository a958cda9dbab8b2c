"""Datasets, models and assertions that the tests of several formats use."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from gpuboost import GPUBoostClassifier, train
from tests.objectives.cases import OBJECTIVE_CASES, make_case_dmatrix

pd = pytest.importorskip("pandas")

GRADES = ["poor", "fair", "good", "best"]


def assert_close(actual, expected):
    """Assert equal shapes, and equal values within the rounding error of float32 sums."""
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


@cache
def get_case_booster(case):
    """Return a cached booster of three rounds for the key ``case`` of ``OBJECTIVE_CASES``."""
    params = {**OBJECTIVE_CASES[case][2], "max_depth": 3, "device": "numpy"}
    return train(params, make_case_dmatrix(case), 3)


def make_loan_data(n_rows=400, seed=0):
    """Return ``(X, y)`` with every column type that XGBoost accepts. Missing values affect y."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(
        {
            "income": rng.lognormal(size=n_rows).round(1),
            "ratio": rng.normal(size=n_rows).astype(np.float32),
            "job": pd.Categorical(rng.choice(["cook", "nurse", "pilot", "", "Vet"], n_rows)),
            "branch": pd.Categorical(rng.choice([11, 3, 40, 7], n_rows)),
            "account": pd.Categorical(rng.choice([-5, 10**12, 2], n_rows)),
            "grade": pd.Categorical(rng.choice(GRADES, n_rows), GRADES, ordered=True),
            "blank": np.full(n_rows, np.nan),
        }
    )
    y = X["income"].to_numpy() + X["ratio"].to_numpy()
    for name in X.columns[:-1]:
        is_missing = rng.random(n_rows) < 0.1
        X.loc[is_missing, name] = np.nan
        y[is_missing] += rng.normal()
        if X[name].dtype == "category":
            y += 2 * np.sin(2.0 * X[name].cat.codes.to_numpy())
    return X, y


def fit_small_estimator(X, y, estimator_class=GPUBoostClassifier, **params):
    params = {"n_estimators": 6, "max_depth": 4, "device": "numpy", **params}
    return estimator_class(**params).fit(X, y)


def clear_category_sets(booster, is_missing_left):
    """Return a copy of ``booster`` in which every split has an empty category set."""
    forest = booster.model.forest
    forest = replace(
        forest,
        n_categories=np.zeros_like(forest.n_categories),
        categories=forest.categories[:0],
        missing_left=(forest.left >= 0) & is_missing_left,
    )
    return booster._copy_with_model(replace(booster.model, forest=forest))
