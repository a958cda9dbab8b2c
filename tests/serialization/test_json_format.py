"""The native model file: round trips, backward compatibility, validation and atomic writes."""

import errno
import json
import os
import pickle
from pathlib import Path

import numpy as np
import pytest

from gpuboost import GPUBoostClassifier, GPUBoostRegressor
from tests.datasets import (
    get_saved_model_bytes,
    make_linear_data,
    make_random_case,
    predict_outputs,
)
from tests.serialization.json_editing import replace_json_value

VERSION_1_PATH = Path(__file__).with_name("version_1.json")
VERSION_1_ROWS = [["a", 0.5], ["c", -999], ["z", np.inf], [None, -2.0]]
FIRST_TREE_KEYS = ["trees", 0]


@pytest.mark.parametrize("seed", range(6, 14))
def test_save_and_pickle_round_trips_are_lossless(seed, tmp_path):
    model, X, y, weights = make_random_case(seed)
    model.fit(X, y, weights).save_model(tmp_path / "model.json")
    content = get_saved_model_bytes(model)
    json.loads(content, parse_constant=pytest.fail)  # strict JSON has no NaN or Infinity
    expected = predict_outputs(model, X)
    loaded = type(model)().load_model(tmp_path / "model.json")
    for copy in (loaded, pickle.loads(pickle.dumps(model))):
        assert get_saved_model_bytes(copy) == content
        np.testing.assert_array_equal(predict_outputs(copy, X), expected)
    # Refitting gives the same model only if the parameters were restored too.
    assert get_saved_model_bytes(loaded.fit(X, y, weights)) == content


def test_version_1_file_gives_recorded_predictions(on_device):
    model = GPUBoostClassifier(**on_device).load_model(VERSION_1_PATH)
    expected = json.loads(VERSION_1_PATH.with_name("version_1_predictions.json").read_text())
    assert model.predict_proba(VERSION_1_ROWS).tolist() == expected
    assert model.classes_.tolist() == ["high", "low", "mid"]
    assert model.missing == -999


def edit_model_file(keys, value):
    return replace_json_value(VERSION_1_PATH, keys, value)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (VERSION_1_PATH.read_bytes()[:-40], ""),
        (b"[]", "not a JSON object"),
        (b'{"learner": {}}', '"format"'),
        (b"[" * 100_000, ""),
        (edit_model_file(["version"], 99), "version 99"),
        (edit_model_file(["objective"], "magic"), "objective"),
        (edit_model_file(["base_margins"], [0.0]), "output"),
        (edit_model_file([*FIRST_TREE_KEYS, "output"], 3), "output"),
        (edit_model_file([*FIRST_TREE_KEYS, "left", 0], 0), "child"),
        (edit_model_file([*FIRST_TREE_KEYS, "left", 0], 10**6), "child"),
        (edit_model_file([*FIRST_TREE_KEYS, "left", 0], 2), "parent"),
        (edit_model_file([*FIRST_TREE_KEYS, "left", 0], 1.5), "left"),
        (edit_model_file([*FIRST_TREE_KEYS, "feature", 0], 2), "feature"),
        (edit_model_file([*FIRST_TREE_KEYS, "value"], [0.0]), "length"),
        (edit_model_file([*FIRST_TREE_KEYS, "value", 0], np.nan), "finite"),
        (edit_model_file([*FIRST_TREE_KEYS, "categories", 0], 10**6), "category"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_file_error_names_file_and_cause(content, message, tmp_path):
    (tmp_path / "bad.json").write_bytes(content)
    with pytest.raises(ValueError, match=f"bad.json.*{message}"):
        GPUBoostClassifier().load_model(tmp_path / "bad.json")


def test_regressor_rejects_classifier_file():
    with pytest.raises(TypeError, match="GPUBoostClassifier"):
        GPUBoostRegressor().load_model(VERSION_1_PATH)


def test_failed_save_preserves_existing_file(tmp_path, monkeypatch):
    def raise_disk_full(file_descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    path = tmp_path / "model.json"
    path.write_text("old")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    model = GPUBoostRegressor(n_estimators=1).fit(*make_linear_data())
    with pytest.raises(OSError, match=r"No space.*model\.json"):
        model.save_model(path)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_text() == "old"
