"""``GPUBoostRanker``: the ways to pass query groups, and custom metrics."""

import numpy as np
import pytest
from sklearn.metrics import ndcg_score

from gpuboost import GPUBoostRanker
from tests.datasets import get_saved_model_bytes, make_linear_data

X, Y = make_linear_data(600, noise=1.0)
RELEVANCE = np.digitize(Y, [1, 3])


def test_group_qid_column_and_unsorted_qid_are_equivalent():
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame(X, columns=list("abc"))
    qid = np.repeat([f"q{query_index}" for query_index in range(30)], 20)
    query_weights = 1 + np.arange(30) % 3
    model = GPUBoostRanker(n_estimators=10, max_depth=3)
    model.fit(frame, RELEVANCE, group=[20] * 30, sample_weight=query_weights)
    expected = get_saved_model_bytes(model)

    model.fit(frame.assign(qid=qid), RELEVANCE, sample_weight=query_weights)
    assert get_saved_model_bytes(model) == expected

    row_order = np.arange(600).reshape(30, 20).T.ravel()
    interleaved_frame = frame.iloc[row_order]
    model.fit(
        interleaved_frame,
        RELEVANCE[row_order],
        qid=qid[row_order],
        sample_weight=query_weights,
        eval_set=[(interleaved_frame, RELEVANCE[row_order])],
        eval_qid=[qid[row_order]],
    )
    assert get_saved_model_bytes(model) == expected
    score = model.score(frame.assign(qid=qid), RELEVANCE)
    assert score == model.evals_result()["validation_0"]["ndcg@32"][-1] > 0.9

    model.set_params(early_stopping_rounds=2)
    assert model.fit(interleaved_frame, RELEVANCE[row_order], qid=qid[row_order]).best_score > 0.7
    with pytest.raises(ValueError, match="qid or group"):
        model.fit(frame, RELEVANCE)


def test_custom_metric_is_averaged_over_queries():
    def compute_ndcg_at_5(y, scores):
        return ndcg_score([2**y - 1], [scores], k=5)

    qid = np.arange(600) % 10
    model = GPUBoostRanker(n_estimators=20, eval_metric=[compute_ndcg_at_5, "ndcg@5"])
    model.fit(
        X[:300],
        RELEVANCE[:300],
        qid=qid[:300],
        eval_set=[(X[300:], RELEVANCE[300:])],
        eval_qid=[qid[300:]],
    )
    history = model.evals_result()["validation_0"]
    custom_score = history["compute_ndcg_at_5"][-1]
    assert custom_score == pytest.approx(history["ndcg@5"][-1], abs=0.01)
    assert model.score(X[300:], RELEVANCE[300:], qid[300:]) == custom_score < 1
