"""XGBoost's ``approx_contribs``: each split on a row's path changes its expected margin.

These contributions depend only on the leaf, so they are computed once per node.
"""

import numpy as np
import scipy.sparse

from gpuboost.model.forest import Forest
from gpuboost.model.model import Model
from gpuboost.utils.device_arrays import to_host

_MAX_BATCH_LEAVES = 1 << 22


def _list_splits_by_depth(forest: Forest) -> list[np.ndarray]:
    levels = []
    nodes = forest.tree_offsets[:-1]
    while len(nodes := nodes[forest.left[nodes] >= 0]):
        levels.append(nodes)
        left_children = forest.left_child_indices[nodes]
        nodes = np.concatenate([left_children, left_children + 1])
    return levels


def _compute_expected_values(forest: Forest, n_outputs: int) -> np.ndarray:
    """The cover-weighted mean of the leaves below each node, of shape (n_nodes, n_outputs)."""
    if forest.value.ndim == 2:
        values = forest.value.copy()
    else:
        values = np.zeros((len(forest.value), n_outputs))
        values[np.arange(len(values)), forest.tree_outputs[forest.node_tree_indices]] = forest.value
    for parents in reversed(_list_splits_by_depth(forest)):
        left = forest.left_child_indices[parents]
        covers = forest.cover[left] + forest.cover[left + 1]
        fractions = np.divide(
            forest.cover[left], covers, out=np.full(len(left), 0.5), where=covers > 0
        )[:, None]
        values[parents] = fractions * values[left] + (1 - fractions) * values[left + 1]
    return values


def _build_node_contributions(model: Model) -> scipy.sparse.csr_array:
    """The contributions of the path to each node: (n_nodes, n_outputs * (n_features + 1))."""
    forest = model.forest
    n_nodes = len(forest.left)
    n_outputs = len(model.base_margins)
    n_columns = len(model.schema.columns) + 1
    values = _compute_expected_values(forest, n_outputs)
    parents = np.tile(np.flatnonzero(forest.left >= 0), 2)
    children = forest.left_child_indices[parents] + np.arange(2).repeat(len(parents) // 2)
    values[children] -= values[parents]
    features = np.full(n_nodes, n_columns - 1)  # a root adds to the bias
    features[children] = forest.feature[parents]
    nodes, outputs = np.nonzero(values)
    contributions = scipy.sparse.csr_array(
        (values[nodes, outputs], (nodes, outputs * n_columns + features[nodes])),
        shape=(n_nodes, n_outputs * n_columns),
    )
    # Pointer jumping: each iteration doubles the number of ancestors that a node has summed.
    ancestors = scipy.sparse.csr_array(
        (np.ones(len(children)), (children, parents)), shape=(n_nodes, n_nodes)
    )
    while ancestors.nnz:
        contributions = contributions + ancestors @ contributions
        ancestors = ancestors @ ancestors
    return contributions


def compute_path_contributions(
    model: Model, leaves: np.ndarray, base_margins: np.ndarray
) -> np.ndarray:
    """Return (n_rows, n_outputs, n_features + 1) values, given the (n_rows, n_trees) ``leaves``.

    ``base_margins`` has shape (n_outputs, 1) or (n_outputs, n_rows).
    """
    n_rows, n_trees = leaves.shape
    values = np.zeros((n_rows, len(model.base_margins), len(model.schema.columns) + 1))
    values[:, :, -1] = base_margins.T
    if not n_trees:
        return values
    contributions = _build_node_contributions(model)
    batch_size = max(_MAX_BATCH_LEAVES // n_trees, 1)
    for start in range(0, n_rows, batch_size):
        nodes = to_host(leaves[start : start + batch_size]) + model.forest.tree_offsets[:-1]
        indicators = scipy.sparse.csr_array(
            (np.ones(nodes.size), nodes.ravel(), np.arange(0, nodes.size + 1, n_trees)),
            shape=(len(nodes), contributions.shape[0]),
        )
        batch = values[start : start + batch_size]
        batch += (indicators @ contributions).toarray().reshape(batch.shape)
    return values
