"""The Numba thread pool shares its threads, and reports the exception of a compiled loop."""

import threading

import numpy as np
import pytest

from gpuboost.backends.numba.runtime.thread_pool import ParallelExecutor, jit_parallel


@jit_parallel
def _fail_on_thread(thread_index, n_threads, failing_index, n_bytes, is_completed):
    """Raise IndexError at ``failing_index[0]`` or, if ``n_bytes`` is set, allocate that much."""
    if thread_index == failing_index[0]:
        if n_bytes == 0:
            raise IndexError("failure in the loop", thread_index)
        is_completed[thread_index] = np.zeros(n_bytes, np.uint8).sum()
    is_completed[thread_index] = 1


@pytest.mark.parametrize(("n_threads", "failing_index"), [(1, 0), (3, 0), (3, 2)])
def test_loop_exception_keeps_its_type_and_arguments(n_threads, failing_index):
    executor = ParallelExecutor(n_threads)
    is_completed = np.zeros(n_threads, np.int64)
    with pytest.raises(IndexError) as error:
        executor.run_on_threads(
            _fail_on_thread, n_threads, np.array([failing_index]), 0, is_completed
        )
    assert error.value.args == ("failure in the loop", failing_index)

    executor.run_on_threads(_fail_on_thread, n_threads, np.array([-1]), 0, is_completed)
    assert is_completed.all()


def test_failed_allocation_raises_memory_error():
    is_completed = np.zeros(2, np.int64)
    with pytest.raises(MemoryError):
        ParallelExecutor(2).run_on_threads(_fail_on_thread, 2, np.array([1]), 2**62, is_completed)


def test_replayed_loop_reports_its_exception():
    executor = ParallelExecutor(2)
    failing_index = np.array([-1])
    is_completed = np.zeros(2, np.int64)
    recorded_calls = {}
    variant = np.zeros(1, np.int64)

    def run_loop():
        executor.run_on_threads(_fail_on_thread, 2, failing_index, 0, is_completed)

    for _ in range(2):
        executor.run_or_replay_calls(recorded_calls, 1, "key", run_loop, variant)
    assert recorded_calls["key", 0] is not None
    failing_index[0] = 1
    with pytest.raises(IndexError, match="failure in the loop"):
        executor.run_or_replay_calls(recorded_calls, 1, "key", run_loop, variant)


def test_executors_with_different_thread_counts_share_threads():
    def run_loop(n_threads):
        is_completed = np.zeros(n_threads, np.int64)
        executor = ParallelExecutor(n_threads)
        executor.run_on_threads(_fail_on_thread, n_threads, np.array([-1]), 0, is_completed)
        assert is_completed.all()

    initial_threads = set(threading.enumerate())
    for n_threads in (*range(2, 13), 5, 12):
        run_loop(n_threads)
    assert len(set(threading.enumerate()) - initial_threads) <= 11
