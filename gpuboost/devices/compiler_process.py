"""Fill the cache of the Numba backend from a child process, which ends when this process does.

A long job runs the child in the background. A short script exits before the child could finish a
loop, so when it is run repeatedly, each run first waits for an *installment* of the work.
"""

import atexit
import contextlib
import os
import subprocess
import sys
import threading
from functools import cache
from pathlib import Path

from gpuboost.backends import loop_cache
from gpuboost.utils.disk_cache import read_cache_entry, write_cache_entry

_CHILD_SOURCE = "import gpuboost.compilation as module; module.run_child_process({}, {})"
_LOWEST_PRIORITY = 19
_RUN_COUNT_ENTRY = "baseline-runs"  # one byte for each process that used the baseline backend
_FREE_RUN_COUNT = 2  # of such processes, before installments begin
_INSTALLMENT_SECONDS = 4.0  # each installment is longer than the previous one by this much


def _start_child(seconds: float | None) -> subprocess.Popen | None:
    """Start a child, unless one is running for this cache or its results could not be kept."""
    is_interpreter = Path(sys.executable or "").name.lower().startswith("python")
    if (
        os.name != "posix"
        or not is_interpreter
        or loop_cache.has_marker(loop_cache.COMPLETE_MARKER)
    ):
        return None
    import fcntl

    directory = loop_cache.write_marker("started")
    if directory is None:
        return None
    with contextlib.suppress(OSError), open(directory / "lock", "ab") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # the child inherits the lock
        child = subprocess.Popen(
            [sys.executable, "-P", "-c", _CHILD_SOURCE.format(os.getpid(), seconds)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            pass_fds=[lock_file.fileno()],
            process_group=0,  # so that Ctrl-C in a notebook or a prompt does not reach it
        )
        atexit.register(_stop_child, child, os.getpid())
        threading.Thread(target=child.wait, name="gpuboost", daemon=True).start()
        return child
    return None


def _stop_child(child: subprocess.Popen, parent_id: int) -> None:
    if os.getpid() == parent_id:  # a forked process inherits exit handlers
        child.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(timeout=0.5)


@cache
def start_background_compilation() -> None:
    """Compile at the lowest priority. Only the first call has an effect."""
    child = _start_child(None)
    if child is not None:
        with contextlib.suppress(OSError):  # it may have ended
            os.setpriority(os.PRIO_PROCESS, child.pid, _LOWEST_PRIORITY)
            # Linux wakes a thread on the child's core only if it has this policy. With a low
            # priority alone, the threads of a fit often share one core.
            if hasattr(os, "SCHED_IDLE"):
                os.sched_setscheduler(child.pid, os.SCHED_IDLE, os.sched_param(0))


def _read_run_count() -> int:
    return len(read_cache_entry(loop_cache.get_cache_directories(), _RUN_COUNT_ENTRY) or b"")


def _increment_run_count() -> None:
    content = bytes(_read_run_count() + 1)
    write_cache_entry(loop_cache.get_cache_directories(), _RUN_COUNT_ENTRY, content)


@cache
def record_baseline_run() -> None:
    """Count this process when it exits, so that concurrent processes do not look like reruns."""
    atexit.register(_increment_run_count)


@cache
def wait_for_installment() -> None:
    """Compile for some seconds, if one more process has used the baseline since the last time."""
    run_count = _read_run_count()
    marker = f"installment-{run_count}"
    if run_count < _FREE_RUN_COUNT or loop_cache.has_marker(marker):
        return
    n_installments = sum(
        len(list(directory.glob("installment-*")))
        for directory in loop_cache.get_cache_directories()
    )
    child = _start_child(_INSTALLMENT_SECONDS * (n_installments + 1))
    if child is not None:
        loop_cache.write_marker(marker)
        loop_cache.report_compilation()
        child.wait()
