"""``partition_rows``. The protocol exposes row counts, and the rows only through their sums."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpuboost.backends.protocol import HistogramBatch
from tests.backends.primitives.driver import CASES, TreeDriver, make_case
from tests.backends.primitives.reference import compute_row_masks

# One row is never partitioned. Backends differ in whether they count the rows outside a subsample.
EXCLUDED_CASES = {"1_rows", "subsample"}


@pytest.mark.parametrize("case_name", [name for name in CASES if name not in EXCLUDED_CASES])
def test_row_counts_equal_boolean_mask_counts(backend, case_name):
    case = CASES[case_name]
    driver = TreeDriver(backend, case)
    for batch in driver.search_batches():
        if batch > 0:
            node_indices = driver.get_node_indices(batch)
            row_masks = compute_row_masks(driver, driver.download_nodes(batch), case.bins)
            row_counts = backend.download_array(driver.workspace.node_row_counts)
            assert_array_equal(row_counts[: len(node_indices)], row_masks[node_indices].sum(axis=1))


@pytest.mark.parametrize("implicit_bin", [None, 0, 1], ids=["dense", "sparse_missing", "sparse"])
@pytest.mark.parametrize(
    ("missing_grad", "expected_row_counts"), [(-1, [17, 16]), (1, [1, 32])], ids=["left", "right"]
)
def test_missing_values_follow_default_direction(
    backend, implicit_bin, missing_grad, expected_row_counts
):
    bins = np.array([0, 2] * 16 + [1])
    grad = np.array([missing_grad, -1, 1])[bins]
    case = make_case([bins], [3], [[grad, np.ones(33)]], implicit_bin=implicit_bin)
    driver = TreeDriver(backend, case)
    workspace = driver.workspace
    driver.initialize_trees()
    histogram_batch = HistogramBatch(0, 0, 1, 0, False)
    backend.build_histograms(workspace, histogram_batch)
    backend.find_splits(workspace, histogram_batch)
    backend.apply_splits(workspace, 0, None)
    backend.partition_rows(workspace, 1, 2)
    assert backend.download_array(workspace.node_row_counts)[:2].tolist() == expected_row_counts
