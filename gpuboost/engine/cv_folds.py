"""The folds of ``cv``. For the same ``seed``, they have the same rows as XGBoost's."""

import numpy as np

from gpuboost.data.dataset import Dataset


def _assign_consecutive_folds(n_units: int, n_folds: int, seed: int | None) -> np.ndarray:
    """Shuffle the units, and give each fold a range of them. The first ranges are the longer."""
    fold_sizes = n_units // n_folds + (np.arange(n_folds) < n_units % n_folds)
    unit_order = slice(None) if seed is None else np.random.RandomState(seed).permutation(n_units)
    unit_folds = np.empty(n_units, np.intp)
    unit_folds[unit_order] = np.arange(n_folds).repeat(fold_sizes)
    return unit_folds


def _assign_stratified_folds(dataset: Dataset, n_folds: int, seed: int | None) -> np.ndarray:
    from sklearn.model_selection import StratifiedKFold  # slow to import

    if dataset.group_ids is not None or dataset.label is None or dataset.label.ndim != 1:
        raise ValueError("stratified requires one column of labels, and no query groups")
    _, classes, class_counts = np.unique(dataset.label, return_inverse=True, return_counts=True)
    if class_counts.max() < n_folds:
        raise ValueError(
            f"stratified requires a class with at least nfold={n_folds} rows, "
            f"but the largest has {class_counts.max()}"
        )
    splitter = StratifiedKFold(n_folds, shuffle=seed is not None, random_state=seed)
    row_folds = np.empty(len(classes), np.intp)
    for fold_index, (_, test_rows) in enumerate(splitter.split(classes, classes)):
        row_folds[test_rows] = fold_index
    return row_folds


def compute_fold_indices(
    dataset: Dataset, n_folds: int, seed: int | None, stratify: bool
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the training and the test row indices of each fold.

    The unit that is assigned to a fold is a query group, or else a row. A ``seed`` of None disables
    shuffling. The rows of each query group are consecutive in the result.
    """
    n_units = dataset.num_row() if dataset.group_ids is None else int(dataset.group_ids.max()) + 1
    if n_folds > n_units:
        raise ValueError(f"nfold is {n_folds}, but there are only {n_units} rows or queries")
    if seed is not None:
        seed %= 2**32  # the range of `RandomState`
    if stratify:
        unit_folds = _assign_stratified_folds(dataset, n_folds, seed)
    else:
        unit_folds = _assign_consecutive_folds(n_units, n_folds, seed)
    if dataset.group_ids is None:
        row_indices = np.arange(n_units)
        row_folds = unit_folds
    else:
        row_indices = np.argsort(dataset.group_ids, kind="stable")
        row_folds = unit_folds[dataset.group_ids[row_indices]]
    test_masks = (row_folds == fold_index for fold_index in range(n_folds))
    return [(row_indices[~is_test], row_indices[is_test]) for is_test in test_masks]
