"""``predict`` on random forests, against a traversal that compares floats."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, softmax

from gpuboost.data.sparse import SparseMatrix
from gpuboost.formulas.links import IDENTITY_LINK, SIGMOID_LINK, SOFTMAX_LINK
from gpuboost.model.forest import Forest
from gpuboost.model.packed_forest import pack_forest
from tests.backends.primitives.driver import ROW_COUNTS

N_OUTPUTS = 3
N_CATEGORIES = 40
IS_CATEGORY = np.array([False] * 9 + [True])
NUMERIC_FEATURES = range(1, 9)  # no tree uses feature 0
USED_FEATURES = range(1, 10)
NUMERIC_VALUES = np.arange(-10, 11) / 10  # most are not representable in float32
THRESHOLDS = NUMERIC_VALUES[8:13]  # near the median, so that rows reach the deepest leaves


def make_tree(rng, n_splits, output, features):
    """Return a ``Forest`` of one tree that splits random leaves on random ``features``."""
    n_nodes = 2 * n_splits + 1
    left = np.full(n_nodes, -1, np.int32)
    for first_child in range(1, n_nodes, 2):
        left[rng.choice(np.flatnonzero(left[:first_child] < 0))] = first_child
    feature = np.where(left < 0, -1, rng.choice(features, n_nodes)).astype(np.int32)
    has_categories = (left >= 0) & IS_CATEGORY[feature]
    has_threshold = (left >= 0) & ~has_categories
    n_categories = np.where(has_categories, rng.choice([1, 15], n_nodes), 0).astype(np.int32)
    category_sets = [np.sort(rng.permutation(N_CATEGORIES)[:size]) for size in n_categories]
    return Forest(
        tree_sizes=np.array([n_nodes], np.int32),
        tree_outputs=np.array([output], np.int32),
        left=left,
        feature=feature,
        threshold=np.where(has_threshold, rng.choice(THRESHOLDS, n_nodes), np.nan),
        missing_left=(left >= 0) & (rng.random(n_nodes) < 0.5),
        value=rng.normal(size=n_nodes),
        gain=np.zeros(n_nodes),
        cover=np.ones(n_nodes),
        n_categories=n_categories,
        categories=np.concatenate(category_sets).astype(np.int32),
    )


def make_forest(features=USED_FEATURES):
    rng = np.random.default_rng(0)
    split_counts = [0, 1, 5, 12, 7, 3, 2]
    return Forest.concatenate(
        [
            make_tree(rng, n_splits, tree_index % N_OUTPUTS, features)
            for tree_index, n_splits in enumerate(split_counts)
        ]
    )


def make_matrix(n_rows, dtype):
    rng = np.random.default_rng(1)
    matrix = rng.choice([*NUMERIC_VALUES, -np.inf, np.inf], (n_rows, len(IS_CATEGORY)))
    matrix[:, IS_CATEGORY] = rng.integers(0, N_CATEGORIES, (n_rows, 1))
    matrix[rng.random(matrix.shape) < 0.15] = np.nan
    return matrix.astype(dtype)


def compute_expected_margins(forest, matrix, base_margins):
    margins = base_margins + np.zeros(len(matrix))
    row_masks = np.ones((len(forest.left), len(matrix)), bool)
    for node_index, left_index in enumerate(forest.left_child_indices):
        row_mask = row_masks[node_index]
        if forest.left[node_index] < 0:
            output = forest.tree_outputs[forest.node_tree_indices[node_index]]
            margins[output, row_mask] += forest.value[node_index]
            continue
        values = matrix[:, forest.feature[node_index]].astype(np.float64)
        if np.isnan(forest.threshold[node_index]):
            is_left = np.isin(values, forest.get_node_categories(node_index))
        else:
            is_left = values < forest.threshold[node_index]
        is_left[np.isnan(values)] = forest.missing_left[node_index]
        row_masks[left_index] = row_mask & is_left
        row_masks[left_index + 1] = row_mask & ~is_left
    return margins


def predict_forest(backend, forest, matrix, base_margins, link=IDENTITY_LINK):
    packed_forest = pack_forest(forest, IS_CATEGORY, matrix.dtype)
    return backend.predict(matrix, packed_forest, base_margins, link)


@pytest.mark.parametrize("n_rows", ROW_COUNTS)
@pytest.mark.parametrize(
    ("dtype", "features"),
    [
        pytest.param(np.float32, NUMERIC_FEATURES, id="float32_numeric"),
        pytest.param(np.float32, USED_FEATURES, id="float32_categorical"),
        pytest.param(np.float64, USED_FEATURES, id="float64_categorical"),
    ],
)
def test_margins_equal_naive_traversal(backend, n_rows, dtype, features):
    forest = make_forest(features)
    matrix = make_matrix(n_rows, dtype)
    base_margins = np.random.default_rng(2).normal(size=(N_OUTPUTS, n_rows))
    expected = compute_expected_margins(forest, matrix, base_margins)
    assert_array_equal(predict_forest(backend, forest, matrix, base_margins), expected)


@pytest.mark.parametrize("fill_value", [0.0, np.nan])
def test_implicit_sparse_entries_take_fill_value(backend, fill_value):
    forest = make_forest()
    matrix = make_matrix(33, np.float32)
    is_stored = np.random.default_rng(2).random(matrix.shape) < 0.5
    csr = scipy.sparse.csr_array((matrix[is_stored], np.nonzero(is_stored)), matrix.shape)
    base_margins = np.array([[0.1], [0.2], [0.3]])
    margins = predict_forest(backend, forest, SparseMatrix(csr, fill_value), base_margins)
    dense_matrix = np.where(is_stored, matrix, fill_value)
    assert_array_equal(margins, compute_expected_margins(forest, dense_matrix, base_margins))


@pytest.mark.parametrize(
    ("link", "apply_link"),
    [(SIGMOID_LINK, expit), (SOFTMAX_LINK, lambda margins: softmax(margins, axis=0))],
    ids=["sigmoid", "softmax"],
)
def test_link_is_applied_to_margins(backend, numpy_backend, link, apply_link):
    forest = make_forest()
    matrix = make_matrix(33, np.float32)
    base_margins = np.array([[0.1], [0.2], [0.3]])
    predictions = predict_forest(backend, forest, matrix, base_margins, link)
    margins = compute_expected_margins(forest, matrix, base_margins)
    assert_allclose(predictions, apply_link(margins), rtol=1e-12)
    expected = predict_forest(numpy_backend, forest, matrix, base_margins, link)
    assert_array_equal(predictions, expected)
