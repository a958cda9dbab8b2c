"""The baseline's state during a fit, and the replay of a small table's tree growth."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from gpuboost.backends.baseline.kernel import RecordedCall, record_calls
from gpuboost.backends.numpy.state import NumpyState
from gpuboost.backends.protocol import Backend, SparseColumns, TreeGroup
from gpuboost.backends.workspace import Workspace

_MAX_REPLAYED_VALUES = 1 << 17  # a replay uses one thread
_MAX_RECORDINGS = 64  # each output has its own


class BaselineState(NumpyState):
    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        self.selected_rows = np.empty(workspace.n_rows, [("row", "u4"), ("slot_offset", "u4")])
        # The values that change between trees are in arrays, where a replayed call can read them.
        self.first_counter = np.zeros(1, np.uint64)
        self.learning_rate = np.zeros(1)
        self.recordings: dict[Hashable, tuple[list[RecordedCall], Any]] = {}
        # Sparse columns, weighted feature sampling and vector leaves have steps in NumPy.
        self.is_replayable = (
            workspace.n_rows * workspace.n_sampled_features <= _MAX_REPLAYED_VALUES
            and not isinstance(workspace.binned_matrix.columns, SparseColumns)
            and not len(workspace.feature_weights)
            and not workspace.config.has_vector_leaves
        )

    def write_tree_group(self, tree_group: TreeGroup) -> None:
        self.first_counter[0] = tree_group.first_counter
        self.learning_rate[0] = tree_group.learning_rate


def run_replayable_growth(
    backend: Backend,
    workspace: Workspace[BaselineState],
    tree_group: TreeGroup,
    key: Hashable,
    operation: Callable[[], Any],
) -> Any:
    """Every step of ``operation`` must be a kernel call, because only those are replayed."""
    state = workspace.backend_state
    if key in state.recordings:
        state.write_tree_group(tree_group)
        calls, result = state.recordings[key]
        for function, arguments in calls:
            function(*arguments)
        return result
    if not state.is_replayable or len(state.recordings) >= _MAX_RECORDINGS:
        return operation()
    with record_calls() as calls:
        result = operation()
    state.recordings[key] = calls, result
    return result
