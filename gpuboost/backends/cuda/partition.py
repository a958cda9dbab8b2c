"""Launch the kernels that route rows through a tree group, and add its leaf values to margins."""

from typing import Any

from gpuboost.backends.cuda.arrays import DeviceArray
from gpuboost.backends.cuda.driver import CudaDriver
from gpuboost.backends.cuda.elementwise import launch_elementwise
from gpuboost.backends.cuda.gradients import ROWS_PER_THREAD, compute_gradients, get_row_variants
from gpuboost.backends.cuda.kernel_arguments import get_routing_arguments
from gpuboost.backends.cuda.pages import (
    Page,
    has_partial_counts,
    is_streamed,
    iterate_pages,
    load_page,
    split_into_pages,
)
from gpuboost.backends.cuda.program_builder import PARTITION_THREADS, get_program
from gpuboost.backends.cuda.state import CudaWorkspace
from gpuboost.backends.protocol import LossInputs, TreeGroup
from gpuboost.codegen.tracer import I64, I64Array


def _add_row_counts(index: I64, page_counts: I64Array, total_counts: I64Array) -> None:
    total_counts[index] = total_counts[index] + page_counts[index]


def _launch_on_page(
    driver: CudaDriver,
    workspace: CudaWorkspace,
    kernel_name: str,
    page: Page,
    arguments: dict[str, Any],
) -> None:
    """Launch a kernel of partition.cu that routes the rows of ``page`` through every tree."""
    columns = load_page(driver, workspace.binned_matrix.columns, page.rows)
    arguments = arguments | get_routing_arguments(workspace, columns)
    arguments |= {"node_ids": page.node_ids, "n_rows": page.n_rows, "row_stride": workspace.n_rows}
    program = get_program("partition", **get_row_variants(workspace, columns))
    n_threads = workspace.tree_group_size * (page.n_rows // ROWS_PER_THREAD + PARTITION_THREADS)
    driver.launch_kernel(program, kernel_name, n_threads, arguments)


def partition_rows(
    driver: CudaDriver, workspace: CudaWorkspace, batch: int, level_width: int
) -> None:
    for page in iterate_pages(workspace):
        if has_partial_counts(workspace):
            driver.fill_zeros(page.row_counts[:level_width])
        arguments = {
            "batch": batch,
            "batch_offsets": workspace.batch_offsets,
            "row_counts": page.row_counts,
        }
        _launch_on_page(driver, workspace, "partition_rows", page, arguments)
        if has_partial_counts(workspace):
            launch_elementwise(
                driver, _add_row_counts, level_width, page.row_counts, workspace.node_row_counts
            )


def add_trees(
    driver: CudaDriver,
    workspace: CudaWorkspace,
    tree_group: TreeGroup,
    columns: Any,
    margins: DeviceArray,
) -> None:
    program = get_program("partition", **get_row_variants(workspace, columns))
    trees_per_launch = 1 if is_streamed(columns) else tree_group.n_trees
    for rows in split_into_pages(columns):
        n_rows = rows.stop - rows.start
        arguments = get_routing_arguments(workspace, load_page(driver, columns, rows))
        arguments |= {"n_trees": trees_per_launch, "nodes": workspace.nodes, "n_rows": n_rows}
        for first_tree in range(0, tree_group.n_trees, trees_per_launch):
            first_output = tree_group.first_output + first_tree
            arguments["first_tree"] = first_tree
            arguments["margins"] = margins[first_output:].ravel()[rows.start :]
            driver.launch_kernel(program, "add_trees", trees_per_launch * n_rows, arguments)


def add_leaf_values(
    driver: CudaDriver,
    workspace: CudaWorkspace,
    tree_group: TreeGroup,
    last_batch: int,
    next_gradient_inputs: LossInputs | None,
) -> None:
    if (
        next_gradient_inputs is not None
        and workspace.has_single_loss
        and not is_streamed(workspace.binned_matrix.columns)
    ):
        compute_gradients(driver, workspace, next_gradient_inputs, adds_tree=True)
        return
    for page in iterate_pages(workspace):
        margins = workspace.margins[tree_group.first_output :].ravel()[page.rows.start :]
        arguments = {"n_trees": tree_group.n_trees, "nodes": workspace.nodes, "margins": margins}
        _launch_on_page(driver, workspace, "add_leaf_values", page, arguments)
    if next_gradient_inputs is not None:
        compute_gradients(driver, workspace, next_gradient_inputs)
