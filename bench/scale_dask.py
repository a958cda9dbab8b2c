"""Measure fit time and network traffic of distributed training on local Dask clusters."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np

from bench.data import TrainTestSplit
from bench.markdown import print_header, print_row
from bench.measure import measure_median_seconds
from gpuboost import GPUBoostClassifier

_PARTITION_COUNT = 8


def _scatter_array(client: Any, array: np.ndarray) -> Any:
    """Return ``array`` as a Dask array whose partitions are assigned to workers round-robin."""
    import dask.array

    worker_addresses = cycle(client.nthreads())
    partitions = []
    for block in np.array_split(array, _PARTITION_COUNT):
        future = client.scatter(block, workers=next(worker_addresses))
        partitions.append(dask.array.from_delayed(future, block.shape, block.dtype))
    return dask.array.concatenate(partitions)


@contextmanager
def _start_cluster(n_workers: int, split: TrainTestSplit) -> Iterator[tuple[Any, Any, Any]]:
    """Yield a client with Dask's default configuration, and ``X`` and ``y`` on its workers."""
    import distributed

    with (
        distributed.LocalCluster(
            n_workers=n_workers,
            threads_per_worker=1,
            memory_limit=None,
            dashboard_address="127.0.0.1:0",
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client, _scatter_array(client, split.X), _scatter_array(client, split.y)


def _expose_traffic_counters(dask_worker: Any) -> None:
    """Patch a worker so that ``dask_worker.traffic_counters`` are those of its latest fit."""
    from gpuboost.engine import cluster

    communicator_class = cluster.DaskCommunicator

    def create_communicator(*arguments: Any) -> Any:
        communicator = communicator_class(*arguments)
        dask_worker.traffic_counters = communicator.traffic_counters
        return communicator

    cluster.DaskCommunicator = create_communicator  # type: ignore[assignment,misc]


def _measure_traffic_per_tree(split: TrainTestSplit, params: dict[str, Any]) -> tuple[float, float]:
    """Return the collective operations and the bytes sent per tree, on one of two workers.

    Both are the difference between fits of 4 and 2 rounds, which excludes the setup.
    """
    with _start_cluster(2, split) as (client, X, y):

        def count_traffic(n_rounds: int) -> np.ndarray:
            GPUBoostClassifier(**params).set_params(n_estimators=n_rounds).fit(X, y)
            counters_by_worker = client.run(lambda dask_worker: dict(dask_worker.traffic_counters))
            _, counters = counters_by_worker.popitem()
            return np.array([counters["collectives"], counters["bytes"]])

        client.run(_expose_traffic_counters)
        n_collectives, n_bytes = (count_traffic(4) - count_traffic(2)) / 2
    return n_collectives, n_bytes


def _measure_fit(
    model: Any, n_workers: int, split: TrainTestSplit, params: dict[str, Any]
) -> tuple[float, float]:
    """Return the fit time in seconds and the test log loss, on a new cluster after a warm-up."""
    with _start_cluster(n_workers, split) as (_, X, y):
        warm_up_params = params | {"n_estimators": 2}
        model.set_params(**warm_up_params).fit(X, y)
        model.set_params(**params)
        seconds = measure_median_seconds(partial(model.fit, X, y))
    probabilities = model.get_booster().inplace_predict(split.X_test)
    likelihoods = np.where(split.y_test, probabilities, 1 - probabilities)
    return seconds, -np.log(likelihoods).mean()


def compare_clusters(split: TrainTestSplit, params: dict[str, Any], n_repetitions: int) -> None:
    """Print fit times relative to gpuboost on two workers, then the traffic per tree.

    The configurations are interleaved, so that drift in the machine's speed affects all of them.
    """
    from xgboost.dask import DaskXGBClassifier

    reference_name = "gpuboost, 2 workers"
    configurations = {
        reference_name: (GPUBoostClassifier, 2),
        "gpuboost, 1 worker": (GPUBoostClassifier, 1),
        "xgboost.dask, 2 workers": (DaskXGBClassifier, 2),
    }
    durations: dict[str, list[float]] = {name: [] for name in configurations}
    losses: dict[str, list[float]] = {name: [] for name in configurations}
    for _ in range(n_repetitions):
        for name, (estimator_class, n_workers) in configurations.items():
            seconds, loss = _measure_fit(estimator_class(), n_workers, split, params)
            durations[name].append(seconds)
            losses[name].append(loss)

    print_header("configuration", "fit s", "time ratio", "min and max ratio", "loss")
    for name in configurations:
        time_ratios = np.divide(durations[name], durations[reference_name])
        print_row(
            name,
            f"{np.median(durations[name]):.1f}",
            f"{np.median(time_ratios):.2f}",
            f"{time_ratios.min():.2f}, {time_ratios.max():.2f}",
            f"{np.median(losses[name]):.4f}",
        )
    n_collectives, n_bytes = _measure_traffic_per_tree(split, params)
    print(
        f"\nPer tree: {n_collectives:.0f} collective operations, "
        f"{n_bytes / 1e6:.2f} MB sent per worker."
    )
