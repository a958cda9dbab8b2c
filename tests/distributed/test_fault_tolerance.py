"""Distributed training recovers from worker and connection failures with an identical model."""

import os
import signal
import threading
import time
from typing import ClassVar

import dask.array
import distributed
import numpy as np
import pytest
from sklearn.base import clone

from gpuboost import GPUBoostRegressor, train
from gpuboost.callback import TrainingCallback
from gpuboost.collective.communicator import CollectiveAborted
from gpuboost.collective.dask_communicator import DaskCommunicator
from gpuboost.collective.dask_internals import get_worker_event_loop
from gpuboost.collective.dask_transport import ConnectionHandler, get_receive_queues_by_fit
from gpuboost.data.adapters import dask as dask_adapter
from gpuboost.devices import selection
from gpuboost.distributed import DaskDMatrix, WorkerLost
from gpuboost.engine import cluster as cluster_engine
from tests.datasets import get_saved_model_bytes, make_linear_data
from tests.distributed.conftest import create_local_cluster
from tests.distributed.partitioning import distribute_rows

# The callbacks that run in worker processes are local classes. They are pickled by value, so the
# workers do not import this module.


def create_mid_training_kill_callback(marker_path):
    """Kill rank 1 before round 6, unless ``marker_path`` records that this has happened."""

    class KillOnce(TrainingCallback):
        def before_iteration(self, model, epoch, evals_log):
            rank = model._get_boosting_loop().states[0].communicator.rank
            if epoch == 6 and rank == 1 and not marker_path.exists():
                marker_path.touch()
                os.kill(os.getpid(), signal.SIGKILL)

    return KillOnce()


def create_result_transfer_kill_callback(marker_path):
    """Kill rank 0 after training, when Dask serializes its result."""

    class KillOnPickle:
        def __reduce__(self):
            marker_path.touch()
            os.kill(os.getpid(), signal.SIGKILL)

    class InjectIntoHistory(TrainingCallback):
        def after_iteration(self, model, epoch, evals_log):
            if model._get_boosting_loop().states[0].communicator.rank == 0:
                evals_log["injected"] = {"metric": [KillOnPickle()]}

    return InjectIntoHistory()


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="requires SIGKILL")
def test_killed_worker_loses_at_most_one_round(tmp_path, monkeypatch):
    monkeypatch.setattr(cluster_engine, "_FETCH_TIMEOUT_SECONDS", 0.5)
    monkeypatch.setitem(dask.config.get("distributed.scheduler"), "work-stealing", False)
    X, y = make_linear_data(2000, noise=2)
    model = GPUBoostRegressor(
        n_estimators=60, subsample=0.8, early_stopping_rounds=5, device="numpy"
    )
    expected = clone(model).fit(X, y)
    assert len(expected.evals_result()["validation_0"]["rmse"]) > 7
    with create_local_cluster(2, processes=True) as cluster, distributed.Client(cluster) as client:
        # A failure during training. The worker's last message of round 5 may not have been sent.
        model.set_params(callbacks=[create_mid_training_kill_callback(tmp_path / "first")])
        with pytest.warns(UserWarning, match="from round [56]: "):
            model.fit(distribute_rows(client, X, [500, 900], 2), y)
        assert get_saved_model_bytes(model) == get_saved_model_bytes(expected)
        assert model.evals_result() == expected.evals_result()

        # A failure between the end of training and the transfer of the result.
        client.wait_for_workers(2)
        local_model = GPUBoostRegressor(n_estimators=2, device="numpy").fit(X, y)
        callback = create_result_transfer_kill_callback(tmp_path / "transfer")
        cluster_model = clone(local_model).set_params(callbacks=[callback])
        cluster_model.fit(distribute_rows(client, X, [500], 2), y)
        assert get_saved_model_bytes(cluster_model) == get_saved_model_bytes(local_model)
        assert (tmp_path / "transfer").exists()

        # Scattered partitions cannot be recomputed, so the fit raises with a checkpoint.
        client.wait_for_workers(2)
        futures = [
            client.scatter(partition, workers=address)
            for partition, address in zip(np.split(X, 2), client.nthreads(), strict=True)
        ]
        X_scattered = dask.array.concatenate(
            [dask.array.from_delayed(future, (1000, 3), X.dtype) for future in futures]
        )
        model.set_params(callbacks=[create_mid_training_kill_callback(tmp_path / "second")])
        with (
            pytest.warns(UserWarning, match="round [56]"),
            pytest.raises(WorkerLost, match=r"[56] rounds") as exception_info,
        ):
            model.fit(X_scattered, y)
    checkpoint = exception_info.value.checkpoint
    remaining_rounds = 60 - checkpoint.num_boosted_rounds()
    model.set_params(callbacks=None, n_estimators=remaining_rounds).fit(X, y, xgb_model=checkpoint)
    assert get_saved_model_bytes(model) == get_saved_model_bytes(expected)


class AbortConnectionsOnce(TrainingCallback):
    """Abort the incoming connections of rank 0 before round 3. The workers must be in-process."""

    accepted_connections: ClassVar[list] = []  # (handler, connection) pairs of all workers
    aborted_connections: ClassVar[list] = []

    def before_iteration(self, model, epoch, evals_log):
        rank = model._get_boosting_loop().states[0].communicator.rank
        if epoch != 3 or rank != 0 or self.aborted_connections:
            return
        worker = distributed.get_worker()
        for handler, connection in self.accepted_connections:
            if handler.receive_queues_by_fit is get_receive_queues_by_fit(worker):
                self.aborted_connections.append(connection)
                get_worker_event_loop(worker).call_soon_threadsafe(connection.abort)


def test_training_resumes_after_aborted_connection(client, monkeypatch):
    handle_connection = ConnectionHandler.handle_connection

    async def record_connection(handler, connection, **arguments):
        AbortConnectionsOnce.accepted_connections.append((handler, connection))
        await handle_connection(handler, connection, **arguments)

    monkeypatch.setattr(ConnectionHandler, "handle_connection", record_connection)
    X, y = make_linear_data(900, noise=2)
    model = GPUBoostRegressor(n_estimators=8, device="numpy")
    expected = get_saved_model_bytes(model.fit(X, y))
    model.set_params(callbacks=[AbortConnectionsOnce()])
    with pytest.warns(UserWarning, match="from round [234]"):
        model.fit(distribute_rows(client, X, [300, 600], 3), y)
    assert get_saved_model_bytes(model) == expected


def test_all_ranks_are_canceled_if_one_fails_before_connecting(client, monkeypatch):
    failed_fit_ids = []

    def create_communicator_or_fail_once(worker, fit_id, addresses):
        if worker.address == addresses[0] and not failed_fit_ids:
            failed_fit_ids.append(fit_id)
            # Accept the other ranks' connections first, so that they observe no connection error.
            time.sleep(0.3)
            raise CollectiveAborted("injected failure")
        return DaskCommunicator(worker, fit_id, addresses)

    monkeypatch.setattr(cluster_engine, "DaskCommunicator", create_communicator_or_fail_once)
    X, y = make_linear_data(900, noise=2)
    model = GPUBoostRegressor(n_estimators=2, device="numpy")
    with pytest.warns(UserWarning, match="from round 0: injected failure"):
        model.fit(distribute_rows(client, X, [300, 600], 3), y)
    assert get_saved_model_bytes(model) == get_saved_model_bytes(clone(model).fit(X, y))


def test_unrunnable_partition_times_out(client, short_timeouts):
    unrunnable_future = client.submit(np.ones, (4, 2), workers=["nonexistent"])
    X = dask.array.from_delayed(unrunnable_future, (4, 2), float) + 1
    with pytest.raises(RuntimeError, match="no worker that may compute"):
        GPUBoostRegressor().fit(X, np.ones(4))


def test_timeout_error_from_callback_propagates(client):
    class RaiseTimeout(TrainingCallback):
        def before_training(self, model):
            raise TimeoutError("raised by the callback")

    X, y = make_linear_data()
    model = GPUBoostRegressor(n_estimators=1, callbacks=[RaiseTimeout()])
    with pytest.raises(TimeoutError, match="raised by the callback"):
        model.fit(distribute_rows(client, X, [99], 2), y)


@pytest.fixture
def short_timeouts(monkeypatch):
    monkeypatch.setattr(dask_adapter, "_POLL_INTERVAL_SECONDS", 0.05)
    monkeypatch.setattr(dask_adapter, "_NO_WORKER_TIMEOUT_SECONDS", 0.2)


def test_fit_waits_for_the_first_worker(short_timeouts):
    X, y = make_linear_data()
    model = GPUBoostRegressor(n_estimators=1, device="numpy")
    expected = get_saved_model_bytes(model.fit(X, y))
    with create_local_cluster(0, processes=False) as cluster, distributed.Client(cluster):
        threading.Timer(1.5, cluster.scale, [1]).start()
        with pytest.warns(UserWarning, match="waiting for the Dask cluster's first worker"):
            model.fit(dask.array.from_array(X), y)
    assert get_saved_model_bytes(model) == expected


def test_pinned_labels_lost_before_training_raise(client, short_timeouts, monkeypatch):
    X, y = make_linear_data()
    dtrain = DaskDMatrix(client, dask.array.from_array(X), y)
    assign_workers = DaskDMatrix.assign_workers

    def assign_and_lose_labels(self, allowed_addresses):
        addresses = assign_workers(self, allowed_addresses)
        # The scheduler's state after the only worker that may compute the labels has died.
        self.partition_groups[0][0]["label"] = client.submit(np.copy, y, workers=["lost worker"])
        return addresses

    monkeypatch.setattr(DaskDMatrix, "assign_workers", assign_and_lose_labels)
    with (
        pytest.warns(UserWarning, match="a partition for worker .* was lost"),
        pytest.raises(WorkerLost, match="no worker that may compute"),
    ):
        train({"device": "numpy"}, dtrain, 1)


def test_lazy_prediction_needs_no_gpu_on_the_client(monkeypatch):
    X, y = make_linear_data()
    model = GPUBoostRegressor(n_estimators=1, device="numpy").fit(X, y).set_params(device="cuda")
    monkeypatch.setattr(selection, "_get_gpu_backend", lambda index: pytest.fail("GPU requested"))
    assert model.predict(dask.array.from_array(X)).shape == y.shape
    assert model.device == "cuda"
