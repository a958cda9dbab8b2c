"""After ``load_model``, parameters that refer to columns stay valid for other inputs."""

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone

from gpuboost import GPUBoostRegressor

RANDOM = np.random.default_rng(0)
X = pd.DataFrame({"store": RANDOM.integers(4, size=200), "size": RANDOM.integers(9, size=200)})
Y = X["store"] % 2 * 10 - X["size"]
PARAMS = {"n_estimators": 2, "device": "numpy"}


@pytest.fixture
def loaded_estimator():
    estimator = GPUBoostRegressor(
        feature_types=["c", "float"], monotone_constraints={"size": 1}, **PARAMS
    )
    return GPUBoostRegressor(device="numpy").load_model(
        estimator.fit(X, Y).get_booster().save_raw()
    )


def get_column_kinds(estimator):
    return estimator.get_booster().model.schema.column_kinds.tolist()


def test_clone_keeps_feature_types_by_name(loaded_estimator):
    estimator = clone(loaded_estimator).fit(X[["size", "store"]], Y)
    assert get_column_kinds(estimator) == ["float64", "category"]


def test_types_of_new_columns_are_inferred(loaded_estimator):
    loaded_estimator.fit(X.assign(city=["a", "b"] * 100, area=X["size"] / 2), Y)
    assert get_column_kinds(loaded_estimator) == ["category", "float64", "category", "float64"]


def test_constraints_apply_to_an_array(loaded_estimator):
    expected = loaded_estimator.predict(X)
    np.testing.assert_array_equal(loaded_estimator.fit(X.values, Y).predict(X.values), expected)
