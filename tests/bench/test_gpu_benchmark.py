"""Tests of ``python -m bench gpu``, on the CUDA emulator and with the baselines on the CPU."""

import json
import os
import time
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from bench import gpu, gpu_comparison, gpu_thresholds
from bench.__main__ import main
from bench.gpu_cases import CASES
from bench.gpu_data import generate_data
from bench.gpu_libraries import load_library
from bench.gpu_table import format_table


class InProcessWorker:
    """Runs calls in the test's process, because a child process would not have the emulator."""

    def call(self, function, timeout_seconds):
        return function()

    def close(self):
        pass


def shrink_case(case):
    """Return ``case`` with few columns, classes, bins and folds for the emulator."""
    spec = replace(case.spec, column_count=13, class_count=min(case.spec.class_count, 3))
    params = case.params | {"max_bin": 8, "max_depth": 2}
    return replace(case, spec=spec, params=params, fold_count=min(case.fold_count, 2))


@pytest.fixture
def run_benchmark(emulator, monkeypatch, tmp_path):
    """A function that runs the command with extra arguments and returns its JSON results."""
    for name, case in CASES.items():
        monkeypatch.setitem(CASES, name, shrink_case(case))
    monkeypatch.setattr(gpu, "Worker", InProcessWorker)
    monkeypatch.setattr(gpu_comparison, "_MAX_REPETITION_COUNT", 1)

    def run_command(arguments):
        output_path = tmp_path / "gpu.json"
        limits = "--libraries gpuboost --max-rows 300 --max-rounds 2 --minutes 60"
        main(["gpu", *f"{limits} {arguments}".split(), "--output", str(output_path)])
        return json.loads(output_path.read_text())

    return run_command


def test_compare_section_measures_selected_cases(run_benchmark, capsys):
    results = run_benchmark("--cases shap sparse cv")["compare"]
    fit_keys = {"fit_s", "peak_mb", "loss"}
    host_keys = fit_keys | {"rounds", "host_predict_s"}
    assert {name: set(result["gpuboost"]) for name, result in results.items()} == {
        "shap": host_keys | {"device_predict_s", "shap_s"},
        "sparse": host_keys,
        "cv": fit_keys,
    }
    assert results["shap"]["gpuboost"]["peak_mb"] > 0
    assert "| `sparse` 1M x 1000, 2% |" in capsys.readouterr().out


def test_diagnostic_sections_report_kernels_and_identity(run_benchmark, monkeypatch):
    monkeypatch.setattr(gpu_thresholds, "COLUMN_COUNTS", [4])
    monkeypatch.setattr(gpu_thresholds, "DEPTHS", [2])
    results = run_benchmark("--cases small --sections profile counts identity thresholds")
    assert "compare" not in results
    assert results["identity"] == {"small": {"identical": True}}
    assert results["counts"]["small"]["launches"] > 0
    round_kernels = results["profile"]["small"]["round_kernels_ms"]
    assert len(round_kernels) > 3
    assert np.isnan(round_kernels["total"])  # the emulator reports no timings
    thresholds = results["thresholds"]["4 columns, depth 2"]
    assert list(thresholds["fit2_ms"]) == ["300"]
    assert min(thresholds["predict_ms"]["1"] + thresholds["shap_ms"]["1"]) > 0


@pytest.mark.parametrize("name", ["sampled", "partition", "auc", "classes7", "sparse", "cv"])
def test_xgboost_adapter_matches_gpuboost_loss(name):
    pytest.importorskip("pandas")
    pytest.importorskip("xgboost")
    case = CASES[name].limit_size(8000, 4)
    spec = replace(case.spec, column_count=min(case.spec.column_count, 200))
    params = case.params | {"max_depth": 3, "max_bin": 32}
    case = replace(case, spec=spec, params=params, fold_count=min(case.fold_count, 2))
    data = generate_data(case.spec)
    losses = []
    for library in (load_library("gpuboost", "numpy"), load_library("xgboost", "cpu")):
        fit_result = gpu_comparison.prepare_fit(library, case, data)()
        if case.fold_count:
            losses.append(fit_result)
        else:
            predictions = library.predict(fit_result, data.X_test)
            losses.append(gpu_comparison.compute_loss(case, data.y_test, predictions))
    assert losses[0] == pytest.approx(losses[1], rel=0.03)


def test_runner_continues_after_exception_crash_and_timeout(tmp_path):
    runner = gpu.MeasurementRunner(tmp_path / "gpu.json", minutes=10)
    try:
        runner.run_measurement(["exception"], partial(int, "text"), 60)
        runner.run_measurement(["crash"], partial(os._exit, 7), 60)
        runner.run_measurement(["hang"], partial(time.sleep, 1000), 0.2)
        runner.run_measurement(["next", "case"], partial(dict, fit_s=1.0), 60)
    finally:
        runner.worker.close()
    results = json.loads((tmp_path / "gpu.json").read_text())
    assert results["exception"]["failed"].startswith("ValueError")
    assert results["crash"] == {"failed": "the process exited with code 7"}
    assert results["hang"] == {"failed": "timeout after 0.2 s"}
    assert results["next"] == {"case": {"fit_s": 1.0}}
    assert runner.failures == ["exception", "crash", "hang"]


def test_summary_omits_failed_cases_and_default_fit():
    baselines = {
        "small": {"fit_s": 2.0},
        "tall": {"fit_s": 8.0},
        "deep": {"failed": "timeout"},
        "default": {"fit_s": 0.1},
    }
    results = {
        name: {"gpuboost": {"fit_s": 1.0}, "xgboost": baseline}
        for name, baseline in baselines.items()
    }
    table = format_table(results, ["gpuboost", "xgboost"])
    assert "| Geometric mean | | 4.00x of 2 |" in table
    assert "| Minimum | | 2.00x |" in table
    assert "| 1 | failed |" in table


def test_full_table_is_under_4000_characters():
    libraries = ["gpuboost", "xgboost", "falcata"]
    time_keys = "fit_s", "host_predict_s", "device_predict_s", "shap_s"
    result = dict.fromkeys(time_keys, 0.0123) | {"loss": 0.5, "peak_mb": 12345.0}
    results = {name: dict.fromkeys(libraries, result) for name in CASES}
    assert len(format_table(results, libraries)) < 4000
