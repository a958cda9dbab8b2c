"""Device fixtures. A GPU, if there is one, runs the same tests as the emulator."""

import shutil
import sys
from functools import cache
from unittest import mock

import pytest

from gpuboost.backends.cuda import CudaBackend, graphs
from gpuboost.backends.numba.runtime.thread_pool import ParallelExecutor
from gpuboost.devices import cpu_tiers, selection
from gpuboost.tuning import candidates, search
from gpuboost.utils.device_errors import DeviceUnavailableError
from tests.emulator import driver_api, fake_cupy


def pytest_addoption(parser):
    parser.addoption(
        "--exhaustive",
        action="store_true",
        help="compile every kernel variant for every architecture, and emulate every random seed",
    )
    parser.addoption("--no-cuda", action="store_true", help="deselect the emulator and the GPU")


def _get_params(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def _uses_device(item, device_name):
    names = [value for value in _get_params(item).values() if isinstance(value, str)]
    return device_name in (*item.fixturenames, *names)


def pytest_collection_modifyitems(config, items):
    """The emulator is slow, so it runs only even seeds unless `--exhaustive` is given."""

    def is_deselected(item):
        if config.getoption("--no-cuda"):
            return _uses_device(item, "emulator") or _uses_device(item, "gpu")
        params = _get_params(item)
        device = params.get("on_fast_device") or params.get("on_device")
        is_odd_emulator_seed = device == "emulator" and params.get("seed", 0) % 2 == 1
        return is_odd_emulator_seed and not config.getoption("--exhaustive")

    config.hook.pytest_deselected(items=list(filter(is_deselected, items)))
    items[:] = [item for item in items if not is_deselected(item)]


@pytest.fixture(autouse=True)
def _disable_baseline_tier(monkeypatch):
    """Always use Numba on the CPU, so that no test depends on the state of its cache."""
    monkeypatch.setattr(cpu_tiers, "must_wait_for_compiler", lambda device, cost: True)


def _install_emulator(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", fake_cupy)
    monkeypatch.setattr(graphs, "import_driver_api", lambda: driver_api)


def _skip_without_compiler():
    if not sys.platform.startswith("linux") or not shutil.which("g++"):
        pytest.skip("the CUDA emulator needs Linux and g++")


@cache
def _get_emulated_backend():
    with mock.patch.dict(sys.modules, cupy=fake_cupy):
        return CudaBackend(0)


@cache
def _get_gpu_backend():
    try:
        return CudaBackend(None)
    except DeviceUnavailableError as reason:
        return reason


@pytest.fixture
def emulator(monkeypatch):
    """The CUDA backend on the emulator. ``device="cuda"`` selects it."""
    _skip_without_compiler()
    fake_cupy.set_schedule_seed(0)
    _install_emulator(monkeypatch)
    monkeypatch.setattr(selection, "_get_gpu_backend", cache(lambda index: _get_emulated_backend()))
    monkeypatch.setattr(
        selection,
        "_get_usable_gpu_backend",
        cache(lambda index: index is not None and _get_emulated_backend()),
    )
    return _get_emulated_backend()


@pytest.fixture
def gpu(monkeypatch):
    """The CUDA backend on a GPU, without its self-test: a faulty kernel must fail, not skip."""
    backend = _get_gpu_backend()
    if isinstance(backend, DeviceUnavailableError):
        pytest.skip(f"no GPU: {backend}")
    monkeypatch.setattr(selection, "_get_gpu_backend", cache(lambda index: backend))
    return backend


@pytest.fixture
def reset_gpu_discovery(monkeypatch, tmp_path):
    """Reset device discovery, with the emulator as CuPy. Returns a function to reset it again."""
    _skip_without_compiler()
    _install_emulator(monkeypatch)
    monkeypatch.setenv("GPUBOOST_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(selection, "_MIN_GPU_OPERATION_COUNT", 0)

    def reset_discovery():
        monkeypatch.setattr(selection, "_opened_backends", {})
        monkeypatch.setattr(selection, "_gpu_cache", {})
        monkeypatch.setattr(selection, "_warned_device_ids", set())

    reset_discovery()
    return reset_discovery


def _get_device_params(request):
    name, _, n_threads = request.param.partition(":")
    if name in ("emulator", "gpu"):
        request.getfixturevalue(name)
        return {"device": "cuda"}
    if n_threads:  # small datasets would otherwise stay on one thread
        request.getfixturevalue("monkeypatch").setattr(
            ParallelExecutor, "min_nanoseconds_per_thread", 1.0
        )
    return {"device": name, "n_jobs": int(n_threads or 1)}


@pytest.fixture(params=["numpy", "cpu:2", "emulator", "gpu"])
def on_device(request):
    """Estimator parameters for each backend."""
    return _get_device_params(request)


@pytest.fixture(params=["cpu:1", "cpu:2", "cpu:3", "emulator", "gpu"])
def on_fast_device(request):
    """Estimator parameters for everything that must equal ``device="numpy"``."""
    return _get_device_params(request)


@pytest.fixture(params=["emulator", "gpu"])
def cuda_backend(request):
    """The CUDA backend."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def short_search(monkeypatch):
    """Limit trials to 6 rounds on 2 folds, and the final fit to about 8 rounds."""
    monkeypatch.setattr(search, "MAX_TRIAL_ROUNDS", 6)
    monkeypatch.setattr(search, "_MAX_FINAL_ROUNDS_RANGE", (8, 8))
    monkeypatch.setattr(candidates, "_FOLD_COUNT_BY_SIZE", [(1000, 2)])
