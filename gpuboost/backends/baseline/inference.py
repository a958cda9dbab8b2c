"""Predict and compute SHAP values, as ``numpy.predict`` and ``numpy.explain`` specify."""

from typing import Any

import numpy as np

from gpuboost.backends.baseline.control_flow import (
    add_to_element,
    assign_variable,
    branch_if,
    create_variable,
    iter_range,
)
from gpuboost.backends.baseline.kernel import Kernel, run_in_ranges
from gpuboost.backends.links import apply_link
from gpuboost.backends.numpy import explain as numpy_explain
from gpuboost.backends.protocol import Backend
from gpuboost.backends.sparse import predict_in_dense_blocks
from gpuboost.data.sparse import SparseMatrix
from gpuboost.data.strides import flatten_with_strides
from gpuboost.formulas.keys import get_key_formula, get_routing_formula
from gpuboost.formulas.links import Link
from gpuboost.formulas.math import minimum
from gpuboost.model.packed_forest import OUTPUTS_PER_CHUNK, PackedForest
from gpuboost.model.shap_plan import TraversalPlan

_BLOCK_ROWS = 32


def _is_routed_left(node: Any, key: Any, category_bits: Any) -> Any:
    is_in_range = get_routing_formula(key.dtype)
    is_left = create_variable(
        is_in_range(key, node["low"], node["span"], node["missing_left"] != 0)
    )
    with branch_if(node["first_bit"] >= 0), branch_if(is_left & (key > 0)):
        bit_index = node["first_bit"].astype(np.int64) + (key - node["low"]).astype(np.int64)
        byte = category_bits[bit_index >> 3].astype(np.int64)
        assign_variable(is_left, ((byte >> (bit_index & 7)) & 1) != 0)
    return is_left


def _iter_blocks(begin: Any, end: Any) -> Any:
    """Loop over the first row and the row count of each block."""
    for block in iter_range((end - begin + _BLOCK_ROWS - 1) // _BLOCK_ROWS):
        start = begin + block * _BLOCK_ROWS
        yield start, minimum(end - start, _BLOCK_ROWS)


@Kernel
def _add_margins(
    begin: Any,
    end: Any,
    keys: Any,
    node_indices: Any,
    values: Any,
    row_stride: Any,
    column_stride: Any,
    n_used_features: Any,
    used_features: Any,
    n_trees: Any,
    trees: Any,
    nodes: Any,
    category_bits: Any,
    node_values: Any,
    has_vector_leaves: bool,
    n_nodes: Any,
    n_outputs: Any,
    n_rows: Any,
    margins: Any,
) -> None:
    encode_key = get_key_formula(values.dtype)
    for start, n_block_rows in _iter_blocks(begin, end):
        for index in iter_range(n_used_features):
            feature = used_features[index]
            for i in iter_range(n_block_rows):
                offset = feature["column"].astype(np.int64) * column_stride
                value = values[(start + i) * row_stride + offset]
                keys[index * _BLOCK_ROWS + i] = encode_key(value, feature["is_category"] != 0)
        for tree_index in iter_range(n_trees):
            tree = trees[tree_index]
            for i in iter_range(n_block_rows):
                node_indices[i] = tree["root"]
            for _ in iter_range(tree["depth"]):
                for i in iter_range(n_block_rows):
                    node = nodes[node_indices[i]]
                    key = keys[node["used_feature"].astype(np.int64) * _BLOCK_ROWS + i]
                    is_left = _is_routed_left(node, key, category_bits)
                    node_indices[i] = node["left"] + 1 - is_left.astype(np.int32)
            if has_vector_leaves:
                for output in iter_range(n_outputs):
                    chunk_offset = output // OUTPUTS_PER_CHUNK * n_nodes * OUTPUTS_PER_CHUNK
                    first_value = chunk_offset + output % OUTPUTS_PER_CHUNK
                    for i in iter_range(n_block_rows):
                        node_offset = node_indices[i].astype(np.int64) * OUTPUTS_PER_CHUNK
                        leaf_value = node_values[first_value + node_offset]
                        add_to_element(margins, output * n_rows + start + i, leaf_value)
                continue
            first_margin = tree["output"].astype(np.int64) * n_rows + start
            for i in iter_range(n_block_rows):
                add_to_element(margins, first_margin + i, node_values[node_indices[i]])


def predict(
    backend: Backend, matrix: Any, packed_forest: PackedForest, base_margins: np.ndarray, link: Link
) -> np.ndarray:
    if isinstance(matrix, SparseMatrix):
        return predict_in_dense_blocks(backend, matrix, packed_forest, base_margins, link)
    margins = backend.broadcast_margins(base_margins, len(matrix))
    flat_matrix = flatten_with_strides(matrix)
    n_used_features = len(packed_forest.used_features)

    def predict_range(begin: int, end: int) -> None:
        _add_margins(
            begin,
            end,
            np.empty((n_used_features, _BLOCK_ROWS), packed_forest.nodes.dtype["low"]),
            np.empty(_BLOCK_ROWS, np.int32),
            *flat_matrix,
            n_used_features,
            packed_forest.used_features,
            len(packed_forest.trees),
            packed_forest.trees,
            packed_forest.nodes,
            packed_forest.category_bits,
            packed_forest.node_values,
            packed_forest.has_vector_leaves,
            len(packed_forest.nodes),
            len(margins),
            len(matrix),
            margins,
        )

    run_in_ranges(predict_range, backend.n_threads, len(matrix), 2 * packed_forest.total_depth)
    return apply_link(backend, link, margins)


@Kernel
def _run_traversal_plan(
    begin: Any,
    end: Any,
    is_on_path: Any,
    products: Any,
    max_points: Any,
    n_ranges: Any,
    range_offsets: Any,
    steps: Any,
    points: Any,
    nodes: Any,
    category_bits: Any,
    n_used_features: Any,
    n_rows: Any,
    keys: Any,
    sums: Any,
) -> None:
    def run_step(step: Any, start: Any, n_block_rows: Any, first_sum: Any) -> None:
        slot, left_slot, earlier_slot, feature = (
            step[name].astype(np.int64)
            for name in ("slot", "child_slot", "earlier_slot", "used_feature")
        )
        is_up = step["is_up"] != 0
        for i in iter_range(np.where(is_up, 0, n_block_rows)):
            key = keys[feature * n_rows + start + i]
            is_left = _is_routed_left(nodes[step["node"]], key, category_bits)
            was_on_path = is_on_path[earlier_slot * _BLOCK_ROWS + i]
            is_on_path[left_slot * _BLOCK_ROWS + i] = was_on_path & is_left
            is_on_path[(left_slot + 1) * _BLOCK_ROWS + i] = was_on_path > is_left
        for point_index in iter_range(step["n_points"]):
            record = points[step["first_point"] + point_index]
            point = {name: record[name] for name in points.dtype.names}
            excluded = {side: step[f"excluded_{side}"] for side in ("left", "right")}
            parent = (slot * max_points + point_index) * _BLOCK_ROWS
            left = (left_slot * max_points + point_index) * _BLOCK_ROWS
            children = {"left": left, "right": left + max_points * _BLOCK_ROWS}

            def select_by_path(i: Any, side: str, on_path: Any, sibling: Any, other: Any) -> Any:
                flags = [is_on_path[(left_slot + k) * _BLOCK_ROWS + i] for k in range(2)]
                is_own, is_sibling = flags if side == "left" else flags[::-1]
                return np.where(is_own, on_path, np.where(is_sibling, sibling, other))

            for i in iter_range(np.where(is_up, 0, n_block_rows)):
                parent_product = products[parent + i]
                for side, child in children.items():
                    factors = (
                        point[f"on_path_{side}"],
                        point[f"sibling_path_{side}"],
                        excluded[side],
                    )
                    products[child + i] = parent_product * select_by_path(i, side, *factors)
            for i in iter_range(np.where(is_up, n_block_rows, 0)):
                child_products = {side: products[child + i] for side, child in children.items()}
                sibling_delta = point["coefficient_delta_sibling"]
                left_term, right_term = (
                    product
                    * select_by_path(
                        i, side, point[f"coefficient_delta_{side}"], sibling_delta, 0.0
                    )
                    for side, product in child_products.items()
                )
                products[parent + i] = child_products["left"] + child_products["right"]
                add_to_element(sums, first_sum + feature * n_rows + i, left_term + right_term)

    for start, n_block_rows in _iter_blocks(begin, end):
        for range_index in iter_range(n_ranges):
            first_sum = range_index * n_used_features * n_rows + start
            for step_index in iter_range(
                range_offsets[range_index], range_offsets[range_index + 1]
            ):
                run_step(steps[step_index], start, n_block_rows, first_sum)


def accumulate_shap_values(
    backend: Backend,
    keys: np.ndarray,
    traversal_plan: TraversalPlan,
    range_offsets: np.ndarray,
    sums: np.ndarray,
) -> None:
    n_used_features, n_rows = keys.shape
    if sums.shape[1] > n_used_features:  # interaction values
        numpy_explain.accumulate_shap_values(keys, traversal_plan, range_offsets, sums)
        return
    n_slots, max_points = traversal_plan.n_slots, traversal_plan.max_point_count
    packed_forest = traversal_plan.packed_forest
    steps, points = traversal_plan.steps, traversal_plan.quadrature_points

    def explain_range(begin: int, end: int) -> None:
        _run_traversal_plan(
            begin,
            end,
            np.ones((n_slots, _BLOCK_ROWS), bool),
            np.ones((n_slots, max_points, _BLOCK_ROWS)),
            max_points,
            len(sums),
            range_offsets,
            steps,
            points,
            packed_forest.nodes,
            packed_forest.category_bits,
            n_used_features,
            n_rows,
            keys,
            sums,
        )

    run_in_ranges(explain_range, backend.n_threads, n_rows, 5 * len(steps))
