"""The Numba backend's binning, its prediction strategies, and its compilation cache."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import gpuboost
from bench.__main__ import main as run_benchmark
from gpuboost import Booster, GPUBoostClassifier, GPUBoostRegressor
from gpuboost.backends.numba import NumbaBackend, histograms, predict
from gpuboost.backends.numba.predict_plan import build_simd_plan
from gpuboost.backends.numba.runtime.jit import specialize_function
from gpuboost.codegen.tracer import bind_formula
from gpuboost.data.bin_edges import BinEdges
from gpuboost.formulas.links import IDENTITY_LINK
from gpuboost.inference import small_batch
from tests.datasets import (
    assert_same_as_numpy,
    get_saved_model_bytes,
    make_linear_data,
    make_random_case,
    predict_outputs,
)
from tests.objectives.cases import make_dmatrix_kwargs, train_case

CPU_PARAMS = {"device": "cpu", "n_jobs": 3}

# Prints a small-batch prediction, and the number of disk cache hits of its compiled loop.
CACHE_PROBE_SCRIPT = """
import numpy as np
import gpuboost
from gpuboost.backends.numba import predict_small_batch

jit_nogil = predict_small_batch.jit_nogil
dispatchers = []

def record_dispatcher(function, **bindings):
    dispatchers.append(jit_nogil(function, **bindings))
    return dispatchers[-1]

predict_small_batch.jit_nogil = record_dispatcher
booster = gpuboost.Booster({"device": "cpu"}, model_file="model.json")
prediction = booster.predict(np.zeros((1, 1)))[0]
print(prediction, len(dispatchers[0].stats.cache_hits))
"""


@pytest.fixture
def simd_plans(monkeypatch):
    """Force SIMD prediction, and list each call's plan (None if the forest has none)."""
    plans = []

    def build_and_record_plan(packed_forest, n_rows):
        plans.append(build_simd_plan(packed_forest))
        return plans[-1]

    monkeypatch.setattr(predict, "_get_simd_plan_if_faster", build_and_record_plan)
    return plans


@pytest.fixture
def all_threads(monkeypatch):
    """Use every thread, even on small inputs."""
    monkeypatch.setattr(NumbaBackend, "min_nanoseconds_per_thread", 1.0)


@pytest.mark.usefixtures("simd_plans", "all_threads")
@pytest.mark.parametrize("seed", range(34))
def test_unpacked_histograms_and_simd_prediction_match_numpy(seed, monkeypatch):
    monkeypatch.setattr(histograms, "_MAX_PACKED_ROWS", 0)
    estimator, X, y, weights = make_random_case(seed, has_advanced_params=seed > 16)
    assert_same_as_numpy(estimator, CPU_PARAMS, X, y, sample_weight=weights)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_simd_prediction_with_several_pages_per_feature_matches_numpy(simd_plans, dtype):
    rng = np.random.default_rng(0)
    X = np.c_[rng.normal(size=5000), rng.integers(400, size=5000)].astype(dtype)
    y = np.sin(40 * X[:, 0]) + 3 * np.sin(X[:, 1] ** 2)
    X[::13, 0] = np.nan
    X[::17, 1] = np.nan
    model = GPUBoostRegressor(
        n_estimators=150, max_bin=2000, learning_rate=0.8, feature_types=["q", "c"]
    )
    predictions = model.fit(X, y).set_params(device="cpu").predict(X)
    page_counts = np.bincount(simd_plans[-1].page_features["column"])
    assert (page_counts > 1).all()
    np.testing.assert_array_equal(predictions, model.set_params(device="numpy").predict(X))


@pytest.mark.parametrize("max_leaves", [256, 257, 1500])
def test_trees_above_simd_leaf_limit_continue_by_traversal(simd_plans, max_leaves):
    X, y = make_linear_data(3000, noise=2)
    X[::7, 0] = np.nan
    model = GPUBoostRegressor(n_estimators=2, max_depth=0, max_leaves=max_leaves, subsample=0.9)
    assert_same_as_numpy(model, {"device": "cpu"}, X, y, eval_set=[(X[:700], y[:700])])
    assert simd_plans[-1].traversal_depths.all() == (max_leaves > 256)


@pytest.mark.usefixtures("all_threads")
@pytest.mark.parametrize("params", [{}, {"subsample": 0.7, "colsample_bynode": 0.7}])
def test_replay_supports_trees_of_other_sizes_than_the_recorded_tree(params):
    X, y = make_linear_data(600, noise=2)
    model = GPUBoostRegressor(n_estimators=70, max_depth=8, gamma=8, learning_rate=0.1, **params)
    fitted_model = assert_same_as_numpy(model, CPU_PARAMS, X, y)
    tree_sizes = fitted_model.get_booster().model.forest.tree_sizes
    assert len(np.unique(tree_sizes)) > 10


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_binning_matches_searchsorted_at_every_search_tree_depth(dtype):
    edge_counts = np.array([1, 2, 15, 16, 17, 255, 256, 257, 4095, 4096, 65535])
    column_edges = [
        np.r_[np.nan, -np.inf, np.arange(1, n_edges) - n_edges // 2] for n_edges in edge_counts
    ]
    bin_edges = BinEdges(
        np.concatenate(column_edges), edge_counts + 1, np.full((edge_counts + 1).sum(), np.nan)
    )
    values = np.r_[np.nan, np.inf, -np.inf, np.arange(-4200, 4200) / 2, 32766:32769, -32768:-32764]
    matrix = np.repeat(values[:, None], len(edge_counts), axis=1).astype(dtype)
    expected = [
        np.where(np.isnan(values), 0, np.searchsorted(edges[1:], values, side="right"))
        for edges in column_edges
    ]
    np.testing.assert_array_equal(NumbaBackend(2).bin_matrix(matrix, bin_edges), expected)


@pytest.mark.parametrize(
    "case_name", ["squared", "quantiles", "several labels", "softmax", "poisson"]
)
def test_small_batch_prediction_matches_general_path(case_name):
    booster, _ = train_case(case_name, {}, 3)
    X = make_dmatrix_kwargs(case_name)["data"]
    rows = X[:5]
    perturbed_float64_rows = rows.astype(np.float64) + 1e-12 * (rows != 0)
    assert small_batch.predict_fast_path(booster.model, rows, IDENTITY_LINK, "cpu", 1) is not None
    for output_margin in (False, True):
        expected = booster.predict(X, output_margin)[:5]
        for batch in (rows, perturbed_float64_rows):
            np.testing.assert_array_equal(booster.predict(batch, output_margin), expected)


@pytest.mark.parametrize("seed", range(5, 21))
def test_dict_row_prediction_matches_table_prediction(seed):
    model, X, y, weights = make_random_case(seed)
    X = np.where(X == 0, -9.9, X).astype(X.dtype)
    table = {f"x{index}": column for index, column in enumerate(X.T)}
    model.set_params(missing=-9.9).fit(table, y, weights)
    expected = predict_outputs(model, table)
    rows = [dict(zip(table, values, strict=True), extra=[]) for values in X[:20].tolist()]
    row_predictions = np.concatenate([predict_outputs(model, row) for row in rows])
    np.testing.assert_array_equal(row_predictions, expected[:20])
    np.testing.assert_array_equal(predict_outputs(model, rows), expected[:20])
    np.testing.assert_array_equal(predict_outputs(model, np.ascontiguousarray(X[:9])), expected[:9])


def test_invalid_dict_row_error_names_the_column():
    model = GPUBoostClassifier().fit({"wood": ["ash", "elm"], "age": [1, 2]}, [0, 1])
    assert model.predict({"wood": "oak", "age": None}).shape == (1,)
    for row, message in (
        ({"wood": "ash"}, "lacks.*age"),
        ({"wood": "ash", "age": "3"}, "'age'.*text"),
        ({"wood": 3, "age": 3}, "'wood'.*numbers"),
        ({"wood": ["ash"], "age": [1, 2]}, "'age'.*shape"),
    ):
        with pytest.raises((ValueError, TypeError), match=message):
            model.predict(row)


def test_cache_key_distinguishes_methods_and_bound_formulas():
    class FirstObjective:
        @staticmethod
        def compute_gradient(margin):
            return margin

    class SecondObjective:
        @staticmethod
        def compute_gradient(margin):
            return -margin

    def apply_formula(margin, formula):
        return formula(margin)

    def get_cache_name(formula):
        return specialize_function(apply_formula, compute_gradient=formula).__qualname__

    formulas = [
        FirstObjective.compute_gradient,
        SecondObjective.compute_gradient,
        bind_formula(apply_formula, formula=abs),
        bind_formula(apply_formula, formula=round),
    ]
    cache_names = [get_cache_name(formula) for formula in formulas]
    assert len(set(cache_names)) == len(formulas)
    assert get_cache_name(bind_formula(apply_formula, formula=abs)) == cache_names[2]


def test_disk_cache_handles_read_only_install_truncation_and_edited_formula(tmp_path):
    package_directory = shutil.copytree(
        Path(gpuboost.__file__).parent,
        tmp_path / "gpuboost",
        ignore=shutil.ignore_patterns("__pycache__"),
    )
    # A file at this path makes the cache directory unwritable, even for root.
    (package_directory / "backends/__pycache__").write_text("")
    model = GPUBoostClassifier(n_estimators=0).fit([[0], [1]], [0, 1])
    Booster(model_file=get_saved_model_bytes(model)).save_model(tmp_path / "model.json")
    environment = {**os.environ, "XDG_CACHE_HOME": str(tmp_path / "cache"), "HOME": str(tmp_path)}
    environment.pop("NUMBA_CACHE_DIR", None)

    def run_cache_probe():
        command = [sys.executable, "-c", CACHE_PROBE_SCRIPT]
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True).strip()

    assert run_cache_probe() == "0.5 0"
    assert run_cache_probe() == "0.5 1"
    (cache_path,) = tmp_path.rglob("*.nbc")
    cache_path.write_bytes(cache_path.read_bytes()[:1000])
    assert run_cache_probe() == "0.5 0"
    links_path = package_directory / "formulas/links.py"
    links_path.write_text(links_path.read_text().replace("1.0 / (1.0 + exp", "1.0 / (3.0 + exp"))
    assert run_cache_probe() == "0.25 0"


@pytest.mark.parametrize(
    ("case_filter", "expected_text"), [("2K x 10", "geometric mean"), ("one_row", "dict")]
)
def test_cpu_benchmark_prints_results(case_filter, expected_text, capsys, monkeypatch):
    monkeypatch.setattr("bench.cpu_workloads._CALLS_PER_LATENCY_SAMPLE", 1)
    pytest.importorskip("xgboost")
    pytest.importorskip("pandas")
    run_benchmark(["cpu", "--only", case_filter, "--scale", "0.02"])
    assert expected_text in capsys.readouterr().out


def test_loaded_model_builds_one_simd_plan(monkeypatch):
    X, y = make_linear_data()
    content = GPUBoostRegressor(n_estimators=20, device="cpu").fit(X, y).get_booster().save_raw()
    planned_forests = []
    monkeypatch.setattr("gpuboost.backends.numba.predict.build_simd_plan", planned_forests.append)
    model = GPUBoostRegressor(device="cpu").load_model(content)
    assert len(planned_forests) == 1
    model.predict(X, iteration_range=(0, 19))
    model.apply(X)
    assert len(planned_forests) == 1
