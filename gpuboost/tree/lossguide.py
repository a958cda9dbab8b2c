"""The host's queue for best-first growth, which splits many nodes in each batch.

A split is *committed* in exactly the order of a sequential best-first search. When that order
depends on children that do not exist yet, their parent is *expanded* (split), together with other
nodes that are likely to be committed later. A wrong speculation costs only time: splits that were
never committed are pruned.
"""

import heapq

import numpy as np

from gpuboost.backends.protocol import LossguideLimits


class LossguideQueue:
    """Selects the splits of one tree. A node's priority is its gain, or else its negated depth."""

    def __init__(self, limits: LossguideLimits) -> None:
        self.limits = limits
        self.committed_nodes: list[int] = []
        self._depths: list[int] = []  # by node index
        self._priorities: list[float] = []  # by node index
        self._left_children: dict[int, int] = {}  # of the expanded nodes
        # For each node that may still be committed, the minimum priority on the path to it.
        self._path_priorities: dict[int, float] = {}
        # (-priority, creation order, node) of the committed tree's leaves that have a split. Ties
        # go to the leaf that was created first.
        self._leaf_heap: list[tuple[float, int, int]] = []

    def add_nodes(self, batch_nodes: np.ndarray) -> None:
        """Register the ``NODE`` records of the batch whose splits were searched last."""
        is_gain_ordered = self.limits.is_gain_ordered
        for gain, depth, parent in batch_nodes[["gain", "depth", "parent"]].tolist():
            node = len(self._depths)
            priority = gain if is_gain_ordered else -depth
            self._depths.append(depth)
            self._priorities.append(priority)
            self._left_children.setdefault(parent, node)
            if gain > 0:
                parent_priority = self._path_priorities.get(parent, priority)
                self._path_priorities[node] = min(priority, parent_priority)
        if len(self._depths) == 1:
            self._push_leaf(0, creation_order=0)

    def _push_leaf(self, node: int, creation_order: int) -> None:
        """Queue a new leaf of the committed tree, if it has a split with a positive gain."""
        if node in self._path_priorities:
            self._path_priorities[node] = self._priorities[node]
            heapq.heappush(self._leaf_heap, (-self._priorities[node], creation_order, node))

    def _needs_expansion(self, node: int) -> bool:
        """Return whether ``node`` has no children yet, and they would be allowed to split."""
        return node not in self._left_children and self._depths[node] + 1 != self.limits.max_depth

    def _list_speculative_nodes(self, n_remaining_splits: int) -> list[int]:
        """Return the nodes that are most likely to be committed and need expansion."""
        ranking = sorted(self._path_priorities, key=self._path_priorities.__getitem__, reverse=True)
        n_nodes = n_remaining_splits // 2 if self.limits.is_gain_ordered else n_remaining_splits
        return [node for node in ranking[:n_nodes] if self._needs_expansion(node)]

    def select_nodes_to_expand(self) -> list[int]:
        """Commit every split that is certain, and return the nodes to expand next.

        The result is empty once the tree is complete.
        """
        max_splits = self.limits.max_splits
        while self._leaf_heap and len(self.committed_nodes) < max_splits:
            n_remaining_splits = max_splits - len(self.committed_nodes)
            _, _, node = self._leaf_heap[0]
            if n_remaining_splits > 1 and self._needs_expansion(node):
                return sorted({node, *self._list_speculative_nodes(n_remaining_splits)})
            heapq.heappop(self._leaf_heap)
            del self._path_priorities[node]
            self.committed_nodes.append(node)
            if node in self._left_children:
                left_child = self._left_children[node]
                creation_order = 2 * len(self.committed_nodes)
                self._push_leaf(left_child, creation_order)
                self._push_leaf(left_child + 1, creation_order + 1)
        return []

    def list_unexpanded_nodes(self) -> list[int]:
        """Return the committed nodes that were not expanded because their children cannot split."""
        return [node for node in self.committed_nodes if node not in self._left_children]

    def prune_tree(self, nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of the retained ``nodes``, and the tree that they form.

        The tree is numbered in commit order. In ``nodes`` itself, each pruned node receives the
        value of its ancestor that is a leaf of that tree.
        """
        committed_nodes = np.array(self.committed_nodes, np.intp)
        retained_indices = np.append(0, nodes["left"][committed_nodes, None] + np.arange(2))
        new_indices = np.full(len(nodes), -1)
        new_indices[retained_indices] = np.arange(len(retained_indices))

        values = nodes["value"]
        parents = nodes["parent"]
        for node in np.flatnonzero(new_indices < 0):  # a parent precedes its children
            values[node] = values[parents[node]]

        tree_nodes = nodes.take(retained_indices)
        tree_nodes["left"] = -1
        tree_nodes["left"][new_indices[committed_nodes]] = np.arange(1, len(retained_indices), 2)
        return retained_indices, tree_nodes
