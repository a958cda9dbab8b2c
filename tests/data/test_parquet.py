"""Tests of partition keys and index columns in Parquet input."""

import datetime as dt

import pandas as pd
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest

from gpuboost import DMatrix, train
from gpuboost.data.adapters.parquet import open_parquet, read_fragment


def read_keys(path):
    """Return the values of the column ``key``, ordered by the column ``row``."""
    batches = [
        batch
        for fragment, schema in open_parquet(path)
        for batch in read_fragment(fragment, schema, ["row", "key"], 100)
    ]
    return pa.Table.from_batches(batches).sort_by("row")["key"].to_pylist()


@pytest.mark.parametrize(
    "keys",
    [["007", "7", "02134"], ["0x10", "16"], ["a/b=c d", "é%20", None], [-1, 7, None], [2**40, 1]],
)
def test_partition_values_are_preserved(tmp_path, keys):
    path = tmp_path / "key=outside" / "dataset"
    pq.write_to_dataset(pa.table({"key": keys, "row": range(len(keys))}), path, ["key"])
    assert read_keys(path) == keys


@pytest.mark.parametrize(
    "keys",
    [["7", "8"], [0.5, 2.0], [True, False], [dt.date(2024, 3, 14)], [dt.datetime(2024, 3, 14, 1)]],
)
def test_partition_values_have_the_type_that_pandas_recorded(tmp_path, keys):
    frame = pd.DataFrame({"key": keys, "row": range(len(keys))})
    frame.to_parquet(tmp_path, partition_cols=["key"])
    assert read_keys(tmp_path) == keys


def test_stored_column_takes_precedence_over_partition_key(tmp_path):
    (tmp_path / "key=7").mkdir()
    pq.write_table(pa.table({"key": ["007"], "row": [0]}), tmp_path / "key=7" / "0.parquet")
    assert read_keys(tmp_path) == ["007"]


@pytest.mark.parametrize("open_path", [str, pyarrow.dataset.dataset])
def test_named_index_is_a_column_and_unnamed_index_is_omitted(tmp_path, open_path):
    path = tmp_path / "data.parquet"
    frame = pd.DataFrame({"age": [30, 20, 50], "x.1": 1.0, "y": [1, 2, 4]}, index=[5, 1, 2])
    frame.set_index(["age", "y"], append=True).to_parquet(path)
    dtrain = DMatrix(open_path(path), label="y")
    assert dtrain.feature_names == ["x.1", "age"]
    assert dtrain.get_label().tolist() == [1, 2, 4]


@pytest.mark.parametrize(("training_keys", "key"), [(["01", "11"], "11"), (["1", "11"], "01")])
def test_partition_key_is_predicted_with_its_training_type(tmp_path, training_keys, key):
    for name, keys in {"train": training_keys, "test": [key]}.items():
        for month in keys:
            directory = tmp_path / name / f"month={month}"
            directory.mkdir(parents=True)
            pq.write_table(pa.table({"y": [float(month)] * 20}), directory / "0.parquet")
    params = {"device": "numpy", "learning_rate": 1, "reg_lambda": 0}
    booster = train(params, DMatrix(tmp_path / "train", label="y"), 1)
    assert booster.predict(DMatrix(tmp_path / "test", label="y")).tolist() == [float(key)] * 20
