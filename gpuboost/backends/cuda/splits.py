"""Launch the kernels that find the best split of each node, and that create its children."""

from gpuboost.backends.cuda.arrays import DeviceArray
from gpuboost.backends.cuda.driver import CudaDriver
from gpuboost.backends.cuda.kernel_arguments import get_batch_arguments
from gpuboost.backends.cuda.program_builder import DEFAULT_BLOCK_THREADS, WARP_SIZE, get_program
from gpuboost.backends.cuda.state import CudaWorkspace
from gpuboost.backends.protocol import HistogramBatch


def find_splits(
    driver: CudaDriver, workspace: CudaWorkspace, histogram_batch: HistogramBatch
) -> None:
    state = workspace.backend_state
    program = get_program("splits", IS_BOUNDED=workspace.is_bounded)
    nodes_per_task = 2 if histogram_batch.uses_subtraction else 1
    n_nodes = nodes_per_task * histogram_batch.n_tasks
    n_candidates = n_nodes * workspace.n_sampled_features
    common_arguments = get_batch_arguments(workspace, histogram_batch) | {
        "tasks": state.tasks.array,
        "nodes": workspace.nodes,
        "features": workspace.features,
        "sampled_features": workspace.sampled_features,
        "n_sampled_features": workspace.n_sampled_features,
        "sampled_features_stride": workspace.sampled_features_stride,
        "tree_params": workspace.tree_params,
        "histograms": workspace.histograms,
        "candidates": state.candidates,
        "n_histogram_bins": workspace.n_histogram_bins,
    }
    arguments = common_arguments | {
        "feature_mask": workspace.feature_mask,
        "has_feature_mask": workspace.has_feature_mask,
    }
    driver.launch_kernel(program, "search_features", n_candidates * WARP_SIZE, arguments)
    if workspace.n_bitset_words:
        n_threads = n_candidates * DEFAULT_BLOCK_THREADS
        driver.launch_kernel(program, "search_partitions", n_threads, arguments)
    arguments = common_arguments | {
        "category_bitsets": workspace.category_bitsets,
        "n_bitset_words": workspace.n_bitset_words,
    }
    driver.launch_kernel(program, "choose_splits", n_nodes * WARP_SIZE, arguments)


def apply_splits(
    driver: CudaDriver, workspace: CudaWorkspace, batch: int, selected_nodes: DeviceArray | None
) -> None:
    # Without a selection, the kernel reads no node list, but needs an array of the right type.
    arguments = {
        "batch": batch,
        "selected_nodes": workspace.sampled_features if selected_nodes is None else selected_nodes,
        "n_selected_nodes": -1 if selected_nodes is None else len(selected_nodes),
        "batch_offsets": workspace.batch_offsets,
        "features": workspace.features,
        "tree_params": workspace.tree_params,
        "nodes": workspace.nodes,
        "splits": workspace.backend_state.splits.array,
        "node_row_counts": workspace.node_row_counts,
    }
    program = get_program("splits", IS_BOUNDED=workspace.is_bounded)
    driver.launch_kernel(program, "apply_splits", 1, arguments)
