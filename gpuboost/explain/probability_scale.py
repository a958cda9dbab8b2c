"""The factors that convert SHAP values from margins to probabilities, for a pair of rows.

Let ``L[k]`` be the logarithmic mean of the two rows' probabilities of class k: their difference
divided by the difference of their logarithms. The difference of probability k is then exactly the
sum over j of ``L[k] * ((k == j) - L[j] / sum(L))`` times the difference of margin j. With two
classes, this factor is the difference of probabilities divided by the difference of log-odds, which
is what the ``shap`` package uses.

Every array has the classes or outputs on its first axis. The arithmetic is portable.
"""

from functools import reduce

import numpy as np

from gpuboost.formulas.math import evaluate_polynomial, exp, log

# The Taylor series of (1 - exp(-d)) / d, which is accurate to float64 up to `_MAX_SERIES_DISTANCE`.
_SERIES_COEFFICIENTS = (-1 / 720, 1 / 120, -1 / 24, 1 / 6, -1 / 2, 1)
_MAX_SERIES_DISTANCE = 0.01


def _sum_classes(values: np.ndarray) -> np.ndarray:
    """Sum the first axis in order. The rounding of ``values.sum`` depends on the other axes."""
    return reduce(np.add, values)


def _compute_log_softmax(margins: np.ndarray) -> np.ndarray:
    shifted_margins = margins - margins.max(axis=0)
    return shifted_margins - log(_sum_classes(exp(shifted_margins)))


def _compute_logarithmic_means(log_a: np.ndarray, log_b: np.ndarray) -> np.ndarray:
    """Return ``(a - b) / (log_a - log_b)``, without cancellation where they are close."""
    distances = np.abs(log_a - log_b)
    ratios = np.where(
        distances < _MAX_SERIES_DISTANCE,
        evaluate_polynomial(_SERIES_COEFFICIENTS, np.minimum(distances, _MAX_SERIES_DISTANCE)),
        (1 - exp(-distances)) / np.maximum(distances, _MAX_SERIES_DISTANCE),
    )
    return exp(np.maximum(log_a, log_b)) * ratios


class ProbabilityScale:
    """The probabilities of all pairs of an explained row and a background row.

    ``margins`` is (n_outputs, n_rows, 1). ``background_margins`` is (n_outputs, n_rows or 1,
    n_background_rows). Unless ``is_softmax``, each output has its own sigmoid.
    """

    def __init__(
        self, margins: np.ndarray, background_margins: np.ndarray, is_softmax: bool
    ) -> None:
        self._is_softmax = is_softmax
        if not is_softmax:  # a sigmoid is the softmax of the margin and 0
            margins = np.stack([margins, np.zeros_like(margins)])
            background_margins = np.stack([background_margins, np.zeros_like(background_margins)])
        log_background = _compute_log_softmax(background_margins)
        self._means = _compute_logarithmic_means(_compute_log_softmax(margins), log_background)
        self._total_means = _sum_classes(self._means)
        self.background_probabilities = exp(log_background if is_softmax else log_background[0])

    def compute_factors(self, output_index: int) -> np.ndarray:
        """Return the factors on one margin, as (n_targets, n_rows, n_background_rows).

        The targets are all classes of a softmax, and otherwise only that output.
        """
        if not self._is_softmax:
            positive_means, negative_means = self._means[:, output_index]
            return (positive_means * negative_means / self._total_means[output_index])[None]
        factors = -self._means * (self._means[output_index] / self._total_means)
        factors[output_index] = 0
        factors[output_index] = -_sum_classes(factors)
        return factors
