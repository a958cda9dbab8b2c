"""Apply a link function to margins in a backend's memory."""

import math

import numpy as np

from gpuboost.backends.protocol import Array, Backend
from gpuboost.formulas.links import Link


def apply_link(backend: Backend, link: Link, margins: Array) -> Array:
    """Map (n_outputs, n_rows) ``margins`` to predictions. The result may alias ``margins``."""
    if link.kernel is None:
        return margins
    n_outputs, n_rows = margins.shape
    predictions = backend.empty(margins.shape, np.float64)
    n_items = n_rows if link.is_row_wise else math.prod(margins.shape)
    cost = 4 * n_outputs if link.is_row_wise else 1
    backend.launch_elementwise(
        link.kernel, n_items, margins, predictions, n_rows, n_outputs, cost=cost
    )
    return predictions
