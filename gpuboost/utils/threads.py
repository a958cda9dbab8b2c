"""A thread pool for NumPy calls. Compiled loops use ``backends.numba.runtime.thread_pool``.

Each call acquires idle threads for its exclusive use, so concurrent calls are safe. A forked child
process starts with an empty pool.
"""

import os
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

_idle_task_queues: list[SimpleQueue] = []  # one for each idle worker thread
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle_task_queues.clear)


def split_range(total: int, thread_index: int, n_threads: int) -> tuple[int, int]:
    """Return the (start, stop) of one of ``n_threads`` near-equal ranges of ``range(total)``."""
    return total * thread_index // n_threads, total * (thread_index + 1) // n_threads


def _run_worker_loop(task_queue: SimpleQueue) -> None:
    """Run tasks forever, and put each task's exception, or None, on its result queue."""
    while True:
        function, arguments, result_queue = task_queue.get()
        exception = None
        try:
            function(*arguments)
        except BaseException as error:
            exception = error
        del function, arguments  # an idle thread must not hold references to the data
        _idle_task_queues.append(task_queue)
        result_queue.put(exception)


def _acquire_worker() -> SimpleQueue:
    """Return the task queue of an idle worker thread, starting a thread if none is idle."""
    try:
        return _idle_task_queues.pop()
    except IndexError:
        task_queue: SimpleQueue = SimpleQueue()
        thread = threading.Thread(
            target=_run_worker_loop, args=(task_queue,), name="gpuboost", daemon=True
        )
        thread.start()
        return task_queue


def run_in_threads(function: Callable[..., None], n_threads: int, *arguments: Any) -> None:
    """Call ``function(thread_index, n_threads, *arguments)`` on each thread, and wait for all.

    Index 0 runs on the calling thread. An exception in a worker thread is raised here.
    """
    if n_threads == 1:
        function(0, 1, *arguments)
        return
    result_queue: SimpleQueue = SimpleQueue()
    for thread_index in range(1, n_threads):
        _acquire_worker().put((function, (thread_index, n_threads, *arguments), result_queue))
    function(0, n_threads, *arguments)
    exceptions = [result_queue.get() for _ in range(1, n_threads)]
    for exception in exceptions:
        if exception is not None:
            raise exception
