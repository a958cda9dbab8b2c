"""Compute gradients, choose each tree's quantization scales, and quantize the gradient pairs."""

import numpy as np
from numpy import uint64

from gpuboost.backends.numba.histogram_tasks import has_wide_values
from gpuboost.backends.numba.partition import initialize_root_nodes
from gpuboost.backends.numba.runtime.intrinsics import atomic_add, select
from gpuboost.backends.numba.runtime.jit import (
    jit_formula,
    jit_inline,
    jit_inline_specialized,
    split_range,
    unbound_placeholder,
)
from gpuboost.backends.numba.runtime.numba_internals import run_vectorized_loop
from gpuboost.backends.numba.runtime.thread_pool import ParallelExecutor, jit_parallel
from gpuboost.backends.numba.state import NumbaWorkspace
from gpuboost.backends.protocol import LossInputs, TreeGroup
from gpuboost.codegen.structs import N_EXPONENTS
from gpuboost.formulas import quantize, random, softmax

_BLOCK_ROWS = 1024
# Consecutive rows use different counters, so that an increment does not wait for the last one.
_N_COUNTERS = 4

compute_gradient = unbound_placeholder
write_row_gradient = unbound_placeholder

compute_softmax_term = jit_formula(softmax.compute_softmax_term)
get_biased_exponent = jit_formula(quantize.get_biased_exponent)
compute_magnitude_bound = jit_formula(quantize.compute_magnitude_bound)
count_unusable_rows = jit_formula(quantize.count_unusable_rows)
choose_quantization_scale = jit_formula(quantize.choose_quantization_scale)
round_gradient_stochastically = jit_formula(quantize.round_gradient_stochastically)
hash_counter = jit_formula(random.hash_counter)
quantize_gradient_pair = jit_formula(quantize.quantize_gradient_pair)


@jit_inline
def _apply_weights(gradients: np.ndarray, weights: np.ndarray, start: int, stop: int) -> None:
    if len(weights):
        for output in range(len(gradients)):
            for row_index in range(uint64(start), uint64(stop)):
                gradients[output, 0, row_index] *= weights[row_index]
                gradients[output, 1, row_index] *= weights[row_index]


def _write_row_gradient(
    row_index: int,
    margins: np.ndarray,
    labels: np.ndarray,
    upper_labels: np.ndarray,
    loss_params: np.record,
    grad: np.ndarray,
    hess: np.ndarray,
) -> None:
    grad[row_index], hess[row_index] = compute_gradient(
        margins[row_index], labels[row_index], upper_labels[row_index], loss_params
    )


@jit_inline
def _accumulate_softmax_term(
    i: int, margins: np.ndarray, max_margins: np.ndarray, terms: np.ndarray, totals: np.ndarray
) -> None:
    term = compute_softmax_term(margins[i], max_margins[i])
    terms[i] = term
    totals[i] += term


def _compute_elementwise_gradients(
    thread_index: int,
    n_threads: int,
    margins: np.ndarray,
    labels: np.ndarray,
    upper_labels: np.ndarray,
    weights: np.ndarray,
    loss_params: np.ndarray,
    gradients: np.ndarray,
) -> None:
    begin, end = split_range(labels.shape[1], thread_index, n_threads)
    for start in range(begin, end, _BLOCK_ROWS):
        stop = min(start + _BLOCK_ROWS, end)
        for output in range(len(margins)):
            output_labels = labels[output % len(labels)]
            output_upper_labels = upper_labels[output % len(labels)]
            output_margins = margins[output]
            grad = gradients[output, 0]
            hess = gradients[output, 1]
            run_vectorized_loop(
                write_row_gradient,
                start,
                stop,
                (
                    output_margins,
                    output_labels,
                    output_upper_labels,
                    loss_params[output],
                    grad,
                    hess,
                ),
            )
        _apply_weights(gradients, weights, start, stop)


def _compute_softmax_gradients(
    thread_index: int,
    n_threads: int,
    margins: np.ndarray,
    labels: np.ndarray,
    upper_labels: np.ndarray,
    weights: np.ndarray,
    loss_params: np.ndarray,
    gradients: np.ndarray,
) -> None:
    """``gradients[:, 0]`` holds the exponential terms until their totals are known."""
    begin, end = split_range(labels.shape[1], thread_index, n_threads)
    max_margins = np.empty(_BLOCK_ROWS, np.float64)
    totals = np.empty(_BLOCK_ROWS, np.float32)
    for start in range(begin, end, _BLOCK_ROWS):
        stop = min(start + _BLOCK_ROWS, end)
        n_rows = uint64(stop - start)
        block_labels = labels[0, start:stop]
        for i in range(n_rows):
            max_margins[i] = -np.inf
            totals[i] = 0
        for output in range(len(margins)):
            block_margins = margins[output, start:stop]
            for i in range(n_rows):
                is_larger = block_margins[i] > max_margins[i]
                max_margins[i] = select(is_larger, block_margins[i], max_margins[i])
        for output in range(len(margins)):
            block_margins = margins[output, start:stop]
            terms = gradients[output, 0, start:stop]
            run_vectorized_loop(
                _accumulate_softmax_term,
                0,
                stop - start,
                (block_margins, max_margins, terms, totals),
            )
        for output in range(len(margins)):
            grad = gradients[output, 0, start:stop]
            hess = gradients[output, 1, start:stop]
            for i in range(n_rows):
                grad[i], hess[i] = compute_gradient(
                    grad[i], totals[i], block_labels[i] == np.float32(output)
                )
        _apply_weights(gradients, weights, start, stop)


def compute_gradients(
    executor: ParallelExecutor, workspace: NumbaWorkspace, inputs: LossInputs
) -> None:
    if inputs.is_softmax:
        loop = jit_parallel(_compute_softmax_gradients, compute_gradient=inputs.loss)
    else:
        row_function = jit_inline_specialized(_write_row_gradient, compute_gradient=inputs.loss)
        loop = jit_parallel(_compute_elementwise_gradients, write_row_gradient=row_function)
    executor.run_parallel(
        loop,
        workspace.margins.size,
        workspace.margins,
        inputs.labels,
        inputs.upper_labels,
        inputs.weights,
        inputs.loss_params,
        workspace.gradients,
    )


@jit_parallel
def _count_exponents(
    thread_index: int, n_threads: int, gradients: np.ndarray, exponent_counts: np.ndarray
) -> None:
    begin, end = split_range(gradients.shape[2], thread_index, n_threads)
    local_counts = np.zeros((2, N_EXPONENTS, _N_COUNTERS), np.int64)
    for tree_index in range(len(gradients)):
        grad = gradients[tree_index, 0]
        hess = gradients[tree_index, 1]
        for row_index in range(uint64(begin), uint64(end)):
            row_counter = row_index % uint64(_N_COUNTERS)
            local_counts[0, uint64(get_biased_exponent(grad[row_index])), row_counter] += 1
            local_counts[1, uint64(get_biased_exponent(hess[row_index])), row_counter] += 1
        for statistic in range(2):
            for exponent in range(N_EXPONENTS):
                total = 0
                for counter in range(_N_COUNTERS):
                    total += local_counts[statistic, exponent, counter]
                    local_counts[statistic, exponent, counter] = 0
                if total:
                    flat_index = (2 * tree_index + statistic) * N_EXPONENTS + exponent
                    atomic_add(exponent_counts, flat_index, total)


def _get_tree_group_gradients(workspace: NumbaWorkspace, tree_group: TreeGroup) -> np.ndarray:
    first_output = tree_group.first_output
    return workspace.gradients[first_output : first_output + tree_group.n_trees]


def count_exponents(
    executor: ParallelExecutor, workspace: NumbaWorkspace, tree_group: TreeGroup
) -> None:
    executor.run_parallel(
        _count_exponents,
        workspace.n_rows * workspace.tree_group_size,
        _get_tree_group_gradients(workspace, tree_group),
        workspace.exponent_counts,
    )


@jit_inline
def _summarize_exponents(exponent_counts: np.ndarray) -> tuple[np.ndarray, int, int]:
    """Accumulate the counts in place. Return them, the maximum exponent and the magnitude bound."""
    max_exponent = 0
    magnitude_bound = 0
    for exponent in range(N_EXPONENTS):
        max_exponent = exponent if exponent_counts[exponent] else max_exponent
    cumulative_count = 0
    for exponent in range(N_EXPONENTS):
        n_values = exponent_counts[exponent]
        magnitude_bound += compute_magnitude_bound(n_values, exponent, max_exponent)
        cumulative_count += n_values
        exponent_counts[exponent] = cumulative_count
    return exponent_counts, max_exponent, magnitude_bound


@jit_inline
def _write_scales(tree_counts: np.ndarray, grad_factor: float, tree_params: np.record) -> None:
    """Write one tree's scales and units, and zero its exponent counts."""
    grad_counts, grad_exponent, grad_bound = _summarize_exponents(tree_counts[0])
    hess_counts, hess_exponent, hess_bound = _summarize_exponents(tree_counts[1])
    n_unusable_rows = count_unusable_rows(hess_counts, hess_exponent, hess_bound, tree_params)
    n_rows = tree_params.n_rows
    (
        tree_params.grad_scale,
        tree_params.grad_unit,
        tree_params.grad_extra_bits,
        tree_params.has_fine_grad,
    ) = choose_quantization_scale(
        grad_counts, grad_exponent, grad_bound, n_unusable_rows, n_rows, grad_factor
    )
    (
        tree_params.hess_scale,
        tree_params.hess_unit,
        tree_params.hess_extra_bits,
        tree_params.has_fine_hess,
    ) = choose_quantization_scale(
        hess_counts, hess_exponent, hess_bound, n_unusable_rows, n_rows, tree_params.hess_factor
    )
    for exponent in range(N_EXPONENTS):
        grad_counts[exponent] = 0
        hess_counts[exponent] = 0


@jit_parallel
def _complete_tree_params(
    thread_index: int,
    n_threads: int,
    first_output: int,
    n_trees: int,
    first_counter: np.ndarray,
    learning_rate: np.ndarray,
    exponent_counts: np.ndarray,
    grad_factors: np.ndarray,
    all_tree_params: np.ndarray,
    needs_wide_sums: np.ndarray,
) -> None:
    """Write each tree's learning rate, seed, scales and units, on one thread.

    Also write ``needs_wide_sums``, and zero ``exponent_counts``.
    """
    needs_wide_sums[0] = 0
    for tree_index in range(n_trees):
        tree_params = all_tree_params[tree_index]
        grad_factor = grad_factors[first_output + tree_index]
        tree_learning_rate = learning_rate[0]
        seed = hash_counter(first_counter[0] + uint64(tree_index))
        tree_params.learning_rate = tree_learning_rate
        tree_params.seed = seed
        _write_scales(exponent_counts[tree_index], grad_factor, tree_params)
        needs_wide_sums[0] |= has_wide_values(tree_params)


@jit_inline
def _quantize_row(
    row_index: int,
    grad: np.ndarray,
    hess: np.ndarray,
    tree_params: np.record,
    gradient_pairs: np.ndarray,
) -> None:
    gradient_pairs[row_index] = quantize_gradient_pair(
        grad[row_index], hess[row_index], tree_params
    )


@jit_parallel
def _quantize_gradients(
    thread_index: int,
    n_threads: int,
    gradients: np.ndarray,
    all_tree_params: np.ndarray,
    global_row_indices: np.ndarray,
    all_gradient_pairs: np.ndarray,
) -> None:
    begin, end = split_range(gradients.shape[2], thread_index, n_threads)
    for tree_index in range(len(gradients)):
        grad = gradients[tree_index, 0]
        hess = gradients[tree_index, 1]
        tree_params = all_tree_params[tree_index]
        gradient_pairs = all_gradient_pairs[tree_index]
        for row_index in range(begin, end if tree_params.has_fine_grad else begin):
            global_index = global_row_indices[row_index] if len(global_row_indices) else row_index
            grad[row_index] = round_gradient_stochastically(
                grad[row_index], global_index, tree_params
            )
        run_vectorized_loop(_quantize_row, begin, end, (grad, hess, tree_params, gradient_pairs))


def write_tree_group_state(workspace: NumbaWorkspace, tree_group: TreeGroup) -> None:
    """Write the values that change between rounds to the arrays that replayed calls read."""
    state = workspace.backend_state
    state.first_counter[0] = tree_group.first_counter
    state.learning_rate[0] = tree_group.learning_rate


def initialize_trees(
    executor: ParallelExecutor, workspace: NumbaWorkspace, tree_group: TreeGroup
) -> None:
    state = workspace.backend_state
    write_tree_group_state(workspace, tree_group)
    is_later_component = workspace.component_index > 0
    has_wide_component = is_later_component and state.needs_wide_sums[0]
    executor.run_on_threads(
        _complete_tree_params,
        1,
        tree_group.first_output,
        tree_group.n_trees,
        state.first_counter,
        state.learning_rate,
        workspace.exponent_counts,
        workspace.grad_factors,
        workspace.tree_params,
        state.needs_wide_sums,
    )
    executor.run_parallel(
        _quantize_gradients,
        workspace.n_rows * tree_group.n_trees / 2,
        _get_tree_group_gradients(workspace, tree_group),
        workspace.tree_params,
        workspace.global_row_indices,
        state.gradient_pairs[workspace.component_index :],
    )
    if has_wide_component:  # all components have one histogram format
        state.needs_wide_sums[0] = 1
    if not is_later_component:
        initialize_root_nodes(executor, workspace, tree_group.n_trees)
