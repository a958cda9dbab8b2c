"""Create children and route dense rows, as ``numpy.splits`` and ``numpy.partition`` specify."""

from typing import Any

import numpy as np

from gpuboost.backends.baseline.control_flow import (
    add_to_element,
    assign_variable,
    branch_if,
    create_variable,
    iter_range,
)
from gpuboost.backends.baseline.kernel import Kernel, run_in_ranges
from gpuboost.backends.numpy import partition as numpy_partition
from gpuboost.backends.numpy.state import NumpyWorkspace
from gpuboost.backends.protocol import Backend, LossInputs, SparseColumns, TreeGroup
from gpuboost.codegen import structs
from gpuboost.formulas import gain
from gpuboost.formulas.keys import is_routed_left32


def _write_value_and_cover(nodes: Any, index: Any, tree_params: Any) -> None:
    node = nodes[index]
    grad, hess = node["grad"].astype(np.float64), node["hess"].astype(np.float64)
    nodes["value"][index] = gain.compute_leaf_value(
        grad, hess, node["lower"], node["upper"], tree_params
    )
    nodes["cover"][index] = gain.compute_node_cover(hess, tree_params)


def _write_children(
    nodes: Any, parent_index: Any, left_index: Any, features: Any, tree_params: Any
) -> None:
    parent = nodes[parent_index]
    nodes["left"][parent_index] = left_index.astype(np.int32)
    left_grad, left_hess, grad, hess = (
        parent[name] for name in ("left_grad", "left_hess", "grad", "hess")
    )
    left_lower, left_upper, right_lower, right_upper = gain.compute_child_bounds(
        left_grad.astype(np.float64),
        left_hess.astype(np.float64),
        grad.astype(np.float64),
        hess.astype(np.float64),
        parent["lower"],
        parent["upper"],
        np.where(parent["span"] > 0, features[parent["feature"]]["direction"], 0),
        tree_params,
    )
    for side in iter_range(2):
        fields = dict.fromkeys(structs.NODE.names or (), 0) | {
            "parent": parent_index.astype(np.int32),
            "left": -1,
            "depth": parent["depth"] + 1,
            "grad": np.where(side == 0, left_grad, grad - left_grad),
            "hess": np.where(side == 0, left_hess, hess - left_hess),
            "lower": np.where(side == 0, left_lower, right_lower),
            "upper": np.where(side == 0, left_upper, right_upper),
        }
        for name, value in fields.items():
            nodes[name][left_index + side] = value


@Kernel
def _append_children(
    batch: Any,
    has_selection: bool,
    n_selected: Any,
    selected_nodes: Any,
    batch_offsets: Any,
    nodes: Any,
    features: Any,
    tree_params: Any,
) -> None:
    """Split the ``selected_nodes``, or else each node of the batch that has a positive gain."""
    batch_end = batch_offsets[batch + 1].astype(np.int64)
    children_end = create_variable(batch_end)
    for i in iter_range(*((n_selected,) if has_selection else (batch_offsets[batch], batch_end))):
        parent_index = selected_nodes[i] if has_selection else i
        with branch_if(np.True_ if has_selection else nodes["gain"][parent_index] > 0):
            _write_children(nodes, parent_index, children_end, features, tree_params[0])
            assign_variable(children_end, children_end + 2)
    batch_offsets[batch + 2] = children_end.astype(np.int32)
    for index in iter_range(np.where(batch == 0, 0, batch_end), children_end):
        _write_value_and_cover(nodes, index, tree_params[0])


def apply_splits(
    backend: Backend, workspace: NumpyWorkspace, batch: int, selected_nodes: np.ndarray | None
) -> None:
    node_indices = np.empty(0, np.int32) if selected_nodes is None else selected_nodes
    _append_children(
        batch,
        selected_nodes is not None,
        len(node_indices),
        node_indices,
        workspace.batch_offsets,
        workspace.nodes,
        workspace.features,
        workspace.tree_params,
    )


@Kernel
def _route_rows(
    begin: Any,
    end: Any,
    row_counts: Any,
    n_levels: Any,
    n_rows: Any,
    columns: Any,
    nodes: Any,
    has_bitsets: bool,
    bitsets: Any,
    n_words: Any,
    row_node_indices: Any,
    n_margins: Any,
    margins: Any,
) -> None:
    """Move rows down ``n_levels`` levels. Then add their node's value, or count them by node."""
    for _ in iter_range(n_levels):
        for row in iter_range(begin, end):
            node_index = row_node_indices[row]
            node = nodes[node_index]
            with branch_if(node["left"] >= 0):
                entry = node["feature"].astype(np.int64) * n_rows + row
                bin_index = columns[entry].astype(np.uint32)
                is_left = create_variable(
                    is_routed_left32(
                        bin_index, node["low"], node["span"], node["missing_left"] != 0
                    )
                )
                if has_bitsets:
                    with branch_if((node["has_bitset"] != 0) & (bin_index > 0)):
                        word = bitsets[node_index * n_words + (bin_index >> 5).astype(np.int64)]
                        assign_variable(is_left, ((word >> (bin_index & 31)) & 1) != 0)
                child = node["left"].astype(np.int64) + 1 - is_left.astype(np.int64)
                row_node_indices[row] = child
                add_to_element(row_counts, child, 1)
    with branch_if(n_margins > 0):
        for row in iter_range(begin, end):
            add_to_element(margins, row, nodes[row_node_indices[row]]["value"])


@Kernel
def _drain_row_counts(
    batch: Any, batch_offsets: Any, is_first_range: Any, row_counts: Any, batch_row_counts: Any
) -> None:
    """Add one range's ``row_counts`` to the batch's, and reset them for a replay."""
    batch_start = batch_offsets[batch].astype(np.int64)
    for node_index in iter_range(batch_start, batch_offsets[batch + 1]):
        previous_count = np.where(is_first_range, 0, batch_row_counts[node_index - batch_start])
        batch_row_counts[node_index - batch_start] = previous_count + row_counts[node_index]
        row_counts[node_index] = 0


_NO_MARGINS = np.empty(0)


def _move_rows(
    backend: Backend,
    workspace: NumpyWorkspace,
    columns: np.ndarray,
    row_node_indices: np.ndarray,
    n_levels: int,
    margins: np.ndarray,
) -> list[np.ndarray]:
    """Return each row range's counts by node. ``margins`` is 1-D, and may be empty."""
    n_rows = len(row_node_indices)
    range_row_counts = []

    def route_range(begin: int, end: int) -> None:
        row_counts = np.zeros(len(workspace.nodes), np.int64)
        range_row_counts.append(row_counts)
        _route_rows(
            begin,
            end,
            row_counts,
            n_levels,
            n_rows,
            columns,
            workspace.nodes,
            workspace.n_bitset_words > 0,
            workspace.category_bitsets,
            workspace.n_bitset_words,
            row_node_indices,
            len(margins),
            margins,
        )

    run_in_ranges(route_range, backend.n_threads, n_rows, 3 * n_levels)
    return range_row_counts


def partition_rows(
    backend: Backend, workspace: NumpyWorkspace, batch: int, level_width: int
) -> None:
    columns = workspace.binned_matrix.columns
    if isinstance(columns, SparseColumns):
        numpy_partition.partition_rows(workspace, batch, level_width)
        return
    row_node_indices = workspace.backend_state.row_node_indices
    range_row_counts = _move_rows(backend, workspace, columns, row_node_indices, 1, _NO_MARGINS)
    for index, row_counts in enumerate(range_row_counts):
        _drain_row_counts(
            batch,
            workspace.batch_offsets,
            np.bool_(index == 0),
            row_counts,
            workspace.node_row_counts,
        )


def add_leaf_values(
    backend: Backend,
    workspace: NumpyWorkspace,
    tree_group: TreeGroup,
    last_batch: int,
    next_gradient_inputs: LossInputs | None,
) -> None:
    columns = workspace.binned_matrix.columns
    if isinstance(columns, SparseColumns):
        numpy_partition.add_leaf_values(workspace, tree_group, last_batch, next_gradient_inputs)
        return
    margins = workspace.margins[tree_group.first_output]
    _move_rows(backend, workspace, columns, workspace.backend_state.row_node_indices, 1, margins)
    if next_gradient_inputs is not None:
        backend.compute_gradients(workspace, next_gradient_inputs)


def add_trees(
    backend: Backend,
    workspace: NumpyWorkspace,
    tree_group: TreeGroup,
    columns: np.ndarray | SparseColumns,
    margins: np.ndarray,
) -> None:
    if isinstance(columns, SparseColumns):
        numpy_partition.add_trees(workspace, tree_group, columns, margins)
        return
    row_node_indices = np.zeros(margins.shape[1], np.intp)
    n_levels = int(workspace.nodes["depth"].max())  # an earlier tree's nodes only raise it
    output_margins = margins[tree_group.first_output]
    _move_rows(backend, workspace, columns, row_node_indices, n_levels, output_margins)
