"""The NCCL transport against a mock with CuPy's interface: results, fallback and errors."""

import ctypes
import sys
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest

from gpuboost import DMatrix, train
from gpuboost import distributed as gpuboost_dask
from gpuboost.collective import nccl
from tests.datasets import make_linear_data
from tests.distributed.partitioning import distribute_rows
from tests.emulator import fake_cupy, streams

WORLD_SIZE = 3
FAULTY_RANK = 1
CUDA_ERROR_NOT_READY = 600
CUDA_ERROR_ILLEGAL_ADDRESS = 700
NCCL_SYSTEM_ERROR = 2
NCCL_INTERNAL_ERROR = 3
NCCL_REMOTE_ERROR = 6
WARM_UP_CALL_COUNT = len(nccl._WARM_UP_ELEMENT_COUNTS)


class NcclError(RuntimeError):
    """A picklable mock of CuPy's ``NcclError``."""

    def __init__(self, status):
        super().__init__(f"NCCL status {status}")
        self.status = status

    def __reduce__(self):
        return NcclError, (self.status,)


class MockHandle:
    """A mock NCCL communicator. An allreduce is pending until every rank has contributed."""

    def __init__(self, library, contributions, rank):
        self.library = library
        self.contributions = contributions
        self.rank = rank
        self.call_count = 0
        self.is_aborted = False
        self.stream_status = None
        self.async_error = None

    def allReduce(self, source, target, count, dtype, operation, stream):
        assert source == target
        assert not self.is_aborted
        streams.get_current_stream().synchronize()
        self.library.thread_state.handle = self
        self.values = np.ctypeslib.as_array((ctypes.c_int64 * count).from_address(source))
        self.call_count += 1
        self.library.before_allreduce(self)
        self.pending = self.contributions.setdefault(self.call_count, [])
        if self.stream_status is None:
            self.pending.append(self.values.copy())

    def query_stream(self):
        if self.stream_status is not None:
            return self.stream_status
        if len(self.pending) < WORLD_SIZE:
            time.sleep(0.001)
            return CUDA_ERROR_NOT_READY
        self.values[:] = sum(self.pending)
        return 0

    def check_async_error(self):
        if self.async_error is not None:
            raise NcclError(self.async_error)

    def abort(self):
        self.is_aborted = True


class MockNccl:
    """A mock of ``cupy.cuda.nccl``. The ``before_`` attributes are hooks for fault injection."""

    available = True
    NCCL_INT64 = 4
    NCCL_SUM = 0
    NcclError = NcclError

    def __init__(self):
        self.handles = []
        self.contributions_by_id = {}
        self.thread_state = threading.local()
        self.before_init = lambda rank: None
        self.before_allreduce = lambda handle: None

    def get_unique_id(self):
        unique_id = len(self.contributions_by_id).to_bytes(128)
        self.contributions_by_id[unique_id] = {}
        return unique_id

    def NcclCommunicator(self, world_size, unique_id, rank):
        assert world_size == WORLD_SIZE
        self.before_init(rank)
        handle = MockHandle(self, self.contributions_by_id[unique_id], rank)
        self.handles.append(handle)
        return handle

    def wait_until_aborted(self, handle_count):
        deadline = time.monotonic() + 30
        while [handle.is_aborted for handle in self.handles] != [True] * handle_count:
            assert time.monotonic() < deadline
            time.sleep(0.01)


def check_status(status):
    if status:
        raise RuntimeError(f"CUDA status {status}")


@pytest.fixture
def library(emulator, set_worker_count, monkeypatch):
    """The installed ``MockNccl``. Every worker thread reports a different GPU."""
    library = MockNccl()
    monkeypatch.setitem(sys.modules, "cupy.cuda.nccl", library)
    runtime = SimpleNamespace(**vars(fake_cupy.cuda.runtime))
    runtime.check_status = check_status
    runtime.streamQuery = lambda stream: library.thread_state.handle.query_stream()
    runtime.deviceGetPCIBusId = lambda index: str(threading.get_ident())
    monkeypatch.setattr(fake_cupy.cuda, "runtime", runtime)
    return library


def assert_cluster_model_matches_numpy(client):
    X, y = make_linear_data(300, noise=1)
    params = {"max_depth": 2, "max_bin": 8}
    expected = train(params | {"device": "numpy"}, DMatrix(X, y), 3)
    X_dask = distribute_rows(client, X, [100, 200], WORLD_SIZE)
    y_dask = distribute_rows(client, y, [100, 200], WORLD_SIZE)
    dtrain = gpuboost_dask.DaskDMatrix(client, X_dask, y_dask)
    result = gpuboost_dask.train(client, params | {"device": "cuda"}, dtrain, 3)
    assert result["booster"].save_raw() == expected.save_raw()


def inject_fault(library, stream_status, async_error):
    """One rank of the first communicator fails in its third allreduce after the warm-up."""

    def fail_once(handle):
        is_target = handle.rank == FAULTY_RANK and handle.call_count == WARM_UP_CALL_COUNT + 3
        if is_target and len(library.contributions_by_id) == 1:
            handle.stream_status = stream_status
            handle.async_error = async_error

    library.before_allreduce = fail_once


def test_histograms_are_summed_through_nccl(client, library):
    assert_cluster_model_matches_numpy(client)
    library.wait_until_aborted(WORLD_SIZE)
    assert all(handle.call_count > WARM_UP_CALL_COUNT for handle in library.handles)


def test_ranks_on_same_gpu_use_dask(client, library):
    fake_cupy.cuda.runtime.deviceGetPCIBusId = lambda index: "0000:00:00.0"
    assert_cluster_model_matches_numpy(client)
    assert not library.contributions_by_id


def test_all_ranks_use_dask_if_one_lacks_nccl(client, library, monkeypatch):
    modules = [library, None, library]
    monkeypatch.setattr(nccl, "_import_nccl", modules.pop)
    assert_cluster_model_matches_numpy(client)
    assert not modules
    assert not library.contributions_by_id


def test_all_ranks_use_dask_if_unique_id_fails(client, library):
    def fail_to_get_unique_id():
        raise NcclError(NCCL_SYSTEM_ERROR)

    library.get_unique_id = fail_to_get_unique_id
    with pytest.warns(UserWarning, match="summed over Dask: rank 0: NCCL status 2"):
        assert_cluster_model_matches_numpy(client)
    assert not library.handles


def test_all_ranks_use_dask_if_only_one_fails_to_initialize(client, library):
    def fail_last_warm_up(handle):
        if handle.rank == FAULTY_RANK and handle.call_count == WARM_UP_CALL_COUNT:
            handle.async_error = NCCL_SYSTEM_ERROR

    library.before_allreduce = fail_last_warm_up
    with pytest.warns(UserWarning, match="summed over Dask: rank 1: [^;]*NCCL status 2.$"):
        assert_cluster_model_matches_numpy(client)
    library.wait_until_aborted(WORLD_SIZE)
    assert [handle.call_count for handle in library.handles] == [WARM_UP_CALL_COUNT] * WORLD_SIZE


def test_initialization_timeout_falls_back_and_aborts_late_handle(client, library, monkeypatch):
    monkeypatch.setattr(nccl, "_INIT_TIMEOUT_SECONDS", 0.2)
    unblock_event = threading.Event()

    def block_faulty_rank(rank):
        if rank == FAULTY_RANK:
            unblock_event.wait(300)

    library.before_init = block_faulty_rank
    with pytest.warns(UserWarning, match=r"rank 1: TimeoutError: initialization exceeded"):
        assert_cluster_model_matches_numpy(client)
    library.wait_until_aborted(WORLD_SIZE - 1)
    unblock_event.set()
    library.wait_until_aborted(WORLD_SIZE)


@pytest.mark.parametrize(
    ("stream_status", "async_error", "message"),
    [
        (CUDA_ERROR_ILLEGAL_ADDRESS, None, "CUDA status 700"),
        (CUDA_ERROR_NOT_READY, NCCL_INTERNAL_ERROR, "NCCL status 3"),
    ],
)
def test_error_aborts_all_ranks_and_is_raised(client, library, stream_status, async_error, message):
    inject_fault(library, stream_status, async_error)
    with pytest.raises(RuntimeError, match=message):
        assert_cluster_model_matches_numpy(client)
    library.wait_until_aborted(WORLD_SIZE)


def test_network_error_resumes_with_new_communicator(client, library):
    inject_fault(library, CUDA_ERROR_NOT_READY, NCCL_REMOTE_ERROR)
    with pytest.warns(UserWarning, match="Training .* from round"):
        assert_cluster_model_matches_numpy(client)
    library.wait_until_aborted(2 * WORLD_SIZE)
