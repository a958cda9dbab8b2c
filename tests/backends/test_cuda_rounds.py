"""Replayed CUDA rounds: the host's work per round is bounded, and the results are unchanged.

The device may run several rounds before the callbacks see their metrics.
"""

import gc
import math

import numpy as np
import pytest
import scipy.sparse

from bench.gpu_counts import count_operations_per_round
from gpuboost import Booster, DMatrix, GPUBoostClassifier, GPUBoostRegressor, cv, train
from gpuboost.backends.cuda import CudaBackend, graphs
from gpuboost.backends.numpy import NumpyBackend
from gpuboost.callback import (
    EarlyStopping,
    LearningRateScheduler,
    TrainingCallback,
    TrainingCheckPoint,
)
from gpuboost.codegen.structs import LOSS_PARAMS, N_BUCKETS
from tests.datasets import assert_same_as_numpy, get_saved_model_bytes, make_linear_data
from tests.emulator import fake_cupy, streams
from tests.objectives.cases import OBJECTIVE_CASES, make_case_dmatrix

X, Y = make_linear_data(120, 5, noise=1.0)
CLASS_LABELS = np.digitize(Y, np.linspace(-2, 2, 6))
LOSSGUIDE_PARAMS = {"grow_policy": "lossguide", "max_depth": 0}


def assert_rounds_are_replayed(backend, fit):
    """Check the host's operations per additional round of ``fit(n_rounds)``."""
    counts = count_operations_per_round(backend, fit, "tests.emulator")
    assert 1 <= counts["launches"] <= 2
    assert counts["synchronizations"] <= 1 / 8
    assert 0 < counts["python calls"] <= 100
    assert counts["uploaded bytes"] == 0


def select_metrics(case_name):
    """Return the case's metrics, or only the first if an earlier case already covers them."""
    label_kind, metrics, _ = OBJECTIVE_CASES[case_name]
    equivalent_cases = [
        name
        for name, (other_label_kind, other_metrics, _) in OBJECTIVE_CASES.items()
        if other_label_kind == label_kind and other_metrics == metrics
    ]
    return metrics if case_name == equivalent_cases[0] else metrics[:1]


@pytest.mark.parametrize("case_name", OBJECTIVE_CASES)
def test_rounds_are_replayed_with_every_objective_and_metric(cuda_backend, case_name):
    _, _, objective_params = OBJECTIVE_CASES[case_name]
    data = make_case_dmatrix(case_name).slice(np.arange(100))
    params = objective_params | {"max_depth": 1, "max_bin": 8, "device": "cuda"}
    params["eval_metric"] = select_metrics(case_name)
    assert_rounds_are_replayed(
        cuda_backend, lambda n_rounds: train(params, data, n_rounds, [(data, "train")])
    )


@pytest.mark.parametrize(
    "params",
    [
        {"subsample": 0.5, "colsample_bytree": 0.5},
        {"colsample_bylevel": 0.7, "colsample_bynode": 0.7, "interaction_constraints": [[0, 1]]},
        {"monotone_constraints": [1], "num_parallel_tree": 2},
        {"max_depth": 14},
        {"max_leaves": 3},
        {**LOSSGUIDE_PARAMS, "max_leaves": 255},
        {"early_stopping_rounds": 2, "eval_metric": "logloss"},
        {"callbacks": [LearningRateScheduler([0.3, 0.2, 0.1] * 9)]},
    ],
    ids=lambda params: "-".join(params),
)
def test_rounds_are_replayed_with_every_option(cuda_backend, params):
    def fit(n_rounds):
        model = GPUBoostClassifier(max_depth=2, max_bin=8, eval_metric="auc", device="cuda")
        model.set_params(n_estimators=n_rounds, **params)
        model.fit(X, Y > 0, eval_set=[(X[:50], Y[:50] > 0)])
        (metric_history,) = model.evals_result()["validation_0"].values()
        assert len(metric_history) == n_rounds

    assert_rounds_are_replayed(cuda_backend, fit)


@pytest.mark.parametrize("convert_matrix", [np.asarray, scipy.sparse.csr_array])
def test_multiclass_rounds_with_feature_sampling_are_replayed(cuda_backend, convert_matrix):
    def fit(n_rounds):
        params = {"max_depth": 2, "max_bin": 8, "colsample_bytree": 0.5, "device": "cuda"}
        GPUBoostClassifier(n_estimators=n_rounds, **params).fit(convert_matrix(X), CLASS_LABELS)

    assert_rounds_are_replayed(cuda_backend, fit)


def test_downloading_trees_and_metrics_stays_within_synchronization_limit(
    cuda_backend, monkeypatch
):
    monkeypatch.setattr("gpuboost.backends.cuda._TREE_BUFFER_BYTES", 0)  # as for large trees
    data = DMatrix(X, Y)

    def count_synchronizations(n_rounds):
        count_before = cuda_backend.operation_counts["synchronizations"]
        params = {"max_depth": 1, "max_bin": 8, "learning_rate": 0.01, "device": "cuda"}
        booster = train(params, data, n_rounds, [(data, "train")], early_stopping_rounds=1)
        assert booster.num_boosted_rounds() == n_rounds
        return cuda_backend.operation_counts["synchronizations"] - count_before

    count_synchronizations(1)  # caches the binned matrix
    assert 0 < count_synchronizations(108) - count_synchronizations(12) <= 96 / 8


def test_unbounded_depth_needs_few_synchronizations_per_tree(cuda_backend):
    def fit(n_rounds):
        GPUBoostRegressor(n_estimators=n_rounds, max_depth=0, max_bin=4, device="cuda").fit(X, Y)

    counts = count_operations_per_round(cuda_backend, fit, "tests.emulator")
    assert counts["synchronizations"] <= 3
    assert counts["launches"] <= 10


@pytest.mark.parametrize("stopping_rounds", [1, 5, 14])
def test_early_stopping_with_deferred_callbacks_matches_numpy(cuda_backend, stopping_rounds):
    def fit(device):
        model = GPUBoostRegressor(n_estimators=60, max_depth=3, max_bin=16, device=device)
        model.set_params(learning_rate=0.8, early_stopping_rounds=stopping_rounds)
        model.fit(X[:60], Y[:60], eval_set=[(X[60:], Y[60:])])
        return get_saved_model_bytes(model), model.evals_result()

    expected_model, expected_history = fit("numpy")
    assert len(expected_history["validation_0"]["rmse"]) < 40
    assert fit("cuda") == (expected_model, expected_history)


def test_cross_validation_stops_at_the_same_round(cuda_backend):
    def cross_validate(device):
        params = {"max_depth": 2, "max_bin": 8, "learning_rate": 1.0, "device": device}
        return cv(params, DMatrix(X, Y), 40, 2, early_stopping_rounds=2, as_pandas=False)

    expected = cross_validate("numpy")
    assert len(expected["test-rmse-mean"]) < 30
    assert cross_validate("cuda") == expected


def test_divergence_after_early_stopping_is_not_an_error(cuda_backend):
    def fit(device, **train_kwargs):
        schedule = LearningRateScheduler([0.5, 50.0] + [1e300] * 8)
        params = {"max_depth": 2, "device": device}
        data = DMatrix(X, Y)
        return train(params, data, 10, [(data, "train")], callbacks=[schedule], **train_kwargs)

    with pytest.raises(ValueError, match="diverged in round"):
        fit("cuda")
    expected = fit("numpy", early_stopping_rounds=1)
    assert fit("cuda", early_stopping_rounds=1).save_raw() == expected.save_raw()


def test_checkpoint_contains_rounds_up_to_its_epoch(cuda_backend, tmp_path):
    data = DMatrix(X, Y)
    callbacks = [TrainingCheckPoint(tmp_path, interval=4)]
    train({"max_depth": 1, "device": "cuda"}, data, 10, [(data, "train")], callbacks=callbacks)
    paths = [tmp_path / f"model_{epoch}.json" for epoch in (4, 8)]
    assert [Booster(model_file=path).num_boosted_rounds() for path in paths] == [5, 9]


@pytest.mark.parametrize(
    ("base_class", "arguments"), [(TrainingCallback, ()), (EarlyStopping, (9,))]
)
def test_user_callback_receives_current_model_after_every_round(
    cuda_backend, base_class, arguments
):
    round_counts = []

    class RoundCounter(base_class):
        def after_iteration(self, model, epoch, evals_log):
            round_counts.append((model.num_boosted_rounds(), len(evals_log["train"]["rmse"])))

    data = DMatrix(X, Y)
    callbacks = [RoundCounter(*arguments)]
    train({"max_depth": 1, "device": "cuda"}, data, 4, [(data, "train")], callbacks=callbacks)
    assert round_counts == [(1, 1), (2, 2), (3, 3), (4, 4)]


def make_deep_lossguide_case():
    """Return an estimator, a matrix and labels whose trees are deeper than the unrolled levels.

    Each split separates only the labels of the largest magnitude.
    """
    row_indices = np.arange(80)
    values = np.c_[row_indices, row_indices % 7].astype(np.float64)
    labels = 1.6**row_indices % 5e3 * (-1.0) ** row_indices
    estimator = GPUBoostRegressor(n_estimators=3, max_leaves=40, reg_lambda=0, **LOSSGUIDE_PARAMS)
    return estimator, values, labels


def test_best_first_growth_loops_on_the_device(cuda_backend):
    estimator, values, labels = make_deep_lossguide_case()
    model = assert_same_as_numpy(estimator, {"device": "cuda"}, values, labels)
    # 10 levels are unrolled, and each iteration of the loop grows 3.
    assert model.get_booster().model.forest.tree_depths.min() > 13


@pytest.mark.parametrize("grow_policy", ["lossguide", "depthwise"])
@pytest.mark.parametrize("max_leaves", [1, 2, 5, 11, 23])
def test_device_queue_breaks_ties_like_host_queue(cuda_backend, grow_policy, max_leaves):
    bits = (np.arange(64)[:, None] >> np.arange(6) & 1).astype(np.float32)
    labels = bits @ [8, 1, 4, 1, 2, 1] + 16 * bits[:, 0] * bits[:, 3]  # siblings have equal gains
    estimator = GPUBoostRegressor(n_estimators=2, max_depth=0, reg_lambda=0, learning_rate=0.5)
    estimator.set_params(grow_policy=grow_policy, max_leaves=max_leaves)
    assert_same_as_numpy(estimator, {"device": "cuda"}, bits, labels)


def test_host_queue_is_used_above_max_queued_leaves(cuda_backend, monkeypatch):
    monkeypatch.setattr(CudaBackend, "max_queued_leaves", 39)
    monkeypatch.delattr(CudaBackend, "select_splits")
    estimator, values, labels = make_deep_lossguide_case()
    assert_same_as_numpy(estimator, {"device": "cuda"}, values, labels)


@pytest.mark.parametrize("failure", ["capture", "conditional node"])
def test_graph_construction_failure_falls_back_to_direct_launches(emulator, monkeypatch, failure):
    end_capture = streams.Stream.end_capture
    failures = []

    def raise_graph_error():
        failures.append(failure)
        raise RuntimeError("cudaErrorStreamCaptureInvalidated")

    def end_invalidated_capture(stream):
        end_capture(stream)
        raise_graph_error()

    if failure == "capture":
        monkeypatch.setattr(streams.Stream, "end_capture", end_invalidated_capture)
    else:
        monkeypatch.setattr(graphs, "import_driver_api", raise_graph_error)
    estimator, values, labels = make_deep_lossguide_case()
    assert_same_as_numpy(estimator, {"device": "cuda"}, values, labels)
    assert failures == [failure]


def test_deep_forest_is_split_into_stages_that_fit_the_tree_buffer(emulator, monkeypatch):
    gc.collect()
    monkeypatch.setattr(fake_cupy.pool, "capacity", fake_cupy.pool.used + 1_500_000)
    estimator = GPUBoostRegressor(n_estimators=3, num_parallel_tree=25, max_depth=9, max_bin=3)
    estimator.set_params(subsample=0.8, gamma=50)  # the bounds are large, but the trees are small
    values, labels = make_linear_data(600, 2)
    assert_same_as_numpy(estimator, {"device": "cuda"}, values, labels)


def test_recording_reuses_temporary_buffers(emulator):
    def allocate_temporaries():
        for _ in range(10):
            emulator.zeros((1_000_000,), np.uint8)

    used_bytes = fake_cupy.pool.used
    graph = emulator.record_graph(allocate_temporaries)
    assert fake_cupy.pool.used - used_bytes == 1_000_000
    graph.launch()


def test_residual_scales_are_rounded_like_numpy(cuda_backend):
    rng = np.random.default_rng(0)
    buckets = np.zeros((200, N_BUCKETS), np.int64)
    for output_buckets in buckets[1:]:
        indices = rng.integers(110, 140, size=rng.integers(1, 12))
        output_buckets[indices] = 2 ** rng.uniform(23, 62, len(indices))
    buckets[1:4] = 0
    buckets[1:3, 120] = 2**23  # exactly half a unit in the last place of the next line's value
    buckets[1:3, 123] = 2**52
    buckets[2, 110] = 2**23
    buckets[3, -1] = 1

    def compute_residual_scales(backend):
        with backend.activate_context():
            loss_params = backend.zeros((len(buckets),), LOSS_PARAMS)
            backend.write_residual_scales(backend.upload_array(buckets), 3.0, loss_params)
            return backend.download_array(loss_params)["residual_scale"].tolist()

    expected = compute_residual_scales(NumpyBackend())
    assert compute_residual_scales(cuda_backend) == expected
    assert expected[0] == 0
    assert expected[1] < expected[2]
    assert expected[3] == math.inf


def test_folds_of_cv_share_one_graph_launch(cuda_backend):
    def run_cv(n_rounds, device="cuda"):
        params = {"max_depth": 2, "max_bin": 8, "device": device}
        return cv(params, DMatrix(X, Y), n_rounds, nfold=4, as_pandas=False)

    counts = count_operations_per_round(cuda_backend, run_cv, "tests.emulator")
    assert counts["launches"] == 4 + 1  # each fold's round state, and the graph
    assert run_cv(5) == run_cv(5, "numpy")


def test_members_of_an_ensemble_share_graph_launches(cuda_backend):
    members = [{"n_estimators": 4, "weight": 0.5}, {"n_estimators": 4, "max_depth": 1}] * 2

    def create_model(n_rounds):
        return GPUBoostRegressor(
            n_estimators=4 * n_rounds, ensemble=members, max_depth=2, max_bin=8, device="cuda"
        )

    counts = count_operations_per_round(
        cuda_backend, lambda n_rounds: create_model(n_rounds).fit(X, Y), "tests.emulator"
    )
    assert counts["launches"] == 4 + 1
    assert_same_as_numpy(create_model(5), {"device": "cuda"}, X, Y)
