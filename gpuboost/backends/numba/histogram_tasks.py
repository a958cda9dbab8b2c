"""List the tasks of a histogram batch, assign their slots, and estimate their costs."""

import numpy as np

from gpuboost.backends.numba.partition import count_node_rows
from gpuboost.backends.numba.runtime.jit import jit_inline
from gpuboost.backends.numba.runtime.thread_pool import jit_parallel

_TASK_OVERHEAD_ROWS = 256  # the fixed cost of a task on one feature group

# Indices into `NumbaState.task_totals`.
TASK_COUNT = 0
TOTAL_COST = 1


@jit_inline
def is_node_splittable(node: np.record, all_tree_params: np.ndarray) -> bool:
    """Return False if the hessian sum is too small for two children. A root's is not known yet."""
    return node.depth == 0 or (
        node.cover >= 2 * all_tree_params[node.tree].min_hess and node.hess > 1
    )


@jit_inline
def has_wide_values(tree_params: np.record) -> bool:
    """Return whether a scale exceeds the coarse one, so that even a few rows overflow 32 bits."""
    return (tree_params.grad_extra_bits | tree_params.hess_extra_bits) != 0


@jit_inline
def slice_task_nodes(tasks: np.ndarray, node_table: np.ndarray) -> np.ndarray:
    """Return a slice of ``node_table`` that covers the nodes of ``tasks`` and their siblings."""
    return node_table[max(tasks[0].node - 1, 0) : tasks[-1].node + 2]


@jit_parallel
def create_histogram_tasks(
    thread_index: int,
    n_threads: int,
    batch: int,
    first_task: int,
    n_tasks: int,
    first_slot: int,
    uses_subtraction: bool,
    batch_offsets: np.ndarray,
    nodes: np.ndarray,
    node_row_counts: np.ndarray,
    spans: np.ndarray,
    all_tree_params: np.ndarray,
    tasks: np.ndarray,
    task_costs: np.ndarray,
    task_totals: np.ndarray,
) -> None:
    """Fill ``tasks``, ``task_costs`` and ``task_totals`` for a ``HistogramBatch``, on one thread.

    Costs are in rows. A task costs 0, and is skipped, if none of its nodes can be split.
    """
    n_batch_nodes = batch_offsets[batch + 1] - batch_offsets[batch]
    total_cost = 0
    n_tasks = max(min(n_tasks, (n_batch_nodes >> uses_subtraction) - first_task), 0)
    for task_index in range(n_tasks):
        node_index = batch_offsets[batch] + first_task + task_index
        sibling_index = -1
        if uses_subtraction:
            left_position = 2 * (first_task + task_index)
            left_index = batch_offsets[batch] + left_position
            is_right_smaller = node_row_counts[left_position + 1] < node_row_counts[left_position]
            node_index = left_index + is_right_smaller
            sibling_index = left_index + 1 - is_right_smaller
            nodes[sibling_index].slot = nodes[nodes[sibling_index].parent].slot
        nodes[node_index].slot = first_slot + task_index
        tasks[task_index].node = node_index
        tasks[task_index].sibling = sibling_index
        is_needed = is_node_splittable(nodes[node_index], all_tree_params) or (
            uses_subtraction and is_node_splittable(nodes[sibling_index], all_tree_params)
        )
        n_rows = count_node_rows(spans, node_index)
        task_costs[task_index] = (n_rows + _TASK_OVERHEAD_ROWS) * is_needed
        total_cost += task_costs[task_index]
    task_totals[TASK_COUNT] = n_tasks
    task_totals[TOTAL_COST] = total_cost
