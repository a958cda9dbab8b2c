"""ONNX runtimes reproduce gpuboost's predictions from an export, within float64 rounding error."""

import numpy as np
import pytest

from gpuboost import Booster, GPUBoostRegressor
from tests.datasets import make_linear_data, make_random_case
from tests.objectives.cases import OBJECTIVE_CASES, make_dmatrix_kwargs
from tests.serialization.samples import (
    clear_category_sets,
    fit_small_estimator,
    get_case_booster,
    make_loan_data,
    pd,
)
from tests.serialization.xgboost_fixtures import FIXTURE_DIRECTORY, make_fixture_array

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
onnx_reference = pytest.importorskip("onnx.reference")
DTYPES_BY_ONNX_TYPE = {
    "tensor(string)": str,
    "tensor(double)": np.float64,
    "tensor(float)": np.float32,
    "tensor(float16)": np.float16,
}


@pytest.fixture
def predict_with_onnx(tmp_path):
    """A function that exports ``model``, runs it on ``X`` and returns the outputs by name.

    ``X`` is the array for the single matrix input, or a mapping with one column per input.
    """

    def export_and_predict(model, X):
        path = tmp_path / "model.onnx"
        model.save_model(path, format="onnx")
        onnx.checker.check_model(path, full_check=True)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(path, options)
        columns = {"X": X} if isinstance(X, np.ndarray) else X
        inputs = {
            spec.name: np.asarray(columns[spec.name]).astype(DTYPES_BY_ONNX_TYPE[spec.type])
            for spec in session.get_inputs()
        }
        output_names = [spec.name for spec in session.get_outputs()]
        return dict(zip(output_names, session.run(None, inputs), strict=True))

    return export_and_predict


def assert_close_in_float64(actual, expected):
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=1e-11, atol=1e-13)


@pytest.mark.parametrize("case", OBJECTIVE_CASES)
def test_outputs_match_for_objective(case, predict_with_onnx):
    booster = get_case_booster(case)
    X = make_dmatrix_kwargs(case)["data"]
    outputs = predict_with_onnx(booster, X)
    expected = booster.predict(X)
    assert_close_in_float64(outputs["margin"], booster.predict(X, output_margin=True))
    if case == "logitraw":
        expected = 1 / (1 + np.exp(-expected))
    if case in ("logistic", "logitraw", "hinge"):
        assert_close_in_float64(outputs["probabilities"], np.c_[1 - expected, expected])
    elif case == "softmax":
        assert_close_in_float64(outputs["label"], expected)
    elif "label" in outputs:
        assert_close_in_float64(outputs["probabilities"], expected)
    else:
        assert_close_in_float64(outputs["prediction"], expected)


@pytest.mark.parametrize(
    "labels",
    [
        ["no", "yes"],
        [False, True],
        [-3, 5, 9],
        [1.0, 2.0],
        ["é", "b", "c"],
        np.arange(2).astype("M8[D]"),
    ],
    ids=str,
)
def test_class_labels_and_unseen_categories(labels, predict_with_onnx):
    X, y = make_loan_data()
    class_indices = np.digitize(y, [0, 2][: len(labels) - 1])
    model = fit_small_estimator(X, np.array(labels)[class_indices], max_cat_to_onehot=4)
    X_test, _ = make_loan_data(seed=1)
    X_test = X_test.astype({"job": object, "grade": object, "branch": float})
    X_test.loc[:9, ["job", "grade", "branch"]] = ["unseen", "unseen", 8]
    outputs = predict_with_onnx(model, X_test)
    assert_close_in_float64(outputs["probabilities"], model.predict_proba(X_test))
    expected_labels = model.predict(X_test)
    if expected_labels.dtype.kind == "M":
        expected_labels = expected_labels.astype(str)
    assert outputs["label"].tolist() == expected_labels.tolist()


@pytest.mark.parametrize("seed", range(5, 13))
def test_margins_match_on_random_cases(seed, predict_with_onnx):
    model, X, y, weights = make_random_case(seed, has_advanced_params=seed % 3 == 0)
    model.set_params(device="numpy").fit(X, y, weights)
    X = np.r_[X, np.random.default_rng(0).permuted(X, axis=0)]
    has_strings = any(column.levels for column in model.get_booster().model.schema.columns)
    inputs = {f"f{index}": column for index, column in enumerate(X.T)} if has_strings else X
    margins = predict_with_onnx(model, inputs)["margin"]
    assert_close_in_float64(margins, model.predict(X, output_margin=True))


def test_temporal_and_mixed_precision_columns_are_exact(predict_with_onnx):
    steps = np.random.default_rng(0).integers(20, size=(5, 500))
    X = pd.DataFrame(
        {
            "date": np.datetime64("2026-01-01") + steps[0].astype("m8[ms]"),
            "duration": steps[1].astype("m8[s]"),
            "id": 2**52 + steps[2],
            "half": (steps[3] / 10).astype(np.float16),
            "single": (steps[4] / 10).astype(np.float32),
        }
    )
    y = np.sin(steps).sum(axis=0)
    model = fit_small_estimator(X, y, GPUBoostRegressor, missing=0.1, n_estimators=12)
    assert model.feature_importances_.all()
    X_seconds = X.assign(date=(X["date"] - pd.Timestamp(0)).dt.total_seconds(), duration=steps[1])
    assert_close_in_float64(predict_with_onnx(model, X_seconds)["prediction"], model.predict(X))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("feature_types", [None, ["c", "q", "c"]])
def test_matrix_input_with_missing_sentinel(dtype, feature_types, predict_with_onnx):
    X, y = make_linear_data()
    X = X.round(1).astype(dtype)
    y = np.where(X[:, 1] == X.dtype.type(0.1), y + 5, y)
    model = fit_small_estimator(X, y, GPUBoostRegressor, missing=0.1, feature_types=feature_types)
    X[::9] = np.nan
    assert_close_in_float64(predict_with_onnx(model, X)["prediction"], model.predict(X))
    assert predict_with_onnx(model, X[:0])["prediction"].shape == (0,)


def test_column_names_may_collide_with_tensor_names(predict_with_onnx):
    X, y = make_linear_data(n_columns=6)
    X = pd.DataFrame(X, columns=["label", "_7", "_8", "ltv<80 [é]", "X", "rows"])
    model = fit_small_estimator(X, y > 0)
    outputs = predict_with_onnx(model, X)
    assert list(outputs) == ["label_", "probabilities", "margin"]
    assert_close_in_float64(outputs["probabilities"], model.predict_proba(X))


@pytest.mark.parametrize("params", [{"n_estimators": 0}, {"gamma": 1e9}, {"gamma": 60}])
def test_empty_forest_and_single_leaf_trees(params, predict_with_onnx):
    X, y = make_linear_data()
    model = fit_small_estimator(X, np.c_[y, y**2], GPUBoostRegressor, **params)
    assert_close_in_float64(predict_with_onnx(model, X)["prediction"], model.predict(X))


@pytest.mark.parametrize("is_missing_left", [False, True])
def test_empty_category_set(is_missing_left, predict_with_onnx):
    X = pd.DataFrame({"a": ["x", "y", None] * 9})
    model = fit_small_estimator(X, X["a"].isna().astype(float), GPUBoostRegressor)
    booster = clear_category_sets(model.get_booster(), is_missing_left)
    assert_close_in_float64(predict_with_onnx(booster, X)["prediction"], booster.predict(X))


@pytest.mark.parametrize("params", [{}, {"max_cat_to_onehot": 1}, {"gamma": 100}], ids=str)
def test_reference_evaluator_matches_on_categories_and_single_leaves(params, tmp_path):
    X, y = make_loan_data(n_rows=150)
    X = X[["job", "grade", "income"]]
    model = fit_small_estimator(X, y, GPUBoostRegressor, **params)
    model.save_model(tmp_path / "model.onnx", format="onnx")
    inputs = {name: np.array(list(map(str, X[name])), object) for name in ("job", "grade")}
    inputs["income"] = X["income"].to_numpy()
    evaluator = onnx_reference.ReferenceEvaluator(str(tmp_path / "model.onnx"))
    assert_close_in_float64(evaluator.run(["margin"], inputs)[0], model.predict(X))


@pytest.mark.parametrize("sign", [1, -1])
def test_root_with_one_leaf_child_has_distinct_child_ids(sign, predict_with_onnx, tmp_path):
    """onnxruntime 1.21 to 1.23 treat a root with equal child IDs as a leaf."""
    X, _ = make_linear_data()
    y = (sign * X[:, :2] > 0).all(axis=1).astype(float)
    model = fit_small_estimator(X, y, GPUBoostRegressor, max_depth=2, gamma=0.1)
    assert_close_in_float64(predict_with_onnx(model, X)["prediction"], model.predict(X))
    nodes = onnx.load(tmp_path / "model.onnx").graph.node
    (ensemble,) = (node for node in nodes if node.op_type == "TreeEnsemble")
    lists = {attribute.name: np.array(attribute.ints) for attribute in ensemble.attribute}
    assert (lists["nodes_truenodeids"] != lists["nodes_falsenodeids"])[lists["tree_roots"]].all()


def test_only_categorical_splits_with_more_than_64_categories(predict_with_onnx):
    X = pd.DataFrame({"a": pd.Categorical(np.arange(200) % 100)})
    y = np.sin(np.arange(200) % 100)
    model = fit_small_estimator(X, y, GPUBoostRegressor, max_depth=1, max_cat_to_onehot=1)
    assert_close_in_float64(predict_with_onnx(model, X)["prediction"], model.predict(X))


def test_model_imported_from_xgboost(predict_with_onnx):
    booster = Booster({"device": "numpy"}, model_file=FIXTURE_DIRECTORY / "2.1.4-dropout.json")
    X = make_fixture_array()
    assert_close_in_float64(predict_with_onnx(booster, X)["prediction"], booster.predict(X))


@pytest.mark.parametrize(
    ("name", "column", "message"),
    [("", [0, 1], "empty name"), ("id", pd.Categorical([2**60, 2**60 + 1]), "equal as float64")],
)
def test_unsupported_column_raises_and_writes_no_file(name, column, message, tmp_path):
    model = fit_small_estimator(pd.DataFrame({name: column}), [0, 1], GPUBoostRegressor)
    with pytest.raises(ValueError, match=f"column '{name}'.*{message}"):
        model.save_model(tmp_path / "model.onnx", format="onnx")
    assert not list(tmp_path.iterdir())
