"""Sort keys, also as part of a recorded sequence of calls."""

import numpy as np

from gpuboost.backends.numba.runtime.jit import jit_inline, split_range
from gpuboost.backends.numba.runtime.thread_pool import ParallelExecutor, jit_parallel

_NANOSECONDS_PER_KEY = 20


@jit_inline
def _sift_down(heap: np.ndarray, parent: int, heap_size: int) -> None:
    key = heap[parent]
    while 2 * parent + 1 < heap_size:
        child = 2 * parent + 1
        child += child + 1 < heap_size and heap[child] < heap[child + 1]
        if key >= heap[child]:
            break
        heap[parent] = heap[child]
        parent = child
    heap[parent] = key


@jit_parallel
def _heapsort_segments(thread_index: int, n_threads: int, segments: np.ndarray) -> None:
    for segment_index in range(*split_range(len(segments), thread_index, n_threads)):
        keys = segments[segment_index]
        for parent in range(len(keys) // 2 - 1, -1, -1):
            _sift_down(keys, parent, len(keys))
        for heap_size in range(len(keys) - 1, 0, -1):
            keys[0], keys[heap_size] = keys[heap_size], keys[0]
            _sift_down(keys, 0, heap_size)


def sort_keys(
    executor: ParallelExecutor, keys: np.ndarray, max_group_size: int | None = None
) -> None:
    """See ``Backend.sort``. NumPy's sort is faster, but only compiled calls can be replayed."""
    if executor.is_recording:
        segments = keys.reshape(-1, keys.shape[-1])
        executor.run_parallel(_heapsort_segments, keys.size * _NANOSECONDS_PER_KEY, segments)
    else:
        keys.sort()
