"""The model of the prediction error of one target, and its encoding as a model attribute."""

import json
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from gpuboost.model.model import Model
from gpuboost.serialization import json_format

_MIN_TREE_FACTOR = 0.3
_ARRAY_FIELDS = ("knots", "knot_values", "coverages", "scores")


@dataclass(frozen=True)
class ErrorScale:
    """A typical absolute error of each row: the square of the product of two factors.

    One factor is piecewise linear in the prediction. The other is the output of a small model.
    """

    knots: np.ndarray  # ascending predictions
    knot_values: np.ndarray
    tree_model: Model | None = None

    def interpolate_knots(self, predictions: np.ndarray) -> np.ndarray:
        """Like ``np.interp``, whose rounding depends on the platform's fused multiply-add."""
        clipped = np.clip(predictions, self.knots[0], self.knots[-1])
        segments = np.searchsorted(self.knots, clipped, "right") - 1
        slopes = np.append(np.diff(self.knot_values) / np.diff(self.knots), 0)
        return self.knot_values[segments] + slopes[segments] * (clipped - self.knots[segments])

    def compute_scales(
        self, predictions: np.ndarray, tree_outputs: np.ndarray | None
    ) -> np.ndarray:
        """Return the scale of each row. ``tree_outputs`` are those of ``tree_model``, if any."""
        factors = self.interpolate_knots(predictions)
        if tree_outputs is not None:
            factors *= np.maximum(tree_outputs, _MIN_TREE_FACTOR)
        return factors * factors


@dataclass(frozen=True)
class IntervalModel:
    """An interval extends a score times the row's scale to both sides of the prediction."""

    error_scale: ErrorScale
    coverages: np.ndarray  # ascending
    scores: np.ndarray  # the out-of-fold error over its scale that attains each coverage
    is_non_negative: bool  # whether no label was negative
    mean_root_error: float  # the mean square root of the out-of-fold errors

    def get_score(self, coverage: float) -> float:
        """Return the smallest stored score that attains ``coverage``."""
        if coverage > self.coverages[-1]:
            raise ValueError(
                f"coverage is {coverage}, but this model was validated on too few rows for more "
                f"than {np.floor(self.coverages[-1] * 1e4) / 1e4}"
            )
        return float(self.scores[np.searchsorted(self.coverages, coverage)])


def _encode_interval_model(model: IntervalModel) -> dict:
    fields = vars(model) | vars(model.error_scale)
    tree_model = model.error_scale.tree_model
    return {name: fields[name].tolist() for name in _ARRAY_FIELDS} | {
        "non_negative": model.is_non_negative,
        "mean_root_error": model.mean_root_error,
        "model": None if tree_model is None else json_format.dumps(tree_model).decode(),
    }


def _decode_interval_model(document: dict) -> IntervalModel:
    knots, knot_values, coverages, scores = (
        np.array(document[key], float) for key in _ARRAY_FIELDS
    )
    tree_model = None
    if document["model"] is not None:
        tree_model = json_format.loads(document["model"].encode(), "the prediction intervals")
    error_scale = ErrorScale(knots, knot_values, tree_model)
    return IntervalModel(
        error_scale, coverages, scores, document["non_negative"], document["mean_root_error"]
    )


def dumps(models: list[IntervalModel]) -> str:
    """Return the attribute text for ``models``, which has one item per target."""
    return json.dumps(list(map(_encode_interval_model, models)), separators=(",", ":"))


@lru_cache(maxsize=8)
def loads(text: str) -> tuple[IntervalModel, ...]:
    """Parse the result of ``dumps``. It is cached, because every prediction needs it."""
    try:
        return tuple(map(_decode_interval_model, json.loads(text)))
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"The model's prediction intervals are corrupt: {error!r}") from None
