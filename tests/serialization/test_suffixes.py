"""The suffix of a path selects the format, and a UBJSON file loads without loss."""

import numpy as np
import pytest

from gpuboost import Booster, GPUBoostClassifier, GPUBoostRegressor
from gpuboost.cli import main
from gpuboost.serialization.xgboost import ubjson
from tests.serialization.samples import assert_close, fit_small_estimator, make_loan_data

pytest.importorskip("onnx")


@pytest.fixture(scope="module")
def model():
    X, y = make_loan_data(100)
    return fit_small_estimator(X, np.where(y > 1, "yes", "no"), n_estimators=2, missing=-1)


@pytest.mark.parametrize(
    ("name", "format"),
    [("m.onnx", "onnx"), ("m.ubj", "xgboost"), ("m.UBJ", "xgboost"), ("m.bin", "gpuboost")],
)
def test_suffix_selects_format_in_save_model_and_export_command(model, name, format, tmp_path):
    path = tmp_path / name
    model.save_model(path, format=format)
    expected = path.read_bytes()
    model.save_model(path)
    assert path.read_bytes() == expected
    model.save_model(path, format="gpuboost")  # as earlier releases saved under every suffix
    assert Booster(model_file=path).save_raw() == model.get_booster().save_raw()
    assert main(["export", str(path), str(path)]) == 0
    assert path.read_bytes() == expected


def test_ubjson_file_restores_original_model(model):
    content = model.get_booster().save_raw("ubj")
    loaded = GPUBoostClassifier().load_model(content)
    assert loaded.get_booster().save_raw() == model.get_booster().save_raw()
    assert loaded.classes_.tolist() == ["no", "yes"]


def test_ubjson_file_saved_again_by_xgboost_has_no_stale_copy():
    xgboost = pytest.importorskip("xgboost")
    X, y = make_loan_data(100)
    X = X[["income", "ratio"]]
    booster = fit_small_estimator(X, y, GPUBoostRegressor, n_estimators=2).get_booster()
    first_round = xgboost.Booster(model_file=bytearray(booster.save_raw("ubj")))[:1]
    loaded = Booster({"device": "numpy"}, model_file=first_round.save_raw("ubj"))
    assert_close(loaded.predict(X), booster[:1].predict(X))


def test_edited_ubjson_file_is_rejected_until_copy_is_removed(model):
    content = model.get_booster().save_raw("ubj").replace(b"income", b"salary")
    with pytest.raises(ValueError, match=r'checksum mismatch.*remove its "Config" key'):
        Booster(model_file=content)
    content = content[: content.index(ubjson.dumps({"Config": {}})[1:-3])] + b"}"
    assert Booster(model_file=content).feature_names[0] == "salary"


def test_unexportable_model_error_names_suffix(tmp_path):
    X = {"day": np.arange(20).astype("datetime64[D]")}
    model = fit_small_estimator(X, np.arange(20), GPUBoostRegressor, n_estimators=1)
    with pytest.raises(ValueError, match=r"'day'.*suffix \.ubj.*\.json"):
        model.save_model(tmp_path / "m.ubj")
    assert not list(tmp_path.iterdir())


def test_loading_onnx_file_names_format(model, tmp_path):
    model.save_model(tmp_path / "m.onnx")
    with pytest.raises(ValueError, match=r"m\.onnx.*the ONNX format"):
        Booster(model_file=tmp_path / "m.onnx")
