"""``add_leaf_values`` on the training rows, and ``add_trees`` on other binned rows."""

from dataclasses import replace

import numpy as np
from numpy.testing import assert_array_equal

from tests.backends.primitives.driver import TreeDriver, upload_columns
from tests.backends.primitives.reference import compute_row_masks


def compute_expected_margins(driver, nodes, bins, base_margins):
    margins = base_margins.copy()
    for node, row_mask in zip(nodes, compute_row_masks(driver, nodes, bins), strict=True):
        if node["left"] < 0:
            margins[driver.tree_group.first_output + node["tree"], row_mask] += node["value"]
    return margins


def test_add_leaf_values_updates_every_training_row(backend, case):
    base_margins = np.random.default_rng(0).normal(size=case.gradients[:, 0].shape)
    driver = TreeDriver(backend, case, base_margins)
    nodes = driver.grow_trees()
    backend.add_leaf_values(driver.workspace, driver.tree_group, driver.n_searched_batches, None)
    expected = compute_expected_margins(driver, nodes, case.bins, base_margins)
    assert_array_equal(backend.download_array(driver.workspace.margins), expected)


def test_add_trees_routes_rows_that_training_did_not_contain(backend, case):
    rng = np.random.default_rng(0)
    n_rows = case.bins.shape[1] + 2
    bins = rng.integers(0, case.features["n_bins"][:, None], (len(case.bins), n_rows))
    bins[rng.random(bins.shape) < 0.1] = 0
    columns = upload_columns(backend, replace(case, bins=bins.astype(case.bins.dtype)))
    base_margins = rng.normal(size=(len(case.gradients), n_rows))
    margins = backend.broadcast_margins(base_margins, n_rows)

    driver = TreeDriver(backend, case)
    nodes = driver.grow_trees()
    backend.add_leaf_values(driver.workspace, driver.tree_group, driver.n_searched_batches, None)
    backend.add_trees(driver.workspace, driver.tree_group, columns, margins)
    expected = compute_expected_margins(driver, nodes, bins, base_margins)
    assert_array_equal(backend.download_array(margins), expected)
