"""Index arithmetic for arrays that hold consecutive segments."""

import numpy as np


def compute_segment_offsets(sizes: np.ndarray) -> np.ndarray:
    """Return the offset of each segment followed by the total size: int64, (len(sizes) + 1,)."""
    return np.append(0, np.cumsum(sizes, dtype=np.int64))


def concatenate_ranges(offsets: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return the concatenation of ``range(offset, offset + size)`` over all pairs."""
    output_offsets = compute_segment_offsets(sizes)[:-1]
    return np.repeat(offsets - output_offsets, sizes) + np.arange(sizes.sum())
