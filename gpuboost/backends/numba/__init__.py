"""The CPU backend: NumPy arrays, with the loops compiled by Numba and run on threads.

See ``backends.protocol`` for the operations and their terms. Conventions of the compiled code:

- A parallel loop takes ``thread_index`` and ``n_threads`` first, and selects its own range of work.
- Hot loops use unsigned indices, which avoids Numba's wraparound check for negative ones.
- A loop over ``range(n if condition else 0)`` runs only if the condition holds.
- ``i`` is the position of a row within the current block of rows.
- A tuple assignment loads all its values before it stores any, which matters if they may alias.
"""

from collections.abc import Callable, Hashable
from typing import Any

from gpuboost.backends.loop_cache import record_training_loops
from gpuboost.backends.numba import (
    binning,
    elementwise,
    explain,
    feature_groups,
    gradients,
    histograms,
    lane_histograms,
    margin_update,
    partition,
    predict,
    sorting,
    splits,
    tiles,
    vector_leaves,
    vector_splits,
)
from gpuboost.backends.numba.runtime.thread_pool import ParallelExecutor
from gpuboost.backends.numba.state import NumbaState, NumbaWorkspace
from gpuboost.backends.numpy import HostBackendMixin
from gpuboost.backends.protocol import TreeGroup
from gpuboost.backends.workspace import Workspace


class NumbaBackend(ParallelExecutor, HostBackendMixin):
    """The ``Backend`` for ``device="cpu"``. Its operations receive it as their ``executor``."""

    name = "cpu"
    max_async_depth = 8
    # Above this, the call overhead is negligible, and growing one tree at a time stays in cache.
    max_tree_group_rows = 1 << 18

    def create_state(self, workspace: Workspace) -> NumbaState:
        return NumbaState(workspace)

    def run_replayable_growth(
        self,
        workspace: NumbaWorkspace,
        tree_group: TreeGroup,
        key: Hashable,
        operation: Callable[[], Any],
    ) -> Any:
        gradients.write_tree_group_state(workspace, tree_group)
        n_values = workspace.n_rows * workspace.n_features
        state = workspace.backend_state
        return self.run_or_replay_calls(
            state.recorded_calls, n_values, key, operation, state.needs_wide_sums
        )

    def add_leaf_values(self, *arguments: Any) -> None:
        margin_update.add_leaf_values(self, *arguments)
        record_training_loops()

    launch_elementwise = elementwise.launch_elementwise
    accumulate_exact_sum = elementwise.accumulate_exact_sum
    sort = sorting.sort_keys
    bin_matrix = binning.bin_matrix
    build_tiles = tiles.build_tiles
    compute_gradients = gradients.compute_gradients
    count_exponents = gradients.count_exponents
    initialize_trees = gradients.initialize_trees
    select_features = feature_groups.select_features
    build_histograms = histograms.build_histograms
    get_histogram_view = histograms.get_histogram_view
    find_splits = splits.find_splits
    apply_splits = splits.apply_splits
    partition_rows = partition.partition_rows
    add_trees = margin_update.add_trees
    build_component_histograms = lane_histograms.build_component_histograms
    get_histogram_format = histograms.get_histogram_format
    score_vector_splits = vector_splits.score_vector_splits
    sum_node_gradients = vector_leaves.sum_node_gradients
    predict = predict.predict
    accumulate_shap_values = explain.accumulate_shap_values
