"""A setting whose value could change a result either takes effect or raises an error."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import mean_absolute_error

from gpuboost import Booster, DMatrix, GPUBoostRanker, GPUBoostRegressor, cv, train
from gpuboost.callback import EarlyStopping, TrainingCallback
from tests.datasets import get_saved_model_bytes

NUMPY = {"device": "numpy"}
CODES = np.arange(60) % 6
X = np.column_stack([CODES, np.arange(60) // 6]).astype(float)
Y = 8.0 * (CODES == 3) + X[:, 1] / 10
X_WITH_SENTINEL = np.where(X == 3, -999, X)
QUERY_IDS = np.arange(60) // 10


def fit_regressor(X=X, xgb_model=None, **params):
    model = GPUBoostRegressor(**{"n_estimators": 2, "max_depth": 2, **NUMPY, **params})
    return model.fit(X, Y, xgb_model=xgb_model)


def evaluate_booster(booster):
    entries = [entry.split(":") for entry in booster.eval(DMatrix(X, Y)).split("\t")[1:]]
    return {name.removeprefix("eval-"): float(score) for name, score in entries}


@pytest.fixture
def xgboost_file(tmp_path):
    path = tmp_path / "xgboost.json"
    fit_regressor(np.where(X == 3, np.nan, X), base_score=0.5).save_model(path, format="xgboost")
    return path


def test_eval_uses_eval_metric_from_every_source():
    params = {**NUMPY, "eval_metric": ["mae", "rmse"]}
    trained = train(params, DMatrix(X, Y), 2)
    content = trained.save_raw()
    updated = Booster(NUMPY, model_file=content)
    assert list(evaluate_booster(updated)) == ["rmse"]
    updated.set_param([("eval_metric", "mae"), ("eval_metric", "rmse")])
    for booster in (
        trained,
        trained[:2],
        pickle.loads(pickle.dumps(trained)),
        Booster(params, model_file=content),
        GPUBoostRegressor(**params).load_model(content).get_booster(),
        updated,
    ):
        scores = evaluate_booster(booster)
        assert list(scores) == ["mae", "rmse"]
        assert scores["mae"] == pytest.approx(mean_absolute_error(Y, trained.predict(X)))
    assert not evaluate_booster(Booster({"disable_default_eval_metric": 1}, model_file=content))
    with pytest.raises(TypeError, match="eval_metric"):
        updated.set_param("eval_metric", mean_absolute_error)


@pytest.mark.parametrize(
    "change_booster",
    [
        lambda booster: booster.set_param("eval_metric", "mae"),
        lambda booster: booster.load_model(booster.save_raw()),
        lambda booster: setattr(booster, "feature_names", ["a", "b"]),
    ],
)
def test_callback_cannot_make_changes_that_training_would_discard(change_booster):
    class ChangeBooster(TrainingCallback):
        def before_training(self, model):
            change_booster(model)

    with pytest.raises(ValueError, match="during training"):
        fit_regressor(callbacks=[ChangeBooster()])


def test_booster_params_apply_to_continued_training(xgboost_file):
    params = {**NUMPY, "eta": 1, "max_depth": 1, "base_score": 0.5}
    expected = train(params, DMatrix(X, Y), 1, xgb_model=xgboost_file)
    booster = Booster(params, model_file=xgboost_file)
    assert train(NUMPY, DMatrix(X, Y), 1, xgb_model=booster).save_raw() == expected.save_raw()


@pytest.mark.parametrize(
    ("name", "value"), [("objective", "count:poisson"), ("base_score", 2), ("num_class", 3)]
)
def test_params_that_contradict_model_are_rejected(xgboost_file, name, value):
    with pytest.raises(ValueError, match=f"{name} is"):
        Booster({name: value}, model_file=xgboost_file)
    with pytest.raises(ValueError, match=f"{name} is"):
        train({name: value}, DMatrix(X, Y), 1, xgb_model=xgboost_file)


def test_load_model_keeps_params_that_file_lacks(xgboost_file):
    model = GPUBoostRegressor(missing=-999, learning_rate=0.05, **NUMPY).load_model(xgboost_file)
    assert (model.missing, model.learning_rate) == (-999, 0.05)
    expected = Booster(NUMPY, model_file=xgboost_file).predict(np.where(X == 3, np.nan, X))
    np.testing.assert_array_equal(model.predict(X_WITH_SENTINEL), expected)
    np.testing.assert_array_equal(model.get_booster().predict(X_WITH_SENTINEL), expected)
    assert model.load_model(get_saved_model_bytes(fit_regressor(eta=0.5))).learning_rate == 0.5


def test_load_model_discards_params_of_previous_file():
    content = get_saved_model_bytes(fit_regressor(missing=3, monotone_constraints=[0, 1]))
    expected = fit_regressor()
    model = GPUBoostRegressor(**NUMPY).load_model(content)
    model.load_model(get_saved_model_bytes(expected))
    assert model.monotone_constraints is None
    np.testing.assert_array_equal(model.predict(X), expected.predict(X))
    with pytest.raises(ValueError, match=r"missing is -1\.0, but the model file has 3\.0"):
        GPUBoostRegressor(missing=-1).load_model(content)


def test_load_model_restores_feature_types():
    content = get_saved_model_bytes(fit_regressor(feature_types=["c", "q"]))
    model = GPUBoostRegressor(**NUMPY).load_model(content)
    assert model.feature_types == ["c", "float"]
    assert get_saved_model_bytes(model.fit(X, Y)) == content


def test_continued_training_saves_its_missing_value():
    booster = fit_regressor(X_WITH_SENTINEL, fit_regressor(), missing=-999).get_booster()
    expected = booster.predict(np.where(X == 3, np.nan, X))
    np.testing.assert_array_equal(booster.predict(X_WITH_SENTINEL), expected)


def test_missing_nan_disables_sentinel_of_fitted_model():
    model = fit_regressor(missing=3)
    expected = model.predict(np.where(X == 3, 3.001, X))
    assert (model.predict(X) != expected).any()
    np.testing.assert_array_equal(model.get_booster().inplace_predict(X, missing=np.nan), expected)
    np.testing.assert_array_equal(model.set_params(missing=np.nan).predict(X), expected)


@pytest.mark.parametrize("data", [X, [X[:20], X[20:]]], ids=["array", "batches"])
def test_feature_types_assignment_applies_to_one_matrix(data):
    dmatrix = DMatrix(data, Y)
    subset = dmatrix.slice(np.arange(30))
    train(NUMPY, dmatrix, 1)  # caches the bins
    dmatrix.feature_types = ["c", "q"]
    expected = train(NUMPY, DMatrix(X, Y, feature_types=["c", "q"]), 1)
    assert train(NUMPY, dmatrix, 1).save_raw() == expected.save_raw()
    assert dmatrix.feature_types == ["c", "q"]
    assert train(NUMPY, subset, 1).feature_types is None


def test_save_best_false_keeps_later_rounds():
    evals = [(DMatrix(X, -Y), "valid")]
    callbacks = [EarlyStopping(2, save_best=False)]
    booster = train(NUMPY, DMatrix(X, Y), 9, evals, callbacks=callbacks)
    assert (booster.best_iteration, booster.num_boosted_rounds()) == (0, 3)
    with pytest.raises(ValueError, match="save_best"):
        fit_regressor(callbacks=callbacks)


def test_maximize_applies_to_early_stopping_callback():
    data = DMatrix(X, Y)
    booster = train(NUMPY, data, 4, [(data, "train")], maximize=True, callbacks=[EarlyStopping(2)])
    assert booster.best_iteration == 0


def test_parameter_of_another_objective_warns_if_the_objective_is_named():
    with pytest.warns(UserWarning, match="quantile_alpha has no effect with reg:absoluteerror"):
        fit_regressor(objective="reg:absoluteerror", quantile_alpha=0.9)


def test_objective_parameter_is_accepted_for_its_metric():
    model = fit_regressor(huber_slope=1e4, eval_metric="mphe")
    expected = np.mean((model.predict(X) - Y) ** 2) / 2  # the limit for a large slope
    assert evaluate_booster(model.get_booster())["mphe"] == pytest.approx(expected, rel=1e-4)


def test_fpreproc_receives_repeated_eval_metric():
    params = [*NUMPY.items(), ("eval_metric", "mae"), ("eval_metric", "rmse")]
    scores = cv(params, DMatrix(X, Y), 1, fpreproc=lambda *arguments: arguments)
    assert {"test-mae-mean", "test-rmse-mean"} <= set(scores)


def test_distributed_train_returns_history_without_evals_result():
    distributed = pytest.importorskip("gpuboost.distributed")
    data = DMatrix(X, Y)
    result = distributed.train(None, NUMPY, data, 2, [(data, "train")], evals_result=None)
    assert len(result["history"]["train"]["rmse"]) == 2


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (lambda: DMatrix(X, feature_types=["category", "q"]), "feature_types.*'category'"),
        (lambda: DMatrix(pd.DataFrame({"a": ["x"]}), feature_types=["q"]), "'q' for column 'a'"),
        (
            lambda: fit_regressor(
                X, fit_regressor(feature_types=["c", "q"]), feature_types=["q", "q"]
            ),
            "'f0' as numeric",
        ),
        (lambda: fit_regressor(quantile_alpha=0.9), "quantile_alpha has no effect"),
        (lambda: cv({"num_class": 6, "scale_pos_weight": 3}, DMatrix(X, CODES)), "no effect"),
        (lambda: DMatrix([(X, Y)], label=-Y), "label is both"),
        (lambda: cv(NUMPY, DMatrix(X, Y, qid=QUERY_IDS), stratified=True), "stratified"),
        (lambda: fit_regressor(disable_default_eval_metric="no"), "disable_default_eval_metric"),
        (lambda: GPUBoostRegressor().set_params(eta=0.1, learning_rate=0.2), "learning_rate"),
        (
            lambda: GPUBoostRanker().fit(
                X, CODES, qid=QUERY_IDS, eval_set=[(X, CODES)], eval_group=[[60]], eval_qid=[CODES]
            ),
            "eval_group or eval_qid",
        ),
    ],
)
def test_setting_that_cannot_apply_is_rejected(run, message):
    with pytest.raises(ValueError, match=message):
        run()
