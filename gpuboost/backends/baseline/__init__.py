"""The CPU backend's first tier: plain loops that compile in a fraction of a second.

It runs until the Numba backend's loops are cached, and does not import Numba. It has the NumPy
backend's array layouts, and inherits the primitives that it does not replace.
"""

from gpuboost.backends.baseline import (
    elementwise,
    gradients,
    histograms,
    inference,
    nodes,
    split_search,
    state,
)
from gpuboost.backends.numpy import NumpyBackend
from gpuboost.backends.workspace import Workspace


class BaselineBackend(NumpyBackend):
    name = "cpu"
    max_async_depth = 8

    def __init__(self, n_threads: int) -> None:
        self.n_threads = n_threads

    def create_state(self, workspace: Workspace) -> state.BaselineState:
        return state.BaselineState(workspace)

    run_replayable_growth = state.run_replayable_growth
    launch_elementwise = elementwise.launch_elementwise
    accumulate_exact_sum = elementwise.accumulate_exact_sum
    bin_matrix = elementwise.bin_matrix
    compute_gradients = gradients.compute_gradients
    count_exponents = gradients.count_exponents
    initialize_trees = gradients.initialize_trees
    build_histograms = histograms.build_histograms
    find_splits = split_search.find_splits
    apply_splits = nodes.apply_splits
    partition_rows = nodes.partition_rows
    add_leaf_values = nodes.add_leaf_values
    add_trees = nodes.add_trees
    predict = inference.predict
    accumulate_shap_values = inference.accumulate_shap_values
