"""Find the rows' leaves in existing trees, and sum the gradients or add values by leaf."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpuboost.backends.protocol import Array
from gpuboost.backends.workspace import Workspace
from gpuboost.codegen.tracer import F64, I64, F32Array, F64Array, I64Array, repeat_step
from gpuboost.collective.communicator import Communicator
from gpuboost.formulas.math import maximum, minimum
from gpuboost.formulas.quantize import get_biased_exponent, widen_to_float64
from gpuboost.model.model import Model
from gpuboost.training.margins import MarginEditor

_MAX_CACHED_LEAF_INDICES = 1 << 23
_MIN_BLOCK_ROWS = 1024
_MAX_SUM_BITS = 52  # sums convert to float64 exactly
_NON_FINITE_EXPONENT = 255


def _add_leaf_value(row: I64, leaf_indices: F64Array, values: F64Array, margins: F64Array) -> None:
    margins[row] = margins[row] + values[leaf_indices[row].astype(np.int64)]


class LeafFinder:
    """The leaves of one dataset's rows, found for a batch of consecutive trees at a time."""

    def __init__(self, editor: MarginEditor, model: Model) -> None:
        self._editor = editor
        self._model = model
        self._cached_trees = range(0)
        self._cached_leaf_indices: Array = None

    def get_leaf_indices(self, tree_index: int) -> Array:
        """Return each row's node index within the tree, as float64."""
        if tree_index not in self._cached_trees:
            forest = self._model.forest
            max_trees = max(_MAX_CACHED_LEAF_INDICES // max(self._editor.margins.shape[1], 1), 1)
            n_trees = min(max_trees, len(forest.tree_sizes) - tree_index)
            forest = forest.select_trees(tree_index + np.arange(n_trees))
            node_indices = (
                np.arange(len(forest.left)) - forest.tree_offsets[forest.node_tree_indices]
            )
            # Each tree is an output of its own, and predicts the index of the leaf.
            index_forest = replace(
                forest,
                value=node_indices.astype(np.float64),
                tree_outputs=np.arange(n_trees, dtype=np.int32),
            )
            index_model = replace(self._model, base_margins=np.zeros(n_trees))
            self._cached_leaf_indices = self._editor.predict_trees(index_model, index_forest)
            self._cached_trees = range(tree_index, tree_index + n_trees)
        return self._cached_leaf_indices[tree_index - self._cached_trees.start]

    def add_tree(self, tree_index: int, node_values: np.ndarray) -> None:
        """Add the tree to the margins, with ``node_values`` in place of its own."""
        backend = self._editor.backend
        margins = self._editor.margins[int(self._model.forest.tree_outputs[tree_index])]
        leaf_indices = self.get_leaf_indices(tree_index)
        values = backend.upload_array(node_values)
        backend.launch_elementwise(_add_leaf_value, len(margins), leaf_indices, values, margins)


def _find_max_exponents(
    block: I64, gradients: F32Array, n_rows: I64, block_rows: I64, exponents: I64Array
) -> None:
    def visit_row(
        index: I64, grad_exponent: I64, hess_exponent: I64, start: I64
    ) -> tuple[I64, I64]:
        grad, hess = gradients[start + index], gradients[n_rows + start + index]
        return (
            maximum(get_biased_exponent(grad).astype(np.int64), grad_exponent),
            maximum(get_biased_exponent(hess).astype(np.int64), hess_exponent),
        )

    start = block * block_rows
    size = minimum(n_rows - start, block_rows)
    exponents[2 * block], exponents[2 * block + 1] = repeat_step(size, visit_row, (0, 0), start)


def _sum_block_by_leaf(
    block: I64,
    gradients: F32Array,
    leaf_indices: F64Array,
    n_rows: I64,
    block_rows: I64,
    n_nodes: I64,
    grad_scale: F64,
    hess_scale: F64,
    sums: I64Array,
) -> None:
    """Add the block's quantized pairs to its part of ``sums``, which is (n_blocks, n_nodes, 2)."""

    def add_row(index: I64, block: I64) -> tuple:
        row = block * block_rows + index
        offset = 2 * (block * n_nodes + leaf_indices[row].astype(np.int64))
        grad = np.rint(widen_to_float64(gradients[row]) * grad_scale)
        hess = np.rint(widen_to_float64(gradients[n_rows + row]) * hess_scale)
        sums[offset] = sums[offset] + grad.astype(np.int64)
        sums[offset + 1] = sums[offset + 1] + hess.astype(np.int64)
        return ()

    repeat_step(minimum(n_rows - block * block_rows, block_rows), add_row, (), block)


class LeafSums(NamedTuple):
    """The gradient pairs of each leaf's rows, summed over all ranks."""

    sums: np.ndarray  # int64 (n_nodes, 2); 0 in a node that is not a leaf
    # Of the stored gradients and hessians. Both are NaN if any of those is not finite.
    grad_unit: float
    hess_unit: float


def sum_gradients_by_leaf(
    workspace: Workspace, communicator: Communicator, output: int, leaf_indices: Array, n_nodes: int
) -> LeafSums:
    """Sum one output's gradients as integers, so that their order has no effect."""
    backend = workspace.backend
    gradients = workspace.gradients[output]
    n_rows = workspace.n_rows
    block_rows = max(_MIN_BLOCK_ROWS, 2 * n_nodes)
    n_blocks = -(-n_rows // block_rows)
    block_exponents = backend.zeros((n_blocks, 2), np.int64)
    backend.launch_elementwise(
        _find_max_exponents,
        n_blocks,
        gradients,
        n_rows,
        block_rows,
        block_exponents,
        cost=block_rows,
    )
    local_exponents = backend.download_array(block_exponents).max(axis=0, initial=0)
    exponents = communicator.allreduce(local_exponents, np.maximum).tolist()
    if _NON_FINITE_EXPONENT in exponents:
        return LeafSums(np.zeros((n_nodes, 2), np.int64), math.nan, math.nan)
    value_bits = _MAX_SUM_BITS - workspace.config.n_global_rows.bit_length()
    grad_unit, hess_unit = (math.ldexp(1, exponent - 126 - value_bits) for exponent in exponents)
    block_sums = backend.zeros((n_blocks, n_nodes, 2), np.int64)
    backend.launch_elementwise(
        _sum_block_by_leaf,
        n_blocks,
        gradients,
        leaf_indices,
        n_rows,
        block_rows,
        n_nodes,
        1 / grad_unit,
        1 / hess_unit,
        block_sums,
        cost=3 * block_rows,
    )
    sums = communicator.allreduce_sum(backend.download_array(block_sums).sum(axis=0))
    return LeafSums(sums, grad_unit, hess_unit)
