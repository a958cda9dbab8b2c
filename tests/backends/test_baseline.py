"""The baseline backend gives NumPy's results."""

import numpy as np
import pytest
from scipy import sparse

from gpuboost import GPUBoostRegressor
from gpuboost.backends.baseline import BaselineBackend, kernel, state
from gpuboost.callback import LearningRateScheduler
from gpuboost.devices import selection
from tests.datasets import assert_same_as_numpy, make_linear_data, make_random_case
from tests.objectives.cases import train_case


@pytest.fixture(autouse=True)
def _select_baseline_backend(monkeypatch):
    monkeypatch.setattr(kernel, "_MIN_NANOSECONDS_PER_THREAD", 1)
    monkeypatch.setattr(
        selection, "select_cpu_backend", lambda device, n_threads, cost: BaselineBackend(n_threads)
    )


@pytest.mark.parametrize("seed", range(17, 31))
def test_random_case_matches_numpy(seed):
    estimator, X, y, weights = make_random_case(seed, has_advanced_params=seed > 16)
    assert_same_as_numpy(estimator, {"n_jobs": 1 + seed % 3}, X, y, sample_weight=weights)


@pytest.mark.parametrize("container", [np.asfortranarray, np.float32, sparse.csr_matrix])
def test_evaluation_and_shap_values_match_numpy(container):
    X, y = make_linear_data(n_rows=150)
    X[:, 0] = np.arange(150) % 9
    y += 3 * np.sin(X[:, 0] ** 2)
    X[::7, 1] = np.nan
    X = container(X)
    feature_types = None if sparse.issparse(X) else ["c", "q", "q"]
    results = []
    for device in ("numpy", "auto"):
        model = GPUBoostRegressor(
            n_estimators=3, max_cat_to_onehot=1, feature_types=feature_types, device=device
        )
        model.fit(X[:100], y[:100], eval_set=[(X[100:], y[100:])])
        results.append((model.evals_result(), model.predict(X), model.explain(X).values))
    np.testing.assert_equal(*results)


@pytest.mark.parametrize("case_name", ["quantiles", "several labels", "logistic"])
def test_objective_matches_numpy(case_name):
    expected_booster, expected_history = train_case(case_name, {"device": "numpy"}, 2)
    booster, history = train_case(case_name, {}, 2)
    assert booster.save_raw() == expected_booster.save_raw()
    assert history == expected_history


def test_kernel_rejects_strided_array():
    with pytest.raises(ValueError, match="not C-contiguous"):
        BaselineBackend(1).accumulate_exact_sum(np.ones(8)[::2], np.zeros(256, np.int64))


def test_replayed_growth_matches_numpy(monkeypatch):
    calls = []
    record_calls = state.record_calls
    monkeypatch.setattr(state, "record_calls", lambda: calls.append(1) or record_calls())
    X, y = make_linear_data()
    estimator = GPUBoostRegressor(n_estimators=6, subsample=0.7, colsample_bynode=0.7, gamma=5)
    estimator.set_params(callbacks=[LearningRateScheduler([0.5, 0.4, 0.3, 0.2, 0.1, 0.1])])
    assert_same_as_numpy(estimator, {}, X, y, sample_weight=1 + np.arange(len(y)) % 3)
    assert len(calls) == 1


def test_vector_trees_that_end_before_max_depth_match_numpy():
    X, y = make_linear_data(n_rows=60)
    estimator = GPUBoostRegressor(
        n_estimators=2, min_child_weight=20, multi_strategy="multi_output_tree"
    )
    assert_same_as_numpy(estimator, {}, X, np.column_stack([y, -y]))
