"""Route binned rows through a tree, and add its leaf values to the margins.

Rows are never reordered: an array holds the index of the node that each row has reached.
"""

import numpy as np

from gpuboost.backends.numpy.sparse import get_sparse_bins
from gpuboost.backends.numpy.state import NumpyWorkspace
from gpuboost.backends.protocol import LossInputs, SparseColumns, TreeGroup
from gpuboost.formulas.keys import is_routed_left32


def _get_bins(
    columns: np.ndarray | SparseColumns, feature_indices: np.ndarray, row_indices: np.ndarray
) -> np.ndarray:
    if isinstance(columns, SparseColumns):
        return get_sparse_bins(columns, feature_indices, row_indices)
    return columns[feature_indices, row_indices]


def _move_rows_to_children(
    workspace: NumpyWorkspace, columns: np.ndarray | SparseColumns, row_node_indices: np.ndarray
) -> np.ndarray:
    """Move each row that is not in a leaf down one level. Return the moved rows' new nodes.

    ``row_node_indices`` is updated in place. ``structs.NODE`` states the routing rule.
    """
    nodes = workspace.nodes
    row_indices = np.flatnonzero(nodes["left"][row_node_indices] >= 0)
    parents = row_node_indices[row_indices]
    bins = _get_bins(columns, nodes["feature"][parents], row_indices).astype(np.uint32)
    is_left = is_routed_left32(
        bins, nodes["low"][parents], nodes["span"][parents], nodes["missing_left"][parents] != 0
    )

    # In a split with a category bitset, the bitset routes every value that is not missing.
    bitset_rows = np.flatnonzero((nodes["has_bitset"][parents] != 0) & (bins > 0))
    word_indices, bit_indices = np.divmod(bins[bitset_rows], 32)
    words = workspace.category_bitsets[parents[bitset_rows], word_indices]
    is_left[bitset_rows] = (words >> bit_indices) & 1

    children = nodes["left"][parents] + ~is_left  # the right child is `left + 1`
    row_node_indices[row_indices] = children
    return children


def partition_rows(workspace: NumpyWorkspace, batch: int, level_width: int) -> None:
    """Move the training rows to the nodes of ``batch``, and count the rows of each node."""
    row_node_indices = workspace.backend_state.row_node_indices
    children = _move_rows_to_children(workspace, workspace.binned_matrix.columns, row_node_indices)
    positions_in_batch = children - workspace.batch_offsets[batch]
    workspace.node_row_counts[:level_width] = np.bincount(positions_in_batch, minlength=level_width)


def add_leaf_values(
    workspace: NumpyWorkspace,
    tree_group: TreeGroup,
    last_batch: int,
    next_gradient_inputs: LossInputs | None,
) -> None:
    """Move the training rows to the last batch, and add their leaf values to the margins."""
    row_node_indices = workspace.backend_state.row_node_indices
    _move_rows_to_children(workspace, workspace.binned_matrix.columns, row_node_indices)
    workspace.margins[tree_group.first_output] += workspace.nodes["value"][row_node_indices]
    if next_gradient_inputs is not None:
        workspace.backend.compute_gradients(workspace, next_gradient_inputs)


def add_trees(
    workspace: NumpyWorkspace,
    tree_group: TreeGroup,
    columns: np.ndarray | SparseColumns,
    margins: np.ndarray,
) -> None:
    """Route an evaluation set's ``columns`` from the root, and add the leaves to ``margins``."""
    row_node_indices = np.zeros(margins.shape[1], np.intp)
    while True:
        children = _move_rows_to_children(workspace, columns, row_node_indices)
        if len(children) == 0:
            break
    margins[tree_group.first_output] += workspace.nodes["value"][row_node_indices]
