"""A forest packed for prediction, with every split as a test on the keys of ``formulas.keys``."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from gpuboost.formulas.keys import compute_threshold_keys
from gpuboost.model.forest import Forest
from gpuboost.utils.arrays import compute_segment_offsets

PACKED_TREE = np.dtype(
    [
        ("root", "i4"),
        ("depth", "i4"),
        ("output", "i4"),
        ("has_only_ranges", "i4"),  # whether `low` and `span` alone route every row
    ]
)
PACKED_FEATURE = np.dtype([("column", "i4"), ("is_category", "i4")])
# Vector leaves are divided into chunks of outputs. A chunk is one cache line and one SIMD vector.
OUTPUTS_PER_CHUNK = 8


def get_packed_node_dtype(dtype: np.dtype) -> np.dtype:
    """Return the dtype of a node, for feature values of ``dtype``.

    A key in [low, low + span) goes left. If ``first_bit`` is not -1, bit ``first_bit + key - low``
    of ``category_bits`` must also be set. A leaf routes every row left, and is its own left child.
    """
    key_dtype = f"u{dtype.itemsize}"
    return np.dtype(
        [
            ("low", key_dtype),
            ("span", key_dtype),
            ("used_feature", "i4"),  # an index into `used_features`
            ("left", "i4"),  # the right child is left + 1
            ("missing_left", "i4"),
            ("first_bit", "i4"),
        ]
    )


@dataclass(eq=False)
class PackedForest:
    """The arrays that prediction kernels read. Nodes have the same order as in the ``Forest``."""

    used_features: np.ndarray  # PACKED_FEATURE: the columns that the trees use
    trees: np.ndarray  # PACKED_TREE
    nodes: np.ndarray  # see `get_packed_node_dtype`
    category_bits: np.ndarray  # uint8: the concatenated category bitsets, lowest bit first
    # float64 (n_nodes,), or with vector leaves (n_chunks, n_nodes, OUTPUTS_PER_CHUNK)
    node_values: np.ndarray
    # The estimated time that SIMD evaluation would have saved so far. The Numba backend builds a
    # SIMD plan once this reaches the cost of building it. A copy has no plan, so it starts at 0.
    simd_savings_nanoseconds: float = field(default=0, init=False)

    @property
    def has_vector_leaves(self) -> bool:
        return self.node_values.ndim == 3

    @cached_property
    def total_depth(self) -> int:
        """The sum of the trees' depths."""
        return int(self.trees["depth"].sum())

    def to_leaf_index_forest(self) -> "PackedForest":
        """Return a forest whose output t is the index, within tree t, of the row's leaf."""
        trees = self.trees.copy()
        trees["output"] = np.arange(len(trees))
        node_indices = np.arange(len(self.nodes))
        roots = np.append(0, trees["root"])
        node_roots = roots[np.searchsorted(roots, node_indices, side="right") - 1]
        local_indices = node_indices - node_roots
        return replace(self, trees=trees, node_values=local_indices.astype(np.float64))


def _pack_categories(forest: Forest, nodes: np.ndarray) -> np.ndarray:
    """Write the categorical splits to ``nodes``, and return ``PackedForest.category_bits``.

    A set of consecutive codes is stored as a range. Only a set with gaps needs a bitset.
    """
    if not len(forest.categories):
        return np.zeros(1, np.uint8)
    split_indices = np.flatnonzero(forest.n_categories)
    category_counts = forest.n_categories[split_indices]
    min_codes = forest.categories[forest.category_offsets[split_indices]]
    max_codes = forest.categories[forest.category_offsets[split_indices + 1] - 1]
    spans = max_codes - min_codes + 1
    nodes["low"][split_indices] = min_codes + 1
    nodes["span"][split_indices] = spans

    has_gaps = spans > category_counts
    bit_offsets = compute_segment_offsets(np.where(has_gaps, spans, 0))
    n_bits = bit_offsets[-1]
    if n_bits >= 2**31:
        raise ValueError(f"The model's category sets need {n_bits} bits; expected fewer than 2**31")
    nodes["first_bit"][split_indices[has_gaps]] = bit_offsets[:-1][has_gaps]

    # For each entry of `forest.categories`, the index of its split in `split_indices`.
    set_indices = np.repeat(np.arange(len(split_indices)), category_counts)
    bit_indices = bit_offsets[set_indices] + forest.categories - min_codes[set_indices]
    bit_indices = bit_indices[has_gaps[set_indices]]
    category_bits = np.zeros(n_bits // 8 + 1, np.uint8)
    np.bitwise_or.at(category_bits, bit_indices >> 3, (1 << (bit_indices & 7)).astype(np.uint8))
    return category_bits


def _pack_features(forest: Forest, is_category: np.ndarray, nodes: np.ndarray) -> np.ndarray:
    """Write each node's ``used_feature``, and return ``PackedForest.used_features``.

    Leaves read column 0, so that column is always used.
    """
    node_columns = np.maximum(forest.feature, 0).astype(np.intp)
    is_used = np.bincount(np.append(node_columns, 0)) > 0
    used_columns = np.flatnonzero(is_used)
    nodes["used_feature"] = (np.cumsum(is_used, dtype=np.int32) - 1)[node_columns]
    used_features = np.zeros(len(used_columns), PACKED_FEATURE)
    used_features["column"] = used_columns
    used_features["is_category"] = is_category[used_columns]
    return used_features


def _pack_vector_values(values: np.ndarray) -> np.ndarray:
    """Divide ``values`` (n_nodes, n_outputs) into aligned chunks, and pad the last with zeros."""
    n_nodes, n_outputs = values.shape
    shape = -(-n_outputs // OUTPUTS_PER_CHUNK), n_nodes, OUTPUTS_PER_CHUNK
    buffer = np.zeros(math.prod(shape) + OUTPUTS_PER_CHUNK)
    offset = -(buffer.ctypes.data // buffer.itemsize) % OUTPUTS_PER_CHUNK
    chunks = buffer[offset : offset + math.prod(shape)].reshape(shape)
    for chunk, first_output in zip(chunks, range(0, n_outputs, OUTPUTS_PER_CHUNK), strict=True):
        chunk_values = values[:, first_output : first_output + OUTPUTS_PER_CHUNK]
        chunk[:, : chunk_values.shape[1]] = chunk_values
    return chunks


def pack_forest(forest: Forest, is_category: np.ndarray, dtype: np.dtype) -> PackedForest:
    """Pack ``forest`` for feature values of ``dtype``. ``is_category`` has one flag per column."""
    is_leaf = forest.left < 0
    is_categorical_split = np.isnan(forest.threshold) & ~is_leaf
    missing_left = forest.missing_left | is_leaf

    nodes = np.zeros(len(forest.left), get_packed_node_dtype(dtype))
    # Key 0 is the missing value, so a numeric split includes it by starting its range at 0.
    low = (~missing_left | is_categorical_split).astype(nodes.dtype["low"])
    span = np.where(is_categorical_split, 0, compute_threshold_keys(forest.threshold, dtype) - low)
    nodes["low"] = low
    nodes["span"] = np.where(is_leaf, np.iinfo(low.dtype).max, span)
    nodes["left"] = forest.left_child_indices
    nodes["missing_left"] = missing_left
    nodes["first_bit"] = -1
    category_bits = _pack_categories(forest, nodes)
    used_features = _pack_features(forest, is_category, nodes)

    trees = np.zeros(len(forest.tree_sizes), PACKED_TREE)
    trees["root"] = forest.tree_offsets[:-1]
    trees["depth"] = forest.tree_depths
    trees["output"] = forest.tree_outputs
    trees["has_only_ranges"] = 1
    has_extra_test = (is_categorical_split & missing_left) | (nodes["first_bit"] >= 0)
    trees["has_only_ranges"][forest.node_tree_indices[has_extra_test]] = 0
    node_values = _pack_vector_values(forest.value) if forest.has_vector_leaves else forest.value
    return PackedForest(used_features, trees, nodes, category_bits, node_values)
