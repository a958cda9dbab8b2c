"""``count_exponents`` and ``initialize_trees``. The histogram tests check the rounded values."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpuboost.codegen.structs import N_EXPONENTS
from gpuboost.formulas.random import hash_counter
from tests.backends.primitives.driver import (
    FIRST_COUNTER,
    LEARNING_RATE,
    ROW_COUNTS,
    TreeDriver,
    make_random_case,
)


def make_scaled_case(n_rows, magnitude=1.0):
    """Return a case whose two outputs have different scales, with zeros and subnormals."""
    case = make_random_case(n_rows, n_outputs=2, max_delta_step=0.5)
    gradients = case.gradients * np.float32(magnitude)
    gradients[1] *= 100
    gradients[:, :, 5::10] = 0
    gradients[:, :, 6::10] = 1e-40
    return replace(case, gradients=gradients)


@pytest.mark.parametrize("n_rows", ROW_COUNTS)
def test_exponent_counts_equal_frexp_counts(backend, n_rows):
    driver = TreeDriver(backend, make_scaled_case(n_rows))
    backend.count_exponents(driver.workspace, driver.tree_group)

    values = driver.case.gradients[driver.tree_group.first_output :]
    is_normal = np.abs(values) >= np.finfo(np.float32).smallest_normal
    exponents = np.where(is_normal, np.frexp(values)[1] + 126, 0)
    expected = (exponents[..., None] == np.arange(N_EXPONENTS)).sum(axis=2)
    assert_array_equal(backend.download_array(driver.workspace.exponent_counts), expected)


@pytest.mark.parametrize(("n_rows", "magnitude"), [(1, 1.0), (31, 1e-15), (33, 1e20), (1025, 1.0)])
def test_scales_are_powers_of_two_near_the_overflow_bound(
    backend, numpy_backend, n_rows, magnitude
):
    case = make_scaled_case(n_rows, magnitude)
    driver = TreeDriver(backend, case)
    driver.initialize_trees()
    tree_params = driver.download_tree_params()
    numpy_driver = TreeDriver(numpy_backend, case)
    numpy_driver.initialize_trees()

    values = case.gradients[driver.tree_group.first_output :]
    magnitude_sums = np.abs(values).sum(axis=2, dtype=np.float64)
    for statistic_index, statistic in enumerate(["grad", "hess"]):
        scales = tree_params[f"{statistic}_scale"]
        assert_array_equal(np.frexp(scales)[0], 0.5)
        assert_array_equal(scales * tree_params[f"{statistic}_unit"], 1)
        # Bounding a value by its exponent, and rounding the scale, each lose at most one bit.
        scaled_sums = scales * magnitude_sums[:, statistic_index]
        assert np.all((scaled_sums >= 2**28) & (scaled_sums <= 2**30))
        assert scales[-1] == numpy_driver.download_tree_params()[f"{statistic}_scale"][-1]


@pytest.mark.parametrize("value", [np.inf, np.nan])
def test_non_finite_gradient_gives_nan_unit(backend, value):
    case = make_random_case(33)
    case.gradients[0, 0, 32] = value
    driver = TreeDriver(backend, case)
    driver.initialize_trees()
    (tree_params,) = driver.download_tree_params()
    assert np.isnan(tree_params["grad_unit"])
    assert np.isfinite(tree_params["hess_unit"])


def test_initialize_trees_creates_roots_and_clears_exponent_counts(backend):
    driver = TreeDriver(backend, make_scaled_case(33))
    driver.initialize_trees()

    tree_indices = range(driver.tree_group.n_trees)
    assert driver.get_node_indices(0) == tree_indices
    roots = driver.download_nodes(0)[["tree", "parent", "left", "depth", "lower", "upper"]]
    assert roots.tolist() == [(index, -1, -1, 0, -0.5, 0.5) for index in tree_indices]
    tree_params = driver.download_tree_params()
    first_counter = FIRST_COUNTER + driver.tree_group.first_output
    expected_seeds = [hash_counter(first_counter + index) for index in tree_indices]
    assert tree_params["seed"].tolist() == expected_seeds
    assert_array_equal(tree_params["learning_rate"], LEARNING_RATE)
    assert not backend.download_array(driver.workspace.exponent_counts).any()
