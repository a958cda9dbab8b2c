"""A model trained with the installed XGBoost gives the same predictions after import."""

import numpy as np
import pytest
import scipy.sparse

from gpuboost import Booster, GPUBoostClassifier, GPUBoostRanker, GPUBoostRegressor
from gpuboost.parameters.model_params import ModelParams
from tests.datasets import make_linear_data
from tests.objectives.cases import FIRST_XGBOOST_VERSIONS, OBJECTIVE_CASES, make_dmatrix_kwargs
from tests.serialization.samples import assert_close, make_loan_data, pd

xgboost = pytest.importorskip("xgboost")
XGBOOST_VERSION = tuple(map(int, xgboost.__version__.split(".")[:2]))


def train_and_import(params, X, y=None, n_rounds=4, **dmatrix_kwargs):
    """Train with XGBoost and return ``(imported_booster, xgboost_booster)``.

    Also asserts that the JSON and UBJSON files import as the same model.
    """
    dmatrix = xgboost.DMatrix(X, y, enable_categorical=True, **dmatrix_kwargs)
    xgboost_booster = xgboost.train({"max_depth": 4, "nthread": 1, **params}, dmatrix, n_rounds)
    from_ubjson = Booster({"device": "numpy"}, model_file=xgboost_booster.save_raw("ubj"))
    from_json = Booster({"device": "numpy"}, model_file=xgboost_booster.save_raw("json"))
    assert from_ubjson.save_raw() == from_json.save_raw()
    return from_ubjson, xgboost_booster


def assert_margins_match(booster, xgboost_booster, X):
    expected = xgboost_booster.inplace_predict(X, predict_type="margin")
    assert_close(booster.predict(X, output_margin=True), expected)


@pytest.mark.parametrize("case", OBJECTIVE_CASES)
def test_predictions_and_params_match_for_objective(case):
    params = OBJECTIVE_CASES[case][2]
    if FIRST_XGBOOST_VERSIONS.get(params["objective"], ()) > XGBOOST_VERSION:
        pytest.skip("the installed XGBoost lacks the objective")
    dmatrix_kwargs = make_dmatrix_kwargs(case)
    X = dmatrix_kwargs.pop("data")
    y = dmatrix_kwargs.pop("label", None)
    xgboost_params = {**params, "num_class": 4} if case == "softprob" else params
    booster, xgboost_booster = train_and_import(xgboost_params, X, y, **dmatrix_kwargs)
    expected = xgboost_booster.inplace_predict(X)
    if case == "quantiles":
        assert_close(booster.predict(X), np.sort(expected))
    else:
        assert_close(booster.predict(X), expected)
        assert_margins_match(booster, xgboost_booster, X)
    assert booster.model.params == ModelParams.from_mapping({**params, "num_class": None})


@pytest.mark.filterwarnings("ignore:.*dart")
@pytest.mark.parametrize(
    "params",
    [
        {"num_parallel_tree": 3, "subsample": 0.7},
        {"tree_method": "exact", "gamma": 8, "max_depth": 6},
        {"grow_policy": "lossguide", "max_leaves": 9, "max_depth": 0},
        {"booster": "dart", "rate_drop": 0.5},
        {"multi_strategy": "multi_output_tree"},
        {"multi_strategy": "multi_output_tree", "num_parallel_tree": 2, "subsample": 0.7},
        {"gamma": 1e9},
    ],
    ids=str,
)
def test_predictions_match_for_tree_structure(params):
    X, y = make_linear_data(noise=1)
    X[::5, 0] = np.nan
    booster, xgboost_booster = train_and_import(params, X, np.c_[y, X[:, 2] - y])
    assert_close(booster.predict(X), xgboost_booster.inplace_predict(X))
    assert booster.num_boosted_rounds() == 4
    if params.get("tree_method") == "exact":  # some of the 8 trees must have pruned nodes
        assert xgboost_booster.save_raw("json").count(b'"num_deleted":"0"') < 8


@pytest.mark.parametrize(
    "objective",
    [
        "binary:logistic",
        "reg:logistic",
        "count:poisson",
        "reg:tweedie",
        "reg:gamma",
        "survival:cox",
    ],
)
@pytest.mark.parametrize("base_score", [1e-8, 0.9999, 1 - 1e-7])
def test_extreme_base_score(objective, base_score):
    X, y = make_linear_data()
    params = {"objective": objective, "base_score": base_score}
    booster, xgboost_booster = train_and_import(params, X, np.ones(len(y)), n_rounds=0)
    assert_margins_match(booster, xgboost_booster, X)


def test_values_equal_and_adjacent_to_thresholds():
    X, y = make_linear_data()
    booster, xgboost_booster = train_and_import({}, X.astype(float).round(1), y)
    thresholds = np.unique(booster.model.forest.threshold)[:-1]  # the last is NaN
    boundary_values = np.concatenate(
        [
            thresholds,
            thresholds.round(1),
            thresholds * (1 - 1e-9),
            thresholds * (1 + 1e-9),
            np.nextafter(thresholds.astype(np.float32), -9),
        ]
    )
    X = np.random.default_rng(0).choice(boundary_values, (2000, 3))
    assert_close(booster.predict(X), xgboost_booster.inplace_predict(X))


@pytest.mark.parametrize("feature_type", ["q", "c"])
def test_sparse_input_with_explicit_zeros(feature_type):
    X = scipy.sparse.random(500, 3, 0.6, "csr", random_state=0)
    X.data = np.random.default_rng(0).integers(4, size=X.nnz).astype(float)
    y = np.sin(X.toarray() + 1).sum(axis=1) + X.getnnz(axis=1)
    feature_types = ["q", feature_type, feature_type]
    booster, xgboost_booster = train_and_import({}, X, y, feature_types=feature_types)
    assert_close(booster.predict(X), xgboost_booster.predict(xgboost.DMatrix(X)))


@pytest.mark.parametrize("max_cat_to_onehot", [1, 99])
def test_named_categories_are_matched_by_value(max_cat_to_onehot):
    X, y = make_loan_data()
    booster, xgboost_booster = train_and_import({"max_cat_to_onehot": max_cat_to_onehot}, X, y)
    expected = xgboost_booster.inplace_predict(X)
    assert_close(booster.predict(X), expected)
    X_unencoded = X.astype({"job": object, "grade": object, "branch": float})
    assert_close(booster.predict(X_unencoded[X.columns[::-1]]), expected)
    for importance_type in ("weight", "total_gain", "total_cover"):
        expected_scores = xgboost_booster.get_score(importance_type=importance_type)
        actual_scores = booster.get_score(importance_type=importance_type)
        assert actual_scores == pytest.approx(expected_scores, rel=1e-5)


def test_sparse_input_with_categories_that_are_not_codes():
    X, y = make_loan_data()
    X = X[["ratio", "account"]]
    booster, xgboost_booster = train_and_import({}, X, y)
    X_dense = X.astype(float).to_numpy()
    present_indices = np.nonzero(~np.isnan(X_dense))
    X_sparse = scipy.sparse.csr_array((X_dense[present_indices], present_indices), X_dense.shape)
    assert_close(booster.predict(X_sparse), xgboost_booster.inplace_predict(X))


@pytest.mark.parametrize("missing_value_label", [0, 1])
def test_category_code_absent_from_every_split(missing_value_label):
    codes = np.tile([0, 1, 2, 3000, np.nan], 20)[:, None]
    y = np.nan_to_num(codes, nan=missing_value_label) == 1
    params = {"max_cat_to_onehot": 9999, "max_depth": 1}
    booster, xgboost_booster = train_and_import(params, codes, y, feature_types=["c"])
    assert 3000 not in booster.model.forest.categories
    assert_close(booster.predict(codes), xgboost_booster.inplace_predict(codes))


@pytest.mark.skipif(XGBOOST_VERSION >= (3, 4), reason="XGBoost 3.4 preserves non-ASCII names")
def test_corrupted_non_ascii_category_names_are_ignored():
    X = pd.DataFrame({"job": pd.Categorical(["cook", "éleveur"] * 9)})
    codes = X["job"].cat.codes
    with pytest.warns(UserWarning, match=r"\['job'\].*codes"):
        booster, xgboost_booster = train_and_import({}, X, codes)
    assert_close(booster.predict(X.assign(job=codes)), xgboost_booster.inplace_predict(X))
    with pytest.raises(TypeError, match="job"):
        booster.predict(X)


def test_unnamed_categories_accept_only_codes():
    codes = np.tile([0, 1, 2, 3], 20)[:, None]
    booster, xgboost_booster = train_and_import({}, codes, codes[:, 0], feature_types=["c"])
    booster.load_model(booster.save_raw())
    expected = xgboost_booster.inplace_predict(codes)
    assert_close(booster.predict(pd.DataFrame(codes)), expected)
    assert_close(booster.predict(pd.DataFrame(codes).astype("category")), expected)
    for categories in (10 * codes + 10, codes + 1):
        with pytest.raises(TypeError, match=r"column '0'.*does not name.*cat\.codes"):
            booster.predict(pd.DataFrame(categories).astype("category"))


def test_early_stopped_classifier_is_truncated_and_keeps_estimator_type(tmp_path):
    X, y = make_linear_data(noise=3)
    y = np.digitize(y, [-1, 1])
    path = tmp_path / "model.ubj"
    xgboost_model = xgboost.XGBClassifier(n_estimators=50, early_stopping_rounds=3, n_jobs=1)
    xgboost_model.fit(X[:200], y[:200], eval_set=[(X[200:], y[200:])], verbose=False)
    xgboost_model.save_model(path)
    model = GPUBoostClassifier(device="numpy").load_model(path)
    assert model.n_estimators == model.best_iteration + 1 == xgboost_model.best_iteration + 1 < 40
    assert_close(model.predict_proba(X), xgboost_model.predict_proba(X))
    np.testing.assert_array_equal(model.predict(X), xgboost_model.predict(X))
    np.testing.assert_array_equal(model.apply(X), xgboost_model.apply(X))
    with pytest.raises(TypeError, match="GPUBoostClassifier"):
        GPUBoostRegressor().load_model(path)


def test_ranker_continues_training_from_xgboost_model():
    dmatrix_kwargs = make_dmatrix_kwargs("ndcg topk")
    X = dmatrix_kwargs["data"]
    y = dmatrix_kwargs["label"]
    group = dmatrix_kwargs["group"]
    xgboost_model = xgboost.XGBRanker(n_estimators=2, n_jobs=1).fit(X, y, group=group)
    model = GPUBoostRanker(n_estimators=1, device="numpy")
    model.fit(X, y, group=group, xgb_model=xgboost_model.get_booster().save_raw())
    assert_close(model.predict(X, iteration_range=(0, 2)), xgboost_model.predict(X))
    assert model.get_booster().num_boosted_rounds() == 3


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_linear_booster_raises():
    X, y = make_linear_data()
    xgboost_booster = xgboost.train({"booster": "gblinear"}, xgboost.DMatrix(X, y > 0), 1)
    with pytest.raises(ValueError, match="gblinear"):
        Booster(model_file=xgboost_booster.save_raw())
