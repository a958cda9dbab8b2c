"""Monotone constraints and interaction constraints."""

import numpy as np
import pytest

from gpuboost import GPUBoostClassifier, GPUBoostRegressor
from tests.datasets import get_saved_model_bytes
from tests.tree.helpers import fit_forest, list_leaf_paths, make_nonlinear_data


@pytest.mark.parametrize("params", [{}, {"grow_policy": "lossguide", "max_leaves": 30}])
def test_predictions_are_monotone_in_constrained_features(on_device, params):
    X, y = make_nonlinear_data()
    X[::9, :2] = np.nan
    model = GPUBoostRegressor(n_estimators=6, monotone_constraints="(1,-1)", **params, **on_device)
    model.fit(X, y).set_params(device="cpu")
    for feature, direction in enumerate([1, -1, 0]):
        grid = np.repeat(X[:200, None], 81, axis=1)
        grid[:, :, feature] = np.arange(-40, 41) / 16
        differences = np.diff(model.predict(grid.reshape(-1, 6)).reshape(200, 81), axis=1)
        assert (differences > 0).any() == (direction >= 0)
        assert (differences < 0).any() == (direction <= 0)


@pytest.mark.parametrize("direction", [1, -1])
@pytest.mark.parametrize("missing_row_label", [3, -3])
def test_monotone_constraint_does_not_apply_to_missing_values(
    on_device, direction, missing_row_label
):
    X = np.array([[1.0], [2.0], [np.nan]])
    y = [0, 0, missing_row_label]
    model = GPUBoostRegressor(
        n_estimators=1, learning_rate=1, reg_lambda=0, monotone_constraints=[direction], **on_device
    )
    assert model.fit(X, y).predict(X) == pytest.approx(y, abs=1e-6)


def test_monotone_constraint_applies_only_to_ordered_categoricals():
    pd = pytest.importorskip("pandas")
    rng = np.random.default_rng(0)
    grades = ["AAA", "AA", "A", "BBB", "BB", "C"]
    codes = rng.integers(6, size=600)
    X = pd.DataFrame(
        {
            "grade": pd.Categorical.from_codes(codes, grades, ordered=True),
            "income": rng.normal(size=600),
            "region": rng.choice(["n", "s"], 600),
        }
    )
    y = rng.random(600) < 0.1 + 0.08 * codes
    model = GPUBoostClassifier(n_estimators=30, monotone_constraints={"grade": 1}).fit(X, y)
    probabilities = np.array([model.predict_proba(X.assign(grade=grade))[:, 1] for grade in grades])
    assert (np.diff(probabilities, axis=0) >= 0).all()
    assert probabilities[-1].mean() > probabilities[0].mean() + 0.2

    expected_bytes = get_saved_model_bytes(model)
    model.set_params(monotone_constraints=(1, 0, 0)).fit(X, y)
    assert get_saved_model_bytes(model) == expected_bytes
    with pytest.raises(ValueError, match="unordered categories of 'region'"):
        model.set_params(monotone_constraints={"region": 1}).fit(X, y)


def test_interaction_constraints_limit_each_path_to_one_group(on_device):
    X, y = make_nonlinear_data()
    groups = [[0, 1], ["f1", 2, 3]]
    forest = fit_forest(
        X, y, n_estimators=12, max_depth=4, interaction_constraints=groups, **on_device
    )
    feature_sets = {frozenset(path) for path in list_leaf_paths(forest)}
    for features in feature_sets:
        assert len(features) == 1 or features <= {0, 1} or features <= {1, 2, 3}
    assert {frozenset([0, 1]), frozenset([4]), frozenset([5])} <= feature_sets
    assert any({2, 3} <= features for features in feature_sets)
