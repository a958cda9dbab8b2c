"""Launch the kernels that score the splits of a tree with vector leaves, and sum its nodes."""

from gpuboost.backends.cuda.arrays import DeviceArray
from gpuboost.backends.cuda.driver import CudaDriver
from gpuboost.backends.cuda.kernel_arguments import get_batch_arguments
from gpuboost.backends.cuda.program_builder import DEFAULT_BLOCK_THREADS, WARP_SIZE, get_program
from gpuboost.backends.cuda.state import CudaWorkspace
from gpuboost.backends.protocol import HistogramBatch, NodeArrays, VectorSearch

_ROWS_PER_THREAD = 16  # as in vector_leaves.cu


def score_vector_splits(
    driver: CudaDriver,
    workspace: CudaWorkspace,
    histogram_batch: HistogramBatch,
    search: VectorSearch,
) -> None:
    n_nodes = histogram_batch.n_tasks * (2 if histogram_batch.uses_subtraction else 1)
    arguments = get_batch_arguments(workspace, histogram_batch) | search._asdict()
    arguments |= {
        "first_slot": histogram_batch.first_slot,
        "nodes": workspace.nodes,
        "features": workspace.features,
        "sampled_features": workspace.sampled_features,
        "n_sampled_features": workspace.n_sampled_features,
        "feature_mask": workspace.feature_mask,
        "has_feature_mask": workspace.has_feature_mask,
        "histograms": workspace.histograms,
        "n_components": workspace.n_components,
        "n_slots": workspace.n_slots,
        "n_histogram_bins": workspace.n_histogram_bins,
        "n_category_bins": search.category_keys.shape[1],
    }
    program = get_program("vector_splits", IS_BOUNDED=workspace.is_bounded)
    n_threads = n_nodes * workspace.n_sampled_features * WARP_SIZE
    driver.launch_kernel(program, "score_vector_splits", n_threads, arguments)


def sum_node_gradients(
    driver: CudaDriver,
    workspace: CudaWorkspace,
    tree: NodeArrays,
    row_leaves: DeviceArray,
    scales: DeviceArray,
    node_sums: DeviceArray,
) -> None:
    program = get_program("vector_leaves")
    driver.fill_zeros(node_sums)
    common_arguments = {
        "n_nodes": tree.n_nodes,
        "node_sums": node_sums,
        "n_outputs": workspace.n_outputs,
    }
    arguments = common_arguments | {
        "gradients": workspace.gradients,
        "row_leaves": row_leaves,
        "scales": scales,
        "n_rows": workspace.n_rows,
    }
    n_threads = workspace.n_outputs * (workspace.n_rows // _ROWS_PER_THREAD + DEFAULT_BLOCK_THREADS)
    driver.launch_kernel(program, "sum_leaf_gradients", n_threads, arguments)
    arguments = common_arguments | {"nodes": tree.nodes}
    n_threads = 2 * workspace.n_outputs * len(node_sums)
    driver.launch_kernel(program, "add_to_ancestors", n_threads, arguments)
