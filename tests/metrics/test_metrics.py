"""Compare the built-in metrics with scikit-learn's and SciPy's."""

from functools import cache, partial

import numpy as np
import pytest
from scipy import stats
from sklearn import metrics as sklearn_metrics

from gpuboost import DMatrix, train
from tests.objectives.cases import (
    OBJECTIVE_CASES,
    QUERY_GROUP_SIZES,
    make_case_dmatrix,
    make_dmatrix_kwargs,
    train_case,
)


def make_mean_metric(compute_terms):
    """A metric that is the weighted mean of ``compute_terms(y, predictions)``."""

    def compute_mean(y, predictions, sample_weight):
        return np.average(compute_terms(y, predictions), weights=sample_weight)

    return compute_mean


def make_query_metric(score_query, empty_query_score):
    """A metric that is the weighted mean over queries, without those that score NaN.

    A query with no relevant row scores ``empty_query_score``.
    """

    def compute_mean(y, predictions, sample_weight):
        offsets = np.cumsum(QUERY_GROUP_SIZES)[:-1]
        queries = zip(np.split(y, offsets), np.split(predictions, offsets), strict=True)
        query_scores = np.array(
            [
                score_query(labels, scores) if labels.any() else empty_query_score
                for labels, scores in queries
            ]
        )
        is_defined = ~np.isnan(query_scores)
        weights = None if sample_weight is None else sample_weight[is_defined]
        return np.average(query_scores[is_defined], weights=weights)

    return compute_mean


def compute_ndcg(labels, scores, k=None):
    if len(labels) == 1:
        return 1.0
    return sklearn_metrics.ndcg_score([2**labels - 1], [scores], k=k)


def compute_average_precision(labels, scores):
    """The mean over relevant rows, and over the positions that each may take among its ties."""
    precisions = []
    for score in scores[labels > 0]:
        higher_labels = labels[scores > score]
        tied_labels = labels[scores == score]
        n_preceding_ties = np.arange(len(tied_labels))
        relevant_fraction = (tied_labels.sum() - 1) / max(len(tied_labels) - 1, 1)
        n_relevant = higher_labels.sum() + n_preceding_ties * relevant_fraction + 1
        precisions.append(np.mean(n_relevant / (len(higher_labels) + n_preceding_ties + 1)))
    return np.mean(precisions)


def compute_precision_at_4(labels, scores):
    return np.mean([labels[scores == score].mean() for score in np.sort(scores)[::-1][:4]])


def compute_query_auc(labels, scores):
    return np.nan if labels.all() else sklearn_metrics.roc_auc_score(labels, scores)


def compute_pooled_rmse(y, predictions, sample_weight):
    return np.sqrt(sklearn_metrics.mean_squared_error(y, predictions, sample_weight=sample_weight))


def compute_multi_quantile_loss(y, predictions, sample_weight):
    alphas = OBJECTIVE_CASES["quantiles"].params["quantile_alpha"]
    losses = [
        sklearn_metrics.mean_pinball_loss(y, column, alpha=alpha, sample_weight=sample_weight)
        for column, alpha in zip(predictions.T, alphas, strict=True)
    ]
    return np.mean(losses)


def compute_tweedie_nloglik(y, predictions, sample_weight):
    """For a variance power of 1.3."""
    deviance = sklearn_metrics.mean_tweedie_deviance(
        y, predictions, sample_weight=sample_weight, power=1.3
    )
    return deviance / 2 + np.average(y**0.7, weights=sample_weight) / (0.3 * 0.7)


# By (case name, metric name). In the lambdas, `y_pred` is the result of `Booster.predict`.
REFERENCE_METRICS = {
    ("squared", "rmse"): sklearn_metrics.root_mean_squared_error,
    ("squared", "mae"): sklearn_metrics.mean_absolute_error,
    ("squared", "mape"): sklearn_metrics.mean_absolute_percentage_error,
    ("squared", "mphe"): make_mean_metric(lambda y, y_pred: np.hypot(1, y - y_pred) - 1),
    ("squared", "quantile"): sklearn_metrics.mean_pinball_loss,
    ("several targets", "rmse"): compute_pooled_rmse,
    ("squared log1p", "rmsle"): sklearn_metrics.root_mean_squared_log_error,
    ("quantiles", "quantile"): compute_multi_quantile_loss,
    ("expectile", "expectile"): make_mean_metric(
        lambda y, y_pred: np.where(y > y_pred, 0.8, 0.2) * (y - y_pred) ** 2
    ),
    ("normal", "normal-nloglik"): make_mean_metric(
        lambda y, y_pred: -stats.norm.logpdf(y, y_pred[:, 0], np.exp(y_pred[:, 1] / 2))
    ),
    ("logitraw", "error@-0.5"): make_mean_metric(lambda y, y_pred: (y_pred > -0.5) != y),
    ("logistic", "logloss"): sklearn_metrics.log_loss,
    ("logistic", "error"): make_mean_metric(lambda y, y_pred: (y_pred > 0.5) != y),
    ("logistic", "error@0.3"): make_mean_metric(lambda y, y_pred: (y_pred > 0.3) != y),
    ("logistic", "auc"): sklearn_metrics.roc_auc_score,
    ("several labels", "auc"): sklearn_metrics.roc_auc_score,
    ("softprob", "mlogloss"): sklearn_metrics.log_loss,
    ("softprob", "merror"): make_mean_metric(lambda y, y_pred: y_pred.argmax(axis=1) != y),
    ("softprob", "auc"): partial(
        sklearn_metrics.roc_auc_score, multi_class="ovr", average="weighted"
    ),
    ("poisson", "poisson-nloglik"): make_mean_metric(
        lambda y, y_pred: -stats.poisson.logpmf(y, y_pred)
    ),
    ("gamma", "gamma-deviance"): sklearn_metrics.mean_gamma_deviance,
    ("gamma", "gamma-nloglik"): make_mean_metric(
        lambda y, y_pred: -stats.expon.logpdf(y, scale=y_pred)
    ),
    ("tweedie", "tweedie-nloglik@1.3"): compute_tweedie_nloglik,
    ("ndcg topk", "ndcg"): make_query_metric(compute_ndcg, 1.0),
    ("ndcg topk", "ndcg@5-"): make_query_metric(partial(compute_ndcg, k=5), 0.0),
    ("map topk", "map"): make_query_metric(compute_average_precision, 1.0),
    ("map topk", "pre@4"): make_query_metric(compute_precision_at_4, 0.0),
    ("map topk", "auc"): make_query_metric(compute_query_auc, np.nan),
}


@cache
def evaluate_case(case_name, is_weighted):
    """Returns the predictions on the test set, and its scores by metric."""
    booster, history = train_case(case_name, {}, 5, is_weighted)
    return booster.predict(make_case_dmatrix(case_name, 1)), history["test"]


@pytest.mark.parametrize(("case_name", "metric"), REFERENCE_METRICS)
@pytest.mark.parametrize("is_weighted", [False, True])
def test_metric_matches_reference(case_name, metric, is_weighted):
    predictions, scores = evaluate_case(case_name, is_weighted)
    test_data = make_dmatrix_kwargs(case_name, 1, is_weighted)
    expected = REFERENCE_METRICS[case_name, metric](
        test_data["label"].astype(float), predictions, sample_weight=test_data.get("weight")
    )
    assert scores[metric][-1] == pytest.approx(expected, rel=1e-6)


def score_margins(metric, labels, margins, **params):
    """The value of ``metric`` for ``margins``, from one round with a learning rate of zero."""
    data = DMatrix(np.zeros((len(labels), 1)), labels, base_margin=margins)
    params = {"objective": "binary:logistic", "eta": 0, "eval_metric": metric, **params}
    history = {}
    train(params, data, 1, [(data, "all")], evals_result=history)
    return history["all"][metric][0]


@pytest.mark.parametrize(
    ("metric", "signal", "background"),
    [("ams@0.25", 2, 0), ("ams@0.5", 2.5, 1.5), ("ams@0", 4, 3), ("ams", 4, 3)],
)
def test_ams_selects_top_fraction_and_averages_ties(metric, signal, background):
    score = score_margins(metric, [1, 1, 0, 1, 0, 0, 1, 0], [5, 4, 3, 3, 3, 3, 2, 1])
    background += 10
    expected = np.sqrt(2 * ((signal + background) * np.log1p(signal / background) - signal))
    assert score == pytest.approx(expected)


@pytest.mark.parametrize("n_rows", [2, 64, 65, 4097, 20_000])
def test_auc_is_exact_for_close_and_tied_scores(on_device, n_rows):
    rng = np.random.default_rng(0)
    labels = np.append([0, 1], rng.random(n_rows - 2) < 0.3)
    margins = -6 + 1e-6 * (labels + rng.normal(size=n_rows)).round(2)
    roc_auc = score_margins("auc", labels, margins, **on_device)
    assert roc_auc == pytest.approx(sklearn_metrics.roc_auc_score(labels, margins))
    if n_rows > 1000:  # the interpolated curve converges to scikit-learn's step function
        pr_auc = score_margins("aucpr", labels, margins, **on_device)
        expected = sklearn_metrics.average_precision_score(labels, margins)
        assert pr_auc == pytest.approx(expected, abs=0.003)


def test_map_at_k_divides_by_at_most_k_relevant_rows():
    score = score_margins("map@3", [1, 0, 1, 1, 1], [5, 4, 3, 2, 1], objective="rank:map")
    assert score == pytest.approx((1 + 2 / 3) / 3)


def test_auc_of_single_class_is_nan():
    assert np.isnan(score_margins("auc", [1, 1], [0, 1]))


@pytest.mark.parametrize(
    ("metric", "message"),
    [
        ("loglos", "Did you mean 'logloss'"),
        ("mlogloss", "is not defined for binary:logistic"),
        ("auc@3", "suffix"),
        ("ndcg@0", "suffix"),
        ("gamma-deviance", "above 0"),
    ],
)
def test_invalid_metric_raises(metric, message):
    with pytest.raises(ValueError, match=message):
        score_margins(metric, [0, 1], [0, 0])
