"""Every use of a private or undocumented API of ``dask`` and ``distributed``.

Review this module before raising the upper bound on the Dask version.
"""

import asyncio
from typing import Any, Protocol

import distributed
from distributed.comm import connect
from distributed.protocol import Serialized


def get_collection_meta(collection: Any) -> Any:
    """Return the empty frame or array that has the columns and dtypes of a Dask collection."""
    return collection._meta


def get_partition_futures(persisted_collection: Any) -> list:
    """Return the existing futures of a persisted collection, in partition order.

    This relies on partition keys having the form ``(name, *block_index)``. Submitting new tasks
    for the partitions instead could move them to other workers.
    """
    futures = distributed.futures_of(persisted_collection)
    return sorted(futures, key=lambda future: future.key[1:])


def has_unrunnable_task(keys: list, dask_scheduler: Any) -> bool:
    """Return whether no worker may run one of the tasks ``keys`` or a pending dependency of them.

    An example is a task restricted to a failed worker. In a cluster without workers, only tasks
    that are restricted to named workers count, since the others wait for the first worker. Call
    through ``Client.run_on_scheduler``, which binds ``dask_scheduler`` by name.
    """
    pending_tasks = {dask_scheduler.tasks.get(key) for key in keys} - {None}
    visited_tasks = set()
    while pending_tasks and dask_scheduler.unrunnable:
        task = pending_tasks.pop()
        visited_tasks.add(task)
        is_pinned = task.worker_restrictions and not task.loose_restrictions
        if task.state == "no-worker" and (dask_scheduler.workers or is_pinned):
            return True
        pending_tasks |= set(task.waiting_on or ()) - visited_tasks
    return False


def get_worker_thread_count(worker: Any) -> int:
    return worker.state.nthreads


def get_worker_event_loop(worker: Any) -> asyncio.AbstractEventLoop:
    return worker.loop.asyncio_loop


def get_current_task_state(worker: Any) -> Any:
    """Return the worker's record of the task on the calling thread, for ``is_task_canceled``."""
    return worker.state.tasks[worker.get_current_task()]


def is_task_canceled(task_state: Any) -> bool:
    return task_state.state == "cancelled"


class WorkerConnection:
    """A Dask comm between two workers. Use it only on the worker's event loop."""

    def __init__(self, comm: Any) -> None:
        self._comm = comm

    async def call_remote_handler(self, operation: str, **arguments: Any) -> None:
        """Pass this connection and ``arguments`` to the remote handler of ``operation``."""
        await self._comm.write({"op": operation, "reply": False, **arguments})

    async def write_flag(self, flag: bool) -> None:
        await self._comm.write(flag)

    async def read_flag(self) -> bool:
        return await self._comm.read()

    async def write_frames(self, frames: list[memoryview]) -> None:
        """Send byte buffers without serializing them."""
        await self._comm.write(Serialized({}, frames))

    async def read_frames(self) -> list:
        """Receive the buffers of one ``write_frames`` call. Raise ``OSError`` once closed."""
        message = await self._comm.read()
        return message.frames

    async def close(self) -> None:
        """Flush pending writes, and close the connection."""
        await self._comm.close()

    def abort(self) -> None:
        """Close the connection immediately, discarding pending writes."""
        self._comm.abort()


async def connect_to_worker(worker: Any, address: str) -> WorkerConnection:
    """Open a connection from ``worker`` to ``address``, with the cluster's security settings."""
    comm = await connect(address, **worker.connection_args)
    # Dask sizes each message to decide whether to offload it, which is slower than framing it.
    comm.allow_offload = False
    return WorkerConnection(comm)


class WorkerHandler(Protocol):
    """The receiving side of ``WorkerConnection.call_remote_handler``."""

    async def handle_connection(
        self, connection: WorkerConnection, *arguments: Any, **keywords: Any
    ) -> None: ...


class _HandlerAdapter:
    """Adapts a ``WorkerHandler`` to the calling convention of ``Worker.handlers``."""

    def __init__(self, handler: WorkerHandler) -> None:
        self.handler = handler

    async def handle_comm(self, comm: Any, **arguments: Any) -> None:
        # Dask passes the connection only to a parameter named `comm`.
        comm.deserialize = False
        await self.handler.handle_connection(WorkerConnection(comm), **arguments)


def register_handler(worker: Any, operation: str, handler: WorkerHandler) -> Any:
    """Register ``handler`` unless ``operation`` already has one. Return the registered handler.

    A handler is never replaced, because Dask holds a reference to every handler that it has called.
    """
    method = worker.handlers.setdefault(operation, _HandlerAdapter(handler).handle_comm)
    return method.__self__.handler
