"""The estimators under XGBoost's names."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.model_selection import GridSearchCV

import gpuboost as xgb
from tests.datasets import make_linear_data

X, Y = make_linear_data(60, noise=0.5)
THREE_CLASSES = np.digitize(Y, [-1, 1])
FOREST_PARAMS = {"eta": 1, "subsample": 0.8, "colsample_bynode": 0.8, "lambda": 1e-5}


def test_default_fit_equals_100_rounds_of_train():
    model = xgb.XGBRegressor(max_depth=1).fit(X, Y)
    expected = xgb.train({"max_depth": 1}, xgb.DMatrix(X, Y), 100)
    assert model.get_booster().save_raw() == expected.save_raw()
    assert model.n_estimators is None
    assert not hasattr(model, "best_params_")


def test_save_best_false_warns_and_predicts_with_best_round():
    callback = xgb.callback.EarlyStopping(2, save_best=False)
    with pytest.warns(UserWarning, match="save_best=False has no effect"):
        model = xgb.XGBRegressor(callbacks=[callback]).fit(X, Y, eval_set=[(X, -Y)])
    expected = xgb.XGBRegressor(n_estimators=1).fit(X, Y).predict(X)
    np.testing.assert_array_equal(model.predict(X), expected)
    assert (model.best_iteration, callback.save_best) == (0, False)


@pytest.mark.parametrize("name", xgb.sklearn.__all__)
def test_clone_and_pickle_keep_class_params_and_model(name):
    estimator_class = getattr(xgb, name)
    fit_options = {"group": [10] * 6} if name == "XGBRanker" else {}
    model = estimator_class(n_estimators=2, eta=0.5).fit(X, THREE_CLASSES, **fit_options)
    assert isinstance(model, xgb.XGBModel)
    assert (is_classifier(model), is_regressor(model)) == ("Class" in name, "Regr" in name)
    for other in (
        pickle.loads(pickle.dumps(model)),
        clone(model).fit(X, THREE_CLASSES, **fit_options),
    ):
        assert type(other) is estimator_class
        assert other.learning_rate == 0.5
        assert other.get_booster().save_raw() == model.get_booster().save_raw()


def test_forest_is_one_round_of_parallel_trees(tmp_path):
    model = xgb.XGBRFRegressor(n_estimators=4).fit(X, Y)
    expected = xgb.train(FOREST_PARAMS | {"num_parallel_tree": 4}, xgb.DMatrix(X, Y), 1)
    assert model.get_booster().save_raw() == expected.save_raw()
    booster = xgb.train(model.get_xgb_params(), xgb.DMatrix(X, Y), model.get_num_boosting_rounds())
    assert booster.save_raw() == expected.save_raw()

    model.save_model(tmp_path / "forest.json")
    loaded = xgb.XGBRFRegressor().load_model(tmp_path / "forest.json")
    assert loaded.fit(X, Y).get_booster().save_raw() == expected.save_raw()
    assert len(loaded.set_params(n_estimators=3).fit(X, Y).get_booster().get_dump()) == 3


def test_forest_rejects_parameters_that_it_cannot_apply():
    with pytest.raises(NotImplementedError, match="early_stopping_rounds"):
        xgb.XGBRFClassifier(early_stopping_rounds=2).fit(X, Y > 0)
    with pytest.raises(ValueError, match=r"num_parallel_tree is 3.*n_estimators"):
        xgb.XGBRFRegressor(num_parallel_tree=3).fit(X, Y)


def test_default_objective_continues_multiclass_model():
    first = xgb.XGBClassifier(n_estimators=2).fit(X, THREE_CLASSES)
    assert first.get_xgb_params()["objective"] == "multi:softprob"
    continued = xgb.XGBClassifier(n_estimators=1).fit(X, THREE_CLASSES, xgb_model=first)
    expected = xgb.XGBClassifier(n_estimators=3).fit(X, THREE_CLASSES)
    np.testing.assert_array_equal(continued.predict_proba(X), expected.predict_proba(X))


def test_assigned_booster_makes_estimator_fitted():
    model = xgb.XGBRegressor()
    model._Booster = xgb.train({}, xgb.DMatrix(X, Y), 2)
    np.testing.assert_array_equal(model.predict(X), model._Booster.predict(X))


def test_grid_search_over_subclass_parameter_and_alias():
    class ShallowRegressor(xgb.XGBRegressor):
        def __init__(self, depth=1, **params):
            super().__init__(**{**params, "max_depth": depth})
            self.depth = depth

    search = GridSearchCV(ShallowRegressor(2, n_estimators=2), {"eta": [0.01, 0.7]}, cv=2).fit(X, Y)
    assert search.best_params_ == {"eta": 0.7}
    assert search.best_estimator_.get_booster().model.forest.tree_depths.tolist() == [2, 2]


def test_dask_is_imported_on_first_use():
    pytest.importorskip("distributed")
    script = "import sys, gpuboost; assert 'dask' not in sys.modules; gpuboost.dask.DaskXGBRanker"
    subprocess.run([sys.executable, "-c", script], check=True)
