"""Launch the kernels of the best-first queue in device memory. lossguide.cu has the algorithm."""

import numpy as np

from gpuboost.backends.cuda.arrays import DeviceArray
from gpuboost.backends.cuda.driver import CudaDriver
from gpuboost.backends.cuda.program_builder import get_program
from gpuboost.backends.cuda.state import CudaWorkspace, LossguideBuffers
from gpuboost.backends.protocol import LossguideLimits, NodeArrays
from gpuboost.codegen import structs


def _get_buffers(
    driver: CudaDriver, workspace: CudaWorkspace, limits: LossguideLimits
) -> LossguideBuffers:
    """Return the fit's buffers, which are allocated on first use."""
    state = workspace.backend_state
    if state.lossguide_buffers is None:
        max_nodes = 2 * limits.max_splits + 1
        state.lossguide_buffers = LossguideBuffers(
            queue=driver.zeros((2, limits.max_splits), np.int32),
            priorities=driver.zeros((2, limits.max_splits), np.float64),
            queue_size=driver.zeros((1,), np.int32),
            gaps=driver.zeros((limits.max_splits + 1,), np.int32),
            new_ranks=driver.zeros((max_nodes,), np.int32),
            ranks=workspace.node_storage.create_table(np.int32),
            pruned_tree=NodeArrays(
                driver.zeros((max_nodes,), structs.NODE),
                driver.zeros((max_nodes, workspace.n_bitset_words), np.uint32),
                driver.zeros((1,), np.int32),
            ),
        )
    return state.lossguide_buffers


def select_splits(
    driver: CudaDriver, workspace: CudaWorkspace, batch: int, limits: LossguideLimits
) -> None:
    buffers = _get_buffers(driver, workspace, limits)
    arguments = {
        "batch": batch,
        "batch_offsets": workspace.batch_offsets,
        "max_splits": limits.max_splits,
        "max_depth": limits.max_depth,
        "is_gain_ordered": limits.is_gain_ordered,
        "nodes": workspace.nodes,
        "ranks": buffers.ranks.array,
        "queue": buffers.queue,
        "priorities": buffers.priorities,
        "queue_size": buffers.queue_size,
        "gaps": buffers.gaps,
        "new_ranks": buffers.new_ranks,
    }
    driver.launch_kernel(get_program("lossguide"), "select_splits", 1, arguments)


def renumber_batch(
    driver: CudaDriver, workspace: CudaWorkspace, batch: int, source_batch: int
) -> DeviceArray:
    has_open_nodes = workspace.backend_state.has_open_nodes
    arguments = {
        "batch": batch,
        "source_batch": source_batch,
        "batch_offsets": workspace.batch_offsets,
        "has_open_nodes": has_open_nodes,
    }
    driver.launch_kernel(get_program("lossguide"), "renumber_batch", 1, arguments)
    return has_open_nodes


def prune_tree(
    driver: CudaDriver, workspace: CudaWorkspace, last_batch: int, limits: LossguideLimits
) -> NodeArrays:
    buffers = _get_buffers(driver, workspace, limits)
    pruned_tree = buffers.pruned_tree
    arguments = {
        "last_batch": last_batch,
        "batch_offsets": workspace.batch_offsets,
        "queue": buffers.queue,
        "queue_size": buffers.queue_size,
        "ranks": buffers.ranks.array,
        "nodes": workspace.nodes,
        "category_bitsets": workspace.category_bitsets,
        "n_bitset_words": workspace.n_bitset_words,
        "pruned_nodes": pruned_tree.nodes,
        "pruned_bitsets": pruned_tree.category_bitsets,
        "n_pruned": pruned_tree.n_nodes,
    }
    n_threads = 4 * len(pruned_tree.nodes)
    driver.launch_kernel(get_program("lossguide"), "prune_tree", n_threads, arguments)
    return pruned_tree
