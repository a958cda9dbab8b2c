"""Run a fit on the Dask workers that hold its rows, and resume it if a worker fails."""

import uuid
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import cloudpickle
import distributed

from gpuboost.booster import Booster
from gpuboost.collective.communicator import CollectiveAborted, Communicator
from gpuboost.collective.dask_communicator import DaskCommunicator
from gpuboost.collective.dask_internals import get_worker_thread_count
from gpuboost.collective.dask_transport import close_receive_queues, open_receive_queues
from gpuboost.data.adapters.dask import (
    DaskDMatrix,
    Partition,
    PartitionAssignment,
    is_any_unrunnable,
    poll_futures,
)
from gpuboost.data.dataset import Dataset
from gpuboost.devices.selection import get_available_device
from gpuboost.engine.cluster_progress import ProgressListener, ProgressReporter
from gpuboost.engine.config import Checkpoint, TrainingAborted, TrainingConfig, TrainingResult
from gpuboost.engine.trainer import train_model
from gpuboost.training.loop import EvalHistory

_MAX_RESTARTS = 3
_FETCH_TIMEOUT_SECONDS = 3.0

# Builds a worker's dataset from its name ("" for the training set) and its local rows. It also
# returns the configuration, which a classifier completes from the labels.
DatasetBuilder = Callable[[TrainingConfig, str, Partition], tuple[TrainingConfig, Dataset]]


class WorkerLost(RuntimeError):
    """Raised when a distributed fit cannot resume after its workers failed.

    Parameters
    ----------
    cause : str
        The error message.
    checkpoint : Booster, optional
        The completed rounds.

    Attributes
    ----------
    checkpoint : Booster or None
        The completed rounds, to pass as ``xgb_model``; None if there are none.

    Examples
    --------
    >>> from gpuboost.distributed import WorkerLost
    >>> try:
    ...     model.fit(X, y)  # doctest: +SKIP
    ... except WorkerLost as error:
    ...     model.fit(X, y, xgb_model=error.checkpoint)
    """

    def __init__(self, cause: str, checkpoint: Booster | None = None) -> None:
        super().__init__(cause)
        self.checkpoint = checkpoint


class _TaskPayload(NamedTuple):
    config: TrainingConfig
    build_dataset: DatasetBuilder
    assignments: dict[str, PartitionAssignment]
    reporter: ProgressReporter


@dataclass(frozen=True)
class _WorkerReport:
    pickled_booster: bytes = b""  # the client unpickles only one worker's
    history: EvalHistory = field(default_factory=dict)
    device_name: str = ""
    failure_reason: str = ""
    checkpoint: Checkpoint | None = None


def _configure_worker(
    config: TrainingConfig, worker: Any, communicator: Communicator
) -> TrainingConfig:
    device = config.runtime_params.device
    if device in (None, "auto"):  # backends differ in histogram layout, so all ranks must agree
        is_gpu_missing = communicator.allreduce_any(get_available_device("cuda") != "cuda")
        device = "cpu" if is_gpu_missing else "cuda"
    n_jobs = config.runtime_params.n_jobs or get_worker_thread_count(worker)
    return replace(
        config, runtime_params=replace(config.runtime_params, device=device, n_jobs=n_jobs)
    )


def _train_on_worker(
    fit_id: str, addresses: list[str], pickled_payload: bytes, partitions_by_dataset: list
) -> _WorkerReport:
    payload: _TaskPayload = cloudpickle.loads(pickled_payload)
    worker = distributed.get_worker()
    distributed.secede()  # so that two fits cannot each hold a thread that the other waits for
    communicator = None
    try:
        communicator = DaskCommunicator(worker, fit_id, addresses)
        config = _configure_worker(payload.config, worker, communicator)
        config = payload.reporter.redirect_output(config, worker, communicator.rank)
        datasets = {}
        for (name, assignment), partitions in zip(
            payload.assignments.items(), partitions_by_dataset, strict=True
        ):
            fields = assignment.merge_partitions(partitions, communicator)
            config, datasets[name] = payload.build_dataset(config, name, fields)
        result = train_model(config, datasets.pop(""), datasets)
        communicator.wait_for_nccl_ranks()
    except CollectiveAborted as error:
        checkpoint = error.checkpoint if isinstance(error, TrainingAborted) else None
        return _WorkerReport(failure_reason=str(error), checkpoint=checkpoint)
    finally:
        close_receive_queues(fit_id, worker)
        if communicator:
            communicator.close()
    return _WorkerReport(cloudpickle.dumps(result.booster), result.history, result.device_name)


def _collect_reports(
    client: Any, futures: dict[str, Any], listener: ProgressListener, cancel_fit: Callable
) -> list[_WorkerReport]:
    """Each worker's report, those of lost workers first. One failure cancels the other workers."""
    reports: dict[str, _WorkerReport] = {}
    lost_addresses: set[str] = set()
    is_canceled = False
    timeout = _FETCH_TIMEOUT_SECONDS
    while pending_addresses := sorted(futures.keys() - reports.keys()):
        poll_futures([futures[address] for address in pending_addresses], "FIRST_COMPLETED")
        is_timeout = not any(futures[address].done() for address in pending_addresses)
        listener.update_progress_bar()
        lost_addresses |= set(pending_addresses) - client.nthreads().keys()
        for address in pending_addresses:
            try:
                if address in lost_addresses:
                    reports[address] = _WorkerReport(failure_reason=f"worker {address} was lost")
                elif futures[address].done():
                    reports[address] = futures[address].result(timeout)
                elif is_timeout and is_any_unrunnable(client, [futures[address]]):
                    reason = f"a partition for worker {address} was lost"
                    reports[address] = _WorkerReport(failure_reason=reason)
            except TimeoutError:
                if futures[address].status == "error":  # the task itself raised it
                    raise
                timeout *= 2  # the worker may be lost by now, or its report may be large
            except (distributed.CancelledError, distributed.KilledWorker) as error:
                reason = f"Dask canceled the task on {address}: {error}"
                reports[address] = _WorkerReport(failure_reason=reason)
        if not is_canceled and any(report.failure_reason for report in reports.values()):
            cancel_fit()
            is_canceled = True
    addresses = sorted(reports, key=lambda address: address not in lost_addresses)
    return [reports[address] for address in addresses]


def _run_attempt(
    client: Any,
    config: TrainingConfig,
    matrices: dict[str, DaskDMatrix],
    build_dataset: DatasetBuilder,
) -> list[_WorkerReport]:
    """Submit one task per worker that holds training rows, and wait for all of them."""
    fit_id = f"gpuboost_{uuid.uuid4().hex}"
    assigned_workers = {"": matrices[""].assign_workers(None)}
    addresses = sorted(set(assigned_workers[""]))
    for name, matrix in matrices.items():
        if name:
            assigned_workers[name] = matrix.assign_workers(addresses)
    futures = {}
    listener = ProgressListener(client, config)

    def run_on_workers(function: Callable, *arguments: Any) -> None:
        live_addresses = sorted(client.nthreads().keys() & addresses)
        if live_addresses:
            client.run(function, fit_id, *arguments, workers=live_addresses, on_error="ignore")

    try:
        run_on_workers(open_receive_queues, addresses)
        for address in addresses:
            assignments = {}
            partitions_by_dataset = []
            for name, matrix in matrices.items():
                assignment, partitions = matrix.get_worker_assignment(
                    assigned_workers[name], address
                )
                assignments[name] = assignment
                partitions_by_dataset.append(partitions)
            payload = _TaskPayload(config, build_dataset, assignments, listener.reporter)
            futures[address] = client.submit(
                _train_on_worker,
                fit_id,
                addresses,
                cloudpickle.dumps(payload),
                partitions_by_dataset,
                workers=[address],
                pure=False,
            )
        cancel_fit = partial(run_on_workers, close_receive_queues)
        return _collect_reports(client, futures, listener, cancel_fit)
    finally:
        listener.close()
        if client.status == "running":
            client.cancel(list(futures.values()))
            run_on_workers(close_receive_queues)


def _concatenate_histories(earlier: EvalHistory, later: EvalHistory) -> EvalHistory:
    if not later:
        return earlier
    return {
        data_name: {
            name: earlier.get(data_name, {}).get(name, []) + values
            for name, values in scores.items()
        }
        for data_name, scores in later.items()
    }


def train_on_cluster(
    config: TrainingConfig, matrices: dict[str, DaskDMatrix], build_dataset: DatasetBuilder
) -> TrainingResult:
    """``train_model`` on a cluster. ``matrices`` has the training set under "", then eval sets."""
    config.resolve_objective()  # validates the parameters before any task is submitted
    client = matrices[""].client
    runtime_params = config.runtime_params
    history: EvalHistory = {}
    partial_booster = None
    failure_reason = ""
    for _ in range(_MAX_RESTARTS + 1):
        try:
            reports = _run_attempt(client, config, matrices, build_dataset)
        except (RuntimeError, distributed.CancelledError, distributed.KilledWorker) as error:
            if not failure_reason:
                raise
            failure_reason += f", and the fit could not start again ({error})"
            break
        for report in reports:
            if report.pickled_booster:
                booster = cloudpickle.loads(report.pickled_booster)
                booster._set_device_params(runtime_params.device, runtime_params.n_jobs)
                history = _concatenate_histories(history, report.history)
                return TrainingResult(booster, history, report.device_name)
        failure_reason = reports[0].failure_reason
        checkpoints = [report.checkpoint for report in reports if report.checkpoint]
        if checkpoints:
            checkpoint = min(checkpoints, key=lambda checkpoint: checkpoint.remaining_rounds)
            config = config.resume_from_checkpoint(checkpoint)
            history = _concatenate_histories(history, checkpoint.history)
            partial_booster = checkpoint.booster
        n_rounds = partial_booster.num_boosted_rounds() if partial_booster else 0
        warnings.warn(f"Training resumes from round {n_rounds}: {failure_reason}", stacklevel=2)
    message = f"Training stopped: {failure_reason}."
    if partial_booster:
        message += f" Its `checkpoint` has {partial_booster.num_boosted_rounds()} rounds."
    raise WorkerLost(message, partial_booster)
