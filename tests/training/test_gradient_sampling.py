"""``sampling_method="gradient_based"``."""

import numpy as np
import pytest

from gpuboost import DMatrix, GPUBoostClassifier, GPUBoostRegressor, train
from gpuboost.training.gradient_sampling import GradientSampler
from tests.datasets import assert_same_as_numpy
from tests.tree.helpers import fit_forest, make_nonlinear_data

PARAMS = {"sampling_method": "gradient_based", "subsample": 0.2}


@pytest.mark.parametrize("n_rows", [3000, 20_000])  # all rows, or a subset, set the threshold
@pytest.mark.parametrize("spread", [0, 3])
def test_sample_has_expected_size_and_unbiased_sums(monkeypatch, n_rows, spread):
    samples = []
    sample_rows = GradientSampler.sample_rows

    def record_sample(sampler, tree_group):
        gradients = sampler._workspace.gradients[0]
        original = gradients.astype(np.float64)
        sample_rows(sampler, tree_group)
        samples.extend([original, gradients.copy()])

    monkeypatch.setattr(GradientSampler, "sample_rows", record_sample)
    y = np.exp(spread * np.random.default_rng(0).normal(size=n_rows))
    train(PARAMS | {"device": "numpy", "base_score": 0}, DMatrix(np.zeros((n_rows, 1)), y), 1)
    original, sampled = samples
    assert np.mean(sampled[1] > 0) == pytest.approx(0.2, abs=0.02)
    assert sampled[0].sum() == pytest.approx(original[0].sum(), rel=0.1)
    is_sampled = sampled[1] > 0
    np.testing.assert_allclose(
        sampled[0, is_sampled] / sampled[1, is_sampled], original[0, is_sampled], rtol=1e-6
    )
    if spread:
        largest_rows = np.argsort(y)[-n_rows // 20 :]
        np.testing.assert_array_equal(sampled[:, largest_rows], original[:, largest_rows])


def test_small_sample_finds_rare_rows_that_uniform_sample_misses():
    X = np.arange(2000.0).reshape(-1, 1) // 10
    y = 100.0 * (X[:, 0] == 199)
    params = {"subsample": 0.02, "n_estimators": 1, "eta": 1, "lambda": 0, "device": "numpy"}
    model = GPUBoostRegressor(sampling_method="gradient_based", **params).fit(X, y)
    assert model.predict(X[-1:]) == pytest.approx(100)
    assert GPUBoostRegressor(**params).fit(X, y).predict(X[-1:]) < 50


def test_parallel_trees_draw_separate_samples_of_same_gradients():
    X, y = make_nonlinear_data()
    forest = fit_forest(X, y, num_parallel_tree=4, device="numpy", **PARAMS)
    root_covers = forest.cover[forest.tree_offsets[:-1]]
    assert len(set(root_covers)) == 4
    np.testing.assert_allclose(root_covers, len(X), rtol=0.2)


@pytest.mark.parametrize(
    ("n_classes", "params"),
    [(2, {}), (3, {}), (3, {"multi_strategy": "multi_output_tree", "num_parallel_tree": 2})],
)
def test_gradient_sampling_matches_numpy(on_fast_device, n_classes, params):
    X, y = make_nonlinear_data(300, 3)
    estimator = GPUBoostClassifier(n_estimators=4, max_depth=2, **PARAMS, **params)
    assert_same_as_numpy(estimator, on_fast_device, X, np.digitize(y, [0, 1][: n_classes - 1]))
