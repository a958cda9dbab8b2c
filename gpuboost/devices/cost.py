"""The size of a workload, from which ``device="auto"`` selects a backend."""

import math
from typing import NamedTuple


class CostEstimate(NamedTuple):
    operation_count: int  # table values times trees in a fit; rows times trees in a prediction
    # The approximate duration on the baseline backend. It is 0 for a fit, which can leave that
    # backend after any round.
    baseline_seconds: float
    is_training: bool = False

    @classmethod
    def estimate_training(cls, n_rows: int, n_columns: int, n_trees: int) -> "CostEstimate":
        return cls(n_rows * n_columns * n_trees, 0.0, is_training=True)

    @classmethod
    def estimate_prediction(cls, n_rows: int, n_trees: int) -> "CostEstimate":
        return cls(n_rows * n_trees, 1.5e-8 * n_rows * n_trees)

    @classmethod
    def estimate_shap(cls, n_rows: int, n_nodes: int) -> "CostEstimate":
        return cls(n_rows * n_nodes // 4, 8e-9 * n_rows * n_nodes)


UNKNOWN_COST = CostEstimate(0, math.inf)
