"""Feature maps, Graphviz dumps, threshold histograms and ``approx_contribs``."""

import json

import numpy as np
import pytest

import gpuboost
from gpuboost import Booster, DMatrix

COLUMNS = {"size": [1, 2, 3, 4], "city": ["a", "b", "a", "b"]}


@pytest.fixture
def booster():
    return gpuboost.train({"device": "numpy"}, DMatrix(COLUMNS, [0, 0, 1, 1]), 3)


def test_feature_map_renames_features(booster, tmp_path):
    path = tmp_path / "features.txt"
    path.write_text('0\tfloor "area"\tq\n1 town c\n2 unused i\n')
    assert booster.get_fscore(path) == {'floor "area"': 3}
    assert booster.get_dump(path)[0].startswith(r"0:[floor \"area\"<3.0]")
    assert booster.feature_names == ["size", "city"]
    path.write_text("size q\n")
    with pytest.raises(ValueError, match="Line 1 of fmap"):
        booster.get_dump(path)


def test_missing_file_raises_xgboost_error(booster, tmp_path):
    for read_file in (booster.load_model, booster.get_dump):
        with pytest.raises(gpuboost.core.XGBoostError, match="absent") as error:
            read_file(tmp_path / "absent")
        assert isinstance(error.value, FileNotFoundError)


def test_dot_dump(booster):
    assert booster.get_dump(dump_format="dot")[0].splitlines()[2:5] == [
        '    0 [ label="size<3.0" ]',
        '    0 -> 1 [ label="yes" color="#0000FF" ]',
        '    0 -> 2 [ label="no, missing" color="#FF0000" ]',
    ]


def test_to_graphviz_applies_styles(booster):
    pytest.importorskip("graphviz")
    expected_source = booster.get_dump(dump_format="dot")[2]
    assert gpuboost.to_graphviz(booster, tree_idx=-1).source == expected_source
    source = gpuboost.to_graphviz(booster, size="7,7", leaf_node_params={"shape": "box"}).source
    assert 'size="7,7"' in source
    assert source.count('shape="box"') == 2


def test_assigned_feature_types_are_saved(booster):
    booster.feature_types = ("int", "c")
    assert Booster(model_file=booster.save_raw()).feature_types == ["int", "c"]
    with pytest.raises(ValueError, match="'city', which was categorical"):
        booster.feature_types = ["q", "q"]
    booster.feature_types = None
    assert booster.feature_types == ["float", "c"]
    assert gpuboost.train({"device": "numpy"}, DMatrix(np.eye(2), [0, 1]), 0).feature_types is None


@pytest.mark.parametrize(("feature", "message"), [("city", "categorical"), ("siz", "'size'")])
def test_split_value_histogram_rejects_feature(booster, feature, message):
    with pytest.raises(ValueError, match=message):
        booster.get_split_value_histogram(feature)


@pytest.mark.parametrize("params", [{}, {"objective": "multi:softprob", "num_class": 3}])
def test_results_match_xgboost(params):
    xgboost = pytest.importorskip("xgboost")
    generator = np.random.default_rng(0)
    X = generator.integers(0, 20, (200, 4)).astype(np.float32)
    y = (X[:, 0] + X[:, 1] * X[:, 2]) % 3
    X[::7, 1] = np.nan
    booster = gpuboost.train({"device": "numpy", "max_depth": 5, **params}, DMatrix(X, y), 3)
    assert "learner" in json.loads(booster.save_raw("json"))
    reference = xgboost.Booster({"nthread": 1}, model_file=bytearray(booster.save_raw("json")))
    options = {"pred_contribs": True, "approx_contribs": True, "iteration_range": (0, 2)}
    expected = reference.predict(xgboost.DMatrix(X), **options)
    np.testing.assert_allclose(booster.predict(X, **options), expected, atol=1e-6)
    np.testing.assert_allclose(
        booster.get_split_value_histogram("f0", bins=4, as_pandas=False),
        reference.get_split_value_histogram("f0", bins=4, as_pandas=False),
    )


def test_approx_contribs_of_vector_leaves_sum_to_margins():
    X = np.random.default_rng(0).normal(size=(60, 3))
    params = {"device": "numpy", "max_depth": 3, "multi_strategy": "multi_output_tree"}
    booster = gpuboost.train(params, DMatrix(X, X[:, :2] ** 2), 2)
    values = booster.predict(X, pred_contribs=True, approx_contribs=True)
    np.testing.assert_allclose(values.sum(axis=2), booster.predict(X), atol=1e-12)
    np.testing.assert_allclose(values[..., -1], booster.predict(X, pred_contribs=True)[..., -1])


def test_declared_feature_types_keep_their_spelling():
    model = gpuboost.XGBRegressor(n_estimators=1, device="numpy", feature_types=["c", "q"])
    assert model.fit(np.eye(2), [0, 1]).get_booster().feature_types == ["c", "q"]
