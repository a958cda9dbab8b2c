"""Bin edges are exact for few distinct values, and weighted quantiles otherwise."""

import numpy as np
import pytest

from gpuboost.data.adapters.table import Table
from gpuboost.data.encoding import infer_schema_and_transform
from gpuboost.data.quantile_sketch import compute_bin_edges


def compute_column_edges(values, max_bin=256, weights=None):
    """Return the lower edges of one column's bins, without the missing bin."""
    schema, matrix = infer_schema_and_transform(Table(np.asarray(values)[:, None]), None, None)
    return compute_bin_edges(matrix, weights, schema, max_bin, n_threads=1).lower_edges[1:]


def test_each_distinct_value_has_a_bin_up_to_max_bin():
    edges = compute_column_edges([3.0, -0.0, np.nan, 0.0, -1.0, 3.0], max_bin=4)
    assert edges.tolist() == [-np.inf, 0, 3]
    assert not np.signbit(compute_column_edges([-1.0, -0.0])[1])
    assert len(compute_column_edges(np.arange(255.0))) == 255
    assert len(compute_column_edges(np.arange(256.0))) == 255


@pytest.mark.parametrize("is_weighted", [False, True])
def test_unsampled_rare_value_has_a_bin(is_weighted):
    values = np.zeros(1_000_000, np.float32)
    values[123_457] = 1
    weights = 1.0 + np.arange(len(values)) % 2 if is_weighted else None
    assert compute_column_edges(values, weights=weights).tolist() == [-np.inf, 1]


@pytest.mark.parametrize("n_rows", [10_000, 500_000])
def test_bins_have_equal_weight(n_rows):
    values = np.sort(np.random.default_rng(0).exponential(size=n_rows))
    weights = np.where(values > 1, 5.0, 1.0)
    edges = compute_column_edges(values, max_bin=17, weights=weights)
    bin_indices = np.searchsorted(edges, values, side="right") - 1
    np.testing.assert_allclose(np.bincount(bin_indices, weights) / weights.sum(), 1 / 16, rtol=0.06)


@pytest.mark.parametrize("n_rows", [20_000, 1_000_000])
def test_frequent_value_does_not_reduce_bin_count(n_rows):
    values = np.zeros(n_rows)
    values[:1000] = np.random.default_rng(0).normal(size=1000)
    edges = compute_column_edges(values)
    assert 250 <= len(edges) <= 255
    assert 0 in edges


def test_sample_represents_rows_of_large_and_small_weight():
    values = np.random.default_rng(0).random(500_000)
    weights = np.ones(500_000)
    values[:200] += 1
    weights[:200] = 2500  # half of the total weight
    assert 100 < (compute_column_edges(values, weights=weights) > 1).sum() < 140
    weights[0] = 1e12
    assert (compute_column_edges(values, weights=weights) < 1).sum() > 100
