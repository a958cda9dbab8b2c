"""The steps of a round that do not read the rows. Both host backends use them."""

import numpy as np

from gpuboost.backends.protocol import NodeArrays, RoundState, TreeBuffer, TreeGroup
from gpuboost.backends.workspace import Workspace
from gpuboost.formulas.exact_sum import round_exact_sums
from gpuboost.formulas.random import compute_weighted_key, derive_feature_seed, generate_permutation


def write_round_state(workspace: Workspace, state: RoundState) -> None:
    """Copy ``state`` to the workspace's ``ROUND_STATE`` record."""
    workspace.round_state[0] = tuple(state)


def sample_features(workspace: Workspace, tree_group: TreeGroup) -> None:
    """Sample the tree's features without replacement, and store them in ascending order."""
    seed = np.uint64(derive_feature_seed(int(tree_group.first_counter)))
    if len(workspace.feature_weights):
        features = np.arange(workspace.n_features)
        permutation = np.argsort(compute_weighted_key(seed, features, workspace.feature_weights))
    else:
        permutation = generate_permutation(seed, workspace.n_features)
    workspace.sampled_features[:] = np.sort(permutation[: workspace.n_sampled_features])
    workspace.backend.select_features(workspace, workspace.sampled_features)


def write_residual_scales(
    buckets: np.ndarray, weight_total: float, loss_params: np.ndarray
) -> None:
    """Set each output's ``residual_scale`` to the square of the weighted mean in ``buckets``."""
    means = np.array(round_exact_sums(buckets)) / weight_total
    loss_params["residual_scale"] = means * means


def store_trees(
    workspace: Workspace, node_arrays: NodeArrays, buffer: TreeBuffer, tree_group_index: int
) -> None:
    """Append a finished tree group to ``buffer``, and record where it ends."""
    buffer_index = workspace.round_state["store_index"][0] + tree_group_index
    n_nodes = node_arrays.n_nodes[0]
    start = buffer.offsets[buffer_index]
    end = start + n_nodes
    buffer.offsets[buffer_index + 1] = end
    workspace.backend.copy(node_arrays.nodes[:n_nodes], buffer.stored_nodes[start:end])
    if workspace.n_bitset_words:
        buffer.stored_bitsets[start:end] = node_arrays.category_bitsets[:n_nodes]
