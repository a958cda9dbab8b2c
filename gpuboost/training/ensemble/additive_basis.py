"""The basis functions of the additive base. Each is a function of one feature's bin index.

A *term* is a set of basis functions that share a penalty. An ordered feature has a linear term and
two smooth terms, which are orthogonal over the training rows. An unordered feature has one term,
with an indicator function per category.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from gpuboost.data.bin_edges import BinEdges
from gpuboost.data.schema import Schema
from gpuboost.training.ensemble.exact_algebra import sum_rows

INTERCEPT, LINEAR, LOW_DEGREE, HIGH_DEGREE, CATEGORICAL = range(5)  # the kinds of terms
BASIS_UNIT = 2.0**-8
_MAX_BASIS_VALUE = 32.0
_MAX_STANDARD_SCORE = 4.0  # limits the leverage of outliers on a linear term
_POLYNOMIAL_DEGREE = 10
_MAX_LOW_DEGREE = 3
_MIN_VARIANCE = 1e-6  # a function with less is a combination of the previous ones


class _Term(NamedTuple):
    kind: int
    n_functions: int
    # The nonzero values of its functions.
    bin_indices: np.ndarray
    function_indices: np.ndarray
    values: np.ndarray


@dataclass(frozen=True, eq=False)
class AdditiveBasis:
    """Function 0 is the intercept. It is a function of the first feature."""

    matrix: Any  # sparse (n_histogram_bins, n_functions), in integer multiples of `BASIS_UNIT`
    function_terms: np.ndarray  # (n_functions,): the term index of each function
    term_kinds: np.ndarray  # (n_terms,)


def _standardize(values: np.ndarray, fractions: np.ndarray) -> np.ndarray:
    """Return ``values`` with mean 0 and variance 1, given each one's fraction of the rows."""
    values = values / (np.abs(values).max() or 1.0)
    values = values - sum_rows(values * fractions)
    return values / (np.sqrt(sum_rows(values * values * fractions)) or 1.0)


def _get_bin_values(bin_edges: BinEdges, feature_index: int, is_numeric: bool) -> np.ndarray:
    """Return a finite feature value for each bin other than the missing-value bin."""
    offset = bin_edges.bin_offsets[feature_index]
    n_values = bin_edges.bin_counts[feature_index] - 1
    if not is_numeric or n_values <= 2:
        return np.arange(n_values, dtype=np.float64)
    values = bin_edges.lower_edges[offset + 1 : offset + 1 + n_values].copy()
    values[0] = bin_edges.previous_values[offset + 2]
    finite_values = values[np.isfinite(values)]
    return np.clip(values, finite_values[0], finite_values[-1])


def _build_ordered_functions(values: np.ndarray, fractions: np.ndarray) -> np.ndarray:
    """Return the linear function, and then smooth ones, as columns that are orthogonal.

    The smooth functions are Legendre polynomials of the value's rank. Their amplitude falls with
    the degree, so that one penalty shrinks the rougher ones more.
    """
    scores = np.clip(_standardize(values, fractions), -_MAX_STANDARD_SCORE, _MAX_STANDARD_SCORE)
    n_bins = len(values)
    ranks = 2 * np.cumsum(fractions) - fractions - 1
    degree = min(_POLYNOMIAL_DEGREE, n_bins - 1) if n_bins > 2 else 0
    polynomials = [np.ones(n_bins), ranks]
    for k in range(1, degree):
        polynomials.append(
            ((2 * k + 1) * ranks * polynomials[k] - k * polynomials[k - 1]) / (k + 1)
        )
    functions = np.stack(
        [polynomials[0], _standardize(scores, fractions), *polynomials[1 : degree + 1]], axis=1
    )
    for index in range(functions.shape[1]):  # modified Gram-Schmidt
        function = functions[:, index : index + 1]
        products = sum_rows(function * fractions[:, None] * functions[:, index:])
        if products[0] < _MIN_VARIANCE:
            function[:] = 0
        else:
            functions[:, index + 1 :] -= function * (products[1:] / products[0])
    degrees = np.arange(1, degree + 1)
    functions[:, 2:] *= np.sqrt(2.0 * degrees + 1) / np.maximum(degrees, 2)
    return functions[:, 1:]


def _create_dense_term(kind: int, functions: np.ndarray, first_bin: int) -> _Term:
    """``functions`` has one row for each bin from ``first_bin``."""
    functions = functions[:, functions.any(axis=0)]
    bin_indices, function_indices = np.nonzero(functions)
    values = functions[bin_indices, function_indices]
    return _Term(kind, functions.shape[1], first_bin + bin_indices, function_indices, values)


def _build_feature_terms(
    schema: Schema, bin_edges: BinEdges, feature_index: int, row_counts: np.ndarray
) -> list[_Term]:
    """``row_counts`` is the number of rows in each of the feature's bins."""
    offset = bin_edges.bin_offsets[feature_index]
    column = schema.columns[feature_index]
    occupied_bins = np.flatnonzero(row_counts)
    n_occupied = len(occupied_bins)
    if n_occupied < 2:
        return []
    fractions = row_counts / row_counts.sum()
    if column.kind == "category" and n_occupied > 2:
        indices = np.arange(n_occupied)
        return [
            _Term(CATEGORICAL, n_occupied, offset + occupied_bins, indices, np.ones(n_occupied))
        ]
    if n_occupied == 2 and (column.kind == "category" or row_counts[0]):
        indicator = np.zeros((len(row_counts), 1))
        indicator[occupied_bins, 0] = _standardize(np.arange(2.0), fractions[occupied_bins])
        return [_create_dense_term(LINEAR, indicator, offset)]

    values = _get_bin_values(bin_edges, feature_index, column.is_numeric)
    functions = _build_ordered_functions(values, row_counts[1:] / row_counts[1:].sum())
    terms = [
        _create_dense_term(LINEAR, functions[:, :1], offset + 1),
        _create_dense_term(LOW_DEGREE, functions[:, 1 : 1 + _MAX_LOW_DEGREE], offset + 1),
        _create_dense_term(HIGH_DEGREE, functions[:, 1 + _MAX_LOW_DEGREE :], offset + 1),
    ]
    if row_counts[0]:
        is_missing = (np.arange(len(row_counts)) == 0).astype(np.float64)
        terms.append(
            _create_dense_term(LINEAR, _standardize(is_missing, fractions)[:, None], offset)
        )
    return [term for term in terms if term.n_functions]


def build_additive_basis(
    schema: Schema, bin_edges: BinEdges, row_counts: np.ndarray
) -> AdditiveBasis:
    """``row_counts`` is the integer number of training rows in each histogram bin."""
    terms = [_create_dense_term(INTERCEPT, np.ones((bin_edges.bin_counts[0], 1)), 0)]
    for feature_index, counts in enumerate(np.split(row_counts, bin_edges.bin_offsets[1:])):
        terms += _build_feature_terms(schema, bin_edges, feature_index, counts)
    function_counts = [term.n_functions for term in terms]
    function_offsets = np.cumsum([0, *function_counts])
    values = np.concatenate([term.values for term in terms])
    values = np.rint(np.clip(values, -_MAX_BASIS_VALUE, _MAX_BASIS_VALUE) / BASIS_UNIT)
    bin_indices = np.concatenate([term.bin_indices for term in terms])
    function_indices = np.concatenate(
        [term.function_indices + function_offsets[index] for index, term in enumerate(terms)]
    )
    shape = (len(row_counts), function_offsets[-1])
    return AdditiveBasis(
        scipy.sparse.csr_array((values, (bin_indices, function_indices)), shape=shape),
        np.repeat(np.arange(len(terms)), function_counts),
        np.array([term.kind for term in terms]),
    )
