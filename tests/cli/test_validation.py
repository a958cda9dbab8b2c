"""Tests of ``--group``, ``--id``, ``--time``, ``--interval`` and the scores of a search."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

from gpuboost import GPUBoostRegressor
from gpuboost.cli.splitting import encode_group_column, make_time_folds, rank_times
from tests.cli.test_train import parse_scores


@pytest.fixture
def customers():
    """Write six shuffled rows for each of 100 customers, whose labels are random."""
    rng = np.random.default_rng(0)
    customer_ids = rng.permutation(600) // 6
    table = pa.table(
        {
            "row": np.arange(600),
            "customer": customer_ids,
            "day": np.datetime64("2020-01-01") + rng.permutation(600) // 2,
            "x": rng.random(100)[customer_ids] + 1e-4 * rng.random(600),
            "y": rng.integers(2, size=100)[customer_ids],
        }
    )
    pyarrow.csv.write_csv(table, "train.csv")
    pq.write_table(table, "train.parquet")
    return table


@pytest.mark.parametrize(
    ("options", "is_grouped"),
    [
        ("train.csv --id row,customer", True),
        ("train.parquet --id row,customer", True),
        ("train.csv --id row --group customer", True),
        ("train.csv --id row --drop customer", False),
    ],
)
def test_holdout_set_keeps_groups_together(run_cli, customers, options, is_grouped):
    stdout = run_cli(f"train {options} -t y --drop day --max-depth 12 --eta 1").stdout
    assert "600 rows, 1 feature\n" in stdout
    assert ("groups: 100 by customer" in stdout) == is_grouped
    auc, _ = parse_scores(stdout, "auc")
    assert auc < 0.75 if is_grouped else auc > 0.85


@pytest.mark.parametrize("values", [("a", "b"), (b"\xff", b"\xfe"), ([1], [2]), (0.5, 1.5)])
def test_ids_of_any_type_are_grouped_and_missing_ones_are_not(values):
    column = pa.chunked_array([[*values, None], [values[0], None]])
    assert encode_group_column(column).tolist() == [0, 1, 7, 0, 9]


def test_time_option_holds_out_latest_rows(run_cli, customers):
    days = np.asarray(customers["day"]).astype(int)
    days -= days.min()
    pyarrow.csv.write_csv(customers.set_column(4, "y", pa.array(days + 0.5)), "train.csv")
    command = "train train.csv -t y --time day --id row,customer --n-estimators 0"
    stdout = run_cli(command).stdout
    assert parse_scores(stdout, "mae")[0] == days[days >= 240].mean() - days[days < 240].mean()
    run_cli(f"{command} --numeric x --time missing", expected_error="missing")


def test_time_folds_follow_their_training_sets_and_keep_groups_together():
    groups = np.arange(200) // 4
    times = rank_times(pa.chunked_array([np.arange(200.0)[::-1] // 3]), "time", groups)
    folds = make_time_folds(times, None)
    assert [len(fold.validation_rows) for fold in folds] == [28, 24, 28]
    for training_rows, validation_rows in folds:
        assert training_rows.min() == validation_rows.max() + 1
        assert training_rows.min() % 4 == 0
    with pytest.raises(ValueError, match="must contain numbers or dates"):
        rank_times(pa.chunked_array([["early", "late"]]), "time", None)


@pytest.mark.usefixtures("short_search")
def test_search_score_and_intervals_are_reported_and_saved(run_cli, customers):
    command = "train train.csv -t x --id row --time day --max-depth 2 --cv 2 -o model.json"
    stdout = run_cli(command, add_n_estimators=False).stdout
    model = GPUBoostRegressor(device="numpy").load_model("model.json")
    assert re.findall("training: on (.*)", stdout) == ["all 600 rows"]
    assert parse_scores(stdout, "rmse")[0] == pytest.approx(model.best_score_, rel=1e-4)
    summary = f"rmse {model.best_score_:.5g} on 240 rows in 2 folds\ntraining rows: 600\n"
    assert summary in stdout
    assert summary in run_cli("info model.json").stdout

    result = run_cli("predict model.json train.csv --interval 0.8")
    assert list(result.parse_rows()[0]) == ["row", "prediction", "lower", "upper"]
    bounds = np.c_[result.get_float_column("lower"), result.get_float_column("upper")]
    np.testing.assert_array_equal(bounds, model.predict_interval(customers, 0.8))
    run_cli("predict model.json train.csv --interval 90", expected_error="coverage must be")
    run_cli("train train.csv -t x -o model.json")
    run_cli("predict model.json train.csv --interval 0.9", expected_error="no prediction intervals")
