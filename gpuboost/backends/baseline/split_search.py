"""Find each node's best split. ``numpy.splits`` defines the candidates and their order."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpuboost.backends.baseline.control_flow import (
    add_to_element,
    assign_variable,
    branch_if,
    create_variable,
    iter_range,
)
from gpuboost.backends.baseline.histograms import Tasks, list_task_arguments
from gpuboost.backends.baseline.kernel import Kernel, run_in_ranges
from gpuboost.backends.numpy.state import NumpyWorkspace
from gpuboost.backends.protocol import Backend, HistogramBatch
from gpuboost.codegen import structs
from gpuboost.formulas import gain
from gpuboost.formulas.math import minimum

_POSITION = np.dtype([("position", "i8"), ("grad", "i8"), ("hess", "i8")])
_RANKED_CATEGORY = np.dtype([("key", "f8"), ("bin", "i8")])


class _NodeSearch:
    """Traces the search of one node, and holds its best candidate so far in variables."""

    def __init__(
        self, node: Any, histograms: Any, slot_start: Any, tree_params: Any, is_bounded: bool
    ) -> None:
        self.node = node
        self.histograms = histograms
        self.slot_start = slot_start
        self.tree_params = tree_params
        self.is_bounded = is_bounded
        self.grad, self.hess = create_variable(0), create_variable(0)
        self.best = {
            name: create_variable(0)
            for name in ("feature", "position", "left_grad", "left_hess", "missing_left")
        }
        self.score = create_variable(gain.NO_SPLIT)

    def load_bin(self, feature: Any, bin_index: Any) -> tuple[Any, Any]:
        index = self.slot_start + 2 * (feature["bin_offset"].astype(np.int64) + bin_index)
        return self.histograms[index], self.histograms[index + 1]

    def add_bin(self, feature: Any, bin_index: Any, sums: tuple[Any, Any]) -> None:
        for total, addend in zip(sums, self.load_bin(feature, bin_index), strict=True):
            assign_variable(total, total + addend)

    def _compute_score(self, left_grad: Any, left_hess: Any, direction: Any) -> Any:
        left_sums = left_grad.astype(np.float64), left_hess.astype(np.float64)
        sums = *left_sums, self.grad.astype(np.float64), self.hess.astype(np.float64)
        if not self.is_bounded:
            return gain.compute_split_score(*sums, self.tree_params)
        bounds = self.node["lower"], self.node["upper"]
        return gain.compute_bounded_split_score(*sums, *bounds, direction, self.tree_params)

    def score_position(
        self, feature_index: Any, feature: Any, position: Any, value_sums: Sequence[Any]
    ) -> None:
        """Try the position's two candidates. With no missing values, the second cannot win."""
        missing_grad, missing_hess = self.load_bin(feature, 0)
        direction = np.where(position > 0, feature["direction"], 0)
        for missing_left in iter_range(np.where((missing_grad | missing_hess) != 0, 2, 1)):
            left_grad = value_sums[0] + (missing_grad & -missing_left)
            left_hess = value_sums[1] + (missing_hess & -missing_left)
            score = self._compute_score(left_grad, left_hess, direction)
            with branch_if(score > self.score):
                assign_variable(self.score, score)
                values = feature_index, position, left_grad, left_hess, missing_left
                for variable, value in zip(self.best.values(), values, strict=True):
                    assign_variable(variable, value)

    def scan_bins(self, feature_index: Any, feature: Any, positions: Any) -> None:
        """Search an ORDERED or ONE_HOT feature. An empty bin repeats an earlier candidate."""
        is_ordered = (feature["kind"] == structs.ORDERED).astype(np.int64)
        sums = create_variable(0), create_variable(0)
        n_positions = create_variable(1)  # `positions[0]` stays zero
        for position in iter_range(1, feature["n_bins"].astype(np.int64) - is_ordered):
            grad, hess = self.load_bin(feature, position)
            for total, addend in zip(sums, (grad, hess), strict=True):
                assign_variable(total, (total & -is_ordered) + addend)
            for name, value in zip(positions.dtype.names, (position, *sums), strict=True):
                positions[name][n_positions] = value
            assign_variable(n_positions, n_positions + ((grad | hess) != 0).astype(np.int64))
        for i in iter_range(n_positions):
            position, *value_sums = (positions[i][name] for name in positions.dtype.names)
            self.score_position(feature_index, feature, position, value_sums)

    def rank_categories(self, feature: Any, ranking: Any, max_ranks: Any) -> Any:
        """Write rank r of order o to ``ranking[2 * r + o]``, and return the number of ranks."""
        n_ranks = create_variable(0)
        for bin_index in iter_range(1, feature["n_bins"]):
            grad, hess = (value.astype(np.float64) for value in self.load_bin(feature, bin_index))
            with branch_if(hess > 0.0):
                weight = gain.compute_node_weight(grad, hess, self.tree_params)
                for order in iter_range(2):
                    key = np.where(order == 0, weight, -weight)
                    rank = create_variable(n_ranks)  # rank `max_ranks` is a spare entry
                    for _ in iter_range(n_ranks):
                        with branch_if(rank > 0):
                            previous = ranking[2 * rank + order - 2]
                            with branch_if(key < previous["key"]):
                                ranking["key"][2 * rank + order] = previous["key"]
                                ranking["bin"][2 * rank + order] = previous["bin"]
                                assign_variable(rank, rank - 1)
                    ranking["key"][2 * rank + order] = key
                    ranking["bin"][2 * rank + order] = bin_index
                assign_variable(n_ranks, minimum(n_ranks + 1, max_ranks))
        return n_ranks

    def scan_partitions(
        self, feature_index: Any, feature: Any, ranking: Any, max_ranks: Any
    ) -> None:
        """Search a PARTITION feature."""
        n_ranks = self.rank_categories(feature, ranking, max_ranks)
        sums, other_order_sums = ((create_variable(0), create_variable(0)) for _ in range(2))
        for position in iter_range(2 * n_ranks + 1):
            with branch_if(position > 0):
                for total, other_total in zip(sums, other_order_sums, strict=True):
                    previous_total = create_variable(total)
                    assign_variable(total, other_total)
                    assign_variable(other_total, previous_total)
                self.add_bin(feature, ranking[position - 1]["bin"], sums)
            self.score_position(feature_index, feature, position, sums)

    def write_bitset(self, ranking: Any, bitsets: Any, first_word: Any, n_words: Any) -> None:
        """Set the bits of the categories that the best position sends left."""
        position = self.best["position"]
        for word in iter_range(n_words):
            bitsets[first_word + word] = 0
        for step in iter_range((position + 1) >> 1):
            bin_index = ranking[position - 1 - 2 * step]["bin"]
            bit = (1 << (bin_index & 31)).astype(np.uint32)
            add_to_element(bitsets, first_word + (bin_index >> 5), bit)

    def write_node(self, nodes: Any, node_index: Any, features: Any) -> None:
        fields = dict(self.best, grad=self.grad, hess=self.hess)
        position = fields.pop("position")
        feature = features[fields["feature"]]
        is_one_hot = feature["kind"] == structs.ONE_HOT
        is_partition = feature["kind"] == structs.PARTITION
        range_span = np.where(is_one_hot, minimum(position, 1), position)
        fields["low"] = np.where(is_one_hot & (position > 0), position, 1)
        fields["span"] = np.where(is_partition, feature["n_bins"].astype(np.int64) - 1, range_span)
        fields["has_bitset"] = is_partition
        fields["gain"] = gain.compute_split_gain(
            self.score, self.grad.astype(np.float64), self.hess.astype(np.float64), self.tree_params
        )
        for name, value in fields.items():
            nodes[name][node_index] = value.astype(structs.NODE[name])


@Kernel
def _search_tasks(
    begin: Any,
    end: Any,
    positions: Any,
    ranking: Any,
    max_ranks: Any,
    is_bounded: bool,
    has_partitions: bool,
    tree_params: Any,
    nodes: Any,
    bitsets: Any,
    n_words: Any,
    histograms: Any,
    slot_size: Any,
    features: Any,
    sampled_features: Any,
    n_sampled_features: Any,
    has_feature_mask: Any,
    feature_mask: Any,
    *task_arguments: Any,
) -> None:
    """``begin`` and ``end`` are in the range of the maximum number of tasks."""
    tasks = Tasks(*task_arguments)
    nodes_per_task = tasks.nodes_per_task
    for task in iter_range(*(bound * tasks.count // tasks.max_count for bound in (begin, end))):
        built, derived = tasks.get_nodes(task)
        built_start = nodes[built]["slot"].astype(np.int64) * slot_size
        derived_start = nodes[derived]["slot"].astype(np.int64) * slot_size
        for index in iter_range(np.where(derived != built, slot_size, 0)):
            add_to_element(histograms, derived_start + index, -histograms[built_start + index])
        for sibling in iter_range(nodes_per_task):
            node_index = minimum(built, derived) + sibling
            node = nodes[node_index]
            slot_start = node["slot"].astype(np.int64) * slot_size
            search = _NodeSearch(node, histograms, slot_start, tree_params[0], is_bounded)
            first_feature = features[sampled_features[0]]
            for bin_index in iter_range(first_feature["n_bins"]):
                search.add_bin(first_feature, bin_index, (search.grad, search.hess))
            mask_start = (task * nodes_per_task + sibling) * n_sampled_features
            cover = gain.compute_node_cover(search.hess.astype(np.float64), tree_params[0])
            can_split = cover >= 2.0 * tree_params[0]["min_hess"]
            for position in iter_range(np.where(can_split, n_sampled_features, 0)):
                feature_index = sampled_features[position].astype(np.int64)
                feature = features[feature_index]
                is_allowed = create_variable(np.True_)
                with branch_if(has_feature_mask):
                    assign_variable(is_allowed, feature_mask[mask_start + position] != 0)
                with branch_if(is_allowed & (feature["kind"] != structs.PARTITION)):
                    search.scan_bins(feature_index, feature, positions)
                if has_partitions:
                    with branch_if(is_allowed & (feature["kind"] == structs.PARTITION)):
                        search.scan_partitions(feature_index, feature, ranking, max_ranks)
                        with branch_if(search.best["feature"] == feature_index):
                            search.write_bitset(ranking, bitsets, node_index * n_words, n_words)
            search.write_node(nodes, node_index, features)


def find_splits(
    backend: Backend, workspace: NumpyWorkspace, histogram_batch: HistogramBatch
) -> None:
    task_arguments = list_task_arguments(workspace, histogram_batch)
    n_words = workspace.n_bitset_words
    max_bins = workspace.binned_matrix.bin_counts.max()
    max_ranks = min(int(workspace.tree_params["max_cat_threshold"][0]), 32 * n_words)

    def search_range(begin: int, end: int) -> None:
        _search_tasks(
            begin,
            end,
            np.zeros(max_bins + 1, _POSITION),
            np.empty(2 * max_ranks + 2, _RANKED_CATEGORY),
            max_ranks,
            workspace.is_bounded,
            n_words > 0,
            workspace.tree_params,
            workspace.nodes,
            workspace.category_bitsets,
            n_words,
            workspace.histograms,
            2 * workspace.n_histogram_bins,
            workspace.features,
            workspace.sampled_features,
            workspace.n_sampled_features,
            np.bool_(workspace.has_feature_mask),
            workspace.feature_mask,
            *task_arguments,
        )

    n_tasks = int(histogram_batch.n_tasks)
    run_in_ranges(search_range, backend.n_threads, n_tasks, 6 * workspace.n_histogram_bins)
