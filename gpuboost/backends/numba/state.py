"""The buffers that only the Numba backend keeps during a fit.

Recorded call sequences hold the addresses of these arrays, so each is allocated once.
"""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from gpuboost.backends.numba.runtime.thread_pool import RecordedCalls
from gpuboost.backends.workspace import NodeTable, Workspace
from gpuboost.codegen import structs


class FeatureGroupLayout(NamedTuple):
    """The units of work of histogram building and split search. See ``feature_groups``."""

    groups: np.ndarray
    bundled_features: np.ndarray  # BUNDLED_FEATURE_DTYPE (n_features,), group by group
    sampled_positions: np.ndarray  # positions in `Workspace.sampled_features`, group by group


class RowPartitions(NamedTuple):
    """The row indices of each node. See ``partition``."""

    rows: np.ndarray  # uint32 (n_trees, 2, padded n_rows)
    spans: NodeTable  # uint32 (n_shards, 2) for each node


class HistogramBuffers(NamedTuple):
    """The working memory of ``build_histograms`` on dense data, with an entry for each thread."""

    thread_buffers: tuple
    partial_histograms: np.ndarray  # for a work item whose first rows belong to another thread
    partial_targets: np.ndarray  # the slot (or -1) and the feature group of each partial histogram


class LaneBuffers(NamedTuple):
    """The working memory of ``lane_histograms``. All but the first have a row for each thread."""

    lane_pairs: np.ndarray  # int64 (n_lane_groups, n_rows, N_LANES)
    sums: np.ndarray  # the bundle histograms, and one more as scratch; zero between uses
    rows: np.ndarray  # of the current block, as are the next two
    bins: np.ndarray
    pairs: np.ndarray


class SplitSearch(NamedTuple):
    """The constants and the working memory of ``find_splits``."""

    packing_shift: int
    best_splits: np.ndarray  # for each thread and node
    thread_buffers: tuple


class SimdTreeBuffers(NamedTuple):
    """A tree group packed for SIMD evaluation, with a row for each tree."""

    splits: np.ndarray
    leaf_values: np.ndarray
    split_counts: np.ndarray
    layout_scratch: np.ndarray


class NumbaState:
    """``Workspace.backend_state`` of the Numba backend.

    An attribute that starts as None is built on first use, by the module that reads it.
    """

    def __init__(self, workspace: Workspace) -> None:
        # A key maps to None between its first call and its recording.
        self.recorded_calls: dict[Hashable, RecordedCalls | None] = {}
        # The current tree group's values, which replayed calls read from here.
        self.first_counter = np.zeros(1, np.uint64)
        self.learning_rate = np.zeros(1, np.float64)
        # 1 if a tree of the current group has `has_wide_values`. It selects the histogram layout.
        self.needs_wide_sums = np.zeros(1, np.int64)
        n_gradient_vectors = workspace.tree_group_size * workspace.n_components
        self.gradient_pairs = np.zeros((n_gradient_vectors, workspace.n_rows), np.int64)
        self.tasks = workspace.node_storage.create_table(structs.HISTOGRAM_TASK)
        self.task_costs = workspace.node_storage.create_table(np.int64)
        self.task_totals = np.zeros(2, np.int64)  # the batch's task count and total cost
        # See `binned_trees`. A fit may have matrices with and without SIMD support.
        self.simd_strategy_flags = np.zeros(3, np.int64)
        self.scalar_strategy_flags = np.zeros(3, np.int64)
        self.feature_group_layout: FeatureGroupLayout | None = None
        self.row_partitions: RowPartitions | None = None
        self.n_histogram_threads: int | None = None
        self.histogram_buffers: HistogramBuffers | None = None
        self.lane_buffers: LaneBuffers | None = None
        self.vector_search_buffers: tuple | None = None
        self.split_search: SplitSearch | None = None
        self.simd_tree_buffers: SimdTreeBuffers | None = None
        self.traversal_steps: NodeTable | None = None


NumbaWorkspace = Workspace[NumbaState]
