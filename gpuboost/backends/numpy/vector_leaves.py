"""Score the splits of a tree with vector leaves, and sum every output's gradients by node.

``protocol.VectorSearch`` defines the candidates. In arrays of sums, the last axis has two entries:
the gradient sum and the hessian sum.
"""

import numpy as np

from gpuboost.backends.numpy.histograms import list_histogram_tasks
from gpuboost.backends.numpy.state import NumpyWorkspace
from gpuboost.backends.protocol import HistogramBatch, NodeArrays, VectorSearch
from gpuboost.codegen import structs
from gpuboost.formulas import gain
from gpuboost.formulas.quantize import quantize_leaf_pair


def _list_left_sums(histograms: np.ndarray, kind: int) -> np.ndarray:
    """Convert (n_components, n_nodes, n_bins, 2) to the same with candidates in place of bins."""
    missing_sums = histograms[:, :, :1]
    value_sums = histograms[:, :, 1:]
    if kind != structs.ONE_HOT:
        value_sums = np.cumsum(value_sums[:, :, :-1], axis=2)
    position_sums = np.concatenate([np.zeros_like(missing_sums), value_sums], axis=2)
    left_sums = np.stack([position_sums, position_sums + missing_sums], axis=3)
    return left_sums.reshape(*histograms.shape[:2], -1, 2)


def _score_candidates(
    left_sums: np.ndarray, node_indices: np.ndarray, direction: int, search: VectorSearch
) -> tuple[np.ndarray, np.ndarray]:
    """Return the scores and the left covers, each (n_nodes, n_candidates)."""
    # Position 0 only separates the missing values, which a monotone constraint does not order.
    directions = np.where(np.arange(left_sums.shape[2]) < 2, 0, direction)
    scores = np.zeros(left_sums.shape[1:3])
    left_covers = np.zeros_like(scores)
    covers = np.zeros((len(node_indices), 1))
    for component, params in enumerate(search.component_params):
        left_grad, left_hess = np.moveaxis(left_sums[component].astype(np.float64), 2, 0)
        grad, hess = search.node_sums[node_indices, component].T[..., None].astype(np.float64)
        if params["is_bounded"]:
            lower, upper = search.node_bounds[node_indices, component].T[..., None]
            scores += gain.compute_bounded_component_score(
                left_grad, left_hess, grad, hess, lower, upper, directions, params
            )
        else:
            scores += gain.compute_component_score(left_grad, left_hess, grad, hess, params)
        left_covers += gain.compute_node_cover(left_hess, params)
        covers += gain.compute_node_cover(hess, params)
    min_cover = search.component_params["min_hess"][0] * len(search.component_params)
    return gain.validate_vector_score(scores, left_covers, covers, min_cover), left_covers


def score_vector_splits(
    workspace: NumpyWorkspace, histogram_batch: HistogramBatch, search: VectorSearch
) -> None:
    """Complete the batch's histograms, and write each node's best candidate of each feature."""
    slots = workspace.nodes["slot"]
    all_histograms = workspace.histograms.reshape(workspace.n_components, workspace.n_slots, -1, 2)
    built_nodes, derived_nodes = list_histogram_tasks(workspace, histogram_batch)
    if histogram_batch.uses_subtraction:
        all_histograms[:, slots[derived_nodes]] -= all_histograms[:, slots[built_nodes]]

    node_indices = np.sort(np.concatenate([built_nodes, derived_nodes]))
    n_nodes = len(node_indices)
    if not n_nodes:  # the batch's width was only an upper bound
        return
    node_range = np.arange(n_nodes)
    for sample_index, feature in enumerate(workspace.sampled_features):
        bin_offset, n_bins, kind, _, direction = workspace.features[feature].tolist()
        histograms = all_histograms[:, slots[node_indices], bin_offset : bin_offset + n_bins]
        if kind == structs.PARTITION:
            keys = search.category_keys[:n_nodes, search.category_offsets[feature] :][:, :n_bins]
            sorted_bins = (keys & 0xFFFF).astype(np.int64)
            category_counts = sorted_bins[:, :1].copy()
            sorted_bins[:, 0] = 0
            histograms = histograms[:, node_range[:, None], sorted_bins]
        left_sums = _list_left_sums(histograms, kind)
        scores, left_covers = _score_candidates(left_sums, node_indices, direction, search)
        if kind == structs.PARTITION:
            positions = np.arange(scores.shape[1]) // 2
            set_sizes = np.minimum(positions, category_counts - positions)
            scores[set_sizes > search.component_params["max_cat_threshold"][0]] = gain.NO_SPLIT
        if workspace.has_feature_mask:
            mask = workspace.feature_mask[sample_index :: workspace.n_sampled_features][:n_nodes]
            scores[mask == 0] = gain.NO_SPLIT
        best_candidates = scores.argmax(axis=1)  # the first of equal scores
        search.scores[:n_nodes, sample_index] = scores[node_range, best_candidates]
        search.candidates[:n_nodes, sample_index] = best_candidates
        search.left_covers[:n_nodes, sample_index] = left_covers[node_range, best_candidates]


def sum_node_gradients(
    workspace: NumpyWorkspace,
    tree: NodeArrays,
    row_leaves: np.ndarray,
    scales: np.ndarray,
    node_sums: np.ndarray,
) -> None:
    """Sum the quantized gradients by leaf, and then add up the children of each split."""
    node_sums[:] = 0
    row_indices = np.flatnonzero(row_leaves >= 0)
    for output, (grad, hess) in enumerate(workspace.gradients):
        pairs = quantize_leaf_pair(grad[row_indices], hess[row_indices], *scales[output])
        for statistic, values in enumerate(pairs):
            np.add.at(node_sums[:, output, statistic], row_leaves[row_indices], values)
    left_children = tree.nodes["left"][: tree.n_nodes[0]]
    for node in np.flatnonzero(left_children >= 0)[::-1]:  # children follow their parent
        node_sums[node] = node_sums[left_children[node]] + node_sums[left_children[node] + 1]
