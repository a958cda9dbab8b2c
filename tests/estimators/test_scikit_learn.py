"""Compatibility with scikit-learn's estimator checks and meta-estimators, and with Optuna."""

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.inspection import partial_dependence
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import estimator_checks
from sklearn.utils.estimator_checks import parametrize_with_checks

from gpuboost import GPUBoostClassifier, GPUBoostRegressor
from gpuboost.callback import TrainingCallback
from gpuboost.tuning import candidates, search
from tests.datasets import make_linear_data

X, Y = make_linear_data(600, noise=1.0)


def list_expected_failures(estimator):
    """For an estimator that has ``cv``, these checks use data with a prediction close to zero."""
    reason = "a weighted float32 gradient is rounded: one prediction is off by 2e-9, above 1e-9"
    layouts = ("dense", "sparse") if isinstance(estimator, GPUBoostRegressor) else ()
    return {f"check_sample_weight_equivalence_on_{layout}_data": reason for layout in layouts}


@parametrize_with_checks(
    [GPUBoostClassifier(n_estimators=20), GPUBoostRegressor(n_estimators=20)],
    expected_failed_checks=list_expected_failures,
)
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("layout", ["dense", "sparse"])
def test_regressor_weights_equal_repeated_rows(layout):
    class RegressorWithoutCv(GPUBoostRegressor):
        def get_params(self, deep=True):
            return {name: value for name, value in super().get_params().items() if name != "cv"}

    check = getattr(estimator_checks, f"check_sample_weight_equivalence_on_{layout}_data")
    check("GPUBoostRegressor", RegressorWithoutCv(n_estimators=20))


@parametrize_with_checks(
    [GPUBoostClassifier(), GPUBoostRegressor()],
    expected_failed_checks=lambda estimator: {
        f"check_sample_weight_equivalence_on_{layout}_data": "repeated rows are in different folds"
        for layout in ("dense", "sparse")
    },
)
def test_estimator_checks_with_tuning(estimator, check, monkeypatch):
    # These limits only reduce the run time.
    monkeypatch.setattr(search, "MAX_TRIAL_ROUNDS", 12)
    monkeypatch.setattr(search, "_MAX_FINAL_ROUNDS_RANGE", (20, 20))
    monkeypatch.setattr(candidates, "_FOLD_COUNT_BY_SIZE", [(10**6, 2)])
    check(estimator)


def test_clone_and_cross_val_score():
    X, y = make_linear_data()
    model = GPUBoostRegressor(n_estimators=20, max_depth=3)
    assert clone(model).get_params() == model.get_params()
    assert cross_val_score(model, X, y, cv=3).min() > 0.9


def test_early_stopping_in_pipeline_under_parallel_grid_search():
    pipeline = make_pipeline(StandardScaler(), GPUBoostClassifier(early_stopping_rounds=3))
    param_grid = {"gpuboostclassifier__max_depth": [1, 3]}
    grid_search = GridSearchCV(pipeline, param_grid, cv=2, n_jobs=2, error_score="raise")
    grid_search.fit(X, Y > 0)
    assert grid_search.best_score_ > 0.8
    assert grid_search.best_estimator_[-1].best_iteration < 99


def test_calibrated_classifier_cv():
    model = CalibratedClassifierCV(GPUBoostClassifier(early_stopping_rounds=3), cv=3).fit(X, Y > 0)
    assert model.predict_proba(X)[:, 1].mean() == pytest.approx(np.mean(Y > 0), abs=0.03)


def test_partial_dependence_recovers_slope():
    model = GPUBoostRegressor(max_depth=2).fit(X, Y)
    result = partial_dependence(model, X, [0], grid_resolution=9)
    slope, _ = np.polyfit(result["grid_values"][0], result["average"][0], 1)
    assert slope == pytest.approx(2, abs=0.3)


def test_callback_can_prune_optuna_trial():
    optuna = pytest.importorskip("optuna")

    def run_trial(trial):
        class PruningCallback(TrainingCallback):
            def after_iteration(self, model, epoch, evals_log):
                trial.report(evals_log["validation_0"]["rmse"][-1], epoch)
                if trial.should_prune():
                    raise optuna.TrialPruned

        model = GPUBoostRegressor(
            n_estimators=30,
            learning_rate=trial.suggest_float("learning_rate", 0.001, 0.5, log=True),
            early_stopping_rounds=5,
            callbacks=[PruningCallback()],
        )
        return model.fit(X[:400], Y[:400], eval_set=[(X[400:], Y[400:])]).best_score

    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
    study.optimize(run_trial, n_trials=15)
    assert study.best_value < 1.3
    assert optuna.trial.TrialState.PRUNED in [trial.state for trial in study.trials]


def test_subclass_with_additional_parameter_can_be_cloned():
    class ShallowClassifier(GPUBoostClassifier):
        def __init__(self, depth=1, **params):
            super().__init__(**{**params, "max_depth": depth})
            self.depth = depth

    model = clone(ShallowClassifier(2, n_estimators=3, class_weight="balanced")).fit(X, Y > 0)
    assert model.get_booster().model.forest.tree_depths.tolist() == [2, 2, 2]
