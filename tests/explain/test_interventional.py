"""Interventional SHAP values, against the definition of Shapley values and against shap."""

import itertools
import math
from functools import cache

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import gpuboost
from gpuboost import DMatrix, GPUBoostClassifier, GPUBoostRegressor
from gpuboost.explain import interventional

RANDOM = np.random.default_rng(0)
MATRIX = RANDOM.normal(size=(300, 3)).round(1).astype(np.float32)
COLORS = RANDOM.integers(0, 6, len(MATRIX))
SCORES = np.sin(2 * MATRIX[:, 0]) + MATRIX[:, 1] * MATRIX[:, 2] + np.isin(COLORS, [0, 2, 5])
MATRIX[RANDOM.random(MATRIX.shape) < 0.1] = np.nan
FRAME = pd.DataFrame(MATRIX, columns=list("abc"))
FRAME["color"] = pd.Categorical.from_codes(COLORS, list("uvwxyz"))
BACKGROUND = FRAME[-70:]  # more rows than one word has bits
GRADES = np.digitize(SCORES, [0, 1])
VECTOR_LEAVES = {"multi_strategy": "multi_output_tree"}
CASES = {
    "binary": (SCORES > 0.5, {}),
    "multiclass": (GRADES, {}),
    "vector_multiclass": (GRADES, VECTOR_LEAVES),
    "vector_multilabel": (np.c_[SCORES > 0, SCORES > 1].astype(int), VECTOR_LEAVES),
}


@cache
def fit_classifier(case_name):
    labels, params = CASES[case_name]
    model = GPUBoostClassifier(n_estimators=2, max_depth=5, device="numpy", **params)
    return model.fit(FRAME, labels)


def compute_shapley_values(model, row, background):
    """Enumerate the coalitions. The result is (n_background_rows, n_features, n_outputs)."""
    names = list(row.columns)
    margins = {}
    for coalition in itertools.product([False, True], repeat=len(names)):
        mixture = background.copy()
        for name in itertools.compress(names, coalition):
            mixture[name] = row[name].array.repeat(len(background))
        margins[coalition] = model.predict(mixture, output_margin=True).reshape(len(mixture), -1)
    values = np.zeros((len(background), len(names), margins[coalition].shape[1]))
    for coalition, margin in margins.items():
        for index in np.flatnonzero(coalition):
            without_feature = (*coalition[:index], False, *coalition[index + 1 :])
            weight = 1 / (len(names) * math.comb(len(names) - 1, sum(without_feature)))
            values[:, index] += weight * (margin - margins[without_feature])
    return values


@pytest.mark.parametrize("case_name", ["binary", "multiclass", "vector_multiclass"])
def test_values_are_the_mean_shapley_values_over_the_background(case_name):
    model = fit_classifier(case_name)
    explanation = model.explain(FRAME[:40], background=BACKGROUND)
    expected = compute_shapley_values(model, FRAME[:1], BACKGROUND).mean(axis=0)
    np.testing.assert_allclose(explanation.values[0], expected.squeeze(), atol=1e-14)
    mean_margins = model.predict(BACKGROUND, output_margin=True).mean(axis=0)
    np.testing.assert_allclose(explanation.base_values[0], mean_margins, atol=1e-14)
    # One row has its own coefficients, and 40 rows share a table of them.
    single_row = model.explain(FRAME[7:8], background=BACKGROUND)
    np.testing.assert_array_equal(single_row.values[0], explanation.values[7])


@pytest.mark.parametrize("case_name", CASES)
def test_probability_values_sum_to_the_probabilities(case_name):
    model = fit_classifier(case_name)
    explanation = model.explain(FRAME[-5:], background=BACKGROUND, model_output="probability")
    probabilities = model.predict_proba(BACKGROUND)
    if case_name == "binary":
        explanation = explanation.of_output(False)
        probabilities = probabilities[:, 0]
    totals = explanation.values.sum(axis=1) + explanation.base_values
    np.testing.assert_allclose(totals, probabilities[-5:], atol=1e-14)
    np.testing.assert_allclose(explanation.base_values[0], probabilities.mean(axis=0), atol=1e-14)
    if case_name.endswith("multiclass"):
        np.testing.assert_allclose(explanation.values.sum(axis=2), 0, atol=1e-15)


@pytest.mark.parametrize("model_output", ["raw", "probability"])
def test_values_match_shap(model_output):
    shap = pytest.importorskip("shap")
    model = GPUBoostClassifier(n_estimators=3, max_depth=5, device="numpy").fit(
        MATRIX, SCORES > 0.5
    )
    rows, background = MATRIX[:20] + np.float32(0.01), MATRIX[-70:] + np.float32(0.01)
    explainer = shap.TreeExplainer(model.to_xgboost(), background, model_output=model_output)
    explanation = model.explain(rows, background=background, model_output=model_output)
    np.testing.assert_allclose(explanation.values, explainer.shap_values(rows), atol=1e-6)
    np.testing.assert_allclose(explanation.base_values, explainer.expected_value, atol=1e-6)


@pytest.mark.parametrize("model_output", ["raw", "probability"])
def test_every_backend_and_block_size_gives_identical_values(model_output, on_device, monkeypatch):
    booster = fit_classifier("vector_multiclass").get_booster()[:1]
    options = {"background": BACKGROUND, "model_output": model_output}
    expected = booster.explain(FRAME[:14], **options)
    monkeypatch.setattr(interventional, "_MAX_MARGIN_BLOCK_ROWS", 9)
    monkeypatch.setattr(interventional, "_MAX_PROBABILITY_BLOCK_ROWS", 9)
    monkeypatch.setattr(interventional, "_get_max_block_values", lambda backend: 4000)
    booster.set_param(on_device)
    explanation = booster.explain(FRAME[:14], **options)
    np.testing.assert_array_equal(explanation.values, expected.values)
    np.testing.assert_array_equal(explanation.base_values, expected.base_values)


def test_sparse_weighted_background_equals_repeated_rows():
    matrix = np.nan_to_num(MATRIX)
    model = GPUBoostRegressor(n_estimators=2, max_depth=3, device="numpy").fit(matrix, SCORES)
    background = DMatrix(sparse.csr_matrix(matrix[:3]), weight=[2, 0, 1])
    explanation = model.explain(sparse.csr_matrix(matrix[3:9]), background=background)
    expected = model.explain(matrix[3:9], background=matrix[[0, 0, 2]])
    np.testing.assert_allclose(explanation.values, expected.values, atol=1e-14)
    np.testing.assert_allclose(explanation.base_values, expected.base_values, atol=1e-14)


def test_probabilities_follow_extreme_base_margins_and_the_iteration_range():
    model = fit_classifier("binary")
    options = {"base_margin": [-900.0, -30.0, 0.0, 900.0], "iteration_range": (1, 2)}
    explanation = model.explain(
        FRAME[:4], background=BACKGROUND, model_output="probability", **options
    )
    totals = explanation.values.sum(axis=1) + explanation.base_values
    expected = model.predict_proba(FRAME[:4], **options)[:, 1]
    np.testing.assert_allclose(totals, expected, rtol=1e-12, atol=1e-300)


def test_reasons_and_plots_use_the_probability_scale():
    plt = pytest.importorskip("matplotlib.pyplot")
    model = fit_classifier("binary")
    explanation = model.explain(FRAME[:9], background=BACKGROUND, model_output="probability")
    for index, label in enumerate(model.predict(FRAME[:9])):
        assert explanation.reasons()[index] == explanation.reasons(output=label)[index]
    ax = gpuboost.plot_waterfall(explanation)
    plt.close(ax.figure)
    assert ax.get_xlabel() == "Probability of class True"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model_output": "probability"}, "requires background"),
        ({"model_output": "log_loss", "background": BACKGROUND}, "model_output must be"),
        ({"background": FRAME[:0]}, "Invalid background: it has no rows"),
        ({"background": FRAME[["a", "b"]]}, "Invalid background: .*color"),
    ],
)
def test_invalid_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        fit_classifier("binary").explain(FRAME[:1], **options)


def test_probability_scale_requires_a_probability():
    model = GPUBoostRegressor(n_estimators=1, max_depth=1, device="numpy").fit(MATRIX, SCORES)
    with pytest.raises(ValueError, match="logistic or softmax objective, not 'reg:squarederror'"):
        model.explain(MATRIX, background=MATRIX, model_output="probability")
