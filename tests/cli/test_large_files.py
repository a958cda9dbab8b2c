"""Tests of training on a file that is memory-mapped and read in batches."""

from pathlib import Path

import pyarrow.csv
import pyarrow.parquet
import pytest

from gpuboost.cli import labeled_data
from gpuboost.cli.io import reader
from gpuboost.data.adapters import batches
from gpuboost.data.adapters.table import Table


def extract_scores_section(stdout):
    return stdout.split("scores")[1].split("training")[0]


@pytest.mark.parametrize("file_name", ["loans.csv", "loans.parquet"])
def test_batched_training_equals_in_memory_training(run_cli, loans, file_name, monkeypatch):
    labels = [
        None if row_index % 9 == 0 else label
        for row_index, label in enumerate(loans["approved"].to_pylist())
    ]
    table = loans.set_column(5, "approved", [labels])
    pyarrow.csv.write_csv(table, "loans.csv")
    pyarrow.parquet.write_table(table, "loans.parquet", row_group_size=30)
    command = f"train {file_name} --target approved --drop-unlabelled --subsample 0.7"
    in_memory_stdout = run_cli(f"{command} --output in_memory.json").stdout

    table_shapes = []

    def record_table_shape(X):
        table_shapes.append(X.shape)
        return Table(X)

    monkeypatch.setattr(labeled_data, "LARGE_TABLE_VALUE_COUNT", 0)
    monkeypatch.setattr(reader, "LARGE_TABLE_VALUE_COUNT", 0)
    monkeypatch.setattr(batches, "_VALUES_PER_BATCH", 100)
    monkeypatch.setattr(labeled_data, "Table", record_table_shape)
    batched_stdout = run_cli(f"{command} --output batched.json").stdout

    batch_row_counts = [
        n_rows for n_rows, n_columns in table_shapes if n_rows <= 21 and n_columns == 5
    ]
    assert len(batch_row_counts) > 50
    assert Path("batched.json").read_bytes() == Path("in_memory.json").read_bytes()
    assert extract_scores_section(batched_stdout) == extract_scores_section(in_memory_stdout)
