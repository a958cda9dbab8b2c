"""Derive a workspace's configuration from the model parameters and the training data."""

import numpy as np

from gpuboost.backends.protocol import Backend, BinnedMatrix
from gpuboost.backends.workspace import WorkspaceConfig, plan_histogram_layout
from gpuboost.codegen import structs
from gpuboost.codegen.tracer import F64
from gpuboost.collective.communicator import Communicator
from gpuboost.data.reductions import apply_elementwise, compute_max_abs
from gpuboost.data.row_values import Vector
from gpuboost.formulas.math import maximum
from gpuboost.parameters.model_params import ModelParams
from gpuboost.tree.feature_filter import count_sampled_features, scale_feature_weights
from gpuboost.tree.tree_bounds import TreeBounds, compute_max_tree_group_size, estimate_max_leaves
from gpuboost.tree.vector.components import count_search_components

# Quantized weights round down slightly: ten weights of 0.1 must still reach a limit of 1.
_MIN_HESSIAN_TOLERANCE = 2.0**-12


def invert_weight(weight: F64, other_value: F64, scalar: F64) -> F64:
    """Return ``1 / weight``, or 0 for 0. A formula for ``apply_elementwise``."""
    weight = weight.astype(np.float64)
    return np.where(weight > 0.0, 1.0 / maximum(weight, 2.0**-1000), 0.0)


def compute_min_weight(weights: Vector, communicator: Communicator) -> float:
    """Return the lowest positive weight, or 1 for None. This is a collective operation."""
    if weights is None:
        return 1.0
    max_inverse = compute_max_abs(apply_elementwise(invert_weight, weights), communicator)
    return 1 / max_inverse if max_inverse else 1.0


def build_tree_params(
    params: ModelParams, n_rows: int, hess_factor: float, min_weight: float = 0.0
) -> np.ndarray:
    """Return the ``TREE_PARAMS`` record that all trees of a fit start from."""
    tree_params = np.zeros(1, structs.TREE_PARAMS)
    for name in structs.KERNEL_PARAMETER_DTYPES:
        tree_params[name] = getattr(params, name)
    tree_params["min_hess"] = params.min_child_weight * (1 - _MIN_HESSIAN_TOLERANCE)
    tree_params["max_abs_weight"] = params.max_delta_step or np.inf
    tree_params["is_bounded"] = bool(params.max_delta_step or params.monotone_constraints)
    tree_params["hess_factor"] = hess_factor
    tree_params["min_weight"] = min_weight
    tree_params["n_rows"] = n_rows
    return tree_params


def build_workspace_config(
    backend: Backend,
    communicator: Communicator,
    params: ModelParams,
    binned_matrix: BinnedMatrix,
    features: np.ndarray,
    *,
    tree_params: np.ndarray,
    grad_factors: np.ndarray,
    global_row_indices: np.ndarray | None,
    has_elementwise_loss: bool,
) -> WorkspaceConfig:
    """Return the configuration of one fit. This is a collective operation.

    All ranks get the same histogram layout, since they sum their histograms slot by slot.
    """
    n_global_rows = int(tree_params["n_rows"][0])
    n_outputs = len(grad_factors)
    is_distributed = communicator.world_size > 1
    is_streamed = backend.is_streamed(binned_matrix.columns)
    n_values = n_global_rows * len(features)
    max_trees = compute_max_tree_group_size(params, n_outputs, backend, n_values)
    has_vector_leaves = params.has_vector_leaves(n_outputs)
    if communicator.allreduce_any(is_streamed) or has_vector_leaves:
        max_trees = 1
    max_leaves = estimate_max_leaves(params, n_global_rows)
    budget_bytes = min(communicator.allgather(backend.get_histogram_budget()))
    n_components = count_search_components(params, n_outputs)
    layout = plan_histogram_layout(
        backend, features, n_global_rows, max_leaves, max_trees, budget_bytes, n_components
    )
    max_static_nodes = None
    if not is_distributed and not is_streamed:
        max_static_nodes = TreeBounds(backend, layout, params, n_global_rows).count_static_nodes()
    n_tree_features, _, n_node_features = count_sampled_features(params, len(features))
    is_single_tree = n_outputs * params.num_parallel_tree == 1
    return WorkspaceConfig(
        layout=layout,
        features=features,
        tree_params=tree_params,
        grad_factors=grad_factors,
        global_row_indices=global_row_indices,
        n_global_rows=n_global_rows,
        estimated_max_leaves=max_leaves,
        max_static_nodes=max_static_nodes,
        subsample=1.0 if params.has_gradient_sampling else params.subsample,
        # The components of a vector tree share one root, but may be zero in different rows.
        skips_zero_gradients=params.has_gradient_sampling and not has_vector_leaves,
        n_sampled_features=n_tree_features,
        feature_weights=scale_feature_weights(params),
        has_feature_mask=bool(params.interaction_constraints) or n_node_features < n_tree_features,
        is_distributed=is_distributed,
        has_single_loss=has_elementwise_loss
        and is_single_tree
        and not params.has_gradient_sampling,
        has_vector_leaves=has_vector_leaves,
    )
