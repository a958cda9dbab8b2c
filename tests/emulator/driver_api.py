"""The part of ``cuda.bindings.driver`` that assembles graphs. A graph is a list of callables.

As in the real bindings, functions return a tuple that starts with a status code.
"""

from types import SimpleNamespace

import numpy as np

from tests.emulator.memory import POISON

CUgraphNodeType = SimpleNamespace(CU_GRAPH_NODE_TYPE_CONDITIONAL="conditional")
CUgraphConditionalNodeType = SimpleNamespace(CU_GRAPH_COND_TYPE_WHILE="while")
_SUCCESS = 0


class _ConditionalHandle:
    """A conditional handle, whose integer value is the address of its condition."""

    def __init__(self):
        self.value = np.full(1, POISON, np.uint32)  # undefined until a kernel sets it

    def __int__(self):
        return self.value.ctypes.data


def _run_graph(graph):
    for node in graph:
        node()


def _append_node(graph, dependencies, n_dependencies, node):
    assert dependencies == graph[-1:], "a node must depend on exactly the previous node"
    assert n_dependencies == len(dependencies)
    graph.append(node)
    return _SUCCESS, node


def CUgraphEdgeData():
    return SimpleNamespace()


def CUgraphNodeParams():
    return SimpleNamespace(conditional=SimpleNamespace())


def cuCtxGetCurrent():
    return _SUCCESS, "context"


def cuGraphCreate(flags):
    return _SUCCESS, []


def cuGraphConditionalHandleCreate(graph, context, default_value, flags):
    return _SUCCESS, _ConditionalHandle()


def cuGraphAddChildGraphNode(graph, dependencies, n_dependencies, child):
    return _append_node(graph, dependencies, n_dependencies, lambda: _run_graph(child))


def cuGraphAddNode(graph, dependencies, edge_data, n_dependencies, params):
    assert len(edge_data) == n_dependencies  # as cuda-bindings 12 requires
    conditional = params.conditional
    assert (params.type, conditional.type, conditional.size) == ("conditional", "while", 1)
    body = []
    conditional.phGraph_out = [body]

    def run_loop():
        while conditional.handle.value[0]:
            _run_graph(body)

    return _append_node(graph, dependencies, n_dependencies, run_loop)


def cuGraphInstantiate(graph, flags):
    return _SUCCESS, list(graph)


def cuGraphLaunch(executable, stream):
    stream.enqueue(lambda: _run_graph(executable))
    return (_SUCCESS,)


def cuGraphDestroy(graph):
    graph.clear()


cuGraphExecDestroy = cuGraphDestroy
