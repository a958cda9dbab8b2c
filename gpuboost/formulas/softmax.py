"""The softmax term, which both the objectives and the backends use."""

import numpy as np

from gpuboost.codegen.tracer import F32, F64, formula
from gpuboost.formulas.math import exp


@formula
def compute_softmax_term(margin: F64, max_margin: F64) -> F32:
    """Return a class's unnormalized probability. ``max_margin`` is the row's highest margin."""
    return exp((margin - max_margin).astype(np.float32))
