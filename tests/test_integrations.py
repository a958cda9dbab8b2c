"""``to_xgboost``, the Optuna callback, and the errors for other libraries' names."""

import numpy as np
import pytest

from gpuboost import DMatrix, GPUBoostClassifier, GPUBoostRanker, GPUBoostRegressor, cv, train
from gpuboost.callback import OptunaPruningCallback
from tests.datasets import make_linear_data

X, Y = make_linear_data(100, noise=1.0)
LABELS = np.digitize(Y, [-1, 1])
SMALL_PARAMS = {"max_depth": 2, "device": "numpy"}


@pytest.mark.parametrize(
    ("estimator_class", "class_name"),
    [
        (GPUBoostClassifier, "XGBClassifier"),
        (GPUBoostRegressor, "XGBRegressor"),
        (GPUBoostRanker, "XGBRanker"),
    ],
)
def test_to_xgboost_gives_same_predictions_and_shap_values(estimator_class, class_name):
    xgboost = pytest.importorskip("xgboost")
    shap = pytest.importorskip("shap")
    options = {"qid": np.arange(100) // 20} if estimator_class is GPUBoostRanker else {}
    model = estimator_class(n_estimators=2, n_jobs=1, **SMALL_PARAMS).fit(X, LABELS, **options)
    converted = model.to_xgboost()
    assert type(converted) is getattr(xgboost, class_name)
    np.testing.assert_allclose(converted.predict(X), model.predict(X), atol=1e-6)
    expected = model.explain(X).to_shap().values
    for xgboost_model in (converted, model.get_booster().to_xgboost()):
        values = shap.TreeExplainer(xgboost_model).shap_values(X)
        np.testing.assert_allclose(values, expected, atol=1e-6)


def run_fit(callback):
    model = GPUBoostRegressor(n_estimators=5, callbacks=[callback], **SMALL_PARAMS)
    return model.fit(X, Y, eval_set=[(X, Y)]).evals_result()["validation_0"]["rmse"]


def run_train(callback):
    data = DMatrix(X, Y)
    history = {}
    train(SMALL_PARAMS, data, 5, [(data, "all")], evals_result=history, callbacks=[callback])
    return history["all"]["rmse"]


def run_cv(callback):
    return list(cv(SMALL_PARAMS, DMatrix(X, Y), 5, nfold=2, callbacks=[callback])["test-rmse-mean"])


@pytest.mark.parametrize(
    ("run", "key"), [(run_fit, "validation_0-rmse"), (run_train, None), (run_cv, "test-rmse")]
)
def test_optuna_callback_reports_scores_and_prunes(run, key):
    optuna = pytest.importorskip("optuna")
    scores = run(OptunaPruningCallback(optuna.create_study().ask(), key))
    study = optuna.create_study(pruner=optuna.pruners.ThresholdPruner(lower=scores[1]))
    study.optimize(lambda trial: run(OptunaPruningCallback(trial, key))[-1], n_trials=1)
    assert study.trials[0].state == optuna.trial.TrialState.PRUNED
    assert study.trials[0].intermediate_values == dict(enumerate(scores[:3]))


def test_optuna_callback_reports_unknown_key_and_opposite_direction():
    optuna = pytest.importorskip("optuna")
    study = optuna.create_study(direction="maximize")
    with pytest.raises(ValueError, match=r"'all-auc'.*\['all-rmse'\]"):
        run_train(OptunaPruningCallback(study.ask(), "all-auc"))
    with pytest.warns(UserWarning, match="direction is maximize"):
        run_train(OptunaPruningCallback(study.ask()))


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"feature_fraction": 0.8}, "use colsample_bytree"),
        ({"min_child_samples": 5}, "use min_child_weight"),
        ({"l2_leaf_reg": 3}, "use reg_lambda"),
        ({"path_smooth": 1}, "no equivalent"),
        ({"objective": "regression_l1"}, "use 'reg:absoluteerror'"),
        ({"objective": "Quantile:alpha=0.1"}, "use 'reg:quantileerror' with quantile_alpha"),
        ({"eval_metric": "binary_logloss"}, "use 'logloss'"),
        ({"eval_metric": "RMSE"}, "use 'rmse'"),
    ],
)
def test_lightgbm_or_catboost_name_error_gives_equivalent(params, message):
    with pytest.raises(ValueError, match=message):
        train(params, DMatrix(X, Y), 1)
    with pytest.raises((TypeError, ValueError), match=message):
        GPUBoostRegressor(n_estimators=1, **params).fit(X, Y)
