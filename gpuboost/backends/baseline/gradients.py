"""Compute and quantize gradients, as ``numpy.gradients`` specifies."""

from typing import Any, cast

import numpy as np

from gpuboost.backends.baseline.control_flow import (
    add_to_element,
    assign_variable,
    branch_if,
    create_variable,
    iter_range,
)
from gpuboost.backends.baseline.kernel import Kernel, run_in_ranges
from gpuboost.backends.baseline.state import BaselineState
from gpuboost.backends.numpy.state import NumpyWorkspace
from gpuboost.backends.protocol import Backend, LossInputs, TreeGroup
from gpuboost.codegen.structs import N_EXPONENTS, NODE
from gpuboost.codegen.tracer import Formula
from gpuboost.formulas import quantize
from gpuboost.formulas.random import hash_counter, is_row_sampled
from gpuboost.formulas.softmax import compute_softmax_term


@Kernel
def _compute_elementwise_gradients(
    begin: Any,
    end: Any,
    loss: Formula,
    margins: Any,
    labels: Any,
    upper_labels: Any,
    loss_params: Any,
    grad: Any,
    hess: Any,
) -> None:
    for row in iter_range(begin, end):
        grad[row], hess[row] = loss(margins[row], labels[row], upper_labels[row], loss_params[0])


@Kernel
def _compute_softmax_gradients(
    begin: Any,
    end: Any,
    loss: Formula,
    n_rows: Any,
    n_outputs: Any,
    margins: Any,
    labels: Any,
    gradients: Any,
) -> None:
    for row in iter_range(begin, end):
        max_margin = create_variable(-np.inf)
        for output in iter_range(n_outputs):
            margin = margins[output * n_rows + row]
            assign_variable(max_margin, np.where(margin > max_margin, margin, max_margin))
        total = create_variable(np.float32(0))
        for output in iter_range(n_outputs):
            term = compute_softmax_term(margins[output * n_rows + row], max_margin)
            gradients[2 * output * n_rows + row] = term
            assign_variable(total, total + term)
        for output in iter_range(n_outputs):
            index = 2 * output * n_rows + row
            is_true_class = labels[row] == output.astype(labels.dtype)
            gradients[index], gradients[index + n_rows] = loss(
                gradients[index], total, is_true_class
            )


@Kernel
def _apply_weights(n_vectors: Any, n_rows: Any, weights: Any, gradients: Any) -> None:
    for vector in iter_range(n_vectors):
        for row in iter_range(n_rows):
            gradients[vector * n_rows + row] = gradients[vector * n_rows + row] * weights[row]


def compute_gradients(backend: Backend, workspace: NumpyWorkspace, inputs: LossInputs) -> None:
    n_rows, n_outputs = workspace.n_rows, workspace.n_outputs
    if inputs.is_softmax:
        arguments = n_rows, n_outputs, workspace.margins, inputs.labels, workspace.gradients
        run_in_ranges(
            _compute_softmax_gradients,
            backend.n_threads,
            n_rows,
            10 * n_outputs,
            inputs.loss,
            *arguments,
        )
    for output in range(0 if inputs.is_softmax else n_outputs):
        run_in_ranges(
            _compute_elementwise_gradients,
            backend.n_threads,
            n_rows,
            3,
            inputs.loss,
            workspace.margins[output],
            inputs.labels[output % len(inputs.labels)],
            inputs.upper_labels[output % len(inputs.labels)],
            inputs.loss_params[output:],
            *workspace.gradients[output],
        )
    if len(inputs.weights):
        _apply_weights(2 * n_outputs, n_rows, inputs.weights, workspace.gradients)


@Kernel
def _count_exponents(n_rows: Any, gradients: Any, counts: Any) -> None:
    for row in iter_range(n_rows):
        add_to_element(counts, quantize.get_biased_exponent(gradients[row]), 1)
        add_to_element(
            counts, N_EXPONENTS + quantize.get_biased_exponent(gradients[n_rows + row]), 1
        )


def count_exponents(backend: Backend, workspace: NumpyWorkspace, tree_group: TreeGroup) -> None:
    for tree_index in range(tree_group.n_trees):
        gradients = workspace.gradients[tree_group.first_output + tree_index]
        _count_exponents(workspace.n_rows, gradients, workspace.exponent_counts[tree_index])


def _summarize_exponents(counts: Any) -> tuple[Any, Any, Any]:
    """Accumulate ``counts`` in place. Return them, the maximum exponent and the magnitude bound."""
    max_exponent, bound, total = (create_variable(0) for _ in range(3))
    for exponent in iter_range(N_EXPONENTS):
        assign_variable(max_exponent, np.where(counts[exponent] > 0, exponent, max_exponent))
    for exponent in iter_range(N_EXPONENTS):
        count = counts[exponent]
        assign_variable(
            bound, bound + quantize.compute_magnitude_bound(count, exponent, max_exponent)
        )
        assign_variable(total, total + count)
        counts[exponent] = total
    return counts, max_exponent, bound


@Kernel
def _write_tree_params(
    grad_counts: Any,
    hess_counts: Any,
    grad_factor: Any,
    learning_rate: Any,
    counter: Any,
    all_tree_params: Any,
) -> None:
    tree_params = all_tree_params[0]
    grad_summary = _summarize_exponents(grad_counts)
    hess_summary = _summarize_exponents(hess_counts)
    n_unusable_rows = quantize.count_unusable_rows(*hess_summary, tree_params)
    for statistic, summary, factor in (
        ("grad", grad_summary, grad_factor),
        ("hess", hess_summary, tree_params["hess_factor"]),
    ):
        values = quantize.choose_quantization_scale(
            *summary, n_unusable_rows, tree_params["n_rows"], factor
        )
        names = "{}_scale", "{}_unit", "{}_extra_bits", "has_fine_{}"
        for name, value in zip(names, values, strict=True):
            field = name.format(statistic)
            all_tree_params[field][0] = value.astype(tree_params.dtype[field])
    all_tree_params["learning_rate"][0] = learning_rate[0]
    all_tree_params["seed"][0] = hash_counter(counter[0])
    for exponent in iter_range(N_EXPONENTS):
        grad_counts[exponent] = hess_counts[exponent] = 0


@Kernel
def _create_root(tree_params: Any, nodes: Any, batch_offsets: Any) -> None:
    max_abs_weight = tree_params[0]["max_abs_weight"]
    fields = {"parent": -1, "left": -1, "lower": -max_abs_weight, "upper": max_abs_weight}
    for name in NODE.names or ():
        nodes[name][0] = fields.get(name, 0)
    batch_offsets[0], batch_offsets[1] = 0, 1


@Kernel
def _quantize_rows(
    begin: Any,
    end: Any,
    grad: Any,
    hess: Any,
    all_tree_params: Any,
    gradient_pairs: Any,
    row_node_indices: Any,
    is_subsampled: Any,
    subsample: Any,
    row_sample_mask: Any,
    has_global_indices: bool,
    global_row_indices: Any,
) -> None:
    def get_global_index(row: Any) -> Any:
        return global_row_indices[row] if has_global_indices else row

    tree_params = all_tree_params[0]
    with branch_if(tree_params["has_fine_grad"]):
        for row in iter_range(begin, end):
            grad[row] = quantize.round_gradient_stochastically(
                grad[row], get_global_index(row), tree_params
            )
    for row in iter_range(begin, end):
        gradient_pairs[row] = quantize.quantize_gradient_pair(grad[row], hess[row], tree_params)
        row_node_indices[row] = 0
    with branch_if(is_subsampled):
        for row in iter_range(begin, end):
            row_sample_mask[row] = is_row_sampled(
                get_global_index(row), tree_params["seed"], subsample
            )


def initialize_trees(backend: Backend, workspace: NumpyWorkspace, tree_group: TreeGroup) -> None:
    state = cast(BaselineState, workspace.backend_state)
    state.write_tree_group(tree_group)
    output = tree_group.first_output
    _write_tree_params(
        *workspace.exponent_counts[0],
        workspace.grad_factors[output],
        state.learning_rate,
        state.first_counter,
        workspace.tree_params,
    )
    run_in_ranges(
        _quantize_rows,
        backend.n_threads,
        workspace.n_rows,
        2,
        *workspace.gradients[output],
        workspace.tree_params,
        state.gradient_pairs[workspace.component_index],
        state.row_node_indices,
        np.bool_(workspace.is_subsampled),
        float(workspace.subsample),
        state.row_sample_mask,
        len(workspace.global_row_indices) > 0,
        workspace.global_row_indices,
    )
    _create_root(workspace.tree_params, workspace.nodes, workspace.batch_offsets)
