"""Pack binned features into row-major tiles, which the histogram kernel reads.

A *tile* stores a few features side by side for every row. Narrow tiles hold the features with at
most ``TILE_BINS`` bins as uint8, and wide tiles hold the others as uint16.
"""

from typing import Any

import numpy as np

from gpuboost.backends.cuda.arrays import DeviceArray
from gpuboost.backends.cuda.driver import MAX_SHARED_BYTES, CudaDriver
from gpuboost.backends.cuda.pages import is_streamed
from gpuboost.backends.cuda.program_builder import get_program
from gpuboost.backends.cuda.rounding import divide_rounding_up, round_up_to_power_of_two
from gpuboost.backends.cuda.state import TileSet
from gpuboost.backends.protocol import BinnedMatrix, HostAllocator
from gpuboost.codegen.structs import TILE_BINS, TILE_WIDTH

_MAX_WIDE_TILE_WIDTH = 8
_MAX_SHARED_BINS = MAX_SHARED_BYTES // 8  # a bin has two 32-bit sums in shared memory


def get_narrow_tile_shape(n_features: int) -> tuple[int, int]:
    """Return (n_tiles, width). The width is a power of two, so no row spans two cache lines."""
    width = min(max(round_up_to_power_of_two(n_features), 4), TILE_WIDTH)
    return divide_rounding_up(n_features, width), width


def _group_wide_features(bin_counts: np.ndarray) -> list[list[int]]:
    """Group the features of over ``TILE_BINS`` bins, so that a group fits in shared memory."""
    groups: list[list[int]] = []
    n_group_bins = 0
    for feature_index in np.flatnonzero(bin_counts > TILE_BINS).tolist():
        n_bins = bin_counts[feature_index]
        if (
            not groups
            or n_group_bins + n_bins > _MAX_SHARED_BINS
            or len(groups[-1]) == _MAX_WIDE_TILE_WIDTH
        ):
            groups.append([])
            n_group_bins = 0
        groups[-1].append(feature_index)
        n_group_bins += n_bins
    return groups


def plan_tiles(bin_counts: np.ndarray) -> list[tuple[type, np.ndarray]]:
    """Return the bin dtype and the ``tile_features`` of each ``TileSet``.

    The narrow tiles come first, if there are any, followed by a set for each width of wide tiles.
    """
    plans: list[tuple[type, np.ndarray]] = []
    narrow_features = np.flatnonzero(bin_counts <= TILE_BINS)
    if len(narrow_features):
        tile_features = np.full(get_narrow_tile_shape(len(narrow_features)), -1, np.int32)
        tile_features.flat[: len(narrow_features)] = narrow_features
        plans.append((np.uint8, tile_features))
    groups_by_width: dict[int, list[list[int]]] = {}
    for group in _group_wide_features(bin_counts):
        width = max(round_up_to_power_of_two(len(group)), 2)
        padding = [-1] * (width - len(group))
        groups_by_width.setdefault(width, []).append(group + padding)
    for groups in groups_by_width.values():
        plans.append((np.uint16, np.array(groups, np.int32)))
    return plans


def fill_tiles(driver: CudaDriver, columns: DeviceArray, tile_set: TileSet) -> None:
    """Copy the ``tile_features`` of ``columns`` (n_features, n_rows) into the tiles."""
    n_tiles, n_rows, width = tile_set.tiles.shape
    program = get_program(
        "tiles", Bin=columns.dtype, TileBin=tile_set.tiles.dtype, FEATURES_PER_TILE=width
    )
    arguments = tile_set._asdict() | {"columns": columns, "n_rows": n_rows, "n_tiles": n_tiles}
    threads_per_row = max(width // 16, 1)
    driver.launch_kernel(program, "fill_tiles", n_tiles * n_rows * threads_per_row, arguments)


def build_tile_sets(
    driver: CudaDriver, columns: DeviceArray, bin_counts: np.ndarray
) -> list[TileSet]:
    """Return the tiles of all features of ``columns``, in the order of ``plan_tiles``."""
    n_rows = columns.shape[1]
    tile_sets = []
    for bin_dtype, tile_features in plan_tiles(bin_counts):
        n_tiles, width = tile_features.shape
        tiles = driver.empty((n_tiles, n_rows, width), bin_dtype)
        tile_set = TileSet(tiles, driver.upload_array(tile_features))
        fill_tiles(driver, columns, tile_set)
        tile_sets.append(tile_set)
    return tile_sets


def build_tiles(
    driver: CudaDriver, columns: Any, bin_counts: np.ndarray, allocate: HostAllocator
) -> BinnedMatrix:
    """See ``Backend.build_tiles``. Streamed ``columns`` are tiled later, a page at a time."""
    if is_streamed(columns):
        return BinnedMatrix(columns, bin_counts)
    return BinnedMatrix(columns, bin_counts, build_tile_sets(driver, columns, bin_counts))
