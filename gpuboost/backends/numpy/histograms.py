"""Build histograms: the sums of a node's quantized gradients and hessians, by feature and bin.

``Workspace.histograms`` is indexed as ``[slot, bin_offset + bin, statistic]``, where statistic 0 is
the gradient and 1 is the hessian.
"""

import numpy as np

from gpuboost.backends.numpy.sparse import compute_sparse_histograms
from gpuboost.backends.numpy.state import NumpyWorkspace
from gpuboost.backends.protocol import HistogramBatch, SparseColumns
from gpuboost.formulas.quantize import unpack_gradient_pair


def list_histogram_tasks(
    workspace: NumpyWorkspace, histogram_batch: HistogramBatch
) -> tuple[np.ndarray, np.ndarray]:
    """Return the nodes to build from rows, and their siblings (if any) to derive by subtraction."""
    batch = histogram_batch.batch
    batch_start, batch_end = workspace.batch_offsets[batch : batch + 2]
    batch_nodes = np.arange(batch_start, batch_end)
    tasks = slice(histogram_batch.first_task, histogram_batch.first_task + histogram_batch.n_tasks)
    if not histogram_batch.uses_subtraction:
        return batch_nodes[tasks], batch_nodes[:0]
    left_nodes = batch_nodes[0::2][tasks]
    right_nodes = batch_nodes[1::2][tasks]
    row_counts = workspace.node_row_counts
    is_right_smaller = row_counts[right_nodes - batch_start] < row_counts[left_nodes - batch_start]
    built_nodes = np.where(is_right_smaller, right_nodes, left_nodes)
    derived_nodes = np.where(is_right_smaller, left_nodes, right_nodes)
    return built_nodes, derived_nodes


def select_features(workspace: NumpyWorkspace, feature_indices: np.ndarray) -> None:
    """Do nothing: ``build_histograms`` reads ``sampled_features`` directly."""


def _select_task_rows(
    workspace: NumpyWorkspace, built_nodes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the sampled rows in ``built_nodes``, and each one's position in ``built_nodes``."""
    state = workspace.backend_state
    node_tasks = np.full(len(workspace.nodes), -1)
    node_tasks[built_nodes] = np.arange(len(built_nodes))
    row_tasks = node_tasks[state.row_node_indices]
    is_selected = row_tasks >= 0
    if workspace.is_subsampled:
        is_selected &= state.row_sample_mask
    row_indices = np.flatnonzero(is_selected)
    return row_indices, row_tasks[row_indices]


def build_histograms(workspace: NumpyWorkspace, histogram_batch: HistogramBatch) -> None:
    """Assign slots to the batch's nodes, and fill those of the nodes that are built from rows.

    A derived node takes its parent's slot, from which ``find_splits`` subtracts the sibling.
    """
    nodes = workspace.nodes
    built_nodes, derived_nodes = list_histogram_tasks(workspace, histogram_batch)
    n_tasks = len(built_nodes)
    slots = histogram_batch.first_slot + np.arange(n_tasks)
    nodes["slot"][built_nodes] = slots
    nodes["slot"][derived_nodes] = nodes["slot"][nodes["parent"][derived_nodes]]

    row_indices, row_tasks = _select_task_rows(workspace, built_nodes)
    gradient_pairs = workspace.backend_state.gradient_pairs[workspace.component_index, row_indices]
    # `bincount` adds in float64, which is exact here: no sum of quantized values reaches 2**53.
    grad_and_hess = np.array(unpack_gradient_pair(gradient_pairs), np.float64)

    columns = workspace.binned_matrix.columns
    if isinstance(columns, SparseColumns):
        for statistic, row_values in enumerate(grad_and_hess):
            workspace.histograms[slots, :, statistic] = compute_sparse_histograms(
                columns, row_indices, row_tasks, row_values, n_tasks, workspace.n_histogram_bins
            )
        return
    for feature in workspace.sampled_features:
        bin_offset = workspace.features["bin_offset"][feature]
        n_bins = workspace.features["n_bins"][feature]
        feature_bins = slice(bin_offset, bin_offset + n_bins)
        flat_indices = row_tasks * n_bins + columns[feature][row_indices]
        for statistic, row_values in enumerate(grad_and_hess):
            sums = np.bincount(flat_indices, row_values, n_tasks * n_bins)
            workspace.histograms[slots, feature_bins, statistic] = sums.reshape(n_tasks, n_bins)
