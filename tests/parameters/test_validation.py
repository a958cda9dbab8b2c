"""Parameter names and values that ``train`` and the estimators accept or reject."""

import numpy as np
import pytest

from gpuboost import DMatrix, GPUBoostClassifier, GPUBoostRegressor, train
from tests.datasets import make_linear_data

X, Y = make_linear_data(400, noise=1.0)

INVALID_VALUES = {
    "n_estimators": [-1, 2.5, "ten", True],
    "learning_rate": [np.nan, -0.1, np.inf, "fast"],
    "max_bin": [1, 70_000],
    "base_score": [0, 1.5, np.nan, [0.1, 0.2]],
    "device": ["tpu", "cuda:x", 0],
    "max_depth": [-1],
    "reg_lambda": [-1],
    "reg_alpha": [-1],
    "gamma": [-1],
    "min_child_weight": [-1],
    "max_cat_to_onehot": [0],
    "n_jobs": [1.5],
    "missing": ["?"],
    "importance_type": ["best"],
}


@pytest.mark.parametrize(
    ("name", "value"),
    [(name, value) for name, values in INVALID_VALUES.items() for value in values],
)
def test_invalid_value_error_names_parameter(name, value):
    with pytest.raises((ValueError, TypeError), match=name):
        GPUBoostClassifier(**{name: value}).fit(X, Y > 0)


def test_misspelled_estimator_parameter_error_suggests_name():
    with pytest.raises(TypeError, match=r"max_dpeth.*max_depth"):
        GPUBoostRegressor(max_dpeth=2)
    with pytest.raises(ValueError, match=r"lerning_rate.*learning_rate"):
        GPUBoostRegressor().set_params(lerning_rate=0.1)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"booster": "gblinear"}, "gblinear.*ElasticNet"),
        ({"rate_drop": 1.1}, "rate_drop must be in"),
        ({"updater": "shotgun"}, "updater must be one of.*'shotgun'"),
        ({"objective": "reg:squared"}, "Did you mean 'reg:squarederror'"),
        ({"objective": "reg:quantileerror"}, "quantile_alpha"),
        ({"max_dept": 3}, "Did you mean 'max_depth'"),
        ({"eta": 0.1, "learning_rate": 0.2}, "one parameter"),
        ({"eta": -1}, "eta"),
        ({"n_estimators": 500}, "num_boost_round"),
        ({"monotone_constraints": (1, 0, 0, 1)}, "monotone_constraints has 4"),
        ({"monotone_constraints": {"f9": 1}}, "'f9'"),
        ({"monotone_constraints": [2]}, "-1, 0 or 1"),
        ({"interaction_constraints": [[0, 3]]}, "interaction_constraints names 3"),
    ],
)
def test_train_rejects_unsupported_or_invalid_params(params, message):
    with pytest.raises(ValueError, match=message):
        train(params, DMatrix(X, Y))


def test_xgboost_compatibility_params_do_not_change_model():
    params = {
        "tree_method": "hist",
        "enable_categorical": True,
        "verbosity": 0,
        "booster": "gbtree",
    }
    assert train(params, DMatrix(X, Y)).save_raw() == train({}, DMatrix(X, Y)).save_raw()


def test_estimator_accepts_params_of_xgboost_estimator():
    xgboost = pytest.importorskip("xgboost")
    y = np.digitize(Y, [-1, 1])
    model = GPUBoostClassifier(**xgboost.XGBClassifier(n_estimators=3).get_params())
    assert model.fit(X, y).score(X, y) > 0.8
