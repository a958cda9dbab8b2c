"""Replay boosting rounds as CUDA graphs, with their state and their trees in device memory."""

from collections.abc import Callable, Hashable
from typing import Any

from gpuboost.backends.cuda.driver import CudaDriver
from gpuboost.backends.cuda.program_builder import get_program
from gpuboost.backends.cuda.state import CudaWorkspace
from gpuboost.backends.protocol import NodeArrays, RoundState, TreeBuffer

_MAX_GRAPHS = 256  # per workspace; further keys are never recorded


def write_round_state(driver: CudaDriver, workspace: CudaWorkspace, state: RoundState) -> None:
    arguments = state._asdict() | {"round_state": workspace.round_state}
    queue = driver.replay_queue
    if queue is not None and workspace.backend_state not in queue.pending_graphs:
        driver.replay_queue = None  # this launch may precede the replays of other workspaces
    try:
        driver.launch_kernel(get_program("control"), "write_round_state", 1, arguments)
    finally:
        driver.replay_queue = queue


def run_replayable(
    driver: CudaDriver,
    workspace: CudaWorkspace,
    key: Hashable,
    operation: Callable[[], Any],
) -> Any:
    """See ``Backend.run_replayable``.

    The first call with a ``key`` runs ``operation``, which compiles kernels and allocates buffers.
    The second records a graph. That call and all later ones launch the graph.
    """
    if driver.is_recording or driver.profile_stack:
        return operation()
    graphs = workspace.backend_state.graphs
    if key not in graphs:
        if len(graphs) < _MAX_GRAPHS:
            graphs[key] = None
        return operation()
    graph = graphs[key]
    if graph is None:
        graph = driver.record_graph(operation)
        graphs[key] = graph
    if driver.replay_queue is None:
        graph.launch()
    else:
        driver.replay_queue.add_replay(workspace.backend_state, graph)
    return graph.result


def store_trees(
    driver: CudaDriver,
    workspace: CudaWorkspace,
    node_arrays: NodeArrays,
    buffer: TreeBuffer,
    tree_group_index: int,
) -> None:
    arguments = {
        **node_arrays._asdict(),
        **buffer._asdict(),
        "n_bitset_words": workspace.n_bitset_words,
        "round_state": workspace.round_state,
        "tree_group_index": tree_group_index,
    }
    n_threads = 4 * len(node_arrays.nodes)
    driver.launch_kernel(get_program("control"), "store_trees", n_threads, arguments)
