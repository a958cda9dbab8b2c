"""The reference backend: every primitive in vectorized NumPy, with neither Numba nor CuPy.

``backends.protocol`` states the contract of each primitive. The modules, in the order of use:

``binning``
    Map feature values to bin indices, once for a fit.
``gradients``
    Compute gradients and hessians, quantize them to integers, and create the root.
``histograms``
    Sum the quantized gradients of a node's rows by feature and bin.
``splits``
    Find each node's best split in its histogram, and create its children.
``partition``
    Move rows to the children, and finally add the leaf values to the margins.
``vector_leaves``
    Score splits on several gradient vectors, and sum every output's gradients by node.
``predict``, ``explain``
    Compute predictions and SHAP values from a finished forest.

The scalar arithmetic is in ``gpuboost.formulas``, which the other backends compile. Histogram sums
are integers, so their results do not depend on the order in which threads add rows.
"""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from gpuboost.backends.numpy import (
    binning,
    elementwise,
    explain,
    gradients,
    histograms,
    partition,
    predict,
    rounds,
    splits,
    vector_leaves,
)
from gpuboost.backends.numpy.local_histograms import HostLocalHistograms
from gpuboost.backends.numpy.state import NumpyState
from gpuboost.backends.protocol import HistogramFormat, NodeArrays, TreeBufferPolicy, TreeGroup
from gpuboost.backends.workspace import HistogramLayout, Workspace, build_view_histograms
from gpuboost.codegen.structs import view_as_bytes

_TREE_BUFFER_POLICY = TreeBufferPolicy(
    target_bytes=1 << 20, min_reservations=1, max_bytes=1 << 20, defers_conversion=False
)


class HostBackendMixin:
    """The part of ``Backend`` that is common to all backends whose arrays are NumPy arrays."""

    is_host = True
    max_async_depth = 0
    max_group_sampling_values = 0
    max_queued_leaves = 0
    can_replay_rounds = False

    def activate_context(self) -> AbstractContextManager:
        # Formulas compute both branches of `np.where`, and the unused one may divide by zero.
        return np.errstate(all="ignore")

    def share_launches(self) -> AbstractContextManager:
        return nullcontext()

    def get_histogram_budget(self) -> int:
        return 512 << 20

    def release_memory(self) -> None:
        """Do nothing: NumPy has no memory pool."""

    def run_replayable(
        self, workspace: Workspace, key: Hashable, operation: Callable[[], Any]
    ) -> Any:
        return operation()

    def run_replayable_growth(
        self,
        workspace: Workspace,
        tree_group: TreeGroup,
        key: Hashable,
        operation: Callable[[], Any],
    ) -> Any:
        return operation()

    def can_grow_without_readback(
        self, layout: HistogramLayout, level_widths: tuple[int, ...]
    ) -> bool:
        """Require a slot for every node of the last level that splits, if the trees are full."""
        n_split_levels = len(level_widths) - 1
        return layout.n_slots >= (layout.tree_group_size << (n_split_levels - 1))

    def get_node_count_bound(self, node_arrays: NodeArrays, max_nodes: int) -> int:
        return int(node_arrays.n_nodes[0])

    def get_tree_buffer_policy(self, layout: HistogramLayout) -> TreeBufferPolicy:
        return _TREE_BUFFER_POLICY

    def create_local_histograms(self, workspace: Workspace) -> HostLocalHistograms:
        return HostLocalHistograms(workspace)

    def broadcast_margins(self, base_margins: np.ndarray, n_rows: int) -> np.ndarray:
        margins = np.empty((len(base_margins), n_rows))
        margins[:] = base_margins
        return margins

    def empty(self, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        return np.empty(shape, dtype)

    def zeros(self, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        return np.zeros(shape, dtype)

    def upload_array(self, array: np.ndarray) -> np.ndarray:
        return array

    def download_array(self, array: np.ndarray) -> np.ndarray:
        return view_as_bytes(array).copy().view(array.dtype)

    def download_arrays(self, arrays: list[np.ndarray]) -> list[np.ndarray]:
        return [self.download_array(array) for array in arrays]

    def copy(self, source: np.ndarray, target: np.ndarray) -> None:
        view_as_bytes(target)[...] = view_as_bytes(source)

    def upload_if_fits(self, columns: np.ndarray) -> np.ndarray:
        return columns

    def is_streamed(self, columns: Any) -> bool:
        return False

    def to_user_array(self, array: np.ndarray) -> np.ndarray:
        return self.download_array(array)

    def from_user_array(self, array: Any, dtype: Any) -> np.ndarray:
        return np.array(array, dtype, order="C")

    def sort(self, keys: np.ndarray, max_group_size: int | None = None) -> None:
        keys.sort()

    sample_features = staticmethod(rounds.sample_features)
    write_round_state = staticmethod(rounds.write_round_state)
    write_residual_scales = staticmethod(rounds.write_residual_scales)
    store_trees = staticmethod(rounds.store_trees)


class NumpyBackend(HostBackendMixin):
    """The ``Backend`` of ``device="numpy"``. It uses one thread."""

    name = "numpy"
    n_threads = 1
    max_tree_group_rows = 0  # so that every tree group has one tree

    def get_histogram_format(self, workspace: Workspace) -> HistogramFormat:
        return HistogramFormat.INTERLEAVED

    def create_state(self, workspace: Workspace) -> NumpyState:
        return NumpyState(workspace)

    def get_histogram_view(self, workspace: Workspace) -> np.ndarray:
        return workspace.histograms

    launch_elementwise = staticmethod(elementwise.launch_elementwise)
    accumulate_exact_sum = staticmethod(elementwise.accumulate_exact_sum)
    bin_matrix = staticmethod(binning.bin_matrix)
    build_tiles = staticmethod(binning.build_tiles)
    compute_gradients = staticmethod(gradients.compute_gradients)
    count_exponents = staticmethod(gradients.count_exponents)
    initialize_trees = staticmethod(gradients.initialize_trees)
    select_features = staticmethod(histograms.select_features)
    build_histograms = staticmethod(histograms.build_histograms)
    find_splits = staticmethod(splits.find_splits)
    apply_splits = staticmethod(splits.apply_splits)
    partition_rows = staticmethod(partition.partition_rows)
    add_leaf_values = staticmethod(partition.add_leaf_values)
    add_trees = staticmethod(partition.add_trees)
    build_component_histograms = staticmethod(build_view_histograms)
    score_vector_splits = staticmethod(vector_leaves.score_vector_splits)
    sum_node_gradients = staticmethod(vector_leaves.sum_node_gradients)
    predict = predict.predict  # not static: it takes the backend as its first argument
    accumulate_shap_values = staticmethod(explain.accumulate_shap_values)
