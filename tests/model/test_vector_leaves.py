"""A model with vector leaves behaves like its expansion to one tree per output."""

import json
import pickle
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import gpuboost
from gpuboost import Booster, DMatrix
from gpuboost.backends.numba import predict as numba_predict
from gpuboost.backends.numba import predict_vector
from gpuboost.explain import tree_shap

OUTPUT_COUNT = 11  # one complete chunk of outputs and one partial chunk
RANDOM = np.random.default_rng(0)
MATRIX = RANDOM.normal(size=(150, 4)).astype(np.float32)
TARGETS = np.sin(MATRIX @ RANDOM.normal(size=(4, OUTPUT_COUNT)))
MATRIX[RANDOM.random(MATRIX.shape) < 0.1] = np.nan
FRAME = pd.DataFrame(MATRIX, columns=list("abcd"))
FRAME["color"] = pd.Categorical(RANDOM.choice(list("uvwxyz"), len(MATRIX)))
TARGETS[:, ::2] += FRAME["color"].isin(["u", "w", "z"]).to_numpy()[:, None]
INPUTS = {"matrix": MATRIX, "frame": FRAME}


@cache
def train_booster(input_name="matrix", **params):
    params = {
        "multi_strategy": "multi_output_tree",
        "max_depth": 3,
        "num_parallel_tree": 2,
        "subsample": 0.8,
        "device": "numpy",
        **params,
    }
    return gpuboost.train(params, DMatrix(INPUTS[input_name], TARGETS), 3)


def copy_booster(booster, model=None, **params):
    copy = booster.copy()._copy_with_model(model or booster.model)
    copy.set_param(params)
    return copy


def expand_booster(booster):
    return copy_booster(booster, booster.model.separate_outputs(), device="numpy")


@pytest.mark.parametrize("input_name", INPUTS)
def test_predictions_equal_those_of_scalar_trees(input_name, on_device):
    data = INPUTS[input_name]
    expected = expand_booster(train_booster(input_name))
    booster = copy_booster(train_booster(input_name), **on_device)
    assert booster.model.forest.value.shape[1] == OUTPUT_COUNT
    with_margins = DMatrix(data, base_margin=TARGETS)
    for rows, options in [(data[:3], {}), (with_margins, {}), (data, {"iteration_range": (1, 3)})]:
        np.testing.assert_array_equal(
            booster.predict(rows, **options), expected.predict(rows, **options)
        )
    np.testing.assert_array_equal(booster[1:].predict(data), expected[1:].predict(data))


def test_sparse_rows_and_many_trees_are_summed_in_order(on_device, monkeypatch):
    monkeypatch.setattr(predict_vector, "_MAX_BATCH_TREES", 30)
    model = train_booster().model
    model = replace(model, forest=model.forest.select_trees(np.arange(70) % 6))
    booster = copy_booster(train_booster(), model, **on_device)
    rows = np.nan_to_num(MATRIX[:40])
    expected = expand_booster(booster).predict(rows)
    np.testing.assert_array_equal(booster.predict(sparse.csr_matrix(rows)), expected)


def test_simd_evaluation_equals_traversal(monkeypatch):
    monkeypatch.setattr(numba_predict, "_PLAN_NANOSECONDS_PER_NODE", 0)
    monkeypatch.setattr(predict_vector, "_MAX_BATCH_TREES", 5)
    booster = copy_booster(train_booster(), device="cpu", n_jobs=1)
    rows = np.tile(MATRIX, (8, 1))
    np.testing.assert_array_equal(booster.predict(rows), train_booster().predict(rows))
    assert numba_predict._plan_cache[booster.model.get_packed_forest(rows.dtype)] is not None


def test_leaf_indices_select_the_leaf_vectors():
    booster = train_booster()
    model = booster.model
    leaves = booster.predict(MATRIX, pred_leaf=True).astype(int)
    sums = model.forest.value[leaves + model.forest.tree_offsets[:-1]].sum(axis=1)
    np.testing.assert_allclose(model.base_margins + sums, booster.predict(MATRIX), atol=1e-12)
    assert booster.predict(MATRIX, pred_leaf=True, strict_shape=True).shape == (150, 3, 1, 2)


@pytest.mark.parametrize("option", ["pred_contribs", "pred_interactions"])
def test_shap_values_sum_to_the_margins(option, on_device):
    booster = train_booster("frame")[:1]
    values = copy_booster(booster, **on_device).predict(FRAME[:4], **{option: True})
    np.testing.assert_array_equal(values, booster.predict(FRAME[:4], **{option: True}))
    sums = values.reshape(4, OUTPUT_COUNT, -1).sum(axis=2)
    np.testing.assert_allclose(sums, booster.predict(FRAME[:4]), atol=1e-12)


def test_large_model_is_explained_in_groups_of_outputs(monkeypatch):
    booster = train_booster(max_depth=1)
    expected = booster.predict(MATRIX[:4], pred_contribs=True)
    monkeypatch.setattr(tree_shap, "_MAX_EXPANDED_NODES", 1)
    np.testing.assert_allclose(booster.predict(MATRIX[:4], pred_contribs=True), expected, 1e-14)


def test_only_vector_leaves_are_saved_as_version_2():
    booster = train_booster("frame")
    content = booster.save_raw()
    assert json.loads(content)["version"] == 2
    assert json.loads(expand_booster(booster).save_raw())["version"] == 1
    for loaded in (Booster(model_file=content), pickle.loads(pickle.dumps(booster))):
        assert loaded.save_raw() == content
        np.testing.assert_array_equal(loaded.predict(FRAME), booster.predict(FRAME))


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda document: document.update(version=1), "requires version 2"),
        (lambda document: document["params"].pop("multi_strategy"), "requires version 1"),
        (lambda document: document["trees"][0]["value"][1].pop(), "not a list of 11 numbers"),
        (lambda document: document["trees"][0]["value"].pop(), "differ in length"),
        (lambda document: document["trees"].pop(), "last round is incomplete"),
    ],
)
def test_inconsistent_file_is_rejected(corrupt, message):
    document = json.loads(train_booster().save_raw())
    del document["crc32"]
    corrupt(document)
    with pytest.raises(ValueError, match=message):
        Booster(model_file=json.dumps(document).encode())


def test_dumps_and_dataframe_list_the_leaf_vectors():
    booster = train_booster(max_depth=1)[:1]
    values = booster.model.forest.value
    assert f"1:leaf={values[1].tolist()}" in booster.get_dump()[0]
    assert json.loads(booster.get_dump(dump_format="json")[0])["children"][1]["leaf"] == list(
        values[2]
    )
    nodes = booster.trees_to_dataframe().query("Tree == 0")
    assert nodes["Node"].tolist() == [0] + [1] * OUTPUT_COUNT + [2] * OUTPUT_COUNT
    assert nodes["Target"].fillna(-1).tolist() == [-1, *range(OUTPUT_COUNT), *range(OUTPUT_COUNT)]
    assert nodes["Gain"].tolist() == [booster.model.forest.gain[0], *values[1], *values[2]]
    assert sum(booster.get_score().values()) == 2


def test_tree_plot_lists_the_largest_outputs():
    plt = pytest.importorskip("matplotlib.pyplot")
    booster = train_booster(max_depth=1)
    ax = gpuboost.plot_tree(booster, with_stats=False, max_outputs=1)
    plt.close(ax.figure)
    leaf = booster.model.forest.value[1]
    index = np.abs(leaf).argmax()
    assert ax.get_title() == "Tree 0, 11 outputs"
    assert f"output {index}: {leaf[index]:+.4g}\n… 10 more" in [
        text.get_text() for text in ax.texts
    ]


@pytest.mark.parametrize("input_name", INPUTS)
def test_xgboost_predicts_from_the_export_which_also_loads(input_name, tmp_path):
    xgboost = pytest.importorskip("xgboost")
    data = INPUTS[input_name]
    booster = train_booster(input_name)
    booster.save_model(tmp_path / "export.json", format="xgboost")
    exported = xgboost.Booster({"nthread": 1}, model_file=tmp_path / "export.json")
    predictions = exported.predict(xgboost.DMatrix(data, enable_categorical=True, nthread=1))
    np.testing.assert_allclose(predictions, booster.predict(data), atol=1e-6)

    imported = Booster({"device": "numpy"}, model_file=tmp_path / "export.json")
    assert imported.model.forest.value.shape == booster.model.forest.value.shape
    np.testing.assert_allclose(imported.predict(data), predictions, atol=1e-6)


def test_treelite_predicts_from_the_export(tmp_path):
    treelite = pytest.importorskip("treelite")
    train_booster().save_model(tmp_path / "export.json", format="treelite")
    exported = treelite.frontend.load_xgboost_model(tmp_path / "export.json")
    predictions = treelite.gtil.predict(exported, MATRIX, nthread=1).reshape(len(MATRIX), -1)
    np.testing.assert_allclose(predictions, train_booster().predict(MATRIX), atol=1e-6)


def test_onnx_predicts_from_the_export(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    train_booster().save_model(tmp_path / "export.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "export.onnx")
    (predictions,) = session.run(["prediction"], {session.get_inputs()[0].name: MATRIX})
    np.testing.assert_allclose(predictions, train_booster().predict(MATRIX), atol=1e-12)
