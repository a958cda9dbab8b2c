"""Run the rounds of several models, such as folds, as concurrent branches of one CUDA graph.

A small model's kernels leave most of a GPU idle. Replays are therefore deferred until a workspace
repeats or any other operation is enqueued, and then launched together. That is safe because a
replay writes only to the arrays of its own workspace.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from gpuboost.backends.cuda.graphs import Launch, RecordedGraph, WhileLoop, run_launches

_MAX_BRANCHES = 8
_MAX_SHARED_GRAPHS = 32  # further combinations are launched one by one


def _run_branches(cupy: Any, streams: list[Any], branches: list[list[Launch]]) -> None:
    """Fork the current stream into ``streams``, run a branch on each, and join them."""
    main_stream = cupy.cuda.get_current_stream()
    fork_event = main_stream.record(cupy.cuda.Event(disable_timing=True))
    for stream, launches in zip(streams, branches, strict=False):
        stream.wait_event(fork_event)
        with stream:
            run_launches(launches)
        main_stream.wait_event(stream.record(cupy.cuda.Event(disable_timing=True)))


class ReplayQueue:
    """``build_graph`` returns the launch of a graph of its argument, or None if it cannot."""

    def __init__(self, cupy: Any, build_graph: Callable[[list[Launch]], Launch | None]) -> None:
        self._cupy = cupy
        self._build_graph = build_graph
        self.pending_graphs: dict[Any, RecordedGraph] = {}  # by the workspace's state
        self._shared_graphs: dict[frozenset[RecordedGraph], Launch | None] = {}

    def add_replay(self, state: Any, graph: RecordedGraph) -> None:
        if state in self.pending_graphs or len(self.pending_graphs) == _MAX_BRANCHES:
            self.flush()
        self.pending_graphs[state] = graph

    def _build_shared_graph(self, graphs: list[RecordedGraph]) -> Launch | None:
        branches = [graph.launches for graph in graphs]
        if any(isinstance(launch, WhileLoop) for launches in branches for launch in launches):
            return None
        streams = [self._cupy.cuda.Stream(non_blocking=True) for _ in branches]
        return self._build_graph([partial(_run_branches, self._cupy, streams, branches)])

    def flush(self) -> None:
        graphs = list(self.pending_graphs.values())
        self.pending_graphs.clear()
        key = frozenset(graphs)
        has_capacity = len(self._shared_graphs) < _MAX_SHARED_GRAPHS
        if len(graphs) > 1 and has_capacity and key not in self._shared_graphs:
            self._shared_graphs[key] = self._build_shared_graph(graphs)
        shared_launch = self._shared_graphs.get(key)
        run_launches([shared_launch] if shared_launch else [graph.launch for graph in graphs])
