"""Naive versions of the training stages, which share no arithmetic with the backends.

Each takes the backend's own results of the earlier stages (scales and splits), so that a fault in
one stage fails few tests of the others.
"""

import numpy as np

from gpuboost.formulas.random import is_row_sampled


def quantize_gradients(driver, tree_index):
    """Return a tree's int64 (n_rows, 2) gradient pairs. Rows outside its sample are zero."""
    tree_params = driver.download_tree_params()[tree_index]
    grad, hess = driver.case.gradients[driver.tree_group.first_output + tree_index]
    quantized_grad = np.rint(grad.astype(np.float64) * tree_params["grad_scale"])
    quantized_hess = np.rint(hess.astype(np.float64) * tree_params["hess_scale"])
    quantized_hess = np.maximum(quantized_hess, hess > 0)
    pairs = np.stack([quantized_grad, quantized_hess], axis=1).astype(np.int64)
    subsample = np.float64(driver.case.params.subsample)
    pairs[~is_row_sampled(np.arange(len(pairs)), tree_params["seed"], subsample)] = 0
    return pairs


def get_left_bin_mask(node, bitset, n_bins):
    """Return, for each bin of the node's feature, whether it goes left. See ``structs.NODE``."""
    bins = np.arange(n_bins)
    is_left = (bins >= node["low"]) & (bins < node["low"] + node["span"])
    if node["has_bitset"]:
        is_left &= np.unpackbits(bitset.view(np.uint8), bitorder="little")[:n_bins] == 1
    is_left[0] = node["missing_left"]
    return is_left


def compute_row_masks(driver, nodes, bins):
    """Return a boolean (n_nodes, n_rows) array: whether each row of ``bins`` reaches each node."""
    bitsets = driver.download_category_bitsets()
    row_masks = np.ones((len(nodes), bins.shape[1]), bool)
    for node_index, node in enumerate(nodes):
        if node["left"] >= 0:
            n_bins = driver.case.features["n_bins"][node["feature"]]
            is_left = get_left_bin_mask(node, bitsets[node_index], n_bins)[bins[node["feature"]]]
            row_masks[node["left"]] = row_masks[node_index] & is_left
            row_masks[node["left"] + 1] = row_masks[node_index] & ~is_left
    return row_masks


def compute_histograms(driver, nodes):
    """Return the int64 (n_nodes, n_histogram_bins, 2) gradient and hessian sums of ``nodes``."""
    case = driver.case
    histograms = np.zeros((len(nodes), case.features["n_bins"].sum(), 2), np.int64)
    tree_pairs = [quantize_gradients(driver, index) for index in range(driver.tree_group.n_trees)]
    for node_index, row_mask in enumerate(compute_row_masks(driver, nodes, case.bins)):
        pairs = tree_pairs[nodes["tree"][node_index]][row_mask]
        for column, bin_offset in zip(case.bins, case.features["bin_offset"], strict=True):
            np.add.at(histograms[node_index], bin_offset + column[row_mask], pairs)
    return histograms


def compute_weight(grad, hess, params, lower=-np.inf, upper=np.inf):
    """Return the weight in [lower, upper] that minimizes the regularized second-order loss."""
    thresholded_grad = np.sign(grad) * np.maximum(np.abs(grad) - params.reg_alpha, 0)
    return np.clip(-thresholded_grad / (hess + params.reg_lambda), lower, upper)
