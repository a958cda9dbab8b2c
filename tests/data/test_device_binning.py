"""The schema, bin edges and bins computed on a GPU equal those of the NumPy backend."""

from unittest import mock

import numpy as np
import pytest
import scipy.sparse

from gpuboost.backends.cuda import chunks
from gpuboost.backends.numpy import NumpyBackend
from gpuboost.backends.protocol import SparseColumns
from gpuboost.data import quantile_sketch
from gpuboost.data.adapters.table import Table
from gpuboost.data.dataset import Dataset
from gpuboost.data.raw_matrix import RawMatrix
from gpuboost.training import binned_dataset
from gpuboost.training.binned_dataset import get_encoded_table

N_ROWS = 3000


@pytest.fixture(autouse=True)
def _reduce_size_thresholds(monkeypatch):
    """Make a small table be sampled, and split into several blocks, passes and batches."""
    monkeypatch.setattr(quantile_sketch, "_MIN_SAMPLE_ROWS", 512)
    monkeypatch.setattr(quantile_sketch, "_MIN_SAMPLE_ROWS_PER_BIN", 1)
    monkeypatch.setattr(binned_dataset, "_CODE_SAMPLE_ROWS", 512)
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 20_000)
    monkeypatch.setattr("gpuboost.backends.cuda.blocks._COPY_BYTES_PER_THREAD", 4000)


@pytest.fixture
def backend(cuda_backend, monkeypatch):
    """The CUDA backend, with three host threads."""
    monkeypatch.setattr(cuda_backend, "n_threads", 3)
    return cuda_backend


def make_numeric_matrix(dtype):
    """Return a matrix in which each column is an edge case of the quantile sketch."""
    rng = np.random.default_rng(0)
    normal = rng.normal(size=N_ROWS)
    is_rare = np.isin(np.arange(N_ROWS), [5, 1700, 2999])
    columns = [
        normal,
        np.where(rng.random(N_ROWS) < 0.3, np.nan, normal),
        np.where(normal < 1, 0, normal),  # one value exceeds the weight cap
        np.where(normal < 2.2, -0.0, normal),  # few distinct values, but only in the sample
        rng.zipf(1.5, N_ROWS),  # several values exceed the weight cap
        rng.integers(-2, 3, N_ROWS) / 10,
        np.where(is_rare, 0.1, 0.0),
        np.where(is_rare, normal, np.nan),
        np.full(N_ROWS, np.nan),
        rng.choice([-np.inf, -1e-42, -0.0, 0.0, 1e-44, 2e-44, np.inf], N_ROWS),
        1 + rng.integers(40, size=N_ROWS) * 3e-8,  # distinct values round to the same float32
    ]
    return np.column_stack(columns).astype(dtype)


def make_weights():
    return np.random.default_rng(1).lognormal(0, 2, N_ROWS)


def make_frame():
    """Return a pandas frame with one column of each supported type."""
    pd = pytest.importorskip("pandas")
    rng = np.random.default_rng(0)
    matrix = make_numeric_matrix(np.float32)
    levels = [f"level {index}" for index in range(400, 0, -1)]
    return pd.DataFrame(
        {
            "float32": matrix[:, 3],
            "subnormal": matrix[:, 9],
            "float64": make_numeric_matrix(np.float64)[:, 10],
            "empty": matrix[:, 8],
            "int8": rng.integers(-100, 100, N_ROWS, np.int8),
            "int64": rng.integers(2**60, size=N_ROWS),
            "bool": matrix[:, 0] > 0,
            "nullable": pd.array(rng.choice([1, 2, None], N_ROWS), "Int32"),
            "category": pd.Categorical.from_codes(rng.integers(-1, 350, N_ROWS), levels),
            "ordinal": pd.Categorical.from_codes(np.arange(N_ROWS) % 3, list("cbad"), ordered=True),
            "empty category": pd.Categorical.from_codes(np.full(N_ROWS, -1), ["a"]),
            "text": rng.choice(["x", "y", None], N_ROWS),
            "time": pd.to_datetime(rng.integers(1.6e9, 1.7e9, N_ROWS), unit="s"),
            "codes": rng.integers(5, size=N_ROWS) * 3,
        }
    )


def compute_bins(
    backend,
    X,
    max_bin,
    weights=None,
    row_indices=None,
    feature_types=None,
    missing=None,
    X_test=None,
):
    """Return the encoded training table, its bin edges, and the bins of ``X`` and ``X_test``."""
    dataset = Dataset(Table(X, feature_types=feature_types), missing)
    if weights is not None:
        dataset.set_weight(weights)
    if row_indices is not None:
        dataset = dataset.take_rows(row_indices)
    test_dataset = Dataset(Table(X if X_test is None else X_test), missing)
    with backend.activate_context():
        table = get_encoded_table(dataset, None, backend, is_training=True, max_bin=max_bin)
        bin_edges, binned_matrix = table.get_training_bins(backend, max_bin)
        test_table = get_encoded_table(test_dataset, table.schema, backend, is_training=False)
        test_columns = test_table.get_binned_columns(backend, bin_edges)
        bin_arrays = [
            backend.download_array(
                columns.bin_indices if isinstance(columns, SparseColumns) else columns
            )
            for columns in (binned_matrix.columns, test_columns)
        ]
    return table, bin_edges, bin_arrays


def assert_bins_match_numpy(backend, X, max_bin=16, X_device=None, is_raw=True, **options):
    """Compare with the NumPy backend. ``is_raw`` is whether the GPU must decode the table."""
    expected_table, expected_edges, expected_bins = compute_bins(
        NumpyBackend(), X, max_bin, **options
    )
    actual_table, actual_edges, actual_bins = compute_bins(
        backend, X if X_device is None else X_device, max_bin, **options
    )
    assert isinstance(actual_table.source, RawMatrix) == is_raw
    assert repr(actual_table.schema) == repr(expected_table.schema)
    np.testing.assert_array_equal(actual_edges.bin_counts, expected_edges.bin_counts)
    assert actual_edges.lower_edges.tobytes() == expected_edges.lower_edges.tobytes()
    for actual_columns, expected_columns in zip(actual_bins, expected_bins, strict=True):
        np.testing.assert_array_equal(actual_columns, expected_columns, strict=True)


@pytest.mark.parametrize(
    ("dtype", "is_weighted", "max_bin"),
    [  # every pair of parameter values
        (np.float32, False, 2),
        (np.float64, True, 2),
        (np.float32, True, 16),
        (np.float64, False, 16),
        (np.float32, False, 300),
        (np.float64, True, 300),
    ],
)
def test_numeric_columns_match_numpy(backend, dtype, is_weighted, max_bin):
    weights = make_weights() if is_weighted else None
    assert_bins_match_numpy(backend, make_numeric_matrix(dtype), max_bin, weights=weights)


@pytest.mark.parametrize("n_rows", [1, 2, 500])
def test_table_smaller_than_sample_matches_numpy(backend, n_rows):
    assert_bins_match_numpy(backend, make_numeric_matrix(np.float32)[:n_rows])


@pytest.mark.parametrize("layout", ["C", "F", "strided", "device C", "device F"])
def test_row_subset_matches_numpy_in_each_memory_layout(backend, layout):
    X = np.array(make_numeric_matrix(np.float32), order="F" if "F" in layout else "C")
    if layout == "strided":
        X = np.repeat(X, 2, axis=1)[::-1, ::2]
    X_device = backend._cupy.array(X) if "device" in layout else None
    row_indices = np.random.default_rng(0).permutation(N_ROWS)[:2000]
    assert_bins_match_numpy(backend, X, X_device=X_device, row_indices=row_indices, missing=0.1)


@pytest.mark.parametrize("dtype", ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"])
def test_integer_dtypes_match_numpy(backend, dtype):
    X = np.random.default_rng(0).integers(-(2**63), 2**63, (300, 2)).astype(dtype)
    assert_bins_match_numpy(backend, X, missing=float(X[0, 0]))


def test_unsampled_values_widen_bin_dtype(backend):
    X = np.column_stack([np.arange(N_ROWS) % 3, np.maximum(np.arange(N_ROWS), 2600)])
    assert_bins_match_numpy(backend, X, max_bin=500)


@pytest.mark.parametrize(
    ("rare_code", "is_raw"), [(4, True), (9999, True), (0.5, False), (-1, False)]
)
def test_array_with_category_codes_matches_numpy(backend, rare_code, is_raw):
    X = make_numeric_matrix(np.float32)[:, :3]
    X[:, 1] = np.arange(N_ROWS) % 7 * 2
    X[::9, 1] = np.nan
    X[1234, 1] = rare_code
    assert_bins_match_numpy(
        backend, X, feature_types=list("qcq"), missing=2, X_test=X + 2, is_raw=is_raw
    )


def test_array_with_category_codes_is_uploaded_once(backend, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 200_000)
    X = np.random.default_rng(0).integers(5, size=(20_000, 4)).astype(np.float32)
    dataset = Dataset(Table(X, feature_types=list("qccq")), None)
    initial_bytes = backend.operation_counts["uploaded bytes"]
    table = get_encoded_table(dataset, None, backend, is_training=True, max_bin=16)
    table.get_training_bins(backend, 16)
    uploaded_bytes = backend.operation_counts["uploaded bytes"] - initial_bytes
    assert X.nbytes < uploaded_bytes < 1.1 * X.nbytes


@pytest.mark.parametrize(
    ("dtype", "is_weighted", "missing"),
    [  # every pair of parameter values
        (np.float32, False, None),
        (np.float32, True, 0),
        (np.float64, False, 0),
        (np.float64, True, None),
    ],
)
def test_sparse_matrix_matches_numpy(backend, dtype, is_weighted, missing, monkeypatch):
    weights = make_weights() if is_weighted else None
    X = scipy.sparse.csr_array(np.c_[make_numeric_matrix(dtype), np.zeros(N_ROWS, dtype)])
    monkeypatch.setattr(backend, "find_sparse_edges", mock.Mock(wraps=backend.find_sparse_edges))
    assert_bins_match_numpy(backend, X, weights=weights, missing=missing, is_raw=False)
    backend.find_sparse_edges.assert_called_once()


@pytest.mark.parametrize("feature_types", [None, ["q", "c"], ["c", "c"]])
@pytest.mark.parametrize("diagonal_value", [0, 3])
def test_two_by_two_sparse_matrix_matches_numpy(backend, feature_types, diagonal_value):
    X = scipy.sparse.csr_array(diagonal_value * np.eye(2))
    assert_bins_match_numpy(backend, X, feature_types=feature_types, is_raw=False)


@pytest.mark.parametrize(
    ("library", "is_subset"),
    [("pandas", False), ("pandas", True), ("polars", False), ("pyarrow", True)],
)
def test_frame_matches_numpy(backend, library, is_subset):
    frame = make_frame()
    test_frame = frame.iloc[::-1, ::-1].astype({"float32": np.float64, "text": "category"})
    if library == "polars":
        frame = pytest.importorskip("polars").from_pandas(frame)
    elif library == "pyarrow":
        frame = pytest.importorskip("pyarrow").table(frame)
    assert_bins_match_numpy(
        backend,
        frame,
        row_indices=np.arange(100, 800) if is_subset else None,
        feature_types=["q"] * 13 + ["c"],
        missing=3,
        X_test=test_frame,
    )


def test_frame_is_uploaded_in_original_dtypes(backend, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 1 << 20)
    frame = make_frame()[["int8", "bool", "ordinal", "int64"]]  # 11 bytes per row
    table = get_encoded_table(Dataset(Table(frame), None), None, backend, is_training=True)
    bin_edges, _ = table.get_training_bins(backend, 16)
    initial_bytes = backend.operation_counts["uploaded bytes"]
    table.get_binned_columns(backend, bin_edges)
    uploaded_bytes = backend.operation_counts["uploaded bytes"] - initial_bytes
    assert 11 * N_ROWS < uploaded_bytes < 12 * N_ROWS


def test_column_kind_mismatch_raises_host_error(backend):
    frame = make_frame()[["category", "int8"]]
    swapped_frame = frame.rename(columns={"category": "int8", "int8": "category"})
    with pytest.raises(TypeError, match="'category' of X holds numbers, but it held text"):
        compute_bins(backend, frame, 16, X_test=swapped_frame)
