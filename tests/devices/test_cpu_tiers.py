"""Moving from the baseline backend to the Numba backend, and the compiler process."""

import os
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

from gpuboost import DMatrix, GPUBoostClassifier, GPUBoostRegressor, train
from gpuboost.backends import loop_cache
from gpuboost.backends.baseline import elementwise, inference
from gpuboost.backends.numba.runtime.jit import jit_nogil
from gpuboost.backends.numba.state import NumbaState
from gpuboost.callback import TrainingCallback
from gpuboost.devices import compiler_process, cpu_tiers
from gpuboost.devices.cpu_tiers import must_wait_for_compiler
from tests.datasets import get_saved_model_bytes, make_linear_data

# Fits and predicts on an empty cache, and exits while its compiler process runs.
COLD_SCRIPT = """
import os, sys, numpy as np, gpuboost
from gpuboost.devices import compiler_process, cpu_tiers

cpu_tiers._SECONDS_BEFORE_BACKGROUND_COMPILATION = 0
stop_child = compiler_process._stop_child

def report_and_stop_child(child, parent_id):
    print(child.pid)
    stop_child(child, parent_id)

compiler_process._stop_child = report_and_stop_child
X = np.arange(20.0)[:, None]
model = gpuboost.GPUBoostRegressor(n_estimators=1, learning_rate=1, reg_lambda=0)
model.fit(X, X[:, 0] > 9)
results = model.predict(X[-1:])[0], model.explain(X[-1:]).values[0, 0]
print(model.device_, *results, "numba" in sys.modules)
"""


@pytest.fixture
def tiered_backends(monkeypatch):
    """Let "auto" select a tier, but start no process."""
    monkeypatch.setattr(cpu_tiers, "must_wait_for_compiler", must_wait_for_compiler)
    monkeypatch.setattr(cpu_tiers, "_baseline_seconds", 0.0)
    monkeypatch.setattr(cpu_tiers, "_retry_time", 0.0)
    for name in ("start_background_compilation", "record_baseline_run", "wait_for_installment"):
        monkeypatch.setattr(compiler_process, name, lambda: None)


@pytest.mark.usefixtures("tiered_backends")
@pytest.mark.parametrize(
    "extra_params",
    [{}, {"subsample": 0.8, "colsample_bytree": 0.7}, {"colsample_bynode": 0.7, "max_leaves": 5}],
)
def test_fit_moves_to_numba_between_rounds_and_gives_the_same_model(monkeypatch, extra_params):
    markers = set()
    state_types = []
    write_round_state = cpu_tiers.TieredTrainingBackend.write_round_state

    def record_state_type(backend, workspace, state):
        write_round_state(backend, workspace, state)
        state_types.append(type(workspace.backend_state))

    class FillCache(TrainingCallback):
        def after_iteration(self, model, epoch, evals_log):
            markers.add(loop_cache.TRAINING_MARKER)

    monkeypatch.setattr(cpu_tiers.TieredTrainingBackend, "write_round_state", record_state_type)
    monkeypatch.setattr(cpu_tiers, "_CACHE_POLL_SECONDS", 0)
    monkeypatch.setattr(loop_cache, "has_marker", markers.__contains__)
    X, y = make_linear_data()
    y = np.digitize(y, np.quantile(y, [0.3, 0.6]))
    params = {"n_estimators": 3, **extra_params}
    models = [
        GPUBoostClassifier(**params, **options).fit(X[:200], y[:200], eval_set=[(X[200:], y[200:])])
        for options in ({"callbacks": [FillCache()]}, {"device": "numpy"})
    ]
    assert [state_type is NumbaState for state_type in state_types] == [False] * 3 + [True] * 6
    assert get_saved_model_bytes(models[0]) == get_saved_model_bytes(models[1])
    assert models[0].evals_result() == models[1].evals_result()


@pytest.mark.usefixtures("tiered_backends")
def test_small_prediction_uses_the_baseline_after_a_cache_miss(monkeypatch):
    def add_one(value):
        return value + 1

    X, y = make_linear_data()
    model = GPUBoostRegressor(n_estimators=2, device="numpy").fit(X, y)
    expected = model.predict(X)
    uncached_loop = jit_nogil(add_one)
    monkeypatch.setattr(
        "gpuboost.backends.numba.NumbaBackend.predict", lambda *arguments: uncached_loop(1)
    )
    np.testing.assert_array_equal(model.set_params(device="auto").predict(X), expected)
    assert cpu_tiers._retry_time > 0
    assert not uncached_loop.signatures


@pytest.mark.usefixtures("tiered_backends")
@pytest.mark.parametrize("dtype", ["float32", "float64", "category"])
def test_no_kernel_is_compiled_after_load_model(monkeypatch, dtype):
    X, y = make_linear_data()
    X = pd.DataFrame(X.round()).astype({0: dtype}) if dtype == "category" else X.astype(dtype)
    trained = GPUBoostClassifier(n_estimators=2, device="numpy").fit(X, y > 0)
    monkeypatch.setattr(cpu_tiers, "can_load_loops", lambda: False)
    for kernel in (inference._add_margins, elementwise._run_formula):
        monkeypatch.setattr(kernel, "_specializations", {})
    model = GPUBoostClassifier().load_model(trained.get_booster().save_raw())

    monkeypatch.setattr("gpuboost.backends.baseline.kernel._compile_kernel", None)
    for rows in (X[:1], X[:100]):
        for method in ("predict", "predict_proba"):
            expected = getattr(trained, method)(rows)
            np.testing.assert_array_equal(getattr(model, method)(rows), expected)
        np.testing.assert_array_equal(model.explain(rows).values, trained.explain(rows).values)


@pytest.mark.usefixtures("tiered_backends")
@pytest.mark.parametrize("source", ["parquet", "sparse", "ensemble"])
def test_other_workloads_give_the_same_model_across_a_tier_change(monkeypatch, tmp_path, source):
    X, y = make_linear_data()
    params = {"max_depth": 3, "subsample": 0.8}
    if source == "ensemble":
        params["ensemble"] = [{"additive_base": True}, {"random_thresholds": True}]

    def train_on(device):
        if source == "parquet":
            pd.DataFrame(X).rename(columns=str).assign(y=y).to_parquet(tmp_path / "rows.parquet")
            data = DMatrix(tmp_path / "rows.parquet", label="y")
        else:
            data = DMatrix(scipy.sparse.csr_matrix(X * (X > 0)) if source == "sparse" else X, y)
        return train(params | {"device": device}, data, 12).save_raw()

    decisions = iter([False] * 5 + [True])
    monkeypatch.setattr(loop_cache, "has_marker", lambda name: False)
    monkeypatch.setattr(
        cpu_tiers.TieredTrainingBackend, "_should_load_numba", lambda backend: next(decisions)
    )
    assert train_on("auto") == train_on("numpy")
    assert next(decisions, None) is None


@pytest.mark.skipif(os.name != "posix", reason="the compiler process needs POSIX")
def test_cold_script_does_not_import_numba_and_leaves_no_process(tmp_path):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path), "HOME": str(tmp_path)}
    command = [sys.executable, "-c", COLD_SCRIPT]
    result, child_id = subprocess.check_output(command, env=environment, text=True).splitlines()
    assert result == "cpu 1.0 0.5 False"
    with pytest.raises(ProcessLookupError):
        wait_until_process_exits(int(child_id))
    (run_count_path,) = tmp_path.rglob("baseline-runs")
    assert run_count_path.stat().st_size == 5  # a checksum and one run


def wait_until_process_exits(process_id):
    for _ in range(100):
        os.kill(process_id, 0)
        time.sleep(0.05)


def test_repeated_runs_wait_for_growing_installments(monkeypatch, tmp_path):
    installments = []

    def start_finished_child(seconds):
        installments.append(seconds)
        return subprocess.Popen([sys.executable, "-S", "-c", ""])

    monkeypatch.setattr(loop_cache, "get_cache_directories", lambda: [tmp_path])
    monkeypatch.setattr(compiler_process, "_start_child", start_finished_child)
    for used_baseline in (True, True, True, False, False):
        compiler_process.wait_for_installment.__wrapped__()
        if used_baseline:
            compiler_process._increment_run_count()
    assert installments == [4.0, 8.0]


def test_disabled_jit_selects_numpy(monkeypatch):
    monkeypatch.setenv("NUMBA_DISABLE_JIT", "1")
    monkeypatch.setattr(cpu_tiers, "is_numba_enabled", cpu_tiers.is_numba_enabled.__wrapped__)
    X, y = make_linear_data()
    model = GPUBoostRegressor(n_estimators=1, device="cpu").fit(X, y)
    assert model.device_ == "numpy"
    np.testing.assert_array_equal(model.predict(X[:1]), model.predict(X)[:1])
