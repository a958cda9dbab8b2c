"""With one bin per distinct value, training produces the same trees as XGBoost."""

import numpy as np
import pytest

from gpuboost import GPUBoostClassifier, GPUBoostRegressor

xgboost = pytest.importorskip("xgboost")


def make_discrete_data(seed, missing_fraction):
    """Returns ``X`` with 200 distinct values per column, a real-valued signal, and weights."""
    rng = np.random.default_rng(seed)
    X = (rng.integers(-100, 100, size=(4000, 6)) / 8).astype(np.float32)
    signal = X[:, 0] * X[:, 1] / 40 + np.sin(X[:, 2]) + rng.normal(size=len(X))
    X[rng.random(X.shape) < missing_fraction] = np.nan
    # Multiples of 1/4, so that no child is within gpuboost's 2**-12 tolerance of min_child_weight.
    weights = rng.integers(2, 9, len(X)) / 4
    return X, signal, weights


def get_sorted_splits(model):
    nodes = model.get_booster().trees_to_dataframe()
    return nodes[nodes["Feature"] != "Leaf"].sort_values(["Tree", "Cover", "Gain"])


@pytest.mark.parametrize("missing_fraction", [0, 0.15])
@pytest.mark.parametrize("is_classification", [False, True])
@pytest.mark.parametrize("regularization", [{}, {"reg_alpha": 2, "gamma": 1.5, "reg_lambda": 5}])
def test_splits_and_margins_match_xgboost(is_classification, missing_fraction, regularization):
    X, signal, weights = make_discrete_data(0, missing_fraction)
    y = signal > 0.5 if is_classification else signal
    params = {
        "n_estimators": 15,
        "max_depth": 4,
        # In small nodes several splits separate the same rows, and rounding breaks the tie.
        "min_child_weight": 15,
        "base_score": np.average(y, weights=weights),
        **regularization,
    }
    if is_classification:
        model = GPUBoostClassifier(**params)
        reference = xgboost.XGBClassifier(**params)
    else:
        model = GPUBoostRegressor(**params)
        reference = xgboost.XGBRegressor(**params)
    model.fit(X, y, sample_weight=weights)
    reference.fit(X, y, sample_weight=weights)
    np.testing.assert_allclose(
        model.predict(X, output_margin=True), reference.predict(X, output_margin=True), atol=1e-4
    )
    np.testing.assert_allclose(
        model.feature_importances_, reference.feature_importances_, atol=1e-4
    )

    splits = get_sorted_splits(model)
    expected_splits = get_sorted_splits(reference)
    assert len(splits) > 100
    assert splits["Feature"].tolist() == expected_splits["Feature"].tolist()
    np.testing.assert_allclose(splits["Gain"], expected_splits["Gain"].astype(float), rtol=1e-3)
    # With missing values, XGBoost may take the highest of the thresholds that empty bins tie.
    if missing_fraction == 0:
        assert splits["Split"].tolist() == pytest.approx(expected_splits["Split"].tolist())


@pytest.mark.skipif(xgboost.__version__ < "3.5", reason="XGBoost's softmax changed in 3.5")
def test_multiclass_probabilities_match_xgboost():
    X, signal, weights = make_discrete_data(1, 0.1)
    y = np.digitize(signal, [-1, 0, 2])
    params = {"n_estimators": 8, "max_depth": 3, "min_child_weight": 15}
    model = GPUBoostClassifier(**params).fit(X, y, sample_weight=weights)
    reference = xgboost.XGBClassifier(**params).fit(X, y, sample_weight=weights)
    np.testing.assert_allclose(model.predict_proba(X), reference.predict_proba(X), atol=1e-4)
