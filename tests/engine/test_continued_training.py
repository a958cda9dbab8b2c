"""Continue training from ``xgb_model`` or from ``base_margin``."""

import numpy as np
import pytest

from gpuboost import GPUBoostClassifier, train
from gpuboost.callback import LearningRateScheduler
from tests.datasets import get_saved_model_bytes, make_linear_data
from tests.objectives.cases import OBJECTIVE_CASES, make_case_dmatrix

X, Y = make_linear_data(600, noise=2.0)
CLASS_INDICES = np.digitize(Y, [-1, 1])


@pytest.mark.parametrize("case_name", ["absolute", "quantiles", "softprob", "cox", "ndcg mean"])
def test_continuing_saved_model_equals_uninterrupted_training(on_device, case_name):
    params = {
        **OBJECTIVE_CASES[case_name].params,
        "subsample": 0.7,
        "colsample_bytree": 0.7,
        "colsample_bynode": 0.7,
        "random_state": 3,
        "max_depth": 3,
        "monotone_constraints": {"f2": 1},
    }
    callbacks = [LearningRateScheduler(lambda epoch: 0.5 / (1 + epoch))]

    def train_to_bytes(params, n_rounds, xgb_model=None):
        data = make_case_dmatrix(case_name)
        return train(params, data, n_rounds, xgb_model=xgb_model, callbacks=callbacks).save_raw()

    initial_model = train_to_bytes({**params, **on_device}, 2)
    assert train_to_bytes(on_device, 2, initial_model) == train_to_bytes(params, 4)


def test_continued_training_preserves_initial_model_and_classes():
    y = np.array(["a", "b", "c"])[CLASS_INDICES]
    initial = GPUBoostClassifier(n_estimators=50, early_stopping_rounds=2).fit(X, y)
    initial_bytes = get_saved_model_bytes(initial)
    continued = GPUBoostClassifier(n_estimators=3).fit(X[y != "a"], y[y != "a"], xgb_model=initial)
    assert continued.get_booster().num_boosted_rounds() == initial.best_iteration + 4
    assert continued.classes_.tolist() == ["a", "b", "c"]
    assert get_saved_model_bytes(initial) == initial_bytes
    assert not hasattr(continued, "best_iteration")
    with pytest.raises(ValueError, match="class d"):
        continued.fit(X[:2], ["a", "d"], xgb_model=initial)
    with pytest.raises(ValueError, match="objective"):
        GPUBoostClassifier(objective="binary:hinge").fit(X, y, xgb_model=initial)


def test_base_margin_is_equivalent_to_earlier_rounds(on_device):
    def fit_model(n_rounds, **fit_kwargs):
        model = GPUBoostClassifier(n_estimators=n_rounds, max_depth=2, **on_device)
        return model.fit(X, CLASS_INDICES, **fit_kwargs)

    eval_set = [(X[:50], CLASS_INDICES[:50])]
    margins = fit_model(2).predict(X, output_margin=True)
    continued = fit_model(
        2, base_margin=margins, eval_set=eval_set, base_margin_eval_set=[margins[:50]]
    )
    uninterrupted = fit_model(4, eval_set=eval_set)
    np.testing.assert_array_equal(
        continued.predict_proba(X, base_margin=margins), uninterrupted.predict_proba(X)
    )
    expected_loss = uninterrupted.evals_result()["validation_0"]["mlogloss"][-1]
    assert continued.evals_result()["validation_0"]["mlogloss"][-1] == expected_loss
