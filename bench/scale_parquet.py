"""Measure time and peak memory of out-of-core training on a directory of Parquet files."""

import io
import multiprocessing
import os
import re
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import gpuboost

_COLUMN_COUNT = 28
_ROWS_PER_FILE = 1_000_000
_MEMORY_POLL_SECONDS = 0.02


def _write_parquet_files(output_directory: Path, n_rows: int) -> None:
    """Write ``n_rows`` rows of float32 features, with a binary label in the column ``y``."""
    import pyarrow
    import pyarrow.parquet

    for file_index, row_offset in enumerate(range(0, n_rows, _ROWS_PER_FILE)):
        rng = np.random.default_rng(file_index)
        n_file_rows = min(_ROWS_PER_FILE, n_rows - row_offset)
        features = rng.standard_normal((_COLUMN_COUNT, n_file_rows), np.float32)
        columns = {f"x{index}": values for index, values in enumerate(features)}
        target = features[0] * features[1] + features[2:8].sum(axis=0)
        columns["y"] = target > rng.normal(size=n_file_rows)
        path = output_directory / f"{file_index:05}.parquet"
        pyarrow.parquet.write_table(pyarrow.table(columns), path, use_dictionary=False)


def _train_with_api(data_directory: Path, params: dict[str, Any], n_rounds: int) -> None:
    dmatrix = gpuboost.DMatrix(data_directory, label="y")
    gpuboost.train(params | {"objective": "binary:logistic"}, dmatrix, n_rounds)


def _train_with_cli(data_directory: Path, params: dict[str, Any], n_rounds: int) -> None:
    from gpuboost.cli import main

    arguments = ["train", str(data_directory), "--target=y", f"--output={data_directory}.json"]
    arguments += [f"--{name}={value}" for name, value in params.items()]
    arguments.append(f"--n_estimators={n_rounds}")
    with redirect_stdout(io.StringIO()):
        exit_code = main(arguments)
    if exit_code:
        raise RuntimeError(f"`gpuboost train` failed with exit code {exit_code}.")


def _measure_in_new_process(function: Callable[[], None]) -> str:
    """Run ``function`` in a new process, and describe its time and its peak anonymous memory.

    Anonymous memory excludes memory-mapped files. It is polled from /proc, which requires Linux.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        process_id = pool.submit(os.getpid).result()
        status_path = Path(f"/proc/{process_id}/status")
        peak_kibibytes = 0
        start_time = time.perf_counter()
        future = pool.submit(function)
        while not future.done():
            kibibytes = int(re.findall(r"RssAnon:\s*(\d+)", status_path.read_text())[0])
            peak_kibibytes = max(peak_kibibytes, kibibytes)
            time.sleep(_MEMORY_POLL_SECONDS)
        future.result()
        seconds = time.perf_counter() - start_time
    return f"{seconds:.0f} s, {peak_kibibytes * 1024 / 1e9:.2f} GB peak anonymous memory"


def measure_parquet_training(n_rows: int, params: dict[str, Any], n_rounds: int) -> None:
    """Print the time and memory of ``gpuboost.train`` and of the ``gpuboost train`` command."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        data_directory = Path(temporary_directory, "data")
        data_directory.mkdir()
        _write_parquet_files(data_directory, n_rows)
        print(f"Parquet, {n_rows:,} x {_COLUMN_COUNT}, {n_rounds} rounds")
        for name, train in (("Python API", _train_with_api), ("CLI", _train_with_cli)):
            summary = _measure_in_new_process(partial(train, data_directory, params, n_rounds))
            print(f"{name}: {summary}", flush=True)
