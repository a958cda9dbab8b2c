"""Find the best split of each node in its histogram, and create the children.

A *candidate* is a set of bins to send left. Bin 0 holds the missing values, and the others are the
*value bins*. For one feature, the sets of value bins are numbered by *position*::

    position   ORDERED      ONE_HOT   PARTITION
    0          none         none      none
    1          bin 1        bin 1     the category with the lowest weight
    2          bins 1-2     bin 2     the category with the highest weight
    3          bins 1-3     bin 3     the two lowest
    4          bins 1-4     bin 4     the two highest

Candidate ``2 * position`` sends the missing values right, and ``2 * position + 1`` sends them left.
Ties go to the lowest feature, and then to the lowest candidate.

In arrays of sums, the last axis has two entries: the gradient sum and the hessian sum.
"""

from typing import NamedTuple

import numpy as np

from gpuboost.backends.numpy.histograms import list_histogram_tasks
from gpuboost.backends.numpy.state import NumpyWorkspace
from gpuboost.backends.protocol import HistogramBatch
from gpuboost.codegen import structs
from gpuboost.formulas import gain


class _FeatureSplits(NamedTuple):
    """The best split of each node on one feature. ``structs.NODE`` describes the routing fields."""

    scores: np.ndarray  # float64 (n_nodes,)
    left_sums: np.ndarray  # int64 (n_nodes, 2)
    missing_left: np.ndarray
    low: np.ndarray
    span: np.ndarray
    left_bin_mask: np.ndarray | None  # bool (n_nodes, n_bins), for a PARTITION feature


def _unpack_sums(sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the gradient sums and the hessian sums as float64, which is exact."""
    return sums[..., 0].astype(np.float64), sums[..., 1].astype(np.float64)


def _sort_categories(category_sums: np.ndarray, tree_params: np.void) -> np.ndarray:
    """Return (n_nodes, n_ranks, 2) category indices, by ascending and by descending weight.

    Categories without rows in the node are last in both orders, so they always go right.
    """
    grad, hess = _unpack_sums(category_sums)
    weights = gain.compute_node_weight(grad, hess, tree_params)
    has_rows = category_sums[..., 1:] > 0
    sort_keys = np.where(has_rows, weights[..., None] * [1.0, -1.0], np.inf)
    return np.argsort(sort_keys, axis=1, kind="stable")[:, : tree_params["max_cat_threshold"]]


def _sum_category_prefixes(category_sums: np.ndarray, category_order: np.ndarray) -> np.ndarray:
    """Return the (n_nodes, 2 * n_ranks, 2) sums of both orders' prefixes, by position."""
    n_nodes = len(category_sums)
    sorted_sums = category_sums[np.arange(n_nodes)[:, None, None], category_order]
    has_rows = sorted_sums[..., 1:] > 0
    return np.cumsum(np.where(has_rows, sorted_sums, 0), axis=1).reshape(n_nodes, -1, 2)


def _build_left_bin_mask(
    category_order: np.ndarray, positions: np.ndarray, n_bins: int
) -> np.ndarray:
    """Return bool (n_nodes, n_bins): the category bins that each node's position sends left."""
    n_nodes, n_ranks, _ = category_order.shape
    node_range = np.arange(n_nodes)
    last_ranks, order_indices = np.divmod(positions - 1, 2)
    sorted_bins = category_order[node_range, :, order_indices] + 1
    left_bin_mask = np.zeros((n_nodes, n_bins), bool)
    left_bin_mask[node_range[:, None], sorted_bins] = np.arange(n_ranks) <= last_ranks[:, None]
    return left_bin_mask


def _list_candidate_sums(value_sums: np.ndarray, missing_sums: np.ndarray) -> np.ndarray:
    """Return each candidate's left sums, from the ``value_sums`` of positions 1 and above."""
    position_sums = np.concatenate([np.zeros_like(missing_sums), value_sums], axis=1)
    candidate_sums = np.stack([position_sums, position_sums + missing_sums], axis=2)
    return candidate_sums.reshape(len(value_sums), -1, 2)


def _score_candidates(
    left_sums: np.ndarray,
    node_sums: np.ndarray,
    nodes: np.ndarray,
    direction: int,
    tree_params: np.void,
) -> np.ndarray:
    """Return (n_nodes, n_candidates) scores, with ``NO_SPLIT`` for an invalid candidate."""
    left_grad, left_hess = _unpack_sums(left_sums)
    grad, hess = _unpack_sums(node_sums)
    if not tree_params["is_bounded"]:
        return gain.compute_split_score(left_grad, left_hess, grad, hess, tree_params)
    # Position 0 only separates the missing values, which a monotone constraint does not order.
    directions = np.where(np.arange(left_sums.shape[1]) < 2, 0, direction)
    lower = nodes["lower"][:, None]
    upper = nodes["upper"][:, None]
    return gain.compute_bounded_split_score(
        left_grad, left_hess, grad, hess, lower, upper, directions, tree_params
    )


def _find_feature_splits(
    histograms: np.ndarray, nodes: np.ndarray, kind: int, direction: int, tree_params: np.void
) -> _FeatureSplits:
    """Search one feature's (n_nodes, n_bins, 2) ``histograms``, which belong to ``nodes``."""
    n_nodes, n_bins, _ = histograms.shape
    missing_sums = histograms[:, :1]
    value_bins = histograms[:, 1:]
    if kind == structs.ORDERED:
        value_sums = np.cumsum(value_bins[:, :-1], axis=1)
    elif kind == structs.ONE_HOT:
        value_sums = value_bins
    else:
        category_order = _sort_categories(value_bins, tree_params)
        value_sums = _sum_category_prefixes(value_bins, category_order)

    left_sums = _list_candidate_sums(value_sums, missing_sums)
    node_sums = histograms.sum(axis=1, keepdims=True)
    scores = _score_candidates(left_sums, node_sums, nodes, direction, tree_params)
    best_candidates = scores.argmax(axis=1)  # the first of equal scores
    positions, missing_left = np.divmod(best_candidates, 2)

    left_bin_mask = None
    if kind == structs.ORDERED:
        low = np.ones_like(positions)
        span = positions
    elif kind == structs.ONE_HOT:
        low = np.maximum(positions, 1)
        span = np.minimum(positions, 1)
    else:
        low = np.ones_like(positions)
        span = np.full_like(positions, n_bins - 1)
        left_bin_mask = _build_left_bin_mask(category_order, positions, n_bins)
    node_range = np.arange(n_nodes)
    return _FeatureSplits(
        scores=scores[node_range, best_candidates],
        left_sums=left_sums[node_range, best_candidates],
        missing_left=missing_left,
        low=low,
        span=span,
        left_bin_mask=left_bin_mask,
    )


def _pack_bitsets(bin_mask: np.ndarray, n_words: int) -> np.ndarray:
    """Convert bool (n_nodes, n_bins) to uint32 (n_nodes, n_words), with bin b in bit b."""
    padded_mask = np.pad(bin_mask, ((0, 0), (0, 32 * n_words - bin_mask.shape[1])))
    return np.packbits(padded_mask, axis=1, bitorder="little").view("<u4")


def _write_better_splits(
    workspace: NumpyWorkspace,
    node_indices: np.ndarray,
    feature: int,
    splits: _FeatureSplits,
    is_better: np.ndarray,
) -> None:
    """Write ``splits`` to those of ``node_indices`` for which ``is_better`` is set."""
    nodes = workspace.nodes
    updated_nodes = node_indices[is_better]
    left_sums = splits.left_sums[is_better]
    nodes["feature"][updated_nodes] = feature
    nodes["left_grad"][updated_nodes] = left_sums[:, 0]
    nodes["left_hess"][updated_nodes] = left_sums[:, 1]
    nodes["missing_left"][updated_nodes] = splits.missing_left[is_better]
    nodes["low"][updated_nodes] = splits.low[is_better]
    nodes["span"][updated_nodes] = splits.span[is_better]
    nodes["has_bitset"][updated_nodes] = splits.left_bin_mask is not None
    if splits.left_bin_mask is not None:
        workspace.category_bitsets[updated_nodes] = _pack_bitsets(
            splits.left_bin_mask[is_better], workspace.n_bitset_words
        )


def find_splits(workspace: NumpyWorkspace, histogram_batch: HistogramBatch) -> None:
    """Complete the batch's histograms, and write each node's sums, best split and gain."""
    nodes = workspace.nodes
    tree_params = workspace.tree_params[0]
    built_nodes, derived_nodes = list_histogram_tasks(workspace, histogram_batch)
    if histogram_batch.uses_subtraction:
        built_histograms = workspace.histograms[nodes["slot"][built_nodes]]
        workspace.histograms[nodes["slot"][derived_nodes]] -= built_histograms

    node_indices = np.sort(np.concatenate([built_nodes, derived_nodes]))
    n_nodes = len(node_indices)
    batch_nodes = nodes[node_indices]
    best_scores = np.full(n_nodes, -np.inf)
    for sample_index, feature in enumerate(workspace.sampled_features):
        bin_offset, n_bins, kind, _, direction = workspace.features[feature].tolist()
        histograms = workspace.histograms[batch_nodes["slot"], bin_offset : bin_offset + n_bins]
        splits = _find_feature_splits(histograms, batch_nodes, kind, direction, tree_params)
        if workspace.has_feature_mask:
            mask = workspace.feature_mask[sample_index :: workspace.n_sampled_features][:n_nodes]
            splits.scores[mask == 0] = gain.NO_SPLIT
        _write_better_splits(workspace, node_indices, feature, splits, splits.scores > best_scores)
        best_scores = np.maximum(best_scores, splits.scores)

    node_sums = histograms.sum(axis=1)  # every feature's histogram has the same total
    nodes["grad"][node_indices] = node_sums[:, 0]
    nodes["hess"][node_indices] = node_sums[:, 1]
    grad, hess = _unpack_sums(node_sums)
    nodes["gain"][node_indices] = gain.compute_split_gain(best_scores, grad, hess, tree_params)


def _write_child_statistics(
    workspace: NumpyWorkspace, parents: np.ndarray, children: np.ndarray
) -> None:
    """Write the sums and the weight bounds of ``children``, the sibling pairs of ``parents``."""
    left_children = children[0::2]
    right_children = children[1::2]
    left_children["grad"] = parents["left_grad"]
    left_children["hess"] = parents["left_hess"]
    right_children["grad"] = parents["grad"] - parents["left_grad"]
    right_children["hess"] = parents["hess"] - parents["left_hess"]

    # A split with an empty span only separates the missing values, and has no monotone direction.
    feature_directions = workspace.features["direction"][parents["feature"]]
    directions = np.where(parents["span"] > 0, feature_directions, 0)
    left_lower, left_upper, right_lower, right_upper = gain.compute_child_bounds(
        parents["left_grad"].astype(np.float64),
        parents["left_hess"].astype(np.float64),
        parents["grad"].astype(np.float64),
        parents["hess"].astype(np.float64),
        parents["lower"],
        parents["upper"],
        directions,
        workspace.tree_params[0],
    )
    left_children["lower"] = left_lower
    left_children["upper"] = left_upper
    right_children["lower"] = right_lower
    right_children["upper"] = right_upper


def _write_values_and_covers(nodes: np.ndarray, tree_params: np.void) -> None:
    grad = nodes["grad"].astype(np.float64)
    hess = nodes["hess"].astype(np.float64)
    lower = nodes["lower"]
    upper = nodes["upper"]
    nodes["value"] = gain.compute_leaf_value(grad, hess, lower, upper, tree_params)
    nodes["cover"] = gain.compute_node_cover(hess, tree_params)


def apply_splits(workspace: NumpyWorkspace, batch: int, selected_nodes: np.ndarray | None) -> None:
    """Append the children of ``selected_nodes`` as batch ``batch + 1``.

    None selects every node of ``batch`` that has a positive gain.
    """
    nodes = workspace.nodes
    batch_start, batch_end = workspace.batch_offsets[batch : batch + 2]
    if selected_nodes is None:
        selected_nodes = batch_start + np.flatnonzero(nodes["gain"][batch_start:batch_end] > 0)
    children_end = batch_end + 2 * len(selected_nodes)
    workspace.batch_offsets[batch + 2] = children_end
    nodes["left"][selected_nodes] = np.arange(batch_end, children_end, 2)

    parents = nodes[selected_nodes]
    children = nodes[batch_end:children_end]
    children[:] = 0
    children["parent"] = np.repeat(selected_nodes, 2)
    children["left"] = -1
    children["depth"] = np.repeat(parents["depth"], 2) + 1
    _write_child_statistics(workspace, parents, children)

    # The root's sums were not known when it was created, so it gets its value with its children.
    first_node = 0 if batch == 0 else batch_end
    _write_values_and_covers(nodes[first_node:children_end], workspace.tree_params[0])
