"""Fixtures for the command-line tests: an in-process command runner and a small input file."""

import csv
import io
import shlex
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest

from gpuboost.cli import main


class CommandResult(NamedTuple):
    """The exit code and the captured output of one command."""

    exit_code: int
    stdout: str
    stderr: str

    def parse_rows(self):
        """Return the CSV on stdout as one dict per row."""
        return list(csv.DictReader(io.StringIO(self.stdout)))

    def get_column(self, name):
        return [row[name] for row in self.parse_rows()]

    def get_float_column(self, name):
        return [float(value) for value in self.get_column(name)]


@pytest.fixture(autouse=True)
def _use_temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run_cli(capsys):
    """Return a function that runs a command line in this process and checks its exit code.

    The command must succeed or, if ``expected_error`` is set, fail with one line on stderr that
    contains it. For speed, ``train``, ``predict`` and ``evaluate`` default to ``--device numpy``,
    and ``train`` defaults to ``--n-estimators 3`` unless ``add_n_estimators`` is false.
    """

    def run_command(command_line, expected_error=None, add_n_estimators=True):
        command, *arguments = shlex.split(command_line)
        default_options = []
        if command == "train" and add_n_estimators and "--n-estimators" not in arguments:
            default_options += ["--n-estimators", "3"]
        if command in ("train", "predict", "evaluate") and "--device" not in arguments:
            default_options += ["--device", "numpy"]
        exit_code = main([command, *default_options, *arguments])
        captured = capsys.readouterr()
        if expected_error is None:
            assert exit_code == 0, captured.err
        else:
            assert exit_code != 0
            assert captured.err.count("\n") == 1
            assert expected_error in captured.err
        return CommandResult(exit_code, captured.out, captured.err)

    return run_command


@pytest.fixture
def loans():
    """Write ``loans.csv`` and return its table. ``zip`` and ``salary`` determine ``approved``."""
    n_rows = 200
    rng = np.random.default_rng(0)
    salaries = rng.integers(80, 400, n_rows) / 4
    credit_ratings = rng.choice(["bad", "None", "good"], n_rows)
    zip_codes = rng.choice(["007", "7", "02134"], n_rows)
    table = pa.table(
        {
            "salary": salaries,
            "credit": credit_ratings,
            "zip": zip_codes,
            "owner": rng.random(n_rows) < 0.5,
            "since": np.datetime64("2020-01-01") + rng.integers(0, 900, n_rows),
            "approved": np.where((zip_codes == "007") | (salaries > 70), "yes", "no"),
        }
    )
    pyarrow.csv.write_csv(table, "loans.csv")
    return table
