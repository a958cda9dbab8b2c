"""The device arrays and graphs that only the CUDA backend keeps during a fit.

Graphs hold the addresses of these arrays, so each is allocated once. The kernels' headers describe
their contents.
"""

from collections.abc import Hashable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gpuboost.backends.cuda.arrays import DeviceArray
from gpuboost.backends.cuda.graphs import RecordedGraph
from gpuboost.backends.protocol import NodeArrays
from gpuboost.backends.workspace import NodeTable, Workspace
from gpuboost.codegen import structs

_MAX_NARROW_NODES = 1 << 15  # a uint16 node id reserves one bit for row sampling


class TileSet(NamedTuple):
    """Tiles of one bin type and width. See ``tiles``."""

    tiles: DeviceArray  # (n_tiles, n_rows, width), uint8 or uint16
    tile_features: DeviceArray  # (n_tiles, width); -1 pads a tile


class RowLists(NamedTuple):
    """The rows of a batch's histogram tasks, task by task. See row_lists.cu."""

    rows: DeviceArray  # int32
    gradient_pairs: DeviceArray  # int64


class LossguideBuffers(NamedTuple):
    """The best-first queue and the tree that it selects. See lossguide.cu."""

    queue: DeviceArray
    priorities: DeviceArray
    queue_size: DeviceArray
    gaps: DeviceArray
    new_ranks: DeviceArray
    ranks: NodeTable
    pruned_tree: NodeArrays


class CudaState:
    """``Workspace.backend_state`` of the CUDA backend.

    Large arrays are allocated on first use. The state must not refer to its workspace: a reference
    cycle would keep device memory until the next garbage collection.
    """

    def __init__(self, workspace: Workspace) -> None:
        self._backend = workspace.backend
        self._n_node_ids = workspace.tree_group_size * workspace.n_rows
        self._n_slots = workspace.n_slots
        self._n_sampled_features = workspace.n_sampled_features
        has_narrow_ids = workspace.max_nodes <= _MAX_NARROW_NODES
        self.node_id_dtype = np.dtype(np.uint16 if has_narrow_ids else np.uint32)
        self.splits = workspace.node_storage.create_table(structs.SPLIT)
        self.tasks = workspace.node_storage.create_table(structs.HISTOGRAM_TASK)
        self.task_costs = workspace.node_storage.create_table(np.int64)
        self.cursors = workspace.node_storage.create_table(np.int32)
        self.has_open_nodes = workspace.backend.empty((1,), np.int32)
        # A key's graph, or None between its first and second call.
        self.graphs: dict[Hashable, RecordedGraph | None] = {}
        self.row_lists: dict[int, RowLists] = {}  # by capacity
        self.page_row_counts: dict[int, NodeTable] = {}  # by the page's first row
        self.is_repacking_decided = False
        self.sampled_tiles: TileSet | None = None  # of the current tree's features, if repacked
        self.lossguide_buffers: LossguideBuffers | None = None

    @cached_property
    def node_ids(self) -> DeviceArray:
        """The current node of each row in each tree, flattened from (n_trees, n_rows)."""
        return self._backend.zeros((self._n_node_ids,), self.node_id_dtype)

    @cached_property
    def sparse_totals(self) -> DeviceArray:
        """The gradient sum and the hessian sum of each task's rows. See sparse.cu."""
        return self._backend.zeros((self._n_slots, 2), np.int64)

    @cached_property
    def candidates(self) -> DeviceArray:
        """The best split of each sampled feature, for each node of a histogram batch."""
        shape = (2 * self._n_slots, self._n_sampled_features)
        return self._backend.zeros(shape, structs.SPLIT_CANDIDATE)


CudaWorkspace = Workspace[CudaState]
