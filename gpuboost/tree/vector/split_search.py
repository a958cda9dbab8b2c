"""Find the split of each node that maximizes the sum of the components' gains.

The backend scores the candidates. The kernels here prepare its input, and write the best candidate
to the node as ``Backend.find_splits`` would. While a tree grows, a node's ``cover`` is the mean
over the components, and ``hess`` is that cover in fixed point. ``grad`` and ``value`` are unused.
"""

import numpy as np

from gpuboost.backends.protocol import HistogramBatch, VectorSearch
from gpuboost.backends.workspace import Workspace
from gpuboost.codegen.structs import ONE_HOT, PARTITION
from gpuboost.codegen.tracer import (
    F64,
    I32,
    I64,
    F64Array,
    FeatureArray,
    I32Array,
    I64Array,
    NodeArray,
    TreeParamsArray,
    U32Array,
    U64Array,
    repeat_step,
    run_if,
)
from gpuboost.formulas import gain
from gpuboost.formulas.math import minimum
from gpuboost.tree.vector.batch_nodes import (
    HistogramReader,
    count_batch_nodes,
    list_batch_arguments,
    list_reader_arguments,
    locate_batch_node,
)
from gpuboost.tree.vector.category_order import BIN_BITS, CategoryOrder
from gpuboost.tree.vector.components import SearchComponents

_ROOT_HESS = 2**50


def get_child_direction(nodes: NodeArray, features: FeatureArray, child: I64) -> I32:
    """Return the ``direction`` of ``compute_component_bounds`` for a node that is not the root."""
    parent = nodes[nodes["parent"][child].astype(np.int64)]
    direction = features["direction"][parent["feature"].astype(np.int64)]
    # A split with an empty span only separates the missing values, and has no direction.
    direction = np.where(parent["span"] > 0, direction, 0)
    return np.where(parent["left"].astype(np.int64) == child, direction, -direction)


def _write_node_sums(
    item: I64,
    nodes: NodeArray,
    batch_range: I32Array,
    node_offset: I64,
    histograms: I64Array,
    n_slots: I64,
    n_histogram_bins: I64,
    histogram_format: I64,
    first_slot: I64,
    features: FeatureArray,
    sampled_features: I32Array,
    component_params: TreeParamsArray,
    n_components: I64,
    node_sums: I64Array,
    node_bounds: F64Array,
) -> None:
    """Write one component's sums and weight bounds in one node."""
    reader = HistogramReader(histograms, n_slots, n_histogram_bins, histogram_format, first_slot)
    feature = features[sampled_features[0].astype(np.int64)]  # every feature has the same total

    def add_bin(index: I64, grad: I64, hess: I64, *location: I64) -> tuple[I64, I64]:
        slot, built_slot, component = location
        bin_index = feature["bin_offset"].astype(np.int64) + index
        bin_grad, bin_hess = reader.read_bin(slot, built_slot, component, bin_index)
        return grad + bin_grad, hess + bin_hess

    def write_child_bounds(node: I64, component: I64, grad: I64, hess: I64) -> None:
        offset = 2 * (node * n_components + component)
        parent_offset = 2 * (nodes["parent"][node].astype(np.int64) * n_components + component)
        node_bounds[offset], node_bounds[offset + 1] = gain.compute_component_bounds(
            grad.astype(np.float64),
            hess.astype(np.float64),
            node_sums[parent_offset].astype(np.float64),
            node_sums[parent_offset + 1].astype(np.float64),
            node_bounds[parent_offset],
            node_bounds[parent_offset + 1],
            get_child_direction(nodes, features, node),
            component_params[component],
        )

    def write_component(node: I64, component: I64) -> None:
        slots = reader.get_slots(nodes, node)
        grad, hess = repeat_step(feature["n_bins"], add_bin, (0, 0), *slots, component)
        offset = 2 * (node * n_components + component)
        node_sums[offset] = grad
        node_sums[offset + 1] = hess
        node_bounds[offset] = -component_params["max_abs_weight"][0]
        node_bounds[offset + 1] = component_params["max_abs_weight"][0]
        is_bounded_child = (node > 0) & (component_params["is_bounded"][0] != 0)
        run_if(is_bounded_child, write_child_bounds, node, component, grad, hess)

    node, exists = locate_batch_node(batch_range, node_offset, item // n_components)
    run_if(exists, write_component, node, item % n_components)


def _write_category_bitset(
    category_bitsets: U32Array,
    category_keys: U64Array,
    n_bitset_words: I64,
    node: I64,
    key_offset: I64,
    n_keys: I64,
) -> None:
    """Set the node's bitset to the bins of ``n_keys`` keys from ``key_offset``."""

    def clear_word(word_index: I64, node: I64) -> tuple[()]:
        category_bitsets[node * n_bitset_words + word_index] = 0
        return ()

    def set_bit(index: I64, node: I64, key_offset: I64) -> tuple[()]:
        bin_index = (category_keys[key_offset + index] & (2**BIN_BITS - 1)).astype(np.int64)
        word_index = node * n_bitset_words + (bin_index >> 5)
        bit = (1 << (bin_index & 31)).astype(np.uint32)
        category_bitsets[word_index] = category_bitsets[word_index] | bit
        return ()

    repeat_step(n_bitset_words, clear_word, (), node)
    repeat_step(n_keys, set_bit, (), node, key_offset)


def _select_split(
    position: I64,
    nodes: NodeArray,
    batch_range: I32Array,
    node_offset: I64,
    features: FeatureArray,
    sampled_features: I32Array,
    n_sampled_features: I64,
    tree_params: TreeParamsArray,
    category_bitsets: U32Array,
    n_bitset_words: I64,
    n_components: I64,
    n_category_bins: I64,
    component_params: TreeParamsArray,
    node_sums: I64Array,
    category_keys: U64Array,
    category_offsets: I32Array,
    scores: F64Array,
    candidates: I32Array,
    left_covers: F64Array,
) -> None:
    """Write a node's gain and, if that is positive, its split. Ties go to the lowest feature."""

    def add_component(component: I64, similarity: F64, cover: F64, node: I64) -> tuple[F64, F64]:
        grad = node_sums[2 * (node * n_components + component)].astype(np.float64)
        hess = node_sums[2 * (node * n_components + component) + 1].astype(np.float64)
        params = component_params[component]
        similarity = similarity + gain.compute_component_similarity(grad, hess, params)
        return similarity, cover + gain.compute_node_cover(hess, params)

    def compare_feature(
        index: I64, best_score: F64, best_index: I64, position: I64
    ) -> tuple[F64, I64]:
        score = scores[position * n_sampled_features + index]
        is_better = score > best_score
        return np.where(is_better, score, best_score), np.where(is_better, index, best_index)

    def write_root_cover(node: I64, cover: F64) -> None:
        nodes["hess"][node] = _ROOT_HESS
        tree_params["hess_unit"][node] = cover / n_components.astype(np.float64) / _ROOT_HESS

    def write_left_cover(node: I64, left_fraction: F64) -> None:
        hess = nodes["hess"][node].astype(np.float64)
        nodes["left_hess"][node] = np.rint(hess * left_fraction).astype(np.int64)

    def write_category_set(node: I64, position: I64, n_left: I64) -> None:
        """Send the smaller set left, so that unseen categories follow the larger one."""
        feature = nodes["feature"][node].astype(np.int64)
        key_offset = position * n_category_bins + category_offsets[feature].astype(np.int64)
        n_right = (category_keys[key_offset] & (2**BIN_BITS - 1)).astype(np.int64) - n_left
        is_swapped = n_right < n_left
        first_key = key_offset + 1 + np.where(is_swapped, n_left, 0)
        n_keys = minimum(n_left, n_right)
        _write_category_bitset(
            category_bitsets, category_keys, n_bitset_words, node, first_key, n_keys
        )
        left_hess = nodes["left_hess"][node]
        nodes["left_hess"][node] = np.where(is_swapped, nodes["hess"][node] - left_hess, left_hess)
        nodes["missing_left"][node] = nodes["missing_left"][node] ^ is_swapped.astype(np.int32)
        nodes["span"][node] = (features["n_bins"][feature] - 1).astype(np.uint32)

    def write_split(node: I64, position: I64, best_index: I64, cover: F64) -> None:
        result_index = position * n_sampled_features + best_index
        candidate = candidates[result_index]
        split_position = (candidate >> 1).astype(np.int64)
        feature = sampled_features[best_index]
        kind = features["kind"][feature.astype(np.int64)]
        is_one_category = (kind == ONE_HOT) & (split_position > 0)
        nodes["feature"][node] = feature
        nodes["missing_left"][node] = candidate & 1
        nodes["low"][node] = np.where(is_one_category, split_position, 1).astype(np.uint32)
        nodes["span"][node] = np.where(is_one_category, 1, split_position).astype(np.uint32)
        nodes["has_bitset"][node] = (kind == PARTITION).astype(np.int32)
        nodes["left_grad"][node] = 0
        write_left_cover(node, left_covers[result_index] / cover)
        run_if(kind == PARTITION, write_category_set, node, position, split_position)

    def search_node(node: I64, position: I64) -> None:
        similarity, cover = repeat_step(n_components, add_component, (0.0, 0.0), node)
        run_if(node == 0, write_root_cover, node, cover)
        score, best_index = repeat_step(
            n_sampled_features, compare_feature, (gain.NO_SPLIT, 0), position
        )
        node_gain = gain.subtract_parent_similarity(score, similarity, component_params[0])
        nodes["gain"][node] = node_gain
        run_if(node_gain > 0.0, write_split, node, position, best_index, cover)

    def search_if_splittable(node: I64, position: I64) -> None:
        """A backend may have skipped the histograms and the scores of other nodes."""
        has_two_covers = nodes["cover"][node] >= 2.0 * component_params["min_hess"][0]
        is_splittable = (node == 0) | (has_two_covers & (nodes["hess"][node] > 1))
        run_if(is_splittable, search_node, node, position)

    node, exists = locate_batch_node(batch_range, node_offset, position)
    run_if(exists, search_if_splittable, node, position)


class VectorSplitFinder:
    """The counterpart of ``Backend.find_splits`` for the histograms of ``components``."""

    def __init__(self, workspace: Workspace, components: SearchComponents) -> None:
        backend = workspace.backend
        self.workspace = workspace
        self._component_params = components.tree_params
        self._category_order = CategoryOrder(workspace)
        entry_shape = (workspace.n_components, 2)
        self._node_sums = workspace.node_storage.create_table(np.int64, entry_shape)
        self._node_bounds = workspace.node_storage.create_table(np.float64, entry_shape)
        result_shape = (2 * workspace.n_slots, workspace.n_sampled_features)
        self._scores = backend.zeros(result_shape, np.float64)
        self._candidates = backend.zeros(result_shape, np.int32)
        self._left_covers = backend.zeros(result_shape, np.float64)

    def find_splits(self, histogram_batch: HistogramBatch) -> None:
        """Derive the siblings' histograms, and write each node's best split to it."""
        workspace = self.workspace
        backend = workspace.backend
        search = VectorSearch(
            component_params=self._component_params,
            node_sums=self._node_sums.array,
            node_bounds=self._node_bounds.array,
            category_keys=self._category_order.keys,
            category_offsets=self._category_order.offsets,
            scores=self._scores,
            candidates=self._candidates,
            left_covers=self._left_covers,
        )
        n_nodes = count_batch_nodes(histogram_batch)
        batch_arguments = list_batch_arguments(workspace, histogram_batch)
        backend.launch_elementwise(
            _write_node_sums,
            n_nodes * workspace.n_components,
            *batch_arguments,
            *list_reader_arguments(workspace, histogram_batch),
            workspace.features,
            workspace.sampled_features,
            search.component_params,
            workspace.n_components,
            search.node_sums,
            search.node_bounds,
            cost=300,
        )
        self._category_order.sort_categories(histogram_batch, search)
        backend.score_vector_splits(workspace, histogram_batch, search)
        backend.launch_elementwise(
            _select_split,
            n_nodes,
            *batch_arguments,
            workspace.features,
            workspace.sampled_features,
            workspace.n_sampled_features,
            workspace.tree_params,
            workspace.category_bitsets,
            workspace.n_bitset_words,
            workspace.n_components,
            search.category_keys.shape[1],
            search.component_params,
            search.node_sums,
            search.category_keys,
            search.category_offsets,
            search.scores,
            search.candidates,
            search.left_covers,
            cost=workspace.n_sampled_features,
        )
