"""Tests of the scalar formulas, evaluated on NumPy arrays."""

import numpy as np
import pytest

from gpuboost.formulas import keys, quantize
from gpuboost.formulas.math import exp
from gpuboost.formulas.random import hash_counter


@pytest.mark.parametrize(("dtype", "max_abs_x"), [(np.float32, 80), (np.float64, 700)])
def test_exp_relative_error_is_within_two_epsilons(dtype, max_abs_x):
    x = np.linspace(-max_abs_x, max_abs_x, 100_001).astype(dtype)
    actual = exp(x)
    assert actual.dtype == dtype
    np.testing.assert_allclose(actual, np.exp(x.astype(np.float64)), rtol=2 * np.finfo(dtype).eps)


def test_hash_counter_matches_splitmix64():
    expected = [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]  # the published first outputs for seed 0
    assert hash_counter(np.arange(2, dtype=np.uint64)).tolist() == expected


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_keys_preserve_value_order(dtype):
    subnormal = np.finfo(dtype).smallest_subnormal
    values = np.array(
        [np.nan, -np.inf, -1, -subnormal, -0.0, 0.0, subnormal, 1, np.inf, -np.nan], dtype
    )
    encoded_keys = keys.get_key_formula(values.dtype)(values, np.False_).tolist()
    assert encoded_keys[0] == encoded_keys[-1] == 0  # NaN of either sign
    assert encoded_keys[4] == encoded_keys[5]  # zero of either sign
    assert encoded_keys[:5] + encoded_keys[6:-1] == sorted(set(encoded_keys))


def test_float32_key_comparison_matches_float64_threshold_comparison():
    thresholds = np.array([0.1, 0.7, -0.1, 1e300, -1e300, 1e-60, -1e-60, 0.5, -np.inf, np.inf])
    values = np.array([0.1, 0.7, -0.1, np.inf, -np.inf, 0, 0.5, 3e38, -3e38], np.float32)[:, None]
    value_keys = keys.encode_key32(values, np.False_)
    threshold_keys = keys.compute_threshold_keys(thresholds, values.dtype)
    np.testing.assert_array_equal(value_keys < threshold_keys, values < thresholds)


@pytest.mark.parametrize("n_rows", [1, 1000, 300_000])
@pytest.mark.parametrize("log_std", [0, 1, 8])
def test_quantization_scale_is_within_factor_four_of_maximum(n_rows, log_std):
    values = np.exp(log_std * np.random.default_rng(0).normal(size=n_rows)).astype(np.float32)
    exponents = quantize.get_biased_exponent(values).astype(np.int64)
    max_exponent = exponents.max()
    magnitude_bounds = quantize.compute_magnitude_bound(
        np.bincount(exponents), np.arange(max_exponent + 1), max_exponent
    )
    scale, unit = quantize.compute_quantization_scale(
        max_exponent, magnitude_bounds.sum(), np.int64(n_rows), np.float64(1)
    )
    scaled_values = values.astype(np.float64) * scale
    max_sum = max(2**30, n_rows * 2**14)
    range_utilization = max(scaled_values.max() / 2**30, scaled_values.sum() / max_sum)
    assert 0.25 <= range_utilization <= 1
    assert scale * unit == 1
