"""Tests of ``Explanation``: reasons, original feature values and conversion to ``shap``."""

import datetime as dt

import numpy as np
import pytest

from gpuboost import GPUBoostClassifier, GPUBoostRegressor
from tests.datasets import make_linear_data

pd = pytest.importorskip("pandas")


@pytest.fixture(scope="module")
def loan_model_and_data():
    """``(model, X)``: a binary classifier on categorical, float32, date and constant columns."""
    rng = np.random.default_rng(0)
    X = pd.DataFrame(
        {
            "credit": rng.choice(["bad", "good"], 400),
            "salary": rng.choice([30.1, 80.5], 400).astype(np.float32),
            "since": rng.choice(pd.to_datetime(["2001-05-01", "2026-01-01"]), 400),
            "branch": "north",
        }
    )
    score = (
        np.where(X.credit == "good", 4, 0)
        + np.where(X.salary > 50, 2, 0)
        + np.where(X.since < "2010", 1, 0)
    )
    y = np.where(score + rng.normal(size=400) > 3.5, "approved", "declined")
    return GPUBoostClassifier(n_estimators=30, max_depth=1).fit(X, y), X


def test_reasons_use_original_names_and_values(loan_model_and_data):
    model, _ = loan_model_and_data
    applicant = {"branch": "new", "since": dt.date(2026, 2, 3), "salary": 30.1, "credit": "bad"}
    explanation = model.explain(applicant)
    (reasons,) = explanation.reasons(5)
    feature_values = [(reason.feature, reason.value) for reason in reasons]
    assert feature_values == [("credit", "bad"), ("salary", 30.1), ("since", "2026-02-03")]
    assert explanation.reasons(5, output="declined") == [reasons]
    assert explanation.reasons(output="approved") == [[]]
    assert explanation.reasons(1, output="approved", sign=-1)[0][0].effect == -reasons[0].effect
    assert str(reasons[0]).startswith("credit = bad (+")
    assert explanation.data[0, 3] == "new"
    with pytest.raises(ValueError, match=r"approved.*'maybe'"):
        explanation.reasons(output="maybe")


def test_multiclass_reasons_default_to_predicted_class():
    X, y = make_linear_data()
    labels = np.array(["low", "mid", "high"])[np.digitize(y, [-1, 1])]
    model = GPUBoostClassifier(n_estimators=5).fit(X, labels)
    explanation = model.explain(X[:20])
    assert explanation.values.shape == (20, 3, 3)
    assert explanation.base_values.shape == (20, 3)
    default_reasons = explanation.reasons()
    for row_index, label in enumerate(model.predict(X[:20])):
        assert default_reasons[row_index] == explanation[row_index].reasons(output=label)[0]


def test_regressor_reasons_are_sorted_by_absolute_effect():
    X, y = make_linear_data()
    model = GPUBoostRegressor(n_estimators=20).fit(X, y)
    first, second = model.explain([[-2, -1, 0]]).reasons(2)[0]
    assert (first.feature, second.feature) == ("f0", "f1")
    assert (first.effect, second.effect) == pytest.approx((-4, 1), abs=0.5)


@pytest.mark.filterwarnings("ignore")
def test_to_shap_result_is_accepted_by_shap_plots(loan_model_and_data):
    shap = pytest.importorskip("shap")
    pytest.importorskip("matplotlib").use("Agg")
    from matplotlib import pyplot

    model, X = loan_model_and_data
    shap_explanation = model.explain(X).to_shap()
    shap.plots.beeswarm(shap_explanation, show=False)
    pyplot.figure()
    shap.plots.waterfall(shap_explanation[0], show=False)
    labels = [label.get_text() for ax in pyplot.gcf().axes for label in ax.get_yticklabels()]
    pyplot.close("all")
    assert f"{X.credit[0]} = credit" in labels


def test_logistic_regressor_reasons_keep_both_signs_and_boolean_values():
    X = {"owner": [True, False] * 20, "comment": ["a", None] * 20}
    model = GPUBoostRegressor(n_estimators=5, objective="reg:logistic", min_child_weight=0)
    explanation = model.fit(X, [0.3, 0.1] * 20).explain(X)
    (first_row_reason,), (second_row_reason,) = explanation[:2].reasons(1)
    assert first_row_reason.value is True
    assert second_row_reason.effect < 0 < first_row_reason.effect
    pytest.importorskip("shap")
    assert explanation.to_shap().display_data[1].tolist() == [False, "missing"]
