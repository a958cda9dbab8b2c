"""Build the histograms of a dense matrix, as ``numpy.histograms`` specifies."""

from typing import Any, cast

import numpy as np

from gpuboost.backends.baseline.control_flow import (
    assign_variable,
    branch_if,
    create_variable,
    iter_range,
)
from gpuboost.backends.baseline.kernel import Kernel, run_in_ranges
from gpuboost.backends.baseline.state import BaselineState
from gpuboost.backends.numpy import histograms as numpy_histograms
from gpuboost.backends.numpy.state import NumpyWorkspace
from gpuboost.backends.protocol import Backend, HistogramBatch, SparseColumns
from gpuboost.formulas.math import maximum, minimum
from gpuboost.formulas.quantize import unpack_gradient_pair

_BLOCK_ROWS = 1 << 14
_GROUP_SIZES = (7, 3, 1)  # of the features that share one pass over a block


def list_task_arguments(workspace: NumpyWorkspace, histogram_batch: HistogramBatch) -> tuple:
    """Return the kernel arguments from which ``Tasks`` is created."""
    batch, first_task, max_tasks, _, uses_subtraction = map(int, histogram_batch)
    arrays = workspace.batch_offsets, workspace.node_row_counts
    return batch, first_task, max_tasks, 1 + uses_subtraction, *arrays


class Tasks:
    """The tasks of a histogram batch, in a kernel."""

    def __init__(
        self,
        batch: Any,
        first_task: Any,
        max_tasks: Any,
        nodes_per_task: Any,
        batch_offsets: Any,
        row_counts: Any,
    ) -> None:
        self.max_count = max_tasks
        self.nodes_per_task = nodes_per_task
        self.batch_end = batch_offsets[batch + 1].astype(np.int64)
        self._batch_start = batch_offsets[batch].astype(np.int64)
        self._first_task = first_task
        self._row_counts = row_counts
        n_batch_tasks = (self.batch_end - self._batch_start) // nodes_per_task
        self.count = maximum(minimum(n_batch_tasks - first_task, max_tasks), 0)

    def get_nodes(self, task: Any) -> tuple[Any, Any]:
        """Return the node to build from rows, and the one to derive. They are equal if none is."""
        left = (self._first_task + task) * self.nodes_per_task
        right = left + self.nodes_per_task - 1
        built = np.where(self._row_counts[right] < self._row_counts[left], right, left)
        return self._batch_start + built, self._batch_start + left + right - built


@Kernel
def _assign_slots(first_slot: Any, nodes: Any, built_slots: Any, *task_arguments: Any) -> None:
    tasks = Tasks(*task_arguments)
    for node_index in iter_range(tasks.batch_end):
        built_slots[node_index] = -1
    for task in iter_range(tasks.count):
        built, derived = tasks.get_nodes(task)
        with branch_if(derived != built):
            nodes["slot"][derived] = nodes["slot"][nodes["parent"][derived]]
        nodes["slot"][built] = built_slots[built] = (first_slot + task).astype(np.int32)


@Kernel
def _select_rows(
    begin: Any,
    end: Any,
    slot_size: Any,
    built_slots: Any,
    n_rows: Any,
    row_node_indices: Any,
    is_subsampled: Any,
    row_sample_mask: Any,
    selected_rows: Any,
    selected_counts: Any,
) -> None:
    """List the built nodes' rows in the blocks ``begin`` to ``end``, each from its first row."""
    for block in iter_range(begin, end):
        start = block * _BLOCK_ROWS
        position = create_variable(start)
        for row in iter_range(start, minimum(start + _BLOCK_ROWS, n_rows)):
            slot = built_slots[row_node_indices[row]].astype(np.int64)
            selected_rows["row"][position] = row.astype(np.uint32)
            selected_rows["slot_offset"][position] = (slot * slot_size).astype(np.uint32)
            is_selected = (slot >= 0) & (row_sample_mask[row] >= is_subsampled)
            assign_variable(position, position + is_selected.astype(np.int64))
        selected_counts[block] = position - start


@Kernel
def _accumulate_features(
    begin: Any,
    end: Any,
    first_slot: Any,
    slot_size: Any,
    n_rows: Any,
    selected_rows: Any,
    selected_counts: Any,
    gradient_pairs: Any,
    sampled_features: Any,
    features: Any,
    columns: Any,
    histograms: Any,
    *task_arguments: Any,
) -> None:
    """Sum ``sampled_features[begin:end]``, over one block of the selected rows at a time."""

    def add_block(block: Any, first_position: Any, n_features: int) -> None:
        indices = [sampled_features[first_position + k].astype(np.int64) for k in range(n_features)]
        bin_offsets = [features[index]["bin_offset"].astype(np.int64) for index in indices]
        for i in iter_range(block * _BLOCK_ROWS, block * _BLOCK_ROWS + selected_counts[block]):
            row, slot_offset = (
                selected_rows[i][name].astype(np.int64) for name in selected_rows.dtype.names
            )
            grad, hess = unpack_gradient_pair(gradient_pairs[row])
            for feature_index, bin_offset in zip(indices, bin_offsets, strict=True):
                bin_index = columns[feature_index * n_rows + row].astype(np.int64)
                index = slot_offset + 2 * (bin_offset + bin_index)
                sums = histograms[index] + grad, histograms[index + 1] + hess
                histograms[index], histograms[index + 1] = sums

    n_tasks = Tasks(*task_arguments).count
    for position in iter_range(begin, end):
        feature = features[sampled_features[position]]
        for slot in iter_range(first_slot, first_slot + n_tasks):
            start = slot * slot_size + 2 * feature["bin_offset"].astype(np.int64)
            for index in iter_range(2 * feature["n_bins"]):
                histograms[start + index] = 0
    for block in iter_range((n_rows + _BLOCK_ROWS - 1) // _BLOCK_ROWS):
        position = begin
        for group_size in _GROUP_SIZES:
            n_groups = (end - position) // group_size
            for group in iter_range(n_groups):
                add_block(block, position + group * group_size, group_size)
            position = position + n_groups * group_size


def build_histograms(
    backend: Backend, workspace: NumpyWorkspace, histogram_batch: HistogramBatch
) -> None:
    columns = workspace.binned_matrix.columns
    if isinstance(columns, SparseColumns):
        numpy_histograms.build_histograms(workspace, histogram_batch)
        return
    state = cast(BaselineState, workspace.backend_state)
    n_rows = workspace.n_rows
    first_slot = int(histogram_batch.first_slot)
    slot_size = 2 * workspace.n_histogram_bins
    task_arguments = list_task_arguments(workspace, histogram_batch)
    built_slots = np.empty(len(workspace.nodes), np.int32)
    _assign_slots(first_slot, workspace.nodes, built_slots, *task_arguments)
    selected_counts = np.empty(-(-n_rows // _BLOCK_ROWS), np.int64)
    run_in_ranges(
        _select_rows,
        backend.n_threads,
        len(selected_counts),
        2 * _BLOCK_ROWS,
        slot_size,
        built_slots,
        n_rows,
        state.row_node_indices,
        np.bool_(workspace.is_subsampled),
        state.row_sample_mask,
        state.selected_rows,
        selected_counts,
    )
    run_in_ranges(
        _accumulate_features,
        backend.n_threads,
        workspace.n_sampled_features,
        n_rows / 2,
        first_slot,
        slot_size,
        n_rows,
        state.selected_rows,
        selected_counts,
        state.gradient_pairs[workspace.component_index],
        workspace.sampled_features,
        workspace.features,
        columns,
        workspace.histograms,
        *task_arguments,
    )
