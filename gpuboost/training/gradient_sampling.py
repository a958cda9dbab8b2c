"""Sample rows by gradient: minimal variance sampling (Ibragimov and Gusev, 2019).

A row's *score* is ``sqrt(grad**2 + 0.1 * hess**2)``, as in XGBoost. A tree samples the row with
probability ``min(score / threshold, 1)``, and divides its gradient pair by that probability, so
every sum is unbiased. The pair of any other row becomes 0.

The threshold makes the mean probability ``subsample``. It is solved on a fixed subset of the rows,
the *reference rows*, which is the same for any number of ranks.
"""

import math

import numpy as np

from gpuboost.backends.protocol import Array, TreeGroup
from gpuboost.backends.workspace import Workspace
from gpuboost.codegen.tracer import (
    F64,
    I64,
    F32Array,
    F64Array,
    I64Array,
    RoundStateArray,
    U64Array,
    repeat_step,
)
from gpuboost.collective.communicator import Communicator
from gpuboost.data.quantile_sketch import sample_row_indices
from gpuboost.formulas.math import maximum, minimum
from gpuboost.formulas.quantize import widen_to_float64
from gpuboost.formulas.random import hash_counter, is_row_sampled
from gpuboost.objectives.scan_sort import compute_prefix_sums
from gpuboost.parameters.model_params import ModelParams

_HESSIAN_WEIGHT = 0.1
_MIN_REFERENCE_ROWS = 4096
_MIN_SAMPLED_REFERENCE_ROWS = 1024  # keeps the relative error of the sample size near 3% or less


def _write_squared_score(
    row: I64,
    gradients: F32Array,
    n_rows: I64,
    grad_factor: F64,
    hess_factor: F64,
    is_first_output: I64,
    squared_scores: F64Array,
) -> None:
    """Add one output's term. A tree with vector leaves has a term for each output."""
    grad = widen_to_float64(gradients[row]) * grad_factor
    hess = widen_to_float64(gradients[n_rows + row]) * hess_factor
    previous_sum = np.where(is_first_output != 0, 0.0, squared_scores[row])
    squared_scores[row] = previous_sum + (grad * grad + _HESSIAN_WEIGHT * (hess * hess))


def _gather_reference_score(
    index: I64, reference_rows: I64Array, squared_scores: F64Array, keys: U64Array
) -> None:
    """Write the score's bits, which sort as the score does, or 0 for a row of another rank."""
    row = reference_rows[index]
    score = np.where(row >= 0, np.sqrt(squared_scores[maximum(row, 0)]), 0.0)
    keys[index] = score.view(np.uint64)


def _decode_score(index: I64, keys: U64Array, scores: F64Array) -> None:
    scores[index] = keys[index].view(np.float64)


def _solve_threshold(
    index: I64,
    sorted_keys: U64Array,
    cumulative_scores: F64Array,
    n_scores: I64,
    n_bits: I64,
    sample_size: F64,
    thresholds: F64Array,
) -> None:
    """Write the threshold at which the probabilities sum to ``sample_size``.

    A binary search finds the last score that does not exceed it. Later ones have probability 1.
    """

    def compute_remaining_size(position: I64) -> F64:
        return sample_size - (n_scores - 1 - position).astype(np.float64)

    def test_bit(iteration: I64, position: I64) -> tuple[I64]:
        candidate = minimum(position + (1 << (n_bits - 1 - iteration)), n_scores - 1)
        score = sorted_keys[candidate].view(np.float64)
        is_below = score * compute_remaining_size(candidate) <= cumulative_scores[candidate]
        return (np.where(is_below, candidate, position),)

    (position,) = repeat_step(n_bits, test_bit, (index,))
    thresholds[index] = cumulative_scores[position] / compute_remaining_size(position)


def _sample_gradient_pair(
    row: I64,
    source_gradients: F32Array,
    squared_scores: F64Array,
    thresholds: F64Array,
    round_state: RoundStateArray,
    tree_index: I64,
    global_row_indices: I64Array,
    n_rows: I64,
    gradients: F32Array,
) -> None:
    seed = hash_counter(round_state["first_counter"][0] + tree_index.astype(np.uint64))
    score = np.sqrt(squared_scores[row])
    probability = np.where(score < thresholds[0], score / thresholds[0], 1.0)
    is_sampled = is_row_sampled(global_row_indices[row], seed, probability)
    factor = np.where(is_sampled, 1.0 / probability, 0.0)
    for index in (row, n_rows + row):
        gradients[index] = (widen_to_float64(source_gradients[index]) * factor).astype(np.float32)


class GradientSampler:
    """Replaces the gradients of a workspace by those of each tree's sample."""

    def __init__(
        self, workspace: Workspace, params: ModelParams, communicator: Communicator
    ) -> None:
        backend = workspace.backend
        config = workspace.config
        self._workspace = workspace
        self._communicator = communicator
        n_references = math.ceil(_MIN_SAMPLED_REFERENCE_ROWS / params.subsample)
        n_references = min(max(n_references, _MIN_REFERENCE_ROWS), config.n_global_rows)
        self._sample_size = params.subsample * n_references

        row_indices = config.global_row_indices
        if row_indices is None:
            row_indices = np.arange(workspace.n_rows)
        self._global_row_indices = backend.upload_array(row_indices)
        global_references = sample_row_indices(config.n_global_rows, n_references)
        positions = np.searchsorted(row_indices, global_references)
        is_local = positions < np.searchsorted(row_indices, global_references, side="right")
        self._reference_rows = backend.upload_array(np.where(is_local, positions, -1))

        self._squared_scores = backend.zeros((max(workspace.n_rows, 1),), np.float64)
        self._keys = backend.zeros((n_references,), np.uint64)
        self._cumulative_scores = backend.zeros((n_references,), np.float64)
        self._threshold = backend.zeros((1,), np.float64)
        # Parallel trees sample from the same gradients, so these need a copy.
        self._source_gradients: Array = workspace.gradients
        if params.num_parallel_tree > 1:
            self._source_gradients = backend.zeros(workspace.gradients.shape, np.float32)

    def start_round(self) -> None:
        """Call this when the workspace has the gradients of a new round."""
        if self._source_gradients is not self._workspace.gradients:
            self._workspace.backend.copy(self._workspace.gradients, self._source_gradients)

    def sample_rows(self, tree_group: TreeGroup) -> None:
        """Sample for each tree of ``tree_group``. This is a collective operation."""
        workspace = self._workspace
        for index in range(tree_group.n_trees):
            outputs = range(tree_group.first_output + index, tree_group.first_output + index + 1)
            if workspace.config.has_vector_leaves:
                outputs = range(workspace.n_outputs)
            self._compute_scores(outputs)
            self._compute_threshold()
            for output in outputs:
                workspace.backend.launch_elementwise(
                    _sample_gradient_pair,
                    workspace.n_rows,
                    self._source_gradients[output],
                    self._squared_scores,
                    self._threshold,
                    workspace.round_state,
                    tree_group.first_tree + index,
                    self._global_row_indices,
                    workspace.n_rows,
                    workspace.gradients[output],
                    cost=4,
                )

    def _compute_scores(self, outputs: range) -> None:
        workspace = self._workspace
        for output in outputs:
            workspace.backend.launch_elementwise(
                _write_squared_score,
                workspace.n_rows,
                self._source_gradients[output],
                workspace.n_rows,
                workspace.config.grad_factors[output],
                workspace.config.tree_params["hess_factor"][0],
                int(output == outputs.start),
                self._squared_scores,
            )

    def _compute_threshold(self) -> None:
        backend = self._workspace.backend
        keys = self._keys
        n_keys = len(keys)
        backend.launch_elementwise(
            _gather_reference_score, n_keys, self._reference_rows, self._squared_scores, keys
        )
        self._communicator.allreduce_sum_in_place(backend, keys)
        backend.sort(keys)
        backend.launch_elementwise(_decode_score, n_keys, keys, self._cumulative_scores)
        compute_prefix_sums(backend, self._cumulative_scores)
        backend.launch_elementwise(
            _solve_threshold,
            1,
            keys,
            self._cumulative_scores,
            n_keys,
            n_keys.bit_length(),
            self._sample_size,
            self._threshold,
        )
