"""Compute gradients and hessians, quantize them to integers, and create a tree's root.

Each tree has its own quantization scales. They are derived from counts of float32 exponents, which
are the same however the rows are divided among threads or ranks. See ``formulas.quantize``.
"""

import numpy as np

from gpuboost.backends.numpy.state import NumpyWorkspace
from gpuboost.backends.protocol import LossInputs, TreeGroup
from gpuboost.codegen.structs import N_EXPONENTS
from gpuboost.formulas.quantize import (
    choose_quantization_scale,
    compute_magnitude_bound,
    count_unusable_rows,
    get_biased_exponent,
    quantize_gradient_pair,
    round_gradient_stochastically,
)
from gpuboost.formulas.random import hash_counter, is_row_sampled
from gpuboost.formulas.softmax import compute_softmax_term


def compute_gradients(workspace: NumpyWorkspace, inputs: LossInputs) -> None:
    """Write the weighted gradients and hessians of all outputs at the current margins."""
    margins = workspace.margins
    if inputs.is_softmax:
        terms = compute_softmax_term(margins, margins.max(axis=0))
        denominator = sum(terms[1:], terms[0])  # in class order, unlike `terms.sum`
        is_true_class = np.arange(workspace.n_outputs)[:, None] == inputs.labels
        grad, hess = inputs.loss(terms, denominator, is_true_class)
    else:
        loss_params = inputs.loss_params[:, None]
        grad, hess = inputs.loss(margins, inputs.labels, inputs.upper_labels, loss_params)
    workspace.gradients[:, 0] = grad
    workspace.gradients[:, 1] = hess
    if len(inputs.weights):
        workspace.gradients[:] *= inputs.weights


def count_exponents(workspace: NumpyWorkspace, tree_group: TreeGroup) -> None:
    """Count each tree's gradients, and separately its hessians, by float32 exponent."""
    for tree_index in range(tree_group.n_trees):
        gradients = workspace.gradients[tree_group.first_output + tree_index]
        for counts, values in zip(workspace.exponent_counts[tree_index], gradients, strict=True):
            counts += np.bincount(get_biased_exponent(values), minlength=N_EXPONENTS)


def _summarize_exponents(exponent_counts: np.ndarray) -> tuple[np.ndarray, np.int64, np.int64]:
    """Return the cumulative counts, the maximum exponent and the magnitude bound."""
    exponents = np.arange(N_EXPONENTS, dtype=np.int64)
    max_exponent = exponents[exponent_counts > 0].max(initial=0)
    magnitude_bound = compute_magnitude_bound(exponent_counts, exponents, max_exponent).sum()
    return exponent_counts.cumsum(), max_exponent, magnitude_bound


def _write_tree_params(workspace: NumpyWorkspace, tree_group: TreeGroup) -> None:
    """Write the fields of ``tree_params`` that differ between trees."""
    tree_params = workspace.tree_params[0]
    grad_summary, hess_summary = map(_summarize_exponents, workspace.exponent_counts[0])
    n_unusable_rows = count_unusable_rows(*hess_summary, tree_params)
    for statistic, summary, factor in (
        ("grad", grad_summary, workspace.grad_factors[tree_group.first_output]),
        ("hess", hess_summary, tree_params["hess_factor"]),
    ):
        (
            tree_params[f"{statistic}_scale"],
            tree_params[f"{statistic}_unit"],
            tree_params[f"{statistic}_extra_bits"],
            tree_params[f"has_fine_{statistic}"],
        ) = choose_quantization_scale(*summary, n_unusable_rows, tree_params["n_rows"], factor)
    tree_params["learning_rate"] = tree_group.learning_rate
    tree_params["seed"] = hash_counter(tree_group.first_counter)


def create_root(workspace: NumpyWorkspace) -> None:
    """Make batch 0 a single leaf that holds every row."""
    max_abs_weight = workspace.tree_params[0]["max_abs_weight"]
    workspace.nodes[:1] = 0
    root = workspace.nodes[0]
    root["parent"] = -1
    root["left"] = -1
    root["lower"] = -max_abs_weight
    root["upper"] = max_abs_weight
    workspace.batch_offsets[:2] = (0, 1)
    workspace.backend_state.row_node_indices[:] = 0


def _get_global_row_indices(workspace: NumpyWorkspace) -> np.ndarray:
    row_indices = workspace.global_row_indices
    return row_indices if len(row_indices) else np.arange(workspace.n_rows)


def _sample_rows(workspace: NumpyWorkspace) -> None:
    """Select the tree's rows by global index, so that the sample is the same on any ranks."""
    row_indices = _get_global_row_indices(workspace)
    workspace.backend_state.row_sample_mask[:] = is_row_sampled(
        row_indices, workspace.tree_params[0]["seed"], np.float64(workspace.subsample)
    )


def initialize_trees(workspace: NumpyWorkspace, tree_group: TreeGroup) -> None:
    """Quantize the tree's gradients, create its root, and sample its rows."""
    _write_tree_params(workspace, tree_group)
    workspace.exponent_counts[:] = 0
    grad, hess = workspace.gradients[tree_group.first_output]
    tree_params = workspace.tree_params[0]
    if tree_params["has_fine_grad"]:
        row_indices = _get_global_row_indices(workspace)
        grad[:] = round_gradient_stochastically(grad, row_indices, tree_params)
    gradient_pairs = workspace.backend_state.gradient_pairs[workspace.component_index]
    gradient_pairs[:] = quantize_gradient_pair(grad, hess, tree_params)
    create_root(workspace)
    if workspace.is_subsampled:
        _sample_rows(workspace)
