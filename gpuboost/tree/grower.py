"""Grow a tree group from a backend's primitives, one batch of nodes at a time.

Each batch goes through the same stages: partition the rows, build histograms, find the best splits
and apply them. There are three strategies:

- Depthwise growth splits a whole level in each batch.
- Best-first growth with a backend queue also splits levels, but only the nodes that the final tree
  may need, and then prunes the tree. It needs no readback.
- Best-first growth with a host queue downloads each batch to select the next. See ``lossguide``.

``backends.protocol`` defines the terms *tree group*, *batch*, *slot*, *readback* and *replay*.
"""

import itertools
from functools import partial
from typing import NamedTuple, cast

import numpy as np

from gpuboost.backends.protocol import (
    Array,
    HistogramBatch,
    LossguideBackend,
    LossguideLimits,
    LossInputs,
    NodeArrays,
    TreeGroup,
)
from gpuboost.backends.workspace import Workspace
from gpuboost.collective.communicator import Communicator
from gpuboost.parameters.model_params import ModelParams
from gpuboost.tree.feature_filter import FeatureFilter
from gpuboost.tree.histogram_allreduce import HistogramAllreducer
from gpuboost.tree.histogram_slots import SlotAllocator
from gpuboost.tree.lossguide import LossguideQueue
from gpuboost.tree.tree_bounds import TreeBounds
from gpuboost.tree.tree_buffer import TreeStore

_LEVELS_PER_ITERATION = 3  # of the `repeat_while` loop in best-first growth


class _Level(NamedTuple):
    """A level whose splits have not been searched yet."""

    depth: int
    width: int  # an upper bound on its node count
    n_used_slots: int  # see `SlotAllocator`


class GrownTrees(NamedTuple):
    """A tree group whose splits are final."""

    node_arrays: NodeArrays
    max_nodes: int  # an upper bound on the node count
    last_batch: int  # its rows have not been partitioned


class TreeGrower:
    """Grows the tree groups of one fit in ``workspace``, and appends them to ``tree_store``."""

    def __init__(
        self,
        workspace: Workspace,
        params: ModelParams,
        communicator: Communicator,
        tree_store: TreeStore,
    ) -> None:
        config = workspace.config
        self.workspace = workspace
        self.backend = workspace.backend
        self.params = params
        self.tree_store = tree_store
        self.allreducer = self._create_allreducer(communicator)
        self.feature_filter = FeatureFilter(workspace, params)
        self.tree_bounds = TreeBounds(self.backend, config.layout, params, config.n_global_rows)
        self._is_depthwise = self.tree_bounds.is_depthwise
        self._lossguide_limits = LossguideLimits(
            max_splits=params.max_leaves - 1,
            max_depth=params.max_depth,
            is_gain_ordered=params.grow_policy == "lossguide",
        )

        # Whether the backend replays the calls that are passed to `run_replayable`.
        self.is_replay_enabled = (
            not workspace.is_distributed
            and not self.backend.is_streamed(workspace.binned_matrix.columns)
            and self.backend.can_replay_rounds
        )
        # Whether all tree groups of the same size make the same calls, with no readback.
        self._is_static = config.max_static_nodes is not None
        # Whether `grow_trees` can be part of a replayed round.
        self.is_recordable = self._is_static and self.is_replay_enabled
        if self._is_static:
            # The extra entries are for `batch_offsets`, which has the same capacity as the nodes.
            workspace.node_storage.reserve_nodes(workspace.max_nodes + _LEVELS_PER_ITERATION + 2)
        # An upper bound on the nodes of a finished tree group.
        self.max_stored_nodes = workspace.max_nodes if self._is_depthwise else 2 * params.max_leaves

    def grow_trees(
        self,
        tree_group: TreeGroup,
        next_gradient_inputs: LossInputs | None,
        tree_group_index: int | None,
    ) -> None:
        """Fit trees to their outputs' gradients, and add them to the margins and to the store.

        With ``next_gradient_inputs``, the margin update also computes the next round's gradients.
        With ``tree_group_index``, the caller has already reserved space in the store.
        """
        self.feature_filter.sample_tree_features(tree_group)
        operation = partial(self._grow_tree_group, tree_group, next_gradient_inputs)
        if self._is_static:
            key = (tree_group.first_output, tree_group.n_trees, next_gradient_inputs is None)
            trees = self.backend.run_replayable_growth(self.workspace, tree_group, key, operation)
        else:
            trees = operation()
        if tree_group_index is None:
            outputs = range(tree_group.first_output, tree_group.first_output + tree_group.n_trees)
            max_nodes = self.backend.get_node_count_bound(trees.node_arrays, trees.max_nodes)
            tree_group_index = self.tree_store.reserve_tree_groups([outputs], max_nodes)
        self._store_trees(trees, tree_group_index)

    def add_trees(self, tree_group: TreeGroup, columns: Array, margins: Array) -> None:
        """Add the trees that were grown last to the ``margins`` of other binned ``columns``."""
        self.backend.add_trees(self.workspace, tree_group, columns, margins)

    # The stages that differ for vector leaves.

    def _create_allreducer(self, communicator: Communicator) -> HistogramAllreducer:
        return HistogramAllreducer(self.workspace, communicator)

    def _initialize_trees(self, tree_group: TreeGroup) -> None:
        """Choose gradient quantization scales that all ranks agree on, and create the roots."""
        self.backend.count_exponents(self.workspace, tree_group)
        self.allreducer.allreduce_exponent_counts()
        self.backend.initialize_trees(self.workspace, tree_group)

    def _search_histogram_batch(self, histogram_batch: HistogramBatch) -> None:
        self.allreducer.clear_histograms(histogram_batch)
        self.backend.build_histograms(self.workspace, histogram_batch)
        self.allreducer.allreduce_histograms(histogram_batch)
        self.feature_filter.write_feature_mask(histogram_batch)
        self.backend.find_splits(self.workspace, histogram_batch)

    def _finish_splitting(self) -> None:
        """A hook that runs after the last ``apply_splits``, and before any pruning."""

    def _update_margins(
        self, tree_group: TreeGroup, trees: GrownTrees, next_gradient_inputs: LossInputs | None
    ) -> None:
        self.backend.add_leaf_values(
            self.workspace, tree_group, trees.last_batch, next_gradient_inputs
        )

    def _store_trees(self, trees: GrownTrees, tree_group_index: int) -> None:
        buffer = self.tree_store.buffer
        self.backend.store_trees(self.workspace, trees.node_arrays, buffer, tree_group_index)

    # The growth strategies.

    def _grow_tree_group(
        self, tree_group: TreeGroup, next_gradient_inputs: LossInputs | None
    ) -> GrownTrees:
        """Grow trees and update the margins."""
        self._initialize_trees(tree_group)
        if self._is_depthwise:
            trees = self._grow_depthwise(tree_group.n_trees)
        elif self._is_static:
            trees = self._grow_with_backend_queue()
        else:
            trees = self._grow_with_host_queue()
        self._update_margins(tree_group, trees, next_gradient_inputs)
        return trees

    def _find_batch_splits(self, batch: int, width: int, slot_allocator: SlotAllocator) -> None:
        """Find the best split of each node in ``batch``, which has at most ``width`` nodes."""
        if batch > 0:
            self.backend.partition_rows(self.workspace, batch, width)
            self.allreducer.allreduce_row_counts(width)
        for histogram_batch in slot_allocator.iter_histogram_batches(batch, width):
            self._search_histogram_batch(histogram_batch)

    def _split_levels(
        self, level: _Level, widths: tuple[int, ...], limits: LossguideLimits | None = None
    ) -> _Level:
        """Split ``len(widths) - 1`` levels from ``level``, with no readback. Return the next level.

        ``widths`` bounds the node counts of those levels and of the next. With ``limits``, the
        backend's best-first queue selects the nodes to split.
        """
        workspace = self.workspace
        slot_allocator = SlotAllocator(workspace.n_slots, level.n_used_slots, is_depthwise=True)
        for depth, width in enumerate(widths[:-1], level.depth):
            self._find_batch_splits(depth, width, slot_allocator)
            if limits is not None:
                cast(LossguideBackend, self.backend).select_splits(workspace, depth, limits)
            self.backend.apply_splits(workspace, depth, None)
        return _Level(level.depth + len(widths) - 1, widths[-1], slot_allocator.n_used_slots)

    def _plan_level_widths(self, level: _Level, n_trees: int) -> tuple[int, ...]:
        """Return the ``widths`` for ``_split_levels`` to split before the next readback."""
        if self._is_static:
            return self.tree_bounds.list_level_widths(level.width, self.params.max_depth, n_trees)
        if self.is_replay_enabled:
            return self.tree_bounds.list_next_level_widths(level.depth, level.width, n_trees)
        return self.tree_bounds.list_level_widths(level.width, 1, n_trees)

    def _grow_depthwise(self, n_trees: int) -> GrownTrees:
        """Grow level by level."""
        workspace = self.workspace
        backend = self.backend
        level = _Level(depth=0, width=n_trees, n_used_slots=workspace.n_slots)
        n_nodes = n_trees
        while True:
            widths = self._plan_level_widths(level, n_trees)
            n_nodes += sum(widths[1:])
            workspace.node_storage.reserve_nodes(max(n_nodes, level.depth + len(widths) + 1))
            if self.is_replay_enabled:
                key = (level, widths, workspace.node_storage.capacity)
                operation = partial(self._split_levels, level, widths)
                level = backend.run_replayable(workspace, key, operation)
            else:
                level = self._split_levels(level, widths)
            if level.depth == self.params.max_depth:
                break

            batch_range = workspace.batch_offsets[level.depth : level.depth + 2]
            first_node, n_nodes = backend.download_array(batch_range).tolist()
            width = n_nodes - first_node
            if width == 0:
                break
            if self.is_replay_enabled:
                # Round up to a power of two, so that a few recordings cover all trees.
                width = min(1 << (width - 1).bit_length(), level.width)
            level = level._replace(width=width)

        self._finish_splitting()
        node_count = workspace.batch_offsets[level.depth + 1 : level.depth + 2]
        node_arrays = NodeArrays(workspace.nodes, workspace.category_bitsets, node_count)
        return GrownTrees(node_arrays, n_nodes, level.depth)

    def _grow_with_backend_queue(self) -> GrownTrees:
        """Grow one tree best first, with no readback."""
        workspace = self.workspace
        backend = cast(LossguideBackend, self.backend)
        limits = self._lossguide_limits
        n_unrolled_levels = self.tree_bounds.count_unrolled_levels()
        root_level = _Level(depth=0, width=1, n_used_slots=workspace.n_slots)
        unrolled_widths = self.tree_bounds.list_level_widths(1, n_unrolled_levels, n_trees=1)
        self._split_levels(root_level, unrolled_widths, limits)

        def split_more_levels() -> None:
            """Every iteration makes identical calls, so it reuses batch indices and slots."""
            width = self.tree_bounds.clamp_level_width(self.params.max_leaves, n_trees=1)
            level = _Level(n_unrolled_levels, width, workspace.n_slots)
            next_level = self._split_levels(level, (width,) * (_LEVELS_PER_ITERATION + 1), limits)
            backend.renumber_batch(workspace, n_unrolled_levels, next_level.depth)

        if n_unrolled_levels < self.tree_bounds.n_levels:
            has_nodes = backend.renumber_batch(workspace, n_unrolled_levels, n_unrolled_levels)
            backend.repeat_while(has_nodes, split_more_levels)
        self._finish_splitting()
        pruned_tree = backend.prune_tree(workspace, n_unrolled_levels, limits)
        return GrownTrees(pruned_tree, len(pruned_tree.nodes), n_unrolled_levels)

    def _grow_with_host_queue(self) -> GrownTrees:
        """Grow one tree best first, with a readback of each batch."""
        workspace = self.workspace
        backend = self.backend
        slot_allocator = SlotAllocator(workspace.n_slots, workspace.n_slots, is_depthwise=False)
        queue = LossguideQueue(self._lossguide_limits)
        width = 1
        n_nodes = 1
        for batch in itertools.count():
            self._find_batch_splits(batch, width, slot_allocator)
            queue.add_nodes(backend.download_array(workspace.nodes[n_nodes - width : n_nodes]))
            selected_nodes = queue.select_nodes_to_expand()
            is_complete = not selected_nodes
            if is_complete:
                selected_nodes = queue.list_unexpanded_nodes()
            width = 2 * len(selected_nodes)
            n_nodes += width
            workspace.node_storage.reserve_nodes(max(n_nodes, batch + 3))
            node_indices = backend.upload_array(np.array(selected_nodes, np.int32))
            backend.apply_splits(workspace, batch, node_indices)
            if is_complete:
                break

        self._finish_splitting()
        nodes = backend.download_array(workspace.nodes[:n_nodes])
        category_bitsets = backend.download_array(workspace.category_bitsets[:n_nodes])
        retained_indices, tree_nodes = queue.prune_tree(nodes)
        # Rows may be in pruned nodes, so `add_leaf_values` needs the values that pruning wrote.
        backend.copy(backend.upload_array(nodes), workspace.nodes[:n_nodes])
        node_count = np.array([len(tree_nodes)], np.int32)
        arrays = (tree_nodes, category_bitsets[retained_indices], node_count)
        pruned_tree = NodeArrays(*map(backend.upload_array, arrays))
        return GrownTrees(pruned_tree, len(tree_nodes), batch + 1)
