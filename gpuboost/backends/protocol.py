"""The operations that a backend implements. ``training`` and ``tree`` decide their order.

Terms
-----
tree group
    Trees for consecutive outputs that grow together in one node table, and so share each call.
batch
    The nodes that are searched together. Batch 0 holds a tree group's roots, and ``apply_splits``
    on batch b appends batch b + 1 as sibling pairs, in the nodes from ``batch_offsets[b + 1]`` up
    to ``batch_offsets[b + 2]``.
slot
    The memory for one node's histogram, in ``Workspace.histograms``.
task
    One histogram to build from rows, and the sibling histogram (if any) derived by subtraction.
component
    One of the gradient vectors that a tree with vector leaves is searched on: an output, or a
    projection of several. Each has its own quantization scales and its own histogram in every slot.
readback
    A download that makes the host wait for the device. To avoid it, callers pass upper bounds on
    node counts, and operations do nothing beyond the true count.
replay
    Repeating a recorded sequence of calls without running its Python code.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

if TYPE_CHECKING:
    from gpuboost.backends.workspace import HistogramLayout, Workspace
    from gpuboost.codegen.tracer import Formula
    from gpuboost.data.bin_edges import BinEdges
    from gpuboost.formulas.links import Link
    from gpuboost.model.packed_forest import PackedForest
    from gpuboost.model.shap_plan import TraversalPlan

# An array in the backend's memory. It has `shape`, `dtype`, and indexing on the first axis.
Array = Any

# Allocates a host array of a given shape and dtype, possibly memory-mapped.
HostAllocator = Callable[[tuple[int, ...], Any], np.ndarray]


@dataclass(frozen=True)
class SparseColumns:
    """A binned CSR matrix. Row r has ``bin_indices[row_offsets[r] : row_offsets[r + 1]]``."""

    row_offsets: Array  # int64
    bin_indices: Array  # int32 indices into a histogram, ascending within a row
    features: Array  # FEATURE records, for each feature's bin range and `implicit_bin`
    shape: tuple[int, int]  # (n_features, n_rows)


@dataclass(frozen=True)
class BinnedMatrix:
    """Binned training data. Only the backend that built it reads the arrays."""

    columns: Array  # uint8 or uint16 (n_features, n_rows); or SparseColumns, which have no tiles
    bin_counts: np.ndarray  # of each feature, on the host
    tiles: Array = None  # a row-major copy of the features, in groups
    tile_features: Array = None  # the position of each feature in the tiles
    wide_features: Array = None  # int32: the features that are in no tile


@dataclass(frozen=True)
class LossInputs:
    """The arguments of an elementwise or softmax gradient formula, apart from the margins."""

    loss: Formula  # returns a gradient and a hessian
    is_softmax: bool
    labels: Array  # (1 or n_outputs, n_rows)
    upper_labels: Array  # the same as `labels`, unless the labels are intervals
    weights: Array  # float32 (n_rows,), at most 1; empty if all are 1
    loss_params: Array  # LOSS_PARAMS (n_outputs,)


class TreeGroup(NamedTuple):
    """Tree t fits output ``first_output + t``, with seed ``hash_counter(first_counter + t)``."""

    first_output: int
    n_trees: int
    first_counter: np.uint64
    learning_rate: float
    first_tree: int  # `first_counter` minus the round state's, which a replayed round reads


class RoundState(NamedTuple):
    """The values that change between replays of a round. See ``structs.ROUND_STATE``."""

    first_counter: np.uint64
    learning_rate: float
    pair_seed: np.uint64
    store_index: int
    log_index: int


class NodeArrays(NamedTuple):
    """A finished tree group, in the backend's memory."""

    nodes: Array  # NODE records
    category_bitsets: Array  # uint32 (len(nodes), n_bitset_words)
    n_nodes: Array  # int32 (1,): the number of valid entries


class TreeBuffer(NamedTuple):
    """The concatenated nodes of finished tree groups, in the backend's memory."""

    offsets: Array  # int64: the first node of each tree group, and then the total
    stored_nodes: Array
    stored_bitsets: Array


class TreeBufferPolicy(NamedTuple):
    """How many finished trees to keep in a ``TreeBuffer`` before downloading them."""

    target_bytes: int
    min_reservations: int  # the buffer holds this many, even if that exceeds `target_bytes`
    max_bytes: int  # takes precedence; only a single larger reservation exceeds it
    defers_conversion: bool  # convert a download later, while the backend runs further rounds


class LossguideLimits(NamedTuple):
    """The limits and the order of best-first growth."""

    max_splits: int
    max_depth: int  # 0 for no limit
    is_gain_ordered: bool  # if not, the shallowest node has the highest priority


class HistogramBatch(NamedTuple):
    """At most ``n_tasks`` consecutive tasks of one batch, starting at ``first_task``.

    Task t is node t of the batch or, with ``uses_subtraction``, sibling pair t. Of a pair, the node
    with fewer rows (the left on a tie) is built from rows. The other takes over the parent's slot
    and subtracts the built histogram. Tasks build into consecutive slots from ``first_slot``.
    """

    batch: int
    first_task: int
    n_tasks: int
    first_slot: int
    uses_subtraction: bool


class HistogramFormat(IntEnum):
    """The order of the int64 words of one histogram."""

    INTERLEAVED = 0  # (n_histogram_bins, 2)
    PLANAR = 1  # (2, n_histogram_bins)
    PACKED = 2  # the first half holds each bin's sums as `quantize_gradient_pair` packs them


class VectorSearch(NamedTuple):
    """The arrays of ``score_vector_splits``. A *batch node* is a node of the histogram batch.

    A feature's candidate ``2 * position + missing_left`` sends the first ``position`` value bins
    left or, of a ``ONE_HOT`` feature, bin ``position`` alone. Of the other kinds, the last bin
    always goes right. A ``PARTITION`` feature's bins are in the order of ``category_keys``, and one
    side has at most ``max_cat_threshold`` nonempty categories.
    """

    component_params: Array  # TREE_PARAMS (n_components,)
    node_sums: Array  # int64 (n_nodes, n_components, 2): gradient and hessian
    node_bounds: Array  # float64 (n_nodes, n_components, 2): lower and upper, if `is_bounded`
    # uint64 (n_batch_nodes, n_category_bins). From `category_offsets[feature]`, the low 16 bits are
    # the number of nonempty categories, and then the value bins in order, with the empty ones last.
    category_keys: Array
    category_offsets: Array  # int32 (n_features,)
    # The results, each (n_batch_nodes, n_sampled_features).
    scores: Array  # float64; NO_SPLIT if the feature has no valid split or is masked
    candidates: Array  # int32
    left_covers: Array  # float64, summed over the components


class LocalHistograms(Protocol):
    """A copy of the histograms over one rank's own rows.

    With it, each rank builds the sibling that is smaller locally, so ranks need not sum row counts.
    """

    def clear_slots(self, histogram_batch: HistogramBatch) -> None:
        """Prepare the batch's slots, before ``build_histograms``."""

    def allreduce_slots(
        self, histogram_batch: HistogramBatch, allreduce: Callable[[Array], None]
    ) -> None:
        """Sum the built histograms over all ranks. ``allreduce`` sums in place."""


class Backend(Protocol):
    """Memory, tree growth and inference on one device. All backends give identical results."""

    # Capabilities

    @property
    def name(self) -> str:
        """The value of the ``device`` parameter that selects this backend."""

    @property
    def is_host(self) -> bool:
        """Whether its arrays are NumPy arrays."""

    @property
    def n_threads(self) -> int:
        """The number of threads for work on the host."""

    @property
    def can_replay_rounds(self) -> bool:
        """Whether ``run_replayable`` replays, with per-round values from the round state."""

    @property
    def max_async_depth(self) -> int:
        """The maximum number of levels to grow without a readback of their widths."""

    @property
    def max_queued_leaves(self) -> int:
        """The largest ``max_leaves`` for ``LossguideBackend``; 0 if that is not implemented."""

    @property
    def max_tree_group_rows(self) -> int:
        """The limit on ``n_trees * n_rows`` for a group of several trees."""

    @property
    def max_group_sampling_values(self) -> int:
        """The trees of a group may each sample features if the matrix has fewer values."""

    def get_histogram_budget(self) -> int:
        """Return the number of bytes that a tree group's histograms may use."""

    def can_grow_without_readback(
        self, layout: HistogramLayout, level_widths: tuple[int, ...]
    ) -> bool:
        """Return whether it pays to grow every tree group as if it had these ``level_widths``."""

    def get_tree_buffer_policy(self, layout: HistogramLayout) -> TreeBufferPolicy: ...

    # Context and replay

    def activate_context(self) -> AbstractContextManager:
        """Return the context inside which all other calls are made."""

    def create_state(self, workspace: Workspace) -> Any:
        """Return ``workspace.backend_state``. The workspace's other attributes are already set."""

    def run_replayable(
        self, workspace: Workspace, key: Hashable, operation: Callable[[], Any]
    ) -> Any:
        """Call ``operation``, or replay an earlier call with this ``key``. Return its result.

        ``operation`` must not upload or download.
        """

    def run_replayable_growth(
        self,
        workspace: Workspace,
        tree_group: TreeGroup,
        key: Hashable,
        operation: Callable[[], Any],
    ) -> Any:
        """Like ``run_replayable``, for an ``operation`` that grows all of ``tree_group``.

        A replay uses the ``first_counter`` and ``learning_rate`` of this call's ``tree_group``.
        """

    def share_launches(self) -> AbstractContextManager:
        """Within this context, consecutive replays of different workspaces may run concurrently."""

    def write_round_state(self, workspace: Workspace, state: RoundState) -> None: ...

    # Memory

    def release_memory(self) -> None:
        """Return pooled memory that is no longer in use to the system."""

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Array: ...

    def zeros(self, shape: tuple[int, ...], dtype: Any) -> Array: ...

    def upload_array(self, array: np.ndarray) -> Array:
        """Return ``array`` in the backend's memory. The two may share memory."""

    def broadcast_margins(self, base_margins: np.ndarray, n_rows: int) -> Array:
        """Return a float64 (n_outputs, n_rows) copy. A single column is repeated for every row."""

    def download_array(self, array: Array) -> np.ndarray:
        """Return a copy on the host."""

    def download_arrays(self, arrays: list[Array]) -> list[np.ndarray]:
        """Return copies on the host, after one synchronization."""

    def copy(self, source: Array, target: Array) -> None: ...

    def to_user_array(self, array: Array) -> Any:
        """Return a copy as the device's public array type: NumPy's or CuPy's."""

    def from_user_array(self, array: Any, dtype: Any) -> Array:
        """Copy a NumPy array, or one of the device's public array type, to the backend."""

    # General-purpose kernels

    def launch_elementwise(
        self, formula: Formula, n_items: int, *arguments: Any, cost: float = 1
    ) -> None:
        """Run ``formula(index, *arguments)`` for each index below ``n_items``, in any order.

        ``cost`` estimates the CPU nanoseconds per item.
        """

    def sort(self, keys: Array, max_group_size: int | None = None) -> None:
        """Sort unsigned ``keys`` in place, along their last axis.

        With ``max_group_size``, they are 1-D and already ordered between groups of consecutive
        keys, none of which is larger than that.
        """

    def accumulate_exact_sum(self, values: Array, buckets: Array) -> None:
        """Add float64 ``values`` to the exact sum in ``buckets``. See ``formulas.exact_sum``."""

    def write_residual_scales(
        self, buckets: Array, weight_total: float, loss_params: Array
    ) -> None:
        """Set each output's ``residual_scale`` to ``(exact sum / weight_total) ** 2``."""

    # Binning

    def bin_matrix(self, matrix: np.ndarray, bin_edges: BinEdges) -> Array:
        """Return ``BinnedMatrix.columns`` for ``matrix`` (n_rows, n_features)."""

    def upload_if_fits(self, columns: np.ndarray) -> Array:
        """Upload ``BinnedMatrix.columns``, or return them unchanged if the device lacks memory."""

    def is_streamed(self, columns: Array) -> bool:
        """Return whether ``columns`` are uploaded at each use. A tree group then has one tree."""

    def build_tiles(
        self, columns: Array, bin_counts: np.ndarray, allocate: HostAllocator
    ) -> BinnedMatrix:
        """Return dense ``columns`` together with the layout that ``build_histograms`` reads."""

    # Tree growth, in the order of use

    def compute_gradients(self, workspace: Workspace, inputs: LossInputs) -> None:
        """Write the weighted ``gradients`` of all outputs at the current ``margins``."""

    def select_features(self, workspace: Workspace, feature_indices: np.ndarray) -> None:
        """Build only these features' histograms from now on. They equal ``sampled_features``."""

    def sample_features(self, workspace: Workspace, tree_group: TreeGroup) -> None:
        """Write each tree's ``n_sampled_features`` random features to ``sampled_features``.

        The draws are in proportion to ``feature_weights``, unless that is empty.
        """

    def count_exponents(self, workspace: Workspace, tree_group: TreeGroup) -> None:
        """Count each tree's ``gradients`` by exponent, into the zeroed ``exponent_counts``.

        With ``has_single_loss``, a backend may count them in ``compute_gradients`` instead.
        """

    def initialize_trees(self, workspace: Workspace, tree_group: TreeGroup) -> None:
        """Complete ``tree_params``, zero ``exponent_counts``, and create the roots.

        A root holds every row or, if ``is_subsampled``, those that ``is_row_sampled`` selects by
        their ``global_row_indices`` (by position if that is empty). All rows get leaf values.
        With ``skips_zero_gradients``, a root may omit the rows that add nothing to its sums.
        With ``has_fine_grad``, ``round_gradient_stochastically`` overwrites the tree's gradients.
        """

    def build_histograms(self, workspace: Workspace, histogram_batch: HistogramBatch) -> None:
        """Assign each node's ``slot``, and sum the built nodes' quantized gradients by bin."""

    def get_histogram_view(self, workspace: Workspace) -> Array:
        """Return the part of each slot that holds sums. Ranks add these views word by word.

        The view is valid until the next ``initialize_trees``.
        """

    def create_local_histograms(self, workspace: Workspace) -> LocalHistograms | None:
        """In distributed training, return None if ranks should sum ``node_row_counts`` instead."""

    def find_splits(self, workspace: Workspace, histogram_batch: HistogramBatch) -> None:
        """Derive the siblings' histograms, then write each node's sums and best split to it.

        Candidates are the ``sampled_features`` that ``feature_mask``, if there is one, allows.
        Ties go to the lowest feature, then to the lowest bin or the smallest category set, then to
        the split that sends missing values right.
        """

    def apply_splits(self, workspace: Workspace, batch: int, selected_nodes: Array) -> None:
        """Append two children for each of ``selected_nodes``, with their values and covers.

        ``selected_nodes`` is int32, or None for every node of ``batch`` that has a positive gain.
        """

    def partition_rows(self, workspace: Workspace, batch: int, level_width: int) -> None:
        """Move rows to the nodes of ``batch`` from their parents, and set ``node_row_counts``.

        ``level_width`` is an upper bound on the number of those nodes.
        """

    def add_leaf_values(
        self,
        workspace: Workspace,
        tree_group: TreeGroup,
        last_batch: int,
        next_gradient_inputs: LossInputs | None,
    ) -> None:
        """Add the trees to ``margins``. The rows of ``last_batch`` have not been partitioned.

        With ``next_gradient_inputs``, also ``compute_gradients``, in the same pass if possible.
        """

    def add_trees(
        self, workspace: Workspace, tree_group: TreeGroup, columns: Array, margins: Array
    ) -> None:
        """Add the trees to the (n_outputs, n_rows) ``margins`` of other binned ``columns``."""

    def get_node_count_bound(self, node_arrays: NodeArrays, max_nodes: int) -> int:
        """Return the node count if that needs no readback, and otherwise ``max_nodes``."""

    def store_trees(
        self,
        workspace: Workspace,
        node_arrays: NodeArrays,
        buffer: TreeBuffer,
        tree_group_index: int,
    ) -> None:
        """Append to ``buffer``, at ``tree_group_index`` plus the round's ``store_index``."""

    # Vector leaves. ``initialize_trees`` quantizes each component in turn, on a workspace view.

    def build_component_histograms(
        self, workspace: Workspace, views: Sequence[Workspace], histogram_batch: HistogramBatch
    ) -> None:
        """Do what ``build_histograms`` does on the view of each component."""

    def get_histogram_format(self, workspace: Workspace) -> HistogramFormat:
        """Return the format of the current tree's histograms."""

    def score_vector_splits(
        self, workspace: Workspace, histogram_batch: HistogramBatch, search: VectorSearch
    ) -> None:
        """Derive the siblings' histograms, then write each node's best candidate of each feature.

        Scores and covers are summed in component order. Ties go to the lowest candidate. Nodes
        whose cover is too small for two children may be skipped, and a feature that is certainly
        not a node's best may get ``NO_SPLIT``.
        """

    def sum_node_gradients(
        self,
        workspace: Workspace,
        tree: NodeArrays,
        row_leaves: Array,
        scales: Array,
        node_sums: Array,
    ) -> None:
        """Write every output's ``quantize_leaf_pair`` sums, over the rows of each node of ``tree``.

        ``row_leaves`` is int32: each row's leaf, or -1 to skip the row. ``scales`` is float64
        (n_outputs, 2), and ``node_sums`` int64 (max_nodes, n_outputs, 2), with 0 for unused nodes.
        """

    # Inference

    def predict(
        self, matrix: np.ndarray, packed_forest: PackedForest, base_margins: np.ndarray, link: Link
    ) -> np.ndarray:
        """Add the leaf values to ``base_margins`` in tree order, and apply ``link``.

        The result is float64 (n_outputs, n_rows). ``base_margins`` has that shape, or one column
        for all rows. If ``matrix`` is on this backend's GPU, the result stays there.
        """

    def accumulate_shap_values(
        self, keys: Array, traversal_plan: TraversalPlan, range_offsets: np.ndarray, sums: Array
    ) -> None:
        """Run each range of the plan's steps on every row of ``keys`` (n_used_features, n_rows).

        Terms are added, in order, to ``sums`` (n_ranges, n_used_features, n_rows). For interaction
        values, the second axis has ``n_used_features ** 2`` entries: a split on feature i adds its
        term to (i, i), and its interaction with an ancestor's feature j to (i, j).
        """


class LossguideBackend(Backend, Protocol):
    """A backend that keeps the best-first queue in its own memory. See ``max_queued_leaves``."""

    def select_splits(self, workspace: Workspace, batch: int, limits: LossguideLimits) -> None:
        """Queue the batch's nodes, and zero the gain of those that the final tree cannot split."""

    def renumber_batch(self, workspace: Workspace, batch: int, source_batch: int) -> Array:
        """Renumber ``source_batch`` as ``batch``. Return a flag that is set if it has any node."""

    def repeat_while(self, flag: Array, operation: Callable[[], Any]) -> None:
        """Repeat the calls of ``operation`` while ``flag``, an int32 (1,) array, is not 0."""

    def prune_tree(
        self, workspace: Workspace, last_batch: int, limits: LossguideLimits
    ) -> NodeArrays:
        """Return the queued splits as a tree. Pruned ``nodes`` take their ancestor leaf's value."""
