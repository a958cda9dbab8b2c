"""Predict with a ``PackedForest``, by moving a block of rows through all trees level by level."""

from typing import Any

import numpy as np

from gpuboost.backends.links import apply_link
from gpuboost.backends.sparse import predict_in_dense_blocks
from gpuboost.data.sparse import SparseMatrix
from gpuboost.formulas.keys import get_key_formula, get_routing_formula
from gpuboost.formulas.links import Link
from gpuboost.model.packed_forest import OUTPUTS_PER_CHUNK, PackedForest

_PATHS_PER_BLOCK = 1 << 16  # rows times trees
_MIN_ROWS_PER_BLOCK = 256


def compute_left_mask(
    packed_forest: PackedForest, nodes: np.ndarray, keys: np.ndarray
) -> np.ndarray:
    """Return whether each of ``keys`` goes left. The packed ``nodes`` broadcast against them."""
    is_routed_left = get_routing_formula(keys.dtype)
    is_left = is_routed_left(keys, nodes["low"], nodes["span"], nodes["missing_left"] != 0)
    # In a split with a category bitset, a key within the range must also have its bit set.
    needs_bitset = is_left & (nodes["first_bit"] >= 0) & (keys > 0)
    if needs_bitset.any():
        bit_indices = (nodes["first_bit"] + (keys - nodes["low"]).astype(np.intp))[needs_bitset]
        bitset_bytes = packed_forest.category_bits[bit_indices >> 3]
        is_left[needs_bitset] = (bitset_bytes >> (bit_indices & 7)) & 1
    return is_left


def _find_leaves(keys: np.ndarray, packed_forest: PackedForest) -> np.ndarray:
    """Return the (n_trees, n_rows) leaf indices for ``keys`` (n_rows, n_used_features).

    A packed leaf routes to itself, so all trees can take as many steps as the deepest.
    """
    n_rows = len(keys)
    row_indices = np.arange(n_rows)
    node_indices = np.repeat(packed_forest.trees["root"][:, None], n_rows, axis=1)
    for _ in range(packed_forest.trees["depth"].max(initial=0)):
        nodes = packed_forest.nodes.take(node_indices)
        split_keys = keys[row_indices, nodes["used_feature"]]
        is_left = compute_left_mask(packed_forest, nodes, split_keys)
        node_indices = nodes["left"] + ~is_left  # the right child is `left + 1`
    return node_indices


def _add_leaf_values(
    packed_forest: PackedForest, leaf_indices: np.ndarray, margins: np.ndarray
) -> None:
    """Add to ``margins`` (n_outputs, n_rows) in tree order, which determines the rounding."""
    node_values = packed_forest.node_values
    if not packed_forest.has_vector_leaves:
        for output_index, leaves in zip(packed_forest.trees["output"], leaf_indices, strict=True):
            margins[output_index] += node_values[leaves]
        return
    for chunk_index, chunk_values in enumerate(node_values):
        chunk_margins = margins[chunk_index * OUTPUTS_PER_CHUNK :][:OUTPUTS_PER_CHUNK]
        sums = chunk_margins.T.copy()
        for leaves in leaf_indices:
            sums += chunk_values.take(leaves, axis=0)[:, : len(chunk_margins)]
        chunk_margins[:] = sums.T


def predict(
    backend: Any, matrix: Any, packed_forest: PackedForest, base_margins: np.ndarray, link: Link
) -> np.ndarray:
    """Return float64 (n_outputs, n_rows) predictions for a dense or sparse ``matrix``."""
    if isinstance(matrix, SparseMatrix):
        return predict_in_dense_blocks(backend, matrix, packed_forest, base_margins, link)
    encode_keys = get_key_formula(matrix.dtype)
    used_columns = packed_forest.used_features["column"]
    is_category = packed_forest.used_features["is_category"] != 0
    margins = backend.broadcast_margins(base_margins, len(matrix))
    rows_per_block = max(_MIN_ROWS_PER_BLOCK, _PATHS_PER_BLOCK // max(len(packed_forest.trees), 1))
    for start in range(0, len(matrix), rows_per_block):
        block = slice(start, start + rows_per_block)
        keys = encode_keys(matrix[block, used_columns], is_category)
        _add_leaf_values(packed_forest, _find_leaves(keys, packed_forest), margins[:, block])
    return apply_link(backend, link, margins)
