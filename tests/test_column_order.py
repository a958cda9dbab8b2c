"""Positional results and settings refer to the columns and rows as the user passed them."""

import numpy as np
import pandas as pd
import pytest

from gpuboost import DMatrix, GPUBoostRanker, GPUBoostRegressor, cv, train
from tests.datasets import get_saved_model_bytes

NUMPY = {"device": "numpy", "max_depth": 3}
FRAME = pd.DataFrame(np.random.default_rng(0).integers(4, size=(60, 3)), columns=list("abc"))
Y = FRAME["a"] * FRAME["b"] - FRAME["c"]
ROTATED = FRAME[["b", "c", "a"]]
INTERLEAVED_QUERY_IDS = np.arange(60) % 6


def fit_regressor(X, xgb_model=None, **params):
    return GPUBoostRegressor(n_estimators=2, **NUMPY, **params).fit(X, Y, xgb_model=xgb_model)


def test_unvalidated_features_are_matched_by_index_if_a_name_is_absent():
    model = fit_regressor(FRAME)
    booster = model.get_booster()
    renamed = FRAME.set_axis(list("xyz"), axis=1)
    renamed_matrix = DMatrix(renamed)
    expected = model.predict(FRAME)
    for predict in (model.predict, booster.predict, booster.inplace_predict):
        for data in (renamed, ROTATED):
            np.testing.assert_array_equal(predict(data, validate_features=False), expected)
        with pytest.raises(ValueError, match="feature_names mismatch"):
            predict(renamed)
    actual = booster.predict(renamed_matrix, validate_features=False)
    np.testing.assert_array_equal(actual, expected)
    assert renamed_matrix.feature_names == list("xyz")


def test_contributions_follow_input_columns():
    booster = fit_regressor(FRAME).get_booster()
    data = ROTATED.assign(unused=1.0)
    indices = [1, 2, 0, 3]  # of b, c, a and the bias in training order
    expected = np.insert(booster.predict(FRAME, pred_contribs=True)[:, indices], 3, 0, axis=1)
    for table in (data, DMatrix(data), DMatrix([data[:20], data[20:]])):
        np.testing.assert_array_equal(booster.predict(table, pred_contribs=True), expected)

    expected = booster.predict(FRAME, pred_interactions=True)[:, indices][:, :, indices]
    expected = np.insert(np.insert(expected, 3, 0, axis=1), 3, 0, axis=2)
    np.testing.assert_array_equal(booster.predict(data, pred_interactions=True), expected)


def test_explanation_follows_input_columns():
    frame = FRAME.assign(b=FRAME["b"].astype(str))
    model = fit_regressor(frame)
    expected = model.explain(frame)
    explanation = model.explain(frame.assign(unused=1.0)[["b", "unused", "c", "a"]])
    assert explanation.feature_names == ["b", "c", "a"]
    np.testing.assert_array_equal(explanation.values, expected.values[:, [1, 2, 0]])
    assert explanation.data.tolist() == frame[["b", "c", "a"]].to_numpy().tolist()


@pytest.mark.parametrize(
    ("name", "positional_value", "named_value"),
    [
        ("monotone_constraints", (0, 1, 0), {"c": 1}),
        ("monotone_constraints", {1: 1}, {"c": 1}),
        ("interaction_constraints", "[[0, 1], [2]]", [["b", "c"], ["a"]]),
    ],
)
def test_constraints_of_continued_training_index_input_columns(name, positional_value, named_value):
    initial = fit_regressor(FRAME)
    expected = get_saved_model_bytes(fit_regressor(FRAME, initial, **{name: named_value}))
    for value in (positional_value, named_value):
        assert get_saved_model_bytes(fit_regressor(ROTATED, initial, **{name: value})) == expected
        booster = train({**NUMPY, name: value}, DMatrix(ROTATED, Y), 2, xgb_model=initial)
        assert booster.save_raw() == expected


def test_continued_training_rejects_ambiguous_indices_and_extra_columns():
    initial = fit_regressor(FRAME, monotone_constraints=(1, 0, 0))
    with pytest.raises(ValueError, match="monotone_constraints is ambiguous"):
        fit_regressor(ROTATED, initial, monotone_constraints=(1, 0, 0))
    with pytest.raises(ValueError, match=r"not trained on: \['d'\]"):
        fit_regressor(FRAME.assign(d=1.0), initial)


def test_loaded_params_keep_their_columns_after_reordering():
    initial = fit_regressor(FRAME, monotone_constraints=(1, 0, 0), feature_types=list("qcq"))
    content = get_saved_model_bytes(initial)
    loaded = GPUBoostRegressor(device="numpy").load_model(content)
    expected = get_saved_model_bytes(fit_regressor(FRAME, initial))
    assert get_saved_model_bytes(loaded.fit(ROTATED, Y, xgb_model=content)) == expected
    expected = fit_regressor(ROTATED, monotone_constraints=(0, 0, 1), feature_types=list("cqq"))
    assert get_saved_model_bytes(loaded.fit(ROTATED, Y)) == get_saved_model_bytes(expected)


@pytest.mark.parametrize("feature_types", [list("qqcq"), list("qcq")])
def test_ranker_feature_types_may_include_qid_column(feature_types):
    frame = FRAME.assign(qid=INTERLEAVED_QUERY_IDS)[["qid", "a", "b", "c"]]
    model = GPUBoostRanker(n_estimators=1, feature_types=feature_types, **NUMPY).fit(frame, Y > 0)
    assert model.get_booster().feature_types == ["q", "c", "q"]
    np.testing.assert_array_equal(model.predict(frame), model.predict(ROTATED))


def test_group_offsets_of_interleaved_queries_are_rejected():
    dmatrix = DMatrix(FRAME, qid=INTERLEAVED_QUERY_IDS)
    with pytest.raises(ValueError, match="sort the rows by qid"):
        dmatrix.get_uint_info("group_ptr")


def test_cv_folds_have_consecutive_queries_with_one_weight_each():
    def check_fold(predictions, fold):
        query_labels = np.split(fold.get_label(), fold.get_uint_info("group_ptr")[1:-1])
        assert [set(labels + 1) for labels in query_labels] == [{w} for w in fold.get_weight()]
        return "n_queries", len(query_labels)

    query_ids = INTERLEAVED_QUERY_IDS
    dmatrix = DMatrix(FRAME, query_ids, qid=query_ids, weight=np.arange(1, 7))
    scores = cv({**NUMPY, "objective": "rank:ndcg"}, dmatrix, 1, custom_metric=check_fold)
    assert scores["test-n_queries-mean"].tolist() == [2]
    assert dmatrix.slice([5, 1, 11]).get_weight().tolist() == [6, 2]
