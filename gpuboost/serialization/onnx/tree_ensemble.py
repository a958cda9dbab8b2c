"""Conversion of a forest to ONNX's ``TreeEnsemble``, which indexes splits and leaves separately."""

from dataclasses import replace
from typing import Any

import numpy as np

from gpuboost.model.forest import NODE_FIELDS, Forest
from gpuboost.serialization.node_order import compute_preorder_indices
from gpuboost.serialization.onnx.graph_builder import ONNX_ML_DOMAIN, OnnxGraphBuilder
from gpuboost.serialization.onnx.inputs import FIRST_CATEGORY_CODE, MISSING_CATEGORY_CODE
from gpuboost.utils.arrays import compute_segment_offsets, concatenate_ranges

# Values of the attribute `nodes_modes`.
_BRANCH_LT = 1
_BRANCH_MEMBER = 6
# onnxruntime 1.21 to 1.23 treat a root as a leaf if its children have equal IDs, even if one is a
# leaf ID and the other a split ID. The split below root r has the ID r + 1, and at least r leaves
# precede its tree, so two unused leaves make every leaf ID of the tree larger.
_UNUSED_LEAF_COUNT = 2


def _make_zero_leaf_forest() -> Forest:
    """Return a forest whose only node is a leaf of value 0."""
    node_arrays: dict[str, np.ndarray] = {
        name: np.zeros(1, dtype) for name, dtype in NODE_FIELDS.items()
    }
    node_arrays["left"][0] = -1
    return Forest(
        tree_sizes=np.ones(1, np.int32),
        tree_outputs=np.zeros(1, np.int32),
        categories=np.zeros(0, np.int32),
        **node_arrays,
    )


def _split_single_leaves(forest: Forest) -> Forest:
    """Replace each tree of one leaf by a split on an empty set, above two copies of that leaf.

    A root must be a split, and ``onnx.reference`` misreads one with the same leaf on both branches.
    """
    is_single_leaf = forest.tree_sizes == 1
    copy_counts = np.where(is_single_leaf, 3, 1).astype(np.int32)
    node_indices = np.arange(len(forest.left)).repeat(copy_counts[forest.node_tree_indices])
    forest = replace(forest.copy_nodes(node_indices), tree_sizes=forest.tree_sizes * copy_counts)
    new_splits = forest.tree_offsets[:-1][is_single_leaf]
    forest.left[new_splits] = 1
    forest.threshold[new_splits] = np.nan
    return forest


def _build_membership_values(forest: Forest, has_missing_code: np.ndarray) -> np.ndarray:
    """Return the non-empty category sets in node order, each terminated by NaN.

    ``has_missing_code``, of shape (n_nodes,), marks the sets that include the missing category.
    """
    n_missing_codes = has_missing_code.astype(np.int32)
    set_sizes = forest.n_categories + n_missing_codes
    offsets = compute_segment_offsets(np.where(set_sizes > 0, set_sizes + 1, 0))
    values = np.full(offsets[-1], np.nan)
    values[offsets[:-1][has_missing_code]] = MISSING_CATEGORY_CODE
    category_indices = concatenate_ranges(offsets[:-1] + n_missing_codes, forest.n_categories)
    values[category_indices] = forest.categories + FIRST_CATEGORY_CODE
    return values


def add_tree_ensemble(
    graph: OnnxGraphBuilder, forest: Forest, matrix: str, matrix_features: list[int], n_outputs: int
) -> str:
    """Add the node that sums the leaf values. Its output has shape (n_rows, n_outputs).

    ``matrix_features`` is the feature index of each column of the tensor ``matrix``.
    """
    # The operator requires at least one tree. onnxruntime 1.21 also requires a numeric split, which
    # this tree becomes: without one, it misreads a forest with category codes above 64.
    forest = _split_single_leaves(Forest.concatenate([forest, _make_zero_leaf_forest()]))
    # onnxruntime reads `membership_values` in node order, and `onnx.reference` depth first.
    preorder_indices = compute_preorder_indices(forest)
    source_indices = np.argsort(preorder_indices)
    source_left_children = forest.left_child_indices[
        source_indices[forest.left[source_indices] >= 0]
    ]
    left_children = preorder_indices[source_left_children]
    right_children = preorder_indices[source_left_children + 1]
    forest = forest.copy_nodes(source_indices)

    is_leaf = forest.left < 0
    split_nodes = np.flatnonzero(~is_leaf)
    node_ids = np.where(is_leaf, np.cumsum(is_leaf) + _UNUSED_LEAF_COUNT, np.cumsum(~is_leaf)) - 1
    leaf_outputs = forest.tree_outputs[forest.node_tree_indices[is_leaf]]

    is_categorical_split = ~is_leaf & np.isnan(forest.threshold)
    has_missing_code = is_categorical_split & forest.missing_left
    has_category_set = (has_missing_code | (forest.n_categories > 0))[split_nodes]
    optional_attributes: dict[str, Any] = {}
    if has_category_set.any():
        membership_values = _build_membership_values(forest, has_missing_code)
        optional_attributes["membership_values"] = membership_values
    # A split with an empty set is written as `code < 0`, which is false for every code.
    thresholds = np.where(is_categorical_split, 0.0, forest.threshold)
    is_nan_left = forest.missing_left & ~is_categorical_split

    feature_to_column = np.zeros(max(matrix_features) + 1, np.int64)
    feature_to_column[matrix_features] = np.arange(len(matrix_features))
    return graph.add_node(
        "TreeEnsemble",
        matrix,
        domain=ONNX_ML_DOMAIN,
        n_targets=n_outputs,
        tree_roots=node_ids[forest.tree_offsets[:-1]].tolist(),
        nodes_featureids=feature_to_column[forest.feature[split_nodes]].tolist(),
        nodes_modes=np.where(has_category_set, _BRANCH_MEMBER, _BRANCH_LT).astype(np.uint8),
        nodes_splits=thresholds[split_nodes],
        nodes_missing_value_tracks_true=is_nan_left[split_nodes].astype(int).tolist(),
        nodes_truenodeids=node_ids[left_children].tolist(),
        nodes_trueleafs=is_leaf[left_children].astype(int).tolist(),
        nodes_falsenodeids=node_ids[right_children].tolist(),
        nodes_falseleafs=is_leaf[right_children].astype(int).tolist(),
        leaf_targetids=np.pad(leaf_outputs, (_UNUSED_LEAF_COUNT, 0)).tolist(),
        leaf_weights=np.pad(forest.value[is_leaf], (_UNUSED_LEAF_COUNT, 0)),
        **optional_attributes,
    )
