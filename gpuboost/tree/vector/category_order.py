"""Order the categories of each ``PARTITION`` feature in each node, for ``VectorSearch``.

With several components, a category's weight is a vector. Categories are ordered by its projection
on the direction in which the most distinctive category deviates from the node.

From its highest bit, a sort key holds the feature's rank, the rounded projection and the bin.
"""

import numpy as np

from gpuboost.backends.protocol import HistogramBatch, VectorSearch
from gpuboost.backends.workspace import Workspace
from gpuboost.codegen import structs
from gpuboost.codegen.tracer import (
    F64,
    I64,
    FeatureArray,
    I32Array,
    I64Array,
    NodeArray,
    TreeParamsArray,
    U64Array,
    repeat_step,
    run_if,
)
from gpuboost.formulas.gain import compute_node_cover, compute_node_weight
from gpuboost.formulas.keys import encode_key64
from gpuboost.formulas.math import maximum, minimum
from gpuboost.tree.vector.batch_nodes import (
    HistogramReader,
    count_batch_nodes,
    list_batch_arguments,
    list_reader_arguments,
    locate_batch_node,
)

BIN_BITS = 16
_PROJECTION_BITS = 28
_EMPTY_PROJECTION = 2**_PROJECTION_BITS - 1  # sorts last


def _write_category_keys(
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
    partition_features: I64Array,
    n_partition_features: I64,
    component_params: TreeParamsArray,
    n_components: I64,
    node_sums: I64Array,
    category_offsets: I32Array,
    n_category_bins: I64,
    category_keys: U64Array,
) -> None:
    """Write the unsorted keys of one feature in one node."""
    reader = HistogramReader(histograms, n_slots, n_histogram_bins, histogram_format, first_slot)

    def compare_bins(node: I64, bin_index: I64, other_bin: I64) -> tuple[F64, F64, I64]:
        """Return two bins' product of deviations, plain and weighted by the first's covers.

        The third result is 0 if the first bin is empty.
        """

        def add_component(
            component: I64, product: F64, weighted_product: F64, bin_bits: I64, *indices: I64
        ) -> tuple[F64, F64, I64]:
            node, bin_index, other_bin = indices
            params = component_params[component]
            slots = reader.get_slots(nodes, node)

            def compute_weight(grad: I64, hess: I64) -> F64:
                return compute_node_weight(grad.astype(np.float64), hess.astype(np.float64), params)

            offset = 2 * (node * n_components + component)
            node_weight = compute_weight(node_sums[offset], node_sums[offset + 1])
            grad, hess = reader.read_bin(*slots, component, bin_index)
            other_weight = compute_weight(*reader.read_bin(*slots, component, other_bin))
            term = (compute_weight(grad, hess) - node_weight) * (other_weight - node_weight)
            weighted_term = term * compute_node_cover(hess.astype(np.float64), params)
            return product + term, weighted_product + weighted_term, bin_bits | grad | hess

        return repeat_step(n_components, add_component, (0.0, 0.0, 0), node, bin_index, other_bin)

    def find_reference_bin(
        index: I64, max_deviation: F64, reference_bin: I64, node: I64, first_bin: I64
    ) -> tuple[F64, I64]:
        _, deviation, _ = compare_bins(node, first_bin + index, first_bin + index)
        is_larger = deviation > max_deviation
        reference_bin = np.where(is_larger, first_bin + index, reference_bin)
        return np.where(is_larger, deviation, max_deviation), reference_bin

    def write_key(index: I64, n_categories: I64, *invariants: I64) -> tuple[I64]:
        node, first_bin, reference_bin, key_offset, prefix = invariants
        projection, _, bin_bits = compare_bins(node, first_bin + index, reference_bin)
        ordinal = encode_key64(projection, index < 0) >> (64 - _PROJECTION_BITS)
        ordinal = minimum(maximum(ordinal.astype(np.int64), 1), _EMPTY_PROJECTION - 1)
        ordinal = np.where(bin_bits != 0, ordinal, _EMPTY_PROJECTION)
        key = prefix + (ordinal << BIN_BITS) + index + 1
        category_keys[key_offset + index + 1] = key.astype(np.uint64)
        return (n_categories + (bin_bits != 0).astype(np.int64),)

    def write_feature_keys(node: I64, position: I64, feature_rank: I64) -> None:
        feature = partition_features[feature_rank]
        first_bin = features["bin_offset"][feature].astype(np.int64) + 1
        n_value_bins = features["n_bins"][feature].astype(np.int64) - 1
        key_offset = position * n_category_bins + category_offsets[feature].astype(np.int64)
        prefix = feature_rank << (_PROJECTION_BITS + BIN_BITS)
        _, reference_bin = repeat_step(
            n_value_bins, find_reference_bin, (0.0, first_bin), node, first_bin
        )
        (n_categories,) = repeat_step(
            n_value_bins, write_key, (0,), node, first_bin, reference_bin, key_offset, prefix
        )
        category_keys[key_offset] = (prefix + n_categories).astype(np.uint64)

    position = item // n_partition_features
    node, exists = locate_batch_node(batch_range, node_offset, position)
    run_if(exists, write_feature_keys, node, position, item % n_partition_features)


class CategoryOrder:
    """Owns the ``category_keys`` and the ``category_offsets`` of a ``VectorSearch``."""

    def __init__(self, workspace: Workspace) -> None:
        backend = workspace.backend
        features = workspace.config.features
        is_partition = features["kind"] == structs.PARTITION
        key_counts = np.where(is_partition, features["n_bins"], 0)
        self.workspace = workspace
        self.offsets = backend.upload_array((key_counts.cumsum() - key_counts).astype(np.int32))
        self.keys = backend.zeros((2 * workspace.n_slots, int(key_counts.sum())), np.uint64)
        self._partition_features = backend.upload_array(np.flatnonzero(is_partition))

    def sort_categories(self, histogram_batch: HistogramBatch, search: VectorSearch) -> None:
        """Write ``keys`` for the batch's nodes, whose ``node_sums`` must be known."""
        workspace = self.workspace
        n_features = len(self._partition_features)
        if not n_features:
            return
        n_nodes = count_batch_nodes(histogram_batch)
        n_category_bins = self.keys.shape[1]
        workspace.backend.launch_elementwise(
            _write_category_keys,
            n_nodes * n_features,
            *list_batch_arguments(workspace, histogram_batch),
            *list_reader_arguments(workspace, histogram_batch),
            workspace.features,
            self._partition_features,
            n_features,
            search.component_params,
            workspace.n_components,
            search.node_sums,
            self.offsets,
            n_category_bins,
            self.keys,
            cost=30 * workspace.n_components * n_category_bins / n_features,
        )
        workspace.backend.sort(self.keys[:n_nodes])
