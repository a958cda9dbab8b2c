"""Properties of trained models: split choices, invariances and degenerate inputs."""

import itertools

import numpy as np
import pytest

from gpuboost import GPUBoostClassifier, GPUBoostRegressor
from tests.datasets import compute_r2_score, get_saved_model_bytes, make_linear_data


def make_single_tree(max_depth=1, **params):
    """A regressor whose leaves predict the mean label of their rows."""
    return GPUBoostRegressor(
        n_estimators=1, max_depth=max_depth, learning_rate=1.0, reg_lambda=0, **params
    )


@pytest.mark.parametrize("missing_label", [0.0, 1.0])
def test_default_direction_of_missing_values_is_learned(on_device, missing_label):
    X = np.array([[1.0], [2.0], [3.0], [4.0], [np.nan]])
    y = [0, 0, 1, 1, missing_label]
    assert make_single_tree(**on_device).fit(X, y).predict(X) == pytest.approx(y, abs=1e-6)


def test_split_can_separate_missing_from_all_other_values(on_device):
    model = make_single_tree(**on_device).fit([[1.0], [2.0], [np.nan]], [0, 0, 3])
    predictions = model.predict([[-np.inf], [1e300], [np.inf], [np.nan]])
    assert predictions == pytest.approx([0, 0, 0, 3], abs=1e-6)


@pytest.mark.parametrize(
    "values",
    [
        np.array([-np.inf, -1, 0, 1, np.inf]),
        np.array([-1e300, -1e-50, 0, 1e-320, 1e-50]),
        np.array([-2e-45, 0, 2e-45, 1e-40, 1e-38], np.float32),
        1_800_000_000 + np.arange(5),
    ],
)
def test_extreme_values_are_separable(on_device, values):
    X = values[:, None]
    y = np.arange(5)
    model = make_single_tree(max_depth=4, **on_device)
    assert model.fit(X, y).predict(X) == pytest.approx(y, abs=1e-6)


@pytest.mark.parametrize("seed", range(5))
def test_partition_split_is_optimal_over_all_category_subsets(on_device, seed):
    rng = np.random.default_rng(seed)
    codes = rng.integers(8, size=200)  # 7 is the missing value
    y = rng.normal(size=8)[codes] + rng.normal(size=200)
    X = np.array([*"abcdefg", None], object)[codes, None]
    squared_errors = []
    for subset_mask in itertools.product([False, True], repeat=7):
        is_left = np.array([*subset_mask, False])[codes]
        if is_left.any():
            children = (y[is_left], y[~is_left])
            squared_errors.append(sum(np.var(labels) * len(labels) for labels in children))
    model = make_single_tree(max_cat_to_onehot=1, **on_device).fit(X, y)
    assert np.sum((model.predict(X) - y) ** 2) == pytest.approx(min(squared_errors))


@pytest.mark.parametrize("max_cat_to_onehot", [1, None])
def test_split_can_use_category_code_above_255(on_device, max_cat_to_onehot):
    X = np.array([[f"c{code:04}"] for code in range(1000)] * 2, object)
    y = (X[:, 0] == "c0777").astype(float)
    model = make_single_tree(max_cat_to_onehot=max_cat_to_onehot, **on_device)
    assert model.fit(X, y).predict(X) == pytest.approx(y, abs=1e-6)


@pytest.mark.parametrize(("max_cat_to_onehot", "expected_category_count"), [(4, 2), (5, 1)])
def test_one_hot_splits_apply_below_max_cat_to_onehot(max_cat_to_onehot, expected_category_count):
    X = np.array(list("abcd") * 5, object)[:, None]
    model = make_single_tree(max_cat_to_onehot=max_cat_to_onehot).fit(X, [0, 0, 1, 1] * 5)
    assert model.get_booster().model.forest.n_categories[0] == expected_category_count


@pytest.mark.parametrize(("scale", "offset"), [(1e-60, 0), (1e-9, 0), (1e60, 0), (1, 1e9)])
def test_accuracy_is_invariant_to_label_scale_and_offset(scale, offset):
    X, y = make_linear_data()
    expected_score = compute_r2_score(y, GPUBoostRegressor(n_estimators=20).fit(X, y).predict(X))
    predictions = GPUBoostRegressor(n_estimators=20).fit(X, y * scale + offset).predict(X)
    score = compute_r2_score(y, (predictions - offset) / scale)
    assert score == pytest.approx(expected_score, abs=1e-4)


def test_label_outlier_does_not_degrade_other_rows():
    X, y = make_linear_data(100_000)
    X[0] = 100
    y[0] = 1e7
    X = np.c_[X, y > 1e6]
    predictions = GPUBoostRegressor(n_estimators=80, max_bin=256).fit(X, y).predict(X)
    assert compute_r2_score(y[1:], predictions[1:]) > 0.99


@pytest.mark.parametrize("scale", [1e-20, 1e20])
def test_unregularized_model_is_invariant_to_weight_scale(scale):
    X, y = make_linear_data(250)  # one bin per value, so that rounding cannot move a bin edge
    model = GPUBoostRegressor(n_estimators=3, max_depth=3, reg_lambda=0, min_child_weight=0)
    weights = 1.0 + np.arange(250) % 3
    expected = model.fit(X, y, weights).predict(X)
    assert model.fit(X, y, weights * scale).predict(X) == pytest.approx(expected, abs=1e-5)


def test_integer_weights_are_equivalent_to_repeated_rows():
    X, y = make_linear_data()
    weights = np.arange(300) % 4
    model = GPUBoostClassifier(n_estimators=5, max_depth=3, max_bin=16)
    expected = model.fit(np.repeat(X, weights, axis=0), np.repeat(y > 0, weights)).predict_proba(X)
    np.testing.assert_allclose(model.fit(X, y > 0, weights).predict_proba(X), expected, atol=1e-6)


def test_zero_weight_rows_do_not_affect_model():
    X, y = make_linear_data()
    X = np.c_[X.astype(object), np.array(["seen"] * 200 + ["unseen"] * 100, object)]
    model = GPUBoostRegressor(n_estimators=3, max_bin=16)
    expected = get_saved_model_bytes(model.fit(X[:200], y[:200]))
    assert get_saved_model_bytes(model.fit(X, y, np.arange(300) < 200)) == expected


def test_model_is_invariant_to_row_order():
    X, y = make_linear_data(5000)
    weights = np.exp(X[:, 2])
    order = np.random.default_rng(0).permutation(5000)
    model = GPUBoostRegressor(n_estimators=3)
    expected = get_saved_model_bytes(model.fit(X, y, weights))
    assert get_saved_model_bytes(model.fit(X[order], y[order], weights[order])) == expected


def test_min_child_weight_tolerates_rounding_error():
    # Each child has 10 rows of weight 0.1, and min_child_weight is 1.
    X = np.repeat([[0.0], [1.0]], 10, axis=0)
    y = np.repeat([0, 1], 10)
    model = make_single_tree().fit(X, y, np.full(20, 0.1))
    assert model.predict(X) == pytest.approx(y, abs=1e-6)


def test_rounding_error_does_not_create_splits():
    X, _ = make_linear_data(5000)
    y = np.where(X[:, 0] > 0, 0.1, 0.7)
    model = GPUBoostRegressor(n_estimators=3, reg_lambda=0).fit(np.c_[X[:, 0] > 0, X[:, 1:]], y)
    assert model.get_booster().model.forest.tree_sizes.tolist() == [3, 3, 3]


def test_gain_ties_select_lowest_feature_and_bin(on_device):
    X = np.tile([0.0, 1, 2, 3], (40, 1)).T
    forest = make_single_tree(**on_device).fit(X, [0, 1, 1, 0]).get_booster().model.forest
    assert forest.feature[0] == 0
    assert forest.threshold[0] == 1.0
    assert not forest.missing_left[0]


def test_max_depth_may_far_exceed_tree_depth(on_device):
    X, y = make_linear_data(64)
    model = make_single_tree(max_depth=64, **on_device).fit(X, y)
    assert model.predict(X) == pytest.approx(y, abs=1e-3)


@pytest.mark.parametrize("n_rows", [1, 50])
def test_constant_features_predict_label_mean(on_device, n_rows):
    X = np.tile([np.nan, 1.0], (n_rows, 1))
    y = np.arange(n_rows) + 3.0
    model = GPUBoostRegressor(n_estimators=2, **on_device).fit(X, y)
    assert model.predict(X) == pytest.approx(np.full(n_rows, y.mean()))
    assert model.feature_importances_.tolist() == [0, 0]
    assert model.predict(X[:0]).shape == (0,)


def test_zero_rounds_predict_weighted_class_priors(on_device):
    model = GPUBoostClassifier(n_estimators=0, **on_device)
    probabilities = model.fit([[0]] * 4, list("abcc"), [1, 3, 2, 2]).predict_proba([[0]])
    assert probabilities[0] == pytest.approx([1 / 8, 3 / 8, 4 / 8])


def test_divergence_raises(on_device):
    with pytest.raises(ValueError, match=r"diverged.*learning_rate"):
        GPUBoostRegressor(learning_rate=1e6, max_depth=2, **on_device).fit(*make_linear_data())
