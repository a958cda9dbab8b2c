"""The tree representation that all backends share: flat host arrays with unbinned thresholds."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np

from gpuboost.utils.arrays import compute_segment_offsets, concatenate_ranges

# The name and dtype of each field of `Forest` that has one entry per node. The names are also keys
# of the model file.
NODE_FIELDS = {
    "left": np.int32,
    "feature": np.int32,
    "threshold": np.float64,
    "missing_left": np.bool_,
    "value": np.float64,
    "gain": np.float64,
    "cover": np.float64,
    "n_categories": np.int32,
}


@dataclass(frozen=True)
class Forest:
    """The nodes of all trees, concatenated in tree order. A parent precedes its children.

    A row goes left if ``x < threshold`` or, where the threshold is NaN, if its category is in the
    node's category set. Missing values follow ``missing_left``.

    The fields in ``NODE_FIELDS`` have shape (n_nodes,). All other fields are int32.

    With *vector leaves*, every tree adds to all outputs: ``value`` has shape (n_nodes, n_outputs),
    ``tree_outputs`` is 0, and ``gain`` and ``cover`` are sums over the outputs.
    """

    tree_sizes: np.ndarray  # (n_trees,): the node count of each tree
    tree_outputs: np.ndarray  # (n_trees,): the output (class) that each tree adds to
    left: np.ndarray  # index within the tree; the right child is left + 1; -1 in a leaf
    feature: np.ndarray  # -1 in a leaf
    threshold: np.ndarray  # NaN in a leaf and in a split on unordered categories
    missing_left: np.ndarray
    value: np.ndarray  # learning rate times weight; in an internal node, its value as a leaf
    gain: np.ndarray
    cover: np.ndarray  # sum of hessians
    n_categories: np.ndarray  # the size of the node's category set
    categories: np.ndarray  # the category sets (codes that go left, ascending) in node order

    @classmethod
    def concatenate(cls, forests: Sequence["Forest"]) -> "Forest":
        """Return one forest with the trees of all ``forests``, which may be an empty sequence."""
        arrays = {}
        for field in fields(cls):
            empty_array: np.ndarray = np.empty(0, NODE_FIELDS.get(field.name, np.int32))
            field_arrays = [getattr(forest, field.name) for forest in forests]
            field_arrays = [array for array in field_arrays if len(array)] or [empty_array]
            arrays[field.name] = np.concatenate(field_arrays, dtype=empty_array.dtype)
        return cls(**arrays)

    @property
    def has_vector_leaves(self) -> bool:
        return self.value.ndim == 2

    def select_outputs(self, tree_indices: np.ndarray, output_indices: np.ndarray) -> "Forest":
        """Return a scalar tree for each pair of a tree with vector leaves and one of its outputs.

        Each has an equal fraction of the gains and covers.
        """
        n_outputs = self.value.shape[1]
        tree_sizes = self.tree_sizes[tree_indices]
        node_indices = concatenate_ranges(self.tree_offsets[tree_indices], tree_sizes)
        scalar_forest = replace(
            self, value=self.value[:, 0], gain=self.gain / n_outputs, cover=self.cover / n_outputs
        )
        return replace(
            scalar_forest.copy_nodes(node_indices),
            tree_sizes=tree_sizes,
            tree_outputs=output_indices.astype(np.int32),
            value=self.value[node_indices, output_indices.repeat(tree_sizes)],
        )

    def select_trees(self, tree_indices: np.ndarray) -> "Forest":
        """Return a forest with copies of the trees at ``tree_indices``, in that order."""
        tree_sizes = self.tree_sizes[tree_indices]
        node_indices = concatenate_ranges(self.tree_offsets[tree_indices], tree_sizes)
        return replace(
            self.copy_nodes(node_indices),
            tree_sizes=tree_sizes,
            tree_outputs=self.tree_outputs[tree_indices],
        )

    def copy_nodes(self, node_indices: np.ndarray) -> "Forest":
        """Return copies of the nodes at ``node_indices``, with their category sets.

        ``tree_sizes``, ``tree_outputs`` and the values of ``left`` are not adjusted.
        """
        category_indices = concatenate_ranges(
            self.category_offsets[node_indices], self.n_categories[node_indices]
        )
        return replace(
            self,
            categories=self.categories[category_indices],
            **{name: getattr(self, name)[node_indices] for name in NODE_FIELDS},
        )

    @cached_property
    def tree_offsets(self) -> np.ndarray:
        """The index of each tree's root, followed by the node count. Shape (n_trees + 1,)."""
        return compute_segment_offsets(self.tree_sizes)

    @cached_property
    def category_offsets(self) -> np.ndarray:
        """The offset of each node's set in ``categories``. Shape (n_nodes + 1,)."""
        return compute_segment_offsets(self.n_categories)

    @cached_property
    def node_tree_indices(self) -> np.ndarray:
        """The index of the tree that contains each node. Shape (n_nodes,)."""
        return np.repeat(np.arange(len(self.tree_sizes), dtype=np.int32), self.tree_sizes)

    @cached_property
    def left_child_indices(self) -> np.ndarray:
        """The forest-wide index of each node's left child. A leaf points to itself."""
        node_indices = np.arange(len(self.left))
        root_indices = self.tree_offsets[self.node_tree_indices]
        return np.where(self.left < 0, node_indices, self.left + root_indices)

    @cached_property
    def tree_depths(self) -> np.ndarray:
        """The depth of each tree, which is 0 for a single leaf. Shape (n_trees,)."""
        depths = np.zeros(len(self.tree_sizes), np.int32)
        level_nodes = self.tree_offsets[:-1]
        depth = 0
        while len(level_nodes):
            depths[self.node_tree_indices[level_nodes]] = depth
            left_children = self.left_child_indices[level_nodes]
            left_children = left_children.compress(left_children != level_nodes)
            level_nodes = np.concatenate([left_children, left_children + 1])
            depth += 1
        return depths

    def get_node_categories(self, node_index: int) -> np.ndarray:
        """Return the category codes that go left. ``node_index`` is forest-wide."""
        offsets = self.category_offsets
        return self.categories[offsets[node_index] : offsets[node_index + 1]]
