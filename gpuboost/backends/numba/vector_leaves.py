"""Sum every output's gradients over the rows of each node of a tree with vector leaves."""

import numpy as np
from numpy import uint64

from gpuboost.backends.numba.runtime.intrinsics import atomic_add
from gpuboost.backends.numba.runtime.jit import jit_formula, split_range
from gpuboost.backends.numba.runtime.thread_pool import ParallelExecutor, jit_parallel
from gpuboost.backends.numba.state import NumbaWorkspace
from gpuboost.backends.protocol import NodeArrays
from gpuboost.formulas import quantize

_BLOCK_ROWS = 1024

quantize_leaf_pair = jit_formula(quantize.quantize_leaf_pair)


@jit_parallel
def _sum_leaf_gradients(
    thread_index: int,
    n_threads: int,
    gradients: np.ndarray,
    node_count: np.ndarray,
    row_leaves: np.ndarray,
    scales: np.ndarray,
    node_sums: np.ndarray,
) -> None:
    begin, end = split_range(len(row_leaves), thread_index, n_threads)
    n_nodes = np.int64(node_count[0])
    local_sums = np.zeros((n_nodes + 1, 2), np.int64)  # entry 0 receives the skipped rows
    block_grads = np.empty(_BLOCK_ROWS, np.int64)
    block_hessians = np.empty(_BLOCK_ROWS, np.int64)
    for output in range(len(gradients)):
        grad_scale = scales[output, 0]
        hess_scale = scales[output, 1]
        for start in range(begin, end, _BLOCK_ROWS):
            n_rows = uint64(min(_BLOCK_ROWS, end - start))
            grad = gradients[output, 0, start:]
            hess = gradients[output, 1, start:]
            leaves = row_leaves[start:]
            for i in range(n_rows):
                block_grads[i], block_hessians[i] = quantize_leaf_pair(
                    grad[i], hess[i], grad_scale, hess_scale
                )
            for i in range(n_rows):
                entry = uint64(leaves[i] + 1)
                local_sums[entry, 0] += block_grads[i]
                local_sums[entry, 1] += block_hessians[i]
        for node_index in range(n_nodes):
            for statistic in range(2):
                total = local_sums[node_index + 1, statistic]
                local_sums[node_index + 1, statistic] = 0
                if total:
                    flat_index = 2 * (node_index * len(gradients) + output) + statistic
                    atomic_add(node_sums, flat_index, total)


@jit_parallel
def _clear_sums(thread_index: int, n_threads: int, sums: np.ndarray) -> None:
    for index in range(*split_range(len(sums), thread_index, n_threads)):
        sums[index] = 0


@jit_parallel
def _add_child_sums(
    thread_index: int, n_threads: int, tree: NodeArrays, node_sums: np.ndarray
) -> None:
    """Write the sums of the splits, on one thread. ``node_sums`` has a row for each node."""
    for node_index in range(tree.n_nodes[0] - 1, -1, -1):
        left = tree.nodes[node_index].left
        for index in range(node_sums.shape[1] if left >= 0 else 0):
            node_sums[node_index, index] = node_sums[left, index] + node_sums[left + 1, index]


def sum_node_gradients(
    executor: ParallelExecutor,
    workspace: NumbaWorkspace,
    tree: NodeArrays,
    row_leaves: np.ndarray,
    scales: np.ndarray,
    node_sums: np.ndarray,
) -> None:
    executor.run_on_threads(_clear_sums, 1, node_sums.reshape(-1))
    gradients = workspace.gradients
    executor.run_parallel(
        _sum_leaf_gradients, gradients.size, gradients, tree.n_nodes, row_leaves, scales, node_sums
    )
    executor.run_on_threads(_add_child_sums, 1, tree, node_sums.reshape(len(node_sums), -1))
