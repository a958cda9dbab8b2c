"""Conversion of XGBoost's trees to a ``Forest``.

XGBoost sends a split's category set right and gpuboost sends it left, so the children of every
categorical split are swapped.
"""

from typing import Any, NamedTuple

import numpy as np

from gpuboost.data.schema import MAX_LEVELS
from gpuboost.model.forest import Forest
from gpuboost.serialization.node_order import BreadthFirstOrder, fill_internal_nodes
from gpuboost.serialization.validation import check_condition
from gpuboost.serialization.xgboost.json_dialect import read_json_array
from gpuboost.utils.arrays import compute_segment_offsets, concatenate_ranges

# The node arrays of a tree under XGBoost's keys, plus "n_categories" and "categories" as in
# `Forest`. "leaf_values" is (n_nodes,), or (n_nodes, n_outputs) with vector leaves.
TreeArrays = dict[str, np.ndarray]

_REQUIRED_NODE_FIELDS = {
    "left_children": np.int64,
    "right_children": np.int64,
    "split_indices": np.int64,
    "split_conditions": np.float32,
    "default_left": np.bool_,
}
_OPTIONAL_NODE_FIELDS = {
    "split_type": np.bool_,
    "loss_changes": np.float32,
    "sum_hessian": np.float32,
}
_MAX_COPIED_CATEGORIES = 2**24  # over all the scalar copies of one tree with vector leaves


class _OrderedTree(NamedTuple):
    """A tree and its position in the model. ``output_index`` is 0 with vector leaves."""

    round_index: int
    output_index: int
    source_index: int  # the index of the tree in the file
    arrays: TreeArrays


def _read_category_sets(tree: dict[str, Any], n_nodes: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the size of each node's category set, and the concatenated sets."""
    n_categories = np.zeros(n_nodes, np.int64)
    if len(tree.get("categories_nodes", ())) == 0:
        return n_categories, np.zeros(0, np.int64)
    codes, node_indices, offsets, set_sizes = (
        read_json_array(tree[key], np.int64, key)
        for key in ("categories", "categories_nodes", "categories_segments", "categories_sizes")
    )
    check_condition(
        len(node_indices) == len(set_sizes)
        and (np.diff([-1, *node_indices, n_nodes]) > 0).all()
        and ((set_sizes >= 0) & (set_sizes <= len(codes))).all()
        and np.array_equal(compute_segment_offsets(set_sizes), [*offsets, len(codes)]),
        "the category arrays of a tree are inconsistent",
    )
    check_condition(
        (codes >= 0) & (codes < MAX_LEVELS), f"a category code is not in [0, {MAX_LEVELS})"
    )
    n_categories[node_indices] = set_sizes
    return n_categories, codes


def _read_tree_arrays(tree: dict[str, Any]) -> TreeArrays:
    """Read one tree of the file. An optional array that is absent is filled with zeros."""
    arrays = {
        key: read_json_array(tree[key], dtype, key) for key, dtype in _REQUIRED_NODE_FIELDS.items()
    }
    n_nodes = len(arrays["left_children"])
    for key, dtype in _OPTIONAL_NODE_FIELDS.items():
        if key in tree:
            arrays[key] = read_json_array(tree[key], dtype, key)
        else:
            arrays[key] = np.zeros(n_nodes, dtype)
    lengths = {int(tree["tree_param"]["num_nodes"]), *map(len, arrays.values())}
    check_condition(
        n_nodes > 0 and len(lengths) == 1,
        "a node array of a tree is empty, or its length differs from num_nodes",
    )
    arrays["n_categories"], arrays["categories"] = _read_category_sets(tree, n_nodes)
    return arrays


def _read_leaf_vectors(tree: dict[str, Any], arrays: TreeArrays, n_outputs: int) -> np.ndarray:
    """Return (n_nodes, n_outputs) values of a tree with vector leaves, valid in its leaves."""
    is_leaf = arrays["left_children"] < 0
    n_nodes = len(is_leaf)
    if "leaf_weights" in tree:  # one row per leaf, indexed by the leaf's "right_children"
        key = "leaf_weights"
        weight_rows = np.where(is_leaf, arrays["right_children"], 0)
    else:  # one row per node
        key = "base_weights"
        weight_rows = np.arange(n_nodes)
    weights = read_json_array(tree[key], np.float32, key)
    check_condition(len(weights) >= n_outputs * n_nodes / 2, f"{key} is too short")
    weights = weights.reshape(-1, n_outputs)
    check_condition(
        (weight_rows >= 0) & (weight_rows < len(weights)), f"an index into {key} is out of range"
    )
    return weights[weight_rows]


def _expand_vector_leaves(arrays: TreeArrays, n_outputs: int) -> list[TreeArrays]:
    """Convert a tree with vector leaves to one tree per output.

    Its gains and covers are sums over the outputs, so each copy gets an equal fraction of them.
    """
    check_condition(
        len(arrays["categories"]) * n_outputs <= _MAX_COPIED_CATEGORIES,
        f"a tree has more than {_MAX_COPIED_CATEGORIES} categories over all its outputs",
    )
    shared_arrays = {
        **arrays,
        "loss_changes": arrays["loss_changes"] / n_outputs,
        "sum_hessian": arrays["sum_hessian"] / n_outputs,
    }
    return [{**shared_arrays, "leaf_values": values} for values in arrays["leaf_values"].T]


def _get_leaf_size(tree: dict[str, Any]) -> int:
    return int(tree["tree_param"]["size_leaf_vector"])


def _read_ordered_trees(
    gbtree_model: dict[str, Any], n_outputs: int, n_parallel_trees: int
) -> list[_OrderedTree]:
    """Return all trees in gpuboost's order: by round, then by output, then as in the file.

    Vector leaves are preserved if all trees have them.
    """
    output_indices = read_json_array(gbtree_model["tree_info"], np.int64, "tree_info").tolist()
    source_trees = gbtree_model["trees"]
    n_declared_trees = int(gbtree_model["gbtree_model_param"]["num_trees"])
    check_condition(
        len(source_trees) == len(output_indices) == n_declared_trees,
        f"num_trees={n_declared_trees} differs from the length of trees or tree_info",
    )
    has_only_vector_leaves = all(_get_leaf_size(tree) > 1 for tree in source_trees)
    trees: list[_OrderedTree] = []
    for source_index, source_tree in enumerate(source_trees):
        output_index = output_indices[source_index]
        arrays = _read_tree_arrays(source_tree)
        leaf_size = _get_leaf_size(source_tree)
        round_index = len(trees) // (n_outputs * n_parallel_trees)
        check_condition(
            0 <= output_index < n_outputs and leaf_size in (0, 1, n_outputs),
            "a tree has an invalid output index or size_leaf_vector",
        )
        if leaf_size <= 1:
            arrays["leaf_values"] = arrays["split_conditions"]
            trees.append(_OrderedTree(round_index, output_index, source_index, arrays))
            continue
        arrays["leaf_values"] = _read_leaf_vectors(source_tree, arrays, n_outputs)
        copies = [arrays] if has_only_vector_leaves else _expand_vector_leaves(arrays, n_outputs)
        for copy_index, copy in enumerate(copies):
            trees.append(_OrderedTree(round_index, copy_index, source_index, copy))
    return sorted(trees, key=lambda tree: (tree.round_index, tree.output_index, tree.source_index))


def _build_forest(
    arrays: TreeArrays,
    node_order: BreadthFirstOrder,
    tree_outputs: np.ndarray,
    value: np.ndarray,
    cover: np.ndarray,
) -> Forest:
    """Gather the reachable nodes in ``node_order``. All node arrays are in the file's order."""
    source_indices = node_order.source_indices
    is_split = arrays["left_children"][source_indices] != -1
    is_categorical_split = is_split & arrays["split_type"][source_indices]
    feature = arrays["split_indices"][source_indices]
    check_condition(
        ~is_split | ((feature >= 0) & (feature < 2**31)), "a feature index is out of range"
    )
    is_numeric_split = is_split & ~is_categorical_split
    split_conditions = arrays["split_conditions"][source_indices].astype(float)
    check_condition(~np.isnan(split_conditions[is_numeric_split]), "a threshold is NaN")

    n_categories = np.where(is_categorical_split, arrays["n_categories"][source_indices], 0)
    category_offsets = compute_segment_offsets(arrays["n_categories"])[source_indices]
    codes = arrays["categories"][concatenate_ranges(category_offsets, n_categories)]
    category_nodes = np.arange(len(source_indices)).repeat(n_categories)
    return Forest(
        tree_sizes=node_order.tree_sizes,
        tree_outputs=tree_outputs,
        left=node_order.left_children,
        feature=np.where(is_split, feature, -1).astype(np.int32),
        threshold=np.where(is_numeric_split, split_conditions, np.nan),
        missing_left=is_split & (arrays["default_left"][source_indices] != is_categorical_split),
        value=value[source_indices],
        gain=np.where(is_split, arrays["loss_changes"][source_indices], 0).astype(float),
        cover=cover[source_indices],
        n_categories=n_categories.astype(np.int32),
        categories=codes[np.lexsort([codes, category_nodes])].astype(np.int32),
    )


def read_xgboost_forest(
    gbtree_model: dict[str, Any], dropout_weights: Any, n_outputs: int, n_parallel_trees: int
) -> Forest:
    """Convert the object ``gradient_booster.model`` to a forest.

    ``dropout_weights`` is None, or DART's weight of each tree, which scales its leaf values.
    """
    trees = _read_ordered_trees(gbtree_model, n_outputs, n_parallel_trees)
    if not trees:
        return Forest.concatenate([])
    arrays = {key: np.concatenate([tree.arrays[key] for tree in trees]) for key in trees[0].arrays}
    tree_sizes = np.array([len(tree.arrays["left_children"]) for tree in trees])
    root_indices = compute_segment_offsets(tree_sizes)[:-1].repeat(tree_sizes)

    is_split = arrays["left_children"] != -1
    children = np.stack([arrays["left_children"], arrays["right_children"]])
    check_condition(
        (children[:, is_split] >= 0) & (children[:, is_split] < len(is_split)),
        "a child index is out of range",
    )
    is_categorical_split = is_split & arrays["split_type"]
    children = np.where(is_categorical_split, children[::-1], children)
    left, right = np.where(is_split, children + root_indices, -1)
    node_order = BreadthFirstOrder(tree_sizes, left, right)

    value = arrays["leaf_values"].astype(float)
    if dropout_weights is not None:
        weights = read_json_array(dropout_weights, np.float32, "weight_drop")
        check_condition(
            len(weights) == len(gbtree_model["trees"]),
            "weight_drop does not have one weight per tree",
        )
        node_weights = weights[[tree.source_index for tree in trees]].repeat(tree_sizes)
        value *= node_weights[:, None] if value.ndim == 2 else node_weights
    cover = arrays["sum_hessian"].astype(float)
    cover[~is_split & (cover[root_indices] == 0)] = 1  # the leaves of a tree without covers
    fill_internal_nodes(node_order, left, right, value, cover)

    tree_outputs = np.array([tree.output_index for tree in trees], np.int32)
    return _build_forest(arrays, node_order, tree_outputs, value, cover)
