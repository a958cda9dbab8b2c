"""Binned training data, and a driver that grows trees on it through the backend protocol."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from gpuboost.backends.numpy import NumpyBackend
from gpuboost.backends.protocol import (
    BinnedMatrix,
    HistogramBatch,
    RoundState,
    SparseColumns,
    TreeGroup,
)
from gpuboost.backends.workspace import Workspace
from gpuboost.codegen import structs
from gpuboost.codegen.structs import ONE_HOT, ORDERED, PARTITION
from gpuboost.collective.communicator import LOCAL_COMMUNICATOR
from gpuboost.parameters.model_params import ModelParams
from gpuboost.tree.workspace_config import build_tree_params, build_workspace_config

ROW_COUNTS = (1, 31, 33, 1025)  # around the warp size and the block size
MAX_DEPTH = 3
LEARNING_RATE = 0.25
FIRST_COUNTER = 1234  # of the tree for output 0


@dataclass(frozen=True, eq=False)
class Case:
    """The inputs of one boosting round, on the host."""

    bins: np.ndarray  # (n_features, n_rows); bin 0 is missing
    features: np.ndarray  # FEATURE (n_features,)
    gradients: np.ndarray  # float32 (n_outputs, 2, n_rows)
    params: ModelParams
    is_sparse: bool


def make_case(bins, bin_counts, gradients, kinds=ORDERED, implicit_bin=None, **params):
    """Return a case with these values. It is sparse if ``implicit_bin`` is not None."""
    features = np.zeros(len(bin_counts), structs.FEATURE)
    features["n_bins"] = bin_counts
    features["bin_offset"] = np.cumsum(bin_counts) - bin_counts
    features["kind"] = kinds
    features["implicit_bin"] = implicit_bin or 0
    features["direction"] = params.get("monotone_constraints", 0)
    return Case(
        bins=np.array(bins, np.uint8 if max(bin_counts) <= 256 else np.uint16),
        features=features,
        gradients=np.array(gradients, np.float32),
        params=ModelParams(max_depth=MAX_DEPTH, **params),
        is_sparse=implicit_bin is not None,
    )


def make_random_case(
    n_rows, bin_counts=(9, 3, 256, 40), n_outputs=1, implicit_bin=None, seed=0, **options
):
    """Return a case whose gradients depend on every feature. Odd features have no missing value."""
    rng = np.random.default_rng(seed)
    bins = np.empty((len(bin_counts), n_rows), np.int64)
    gradients = np.empty((n_outputs, 2, n_rows))
    gradients[:, 0] = rng.normal(0, 0.3, (n_outputs, n_rows))
    gradients[:, 1] = rng.uniform(0.5, 1, (n_outputs, n_rows))
    for feature, n_bins in enumerate(bin_counts):
        bins[feature] = rng.integers(1, n_bins, n_rows)
        if feature % 2 == 0:
            bins[feature, rng.random(n_rows) < 0.15] = 0
        if implicit_bin is not None:
            bins[feature, rng.random(n_rows) < 0.6] = implicit_bin
        effects = np.cumsum(rng.normal(size=(n_outputs, n_bins)), axis=1)
        effects = (effects - effects.mean(axis=1, keepdims=True)) / effects.std()
        gradients[:, 0] += effects[:, bins[feature]]
    return make_case(bins, bin_counts, gradients, implicit_bin=implicit_bin, **options)


CASES = {
    **{f"{n_rows}_rows": make_random_case(n_rows) for n_rows in ROW_COUNTS},
    "700_bins": make_random_case(1025, (700, 5, 257)),
    "sparse_zero": make_random_case(257, implicit_bin=2),
    "sparse_missing": make_random_case(257, implicit_bin=0),
    "one_hot": make_random_case(257, (5, 3, 40), kinds=ONE_HOT),
    "partition": make_random_case(
        257, (70, 4, 9), kinds=(PARTITION, ONE_HOT, PARTITION), max_cat_threshold=20
    ),
    "regularized": make_random_case(257, reg_lambda=3, reg_alpha=2, gamma=5, min_child_weight=20),
    "monotone": make_random_case(257, monotone_constraints=[1, -1, -1, 1], max_delta_step=1.5),
    "subsample": make_random_case(257, subsample=0.6),
    "3_outputs": make_random_case(130, n_outputs=3),
}


def upload_columns(backend, case):
    """Return ``BinnedMatrix.columns`` for ``case.bins``, without the backend's own binning."""
    if not case.is_sparse:
        return backend.upload_array(case.bins.copy())
    is_stored = case.features["implicit_bin"] != case.bins.T
    row_offsets = np.append(0, np.cumsum(is_stored.sum(axis=1)))
    bin_indices = (case.bins.T + case.features["bin_offset"])[is_stored]
    return SparseColumns(
        backend.upload_array(row_offsets.astype(np.int64)),
        backend.upload_array(bin_indices.astype(np.int32)),
        backend.upload_array(case.features),
        case.bins.shape,
    )


class TreeDriver:
    """Calls a backend in the order of ``tree.grower``, for the last tree group of a round.

    The group has one tree on the NumPy backend, and one tree per output on the others. So the last
    tree fits the same output, with the same seed, on every backend.
    """

    def __init__(self, backend, case, margins=None, has_single_loss=False, n_global_rows=None):
        self.backend = backend
        self.case = case
        n_outputs, _, n_rows = case.gradients.shape
        bin_counts = case.features["n_bins"].astype(np.int64)
        columns = upload_columns(backend, case)
        if case.is_sparse:
            binned_matrix = BinnedMatrix(columns, bin_counts)
        else:
            binned_matrix = backend.build_tiles(columns, bin_counts, np.empty)
        config = build_workspace_config(
            backend,
            LOCAL_COMMUNICATOR,
            case.params,
            binned_matrix,
            case.features,
            tree_params=build_tree_params(case.params, n_global_rows or n_rows, hess_factor=1.0),
            grad_factors=np.ones(n_outputs),
            global_row_indices=None,
            has_elementwise_loss=has_single_loss,
        )
        if margins is None:
            margins = np.zeros((n_outputs, 1))
        self.workspace = workspace = Workspace(backend, binned_matrix, margins, config)

        n_trees = workspace.tree_group_size
        first_output = n_outputs - n_trees
        first_counter = np.uint64(FIRST_COUNTER + first_output)
        self.tree_group = TreeGroup(first_output, n_trees, first_counter, LEARNING_RATE, 0)
        self.n_searched_batches = 0
        workspace.node_storage.reserve_nodes(n_trees << (MAX_DEPTH + 1))
        backend.select_features(workspace, np.arange(len(bin_counts), dtype=np.int32))
        round_state = RoundState(first_counter, LEARNING_RATE, np.uint64(0), 0, 0)
        backend.write_round_state(workspace, round_state)
        backend.copy(backend.upload_array(case.gradients), workspace.gradients)

    def initialize_trees(self):
        """Choose the quantization scales and create the roots."""
        self.backend.count_exponents(self.workspace, self.tree_group)
        self.backend.initialize_trees(self.workspace, self.tree_group)

    def search_batches(self, uses_subtraction=True):
        """Grow the trees. Yield each batch's index between ``find_splits`` and ``apply_splits``."""
        backend = self.backend
        workspace = self.workspace
        self.initialize_trees()
        n_used_slots = 0
        for batch in range(MAX_DEPTH):
            if not self.get_node_indices(batch):
                return
            max_width = self.tree_group.n_trees << batch
            if batch > 0:
                backend.partition_rows(workspace, batch, max_width)
            if batch > 0 and uses_subtraction:
                histogram_batch = HistogramBatch(batch, 0, max_width // 2, n_used_slots, True)
            else:
                histogram_batch = HistogramBatch(batch, 0, max_width, 0, False)
            n_used_slots = histogram_batch.first_slot + histogram_batch.n_tasks
            backend.build_histograms(workspace, histogram_batch)
            backend.find_splits(workspace, histogram_batch)
            self.n_searched_batches = batch + 1
            yield batch
            backend.apply_splits(workspace, batch, None)

    def grow_trees(self):
        """Grow the trees to ``MAX_DEPTH``, and return their nodes."""
        for _ in self.search_batches():
            pass
        return self.download_nodes(self.n_searched_batches)

    def get_node_indices(self, batch):
        """Return the range of the nodes in ``batch``."""
        batch_offsets = self.backend.download_array(self.workspace.batch_offsets)
        return range(batch_offsets[batch], batch_offsets[batch + 1])

    def download_nodes(self, last_batch):
        """Return the nodes of all batches up to and including ``last_batch``."""
        nodes = self.backend.download_array(self.workspace.nodes)
        return nodes[: self.get_node_indices(last_batch).stop]

    def download_tree_params(self):
        return self.backend.download_array(self.workspace.tree_params)

    def download_category_bitsets(self):
        return self.backend.download_array(self.workspace.category_bitsets)

    def select_last_tree(self, nodes):
        return nodes[nodes["tree"] == self.tree_group.n_trees - 1]


@cache
def grow_numpy_tree(case):
    """Return the nodes that the NumPy backend grows for the last output of ``case``."""
    backend = NumpyBackend()
    with backend.activate_context():
        return TreeDriver(backend, case).grow_trees()
