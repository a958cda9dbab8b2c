"""The built-in callbacks, and subclasses of ``TrainingCallback``."""

import numpy as np
import pytest
from sklearn.base import clone

from gpuboost import GPUBoostRegressor
from gpuboost.callback import (
    EarlyStopping,
    LearningRateScheduler,
    TrainingCallback,
    TrainingCheckPoint,
)
from tests.datasets import get_saved_model_bytes, make_linear_data

X, Y = make_linear_data(600, noise=2.0)
X_TRAIN, X_VALID = np.split(X, [400])
Y_TRAIN, Y_VALID = np.split(Y, [400])


def test_early_stopping_uses_data_name_metric_name_and_min_delta():
    def fit_model(**options):
        model = GPUBoostRegressor(
            n_estimators=100, eval_metric=["mae", "rmse"], callbacks=[EarlyStopping(3, **options)]
        )
        return model.fit(X_TRAIN, Y_TRAIN, eval_set=[(X_TRAIN, Y_TRAIN), (X_VALID, Y_VALID)])

    model = fit_model(data_name="validation_0", metric_name="mae")
    assert model.best_score == min(model.evals_result()["validation_0"]["mae"]) < 0.1
    assert fit_model(min_delta=10).best_iteration == 0
    with pytest.raises(ValueError, match="metric_name 'auc'"):
        fit_model(metric_name="auc")


@pytest.mark.parametrize("eval_set", [None, [(X_VALID, Y_VALID)]], ids=["holdout", "eval_set"])
def test_resuming_from_any_checkpoint_gives_identical_model(tmp_path, eval_set):
    model = GPUBoostRegressor(
        max_depth=3,
        early_stopping_rounds=6,
        subsample=0.7,
        colsample_bytree=0.7,
        colsample_bynode=0.7,
        random_state=3,
    )
    directory = tmp_path / "checkpoints"  # the callback creates it
    uninterrupted = clone(model).set_params(callbacks=[TrainingCheckPoint(directory, interval=1)])
    expected = get_saved_model_bytes(uninterrupted.fit(X_TRAIN, Y_TRAIN, eval_set=eval_set))
    for epoch in range(1, uninterrupted.best_iteration + 6):
        model.fit(X_TRAIN, Y_TRAIN, eval_set=eval_set, xgb_model=directory / f"model_{epoch}.json")
        assert get_saved_model_bytes(model) == expected


def test_scheduler_sets_learning_rate_per_round():
    def fit_model(learning_rates):
        callbacks = [LearningRateScheduler(learning_rates)]
        return GPUBoostRegressor(n_estimators=3, callbacks=callbacks).fit(X, Y)

    expected = GPUBoostRegressor(n_estimators=1, learning_rate=0.7).fit(X, Y).predict(X)
    np.testing.assert_array_equal(fit_model([0.7, 0, 0]).predict(X), expected)
    with pytest.raises(ValueError, match="learning_rates has 2 values for 3"):
        fit_model([0.1, 0.1])
    with pytest.raises(ValueError, match="learning_rate"):
        fit_model(lambda epoch: np.nan)


def test_aligned_scheduler_resumes_continued_training():
    scheduler = LearningRateScheduler([0.5, 0.1, 0.2])
    initial = GPUBoostRegressor(n_estimators=2).fit(X_TRAIN, Y_TRAIN)
    uninterrupted = GPUBoostRegressor(n_estimators=3, callbacks=[scheduler])
    uninterrupted.fit(X_TRAIN, Y_TRAIN, xgb_model=initial)
    resumed = GPUBoostRegressor(n_estimators=2, callbacks=[scheduler.align_to_first_round(2, 3)])
    resumed.fit(X_TRAIN, Y_TRAIN, xgb_model=uninterrupted.get_booster()[:3])
    assert get_saved_model_bytes(resumed) == get_saved_model_bytes(uninterrupted)


def test_callback_receives_current_model_and_can_stop_training():
    epochs_and_round_counts = []

    class StopAfterThreeRounds(TrainingCallback):
        def after_iteration(self, model, epoch, evals_log):
            rmse = np.sqrt(np.mean((model.predict(X_VALID) - Y_VALID) ** 2))
            assert evals_log["validation_0"]["rmse"][-1] == pytest.approx(rmse)
            epochs_and_round_counts.append((epoch, model.num_boosted_rounds()))
            return epoch == 2

    model = GPUBoostRegressor(n_estimators=100, callbacks=[StopAfterThreeRounds()])
    model.fit(X_TRAIN, Y_TRAIN, eval_set=[(X_VALID, Y_VALID)])
    assert epochs_and_round_counts == [(0, 1), (1, 2), (2, 3)]
    expected = GPUBoostRegressor(n_estimators=3).fit(X_TRAIN, Y_TRAIN)
    assert get_saved_model_bytes(model) == get_saved_model_bytes(expected)
