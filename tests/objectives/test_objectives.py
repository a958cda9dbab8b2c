"""Train with every built-in objective, on every backend."""

from functools import cache

import numpy as np
import pytest

from gpuboost import Booster, DMatrix, GPUBoostRegressor, train
from tests.datasets import compute_r2_score, make_linear_data
from tests.emulator import fake_cupy
from tests.objectives.cases import OBJECTIVE_CASES, make_case_dmatrix, train_case

N_COMPARED_ROUNDS = 3
# The other cases handle absent weights with the same code as one of these.
DISTINCT_UNWEIGHTED_CASES = [
    "squared",
    "absolute",
    "logistic",
    "softprob",
    "cox",
    "aft normal",
    "ndcg topk",
    "map mean",
]
# (case name, is weighted, emulator seed). The emulator runs odd seeds only with --exhaustive.
IDENTITY_CASES = [
    (case_name, is_weighted, 0 if is_weighted or case_name in DISTINCT_UNWEIGHTED_CASES else 1)
    for case_name in OBJECTIVE_CASES
    for is_weighted in (False, True)
]


@cache
def train_numpy_reference(case_name, is_weighted):
    return train_case(case_name, {"device": "numpy"}, N_COMPARED_ROUNDS, is_weighted)


@pytest.mark.parametrize(("case_name", "is_weighted", "seed"), IDENTITY_CASES)
def test_model_metrics_and_predictions_match_numpy(on_fast_device, case_name, is_weighted, seed):
    fake_cupy.set_schedule_seed(seed)
    expected, expected_history = train_numpy_reference(case_name, is_weighted)
    actual, history = train_case(case_name, on_fast_device, N_COMPARED_ROUNDS, is_weighted)
    assert actual.save_raw() == expected.save_raw()
    assert history == expected_history
    loaded = Booster(on_fast_device, model_file=actual.save_raw())
    np.testing.assert_array_equal(
        loaded.predict(make_case_dmatrix(case_name)), expected.predict(make_case_dmatrix(case_name))
    )


@pytest.mark.parametrize("case_name", OBJECTIVE_CASES)
def test_training_improves_test_score(case_name):
    case = OBJECTIVE_CASES[case_name]
    _, history = train_case(case_name, {}, 20)
    scores = history["test"][case.metrics[0]]
    if case.is_ranking:
        assert scores[-1] > scores[0]
    else:
        assert scores[-1] < scores[0]


def test_quantile_predictions_are_sorted_and_calibrated(on_device):
    X, y = make_linear_data(3000, noise=1.0)
    alphas = [0.1, 0.5, 0.51, 0.9]
    model = GPUBoostRegressor(
        objective="reg:quantileerror", quantile_alpha=alphas, n_estimators=25, max_depth=2
    )
    predictions = model.fit(X, y).set_params(**on_device).predict(X)
    assert (np.diff(predictions, axis=1) >= 0).all()
    assert (np.diff(model.predict(X, output_margin=True), axis=1) < 0).any()
    assert (y[:, None] <= predictions).mean(axis=0) == pytest.approx(alphas, abs=0.04)


@pytest.mark.parametrize("objective", ["reg:absoluteerror", "reg:quantileerror"])
@pytest.mark.parametrize("scale", [1e-40, 1e40])
def test_robust_losses_are_invariant_to_label_scale(objective, scale):
    X, y = make_linear_data()
    alpha = 0.5 if objective == "reg:quantileerror" else None
    model = GPUBoostRegressor(objective=objective, quantile_alpha=alpha, n_estimators=30)
    expected_score = compute_r2_score(y, model.fit(X, y).predict(X))
    score = compute_r2_score(y, model.fit(X, y * scale).predict(X) / scale)
    assert score == pytest.approx(expected_score, abs=0.01)
    constant_labels = np.full_like(y, scale)
    assert model.fit(X, constant_labels).predict(X) == pytest.approx(scale, rel=1e-12, abs=0)


def test_multi_target_fit_equals_separate_fits():
    X, y = make_linear_data()
    targets = np.c_[y * 1e-9, 1e9 + X[:, 2]]
    model = GPUBoostRegressor(n_estimators=5)
    expected = np.column_stack([model.fit(X, target).predict(X) for target in targets.T])
    np.testing.assert_array_equal(model.fit(X, targets).predict(X), expected)


@pytest.mark.parametrize(
    ("objective", "invalid_label"),
    [
        ("reg:squaredlogerror", -1),
        ("count:poisson", -0.5),
        ("reg:gamma", 0),
        ("reg:tweedie", -1),
        ("binary:logistic", 2),
        ("binary:hinge", 0.5),
        ("multi:softprob", 1.5),
        ("rank:ndcg", -1),
        ("survival:aft", 0),
    ],
)
def test_out_of_range_label_error_names_row(objective, invalid_label):
    with pytest.raises(ValueError, match=r"^label .*row 2"):
        train({"objective": objective}, DMatrix(np.eye(4), [1, 1, invalid_label, 1]))
