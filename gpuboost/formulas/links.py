"""Inverse link functions, which convert margins to predictions.

Each is an elementwise kernel over flattened (n_outputs, n_rows) ``margins`` and ``results``.
"""

from dataclasses import dataclass

import numpy as np

from gpuboost.codegen.tracer import F64, I64, F64Array, Formula, bind_formula, repeat_step
from gpuboost.formulas.math import exp, log, log1p, maximum

MIN_GAP = 1e-6  # between consecutive outputs of `CUMULATIVE_GAP_LINK`, as in XGBoost


def _compute_sigmoid(margin: F64) -> F64:
    return 1.0 / (1.0 + exp(-margin))


def _compute_expm1(margin: F64) -> F64:
    return np.where(np.abs(margin) < 1e-5, margin * (1.0 + 0.5 * margin), exp(margin) - 1.0)


def _compute_softplus(margin: F64) -> F64:
    return maximum(margin, 0.0) + log1p(exp(-np.abs(margin)))


def _compute_signed_square(margin: F64) -> F64:
    return margin * np.abs(margin)


def _compute_unit_step(margin: F64) -> F64:
    return (margin > 0.0).astype(np.float64)


def _transform_margin(
    flat_index: I64,
    margins: F64Array,
    results: F64Array,
    n_rows: I64,
    n_outputs: I64,
    transform: Formula,
) -> None:
    results[flat_index] = transform(margins[flat_index])


def _write_softmax(
    row_index: I64, margins: F64Array, results: F64Array, n_rows: I64, n_outputs: I64
) -> None:
    def update_maximum(output: I64, max_margin: F64, row_index: I64) -> tuple[F64]:
        return (maximum(margins[output * n_rows + row_index], max_margin),)

    def add_term(output: I64, total: F64, row_index: I64, max_margin: F64) -> tuple[F64]:
        term = exp(margins[output * n_rows + row_index] - max_margin)
        results[output * n_rows + row_index] = term
        return (total + term,)

    def normalize_term(output: I64, row_index: I64, total: F64) -> tuple:
        results[output * n_rows + row_index] = results[output * n_rows + row_index] / total
        return ()

    (max_margin,) = repeat_step(n_outputs, update_maximum, (margins[row_index],), row_index)
    (total,) = repeat_step(n_outputs, add_term, (0.0,), row_index, max_margin)
    repeat_step(n_outputs, normalize_term, (), row_index, total)


def _write_one_hot_argmax(
    row_index: I64, margins: F64Array, results: F64Array, n_rows: I64, n_outputs: I64
) -> None:
    """Write 1 for the first output that has the row's highest margin, and 0 for the others."""

    def update_argmax(output: I64, argmax: I64, row_index: I64) -> tuple[I64]:
        is_higher = margins[output * n_rows + row_index] > margins[argmax * n_rows + row_index]
        results[output * n_rows + row_index] = 0.0
        return (np.where(is_higher, output, argmax),)

    (argmax,) = repeat_step(n_outputs, update_argmax, (0,), row_index)
    results[argmax * n_rows + row_index] = 1.0


def _write_sorted_margins(
    row_index: I64, margins: F64Array, results: F64Array, n_rows: I64, n_outputs: I64
) -> None:
    """Write the row's margins in ascending order, by counting the predecessors of each."""

    def update_rank(
        other_output: I64, rank: I64, row_index: I64, output: I64, margin: F64
    ) -> tuple[I64]:
        other_margin = margins[other_output * n_rows + row_index]
        is_lower = other_margin < margin
        is_earlier_tie = (other_margin == margin) & (other_output < output)
        return (rank + (is_lower | is_earlier_tie).astype(np.int64),)

    def write_margin(output: I64, row_index: I64) -> tuple:
        margin = margins[output * n_rows + row_index]
        (rank,) = repeat_step(n_outputs, update_rank, (0,), row_index, output, margin)
        results[rank * n_rows + row_index] = margin
        return ()

    repeat_step(n_outputs, write_margin, (), row_index)


def compute_gap_and_slope(margin: F64) -> tuple[F64, F64]:
    """Return ``MIN_GAP`` plus the softplus of ``margin``, and the derivative of that."""
    decay = exp(-np.abs(margin))
    gap = MIN_GAP + maximum(margin, 0.0) + log(1.0 + decay)
    return gap, np.where(margin > 0.0, 1.0, decay) / (1.0 + decay)


def _write_cumulative_gaps(
    row_index: I64, margins: F64Array, results: F64Array, n_rows: I64, n_outputs: I64
) -> None:
    """Write the first margin, and for each later output the previous result plus its gap."""

    def add_gap(gap_index: I64, total: F64, row_index: I64) -> tuple[F64]:
        index = (gap_index + 1) * n_rows + row_index
        gap, _ = compute_gap_and_slope(margins[index])
        results[index] = total + gap
        return (total + gap,)

    results[row_index] = margins[row_index]
    repeat_step(n_outputs - 1, add_gap, (margins[row_index],), row_index)


@dataclass(frozen=True, eq=False)
class Link:
    """An inverse link function. Instances are compared by identity."""

    kernel: Formula | None  # (index, margins, results, n_rows, n_outputs); None for the identity
    is_row_wise: bool = False  # whether an item is a row with all its outputs, or a single margin


IDENTITY_LINK = Link(None)
SIGMOID_LINK = Link(bind_formula(_transform_margin, transform=_compute_sigmoid))
EXP_LINK = Link(bind_formula(_transform_margin, transform=exp))
EXPM1_LINK = Link(bind_formula(_transform_margin, transform=_compute_expm1))
SOFTPLUS_LINK = Link(bind_formula(_transform_margin, transform=_compute_softplus))
SIGNED_SQUARE_LINK = Link(bind_formula(_transform_margin, transform=_compute_signed_square))
STEP_LINK = Link(bind_formula(_transform_margin, transform=_compute_unit_step))
SOFTMAX_LINK = Link(_write_softmax, is_row_wise=True)
ARGMAX_LINK = Link(_write_one_hot_argmax, is_row_wise=True)
SORT_LINK = Link(_write_sorted_margins, is_row_wise=True)  # prevents quantile crossing
CUMULATIVE_GAP_LINK = Link(_write_cumulative_gaps, is_row_wise=True)  # prevents expectile crossing
