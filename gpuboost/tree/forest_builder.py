"""Convert grown trees, which split on bin indices, to a ``Forest`` that splits on values."""

from typing import NamedTuple

import numpy as np

from gpuboost.data.bin_edges import BinEdges
from gpuboost.data.schema import Schema
from gpuboost.model.forest import Forest


class BinnedTrees(NamedTuple):
    """Consecutive trees on the host, whose splits still refer to bins."""

    output_indices: np.ndarray  # (n_trees,)
    node_counts: np.ndarray  # (n_trees,)
    nodes: np.ndarray  # NODE records, tree by tree; `left` is relative to the tree's root
    category_bitsets: np.ndarray  # uint32 (n, n_bitset_words), for the splits with `has_bitset`
    values: np.ndarray  # (n_nodes,), or (n_nodes, n_outputs) with vector leaves


def _list_left_categories(
    trees: BinnedTrees, is_categorical: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the number of categories that each node sends left, and their concatenated codes."""
    nodes = trees.nodes
    has_bitset = nodes["has_bitset"] != 0
    bitset_nodes = np.flatnonzero(is_categorical & has_bitset)
    one_hot_nodes = np.flatnonzero(is_categorical & ~has_bitset & (nodes["span"] > 0))

    # Only the nonzero words are expanded into bits.
    bitset_indices, word_indices = np.nonzero(trees.category_bitsets)
    words = trees.category_bitsets[bitset_indices, word_indices]
    word_positions, bit_indices = np.nonzero((words[:, None] >> np.arange(32, dtype=np.uint32)) & 1)
    bitset_bins = 32 * word_indices[word_positions] + bit_indices

    node_indices = np.concatenate([bitset_nodes[bitset_indices[word_positions]], one_hot_nodes])
    bins = np.concatenate([bitset_bins, nodes["low"][one_hot_nodes]])
    codes = bins[np.argsort(node_indices, kind="stable")] - 1  # bin 0 holds the missing values
    category_counts = np.bincount(node_indices, minlength=len(nodes))
    return category_counts.astype(np.int32), codes.astype(np.int32)


def build_forest(trees: BinnedTrees, bin_edges: BinEdges, schema: Schema) -> Forest:
    """Replace bin ranges by thresholds, and category bitsets by lists of category codes."""
    nodes = trees.nodes
    is_split = nodes["left"] >= 0
    features = np.where(is_split, nodes["feature"], -1)
    is_categorical = is_split & (schema.column_kinds == "category")[features]
    # A threshold is the lower edge of the first bin that goes right. Other nodes read edge 0,
    # which belongs to a missing-value bin and is NaN.
    first_right_bins = bin_edges.bin_offsets[features] + nodes["low"] + nodes["span"]
    thresholds = bin_edges.lower_edges[np.where(is_split & ~is_categorical, first_right_bins, 0)]
    category_counts, categories = _list_left_categories(trees, is_categorical)
    return Forest(
        tree_sizes=trees.node_counts.astype(np.int32),
        tree_outputs=trees.output_indices.astype(np.int32),
        left=nodes["left"].copy(),
        feature=features,
        threshold=thresholds,
        missing_left=is_split & (nodes["missing_left"] != 0),
        value=trees.values,
        gain=np.where(is_split, nodes["gain"], 0.0),
        cover=nodes["cover"].copy(),
        n_categories=category_counts,
        categories=categories,
    )
