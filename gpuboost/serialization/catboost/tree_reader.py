"""Conversion of CatBoost's trees. One with several outputs becomes a tree per output."""

from typing import Any, NamedTuple

import numpy as np

from gpuboost.serialization.source_trees import SourceTree
from gpuboost.serialization.validation import check_condition
from gpuboost.serialization.xgboost.json_dialect import read_json_array


class FloatFeature(NamedTuple):
    column_index: int
    is_missing_left: bool


class _Nodes(NamedTuple):
    """A tree in breadth-first order: the children of split k are nodes 2k + 1 and 2k + 2."""

    is_split: np.ndarray  # (n_nodes,)
    splits: list[dict[str, Any]]  # the file's objects, which several nodes can share
    split_indices: np.ndarray  # (n_splits,), into `splits`
    leaf_values: np.ndarray  # (n_leaves, n_outputs)
    leaf_weights: np.ndarray  # (n_leaves,)


def _read_oblivious_nodes(tree: dict[str, Any], n_outputs: int) -> _Nodes:
    """All nodes of a level have one split. The last split of the file is the root's."""
    splits = (tree.get("splits") or [])[::-1]
    n_leaves = 1 << len(splits)
    values = read_json_array(tree["leaf_values"], np.float64, "leaf_values")
    check_condition(
        len(values) == n_leaves * n_outputs,
        f"a tree of depth {len(splits)} has {len(values)} leaf_values for {n_outputs} outputs",
    )
    weights = read_json_array(tree.get("leaf_weights") or [1] * n_leaves, float, "leaf_weights")
    check_condition(len(weights) == n_leaves, "leaf_weights does not have one value per leaf")
    depths = np.arange(len(splits))
    is_split = np.arange(2 * n_leaves - 1) < n_leaves - 1
    split_indices = depths.repeat(1 << depths)
    return _Nodes(is_split, splits, split_indices, values.reshape(n_leaves, n_outputs), weights)


def _read_nested_nodes(root: dict[str, Any], n_outputs: int) -> _Nodes:
    nodes = [root]
    for node in nodes:  # the list is the queue of a breadth-first traversal
        if "split" in node:
            nodes += [node["left"], node["right"]]
    splits = [node["split"] for node in nodes if "split" in node]
    leaves = [node for node in nodes if "split" not in node]
    values = np.array([leaf["value"] for leaf in leaves]).reshape(len(leaves), -1)
    check_condition(values.shape[1] == n_outputs, f"a leaf does not have {n_outputs} values")
    return _Nodes(
        np.array(["split" in node for node in nodes]),
        splits,
        np.arange(len(splits)),
        read_json_array(values.ravel(), np.float64, "value").reshape(values.shape),
        read_json_array([leaf.get("weight", 1) for leaf in leaves], np.float64, "weight"),
    )


def _scatter(mask: np.ndarray, values: np.ndarray, fill_value: int = 0) -> np.ndarray:
    """Return an array with ``values`` where ``mask`` is true."""
    result = np.full(len(mask), fill_value, values.dtype)
    result[mask] = values
    return result


def read_trees(
    tree: dict[str, Any], features: dict[int, FloatFeature], n_outputs: int, scale: float
) -> list[SourceTree]:
    """Convert an oblivious or a nested tree. ``features`` is keyed by ``float_feature_index``."""
    read_nodes = _read_oblivious_nodes if "leaf_values" in tree else _read_nested_nodes
    nodes = read_nodes(tree, n_outputs)
    for split in nodes.splits:
        if split["split_type"] != "FloatFeature":
            raise ValueError(f"it has a split of the unsupported type {split['split_type']!r}")
        if split["float_feature_index"] not in features:
            raise ValueError("a feature index is out of range")
    split_features = [features[split["float_feature_index"]] for split in nodes.splits]
    columns, missing_left = np.array(split_features, np.int64).reshape(-1, 2)[nodes.split_indices].T
    borders = read_json_array([split["border"] for split in nodes.splits], np.float32, "border")
    thresholds = np.nextafter(borders, np.float32(np.inf))  # a row goes left if x <= border

    is_split = nodes.is_split
    left = _scatter(is_split, 2 * np.arange(len(columns)) + 1, -1)
    node_arrays: dict[str, Any] = {
        "feature": _scatter(is_split, columns),
        "threshold": _scatter(is_split, thresholds[nodes.split_indices]),
        "missing_left": _scatter(is_split, missing_left),
        "gain": np.zeros(len(is_split)),
        "cover": _scatter(~is_split, nodes.leaf_weights),
    }
    return [
        SourceTree(output, left, left + 1, value=_scatter(~is_split, values), **node_arrays)
        for output, values in enumerate(scale * nodes.leaf_values.T)
    ]
