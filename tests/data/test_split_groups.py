"""The detection of duplicates and runs, and the splits that keep them together."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from scipy.signal import lfilter
from sklearn.datasets import make_blobs

from gpuboost import DMatrix
from gpuboost.data import split_groups
from gpuboost.data.folds import count_independent_rows, split_into_folds
from gpuboost.data.split_groups import attach_split_groups
from tests.datasets import make_linear_data

X, Y = make_linear_data(300, 8)
REPEATED_ROWS = np.repeat(np.arange(300), 4)
SHUFFLED_ROWS = np.random.default_rng(0).permutation(REPEATED_ROWS)
NOISE = np.random.default_rng(1).normal(size=(1200, 8))


def find_groups(X, y, has_classes=False, **fields):
    return attach_split_groups(DMatrix(X, y, **fields), has_classes).split_group_ids


def assert_groups_contain(group_ids, source_rows, min_group_count):
    assert (pd.Series(group_ids).groupby(source_rows).nunique() == 1).all()
    assert len(np.unique(group_ids)) >= min_group_count


@pytest.mark.parametrize("n_columns", [1, 8])
def test_shuffled_duplicates_share_a_group(n_columns):
    group_ids = find_groups(X[SHUFFLED_ROWS, :n_columns], Y[SHUFFLED_ROWS])
    assert_groups_contain(group_ids, SHUFFLED_ROWS, 300)


@pytest.mark.parametrize("n_varying_columns", [0, 4])
def test_runs_of_near_duplicates_share_a_group(n_varying_columns):
    noise_scales = np.where(np.arange(8) < n_varying_columns, 30, 0.05)
    group_ids = find_groups(X[REPEATED_ROWS] + noise_scales * NOISE, Y[REPEATED_ROWS])
    assert_groups_contain(group_ids, REPEATED_ROWS, 200)


def test_duplicate_of_one_row_joins_its_run():
    rows = np.append(np.arange(1200), np.arange(0, 100, 7))
    group_ids = find_groups((X[REPEATED_ROWS] + 0.05 * NOISE)[rows], Y[REPEATED_ROWS][rows])
    assert_groups_contain(group_ids, REPEATED_ROWS[rows], 200)


def test_sample_of_large_table_finds_duplicates_and_runs(monkeypatch):
    monkeypatch.setattr(split_groups, "_MIN_SAMPLE_ROWS", 400)
    monkeypatch.setattr(split_groups, "_SAMPLE_SIZE_FACTOR", 0)
    assert_groups_contain(find_groups(X[SHUFFLED_ROWS], Y[SHUFFLED_ROWS]), SHUFFLED_ROWS, 300)
    group_ids = find_groups(X[REPEATED_ROWS] + 0.05 * NOISE, Y[REPEATED_ROWS])
    assert_groups_contain(group_ids, REPEATED_ROWS, 200)


GRID = np.digitize(NOISE[:, :3], [-1, -0.5, 0, 0.5, 1])
UNRELATED_TABLES = {
    "independent": (NOISE, NOISE[:, 0]),
    "sorted by feature": (NOISE[np.argsort(NOISE[:, 0])], NOISE[:, 0]),
    "time series": (lfilter([1], [1, -0.9], NOISE, axis=0), NOISE[:, 0]),
    "random walk": (NOISE.cumsum(axis=0), NOISE[:, 0]),
    "discrete": (GRID, GRID.sum(axis=1)),
    "discrete and sorted": (GRID[np.lexsort(GRID.T)], NOISE[:, 4]),
    "few distinct rows": (X[np.arange(1200) % 20], Y[np.arange(1200) % 20]),
    "frequent rows with noisy labels": (X[np.arange(1200) % 60], NOISE[:, 0]),
}


@pytest.mark.parametrize("name", UNRELATED_TABLES)
def test_rows_that_are_not_copies_are_not_grouped(name):
    assert find_groups(*UNRELATED_TABLES[name]) is None


@pytest.mark.parametrize("n_classes", [3, 50])
def test_table_sorted_by_class_is_not_grouped(n_classes):
    blobs, classes = make_blobs(1000, 10, centers=n_classes, shuffle=False, random_state=0)
    assert find_groups(blobs, classes, has_classes=True) is None


@pytest.mark.parametrize("missing", [None, 0])
def test_groups_are_equal_for_every_container(missing):
    rng = np.random.default_rng(0)
    wide = (rng.random((100, 200)) * (rng.random((100, 200)) < 0.2))[REPEATED_ROWS[:400]]
    wide[::2] *= 1 + 0.01 * rng.random((200, 200))
    y = Y[REPEATED_ROWS[:400]]
    expected = find_groups(wide, y, missing=missing)
    assert_groups_contain(expected, REPEATED_ROWS[:400], 80)
    batches = [(wide[start : start + 70], y[start : start + 70]) for start in range(0, 400, 70)]
    for data, label in [
        (scipy.sparse.csr_array(wide), y),
        (pd.DataFrame(wide), y),
        (batches, None),
    ]:
        np.testing.assert_array_equal(find_groups(data, label, missing=missing), expected)


@pytest.mark.parametrize(("n_folds", "sample_fraction"), [(1, 1), (5, 1), (3, 0.5)])
def test_folds_keep_groups_together_and_are_stratified(n_folds, sample_fraction):
    y = (np.quantile(Y, 0.96) < Y)[SHUFFLED_ROWS]
    dataset = attach_split_groups(DMatrix(X[SHUFFLED_ROWS], y), has_classes=True)
    assert count_independent_rows(dataset) == 300
    folds = split_into_folds(dataset, n_folds, 0, True, sample_fraction)
    assert len(folds) == n_folds
    for training_rows, validation_rows in folds:
        assert set(SHUFFLED_ROWS[training_rows]).isdisjoint(SHUFFLED_ROWS[validation_rows])
        assert y[validation_rows].sum() / 4 in (2, 3, 4)
