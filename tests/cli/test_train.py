"""Tests of ``gpuboost train`` and ``gpuboost evaluate``."""

import json
import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import log_loss, roc_auc_score

from gpuboost.booster import Booster
from gpuboost.estimators.classifier import GPUBoostClassifier
from gpuboost.estimators.ranker import GPUBoostRanker
from gpuboost.estimators.regressor import GPUBoostRegressor

TRAIN_COMMAND = "train loans.csv --target approved --output model.json"


def load_model_bytes():
    """Return ``model.json`` serialized without the attributes that the command line adds."""
    booster = Booster(model_file="model.json")
    booster.set_attr(target=None, weight=None, query=None, ids=None)
    return booster.save_raw()


def fit_model_bytes(estimator_class, X, y, fit_kwargs=None, **params):
    """Return the serialized model of an estimator fitted with the defaults of ``run_cli``."""
    estimator = estimator_class(n_estimators=3, device="numpy", **params)
    estimator.fit(X, np.asarray(y), **(fit_kwargs or {}))
    return estimator.get_booster().save_raw()


def parse_scores(stdout, metric_name):
    """Return the model's score and the baseline's score from the printed table."""
    match = re.search(rf"  {metric_name} +(\S+) +(\S+)", stdout)
    return [float(score) for score in match.groups()]


def test_saved_model_equals_estimator_fitted_on_all_rows(run_cli, loans):
    options = "--max-depth 4 --eta=0.5 --monotone_constraints '{\"salary\": 1}'"
    stdout = run_cli(f"{TRAIN_COMMAND} {options}").stdout
    X = loans.drop_columns("approved")
    params = {"max_depth": 4, "learning_rate": 0.5, "monotone_constraints": {"salary": 1}}
    assert load_model_bytes() == fit_model_bytes(GPUBoostClassifier, X, loans["approved"], **params)
    assert "classification of approved into no, yes" in stdout
    assert "on 40 rows held out" in stdout
    assert "device: numpy" in stdout
    assert parse_scores(stdout, "auc") == [1, 0.5]
    top_features = re.findall(r"  (\w+) +\S+%", stdout)
    assert set(top_features) == {"salary", "zip"}


def test_parquet_and_csv_produce_identical_model_file(run_cli, loans):
    run_cli(TRAIN_COMMAND)
    pq.write_table(loans, "loans.parquet")
    run_cli("train loans.parquet -t approved -o parquet_model.json")
    assert Path("parquet_model.json").read_bytes() == Path("model.json").read_bytes()


def test_no_refit_saves_evaluated_model(run_cli, loans):
    stdout = run_cli(f"{TRAIN_COMMAND} --no-refit").stdout
    assert re.findall("training: on (.*)", stdout) == ["160 rows"]
    evaluated_model_bytes = load_model_bytes()
    assert "scores" not in run_cli(f"{TRAIN_COMMAND} --holdout 0").stdout
    assert load_model_bytes() != evaluated_model_bytes


def test_n_estimators_is_unset_by_default(run_cli, loans, monkeypatch):
    recorded_n_estimators = []
    original_fit = GPUBoostClassifier.fit

    def record_and_fit(self, *args, **kwargs):
        recorded_n_estimators.append(self.n_estimators)
        return original_fit(self.set_params(n_estimators=1), *args, **kwargs)

    monkeypatch.setattr(GPUBoostClassifier, "fit", record_and_fit)
    run_cli(TRAIN_COMMAND, add_n_estimators=False)
    assert recorded_n_estimators == [None]


def test_tuned_parameters_are_printed(run_cli, loans):
    stdout = run_cli(f"{TRAIN_COMMAND} --holdout 0 --n-estimators null --device cpu").stdout
    n_rounds = Booster(model_file="model.json").num_boosted_rounds()
    assert f"n_estimators={n_rounds}," in stdout


def test_column_options_set_roles_and_types(run_cli, loans):
    weights = np.arange(200) % 3
    # The name of the weight column contains SQL metacharacters.
    pyarrow.csv.write_csv(loans.append_column('w"; --', pa.array(weights)), "loans.csv")
    run_cli(
        "train loans.csv -t salary -o model.json --drop since,owner --id approved --numeric zip "
        "--ordered credit=bad,None,good --weight 'w\"; --'"
    )
    levels = ["bad", "None", "good"]
    codes = [levels.index(rating) for rating in loans["credit"].to_pylist()]
    credit = pa.DictionaryArray.from_arrays(codes, pa.array(levels), ordered=True)
    X = pa.table({"credit": credit, "zip": loans["zip"].cast("double")})
    expected_bytes = fit_model_bytes(
        GPUBoostRegressor, X, loans["salary"], fit_kwargs={"sample_weight": weights}
    )
    assert load_model_bytes() == expected_bytes


def test_query_option_trains_and_evaluates_ranker(run_cli):
    x = np.random.default_rng(0).random(200)
    query_ids = np.arange(200) % 20
    y = (4 * x).astype(int)
    pyarrow.csv.write_csv(pa.table({"x": x, "query": query_ids, "y": y}), "ranking.csv")
    train_command = "train ranking.csv -t y --query query"

    stdout = run_cli(f"{train_command} -o model.json").stdout
    model_score, baseline_score = parse_scores(stdout, "ndcg@32")
    assert model_score > 0.97 > baseline_score
    expected_bytes = fit_model_bytes(
        GPUBoostRanker, pa.table({"x": x}), y, fit_kwargs={"qid": query_ids}
    )
    assert load_model_bytes() == expected_bytes

    scores = json.loads(run_cli("evaluate model.json ranking.csv --json").stdout)
    assert scores["model"]["ndcg@32"] > 0.97
    stdout = run_cli(f"{train_command} --eval ranking.csv --early-stopping-rounds 2").stdout
    assert "also chose" in stdout


@pytest.mark.parametrize(
    ("labels", "options", "expected_objective"),
    [
        ("0 1", "--class-weight '{\"1\": 2}'", "binary:logistic"),
        ("true false", "", "binary:logistic"),
        ("1 2 3", "", "multi:softprob"),
        ("1 2 3", "--task regression", "reg:squarederror"),
        ("1 2 3", "--objective count:poisson", "count:poisson"),
        ("1 2 3", "--objective survival:cox", "survival:cox"),
        ("1 2 3", "--objective survival:aft", "survival:aft"),
        ("1 2 3", "--objective reg:quantileerror --quantile-alpha .1,.9", "reg:quantileerror"),
        ("0.5 1.5 2.5", "", "reg:squarederror"),
    ],
)
def test_labels_and_options_determine_objective(run_cli, labels, options, expected_objective):
    lines = [f"{x},{y}\n" for x, y in enumerate(labels.split())] * 20
    Path("train.csv").write_text("".join(["x,y\n", *lines]))
    run_cli(f"train train.csv -t y -o model.json {options}")
    assert Booster(model_file="model.json").model.params.objective == expected_objective
    scores = json.loads(run_cli("evaluate model.json train.csv --json").stdout)
    default_metric = next(iter(scores["model"]))
    assert scores["model"][default_metric] < scores["constant"][default_metric]


def test_scores_match_scikit_learn(run_cli, loans):
    train_stdout = run_cli(f"{TRAIN_COMMAND} --eval loans.csv --max-depth 1").stdout
    scores = json.loads(run_cli("evaluate model.json loans.csv --json --metric aucpr").stdout)
    y = np.asarray(loans["approved"]) == "yes"
    classifier = GPUBoostClassifier(device="numpy").load_model("model.json")
    probabilities_by_predictor = {
        "model": classifier.predict_proba(loans)[:, 1],
        "constant": np.full(len(y), y.mean()),
    }
    for predictor, probabilities in probabilities_by_predictor.items():
        assert scores[predictor]["logloss"] == pytest.approx(log_loss(y, probabilities), rel=1e-5)
        assert scores[predictor]["auc"] == pytest.approx(roc_auc_score(y, probabilities))
        assert scores[predictor]["accuracy"] == pytest.approx(np.mean((probabilities > 0.5) == y))
    assert "aucpr" in scores["model"]
    printed_log_loss, _ = parse_scores(train_stdout, "logloss")
    assert printed_log_loss == pytest.approx(scores["model"]["logloss"], rel=1e-4)


def test_unlabeled_rows_and_excluded_columns_are_reported(run_cli):
    labels = [index / 2 for index in range(120)]
    labels[4] = ""
    lines = [f"{index},key{index},{index % 7},{label}\n" for index, label in enumerate(labels)]
    Path("train.csv").write_text("".join([",key,x,y\n", *lines]))
    run_cli(
        "train train.csv -t y", expected_error="missing in 1 row, first in row 5: --drop-unlabelled"
    )
    result = run_cli("train train.csv -t y --drop-unlabelled")
    assert "119 rows, 1 feature\n" in result.stdout
    assert re.findall(r"gpuboost: excluded (\w+)", result.stderr) == ["column1", "key"]


@pytest.mark.parametrize(
    ("options", "expected_error"),
    [
        ("--max-dept 3", "Did you mean 'max_depth'?"),
        ("--holdot 0.3", "Did you mean 'holdout'?"),
        ("--max-depth", "requires a value"),
        ("--max-depth -1", "max_depth must be from 0"),
        ("--eta 0.1 --learning-rate 0.2", "specified twice"),
        ("--class-weight {a:1}", "not valid JSON"),
        ("--target aproved", "Did you mean 'approved'?"),
        ("--drop salry", "Did you mean 'salary'?"),
        ("--task regression --numeric zip", "must contain numbers"),
        ("--task ranking", "--query"),
        ("--eval loans.csv --holdout 0.3", "cannot be combined with --eval"),
        ("--task other", "--task"),
        ("--ordered credit=low,high --numeric zip", "not one of its --ordered levels"),
        ("--output ./loans.csv", "is also an input"),
        ("--output missing_directory/model.json", "cannot be written"),
        ("--output .", "not a regular file"),
        ("other.csv", "exactly one training file"),
    ],
)
def test_invalid_options_are_rejected_before_training(run_cli, loans, options, expected_error):
    result = run_cli(f"{TRAIN_COMMAND} {options}", expected_error=expected_error)
    assert "training" not in result.stdout
    assert [path.name for path in Path().iterdir()] == ["loans.csv"]
