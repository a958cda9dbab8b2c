"""``Booster.update``, ``boost``, ``eval_set`` and the configuration."""

import json
import pickle

import numpy as np
import pytest
import scipy.sparse

import gpuboost
from gpuboost import Booster, DMatrix
from gpuboost.booster import session

PARAMS = {"device": "numpy", "max_depth": 2, "subsample": 0.8, "colsample_bynode": 0.7, "seed": 3}


def make_dmatrix(seed=0, n_classes=2, n_rows=80, **options):
    generator = np.random.default_rng(seed)
    X = generator.normal(size=(n_rows, 3))
    y = np.argsort(np.argsort(X[:, 0] + generator.normal(size=n_rows))) * n_classes // n_rows
    return DMatrix(X, y, **options)


def run_updates(booster, dtrain, n_rounds, fobj=None):
    for iteration in range(n_rounds):
        booster.update(dtrain, iteration, fobj)
    return booster


def compute_squared_error_gradients(margins, dmatrix):
    return margins - dmatrix.get_label(), np.ones_like(margins)


def compute_max_prediction(y_pred, dmatrix):
    return "max", y_pred.max()


def parse_scores(line):
    return {name: float(score) for name, score in (entry.split(":") for entry in line.split()[1:])}


@pytest.fixture
def created_states(monkeypatch):
    states = []
    create_state = session.TrainingState

    def record_state(*arguments):
        states.append(create_state(*arguments))
        return states[-1]

    monkeypatch.setattr(session, "TrainingState", record_state)
    return states


def test_updates_and_scores_equal_train(on_device, created_states):
    params = PARAMS | {"objective": "binary:logistic", "eval_metric": "logloss"}
    dtrain = make_dmatrix()
    evals = [(dtrain, "train"), (make_dmatrix(1), "valid")]
    history = {}
    expected = gpuboost.train(params, dtrain, 5, evals, evals_result=history)
    booster = Booster(params | on_device, [dtrain])
    for iteration in range(5):
        booster.update(dtrain, iteration)
        assert parse_scores(booster.eval_set(evals, iteration)) == {
            f"{name}-logloss": scores["logloss"][iteration] for name, scores in history.items()
        }
    assert len(created_states) == 2  # the second one includes the eval set
    assert booster.save_raw() == expected.save_raw()
    assert booster.reset().save_raw() == expected.save_raw()


@pytest.mark.parametrize(
    ("params", "dtrain"),
    [
        ({"objective": "multi:softprob", "num_parallel_tree": 2}, make_dmatrix(n_classes=3)),
        ({"num_class": 3, "multi_strategy": "multi_output_tree"}, make_dmatrix(n_classes=3)),
        ({}, make_dmatrix(feature_weights=[1, 0.1, 3])),
        ({"objective": "rank:ndcg"}, make_dmatrix(qid=np.arange(80) % 7)),
        ({"objective": "reg:absoluteerror"}, make_dmatrix(weight=np.arange(80) % 3)),
        ({}, DMatrix(scipy.sparse.random(80, 4, 0.5, "csr", random_state=0), np.arange(80))),
        ({}, gpuboost.QuantileDMatrix(np.arange(80.0)[:, None], np.arange(80), max_bin=4)),
    ],
)
def test_updates_resume_after_pickling(params, dtrain, created_states):
    booster = run_updates(Booster(PARAMS | params), dtrain, 2)
    copy = run_updates(pickle.loads(pickle.dumps(booster)), dtrain, 2)
    run_updates(booster, dtrain, 2)
    assert len(created_states) == 2
    assert booster.save_raw() == copy.save_raw()
    assert booster.save_raw() == gpuboost.train(PARAMS | params, dtrain, 4).save_raw()


def test_boost_equals_custom_objective(on_device):
    dtrain = make_dmatrix()
    expected = gpuboost.train(PARAMS, dtrain, 3, obj=compute_squared_error_gradients)
    booster = Booster(PARAMS | on_device, [dtrain])
    for iteration in range(3):
        margins = booster.predict(dtrain, output_margin=True, training=True)
        grad, hess = compute_squared_error_gradients(margins, dtrain)
        margins[:] = np.nan  # a copy of the training state
        booster.boost(dtrain, iteration, grad=grad, hess=hess)
    assert booster.save_raw() == expected.save_raw()


def test_update_applies_new_parameters_and_labels():
    dtrain = make_dmatrix()
    booster = run_updates(Booster(PARAMS), dtrain, 1)
    expected = gpuboost.train(PARAMS, dtrain, 1)
    for params in ({"eta": 0.1}, {"max_depth": 3}, {}):
        if not params:
            dtrain.set_label(1 - dtrain.get_label())
        booster.set_param(params)
        booster.update(dtrain, 0)
        expected = gpuboost.train({"device": "numpy", **params}, dtrain, 1, xgb_model=expected)
        assert booster.save_raw() == expected.save_raw()


def test_callback_changes_tree_parameters(on_device):
    class IncreaseDepth(gpuboost.callback.TrainingCallback):
        def after_iteration(self, model, epoch, evals_log):
            model.set_param({"max_depth": 3})

    dtrain = make_dmatrix()
    evals = [(make_dmatrix(1), "valid")]
    booster = gpuboost.train(PARAMS | on_device, dtrain, 3, evals, callbacks=[IncreaseDepth()])
    first_round = gpuboost.train(PARAMS, dtrain, 1)
    expected = gpuboost.train(PARAMS | {"max_depth": 3}, dtrain, 2, xgb_model=first_round)
    assert booster.save_raw() == expected.save_raw()
    with pytest.raises(ValueError, match="max_depth cannot be changed"):
        gpuboost.cv(PARAMS, dtrain, 2, callbacks=[IncreaseDepth()])


def test_updates_with_dropout_equal_train():
    params = PARAMS | {"rate_drop": 0.5}
    dtrain = make_dmatrix()
    dvalid = make_dmatrix(1)
    booster = Booster(params)
    for iteration in range(5):
        booster.update(dtrain, iteration)
        booster.eval(dvalid)
    assert booster.save_raw() == gpuboost.train(params, dtrain, 5).save_raw()
    with pytest.raises(ValueError, match="pass fobj to update"):
        booster.boost(dtrain, 5, np.ones(80), np.ones(80))


def test_num_target_must_match_labels():
    with pytest.raises(ValueError, match="num_target is 2, but the labels have 1"):
        gpuboost.train(PARAMS | {"num_target": 2}, make_dmatrix())


def test_failed_round_keeps_earlier_rounds():
    dtrain = make_dmatrix()
    booster = run_updates(Booster(PARAMS), dtrain, 2, compute_squared_error_gradients)
    with pytest.raises(ValueError, match="NaN"):
        booster.boost(dtrain, 2, np.full(80, np.nan), np.ones(80))
    run_updates(booster, dtrain, 1, compute_squared_error_gradients)
    expected = gpuboost.train(PARAMS, dtrain, 3, obj=compute_squared_error_gradients)
    assert booster.save_raw() == expected.save_raw()


@pytest.mark.parametrize("output_margin", [False, True])
def test_eval_set_passes_margins_or_predictions(output_margin):
    dtrain = make_dmatrix()
    booster = run_updates(Booster(PARAMS | {"objective": "binary:logistic"}), dtrain, 2)
    expected = booster.copy().predict(dtrain, output_margin=output_margin).max()
    for model in (booster, booster.copy()):
        line = model.eval_set([(dtrain, "train")], 0, compute_max_prediction, output_margin)
        assert parse_scores(line)["train-max"] == expected


def test_config_round_trip_trains_same_model():
    params = PARAMS | {
        "objective": "reg:quantileerror",
        "quantile_alpha": [1 / 3, 0.9],
        "monotone_constraints": (1, 0, 0),
        "interaction_constraints": [[0, 1], [2]],
        "eval_metric": "mae",
    }
    dtrain = make_dmatrix()
    expected = gpuboost.train(params, dtrain, 2)
    booster = Booster()
    booster.load_config(expected.save_config())
    run_updates(booster, dtrain, 2)
    assert booster.save_raw() == expected.save_raw()
    assert booster.save_config() == expected.save_config()


def test_config_is_compatible_with_xgboost():
    xgboost = pytest.importorskip("xgboost")
    dtrain = make_dmatrix()
    params = {"objective": "binary:logistic", "max_depth": 2, "eta": 0.5, "scale_pos_weight": 2}
    reference = xgboost.train(params, xgboost.DMatrix(np.eye(80, 3), dtrain.get_label()), 1)
    booster = Booster()
    booster.load_config(reference.save_config())
    booster.set_param("device", "numpy")
    learner = json.loads(run_updates(booster, dtrain, 1).save_config())["learner"]
    expected_learner = json.loads(reference.save_config())["learner"]
    assert learner["objective"]["reg_loss_param"]["scale_pos_weight"] == "2.0"
    assert learner["metrics"] == expected_learner["metrics"]
    for name in ("max_depth", "eta", "lambda"):
        assert (
            learner["gradient_booster"]["tree_train_param"][name]
            == expected_learner["gradient_booster"]["tree_train_param"][name]
        )


@pytest.mark.parametrize("config", ["", "{}", '{"learner": 1}'])
def test_invalid_config_is_rejected(config):
    with pytest.raises(ValueError, match="config is not"):
        Booster().load_config(config)


def test_numbers_can_be_strings():
    strings = {"max_depth": "2", "eta": "1e-1", "quantile_alpha": "[0.2, 0.8]", "nthread": "1"}
    numbers = {"max_depth": 2, "eta": 0.1, "quantile_alpha": [0.2, 0.8], "nthread": 1}
    params = PARAMS | {"objective": "reg:quantileerror", "validate_parameters": "true"}
    models = [gpuboost.train(params | values, make_dmatrix(), 1) for values in (strings, numbers)]
    assert models[0].save_raw() == models[1].save_raw()
    with pytest.raises(TypeError, match="max_depth must be an integer"):
        Booster({"max_depth": "2.5"})


def test_cv_callback_receives_truncated_folds():
    class CollectFolds(gpuboost.callback.TrainingCallback):
        def after_training(self, model):
            self.folds = model.cvfolds
            return model

    callback = CollectFolds()
    result = gpuboost.cv(
        PARAMS, make_dmatrix(), 30, early_stopping_rounds=2, callbacks=[callback], as_pandas=False
    )
    scores = [parse_scores(fold.bst.eval(fold.dtest))["eval-rmse"] for fold in callback.folds]
    assert len(result["test-rmse-mean"]) < 28
    assert np.mean(scores) == pytest.approx(result["test-rmse-mean"][-1], rel=1e-12)
    assert [fold.dtrain.num_row() + fold.dtest.num_row() for fold in callback.folds] == [80] * 3
