"""Import of recorded XGBoost model files, valid and corrupt. XGBoost need not be installed."""

import json
import random

import numpy as np
import pytest
import scipy.sparse

from gpuboost import Booster, GPUBoostClassifier, GPUBoostRegressor
from gpuboost.serialization.xgboost import ubjson
from tests.datasets import get_saved_model_bytes
from tests.serialization.json_editing import replace_json_value
from tests.serialization.samples import assert_close
from tests.serialization.xgboost_fixtures import (
    FIXTURE_DIRECTORY,
    make_fixture_array,
    make_fixture_frame,
    make_fixture_target,
)

MODEL_PATHS = sorted(FIXTURE_DIRECTORY.glob("*-*"))
NAMED_CATEGORIES_PATH = FIXTURE_DIRECTORY / "3.5.0-named.json"
UBJSON_PATH = FIXTURE_DIRECTORY / "3.5.0-classes.ubj"

# The keys that lead to objects within a file.
GBTREE_KEYS = ["learner", "gradient_booster", "model"]
GBTREE_PARAM_KEYS = [*GBTREE_KEYS, "gbtree_model_param"]
TREE_KEYS = [*GBTREE_KEYS, "trees", 0]
LEARNER_PARAM_KEYS = ["learner", "learner_model_param"]

N_FUZZ_RUNS = 300
FUZZ_NUMBERS = [-1, 0, 1, 3, 2**31, 2**70, 0.5, 1e300, np.nan]
FUZZ_STRINGS = ["", "-1", "0", "3", "1E99", "4000000000", "c"]
FUZZ_VALUES = [None, True, *FUZZ_NUMBERS, *FUZZ_STRINGS, [], [[]], [1], ["a", "b"], {}]


def load_booster(model_file):
    return Booster({"device": "numpy"}, model_file=model_file)


@pytest.mark.parametrize("path", MODEL_PATHS, ids=lambda path: path.name)
def test_file_gives_recorded_predictions(path):
    version, name = path.name.split("-")
    expected = json.loads((FIXTURE_DIRECTORY / f"{version}.expected").read_text())[name]
    booster = load_booster(path)
    X = make_fixture_frame() if path == NAMED_CATEGORIES_PATH else make_fixture_array()
    assert_close(booster.predict(X), expected)
    assert (booster.model.forest.cover > 0).all()
    assert load_booster(booster.save_raw()).save_raw() == booster.save_raw()


@pytest.mark.parametrize("path", [NAMED_CATEGORIES_PATH, UBJSON_PATH], ids=["named", "codes"])
def test_continued_training_is_identical_on_every_device(path, on_device):
    y = make_fixture_target()
    if path == NAMED_CATEGORIES_PATH:
        estimator_class = GPUBoostRegressor
        X = make_fixture_frame()
    else:
        estimator_class = GPUBoostClassifier
        X = make_fixture_array()
        y = (y > 1).astype(int)
    params = {"n_estimators": 2, "max_depth": 2}
    expected = estimator_class(**params, device="numpy").fit(X, y, xgb_model=path)
    actual = estimator_class(**params, **on_device).fit(X, y, xgb_model=path)
    assert get_saved_model_bytes(actual) == get_saved_model_bytes(expected)
    assert actual.get_booster()[:-2].get_dump() == load_booster(path).get_dump()
    assert actual.score(X, y) >= estimator_class(device="numpy").load_model(path).score(X, y)


@pytest.mark.parametrize("name", ["2.1.4-vectors.json", "3.5.0-dropout.json"])
def test_implicit_sparse_entries_are_missing_and_explicit_zeros_are_not(name, on_device):
    X = np.r_[make_fixture_array(), [[0, 0], [0, np.nan], [np.nan, 0], [np.nan, np.nan]]]
    is_present = ~np.isnan(X)
    X_sparse = scipy.sparse.csr_array((X[is_present], np.nonzero(is_present)), X.shape)
    booster = Booster(on_device, model_file=load_booster(FIXTURE_DIRECTORY / name).save_raw())
    np.testing.assert_array_equal(booster.predict(X_sparse), booster.predict(X))
    assert (booster.predict(np.nan_to_num(X)) != booster.predict(X)).any()


def test_format_detection_ignores_xgboost_keys_in_strings():
    booster = load_booster(NAMED_CATEGORIES_PATH)
    booster.feature_names = ["gradient_booster", '"gradient_booster":{']
    booster.set_attr(gradient_booster="{")
    assert load_booster(booster.save_raw()).feature_names == booster.feature_names


def edit_model_file(keys, value):
    return replace_json_value(NAMED_CATEGORIES_PATH, keys, value)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (NAMED_CATEGORIES_PATH.read_bytes()[:-9], ""),
        (UBJSON_PATH.read_bytes()[:-9], "truncated"),
        (UBJSON_PATH.read_bytes() + b"}", "trailing data"),
        (b"{i\x01a[$d#L" + (2**60).to_bytes(8), "length"),
        (b"{i\x01a[#L" + (2**60).to_bytes(8), "length"),
        (b"{i\x01a" + b"[" * 100_000, "recursion"),
        (b"binf\0\0\0?", "old binary"),
        (edit_model_file([*TREE_KEYS, "left_children", 1], 0), "parent"),
        (edit_model_file([*TREE_KEYS, "right_children", 0], 1), "parent"),
        (edit_model_file([*TREE_KEYS, "right_children", 0], 9), "child"),
        (edit_model_file([*TREE_KEYS, "left_children", 0], -2), "child"),
        (edit_model_file([*TREE_KEYS, "left_children", 0], 1.5), "left_children"),
        (edit_model_file([*TREE_KEYS, "split_indices", 0], 2**32), "feature"),
        (edit_model_file([*TREE_KEYS, "split_conditions", -1], 1e39), "finite"),
        (edit_model_file([*TREE_KEYS, "categories", 0], 3), "category code is out of range"),
        (edit_model_file([*TREE_KEYS, "categories_sizes", 0], 2**40), "inconsistent"),
        (edit_model_file([*TREE_KEYS, "tree_param", "num_nodes"], "4000000000"), "length"),
        (edit_model_file([*TREE_KEYS, "tree_param", "size_leaf_vector"], "4000000000"), "output"),
        (edit_model_file([*GBTREE_PARAM_KEYS, "num_trees"], "4000000000"), "num_trees"),
        (edit_model_file([*GBTREE_PARAM_KEYS, "num_parallel_tree"], "4000000000"), ""),
        (edit_model_file([*GBTREE_KEYS, "cats", "enc", 1, "offsets", 1], 99), "offsets"),
        (edit_model_file([*LEARNER_PARAM_KEYS, "num_feature"], "16000000"), "columns"),
        (edit_model_file([*LEARNER_PARAM_KEYS, "num_target"], "4000000000"), "outputs"),
        (edit_model_file([*LEARNER_PARAM_KEYS, "base_score"], "[NaN]"), "base_score"),
        (edit_model_file(["learner", "attributes"], {"best_iteration": "2"}), "best_iteration"),
        (edit_model_file(["learner", "objective", "name"], "reg:beta"), "objective 'reg:beta'"),
        (edit_model_file(["learner", "gradient_booster", "name"], "gblinear"), "gblinear"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_file_error_names_file_and_cause(content, message, tmp_path):
    (tmp_path / "bad.json").write_bytes(content)
    with pytest.raises(ValueError, match=f"bad.json.*{message}"):
        load_booster(tmp_path / "bad.json")


def mutate_model_file(path, rng):
    """Return the content of ``path`` with a random byte range or one JSON value replaced."""
    content = bytearray(path.read_bytes())
    if path.suffix == ".ubj" or rng.random() < 0.2:
        offset = rng.randrange(len(content))
        content[offset : offset + rng.choice([1, 1, 1, 0, 9, 10**6])] = rng.randbytes(1)
        return content
    document = json.loads(content)
    container = document
    while True:
        key = rng.choice(list(container) if isinstance(container, dict) else range(len(container)))
        if rng.random() >= 0.3:  # usually descend toward the trees
            key = next((name for name in GBTREE_KEYS if name in container), key)
        value = container[key]
        has_children = isinstance(value, dict | list) and len(value) > 0
        if not has_children or rng.random() < 0.05:
            container[key] = rng.choice(FUZZ_VALUES)
            return json.dumps(document).encode()
        container = value


@pytest.mark.filterwarnings("ignore:This XGBoost file does not name")
def test_random_corruption_gives_valid_model_or_value_error():
    rng = random.Random(0)
    error_messages = []
    for _ in range(N_FUZZ_RUNS):
        try:
            booster = load_booster(mutate_model_file(rng.choice(MODEL_PATHS), rng))
        except ValueError as error:
            error_messages.append(str(error))
        else:
            X = np.full((2, booster.num_features()), np.nan)
            margins = load_booster(booster.save_raw()).predict(X, output_margin=True)
            assert np.isfinite(margins).all()
    assert len(error_messages) > N_FUZZ_RUNS / 2
    assert all("from these bytes" in message for message in error_messages)


def test_ubjson_writer_matches_xgboost_bytes():
    content = UBJSON_PATH.read_bytes()
    objective = ubjson.loads(content)["learner"]["objective"]
    assert ubjson.dumps(objective) in content
