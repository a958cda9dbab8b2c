"""A sparse table gives the same model and predictions as its dense equivalent, in less memory."""

import tracemalloc

import numpy as np
import pytest
import scipy.sparse

from gpuboost import GPUBoostClassifier, GPUBoostRegressor
from gpuboost.backends.numba import histograms
from gpuboost.data import quantile_sketch
from tests.datasets import make_random_case, predict_outputs

_dense_results = {}


def make_mostly_zero_data(n_rows=1500, n_columns=40):
    """Return a dense matrix with column densities from 0 to 1, zero rows and NaN, and labels."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n_rows, n_columns)).astype(np.float32)
    X *= rng.random(X.shape) < np.geomspace(0.002, 1, n_columns)
    X[:, 0] = 0
    X[::50] = 0
    y = np.sin(3 * X).sum(axis=1)
    X[rng.random(X.shape) < 0.01] = np.nan
    return X, y


def get_model_bytes(model):
    """Return the model file without ``sparse_input``, the attribute that only exports read."""
    booster = model.get_booster().copy()
    booster.set_attr(sparse_input=None)
    return booster.save_raw()


def assert_sparse_matches_dense(model, device_params, X, y, cache_key, sample_weight=None):
    """Compare a sparse fit with a dense fit on NumPy, which is computed once per ``cache_key``."""

    def fit_and_predict(table):
        model.fit(table, y, sample_weight=sample_weight, eval_set=[(table[::3], y[::3])])
        predictions = predict_outputs(model, table).tolist()
        return get_model_bytes(model), model.evals_result(), predictions

    if cache_key not in _dense_results:
        model.set_params(device="numpy")
        _dense_results[cache_key] = fit_and_predict(X)
    model.set_params(**device_params)
    assert fit_and_predict(scipy.sparse.csr_array(X)) == _dense_results[cache_key]


@pytest.mark.parametrize("seed", range(100, 134, 2))
def test_sparse_matches_dense_with_random_params(on_device, seed):
    model, X, y, weights = make_random_case(seed, has_advanced_params=True)
    X = np.where(np.random.default_rng(seed).random(X.shape) < 0.7, 0, X)
    assert_sparse_matches_dense(model, on_device, X, y, ("random", seed), sample_weight=weights)


@pytest.mark.parametrize("missing", [np.nan, 0])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_sparse_matches_dense_on_large_table_code_paths(
    on_device, missing, is_weighted, monkeypatch
):
    monkeypatch.setattr(quantile_sketch, "_MIN_SAMPLE_ROWS", 600)
    monkeypatch.setattr(histograms, "_MAX_PACKED_ROWS", 0)
    X, y = make_mostly_zero_data()
    labels = np.digitize(y, [-1, 1])
    weights = 1.0 + np.arange(len(y)) % 5 if is_weighted else None
    model = GPUBoostClassifier(n_estimators=3, max_bin=8, missing=missing)
    cache_key = ("large", str(missing), is_weighted)
    assert_sparse_matches_dense(model, on_device, X, labels, cache_key, sample_weight=weights)


@pytest.mark.parametrize("missing", [np.nan, 0, 2])
def test_sparse_matches_dense_with_categorical_columns(on_device, missing):
    X, y = make_mostly_zero_data(600, 8)
    rng = np.random.default_rng(0)
    codes_by_column = [[0, 0, 0, 1, 2], [0, 0, 0, 2, 5, 9, 11, 40], [1, 2, 7]]
    for column_index, codes in enumerate(codes_by_column):
        X[:, column_index] = rng.choice(codes, len(y))
    y += np.sin(X[:, :3]).sum(axis=1)
    model = GPUBoostRegressor(n_estimators=3, missing=missing, feature_types=list("cccqqqqq"))
    assert_sparse_matches_dense(model, on_device, X, y, ("categorical", str(missing)))

    # These codes are unseen in some columns.
    X[::2, :3] = 0
    X[1::4, :3] = 3
    np.testing.assert_array_equal(model.predict(scipy.sparse.csr_array(X)), model.predict(X))


def test_all_sparse_formats_match_dense_and_are_not_modified():
    X, y = make_mostly_zero_data(200)
    model = GPUBoostRegressor(n_estimators=3)
    expected = get_model_bytes(model.fit(X, y))

    # Each entry as two unsorted halves, and one explicit zero.
    coo = scipy.sparse.coo_array(X)
    row_indices = np.r_[coo.row[::-1], coo.row, 0]
    column_indices = np.r_[coo.col[::-1], coo.col, 0]
    values = np.r_[coo.data[::-1] / 2, coo.data / 2, np.float32(0)]
    duplicated_coo = scipy.sparse.coo_array((values, (row_indices, column_indices)), X.shape)

    for X_sparse in (duplicated_coo, scipy.sparse.csc_matrix(X), coo.tolil(), coo.todok()):
        assert get_model_bytes(model.fit(X_sparse, y)) == expected
        np.testing.assert_array_equal(model.predict(X_sparse), model.predict(X))
    assert duplicated_coo.nnz == len(values)


def test_matrix_without_entries_predicts_label_mean():
    X, y = make_mostly_zero_data(200)
    model = GPUBoostRegressor(n_estimators=3).fit(scipy.sparse.csr_array(X.shape), y)
    assert model.predict(X) == pytest.approx(y.mean())


def test_out_of_range_column_index_raises():
    X = scipy.sparse.csr_array(np.eye(3))
    X.indices[1] = 9
    with pytest.raises(ValueError, match="X is not a valid sparse"):
        GPUBoostRegressor().fit(X, [1, 2, 3])


@pytest.mark.parametrize("feature_types", [None, ["c"] + ["q"] * 2999])
def test_sparse_matrix_is_not_densified(feature_types):
    n_rows = 200_000
    n_columns = 3000
    row_indices = np.arange(n_rows)
    column_indices = row_indices % n_columns
    X = scipy.sparse.csr_array((np.ones(n_rows), (row_indices, column_indices)))
    model = GPUBoostRegressor(
        n_estimators=1, max_depth=2, device="cpu", feature_types=feature_types
    )
    model.fit(X[:9000], row_indices[:9000])  # compile before memory is traced
    tracemalloc.start()
    model.fit(X, column_indices == 7).predict(X)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < n_rows * n_columns / 10
