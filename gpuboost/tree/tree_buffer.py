"""Buffer finished trees in the backend's memory and download them in bulk, to keep a GPU busy."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpuboost.backends.protocol import Array, TreeBuffer
from gpuboost.backends.workspace import Workspace
from gpuboost.codegen import structs
from gpuboost.codegen.tracer import I64, F64Array, I64Array, RoundStateArray, run_if
from gpuboost.data.bin_edges import BinEdges
from gpuboost.data.schema import Schema
from gpuboost.model.forest import Forest
from gpuboost.tree.forest_builder import BinnedTrees, build_forest
from gpuboost.utils.arrays import compute_segment_offsets, concatenate_ranges

# The buffer's maximum capacity, in calls of `reserve_tree_groups`. It also bounds how long a
# diverged fit continues.
_MAX_RESERVATIONS = 64


class _Download(NamedTuple):
    """Consecutive tree groups on the host. Within a group, nodes are in level order."""

    group_outputs: list[range]  # the output indices of each tree group
    offsets: np.ndarray  # the first node of each tree group, and then the total
    nodes: np.ndarray
    category_bitsets: np.ndarray  # (len(nodes), n_bitset_words)
    vector_values: np.ndarray  # (len(nodes), n_outputs) with vector leaves; else no columns


def _store_vector_value(
    index: I64,
    node_values: F64Array,
    n_outputs: I64,
    round_state: RoundStateArray,
    tree_group_index: I64,
    offsets: I64Array,
    stored_values: F64Array,
) -> None:
    buffer_index = round_state["store_index"][0] + tree_group_index
    start = offsets[buffer_index] * n_outputs

    def copy_value(index: I64) -> None:
        stored_values[start + index] = node_values[index]

    run_if(start + index < offsets[buffer_index + 1] * n_outputs, copy_value, index)


def _separate_trees(download: _Download) -> BinnedTrees:
    """Reorder nodes tree by tree, with ``left`` relative to the root. Modifies ``download``."""
    nodes = download.nodes
    category_bitsets = download.category_bitsets
    group_sizes = np.array([len(outputs) for outputs in download.group_outputs])
    group_indices = np.repeat(np.arange(len(group_sizes)), np.diff(download.offsets))
    tree_indices = compute_segment_offsets(group_sizes)[group_indices] + nodes["tree"]
    node_counts = np.bincount(tree_indices)
    if group_sizes.max() > 1:
        order = np.argsort(tree_indices, kind="stable")
        indices_in_tree = np.empty(len(nodes), np.int32)
        indices_in_tree[order] = concatenate_ranges(np.zeros_like(node_counts), node_counts)
        left_children = download.offsets[group_indices] + nodes["left"]
        nodes["left"] = np.where(nodes["left"] >= 0, indices_in_tree[left_children], -1)
        nodes = structs.view_as_bytes(nodes)[order].view(nodes.dtype)
        category_bitsets = category_bitsets[order]
    first_outputs = np.array([outputs.start for outputs in download.group_outputs])
    output_indices = concatenate_ranges(first_outputs, group_sizes)
    has_bitset = (nodes["left"] >= 0) & (nodes["has_bitset"] != 0)
    # A tree with vector leaves is a group of its own, so its nodes were not reordered.
    values = download.vector_values if download.vector_values.shape[1] else nodes["value"].copy()
    return BinnedTrees(output_indices, node_counts, nodes, category_bitsets[has_bitset], values)


class TreeStore:
    """Owns the ``TreeBuffer`` of a fit, and converts its contents to ``Forest`` objects."""

    def __init__(self, workspace: Workspace, bin_edges: BinEdges, schema: Schema) -> None:
        self.workspace = workspace
        self.backend = workspace.backend
        self.bin_edges = bin_edges
        self.schema = schema
        self.forests: list[Forest] = []  # in training order; the caller removes what it has read
        # The first tree with a value that is not finite, counted over all stored trees.
        self.first_diverged_tree: int | None = None
        self._n_converted_trees = 0
        self._policy = self.backend.get_tree_buffer_policy(workspace.config.layout)
        self._n_vector_values = workspace.n_outputs if workspace.config.has_vector_leaves else 0
        self._bytes_per_node = (
            structs.NODE.itemsize + 4 * workspace.n_bitset_words + 8 * self._n_vector_values
        )
        self._downloads: list[_Download] = []  # not yet converted
        self._buffered_outputs: list[range] = []  # of each tree group in `buffer`
        self._n_reserved_nodes = 0
        self._allocate_buffer(n_tree_groups=0, max_nodes=0)

    def get_max_nodes(self) -> int:
        """Return the buffer's capacity limit. Only a single larger reservation exceeds it."""
        return self._policy.max_bytes // self._bytes_per_node

    def _allocate_buffer(self, n_tree_groups: int, max_nodes: int) -> None:
        """Allocate ``buffer`` for as many reservations of this size as the policy allows."""
        policy = self._policy
        reservation_bytes = max(max_nodes, 1) * self._bytes_per_node
        n_reservations = max(policy.target_bytes // reservation_bytes, policy.min_reservations)
        n_reservations = min(n_reservations, self.get_max_nodes() // max(max_nodes, 1))
        n_reservations = min(max(n_reservations, 1), _MAX_RESERVATIONS)
        capacity = n_reservations * max_nodes
        self._stored_values = self.backend.empty((capacity, self._n_vector_values), np.float64)
        self.buffer = TreeBuffer(
            offsets=self.backend.zeros((_MAX_RESERVATIONS * n_tree_groups + 1,), np.int64),
            stored_nodes=self.backend.empty((capacity,), structs.NODE),
            stored_bitsets=self.backend.empty((capacity, self.workspace.n_bitset_words), np.uint32),
        )

    def reserve_tree_groups(self, group_outputs: Sequence[range], max_nodes: int) -> int:
        """Reserve ``max_nodes`` nodes in ``buffer``, and return the first tree group's index.

        ``group_outputs`` has the output indices of each tree group. A full ``buffer`` is downloaded
        first. It is replaced only if ``max_nodes`` exceeds its capacity.
        """
        capacity = len(self.buffer.stored_nodes)
        n_tree_groups = len(self._buffered_outputs) + len(group_outputs)
        has_free_nodes = self._n_reserved_nodes + max_nodes <= capacity
        has_free_offsets = n_tree_groups < len(self.buffer.offsets)
        if not has_free_nodes or not has_free_offsets:
            self._convert_downloads()  # overlaps with the rounds that a GPU is still running
            self._download_buffer()
            if not self._policy.defers_conversion:
                self._convert_downloads()
            if max_nodes > capacity:
                self._allocate_buffer(len(group_outputs), max_nodes)
        first_index = len(self._buffered_outputs)
        self._n_reserved_nodes += max_nodes
        self._buffered_outputs.extend(group_outputs)
        return first_index

    def store_vector_values(self, node_values: Array, tree_group_index: int) -> None:
        """Store the (n_nodes, n_outputs) values of a tree that ``store_trees`` has just stored."""
        self.backend.launch_elementwise(
            _store_vector_value,
            len(node_values) * self._n_vector_values,
            node_values,
            self._n_vector_values,
            self.workspace.round_state,
            tree_group_index,
            self.buffer.offsets,
            self._stored_values,
        )

    def _download_buffer(self) -> None:
        """Move the contents of ``buffer`` to ``_downloads``."""
        if not self._buffered_outputs:
            return
        buffer = self.buffer
        offsets = self.backend.download_array(buffer.offsets[: len(self._buffered_outputs) + 1])
        n_nodes = offsets[-1]
        node_tables = (buffer.stored_nodes, buffer.stored_bitsets, self._stored_values)
        arrays = self.backend.download_arrays([table[:n_nodes] for table in node_tables])
        self._downloads.append(_Download(self._buffered_outputs, offsets, *arrays))
        self._buffered_outputs = []
        self._n_reserved_nodes = 0

    def add_forest(self, forest: Forest) -> None:
        """Append to ``forests``, and record the first tree that diverged."""
        value_sums = forest.value.reshape(len(forest.left), -1).sum(axis=1)
        is_finite = np.isfinite(value_sums + forest.gain + forest.cover)
        if self.first_diverged_tree is None and not is_finite.all():
            tree_index = forest.node_tree_indices[is_finite.argmin()]
            self.first_diverged_tree = self._n_converted_trees + int(tree_index)
        self._n_converted_trees += len(forest.tree_sizes)
        self.forests.append(forest)

    def _convert_downloads(self) -> None:
        """Move ``_downloads`` to ``forests``."""
        for download in self._downloads:
            self.add_forest(build_forest(_separate_trees(download), self.bin_edges, self.schema))
        self._downloads = []

    def fetch_trees(self) -> None:
        """Move every stored tree to ``forests``."""
        self._convert_downloads()  # overlaps with the rounds that a GPU is still running
        self._download_buffer()
        self._convert_downloads()
