"""Add a finished tree group to training or evaluation margins. See ``binned_trees``."""

import numpy as np

from gpuboost.backends.numba import binned_trees
from gpuboost.backends.numba.partition import get_row_partitions
from gpuboost.backends.numba.predict_simd import MAX_SIMD_LEAVES, ROWS_PER_VECTOR, SIMD_SPLIT_DTYPE
from gpuboost.backends.numba.runtime.thread_pool import ParallelExecutor
from gpuboost.backends.numba.sparse import to_jit_columns
from gpuboost.backends.numba.state import NumbaWorkspace, SimdTreeBuffers
from gpuboost.backends.protocol import LossInputs, SparseColumns, TreeGroup

_MAX_SIMD_SPLITS = MAX_SIMD_LEAVES - 1
_MAX_SIMD_SPLITS_WITH_PARTITIONS = 160  # with more, using the row partitions is faster


def _is_simd_supported(columns: np.ndarray) -> bool:
    is_dense = not isinstance(columns, SparseColumns)
    return is_dense and columns.itemsize == 1 and columns.shape[1] >= ROWS_PER_VECTOR


def _get_strategy_flags(workspace: NumbaWorkspace, columns: np.ndarray) -> np.ndarray:
    """Matrices without SIMD support have separate flags, since a fit may have both kinds."""
    state = workspace.backend_state
    return state.simd_strategy_flags if _is_simd_supported(columns) else state.scalar_strategy_flags


def _get_simd_tree_buffers(workspace: NumbaWorkspace) -> SimdTreeBuffers:
    state = workspace.backend_state
    if state.simd_tree_buffers is None:
        n_trees = workspace.tree_group_size
        state.simd_tree_buffers = SimdTreeBuffers(
            splits=np.zeros((n_trees, MAX_SIMD_LEAVES), SIMD_SPLIT_DTYPE),
            leaf_values=np.zeros((n_trees, MAX_SIMD_LEAVES), np.float64),
            split_counts=np.zeros(n_trees, np.int64),
            layout_scratch=np.zeros((3, 3 * MAX_SIMD_LEAVES * n_trees), np.int32),
        )
    return state.simd_tree_buffers


def _try_add_trees_by_simd(
    executor: ParallelExecutor,
    workspace: NumbaWorkspace,
    columns: np.ndarray,
    margins: np.ndarray,
    max_splits: int,
) -> bool:
    """Add the trees by SIMD evaluation if they qualify. Return False if a fallback must be called.

    While recording, that is the case if the trees of any replay might not qualify.
    """
    if not _is_simd_supported(columns):
        return False
    n_trees, n_rows = margins.shape
    buffers = _get_simd_tree_buffers(workspace)
    split_counts = buffers.split_counts[:n_trees]
    strategy_flags = _get_strategy_flags(workspace, columns)
    executor.run_on_threads(
        binned_trees.pack_simd_trees,
        1,
        workspace.nodes,
        n_rows,
        max_splits,
        buffers.splits,
        buffers.leaf_values,
        split_counts,
        strategy_flags,
        buffers.layout_scratch,
    )
    executor.run_parallel(
        binned_trees.add_values_by_simd,
        margins.size,
        buffers.splits,
        buffers.leaf_values,
        split_counts,
        strategy_flags,
        columns.reshape(-1),
        margins,
    )
    if executor.is_recording:
        return not workspace.n_bitset_words and workspace.estimated_max_leaves <= max_splits + 1
    return bool(strategy_flags[binned_trees.USES_SIMD])


def _prepare_traversal(
    executor: ParallelExecutor, workspace: NumbaWorkspace, columns: np.ndarray, n_trees: int
) -> tuple:
    """Pack the trees for traversal, and return ``traversal_inputs``."""
    state = workspace.backend_state
    if state.traversal_steps is None:
        state.traversal_steps = workspace.node_storage.create_table(
            binned_trees.TRAVERSAL_STEP_DTYPE
        )
    traversal_inputs = (
        state.traversal_steps.array,
        _get_strategy_flags(workspace, columns),
        workspace.nodes,
        workspace.category_bitsets,
    )
    executor.run_on_threads(binned_trees.pack_traversal_steps, 1, n_trees, traversal_inputs)
    return traversal_inputs


def _get_tree_group_margins(margins: np.ndarray, tree_group: TreeGroup) -> np.ndarray:
    return margins[tree_group.first_output : tree_group.first_output + tree_group.n_trees]


def add_trees(
    executor: ParallelExecutor,
    workspace: NumbaWorkspace,
    tree_group: TreeGroup,
    columns: np.ndarray,
    margins: np.ndarray,
) -> None:
    margins = _get_tree_group_margins(margins, tree_group)
    if not _try_add_trees_by_simd(executor, workspace, columns, margins, _MAX_SIMD_SPLITS):
        traversal_inputs = _prepare_traversal(executor, workspace, columns, len(margins))
        executor.run_parallel(
            binned_trees.traverse_all_rows,
            5 * margins.size,
            traversal_inputs,
            to_jit_columns(columns),
            margins,
        )


def add_leaf_values(
    executor: ParallelExecutor,
    workspace: NumbaWorkspace,
    tree_group: TreeGroup,
    last_batch: int,
    next_gradient_inputs: LossInputs | None,
) -> None:
    margins = _get_tree_group_margins(workspace.margins, tree_group)
    columns = workspace.binned_matrix.columns
    max_splits = _MAX_SIMD_SPLITS if workspace.is_subsampled else _MAX_SIMD_SPLITS_WITH_PARTITIONS
    if not _try_add_trees_by_simd(executor, workspace, columns, margins, max_splits):
        all_row_indices, spans = get_row_partitions(executor, workspace)
        jit_columns = to_jit_columns(columns)
        executor.run_parallel(
            binned_trees.add_values_by_partition,
            margins.size,
            _get_strategy_flags(workspace, columns),
            last_batch,
            workspace.batch_offsets,
            workspace.nodes,
            workspace.category_bitsets,
            workspace.features,
            jit_columns,
            all_row_indices,
            spans,
            margins,
        )
        if workspace.is_subsampled:
            traversal_inputs = _prepare_traversal(executor, workspace, columns, len(margins))
            executor.run_parallel(
                binned_trees.traverse_unsampled_rows,
                2 * margins.size,
                traversal_inputs,
                jit_columns,
                margins,
                all_row_indices,
                spans,
            )
    if next_gradient_inputs is not None:
        workspace.backend.compute_gradients(workspace, next_gradient_inputs)
