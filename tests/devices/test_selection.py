"""Device selection, the GPU self-test, and the errors and warnings for an unusable GPU."""

import pickle
import re
import subprocess
import sys
import warnings
from unittest import mock

import numpy as np
import pytest

from gpuboost import GPUBoostRegressor
from gpuboost.backends.cuda import CudaBackend, program_builder
from gpuboost.devices import selection, self_test
from gpuboost.utils import cupy_import
from tests.datasets import make_linear_data
from tests.emulator import fake_cupy


def fit_model(device):
    return GPUBoostRegressor(n_estimators=2, max_depth=2, device=device).fit(*make_linear_data())


def remove_cupy(monkeypatch, has_driver):
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setattr(cupy_import.shutil, "which", lambda name: name if has_driver else None)


@pytest.fixture
def self_tested_device_ids(reset_gpu_discovery, monkeypatch):
    """Reduce the self-test to its allocation probe, and list the devices that passed."""
    device_ids = []

    def record_device_id(backend):
        if isinstance(backend, CudaBackend):
            device_ids.append(backend.device_id)
        return []

    monkeypatch.setattr(self_test, "_compute_test_results", record_device_id)
    return device_ids


def test_self_test_pass_is_cached_per_gpu(reset_gpu_discovery, monkeypatch):
    def count_histogram_launches(device):
        fake_cupy.call_counts.clear()
        assert fit_model(device).device_ == "cuda:0"
        return fake_cupy.call_counts["build_histograms"]

    assert count_histogram_launches("auto") > 4
    reset_gpu_discovery()
    assert count_histogram_launches("cuda") == count_histogram_launches("cuda:0") == 4
    reset_gpu_discovery()
    monkeypatch.setitem(fake_cupy._DEVICE_PROPERTIES, "name", b"another GPU")
    assert count_histogram_launches("cuda") > 4


def test_gpu_with_incorrect_results_is_rejected(reset_gpu_discovery, monkeypatch):
    monkeypatch.setattr(CudaBackend, "add_leaf_values", lambda *arguments: None)
    with pytest.raises(RuntimeError, match="differs from NumPy"):
        fit_model("cuda")
    with pytest.warns(UserWarning, match="differs from NumPy"):
        assert fit_model("auto").device_ == "cpu"
    assert not self_test._get_self_test_cache_path(CudaBackend(0)).exists()


def test_self_test_cache_path_depends_on_kernel_sources(reset_gpu_discovery, monkeypatch, tmp_path):
    original_path = self_test._get_self_test_cache_path(CudaBackend(0))
    for path in program_builder.get_kernel_directory().glob("*.cu*"):
        (tmp_path / path.name).write_text(path.read_text().replace("4096", "4097"))
    monkeypatch.setattr(self_test, "get_kernel_directory", lambda: tmp_path)
    assert self_test._get_self_test_cache_path(CudaBackend(0)) != original_path


def test_real_gpu_passes_self_test(gpu, monkeypatch, tmp_path):
    monkeypatch.setenv("GPUBOOST_CACHE_DIR", str(tmp_path))
    self_test.run_self_test(gpu)
    assert self_test._get_self_test_cache_path(gpu).exists()


def test_missing_cupy_error_has_install_command(reset_gpu_discovery, monkeypatch):
    remove_cupy(monkeypatch, has_driver=False)
    with pytest.raises(RuntimeError, match=r"CuPy.*pip install.*No NVIDIA driver"):
        fit_model("cuda")
    with warnings.catch_warnings(action="error"):
        assert fit_model("auto").device_ == "cpu"


def test_auto_warns_once_if_driver_exists_without_cupy(reset_gpu_discovery, monkeypatch):
    remove_cupy(monkeypatch, has_driver=True)
    with pytest.warns(UserWarning, match="CuPy") as records:
        assert [fit_model("auto").device_, fit_model("auto").device_] == ["cpu", "cpu"]
    assert len(records) == 1


def test_missing_driver_is_reported(reset_gpu_discovery, monkeypatch):
    get_device_count = mock.Mock(side_effect=RuntimeError("cudaErrorInsufficientDriver"))
    monkeypatch.setattr(fake_cupy.cuda.runtime, "getDeviceCount", get_device_count)
    monkeypatch.setattr(fake_cupy.cuda.runtime, "driverGetVersion", lambda: 0)
    with pytest.raises(RuntimeError, match="no NVIDIA driver"):
        fit_model("cuda")


def test_nonexistent_device_id_is_rejected(reset_gpu_discovery):
    with pytest.raises(RuntimeError, match="no GPU 3: this machine has 1"):
        fit_model("cuda:3")


def test_auto_selects_cpu_for_small_workload(reset_gpu_discovery, monkeypatch):
    monkeypatch.setattr(selection, "_MIN_GPU_OPERATION_COUNT", 10_000)
    assert fit_model("auto").device_ == "cpu"


@pytest.mark.usefixtures("self_tested_device_ids")
def test_model_pickled_on_gpu_predicts_without_gpu(reset_gpu_discovery, monkeypatch):
    X, _ = make_linear_data()
    model = fit_model("cuda")
    expected = model.predict(X)
    pickled_model = pickle.dumps(model)
    reset_gpu_discovery()
    remove_cupy(monkeypatch, has_driver=False)
    np.testing.assert_array_equal(pickle.loads(pickled_model).predict(X), expected)


def test_numpy_needs_neither_numba_nor_cupy():
    code = """
import sys
sys.modules["numba"] = sys.modules["cupy"] = None
from gpuboost import GPUBoostRegressor
for device in ("numpy", "auto"):
    model = GPUBoostRegressor(n_estimators=100, device=device).fit([[0], [1]], [0, 1])
    print(model.device_, model.predict([[1]]).round(2))
"""
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert process.stdout == "numpy [1.]\n" * 2, process.stderr
    assert "slow NumPy backend" in process.stderr


@pytest.mark.usefixtures("self_tested_device_ids")
def test_auto_falls_back_to_cpu_if_self_tested_gpu_is_busy(reset_gpu_discovery, monkeypatch):
    fit_model("cuda")
    reset_gpu_discovery()
    allocate = mock.Mock(side_effect=RuntimeError("cudaErrorDevicesUnavailable"))
    monkeypatch.setattr(fake_cupy, "empty", allocate)
    with pytest.warns(UserWarning, match="DevicesUnavailable"):
        assert fit_model("auto").device_ == "cpu"


@pytest.mark.usefixtures("self_tested_device_ids")
def test_forked_child_does_not_use_inherited_gpu(monkeypatch):
    assert fit_model("auto").device_ == "cuda:0"
    monkeypatch.setattr(selection, "_inherited_backends", [])
    selection._reset_gpu_cache_after_fork()
    with pytest.warns(UserWarning, match="forked.*spawn"):
        assert fit_model("auto").device_ == "cpu"


@pytest.mark.parametrize("device", ["cuda", "auto"])
@pytest.mark.usefixtures("self_tested_device_ids")
def test_device_follows_current_cuda_device(monkeypatch, device):
    runtime = fake_cupy.cuda.runtime
    monkeypatch.setattr(runtime, "getDeviceCount", lambda: 2)
    for current_id in (0, 1, 0):
        monkeypatch.setattr(runtime, "getDevice", lambda device_id=current_id: device_id)
        assert selection.select_backend(device, 1).name == f"cuda:{current_id}"
        assert selection.select_backend("cuda:1", 1).name == "cuda:1"


@pytest.mark.parametrize(
    "error",
    [
        fake_cupy.OutOfMemoryError("Out of memory allocating 512 bytes"),
        MemoryError("std::bad_alloc: out_of_memory: RMM failure"),
        RuntimeError("cudaErrorMemoryAllocation: out of memory"),
        RuntimeError("CUDA_ERROR_OUT_OF_MEMORY: out of memory"),
        RuntimeError("cudaErrorDevicesUnavailable: CUDA-capable device(s) is/are busy"),
    ],
    ids=str,
)
def test_transient_failure_at_first_use_is_retried(self_tested_device_ids, monkeypatch, error):
    with monkeypatch.context() as patch:
        patch.setattr(fake_cupy, "empty", mock.Mock(side_effect=error))
        with pytest.raises(selection.NoGPUError, match=re.escape(str(error))):
            selection.select_backend("cuda", 1)
        with pytest.warns(UserWarning, match="using the CPU") as records:
            names = [selection.select_backend("auto", 1).name for _ in range(2)]
    assert names == ["cpu", "cpu"]
    assert len(records) == 1
    assert selection.select_backend("auto", 1).name == "cuda:0"
    assert selection.select_backend("cuda", 1).name == "cuda:0"
    assert self_tested_device_ids == [0]


def test_compiler_failure_is_reported_and_cached(reset_gpu_discovery, monkeypatch):
    compile_module = mock.Mock(side_effect=RuntimeError("failed to load libnvrtc.so.13"))
    monkeypatch.setattr(fake_cupy, "RawModule", compile_module)
    for _ in range(2):
        with pytest.raises(selection.NoGPUError, match="libnvrtc"):
            selection.select_backend("cuda", 1)
    assert compile_module.call_count == 1
