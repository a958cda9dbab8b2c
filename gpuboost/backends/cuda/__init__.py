"""The CUDA backend: implements ``protocol.Backend`` with the kernels in ``cuda_kernels``."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from gpuboost.backends.cuda import (
    binning,
    contributions,
    elementwise,
    explain,
    gradients,
    histograms,
    lossguide,
    pages,
    partition,
    predict,
    rounds,
    sorting,
    sparse_edges,
    splits,
    tiles,
    vector_leaves,
    vectors,
)
from gpuboost.backends.cuda.driver import CudaDriver
from gpuboost.backends.cuda.state import CudaState, CudaWorkspace
from gpuboost.backends.protocol import (
    Array,
    HistogramFormat,
    NodeArrays,
    TreeBufferPolicy,
    TreeGroup,
)
from gpuboost.backends.workspace import HistogramLayout, Workspace, build_view_histograms
from gpuboost.codegen import structs

# Limits on growth without a readback.
_MAX_BATCHES_PER_LEVEL = 8  # of a level whose histograms do not fit at once
_MAX_NODE_BYTES = 256 << 20  # of all the nodes that a tree group could create
_STATE_BYTES_PER_NODE = 48  # in the backend's own node tables
_COMPONENT_BYTES_PER_NODE = 32  # the sums and the weight bounds of a `VectorSearch`

_TREE_BUFFER_BYTES = 8 << 20
_MAX_TREE_BUFFER_BYTES = 256 << 20
_MIN_TREE_BUFFER_RESERVATIONS = 48  # keeps synchronizations rare, if memory allows


class CudaBackend(CudaDriver):
    """The operations of ``protocol.LossguideBackend`` on one GPU.

    Most methods are functions of this package's modules, which receive the backend as ``driver``.
    """

    # Up to this depth, launching for a full level costs less than a readback of its true width.
    max_async_depth = 16
    is_host = False
    can_replay_rounds = True
    max_queued_leaves = 4096  # one block maintains the best-first queue, in quadratic time
    max_tree_group_rows = 1 << 22  # with more rows, one tree's kernels occupy the device
    max_group_sampling_values = 1 << 25  # above this, repacking each tree's features is faster

    @property
    def name(self) -> str:
        return f"cuda:{self.device_id}"

    def get_histogram_budget(self) -> int:
        """Return an eighth of the device memory, but at most half of what can be allocated."""
        free_bytes, total_bytes = self.get_memory_info()
        budget_bytes = total_bytes // 8
        while budget_bytes > free_bytes // 2 and not self.can_allocate(2 * budget_bytes):
            budget_bytes = max(budget_bytes // 2, free_bytes // 2)
        return budget_bytes

    def get_histogram_format(self, workspace: Workspace) -> HistogramFormat:
        return HistogramFormat.INTERLEAVED

    def create_state(self, workspace: Workspace) -> CudaState:
        return CudaState(workspace)

    def run_replayable_growth(
        self,
        workspace: CudaWorkspace,
        tree_group: TreeGroup,
        key: Hashable,
        operation: Callable[[], Any],
    ) -> Any:
        """Call ``operation`` directly: ``run_replayable`` records its launches."""
        return operation()

    def can_grow_without_readback(
        self, layout: HistogramLayout, level_widths: tuple[int, ...]
    ) -> bool:
        node_bytes = structs.NODE.itemsize + 4 * layout.n_bitset_words + _STATE_BYTES_PER_NODE
        node_bytes += _COMPONENT_BYTES_PER_NODE * (layout.n_components - 1)
        if sum(level_widths) * node_bytes > min(_MAX_NODE_BYTES, layout.budget_bytes):
            return False
        last_searched_width = level_widths[-2]  # the last level has only leaves
        return last_searched_width <= _MAX_BATCHES_PER_LEVEL * layout.n_slots

    def get_node_count_bound(self, node_arrays: NodeArrays, max_nodes: int) -> int:
        return max_nodes

    def get_tree_buffer_policy(self, layout: HistogramLayout) -> TreeBufferPolicy:
        return TreeBufferPolicy(
            target_bytes=_TREE_BUFFER_BYTES,
            min_reservations=_MIN_TREE_BUFFER_RESERVATIONS,
            max_bytes=min(_MAX_TREE_BUFFER_BYTES, layout.budget_bytes),
            defers_conversion=True,
        )

    def create_local_histograms(self, workspace: CudaWorkspace) -> None:
        """Return None: between GPUs, summing the row counts costs less."""

    def select_features(self, workspace: CudaWorkspace, feature_indices: np.ndarray) -> None:
        """Do nothing: the kernels read ``sampled_features``."""

    def get_histogram_view(self, workspace: CudaWorkspace) -> Array:
        return workspace.histograms

    # Replay
    run_replayable = rounds.run_replayable
    write_round_state = rounds.write_round_state

    # General-purpose kernels
    broadcast_margins = elementwise.broadcast_margins
    launch_elementwise = elementwise.launch_elementwise
    sort = sorting.sort_keys
    accumulate_exact_sum = elementwise.accumulate_exact_sum
    write_residual_scales = elementwise.write_residual_scales

    # Binning
    bin_matrix = binning.bin_matrix
    find_codes = binning.find_codes
    fit_bins = binning.fit_bins
    decode_matrix = binning.decode_matrix
    find_sparse_edges = sparse_edges.find_sparse_edges
    upload_vector = vectors.upload_vector
    upload_if_fits = pages.upload_if_fits
    is_streamed = staticmethod(pages.is_streamed)
    build_tiles = tiles.build_tiles

    # Tree growth
    compute_gradients = gradients.compute_gradients
    count_exponents = gradients.count_exponents
    initialize_trees = gradients.initialize_trees
    sample_features = histograms.sample_features
    build_histograms = histograms.build_histograms
    find_splits = splits.find_splits
    apply_splits = splits.apply_splits
    partition_rows = partition.partition_rows
    add_leaf_values = partition.add_leaf_values
    add_trees = partition.add_trees
    select_splits = lossguide.select_splits
    renumber_batch = lossguide.renumber_batch
    prune_tree = lossguide.prune_tree
    store_trees = rounds.store_trees

    # Vector leaves
    build_component_histograms = staticmethod(build_view_histograms)
    score_vector_splits = vector_leaves.score_vector_splits
    sum_node_gradients = vector_leaves.sum_node_gradients

    # Inference
    predict = predict.predict
    accumulate_shap_values = explain.accumulate_shap_values
    write_contributions = contributions.write_contributions
