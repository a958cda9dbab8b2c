"""Launch the kernels that run a forest's SHAP traversal plan on rows.

contributions.cu is the fast kernel. explain.cu is the general one, which keeps all state in global
memory. It computes interaction values, and the SHAP values of trees that exceed
``POINT_CAPACITIES`` or ``MAX_HEIGHT``.
"""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from gpuboost.backends.cuda.arrays import DeviceArray
from gpuboost.backends.cuda.compact_forest import get_routing_variants
from gpuboost.backends.cuda.driver import CudaDriver
from gpuboost.backends.cuda.program_builder import CudaProgram, get_program
from gpuboost.backends.cuda.rounding import divide_rounding_up
from gpuboost.model.shap_plan import (
    QUADRATURE_POINT,
    TRAVERSAL_STEP,
    TraversalPlan,
    compute_quadrature_rule,
)

# The fast kernel is compiled for each of these numbers of quadrature points, which it keeps in
# registers. With fewer registers, more blocks run at once.
POINT_CAPACITIES = (3, 4, 6, 10, 16)
BLOCK_THREADS = 128
SHARED_STACK_ROWS = 16  # float64 values of each thread; the rest of its stack is in global memory
MAX_HEIGHT = 127  # a step encodes a height and a side in one byte

_VALUE_DTYPE = np.dtype(np.float64)
_FACTOR_PAIRS_PER_POINT = 6
_THREADS_PER_MULTIPROCESSOR = 1024
_MAX_STACK_BYTES = 256 << 20

_KernelArguments = dict[str, Any]
# By `device_key` and builder function.
_table_cache: WeakKeyDictionary[TraversalPlan, dict[tuple, _KernelArguments]] = WeakKeyDictionary()


def get_explain_program() -> CudaProgram:
    return get_program(
        "explain",
        TraversalStep=TRAVERSAL_STEP,
        QuadraturePoint=QUADRATURE_POINT,
        **get_routing_variants(_VALUE_DTYPE),
    )


def get_plan_program() -> CudaProgram:
    return get_program("shap_plan", PackedNode=get_routing_variants(_VALUE_DTYPE)["PackedNode"])


def get_contributions_program(point_capacity: int) -> CudaProgram:
    return get_program(
        "contributions",
        BLOCK_THREADS=BLOCK_THREADS,
        MAX_POINTS=point_capacity,
        SHARED_STACK_ROWS=SHARED_STACK_ROWS,
        **get_routing_variants(_VALUE_DTYPE),
    )


def _upload_packed_forest(driver: CudaDriver, traversal_plan: TraversalPlan) -> _KernelArguments:
    return {
        "packed_nodes": driver.upload_array(traversal_plan.packed_forest.nodes),
        "bits": driver.upload_array(traversal_plan.packed_forest.category_bits),
    }


def _build_general_tables(driver: CudaDriver, traversal_plan: TraversalPlan) -> _KernelArguments:
    """Return the model's arrays for explain.cu."""
    plan_arrays = {
        "steps": driver.upload_array(traversal_plan.steps),
        "points": driver.upload_array(traversal_plan.quadrature_points),
    }
    return plan_arrays | _upload_packed_forest(driver, traversal_plan)


def _build_fast_tables(driver: CudaDriver, traversal_plan: TraversalPlan) -> _KernelArguments:
    """Return the model's arrays for contributions.cu, whose steps are computed on the device."""
    n_nodes = len(traversal_plan.packed_forest.nodes)
    n_steps = int(traversal_plan.tree_step_offsets[-1])
    # The kernel loads one step ahead and prefetches factors four steps ahead.
    n_points = int(traversal_plan.node_plan.point_offsets[-1])
    n_factor_pairs = _FACTOR_PAIRS_PER_POINT * (n_points + 2 * traversal_plan.max_point_count)
    forest_arrays = _upload_packed_forest(driver, traversal_plan)
    step_arrays = {
        "step_words": driver.zeros((n_steps + 1, 2), np.uint64),
        "factor_offsets": driver.empty((n_steps,), np.int64),
        "factor_values": driver.empty((n_factor_pairs, 2), np.float64),
    }
    quadrature_rules = [
        compute_quadrature_rule(count).T for count in range(1, traversal_plan.max_point_count + 1)
    ]
    host_arrays = traversal_plan.node_plan._asdict() | {
        "used_features": traversal_plan.packed_forest.used_features,
        "leaf_values": traversal_plan.packed_forest.node_values,
        "quadrature_rules": np.concatenate(quadrature_rules),
    }
    arguments: _KernelArguments = {
        name: driver.upload_array(array) for name, array in host_arrays.items()
    }
    arguments |= step_arrays | {"packed_nodes": forest_arrays["packed_nodes"], "n_nodes": n_nodes}
    driver.launch_kernel(get_plan_program(), "tabulate_steps", n_nodes, arguments)
    return forest_arrays | step_arrays


def _get_tables(
    driver: CudaDriver,
    traversal_plan: TraversalPlan,
    build_tables: Callable[[CudaDriver, TraversalPlan], _KernelArguments],
) -> _KernelArguments:
    """Return the result of ``build_tables``, which is cached for the lifetime of the model."""
    cached_tables = _table_cache.setdefault(traversal_plan, {})
    cache_key = (driver.device_key, build_tables)
    if cache_key not in cached_tables:
        tables = build_tables(driver, traversal_plan)
        driver.synchronize()  # so that any stream may use them
        cached_tables[cache_key] = tables
    return cached_tables[cache_key]


def _launch_fast_kernel(
    driver: CudaDriver,
    keys: DeviceArray,
    traversal_plan: TraversalPlan,
    range_offsets: np.ndarray,
    sums: DeviceArray,
) -> None:
    n_ranges, n_used_features, n_rows = sums.shape
    max_points = traversal_plan.max_point_count
    point_capacity = next(capacity for capacity in POINT_CAPACITIES if capacity >= max_points)
    n_stack_rows = (traversal_plan.max_depth - 1) * max_points
    if n_stack_rows <= SHARED_STACK_ROWS:
        n_stack_rows = 0  # no stack in global memory is needed
    n_blocks = min(
        n_ranges * divide_rounding_up(n_rows, BLOCK_THREADS),
        _THREADS_PER_MULTIPROCESSOR * driver.n_multiprocessors // BLOCK_THREADS,
        _MAX_STACK_BYTES // (8 * BLOCK_THREADS * max(n_stack_rows, 1)),
    )
    arguments = _get_tables(driver, traversal_plan, _build_fast_tables) | {
        "keys": keys,
        "n_used_features": n_used_features,
        "n_rows": n_rows,
        "range_offsets": driver.upload_array(range_offsets),
        "n_ranges": n_ranges,
        "global_stack": driver.empty((n_blocks, n_stack_rows, BLOCK_THREADS), np.float64),
        "n_stack_rows": n_stack_rows,
        "sums": sums,
    }
    shared_bytes = BLOCK_THREADS * (8 * SHARED_STACK_ROWS + traversal_plan.max_depth + 1)
    program = get_contributions_program(point_capacity)
    driver.launch_kernel(
        program, "add_contributions", n_blocks * BLOCK_THREADS, arguments, shared_bytes
    )


def _launch_general_kernel(
    driver: CudaDriver,
    keys: DeviceArray,
    traversal_plan: TraversalPlan,
    range_offsets: np.ndarray,
    sums: DeviceArray,
) -> None:
    n_ranges, sums_per_row, n_rows = sums.shape
    products_per_thread = traversal_plan.n_slots * traversal_plan.max_point_count
    n_active_threads = min(
        n_ranges * n_rows,
        _THREADS_PER_MULTIPROCESSOR * driver.n_multiprocessors,
        max(_MAX_STACK_BYTES // (8 * products_per_thread), 1),
    )
    arguments = _get_tables(driver, traversal_plan, _build_general_tables) | {
        "keys": keys,
        "n_used_features": len(keys),
        "n_rows": n_rows,
        "range_offsets": driver.upload_array(range_offsets),
        "n_ranges": n_ranges,
        "flags": driver.empty((traversal_plan.n_slots, n_active_threads), np.uint8),
        "products": driver.empty((products_per_thread, n_active_threads), np.float64),
        "n_active_threads": n_active_threads,
        "max_points": traversal_plan.max_point_count,
        "sums_per_row": sums_per_row,
        "sums": sums,
    }
    driver.launch_kernel(
        get_explain_program(), "accumulate_shap_values", n_active_threads, arguments
    )


def accumulate_shap_values(
    driver: CudaDriver,
    keys: DeviceArray,
    traversal_plan: TraversalPlan,
    range_offsets: np.ndarray,
    sums: DeviceArray,
) -> None:
    """See ``Backend.accumulate_shap_values``."""
    has_interactions = sums.shape[1] != len(keys)
    if (
        not has_interactions
        and traversal_plan.max_point_count <= max(POINT_CAPACITIES)
        and traversal_plan.max_depth <= MAX_HEIGHT
    ):
        _launch_fast_kernel(driver, keys, traversal_plan, range_offsets, sums)
    else:
        _launch_general_kernel(driver, keys, traversal_plan, range_offsets, sums)
