"""The gradient vectors that a tree with vector leaves is searched on.

They are the outputs' own or, to make the search cheaper, a random projection that differs for every
tree (Iosipoi and Vakhrushev, 2022). The projection divides the shuffled outputs into components,
with random signs. Its basis is orthonormal, which keeps the meaning of ``reg_lambda`` and
``min_child_weight``, and sparse, so its cost does not depend on the number of components.
"""

from dataclasses import replace

import numpy as np

from gpuboost.backends.protocol import Array, HistogramBatch, TreeGroup
from gpuboost.backends.workspace import Workspace
from gpuboost.codegen import structs
from gpuboost.codegen.tracer import (
    F64,
    I64,
    F32Array,
    F64Array,
    I64Array,
    RoundStateArray,
    repeat_step,
)
from gpuboost.collective.communicator import Communicator
from gpuboost.formulas.quantize import widen_to_float64
from gpuboost.formulas.random import hash_counter, permute_index
from gpuboost.parameters.model_params import ModelParams
from gpuboost.tree.histogram_allreduce import HistogramAllreducer

_PROJECTION_SEED_OFFSET = 0x5CE7C4  # makes its random stream independent of the tree's others
_MAX_DEFAULT_COMPONENTS = 32


def count_search_components(params: ModelParams, n_outputs: int) -> int:
    """Return the number of gradient vectors that one tree is searched on.

    Raises ``ValueError`` if ``multi_projection_ratio`` cannot apply.
    """
    ratio = params.multi_projection_ratio
    if ratio is None or ratio == 1:
        if not params.has_vector_leaves(n_outputs):
            return 1
        is_exact = ratio == 1 or params.monotone_constraints
        return n_outputs if is_exact else min(n_outputs, _MAX_DEFAULT_COMPONENTS)
    if params.multi_strategy != "multi_output_tree":
        raise ValueError('multi_projection_ratio requires multi_strategy="multi_output_tree"')
    if params.monotone_constraints:
        raise ValueError(
            "Monotonic constraints have no meaning for projected gradients: remove "
            "monotone_constraints or multi_projection_ratio"
        )
    # The product is rounded to float32, as in XGBoost, so that 1 / 49 of 49 outputs is 1.
    n_components = int(np.float32(ratio * n_outputs))
    if n_components == 0:
        raise ValueError(
            f"multi_projection_ratio={ratio:g} keeps none of the {n_outputs} outputs: it must be "
            f"at least {1 / n_outputs:g}"
        )
    return n_components


def normalize_projection_ratio(params: ModelParams, n_outputs: int) -> ModelParams:
    """Unset a ratio that selects the exact search, if that is the default for ``n_outputs``."""
    is_default = count_search_components(params, n_outputs) == n_outputs <= _MAX_DEFAULT_COMPONENTS
    return replace(params, multi_projection_ratio=None) if is_default else params


def _draw_projection(
    position: I64,
    round_state: RoundStateArray,
    first_tree: I64,
    relative_factors: F64Array,
    n_outputs: I64,
    shuffled_outputs: I64Array,
    coefficients: F64Array,
) -> None:
    """Write the output at ``position`` of the tree's shuffle, and its signed coefficient."""
    tree_seed = hash_counter(round_state["first_counter"][0] + first_tree.astype(np.uint64))
    seed = hash_counter(hash_counter(tree_seed) + _PROJECTION_SEED_OFFSET)
    output = permute_index(position, n_outputs, seed, n_outputs > 1)
    is_negated = (hash_counter(hash_counter(seed) + position.astype(np.uint64)) & 1) == 1
    factor = relative_factors[output]
    shuffled_outputs[position] = output
    coefficients[position] = np.where(is_negated, -factor, factor)


def _project_gradients(
    row: I64,
    gradients: F32Array,
    n_rows: I64,
    shuffled_outputs: I64Array,
    coefficients: F64Array,
    begin: I64,
    end: I64,
    component_gradients: F32Array,
) -> None:
    """Write one component, which has the outputs from position ``begin`` up to ``end``."""

    def add_output(index: I64, grad: F64, hess: F64, row: I64) -> tuple[F64, F64]:
        offset = 2 * shuffled_outputs[begin + index] * n_rows + row
        grad = grad + coefficients[begin + index] * widen_to_float64(gradients[offset])
        return grad, hess + widen_to_float64(gradients[offset + n_rows])

    grad, hess = repeat_step(end - begin, add_output, (0.0, 0.0), row)
    n_terms = (end - begin).astype(np.float64)
    component_gradients[row] = (grad * (1.0 / np.sqrt(n_terms))).astype(np.float32)
    component_gradients[n_rows + row] = (hess * (1.0 / n_terms)).astype(np.float32)


class SearchComponents:
    """Quantizes and sums each component as the backend would a scalar tree, on a workspace view."""

    def __init__(self, workspace: Workspace, communicator: Communicator) -> None:
        backend = workspace.backend
        config = workspace.config
        n_components = workspace.n_components
        n_outputs = workspace.n_outputs
        self.workspace = workspace
        self.communicator = communicator
        self.is_projected = n_components < n_outputs

        tree_params = np.repeat(config.tree_params, n_components)
        tree_params["gamma"] *= n_components / n_outputs  # the expected fraction of a split's gain
        self.tree_params = backend.upload_array(tree_params)
        gradients = workspace.gradients
        grad_factors = workspace.grad_factors
        if self.is_projected:
            max_factor = config.grad_factors.max()
            gradients = backend.zeros((n_components, 2, workspace.n_rows), np.float32)
            grad_factors = backend.upload_array(np.full(n_components, max_factor))
            self._relative_factors = backend.upload_array(config.grad_factors / max_factor)
            self._shuffled_outputs = backend.zeros((n_outputs,), np.int64)
            self._coefficients = backend.zeros((n_outputs,), np.float64)
        self._group_view = workspace.create_view(
            gradients=gradients,
            grad_factors=grad_factors,
            exponent_counts=backend.zeros((n_components, 2, structs.N_EXPONENTS), np.int64),
        )
        self._output_view = self._group_view
        if self.is_projected:
            counts = backend.zeros((n_outputs, 2, structs.N_EXPONENTS), np.int64)
            self._output_view = workspace.create_view(exponent_counts=counts)
        n_slots = workspace.n_slots
        self._views = [
            self._group_view.create_view(
                component_index=index,
                tree_params=self.tree_params[index : index + 1],
                exponent_counts=self._group_view.exponent_counts[index : index + 1],
                histograms=workspace.histograms[index * n_slots : (index + 1) * n_slots],
            )
            for index in range(n_components)
        ]
        self.allreducers = [HistogramAllreducer(view, communicator) for view in self._views]

    def _project_outputs(self, tree_group: TreeGroup) -> None:
        workspace = self.workspace
        backend = workspace.backend
        n_outputs = workspace.n_outputs
        backend.launch_elementwise(
            _draw_projection,
            n_outputs,
            workspace.round_state,
            tree_group.first_tree,
            self._relative_factors,
            n_outputs,
            self._shuffled_outputs,
            self._coefficients,
        )
        for index in range(workspace.n_components):
            begin = index * n_outputs // workspace.n_components
            end = (index + 1) * n_outputs // workspace.n_components
            backend.launch_elementwise(
                _project_gradients,
                workspace.n_rows,
                workspace.gradients,
                workspace.n_rows,
                self._shuffled_outputs,
                self._coefficients,
                begin,
                end,
                self._group_view.gradients[index],
                cost=2 * (end - begin),
            )

    def _count_exponents(self, view: Workspace, tree_group: TreeGroup) -> None:
        view.backend.count_exponents(view, tree_group._replace(n_trees=len(view.exponent_counts)))
        self.communicator.allreduce_sum_in_place(view.backend, view.exponent_counts)

    def count_output_exponents(self, tree_group: TreeGroup) -> Array:
        """Return the exponent counts of every output, over all ranks.

        If ``is_projected``, the caller must zero them. Otherwise ``initialize_tree`` uses them.
        """
        self._count_exponents(self._output_view, tree_group)
        return self._output_view.exponent_counts

    def initialize_tree(self, tree_group: TreeGroup) -> None:
        """Quantize every component, and create the root. All have the same seed and row sample."""
        workspace = self.workspace
        backend = workspace.backend
        if self.is_projected:
            self._project_outputs(tree_group)
            self._count_exponents(self._group_view, tree_group)
        for view in self._views:
            backend.initialize_trees(view, tree_group._replace(first_output=view.component_index))
        backend.copy(self.tree_params[:1], workspace.tree_params)

    def build_histograms(self, histogram_batch: HistogramBatch) -> None:
        """Build every component's histograms, summed over all ranks."""
        for allreducer in self.allreducers:
            allreducer.clear_histograms(histogram_batch)
        workspace = self.workspace
        workspace.backend.build_component_histograms(workspace, self._views, histogram_batch)
        for allreducer in self.allreducers:
            allreducer.allreduce_histograms(histogram_batch)
