"""Validation of per-row metadata: numeric labels, weights, base margins and query groups.

Throughout, ``name`` is the argument name that error messages use.
"""

from typing import Any

import numpy as np

from gpuboost.collective.communicator import LOCAL_COMMUNICATOR, Communicator
from gpuboost.data.adapters.columns import is_missing
from gpuboost.data.reductions import compute_max_abs
from gpuboost.utils.device_arrays import to_host

# Bounds on the largest absolute value. Within them, no split gain overflows or underflows float64.
LABEL_RANGE = 1e-75, 1e75
WEIGHT_RANGE = 1e-30, 1e30


def to_row_array(values: Any, name: str, n_rows: int | None, allow_2d: bool = False) -> np.ndarray:
    """Return a host array of shape (n_rows,) or, with ``allow_2d``, (n_rows, n_columns).

    A single column is flattened. If ``n_rows`` is None, the length is not checked.
    """
    if np.ma.is_masked(values):
        raise ValueError(f"{name} has masked (missing) values")
    try:
        array = np.asarray(to_host(values))
    except ValueError as error:
        raise ValueError(
            f"{name} must have the same number of values in each row: {error}"
        ) from None
    if array.dtype.kind == "U" and isinstance(values, list | tuple):
        array = np.asarray(values, dtype=object)  # otherwise NaN among strings becomes "nan"
    if array.dtype.kind == "c":
        raise ValueError(f"Complex data not supported: {name} has dtype {array.dtype}")
    is_single_column = array.shape[1:] == (1,)
    is_allowed_matrix = allow_2d and array.ndim == 2 and array.shape[1] > 0
    if not (array.ndim == 1 or is_single_column or is_allowed_matrix):
        expected_dimensions = "1-D or 2-D" if allow_2d else "1-D"
        raise ValueError(f"{name} has shape {array.shape}, but must be {expected_dimensions}")
    if n_rows is not None and len(array) != n_rows:
        raise ValueError(f"{name} has shape {array.shape}, but X has {n_rows} rows")
    return array[:, 0] if is_single_column else array


def check_row_values(
    name: str, values: np.ndarray, is_invalid: np.ndarray, requirement: str
) -> None:
    """Raise a ``ValueError`` with ``requirement`` and the first row set in ``is_invalid``."""
    if is_invalid.any():
        index = np.unravel_index(is_invalid.argmax(), is_invalid.shape)
        raise ValueError(f"{name} {requirement}, but row {index[0]} is {values[index]}")


def check_no_missing(name: str, objects: np.ndarray) -> None:
    """Raise a ``ValueError`` if an object array contains None, NaN, NA or NaT."""
    missing_mask = np.vectorize(is_missing, otypes=[bool])(objects)
    check_row_values(name, objects, missing_mask, "must not be missing")


def validate_numeric_array(
    values: Any,
    name: str,
    n_rows: int | None,
    *,
    allow_2d: bool = False,
    require_finite: bool = True,
    max_abs: float = LABEL_RANGE[1],
) -> np.ndarray:
    """Return a float64 copy without NaN, in which no finite absolute value exceeds ``max_abs``."""
    array = to_row_array(values, name, n_rows, allow_2d)
    if array.dtype.kind == "O":
        check_no_missing(name, array)
    if array.dtype.kind not in "biufO":
        raise TypeError(f"{name} must hold numbers, not dtype {array.dtype}")
    try:
        array = array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must hold numbers: {error}") from None
    if not -max_abs <= array.min(initial=0) <= array.max(initial=0) <= max_abs:
        check_row_values(name, array, np.isnan(array), "must not contain NaN")
        if require_finite:
            check_row_values(name, array, np.isinf(array), "must not contain infinity")
        is_too_large = np.isfinite(array) & (np.abs(array) > max_abs)
        requirement = f"must be at most {max_abs:g} in absolute value"
        check_row_values(name, array, is_too_large, requirement)
    return array


def check_min_magnitude(
    name: str,
    values: np.ndarray,
    min_magnitude: float,
    communicator: Communicator = LOCAL_COMMUNICATOR,
) -> None:
    """Raise a ``ValueError`` if the largest absolute value is in (0, ``min_magnitude``)."""
    if 0 < compute_max_abs(values, communicator) < min_magnitude:
        raise ValueError(
            f"{name} is below {min_magnitude:g} in absolute value in every row: rescale it"
        )


def validate_base_margin(values: Any, n_rows: int) -> np.ndarray:
    """Return an array of shape (n_rows, n_outputs). As in XGBoost, a flat input is row-major."""
    array = validate_numeric_array(values, "base_margin", None, allow_2d=True)
    is_flattened = array.ndim == 1 and n_rows > 0 and len(array) % n_rows == 0
    if len(array) != n_rows and not is_flattened:
        raise ValueError(f"base_margin has shape {array.shape}, but X has {n_rows} rows")
    if n_rows == 0:  # `reshape` cannot infer a dimension of an empty array
        return array if array.ndim == 2 else array.reshape(0, 1)
    return array.reshape(n_rows, -1)


def validate_weight_array(values: Any, name: str) -> np.ndarray:
    """Return a float64 copy of non-negative weights. The length is not checked."""
    array = validate_numeric_array(values, name, None, max_abs=WEIGHT_RANGE[1])
    check_row_values(name, array, array < 0, "must not be negative")
    return array


def validate_feature_weights(values: Any, n_columns: int) -> np.ndarray | None:
    """Return a float64 copy of one non-negative weight per column, or None if there are none."""
    weights = validate_weight_array(values, "feature_weights")
    if len(weights) not in (0, n_columns):
        raise ValueError(
            f"feature_weights has {len(weights)} values, but X has {n_columns} columns"
        )
    return weights if len(weights) else None


def expand_row_weights(
    weights: np.ndarray | None, name: str, n_rows: int, group_ids: np.ndarray | None
) -> np.ndarray | None:
    """Return one weight per row from per-row or per-group ``weights``, or None if all are 1."""
    if weights is None:
        return None
    if group_ids is not None and n_rows:
        n_groups = group_ids.max() + 1
        if len(weights) == n_groups:
            weights = weights[group_ids]
        elif len(weights) != n_rows:
            raise ValueError(f"{name} has {len(weights)} values, but there are {n_groups} queries")
        # Groups are numbered in order of appearance, so the running maximum increases exactly at
        # the first row of each group.
        first_row_indices = np.searchsorted(np.maximum.accumulate(group_ids), np.arange(n_groups))
        is_mismatched = weights != weights[first_row_indices][group_ids]
        check_row_values(name, weights, is_mismatched, "must be equal within a query")
    if len(weights) != n_rows:
        raise ValueError(
            f"{name} has shape {weights.shape}, but X has {n_rows} rows: "
            "pass one sample weight per row"
        )
    if weights.min(initial=1) == 1 and weights.max(initial=1) == 1:
        return None
    return weights


def expand_group_sizes(group: Any, n_rows: int) -> np.ndarray:
    """Return each row's group ID, from the row counts of consecutive query groups."""
    group_sizes = validate_numeric_array(group, "group", None)
    is_invalid = (group_sizes < 1) | (group_sizes != np.rint(group_sizes))
    check_row_values("group", group_sizes, is_invalid, "must contain positive integer row counts")
    if group_sizes.sum() != n_rows:
        raise ValueError(f"group sums to {group_sizes.sum():.0f} rows, but X has {n_rows}")
    return np.repeat(np.arange(len(group_sizes)), group_sizes.astype(np.intp))


def encode_query_ids(qid: Any, n_rows: int, name: str = "qid") -> np.ndarray:
    """Return each row's group ID: 0, 1, 2 and so on, in order of first appearance in ``qid``."""
    query_ids = to_row_array(qid, name, n_rows)
    if query_ids.dtype.kind == "O":
        check_no_missing(name, query_ids)
    elif query_ids.dtype.kind in "fMm":
        check_row_values(name, query_ids, np.isnan(query_ids), "must not be missing")

    # For numeric IDs, only the first row of each run of equal IDs is sorted.
    run_offsets = None
    if query_ids.dtype.kind in "biuf" and len(query_ids):
        run_offsets = np.flatnonzero(np.append(True, query_ids[1:] != query_ids[:-1]))
    run_ids = query_ids if run_offsets is None else query_ids[run_offsets]
    try:
        _, first_indices, codes = np.unique(run_ids, return_index=True, return_inverse=True)
    except TypeError as error:
        raise TypeError(f"{name} must contain values of one type: {error}") from None
    group_ids = np.argsort(np.argsort(first_indices))[codes]
    if run_offsets is None:
        return group_ids
    return np.repeat(group_ids, np.diff(run_offsets, append=len(query_ids)))


def validate_label_bounds(
    label: np.ndarray | None,
    lower_bounds: np.ndarray | None,
    upper_bounds: np.ndarray | None,
    name: str,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the bounds of survival times. Without bounds, ``label`` holds uncensored times."""
    if lower_bounds is None and upper_bounds is None and label is not None and label.ndim == 1:
        lower_bounds = upper_bounds = label
    if lower_bounds is None or upper_bounds is None:
        raise ValueError(f"survival:aft needs label_lower_bound and label_upper_bound, or {name}")
    lower_bounds = np.where(lower_bounds == -np.inf, 0.0, lower_bounds)  # both mean left-censored
    is_valid = (
        (lower_bounds >= 0)
        & (lower_bounds < np.inf)
        & (upper_bounds >= lower_bounds)
        & (upper_bounds > 0)
    )
    if not is_valid.all():
        row_index = is_valid.argmin()
        raise ValueError(
            f"{name} must be times with 0 <= lower bound <= upper bound and a positive upper "
            f"bound, but row {row_index} is [{lower_bounds[row_index]}, {upper_bounds[row_index]}]"
        )
    return lower_bounds, upper_bounds
