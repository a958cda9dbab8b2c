"""Run the examples, the code blocks in the docs, the benchmarks and the wheel build."""

import os
import re
import runpy
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.datasets import make_linear_data

PROJECT_ROOT = Path(__file__).parents[1]
PAGES_WITH_CODE = sorted(
    page
    for page in [PROJECT_ROOT / "README.md", *PROJECT_ROOT.glob("docs/*.md")]
    if "```python" in page.read_text()
)


def run_python(*arguments, cwd=PROJECT_ROOT, **environment):
    """Returns the stdout of a Python subprocess, which must succeed."""
    result = subprocess.run(
        [sys.executable, *arguments],
        cwd=cwd,
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_demo_prints_accuracy_time_and_predictions(capsys):
    runpy.run_path(str(PROJECT_ROOT / "examples/demo.py"))
    output = capsys.readouterr().out
    assert float(re.search(r"accuracy +(\S+)", output)[1]) > 0.95
    assert re.search(r"time: [0-9.]+ s for 200 rounds\ndevice: (cpu|cuda)", output)
    assert re.findall(r"^(\d),(\d),", output, re.MULTILINE) == [("0", "0"), ("1", "1"), ("2", "2")]


def test_loan_example_prints_expected_gains(capsys):
    pytest.importorskip("pandas")
    runpy.run_path(str(PROJECT_ROOT / "examples/loan_approval.py"))
    assert re.findall(r"gain (.*)", capsys.readouterr().out) == ["0.190", "3.657", "0.533", "3.857"]


@pytest.mark.parametrize("page", PAGES_WITH_CODE, ids=lambda page: page.name)
def test_documentation_code_blocks_run(page, tmp_path, monkeypatch):
    pytest.importorskip("pandas")
    monkeypatch.chdir(tmp_path)
    code_blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    exec("\n".join(code_blocks), {})


def test_benchmark_compares_equivalent_models():
    pytest.importorskip("xgboost")
    output = run_python("-m", "bench", "--rows", "3000", "--rounds", "3", "--repeats", "1")
    rows = re.findall(r"\| (\w+ \w+) .*x \| (\S+) \|", output)
    losses = {name: float(loss) for name, loss in rows}
    assert losses["gpuboost cpu"] == losses["gpuboost numpy"]
    assert losses["gpuboost cpu"] == pytest.approx(losses["xgboost cpu"], rel=0.03)


def test_parity_benchmark_reports_loss_ratio_near_one(tmp_path):
    pd = pytest.importorskip("pandas")
    pytest.importorskip("xgboost")
    X, y = make_linear_data(2000, noise=1)
    pd.DataFrame(X, columns=list("abc")).assign(target=y).to_parquet(tmp_path / "linear.parquet")
    output = run_python("-m", "bench", "parity", "--data", tmp_path, "--splits", "1")
    assert float(re.search(r"mean \| \| \| (\S+)", output)[1]) == pytest.approx(1, abs=0.05)


def test_wheel_contains_cuda_kernels(tmp_path):
    pytest.importorskip("hatchling")
    run_python("-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path)
    site_directory = tmp_path / "site"
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site_directory)
    script = """
from gpuboost.backends.cuda import program_builder
print(program_builder.get_kernel_directory())
print(*program_builder.get_program("splits", IS_BOUNDED=False).signatures)
"""
    output = run_python("-c", script, cwd=tmp_path, PYTHONPATH=site_directory)
    kernel_directory, kernel_names = output.splitlines()
    assert Path(kernel_directory) == site_directory / "gpuboost/cuda_kernels"
    assert "search_features" in kernel_names.split()
