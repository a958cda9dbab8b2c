"""Seven loan applications, with trees small enough to derive analytically.

Every residual is 0.5 or -0.5, and every hessian 0.25.
"""

import numpy as np
import pytest
from scipy.special import expit

from gpuboost import GPUBoostClassifier

SALARY = ["<=50K", "<=50K", "<=50K", ">50K", ">50K", ">50K", "<=50K"]
CREDIT = ["bad", "good", "good", "bad", "good", "normal", "normal"]
HAS_BAD_CREDIT = [credit == "bad" for credit in CREDIT]
APPROVED = [0, 1, 1, 0, 1, 1, 0]
LEARNING_RATE = 0.3  # the default
BASE_PARAMS = {"n_estimators": 1, "base_score": 0.5, "reg_lambda": 0, "min_child_weight": 0}


def fit_tree(columns, **params):
    """Returns a forest of one tree, and its approval probabilities for the training rows."""
    X = np.array(columns, object).T
    model = GPUBoostClassifier(**(BASE_PARAMS | params)).fit(X, APPROVED)
    return model.get_booster().model.forest, model.predict_proba(X)[:, 1]


def compute_similarity_scores(forest):
    """Per node, the squared gradient sum divided by the hessian sum."""
    return (forest.value / LEARNING_RATE) ** 2 * forest.cover


def test_salary_split_gain(on_device):
    forest, _ = fit_tree([SALARY], **on_device)
    assert compute_similarity_scores(forest) == pytest.approx([1 / 7, 0, 1 / 3])
    assert round(forest.gain[0], 3) == 0.190


def test_tree_matches_tutorial(on_device):
    forest, probabilities = fit_tree([SALARY, HAS_BAD_CREDIT], **on_device)
    # The root; {normal, good}; {bad}, which salary does not split; then low and high salaries.
    assert forest.feature.tolist() == [1, 0, -1, -1, -1]
    assert compute_similarity_scores(forest) == pytest.approx([1 / 7, 1.8, 2, 1 / 3, 2])
    assert forest.gain.round(3).tolist() == [3.657, 0.533, 0, 0, 0]
    leaf_weights = np.array([-2, 2 / 3, 2 / 3, -2, 2, 2, 2 / 3])
    assert probabilities == pytest.approx(expit(LEARNING_RATE * leaf_weights), rel=1e-12)


@pytest.mark.parametrize("max_cat_to_onehot", [1, None])
def test_best_categorical_split_isolates_good_credit(on_device, max_cat_to_onehot):
    forest, probabilities = fit_tree(
        [SALARY, CREDIT], max_depth=1, max_cat_to_onehot=max_cat_to_onehot, **on_device
    )
    assert forest.feature[0] == 1
    assert forest.categories.tolist() == [1]
    assert compute_similarity_scores(forest) == pytest.approx([1 / 7, 3, 1])
    assert round(forest.gain[0], 3) == 3.857
    expected = [expit(0.6 if credit == "good" else -0.3) for credit in CREDIT]
    assert probabilities == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize(
    ("params", "expected_gains"),
    [
        ({"gamma": 0.53}, [3.657, 0.533]),
        ({"gamma": 0.54}, [3.657]),
        ({"min_child_weight": 0.5}, [3.657, 0.533]),
        ({"min_child_weight": 0.51}, [0.190]),
        ({"reg_lambda": 1, "max_depth": 1}, [round(1 / 1.5 + 2.25 / 2.25 - 0.25 / 2.75, 3)]),
        ({"reg_alpha": 0.5, "max_depth": 1}, [0.25 / 0.5 + 1 / 1.25]),
    ],
)
def test_regularized_split_gains(on_device, params, expected_gains):
    forest, _ = fit_tree([SALARY, HAS_BAD_CREDIT], **params, **on_device)
    assert forest.gain[forest.left >= 0].round(3).tolist() == expected_gains
