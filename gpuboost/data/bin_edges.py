"""The bin edges of a table's features. Bin 0 holds missing values, and bin 1 starts at -inf."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gpuboost.codegen import structs
from gpuboost.data.schema import Schema
from gpuboost.formulas.keys import compute_threshold_keys


@dataclass(frozen=True, eq=False)
class BinEdges:
    """The edges of all features, in the layout of a histogram: bin by bin, feature by feature."""

    lower_edges: np.ndarray  # float64 (n_histogram_bins,); NaN for a missing-value bin
    bin_counts: np.ndarray  # (n_features,), including the missing-value bin
    # float64, for a numeric feature: the distinct value below each edge other than -inf.
    previous_values: np.ndarray

    @cached_property
    def bin_offsets(self) -> np.ndarray:
        """The index of each feature's bin 0, in ``lower_edges`` and in a histogram."""
        return np.cumsum(self.bin_counts) - self.bin_counts

    @property
    def dtype(self) -> np.dtype:
        """The smallest unsigned type that holds every feature's bin indices."""
        return np.dtype(np.uint8 if self.bin_counts.max() <= structs.TILE_BINS else np.uint16)

    def compute_edge_keys(self, dtype: np.dtype) -> np.ndarray:
        """Return ``lower_edges`` as integer keys, for comparison with data of ``dtype``.

        A value belongs to the last bin of its feature whose key does not exceed the value's key.
        """
        return compute_threshold_keys(self.lower_edges, dtype)

    def build_quantile_cut(self, schema: Schema) -> tuple[np.ndarray, np.ndarray]:
        """Return the offsets and the values that ``DMatrix.get_quantile_cut`` describes."""
        cuts = []
        for column, offset, bin_count in zip(
            schema.columns, self.bin_offsets, self.bin_counts, strict=True
        ):
            if column.levels:
                cuts.append(np.arange(len(column.levels), dtype=np.float64))
            else:
                cuts.append(np.append(self.lower_edges[offset + 1 : offset + bin_count], np.inf))
        return np.cumsum([0, *map(len, cuts)], dtype=np.uint64), np.concatenate(cuts)

    def build_ordered_features(self) -> np.ndarray:
        """Return a ``FEATURE`` record for each feature, all of kind ``ORDERED``."""
        features = np.zeros(len(self.bin_counts), structs.FEATURE)
        features["bin_offset"] = self.bin_offsets
        features["n_bins"] = self.bin_counts
        return features

    def build_features(self, schema: Schema, max_cat_to_onehot: int) -> np.ndarray:
        """Return ``FEATURE`` records in which categorical features are ONE_HOT or PARTITION."""
        features = self.build_ordered_features()
        category_counts = self.bin_counts - 1
        is_one_hot = category_counts < max_cat_to_onehot
        categorical_kinds = np.where(is_one_hot, structs.ONE_HOT, structs.PARTITION)
        features["kind"] = np.where(
            schema.column_kinds == "category", categorical_kinds, structs.ORDERED
        )
        return features
