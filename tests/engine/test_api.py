"""The functions ``train`` and ``cv``."""

import numpy as np
import pytest
from sklearn.model_selection import KFold

from gpuboost import DMatrix, GPUBoostClassifier, GPUBoostRegressor, cv, train
from tests.datasets import get_saved_model_bytes, make_linear_data

X, Y = make_linear_data(400, noise=1.0)
CLASS_INDICES = np.digitize(Y, [-1, 1])


def run_cv_with_early_stopping(params, data, n_rounds, **options):
    """Returns the result of ``cv`` as a DataFrame, and the test sets of its four folds."""
    pytest.importorskip("pandas")
    test_sets = []

    def record_test_set(training_set, test_set, fold_params):
        test_sets.append(test_set)
        return training_set, test_set, fold_params

    scores = cv(
        params,
        data,
        n_rounds,
        nfold=4,
        early_stopping_rounds=3,
        fpreproc=record_test_set,
        **options,
    )
    return scores, test_sets


def test_train_matches_regressor():
    booster = train({"eta": 0.1, "lambda": 2, "seed": 4, "subsample": 0.5}, DMatrix(X, Y), 5)
    model = GPUBoostRegressor(n_estimators=5, eta=0.1, reg_lambda=2, seed=4, subsample=0.5)
    assert booster.save_raw() == get_saved_model_bytes(model.fit(X, Y))


def test_train_matches_classifier():
    booster = train({"objective": "multi:softprob", "num_class": 3}, DMatrix(X, CLASS_INDICES), 3)
    loaded = GPUBoostClassifier().load_model(booster.save_raw())
    fitted = GPUBoostClassifier(n_estimators=3).fit(X, CLASS_INDICES)
    for model in (loaded, fitted):
        np.testing.assert_array_equal(model.predict_proba(X), booster.predict(DMatrix(X)))
        assert model.classes_.tolist() == [0, 1, 2]


def test_cv_reports_mean_and_std_over_folds():
    splitter = KFold(4)
    fold_errors = []
    for training_rows, test_rows in splitter.split(X):
        booster = train({}, DMatrix(X[training_rows], Y[training_rows]), 3)
        fold_errors.append(np.abs(booster.predict(X[test_rows]) - Y[test_rows]).mean())
    data = DMatrix(X, Y)
    for fold_options in ({"folds": splitter}, {"nfold": 4, "shuffle": False}):
        scores = cv({}, data, 3, metrics="mae", as_pandas=False, **fold_options)
        assert list(scores) == ["train-mae-mean", "train-mae-std", "test-mae-mean", "test-mae-std"]
        assert scores["test-mae-mean"][-1] == pytest.approx(np.mean(fold_errors))
        assert scores["test-mae-std"][-1] == pytest.approx(np.std(fold_errors), rel=1e-5)


@pytest.mark.parametrize(
    ("kind", "shuffle"), [("rows", False), ("rows", True), ("stratified", True), ("queries", True)]
)
def test_cv_folds_equal_those_of_xgboost(kind, shuffle):
    xgboost = pytest.importorskip("xgboost")
    qid = np.arange(41) // 4 if kind == "queries" else None
    test_rows = []

    def record_test_rows(training_set, test_set, fold_params):
        test_rows.append(sorted(test_set.get_base_margin().tolist()))
        return training_set, test_set, fold_params

    options = {"seed": 7, "shuffle": shuffle, "stratified": kind == "stratified"}
    for run_cv, matrix_class, device in (
        (cv, DMatrix, "numpy"),
        (xgboost.cv, xgboost.DMatrix, "cpu"),
    ):
        data = matrix_class(X[:41], CLASS_INDICES[:41], base_margin=np.arange(41), qid=qid)
        run_cv({"device": device, "nthread": 1}, data, 1, fpreproc=record_test_rows, **options)
    assert test_rows[:3] == test_rows[3:]


def test_stratified_cv_rejects_continuous_labels():
    with pytest.raises(ValueError, match="at least nfold=3 rows, but the largest has 1"):
        cv({}, DMatrix(X, Y), stratified=True)


def test_stratified_cv_balances_classes_and_stops_at_best_round():
    scores, test_sets = run_cv_with_early_stopping(
        {"objective": "binary:logistic"}, DMatrix(X, Y > 3), 200, stratified=True
    )
    assert scores["test-logloss-mean"].idxmin() == len(scores) - 1 < 100
    assert np.ptp([test_set.get_label().sum() for test_set in test_sets]) <= 1


def test_ranking_cv_splits_by_query_and_stops_at_best_round():
    data = DMatrix(X, CLASS_INDICES, qid=np.arange(400) % 20)
    scores, test_sets = run_cv_with_early_stopping({"objective": "rank:ndcg"}, data, 50)
    assert scores["test-ndcg@32-mean"].idxmax() == len(scores) - 1
    assert [test_set.get_group().tolist() for test_set in test_sets] == [[20] * 5] * 4
