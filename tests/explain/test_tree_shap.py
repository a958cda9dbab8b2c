"""Compare SHAP values with a brute-force reference, across backends, and with XGBoost."""

import functools
import itertools
import math

import numpy as np
import pytest
import scipy.sparse

from gpuboost import Booster, DMatrix, GPUBoostClassifier, GPUBoostRegressor, train
from gpuboost.backends.cuda import contributions
from gpuboost.explain import tree_shap
from tests.datasets import make_linear_data, make_random_case


def compute_conditional_expectation(forest, row, subset, node_index):
    """Return the expected output of a subtree, conditional on the features in ``subset``.

    A split on any other feature averages its children, weighted by cover.
    """
    if forest.left[node_index] < 0:
        return forest.value[node_index]
    left_child = forest.left_child_indices[node_index]
    right_child = left_child + 1
    feature_index = forest.feature[node_index]
    if feature_index not in subset:
        child_expectations = [
            compute_conditional_expectation(forest, row, subset, child)
            for child in (left_child, right_child)
        ]
        return np.average(child_expectations, weights=forest.cover[[left_child, right_child]])
    value = row[feature_index]
    if np.isnan(value):
        is_left = forest.missing_left[node_index]
    else:
        left_categories = forest.get_node_categories(node_index)
        is_left = value < forest.threshold[node_index] or value in left_categories
    child = left_child if is_left else right_child
    return compute_conditional_expectation(forest, row, subset, child)


def compute_brute_force_shap(model, row):
    """Apply the Shapley definition to ``row`` by enumerating every subset of the features.

    Returns the values (n_outputs, n_features), the interaction values
    (n_outputs, n_features, n_features) and the biases (n_outputs,).
    """
    forest = model.forest
    n_features = len(row)
    n_outputs = len(model.base_margins)
    expectations = {}
    for subset_size in range(n_features + 1):
        for subset in map(frozenset, itertools.combinations(range(n_features), subset_size)):
            tree_expectations = [
                compute_conditional_expectation(forest, row, subset, root)
                for root in forest.tree_offsets[:-1]
            ]
            expectations[subset] = np.bincount(forest.tree_outputs, tree_expectations)

    values = np.zeros((n_outputs, n_features))
    interactions = np.zeros((n_outputs, n_features, n_features))
    for subset, expectation in expectations.items():
        excluded_features = set(range(n_features)) - subset
        for i in excluded_features:
            divisor = n_features * math.comb(n_features - 1, len(subset))
            values[:, i] += (expectations[subset | {i}] - expectation) / divisor
        for i, j in itertools.permutations(excluded_features, 2):
            joint_effect = (
                expectations[subset | {i, j}]
                - expectations[subset | {i}]
                - expectations[subset | {j}]
                + expectation
            )
            divisor = 2 * (n_features - 1) * math.comb(n_features - 2, len(subset))
            interactions[:, i, j] += joint_effect / divisor
    diagonal = np.arange(n_features)
    interactions[:, diagonal, diagonal] = values - interactions.sum(axis=2)
    biases = expectations[frozenset()] + model.base_margins
    return values, interactions, biases


def copy_to_device(booster, device_params):
    """Return a copy of ``booster`` that predicts with ``device_params``."""
    booster = booster.copy()
    booster.set_param(device_params)
    return booster


@pytest.fixture(scope="module", params=[(2, 9), (3, 4)], ids=["binary-depth9", "3class-depth4"])
def brute_force_case(request):
    """A Booster with categorical splits and missing values, six rows, and their reference SHAP."""
    n_classes, max_depth = request.param
    rng = np.random.default_rng(0)
    X = np.c_[rng.normal(size=(500, 4)), rng.integers(9, size=500)]
    score = X[:, 0] * X[:, 1] + np.sin(X[:, 4] ** 2) + X[:, 2] + rng.normal(size=500)
    X[rng.random(X.shape) < 0.1] = np.nan
    y = np.digitize(score, [0, 1][: n_classes - 1])
    model = GPUBoostClassifier(
        n_estimators=3,
        feature_types=["q", "q", "q", "q", "c"],
        max_depth=max_depth,
        max_cat_to_onehot=1,
        min_child_weight=0.2,
        device="numpy",
    )
    booster = model.fit(X, y).get_booster()
    assert booster.model.forest.n_categories.max() > 1
    rows = X[:6]
    return booster, rows, [compute_brute_force_shap(booster.model, row) for row in rows]


def test_values_and_interactions_match_brute_force(on_device, brute_force_case):
    booster, rows, references = brute_force_case
    booster = copy_to_device(booster, on_device)
    values = booster.predict(rows, pred_contribs=True, strict_shape=True)
    interactions = booster.predict(rows, pred_interactions=True, strict_shape=True)
    for row_index, (expected_values, expected_interactions, biases) in enumerate(references):
        np.testing.assert_allclose(values[row_index], np.c_[expected_values, biases], atol=1e-13)
        np.testing.assert_allclose(
            interactions[row_index, :, :-1, :-1], expected_interactions, atol=1e-13
        )
    np.testing.assert_allclose(interactions.sum(axis=3), values, atol=1e-13)


@functools.cache
def get_numpy_reference(seed):
    """Return a Booster of a random case, its rows, and NumPy's SHAP and interaction values."""
    model, X, y, weights = make_random_case(seed, has_advanced_params=seed > 100)
    booster = model.set_params(device="numpy").fit(X, y, weights).get_booster()
    X = X[:150]
    values = booster.predict(X, pred_contribs=True)
    interactions = booster.predict(X[:9], pred_interactions=True)
    return booster, X, values, interactions


@pytest.mark.parametrize("seed", [2, 5, 7, 11, 13, 20, 29, 109, 111])
def test_backends_are_bitwise_equal_to_numpy(on_fast_device, seed, monkeypatch):
    # Small limits force several blocks of rows.
    monkeypatch.setattr(tree_shap, "_DEVICE_BLOCK_BYTES", 300_000)
    monkeypatch.setattr(contributions, "CHUNK_BYTES", 300_000)
    numpy_booster, X, expected_values, expected_interactions = get_numpy_reference(seed)
    booster = copy_to_device(numpy_booster, on_fast_device)
    values = booster.predict(X, pred_contribs=True)
    np.testing.assert_array_equal(values, expected_values)
    interactions = booster.predict(X[:9], pred_interactions=True)
    np.testing.assert_array_equal(interactions, expected_interactions)
    margins = numpy_booster.predict(X, output_margin=True)
    max_absolute_value = np.abs(booster.model.forest.value).max()
    np.testing.assert_allclose(values.sum(axis=-1), margins, atol=1e-12 * max_absolute_value)


def test_values_sum_to_margin_on_path_of_over_100_features(on_device):
    n_rows = 120
    X = np.eye(n_rows)  # every split separates one row
    y = np.log(1.5 ** np.arange(n_rows)) * (-1) ** np.arange(n_rows)
    weights = 1 / np.arange(1, n_rows + 1)
    model = GPUBoostRegressor(
        n_estimators=1,
        max_depth=0,
        min_child_weight=0,
        reg_lambda=0,
        learning_rate=1,
        base_score=0,
        **on_device,
    ).fit(X, y, weights)
    assert model.get_booster().model.forest.tree_depths[0] > 100
    explanation = model.explain(X[::10])
    totals = explanation.values.sum(axis=1) + explanation.base_values
    np.testing.assert_allclose(totals, model.predict(X[::10]), atol=1e-11)


def test_sparse_input_with_base_margin_and_iteration_range():
    X, y = make_linear_data()
    X[X < 0] = 0
    booster = train({"max_depth": 3, "num_parallel_tree": 2, "subsample": 0.8}, DMatrix(X, y), 5)
    sparse_data = DMatrix(scipy.sparse.csr_array(X), base_margin=y)
    for iteration_range in [(0, 0), (1, 3)]:
        values = booster.predict(sparse_data, pred_contribs=True, iteration_range=iteration_range)
        predictions = booster.predict(sparse_data, iteration_range=iteration_range)
        np.testing.assert_allclose(values.sum(axis=1), predictions)
        dense_values = booster.predict(X, pred_contribs=True, iteration_range=iteration_range)
        np.testing.assert_array_equal(values[:, :-1], dense_values[:, :-1])
    assert booster.predict(X[:0], pred_interactions=True).shape == (0, 4, 4)
    np.testing.assert_array_equal(booster.explain(sparse_data).data, X)
    with pytest.raises(ValueError, match="approx_contribs"):
        booster.predict(X, pred_interactions=True, approx_contribs=True)


@pytest.mark.parametrize("params", [{"n_estimators": 0}, {"n_estimators": 2, "gamma": 1e9}])
def test_model_without_splits_has_only_base_values(on_device, params):
    X, y = make_linear_data()
    model = GPUBoostRegressor(**params, **on_device).fit(X, y)
    explanation = model.explain(X[:3])
    assert not explanation.values.any()
    np.testing.assert_allclose(explanation.base_values, model.predict(X[:3]))


@pytest.mark.parametrize("n_classes", [2, 3])
def test_imported_model_matches_xgboost(n_classes):
    xgboost = pytest.importorskip("xgboost")
    X, score = make_linear_data(1000, 6, noise=1)
    X[::5, 1] = np.nan
    X[:, 2] = np.digitize(X[:, 0] + X[:, 2], [-2, -1, 0, 1, 2])
    y = np.digitize(score, [0, 1][: n_classes - 1])
    data_params = {"feature_types": list("qqcqqq"), "enable_categorical": True}
    model = xgboost.XGBClassifier(n_estimators=10, max_depth=7, max_cat_to_onehot=1, **data_params)
    xgboost_booster = model.fit(X, y).get_booster()
    imported_booster = Booster(model_file=xgboost_booster.save_raw())
    for predict_kwargs in [{"pred_contribs": True}, {"pred_interactions": True}]:
        expected = xgboost_booster.predict(xgboost.DMatrix(X[:50], **data_params), **predict_kwargs)
        actual = imported_booster.predict(X[:50], **predict_kwargs)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4)
