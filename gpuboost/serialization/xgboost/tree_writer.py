"""Conversion of a ``Forest`` to XGBoost's trees: float32, with category sets going right."""

from itertools import pairwise
from typing import Any

import numpy as np

from gpuboost.data.schema import Schema
from gpuboost.model.forest import Forest
from gpuboost.serialization.node_order import BreadthFirstOrder
from gpuboost.utils.arrays import compute_segment_offsets, concatenate_ranges

_NO_PARENT = 2**31 - 1
_FLOAT32_MAX = np.finfo(np.float32).max


def _complement_sets(
    set_sizes: np.ndarray, level_indices: np.ndarray, n_levels: np.ndarray, is_selected: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return ``(set_sizes, level_indices)`` with the set of each selected node complemented."""
    candidate_counts = np.where(is_selected, n_levels, set_sizes)
    candidates = concatenate_ranges(np.zeros_like(candidate_counts), candidate_counts)
    is_old_selected = is_selected.repeat(set_sizes)
    candidates[~is_selected.repeat(candidate_counts)] = level_indices[~is_old_selected]
    old_offsets = compute_segment_offsets(candidate_counts)[:-1].repeat(set_sizes)
    new_indices = np.delete(candidates, (old_offsets + level_indices)[is_old_selected])
    return np.where(is_selected, n_levels - set_sizes, set_sizes), new_indices


def _build_category_sets(
    forest: Forest, schema: Schema, column_codes: list[np.ndarray]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return XGBoost's category sets as ``(is_swapped, set_sizes, codes)``.

    ``is_swapped`` marks the nodes whose set goes left in ``forest``, so that their children must be
    swapped. It and ``set_sizes`` have shape (n_nodes,). ``codes`` is the sets in node order.

    XGBoost sends a code outside the set left, so the set is the levels that do not go with the
    missing values. An unknown code or the sentinel is then routed as a missing value. XGBoost has
    no empty sets, so a node that sends all levels with the missing values gets all levels.
    """
    level_counts = np.array([len(codes) for codes in column_codes])
    n_levels = np.where(forest.left < 0, 0, level_counts[forest.feature])
    n_levels_below = np.clip(np.ceil(np.nan_to_num(forest.threshold)), 0, n_levels).astype(np.int64)
    is_ordinal = (schema.column_kinds == "ordinal")[forest.feature]
    n_left_levels = np.where(is_ordinal, n_levels_below, forest.n_categories)
    left_levels = concatenate_ranges(np.zeros_like(n_left_levels), n_left_levels)
    left_levels[(forest.n_categories > 0).repeat(n_left_levels)] = forest.categories
    # An imported model keeps XGBoost's own sets, whose complements can have 65,535 codes.
    should_preserve_left_sets = schema.is_implicit_missing and schema.missing is None
    is_complemented = (n_left_levels == 0) | (
        forest.missing_left & (n_left_levels < n_levels) & (not should_preserve_left_sets)
    )
    set_sizes, level_indices = _complement_sets(
        n_left_levels, left_levels, n_levels, is_complemented
    )
    is_swapped = ~is_complemented
    column_offsets = compute_segment_offsets(level_counts)[forest.feature].repeat(set_sizes)
    return is_swapped, set_sizes, np.concatenate(column_codes)[column_offsets + level_indices]


def _reorder_category_sets(
    set_sizes: np.ndarray, codes: np.ndarray, source_indices: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return ``(set_sizes, codes)`` in the node order ``source_indices``, with each set sorted."""
    source_offsets = compute_segment_offsets(set_sizes)[source_indices]
    set_sizes = set_sizes[source_indices]
    codes = codes[concatenate_ranges(source_offsets, set_sizes)]
    category_nodes = np.arange(len(set_sizes)).repeat(set_sizes)
    return set_sizes, codes[np.lexsort([codes, category_nodes])]


def _build_vector_leaf_fields(tree: dict[str, Any]) -> dict[str, Any]:
    """Return the fields that differ with vector leaves. "base_weights" is (n_nodes, n_outputs).

    XGBoost 3.1 reads a leaf from "base_weights". Later releases read "leaf_weights", at the index
    that the leaf has in "right_children".
    """
    values = tree["base_weights"]
    is_leaf = tree["left_children"] < 0
    right_children = tree["right_children"].copy()
    right_children[is_leaf] = np.arange(is_leaf.sum())
    return {
        "tree_param": {**tree["tree_param"], "size_leaf_vector": str(values.shape[1])},
        "right_children": right_children,
        "parents": np.append(-1, tree["parents"][1:]).astype(np.int32),
        "base_weights": values.ravel(),
        "leaf_weights": values[is_leaf].ravel(),
    }


def write_xgboost_trees(
    forest: Forest,
    schema: Schema,
    column_codes: list[np.ndarray],
    node_values: np.ndarray,
    default_left: np.ndarray,
) -> list[dict[str, Any]]:
    """Return the list ``gradient_booster.model.trees``.

    ``column_codes`` has XGBoost's code for each level of each column. ``node_values`` and
    ``default_left`` are written instead of ``forest.value`` and ``forest.missing_left``.
    """
    is_swapped, set_sizes, codes = _build_category_sets(forest, schema, column_codes)
    is_split = forest.left >= 0
    first_children = forest.left_child_indices
    left = np.where(is_swapped, first_children + 1, first_children)
    right = np.where(is_swapped, first_children, first_children + 1)
    node_order = BreadthFirstOrder(forest.tree_sizes, np.where(is_split, left, -1), right)

    has_category_set = set_sizes > 0
    thresholds = np.where(has_category_set, 0, forest.threshold)
    leaf_conditions = 0.0 if forest.has_vector_leaves else node_values
    node_arrays = {
        "split_indices": np.maximum(forest.feature, 0).astype(np.int32),
        "split_conditions": np.where(is_split, thresholds, leaf_conditions).astype(np.float32),
        "split_type": has_category_set.astype(np.uint8),
        "default_left": (default_left != is_swapped).astype(np.uint8),
        "base_weights": node_values.astype(np.float32),
        "loss_changes": np.clip(forest.gain, -_FLOAT32_MAX, _FLOAT32_MAX).astype(np.float32),
        "sum_hessian": np.clip(forest.cover, -_FLOAT32_MAX, _FLOAT32_MAX).astype(np.float32),
    }
    node_arrays = {key: array[node_order.source_indices] for key, array in node_arrays.items()}
    set_sizes, codes = _reorder_category_sets(set_sizes, codes, node_order.source_indices)
    set_offsets = compute_segment_offsets(set_sizes)

    trees = []
    for tree_index, (begin, end) in enumerate(pairwise(forest.tree_offsets.tolist())):
        left_children = node_order.left_children[begin:end]
        # In breadth-first order, nodes 2k + 1 and 2k + 2 are the children of the k-th split.
        parents = np.append(_NO_PARENT, np.flatnonzero(left_children >= 0).repeat(2))
        categorical_nodes = np.flatnonzero(set_sizes[begin:end])
        trees.append(
            {
                "id": tree_index,
                "tree_param": {
                    "num_deleted": "0",
                    "num_feature": str(len(column_codes)),
                    "num_nodes": str(end - begin),
                    "size_leaf_vector": "1",
                },
                "left_children": left_children,
                "right_children": np.where(left_children >= 0, left_children + 1, left_children),
                "parents": parents.astype(np.int32),
                **{key: array[begin:end] for key, array in node_arrays.items()},
                "categories": codes[set_offsets[begin] : set_offsets[end]].astype(np.int32),
                "categories_nodes": categorical_nodes.astype(np.int32),
                "categories_segments": set_offsets[begin + categorical_nodes] - set_offsets[begin],
                "categories_sizes": set_sizes[begin + categorical_nodes].astype(np.int64),
            }
        )
    if forest.has_vector_leaves:
        return [tree | _build_vector_leaf_fields(tree) for tree in trees]
    return trees
