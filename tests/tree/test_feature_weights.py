"""``feature_weights`` at each level of column sampling."""

import numpy as np
import pandas as pd
import pytest

from gpuboost import DMatrix, GPUBoostRegressor, train
from tests.datasets import assert_same_as_numpy, get_saved_model_bytes
from tests.tree.helpers import fit_forest, list_leaf_paths, make_nonlinear_data

X, Y = make_nonlinear_data(200, 4)
WEIGHTS = [0, 1, 3, 6]
PARAMS = {"colsample_bynode": 0.5, "max_depth": 2, "device": "numpy"}


@pytest.mark.parametrize("name", ["colsample_bytree", "colsample_bylevel", "colsample_bynode"])
def test_single_column_is_drawn_in_proportion_to_weight(name):
    params = {name: 0.25, "max_depth": 1, "num_parallel_tree": 200, "device": "numpy"}
    forest = fit_forest(X, Y, feature_weights=WEIGHTS, **params)
    frequencies = np.bincount(forest.feature[forest.tree_offsets[:-1]], minlength=4) / 200
    assert frequencies[0] == 0
    np.testing.assert_allclose(frequencies, np.divide(WEIGHTS, 10), atol=0.08)


def test_node_samples_from_level_sample_and_obeys_interaction_constraints():
    params = {"colsample_bylevel": 0.5, "colsample_bynode": 0.5, "device": "numpy"}
    forest = fit_forest(X, Y, 5, feature_weights=[1, 1, 1, 2], max_depth=4, **params)
    level_sizes = set()
    for tree_index in range(5):
        paths = list_leaf_paths(forest.select_trees(np.array([tree_index])))
        level_sizes.add(len({path[3] for path in paths if len(path) > 3}))
    assert max(level_sizes) == 2
    groups = [[0, 1], [2, 3]]
    forest = fit_forest(X, Y, 5, feature_weights=WEIGHTS, interaction_constraints=groups, **PARAMS)
    assert {frozenset(path) for path in list_leaf_paths(forest)} <= set(
        map(frozenset, [(1,), (2,), (3,), (2, 3)])
    )


def test_parameter_fit_keyword_dmatrix_and_names_give_same_model():
    frame = pd.DataFrame(X, columns=list("abcd"))
    expected = train(PARAMS, DMatrix(frame, Y, feature_weights=WEIGHTS), 3).save_raw()
    estimator = GPUBoostRegressor(n_estimators=3, **PARAMS)
    assert get_saved_model_bytes(estimator.fit(frame, Y, feature_weights=WEIGHTS)) == expected
    for weights in (np.array(WEIGHTS), {"a": 0, "c": 3, 3: 6}):
        estimator.set_params(feature_weights=weights)
        assert get_saved_model_bytes(estimator.fit(frame, Y)) == expected


def test_weights_follow_columns_in_continued_training():
    frame = pd.DataFrame(X, columns=list("abcd"))
    params = PARAMS | {"feature_weights": WEIGHTS}
    expected = train(params, DMatrix(frame, Y), 4).save_raw()
    initial = train(params, DMatrix(frame, Y), 2)
    for weights in (None, WEIGHTS[::-1]):
        reversed_data = DMatrix(frame[list("dcba")], Y, feature_weights=weights)
        assert train(PARAMS, reversed_data, 2, xgb_model=initial).save_raw() == expected


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1, 2], "feature_weights has 2 values, but X has 4"),
        ([1, 1, 1, -1], "feature_weights must be in"),
        ([1, 1, 1, np.nan], "feature_weights must be in"),
        ([0, 0, 0, 0], "feature_weights must have a positive value"),
        ({"f9": 1}, "feature_weights names 'f9'"),
    ],
)
def test_invalid_weights_are_rejected(weights, message):
    with pytest.raises(ValueError, match=message):
        train(PARAMS | {"feature_weights": weights}, DMatrix(X, Y))


def test_weights_without_column_sampling_warn():
    with pytest.warns(UserWarning, match="feature_weights has no effect"):
        train({"feature_weights": WEIGHTS, "device": "numpy"}, DMatrix(X, Y), 1)


def test_weighted_sampling_matches_numpy(on_fast_device):
    X, y = make_nonlinear_data(200, 12)
    estimator = GPUBoostRegressor(
        n_estimators=5,
        max_depth=3,
        colsample_bytree=0.8,
        colsample_bylevel=0.7,
        colsample_bynode=0.5,
        feature_weights=np.arange(12),
    )
    assert_same_as_numpy(estimator, on_fast_device, X, y)
