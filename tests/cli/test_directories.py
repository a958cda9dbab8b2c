"""Tests of a Parquet directory as input."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

# Natural order and lexicographic order differ for these file names.
FIRST_PARTITION_PATH = Path("dataset/year=2020/part.2.parquet")
SECOND_PARTITION_PATH = Path("dataset/year=2020/part.10.parquet")


def write_partitions(first_columns, second_columns):
    """Write a Hive-partitioned directory with two files and a Spark ``_SUCCESS`` file."""
    FIRST_PARTITION_PATH.parent.mkdir(parents=True)
    pq.write_table(pa.table(first_columns), FIRST_PARTITION_PATH)
    pq.write_table(pa.table(second_columns), SECOND_PARTITION_PATH)
    Path("dataset/_SUCCESS").touch()


def test_directory_is_equivalent_to_single_file(run_cli, on_device):
    first_columns = {"x": np.arange(40), "shop": [None] * 40, "y": np.arange(40.0) % 7}
    second_columns = {"y": np.arange(40.0) % 5, "x": np.arange(40) / 4, "shop": ["a", "b"] * 20}
    write_partitions(first_columns, second_columns | {"__null_dask_index__": np.arange(40)})
    all_columns = {name: [*first_columns[name], *second_columns[name]] for name in first_columns}
    all_columns["year"] = pa.array([2020] * 80, "int32")
    pq.write_table(pa.table(all_columns), "single.parquet")

    device = on_device["device"]
    run_cli(f"train dataset -t y --task regression -o directory.json --device {device}")
    run_cli("train single.parquet -t y --task regression -o file.json")
    assert Path("directory.json").read_bytes() == Path("file.json").read_bytes()
    expected_stdout = run_cli("predict file.json single.parquet").stdout
    assert run_cli("predict file.json dataset").stdout == expected_stdout


def test_output_inside_input_directory_is_rejected(run_cli):
    columns = {"x": [1, 2], "y": [0.5, 1.5]}
    write_partitions(columns, columns)
    run_cli("train dataset -t y --task regression --holdout 0 -o model.json")
    original_bytes = FIRST_PARTITION_PATH.read_bytes()
    run_cli(
        f"predict model.json dataset -o {FIRST_PARTITION_PATH}",
        expected_error="inside the input directory",
    )
    assert FIRST_PARTITION_PATH.read_bytes() == original_bytes


@pytest.mark.parametrize(
    ("second_columns", "expected_error"),
    [({"y": [1]}, "part.10.parquet has no column 'x'"), ({"x": ["a"], "y": [1]}, "Field x")],
)
def test_incompatible_partition_schemas_are_rejected(run_cli, second_columns, expected_error):
    write_partitions({"x": [1, 2], "y": [0, 1]}, second_columns)
    run_cli("train dataset -t y", expected_error=expected_error)


def test_directory_without_parquet_files_is_rejected(run_cli):
    Path("dataset").mkdir()
    run_cli("train dataset -t y", expected_error="no Parquet files")
    Path("dataset/data.csv").write_text("x,y\n1,2\n")
    run_cli("train dataset -t y", expected_error="data.csv")
