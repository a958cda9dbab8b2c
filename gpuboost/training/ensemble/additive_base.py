"""Fit a penalized additive model: one function of each feature's bin index, for each output.

Each iteration takes a Newton step, solved by preconditioned conjugate gradients, and then estimates
the ridge penalty of each term by empirical Bayes (MacKay, 1992): a term's prior variance is the sum
of its squared coefficients over its effective degrees of freedom.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse

from gpuboost.formulas.random import derive_seed, is_row_sampled
from gpuboost.objectives.base import Objective
from gpuboost.training.ensemble.additive_basis import (
    BASIS_UNIT,
    CATEGORICAL,
    INTERCEPT,
    build_additive_basis,
)
from gpuboost.training.ensemble.exact_algebra import multiply_exactly, round_to_integers, sum_rows
from gpuboost.training.ensemble.host_data import HostBins, HostGradients
from gpuboost.training.ensemble.support import LOGARITHMIC_LINKS

_MAX_VALUES = 1 << 22  # rows times features; a larger dataset is sampled
_SAMPLE_STREAM = 0xADD
_ROW_BITS = 30  # of a value that is summed over at most 2**23 rows, or over the features
_BASIS_BITS = 24  # of a value that is multiplied by 2**13 and summed over at most 2**16 bins
_NEWTON_STEPS = 7
_CONJUGATE_GRADIENT_STEPS = 6
_MAX_LINK_STEP = 2.0  # limits a row's Newton step on a logarithmic or logit scale
_INITIAL_PENALTY = 2.0  # all penalties are in units of the mean hessian
_PENALTY_RANGE = (1e-4, 1e9)
# By term kind: the degrees of freedom with which a term's variance is drawn to that of its kind.
_POOLING_WEIGHTS = np.array([0.0, 3.0, 0.5, 0.5, 0.3])
_RESOLUTION = 1 / 16  # the rounding step of all effects together, in standard deviations of noise


@dataclass(frozen=True, eq=False)
class AdditiveBase:
    """Both arrays are float64 (n_histogram_bins, n_outputs), and identical on all ranks."""

    effects: np.ndarray  # what a row in the bin adds to its margin
    covers: np.ndarray  # the sum of the hessians in the bin
    feature_order: list[int]  # by descending size of the effects; the first includes the intercept

    def predict_feature(self, bins: HostBins, feature_index: int) -> np.ndarray:
        """Return one feature's effects, of shape (n_outputs, n_rows)."""
        effects = self.effects[bins.bin_edges.bin_offsets[feature_index] :]
        return effects.take(bins.columns[feature_index], axis=0).T

    def predict_offsets(self, bins: HostBins) -> np.ndarray:
        """Return the sum of all features' effects, of shape (n_outputs, n_rows)."""
        offsets = self.predict_feature(bins, 0)
        for feature_index in range(1, len(bins.columns)):
            offsets += self.predict_feature(bins, feature_index)
        return offsets


class _Design:
    """The design matrix, as the product of the rows' bin indicators and the basis."""

    def __init__(self, bins: HostBins, columns: np.ndarray) -> None:
        self.communicator = bins.dataset.communicator
        n_features, n_rows = columns.shape
        bin_indices = (columns.T + bins.bin_edges.bin_offsets.astype(np.int32)).ravel()
        row_offsets = np.arange(n_rows + 1, dtype=np.int32) * n_features
        self._indicators = scipy.sparse.csr_array(
            (np.ones(len(bin_indices)), bin_indices, row_offsets),
            shape=(n_rows, len(bins.bin_edges.lower_edges)),
        )
        self._transposed_indicators = self._indicators.T
        self.n_rows = self.communicator.allreduce_sum(n_rows)
        self.row_counts = self.build_histogram(np.ones((n_rows, 1)))[:, 0].astype(np.int64)
        self.basis = build_additive_basis(bins.schema, bins.bin_edges, self.row_counts)
        self._transposed_basis = self.basis.matrix.T
        self._squared_basis: Any = self._transposed_basis.copy()
        self._squared_basis.data = np.ceil(np.square(self._squared_basis.data) / 2**13)

    def build_histogram(self, values: np.ndarray) -> np.ndarray:
        """Sum ``values`` (n_rows, n_outputs) by bin, over all ranks."""
        return multiply_exactly(self._transposed_indicators, values, _ROW_BITS, self.communicator)

    def compute_mean(self, values: np.ndarray) -> np.ndarray:
        """Average ``values`` (n_rows, n_outputs) over the rows of all ranks."""
        integers, units = round_to_integers(values, _ROW_BITS, self.communicator)
        return self.communicator.allreduce_sum(integers.sum(axis=0)) * units / self.n_rows

    def compute_effects(self, coefficients: np.ndarray) -> np.ndarray:
        return multiply_exactly(self.basis.matrix, coefficients, _BASIS_BITS) * BASIS_UNIT

    def multiply(self, coefficients: np.ndarray) -> np.ndarray:
        return multiply_exactly(self._indicators, self.compute_effects(coefficients), _ROW_BITS)

    def multiply_transposed(self, values: np.ndarray) -> np.ndarray:
        histogram = self.build_histogram(values)
        return multiply_exactly(self._transposed_basis, histogram, _BASIS_BITS) * BASIS_UNIT

    def compute_gram_diagonal(self, hess: np.ndarray) -> np.ndarray:
        diagonal = multiply_exactly(self._squared_basis, self.build_histogram(hess), _BASIS_BITS)
        return diagonal * (2**13 * BASIS_UNIT * BASIS_UNIT)


def _divide_or_zero(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    return np.where(denominator > 0, numerator, 0.0) / np.where(denominator > 0, denominator, 1.0)


def _solve_newton_step(
    design: _Design,
    hess: np.ndarray,
    penalties: np.ndarray,
    diagonal: np.ndarray,
    residual: np.ndarray,
) -> np.ndarray:
    """Approximate the solution of ``(X' diag(hess) X + diag(penalties)) step = residual``."""
    step = np.zeros_like(residual)
    direction = np.zeros_like(residual)
    previous_norm = np.zeros(residual.shape[1])
    for _ in range(_CONJUGATE_GRADIENT_STEPS):
        preconditioned = _divide_or_zero(residual, diagonal + penalties)
        norm = sum_rows(residual * preconditioned)
        direction = preconditioned + _divide_or_zero(norm, previous_norm) * direction
        product = design.multiply_transposed(hess * design.multiply(direction))
        product += penalties * direction
        length = _divide_or_zero(norm, sum_rows(direction * product))
        step += length * direction
        residual = residual - length * product
        previous_norm = norm
    return step


def _center_categories(design: _Design, coefficients: np.ndarray) -> None:
    """Move the mean of each categorical term to the intercept, which lowers only the penalty."""
    terms = design.basis.function_terms
    is_categorical = design.basis.term_kinds == CATEGORICAL
    for output_coefficients in coefficients.T:
        means = np.bincount(terms, output_coefficients) / np.bincount(terms) * is_categorical
        output_coefficients -= means[terms]
        output_coefficients[0] += sum_rows(means)


def _estimate_penalties(
    design: _Design, squared_coefficients: np.ndarray, degrees_of_freedom: np.ndarray
) -> np.ndarray:
    """Return each term's penalty, from values per function that are relative to the noise."""
    terms = design.basis.function_terms
    kinds = design.basis.term_kinds
    term_squares = np.bincount(terms, squared_coefficients)
    term_degrees = np.bincount(terms, degrees_of_freedom)
    term_degrees *= 1 - (kinds == CATEGORICAL) / np.bincount(terms)
    kind_variances = _divide_or_zero(
        np.bincount(kinds, term_squares), np.bincount(kinds, term_degrees)
    )
    pooling_weights = _POOLING_WEIGHTS[kinds]
    variances = _divide_or_zero(
        term_squares + pooling_weights * kind_variances[kinds], term_degrees + pooling_weights
    )
    min_penalty, max_penalty = _PENALTY_RANGE
    return 1 / np.clip(variances, 1 / max_penalty, 1 / min_penalty)


def _fit_coefficients(
    design: _Design, gradients: HostGradients, is_step_limited: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the coefficients, the rows' hessians, and each output's noise variance."""
    terms = design.basis.function_terms
    is_penalized = design.basis.term_kinds != INTERCEPT
    n_outputs = len(gradients.initial_margins)
    coefficients = np.zeros((len(terms), n_outputs))
    term_penalties = np.full(len(is_penalized), _INITIAL_PENALTY)
    for step_index in range(_NEWTON_STEPS):
        grad, true_hess = gradients.compute_gradients(design.multiply(coefficients))
        if step_index == 0:
            hess_unit = design.compute_mean(true_hess)
        grad, hess = _divide_or_zero(grad, hess_unit), _divide_or_zero(true_hess, hess_unit)
        variances = _divide_or_zero(design.compute_mean(grad * grad), design.compute_mean(hess))
        if is_step_limited:
            hess = np.maximum(hess, np.abs(grad) / _MAX_LINK_STEP)
        diagonal = design.compute_gram_diagonal(hess)
        if step_index > 0:
            degrees = _divide_or_zero(diagonal, diagonal + term_penalties[terms, None])
            variances /= np.maximum(1 - sum_rows(degrees) / design.n_rows, 0.25)
            squares = _divide_or_zero(coefficients * coefficients, variances)
            term_penalties = _estimate_penalties(design, sum_rows(squares.T), sum_rows(degrees.T))
        penalties = (term_penalties * is_penalized)[terms, None]
        residual = -design.multiply_transposed(grad) - penalties * coefficients
        coefficients += _solve_newton_step(design, hess, penalties, diagonal, residual)
        _center_categories(design, coefficients)
    return coefficients, true_hess, variances


def _make_monotone(effects: np.ndarray, direction: int) -> np.ndarray:
    """Return the mean of the tightest monotone upper and lower bounds of ``effects``."""
    upper_bounds = np.maximum.accumulate(direction * effects)
    lower_bounds = np.minimum.accumulate(direction * effects[::-1])[::-1]
    return direction * (upper_bounds + lower_bounds) / 2


def _assign_missing_effects(effects: np.ndarray) -> None:
    """Give missing values, which training lacked, the effects of the most neutral other bin."""
    if len(effects) > 1:
        effects[0] = effects[1 + np.abs(effects[1:]).argmin(axis=0), np.arange(effects.shape[1])]


def fit_additive_base(
    objective: Objective, bins: HostBins, base_margins: np.ndarray, directions: list[int] | None
) -> AdditiveBase:
    """Fit offsets from the initial margins of ``bins.dataset``. A collective operation.

    ``directions`` are the monotone constraints. The effects are rounded far below the noise, so
    that the tree of a weak feature has few leaves.
    """
    dataset, columns = bins.dataset, bins.columns
    n_features = len(columns)
    n_rows = dataset.communicator.allreduce_sum(dataset.num_row())
    if n_rows * n_features > _MAX_VALUES:
        is_sampled = is_row_sampled(
            dataset.compute_global_indices(np.arange(dataset.num_row())),
            derive_seed(objective.params.random_state, _SAMPLE_STREAM),
            np.float64(_MAX_VALUES / (n_rows * n_features)),
        )
        dataset, columns = dataset.take_rows(np.flatnonzero(is_sampled)), columns[:, is_sampled]
    design = _Design(bins, columns)
    gradients = HostGradients(objective, dataset, base_margins)
    is_step_limited = objective.get_response_link() in LOGARITHMIC_LINKS
    coefficients, hess, variances = _fit_coefficients(design, gradients, is_step_limited)

    if not np.isfinite(coefficients).all():
        raise ValueError(f"The additive base diverged for {objective.name}: set n_estimators")
    covers = design.build_histogram(hess) * (n_rows / design.n_rows)
    intercept = coefficients[0].copy()
    coefficients[0] = 0
    effects = design.compute_effects(coefficients)
    feature_effects = np.split(effects, bins.bin_edges.bin_offsets[1:])
    for feature_index, direction in enumerate(directions or ()):
        if direction:
            ordered_effects = feature_effects[feature_index][1:]
            ordered_effects[:] = _make_monotone(ordered_effects, direction)
    steps = np.sqrt(variances / n_features) * _RESOLUTION
    effects[:] = np.rint(_divide_or_zero(effects, steps)) * steps
    for feature_index, bin_offset in enumerate(bins.bin_edges.bin_offsets):
        if not design.row_counts[bin_offset]:
            _assign_missing_effects(feature_effects[feature_index])
    squares = sum_rows((covers * effects * effects).T)
    bin_features = np.repeat(np.arange(n_features), bins.bin_edges.bin_counts)
    feature_order = np.argsort(-np.bincount(bin_features, squares), kind="stable").tolist()
    feature_effects[feature_order[0]] += intercept
    return AdditiveBase(effects + 0.0, covers, feature_order)
