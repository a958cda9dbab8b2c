"""Add gradient pairs to a histogram for each bundle of a tile, and flush the sums to a slot.

A block of rows is first gathered into contiguous memory. It is then added in passes, each over as
many bundles as have histograms that fit the L1 cache, while the next block is prefetched. Pairs are
added packed, one add per bundle, for as long as neither 32-bit half of any sum can overflow.

``prefetch_inputs`` is the tile, the gradient pairs of all rows, and the row indices to prefetch.
"""

import numpy as np
from numpy import uint16, uint64

from gpuboost.backends.numba.runtime.intrinsics import prefetch_l2
from gpuboost.backends.numba.runtime.jit import jit_formula, jit_inline, jit_internal, split_range
from gpuboost.backends.numba.runtime.simd import (
    bitcast_vector,
    extract_lane,
    load_vector,
    store_vector,
)
from gpuboost.codegen.structs import TILE_BINS
from gpuboost.formulas import quantize

# One cache line more than the bins need, so that the same bin of different bundles does not map to
# the same cache set.
BUNDLE_HISTOGRAM_STRIDE = TILE_BINS + 8
MAX_BUNDLES_PER_PASS = 20  # so a tile takes one pass or two
HISTOGRAM_BLOCK_ROWS = 1024

unpack_gradient_pair = jit_formula(quantize.unpack_gradient_pair)


@jit_inline
def copy_tile_row(tile: np.ndarray, row_index: int, block_bins: np.ndarray, i: int) -> None:
    """Copy a row of ``tile`` to row ``i`` of the flat ``block_bins``. The indices are unsigned."""
    width = uint64(tile.shape[1])
    if width == 32:
        store_vector(block_bins, i * width, load_vector(tile, row_index * width, 32))
    elif width == 16:
        store_vector(block_bins, i * width, load_vector(tile, row_index * width, 16))
    elif width == 8:
        store_vector(block_bins, i * width, load_vector(tile, row_index * width, 8))
    else:
        store_vector(block_bins, i * width, load_vector(tile, row_index * width, 4))


@jit_inline
def gather_tile_rows(
    tile: np.ndarray,
    gradient_pairs: np.ndarray,
    row_indices: np.ndarray,
    block_bins: np.ndarray,
    block_pairs: np.ndarray,
) -> None:
    """Copy the rows at ``row_indices`` to the flat ``block_bins`` and to ``block_pairs``."""
    for i in range(uint64(len(row_indices))):
        row_index = uint64(row_indices[i])
        block_pairs[i] = gradient_pairs[row_index]
        copy_tile_row(tile, row_index, block_bins, i)


@jit_inline
def compute_magnitude_bound(gradient_pairs: np.ndarray) -> int:
    """Return a bound on the absolute value of either half of any sum of ``gradient_pairs``."""
    halves = gradient_pairs.view(np.int32)
    total = 0
    for i in range(uint64(len(halves))):
        total += np.uint32(abs(halves[i]))
    return total


@jit_inline
def _accumulate_pass(
    bundle_histograms: np.ndarray,
    block_bins: np.ndarray,
    block_pairs: np.ndarray,
    bundles: np.ndarray,
    prefetch_inputs: tuple[np.ndarray, np.ndarray, np.ndarray],
    prefetch_shift: int,
) -> None:
    """Add a block to the histograms of at most ``MAX_BUNDLES_PER_PASS`` ``bundles``.

    ``prefetch_shift`` is 0 to prefetch a row in every iteration, or 1 for every second iteration.
    """
    tile, gradient_pairs, next_rows = prefetch_inputs
    n_bundles = len(bundles)
    first_bundle = uint64(bundles[0])
    width = uint64(tile.shape[1])
    is_contiguous = bundles[n_bundles - 1] - bundles[0] == n_bundles - 1
    for i in range(uint64(len(block_pairs))):
        if (i & prefetch_shift) == 0 and (i >> prefetch_shift) < uint64(len(next_rows)):
            next_row = uint64(next_rows[i >> prefetch_shift])
            prefetch_l2(tile, next_row * width)
            prefetch_l2(gradient_pairs, next_row)
        pair = block_pairs[i]
        row_offset = i * width
        # A constant trip count lets LLVM unroll these loops, so each histogram offset is constant.
        if is_contiguous:
            for k in range(0, MAX_BUNDLES_PER_PASS, 2):
                if k + 1 >= n_bundles:
                    if k < n_bundles:
                        bin_index = uint64(block_bins[row_offset + first_bundle + uint64(k)])
                        bundle_histograms[uint64(k * BUNDLE_HISTOGRAM_STRIDE) + bin_index] += pair
                    break
                # One 16-bit load reads the bins of two bundles.
                two_bytes = load_vector(block_bins, row_offset + first_bundle + uint64(k), 2)
                two_bins = uint64(extract_lane(bitcast_vector(two_bytes, uint16), 0))
                low_bin = two_bins & uint64(255)
                bundle_histograms[uint64(k * BUNDLE_HISTOGRAM_STRIDE) + low_bin] += pair
                high_bin = two_bins >> uint64(8)
                bundle_histograms[uint64((k + 1) * BUNDLE_HISTOGRAM_STRIDE) + high_bin] += pair
        else:
            for k in range(MAX_BUNDLES_PER_PASS):
                if k == n_bundles:
                    break
                bin_index = uint64(block_bins[row_offset + uint64(bundles[k])])
                bundle_histograms[uint64(k * BUNDLE_HISTOGRAM_STRIDE) + bin_index] += pair


@jit_inline
def accumulate_row_block(
    bundle_histograms: np.ndarray,
    block_bins: np.ndarray,
    block_pairs: np.ndarray,
    bundles: np.ndarray,
    prefetch_inputs: tuple[np.ndarray, np.ndarray, np.ndarray],
) -> None:
    """Add each of ``block_pairs`` to histogram k, at the row's bin of bundle ``bundles[k]``."""
    tile, gradient_pairs, next_rows = prefetch_inputs
    n_passes = -(-len(bundles) // MAX_BUNDLES_PER_PASS)
    for pass_index in range(n_passes):
        bundle_begin, bundle_end = split_range(len(bundles), pass_index, n_passes)
        row_begin, row_end = split_range(len(next_rows), pass_index, n_passes)
        pass_prefetch_inputs = tile, gradient_pairs, next_rows[row_begin:row_end]
        _accumulate_pass(
            bundle_histograms[bundle_begin * BUNDLE_HISTOGRAM_STRIDE :],
            block_bins,
            block_pairs,
            bundles[bundle_begin:bundle_end],
            pass_prefetch_inputs,
            uint64(n_passes - 1),
        )


@jit_inline
def _extract_leading_feature(
    bundle_histogram: np.ndarray, stride: int, feature_sums: np.ndarray
) -> None:
    """Write the marginal sums of the feature with the largest stride to ``feature_sums``.

    The first ``stride`` bins become the histogram of the remaining features, and the rest become 0.
    """
    for bin_index in range(len(feature_sums)):
        total = 0
        source = bundle_histogram[bin_index * stride :]
        for index in range(uint64(stride)):
            total += source[index]
        feature_sums[bin_index] = total
        for index in range(uint64(stride if bin_index else 0)):
            bundle_histogram[index] = bundle_histogram[index] + source[index]
            source[index] = 0


@jit_internal
def flush_bundle_histograms(
    bundle_histograms: np.ndarray,
    bundled_features: np.ndarray,
    features: np.ndarray,
    histogram: np.ndarray,
    keep_mask: int,
    is_packed: bool,
) -> None:
    """Move the sums of ``bundled_features`` to a node's ``histogram``, and leave zeros behind.

    ``keep_mask`` is 0 to overwrite ``histogram``, or -1 to add to it. The last of
    ``bundle_histograms`` is scratch memory.
    """
    for bundled_feature in bundled_features:
        if bundled_feature.histogram_index < 0:
            continue
        source = bundle_histograms[bundled_feature.histogram_index * BUNDLE_HISTOGRAM_STRIDE :]
        n_bins = uint64(bundled_feature.n_bins)
        if not bundled_feature.is_last:
            bundle_histogram = source
            source = bundle_histograms[-BUNDLE_HISTOGRAM_STRIDE:]
            _extract_leading_feature(
                bundle_histogram, bundled_feature.stride, source[: bundled_feature.n_bins]
            )
        grad_sums = histogram[features[bundled_feature.feature].bin_offset :]
        hess_sums = grad_sums[0 if is_packed else len(histogram) // 2 :]
        # The loops below skip bin 0 if `min_bin` is 1.
        missing_grad = grad_sums[0] & keep_mask
        missing_hess = hess_sums[0] & keep_mask
        grad_sums[0] = missing_grad
        hess_sums[0] = missing_hess
        grad_sums = grad_sums[bundled_feature.min_bin :]
        hess_sums = hess_sums[bundled_feature.min_bin :]
        for bin_index in range(n_bins if is_packed else uint64(0)):
            grad_sums[bin_index] = (grad_sums[bin_index] & keep_mask) + source[bin_index]
            source[bin_index] = 0
        for bin_index in range(uint64(0) if is_packed else n_bins):
            grad, hess = unpack_gradient_pair(source[bin_index])
            grad_sum = (grad_sums[bin_index] & keep_mask) + grad
            hess_sum = (hess_sums[bin_index] & keep_mask) + hess
            grad_sums[bin_index] = grad_sum
            hess_sums[bin_index] = hess_sum
            source[bin_index] = 0
