"""Predict a few rows with low latency, in one compiled call that includes the link function."""

import numpy as np
from numpy import uint64

from gpuboost.backends.numba.predict_traversal import get_child_index
from gpuboost.backends.numba.predict_vector import add_leaf_vector
from gpuboost.backends.numba.runtime.jit import jit_formula, jit_nogil, unbound_placeholder
from gpuboost.formulas import keys as key_formulas
from gpuboost.formulas.links import Link
from gpuboost.model.model import Model
from gpuboost.model.packed_forest import OUTPUTS_PER_CHUNK

_USED_FEATURE_DTYPE = np.dtype(
    [("missing_sentinel", "f8"), ("column", "u4"), ("is_category", "?"), ("is_float32", "?")],
    align=True,
)

encode_key = jit_formula(key_formulas.encode_key64)
is_routed_left = jit_formula(key_formulas.is_routed_left64)

# Bound by `SmallBatchPredictor`.
link_kernel = unbound_placeholder
HAS_LINK_KERNEL = False
IS_LINK_ROW_WISE = False
HAS_VECTOR_LEAVES = False


def _predict_rows(
    matrix: np.ndarray,
    used_features: np.ndarray,
    trees: np.ndarray,
    nodes: np.ndarray,
    category_bits: np.ndarray,
    node_values: np.ndarray,
    base_margins: np.ndarray,
    predictions: np.ndarray,
) -> None:
    keys = np.empty(len(used_features), np.uint64)
    n_outputs = len(base_margins)
    margins = np.zeros(n_outputs + OUTPUTS_PER_CHUNK)  # padded for vector leaves
    for row_index in range(len(matrix)):
        for index in range(len(used_features)):
            value = np.float64(matrix[row_index, used_features[index].column])
            value = np.float64(np.float32(value)) if used_features[index].is_float32 else value
            is_missing = value == used_features[index].missing_sentinel
            keys[index] = (
                uint64(0) if is_missing else encode_key(value, used_features[index].is_category)
            )
        for output in range(n_outputs):
            margins[output] = base_margins[output]
        for tree in trees:
            node_index = uint64(tree.root)
            for _ in range(tree.depth if tree.has_only_ranges else 0):
                node = nodes[node_index]
                right_index = node.left + 1
                key = keys[uint64(node.used_feature)]
                node_index = uint64(right_index - is_routed_left(key, node.low, node.span, False))
            for _ in range(0 if tree.has_only_ranges else tree.depth):
                node = nodes[node_index]
                key = keys[uint64(node.used_feature)]
                is_left = is_routed_left(key, node.low, node.span, node.missing_left != 0)
                node_index = uint64(get_child_index(node, key, is_left, category_bits))
            if HAS_VECTOR_LEAVES:
                add_leaf_vector(node_values, node_index, margins)
            else:
                margins[tree.output] += node_values[node_index]
        for output in range(1 if IS_LINK_ROW_WISE else n_outputs):
            if HAS_LINK_KERNEL:
                link_kernel(output, margins, predictions[row_index], 1, n_outputs)
            else:
                predictions[row_index, output] = margins[output]


class SmallBatchPredictor:
    """Maps a float (n_rows, n_features) matrix to float64 (n_rows, n_outputs) predictions.

    Categories must be given as codes. The predictor rounds the values of float32 features, and
    treats ``missing_sentinel`` (NaN if there is none) as missing in float features.
    """

    def __init__(self, model: Model, link: Link, missing_sentinel: float) -> None:
        packed_forest = model.get_packed_forest(np.dtype(np.float64))
        column_indices = packed_forest.used_features["column"]
        kinds = model.schema.column_kinds[column_indices]
        used_features = np.zeros(len(column_indices), _USED_FEATURE_DTYPE)
        used_features["column"] = column_indices
        used_features["is_category"] = kinds == "category"
        used_features["is_float32"] = kinds == "float32"
        with np.errstate(over="ignore"):
            rounded_sentinels = np.where(
                kinds == "float32", np.float32(missing_sentinel), np.float64(missing_sentinel)
            )
        is_float = np.char.startswith(kinds, "float")
        used_features["missing_sentinel"] = np.where(is_float, rounded_sentinels, np.nan)
        self.n_outputs = len(model.base_margins)
        self.model_arrays = (
            used_features,
            packed_forest.trees,
            packed_forest.nodes,
            packed_forest.category_bits,
            packed_forest.node_values,
            model.base_margins,
        )
        self.compiled_predict = jit_nogil(
            _predict_rows,
            HAS_LINK_KERNEL=link.kernel is not None,
            IS_LINK_ROW_WISE=link.is_row_wise,
            HAS_VECTOR_LEAVES=packed_forest.has_vector_leaves,
            link_kernel=link.kernel or False,
        )

    def __call__(self, matrix: np.ndarray) -> np.ndarray:
        predictions = np.empty((len(matrix), self.n_outputs))
        self.compiled_predict(matrix, *self.model_arrays, predictions)
        return predictions
