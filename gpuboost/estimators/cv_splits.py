"""Convert the ``cv`` parameter and the ``groups`` argument to per-row fields of a dataset."""

import numbers
from collections.abc import Iterable
from typing import Any

import numpy as np

from gpuboost.data import label_validation
from gpuboost.data.dataset import Dataset
from gpuboost.data.split import TRAINING_ROLE, VALIDATION_ROLE
from gpuboost.parameters.validation import validate_integer

_MAX_FOLD_COUNT = 100


def parse_fold_count(cv: Any) -> int | None:
    """Validate the type of ``cv``. Return it if it is a number of folds, and otherwise None."""
    if isinstance(cv, numbers.Integral):
        return validate_integer("cv", cv, 2, _MAX_FOLD_COUNT)
    is_valid = cv is None or hasattr(cv, "split") or isinstance(cv, Iterable)
    if not is_valid or isinstance(cv, str | bytes | type):
        raise TypeError(
            "cv must be an integer, a scikit-learn splitter or an iterable of (training indices, "
            f"validation indices), not {cv!r}"
        )
    return None


def _validate_row_indices(indices: Any, n_rows: int, description: str) -> np.ndarray:
    """Return distinct row indices, from indices or from a Boolean mask."""
    indices = np.asarray(indices)
    if indices.dtype == bool and indices.shape == (n_rows,):
        indices = np.flatnonzero(indices)
    if not indices.size:
        raise ValueError(f"{description} is empty")
    if indices.ndim != 1 or indices.dtype.kind not in "iu":
        raise TypeError(f"{description} must be a 1-D array of row indices")
    if not 0 <= indices.min() <= indices.max() < n_rows:
        raise ValueError(f"{description} has an index outside the {n_rows} rows of X")
    if np.bincount(indices.astype(np.intp)).max() > 1:
        raise ValueError(f"{description} has a repeated index")
    return indices


def compute_split_roles(cv: Any, X: Any, y: Any, groups: Any, n_rows: int) -> np.ndarray:
    """Return ``Dataset.split_roles`` for a splitter or an iterable of splits."""
    splits = cv.split(X, y, groups) if hasattr(cv, "split") else cv
    role_columns = []
    for split_index, split in enumerate(splits):
        name = f"split {split_index} of cv"
        if not hasattr(split, "__len__") or len(split) != 2:
            raise TypeError(f"The {name} must be (training indices, validation indices)")
        training_rows = _validate_row_indices(split[0], n_rows, f"The training set in {name}")
        validation_rows = _validate_row_indices(split[1], n_rows, f"The validation set in {name}")
        roles = np.zeros(n_rows, np.int8)
        roles[training_rows] = TRAINING_ROLE
        if roles[validation_rows].any():
            raise ValueError(f"The training set and the validation set in {name} share a row")
        roles[validation_rows] = VALIDATION_ROLE
        role_columns.append(roles)
    if not role_columns:
        raise ValueError("cv has no splits. A generator can be read only once: pass a list")
    return np.column_stack(role_columns)


def encode_groups(groups: Any, n_rows: int) -> np.ndarray:
    """Return ``Dataset.split_group_ids`` for the ``groups`` argument."""
    return label_validation.encode_query_ids(groups, n_rows, "groups")


def set_split_fields(dataset: Dataset, group_ids: Any, roles: Any) -> None:
    """Set the results of ``encode_groups`` and ``compute_split_roles``. Either may be None."""
    if roles is not None and roles.ndim == 1:  # Dask's partitions flatten a single column
        roles = roles[:, None]
    if dataset.group_ids is not None:
        _, first_rows = np.unique(dataset.group_ids, return_index=True)
        for name, values in (("groups", group_ids), ("cv", roles)):
            if values is not None and (values != values[first_rows[dataset.group_ids]]).any():
                raise ValueError(f"{name} separates the rows of a query, which must stay together")
    dataset.split_group_ids = group_ids
    dataset.split_roles = roles
