"""Restrict the features that a node may split on, by column sampling and interaction constraints.

Sampling is nested: a tree samples from all features, a level from its tree's, and a node from its
level's. With ``feature_weights``, each of these takes the features with the lowest weighted random
keys. Under interaction constraints, a path from the root may use the features of one group, or any
single feature.
"""

import numpy as np

from gpuboost.backends.protocol import Array, HistogramBatch, TreeGroup
from gpuboost.backends.workspace import Workspace
from gpuboost.codegen.tracer import (
    I64,
    U64,
    F64Array,
    I32Array,
    NodeArray,
    TreeParamsArray,
    U8Array,
    U64Array,
    repeat_step,
)
from gpuboost.formulas.math import minimum
from gpuboost.formulas.random import compute_weighted_key, hash_counter, permute_index
from gpuboost.parameters.model_params import ModelParams

# Offsets that make the level's and the node's random streams independent of each other and of the
# tree's.
_LEVEL_SEED_OFFSET = 2
_NODE_SEED_OFFSET = 3

_MIN_RELATIVE_WEIGHT = 1e-200  # a feature of weight 0 is drawn only after all others
_POSITION_MASK = 2**32 - 1  # of a weighted key
_EXCLUDED_KEY = 2**63  # follows every weighted key


def _compute_sample_size(n_features: int, fraction: float) -> int:
    # Without the tolerance, 0.29 of 100 would round down to 28.
    return max(1, int(n_features * fraction + 1e-9))


def count_sampled_features(params: ModelParams, n_features: int) -> tuple[int, int, int]:
    """Return the number of features that a tree, a level and a node may split on."""
    n_tree_features = _compute_sample_size(n_features, params.colsample_bytree)
    n_level_features = _compute_sample_size(n_tree_features, params.colsample_bylevel)
    n_node_features = _compute_sample_size(n_level_features, params.colsample_bynode)
    return n_tree_features, n_level_features, n_node_features


def scale_feature_weights(params: ModelParams) -> np.ndarray:
    """Return ``WorkspaceConfig.feature_weights``."""
    if params.feature_weights is None:
        return np.empty(0)
    weights = np.array(params.feature_weights, np.float64)
    return np.maximum(weights / weights.max(), _MIN_RELATIVE_WEIGHT)


def _build_interaction_bitsets(groups: list[list[int]], n_features: int) -> np.ndarray:
    """Return uint64 (n_features, n_words), with a bit for each group that contains the feature."""
    n_words = (len(groups) + 63) // 64
    is_member = np.zeros((n_features, 64 * n_words), bool)
    for group_index, group in enumerate(groups):
        is_member[group, group_index] = True
    return np.packbits(is_member, axis=1).view(np.uint64)


def _scan_path(nodes: NodeArray, node: I64, depth: I64, seed: U64, feature: I64) -> tuple[U64, I64]:
    """Return a hash of ``seed`` and the path to ``node``, and 1 if it only uses ``feature``."""

    def visit_parent(
        iteration: I64, node: I64, path_hash: U64, is_only_feature: I64, feature: I64
    ) -> tuple[I64, U64, I64]:
        parent = nodes["parent"][node].astype(np.int64)
        side = (node - nodes["left"][parent].astype(np.int64)).astype(np.uint64)
        is_same_feature = nodes["feature"][parent].astype(np.int64) == feature
        path_hash = hash_counter(path_hash + side)
        return parent, path_hash, is_only_feature & is_same_feature.astype(np.int64)

    _, path_hash, is_only_feature = repeat_step(depth, visit_parent, (node, seed, 1), feature)
    return path_hash, is_only_feature


def _has_common_group(
    nodes: NodeArray,
    node: I64,
    depth: I64,
    feature: I64,
    interaction_bitsets: U64Array,
    n_words: I64,
) -> I64:
    """Return 1 if one group contains ``feature`` and every feature on the path to ``node``."""

    def intersect_with_parent(
        iteration: I64, node: I64, common_groups: U64, word_index: I64
    ) -> tuple[I64, U64]:
        parent = nodes["parent"][node].astype(np.int64)
        parent_feature = nodes["feature"][parent].astype(np.int64)
        return parent, common_groups & interaction_bitsets[parent_feature * n_words + word_index]

    def search_word(
        word_index: I64, has_group: I64, node: I64, depth: I64, feature: I64
    ) -> tuple[I64]:
        feature_groups = interaction_bitsets[feature * n_words + word_index]
        _, common_groups = repeat_step(
            depth, intersect_with_parent, (node, feature_groups), word_index
        )
        return (has_group | (common_groups != 0).astype(np.int64),)

    (has_group,) = repeat_step(n_words, search_word, (0,), node, depth, feature)
    return has_group


def _get_batch_node(batch_offsets: I32Array, batch: I64, index: I64) -> I64:
    """Return the batch's node at ``index``, or its last: a launch size is an upper bound."""
    batch_end = batch_offsets[batch + 1].astype(np.int64)
    return minimum(batch_offsets[batch].astype(np.int64) + index, batch_end - 1)


def _derive_sampling_seeds(tree_params: TreeParamsArray, tree: I64, depth: I64) -> tuple[U64, U64]:
    """Return the seed of the level, and the seed from which ``_scan_path`` derives a node's."""
    tree_seed = hash_counter(tree_params["seed"][tree])
    level_seed = hash_counter(hash_counter(tree_seed + _LEVEL_SEED_OFFSET) + depth.astype("u8"))
    return level_seed, hash_counter(tree_seed + _NODE_SEED_OFFSET)


def _write_feature_mask(
    mask_index: I64,
    nodes: NodeArray,
    batch_offsets: I32Array,
    batch: I64,
    node_offset: I64,
    sampled_features: I32Array,
    sampled_features_stride: I64,
    n_tree_features: I64,
    n_level_features: I64,
    n_node_features: I64,
    tree_params: TreeParamsArray,
    interaction_bitsets: U64Array,
    n_words: I64,
    feature_mask: U8Array,
) -> None:
    """Write one entry of ``Workspace.feature_mask``, whose first node is ``node_offset``.

    A node's sample is seeded by its path from the root, so it does not depend on the growth order.
    """
    batch_position = node_offset + mask_index // n_tree_features
    node = _get_batch_node(batch_offsets, batch, batch_position)
    # An entry beyond the batch is never read, so its loops are skipped.
    is_in_batch = node == batch_offsets[batch].astype(np.int64) + batch_position
    position = mask_index % n_tree_features
    tree = nodes["tree"][node].astype(np.int64)
    depth = np.where(is_in_batch, nodes["depth"][node].astype(np.int64), 0)
    feature = sampled_features[tree * sampled_features_stride + position].astype(np.int64)

    level_seed, root_seed = _derive_sampling_seeds(tree_params, tree, depth)
    node_seed, is_only_feature = _scan_path(nodes, node, depth, root_seed, feature)

    has_group = _has_common_group(nodes, node, depth, feature, interaction_bitsets, n_words)
    is_allowed = ((is_only_feature | has_group) != 0) | (n_words == 0)

    # A sample of n features holds those that a random permutation moves to the first n positions.
    level_position = permute_index(
        position, n_tree_features, level_seed, is_in_batch & (n_level_features < n_tree_features)
    )
    node_position = permute_index(
        minimum(level_position, n_level_features - 1),
        n_level_features,
        node_seed,
        is_in_batch & (n_node_features < n_level_features),
    )
    is_sampled = (level_position < n_level_features) & (node_position < n_node_features)
    feature_mask[mask_index] = (is_sampled & is_allowed).astype(np.uint8)


def _write_weighted_key(
    key_index: I64,
    nodes: NodeArray,
    batch_offsets: I32Array,
    batch: I64,
    node_offset: I64,
    sampled_features: I32Array,
    sampled_features_stride: I64,
    n_tree_features: I64,
    n_level_features: I64,
    tree_params: TreeParamsArray,
    feature_weights: F64Array,
    is_node_stage: I64,
    keys: U64Array,
) -> None:
    """Write a level's key for a position in ``sampled_features``, in the layout of the mask.

    With ``is_node_stage``, replace one of the sorted level keys by the node's key.
    """
    node = _get_batch_node(batch_offsets, batch, node_offset + key_index // n_tree_features)
    rank = key_index % n_tree_features
    sorted_position = (keys[key_index] & _POSITION_MASK).astype(np.int64)
    position = np.where(is_node_stage != 0, sorted_position, rank)
    tree = nodes["tree"][node].astype(np.int64)
    depth = nodes["depth"][node].astype(np.int64)
    feature = sampled_features[tree * sampled_features_stride + position].astype(np.int64)
    level_seed, root_seed = _derive_sampling_seeds(tree_params, tree, depth)
    node_seed, _ = _scan_path(nodes, node, depth * is_node_stage, root_seed, feature)
    seed = np.where(is_node_stage != 0, node_seed, level_seed)
    key = compute_weighted_key(seed, position, feature_weights[feature])
    is_excluded = (is_node_stage != 0) & (rank >= n_level_features)
    keys[key_index] = np.where(is_excluded, key | _EXCLUDED_KEY, key)


def _mask_unsampled_feature(
    key_index: I64,
    sorted_keys: U64Array,
    n_tree_features: I64,
    n_node_features: I64,
    feature_mask: U8Array,
) -> None:
    rank = key_index % n_tree_features
    mask_index = key_index - rank + (sorted_keys[key_index] & _POSITION_MASK).astype(np.int64)
    feature_mask[mask_index] = feature_mask[mask_index] & (rank < n_node_features).astype(np.uint8)


class FeatureFilter:
    """Fills a workspace's ``sampled_features`` for each tree and ``feature_mask`` for each node."""

    def __init__(self, workspace: Workspace, params: ModelParams) -> None:
        backend = workspace.backend
        n_features = workspace.n_features
        self.workspace = workspace
        self.feature_counts = count_sampled_features(params, n_features)
        self.interaction_bitsets = backend.upload_array(
            _build_interaction_bitsets(params.interaction_constraints or [], n_features)
        )
        n_tree_features, _, n_node_features = self.feature_counts
        self._weighted_keys = None
        if len(workspace.feature_weights) and n_node_features < n_tree_features:
            self._weighted_keys = backend.zeros((2 * workspace.n_slots, n_tree_features), np.uint64)
        if workspace.n_sampled_features == n_features:
            backend.select_features(workspace, np.arange(n_features, dtype=np.int32))

    def sample_tree_features(self, tree_group: TreeGroup) -> None:
        """Apply ``colsample_bytree``, unless it selects every feature."""
        if self.workspace.sampled_features_stride:
            self.workspace.backend.sample_features(self.workspace, tree_group)

    def write_feature_mask(self, histogram_batch: HistogramBatch) -> None:
        """Apply level sampling, node sampling and interaction constraints to the batch's nodes."""
        workspace = self.workspace
        if not workspace.has_feature_mask:
            return
        nodes_per_task = 2 if histogram_batch.uses_subtraction else 1
        n_nodes = histogram_batch.n_tasks * nodes_per_task
        n_tree_features, n_level_features, n_node_features = self.feature_counts
        batch_arguments = (
            workspace.nodes,
            workspace.batch_offsets,
            histogram_batch.batch,
            histogram_batch.first_task * nodes_per_task,
            workspace.sampled_features,
            workspace.sampled_features_stride,
            n_tree_features,
        )
        if self._weighted_keys is not None:  # this kernel then applies only the constraints
            n_level_features = n_node_features = n_tree_features
        workspace.backend.launch_elementwise(
            _write_feature_mask,
            n_nodes * n_tree_features,
            *batch_arguments,
            n_level_features,
            n_node_features,
            workspace.tree_params,
            self.interaction_bitsets,
            self.interaction_bitsets.shape[1],
            workspace.feature_mask,
            cost=60,
        )
        if self._weighted_keys is not None:
            self._apply_weighted_sampling(self._weighted_keys[:n_nodes], batch_arguments)

    def _apply_weighted_sampling(self, keys: Array, batch_arguments: tuple) -> None:
        """Clear the mask outside each node's sample. ``keys`` is scratch memory, a row per node."""
        workspace = self.workspace
        backend = workspace.backend
        n_tree_features, n_level_features, n_node_features = self.feature_counts
        n_keys = len(keys) * n_tree_features
        for is_node_stage in range(2 if n_node_features < n_level_features else 1):
            backend.launch_elementwise(
                _write_weighted_key,
                n_keys,
                *batch_arguments,
                n_level_features,
                workspace.tree_params,
                workspace.feature_weights,
                is_node_stage,
                keys,
                cost=30,
            )
            if is_node_stage or n_level_features < n_tree_features:
                backend.sort(keys)
        backend.launch_elementwise(
            _mask_unsampled_feature,
            n_keys,
            keys,
            n_tree_features,
            n_node_features,
            workspace.feature_mask,
        )
