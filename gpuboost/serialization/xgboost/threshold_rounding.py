"""Rounding of an imported model's thresholds, which were not chosen for float32."""

from dataclasses import replace

import numpy as np

from gpuboost.model.model import Model

_DECIMAL_TOLERANCE = 1e-12  # relative: the rounding error of a midpoint of two decimals


def round_thresholds(model: Model) -> Model:
    """Return ``model`` with float32 thresholds.

    Each is rounded up, which is exact for float32 input. The exception is a threshold at a short
    decimal, such as 0.2 between 0.1 and 0.3: that float64 value keeps its side after rounding.
    """
    thresholds, indices = np.unique(model.forest.threshold, return_inverse=True)
    rounded = thresholds.astype(np.float32)
    decimals = rounded.astype(str).astype(np.float64)
    is_decimal = np.isclose(decimals, thresholds, rtol=_DECIMAL_TOLERANCE, atol=0)
    is_rounded_left = np.where(is_decimal, decimals, rounded) < thresholds
    rounded[is_rounded_left] = np.nextafter(rounded[is_rounded_left], np.float32(np.inf))
    forest = replace(model.forest, threshold=rounded.astype(np.float64)[indices])
    return replace(model, forest=forest)
