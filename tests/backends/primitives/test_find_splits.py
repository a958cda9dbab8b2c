"""``find_splits``: a brute-force search on random data, and small cases with known results."""

import itertools
from functools import cache
from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpuboost.backends.protocol import HistogramBatch
from gpuboost.codegen.structs import ONE_HOT, ORDERED, PARTITION
from tests.backends.primitives.driver import (
    TreeDriver,
    grow_numpy_tree,
    make_case,
    make_random_case,
)
from tests.backends.primitives.reference import (
    compute_histograms,
    compute_weight,
    get_left_bin_mask,
)

GAIN_TOLERANCE = 1e-9  # relative; the brute-force search rounds differently


class Split(NamedTuple):
    gain: float
    feature: int
    left_bins: list[int]


def list_candidates(sums, kind, params):
    """Return boolean (n_candidates, n_bins) left masks, in the order that wins ties."""
    bins = np.arange(1, len(sums))
    if kind == ORDERED:
        bin_sets = [bins[:size] for size in range(1, len(bins))]
    elif kind == ONE_HOT:
        bin_sets = bins[:, None]
    else:
        bins = bins[sums[1:, 1] > 0]
        weights = compute_weight(sums[bins, 0], sums[bins, 1], params)
        orders = [bins[np.argsort(sign * weights, kind="stable")] for sign in (1, -1)]
        sizes = range(1, min(len(bins), params.max_cat_threshold) + 1)
        bin_sets = [order[:size] for size in sizes for order in orders]
    masks = np.zeros((1 + len(bin_sets), 2, len(sums)), bool)
    for index, bin_set in enumerate(bin_sets, start=1):
        masks[index, :, bin_set] = True
    masks[:, 1, 0] = True  # each set with missing values right, and then left
    return masks.reshape(-1, len(sums))


def compute_gains(sums, left_masks, direction, params, bounds):
    """Return twice each candidate's loss reduction, or 0 if the candidate is not allowed."""

    def minimize_loss(masks):
        grad, hess = (masks @ sums).T
        weight = compute_weight(grad, hess, params, *bounds)
        penalty = params.reg_lambda * weight**2 + 2 * params.reg_alpha * np.abs(weight)
        return weight, hess, 2 * grad * weight + hess * weight**2 + penalty

    left_weight, left_hess, left_loss = minimize_loss(left_masks)
    right_weight, right_hess, right_loss = minimize_loss(~left_masks)
    _, _, parent_loss = minimize_loss(np.ones(len(sums), bool))
    gains = parent_loss - (left_loss + right_loss)
    is_allowed = np.minimum(left_hess, right_hess) >= params.min_child_weight
    is_allowed &= (gains >= params.gamma) & (left_weight != right_weight)
    isolates_missing = ~left_masks[:, 1:].any(axis=1)  # such a split has no direction
    is_allowed &= isolates_missing | (direction * (right_weight - left_weight) >= 0)
    return np.where(is_allowed, gains, 0)


@cache
def find_best_split(case, histogram_bytes, bounds):
    """Return the best ``Split`` of a float64 histogram, or None if no split has a gain.

    The histogram is passed as bytes, so that the backends share one cached search.
    """
    histogram = np.frombuffer(histogram_bytes).reshape(-1, 2)
    best_split = None
    for feature_index, feature in enumerate(case.features):
        sums = histogram[feature["bin_offset"] :][: feature["n_bins"]]
        left_masks = list_candidates(sums, feature["kind"], case.params)
        gains = compute_gains(sums, left_masks, feature["direction"], case.params, bounds)
        index = np.argmax(gains >= gains.max() * (1 - GAIN_TOLERANCE))
        min_gain = best_split.gain * (1 + GAIN_TOLERANCE) if best_split else 0
        if gains[index] > min_gain:
            left_bins = np.flatnonzero(left_masks[index]).tolist()
            best_split = Split(gains[index], feature_index, left_bins)
    return best_split


def download_split(driver, batch, node_index):
    """Return the ``Split`` that the backend wrote to a node, or None if its gain is 0."""
    node = driver.download_nodes(batch)[node_index]
    if node["gain"] == 0:
        return None
    bitset = driver.download_category_bitsets()[node_index]
    left_mask = get_left_bin_mask(node, bitset, driver.case.features["n_bins"][node["feature"]])
    return Split(node["gain"], node["feature"], np.flatnonzero(left_mask).tolist())


def find_root_split(backend, case):
    driver = TreeDriver(backend, case)
    return download_split(driver, next(driver.search_batches()), 0)


def make_unit_hessian_case(bins, grad, **options):
    """Return a case without regularization, where a set of rows scores sum(grad)**2 / n_rows."""
    bin_counts = np.max(bins, axis=1) + 1
    return make_case(bins, bin_counts, [[grad, np.ones(len(grad))]], reg_lambda=0, **options)


def test_splits_equal_brute_force_search_and_numpy_backend(backend, case):
    driver = TreeDriver(backend, case)
    for batch in driver.search_batches():
        nodes = driver.download_nodes(batch)
        histograms = compute_histograms(driver, nodes)
        for node_index in driver.get_node_indices(batch):
            node = nodes[node_index]
            tree_params = driver.download_tree_params()[node["tree"]]
            histogram = histograms[node_index]
            units = [tree_params["grad_unit"], tree_params["hess_unit"]]
            bounds = node["lower"], node["upper"]
            expected = find_best_split(case, (histogram * units).tobytes(), bounds)
            split = download_split(driver, batch, node_index)
            totals = histogram[: case.features["n_bins"][0]].sum(axis=0)
            assert [node["grad"], node["hess"]] == totals.tolist()
            if expected is None:
                assert split is None
                continue
            assert split == expected._replace(gain=pytest.approx(expected.gain, GAIN_TOLERANCE))
            left_bins = case.features["bin_offset"][split.feature] + np.array(split.left_bins)
            left_sums = histogram[left_bins].sum(axis=0)
            assert [node["left_grad"], node["left_hess"]] == left_sums.tolist()

    last_tree = driver.select_last_tree(driver.download_nodes(driver.n_searched_batches))
    assert_array_equal(last_tree["gain"], grow_numpy_tree(case)["gain"])


@pytest.mark.parametrize(
    ("bins", "grad", "kind", "expected_left_bins"),
    [
        pytest.param([0, 1, 2], [-1, -1, 2], ORDERED, [0, 1], id="missing_left"),
        pytest.param([0, 1, 2], [1, -2, 1], ORDERED, [1], id="missing_right"),
        pytest.param([0, 1, 2], [2, -1, -1], ORDERED, [0], id="only_missing_left"),
        pytest.param([1, 2], [-1, 1], ORDERED, [1], id="tie_missing_right"),
        pytest.param([1, 2, 3], [-1, 0, 1], ORDERED, [1], id="tie_lowest_bin"),
        pytest.param([1, 40, 699], [-1, 0, 1], ORDERED, [1], id="tie_lowest_of_700_bins"),
        pytest.param([1, 2, 3], [-1, 2, -1], ONE_HOT, [2], id="one_hot"),
        pytest.param([0, 1, 2, 3], [1, -1, 1, -1], ONE_HOT, [0, 2], id="one_hot_missing_left"),
        pytest.param([1, 2, 3], [0, 1, -1], ONE_HOT, [2], id="tie_lowest_category"),
        pytest.param([1, 2, 3], [1, -2, 1], PARTITION, [2], id="tie_smallest_set"),
        pytest.param(
            [1, 2, 33, 34, 299], [3, -2, -2, -2, 3], PARTITION, [1, 299], id="300_categories"
        ),
    ],
)
def test_root_split_has_expected_left_bins(backend, bins, grad, kind, expected_left_bins):
    split = find_root_split(backend, make_unit_hessian_case([bins], grad, kinds=kind))
    assert split.left_bins == expected_left_bins


def test_tie_between_features_goes_to_lowest_feature(backend):
    bins = [[1, 2, 1, 2]] * 3 + [[1, 1, 2, 2]] * 37  # more features than a warp has lanes
    split = find_root_split(backend, make_unit_hessian_case(bins, [-1, -1, 1, 1]))
    assert split == Split(gain=4, feature=3, left_bins=[1])


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        pytest.param({}, Split(12, 0, [1]), id="unconstrained"),
        pytest.param({"gamma": 12}, Split(12, 0, [1]), id="gamma_equal_to_gain"),
        pytest.param({"gamma": 12.001}, None, id="gamma_above_gain"),
        pytest.param({"min_child_weight": 2}, Split(1, 0, [1, 2]), id="min_child_weight"),
        pytest.param({"monotone_constraints": [-1]}, Split(12, 0, [1]), id="decreasing"),
        pytest.param({"monotone_constraints": [1]}, Split(4 / 3, 0, [1, 2, 3]), id="increasing"),
    ],
)
def test_constraints_exclude_candidates(backend, params, expected):
    case = make_unit_hessian_case([[1, 2, 3, 4]], [-3, 2, 2, -1], **params)
    if expected is not None:
        expected = expected._replace(gain=pytest.approx(expected.gain))
    assert find_root_split(backend, case) == expected


def test_sorted_partition_is_best_of_all_category_subsets(backend):
    case = make_random_case(257, [8], kinds=PARTITION, reg_lambda=0)
    sums = np.zeros((8, 2))
    np.add.at(sums, case.bins[0], case.gradients[0].T)
    subsets = np.array(list(itertools.product([False, True], repeat=8)))[1:-1]
    gains = compute_gains(sums, subsets, 0, case.params, (-np.inf, np.inf))
    assert find_root_split(backend, case).gain == pytest.approx(gains.max(), rel=1e-5)


def test_feature_mask_excludes_features(backend):
    bins = [[1, 1, 2, 2], [1, 2, 2, 2]]
    driver = TreeDriver(backend, make_unit_hessian_case(bins, [-1, -1, 1, 1], colsample_bynode=0.5))
    workspace = driver.workspace
    driver.initialize_trees()
    backend.copy(backend.upload_array(np.array([0, 1], np.uint8)), workspace.feature_mask[:2])
    histogram_batch = HistogramBatch(0, 0, 1, 0, False)
    backend.build_histograms(workspace, histogram_batch)
    backend.find_splits(workspace, histogram_batch)
    assert download_split(driver, 0, 0).feature == 1
