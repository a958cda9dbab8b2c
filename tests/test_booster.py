"""``Booster``: prediction options, slices, copies, evaluation and dumps."""

import copy
import json
import pickle

import numpy as np
import pytest
from sklearn.metrics import log_loss

from gpuboost import Booster, DMatrix, GPUBoostClassifier, GPUBoostRegressor, train
from tests.datasets import make_linear_data

X, Y = make_linear_data(400, noise=1.0)


def test_iteration_range_slices_and_leaf_indices_are_consistent(on_device):
    params = {"objective": "multi:softmax", "num_class": 3, "num_parallel_tree": 2, "max_depth": 2}
    booster = train(params, DMatrix(X, np.digitize(Y, [-1, 1])), 4)
    booster.set_param(on_device)
    margins = booster.predict(X, output_margin=True, iteration_range=(1, 3))
    np.testing.assert_array_equal(booster[1:3].inplace_predict(X, predict_type="margin"), margins)
    np.testing.assert_array_equal(booster[1:3].predict(X), margins.argmax(axis=1))

    leaf_indices = booster.predict(X, pred_leaf=True, iteration_range=(1, 3), strict_shape=True)
    assert leaf_indices.shape == (400, 2, 3, 2)  # rows, rounds, classes, parallel trees
    forest = booster.model.forest
    leaf_values = forest.value[leaf_indices + forest.tree_offsets[6:18].reshape(2, 3, 2)]
    np.testing.assert_allclose(leaf_values.sum(axis=(1, 3)) + booster.model.base_margins, margins)

    assert len(booster[0].get_dump()) == 6
    assert len(booster[::2].get_dump()) == 12
    assert len(booster[:-1].get_dump()) == 18
    with pytest.raises(ValueError, match="iteration_range"):
        booster.predict(X, iteration_range=(0, 5))
    with pytest.raises(IndexError):
        booster[:5]


def test_strict_shape_keeps_output_axis():
    assert train({}, DMatrix(X, Y), 2).predict(X, strict_shape=True).shape == (400, 1)


def test_copies_have_equal_but_independent_attributes(tmp_path):
    booster = train({}, DMatrix(X, Y), 2)
    booster.set_attr(owner="risk")
    booster.save_model(tmp_path / "model.json")
    copies = [
        Booster(model_file=tmp_path / "model.json"),
        pickle.loads(pickle.dumps(booster)),
        booster.copy(),
        copy.copy(booster),
        copy.deepcopy(booster),
    ]
    for booster_copy in copies:
        assert booster_copy.save_raw() == booster.save_raw()
        booster_copy.set_attr(owner=None, comment="copy")
    assert booster.attributes() == {"owner": "risk"}
    assert booster.attr("comment") is None


def test_eval_formats_default_metric():
    booster = GPUBoostClassifier(n_estimators=2).fit(X, Y > 1).get_booster()
    data = DMatrix(X, Y > 1)
    loss = float(booster.eval(data).removeprefix("[0]\teval-logloss:"))
    assert loss == pytest.approx(log_loss(Y > 1, booster.predict(data)))


def test_importance_scores_and_dumps_of_known_tree():
    rows = [["poor", 30], ["good", 20], ["good", 40], [None, 30]]
    data = DMatrix(rows, [0, 8, 10, 0], feature_names=["credit", "age"])
    booster = train({"eta": 1, "lambda": 0, "base_score": 0}, data, 1)
    assert booster.get_score() == {"credit": 1, "age": 1}
    assert booster.get_score(importance_type="total_gain") == {"credit": 81, "age": 2}
    assert booster.get_dump() == [
        "0:[credit:{good}] yes=1,no=2,missing=2\n"
        "\t1:[age<30.0] yes=3,no=4,missing=4\n"
        "\t\t3:leaf=8.0\n"
        "\t\t4:leaf=10.0\n"
        "\t2:leaf=0.0\n"
    ]
    root = json.loads(booster.get_dump(dump_format="json", with_stats=True)[0])
    assert root["split_condition"] == ["good"]
    assert root["gain"] == 81
    assert root["children"][1] == {"nodeid": 2, "leaf": 0, "cover": 2}


def test_dump_model_uses_assigned_feature_names(tmp_path):
    booster = train({}, DMatrix(X, Y), 2)
    booster.feature_names = ["a", "b", "c"]
    booster.dump_model(tmp_path / "dump.json", dump_format="json")
    assert json.loads((tmp_path / "dump.json").read_text())[0]["split"] == "a"


def test_trees_to_dataframe_of_known_tree():
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame({"credit": ["poor", "good", "good", None], "age": [30, 20, 40, 30]})
    model = GPUBoostRegressor(n_estimators=1, learning_rate=1, reg_lambda=0, base_score=0)
    nodes = model.fit(frame, [0, 8, 10, 0]).get_booster().trees_to_dataframe()
    assert nodes["Feature"].tolist() == ["credit", "age", "Leaf", "Leaf", "Leaf"]
    assert nodes["Category"].tolist() == [["good"], None, None, None, None]
    assert nodes.loc[0, ["ID", "Yes", "No", "Missing"]].tolist() == ["0-0", "0-1", "0-2", "0-2"]
    assert nodes["Split"][1] == 30
    assert nodes["Gain"].tolist() == [81, 2, 0, 8, 10]
    assert nodes["Cover"].tolist() == [4, 2, 2, 1, 1]
