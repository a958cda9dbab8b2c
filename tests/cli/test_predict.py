"""Tests of ``gpuboost predict``."""

import datetime as dt
import gzip
import signal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

from gpuboost.cli.io import base_source
from gpuboost.estimators.classifier import GPUBoostClassifier
from gpuboost.estimators.regressor import GPUBoostRegressor
from gpuboost.inference.predictor import Predictor

FEATURE_HEADER = "salary,credit,zip,owner,since"
ROWS_PER_BATCH = 256


@pytest.fixture
def loans_classifier(run_cli, loans):
    """Train on ``loans.csv``, write ``model.json``, and return the loaded estimator."""
    run_cli("train loans.csv -t approved -o model.json --holdout 0")
    return GPUBoostClassifier(device="numpy").load_model("model.json")


def read_output_table(file_name):
    if file_name.endswith(".parquet"):
        return pq.read_table(file_name)
    parse_options = pyarrow.csv.ParseOptions(delimiter="\t" if ".tsv" in file_name else ",")
    return pyarrow.csv.read_csv(file_name, parse_options=parse_options)


@pytest.mark.parametrize("output_name", ["output.csv", "output.tsv.gz", "output.parquet"])
def test_output_has_all_rows_in_input_order(
    run_cli, loans, loans_classifier, monkeypatch, output_name
):
    monkeypatch.setattr(base_source, "_MAX_ROWS_PER_BATCH", ROWS_PER_BATCH)
    input_table = pa.concat_tables([loans] * 4).append_column("id", pa.array(range(800)))
    pyarrow.csv.write_csv(input_table.select(input_table.column_names[::-1]), "input.csv")
    run_cli(f"predict model.json input.csv --keep id -o {output_name}")

    output_table = read_output_table(output_name)
    expected_probabilities = loans_classifier.predict_proba(input_table)[:, 1]
    assert output_table.column_names == ["id", "prediction", "probability_no", "probability_yes"]
    assert output_table["id"].cast("int64").to_pylist() == list(range(800))
    assert output_table["prediction"].to_pylist() == loans_classifier.predict(input_table).tolist()
    assert output_table["probability_yes"].to_pylist() == expected_probabilities.tolist()


def test_columns_are_read_with_model_types(run_cli, loans_classifier):
    lines = [f"30,None,{zip_code},TRUE,14 March 2021\n" for zip_code in ("007", "7", "8")]
    Path("input.csv").write_text("".join([FEATURE_HEADER + "\n", *lines]))
    result = run_cli("predict model.json input.csv")

    common_values = {"salary": 30, "credit": "None", "owner": True, "since": dt.date(2021, 3, 14)}
    records = [common_values | {"zip": zip_code} for zip_code in ("007", "7", None)]
    expected_probabilities = loans_classifier.predict_proba(records)[:, 1]
    assert result.get_float_column("probability_yes") == expected_probabilities.tolist()
    assert result.get_column("prediction")[:2] == ["yes", "no"]
    assert result.stderr.endswith("missing: zip (1)\n")


def test_model_without_feature_names_matches_columns_by_position(run_cli):
    X = np.array([[1, 0.1], [2, 0.2], [3, 0.3]] * 5, np.float32)
    regressor = GPUBoostRegressor(n_estimators=2, device="numpy", feature_types=["c", "q"])
    regressor.fit(X, X.sum(axis=1)).save_model("model.json")
    Path("input.csv").write_text("1,0.1\n2.0,0.2\n3,0.3\n")
    run_cli("predict model.json input.csv", expected_error="--no-header")
    result = run_cli("predict model.json input.csv --no-header")
    assert result.get_float_column("prediction") == regressor.predict(X[:3]).tolist()
    run_cli("evaluate model.json input.csv", expected_error="--target")


@pytest.mark.parametrize("first_row", ["1.5,nan", "NA,?", "inf,true", "1.5,", ",", "1,unknown"])
def test_data_row_is_not_read_as_header(run_cli, first_row):
    X = np.arange(20.0).reshape(10, 2)
    GPUBoostRegressor(n_estimators=1, device="numpy").fit(X, X[:, 0]).save_model("model.json")
    Path("input.csv").write_text(f"{first_row}\n1,\n0,\n")
    command_line = "predict model.json input.csv --na unknown"
    run_cli(command_line, expected_error="--no-header")
    assert len(run_cli(f"{command_line} --no-header").parse_rows()) == 3


def test_row_of_empty_fields_has_a_prediction(run_cli, loans_classifier):
    Path("input.csv").write_text(f"{FEATURE_HEADER}\n,,,,\n90,bad,7,true,\n")
    missing_row = dict.fromkeys(FEATURE_HEADER.split(","))
    probabilities = run_cli("predict model.json input.csv").get_float_column("probability_yes")
    assert len(probabilities) == 2
    assert probabilities[0] == loans_classifier.predict_proba([missing_row])[0, 1]
    result = run_cli("predict model.json input.csv --skip-empty-rows")
    assert result.get_float_column("probability_yes") == probabilities[1:]


@pytest.mark.parametrize(("small_value", "options"), [("900", "--decimal ,"), ("0,5", "")])
def test_decimal_separator_of_training_resolves_ambiguous_numbers(run_cli, small_value, options):
    Path("train.tsv").write_text("x\ty\n" + f"{small_value}\tlow\n1.200\thigh\n" * 20)
    run_cli(f"train train.tsv -t y -o model.json --holdout 0 {options}")
    for content, expected_class in [
        ("x\tz\n1.200\t1\n", "high"),
        ("x\n1.200\n", "high"),
        ("x\n1.25\n", "low"),
    ]:
        Path("input.txt").write_text(content)
        assert run_cli("predict model.json input.txt").get_column("prediction") == [expected_class]
    assert run_cli("predict model.json input.txt --decimal .").get_column("prediction") == ["low"]
    Path("input.txt").write_text("x,z\n1.200,1\n")
    run_cli("predict model.json input.txt", expected_error="pass --decimal")


def test_date_format_of_training_is_reused(run_cli):
    Path("train.csv").write_text("x,y\n" + "2024/05/01,January\n2024/01/05,May\n" * 20)
    run_cli("train train.csv -t y -o model.json --holdout 0 --date-format %Y/%d/%m")
    predictions = run_cli("predict model.json train.csv").get_column("prediction")
    assert predictions[:2] == ["January", "May"]
    Path("input.csv").write_text("x\n2024-05-01\n")
    assert run_cli("predict model.json input.csv").get_column("prediction") == ["May"]


def test_padded_and_empty_categories_match_exactly(run_cli):
    X = pa.table({"category": [" a", "b ", ""] * 5})
    regressor = GPUBoostRegressor(n_estimators=2, device="numpy").fit(X, [1, 5, 9] * 5)
    regressor.save_model("model.json")
    pq.write_table(X, "input.parquet")
    result = run_cli("predict model.json input.parquet")
    assert result.get_float_column("prediction") == regressor.predict(X).tolist()


def test_categories_match_after_unicode_and_whitespace_normalization(run_cli):
    rows = "Zo\u00eb,a\nNew York,b\nRome,c\n" * 20
    Path("train.csv").write_text("name,y\n" + rows, encoding="utf-8")
    run_cli("train train.csv -t y -o model.json")
    Path("input.csv").write_text("name\nZoe\u0308\nNew\u00a0York\n Rome \n", encoding="utf-8")
    result = run_cli("predict model.json input.csv")
    assert result.get_column("prediction") == ["a", "b", "c"]
    assert result.stderr == ""


def test_id_and_na_options_are_stored_in_model(run_cli):
    x_values = ["", 1, 2]
    lines = [f"{index:03},{x_values[index % 3]},{index % 3 + 0.5}\n" for index in range(30)]
    Path("train.csv").write_text("".join(["id,x,y\n", *lines]))
    run_cli("train train.csv -t y --id id --na 999 -o model.json")
    Path("input.csv").write_text("id,x\n001,\n002,999\n003,2\n")
    result = run_cli("predict model.json input.csv")
    assert result.get_column("id") == ["001", "002", "003"]
    empty_prediction, sentinel_prediction, value_prediction = result.get_float_column("prediction")
    assert empty_prediction == sentinel_prediction < value_prediction


def test_copied_values_are_verbatim_except_for_formula_escaping_in_csv(run_cli):
    Path("train.csv").write_text("x,y\n" + "1,=A1\n2,@b\n" * 20)
    run_cli("train train.csv -t y -o model.json")
    plain_ids = ["007", " 1e5 ", "-5", "-1,5", 'a "b",\nc', "NA", "12345678901234567890"]
    formula_ids = ["=1+1", "+a", "-2+3", "@x", "\t=1", " =1"]
    all_ids = plain_ids + formula_ids
    pyarrow.csv.write_csv(pa.table({"=id": all_ids, "x": [1] * len(all_ids)}), "input.csv")

    result = run_cli("predict model.json input.csv --keep =id")
    assert result.get_column("'=id") == plain_ids + [f"'{formula}" for formula in formula_ids]
    assert set(result.get_column("prediction")) == {"'=A1"}
    run_cli("predict model.json input.csv --keep-all -o output.parquet")
    assert pq.read_table("output.parquet")["=id"].to_pylist() == all_ids


def test_copied_parquet_columns_round_trip_through_csv(run_cli):
    days = np.arange(20)
    table = pa.table(
        {
            "duration": [dt.timedelta(days=int(day) - 5, hours=3) for day in days],
            "timestamp": pa.array(days * 86400, pa.timestamp("s", "+01:00")),
            "tags": [[1, 2]] * 20,
            "y": days / 2,
        }
    )
    pq.write_table(table, "data.parquet")
    run_cli("train data.parquet -t y --drop tags -o model.json")
    parquet_result = run_cli("predict model.json data.parquet --keep duration,timestamp,tags")
    assert parquet_result.get_column("tags")[0] == "[1, 2]"
    assert parquet_result.get_column("timestamp")[0] == "1970-01-01 01:00:00.000+0100"

    Path("data.csv").write_text(parquet_result.stdout)
    csv_predictions = run_cli("predict model.json data.csv").get_float_column("prediction")
    assert csv_predictions == parquet_result.get_float_column("prediction")


def test_input_without_rows_produces_only_header(run_cli, loans_classifier):
    Path("input.csv.gz").write_bytes(gzip.compress(FEATURE_HEADER.encode()))
    stdout = run_cli("predict model.json input.csv.gz").stdout
    assert stdout == "prediction,probability_no,probability_yes\n"


@pytest.mark.parametrize(
    ("content", "options", "expected_error"),
    [
        ("salary,credit\n1,bad\n", "", "no column 'zip', 'owner', 'since'"),
        (f"{FEATURE_HEADER}\nlots,bad,7,true,\n", "", "'salary' has 'lots' in row 1"),
        (f"{FEATURE_HEADER}\n1,bad,7,true,01/02/2024\n", "", "--date-format %d/%m/%Y"),
        (f"{FEATURE_HEADER},prediction\n", "--keep-all", "Cannot keep 'prediction'"),
        (FEATURE_HEADER.upper(), "", "case-sensitive: the file has 'SALARY'"),
        (FEATURE_HEADER, "-o model.json", "also an input"),
        (FEATURE_HEADER, "-o output.xlsx", "must end in"),
    ],
)
def test_invalid_input_is_rejected_before_any_output(
    run_cli, loans_classifier, content, options, expected_error
):
    Path("input.csv").write_text(content)
    result = run_cli(f"predict model.json input.csv {options}", expected_error=expected_error)
    assert result.stdout == ""


@pytest.mark.parametrize(
    ("output_name", "signal_number"),
    [
        ("output.csv", signal.SIGINT),
        ("output.parquet", signal.SIGTERM),
        ("output.csv", None),
        ("output.parquet", None),
    ],
)
def test_signal_or_error_preserves_existing_output_file(
    run_cli, loans, loans_classifier, monkeypatch, capsys, output_name, signal_number
):
    monkeypatch.setattr(base_source, "_MAX_ROWS_PER_BATCH", ROWS_PER_BATCH)
    pyarrow.csv.write_csv(pa.concat_tables([loans] * 2), "loans.csv")
    Path(output_name).write_text("previous content")
    original_predict_outputs = Predictor.predict_outputs
    processed_row_counts = []

    def fail_on_second_batch(self, table, *args):
        # The command first predicts zero rows to determine the output schema.
        if table.num_rows in (0, ROWS_PER_BATCH):
            processed_row_counts.append(table.num_rows)
            return original_predict_outputs(self, table, *args)
        if signal_number is not None:
            signal.raise_signal(signal_number)
        raise MemoryError("out of memory")

    monkeypatch.setattr(Predictor, "predict_outputs", fail_on_second_batch)
    command_line = f"predict model.json loans.csv -o {output_name}"
    if signal_number is None:
        run_cli(command_line, expected_error="out of memory")
    else:
        with pytest.raises(SystemExit, match=str(128 + signal_number)):
            run_cli(command_line)
        assert not capsys.readouterr().err.strip()
    assert ROWS_PER_BATCH in processed_row_counts
    assert Path(output_name).read_text() == "previous content"
    assert {path.name for path in Path().iterdir()} == {"loans.csv", "model.json", output_name}
