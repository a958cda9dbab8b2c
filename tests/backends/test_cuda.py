"""The CUDA backend's size limits, device array inputs, stream ordering and memory use."""

import gc
import re

import numpy as np
import pytest

from gpuboost import DMatrix, GPUBoostClassifier, GPUBoostRegressor, train
from gpuboost.backends.cuda import chunks
from gpuboost.data import quantile_sketch
from tests.datasets import assert_same_as_numpy, get_saved_model_bytes, make_linear_data
from tests.emulator import fake_cupy

N_ROWS = 3000
X, Y = make_linear_data(N_ROWS, 5, noise=1.0)


def fit_classifier(n_classes, n_rounds, **params):
    labels = np.digitize(Y, np.linspace(-2, 2, n_classes - 1))
    model = GPUBoostClassifier(n_estimators=n_rounds, max_bin=16, device="cuda", **params)
    return model.fit(X, labels)


@pytest.mark.parametrize("tree_group_size", [2, 3])
def test_model_is_independent_of_tree_group_size(on_fast_device, tree_group_size, monkeypatch):
    for backend_class in ("cuda.CudaBackend", "numba.NumbaBackend"):
        monkeypatch.setattr(
            f"gpuboost.backends.{backend_class}.max_tree_group_rows", tree_group_size * N_ROWS
        )
    labels = np.digitize(Y, [-2, -1, 0, 1])
    estimator = GPUBoostClassifier(n_estimators=4, max_depth=3, subsample=0.8, colsample_bynode=0.6)
    eval_set = [(X[:99], labels[:99])]
    assert_same_as_numpy(
        estimator, on_fast_device, X, labels, cache_key="tree groups", eval_set=eval_set
    )


def test_rounds_exceeding_tree_buffer_capacity_match_numpy(on_fast_device):
    estimator = GPUBoostRegressor(n_estimators=140, max_depth=1, max_bin=8)
    assert_same_as_numpy(
        estimator, on_fast_device, X[:100], Y[:100], cache_key="tree buffer capacity"
    )


def test_prediction_with_many_used_features_matches_numpy(on_fast_device):
    """The keys of a full tile of rows exceed the shared memory of a block."""
    wide_matrix = np.random.default_rng(0).normal(size=(300, 100))
    estimator = GPUBoostRegressor(n_estimators=6, max_bin=16)
    model = assert_same_as_numpy(
        estimator, on_fast_device, wide_matrix, Y[:300], cache_key="many features"
    )
    assert len(model.get_booster().get_score()) > 64


def test_chunked_prediction_applies_base_margins_and_link(cuda_backend, monkeypatch):
    model = fit_classifier(n_classes=3, n_rounds=2)
    base_margins = np.random.default_rng(0).normal(size=(N_ROWS, 3))
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 9000)
    actual = model.predict_proba(X, base_margin=base_margins)
    expected = model.set_params(device="cpu").predict_proba(X, base_margin=base_margins)
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int16])
@pytest.mark.parametrize("order", ["C", "F"])
def test_device_arrays_are_not_downloaded_for_fit_or_predict(
    cuda_backend, dtype, order, monkeypatch
):
    monkeypatch.setattr(quantile_sketch, "_MIN_SAMPLE_ROWS", 1024)
    cupy = cuda_backend._cupy
    values, y = make_linear_data(30_000, 12)
    labels = y > 0
    values = np.array(values * 100, dtype, order=order)
    values[:, 2] = 0
    values[7, 2] = 1  # a rare value in an otherwise constant column
    values[::5, 3] = -999
    values[:, 4] = np.where(y > 1, 5, 2)  # category codes
    model = GPUBoostClassifier(
        feature_types=list("qqqqcqqqqqqq"), n_estimators=2, max_depth=3, max_bin=16, missing=-999
    )
    model.set_params(device="cpu").fit(values, labels)
    expected_model = get_saved_model_bytes(model)
    expected_probabilities = model.predict_proba(values)

    device_values = cupy.array(values)
    fake_cupy.call_counts.clear()
    model.set_params(device="auto").fit(device_values, labels)
    probabilities = model.predict_proba(device_values)
    assert fake_cupy.call_counts["download bytes"] < values.nbytes / 8  # edges, levels and trees
    assert isinstance(probabilities, cupy.ndarray)
    assert model.device_ == cuda_backend.name
    assert get_saved_model_bytes(model) == expected_model
    np.testing.assert_array_equal(probabilities.get(), expected_probabilities)
    np.testing.assert_array_equal(model.predict(device_values), expected_probabilities[:, 1] > 0.5)

    model.set_params(device="cpu").fit(device_values, cupy.array(labels))
    assert get_saved_model_bytes(model) == expected_model


@pytest.mark.parametrize("feature_types", [None, list("qqqqqc")], ids=["numerical", "categorical"])
def test_device_dmatrix_with_weights_and_early_stopping_matches_cpu(cuda_backend, feature_types):
    values = np.c_[X, np.arange(N_ROWS) % 5]
    weights = np.arange(N_ROWS) % 4

    def train_raw_model(to_array, device):
        dtrain = DMatrix(
            to_array(values), to_array(Y), weight=to_array(weights), feature_types=feature_types
        )
        booster = train({"max_depth": 2, "device": device}, dtrain, 3, early_stopping_rounds=1)
        return booster.save_raw()

    assert train_raw_model(cuda_backend._cupy.array, "cuda") == train_raw_model(np.array, "cpu")


def test_input_is_read_after_pending_work_on_its_stream(emulator, monkeypatch):
    class PendingTensor:
        """Another library's array, with an enqueued write that has not run yet."""

        def __init__(self):
            self.array = fake_cupy.array(0 * X)
            self.stream = fake_cupy.cuda.Stream()
            self.stream.enqueue(lambda: np.copyto(self.array._view, X))

        def __dlpack_device__(self):
            return 2, 0  # CUDA device 0

        def __dlpack__(self, stream):
            stream.enqueue(self.stream.synchronize)
            return self.array

    monkeypatch.setattr(chunks, "CHUNK_BYTES", 9000)
    model = GPUBoostRegressor(n_estimators=3, max_depth=2, device="cpu").fit(X, Y)
    expected_model = get_saved_model_bytes(model)
    expected_predictions = model.predict(X)
    model.set_params(device="cuda")
    with fake_cupy.cuda.Stream():  # an emulated stream runs nothing until it is synchronized
        for matrix in (PendingTensor(), X):
            assert get_saved_model_bytes(model.fit(matrix, Y)) == expected_model
        np.testing.assert_array_equal(model.predict(PendingTensor()).get(), expected_predictions)
        np.testing.assert_array_equal(model.predict(X), expected_predictions)


def test_pytorch_tensor_gives_same_model_as_numpy_array(gpu):
    torch = pytest.importorskip("torch")
    model = GPUBoostRegressor(n_estimators=3)
    actual = get_saved_model_bytes(model.fit(torch.tensor(X, device="cuda"), Y))
    assert actual == get_saved_model_bytes(model.fit(X, Y))


def test_memory_is_released_when_fit_returns(emulator):
    gc.collect()
    gc.disable()  # so that only reference counting frees memory
    try:
        bytes_before = fake_cupy.pool.used
        fit_classifier(3, 4, early_stopping_rounds=2, eval_metric="auc", max_depth=2)
        assert fake_cupy.pool.used == bytes_before
        assert fake_cupy.pool.cached == 0
    finally:
        gc.enable()


def test_out_of_memory_error_reports_required_memory(emulator, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 100_000)
    values, y = make_linear_data(100_000, 28)
    model = GPUBoostRegressor(n_estimators=1, max_depth=2, device="cuda")
    pool = fake_cupy.pool
    gc.collect()
    bytes_before = pool.used
    pool.peak = bytes_before
    model.fit(values, y)
    required_bytes = pool.peak - bytes_before

    monkeypatch.setattr(pool, "capacity", bytes_before + required_bytes // 2)
    with pytest.raises(MemoryError, match='device="cpu"') as exception_info:
        model.fit(values, y)
    reported_gigabytes = float(re.search(r"needs about (\S+) GB", str(exception_info.value))[1])
    assert 1e9 * reported_gigabytes == pytest.approx(required_bytes, rel=0.1)
    assert pool.used == bytes_before


def test_deep_tree_trains_when_its_histograms_exceed_device_memory(emulator, monkeypatch):
    n_features = 40
    device_bytes = 6_000_000
    values, y = make_linear_data(600, n_features, noise=3)
    gc.collect()
    monkeypatch.setattr(fake_cupy.pool, "capacity", fake_cupy.pool.used + device_bytes)
    estimator = GPUBoostRegressor(n_estimators=1, max_depth=10, reg_lambda=0)
    model = assert_same_as_numpy(estimator, {"device": "cuda"}, values, y)
    n_splits = len(model.get_booster().model.forest.left) // 2
    histogram_bytes = n_features * 256 * 16
    assert n_splits * histogram_bytes > 5 * device_bytes


def test_free_memory_in_external_pool_counts_as_available(emulator, monkeypatch):
    """RMM's pool reserves its memory from the driver, and raises a plain ``MemoryError``."""
    allocate_array = fake_cupy.empty

    def allocate_from_pool(size, dtype):
        try:
            return allocate_array(size, dtype)
        except MemoryError:
            raise MemoryError("std::bad_alloc: out_of_memory: RMM failure") from None

    columns = np.zeros((4, 100_000), np.uint8)
    budget_bytes = emulator.get_histogram_budget()
    monkeypatch.setattr(
        fake_cupy.cuda.runtime, "memGetInfo", lambda: (1000, fake_cupy.pool.capacity)
    )
    assert emulator.is_streamed(emulator.upload_if_fits(columns))

    monkeypatch.setattr(fake_cupy, "empty", allocate_from_pool)
    monkeypatch.setattr(fake_cupy.cuda, "get_allocator", lambda: allocate_from_pool)
    assert not emulator.is_streamed(emulator.upload_if_fits(columns))
    assert emulator.get_histogram_budget() == budget_bytes

    gc.collect()
    monkeypatch.setattr(fake_cupy.pool, "capacity", fake_cupy.pool.used + 1_000_000)
    assert emulator.is_streamed(emulator.upload_if_fits(columns))
    values, y = make_linear_data(100_000)
    with pytest.raises(MemoryError, match='device="cpu"'):
        GPUBoostRegressor(n_estimators=1, device="cuda").fit(values, y)
