"""Store bin indices in row-major tiles, with several features in a byte if they have few bins.

A *feature bundle* is one byte of a tile's rows. It is a mixed-radix number: the sum over its
*bundled features* of ``(bin_index - min_bin) * stride``. One add to the bundle's histogram then
serves all its features, whose histograms are its marginal sums.
"""

from bisect import bisect_right

import numpy as np
from numpy import uint32, uint64

from gpuboost.backends.numba.runtime.intrinsics import disable_vectorization
from gpuboost.backends.numba.runtime.jit import split_range
from gpuboost.backends.numba.runtime.simd import allocate_aligned_bytes
from gpuboost.backends.numba.runtime.thread_pool import ParallelExecutor, jit_parallel
from gpuboost.backends.protocol import BinnedMatrix, HostAllocator
from gpuboost.codegen.structs import TILE_BINS, TILE_WIDTH
from gpuboost.utils import threads

_BLOCK_ROWS = 256
_MIN_ROWS_PER_BUNDLE_BIN = 24  # with fewer, the marginal sums cost more than bundling saves
_MIN_TILE_WIDTH = 4
# With more histogram bins per row, moving histograms between cores costs more than moving rows.
_MAX_BINS_PER_ROW = 1 / 16

# Records are ordered by tile, then by bundle, then by descending stride.
BUNDLED_FEATURE_DTYPE = np.dtype(
    [
        ("feature", "i4"),
        ("tile", "i4"),
        ("bundle", "i4"),  # within the tile
        ("stride", "i4"),
        ("min_bin", "i4"),  # 1 if no value is missing, so that bin 0 need not be encoded
        ("n_bins", "i4"),  # starting at `min_bin`
        ("is_last", "i4"),  # of its bundle
        # Which of a thread's bundle histograms sums its bundle, or -1 if none of the bundle's
        # features is sampled. `feature_groups` sets it.
        ("histogram_index", "i4"),
    ]
)


def _assign_bundles(bin_counts: np.ndarray, max_bundle_bins: int) -> list[list[int]]:
    """Return each bundle's indices into ``bin_counts``, adding the largest that fits each time."""
    order = np.argsort(bin_counts, kind="stable")
    remaining_indices = order.tolist()
    remaining_counts = bin_counts[order].tolist()
    bundles = []
    while remaining_indices:
        bundle = [remaining_indices.pop()]
        n_bundle_bins = remaining_counts.pop()
        while n_candidates := bisect_right(remaining_counts, max_bundle_bins // n_bundle_bins):
            bundle.append(remaining_indices.pop(n_candidates - 1))
            n_bundle_bins *= remaining_counts.pop(n_candidates - 1)
        bundles.append(bundle)
    return bundles


def _choose_tile_count(n_bundles: int, bins_per_row: float, n_threads: int) -> int:
    """If histograms are large relative to the rows, give each thread its own tiles and bins."""
    min_tiles = (n_bundles + TILE_WIDTH - 1) // TILE_WIDTH
    if bins_per_row < _MAX_BINS_PER_ROW:
        return min_tiles
    tiles_per_thread = (min_tiles + n_threads - 1) // n_threads
    return max(min_tiles, min(tiles_per_thread * n_threads, n_bundles // _MIN_TILE_WIDTH))


def plan_feature_bundles(columns: np.ndarray, bin_counts: np.ndarray, n_threads: int) -> np.ndarray:
    """Return a ``BUNDLED_FEATURE_DTYPE`` record for each feature of at most ``TILE_BINS`` bins."""
    n_rows = columns.shape[1]
    feature_indices = np.flatnonzero(bin_counts <= TILE_BINS)
    narrow_counts = bin_counts[feature_indices]
    max_bundle_bins = min(n_rows // _MIN_ROWS_PER_BUNDLE_BIN, TILE_BINS)
    can_be_bundled = (narrow_counts > 1) & (narrow_counts <= max_bundle_bins // 2 + 1)
    min_bins = np.zeros(len(feature_indices), np.int64)
    for index in np.flatnonzero(can_be_bundled):
        min_bins[index] = columns[feature_indices[index]].min() > 0
    encoded_counts = narrow_counts - min_bins
    # Sorted by feature, so that different threads write to distant parts of a histogram.
    bundles = sorted(_assign_bundles(encoded_counts, max_bundle_bins))
    n_tiles = _choose_tile_count(len(bundles), encoded_counts.sum() / max(n_rows, 1), n_threads)

    records: list[tuple] = []
    for tile_index in range(n_tiles):
        begin, end = threads.split_range(len(bundles), tile_index, n_tiles)
        for bundle_index, bundle in enumerate(bundles[begin:end]):
            stride = 1
            bundle_records = []
            for index in bundle:
                is_last = index == bundle[0]  # the records are reversed below
                record = (
                    feature_indices[index],
                    tile_index,
                    bundle_index,
                    stride,
                    min_bins[index],
                    encoded_counts[index],
                    is_last,
                    -1,
                )
                bundle_records.append(record)
                stride *= encoded_counts[index]
            records.extend(reversed(bundle_records))
    return np.array(records, BUNDLED_FEATURE_DTYPE)


@jit_parallel
def _fill_tiles(
    thread_index: int,
    n_threads: int,
    columns: np.ndarray,
    bundled_features: np.ndarray,
    tile_words: np.ndarray,
) -> None:
    """``tile_words`` is a uint32 view of the tiles, with four bundles in a little-endian word."""
    begin, end = split_range(columns.shape[1], thread_index, n_threads)
    block_words = np.empty(_BLOCK_ROWS, np.uint32)
    for start in range(begin, end, _BLOCK_ROWS):
        n_rows = uint64(min(_BLOCK_ROWS, end - start))
        index = 0
        while index < len(bundled_features):
            tile_index = bundled_features[index].tile
            word_index = bundled_features[index].bundle // 4
            word_key = tile_index, word_index
            for i in range(n_rows):
                block_words[i] = 0
            while (
                index < len(bundled_features)
                and (bundled_features[index].tile, bundled_features[index].bundle // 4) == word_key
            ):
                bundled_feature = bundled_features[index]
                index += 1
                column = columns[bundled_feature.feature, start:]
                min_bin = uint32(bundled_feature.min_bin)
                factor = uint32(bundled_feature.stride << (8 * (bundled_feature.bundle % 4)))
                for i in range(n_rows):
                    block_words[i] += uint32(column[i] - min_bin) * factor
            target = tile_words[tile_index, start:]
            for i in range(n_rows):
                disable_vectorization()
                target[i, uint64(word_index)] = block_words[i]


def build_tiles(
    executor: ParallelExecutor, columns: np.ndarray, bin_counts: np.ndarray, allocate: HostAllocator
) -> BinnedMatrix:
    bundled_features = plan_feature_bundles(columns, bin_counts, executor.n_threads)
    n_tiles = bundled_features["tile"].max(initial=-1) + 1
    max_bundle_index = int(bundled_features["bundle"].max(initial=0))
    # A power of two, so that a row of a tile never spans two cache lines.
    tile_width = max(1 << max_bundle_index.bit_length(), _MIN_TILE_WIDTH)
    tiles = allocate_aligned_bytes((n_tiles, columns.shape[1], tile_width), allocate)
    executor.run_parallel(
        _fill_tiles, columns.size, columns, bundled_features, tiles.view(np.uint32)
    )
    wide_features = np.flatnonzero(bin_counts > TILE_BINS)
    return BinnedMatrix(columns, bin_counts, tiles, bundled_features, wide_features)
