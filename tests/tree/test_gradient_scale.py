"""Rows with small labels or weights are fitted beside rows on a much larger scale."""

import numpy as np
import pytest
import scipy.sparse

from gpuboost import GPUBoostClassifier, GPUBoostRegressor
from gpuboost.codegen.structs import N_EXPONENTS
from gpuboost.formulas import quantize
from gpuboost.parameters.model_params import ModelParams
from gpuboost.tree.workspace_config import build_tree_params
from tests.datasets import assert_same_as_numpy

SMALL_GROUP_ROWS = np.array([[0.0, 0.0], [0.0, 1.0]])
FAST_PARAMS = {"n_estimators": 12, "max_depth": 2, "learning_rate": 1.0, "device": "numpy"}


def make_two_groups(n_rows, small_fraction):
    """Return two binary features, a mask of the rows whose first is 1, and standard noise."""
    rng = np.random.default_rng(0)
    is_large = rng.random(n_rows) > small_fraction
    X = np.column_stack([is_large, rng.integers(2, size=n_rows)]).astype(float)
    return X, is_large, rng.normal(size=n_rows)


@pytest.mark.parametrize(
    ("n_rows", "small_fraction", "subsample"),
    [(400, 0.5, 1), (20_000, 0.03, 1), (20_000, 0.5, 0.5)],
)
@pytest.mark.parametrize(("label_ratio", "weight_ratio"), [(1e7, 1), (1, 1e7)])
def test_small_group_is_fitted(n_rows, small_fraction, subsample, label_ratio, weight_ratio):
    X, is_large, noise = make_two_groups(n_rows, small_fraction)
    y = np.where(is_large, noise * label_ratio, 0.3 + X[:, 1])
    model = GPUBoostRegressor(subsample=subsample, **FAST_PARAMS)
    model.fit(X, y, sample_weight=np.where(is_large, weight_ratio, 1))
    np.testing.assert_allclose(model.predict(SMALL_GROUP_ROWS), [0.3, 1.3], atol=0.005)


def test_group_below_one_percent_of_the_rows_is_fitted():
    X, is_large, noise = make_two_groups(40_000, 0.002)
    y = np.where(is_large, 1e6 * (noise + 5), 10 * X[:, 1])
    model = GPUBoostRegressor(reg_lambda=0, **FAST_PARAMS).fit(X, y)
    np.testing.assert_allclose(model.predict(SMALL_GROUP_ROWS), [0, 10], atol=0.01)


@pytest.mark.parametrize("small_weight", [1, 1e-2])
def test_logistic_loss_fits_the_positive_rate_of_low_weight_rows(small_weight):
    X, is_large, noise = make_two_groups(20_000, 0.5)
    y = noise < np.where(is_large, 0, 2 * X[:, 1] - 1)
    model = GPUBoostClassifier(**FAST_PARAMS)
    model.fit(X, y, sample_weight=small_weight * np.where(is_large, 1e7, 1))
    expected = [y[(row == X).all(axis=1)].mean() for row in SMALL_GROUP_ROWS]
    np.testing.assert_allclose(model.predict_proba(SMALL_GROUP_ROWS)[:, 1], expected, atol=0.002)


def choose_extra_bits(grad, hess):
    """Return the extra bits of the gradient and hessian scales of an unweighted tree."""
    tree_params = build_tree_params(ModelParams(), len(grad), hess_factor=1.0, min_weight=1.0)[0]
    summaries = []
    for values in (grad, hess):
        exponents = quantize.get_biased_exponent(values.astype(np.float32)).astype(np.int64)
        counts = np.bincount(exponents, minlength=N_EXPONENTS)
        bounds = quantize.compute_magnitude_bound(counts, np.arange(N_EXPONENTS), exponents.max())
        summaries.append((counts.cumsum(), exponents.max(), bounds.sum()))
    arguments = quantize.count_unusable_rows(*summaries[1], tree_params), len(grad), 1.0
    return [quantize.choose_quantization_scale(*summary, *arguments)[2] for summary in summaries]


def test_only_a_cluster_of_usable_rows_selects_the_fine_scale():
    rng = np.random.default_rng(0)
    noise = rng.normal(size=200_000)
    ones = np.ones(len(noise))
    is_odd = np.arange(len(noise)) % 2
    assert choose_extra_bits(noise * np.where(is_odd, 1, 1e-5), ones) == [13, 0]

    assert choose_extra_bits(noise, ones) == [0, 0]
    assert choose_extra_bits(rng.standard_t(1.5, len(noise)), ones) == [0, 0]
    assert choose_extra_bits(noise * np.where(is_odd, 1, 1e-14), ones) == [0, 0]  # converged
    for margins in (10 * noise, np.where(is_odd, 0, 9.0)):  # late logistic rounds
        errors = 1 / (1 + np.exp(np.abs(margins)))
        assert choose_extra_bits(errors, errors * (1 - errors)) == [0, 0]


def test_stochastic_rounding_is_unbiased():
    tree_params = build_tree_params(ModelParams(), 1, hess_factor=1.0)[0]
    tree_params["grad_scale"] = 0.25
    grad = np.full(100_000, -5, np.float32)
    rounded = quantize.round_gradient_stochastically(grad, np.arange(len(grad)), tree_params)
    assert set(rounded) == {-8, -4}
    assert rounded.mean() == pytest.approx(-5, abs=0.02)


@pytest.mark.parametrize("case", ["labels", "weights", "sparse"])
def test_fine_and_coarse_trees_match_numpy(on_fast_device, case):
    """The first output alternates between the scales, which changes Numba's histogram layout."""
    X, is_large, noise = make_two_groups(1000, 0.5)
    X = np.column_stack([X, np.random.default_rng(1).normal(size=len(X)) * is_large])
    y = np.column_stack([np.where(is_large, noise * 1e7, X[:, 1]), noise])
    model = GPUBoostRegressor(**FAST_PARAMS).set_params(n_estimators=5, subsample=0.8)
    if case == "labels":
        assert_same_as_numpy(model.set_params(num_parallel_tree=2), on_fast_device, X, y)
    elif case == "weights":
        weights = np.where(is_large, 1e7, 1)
        model.set_params(max_bin=400)
        assert_same_as_numpy(model, on_fast_device, X, noise + X[:, 1], sample_weight=weights)
    else:
        expected = model.fit(X, y).get_booster().save_raw()
        model.set_params(**on_fast_device).fit(scipy.sparse.csr_array(X), y)
        model.get_booster().set_attr(sparse_input=None)  # only exports read it
        assert model.get_booster().save_raw() == expected
