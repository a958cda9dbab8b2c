"""Arrays backed by memory-mapped temporary files, which the operating system pages on demand."""

import math
import os
import tempfile
from typing import Any

import numpy as np

# Without a cache directory, smaller arrays are allocated in memory.
MIN_MEMMAP_BYTES = 64 << 20


def allocate_memmap(cache_directory: Any, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Return an uninitialized array backed by a temporary file in ``cache_directory``.

    If ``cache_directory`` is None, the system's temporary directory is used, and only for arrays
    of at least ``MIN_MEMMAP_BYTES``. The file is unlinked, so its space is released with the
    array, even if the process is killed.
    """
    n_bytes = math.prod(shape) * np.dtype(dtype).itemsize
    min_bytes = MIN_MEMMAP_BYTES if cache_directory is None else 1
    if n_bytes < min_bytes:
        return np.empty(shape, dtype)
    try:
        with tempfile.TemporaryFile(dir=cache_directory) as file:
            # Without preallocation, a full disk would cause SIGBUS on a later write.
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), 0, n_bytes)
            return np.asarray(np.memmap(file, dtype, "w+", shape=shape))
    except OSError as error:
        message = (
            f"Cannot allocate {n_bytes / 1e9:.3g} GB on disk ({error.strerror}): set cache_dir"
        )
        path = os.fspath(cache_directory or tempfile.gettempdir())
        raise OSError(error.errno, message, path) from None
