"""``accumulate_exact_sum`` and ``write_residual_scales``."""

import math

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpuboost.codegen.structs import N_BUCKETS
from gpuboost.formulas.exact_sum import round_exact_sums
from gpuboost.objectives.device_labels import create_loss_params
from tests.backends.primitives.driver import ROW_COUNTS


def accumulate_chunks(backend, chunks):
    """Return the (1, N_BUCKETS) buckets of all float64 ``chunks``, in the backend's memory."""
    buckets = backend.zeros((1, N_BUCKETS), np.int64)
    for values in chunks:
        backend.accumulate_exact_sum(backend.upload_array(values), buckets[0])
    return buckets


def compute_sum(backend, values):
    buckets = accumulate_chunks(backend, [np.array(values, np.float64)])
    return round_exact_sums(backend.download_array(buckets))[0]


@pytest.mark.parametrize("n_values", ROW_COUNTS)
def test_sum_of_24_bit_values_equals_fsum(backend, n_values):
    values = np.random.default_rng(0).standard_cauchy(n_values).astype(np.float32)
    assert compute_sum(backend, values) == math.fsum(values)


def test_cancellation_does_not_lose_small_terms(backend):
    assert compute_sum(backend, [1e200, 2.0**-600, 0.0, -1e200]) == 2.0**-600


@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan])
def test_non_finite_value_makes_sum_infinite(backend, value):
    assert compute_sum(backend, [1.0, value]) == math.inf


def test_buckets_do_not_depend_on_order_or_chunking(backend, numpy_backend):
    rng = np.random.default_rng(0)
    values = np.ldexp(rng.normal(size=1025), rng.integers(-1050, 1000, 1025))
    buckets = accumulate_chunks(backend, np.split(rng.permutation(values), [1, 32, 65]))
    assert_array_equal(backend.download_array(buckets), accumulate_chunks(numpy_backend, [values]))


def test_residual_scale_is_squared_mean(backend):
    buckets = accumulate_chunks(backend, [np.array([0.5, 1000.0, 2.0**-20])])
    loss_params = backend.upload_array(create_loss_params(1, np.nan))
    backend.write_residual_scales(buckets, 3.0, loss_params)
    mean = (1000.5 + 2.0**-20) / 3
    assert backend.download_array(loss_params)["residual_scale"].tolist() == [mean * mean]
