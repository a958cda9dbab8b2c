"""Rewriting of a forest for XGBoost, in which only NaN and implicit sparse entries are missing."""

from dataclasses import replace

import numpy as np

from gpuboost.model.forest import Forest
from gpuboost.model.input_attributes import SPARSE_INPUT_ATTRIBUTE, SPARSE_WITH_MISSING
from gpuboost.model.model import Model
from gpuboost.serialization.errors import make_column_export_error

_MAX_ADDED_NODES = 2**22


def _compute_zero_directions(model: Model) -> np.ndarray:
    """Return whether each node sends the input value 0 left. Shape (n_nodes,)."""
    forest = model.forest
    # A column's encoding of 0 is NaN if 0 is not one of its categories.
    encoded_zeros = np.array(
        [
            0.0 if column.is_numeric else column.level_to_code.get(0, np.nan)
            for column in model.schema.columns
        ]
    )[forest.feature]
    is_left = encoded_zeros < forest.threshold
    category_nodes = np.arange(len(is_left)).repeat(forest.n_categories)
    is_left[category_nodes[forest.categories == encoded_zeros[category_nodes]]] = True
    return np.where(np.isnan(encoded_zeros), forest.missing_left, is_left)


def compute_default_directions(model: Model, format: str) -> np.ndarray:
    """Return whether each node must send XGBoost's missing values left. Shape (n_nodes,).

    If ``model`` was trained on a sparse matrix, those are its implicit entries, which are 0.
    """
    forest = model.forest
    sparse_input = model.attributes.get(SPARSE_INPUT_ATTRIBUTE)
    if sparse_input is None:
        return forest.missing_left
    is_zero_left = _compute_zero_directions(model)
    is_conflict = is_zero_left != forest.missing_left
    if sparse_input == SPARSE_WITH_MISSING and is_conflict.any():
        reason = (
            "has a split that separates 0 from missing values. The model was trained on a sparse "
            "matrix with both, and XGBoost treats implicit entries as missing values. Train with "
            'missing=0, use format="onnx", or, to export for dense input, call '
            f"set_attr({SPARSE_INPUT_ATTRIBUTE}=None) on the Booster"
        )
        feature_index = forest.feature[is_conflict.argmax()]
        raise make_column_export_error(model.schema, feature_index, format, reason)
    return is_zero_left


def _build_sentinel_graph(
    forest: Forest, parents: np.ndarray, sentinel: np.float32
) -> tuple[Forest, np.ndarray]:
    """Return the nodes of a graph in which ``parents`` route ``sentinel`` as a missing value.

    The second result is the children of each node, of shape (n_graph_nodes, 2). The child that the
    threshold selects for ``sentinel`` is replaced by the splits ``x < sentinel`` and
    ``x < upper_bound``, which lead to the two original children.
    """
    n_nodes = len(forest.left)
    n_parents = len(parents)
    lower_splits = n_nodes + np.arange(n_parents)
    upper_splits = lower_splits + n_parents
    with np.errstate(over="ignore"):
        # A subnormal bound would be 0 on a processor that flushes subnormal numbers.
        upper_bound = np.nextafter(sentinel, np.inf) if sentinel else np.finfo(np.float32).tiny

    children = forest.left_child_indices[:, None] + np.arange(2)
    sentinel_sides = np.where(forest.missing_left[parents], 0, 1)
    sentinel_children = children[parents, sentinel_sides]
    other_children = children[parents, 1 - sentinel_sides]
    children[parents, 1 - sentinel_sides] = lower_splits
    above_children = sentinel_children if sentinel == np.inf else other_children
    children = np.r_[
        children, np.c_[other_children, upper_splits], np.c_[sentinel_children, above_children]
    ]

    nodes = forest.copy_nodes(np.r_[np.arange(n_nodes), parents, parents])
    nodes.threshold[lower_splits] = sentinel
    nodes.threshold[upper_splits] = upper_bound
    nodes.gain[n_nodes:] = 0
    # Each original child has two parents, and contributes half of its cover to each.
    nodes.cover[upper_splits] = forest.cover[parents] / 2
    nodes.cover[lower_splits] = (forest.cover[parents] + forest.cover[other_children]) / 2
    return nodes, children


def _expand_graph(nodes: Forest, children: np.ndarray, roots: np.ndarray) -> Forest | None:
    """Convert a graph to trees by copying shared nodes, or return None if there are too many.

    The copies of a node divide its gain and cover, which preserves SHAP values and total gains.
    """
    is_split = nodes.left >= 0
    parent_counts = np.bincount(children[is_split].ravel(), minlength=len(is_split))
    level = roots, np.arange(len(roots)), np.ones(len(roots))
    levels = []
    n_copies = 0
    while len(level[0]):
        levels.append(level)
        n_copies += len(level[0])
        if n_copies > len(is_split) + _MAX_ADDED_NODES:
            return None
        parents, tree_indices, fractions = (array[is_split[level[0]]] for array in level)
        child_nodes = children[parents].ravel()
        child_fractions = fractions.repeat(2) / parent_counts[child_nodes]
        level = child_nodes, tree_indices.repeat(2), child_fractions

    source_indices, tree_indices, fractions = map(np.concatenate, zip(*levels, strict=True))
    order = np.argsort(tree_indices, kind="stable")
    tree_sizes = np.bincount(tree_indices).astype(np.int32)
    forest = replace(nodes.copy_nodes(source_indices[order]), tree_sizes=tree_sizes)
    # In breadth-first order, nodes 2k + 1 and 2k + 2 of a tree are the children of its split k.
    is_split = forest.left >= 0
    split_indices: np.ndarray = np.cumsum(is_split) - is_split
    split_indices -= split_indices[forest.tree_offsets[forest.node_tree_indices]]
    return replace(
        forest,
        left=np.where(is_split, 2 * split_indices + 1, -1).astype(np.int32),
        gain=forest.gain * fractions[order],
        cover=forest.cover * fractions[order],
    )


def add_sentinel_splits(model: Model, format: str) -> Forest:
    """Return a forest that predicts like ``model`` if the sentinel is an ordinary number."""
    forest = model.forest
    if model.schema.missing is None:
        return forest
    with np.errstate(over="ignore"):
        sentinel = np.float32(model.schema.missing)
    is_float = np.array([column.is_float for column in model.schema.columns])
    is_sentinel_left = sentinel < forest.threshold.astype(np.float32)
    parents = np.flatnonzero(
        (forest.left >= 0) & is_float[forest.feature] & (is_sentinel_left != forest.missing_left)
    )
    if not len(parents):
        return forest

    nodes, children = _build_sentinel_graph(forest, parents, sentinel)
    expanded_forest = _expand_graph(nodes, children, forest.tree_offsets[:-1])
    if expanded_forest is None:
        raise ValueError(
            f"Cannot export to {format}: the format does not store missing={model.schema.missing}, "
            f"and splits that test for it would add more than {_MAX_ADDED_NODES} nodes. Replace "
            'that value with NaN and train without missing, lower max_depth, or use format="onnx"'
        )
    return expanded_forest
