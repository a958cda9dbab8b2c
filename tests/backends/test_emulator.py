"""The emulator and the launch argument check detect faults that would otherwise need a GPU."""

import re
from functools import partial

import numpy as np
import pytest
import scipy.sparse

from gpuboost import GPUBoostRegressor
from gpuboost.backends.cuda import program_builder
from gpuboost.backends.cuda.program_builder import build_program
from tests.datasets import get_saved_model_bytes, make_linear_data
from tests.emulator import fake_cupy
from tests.emulator.fake_cupy import KernelFault

BARRIER = "__syncthreads();"
STORE_KERNEL_SOURCE = (
    "KERNEL(BLOCK_THREADS) store_value(i32* output, i64 offset, f32 value) "
    "{ output[offset] = value; }"
)


@pytest.fixture
def patch_kernel_source(monkeypatch):
    """A function that makes the backend compile ``transform(source)`` for one kernel file."""
    read_source = program_builder._read_source

    def apply_patch(file_name, transform):
        def read_patched_source(name):
            source = read_source(name)
            return transform(source) if name == file_name else source

        assert read_patched_source(file_name) != read_source(file_name)
        monkeypatch.setattr(program_builder, "_read_source", read_patched_source)
        program_builder.get_program.cache_clear()

    yield apply_patch
    program_builder.get_program.cache_clear()


def detect_training_fault(n_rows=12_000, n_categories=0, **params):
    """Return whether a CUDA fit fails or differs from the NumPy fit.

    If ``n_categories`` is positive, the first feature is categorical.
    """
    X, y = make_linear_data(n_rows)
    y = np.maximum(y, 0)
    model = GPUBoostRegressor(n_estimators=2, max_depth=4, max_bin=32).set_params(**params)
    if n_categories:
        X[:, 0] = np.floor(X[:, 0] * 100) % n_categories
        model.set_params(feature_types=["c"] + ["q"] * (X.shape[1] - 1), max_cat_to_onehot=1)

    def fit_on_device(device):
        model.set_params(device=device).fit(X, y, eval_set=[(X, y)])
        return get_saved_model_bytes(model), model.evals_result()

    try:
        return fit_on_device("cuda") != fit_on_device("numpy")
    except (KernelFault, ValueError, IndexError):
        return True


def detect_prediction_fault():
    """Return whether CUDA inference fails or differs from NumPy inference.

    The sizes cover one thread per row, several threads per row, and more tiles than blocks.
    """
    X, y = make_linear_data(4000)
    model = GPUBoostRegressor(n_estimators=70, max_depth=2, device="numpy").fit(X[:300], y[:300])
    sparse_matrix = scipy.sparse.csr_array(X[:500])

    def predict_on_device(device):
        model.set_params(device=device)
        results = [
            model.predict(X),
            model.predict(sparse_matrix),
            model.explain(sparse_matrix[:40]).values,
        ]
        return [result.tobytes() for result in results]

    try:
        return predict_on_device("cuda") != predict_on_device("numpy")
    except KernelFault:
        return True


def detect_vector_leaf_fault():
    """Return whether training or prediction with vector leaves differs from NumPy's.

    The prediction has more trees than one pass of a block handles.
    """
    X, y = make_linear_data(1500)
    labels = np.c_[y, X[:, :2]]
    model = GPUBoostRegressor(
        max_depth=2, max_bin=16, subsample=0.5, multi_strategy="multi_output_tree"
    )

    def run_on_device(device):
        model.set_params(n_estimators=1, device=device).fit(X, labels)
        model_bytes = get_saved_model_bytes(model)
        model.set_params(n_estimators=140, device="numpy").fit(X[:50], labels[:50])
        return model_bytes, model.set_params(device=device).predict(X).tobytes()

    try:
        return run_on_device("cuda") != run_on_device("numpy")
    except (KernelFault, ValueError, IndexError):
        return True


detect_category_search_fault = partial(detect_training_fault, n_rows=2000, n_categories=500)
detect_wide_tile_fault = partial(detect_training_fault, max_bin=600)
detect_lossguide_fault = partial(
    detect_training_fault, n_rows=1000, grow_policy="lossguide", max_depth=0, max_leaves=200
)

# The workloads that depend on each file's barriers. Other files use `detect_training_fault`.
FAULT_DETECTORS = {
    "common.cuh": [detect_category_search_fault],
    "histograms.cu": [detect_training_fault, detect_wide_tile_fault],
    "lossguide.cu": [detect_lossguide_fault],
    "category_search.cuh": [detect_category_search_fault],
    "shap_layout.cu": [detect_prediction_fault],
    "traversal.cuh": [detect_prediction_fault],
    "predict_sparse.cu": [detect_prediction_fault],
    "vector_leaves.cu": [detect_vector_leaf_fault],
    "vector_traversal.cuh": [detect_vector_leaf_fault],
}


def list_barriers():
    """Return (file name, index within the file) for each block barrier in the kernels."""
    return [
        (path.name, barrier_index)
        for path in sorted(program_builder.get_kernel_directory().glob("*.cu*"))
        for barrier_index in range(path.read_text().count(BARRIER))
    ]


def test_unmodified_kernels_have_no_fault(emulator):
    detectors = set().union(*FAULT_DETECTORS.values())
    assert not any(detect_fault() for detect_fault in detectors)


@pytest.mark.parametrize(("file_name", "barrier_index"), list_barriers())
def test_missing_barrier_is_detected(emulator, patch_kernel_source, file_name, barrier_index):
    def remove_barrier(source):
        # `source` starts with the included files, so the file's own barriers are the last ones.
        own_count = (program_builder.get_kernel_directory() / file_name).read_text().count(BARRIER)
        match = list(re.finditer(re.escape(BARRIER), source))[barrier_index - own_count]
        return source[: match.start()] + ";" + source[match.end() :]

    patch_kernel_source(file_name, remove_barrier)
    detectors = FAULT_DETECTORS.get(file_name, [detect_training_fault])
    assert any(detect_fault() for detect_fault in detectors)


def test_missing_overflow_check_is_detected(emulator, patch_kernel_source):
    X = np.zeros((1_000_000, 17), np.uint8)
    X[:10] = 1
    X[-2000:] = 1  # so that the sample has every value, and no column is sorted in full
    y = np.zeros(1_000_000)
    y[:100] = 1  # a few rows of one bin hold most of the gradient
    model = GPUBoostRegressor(n_estimators=1, max_depth=1, base_score=0.0, device="cuda")
    expected = get_saved_model_bytes(model.fit(X, y))
    patch_kernel_source(
        "histograms.cu",
        lambda source: source.replace("const i32 magnitude =", "const i32 magnitude = 0; //"),
    )
    assert get_saved_model_bytes(model.fit(X, y)) != expected


def test_non_atomic_add_does_not_compile(emulator, patch_kernel_source):
    patch_kernel_source(
        "histograms.cu",
        lambda source: source.replace("bin_sums[0].add(grad)", "bin_sums[0] += grad"),
    )
    with pytest.raises(RuntimeError, match=r"operator\+="):
        detect_training_fault()


def test_off_by_one_in_partition_kernel_is_detected(emulator, patch_kernel_source):
    patch_kernel_source(
        "partition.cu", lambda source: source.replace("row < n_rows;", "row <= n_rows;")
    )
    with pytest.raises(KernelFault, match=r"assign_roots: .* out of bounds"):
        GPUBoostRegressor(n_estimators=1, device="cuda").fit(*make_linear_data())


def launch_store_kernel(backend, arguments):
    backend.launch_kernel(build_program(STORE_KERNEL_SOURCE, {}), "store_value", 1, arguments)


@pytest.mark.parametrize("invalid_offset", [-1, 5, 8, 100_000, -100_000])
def test_out_of_bounds_write_is_detected(emulator, invalid_offset):
    def store_value(offset):
        output = emulator.zeros((5,), np.int32)
        launch_store_kernel(emulator, {"output": output, "offset": offset, "value": 7.0})
        return emulator.download_array(output).tolist()

    with pytest.raises(KernelFault, match="out of bounds"):
        store_value(invalid_offset)
    assert store_value(4) == [0, 0, 0, 0, 7]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("if (threadIdx.x) __syncthreads();", "not every thread reached a barrier"),
        ("if (threadIdx.x) warp_reduce_max(1);", "not every lane"),
        ("*(uint4*)(output + 1) = make_uint4(1, 2, 3, 4);", "misaligned"),
    ],
)
def test_undefined_behavior_is_detected(emulator, body, message):
    program = build_program(f"KERNEL(BLOCK_THREADS) run_body(i32* output) {{ {body} }}", {})
    with pytest.raises(KernelFault, match=message):
        emulator.launch_kernel(program, "run_body", 1, {"output": emulator.zeros((8,), np.int32)})


@pytest.mark.parametrize(
    ("parameter_name", "make_argument"),
    [
        ("output", lambda backend: backend.zeros((5,), np.int64)),
        ("output", lambda backend: np.zeros(5, np.int32)),
        ("output", lambda backend: None),
        ("offset", lambda backend: np.int32(0)),
        ("offset", lambda backend: 0.0),
        ("offset", lambda backend: backend.zeros((1,), np.int64)),
        ("value", lambda backend: np.float64(1)),
        ("extra", lambda backend: 1),
    ],
)
def test_invalid_kernel_argument_raises_type_error(emulator, parameter_name, make_argument):
    arguments = {"output": emulator.zeros((5,), np.int32), "offset": 0, "value": 7.0}
    arguments[parameter_name] = make_argument(emulator)
    with pytest.raises(TypeError, match=parameter_name):
        launch_store_kernel(emulator, arguments)


def test_device_arrays_reject_strided_slices_and_implicit_conversion(emulator):
    array = emulator.upload_array(np.arange(12).reshape(4, 3))
    assert emulator.download_array(array[1:3][1]).tolist() == [6, 7, 8]
    with pytest.raises(IndexError, match="contiguous"):
        array[::2]
    for device_array in (array, array.memory):
        with pytest.raises(TypeError, match="NumPy"):
            np.asarray(device_array)


def test_transfer_count_is_independent_of_tree_depth(emulator):
    def count_calls(**params):
        fake_cupy.call_counts.clear()
        GPUBoostRegressor(device="cuda", max_bin=16, **params).fit(*make_linear_data(2000))
        return fake_cupy.call_counts.copy()

    shallow_counts = count_calls(n_estimators=2, max_depth=1)
    deep_counts = count_calls(n_estimators=2, max_depth=10)
    assert deep_counts["download"] == shallow_counts["download"]
    assert deep_counts["upload"] == shallow_counts["upload"]
    assert deep_counts["build_histograms"] == 2 * 10  # one launch per level
    assert count_calls(n_estimators=5, max_depth=1)["upload"] == shallow_counts["upload"]
