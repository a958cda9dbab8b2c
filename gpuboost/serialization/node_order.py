"""Node numbering: breadth first for gpuboost and XGBoost, and depth first for ONNX.

Breadth-first order gives right child = left child + 1, which both libraries need.
"""

import numpy as np

from gpuboost.model.forest import Forest
from gpuboost.serialization.validation import check_condition
from gpuboost.utils.arrays import compute_segment_offsets


class BreadthFirstOrder:
    """The breadth-first order of the nodes of each tree, without unreachable nodes.

    Raises ``ValueError`` if the child indices do not form trees.

    Parameters
    ----------
    tree_sizes : ndarray of shape (n_trees,)
        The node count of each tree.
    left, right : ndarray of shape (n_nodes,)
        The forest-wide indices of each node's children. ``left`` is -1 in a leaf.

    Attributes
    ----------
    nodes_by_depth : list of ndarray
        The original indices of the nodes at each depth, over all trees.
    source_indices : ndarray of shape (n_reachable_nodes,)
        The original index of each node in the new order.
    tree_sizes : ndarray of shape (n_trees,)
        The number of reachable nodes in each tree.
    left_children : ndarray of shape (n_reachable_nodes,)
        The new index of each node's left child within its tree, or -1 in a leaf.
    """

    def __init__(self, tree_sizes: np.ndarray, left: np.ndarray, right: np.ndarray) -> None:
        n_trees = len(tree_sizes)
        tree_offsets = compute_segment_offsets(tree_sizes)
        tree_indices = np.repeat(np.arange(n_trees), tree_sizes)
        is_visited = np.zeros(len(left), bool)
        level_nodes = tree_offsets[:-1]
        self.nodes_by_depth = [level_nodes]
        while len(level_nodes):
            is_visited[level_nodes] = True
            parents = level_nodes[left[level_nodes] >= 0]
            children = np.stack([left[parents], right[parents]], axis=1).ravel()
            parent_trees = tree_indices[parents].repeat(2)
            check_condition(
                (tree_offsets[parent_trees] <= children)
                & (children < tree_offsets[parent_trees + 1]),
                "a child index is out of range",
            )
            check_condition(
                not is_visited[children].any() and len(np.unique(children)) == len(children),
                "a node does not have a unique parent",
            )
            self.nodes_by_depth.append(children)
            level_nodes = children

        reachable_nodes = np.concatenate(self.nodes_by_depth)
        reachable_trees = tree_indices[reachable_nodes]
        self.source_indices = reachable_nodes[np.argsort(reachable_trees, kind="stable")]
        self.tree_sizes = np.bincount(reachable_trees, minlength=n_trees).astype(np.int32)
        root_indices = compute_segment_offsets(self.tree_sizes)[tree_indices[self.source_indices]]
        # The extra last entry maps the child index of a leaf, -1, to -1.
        new_indices = np.full(len(left) + 1, -1, np.int32)
        new_indices[self.source_indices] = np.arange(len(reachable_nodes)) - root_indices
        self.left_children = new_indices[left[self.source_indices]]


def fill_internal_nodes(
    node_order: BreadthFirstOrder,
    left: np.ndarray,
    right: np.ndarray,
    value: np.ndarray,
    cover: np.ndarray,
) -> None:
    """Compute ``value`` and any missing ``cover`` of the internal nodes, in place.

    A node's value is the cover-weighted mean of its leaves. A cover of 0 is replaced by the sum of
    the children's covers.
    """
    for level_nodes in reversed(node_order.nodes_by_depth):
        parents = level_nodes[left[level_nodes] >= 0]
        left_children = left[parents]
        right_children = right[parents]
        total_cover = cover[left_children] + cover[right_children]
        left_fraction = np.where(total_cover > 0, cover[left_children] / total_cover, 0.5)
        if value.ndim == 2:  # vector leaves
            left_fraction = left_fraction[:, None]
        value[parents] = (
            left_fraction * value[left_children] + (1 - left_fraction) * value[right_children]
        )
        cover[parents] = np.where(cover[parents] == 0, total_cover, cover[parents])


def compute_preorder_indices(forest: Forest) -> np.ndarray:
    """Return the forest-wide index of each node in depth-first preorder. Shape (n_nodes,)."""
    is_split = forest.left >= 0
    left = forest.left_child_indices
    node_order = BreadthFirstOrder(forest.tree_sizes, np.where(is_split, left, -1), left + 1)
    splits_by_depth = [nodes[is_split[nodes]] for nodes in node_order.nodes_by_depth]
    subtree_sizes = np.ones(len(left), np.int64)
    for parents in reversed(splits_by_depth):
        subtree_sizes[parents] += subtree_sizes[left[parents]] + subtree_sizes[left[parents] + 1]
    indices = np.arange(len(left))  # already correct for the roots
    for parents in splits_by_depth:
        indices[left[parents]] = indices[parents] + 1
        indices[left[parents] + 1] = indices[parents] + 1 + subtree_sizes[left[parents]]
    return indices
