"""XGBoost and Treelite load an export and reproduce gpuboost's predictions."""

import json

import numpy as np
import pytest
import scipy.sparse

from gpuboost import Booster, GPUBoostClassifier, GPUBoostRegressor
from gpuboost.serialization.xgboost import missing_values
from tests.datasets import make_linear_data
from tests.objectives.cases import FIRST_XGBOOST_VERSIONS, OBJECTIVE_CASES, make_dmatrix_kwargs
from tests.serialization.samples import (
    assert_close,
    clear_category_sets,
    fit_small_estimator,
    get_case_booster,
    make_loan_data,
    pd,
)

xgboost = pytest.importorskip("xgboost")
treelite = pytest.importorskip("treelite")
XGBOOST_VERSION = tuple(map(int, xgboost.__version__.split(".")[:2]))
TREELITE_MAJOR_VERSION = int(treelite.__version__.partition(".")[0])


@pytest.fixture(params=["model.json", "model.ubj"])
def path(request, tmp_path):
    """An export path for each encoding."""
    return tmp_path / request.param


@pytest.fixture
def json_path(tmp_path):
    """The export path for a property that does not depend on the encoding."""
    return tmp_path / "model.json"


def export_to_xgboost(model, path):
    """Export ``model`` to ``path`` and return the file loaded as an ``xgboost.Booster``."""
    model.save_model(path, format="xgboost")
    return xgboost.Booster({"nthread": 1}, model_file=path)


def predict_with_treelite(path, X, output_margin=False):
    treelite_model = treelite.frontend.load_xgboost_model(path)
    predictions = treelite.gtil.predict(
        treelite_model, np.float32(X), nthread=1, pred_margin=output_margin
    )
    return predictions.squeeze()


@pytest.mark.parametrize("case", OBJECTIVE_CASES)
def test_predictions_and_params_match_for_objective(case, json_path):
    params = OBJECTIVE_CASES[case][2]
    objective = params["objective"]
    if FIRST_XGBOOST_VERSIONS.get(objective, ()) > XGBOOST_VERSION:
        pytest.skip("the installed XGBoost lacks the objective")
    booster = get_case_booster(case)
    X = make_dmatrix_kwargs(case)["data"]
    sort_if_quantiles = np.sort if case == "quantiles" else np.asarray

    xgboost_predictions = export_to_xgboost(booster, json_path).inplace_predict(X)
    assert_close(sort_if_quantiles(xgboost_predictions), booster.predict(X))
    if objective not in FIRST_XGBOOST_VERSIONS:
        output_margin = objective == "multi:softmax"
        treelite_predictions = predict_with_treelite(json_path, X, output_margin)
        expected = booster.predict(X, output_margin=output_margin)
        assert_close(sort_if_quantiles(treelite_predictions), expected)

    reimported = Booster({"device": "numpy"}, model_file=json_path)
    assert_close(reimported.predict(X, output_margin=True), booster.predict(X, output_margin=True))
    for name, value in params.items():
        if name not in ("num_class", "lambdarank_unbiased", "lambdarank_bias_norm"):
            assert reimported.model.params.to_dict()[name] == value


@pytest.mark.parametrize(
    "params",
    [
        {},
        {"max_cat_to_onehot": 1, "grow_policy": "lossguide", "max_leaves": 20, "max_depth": 0},
        {"num_parallel_tree": 2, "subsample": 0.7},
    ],
    ids=str,
)
def test_dataframe_with_named_categories(params, path):
    X, y = make_loan_data()
    labels = np.array(["low", "mid", "top"])[np.digitize(y, [0, 2])]
    model = fit_small_estimator(X, labels, **params)
    xgboost_booster = export_to_xgboost(model, path)
    xgboost_model = xgboost.XGBClassifier(n_jobs=1)
    xgboost_model.load_model(path)

    # Reversing the categories changes their codes, so only matching by name gives equal results.
    X, _ = make_loan_data(seed=1)
    for name in ("job", "branch", "account", "grade"):
        X[name] = X[name].cat.reorder_categories(list(X[name].cat.categories)[::-1])
    expected = model.predict_proba(X)
    assert_close(xgboost_model.predict_proba(X), expected)
    classes = np.array(json.loads(xgboost_booster.attr("gpuboost_classes")))
    np.testing.assert_array_equal(classes[xgboost_model.predict(X)], model.predict(X))
    assert_close(GPUBoostClassifier(device="numpy").load_model(path).predict_proba(X), expected)
    expected_gains = model.get_booster().get_score(importance_type="total_gain")
    actual_gains = xgboost_booster.get_score(importance_type="total_gain")
    assert actual_gains == pytest.approx(expected_gains, rel=1e-5)
    if TREELITE_MAJOR_VERSION < 5:  # later releases ignore the category names
        with pytest.raises(treelite.TreeliteError):
            predict_with_treelite(path, [])

    model.save_model(path, format="treelite")
    levels_by_name = json.loads(xgboost.Booster(model_file=path).attr("gpuboost_categories"))
    for name, levels in levels_by_name.items():
        X[name] = X[name].cat.set_categories(levels).cat.codes.replace(-1, np.nan)
    assert_close(predict_with_treelite(path, X), expected)


def test_integer_categories_in_array_are_exported_as_codes(json_path):
    X, y = make_loan_data()
    X = X[["ratio", "branch"]].astype(float).to_numpy()
    model = fit_small_estimator(X, y, GPUBoostRegressor, feature_types=["q", "c"])
    model.save_model(json_path, format="xgboost")
    xgboost_model = xgboost.XGBRegressor(n_jobs=1)
    xgboost_model.load_model(json_path)
    assert_close(xgboost_model.predict(X), model.predict(X))
    assert_close(predict_with_treelite(json_path, X), model.predict(X))


def test_infinite_thresholds_and_missing_value_splits(path):
    X = np.tile([[-np.inf, 1], [0, 1], [np.inf, 1], [np.nan, 1], [0, np.nan]], (9, 1))
    model = fit_small_estimator(X, np.tile([0, 3, 9, 20, 50], 9), GPUBoostRegressor)
    assert {-np.inf, np.inf} <= set(model.get_booster().model.forest.threshold)
    X = np.r_[X, [[3e38, -3e38], [-3e38, 3e38], [1, np.inf], [1, -np.inf]]]
    assert_close(export_to_xgboost(model, path).inplace_predict(X), model.predict(X))
    assert_close(predict_with_treelite(path, X), model.predict(X))


@pytest.mark.parametrize("is_ordered", [False, True])
def test_categorical_split_on_missing_values(is_ordered, json_path):
    X = pd.DataFrame({"a": pd.Categorical(["x", None] * 9, ["w", "x", "y"], is_ordered)})
    model = fit_small_estimator(X, X["a"].isna().astype(float), GPUBoostRegressor)
    X["a"] = X["a"].cat.remove_unused_categories()
    assert_close(export_to_xgboost(model, json_path).inplace_predict(X), model.predict(X))


def test_empty_category_set(json_path):
    X = pd.DataFrame({"a": pd.Categorical(["x", "y", None] * 9)})
    model = fit_small_estimator(X, X["a"].isna().astype(float), GPUBoostRegressor, max_depth=1)
    booster = clear_category_sets(model.get_booster(), is_missing_left=True)
    assert_close(export_to_xgboost(booster, json_path).inplace_predict(X), booster.predict(X))


@pytest.mark.parametrize(
    ("objective", "base_score"),
    [("binary:logistic", 1e-9), ("binary:logistic", 1 - 1e-9), ("count:poisson", 1e-60)],
)
def test_base_margin_outside_base_score_range(objective, base_score, json_path):
    X, y = make_linear_data()
    model = fit_small_estimator(
        X, y > 0, GPUBoostRegressor, objective=objective, base_score=base_score, num_parallel_tree=2
    )
    margins = export_to_xgboost(model, json_path).inplace_predict(X, predict_type="margin")
    assert_close(margins, model.predict(X, output_margin=True))


def test_model_without_trees(path):
    X, y = make_linear_data()
    model = fit_small_estimator(X, y, GPUBoostRegressor, n_estimators=0)
    assert_close(export_to_xgboost(model, path).inplace_predict(X), model.predict(X))


@pytest.mark.parametrize(("best_iteration", "expected"), [("2", "2"), ("1", None)])
def test_best_iteration_is_exported_only_if_last_round(best_iteration, expected, json_path):
    booster = get_case_booster("squared").copy()
    booster.set_attr(best_iteration=best_iteration)
    assert export_to_xgboost(booster, json_path).attr("best_iteration") == expected


def assert_export_matches(model, X, path):
    """Assert that XGBoost's three interfaces and Treelite predict ``X`` like ``model``."""
    expected = model.predict(X)
    xgboost_booster = export_to_xgboost(model, path)
    assert_close(xgboost_booster.inplace_predict(X), expected)
    assert_close(xgboost_booster.predict(xgboost.DMatrix(X, nthread=1)), expected)
    xgboost_model = xgboost.XGBRegressor(n_jobs=1)
    xgboost_model.load_model(path)
    assert_close(xgboost_model.predict(X), expected)
    treelite_model = treelite.frontend.load_xgboost_model(path)
    assert_close(treelite.gtil.predict(treelite_model, X, nthread=1).squeeze(), expected)
    assert_close(GPUBoostRegressor(device="numpy").load_model(path).predict(X), expected)


def make_sentinel_data(sentinel):
    """Return ``(X, y)`` with two numeric columns and one of codes, each with ``sentinel``."""
    rng = np.random.default_rng(0)
    X = np.c_[rng.normal(size=(300, 2)).round(1), rng.integers(6, size=300)]
    is_missing = rng.random(X.shape) < 0.2
    y = np.where(is_missing, [0.5, -1, 1], np.sin(2 * X)).sum(axis=1)
    return np.where(is_missing, sentinel, X), y


@pytest.mark.parametrize("sentinel", [-999, 0, -0.1, 3, 999, np.inf, -np.inf])
def test_missing_sentinel_needs_no_argument_in_xgboost(sentinel, json_path):
    X, y = make_sentinel_data(sentinel)
    model = fit_small_estimator(
        X, y, GPUBoostRegressor, missing=sentinel, feature_types=["q", "q", "c"]
    )
    X = np.r_[X, [[-1e6, 1e6, 77], [1e6, -1e6, 1], [np.nan] * 3]]
    expected = model.predict(X)
    if np.isfinite(sentinel):  # a DMatrix rejects infinity
        assert_export_matches(model, X, json_path)
    xgboost_booster = export_to_xgboost(model, json_path)
    assert_close(xgboost_booster.inplace_predict(X), expected)
    assert_close(xgboost_booster.inplace_predict(X, missing=sentinel), expected)


def test_sentinel_splits_preserve_shap_values_and_total_gains(json_path):
    X, y = make_sentinel_data(-999)
    booster = fit_small_estimator(X, y, GPUBoostRegressor, missing=-999).get_booster()
    xgboost_booster = export_to_xgboost(booster, json_path)
    contributions = xgboost_booster.predict(xgboost.DMatrix(X, nthread=1), pred_contribs=True)
    assert_close(contributions, booster.predict(X, pred_contribs=True))
    expected_gains = booster.get_score(importance_type="total_gain")
    actual_gains = xgboost_booster.get_score(importance_type="total_gain")
    assert actual_gains == pytest.approx(expected_gains, rel=1e-4)


def test_too_many_sentinel_splits_raise(json_path, monkeypatch):
    monkeypatch.setattr(missing_values, "_MAX_ADDED_NODES", 10)
    model = fit_small_estimator(*make_sentinel_data(-999), GPUBoostRegressor, missing=-999)
    with pytest.raises(ValueError, match=r"missing=-999.*more than 10 nodes"):
        model.save_model(json_path, format="xgboost")


@pytest.mark.parametrize("max_cat_to_onehot", [1, 10])
def test_unknown_category_code_is_routed_as_missing(max_cat_to_onehot, json_path):
    X, y = make_sentinel_data(np.nan)
    model = fit_small_estimator(
        X, y, GPUBoostRegressor, feature_types=["q", "q", "c"], max_cat_to_onehot=max_cat_to_onehot
    )
    X[::2, 2] = 40
    assert_export_matches(model, X, json_path)


@pytest.mark.parametrize("format", ["xgboost", "treelite"])
@pytest.mark.parametrize(
    "values", [20240101 + np.arange(30), 1_700_000_000 + np.arange(30), 1 + np.arange(30) / 1e9]
)
def test_values_that_cross_a_threshold_as_float32_raise(values, format, json_path):
    X = pd.DataFrame({"a": values})
    model = fit_small_estimator(X, np.arange(30) // 20, GPUBoostRegressor)
    with pytest.raises(ValueError, match="column 'a' needs float64"):
        model.save_model(json_path, format=format)


@pytest.mark.parametrize(
    "values", [(1 - 1e-9, 1), (0.3, 0.1 + 0.2), (2**25 - 1, 2**25), (1e6 + 0.05, 1e6 + 0.06)]
)
def test_collision_that_thresholds_do_not_show_is_recorded(values, json_path):
    X = np.tile([0.0, *values], 9)[:, None]
    model = fit_small_estimator(X, np.tile([-1, 0, 1], 9), GPUBoostRegressor, n_estimators=2)
    model = GPUBoostRegressor(device="numpy").load_model(model.get_booster().save_raw())
    with pytest.raises(ValueError, match=r"column 'f0' .*equal as float32"):
        model.save_model(json_path, format="xgboost")


def test_recorded_collision_matches_numpy_on_device(on_device):
    X = np.tile([[1 - 1e-9, 0.5], [1, 0.5], [1, 2**25 + 0.5]], (9, 1))
    model = fit_small_estimator(X, np.tile([0, 1, 2], 9), GPUBoostRegressor, **on_device)
    assert model.get_booster().attr("float32_collisions") == "[0]"


@pytest.mark.parametrize(
    "values", [20240101 + 100 * np.arange(12), 1_700_000_000 + 86_400 * np.arange(12)]
)
def test_large_integers_are_rejected_even_if_training_values_are_distinct(values, json_path):
    X = np.tile(values, 3)[:, None]
    model = fit_small_estimator(X, np.tile(np.arange(12) % 5, 3), GPUBoostRegressor)
    with pytest.raises(ValueError, match=r"column 'f0' needs float64"):
        model.save_model(json_path, format="xgboost")
    model.get_booster().set_attr(float32_collisions="[]")
    assert_export_matches(model, X, json_path)


def test_large_continuous_values_that_are_distinct_as_float32_are_exported(json_path):
    X = np.tile(5e7 + 1234.56 * np.arange(12), 3)[:, None]
    y = np.tile(np.arange(12) % 5, 3)
    assert_export_matches(fit_small_estimator(X, y, GPUBoostRegressor), X, json_path)


def test_isolated_collision_in_large_continuous_column_is_tolerated(json_path):
    X = np.arange(12_000.0)[:, None]
    y = np.arange(12_000.0)
    params = {"n_estimators": 1, "max_depth": 1}
    forest = fit_small_estimator(X, y, GPUBoostRegressor, **params).get_booster().model.forest
    X[int(forest.threshold[0]) - 1] = forest.threshold[0] - 1e-9
    model = fit_small_estimator(X, y, GPUBoostRegressor, **params)
    errors = export_to_xgboost(model, json_path).inplace_predict(X) - model.predict(X)
    assert (np.abs(errors) > 0.1).sum() == 1


@pytest.mark.parametrize("feature_types", [None, ["q", "q", "c"]])
@pytest.mark.parametrize("missing", [np.nan, 0, 3])
def test_model_trained_on_sparse_matrix(missing, feature_types, json_path):
    X, y = make_sentinel_data(0)
    X_sparse = scipy.sparse.csr_matrix(X)
    X_sparse.data[::9] = 0  # explicit zeros
    model = fit_small_estimator(
        X_sparse, y, GPUBoostRegressor, missing=missing, feature_types=feature_types
    )
    model = GPUBoostRegressor(device="numpy").load_model(model.get_booster().save_raw())
    assert_export_matches(model, X_sparse, json_path)
    assert_export_matches(model, X_sparse.toarray(), json_path)


def test_sparse_matrix_with_missing_values_raises(json_path):
    X, y = make_sentinel_data(np.nan)
    model = fit_small_estimator(scipy.sparse.csr_array(X), y, GPUBoostRegressor)
    with pytest.raises(ValueError, match="separates 0 from missing values"):
        model.save_model(json_path, format="xgboost")
    model.get_booster().set_attr(sparse_input=None)
    assert_export_matches(model, X, json_path)


def test_names_with_special_characters(path):
    X, y = make_linear_data(n_columns=4)
    X = pd.DataFrame(X, columns=["ltv<80 [%]", 'é "q" \\ /', "a\tb\nc", "inf"])
    # Category names outside ASCII need XGBoost 3.4.
    positive_category = "é" if XGBOOST_VERSION >= (3, 4) else "e"
    X["日本"] = pd.Categorical(np.where(y > 0, positive_category, "z"))
    model = fit_small_estimator(X, y, GPUBoostRegressor)
    xgboost_booster = export_to_xgboost(model, path)
    assert xgboost_booster.feature_names == list(X.columns)
    assert_close(xgboost_booster.inplace_predict(X), model.predict(X))
    assert_close(Booster({"device": "numpy"}, model_file=path).predict(X), model.predict(X))


@pytest.mark.parametrize(
    ("column", "params", "message"),
    [
        (1.7e9 + np.arange(4), {}, "equal as float32"),
        (1e50 * np.arange(4), {}, "range of float32"),
        (1e-50 * np.arange(4), {}, "range of float32"),
        (np.arange(4, dtype=np.float16), {}, "float16"),
        (np.arange(4).astype("M8[D]").astype("M8[s]"), {}, "dates"),
        (pd.Categorical([0.5, 1, 2, 3]), {}, "neither all strings nor all integers"),
        (pd.Categorical([0, 1, 2, 3]), {"missing": 0.5}, "truncate missing=0.5"),
        (list("abcd"), {"missing": 0}, "missing=0"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unsupported_column_raises_and_preserves_existing_file(column, params, message, json_path):
    X = pd.DataFrame({"a": column})
    model = fit_small_estimator(X, [0, 1, 2, 3], GPUBoostRegressor, reg_lambda=0, **params)
    json_path.write_text("old")
    with pytest.raises(ValueError, match=f"column 'a'.*{message}"):
        model.save_model(json_path, format="xgboost")
    assert list(json_path.parent.iterdir()) == [json_path]
    assert json_path.read_text() == "old"


@pytest.mark.parametrize("scale", [1e50, 1e-50])
def test_leaf_values_outside_float32_range_raise(scale, json_path):
    X, y = make_linear_data()
    model = fit_small_estimator(X, scale * y.astype(float), GPUBoostRegressor)
    with pytest.raises(ValueError, match=r"largest absolute value.*range of float32"):
        model.save_model(json_path, format="xgboost")


def test_negative_categories_in_array_raise(json_path):
    X, y = make_linear_data()
    model = fit_small_estimator(X.round(), y > 0, feature_types=["q", "c", "q"])
    with pytest.raises(ValueError, match=r"column 'f1'.*interpret as codes"):
        model.save_model(json_path, format="xgboost")


def test_control_character_in_feature_name_raises_for_json(json_path):
    X, y = make_linear_data()
    model = fit_small_estimator(pd.DataFrame(X, columns=["a", "b\0", "c"]), y > 0)
    with pytest.raises(ValueError, match=r"column 'b\\x00'.*control"):
        model.save_model(json_path, format="xgboost")
