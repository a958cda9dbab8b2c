"""Ranking metrics on tied scores equal the mean over all orders of the tied rows."""

import itertools

import numpy as np
import pytest

from gpuboost import DMatrix, train

GROUP_SIZES = [1, 2, 6, 5, 4, 6]
QUERY_WEIGHTS = np.array([1, 2, 0.5, 1, 3, 1])
SUM_TOLERANCE = 2.0**-23  # a metric's terms are rounded before they are summed as integers
METRICS = ["ndcg", "ndcg@3", "map", "map@2", "pre@3"]


def evaluate_scores(labels, scores, group_sizes, metrics, device_params, weights=None):
    dmatrix = DMatrix(
        np.zeros((len(labels), 1)), labels, group=group_sizes, base_margin=scores, weight=weights
    )
    params = {"objective": "rank:ndcg", "eval_metric": metrics, "eta": 0, **device_params}
    history = {}
    train(params, dmatrix, 1, [(dmatrix, "train")], evals_result=history)
    return [history["train"][metric][0] for metric in metrics]


def score_ranking(ranked_labels, metric):
    name, _, suffix = metric.partition("@")
    top_k = int(suffix or len(ranked_labels))
    positions = np.arange(1, len(ranked_labels) + 1)
    is_relevant = ranked_labels > 0
    if name == "pre":
        return is_relevant[:top_k].mean()
    if not is_relevant.any():
        return 1.0
    if name == "map":
        precisions = is_relevant * np.cumsum(is_relevant) / positions
        return precisions[:top_k].sum() / min(is_relevant.sum(), top_k)
    gains = 2.0**ranked_labels - 1
    discounts = (1 / np.log2(positions + 1))[:top_k]
    return gains[:top_k] @ discounts / (np.sort(gains)[::-1][:top_k] @ discounts)


def average_over_tie_orders(labels, scores, metric):
    orders = np.array(list(itertools.permutations(range(len(labels)))))
    sorted_orders = orders[(np.diff(scores[orders], axis=1) <= 0).all(axis=1)]
    return np.mean([score_ranking(labels[order], metric) for order in sorted_orders])


@pytest.mark.parametrize("n_distinct_scores", [1, 3])
def test_metrics_average_over_the_orders_of_tied_rows(on_device, n_distinct_scores):
    random = np.random.default_rng(n_distinct_scores)
    labels = random.choice([0, 0, 1, 3], sum(GROUP_SIZES))
    scores = random.integers(n_distinct_scores, size=len(labels)) - 1.0
    queries = np.split(np.arange(len(labels)), np.cumsum(GROUP_SIZES)[:-1])
    expected = [
        np.average(
            [average_over_tie_orders(labels[rows], scores[rows], metric) for rows in queries],
            weights=QUERY_WEIGHTS,
        )
        for metric in METRICS
    ]
    actual = evaluate_scores(labels, scores, GROUP_SIZES, METRICS, on_device, QUERY_WEIGHTS)
    np.testing.assert_allclose(actual, expected, rtol=SUM_TOLERANCE)


@pytest.mark.parametrize("n_distinct_labels", [2, 5, 30])
def test_query_auc_is_the_fraction_of_concordant_pairs(on_device, n_distinct_labels):
    random = np.random.default_rng(0)
    group_sizes = [1, 64, 2, 33, 7]
    weights = np.array([1, 2, 3, 4, 5])
    labels = random.integers(n_distinct_labels, size=sum(group_sizes))
    labels[65:67] = 1  # a query without unequal labels is left out
    scores = random.integers(12, size=len(labels)) + labels / n_distinct_labels // 0.5
    areas = []
    for rows in np.split(np.arange(len(labels)), np.cumsum(group_sizes)[:-1]):
        is_pair = labels[rows, None] > labels[rows]
        concordance = (np.sign(scores[rows, None] - scores[rows]) + 1) / 2
        areas.append(concordance[is_pair].mean() if is_pair.any() else np.nan)
    is_defined = ~np.isnan(areas)
    expected = np.average(np.array(areas)[is_defined], weights=weights[is_defined])
    actual = evaluate_scores(labels, scores, group_sizes, ["auc"], on_device, weights)
    assert actual == pytest.approx([expected], rel=SUM_TOLERANCE)
