"""The distribution of the split thresholds of one feature."""

import numpy as np

from gpuboost.model.model import Model
from gpuboost.parameters.validation import format_name_suggestion, validate_integer


def compute_threshold_histogram(model: Model, feature: str, max_bins: int | None) -> np.ndarray:
    """Return the upper edge and the count of each non-empty bin, of shape (n_bins, 2)."""
    names = model.schema.display_names
    if feature not in names:
        suggestion = format_name_suggestion(feature, names)
        raise ValueError(f"The model has no feature {feature!r}.{suggestion}")
    feature_index = names.index(feature)
    if model.schema.columns[feature_index].levels:
        raise ValueError(f"Feature {feature!r} is categorical, so it doesn't have thresholds")
    thresholds = model.forest.threshold[model.forest.feature == feature_index]
    thresholds = thresholds[np.isfinite(thresholds)]  # an infinite one separates missing values
    n_bins = max(len(np.unique(thresholds)), 1)
    if max_bins is not None:
        n_bins = min(n_bins, validate_integer("bins", max_bins, 1))
    counts, edges = np.histogram(thresholds, n_bins)
    return np.column_stack([edges[1:], counts])[counts > 0]
