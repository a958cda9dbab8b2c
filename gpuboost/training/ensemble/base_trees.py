"""Store an additive base as ordinary trees, each of which splits on one feature."""

from dataclasses import replace

import numpy as np

from gpuboost.data.bin_edges import BinEdges
from gpuboost.data.schema import Schema
from gpuboost.model.forest import Forest
from gpuboost.training.ensemble.additive_base import AdditiveBase

# Of a tree's cover, for a leaf that no sampled row reached. SHAP values need positive covers.
_MIN_COVER_FRACTION = 2.0**-30


def _assign_leaves(effects: np.ndarray, is_unordered: bool) -> np.ndarray:
    """Return each bin's leaf index. Bins of equal effect share a leaf if a split allows it."""
    if is_unordered:
        return np.unique(effects, return_inverse=True)[1]
    leaves = np.zeros(len(effects), np.intp)
    leaves[2:] = np.cumsum(effects[2:] != effects[1:-1])
    equal_bins = 1 + np.flatnonzero(effects[1:] == effects[0])
    if len(equal_bins):
        leaves[0] = leaves[equal_bins[0]]
    else:
        leaves[1:] += 1
    return leaves


def _list_leaf_ranges(n_leaves: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the first and the end leaf of each node of a balanced tree, in level order."""
    ranges = [(0, n_leaves)]
    for begin, end in ranges:
        if end - begin > 1:
            ranges += [(begin, (begin + end) // 2), ((begin + end) // 2, end)]
    begins, ends = np.transpose(ranges)
    return begins, ends


def _build_tree(
    feature_index: int, effects: np.ndarray, covers: np.ndarray, lower_edges: np.ndarray | None
) -> Forest:
    """The arrays have one entry per bin. ``lower_edges`` is None for unordered categories."""
    leaves = _assign_leaves(effects, is_unordered=lower_edges is None)
    leaf_covers = np.bincount(leaves, covers)
    leaf_covers = np.maximum(leaf_covers, _MIN_COVER_FRACTION * (leaf_covers.max() or 1.0))
    leaf_values = np.empty(len(leaf_covers))
    leaf_values[leaves] = effects
    begins, ends = _list_leaf_ranges(len(leaf_covers))
    middles = (begins + ends) // 2
    is_split = ends - begins > 1
    splits = np.flatnonzero(is_split).tolist()
    left = np.where(is_split, 2 * np.cumsum(is_split) - 1, -1)

    values, node_covers, gains = leaf_values[begins], leaf_covers[begins], np.zeros(len(left))
    for node in reversed(splits):
        left_cover, right_cover = node_covers[left[node] : left[node] + 2].tolist()
        left_value, right_value = values[left[node] : left[node] + 2].tolist()
        node_covers[node] = left_cover + right_cover
        right_fraction = right_cover / (left_cover + right_cover)
        difference = right_value - left_value
        values[node] = left_value + right_fraction * difference
        gains[node] = left_cover * right_fraction * difference * difference

    thresholds = np.full(len(left), np.nan)
    category_sets = [np.empty(0, np.intp)] * len(left)
    if lower_edges is None:
        for node in splits:
            is_left = (begins[node] <= leaves[1:]) & (leaves[1:] < middles[node])
            category_sets[node] = np.flatnonzero(is_left)
    else:
        thresholds[is_split] = lower_edges[1 + np.searchsorted(leaves[1:], middles[is_split])]
    return Forest(
        tree_sizes=np.array([len(left)], np.int32),
        tree_outputs=np.zeros(1, np.int32),
        left=left.astype(np.int32),
        feature=np.where(is_split, feature_index, -1).astype(np.int32),
        threshold=thresholds,
        missing_left=is_split & (leaves[0] < middles),
        value=values,
        gain=gains,
        cover=node_covers,
        n_categories=np.array(list(map(len, category_sets)), np.int32),
        categories=np.concatenate(category_sets).astype(np.int32),
    )


def build_base_round(
    base: AdditiveBase, feature_index: int, bin_edges: BinEdges, schema: Schema
) -> Forest:
    """Return a tree per output that predicts the effects of one feature."""
    offset = bin_edges.bin_offsets[feature_index]
    bins = slice(offset, offset + bin_edges.bin_counts[feature_index])
    is_unordered = schema.columns[feature_index].kind == "category"
    lower_edges = None if is_unordered else bin_edges.lower_edges[bins]
    trees = [
        _build_tree(feature_index, effects, covers, lower_edges)
        for effects, covers in zip(base.effects[bins].T, base.covers[bins].T, strict=True)
    ]
    return replace(Forest.concatenate(trees), tree_outputs=np.arange(len(trees), dtype=np.int32))
