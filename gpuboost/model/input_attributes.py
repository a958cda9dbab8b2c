"""Properties of the training input that the trees do not show, but an export to XGBoost needs.

They are stored as attributes of the model, and only where they apply.
"""

import json

import numpy as np

from gpuboost.model.model import Model

# Set if the training matrix was sparse and its implicit entries were 0.
SPARSE_INPUT_ATTRIBUTE = "sparse_input"
SPARSE_WITH_MISSING = "with_missing_values"
SPARSE_WITHOUT_MISSING = "without_missing_values"
# A JSON list of the indices of the columns with a *collision*: a threshold that is equal, as
# float32, to a training value below it. Set only if it differs from `infer_collision_columns`.
FLOAT32_COLLISIONS_ATTRIBUTE = "float32_collisions"
# Names the library that trained the model. Its thresholds were not chosen for float32, and its file
# did not hold gpuboost's parameters.
IMPORTED_FROM_ATTRIBUTE = "imported_from"

_MAX_EXACT_FLOAT32_INTEGER = 2**24
_MIN_INFERRED_COLLISION_FRACTION = 0.1


def infer_collision_columns(model: Model) -> set[int]:
    """Return the float64 columns whose thresholds alone indicate a collision.

    ``quantile_sketch.round_edges`` leaves a threshold above its float32 rounding only in a
    collision. Thresholds above 2^24 that are within a factor of 2 of each other are typical of
    dates, times and identifiers, whose consecutive integers are equal as float32.
    """
    forest = model.forest
    is_float64 = (model.schema.column_kinds == "float64")[forest.feature]
    is_selected = is_float64 & np.isfinite(forest.threshold)
    # Complex numbers sort by feature and then by threshold.
    splits = np.unique(forest.feature[is_selected] + 1j * forest.threshold[is_selected])
    features, offsets, counts = np.unique(splits.real, return_index=True, return_counts=True)
    with np.errstate(over="ignore"):
        is_collision = splits.imag.astype(np.float32) < splits.imag
    collision_fractions = np.add.reduceat(is_collision, offsets) / counts
    min_magnitudes = np.minimum.reduceat(np.abs(splits.imag), offsets)
    max_magnitudes = np.maximum.reduceat(np.abs(splits.imag), offsets)
    has_large_offset = min_magnitudes > np.maximum(max_magnitudes / 2, _MAX_EXACT_FLOAT32_INTEGER)
    has_collision = has_large_offset | (collision_fractions >= _MIN_INFERRED_COLLISION_FRACTION)
    return set(features[has_collision].astype(int).tolist())


def get_collision_columns(model: Model) -> set[int]:
    """Return the indices of the columns that float32 thresholds cannot split as ``model`` does."""
    if FLOAT32_COLLISIONS_ATTRIBUTE not in model.attributes:
        return infer_collision_columns(model)
    recorded_columns = json.loads(model.attributes[FLOAT32_COLLISIONS_ATTRIBUTE])
    return set(np.intersect1d(recorded_columns, model.forest.feature).astype(int).tolist())
