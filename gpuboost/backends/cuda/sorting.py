"""Sort unsigned keys with kernels that a CUDA graph can capture.

A thread block sorts each tile of a segment, and pairs of sorted runs are then merged repeatedly.
"""

import math

import numpy as np

from gpuboost.backends.cuda.arrays import DeviceArray
from gpuboost.backends.cuda.driver import CudaDriver
from gpuboost.backends.cuda.program_builder import HISTOGRAM_THREADS, CudaProgram, get_program
from gpuboost.backends.cuda.rounding import divide_rounding_up, round_up_to_power_of_two

_TILE_SIZE = 4096
_KEYS_PER_THREAD = 8


def get_sort_program(dtype: np.dtype) -> CudaProgram:
    return get_program("sort", Key=dtype, MAX_TILE_KEYS=_TILE_SIZE)


def _sort_tiles(driver: CudaDriver, source: DeviceArray, target: DeviceArray) -> None:
    """Sort each tile of ``source`` into ``target``, which may be the same array."""
    n_segments = math.prod(source.shape[:-1])
    segment_size = source.shape[-1]
    tile_size = min(round_up_to_power_of_two(segment_size), _TILE_SIZE)
    arguments = {
        "source": source,
        "target": target,
        "n_segments": n_segments,
        "segment_size": segment_size,
        "tile_size": tile_size,
    }
    n_threads = n_segments * divide_rounding_up(segment_size, tile_size) * HISTOGRAM_THREADS
    driver.launch_kernel(get_sort_program(source.dtype), "sort_tiles", n_threads, arguments)


def sort_keys(driver: CudaDriver, keys: DeviceArray, max_group_size: int | None = None) -> None:
    """Sort uint32 or uint64 ``keys`` in place, along their last axis. See ``Backend.sort``."""
    n_segments = math.prod(keys.shape[:-1])
    segment_size = keys.shape[-1]
    if segment_size < 2:
        return
    n_merges = ((segment_size - 1) // _TILE_SIZE).bit_length()
    if n_merges and max_group_size is not None and max_group_size <= _TILE_SIZE // 2:
        # A group that straddles a tile boundary lies inside one tile of the shifted tiling.
        for view in (keys, keys[_TILE_SIZE // 2 :]):
            _sort_tiles(driver, view, view)
        return
    buffer = driver.empty(keys.shape, keys.dtype) if n_merges else keys
    # Merges alternate between the two arrays, and the last one must write to `keys`.
    source = buffer if n_merges % 2 else keys
    target = keys if n_merges % 2 else buffer
    _sort_tiles(driver, keys, source)
    for merge_index in range(n_merges):
        arguments = {
            "source": source,
            "target": target,
            "n_segments": n_segments,
            "segment_size": segment_size,
            "run_size": _TILE_SIZE << merge_index,
        }
        n_threads = n_segments * divide_rounding_up(segment_size, _KEYS_PER_THREAD)
        driver.launch_kernel(get_sort_program(keys.dtype), "merge_runs", n_threads, arguments)
        source, target = target, source
