"""Thread pools are safe under concurrent fits and after a fork, and propagate exceptions."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pytest
from numba.core.compiler_lock import global_compiler_lock

from gpuboost import GPUBoostRegressor
from gpuboost.parameters.n_jobs import resolve_thread_count
from gpuboost.utils.threads import run_in_threads
from tests.datasets import get_saved_model_bytes, make_linear_data


def fit_multithreaded_model():
    """Fit on enough rows that the thread pools are used."""
    X, y = make_linear_data(200_000)
    return GPUBoostRegressor(n_estimators=5, n_jobs=2, device="cpu").fit(X, y)


def run_in_forked_child(function, timeout_seconds):
    """Return the exit code of a child that exits with ``function()``, or with 2 if that raises."""
    child_pid = os.fork()
    if child_pid == 0:
        try:
            signal.alarm(timeout_seconds)
            os._exit(function())
        finally:
            os._exit(2)
    _, wait_status = os.waitpid(child_pid, 0)
    return os.waitstatus_to_exitcode(wait_status)


def test_concurrent_fits_give_identical_models():
    expected = get_saved_model_bytes(fit_multithreaded_model())
    with ThreadPoolExecutor(4) as executor:
        futures = [executor.submit(fit_multithreaded_model) for _ in range(4)]
    assert {get_saved_model_bytes(future.result()) for future in futures} == {expected}


@pytest.mark.skipif(not hasattr(os, "fork"), reason="requires fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_child_can_fit_and_predict():
    X, _ = make_linear_data(50_000)
    expected = fit_multithreaded_model().predict(X)

    def compare_predictions():
        return 0 if np.array_equal(fit_multithreaded_model().predict(X), expected) else 1

    assert run_in_forked_child(compare_predictions, timeout_seconds=60) == 0


@pytest.mark.skipif(not hasattr(os, "fork"), reason="requires fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_child_forked_while_compiler_lock_is_held_can_compile():
    fit_multithreaded_model()
    lock_acquired = threading.Event()

    def hold_compiler_lock():
        with global_compiler_lock:
            lock_acquired.set()
            time.sleep(0.3)

    def compile_and_call():
        return numba.njit(lambda: 7)()

    threading.Thread(target=hold_compiler_lock).start()
    lock_acquired.wait()
    assert run_in_forked_child(compile_and_call, timeout_seconds=20) == 7


def test_worker_thread_exception_propagates():
    with pytest.raises(ZeroDivisionError):
        run_in_threads(lambda thread_index, n_threads: 1 / (thread_index - 2), 3)


def test_negative_n_jobs_is_relative_to_core_count():
    assert resolve_thread_count(None) == resolve_thread_count(0) == resolve_thread_count(-1)
    assert resolve_thread_count(-2) == max(resolve_thread_count(-1) - 1, 1)
    assert resolve_thread_count(-1000) == 1
    assert resolve_thread_count(3) == 3
