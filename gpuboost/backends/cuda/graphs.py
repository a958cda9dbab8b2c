"""Record launches once, with type-checked arguments, and replay them as one CUDA graph."""

import importlib
import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

# Enqueues a kernel, a copy or a memset on the current stream.
Launch = Callable[[], Any]


@dataclass(frozen=True)
class WhileLoop:
    """Launches that repeat while a flag in device memory is set."""

    body: list[Launch]
    read_flag: Callable[[], bool]  # synchronizes
    bind_condition: Callable[[int], Launch]  # returns a launch that copies the flag to a handle

    def __call__(self) -> None:
        while self.read_flag():
            run_launches(self.body)


@dataclass(frozen=True, eq=False)
class RecordedGraph:
    launch: Launch  # replays all of `launches`
    launches: list[Launch]
    result: Any  # of the recorded operation


class BufferLease:
    """A token that every view of a temporary buffer holds. Its finalizer frees the buffer."""


class LaunchRecording:
    """Launches in stream order. They keep their buffers alive, which a CUDA graph does not."""

    def __init__(self) -> None:
        self.launches: list[Launch] = []
        self._free_buffers = defaultdict[int, list[Any]](list)

    def lease_buffer(self, n_bytes: int, allocate: Callable[[int], Any]) -> tuple[Any, BufferLease]:
        """Return a buffer and its lease. The recording reuses it once the lease is collected."""
        free_buffers = self._free_buffers[n_bytes]
        buffer = free_buffers.pop() if free_buffers else allocate(n_bytes)
        lease = BufferLease()
        weakref.finalize(lease, free_buffers.append, buffer)
        return buffer, lease


def run_launches(launches: list[Launch]) -> None:
    for launch in launches:
        launch()


def import_driver_api() -> Any:
    """Return the driver API of ``cuda-bindings``, since CuPy has no conditional graph nodes."""
    return importlib.import_module("cuda.bindings.driver")


class CudaGraph:
    """An executable graph of ``launches``, captured on ``stream``.

    Construction fails if another thread invalidates the capture. With a ``WhileLoop``, it also
    fails without cuda-bindings, or with a driver or an NVRTC older than 12.4.
    """

    def __init__(self, cupy: Any, stream: Any, launches: list[Launch]) -> None:
        self._cupy = cupy
        self._launches = launches  # keeps their buffers alive
        if any(isinstance(launch, WhileLoop) for launch in launches):
            self._driver_api = import_driver_api()
            self._launch_on_stream = self._assemble_graph(stream)
        else:
            self._launch_on_stream = _capture_graph(stream, launches).launch

    def launch(self) -> None:
        """Enqueue the graph on the current stream."""
        self._launch_on_stream(self._cupy.cuda.get_current_stream())

    def _assemble_graph(self, stream: Any) -> Callable[[Any], None]:
        """Return a function that launches a graph with WHILE nodes on a stream.

        Each loop-free segment is captured separately and added as a child graph, because a capture
        directly into a conditional node's body can crash the process if it is invalidated.
        """
        api = self._driver_api
        graph = _check_status(api.cuGraphCreate(0))
        weakref.finalize(self, api.cuGraphDestroy, graph).atexit = False

        def add_segment(parent: Any, dependencies: list[Any], launches: list[Launch]) -> Any:
            child = _capture_graph(stream, launches)
            return _check_status(
                api.cuGraphAddChildGraphNode(parent, dependencies, len(dependencies), child.graph)
            )

        context = _check_status(api.cuCtxGetCurrent())
        add_node = getattr(api, "cuGraphAddNode_v2", api.cuGraphAddNode)  # the suffix is CUDA 12's
        dependencies: list[Any] = []
        segment: list[Launch] = []
        for launch in self._launches:
            if not isinstance(launch, WhileLoop):
                segment.append(launch)
                continue
            handle = _check_status(api.cuGraphConditionalHandleCreate(graph, context, 0, 0))
            set_condition = launch.bind_condition(int(handle))
            previous_node = add_segment(graph, dependencies, [*segment, set_condition])
            params = api.CUgraphNodeParams()
            params.type = api.CUgraphNodeType.CU_GRAPH_NODE_TYPE_CONDITIONAL
            params.conditional.type = api.CUgraphConditionalNodeType.CU_GRAPH_COND_TYPE_WHILE
            params.conditional.handle = handle
            params.conditional.size = 1
            params.conditional.ctx = context
            edges = [api.CUgraphEdgeData()]  # the default; cuda-bindings 12 does not accept None
            dependencies = [_check_status(add_node(graph, [previous_node], edges, 1, params))]
            add_segment(params.conditional.phGraph_out[0], [], [*launch.body, set_condition])
            segment = []
        if segment:
            add_segment(graph, dependencies, segment)
        executable = _check_status(api.cuGraphInstantiate(graph, 0))
        weakref.finalize(self, api.cuGraphExecDestroy, executable).atexit = False
        return lambda target_stream: _check_status(api.cuGraphLaunch(executable, target_stream.ptr))


def _check_status(result: tuple) -> Any:
    """Raise if the status in ``result[0]`` is an error, and otherwise return ``result[-1]``."""
    if result[0]:
        raise RuntimeError(f"A CUDA graph call failed with status {result[0]!r}")
    return result[-1]


def _capture_graph(stream: Any, launches: list[Launch]) -> Any:
    """Return a CuPy graph of ``launches``, which contain no ``WhileLoop``."""
    with stream:
        stream.begin_capture()
        try:
            run_launches(launches)
        finally:
            graph = stream.end_capture()
    return graph
