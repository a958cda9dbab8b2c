"""Compute SHAP values for a block of rows at a time, so that each traversal step is a vector loop.

See ``model.shap_plan`` for the algorithm. ``on_path`` (n_slots, block rows) holds its flags, and
``products`` (n_slots, max_points, block rows) its products. ``plan_arrays`` is the packed nodes,
the category bits and the quadrature points.
"""

from typing import Any

import numpy as np
from numpy import uint64

from gpuboost.backends.numba.predict_traversal import get_child_index
from gpuboost.backends.numba.runtime.intrinsics import select
from gpuboost.backends.numba.runtime.jit import jit_formula, jit_inline, split_range
from gpuboost.backends.numba.runtime.thread_pool import ParallelExecutor, jit_parallel
from gpuboost.formulas.keys import is_routed_left64
from gpuboost.model.shap_plan import TraversalPlan

_BLOCK_ROWS = 128

is_routed_left = jit_formula(is_routed_left64)


@jit_inline
def _select_by_path(
    on_path: np.ndarray,
    slot: int,
    i: int,
    if_on_path: float,
    if_sibling_path: float,
    if_excluded: float,
) -> float:
    """Select a value by whether row ``i`` takes the edge of ``slot``, its sibling, or neither."""
    if_off_path = select(on_path[slot ^ uint64(1), i] != 0, if_sibling_path, if_excluded)
    return select(on_path[slot, i] != 0, if_on_path, if_off_path)


@jit_inline
def _run_down_step(
    step: np.record,
    plan_arrays: tuple,
    keys: np.ndarray,
    start: int,
    n_rows: int,
    on_path: np.ndarray,
    products: np.ndarray,
) -> None:
    """Write the flags and the products of a split's two children."""
    node = plan_arrays[0][step.node]
    points = plan_arrays[2]
    used_feature = uint64(step.used_feature)
    slot = uint64(step.slot)
    left_slot = uint64(step.child_slot)
    earlier_slot = uint64(step.earlier_slot)
    low = node.low
    span = node.span
    is_missing_left = node.missing_left != 0
    right_slot = left_slot | uint64(1)
    for i in range(n_rows):
        key = keys[used_feature, start + i]
        on_path[left_slot, i] = is_routed_left(key, low, span, is_missing_left)
    for i in range(n_rows if node.first_bit >= 0 else uint64(0)):
        key = keys[used_feature, start + i]
        is_left = on_path[left_slot, i] != 0
        category_bits = plan_arrays[1]
        child_index = get_child_index(node, key, is_left, category_bits)
        on_path[left_slot, i] = child_index == node.left
    for i in range(n_rows):
        on_path[right_slot, i] = on_path[earlier_slot, i] & ~on_path[left_slot, i]
    for i in range(n_rows):
        on_path[left_slot, i] &= on_path[earlier_slot, i]
    for point_index in range(uint64(step.n_points)):
        point = points[uint64(step.first_point) + point_index]
        left_factors = point.on_path_left, point.sibling_path_left, step.excluded_left
        right_factors = point.on_path_right, point.sibling_path_right, step.excluded_right
        for i in range(n_rows):
            product = products[slot, point_index, i]
            left_factor = _select_by_path(on_path, left_slot, i, *left_factors)
            right_factor = _select_by_path(on_path, right_slot, i, *right_factors)
            products[left_slot, point_index, i] = product * left_factor
            products[right_slot, point_index, i] = product * right_factor


@jit_inline
def _run_up_step(
    step: np.record,
    points: np.ndarray,
    n_rows: int,
    on_path: np.ndarray,
    products: np.ndarray,
    sums: np.ndarray,
    sums_offset: int,
) -> None:
    """Add a split's terms to ``sums``, and leave each point's term in the left child's slot."""
    slot = uint64(step.slot)
    left_slot = uint64(step.child_slot)
    right_slot = uint64(step.child_slot + 1)
    for point_index in range(uint64(step.n_points)):
        point = points[uint64(step.first_point) + point_index]
        left_delta = point.coefficient_delta_left
        right_delta = point.coefficient_delta_right
        sibling_delta = point.coefficient_delta_sibling
        for i in range(n_rows):
            left_sum = products[left_slot, point_index, i]
            right_sum = products[right_slot, point_index, i]
            term = left_sum * _select_by_path(on_path, left_slot, i, left_delta, sibling_delta, 0.0)
            term += right_sum * _select_by_path(
                on_path, right_slot, i, right_delta, sibling_delta, 0.0
            )
            products[slot, point_index, i] = left_sum + right_sum
            products[left_slot, point_index, i] = term
            sums[sums_offset + i] += term


@jit_parallel
def _run_traversal_plan(
    thread_index: int,
    n_threads: int,
    keys: np.ndarray,
    plan_arrays: tuple,
    steps: np.ndarray,
    range_offsets: np.ndarray,
    n_slots: int,
    max_points: int,
    n_sums_per_row: int,
    sums: np.ndarray,
) -> None:
    """Add the SHAP values to ``sums``, a flat view of (n_ranges, n_sums_per_row, n_rows)."""
    n_used_features, n_rows = keys.shape
    points = plan_arrays[2]
    n_ranges = len(range_offsets) - 1
    on_path = np.ones((n_slots, _BLOCK_ROWS), np.int64)
    products = np.ones((n_slots, max_points, _BLOCK_ROWS))
    has_interactions = n_sums_per_row > n_used_features
    n_blocks = -(-n_rows // _BLOCK_ROWS)
    for item_index in range(*split_range(n_blocks * n_ranges, thread_index, n_threads)):
        block_index, range_index = divmod(item_index, n_ranges)
        start, stop = split_range(n_rows, block_index, n_blocks)
        n_block_rows = uint64(stop - start)
        for step_index in range(range_offsets[range_index], range_offsets[range_index + 1]):
            step = steps[step_index]
            if not step.is_up:
                _run_down_step(
                    step, plan_arrays, keys, uint64(start), n_block_rows, on_path, products
                )
                continue
            interaction_offset = has_interactions * step.used_feature * n_used_features
            base_offset = (range_index * n_sums_per_row + interaction_offset) * n_rows + start
            feature_offset = uint64(base_offset + step.used_feature * n_rows)
            _run_up_step(step, points, n_block_rows, on_path, products, sums, feature_offset)

            # Add the split's interaction with each ancestor that has another feature.
            slot = uint64(step.slot)
            ancestor_index = step.parent
            terms_slot = uint64(step.child_slot)
            while has_interactions and ancestor_index >= 0:
                ancestor = steps[ancestor_index]
                pair_offset = uint64(base_offset + ancestor.used_feature * n_rows)
                n_points = step.n_points * (ancestor.used_feature != step.used_feature)
                for point_index in range(uint64(n_points)):
                    point = points[uint64(ancestor.first_point) + point_index]
                    on_path_delta = (
                        point.coefficient_delta_right if slot & 1 else point.coefficient_delta_left
                    )
                    sibling_delta = point.coefficient_delta_sibling
                    for i in range(n_block_rows):
                        delta = _select_by_path(on_path, slot, i, on_path_delta, sibling_delta, 0.0)
                        sums[pair_offset + i] += products[terms_slot, point_index, i] * delta
                slot = uint64(ancestor.slot)
                ancestor_index = ancestor.parent


def accumulate_shap_values(
    executor: ParallelExecutor,
    keys: np.ndarray,
    traversal_plan: TraversalPlan,
    range_offsets: np.ndarray,
    sums: Any,
) -> None:
    plan_arrays = (
        traversal_plan.packed_forest.nodes,
        traversal_plan.packed_forest.category_bits,
        traversal_plan.quadrature_points,
    )
    estimated_cost = len(traversal_plan.quadrature_points) * (keys.shape[1] + 16)
    executor.run_parallel(
        _run_traversal_plan,
        estimated_cost,
        keys,
        plan_arrays,
        traversal_plan.steps,
        range_offsets,
        traversal_plan.n_slots,
        traversal_plan.max_point_count,
        sums.shape[1],
        sums.reshape(-1),
    )
