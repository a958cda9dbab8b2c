"""Trees with vector leaves: against a brute-force search, and on every backend."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

from gpuboost import DMatrix, GPUBoostClassifier, GPUBoostRegressor, train
from gpuboost.backends.cuda import CudaBackend, pages
from gpuboost.backends.numba.runtime.thread_pool import ParallelExecutor
from gpuboost.backends.numpy import HostBackendMixin
from gpuboost.devices import cpu_tiers, selection
from gpuboost.parameters.model_params import ModelParams
from gpuboost.tree.vector.components import count_search_components
from tests.tree.helpers import list_leaf_paths

VECTOR_PARAMS = {"multi_strategy": "multi_output_tree", "device": "numpy", "max_depth": 3}


def make_numeric_data(n_rows=200, n_outputs=3):
    """Return X with ten values in each column and some missing, and targets on different scales."""
    rng = np.random.default_rng(0)
    X = rng.integers(0, 10, (n_rows, 3)).astype(float)
    Y = np.sin(X @ rng.normal(size=(3, n_outputs)) / 3) + rng.normal(0, 0.2, (n_rows, n_outputs))
    X[rng.random(X.shape) < 0.1] = np.nan
    return X, Y * np.linspace(1, 3, n_outputs)


def make_mixed_frame(n_rows=300):
    rng = np.random.default_rng(1)
    codes = rng.integers(-1, 36, n_rows)
    X = pd.DataFrame(
        {
            "x": np.where(rng.random(n_rows) < 0.05, np.nan, rng.normal(size=n_rows)),
            "level": rng.integers(0, 4, n_rows),
            "few": pd.Categorical(rng.integers(0, 3, n_rows)),
            "many": pd.Categorical.from_codes(codes, range(36)),
        }
    )
    effects = np.c_[X.x.fillna(2), np.sin(3 * X.x.fillna(0)), X.level, 3 * (X.few == 1)]
    return X, effects + rng.normal(size=(36, 4))[codes] + rng.normal(0, 0.3, (n_rows, 4))


def predict_reference_tree(X, grad, hess, depth, params):
    """Return each row's leaf weights in the tree that an exhaustive search grows."""

    def compute_weights(rows):
        grad_sums = grad[rows].sum(axis=0)
        magnitudes = np.maximum(np.abs(grad_sums) - params["reg_alpha"], 0)
        return -np.sign(grad_sums) * magnitudes / (hess[rows].sum(axis=0) + params["reg_lambda"])

    def compute_similarity(rows):
        return compute_weights(rows) ** 2 @ (hess[rows].sum(axis=0) + params["reg_lambda"])

    all_rows = np.ones(len(X), bool)
    best_gain = params["gamma"]
    best_rows = None
    for column in X.T if depth else ():
        for threshold in range(10):
            for rows in (column < threshold, ~(column >= threshold)):
                min_cover = min(hess[side].sum(axis=0).mean() for side in (rows, ~rows))
                gain = sum(map(compute_similarity, (rows, ~rows))) - compute_similarity(all_rows)
                if min_cover >= params["min_child_weight"] and gain > best_gain:
                    best_gain, best_rows = gain, rows
    weights = np.tile(compute_weights(all_rows), (len(X), 1))
    for rows in () if best_rows is None else (best_rows, ~best_rows):
        weights[rows] = predict_reference_tree(X[rows], grad[rows], hess[rows], depth - 1, params)
    return weights


@pytest.mark.parametrize(
    "params",
    [
        {"reg_lambda": 1, "reg_alpha": 0, "gamma": 0, "min_child_weight": 1},
        {"reg_lambda": 0.01, "reg_alpha": 2, "gamma": 0, "min_child_weight": 25},
        {"reg_lambda": 9, "reg_alpha": 0, "gamma": 20, "min_child_weight": 1},
    ],
)
def test_tree_matches_exhaustive_search(params):
    X, grad = make_numeric_data()
    hess = np.random.default_rng(2).uniform(0.1, 1, grad.shape) * [0.1, 1, 4]
    booster = train(
        VECTOR_PARAMS | params | {"learning_rate": 0.5, "base_score": 0},
        DMatrix(X, grad),
        1,
        obj=lambda margins, dataset: (grad, hess),
    )
    expected = 0.5 * predict_reference_tree(X, grad, hess, 3, params)
    assert len(np.unique(expected, axis=0)) > 2
    np.testing.assert_allclose(booster.predict(DMatrix(X)), expected, rtol=1e-5, atol=1e-6)
    assert booster.model.forest.cover[0] == pytest.approx(hess.sum())


def test_identical_targets_give_the_scalar_trees():
    X, Y = make_mixed_frame()
    params = VECTOR_PARAMS | {"subsample": 0.7, "colsample_bytree": 0.8, "colsample_bynode": 0.7}
    params |= {"max_leaves": 6, "grow_policy": "lossguide", "max_depth": 0, "num_parallel_tree": 2}
    scalar_booster = train(params, DMatrix(X, Y[:, 0]), 2)
    vector_booster = train(params, DMatrix(X, Y[:, [0, 0]]), 2)
    scalar_forest = scalar_booster.model.forest
    vector_forest = vector_booster.model.forest
    assert vector_forest.tree_sizes.tolist() == [11] * 4
    np.testing.assert_array_equal(vector_forest.feature, scalar_forest.feature)
    np.testing.assert_allclose(vector_forest.value[:, 1], scalar_forest.value, atol=1e-5)
    np.testing.assert_allclose(vector_forest.gain, 2 * scalar_forest.gain, rtol=1e-4)


def test_projected_search_fits_the_leaves_to_all_outputs():
    X, Y = make_numeric_data(n_outputs=7)
    Y[:, 0] *= 1e-12  # each output has its own quantization scale
    params = VECTOR_PARAMS | {"multi_projection_ratio": 0.3, "learning_rate": 1, "reg_lambda": 0}
    predictions = train(params, DMatrix(X, Y), 1).predict(DMatrix(X))
    leaf_means = pd.DataFrame(Y).groupby(predictions[:, 1]).transform("mean")
    assert len(leaf_means.drop_duplicates()) == 8
    np.testing.assert_allclose(predictions, leaf_means, rtol=1e-4)


def test_projected_search_is_nearly_as_accurate_as_exact_search():
    X, Y = make_numeric_data(n_outputs=9)

    def compute_error(ratio):
        booster = train(VECTOR_PARAMS | {"multi_projection_ratio": ratio}, DMatrix(X, Y), 8)
        return np.std(booster.predict(DMatrix(X)) - Y)

    assert compute_error(1) < compute_error(0.34) < 1.1 * compute_error(1)


@pytest.mark.parametrize(
    ("params", "n_outputs", "expected"),
    [
        ({}, 1, 1),
        ({}, 3, 3),
        ({}, 100, 32),
        ({"multi_projection_ratio": 1}, 100, 100),
        ({"monotone_constraints": [1]}, 100, 100),
        ({"multi_projection_ratio": 0.5}, 5, 2),
        ({"multi_projection_ratio": 1 / 49}, 49, 1),
    ],
)
def test_component_count(params, n_outputs, expected):
    model_params = ModelParams(multi_strategy="multi_output_tree", **params)
    assert count_search_components(model_params, n_outputs) == expected


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"multi_strategy": "one_output_per_tree"}, "requires multi_strategy"),
        ({"monotone_constraints": [1]}, "remove monotone_constraints or multi_projection_ratio"),
        ({"multi_projection_ratio": 0.3}, "keeps none of the 3 outputs"),
    ],
)
def test_inapplicable_projection_ratio_raises(params, message):
    with pytest.raises(ValueError, match=message):
        train(
            VECTOR_PARAMS | {"multi_projection_ratio": 0.5} | params, DMatrix(*make_numeric_data())
        )


def test_ratio_of_one_saves_the_default_model():
    dataset = DMatrix(*make_numeric_data())
    booster = train(VECTOR_PARAMS | {"multi_projection_ratio": 1}, dataset, 1)
    assert booster.save_raw() == train(VECTOR_PARAMS, dataset, 1).save_raw()


def test_partition_groups_categories_when_the_root_weight_is_zero():
    codes = np.arange(240) % 12
    X = pd.DataFrame({"category": pd.Categorical(codes)})
    Y = np.outer(codes % 3 == 1, [2.0, -2.0])
    params = VECTOR_PARAMS | {"max_depth": 1, "max_cat_to_onehot": 1}
    forest = train(params, DMatrix(X, Y), 1).model.forest
    assert forest.categories.tolist() == [1, 4, 7, 10]
    forest = train(params | {"max_cat_threshold": 3}, DMatrix(X, Y), 1).model.forest
    assert len(forest.categories) == 3
    assert set(forest.categories) < {1, 4, 7, 10}


@pytest.mark.parametrize("growth_params", [{"max_depth": 4}, {"max_depth": 0, "max_leaves": 12}])
def test_constraints_hold_for_every_output(growth_params):
    X, Y = make_numeric_data()
    params = {"monotone_constraints": [1, -1, 0], "max_delta_step": 0.75, "learning_rate": 1}
    params["interaction_constraints"] = [[0, 1], [1, 2]]
    booster = train(VECTOR_PARAMS | params | growth_params, DMatrix(X, Y), 3)
    grid = np.indices((10, 10, 10)).reshape(3, -1).T
    predictions = booster.predict(DMatrix(grid)).reshape(10, 10, 10, 3)
    assert np.diff(predictions, axis=0).min() == 0 < np.diff(predictions, axis=0).max()
    assert np.diff(predictions, axis=1).max() == 0 > np.diff(predictions, axis=1).min()
    assert np.abs(booster.model.forest.value).max() == 0.75
    assert not any({0, 2} <= set(path) for path in list_leaf_paths(booster.model.forest))


def test_continued_training_equals_one_fit():
    dataset = DMatrix(*make_numeric_data(n_outputs=5))
    params = VECTOR_PARAMS | {"multi_projection_ratio": 0.5, "subsample": 0.8}
    first_booster = train(params, dataset, 2)
    continued_booster = train({"device": "numpy"}, dataset, 1, xgb_model=first_booster)
    assert continued_booster.save_raw() == train(params, dataset, 3).save_raw()
    with pytest.raises(ValueError, match="multi_strategy is 'one_output_per_tree', but"):
        train({"multi_strategy": "one_output_per_tree"}, dataset, 1, xgb_model=first_booster)


def test_classifier_stops_early_with_one_tree_per_round():
    X, Y = make_numeric_data()
    y = np.array(list("abc"))[Y.argmax(axis=1)]
    model = GPUBoostClassifier(
        n_estimators=50, learning_rate=1, early_stopping_rounds=2, **VECTOR_PARAMS
    ).fit(X[:120], y[:120], eval_set=[(X[120:], y[120:])], verbose=False)
    losses = model.evals_result()["validation_0"]["mlogloss"]
    assert len(model.get_booster().model.forest.tree_sizes) <= len(losses) < 50
    probabilities = model.predict_proba(X[120:])[np.arange(80), Y[120:].argmax(axis=1)]
    assert -np.log(probabilities).mean() == pytest.approx(min(losses), rel=1e-5)


def test_nan_gradient_of_one_output_raises():
    X, Y = make_numeric_data()

    def compute_gradients(labels, margins):
        return (margins - labels) * [1, np.nan, 1], np.ones_like(margins)

    with pytest.raises(ValueError, match="returned NaN"):
        GPUBoostRegressor(objective=compute_gradients, n_estimators=2, **VECTOR_PARAMS).fit(X, Y)


IDENTITY_CASES = {
    "softmax": {"objective": "multi:softprob", "max_bin": 300, "colsample_bynode": 0.7},
    "projected": {
        "multi_projection_ratio": 0.5,
        "subsample": 0.7,
        "colsample_bytree": 0.8,
        "max_cat_to_onehot": 4,
        "max_cat_threshold": 9,
        "max_leaves": 6,
        "max_depth": 0,
        "grow_policy": "lossguide",
    },
    "bounded": {"monotone_constraints": [1, -1], "max_delta_step": 1.5, "reg_alpha": 0.5},
    "sparse": {"max_depth": 0, "gamma": 12},
}


def train_identity_case(case_name, device_params):
    """Return the model file and the metrics. The third round is a replay."""
    X, Y = make_mixed_frame()
    if case_name == "softmax":
        Y = Y.argmax(axis=1)
    if case_name == "sparse":
        X = scipy.sparse.csr_array(np.maximum(X[["x", "level"]].fillna(0), 0))
    dataset = DMatrix(X, Y, weight=np.linspace(0.1, 2, len(Y)))
    history = {}
    booster = train(
        VECTOR_PARAMS | IDENTITY_CASES[case_name] | device_params,
        dataset,
        3,
        evals=[(DMatrix(X[:90], Y[:90]), "valid")],
        evals_result=history,
        verbose_eval=False,
    )
    assert booster.model.forest.tree_sizes.min() > 5
    return booster.save_raw(), history


@cache
def get_numpy_result(case_name):
    return train_identity_case(case_name, {})


@pytest.mark.parametrize("case_name", IDENTITY_CASES)
def test_model_matches_numpy(on_fast_device, case_name):
    assert train_identity_case(case_name, on_fast_device) == get_numpy_result(case_name)


@pytest.mark.parametrize("moves_to_numba", [False, True])
def test_baseline_tier_matches_numpy(monkeypatch, moves_to_numba):
    backend = cpu_tiers.TieredTrainingBackend(1)
    decisions = iter([False, moves_to_numba, False])
    monkeypatch.setattr(backend, "_should_load_numba", lambda: next(decisions))
    monkeypatch.setattr(selection, "select_cpu_backend", lambda *arguments: backend)
    assert train_identity_case("projected", {"device": "cpu"}) == get_numpy_result("projected")


@pytest.mark.parametrize("has_outliers", [False, True])
def test_sums_beyond_32_bits_match_numpy(monkeypatch, has_outliers):
    """With outliers, one output takes the fine scale. Five outputs fill two lane groups."""
    monkeypatch.setattr(ParallelExecutor, "min_nanoseconds_per_thread", 1.0)
    X, Y = make_numeric_data(n_rows=125_000, n_outputs=5)
    X[:, 1] = X[:, 1] > 8
    Y[:, 1] *= np.where(np.arange(len(Y)) % 2, 1, 1e7 if has_outliers else 1)
    params = VECTOR_PARAMS | {"max_depth": 2, "base_score": 0}
    dataset = DMatrix(X, Y)
    cpu_booster = train(params | {"device": "cpu", "n_jobs": 3}, dataset, 1)
    assert cpu_booster.save_raw() == train(params, dataset, 1).save_raw()


def test_histogram_budget_does_not_change_model(on_device, monkeypatch):
    expected = get_numpy_result("bounded")
    for backend_class in (HostBackendMixin, CudaBackend):
        monkeypatch.setattr(backend_class, "get_histogram_budget", lambda self: 45_000)
    assert train_identity_case("bounded", on_device) == expected


def test_streamed_columns_do_not_change_model(cuda_backend, monkeypatch):
    monkeypatch.setattr(pages, "PAGE_BYTES", 700)
    monkeypatch.setattr(CudaBackend, "can_allocate", lambda self, n_bytes: False)
    assert train_identity_case("projected", {"device": "cuda"}) == get_numpy_result("projected")
