"""Dropout of trees (DART): its normalization, and the state that depends on the tree scales."""

from itertools import pairwise

import numpy as np
import pytest
import scipy.sparse

from gpuboost import DMatrix, GPUBoostClassifier, train
from gpuboost.callback import TrainingCallback
from tests.datasets import assert_same_as_numpy
from tests.tree.helpers import make_nonlinear_data

X, Y = make_nonlinear_data(300, 4)
X_VALID, Y_VALID = make_nonlinear_data(100, 4, seed=1)
PARAMS = {"booster": "dart", "rate_drop": 0.3, "max_depth": 3, "device": "numpy"}


def compute_rmse(booster, X, y):
    return np.sqrt(np.mean((booster.predict(X) - y) ** 2))


@pytest.mark.parametrize("normalize_type", ["tree", "forest"])
@pytest.mark.filterwarnings("ignore:.*dart")
def test_dropping_every_tree_matches_xgboost(normalize_type):
    xgboost = pytest.importorskip("xgboost")
    params = PARAMS | {"rate_drop": 1, "normalize_type": normalize_type, "nthread": 1}
    expected = xgboost.train(params | {"device": "cpu"}, xgboost.DMatrix(X, Y), 4)
    actual = train(params, DMatrix(X, Y), 4)
    np.testing.assert_allclose(actual.predict(X), expected.inplace_predict(X), atol=1e-4)


@pytest.mark.parametrize("params", [{"rate_drop": 0}, {"skip_drop": 1, "one_drop": True}])
def test_model_without_dropped_trees_equals_plain_boosting(params):
    expected = train({"max_depth": 3, "device": "numpy"}, DMatrix(X, Y), 4).predict(X)
    np.testing.assert_array_equal(train(PARAMS | params, DMatrix(X, Y), 4).predict(X), expected)


def get_root_values(booster):
    forest = booster.model.forest
    return forest.value[forest.tree_offsets[:-1]]


class RecordModels(TrainingCallback):
    def __init__(self):
        self.models = []

    def after_iteration(self, model, epoch, evals_log):
        self.models.append(model.copy())


def count_dropped_trees(params, n_rounds):
    """Return how many earlier trees each round rescaled, from the second round."""
    recorder = RecordModels()
    params = PARAMS | {"max_depth": 1, "base_score": 50} | params
    train(params, DMatrix(X, Y), n_rounds, callbacks=[recorder])
    root_values = list(map(get_root_values, recorder.models))
    return np.array([np.sum(old != new[:-1]) for old, new in pairwise(root_values)])


@pytest.mark.parametrize("sample_type", ["uniform", "weighted"])
def test_rate_drop_and_one_drop_set_number_of_dropped_trees(sample_type):
    params = {"sample_type": sample_type, "rate_drop": 0.1}
    assert count_dropped_trees(params, 50).sum() == pytest.approx(0.1 * 49 * 25, rel=0.25)
    assert set(count_dropped_trees(params | {"rate_drop": 0, "one_drop": True}, 10)) == {1}


def test_skip_drop_is_fraction_of_rounds_without_dropout():
    counts = count_dropped_trees({"rate_drop": 1, "skip_drop": 0.75}, 61)
    assert np.mean(counts == 0) == pytest.approx(0.75, abs=0.15)


@pytest.mark.parametrize("convert", [np.asarray, scipy.sparse.csr_array])
def test_history_scores_model_of_each_round(convert):
    dtrain = DMatrix(convert(X), Y)
    evals = [(dtrain, "train"), (DMatrix(convert(X_VALID), Y_VALID), "valid")]
    history = {}
    recorder = RecordModels()
    train(PARAMS, dtrain, 8, evals, evals_result=history, callbacks=[recorder])
    for name, data in (("train", (X, Y)), ("valid", (X_VALID, Y_VALID))):
        expected = [compute_rmse(model, *data) for model in recorder.models]
        np.testing.assert_allclose(history[name]["rmse"], expected, rtol=1e-6)


def test_early_stopping_returns_model_as_it_was_in_best_round(on_device):
    params = PARAMS | {"eta": 1, "max_depth": 4} | on_device
    evals = [(DMatrix(X_VALID, Y_VALID), "valid")]
    booster = train(params, DMatrix(X, Y), 50, evals, early_stopping_rounds=3)
    expected = train(params | {"device": "numpy"}, DMatrix(X, Y), booster.best_iteration + 1)
    assert booster.best_iteration < 40
    np.testing.assert_array_equal(booster.predict(X), expected.predict(X))
    assert compute_rmse(booster, X_VALID, Y_VALID) == pytest.approx(booster.best_score)


@pytest.mark.parametrize("sample_type", ["uniform", "weighted"])
def test_continued_training_equals_single_run(sample_type):
    params = PARAMS | {"sample_type": sample_type}
    first_part = train(params, DMatrix(X, Y), 5).save_raw()
    continued = train({"device": "numpy"}, DMatrix(X, Y), 5, xgb_model=first_part)
    assert continued.save_raw() == train(params, DMatrix(X, Y), 10).save_raw()


def test_continued_training_drops_trees_whose_thresholds_are_not_bin_edges():
    initial = train({"device": "numpy"}, DMatrix(X + 0.01, Y), 3)
    dtrain = DMatrix(X_VALID, Y_VALID)
    history = {}
    params = PARAMS | {"max_bin": 4}
    booster = train(params, dtrain, 5, [(dtrain, "train")], evals_result=history, xgb_model=initial)
    assert history["train"]["rmse"][-1] == pytest.approx(compute_rmse(booster, X_VALID, Y_VALID))


@pytest.mark.parametrize("multi_strategy", ["one_output_per_tree", "multi_output_tree"])
def test_dropout_matches_numpy(on_fast_device, multi_strategy):
    estimator = GPUBoostClassifier(
        n_estimators=5, rate_drop=0.4, max_depth=2, multi_strategy=multi_strategy
    )
    eval_set = [(X_VALID, np.digitize(Y_VALID, [-1, 1]))]
    assert_same_as_numpy(estimator, on_fast_device, X, np.digitize(Y, [-1, 1]), eval_set=eval_set)
