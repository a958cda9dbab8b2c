"""The arrays that only the NumPy backend keeps during a fit."""

import numpy as np

from gpuboost.backends.workspace import Workspace


class NumpyState:
    """``Workspace.backend_state`` of the NumPy backend, which grows one tree at a time."""

    def __init__(self, workspace: Workspace) -> None:
        # The node that each row has reached, whether or not it is in the tree's row sample.
        self.row_node_indices = np.zeros(workspace.n_rows, np.intp)
        self.row_sample_mask = np.zeros(workspace.n_rows, bool)
        # See `formulas.quantize`.
        self.gradient_pairs = np.zeros((workspace.n_components, workspace.n_rows), np.int64)


NumpyWorkspace = Workspace[NumpyState]
