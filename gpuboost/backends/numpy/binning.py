"""Map the values of a dense matrix to bin indices."""

import numpy as np

from gpuboost.backends.protocol import BinnedMatrix, HostAllocator
from gpuboost.data.bin_edges import BinEdges
from gpuboost.formulas.keys import get_key_formula


def bin_matrix(matrix: np.ndarray, bin_edges: BinEdges) -> np.ndarray:
    """Return the (n_features, n_rows) bin indices of ``matrix`` (n_rows, n_features).

    Values and edges are compared as integer keys that preserve their order. A missing value has
    the lowest key, and so falls in bin 0.
    """
    n_rows, n_features = matrix.shape
    encode_keys = get_key_formula(matrix.dtype)
    edge_keys = np.split(bin_edges.compute_edge_keys(matrix.dtype), bin_edges.bin_offsets[1:])
    columns = np.empty((n_features, n_rows), bin_edges.dtype)
    for feature, values in enumerate(matrix.T):
        keys = encode_keys(values, np.False_)  # category codes are binned like numbers
        columns[feature] = np.searchsorted(edge_keys[feature], keys, side="right") - 1
    return columns


def build_tiles(
    columns: np.ndarray, bin_counts: np.ndarray, allocate: HostAllocator
) -> BinnedMatrix:
    """Return a matrix without tiles: this backend builds histograms directly from ``columns``."""
    return BinnedMatrix(columns, bin_counts)
