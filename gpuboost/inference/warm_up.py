"""Move the one-time costs of CPU prediction from a model's first requests to its loading."""

import contextlib
import math

import numpy as np

from gpuboost.devices import cpu_tiers, selection
from gpuboost.devices.cost import CostEstimate
from gpuboost.explain.tree_shap import compute_shap_values
from gpuboost.formulas.links import IDENTITY_LINK
from gpuboost.inference.small_batch import predict_fast_path
from gpuboost.model.model import Model
from gpuboost.objectives.registry import OBJECTIVES

_BATCH_ROWS = 64  # enough for SIMD prediction
_MAX_COLUMNS = 10_000  # a wider model presumably takes sparse input, which has other loops


def warm_up_model(model: Model, device: str | None) -> None:
    """Pack the trees, and load or compile the loops of small predictions and explanations.

    This uses one thread, so that a server can fork afterward, and never waits for Numba's compiler.
    """
    n_columns = len(model.schema.columns)
    has_loops = device in (None, "auto", "cpu") and cpu_tiers.is_numba_enabled()
    if not has_loops or not model.n_rounds or n_columns > _MAX_COLUMNS:
        return
    dtype = np.dtype(np.float32 if model.schema.common_precision == "float32" else np.float64)
    matrix = np.zeros((_BATCH_ROWS, n_columns), dtype)
    base_margins = model.base_margins[:, None]
    objective_class = OBJECTIVES[model.params.objective]
    backend = selection.select_backend("auto", 1, CostEstimate(0, 0.0))
    # If the model does not support an operation, the call that needs it raises the error.
    with backend.activate_context(), contextlib.suppress(ValueError):
        packed_forest = model.get_packed_forest(dtype)
        packed_forest.simd_savings_nanoseconds = math.inf
        backend.predict(matrix, packed_forest, base_margins, IDENTITY_LINK)
        for link in {objective_class.link, objective_class.get_response_link()}:
            backend.predict(matrix[:1], packed_forest, base_margins, link)
            predict_fast_path(model, matrix[:1], link, "auto", 1)
        first_round = model.select_rounds(range(1))
        compute_shap_values(backend, first_round, matrix[:1], base_margins, with_interactions=False)
