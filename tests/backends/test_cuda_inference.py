"""Every code path of the CUDA prediction and SHAP kernels is bit-identical to the NumPy backend."""

from functools import cache

import numpy as np
import pytest
import scipy.sparse

from gpuboost import DMatrix, train
from gpuboost.backends.cuda import chunks, compact_forest, contributions, explain, predict, staging
from gpuboost.explain import tree_shap
from gpuboost.inference.small_batch import predict_fast_path
from gpuboost.model.shap_plan import build_traversal_plan
from gpuboost.objectives.registry import OBJECTIVES

N_CLASSES = 3


@cache
def make_dataset(dtype):
    """Return six numerical and two categorical columns with zeros and NaNs, and class labels."""
    rng = np.random.default_rng(0)
    X = np.c_[rng.normal(size=(3200, 6)), rng.integers((5, 70), size=(3200, 2))]
    score = X[:, 0] * X[:, 1] + np.sin(X[:, 6:] ** 2).sum(axis=1) + rng.normal(size=3200)
    X[rng.random(X.shape) < 0.3] = 0
    X[rng.random(X.shape) < 0.1] = np.nan
    return X.astype(dtype), np.digitize(score, [0, 1])


@cache
def train_booster(dtype, has_categories):
    X, y = make_dataset(dtype)
    params = {"objective": "multi:softprob", "num_class": N_CLASSES, "max_depth": 5, "max_bin": 16}
    feature_types = list("qqqqqqcc") if has_categories else None
    dtrain = DMatrix(X[:600], y[:600], feature_types=feature_types)
    return train({**params, "device": "numpy"}, dtrain, 7)


def copy_to_device(booster, device):
    """Return a copy of ``booster``, which has no device arrays cached by another test."""
    booster_copy = booster.copy()
    booster_copy.set_param({"device": device})
    return booster_copy


def assert_prediction_matches_numpy(booster, data, host_data=None, **predict_kwargs):
    """Compare the two backends' predictions. NumPy reads ``host_data``, if it is not None."""
    if host_data is None:
        host_data = data
    actual = copy_to_device(booster, "cuda").predict(data, **predict_kwargs)
    expected = copy_to_device(booster, "numpy").predict(host_data, **predict_kwargs)
    assert isinstance(actual, np.ndarray)
    np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("has_categories", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_prediction_with_every_tile_size(cuda_backend, dtype, has_categories, monkeypatch):
    monkeypatch.setattr(cuda_backend, "n_multiprocessors", 3)
    booster = train_booster(dtype, has_categories)
    X, _ = make_dataset(dtype)
    for n_rows in (0, 1, 45, 201, 1700, 3200):
        assert_prediction_matches_numpy(booster, X[:n_rows])
    assert_prediction_matches_numpy(booster, np.asfortranarray(X[:201]), pred_leaf=True)
    assert_prediction_matches_numpy(booster, X[:45], iteration_range=(2, 3))


@pytest.mark.parametrize("missing", [np.nan, 0])
@pytest.mark.parametrize("has_categories", [False, True])
def test_sparse_rows_with_implicit_zeros_or_missing_values(
    cuda_backend, has_categories, missing, monkeypatch
):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 4000)
    X = make_dataset("float32")[0][:500].copy()
    X[100:300] = 0
    base_margin = np.random.default_rng(0).normal(size=(len(X), N_CLASSES))
    data = DMatrix(scipy.sparse.csr_array(X), missing=missing, base_margin=base_margin)
    booster = train_booster("float32", has_categories)
    assert_prediction_matches_numpy(booster, data)
    assert_prediction_matches_numpy(booster, data, pred_contribs=True)


def test_sparse_prediction_skips_unused_columns(cuda_backend):
    X = scipy.sparse.random(200, 300, density=0.2, format="csr", random_state=0)
    booster = train({"max_depth": 2, "device": "numpy"}, DMatrix(X, X[:, 7].toarray()), 2)
    assert booster.model.forest.feature.max() < 298
    assert_prediction_matches_numpy(booster, X)
    assert_prediction_matches_numpy(booster, X, pred_contribs=True)


def test_prediction_with_wide_nodes_and_keys_in_global_memory(cuda_backend, monkeypatch):
    booster = train_booster("float32", has_categories=True)
    X = make_dataset("float32")[0][:50]
    monkeypatch.setattr(compact_forest, "MAX_NARROW_CHILD_OFFSET", 3)
    assert_prediction_matches_numpy(booster, X)
    leaf_buffer_bytes = 8 * predict.BLOCK_THREADS * compact_forest.TREES_PER_GROUP
    monkeypatch.setattr(predict, "MAX_SHARED_BYTES", leaf_buffer_bytes)
    assert_prediction_matches_numpy(booster, X)
    assert_prediction_matches_numpy(booster, scipy.sparse.csr_array(X))


def test_prediction_without_trees_preserves_negative_zero(cuda_backend):
    X, y = make_dataset("float32")
    booster = train({"device": "numpy"}, DMatrix(X[:50], y[:50]), 0)
    booster.set_param({"device": "cuda"})
    margins = booster.predict(DMatrix(X[:2], base_margin=[-0.0, 3.0]))
    assert margins.tobytes() == np.array([-0.0, 3.0]).tobytes()
    assert_prediction_matches_numpy(booster, X[:5], pred_leaf=True)


def test_repeated_prediction_of_device_matrix_transfers_nothing(cuda_backend):
    booster = copy_to_device(train_booster("float32", has_categories=False), "cuda")
    device_matrix = cuda_backend._cupy.array(make_dataset("float32")[0][:100])
    booster.predict(device_matrix, output_margin=True)
    counts_before = cuda_backend.operation_counts.copy()
    booster.predict(device_matrix, output_margin=True)
    assert cuda_backend.operation_counts - counts_before == {"launches": 1, "synchronizations": 1}


@pytest.mark.parametrize("order", ["C", "F"])
def test_contributions_of_host_device_and_sparse_matrices(cuda_backend, order, monkeypatch):
    monkeypatch.setattr(contributions, "CHUNK_BYTES", 500_000)
    monkeypatch.setattr(staging, "_MIN_BYTES_PER_THREAD", 1000)
    booster = train_booster("float32", has_categories=True)
    X = np.array(make_dataset("float32")[0][:300], order=order)
    base_margin = np.random.default_rng(0).normal(size=(len(X), N_CLASSES))
    assert_prediction_matches_numpy(
        booster, DMatrix(X, base_margin=base_margin), pred_contribs=True
    )
    assert_prediction_matches_numpy(booster, cuda_backend._cupy.array(X), X, pred_contribs=True)
    assert_prediction_matches_numpy(
        booster, cuda_backend._cupy.array(X[:3]), X[:3], pred_interactions=True
    )
    assert_prediction_matches_numpy(booster, scipy.sparse.csr_array(X), pred_contribs=True)
    assert_prediction_matches_numpy(booster, X[:0], pred_contribs=True)


def test_contributions_download_only_the_results(cuda_backend):
    booster = copy_to_device(train_booster("float32", has_categories=False), "cuda")
    X = make_dataset("float32")[0][:40]
    device_matrix = cuda_backend._cupy.array(X)
    bytes_before = cuda_backend.operation_counts["downloaded bytes"]
    shap_values = booster.predict(device_matrix, pred_contribs=True)
    assert cuda_backend.operation_counts["downloaded bytes"] - bytes_before == shap_values.nbytes
    np.testing.assert_array_equal(booster.explain(device_matrix).data, X)


def test_contributions_of_mostly_unused_features(cuda_backend, monkeypatch):
    X, y = make_dataset("float32")
    X = np.c_[np.zeros((100, 40), np.float32), X[:100, :2]]
    booster = train({"max_depth": 3, "device": "numpy"}, DMatrix(X, y[:100]), 2)
    assert_prediction_matches_numpy(booster, X, pred_contribs=True)
    monkeypatch.setattr(tree_shap, "_MAX_DENSE_FEATURES", 10)
    assert_prediction_matches_numpy(booster, cuda_backend._cupy.array(X), X, pred_contribs=True)


@pytest.mark.parametrize("n_features", [2, 7, 12, 19, 32, 33])
def test_contributions_with_every_point_capacity(cuda_backend, n_features):
    """Each split separates one row, so a path has every feature. Above 32, explain.cu runs."""
    X = np.eye(n_features + 1)[:, :-1]
    params = {"max_depth": 0, "reg_lambda": 0, "min_child_weight": 0, "device": "numpy"}
    labels = (-1.5) ** np.arange(len(X), 0, -1)
    booster = train(params, DMatrix(X, labels), 1)
    packed_forest = booster.model.get_packed_forest(np.dtype(np.float64))
    traversal_plan = build_traversal_plan(booster.model.forest, packed_forest, 1)
    assert traversal_plan.max_point_count == (n_features + 1) // 2
    assert_prediction_matches_numpy(booster, X, pred_contribs=True)


def test_contributions_of_unbalanced_trees_overflow_the_shared_stack(cuda_backend):
    X, y = make_dataset("float64")
    params = {"grow_policy": "lossguide", "max_leaves": 120, "max_depth": 0, "device": "numpy"}
    booster = train(params, DMatrix(X[:900], y[:900]), 2)
    assert booster.model.forest.tree_depths.max() > explain.SHARED_STACK_ROWS // 2
    assert_prediction_matches_numpy(booster, X[:450], pred_contribs=True)
    assert_prediction_matches_numpy(booster, X[:450])


def test_contributions_distinguish_subnormal_values(cuda_backend):
    X = np.array([[-2], [0], [1], [3]], np.int32).astype(np.float32) * np.float32(1e-45)
    params = {"min_child_weight": 0, "reg_lambda": 0, "device": "numpy"}
    booster = train(params, DMatrix(X, [0, 1, 2, 3]), 1)
    assert len(set(booster.predict(X))) == 4
    assert_prediction_matches_numpy(booster, X, pred_contribs=True)


@pytest.mark.parametrize("order", ["C", "F"])
def test_cupy_matrix_uses_fast_path_only_if_it_needs_no_conversion(cuda_backend, order):
    X = np.array(make_dataset("float32")[0][:60], order=order)

    def run_fast_path(booster, matrix, device="cuda"):
        link = OBJECTIVES[booster.model.params.objective].link
        return predict_fast_path(booster.model, cuda_backend._cupy.array(matrix), link, device, 1)

    booster = train_booster("float32", has_categories=False)
    for device in ("cuda", "auto"):
        np.testing.assert_array_equal(run_fast_path(booster, X, device).get(), booster.predict(X))
    assert run_fast_path(booster, X[:0]).shape == (0, N_CLASSES)
    assert run_fast_path(booster, X, "cpu") is None
    assert run_fast_path(booster, X.astype(np.float64)) is None
    assert run_fast_path(booster, X[:, 1:]) is None
    assert run_fast_path(booster, X[0]) is None
    assert run_fast_path(train_booster("float32", has_categories=True), X) is None
    sentinel_booster = train({"device": "numpy"}, DMatrix(X, np.arange(len(X)), missing=0), 1)
    assert run_fast_path(sentinel_booster, X) is None
