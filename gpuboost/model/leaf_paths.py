"""The path to each leaf of a forest, as one condition per distinct feature.

An *edge* is identified by its child node. A *condition* is all the edges of a path that test one
feature, and a row *fails* it unless it takes them all. The *length* of a path is its number of
conditions. An *entry* is one condition of one path.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpuboost.model.forest import Forest
from gpuboost.model.packed_forest import PackedForest
from gpuboost.utils.arrays import compute_segment_offsets, concatenate_ranges


class LeafGroup(NamedTuple):
    """Leaves whose paths have the same length, with the distinct conditions of those paths."""

    leaf_values: np.ndarray  # (n_leaves,), or (n_leaves, n_outputs) with vector leaves
    entry_conditions: np.ndarray  # (n_leaves, path length): an index into the conditions
    condition_features: np.ndarray  # (n_conditions,): an index into the used features
    edge_offsets: np.ndarray  # (n_conditions + 1,)
    edge_splits: np.ndarray  # (n_edges,): the packed node of each edge's parent
    is_left_edge: np.ndarray  # (n_edges,)


@dataclass(frozen=True, eq=False)
class LeafPaths:
    """The entries of all paths, ordered by leaf and then by feature."""

    forest: Forest
    packed_forest: PackedForest  # for float64 feature values
    parents: np.ndarray  # (n_nodes,); -1 for a root
    leaves: np.ndarray  # (n_leaves,): node indices
    entry_offsets: np.ndarray  # (n_leaves + 1,)
    edge_offsets: np.ndarray  # (n_entries + 1,)
    edges: np.ndarray  # those of an entry are ordered from the leaf to the root

    def iter_groups(self, output_index: int, max_entries: int) -> Iterator[LeafGroup]:
        """Yield the leaves of one output, by path length and then in node order.

        A tree without splits has no group. With vector leaves, ``output_index`` is 0.
        """
        leaf_outputs = self.forest.tree_outputs[self.forest.node_tree_indices[self.leaves]]
        lengths = np.where(leaf_outputs == output_index, np.diff(self.entry_offsets), 0)
        for length in np.unique(lengths[lengths > 0]).tolist():
            leaf_indices = np.flatnonzero(lengths == length)
            group_size = max(max_entries // length, 1)
            for start in range(0, len(leaf_indices), group_size):
                yield self._build_group(leaf_indices[start : start + group_size], length)

    def _build_group(self, leaf_indices: np.ndarray, length: int) -> LeafGroup:
        entries = (self.entry_offsets[leaf_indices, None] + np.arange(length)).ravel()
        # Entries with the same deepest edge have the same condition.
        deepest_edges, first_indices, entry_conditions = np.unique(
            self.edges[self.edge_offsets[entries]], return_index=True, return_inverse=True
        )
        edge_begins = self.edge_offsets[entries[first_indices]]
        edge_counts = self.edge_offsets[entries[first_indices] + 1] - edge_begins
        edges = self.edges[concatenate_ranges(edge_begins, edge_counts)]
        nodes = self.packed_forest.nodes
        edge_splits = nodes[self.parents[edges]]
        return LeafGroup(
            leaf_values=self.forest.value[self.leaves[leaf_indices]],
            entry_conditions=entry_conditions.reshape(-1, length),
            condition_features=nodes["used_feature"][self.parents[deepest_edges]],
            edge_offsets=compute_segment_offsets(edge_counts),
            edge_splits=edge_splits,
            is_left_edge=edge_splits["left"] == edges,
        )


def build_leaf_paths(forest: Forest, packed_forest: PackedForest) -> LeafPaths:
    """Return the paths of ``forest``. ``packed_forest`` is the same forest, packed for float64."""
    splits = np.flatnonzero(forest.left >= 0)
    parents = np.full(len(forest.left), -1)
    parents[forest.left_child_indices[splits]] = splits
    parents[forest.left_child_indices[splits] + 1] = splits
    leaves = np.flatnonzero(forest.left < 0)

    # Ascend from all leaves at once. Each column is a leaf index and an edge of its path.
    level = np.stack([np.arange(len(leaves)), leaves])
    levels = []
    while True:
        level = level[:, parents[level[1]] >= 0]
        levels.append(level)
        if not level.size:
            break
        level = np.stack([level[0], parents[level[1]]])
    leaf_indices, edges = np.concatenate(levels, axis=1)

    entry_keys = leaf_indices.astype(np.int64) << 32 | forest.feature[parents[edges]]
    order = np.argsort(entry_keys, kind="stable")
    entry_begins = np.flatnonzero(np.diff(entry_keys[order], prepend=-1))
    lengths = np.bincount(leaf_indices[order[entry_begins]], minlength=len(leaves))
    return LeafPaths(
        forest=forest,
        packed_forest=packed_forest,
        parents=parents,
        leaves=leaves,
        entry_offsets=compute_segment_offsets(lengths),
        edge_offsets=np.append(entry_begins, len(edges)),
        edges=edges[order],
    )
