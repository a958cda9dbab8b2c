"""``DaskDMatrix``: align the partitions of Dask collections, and assign them to workers."""

import time
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import dask
import dask.array
import distributed
import narwhals.stable.v2 as nw
import numpy as np

from gpuboost.collective import dask_internals
from gpuboost.collective.communicator import Communicator
from gpuboost.data import label_validation
from gpuboost.data.adapters.batches import ROW_METADATA_FIELDS
from gpuboost.data.adapters.table import Table, is_dask
from gpuboost.data.partitioned_table import LocalPartitions, PartitionedTable

_POLL_INTERVAL_SECONDS = 1.0
_NO_WORKER_TIMEOUT_SECONDS = 20
_SPLIT_FIELDS = ("split_group_ids", "split_roles")  # an estimator's `groups` and `cv`

# "data" and any of ROW_METADATA_FIELDS, for the same rows. On the client, the values are futures.
Partition = dict[str, Any]

# Partitions that must be on one worker because they hold rows of the same queries. Without `qid`,
# every group has one partition.
PartitionGroup = list[Partition]


def get_current_client(client: Any = None) -> Any:
    """Return ``client``, or the current ``distributed.Client`` if it is None."""
    try:
        return client or distributed.get_client()
    except ValueError:
        raise ValueError("Training on Dask collections requires a distributed.Client") from None


def poll_futures(futures: list, return_when: str = "ALL_COMPLETED") -> None:
    """Wait for at most one poll interval. A timeout or a canceled future does not raise."""
    try:
        distributed.wait(futures, _POLL_INTERVAL_SECONDS, return_when)
    except (TimeoutError, distributed.CancelledError):
        return


def _get_unfinished_futures(futures: list) -> list:
    return [future for future in futures if future.status != "finished"]


def is_any_unrunnable(client: Any, futures: list) -> bool:
    """Return whether no worker may run one of ``futures`` or a task that it depends on."""
    keys = [future.key for future in _get_unfinished_futures(futures)]
    return bool(keys) and client.run_on_scheduler(dask_internals.has_unrunnable_task, keys)


def wait_for_futures(client: Any, futures: list, await_first_worker: bool = False) -> None:
    """Wait until all ``futures`` have finished, and raise the exception of any that fails.

    Unlike ``distributed.wait``, raise ``RuntimeError`` if no worker may run a required task for
    ``_NO_WORKER_TIMEOUT_SECONDS``. With ``await_first_worker``, a cluster without workers causes a
    warning instead, because an adaptive cluster or a job queue may take any time to start one.
    """
    last_runnable_time = time.monotonic()
    has_warned = False
    pending_futures = _get_unfinished_futures(futures)
    while pending_futures:
        poll_futures(pending_futures)
        for future in pending_futures:
            if future.status in ("error", "cancelled"):
                future.result()
        pending_futures = _get_unfinished_futures(pending_futures)
        is_unrunnable = is_any_unrunnable(client, pending_futures)
        if not pending_futures or (not is_unrunnable and client.nthreads()):
            last_runnable_time = time.monotonic()
        elif time.monotonic() - last_runnable_time > _NO_WORKER_TIMEOUT_SECONDS:
            if is_unrunnable or not await_first_worker:
                raise RuntimeError("The Dask cluster has no worker that may compute the partitions")
            if not has_warned:
                warnings.warn(
                    "gpuboost is waiting for the Dask cluster's first worker", stacklevel=2
                )
            has_warned = True
            last_runnable_time = time.monotonic()


def _map_and_gather(client: Any, function: Callable, futures: list, **keywords: Any) -> list:
    """Return ``function(value, **keywords)`` for the value of each future, run on the workers."""
    result_futures = client.map(function, futures, **keywords)
    wait_for_futures(client, result_futures, await_first_worker=True)
    return client.gather(result_futures)


def merge_column_chunks(collection: Any) -> Any:
    """Rechunk a Dask array so that every chunk has all columns. Other input is unchanged."""
    if isinstance(collection, dask.array.Array) and collection.numblocks[1:] not in ((), (1,)):
        return collection.rechunk({1: -1})
    return collection


def get_delayed_partitions(collection: Any) -> list:
    """Return the partitions of a Dask array or frame as a flat list of delayed objects."""
    partitions = collection.to_delayed()
    if isinstance(partitions, np.ndarray):
        return list(np.ravel(partitions))
    return partitions


def rechunk_rows(values: Any, row_counts: Any, parameter_name: str) -> Any:
    """Convert local or Dask ``values`` to a Dask array whose chunks have ``row_counts`` rows."""
    if not is_dask(values):
        values = label_validation.to_row_array(values, parameter_name, None, allow_2d=True)
        values = dask.array.from_array(values, chunks=-1, name=False)
    elif not isinstance(values, dask.array.Array):
        values = values.to_dask_array(lengths=True)
    elif np.isnan(values.shape).any():
        values = values.compute_chunk_sizes()
    if len(values) != sum(row_counts):
        raise ValueError(f"{parameter_name} has {len(values)} rows, but X has {sum(row_counts)}")
    return merge_column_chunks(values.rechunk({0: tuple(row_counts)}))


def _persist_collections(client: Any, collections: list) -> Any:
    """Persist ``collections`` in one graph, so that a common shuffle runs only once.

    Dask cannot optimize some frames together. Those are persisted separately.
    """
    try:
        return dask.persist(*collections, scheduler=client)
    except ValueError:
        return [collection.persist(scheduler=client) for collection in collections]


def _persist_aligned(client: Any, fields: dict[str, Any]) -> tuple[dict, list[Partition], int]:
    """Persist the Dask collections in ``fields``, and partition every field like "data".

    Return ``fields`` with the persisted collections, the non-empty partitions and the row count.
    """
    fields = {name: merge_column_chunks(values) for name, values in fields.items()}
    dask_names = [name for name, values in fields.items() if is_dask(values)]
    futures_by_field = {}
    row_counts_by_field = {}
    with client.as_current():
        collections = _persist_collections(client, [fields[name] for name in dask_names])
        for name, collection in zip(dask_names, collections, strict=True):
            fields[name] = collection
            futures_by_field[name] = dask_internals.get_partition_futures(collection)
        for name, futures in futures_by_field.items():
            row_counts_by_field[name] = _map_and_gather(client, len, futures)
        row_counts = row_counts_by_field["data"]
        for name, values in fields.items():
            if row_counts_by_field.get(name) != row_counts:
                aligned_values = rechunk_rows(values, row_counts, name)
                futures_by_field[name] = client.compute(get_delayed_partitions(aligned_values))
    partitions = [
        {name: futures[partition_index] for name, futures in futures_by_field.items()}
        for partition_index in np.flatnonzero(row_counts)
    ]
    return fields, partitions, sum(row_counts)


def _take_rows(values: Any, row_indices: np.ndarray) -> Any:
    """Select rows of an array, a frame or a series by position."""
    frame = nw.from_native(values, allow_series=True, pass_through=True)
    if isinstance(frame, nw.DataFrame | nw.Series):
        return frame[row_indices].to_native()
    return values[row_indices]


def _get_unique_query_ids(qid: Any) -> np.ndarray:
    query_ids = label_validation.to_row_array(qid, "qid", None)
    query_codes = label_validation.encode_query_ids(query_ids, len(query_ids))
    _, first_row_indices = np.unique(query_codes, return_index=True)
    return query_ids[first_row_indices]


def _take_queries(values: Any, qid: Any, selected_ids: np.ndarray) -> Any:
    """Select the rows of ``values`` whose ``qid`` is in ``selected_ids``."""
    query_ids = label_validation.to_row_array(qid, "qid", None)
    return _take_rows(values, np.flatnonzero(np.isin(query_ids, selected_ids)))


def _group_partitions_by_query(client: Any, partitions: list[Partition]) -> list[PartitionGroup]:
    """Move all rows of each query to the group of the first partition that contains the query.

    The resulting row order equals that of grouping the rows by query in memory.
    """
    qid_futures = [partition["qid"] for partition in partitions]
    ids_by_partition = _map_and_gather(client, _get_unique_query_ids, qid_futures)
    id_counts = [len(query_ids) for query_ids in ids_by_partition]
    _, first_indices, inverse_indices = np.unique(
        np.concatenate(ids_by_partition), return_index=True, return_inverse=True
    )
    source_indices = np.repeat(range(len(partitions)), id_counts)
    destination_indices = source_indices[first_indices][inverse_indices]
    destinations_by_partition = np.split(destination_indices, np.cumsum(id_counts)[:-1])

    groups: list[PartitionGroup] = [[] for _ in partitions]
    for partition_index, partition in enumerate(partitions):
        destinations = destinations_by_partition[partition_index]
        if (destinations == partition_index).all():
            groups[partition_index].append(partition)
            continue
        for destination in np.unique(destinations):
            selected_ids = ids_by_partition[partition_index][destinations == destination]
            selected_rows = {
                name: client.submit(_take_queries, future, partition["qid"], selected_ids)
                for name, future in partition.items()
            }
            groups[destination].append(selected_rows)
    return [group for group in groups if group]


@dataclass
class PartitionAssignment:
    """The metadata that a worker receives with its partition groups of one table."""

    n_partitions: int  # the number of partition groups on all workers
    partition_indices: list[int]  # the indices of this worker's groups, ascending
    empty_partition: Partition  # zero rows, which define the columns for a worker without groups
    feature_names: Any
    feature_types: Any

    def _create_table(self, partition: Partition) -> Table:
        return Table(partition["data"], self.feature_names, self.feature_types)

    def merge_partitions(
        self, groups: list[PartitionGroup], communicator: Communicator
    ) -> Partition:
        """On a worker, merge ``groups`` into one partition whose data is a ``PartitionedTable``."""
        partitions = [partition for group in groups for partition in group]
        if not partitions:
            partitions = [self.empty_partition]
        tables = [self._create_table(partition) for partition in partitions]
        row_counts = [sum(partition["data"].shape[0] for partition in group) for group in groups]
        local_partitions = LocalPartitions(
            communicator, self.n_partitions, self.partition_indices, row_counts
        )
        empty_table = self._create_table(self.empty_partition)
        merged: Partition = {
            "data": PartitionedTable(tables.copy, empty_table, sum(row_counts), local_partitions)
        }
        for name in partitions[0].keys() - {"data"}:
            arrays = [
                label_validation.to_row_array(partition[name], name, None, allow_2d=True)
                for partition in partitions
            ]
            merged[name] = np.concatenate(arrays)
        return merged


class DaskDMatrix:
    """A Dask array or frame with its labels, persisted in the memory of the workers.

    The label and the other per-row values may be local arrays or Dask collections. They need not
    be partitioned like ``data``.

    Parameters
    ----------
    client : distributed.Client or None
        The client of the cluster. None selects the current client.
    data : dask.array.Array or dask.dataframe.DataFrame of shape (n_rows, n_features)
        The features.
    label : array-like of shape (n_rows,) or (n_rows, n_targets), optional
        The labels.
    missing : float, optional
        A value that is treated as missing, in addition to NaN.
    feature_names : sequence of str of length n_features, optional
        The column names. The default is those of the frame.
    feature_types : sequence of str of length n_features, optional
        XGBoost's feature types. "c" marks a numeric column as categorical.
    feature_weights : array-like of shape (n_features,), optional
        The weight of each column in column sampling, as in ``DMatrix``.
    max_bin : int, optional
        The maximum number of bins per feature, as in ``DMatrix``.
    ref : DaskDMatrix, optional
        The training set, if this is an eval set. Training on a matrix that has a ``ref`` raises a
        ``ValueError``.
    enable_categorical : bool, default=True
        Accepted for compatibility with XGBoost, and ignored.
    **row_metadata : array-like of length n_rows
        Any of ``weight``, ``base_margin``, ``qid``, ``label_lower_bound`` and
        ``label_upper_bound``. Weights are per row, also in ranking.

    Examples
    --------
    >>> import dask.array
    >>> from distributed import Client
    >>> from gpuboost.distributed import DaskDMatrix, train
    >>> X = dask.array.arange(200.0, chunks=100).reshape(100, 2)
    >>> with Client() as client:  # doctest: +SKIP
    ...     dtrain = DaskDMatrix(client, X, X[:, 0])
    ...     result = train(client, {"device": "numpy"}, dtrain, 2)
    >>> result["booster"].num_boosted_rounds()  # doctest: +SKIP
    2
    """

    def __init__(
        self,
        client: Any,
        data: Any,
        label: Any = None,
        *,
        missing: float | None = None,
        feature_names: Sequence[str] | None = None,
        feature_types: Sequence[str] | None = None,
        feature_weights: Any = None,
        max_bin: int | None = None,
        ref: "DaskDMatrix | None" = None,
        enable_categorical: bool = True,
        **row_metadata: Any,
    ) -> None:
        row_metadata = {"label": label, **row_metadata}
        row_metadata = {name: values for name, values in row_metadata.items() if values is not None}
        unexpected_names = row_metadata.keys() - {*ROW_METADATA_FIELDS, *_SPLIT_FIELDS}
        if unexpected_names:
            raise TypeError(
                f"{min(unexpected_names)} is not supported with Dask; "
                f"the supported row metadata is {ROW_METADATA_FIELDS}"
            )
        if not is_dask(data) or data.ndim != 2:
            raise TypeError(
                f"X must be a 2-D Dask array or a Dask frame, not {type(data).__name__}"
            )
        self.client = get_current_client(client)
        self.missing = missing
        self.max_bin = max_bin
        self.has_ref = ref is not None
        self.feature_names = feature_names
        self.feature_types = feature_types
        self.feature_weights = None
        if feature_weights is not None:
            n_columns = len(data.columns) if hasattr(data, "columns") else data.shape[1]
            self.feature_weights = label_validation.validate_feature_weights(
                feature_weights, n_columns
            )

        fields, partitions, n_rows = _persist_aligned(self.client, {"data": data, **row_metadata})
        if n_rows == 0:
            raise ValueError("X has 0 sample(s) while a minimum of 1 is required.")
        self.data = fields["data"]
        self.base_margin = fields.get("base_margin")
        self.n_rows = n_rows

        first_futures = list(partitions[0].values())
        empty_values = _map_and_gather(
            self.client, _take_rows, first_futures, row_indices=np.empty(0, np.intp)
        )
        self.empty_partition = dict(zip(partitions[0], empty_values, strict=True))
        if "qid" in fields:
            self.partition_groups = _group_partitions_by_query(self.client, partitions)
        else:
            self.partition_groups = [[partition] for partition in partitions]

    def num_row(self) -> int:
        """Return the number of rows.

        Returns
        -------
        int
            The total over all partitions.

        Examples
        --------
        >>> DaskDMatrix(client, X, y).num_row()  # doctest: +SKIP
        100
        """
        return self.n_rows

    def assign_workers(self, allowed_addresses: list[str] | None) -> list[str]:
        """Return the address of the assigned worker of each partition group.

        A group is assigned to an allowed worker that holds its data or, if there is none, to any
        allowed worker. Among those, the worker with the fewest groups is selected. None allows
        all workers.
        """
        futures = [
            future
            for group in self.partition_groups
            for partition in group
            for future in partition.values()
        ]
        wait_for_futures(self.client, futures)
        data_futures = [group[0]["data"] for group in self.partition_groups]
        addresses_by_key = self.client.who_has(data_futures)
        group_counts: Counter[str] = Counter()
        assigned_addresses = []
        for future in data_futures:
            holder_addresses = [
                address
                for address in addresses_by_key.get(future.key, ())
                if allowed_addresses is None or address in allowed_addresses
            ]
            candidates = sorted(holder_addresses or allowed_addresses or self.client.nthreads())
            if not candidates:
                raise RuntimeError("The Dask cluster has no workers")
            assigned_address = min(candidates, key=group_counts.__getitem__)
            assigned_addresses.append(assigned_address)
            group_counts[assigned_address] += 1
        return assigned_addresses

    def get_worker_assignment(
        self, assigned_addresses: list[str], worker_address: str
    ) -> tuple[PartitionAssignment, list[PartitionGroup]]:
        """Return one worker's metadata and groups, for a result of ``assign_workers``."""
        group_indices = [
            index for index, address in enumerate(assigned_addresses) if address == worker_address
        ]
        assignment = PartitionAssignment(
            n_partitions=len(assigned_addresses),
            partition_indices=group_indices,
            empty_partition=self.empty_partition,
            feature_names=self.feature_names,
            feature_types=self.feature_types,
        )
        return assignment, [self.partition_groups[index] for index in group_indices]
