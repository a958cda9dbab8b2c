"""Arrange features in the groups that threads divide, to build histograms and to search splits.

A *feature group* is a tile, one wide feature, or a whole sparse matrix. The arrays are updated in
place for each tree, because replayed calls hold their addresses.
"""

import numpy as np

from gpuboost.backends.numba.runtime.jit import jit_nogil
from gpuboost.backends.numba.runtime.thread_pool import ParallelExecutor
from gpuboost.backends.numba.state import FeatureGroupLayout, NumbaWorkspace
from gpuboost.backends.numba.tiles import BUNDLED_FEATURE_DTYPE
from gpuboost.backends.protocol import SparseColumns
from gpuboost.codegen.structs import ORDERED, TILE_WIDTH

_FEATURE_GROUP_DTYPE = np.dtype(
    [
        ("feature_begin", "i8"),  # its range of `FeatureGroupLayout.bundled_features`
        ("feature_end", "i8"),
        ("sampled_begin", "i8"),  # its range of `FeatureGroupLayout.sampled_positions`
        ("sampled_end", "i8"),
        ("row_cost", "i8"),  # both costs are 0 if none of its features is sampled
        ("search_cost", "i8"),
        ("n_bundles", "i8"),
        ("bundles", "u1", TILE_WIDTH + 8),  # those that contain a sampled feature
    ]
)
_GATHER_COST = 3  # of a row, relative to adding it to one bundle histogram
# Search costs, relative to one bin of an ordered feature.
_FEATURE_COST = 60
_CATEGORY_COST = 20


def _build_layout(workspace: NumbaWorkspace) -> FeatureGroupLayout:
    """Features that are in no tile come last, with tile index -1."""
    binned_matrix = workspace.binned_matrix
    n_features = workspace.n_features
    bundled_features = np.zeros(n_features, BUNDLED_FEATURE_DTYPE)
    if isinstance(binned_matrix.columns, SparseColumns):
        bundled_features["feature"] = np.arange(n_features)
        bundled_features["tile"] = -1
        group_offsets = np.zeros(1, np.int64)
    else:
        n_tiled_features = n_features - len(binned_matrix.wide_features)
        bundled_features[:n_tiled_features] = binned_matrix.tile_features
        wide_features = bundled_features[n_tiled_features:]
        wide_features["feature"] = binned_matrix.wide_features
        wide_features["tile"] = -1
        wide_features["is_last"] = True
        tile_indices = bundled_features["tile"]
        is_group_start = (tile_indices[1:] != tile_indices[:-1]) | (tile_indices[1:] < 0)
        group_offsets = np.flatnonzero(np.append(True, is_group_start))
    groups = np.zeros(len(group_offsets), _FEATURE_GROUP_DTYPE)
    groups["feature_begin"] = group_offsets
    groups["feature_end"] = np.append(group_offsets[1:], n_features)
    return FeatureGroupLayout(groups, bundled_features, np.zeros(n_features, np.int64))


@jit_nogil
def _update_layout(
    feature_positions: np.ndarray,
    features: np.ndarray,
    groups: np.ndarray,
    bundled_features: np.ndarray,
    sampled_positions: np.ndarray,
) -> None:
    """``feature_positions`` has each feature's position in ``sampled_features``, or -1."""
    n_sampled = 0
    for group in groups:
        group.sampled_begin = n_sampled
        group.n_bundles = 0
        group.search_cost = 0
        bundle_begin = group.feature_begin
        n_sampled_before_bundle = n_sampled
        for index in range(group.feature_begin, group.feature_end):
            bundled_feature = bundled_features[index]
            feature = features[bundled_features[index].feature]
            if feature_positions[bundled_feature.feature] >= 0:
                sampled_positions[n_sampled] = feature_positions[bundled_feature.feature]
                n_sampled += 1
                cost_per_bin = 1 if feature.kind == ORDERED else _CATEGORY_COST
                group.search_cost += _FEATURE_COST + cost_per_bin * feature.n_bins
            if bundled_feature.is_last:
                is_bundle_sampled = n_sampled > n_sampled_before_bundle
                for member_index in range(bundle_begin, index + 1):
                    histogram_index = group.n_bundles if is_bundle_sampled else -1
                    bundled_features[member_index].histogram_index = histogram_index
                group.bundles[group.n_bundles] = bundled_feature.bundle
                group.n_bundles += is_bundle_sampled
                bundle_begin = index + 1
                n_sampled_before_bundle = n_sampled
        row_cost = group.n_bundles + _GATHER_COST * (group.n_bundles > 0)
        group.sampled_end = n_sampled
        group.row_cost = row_cost


def get_feature_group_layout(workspace: NumbaWorkspace) -> FeatureGroupLayout:
    state = workspace.backend_state
    if state.feature_group_layout is None:
        state.feature_group_layout = _build_layout(workspace)
    return state.feature_group_layout


def select_features(
    executor: ParallelExecutor, workspace: NumbaWorkspace, feature_indices: np.ndarray
) -> None:
    feature_positions = np.full(workspace.n_features, -1)
    feature_positions[feature_indices] = np.arange(len(feature_indices))
    _update_layout(feature_positions, workspace.features, *get_feature_group_layout(workspace))
