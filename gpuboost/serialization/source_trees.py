"""Assembly of a ``Forest`` from the trees of a LightGBM or a CatBoost file."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from gpuboost.model.forest import Forest
from gpuboost.serialization.node_order import BreadthFirstOrder, fill_internal_nodes
from gpuboost.utils.arrays import compute_segment_offsets


@dataclass(frozen=True)
class SourceTree:
    """A tree that adds to one output. Its root is node 0, and the other nodes have any order.

    The arrays have shape (n_nodes,) and the meanings of ``Forest``. Only a leaf needs a value and a
    cover, and only a split needs a feature, a threshold, a missing direction and a gain.
    """

    output: int
    left: np.ndarray  # -1 in a leaf
    right: np.ndarray
    feature: np.ndarray
    threshold: np.ndarray
    missing_left: np.ndarray
    value: np.ndarray
    gain: np.ndarray
    cover: np.ndarray
    category_sets: dict[int, np.ndarray] = field(default_factory=dict)  # by node index


def build_forest(trees: Sequence[SourceTree]) -> Forest:
    """Return ``trees`` in breadth-first order. Raises ``ValueError`` if one is not a tree."""
    if not trees:
        return Forest.concatenate([])

    def concatenate_field(name: str) -> np.ndarray:
        return np.concatenate([getattr(tree, name) for tree in trees])

    tree_sizes = np.array([len(tree.left) for tree in trees])
    tree_offsets = compute_segment_offsets(tree_sizes)
    root_indices = tree_offsets[:-1].repeat(tree_sizes)
    is_split = concatenate_field("left") >= 0
    left = np.where(is_split, concatenate_field("left") + root_indices, -1)
    right = np.where(is_split, concatenate_field("right") + root_indices, -1)
    node_order = BreadthFirstOrder(tree_sizes, left, right)
    if len(node_order.source_indices) < len(left):
        raise ValueError("a node is not reachable from the root of its tree")
    value = concatenate_field("value").astype(np.float64)
    cover = np.where(is_split, 0.0, concatenate_field("cover"))
    fill_internal_nodes(node_order, left, right, value, cover)

    n_categories = np.zeros(len(left), np.int32)
    category_sets = [np.empty(0, np.int32)]
    for root_index, tree in zip(tree_offsets, trees, strict=False):
        for node_index, codes in sorted(tree.category_sets.items()):
            n_categories[root_index + node_index] = len(codes)
            category_sets.append(codes.astype(np.int32))
    unordered_forest = Forest(
        tree_sizes=node_order.tree_sizes,
        tree_outputs=np.array([tree.output for tree in trees], np.int32),
        left=left,
        feature=np.where(is_split, concatenate_field("feature"), -1).astype(np.int32),
        threshold=np.where(is_split, concatenate_field("threshold"), np.nan).astype(np.float64),
        missing_left=is_split & concatenate_field("missing_left").astype(bool),
        value=value,
        gain=np.where(is_split, concatenate_field("gain"), 0.0),
        cover=cover,
        n_categories=n_categories,
        categories=np.concatenate(category_sets),
    )
    forest = unordered_forest.copy_nodes(node_order.source_indices)
    return replace(forest, left=node_order.left_children)
