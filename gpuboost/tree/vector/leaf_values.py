"""Compute every output's value in every node of a grown tree, and add the leaves to margins.

The tree's scalar ``value`` of a node is the node's index. Adding that tree to a row of zeros, with
the backend's operations for scalar trees, therefore gives the leaf of each row.
"""

import numpy as np

from gpuboost.backends.protocol import Array, NodeArrays, TreeGroup
from gpuboost.backends.workspace import NodeStorage, Workspace
from gpuboost.codegen.structs import N_EXPONENTS
from gpuboost.codegen.tracer import (
    F64,
    I64,
    F64Array,
    FeatureArray,
    I32Array,
    I64Array,
    NodeArray,
    RoundStateArray,
    TreeParamsArray,
    repeat_step,
    run_if,
)
from gpuboost.collective.communicator import Communicator
from gpuboost.formulas import gain
from gpuboost.formulas.quantize import choose_leaf_scale
from gpuboost.formulas.random import is_row_sampled
from gpuboost.tree.vector.split_search import get_child_direction


def _write_row_leaf(
    row: I64,
    leaf_indices: F64Array,
    tree_params: TreeParamsArray,
    subsample: F64,
    global_row_indices: I64Array,
    is_distributed: I64,
    row_leaves: I32Array,
) -> None:
    """Write the row's leaf if it is in the tree's sample, and otherwise -1."""

    def get_global_index(iteration: I64, row: I64) -> tuple[I64]:
        return (global_row_indices[row],)

    (global_row,) = repeat_step(is_distributed, get_global_index, (row,))
    is_sampled = is_row_sampled(global_row, tree_params["seed"][0], subsample)
    row_leaves[row] = np.where(is_sampled, leaf_indices[row].astype(np.int32), -1)


def _write_output_scales(
    output: I64,
    exponent_counts: I64Array,
    keeps_counts: I64,
    grad_factors: F64Array,
    round_state: RoundStateArray,
    scales: F64Array,
    output_params: TreeParamsArray,
) -> None:
    """Write an output's scales and the units of its sums. Zero its counts, or keep them."""

    def visit_exponent(exponent: I64, max_exponent: I64, offset: I64) -> tuple[I64]:
        count = exponent_counts[offset + exponent]
        exponent_counts[offset + exponent] = count * keeps_counts
        return (np.where(count > 0, exponent, max_exponent),)

    factors = {"grad_unit": grad_factors[output], "hess_unit": output_params["hess_factor"][0]}
    for statistic, (field_name, factor) in enumerate(factors.items()):
        index = 2 * output + statistic
        (max_exponent,) = repeat_step(N_EXPONENTS, visit_exponent, (0,), index * N_EXPONENTS)
        scales[index], output_params[field_name][output] = choose_leaf_scale(
            max_exponent, output_params["n_rows"][0], factor
        )
    output_params["learning_rate"][output] = round_state["learning_rate"][0]


def _write_node_value(
    item: I64,
    nodes: NodeArray,
    n_nodes: I32Array,
    features: FeatureArray,
    node_sums: I64Array,
    output_params: TreeParamsArray,
    n_outputs: I64,
    node_values: F64Array,
) -> None:
    """Write one output's value in one node, within the bounds that the path from the root sets."""

    def get_sums(node: I64, output: I64) -> tuple[F64, F64]:
        offset = 2 * (node * n_outputs + output)
        return node_sums[offset].astype(np.float64), node_sums[offset + 1].astype(np.float64)

    def move_to_parent(iteration: I64, node: I64) -> tuple[I64]:
        return (nodes["parent"][node].astype(np.int64),)

    def narrow_bounds(
        depth: I64, lower: F64, upper: F64, node: I64, output: I64
    ) -> tuple[F64, F64]:
        distance = nodes["depth"][node].astype(np.int64) - depth - 1
        (ancestor,) = repeat_step(distance, move_to_parent, (node,))
        return gain.compute_component_bounds(
            *get_sums(ancestor, output),
            *get_sums(nodes["parent"][ancestor].astype(np.int64), output),
            lower,
            upper,
            get_child_direction(nodes, features, ancestor),
            output_params[output],
        )

    def write_value(node: I64, output: I64) -> None:
        params = output_params[output]
        n_levels = np.where(params["is_bounded"] != 0, nodes["depth"][node], 0)
        root_bounds = (-params["max_abs_weight"], params["max_abs_weight"])
        lower, upper = repeat_step(n_levels, narrow_bounds, root_bounds, node, output)
        value = gain.compute_leaf_value(*get_sums(node, output), lower, upper, params)
        node_values[node * n_outputs + output] = value

    node = item // n_outputs
    run_if(node < n_nodes[0].astype(np.int64), write_value, node, item % n_outputs)


def _write_node_cover(
    node: I64, nodes: NodeArray, node_sums: I64Array, output_params: TreeParamsArray, n_outputs: I64
) -> None:
    """Set the node's cover to its sum of hessians over all outputs."""

    def add_output(output: I64, cover: F64, node: I64) -> tuple[F64]:
        hess = node_sums[2 * (node * n_outputs + output) + 1].astype(np.float64)
        return (cover + gain.compute_node_cover(hess, output_params[output]),)

    (nodes["cover"][node],) = repeat_step(n_outputs, add_output, (0.0,), node)


def _add_leaf_vector(
    row: I64,
    leaf_indices: F64Array,
    node_values: F64Array,
    n_outputs: I64,
    n_rows: I64,
    margins: F64Array,
) -> None:
    """Add the values of the row's leaf to its margins, and zero its leaf index."""

    def add_output(output: I64, row: I64, value_offset: I64) -> tuple[()]:
        index = output * n_rows + row
        margins[index] = margins[index] + node_values[value_offset + output]
        return ()

    repeat_step(n_outputs, add_output, (), row, leaf_indices[row].astype(np.int64) * n_outputs)
    leaf_indices[row] = 0.0


class LeafValues:
    """The values of the tree that was grown last."""

    def __init__(self, workspace: Workspace, communicator: Communicator) -> None:
        backend = workspace.backend
        n_outputs = workspace.n_outputs
        self.workspace = workspace
        self.communicator = communicator
        self._leaf_indices: dict[int, Array] = {}  # by row count
        self._training_view = workspace.create_view(
            margins=self._get_leaf_indices(workspace.n_rows)
        )
        self._row_leaves = backend.zeros((workspace.n_rows,), np.int32)
        self._scales = backend.zeros((n_outputs, 2), np.float64)
        self._output_params = backend.upload_array(
            np.repeat(workspace.config.tree_params, n_outputs)
        )
        self._node_storage = NodeStorage(backend, capacity=1)
        self._node_sums = self._node_storage.create_table(np.int64, (n_outputs, 2))
        self._node_values = self._node_storage.create_table(np.float64, (n_outputs,))

    @property
    def node_values(self) -> Array:
        """The float64 (n_nodes, n_outputs) values, followed by unused entries."""
        return self._node_values.array

    def _get_leaf_indices(self, n_rows: int) -> Array:
        """Return a float64 (1, n_rows) array, which holds zeros between uses."""
        if n_rows not in self._leaf_indices:
            self._leaf_indices[n_rows] = self.workspace.backend.zeros((1, n_rows), np.float64)
        return self._leaf_indices[n_rows]

    def choose_scales(self, exponent_counts: Array, keeps_counts: bool) -> None:
        """Derive the next tree's quantization scales from every output's ``exponent_counts``."""
        workspace = self.workspace
        workspace.backend.launch_elementwise(
            _write_output_scales,
            workspace.n_outputs,
            exponent_counts,
            int(keeps_counts),
            workspace.grad_factors,
            workspace.round_state,
            self._scales,
            self._output_params,
        )

    def fit_values(
        self, tree_group: TreeGroup, last_batch: int, tree: NodeArrays, max_nodes: int
    ) -> None:
        """Write ``node_values`` and the covers of ``tree``, and add it to the training margins."""
        workspace = self.workspace
        backend = workspace.backend
        n_outputs = workspace.n_outputs
        backend.add_leaf_values(self._training_view, tree_group, last_batch, None)
        backend.launch_elementwise(
            _write_row_leaf,
            workspace.n_rows,
            self._training_view.margins,
            workspace.tree_params,
            workspace.subsample,
            workspace.global_row_indices,
            int(len(workspace.global_row_indices) > 0),
            self._row_leaves,
        )
        self._node_storage.reserve_nodes(max_nodes)
        node_sums = self._node_sums.array[:max_nodes]
        backend.sum_node_gradients(workspace, tree, self._row_leaves, self._scales, node_sums)
        self.communicator.allreduce_sum_in_place(backend, node_sums)
        backend.launch_elementwise(
            _write_node_value,
            max_nodes * n_outputs,
            tree.nodes,
            tree.n_nodes,
            workspace.features,
            node_sums,
            self._output_params,
            n_outputs,
            self.node_values,
            cost=10,
        )
        backend.launch_elementwise(
            _write_node_cover, max_nodes, tree.nodes, node_sums, self._output_params, n_outputs
        )
        self._add_leaf_vectors(workspace.margins)

    def add_tree(self, tree_group: TreeGroup, columns: Array, margins: Array) -> None:
        """Add the tree to the (n_outputs, n_rows) ``margins`` of other binned ``columns``."""
        leaf_indices = self._get_leaf_indices(margins.shape[1])
        self.workspace.backend.add_trees(self.workspace, tree_group, columns, leaf_indices)
        self._add_leaf_vectors(margins)

    def _add_leaf_vectors(self, margins: Array) -> None:
        n_outputs, n_rows = margins.shape
        self.workspace.backend.launch_elementwise(
            _add_leaf_vector,
            n_rows,
            self._get_leaf_indices(n_rows),
            self.node_values,
            n_outputs,
            n_rows,
            margins,
            cost=n_outputs,
        )
