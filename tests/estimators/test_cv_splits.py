"""``groups`` and ``cv``, observed through the rows that a metric is computed on."""

import numpy as np
import pytest
import sklearn
from sklearn.model_selection import GroupKFold, KFold, TimeSeriesSplit, cross_validate

from gpuboost import GPUBoostRanker, GPUBoostRegressor
from tests.datasets import make_linear_data

X, _ = make_linear_data(120)
ROW_INDICES = np.arange(120.0)  # as labels, they identify the rows
GROUPS = np.array([f"customer {index % 20}" for index in range(120)])
EARLY_STOPPING = {"n_estimators": 2, "early_stopping_rounds": 2, "device": "numpy"}


def record_validation_sets(X=X, y=ROW_INDICES, groups=None, sample_weight=None, **params):
    """Fit a regressor, and return the distinct sets of labels that its metric received."""
    label_sets = set()

    def record_error(y_true, y_pred, sample_weight=None):
        label_sets.add(tuple(sorted(y_true.astype(int).tolist())))
        return np.abs(y_true - y_pred).mean()

    model = GPUBoostRegressor(eval_metric=record_error, max_depth=1, **params)
    model.fit(X, y, sample_weight, groups=groups)
    return sorted(map(list, label_sets))


@pytest.mark.usefixtures("short_search")
def test_search_uses_splits_of_cv():
    splitter = TimeSeriesSplit(3, gap=5)
    expected = [validation_rows.tolist() for _, validation_rows in splitter.split(X)]
    assert record_validation_sets(cv=splitter) == expected


@pytest.mark.usefixtures("short_search")
@pytest.mark.parametrize("cv", [4, GroupKFold(4)])
def test_search_keeps_groups_together(cv):
    validation_sets = record_validation_sets(groups=GROUPS, cv=cv)
    assert [len(set(GROUPS[rows])) for rows in validation_sets] == [5] * 4
    assert sorted(np.concatenate(validation_sets)) == list(range(120))


def test_holdout_set_keeps_groups_and_duplicates_together():
    (rows,) = record_validation_sets(groups=GROUPS, **EARLY_STOPPING)
    assert np.unique(GROUPS[rows], return_counts=True)[1].tolist() == [6, 6]
    (rows,) = record_validation_sets(np.tile(X, (3, 1)), np.tile(ROW_INDICES, 3), **EARLY_STOPPING)
    assert np.unique(rows, return_counts=True)[1].tolist() == [3] * 12


def test_holdout_set_ignores_rows_of_zero_weight():
    rows = np.arange(360) % 120
    weights = (np.arange(360) % 7 > 0).astype(int)
    kept_rows = rows[weights > 0]
    assert record_validation_sets(
        X[rows], ROW_INDICES[rows], sample_weight=weights, **EARLY_STOPPING
    ) == record_validation_sets(X[kept_rows], ROW_INDICES[kept_rows], **EARLY_STOPPING)


def test_holdout_set_is_last_split_of_cv():
    params = {"cv": TimeSeriesSplit(3, gap=5), **EARLY_STOPPING}
    assert record_validation_sets(**params) == [list(range(90, 120))]
    model = GPUBoostRegressor(**params).fit(X, ROW_INDICES)
    assert model.get_booster().model.forest.cover[0] == 85


def test_continued_training_needs_same_groups():
    model = GPUBoostRegressor(**EARLY_STOPPING).fit(X, X[:, 0], groups=GROUPS)
    assert model.fit(X, X[:, 0], groups=GROUPS, xgb_model=model).best_iteration == 3
    with pytest.raises(ValueError, match="needs an eval_set"):
        model.fit(X, X[:, 0], groups=np.arange(120) // 6, xgb_model=model)


def test_metadata_routing_passes_groups_by_default():
    class RegressorWithoutGroups(GPUBoostRegressor):
        def fit(self, X, y):
            return super().fit(X, y)

    options = {"cv": GroupKFold(2), "params": {"groups": GROUPS}, "return_estimator": True}
    with sklearn.config_context(enable_metadata_routing=True):
        estimator = GPUBoostRegressor(cv=GroupKFold(5), **EARLY_STOPPING)
        models = cross_validate(estimator, X, X[:, 0], **options)["estimator"]
        models += cross_validate(RegressorWithoutGroups(**EARLY_STOPPING), X, X[:, 0], **options)[
            "estimator"
        ]
    assert [model.get_booster().model.forest.cover[0] for model in models] == [48, 48, 54, 54]


def test_ranker_splits_keep_queries_together():
    y, qid = np.arange(120) % 3, np.arange(120) % 40
    model = GPUBoostRanker(cv=GroupKFold(4), **EARLY_STOPPING).fit(X, y, qid=qid)
    assert model.get_booster().attr("held_out").startswith("the last split of cv")
    with pytest.raises(ValueError, match="groups separates the rows of a query"):
        model.fit(X, y, qid=qid, groups=np.arange(120) // 2)
    with pytest.raises(ValueError, match="cv separates the rows of a query"):
        model.set_params(cv=list(KFold(3).split(X))).fit(X, y, qid=qid)


@pytest.mark.parametrize(
    ("params", "groups", "message"),
    [
        ({"cv": 1}, None, "cv must be from 2"),
        ({"cv": "kfold"}, None, "cv must be an integer"),
        ({"cv": 30}, GROUPS, "too few rows or groups"),
        ({"cv": []}, None, "cv has no splits"),
        ({"cv": [([0, 1], [1, 2])]}, None, "share a row"),
        ({"cv": [([0, 1], [120])]}, None, "outside the 120 rows"),
        ({"cv": [([0, 1], [])]}, None, "validation set in split 0 of cv is empty"),
        ({"cv": 3, "validation_fraction": 0.2}, None, "set only one"),
        ({}, GROUPS[:5], "groups has shape"),
        ({}, np.ones(120), "one distinct value"),
        ({}, np.full(120, np.nan), "groups must not be missing"),
    ],
)
def test_invalid_splits_are_rejected(params, groups, message):
    with pytest.raises((ValueError, TypeError), match=message):
        GPUBoostRegressor(**params).fit(X, ROW_INDICES, groups=groups)


def test_unused_cv_warns():
    with pytest.warns(UserWarning, match="cv has no effect"):
        GPUBoostRegressor(n_estimators=1, cv=3).fit(X, ROW_INDICES)


def test_one_group_is_accepted_without_split():
    """An outer ``LeaveOneGroupOut`` on two groups routes one group to each fit."""
    model = GPUBoostRegressor(n_estimators=1, device="numpy")
    expected = model.fit(X, ROW_INDICES).predict(X)
    assert model.fit(X, ROW_INDICES, groups=np.ones(120)).predict(X).tolist() == expected.tolist()
