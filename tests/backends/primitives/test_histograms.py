"""``build_histograms``, and the sibling subtraction that ``find_splits`` completes."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpuboost.backends.protocol import HistogramBatch
from tests.backends.primitives.driver import CASES, TreeDriver, make_case, make_random_case
from tests.backends.primitives.reference import compute_histograms, compute_row_masks


def download_histograms(driver):
    """Return all slots as (n_slots, n_histogram_bins, 2), from any backend's layout."""
    view = driver.backend.download_array(driver.backend.get_histogram_view(driver.workspace))
    if view.ndim == 3:
        return view
    if view.shape[1] == driver.workspace.n_histogram_bins:  # words of (grad << 32) + hess
        return np.stack([view >> 32, view & 0xFFFFFFFF], axis=2)
    return np.stack(np.split(view, 2, axis=1), axis=2)  # all gradient sums, then all hessian sums


def assert_histograms_equal_reference(driver, batch, node_indices):
    nodes = driver.download_nodes(batch)
    histograms = download_histograms(driver)
    expected = compute_histograms(driver, nodes)
    min_split_cover = 2 * driver.case.params.min_child_weight
    for node_index in node_indices:
        node = nodes[node_index]
        if batch == 0 or node["cover"] >= min_split_cover:  # a backend may skip other nodes
            assert_array_equal(histograms[node["slot"]], expected[node_index], f"{node_index=}")


def assert_root_histograms_equal_reference(driver):
    driver.initialize_trees()
    histogram_batch = HistogramBatch(0, 0, driver.tree_group.n_trees, 0, False)
    driver.backend.build_histograms(driver.workspace, histogram_batch)
    assert_histograms_equal_reference(driver, 0, driver.get_node_indices(0))


def test_built_and_subtracted_histograms_equal_row_sums(backend, case):
    driver = TreeDriver(backend, case)
    for batch in driver.search_batches():
        assert_histograms_equal_reference(driver, batch, driver.get_node_indices(batch))


@pytest.mark.parametrize("case_name", ["1025_rows", "700_bins", "sparse_zero"])
def test_reused_slots_are_overwritten_without_subtraction(backend, case_name):
    driver = TreeDriver(backend, CASES[case_name])
    for batch in driver.search_batches(uses_subtraction=False):
        assert_histograms_equal_reference(driver, batch, driver.get_node_indices(batch))


def test_features_in_several_tiles_are_all_summed(backend):
    case = make_random_case(1025, bin_counts=(3, 4, 200, 256) * 17)
    assert_root_histograms_equal_reference(TreeDriver(backend, case))


def test_sums_beyond_32_bits_do_not_overflow(backend):
    gradients = np.full((1, 2, 1025), 0.99)
    gradients[0, 0] *= -1
    case = make_case(np.ones((2, 1025)), [3, 300], gradients)
    driver = TreeDriver(backend, case, n_global_rows=1 << 22)  # this raises the scales
    assert_root_histograms_equal_reference(driver)
    assert np.abs(download_histograms(driver)[0, 1]).min() > 2**32


def test_positive_hessian_is_quantized_to_at_least_one(backend):
    case = make_case([[0, 1, 2]], [3], [[[1, 1, 1], [0, 1e-20, 1]]])
    driver = TreeDriver(backend, case)
    assert_root_histograms_equal_reference(driver)
    assert download_histograms(driver)[0, :2, 1].tolist() == [0, 1]


def test_smaller_sibling_is_built_and_larger_sibling_takes_parent_slot(backend):
    driver = TreeDriver(backend, CASES["1025_rows"])
    nodes = driver.grow_trees()
    row_counts = compute_row_masks(driver, nodes, driver.case.bins).sum(axis=1)
    left_indices = [*driver.get_node_indices(1)[::2], *driver.get_node_indices(2)[::2]]
    assert len(left_indices) == 3
    for expected_slot, left_index in enumerate(left_indices, start=1):
        smaller, larger = sorted([left_index, left_index + 1], key=lambda index: row_counts[index])
        assert nodes["slot"][smaller] == expected_slot
        assert nodes["slot"][larger] == nodes["slot"][nodes["parent"][larger]]


def test_partial_batch_builds_only_its_tasks(backend):
    driver = TreeDriver(backend, CASES["1025_rows"])
    driver.initialize_trees()
    workspace = driver.workspace
    root_batch = HistogramBatch(0, 0, 1, 0, False)
    backend.build_histograms(workspace, root_batch)
    backend.find_splits(workspace, root_batch)
    backend.apply_splits(workspace, 0, None)
    backend.partition_rows(workspace, 1, 2)
    previous_histograms = download_histograms(driver)

    # Task 1 is the right child. Task 2 is beyond the batch's width.
    backend.build_histograms(workspace, HistogramBatch(1, 1, 2, 2, False))
    assert driver.download_nodes(1)["slot"][2] == 2
    assert_histograms_equal_reference(driver, 1, [2])
    assert_array_equal(download_histograms(driver)[[0, 1, 3]], previous_histograms[[0, 1, 3]])
