"""Compare each objective's predictions and metrics with XGBoost's, over the first rounds."""

import numpy as np
import pytest

import gpuboost
from tests.objectives.cases import N_ROWS, OBJECTIVE_CASES, make_dmatrix_kwargs

xgboost = pytest.importorskip("xgboost", minversion="3.5")

# Random pairs differ by design. XGBoost's Cox loss omits weights from its risk sets, and it
# replaces the extreme distribution's thin tail by limits. test_gradients.py checks those cases.
COMPARABLE_CASES = [
    (case_name, is_weighted)
    for case_name in OBJECTIVE_CASES
    for is_weighted in (False, True)
    if not case_name.endswith(("mean", "extreme")) and (case_name, is_weighted) != ("cox", True)
]


def select_comparable_metrics(case, is_weighted):
    excluded = set()
    if case.is_ranking:
        excluded |= {"map@3-", "auc"}  # defined differently; see tests/metrics/test_metrics.py
        if is_weighted:
            excluded.add("aucpr")  # XGBoost ignores the weights
    if case.label_kind == "graded relevance":
        excluded |= {"map", "pre@4", "aucpr"}  # XGBoost accepts only binary labels
    return [metric for metric in case.metrics if metric not in excluded]


def train_and_predict(library, params, dmatrix_kwargs):
    """Returns the predictions on the training set, and its scores by metric."""
    data = library.DMatrix(**dmatrix_kwargs)
    history = {}
    booster = library.train(
        params, data, 3, evals=[(data, "train")], evals_result=history, verbose_eval=False
    )
    return booster.predict(data), history["train"]


@pytest.mark.filterwarnings("ignore::UserWarning:xgboost")
@pytest.mark.parametrize(("case_name", "is_weighted"), COMPARABLE_CASES)
def test_predictions_and_metrics_match_xgboost(case_name, is_weighted):
    case = OBJECTIVE_CASES[case_name]
    metrics = select_comparable_metrics(case, is_weighted)
    params = {
        **({"quantile_alpha": 0.5} if "quantile" in metrics else {}),
        **case.params,
        "eval_metric": metrics,
        "max_depth": 2,
        "base_score": 0.5,
    }
    if case_name == "softprob":
        params["num_class"] = 4
    dmatrix_kwargs = make_dmatrix_kwargs(case_name, 0, is_weighted)
    if case.is_ranking:  # so that no two scores are tied
        dmatrix_kwargs["base_margin"] = np.random.default_rng(0).normal(size=N_ROWS) / 10

    predictions, scores = train_and_predict(gpuboost, params, dmatrix_kwargs)
    expected_predictions, expected_scores = train_and_predict(xgboost, params, dmatrix_kwargs)
    np.testing.assert_allclose(predictions, expected_predictions, rtol=1e-4, atol=1e-4)
    for metric in metrics:
        assert scores[metric] == pytest.approx(expected_scores[metric], rel=1e-4), metric
