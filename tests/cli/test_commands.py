"""Tests of ``info``, ``compare`` and the entry point's error handling."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from gpuboost._version import __version__
from gpuboost.booster import Booster

SUBPROCESS_ENVIRONMENT = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}
COMPARE_COMMAND = "compare loans.csv -t approved --n-estimators 3 --devices cpu,numpy"

SCRIPT_WITHOUT_PANDAS = """
import sys

class PandasImportBlocker:
    def find_spec(self, name, *args):
        if name == "pandas":
            raise ModuleNotFoundError(name)

sys.meta_path.insert(0, PandasImportBlocker())
from gpuboost.cli import main
main("train loans.csv -t approved -o model.json --n-estimators 3 --device numpy".split())
main("predict model.json loans.csv -o output.csv --device numpy".split())
"""


def test_version_option_prints_version(run_cli):
    assert run_cli("--version").stdout == f"gpuboost {__version__}\n"


def test_info_prints_version_and_devices(run_cli):
    stdout = run_cli("info").stdout
    assert f"gpuboost: {__version__}" in stdout
    assert re.search("device cuda: (not )?usable: .+", stdout)


def test_info_prints_model_parameters_and_columns(run_cli, loans):
    run_cli("train loans.csv -t approved -o model.json --max-depth 2")
    stdout = run_cli("info model.json").stdout
    assert "max_depth: 2\ntarget: approved\nclasses: no, yes" in stdout
    assert re.search("zip +category +007, 02134, 7", stdout)


def test_compare_reports_equal_loss_for_all_backends(run_cli, loans):
    pytest.importorskip("xgboost")
    stdout = run_cli(COMPARE_COMMAND).stdout
    losses = dict(re.findall(r"  (\w+ \w+) +[\d.]+ +[\d.]+ +([\d.]+)", stdout))
    assert losses["gpuboost cpu"] == losses["gpuboost numpy"]
    assert float(losses["xgboost cpu"]) == pytest.approx(float(losses["gpuboost cpu"]), rel=0.1)
    assert stdout.endswith("models: identical on cpu, numpy\n")


def test_compare_fails_if_models_differ(run_cli, loans, monkeypatch):
    pytest.importorskip("xgboost")
    monkeypatch.setattr(Booster, "save_raw", lambda self: self.device.encode())
    run_cli(f"{COMPARE_COMMAND} --numeric zip", expected_error="models differ")


def test_invalid_input_paths_are_rejected(run_cli, loans):
    run_cli("train missing.csv -t y", expected_error="missing.csv: No such file")
    run_cli("train s3://bucket/data.csv -t y", expected_error="URLs are not supported")
    run_cli("predict loans.csv loans.csv", expected_error="loans.csv")


def test_missing_dependency_prints_install_command(run_cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "duckdb", None)
    run_cli("info", expected_error="pip install duckdb")


def test_train_and_predict_do_not_require_pandas(loans):
    command = [sys.executable, "-c", SCRIPT_WITHOUT_PANDAS]
    subprocess.run(command, env=SUBPROCESS_ENVIRONMENT, check=True)
    data_lines = Path("output.csv").read_text().splitlines()[1:]
    predictions = [line.split(",")[0] for line in data_lines]
    assert predictions == loans["approved"].to_pylist()


def test_broken_pipe_exits_without_error_message(run_cli, loans):
    run_cli("train loans.csv -t approved -o model.json")
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    process = subprocess.run(
        [sys.executable, "-m", "gpuboost", "predict", "model.json", "loans.csv", "--device=numpy"],
        env=SUBPROCESS_ENVIRONMENT,
        stdout=write_descriptor,
        stderr=subprocess.PIPE,
    )
    os.close(write_descriptor)
    assert process.returncode == 1
    assert process.stderr == b""
