"""Summaries of a model: feature importances and the table of its nodes."""

from typing import Any

import numpy as np

from gpuboost.model.model import Model

IMPORTANCE_TYPES = ("weight", "gain", "cover", "total_gain", "total_cover")


def check_importance_type(importance_type: str) -> None:
    if importance_type not in IMPORTANCE_TYPES:
        raise ValueError(
            f"importance_type must be one of {IMPORTANCE_TYPES}, not {importance_type!r}"
        )


def compute_feature_importances(model: Model, importance_type: str) -> np.ndarray:
    """Return the unnormalized importance of each feature: float64, shape (n_features,).

    "weight" is the number of splits on the feature. "gain" and "cover" are means over these
    splits, and "total_gain" and "total_cover" are sums.
    """
    check_importance_type(importance_type)
    forest = model.forest
    n_features = len(model.schema.columns)
    is_split = forest.left >= 0
    split_features = forest.feature[is_split]
    split_counts = np.bincount(split_features, minlength=n_features)
    if importance_type == "weight":
        return split_counts.astype(np.float64)
    split_statistics = getattr(forest, importance_type.removeprefix("total_"))[is_split]
    totals = np.bincount(split_features, split_statistics, minlength=n_features).astype(np.float64)
    if importance_type.startswith("total_"):
        return totals
    return totals / np.maximum(split_counts, 1)


def get_left_categories(model: Model, node_index: int) -> list | None:
    """Return the categories that go left at a node, or None for a leaf or a numeric split."""
    forest = model.forest
    column = model.schema.columns[forest.feature[node_index]]
    if forest.left[node_index] < 0 or column.is_numeric:
        return None
    if column.kind == "ordinal":
        threshold = forest.threshold[node_index]
        return [level for code, level in enumerate(column.levels) if code < threshold]
    return [column.levels[code] for code in forest.get_node_categories(node_index)]


def build_node_dataframe(model: Model) -> Any:
    """Return a pandas DataFrame with one row per node, as XGBoost's ``trees_to_dataframe`` does.

    A vector leaf has one row per output, and the splits of its tree have no "Target".
    """
    import pandas as pd

    forest = model.forest
    n_nodes = len(forest.left)
    is_leaf = forest.left < 0
    tree_indices = forest.node_tree_indices
    local_indices = np.arange(n_nodes) - forest.tree_offsets[tree_indices]
    index_pairs = zip(tree_indices, local_indices, strict=True)
    node_ids = np.array([f"{tree}-{node}" for tree, node in index_pairs], object)
    feature_names = np.array([*model.schema.display_names, "Leaf"], object)  # a leaf has feature -1

    def get_child_ids(is_right_child: Any) -> np.ndarray:
        child_indices = forest.left_child_indices + (~is_leaf & is_right_child)
        return np.where(is_leaf, np.array(None), node_ids[child_indices])

    categories = [get_left_categories(model, node_index) for node_index in range(n_nodes)]
    dataframe = pd.DataFrame(
        {
            "Tree": tree_indices,
            "Target": forest.tree_outputs[tree_indices],
            "Node": local_indices,
            "ID": node_ids,
            "Feature": feature_names[forest.feature],
            "Split": forest.threshold,
            "Yes": get_child_ids(is_right_child=False),
            "No": get_child_ids(is_right_child=True),
            "Missing": get_child_ids(is_right_child=~forest.missing_left),
            "Gain": forest.gain,
            "Cover": forest.cover,
            "Category": pd.Series(categories, dtype=object),
        }
    )
    if forest.has_vector_leaves:
        n_outputs = forest.value.shape[1]
        row_nodes = np.arange(n_nodes).repeat(np.where(is_leaf, n_outputs, 1))
        dataframe = dataframe.iloc[row_nodes].reset_index(drop=True)
        targets = dataframe.groupby(row_nodes).cumcount().astype("Int64")
        dataframe["Target"] = targets.where(is_leaf[row_nodes])
    else:
        row_nodes = np.arange(n_nodes)
    dataframe.loc[is_leaf[row_nodes], "Gain"] = forest.value[is_leaf].ravel()
    return dataframe
