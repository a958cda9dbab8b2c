"""The configuration and the arrays of one fit, in the backend's memory.

See ``protocol`` for the terms *tree group*, *batch*, *slot* and *component*.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Final, Generic, TypeVar

import numpy as np

from gpuboost.backends.protocol import Array, Backend, BinnedMatrix, HistogramBatch
from gpuboost.codegen import structs

BackendState = TypeVar("BackendState")

_BYTES_PER_HISTOGRAM_BIN = 16  # an int64 gradient sum and an int64 hessian sum
_MAX_NODE_COUNT = 2**31  # node indices are int32


@dataclass(frozen=True)
class HistogramLayout:
    """The size and number of a fit's histograms, and the tree group size that they allow."""

    n_histogram_bins: int  # of one histogram, over all features
    n_bitset_words: int  # uint32 words in a node's category bitset; 0 if no feature needs one
    tree_group_size: int  # the maximum number of trees that grow together
    n_slots: int  # histograms in memory at one time
    budget_bytes: int  # see `Backend.get_histogram_budget`
    n_components: int = 1  # histograms in a slot; several only with vector leaves


def _divide_rounding_up(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def plan_histogram_layout(
    backend: Backend,
    features: np.ndarray,
    n_global_rows: int,
    max_leaves: int,
    max_trees: int,
    budget_bytes: int,
    n_components: int,
) -> HistogramLayout:
    """Divide ``max_trees`` trees into groups of nearly equal size that fit ``budget_bytes``.

    ``features`` holds ``structs.FEATURE`` records. There is always at least one slot.
    """
    n_histogram_bins = int(features["n_bins"].sum())
    candidate_bytes = 2 * len(features) * structs.SPLIT_CANDIDATE.itemsize
    histogram_bytes = _BYTES_PER_HISTOGRAM_BIN * n_histogram_bins
    max_slots = budget_bytes // (n_components * histogram_bytes + candidate_bytes)
    slots_per_tree = max(max_leaves // 2, 1)
    max_trees_by_rows = backend.max_tree_group_rows // n_global_rows
    max_group_size = max(1, min(max_trees, max_trees_by_rows, max_slots // slots_per_tree))
    n_groups = _divide_rounding_up(max_trees, max_group_size)
    tree_group_size = _divide_rounding_up(max_trees, n_groups)
    max_bitset_bins = features["n_bins"][features["kind"] == structs.PARTITION].max(initial=0)
    return HistogramLayout(
        n_histogram_bins=n_histogram_bins,
        n_bitset_words=_divide_rounding_up(int(max_bitset_bins), 32),
        tree_group_size=tree_group_size,
        n_slots=max(1, min(slots_per_tree * tree_group_size, max_slots)),
        budget_bytes=budget_bytes,
        n_components=n_components,
    )


@dataclass(frozen=True, eq=False)
class WorkspaceConfig:
    """The workspace settings that are constant during a fit. Arrays are on the host."""

    layout: HistogramLayout
    features: np.ndarray  # FEATURE (n_features,)
    tree_params: np.ndarray  # TREE_PARAMS (1,), without the fields that the backend writes
    grad_factors: np.ndarray  # float64 (n_outputs,): true gradient / stored gradient
    global_row_indices: np.ndarray | None  # int64 (n_rows,), in distributed training
    n_global_rows: int  # over all ranks
    estimated_max_leaves: int  # of one tree, including leaves that are pruned later
    max_static_nodes: int | None  # of a tree group that grows without a readback; else None
    subsample: float  # the fraction of rows that a tree is fitted to
    skips_zero_gradients: bool  # whether it pays to leave rows with a zero pair out of the roots
    n_sampled_features: int  # of each tree
    feature_weights: np.ndarray  # float64 (n_features,), for `compute_weighted_key`; or empty
    has_feature_mask: bool  # whether a node may use only some of its tree's features
    is_distributed: bool
    has_single_loss: bool  # whether a round is one tree, fitted to `Backend.compute_gradients`
    has_vector_leaves: bool  # whether every tree fits all outputs


@dataclass(eq=False)
class NodeTable:
    """An array with an entry for each node. ``NodeStorage.reserve_nodes`` replaces ``array``."""

    array: Array


class NodeStorage:
    """The node tables of a workspace and of its backend, which all have the same capacity."""

    def __init__(self, backend: Backend, capacity: int) -> None:
        self.capacity = capacity
        self._backend = backend
        self._tables: list[NodeTable] = []

    def create_table(self, dtype: Any, entry_shape: tuple[int, ...] = ()) -> NodeTable:
        """Allocate a zeroed table of shape ``(capacity, *entry_shape)``."""
        table = NodeTable(self._backend.zeros((self.capacity, *entry_shape), dtype))
        self._tables.append(table)
        return table

    def reserve_nodes(self, n_nodes: int) -> None:
        """Grow every table to at least ``n_nodes`` entries, and keep its contents."""
        if n_nodes <= self.capacity:
            return
        self.capacity = max(n_nodes, 2 * self.capacity)
        for table in self._tables:
            old_array = table.array
            shape = self.capacity, *old_array.shape[1:]
            table.array = self._backend.zeros(shape, old_array.dtype)
            self._backend.copy(old_array, table.array[: old_array.shape[0]])


class Workspace(Generic[BackendState]):
    """The arrays that every tree of a fit reuses. Only the node tables are ever reallocated.

    ``base_margins`` is (n_outputs, n_rows), or (n_outputs, 1) for the same margins in every row.
    """

    def __init__(
        self,
        backend: Backend,
        binned_matrix: BinnedMatrix,
        base_margins: np.ndarray,
        config: WorkspaceConfig,
    ) -> None:
        layout = config.layout
        self.backend: Final = backend
        self.binned_matrix = binned_matrix  # gets its tiles if the fit changes tier
        self.config: Final = config
        self.n_features: Final[int] = binned_matrix.columns.shape[0]
        self.n_rows: Final[int] = binned_matrix.columns.shape[1]
        self.n_outputs: Final = len(base_margins)

        # The settings that backends read most often. `config` describes them.
        self.n_histogram_bins: Final = layout.n_histogram_bins
        self.n_bitset_words: Final = layout.n_bitset_words
        self.tree_group_size: Final = layout.tree_group_size
        self.n_slots: Final = layout.n_slots
        self.estimated_max_leaves: Final = config.estimated_max_leaves
        self.max_nodes: Final = config.max_static_nodes or _MAX_NODE_COUNT
        self.subsample: Final = config.subsample
        self.is_subsampled: Final = config.subsample < 1 or config.skips_zero_gradients
        self.n_sampled_features: Final = config.n_sampled_features
        self.has_feature_mask: Final = config.has_feature_mask
        self.is_bounded: Final = bool(config.tree_params["is_bounded"][0])
        self.is_distributed: Final = config.is_distributed
        self.has_single_loss: Final = config.has_single_loss
        self.n_components: Final = layout.n_components
        self.component_index: Final = 0  # differs in a view of one component

        self.features: Final = backend.upload_array(config.features)
        self.feature_weights: Final = backend.upload_array(config.feature_weights)
        self.grad_factors: Final = backend.upload_array(config.grad_factors)
        row_indices = config.global_row_indices
        if row_indices is None:
            row_indices = np.empty(0, np.int64)
        self.global_row_indices: Final = backend.upload_array(row_indices)  # empty on one rank

        n_trees = self.tree_group_size
        # float64 (n_outputs, n_rows)
        self.margins: Final = backend.broadcast_margins(base_margins, self.n_rows)
        # For each output, the gradients and then the hessians.
        self.gradients: Final = backend.zeros((self.n_outputs, 2, self.n_rows), np.float32)
        self.round_state: Final = backend.zeros((1,), structs.ROUND_STATE)
        self.tree_params: Final = backend.upload_array(np.repeat(config.tree_params, n_trees))
        self.exponent_counts: Final = backend.zeros((n_trees, 2, structs.N_EXPONENTS), np.int64)
        # The backend decides the order of the words within a slot.
        # Component c has the `n_slots` histograms from `c * n_slots`.
        histogram_shape = (self.n_components * self.n_slots, self.n_histogram_bins, 2)
        self.histograms: Final = backend.zeros(histogram_shape, np.int64)

        # Tree t's features start at `t * sampled_features_stride`, which is 0 without sampling.
        has_sampling = self.n_sampled_features < self.n_features
        self.sampled_features_stride: Final = self.n_sampled_features if has_sampling else 0
        self.sampled_features: Final = backend.upload_array(
            np.zeros(n_trees * self.n_sampled_features, np.int32)
            if has_sampling
            else np.arange(self.n_features, dtype=np.int32)
        )
        # Entry `node * n_sampled_features + position` is 1 if the node may split on the feature at
        # that position of `sampled_features`. Nodes count from the histogram batch's first.
        mask_size = 2 * self.n_slots * self.n_features if self.has_feature_mask else 0
        self.feature_mask: Final = backend.zeros((mask_size,), np.uint8)

        self.node_storage: Final = NodeStorage(backend, capacity=4 * n_trees)
        self._nodes = self.node_storage.create_table(structs.NODE)
        self._category_bitsets = self.node_storage.create_table(np.uint32, (self.n_bitset_words,))
        self._node_row_counts = self.node_storage.create_table(np.int64)
        self._batch_offsets = self.node_storage.create_table(np.int32)

        self.backend_state: BackendState = backend.create_state(self)

    def create_view(self, **attributes: Any) -> "Workspace[BackendState]":
        """Return a workspace that shares everything with this one, apart from ``attributes``."""
        return _WorkspaceView(self, attributes)

    @property
    def nodes(self) -> Array:
        """The ``structs.NODE`` records of the current tree group, batch by batch."""
        return self._nodes.array

    @property
    def category_bitsets(self) -> Array:
        """Bit b of a node's words is set if bin b goes left. Valid where ``has_bitset`` is set."""
        return self._category_bitsets.array

    @property
    def node_row_counts(self) -> Array:
        """The row count of each node of the batch that was partitioned last."""
        return self._node_row_counts.array

    @property
    def batch_offsets(self) -> Array:
        """Batch b is ``nodes[batch_offsets[b] : batch_offsets[b + 1]]``."""
        return self._batch_offsets.array


class _WorkspaceView(Workspace):
    """A shallow copy. It follows the two attributes that change if a fit moves between backends."""

    def __init__(self, source: Workspace, attributes: dict[str, Any]) -> None:
        vars(self).update(vars(source) | attributes)
        self._source = source

    backend_state = property(lambda self: self._source.backend_state)
    binned_matrix: Any = property(lambda self: self._source.binned_matrix)


def build_view_histograms(
    workspace: Workspace, views: Sequence[Workspace], histogram_batch: HistogramBatch
) -> None:
    """Implement ``Backend.build_component_histograms`` with one call for each component."""
    for view in views:
        workspace.backend.build_histograms(view, histogram_batch)
