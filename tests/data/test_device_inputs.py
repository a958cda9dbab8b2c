"""Labels, weights and frames that are processed on a GPU give the host's models and errors."""

import pickle
import sys

import numpy as np
import pytest

from gpuboost import DMatrix, GPUBoostClassifier, GPUBoostRanker, GPUBoostRegressor, train
from gpuboost.collective.communicator import LOCAL_COMMUNICATOR
from gpuboost.data import quantile_sketch
from gpuboost.data.dataset import Dataset
from gpuboost.data.reductions import compute_exact_sum, compute_weighted_mean
from gpuboost.data.row_values import RowValues
from gpuboost.estimators import base
from gpuboost.inference import device_decoding
from gpuboost.objectives.intercept import compute_weighted_quantile
from gpuboost.training import state
from gpuboost.utils.device_arrays import to_host
from tests.datasets import get_saved_model_bytes, make_linear_data
from tests.emulator import fake_cupy

X, Y = make_linear_data(600, 2, noise=1.0)
BINARY_LABELS = (Y > 0).astype(int)
WEIGHTS = np.random.default_rng(0).lognormal(0, 3, len(Y))
SMALL_MODEL_PARAMS = {"n_estimators": 2, "max_depth": 2, "max_bin": 8}


@pytest.fixture(autouse=True)
def _reduce_size_thresholds(monkeypatch):
    """Make small inputs take the GPU code paths of large ones."""
    monkeypatch.setattr(base, "_MIN_DEVICE_LABEL_ROWS", 0)
    monkeypatch.setattr(quantile_sketch, "_MIN_SAMPLE_ROWS", 100)
    monkeypatch.setattr(quantile_sketch, "_MIN_SAMPLE_ROWS_PER_BIN", 1)
    monkeypatch.setattr(device_decoding, "_MIN_HOST_VALUES", 0)
    monkeypatch.setattr(device_decoding, "_BLOCK_BYTES", 10_000)


@pytest.fixture
def cudf(cuda_backend, monkeypatch):
    """A fake cuDF module, which counts the rows that are copied to the host."""
    pytest.importorskip("pandas")
    from tests.data import fake_cudf

    monkeypatch.setitem(sys.modules, "cudf", fake_cudf)
    fake_cudf.counts.clear()
    return fake_cudf


def forbid_host_reads(monkeypatch):
    """Make any read of labels or weights on the host fail the test."""

    def raise_assertion_error(row_values):
        raise AssertionError("labels or weights were read on the host")

    monkeypatch.setattr(RowValues, "get_host_array", raise_assertion_error)


def replace_one_value(values, replacement):
    return np.where(np.arange(len(values)) == 17, replacement, values)


def train_model_bytes(dmatrix, device):
    return train({"max_depth": 2, "max_bin": 8, "device": device}, dmatrix, 2).save_raw()


def make_frame():
    pd = pytest.importorskip("pandas")
    codes = np.digitize(Y, [-1, 0, 1])
    return pd.DataFrame(
        {
            "float": X[:, 0],
            "integer": (X[:, 1] * 10).astype(np.int16),
            "nullable": pd.array(np.array([1, None, 5, 2])[codes], "Int32"),
            "category": pd.Categorical.from_codes(np.roll(codes, 1) - 1, list("dcba")),
            "text": np.array(["x", None, "z", "y"])[np.digitize(Y, [-2, 0.5, 2])],
        }
    )


@pytest.mark.parametrize(
    ("scale", "is_weighted"),
    [(1e-70, False), (1e-70, True), (1.0, True), (1e70, False), (1e70, True)],
)
def test_device_reductions_equal_host_reductions(cuda_backend, scale, is_weighted):
    rng = np.random.default_rng(0)
    values = scale * rng.normal(size=40_000) * rng.lognormal(0, 2, 40_000)
    weights = rng.lognormal(0, 5, len(values)) if is_weighted else None
    device_values = cuda_backend.upload_vector(values, np.float64)
    device_weights = cuda_backend.upload_vector(weights, np.float64) if is_weighted else None
    assert compute_exact_sum(device_values) == compute_exact_sum(values)
    expected_mean = compute_weighted_mean(values, weights, LOCAL_COMMUNICATOR)
    assert compute_weighted_mean(device_values, device_weights, LOCAL_COMMUNICATOR) == expected_mean
    for alpha in (0.3, 1.0):
        expected = compute_weighted_quantile(values, weights, alpha, LOCAL_COMMUNICATOR)
        actual = compute_weighted_quantile(device_values, device_weights, alpha, LOCAL_COMMUNICATOR)
        assert actual == expected


@pytest.mark.parametrize(
    ("estimator", "y"),
    [
        (GPUBoostClassifier(scale_pos_weight=3), Y > 0),
        (GPUBoostClassifier(), np.where(Y > 0, 7.0, -0.0).astype(np.float32)),
        (GPUBoostClassifier(), 10 * np.digitize(Y, [-1, 0, 1]) - 10),
        (GPUBoostRegressor(), Y + 1e9),
        (GPUBoostRegressor(objective="reg:squaredlogerror"), np.abs(Y).astype(np.float32)),
        (GPUBoostRegressor(objective="reg:quantileerror", quantile_alpha=[0.1, 0.9]), Y),
    ],
    ids=["binary", "float classes", "multiclass", "offset", "log", "quantiles"],
)
@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["unweighted", "weighted"])
def test_labels_and_weights_are_not_read_on_host(cuda_backend, estimator, y, weights, monkeypatch):
    def fit_estimator(device, to_array):
        estimator.set_params(device=device, **SMALL_MODEL_PARAMS)
        sample_weight = None if weights is None else to_array(weights)
        estimator.fit(X, to_array(y), sample_weight, eval_set=[(X[:50], to_array(y[:50]))])
        return get_saved_model_bytes(estimator), estimator.evals_result()

    expected = fit_estimator("numpy", np.array)
    forbid_host_reads(monkeypatch)
    assert fit_estimator("cuda", np.array) == expected
    assert fit_estimator("cuda", cuda_backend._cupy.array) == expected


@pytest.mark.parametrize(
    ("estimator", "fit_arguments"),
    [
        (GPUBoostRegressor(), {"y": replace_one_value(Y, np.nan)}),
        (GPUBoostRegressor(), {"y": replace_one_value(Y, -np.inf)}),
        (GPUBoostRegressor(), {"y": Y[1:]}),
        (GPUBoostRegressor(), {"y": Y * 1e-80}),
        (GPUBoostRegressor(), {"y": Y, "sample_weight": replace_one_value(WEIGHTS, -1)}),
        (GPUBoostRegressor(), {"y": Y, "sample_weight": np.zeros(len(Y))}),
        (GPUBoostRegressor(), {"y": Y, "sample_weight": WEIGHTS[1:]}),
        (GPUBoostRegressor(objective="reg:gamma"), {"y": replace_one_value(WEIGHTS, 0)}),
        (GPUBoostRegressor(objective="binary:hinge"), {"y": replace_one_value(BINARY_LABELS, 0.5)}),
        (GPUBoostClassifier(), {"y": np.ones(len(Y), int)}),
        (GPUBoostClassifier(), {"y": Y}),
        (GPUBoostClassifier(), {"y": replace_one_value(BINARY_LABELS, np.nan)}),
        (
            GPUBoostClassifier(),
            {"y": BINARY_LABELS, "eval_set": [(X, replace_one_value(BINARY_LABELS, 2))]},
        ),
    ],
)
def test_invalid_labels_and_weights_raise_host_error(cuda_backend, estimator, fit_arguments):
    messages = set()
    for device in ("numpy", "cuda"):
        with pytest.raises(ValueError, match=r"y|sample_weight") as exception_info:
            estimator.set_params(device=device, **SMALL_MODEL_PARAMS).fit(X, **fit_arguments)
        messages.add(str(exception_info.value))
    assert len(messages) == 1


def test_classes_beyond_float64_precision_remain_distinct(cuda_backend):
    y = 2**60 + np.digitize(Y, [-1, 1])
    model = GPUBoostClassifier(device="cuda", **SMALL_MODEL_PARAMS).fit(X, y)
    assert model.classes_.tolist() == [2**60, 2**60 + 1, 2**60 + 2]


def test_subnormal_classes_remain_distinct(cuda_backend):
    y = (np.digitize(Y, [-1, 1]) * 1e-42).astype(np.float32)
    model = GPUBoostClassifier(**SMALL_MODEL_PARAMS)
    expected = model.set_params(device="numpy").fit(X, y, eval_set=[(X, y)]).evals_result()
    actual = model.set_params(device="cuda").fit(X, y, eval_set=[(X, y)]).evals_result()
    assert actual == expected


def test_dmatrix_copies_device_labels(cuda_backend, monkeypatch):
    expected = train_model_bytes(DMatrix(X, Y, weight=WEIGHTS), "numpy")
    device_labels = cuda_backend._cupy.array(Y)
    dmatrix = DMatrix(X, device_labels, weight=cuda_backend._cupy.array(WEIGHTS))
    device_labels[:] = 0
    with monkeypatch.context() as patch:
        forbid_host_reads(patch)
        for _ in range(2):
            assert train_model_bytes(dmatrix, "cuda") == expected
    assert train_model_bytes(dmatrix, "numpy") == expected
    unpickled_labels = pickle.loads(pickle.dumps(dmatrix.label_values))
    np.testing.assert_array_equal(unpickled_labels.get_host_array(), Y)


def test_score_accepts_device_arrays(cuda_backend):
    to_device = cuda_backend._cupy.array
    for estimator, y, options in [
        (GPUBoostClassifier(), Y > 0, {"sample_weight": WEIGHTS}),
        (GPUBoostRegressor(), Y, {"sample_weight": WEIGHTS}),
        (GPUBoostRanker(), np.digitize(Y, [0, 1]), {"qid": np.arange(len(Y)) // 20}),
    ]:
        estimator.set_params(device="numpy", **SMALL_MODEL_PARAMS).fit(X, y, **options)
        expected = estimator.score(X, y, **options)
        device_options = {name: to_device(values) for name, values in options.items()}
        estimator.set_params(device="cuda")
        assert estimator.score(to_device(X), to_device(y), **device_options) == expected


def test_fit_accepts_cuda_array_interface(cuda_backend, monkeypatch):
    class CudaArrayExporter:
        """A GPU array that has only a shape and the CUDA array interface."""

        def __init__(self, values):
            self.array = cuda_backend._cupy.array(values)
            self.shape = values.shape

        @property
        def __cuda_array_interface__(self):
            emulated_interface = {"data": (self.array.data.ptr, False), "array": self.array}
            return getattr(self.array, "__cuda_array_interface__", emulated_interface)

    reference = GPUBoostRegressor(device="numpy", **SMALL_MODEL_PARAMS).fit(X, Y)
    expected = get_saved_model_bytes(reference)
    forbid_host_reads(monkeypatch)
    model = GPUBoostRegressor(**SMALL_MODEL_PARAMS).fit(CudaArrayExporter(X), CudaArrayExporter(Y))
    assert model.device_ == cuda_backend.name
    assert get_saved_model_bytes(model) == expected


def test_predict_decodes_frame_on_device(cuda_backend, monkeypatch):
    frame = make_frame()
    model = GPUBoostRegressor(n_estimators=9, colsample_bytree=0.2, device="numpy").fit(frame, Y)
    frame["category"] = frame["category"].cat.rename_categories({"d": "unseen"})
    expected = model.predict(frame, base_margin=Y)
    monkeypatch.delattr(Dataset, "build_matrix")
    actual = model.set_params(device="cuda").predict(frame, base_margin=Y)
    np.testing.assert_array_equal(actual, expected, strict=True)


def test_cudf_frame_and_series_are_not_copied_to_host(cuda_backend, cudf):
    frame = make_frame()
    model = GPUBoostRegressor(n_estimators=9, max_depth=2, colsample_bytree=0.2, device="numpy")
    expected_model_bytes = get_saved_model_bytes(model.fit(frame, Y, WEIGHTS))
    expected_predictions = model.predict(frame, base_margin=Y)

    device_frame = cudf.DataFrame(frame)
    device_labels = cudf.Series(Y)
    device_weights = cudf.Series(WEIGHTS)
    model.set_params(device="auto").fit(device_frame, device_labels, device_weights)
    assert get_saved_model_bytes(model) == expected_model_bytes
    predictions = model.predict(device_frame, base_margin=Y)
    assert model.device_ == cuda_backend.name
    assert cudf.counts["host rows"] == 0
    assert isinstance(predictions, cuda_backend._cupy.ndarray)
    np.testing.assert_array_equal(to_host(predictions), expected_predictions)

    model.set_params(device="numpy").fit(device_frame, device_labels, device_weights)
    assert get_saved_model_bytes(model) == expected_model_bytes


def test_cudf_string_labels_are_encoded_on_host(cuda_backend, cudf):
    y = np.where(Y > 0, "yes", "no").astype(object)
    model = GPUBoostClassifier(device="cuda", **SMALL_MODEL_PARAMS)
    actual = get_saved_model_bytes(model.fit(X, cudf.Series(y)))
    assert actual == get_saved_model_bytes(model.fit(X, y))


def test_eval_accepts_device_labels_and_weights(cuda_backend):
    booster = train({"max_depth": 2, "device": "numpy"}, DMatrix(X, Y), 2)
    expected = booster.eval(DMatrix(X, Y, weight=WEIGHTS))
    to_device = cuda_backend._cupy.array
    assert booster.eval(DMatrix(to_device(X), to_device(Y), weight=to_device(WEIGHTS))) == expected


@pytest.mark.parametrize(("outer_device", "inner_device"), [("cuda", "numpy"), ("numpy", "cuda")])
def test_concurrent_fits_do_not_modify_dmatrix(
    cuda_backend, monkeypatch, outer_device, inner_device
):
    """Simulate threads: a second fit runs before the first has computed its bin edges."""
    dmatrix = DMatrix(X, Y, weight=WEIGHTS)
    pending_devices = [inner_device]
    inner_models = []
    get_encoded_table = state.get_encoded_table

    def run_inner_fit_and_encode(*args, **kwargs):
        assert dmatrix.label_values.device_vector is None
        assert dmatrix.weight_values.device_vector is None
        if pending_devices:
            inner_models.append(train_model_bytes(dmatrix, pending_devices.pop()))
        return get_encoded_table(*args, **kwargs)

    monkeypatch.setattr(state, "get_encoded_table", run_inner_fit_and_encode)
    outer_model = train_model_bytes(dmatrix, outer_device)
    assert inner_models == [outer_model]


def test_apply_on_integer_array_uses_bounded_device_memory(emulator):
    X_integer = (X * 100).astype(np.int16)
    model = GPUBoostRegressor(n_estimators=60, max_depth=1, device="numpy").fit(X_integer, Y)
    expected = model.apply(X_integer)
    initial_bytes = fake_cupy.pool.used
    fake_cupy.pool.peak = initial_bytes
    np.testing.assert_array_equal(model.set_params(device="cuda").apply(X_integer), expected)
    assert fake_cupy.pool.peak - initial_bytes < expected.size * 8 / 4
