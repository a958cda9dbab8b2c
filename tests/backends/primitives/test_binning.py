"""``bin_matrix``, and the binning of sparse matrices."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

from gpuboost.backends.sparse import bin_sparse_matrix, upload_sparse_matrix
from gpuboost.data.bin_edges import BinEdges
from gpuboost.data.sparse import SparseMatrix
from tests.backends.primitives.driver import ROW_COUNTS


def make_thresholds(bin_counts):
    """Return each feature's finite lower edges, which are those of bins 2 and above."""
    rng = np.random.default_rng(0)
    return [np.sort(rng.normal(size=n_bins - 2)) for n_bins in bin_counts]


def make_bin_edges(thresholds):
    lower_edges = [np.append([np.nan, -np.inf], values) for values in thresholds]
    bin_counts = np.array([len(edges) for edges in lower_edges])
    return BinEdges(np.concatenate(lower_edges), bin_counts, np.full(bin_counts.sum(), np.nan))


def make_matrix(n_rows, thresholds, dtype):
    """Return random values, thresholds, their neighbors in ``dtype``, infinities and NaN."""
    rng = np.random.default_rng(1)
    matrix = np.empty((n_rows, len(thresholds)), dtype)
    for feature, feature_thresholds in enumerate(thresholds):
        rounded = feature_thresholds.astype(dtype)
        values = [rounded, np.nextafter(rounded, -np.inf), np.nextafter(rounded, np.inf)]
        values += [rng.normal(size=20), np.repeat([np.nan, np.inf, -np.inf], 10)]
        matrix[:, feature] = rng.choice(np.concatenate(values), n_rows)
    return matrix


def compute_expected_bins(matrix, thresholds):
    """Return (n_features, n_rows) bins, by counting the thresholds that each value reaches."""
    bins = [
        1 + (column[:, None] >= feature_thresholds).sum(axis=1)
        for column, feature_thresholds in zip(matrix.T, thresholds, strict=True)
    ]
    return np.where(np.isnan(matrix.T), 0, bins)


@pytest.mark.parametrize("n_rows", ROW_COUNTS)
@pytest.mark.parametrize(
    ("dtype", "order", "max_bins", "bin_dtype"),
    [
        (np.float32, "C", 256, np.uint8),
        (np.float64, "F", 256, np.uint8),
        (np.float32, "F", 257, np.uint16),
    ],
)
def test_bins_equal_threshold_counts(backend, n_rows, dtype, order, max_bins, bin_dtype):
    thresholds = make_thresholds([2, 3, 34, max_bins])
    matrix = np.asarray(make_matrix(n_rows, thresholds, dtype), order=order)
    bins = backend.download_array(backend.bin_matrix(matrix, make_bin_edges(thresholds)))
    assert bins.dtype == bin_dtype
    assert_array_equal(bins, compute_expected_bins(matrix, thresholds))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_signed_zeros_have_one_bin_and_subnormals_are_not_flushed(backend, dtype):
    subnormal = np.finfo(dtype).smallest_subnormal
    matrix = np.array([[-subnormal], [-0.0], [0.0], [subnormal]], dtype)
    bin_edges = make_bin_edges([[0.0, float(subnormal)]])
    bins = backend.download_array(backend.bin_matrix(matrix, bin_edges))
    assert_array_equal(bins, [[1, 2, 2, 3]])


@pytest.mark.parametrize("fill_value", [0.0, np.nan])
def test_sparse_bins_equal_dense_bins(backend, fill_value):
    thresholds = make_thresholds([2, 34, 700])
    matrix = make_matrix(257, thresholds, np.float64)
    is_stored = np.random.default_rng(2).random(matrix.shape) < 0.4
    csr = scipy.sparse.csr_array((matrix[is_stored], np.nonzero(is_stored)), matrix.shape)
    uploaded_matrix = upload_sparse_matrix(backend, SparseMatrix(csr, fill_value))
    columns = bin_sparse_matrix(backend, uploaded_matrix, make_bin_edges(thresholds))

    features = backend.download_array(columns.features)
    bins = np.tile(features["implicit_bin"], (len(matrix), 1))
    bin_offsets = features["bin_offset"][csr.indices]
    bins[is_stored] = backend.download_array(columns.bin_indices) - bin_offsets
    dense_matrix = np.where(is_stored, matrix, fill_value)
    assert_array_equal(backend.download_array(columns.row_offsets), csr.indptr)
    assert_array_equal(bins.T, compute_expected_bins(dense_matrix, thresholds))
