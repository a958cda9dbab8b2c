"""Run a compiled loop on several threads, with an overhead of microseconds.

A tree makes dozens of short calls, and waking a sleeping thread takes longer than many of them. So
after a call, worker threads poll a shared *control block* for a millisecond before they sleep. They
yield the core every microsecond or two, so they take almost no time from other runnable threads.
The calling thread runs every ``thread_index`` that no worker has claimed, so it never waits for a
worker that is asleep or not yet scheduled.

On small datasets, calling the loops from Python costs more than running them. So a tree's calls are
recorded with their arguments, and one compiled call replays them, like a CUDA graph.

Numba's threading layers are not used: its OpenMP layer aborts after ``fork``, and its workqueue
layer on concurrent callers. Here each call acquires an idle pool, and a forked child has none.
A pool grows to the highest thread count of its calls, so every ``n_jobs`` shares the same threads.
"""

import ctypes
import os
import sys
import threading
from collections.abc import Callable, Hashable
from functools import cache
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np

from gpuboost.backends.numba.runtime.intrinsics import (
    atomic_add,
    atomic_compare_exchange,
    atomic_load,
    call_c_function,
    load_word,
)
from gpuboost.backends.numba.runtime.jit import (
    JitFunction,
    jit_inline,
    jit_internal,
    jit_nogil,
    unbound_placeholder,
)
from gpuboost.backends.numba.runtime.numba_internals import (
    UNKNOWN_ERROR,
    call_entry_point,
    create_entry_point,
    raise_exception_record,
)

# Indices of the int64 words of a control block.
_ENTRY_POINT = 0
_ARGUMENTS_ADDRESS = 1
_N_THREADS = 2
_YIELD_FUNCTION = 3
_ERROR = 4
_IS_REPLAYING = 5
_N_UNCLAIMED = 16  # the two counters are in separate cache lines
_N_UNFINISHED = 32
_CONTROL_BLOCK_WORDS = 48

_MAX_IDLE_POLLS = 400  # before a worker sleeps
_SPIN_COUNT = 4000  # loads between yields

_CALL_RECORD_WORDS = 256  # the entry point, the thread count, and then the arguments
_MAX_REPLAYED_VALUES = 1 << 22  # of a matrix; above this, the call overhead is negligible
_MAX_RECORDED_SEQUENCES = 128  # of about 150 KB each

loop_body = unbound_placeholder


@jit_inline
def _try_run_unclaimed_index(control_block: np.ndarray) -> bool:
    """Try to claim a ``thread_index`` and run it. Return False if none was unclaimed."""
    thread_index = atomic_load(control_block, _N_UNCLAIMED)
    if thread_index > 0 and atomic_compare_exchange(
        control_block, _N_UNCLAIMED, thread_index, thread_index - 1
    ):
        error = call_entry_point(
            control_block[_ENTRY_POINT],
            thread_index,
            control_block[_N_THREADS],
            control_block[_ARGUMENTS_ADDRESS],
        )
        if error:
            atomic_compare_exchange(control_block, _ERROR, 0, error)  # keeps the first error
        atomic_add(control_block, _N_UNFINISHED, -1)
    return thread_index > 0


@jit_inline
def _spin_wait(control_block: np.ndarray, word_index: int, spins_while_zero: bool) -> None:
    """Spin while a word is zero, or while it is nonzero. Yield after about a microsecond."""
    for _ in range(_SPIN_COUNT):
        if (atomic_load(control_block, word_index) == 0) != spins_while_zero:
            return
    call_c_function(control_block[_YIELD_FUNCTION])


@jit_nogil
def _poll_for_work(control_block: np.ndarray) -> None:
    """Run unclaimed work until there has been none for ``_MAX_IDLE_POLLS`` polls."""
    n_idle_polls = 0
    # A replay cannot wake workers, so they do not sleep during one.
    while n_idle_polls < _MAX_IDLE_POLLS or atomic_load(control_block, _IS_REPLAYING):
        n_idle_polls = 0 if _try_run_unclaimed_index(control_block) else n_idle_polls + 1
        if n_idle_polls:
            _spin_wait(control_block, _N_UNCLAIMED, True)


@jit_internal
def _dispatch_call(
    control_block: np.ndarray,
    n_threads: int,
    entry_point: int,
    arguments_address: int,
    n_argument_words: int,
) -> int:
    """Run ``entry_point`` for each thread index, and return one of its errors, or 0.

    If ``n_threads`` is 0, ``control_block`` is a call record instead. The call is then written to
    it without running, and the result is whether the arguments overflowed it.
    """
    if n_threads == 0:
        control_block[0] = entry_point
        for word_index in range(min(n_argument_words, len(control_block) - 2)):
            control_block[2 + word_index] = load_word(arguments_address + 8 * word_index)
        return n_argument_words + 2 > len(control_block)
    if n_threads == 1:
        return call_entry_point(entry_point, 0, 1, arguments_address)
    control_block[_ENTRY_POINT] = entry_point
    control_block[_ARGUMENTS_ADDRESS] = arguments_address
    control_block[_N_THREADS] = n_threads
    control_block[_ERROR] = 0
    control_block[_N_UNFINISHED] = n_threads - 1
    atomic_add(control_block, _N_UNCLAIMED, n_threads - 1)  # publishes the stores above
    error = call_entry_point(entry_point, 0, n_threads, arguments_address)
    while atomic_load(control_block, _N_UNFINISHED):
        if not _try_run_unclaimed_index(control_block):
            _spin_wait(control_block, _N_UNFINISHED, False)
    return error if error else control_block[_ERROR]


def _launch_loop(control_block: np.ndarray, n_threads: int, *arguments: Any) -> int:
    entry_point, arguments_address, n_words = create_entry_point(loop_body, arguments)
    return _dispatch_call(control_block, n_threads, entry_point, arguments_address, n_words)


@jit_nogil
def _replay_calls(
    control_block: np.ndarray,
    n_threads: int,
    call_records: np.ndarray,
    records_address: int,
    variant: np.ndarray,
) -> int:
    """Run the recorded calls in order, up to the first that fails or changes ``variant[0]``.

    Each call has its own thread count.
    """
    error = 0
    call_index = 0
    recorded_variant = atomic_load(variant, 0)
    atomic_add(control_block, _IS_REPLAYING, 1)
    while call_index < len(call_records) and not error:
        if atomic_load(variant, 0) != recorded_variant:
            break
        arguments_address = records_address + 8 * (call_index * _CALL_RECORD_WORDS + 2)
        n_call_threads = call_records[call_index, 1]
        entry_point = call_records[call_index, 0]
        error = _dispatch_call(
            control_block, n_call_threads, entry_point, arguments_address, np.int64(0)
        )
        call_index += 1
    atomic_add(control_block, _IS_REPLAYING, -1)
    return error


@jit_nogil
def _raise_loop_error(error: int) -> None:
    """Raise a loop's exception. Raising it in the loop's own call would leak that call's arrays."""
    raise_exception_record(error)


@cache
def jit_parallel(function: JitFunction, **bindings: Any) -> JitFunction:
    """Compile ``function(thread_index, n_threads, ...)`` for ``ParallelExecutor``."""
    return jit_nogil(_launch_loop, loop_body=jit_internal(function, **bindings))


def _get_yield_function_address() -> int:
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return int(ctypes.cast(function, ctypes.c_void_p).value or 0)


class _ThreadPool:
    """Daemon worker threads and their control block, used by one calling thread at a time."""

    def __init__(self) -> None:
        self.control_block = np.zeros(_CONTROL_BLOCK_WORDS, np.int64)
        self.control_block[_YIELD_FUNCTION] = _get_yield_function_address()
        self._n_workers = 0
        # The wake-up queue of each sleeping worker.
        self._sleeping_workers: list[SimpleQueue] = []
        _poll_for_work(self.control_block)  # compiles it before the workers need it

    def wake_workers(self, n_workers: int) -> None:
        """Wake workers until ``n_workers`` are awake. Start threads if the pool has too few."""
        sleeping_workers = self._sleeping_workers
        while self._n_workers < n_workers:
            wake_up_queue = SimpleQueue[None]()
            worker = threading.Thread(
                target=self._run_worker, args=(wake_up_queue,), name="gpuboost", daemon=True
            )
            worker.start()
            sleeping_workers.append(wake_up_queue)
            self._n_workers += 1
        while self._n_workers - len(sleeping_workers) < n_workers:
            sleeping_workers.pop().put(None)

    def _run_worker(self, wake_up_queue: SimpleQueue) -> None:
        while True:
            wake_up_queue.get()
            _poll_for_work(self.control_block)
            # Work may have been published while this thread waited for the GIL.
            while self.control_block[_N_UNCLAIMED]:
                _poll_for_work(self.control_block)
            self._sleeping_workers.append(wake_up_queue)


_idle_pools: list[_ThreadPool] = []
_SINGLE_THREAD_CONTROL_BLOCK = np.zeros(_IS_REPLAYING + 1, np.int64)  # no worker reads it
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle_pools.clear)


class RecordedCalls(NamedTuple):
    """A sequence of compiled calls that can be replayed."""

    n_threads: int  # the maximum over the calls
    call_records: np.ndarray  # int64 (n_calls, _CALL_RECORD_WORDS)
    records_address: int
    arguments: list[tuple]  # keeps alive the arrays that the records point to
    result: Any  # of the recorded operation


class ParallelExecutor:
    """Runs, records and replays ``jit_parallel`` loops on at most ``n_threads`` threads."""

    # The approximate cost of dispatching work to a thread and of moving its data between caches.
    min_nanoseconds_per_thread = 8000.0

    def __init__(self, n_threads: int) -> None:
        self.n_threads = n_threads
        # While recording, the record and the arguments of each call so far.
        self._recording: list[tuple[np.ndarray, tuple]] | None = None

    @property
    def is_recording(self) -> bool:
        return self._recording is not None

    def run_or_replay_calls(
        self,
        recorded_calls: dict[Hashable, RecordedCalls | None],
        n_values: int,
        key: Hashable,
        operation: Callable[[], Any],
        variant: np.ndarray,
    ) -> Any:
        """Call ``operation`` or replay it, and return its result.

        The first call with a ``key`` allocates buffers, the second is recorded as it runs, and
        later ones are replayed. Nothing is recorded if ``n_values``, the size of the training
        matrix, is large, or if ``recorded_calls`` is full.

        One loop of ``operation`` may write the int64 ``variant[0]``, on which the later calls may
        depend. Each value has its own recording. A replay that changes the value restarts, so the
        calls up to that loop must be idempotent.
        """
        initial_variant = variant.item()
        variant_key = key, initial_variant
        if variant_key not in recorded_calls:
            if n_values <= _MAX_REPLAYED_VALUES and len(recorded_calls) < _MAX_RECORDED_SEQUENCES:
                recorded_calls[variant_key] = None
            return operation()
        sequence = recorded_calls[variant_key]
        if sequence is None:
            sequence = self._run_and_record(operation)
            if variant.item() == initial_variant:
                recorded_calls[variant_key] = sequence
            return sequence.result
        self.run_on_threads(
            _replay_calls,
            sequence.n_threads,
            sequence.call_records,
            sequence.records_address,
            variant,
        )
        if variant.item() != initial_variant:
            return self.run_or_replay_calls(recorded_calls, n_values, key, operation, variant)
        return sequence.result

    def _run_and_record(self, operation: Callable[[], Any]) -> RecordedCalls:
        recording: list[tuple[np.ndarray, tuple]] = []
        self._recording = recording
        try:
            result = operation()
        finally:
            self._recording = None
        call_records = np.array([call_record for call_record, _ in recording])
        return RecordedCalls(
            n_threads=int(call_records[:, 1].max()),
            call_records=call_records,
            records_address=call_records.ctypes.data,
            arguments=[arguments for _, arguments in recording],
            result=result,
        )

    def choose_thread_count(self, nanoseconds: float) -> int:
        """Return the thread count for work that takes about ``nanoseconds`` on one thread."""
        return min(self.n_threads, int(nanoseconds / self.min_nanoseconds_per_thread)) or 1

    def run_parallel(self, loop: JitFunction, nanoseconds: float, *arguments: Any) -> None:
        """Run ``loop`` on ``choose_thread_count(nanoseconds)`` threads."""
        self.run_on_threads(loop, self.choose_thread_count(nanoseconds), *arguments)

    def run_on_threads(self, loop: JitFunction, n_threads: int, *arguments: Any) -> None:
        """Run ``loop`` for each thread index below ``n_threads``, and raise its exception."""
        if self._recording is not None:
            # The loop overwrites the entry point and the arguments, but not the thread count.
            call_record = np.full(_CALL_RECORD_WORDS, n_threads, np.int64)
            self._recording.append((call_record, arguments))
            if loop(call_record, 0, *arguments):
                raise OverflowError(
                    f"The arguments of a compiled loop exceed the {_CALL_RECORD_WORDS}-word record"
                )
        if n_threads == 1:
            error = loop(_SINGLE_THREAD_CONTROL_BLOCK, 1, *arguments)
        else:
            try:
                pool = _idle_pools.pop()
            except IndexError:
                pool = _ThreadPool()
            try:
                pool.wake_workers(n_threads - 1)
                error = loop(pool.control_block, n_threads, *arguments)
            finally:
                _idle_pools.append(pool)
        if error == UNKNOWN_ERROR:
            raise RuntimeError("A compiled loop failed without an exception record")
        if error:
            _raise_loop_error(error)
