"""``apply_splits``: the children's indices, sums, weight bounds, values and covers."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.backends.primitives.driver import CASES, LEARNING_RATE, TreeDriver, grow_numpy_tree
from tests.backends.primitives.reference import compute_weight


def compute_node_weights(driver, nodes, lower, upper):
    tree_params = driver.download_tree_params()[nodes["tree"]]
    grad = nodes["grad"] * tree_params["grad_unit"]
    hess = nodes["hess"] * tree_params["hess_unit"]
    return compute_weight(grad, hess, driver.case.params, lower, upper)


@pytest.mark.parametrize("case_name", ["1_rows", "31_rows", "regularized", "3_outputs"])
def test_nodes_with_gain_get_consecutive_children(backend, case_name):
    driver = TreeDriver(backend, CASES[case_name])
    nodes = driver.grow_trees()
    n_roots = driver.tree_group.n_trees
    has_gain = nodes["gain"] > 0
    parent_indices = np.flatnonzero(has_gain)
    assert_array_equal(nodes["left"][has_gain], np.arange(n_roots, len(nodes), 2))
    assert_array_equal(nodes["left"][~has_gain], -1)

    parents = nodes[parent_indices]
    left_children = nodes[n_roots::2]
    right_children = nodes[n_roots + 1 :: 2]
    for children in (left_children, right_children):
        assert_array_equal(children["parent"], parent_indices)
        assert_array_equal(children["tree"], parents["tree"])
        assert_array_equal(children["depth"], parents["depth"] + 1)
    for name in ("grad", "hess"):
        assert_array_equal(left_children[name], parents[f"left_{name}"])
        assert_array_equal(left_children[name] + right_children[name], parents[name])


@pytest.mark.parametrize("case_name", ["1_rows", "regularized", "monotone", "3_outputs"])
def test_values_and_covers_equal_closed_form(backend, case_name):
    case = CASES[case_name]
    driver = TreeDriver(backend, case)
    nodes = driver.grow_trees()
    weights = compute_node_weights(driver, nodes, nodes["lower"], nodes["upper"])
    hess_units = driver.download_tree_params()["hess_unit"][nodes["tree"]]
    assert_allclose(nodes["value"], LEARNING_RATE * weights, rtol=1e-12)
    assert_array_equal(nodes["cover"], nodes["hess"] * hess_units)
    assert_array_equal(driver.select_last_tree(nodes)["value"], grow_numpy_tree(case)["value"])


def test_monotone_split_divides_bounds_at_mean_child_weight(backend):
    driver = TreeDriver(backend, CASES["monotone"])
    nodes = driver.grow_trees()
    directions = set()
    for parent in nodes[nodes["left"] >= 0]:
        children = nodes[parent["left"] : parent["left"] + 2]
        lower = parent["lower"]
        upper = parent["upper"]
        middle = compute_node_weights(driver, children, lower, upper).mean()
        direction = driver.case.features["direction"][parent["feature"]]
        if parent["span"] == 0:  # only missing values go left
            direction = 0
        expected_bounds = {
            1: [(lower, middle), (middle, upper)],
            -1: [(middle, upper), (lower, middle)],
            0: [(lower, upper), (lower, upper)],
        }
        assert_allclose(children[["lower", "upper"]].tolist(), expected_bounds[direction], 1e-12)
        directions.add(direction)
    assert directions == {-1, 0, 1}


@pytest.mark.parametrize("selected_nodes", [[], [2], [2, 1]], ids=str)
def test_only_selected_nodes_are_split_in_their_order(backend, selected_nodes):
    driver = TreeDriver(backend, CASES["33_rows"])
    for batch in driver.search_batches():
        if batch == 1:
            break
    assert driver.download_nodes(1)["gain"].all()
    device_nodes = backend.upload_array(np.array(selected_nodes, np.int32))
    backend.apply_splits(driver.workspace, 1, device_nodes)

    nodes = driver.download_nodes(2)
    expected_left = np.full(3, -1)
    expected_left[0] = 1
    expected_left[selected_nodes] = 3 + 2 * np.arange(len(selected_nodes))
    assert_array_equal(nodes["left"][:3], expected_left)
    assert_array_equal(nodes["parent"][3:], np.repeat(selected_nodes, 2))
