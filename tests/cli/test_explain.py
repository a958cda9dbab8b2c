"""Tests of ``gpuboost explain``."""

from pathlib import Path

import numpy as np
import pytest


@pytest.fixture
def loans_model_file(run_cli, loans):
    """Train on ``loans.csv`` and write ``model.json``."""
    run_cli("train loans.csv --target approved --output model.json --n-estimators 10 --holdout 0")


def test_first_reason_is_the_deciding_feature(run_cli, loans, loans_model_file):
    result = run_cli("explain model.json loans.csv --device numpy --for yes --reasons 2 --keep zip")
    low_salary_rows = [
        row
        for row, salary in zip(result.parse_rows(), loans["salary"].to_pylist(), strict=True)
        if salary < 60
    ]
    approved_rows = [row for row in low_salary_rows if row["zip"] == "007"]
    rejected_rows = [row for row in low_salary_rows if row["zip"] != "007"]
    assert {(row["reason_1"], row["value_1"]) for row in approved_rows} == {("zip", "007")}
    assert all(row["reason_1"] not in ("zip", "salary") for row in rejected_rows)


def test_shap_values_sum_to_margin(run_cli, loans_model_file):
    shap_rows = run_cli("explain model.json loans.csv --device numpy --values").parse_rows()
    margins = np.array([sum(map(float, row.values())) for row in shap_rows])
    reasons_result = run_cli("explain model.json loans.csv --device numpy")
    probabilities = reasons_result.get_float_column("probability_yes")
    assert 1 / (1 + np.exp(-margins)) == pytest.approx(probabilities)


def test_importances_are_printed_without_input_file(run_cli, loans_model_file):
    top_feature_lines = run_cli("explain model.json").stdout.splitlines()[1:3]
    assert {line.split()[0] for line in top_feature_lines} == {"zip", "salary"}


def test_unknown_class_is_rejected(run_cli, loans_model_file):
    run_cli(
        "explain model.json loans.csv --for maybe", expected_error="--for must be one of no, yes"
    )


def test_reasons_report_input_values_including_unseen_categories(run_cli):
    rows = "49999.99,x,0\n50000.01,x,5\n50000.01,,9\n" * 9
    Path("train.csv").write_text("salary,shop,y\n" + rows)
    Path("input.csv").write_text("salary,shop\n50000.01,new\n")
    run_cli("train train.csv -t y --task regression -o model.json")
    (row,) = run_cli("explain model.json input.csv --device numpy").parse_rows()
    assert {row["value_1"], row["value_2"]} == {"50000.01", "new"}


def test_values_with_a_background_sum_to_the_probability(run_cli, loans_model_file):
    arguments = "model.json loans.csv --device numpy"
    options = "--values --background loans.csv --background-rows 20 --probability"
    shap_rows = run_cli(f"explain {arguments} {options}").parse_rows()
    expected = [
        float(row["probability_yes"]) for row in run_cli(f"predict {arguments}").parse_rows()
    ]
    totals = [sum(map(float, row.values())) for row in shap_rows]
    np.testing.assert_allclose(totals, expected, atol=1e-12)
