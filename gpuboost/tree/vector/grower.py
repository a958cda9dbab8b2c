"""Grow one tree with vector leaves at a time, with the growth strategies of ``TreeGrower``."""

import numpy as np

from gpuboost.backends.protocol import Array, HistogramBatch, LossInputs, NodeArrays, TreeGroup
from gpuboost.backends.workspace import Workspace
from gpuboost.codegen.tracer import I64, I32Array, NodeArray, run_if
from gpuboost.collective.communicator import Communicator
from gpuboost.parameters.model_params import ModelParams
from gpuboost.tree.grower import GrownTrees, TreeGrower
from gpuboost.tree.histogram_allreduce import HistogramAllreducer
from gpuboost.tree.tree_buffer import TreeStore
from gpuboost.tree.vector.components import SearchComponents
from gpuboost.tree.vector.leaf_values import LeafValues
from gpuboost.tree.vector.split_search import VectorSplitFinder


def _write_node_index(node: I64, nodes: NodeArray) -> None:
    nodes["value"][node] = node.astype(np.float64)


def _record_pruned_index(
    node: I64, pruned_nodes: NodeArray, n_nodes: I32Array, pruned_indices: I32Array
) -> None:
    """Map the node's index before pruning to its new one, and correct its children's ``parent``."""

    def write_parent(node: I64, left: I64) -> None:
        pruned_nodes["parent"][left] = node.astype(np.int32)
        pruned_nodes["parent"][left + 1] = node.astype(np.int32)

    def record_node(node: I64) -> None:
        pruned_indices[pruned_nodes["value"][node].astype(np.int64)] = node.astype(np.int32)
        left = pruned_nodes["left"][node].astype(np.int64)
        run_if(left >= 0, write_parent, node, left)

    run_if(node < n_nodes[0].astype(np.int64), record_node, node)


def _write_pruned_index(node: I64, nodes: NodeArray, pruned_indices: I32Array) -> None:
    nodes["value"][node] = pruned_indices[nodes["value"][node].astype(np.int64)].astype(np.float64)


class VectorTreeGrower(TreeGrower):
    """A tree group is one tree, which fits all outputs. See ``leaf_values`` for its ``value``."""

    def __init__(
        self,
        workspace: Workspace,
        params: ModelParams,
        communicator: Communicator,
        tree_store: TreeStore,
    ) -> None:
        self._components = SearchComponents(workspace, communicator)
        self._split_finder = VectorSplitFinder(workspace, self._components)
        self._leaf_values = LeafValues(workspace, communicator)
        self._pruned_indices = workspace.node_storage.create_table(np.int32)
        super().__init__(workspace, params, communicator, tree_store)

    def grow_trees(
        self,
        tree_group: TreeGroup,
        next_gradient_inputs: LossInputs | None,
        tree_group_index: int | None,
    ) -> None:
        components = self._components
        exponent_counts = components.count_output_exponents(tree_group)
        self._leaf_values.choose_scales(exponent_counts, keeps_counts=not components.is_projected)
        components.initialize_tree(tree_group)
        super().grow_trees(tree_group, next_gradient_inputs, tree_group_index)

    def add_trees(self, tree_group: TreeGroup, columns: Array, margins: Array) -> None:
        self._leaf_values.add_tree(tree_group, columns, margins)

    def _create_allreducer(self, communicator: Communicator) -> HistogramAllreducer:
        return self._components.allreducers[0]

    def _initialize_trees(self, tree_group: TreeGroup) -> None:
        """Do nothing: a CPU cannot replay this stage, so ``grow_trees`` has run it."""

    def _search_histogram_batch(self, histogram_batch: HistogramBatch) -> None:
        self._components.build_histograms(histogram_batch)
        self.feature_filter.write_feature_mask(histogram_batch)
        self._split_finder.find_splits(histogram_batch)

    def _finish_splitting(self) -> None:
        nodes = self.workspace.nodes
        self.backend.launch_elementwise(_write_node_index, len(nodes), nodes)

    def _renumber_pruned_tree(self, tree: NodeArrays) -> None:
        """Set each grown node's ``value`` to the index in ``tree`` of itself or of its leaf."""
        nodes = self.workspace.nodes
        pruned_indices = self._pruned_indices.array
        self.backend.launch_elementwise(
            _record_pruned_index, len(tree.nodes), tree.nodes, tree.n_nodes, pruned_indices
        )
        self.backend.launch_elementwise(_write_pruned_index, len(nodes), nodes, pruned_indices)

    def _update_margins(
        self, tree_group: TreeGroup, trees: GrownTrees, next_gradient_inputs: LossInputs | None
    ) -> None:
        if not self._is_depthwise:
            self._renumber_pruned_tree(trees.node_arrays)
        self._leaf_values.fit_values(
            tree_group, trees.last_batch, trees.node_arrays, trees.max_nodes
        )
        if next_gradient_inputs is not None:
            self.backend.compute_gradients(self.workspace, next_gradient_inputs)

    def _store_trees(self, trees: GrownTrees, tree_group_index: int) -> None:
        super()._store_trees(trees, tree_group_index)
        self.tree_store.store_vector_values(self._leaf_values.node_values, tree_group_index)


def create_tree_grower(
    workspace: Workspace, params: ModelParams, communicator: Communicator, tree_store: TreeStore
) -> TreeGrower:
    """Return the grower for the kind of leaves that ``workspace`` is configured for."""
    grower_class = VectorTreeGrower if workspace.config.has_vector_leaves else TreeGrower
    return grower_class(workspace, params, communicator, tree_store)
