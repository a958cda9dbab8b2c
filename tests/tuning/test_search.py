"""The hyperparameter search that an estimator runs if ``n_estimators`` is not set."""

import pickle

import numpy as np
import pytest
from sklearn.metrics import log_loss, mean_squared_error

from gpuboost import GPUBoostClassifier, GPUBoostRanker, GPUBoostRegressor
from gpuboost.callback import EarlyStopping, LearningRateScheduler
from gpuboost.engine.progress import ProgressBar
from gpuboost.training.ensemble import members
from gpuboost.training.state import TrainingState
from gpuboost.tuning import candidates, search
from tests.datasets import (
    assert_same_as_numpy,
    compute_r2_score,
    get_saved_model_bytes,
    make_linear_data,
)


def compute_squared_error_gradients(y, margins):
    return margins - y, np.ones(len(y))


def test_search_result_matches_numpy(on_fast_device, short_search):
    X, signal = make_linear_data(200, noise=1)
    X[:, 2] = np.arange(200) % 7
    y = signal + X[:, 2] % 2 > 0
    estimator = GPUBoostClassifier(feature_types=["q", "q", "c"])
    model = assert_same_as_numpy(
        estimator, on_fast_device, X, y, cache_key="search", sample_weight=1 + X[:, 2]
    )
    assert model.best_params_["n_estimators"] > 1


def test_search_outperforms_fixed_defaults_and_reports_best_params():
    X, signal = make_linear_data(6000, 8, noise=3)
    X_train, X_test = np.split(X, [600])
    y_train, y_test = np.split(signal > 0, [600])
    tuned = GPUBoostClassifier(max_depth=3).fit(X_train, y_train)
    untuned = GPUBoostClassifier(n_estimators=100, max_depth=3).fit(X_train, y_train)
    tuned_loss = log_loss(y_test, tuned.predict_proba(X_test))
    untuned_loss = log_loss(y_test, untuned.predict_proba(X_test))
    assert tuned_loss < min(0.9 * untuned_loss, 0.6)
    assert not hasattr(untuned, "best_params_")

    best_params = tuned.best_params_
    assert best_params.keys() >= {"n_estimators", "learning_rate", "reg_lambda"}
    assert "max_depth" not in best_params
    assert tuned.n_estimators is None
    assert tuned.get_booster().model.params.max_depth == 3
    refitted = GPUBoostClassifier(max_depth=3, **best_params).fit(X_train, y_train)
    np.testing.assert_array_equal(refitted.predict_proba(X), tuned.predict_proba(X))
    assert GPUBoostClassifier().load_model(get_saved_model_bytes(tuned)).best_params_ == best_params
    assert pickle.loads(pickle.dumps(tuned)).best_params_ == best_params


@pytest.mark.parametrize(("n_rows", "seed"), [(30, 0), (30, 1), (200, 2), (200, 3), (1500, 4)])
def test_search_does_not_overfit_random_labels(n_rows, seed):
    X, y = make_linear_data(n_rows + 3000, 10, seed=seed)
    X_train, X_test = np.split(X, [n_rows])
    y_train, y_test = np.split(np.random.default_rng(seed + 9).permutation(y), [n_rows])
    predictions = GPUBoostRegressor().fit(X_train, y_train).predict(X_test)
    constant_model_error = np.mean((y_train.mean() - y_test) ** 2)
    assert mean_squared_error(y_test, predictions) < 1.05 * constant_model_error


def test_search_handles_tiny_datasets_and_single_row_classes():
    X = np.arange(10.0)[:, None]
    assert compute_r2_score(X[:, 0], GPUBoostRegressor().fit(X, X[:, 0]).predict(X)) > 0.8
    model = GPUBoostClassifier().fit(X, list("aaaaabbbbc"))
    assert "".join(model.predict(X[:8])) == "aaaaabbb"
    assert model.predict_proba(X).shape == (10, 3)
    assert GPUBoostRegressor().fit([[1]], [4]).predict([[2]]) == 4
    assert GPUBoostClassifier().fit([[1], [2]], [0, 1]).predict_proba([[2]]).shape == (1, 2)


def test_search_respects_constraints_and_is_invariant_to_weight_scale(short_search):
    X, y = make_linear_data(400)
    weights = np.arange(400) % 3
    model = GPUBoostRegressor(monotone_constraints={1: 1}).fit(X, y, weights)
    grid = np.c_[np.ones(50), np.linspace(-3, 3, 50), np.ones(50)]
    assert (np.diff(model.predict(grid)) >= 0).all()

    has_weight = weights > 0
    rescaled = GPUBoostRegressor(monotone_constraints={1: 1})
    rescaled.fit(X[has_weight], y[has_weight], 1024 * weights[has_weight])
    np.testing.assert_allclose(rescaled.predict(X), model.predict(X), rtol=1e-9)


def test_eval_set_replaces_cross_validation():
    X, y = make_linear_data(600)
    model = GPUBoostRegressor().fit(X[:300], y[:300], eval_set=[(X[300:], y[300:])])
    assert model.best_params_["n_estimators"] == model.best_iteration + 1 > 50
    assert model.best_score == min(model.evals_result()["validation_0"]["rmse"]) < 0.4
    # No round can improve the score on negated labels.
    model = GPUBoostRegressor().fit(X[:300], y[:300], eval_set=[(X[300:], -y[300:])])
    assert model.best_params_["n_estimators"] == 1


def test_search_ignores_eval_set_equal_to_training_set(short_search):
    X, y = make_linear_data(noise=2)
    expected = get_saved_model_bytes(GPUBoostRegressor().fit(X, y))
    model = GPUBoostRegressor().fit(X, y, eval_set=[(X.copy(), y.copy())])
    assert get_saved_model_bytes(model) == expected
    # An eval set with the same labels and other features is used.
    assert GPUBoostRegressor().fit(X, y, eval_set=[(-X, y)]).best_params_["n_estimators"] == 1


@pytest.mark.parametrize(
    ("objective", "scale"), [("reg:tweedie", 100), ("survival:aft", 100), ("count:poisson", 0.01)]
)
def test_irreducible_loss_does_not_mask_improvement(objective, scale, monkeypatch):
    monkeypatch.setattr(search, "MAX_TRIAL_ROUNDS", 40)
    X, signal = make_linear_data()
    y = scale * (1 + signal / 40)
    assert compute_r2_score(y, GPUBoostRegressor(objective=objective).fit(X, y).predict(X)) > 0.8


def test_search_subsamples_large_dataset(short_search, monkeypatch):
    trial_row_counts = set()

    def create_trial_state(backend, config, training_set, eval_sets):
        trial_row_counts.add(training_set.num_row())
        return TrainingState(backend, config, training_set, eval_sets)

    monkeypatch.setattr(candidates, "_MIN_SEARCH_ROWS", 1000)
    monkeypatch.setattr(members, "TrainingState", create_trial_state)
    X, y = make_linear_data(5000)
    model = GPUBoostRegressor(subsample=1).fit(X, y)
    assert trial_row_counts - {5000} == {750}
    assert model.get_booster().model.forest.cover[0] == pytest.approx(5000)


def test_search_supports_ranking_quantile_and_custom_objectives(short_search):
    X, y = make_linear_data(400)
    models = [
        GPUBoostRanker().fit(X, np.digitize(y, [0, 2]), qid=np.arange(400) // 10),
        GPUBoostRegressor(objective="reg:quantileerror", quantile_alpha=0.9).fit(X, y),
        GPUBoostRegressor(objective=compute_squared_error_gradients, eval_metric="mae").fit(X, y),
    ]
    for model in models:
        assert model.best_params_["n_estimators"] > 1


@pytest.mark.parametrize(
    "params",
    [
        {"objective": compute_squared_error_gradients},
        {"callbacks": [LearningRateScheduler([0.1] * 100)]},
    ],
    ids=["custom objective without metric", "learning rate schedule"],
)
def test_search_is_skipped_for_untunable_configuration(params, short_search):
    X, y = make_linear_data(400)
    assert GPUBoostRegressor(**params).fit(X, y).get_num_boosting_rounds() == 100


def test_progress_is_monotonic_across_search_and_final_fit(short_search, monkeypatch):
    updates = []

    def record_update(self, completed, total, status):
        updates.append((completed, total, status))

    monkeypatch.setattr("gpuboost.engine.config.is_interactive_stderr", lambda: True)
    monkeypatch.setattr(ProgressBar, "update_progress", record_update)
    GPUBoostRegressor().fit(*make_linear_data())
    completed_counts, totals, statuses = zip(*updates, strict=True)
    assert list(completed_counts) == sorted(completed_counts)
    assert statuses[0] == "trial 1"
    assert completed_counts[-1] == totals[-1]


def test_search_selects_additive_base_for_many_rare_categories(short_search):
    rng = np.random.default_rng(0)
    codes, numbers = rng.integers(150, size=1800), rng.normal(size=1800)
    y = rng.normal(size=150)[codes] + numbers + 0.5 * rng.normal(size=1800)
    X = np.c_[codes, numbers]
    model = GPUBoostRegressor(feature_types=["c", "q"]).fit(X[:900], y[:900])
    assert any(member.get("additive_base") for member in model.best_params_["ensemble"])
    # The noise variance is 0.25, and six rows per category add a sixth of that.
    assert mean_squared_error(y[900:], model.predict(X[900:])) < 0.35
    refitted = GPUBoostRegressor(feature_types=["c", "q"], **model.best_params_)
    np.testing.assert_array_equal(refitted.fit(X[:900], y[:900]).predict(X), model.predict(X))


@pytest.mark.parametrize(
    "params", [{"max_depth": 2}, {"learning_rate": 0.1}, {"max_leaves": 3}], ids=str
)
def test_search_adds_no_base_that_would_ignore_user_params(params, short_search):
    model = GPUBoostRegressor(**params).fit(*make_linear_data())
    ensemble = model.best_params_.get("ensemble", [])
    assert not any(member.keys() & {"additive_base", *params} for member in ensemble)
    assert model.get_booster().model.params.to_dict().items() >= params.items()


def test_eval_metric_has_direction_of_callback_and_no_objective_weights(short_search):
    def compute_positive_fraction(y_true, y_pred):  # its direction cannot be inferred
        return y_true.mean()

    X, signal = make_linear_data(120, noise=1)
    y = signal > np.quantile(signal[:40], 0.75)
    model = GPUBoostClassifier(
        eval_metric=compute_positive_fraction,
        callbacks=[EarlyStopping(2, maximize=True)],
        scale_pos_weight=3,
        max_depth=1,
        device="numpy",
    )
    assert model.fit(X[40:], y[40:], eval_set=[(X[:40], y[:40])]).best_score_ == 0.25
