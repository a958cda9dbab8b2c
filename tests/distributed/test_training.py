"""Training on a Dask cluster gives the single-device model for every partitioning of the rows."""

import io
import re
import sys
import threading
import time
from pathlib import Path

import dask.array
import dask.dataframe
import distributed
import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.metrics import r2_score

from gpuboost import DMatrix, GPUBoostClassifier, GPUBoostRanker, GPUBoostRegressor, train
from gpuboost import distributed as gpuboost_dask
from gpuboost.backends.numpy import HostBackendMixin
from gpuboost.callback import TrainingCallback
from gpuboost.collective.dask_transport import get_receive_queues_by_fit
from gpuboost.data import quantile_sketch
from gpuboost.distributed import DaskDMatrix
from gpuboost.engine import progress
from gpuboost.metrics import auc
from tests.datasets import get_saved_model_bytes, make_linear_data
from tests.distributed.conftest import create_local_cluster
from tests.distributed.partitioning import distribute_rows
from tests.objectives.cases import OBJECTIVE_CASES, make_dmatrix_kwargs

SPLIT_INDICES = [3, 3, 90, 91, 400]  # one partition is empty, and some workers get few rows
TIMEOUT_SECONDS = 30


@pytest.fixture(autouse=True)
def _reduce_sample_sizes(monkeypatch):
    monkeypatch.setattr(quantile_sketch, "_MIN_SAMPLE_ROWS", 300)
    monkeypatch.setattr(quantile_sketch, "_MIN_SAMPLE_ROWS_PER_BIN", 1)
    monkeypatch.setattr(auc, "MAX_EXACT_AUC_ROWS", 500)


def test_partitions_are_assigned_to_workers_that_hold_them():
    X, y = make_linear_data()
    with (
        dask.config.set({"distributed.scheduler.work-stealing": False}),  # it replicates partitions
        create_local_cluster(3, processes=False) as cluster,
        distributed.Client(cluster) as client,
    ):
        addresses = sorted(client.nthreads())
        expected_addresses = [addresses[index] for index in (2, 0, 0, 2, 0, 2, 2, 0, 0, 0, 2, 0)]
        graph = {
            ("rows", index, 0): client.scatter(partition, workers=expected_addresses[index])
            for index, partition in enumerate(np.split(X, 12))
        }
        X_dask = dask.array.Array(graph, "rows", ((25,) * 12, (3,)), X.dtype)
        dtrain = DaskDMatrix(client, X_dask, y)
        assert dtrain.assign_workers(None) == expected_addresses
        assert train({}, dtrain, 2).save_raw() == train({}, DMatrix(X, y), 2).save_raw()


def make_per_row_fields(case_name, seed, is_weighted):
    """Return ``DMatrix`` keywords in which group sizes and group weights are expanded per row."""
    fields = make_dmatrix_kwargs(case_name, seed, is_weighted)
    if "group" in fields:
        group_sizes = fields.pop("group")
        unsorted_query_ids = np.arange(len(group_sizes)) * 7 % len(group_sizes)
        fields["qid"] = np.repeat(unsorted_query_ids, group_sizes)
        if is_weighted:
            fields["weight"] = np.repeat(fields["weight"], group_sizes)
    return fields


def create_dask_dmatrix(client, fields, split_indices, n_workers):
    collections = {
        name: distribute_rows(client, values, split_indices, n_workers)
        for name, values in fields.items()
    }
    return DaskDMatrix(client, **collections)


def assert_cluster_training_matches_numpy(client, case_name, device_params, n_workers):
    _, metrics, params = OBJECTIVE_CASES[case_name]
    params = params | {"eval_metric": metrics, "max_depth": 3, "subsample": 0.8, "max_bin": 32}
    is_weighted = len(case_name) % 2 == 1  # an arbitrary half of the cases
    train_fields = make_per_row_fields(case_name, 0, is_weighted)
    test_fields = make_per_row_fields(case_name, 1, is_weighted)

    dtrain = DMatrix(**train_fields)
    evals = [(dtrain, "train"), (DMatrix(**test_fields), "test")]
    expected_history = {}
    expected = train(params | {"device": "numpy"}, dtrain, 3, evals, evals_result=expected_history)

    dtrain = create_dask_dmatrix(client, train_fields, SPLIT_INDICES, n_workers)
    # With two partitions, one of three workers has no evaluation rows.
    dtest = create_dask_dmatrix(client, test_fields, [650], n_workers)
    evals = [(dtrain, "train"), (dtest, "test")]
    result = gpuboost_dask.train(client, params | device_params, dtrain, 3, evals)
    assert result["booster"].save_raw() == expected.save_raw()
    assert result["history"] == expected_history


@pytest.mark.parametrize("case_name", [name for name in OBJECTIVE_CASES if name != "cox"])
def test_objective_and_metrics_match_local_training(client, case_name, set_worker_count):
    assert_cluster_training_matches_numpy(client, case_name, {"device": "numpy"}, 3)


@pytest.mark.parametrize(
    ("case_name", "n_workers"), [("logistic", 1), ("softprob", 2), ("ndcg mean", 3)]
)
def test_backend_matches_local_training(client, on_device, case_name, n_workers, set_worker_count):
    set_worker_count(n_workers)
    assert_cluster_training_matches_numpy(client, case_name, on_device, n_workers)


def make_mixed_type_data():
    """Return a frame with numeric, text and date columns, class labels and regression labels."""
    X, y = make_linear_data(900, noise=1)
    row_indices = np.arange(900)
    frame = pd.DataFrame(X, columns=list("abc"))
    # Each partition contains different categories.
    frame["shop"] = [None] * 95 + [f"s{row_index // 70}" for row_index in range(805)]
    frame["day"] = pd.date_range("2020", periods=900)
    y += (row_indices // 70 % 2) * 2
    class_labels = np.where(y > 1, "high", "low")
    class_labels[row_indices > 880] = "rare"
    return frame, class_labels, y


def test_classifier_with_text_class_weights_and_early_stopping(client, on_device, set_worker_count):
    frame, class_labels, _ = make_mixed_type_data()
    weights = np.ones(900)
    weights[::11] = 0
    weights[:90] = 0
    model = GPUBoostClassifier(
        n_estimators=12,
        learning_rate=1,
        early_stopping_rounds=1,
        class_weight="balanced",
        subsample=0.7,
        colsample_bytree=0.8,
        max_depth=2,
    )
    expected = clone(model).set_params(device="numpy").fit(frame, class_labels, weights)
    X = distribute_rows(client, frame, SPLIT_INDICES, 3)
    y = dask.dataframe.from_pandas(pd.Series(class_labels), 2)
    model.set_params(**on_device).fit(X, y, weights)
    assert get_saved_model_bytes(model) == get_saved_model_bytes(expected)
    assert model.evals_result() == expected.evals_result()
    assert model.best_iteration < 11


def test_tuning_and_continued_lossguide_training(client, monkeypatch, set_worker_count):
    set_worker_count(2)
    monkeypatch.setattr("gpuboost.tuning.search.MAX_TRIAL_ROUNDS", 4)
    monkeypatch.setattr("gpuboost.tuning.search._MAX_FINAL_ROUNDS_RANGE", (5, 5))
    monkeypatch.setattr("gpuboost.tuning.candidates._FOLD_COUNT_BY_SIZE", [(1000, 2)])
    frame, _, y = make_mixed_type_data()

    def tune_and_continue(X):
        tuned_model = GPUBoostRegressor().fit(X, y, eval_set=[(X, y)])
        continued_model = GPUBoostRegressor(n_estimators=2, max_leaves=5, grow_policy="lossguide")
        continued_model.fit(X, y, base_margin=y / 2, xgb_model=tuned_model)
        return tuned_model.best_params_, get_saved_model_bytes(continued_model)

    expected = tune_and_continue(frame)
    assert tune_and_continue(distribute_rows(client, frame, SPLIT_INDICES, 2)) == expected


def test_ranker_with_queries_that_span_partitions(client, set_worker_count):
    frame, _, y = make_mixed_type_data()
    frame["qid"] = np.random.default_rng(0).choice(list("abcdefghijklmnop"), 900)
    relevance = np.digitize(y, [0, 2])
    model = GPUBoostRanker(n_estimators=5, early_stopping_rounds=2, lambdarank_pair_method="mean")
    expected = clone(model).fit(frame, relevance)
    X = distribute_rows(client, frame, SPLIT_INDICES, 3)
    assert get_saved_model_bytes(model.fit(X, relevance)) == get_saved_model_bytes(expected)
    np.testing.assert_array_equal(model.predict(X).compute(), expected.predict(frame))


def test_predictions_and_explanations_are_lazy(client):
    frame, class_labels, _ = make_mixed_type_data()
    model = GPUBoostClassifier(n_estimators=3).fit(frame, class_labels)
    X = distribute_rows(client, frame, SPLIT_INDICES, 2)
    base_margins = np.arange(2700.0).reshape(900, 3)
    for method, options in [
        (model.predict, {}),
        (model.apply, {}),
        (model.predict_proba, {"base_margin": base_margins}),
    ]:
        lazy_result = method(X, **options)
        assert isinstance(lazy_result, dask.array.Array)
        np.testing.assert_array_equal(lazy_result.compute(), method(frame, **options))

    lazy_explanation = model.explain(X)
    expected = model.explain(frame)
    assert dask.is_dask_collection(lazy_explanation)
    np.testing.assert_array_equal(lazy_explanation.values.compute(), expected.values)
    assert lazy_explanation.persist().compute().reasons() == expected.reasons()
    contributions = gpuboost_dask.predict(
        client, model.get_booster(), DaskDMatrix(client, X), pred_contribs=True
    )
    np.testing.assert_array_equal(contributions.compute()[..., -1], expected.base_values)
    with pytest.raises(ValueError, match="shop"):
        model.predict(X.drop(columns="shop"))


def test_prediction_on_array_chunked_by_column(client):
    X, y = make_linear_data()
    booster = train({}, DMatrix(X, y), 2)
    predictions = booster.inplace_predict(dask.array.from_array(X, (70, 2)))
    assert predictions.shape == (300,)
    np.testing.assert_array_equal(predictions.compute(), booster.predict(X))


def test_invalid_input_raises_original_error_and_closes_queues(client, set_worker_count):
    X_local, y = make_linear_data(700)
    X = distribute_rows(client, X_local, SPLIT_INDICES, 3)
    for model, labels, message in [
        (GPUBoostRegressor(), np.where(np.arange(700) == 500, np.nan, y), "must not contain NaN"),
        (GPUBoostRegressor(objective="survival:cox"), y, "survival:cox"),
        (GPUBoostRegressor(), y[1:], "699 rows, but X has 700"),
        (GPUBoostClassifier(), np.ones(700), "only one class"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.fit(X, labels)
    open_fit_ids = client.run(lambda dask_worker: list(get_receive_queues_by_fit(dask_worker)))
    assert not any(open_fit_ids.values())


def test_score_with_known_categories_matches_local_training(client, set_worker_count):
    frame, _, y = make_mixed_type_data()
    dask_frame = dask.dataframe.from_pandas(frame.assign(y=y), 3).categorize(["shop"])
    X = dask_frame[["a", "b", "shop"]]
    model = GPUBoostRegressor(n_estimators=2)
    expected = model.fit(frame[X.columns], y).score(frame, y)
    assert model.fit(X, dask_frame.y).score(X, dask_frame.y) == expected


def test_verbose_output_is_printed_once_per_round(client, capsys, set_worker_count):
    frame, _, y = make_mixed_type_data()
    X = distribute_rows(client, frame, SPLIT_INDICES, 3)
    GPUBoostRegressor(n_estimators=2).fit(X, y, eval_set=[(X, y)], verbose=True)
    output = ""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while "[1]" not in output and time.monotonic() < deadline:
        time.sleep(0.01)
        output += capsys.readouterr().out
    assert [line[:3] for line in output.splitlines()] == ["[0]", "[1]"]


@pytest.mark.parametrize("growth_params", [{}, {"max_leaves": 20, "grow_policy": "lossguide"}])
@pytest.mark.parametrize("histogram_budget", [9000, 1 << 20])
@pytest.mark.parametrize("max_packed_rows", [500, 1000])
def test_locally_smaller_child_may_differ_between_workers(
    client, histogram_budget, growth_params, max_packed_rows, monkeypatch, set_worker_count
):
    monkeypatch.setattr("gpuboost.backends.numba.histograms._MAX_PACKED_ROWS", max_packed_rows)
    monkeypatch.setattr(HostBackendMixin, "get_histogram_budget", lambda self: histogram_budget)
    X, y = make_linear_data(900, noise=1)
    order = np.argsort(X[:, 0] + X[:, 1])
    X = X[order]
    y = y[order]
    model = GPUBoostRegressor(n_estimators=2, max_bin=32, device="cpu", **growth_params)
    expected = get_saved_model_bytes(model.fit(X, y))
    model.fit(distribute_rows(client, X, [250, 700], 3), y)
    assert get_saved_model_bytes(model) == expected


@pytest.mark.parametrize("protocol", ["inproc://", "ws://"])
def test_multi_frame_messages_over_other_protocols(protocol, monkeypatch):
    monkeypatch.setattr("gpuboost.collective.dask_transport._MAX_FRAME_BYTES", 5001)
    X, y = make_linear_data(900, noise=1)
    model = GPUBoostRegressor(n_estimators=3, subsample=0.8, device="cpu")
    expected = get_saved_model_bytes(model.fit(X, y))
    with (
        create_local_cluster(3, processes=False, protocol=protocol) as cluster,
        distributed.Client(cluster) as client,
    ):
        model.fit(distribute_rows(client, X, [250, 700], 3), y)
    assert get_saved_model_bytes(model) == expected


def test_documentation_example_matches_local_training(client, tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/large-data.md").read_text()
    example = re.search(r"```py\n(.*?)```", page, re.DOTALL)[1]
    X, y = make_linear_data(noise=3)
    loans = pd.DataFrame(X, columns=list("abc"))
    loans.assign(y=y).to_parquet(tmp_path / "loans.parquet")
    monkeypatch.chdir(tmp_path)
    namespace = {}
    exec(example.replace("= Client()", "= Client.current()"), namespace)
    model = namespace["model"]
    assert get_saved_model_bytes(model) == get_saved_model_bytes(clone(model).fit(loans, y))


def test_progress_bar_is_updated_only_on_client_thread(client, monkeypatch, set_worker_count):
    class WaitForProgressBar(TrainingCallback):
        def after_training(self, model):
            deadline = time.monotonic() + TIMEOUT_SECONDS
            while "4/4" not in sys.stderr.getvalue() and time.monotonic() < deadline:
                time.sleep(0.01)
            return model

    thread_ids = set()
    update_progress = progress.ProgressBar.update_progress

    def record_thread_and_update(*arguments):
        thread_ids.add(threading.get_ident())
        update_progress(*arguments)

    monkeypatch.setattr(progress.ProgressBar, "update_progress", record_thread_and_update)
    monkeypatch.setattr("gpuboost.engine.config.is_interactive_stderr", lambda: True)
    monkeypatch.setattr(progress, "_DISPLAY_DELAY_SECONDS", 0)
    monkeypatch.setattr(sys, "stderr", io.StringIO())
    X_local, y = make_linear_data(700)
    X = distribute_rows(client, X_local, SPLIT_INDICES, 3)
    model = GPUBoostRegressor(n_estimators=4, device="numpy")
    model.fit(X, y, verbose=False)
    assert not thread_ids
    model.set_params(callbacks=[WaitForProgressBar()]).fit(X, y, eval_set=[(X, y)])
    assert re.search("4/4.*validation_0-rmse", sys.stderr.getvalue())
    assert thread_ids == {threading.get_ident()}


@pytest.mark.parametrize("device", ["numpy", "cpu"])
def test_fine_gradient_scale_matches_one_worker(client, device):
    X, y = make_linear_data(900, noise=1)
    X[:, 0] = X[:, 0] > 0
    y = np.where(X[:, 0], np.random.default_rng(0).normal(size=len(X)) * 1e7, y)
    weights = np.where(X[:, 0], 4.0, 1.0)
    model = GPUBoostRegressor(n_estimators=8, max_depth=3, learning_rate=1, device=device)
    expected = get_saved_model_bytes(model.fit(X, y, weights))
    model.fit(distribute_rows(client, X, [250, 700], 3), y, weights)
    assert get_saved_model_bytes(model) == expected


@pytest.mark.parametrize("is_ranking", [False, True])
def test_custom_metric_is_computed_on_all_rows(client, set_worker_count, is_ranking):
    X, y = make_linear_data()
    row_indices = np.arange(len(y))
    if is_ranking:
        estimator = GPUBoostRanker()
        arrays = {"X": X, "y": row_indices % 3, "qid": row_indices // 10}
        eval_argument_names = {"eval_qid": "qid"}
    else:
        estimator = GPUBoostRegressor()
        weights = np.where(row_indices < 90, 3.0, 1.0)
        arrays = {"X": X, "y": y + row_indices / 10, "sample_weight": weights}
        eval_argument_names = {"sample_weight_eval_set": "sample_weight"}
    estimator.set_params(
        n_estimators=3, early_stopping_rounds=3, eval_metric=r2_score, device="numpy"
    )

    def compute_scores(arrays):
        eval_arguments = {name: [arrays[key]] for name, key in eval_argument_names.items()}
        estimator.fit(**arrays, eval_set=[(arrays["X"], arrays["y"])], **eval_arguments)
        return estimator.evals_result()["validation_0"]["r2_score"]

    dask_arrays = {
        name: distribute_rows(client, array, SPLIT_INDICES, 3) for name, array in arrays.items()
    }
    np.testing.assert_allclose(compute_scores(dask_arrays), compute_scores(arrays), rtol=1e-12)
