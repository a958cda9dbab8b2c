"""Launch the kernels that start a tree group: gradients, quantization scales and roots."""

from typing import Any

import numpy as np

from gpuboost.backends.cuda.driver import CudaDriver
from gpuboost.backends.cuda.kernel_arguments import get_routing_arguments
from gpuboost.backends.cuda.pages import has_partial_counts, is_streamed, iterate_pages
from gpuboost.backends.cuda.program_builder import DEFAULT_BLOCK_THREADS, WARP_SIZE, get_program
from gpuboost.backends.cuda.state import CudaWorkspace
from gpuboost.backends.protocol import LossInputs, SparseColumns, TreeGroup

ROWS_PER_THREAD = 4  # of the kernels that read or write the rows' node ids


def get_row_variants(workspace: CudaWorkspace, columns: Any) -> dict[str, np.dtype]:
    """Return the variants of a kernel that routes the rows of ``columns`` through a tree."""
    bins = columns.bin_indices if isinstance(columns, SparseColumns) else columns
    return {"Bin": bins.dtype, "NodeId": workspace.backend_state.node_id_dtype}


def compute_gradients(
    driver: CudaDriver, workspace: CudaWorkspace, inputs: LossInputs, adds_tree: bool = False
) -> None:
    """See ``Backend.compute_gradients``.

    With ``has_single_loss``, the kernel also counts the gradients' exponents. With ``adds_tree``
    too, it first adds the tree that was just grown to the margins.
    """
    columns = workspace.binned_matrix.columns
    program = get_program(
        "gradients",
        **get_row_variants(workspace, columns),
        Label=inputs.labels.dtype,
        IS_SOFTMAX=inputs.is_softmax,
        loss=inputs.loss,
    )
    arguments = {
        "margins": workspace.margins,
        "labels": inputs.labels,
        "upper_labels": inputs.upper_labels,
        "weights": inputs.weights,
        "has_weights": len(inputs.weights) > 0,
        "loss_params": inputs.loss_params,
        "gradients": workspace.gradients,
        "n_rows": workspace.n_rows,
    }
    if not workspace.has_single_loss:
        arguments |= {"n_labels": len(inputs.labels), "n_outputs": workspace.n_outputs}
        driver.launch_kernel(program, "compute_gradients", workspace.n_rows, arguments)
        return
    if is_streamed(columns):  # `adds_tree` is false, so the kernel does not read them
        columns = driver.empty((0,), columns.dtype)
    arguments |= get_routing_arguments(workspace, columns)
    arguments |= {
        "exponent_counts": workspace.exponent_counts,
        "adds_tree": adds_tree,
        "node_ids": workspace.backend_state.node_ids,
        "nodes": workspace.nodes,
    }
    n_threads = workspace.n_rows // ROWS_PER_THREAD + 1
    driver.launch_kernel(program, "update_single_output", n_threads, arguments)


def count_exponents(driver: CudaDriver, workspace: CudaWorkspace, tree_group: TreeGroup) -> None:
    if workspace.has_single_loss:  # `compute_gradients` has counted them
        return
    n_threads = tree_group.n_trees * (workspace.n_rows // 16 + DEFAULT_BLOCK_THREADS)
    arguments = {
        "n_trees": tree_group.n_trees,
        "gradients": workspace.gradients[tree_group.first_output :],
        "exponent_counts": workspace.exponent_counts,
        "n_rows": workspace.n_rows,
    }
    driver.launch_kernel(get_program("quantize"), "count_exponents", n_threads, arguments)


def initialize_trees(driver: CudaDriver, workspace: CudaWorkspace, tree_group: TreeGroup) -> None:
    arguments = {
        "first_output": tree_group.first_output,
        "first_tree": tree_group.first_tree,
        "n_trees": tree_group.n_trees,
        "round_state": workspace.round_state,
        "grad_factors": workspace.grad_factors,
        "exponent_counts": workspace.exponent_counts,
        "tree_params": workspace.tree_params,
        "nodes": workspace.nodes,
        "splits": workspace.backend_state.splits.array,
        "batch_offsets": workspace.batch_offsets,
        "node_row_counts": workspace.node_row_counts,
    }
    n_threads = WARP_SIZE * tree_group.n_trees
    driver.launch_kernel(get_program("quantize"), "initialize_trees", n_threads, arguments)

    columns = workspace.binned_matrix.columns
    program = get_program("partition", **get_row_variants(workspace, columns))
    for page in iterate_pages(workspace):
        if has_partial_counts(workspace):
            driver.fill_zeros(page.row_counts[: tree_group.n_trees])
        arguments = {
            "n_trees": tree_group.n_trees,
            "tree_params": workspace.tree_params,
            "is_subsampled": workspace.is_subsampled,
            "subsample": workspace.subsample,
            "skips_zero_gradients": workspace.config.skips_zero_gradients,
            "first_row": page.rows.start,
            "has_global_row_indices": len(workspace.global_row_indices) > 0,
            "global_row_indices": workspace.global_row_indices,
            "gradients": page.gradients,
            "node_ids": page.node_ids,
            "row_counts": page.row_counts,
            "n_rows": page.n_rows,
            "row_stride": workspace.n_rows,
        }
        driver.launch_kernel(program, "assign_roots", page.n_rows // ROWS_PER_THREAD, arguments)
