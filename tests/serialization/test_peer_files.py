"""Import of recorded LightGBM and CatBoost files. Neither library need be installed."""

import json
import random
import re

import numpy as np
import pytest

from gpuboost import Booster, DMatrix, GPUBoostClassifier, GPUBoostRegressor, train
from gpuboost.cli import main
from tests.serialization.peer_fixtures import (
    N_SHAP_ROWS,
    PEER_DIRECTORY,
    make_peer_array,
    make_peer_frame,
    make_probe_rows,
)
from tests.serialization.samples import assert_close

EXPECTED = json.loads((PEER_DIRECTORY / "expected").read_text())
X, Y = make_peer_array()
FRAME, _ = make_peer_frame()


def load_booster(model_file):
    return Booster({"device": "numpy"}, model_file=model_file)


def edit_file(name, old_text="", new_text=""):
    text = (PEER_DIRECTORY / name).read_text(encoding="utf-8")
    assert re.search(old_text, text)
    return re.sub(old_text, new_text, text, count=1).encode()


def assert_equal_values(actual, expected):
    np.testing.assert_allclose(np.ravel(actual), np.ravel(expected), rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("name", EXPECTED)
def test_file_gives_recorded_predictions_and_shap_values(name):
    expected = EXPECTED[name]
    data = FRAME if name == "pandas.txt" else X
    rows = FRAME[:24] if data is FRAME else make_probe_rows(expected["thresholds"])
    booster = load_booster(load_booster(PEER_DIRECTORY / name).save_raw())
    assert_equal_values(booster.predict(rows), expected["values"])
    if name != "nested.json":  # CatBoost's SHAP values for this model do not sum to its margins
        shap_values = booster.predict(data[:N_SHAP_ROWS], pred_contribs=True)
        assert_equal_values(shap_values, expected["shap"])
    windows_content = b"\xef\xbb\xbf" + edit_file(name).replace(b"\n", b"\r\n")
    assert load_booster(windows_content).save_raw() == booster.save_raw()


@pytest.mark.parametrize(
    ("objective", "link"),
    [
        ("regression_l1", lambda margins: margins),
        ("quantile", lambda margins: margins),
        ("regression sqrt", lambda margins: margins * np.abs(margins)),
        ("binary sigmoid:0.7", lambda margins: 1 / (1 + np.exp(-0.7 * margins))),
        ("cross_entropy_lambda", lambda margins: np.log1p(np.exp(margins))),
    ],
)
def test_lightgbm_objective_selects_link_also_in_onnx(objective, link, tmp_path):
    onnx_reference = pytest.importorskip("onnx.reference")
    expected = link(load_booster(PEER_DIRECTORY / "codes.txt").predict(X[:9], output_margin=True))
    booster = load_booster(edit_file("codes.txt", "objective=.*", f"objective={objective}"))
    assert_equal_values(booster.predict(X[:9]), expected)
    booster.save_model(tmp_path / "model.onnx")
    session = onnx_reference.ReferenceEvaluator(str(tmp_path / "model.onnx"))
    assert_equal_values(session.run(None, {"X": X[:9]})[-2].reshape(9, -1)[:, -1], expected)


def test_catboost_scale_bias_and_class_order_are_preserved():
    booster = load_booster(PEER_DIRECTORY / "oblivious.json")
    scaled_content = edit_file("oblivious.json", r'bias": \[1, \[.*?\]', 'bias": [0.5, [3]')
    expected = 0.5 * (booster.predict(X) - booster.model.base_margins) + 3
    assert_equal_values(load_booster(scaled_content).predict(X), expected)
    model = GPUBoostClassifier(device="numpy").load_model(PEER_DIRECTORY / "nested.json")
    assert model.classes_.tolist() == ["c", "a", "b"]
    assert (model.predict(X) == model.classes_[model.predict_proba(X).argmax(axis=1)]).all()


def test_command_line_predicts_with_lightgbm_categories(tmp_path):
    FRAME[:24].to_csv(tmp_path / "rows.csv", index=False)
    paths = [PEER_DIRECTORY / "pandas.txt", tmp_path / "rows.csv", "-o", tmp_path / "out.csv"]
    assert main(["predict", "--device", "numpy", *map(str, paths)]) == 0
    probabilities = np.loadtxt(tmp_path / "out.csv", delimiter=",", skiprows=1)[:, -1]
    assert_equal_values(probabilities, EXPECTED["pandas.txt"]["values"])


def test_ambiguous_pandas_categories_require_codes():
    with pytest.warns(UserWarning, match=r"\['is_new', 'grade'\].*cat\.codes"):
        booster = load_booster(edit_file("pandas.txt", r"\[0:1\]", "[0:2]"))
    with pytest.raises(TypeError, match="'grade'"):
        booster.predict(FRAME)
    predictions = booster.predict(FRAME.assign(grade=FRAME["grade"].cat.codes)[:24])
    assert_equal_values(predictions, EXPECTED["pandas.txt"]["values"])


def test_xgboost_export_keeps_side_of_decimals_on_thresholds():
    pytest.importorskip("xgboost")
    booster = load_booster(PEER_DIRECTORY / "codes.txt")
    rows = np.r_[X, np.round(X + np.array([0.1, 0.5, 0]), 1)]
    assert_close(booster.to_xgboost().inplace_predict(rows), booster.predict(rows))


def test_continued_training_uses_estimator_params_or_names_load_only_objective():
    path = PEER_DIRECTORY / "oblivious.json"
    model = GPUBoostRegressor(max_depth=2, device="numpy").load_model(path)
    assert model.max_depth == 2
    assert model.score(X, Y) < model.fit(X, Y, xgb_model=path).score(X, Y)
    with pytest.raises(ValueError, match="reg:sqrt cannot be trained"):
        train({"device": "numpy"}, DMatrix(X, Y), 1, xgb_model=PEER_DIRECTORY / "zero.txt")


def test_learning_rate_is_imported():
    assert load_booster(PEER_DIRECTORY / "codes.txt").model.params.learning_rate == 0.1
    assert load_booster(PEER_DIRECTORY / "forest.txt").model.params.learning_rate == 1
    options = '"boosting_options": {"learning_rate": 0.03}, "loss_function"'
    content = edit_file("oblivious.json", '"loss_function"', options)
    assert load_booster(content).model.params.learning_rate == 0.03


@pytest.mark.filterwarnings("ignore:.*updater")
def test_refresh_keeps_intercept_that_lightgbm_stores_in_leaves():
    booster = load_booster(edit_file("codes.txt", "objective=.*", "objective=regression"))
    params = {"process_type": "update", "updater": "refresh", "device": "numpy"}
    refreshed = train(params, DMatrix(X, Y + 1000), 2, xgb_model=booster)
    assert refreshed.predict(X).mean() == pytest.approx(Y.mean() + 1000, abs=0.01)


def test_constraint_accepts_column_name_with_space():
    params = {"monotone_constraints": {"is new": 1}, "device": "numpy"}
    booster = train(params, DMatrix(FRAME, Y > 2), 1, xgb_model=PEER_DIRECTORY / "pandas.txt")
    assert booster.model.params.monotone_constraints == [0, 1, 0, 0]


def test_column_with_space_does_not_replace_another_model_column():
    booster = train({"device": "numpy"}, DMatrix({"a b": X[:, 0], "a_b": X[:, 2]}, Y), 1)
    with pytest.raises(ValueError, match=r"lacks columns .*'a_b'"):
        booster.predict(DMatrix({"a b": X[:, 0]}))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (edit_file("codes.txt", "is_linear=0", "is_linear=1"), "linear trees"),
        (edit_file("codes.txt", "objective=.*", "objective=beta"), "objective 'beta'"),
        (edit_file("codes.txt", r"(?s)Tree=0.*?(?=Tree=1)", ""), "1 trees"),
        (edit_file("codes.txt", r"left_child=\S+", "left_child=0"), "parent"),
        (edit_file("codes.txt", r"leaf_value=\S+ ", "leaf_value="), "leaf_value of tree 0"),
        (edit_file("pandas.txt", r"(?s)feature_importances.*", ""), "truncated"),
        (edit_file("pandas.txt")[:-9], "pandas_categorical is truncated"),
        (edit_file("nested.json")[:-9], ""),
        (edit_file("nested.json", "FloatFeature", "OnlineCtr"), "'OnlineCtr'"),
        (
            edit_file("nested.json", '"float_', '"text_features": [{"feature_id": "t"}], "float_'),
            r"text features \['t'\]",
        ),
        (b"CBM1\0\0", r"\.cbm"),
        (b'{"name": "tree", "version": "v4"}', "dump_model"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_file_error_names_file_and_cause(content, message, tmp_path):
    (tmp_path / "bad").write_bytes(content)
    with pytest.raises(ValueError, match=f"bad'.*{message}"):
        load_booster(tmp_path / "bad")


@pytest.mark.filterwarnings("ignore:This LightGBM file")
def test_random_corruption_gives_valid_model_or_value_error():
    rng = random.Random(0)
    error_messages = []
    for _ in range(150):
        content = edit_file(rng.choice(list(EXPECTED)))
        number = rng.choice(list(re.finditer(rb"-?[0-9][0-9.e-]*", content[:1500])))
        replacement = rng.choice([b"", b"-1", b"0", b"9", b"0.5", b"1e999", b"4000000000", b"[]"])
        try:
            booster = load_booster(
                content[: number.start()] + replacement + content[number.end() :]
            )
        except ValueError as error:
            error_messages.append(str(error))
        else:
            row = np.full((1, booster.num_features()), np.nan)
            assert np.isfinite(booster.predict(row, output_margin=True)).all()
    assert len(error_messages) > 30
    assert all("from these bytes" in message for message in error_messages)
