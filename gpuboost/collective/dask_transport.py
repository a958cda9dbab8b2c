"""Point-to-point messages between Dask workers, over Dask's ports and with its security settings.

A worker opens one connection per destination and fit. Messages arrive in order and are not
acknowledged. A closed connection signals the end of the stream to the receiver.
"""

import asyncio
import contextvars
from collections.abc import Callable
from concurrent.futures import Future
from queue import Empty, SimpleQueue
from typing import Any

from gpuboost.collective import dask_internals
from gpuboost.collective.communicator import CollectiveAborted
from gpuboost.collective.dask_internals import WorkerConnection

Message = bytes | memoryview  # a memoryview must have an item size of one byte

FIT_CANCELED_REASON = "the fit was canceled"

_HANDLER_OPERATION = "gpuboost"
_MAX_FRAME_BYTES = 8 << 20  # Dask's frame limit for WebSockets
_CANCELLATION_POLL_SECONDS = 1.0


class ReceiveQueues:
    """A worker's incoming messages for one fit, by sender address. None marks end of stream."""

    def __init__(self, sender_addresses: list[str]) -> None:
        self.queues_by_sender = {
            address: SimpleQueue[Message | None]() for address in sender_addresses
        }
        self.failure_reason: str | None = None

    def receive_message(self, sender_address: str, check_canceled: Callable[[], None]) -> Message:
        """Block until the next message arrives, calling ``check_canceled`` periodically.

        Raise ``CollectiveAborted`` at the end of the stream.
        """
        queue = self.queues_by_sender[sender_address]
        while True:
            try:
                message = queue.get(timeout=_CANCELLATION_POLL_SECONDS)
            except Empty:
                check_canceled()
                continue
            if message is None:
                raise CollectiveAborted(
                    self.failure_reason or f"the connection from {sender_address} was closed"
                )
            return message

    def close(self, reason: str) -> None:
        """End every stream. Only the first ``reason`` is recorded."""
        self.failure_reason = self.failure_reason or reason
        for queue in self.queues_by_sender.values():
            queue.put(None)


def _split_into_frames(message: Message) -> list[memoryview]:
    view = memoryview(message)
    offsets = range(0, len(view), _MAX_FRAME_BYTES)
    return [view[offset : offset + _MAX_FRAME_BYTES] for offset in offsets]


def _join_frames(frames: list) -> Message:
    return memoryview(frames[0]) if len(frames) == 1 else b"".join(frames)


class ConnectionHandler:
    """Routes a worker's incoming connections to receive queues. One instance serves all fits."""

    def __init__(self) -> None:
        self.receive_queues_by_fit: dict[str, ReceiveQueues] = {}

    async def handle_connection(
        self, connection: WorkerConnection, fit_id: str, sender_address: str
    ) -> None:
        """Reply whether ``fit_id`` is open, then queue messages until the connection closes."""
        queue = None
        receive_queues = self.receive_queues_by_fit.get(fit_id)
        if receive_queues is not None:
            queue = receive_queues.queues_by_sender[sender_address]
        try:
            await connection.write_flag(queue is not None)
            if queue is None:
                return
            while True:
                queue.put(_join_frames(await connection.read_frames()))
        except (OSError, TypeError):  # a closing WebSocket yields a frame that is not bytes
            return
        finally:
            if queue is not None:
                queue.put(None)
            await connection.close()


def get_receive_queues_by_fit(worker: Any) -> dict[str, ReceiveQueues]:
    """Return the worker's receive queues by fit ID, registering its handler on first use."""
    handler = dask_internals.register_handler(worker, _HANDLER_OPERATION, ConnectionHandler())
    return handler.receive_queues_by_fit


def open_receive_queues(fit_id: str, sender_addresses: list[str], dask_worker: Any) -> None:
    """Start accepting connections for ``fit_id``. ``Client.run`` binds ``dask_worker`` by name."""
    get_receive_queues_by_fit(dask_worker)[fit_id] = ReceiveQueues(sender_addresses)


def close_receive_queues(fit_id: str, dask_worker: Any) -> None:
    """Reject new connections for ``fit_id``, and abort its pending receives. Idempotent."""
    receive_queues = get_receive_queues_by_fit(dask_worker).pop(fit_id, None)
    if receive_queues is not None:
        receive_queues.close(FIT_CANCELED_REASON)


class Sender:
    """Sends one fit's messages from the task thread through the worker's event loop.

    ``on_failure`` is called with a description of the error when a connection fails.
    """

    def __init__(self, worker: Any, fit_id: str, on_failure: Callable[[str], None]) -> None:
        self.worker = worker
        self.fit_id = fit_id
        self.on_failure = on_failure
        self.event_loop = dask_internals.get_worker_event_loop(worker)
        self.queues_by_address: dict[str, asyncio.Queue] = {}

    async def _write_messages(self, address: str) -> None:
        """Connect to ``address``, and write its queued messages until None is dequeued."""
        queue = self.queues_by_address[address]
        connection = await dask_internals.connect_to_worker(self.worker, address)
        try:
            await connection.call_remote_handler(
                _HANDLER_OPERATION, fit_id=self.fit_id, sender_address=self.worker.address
            )
            is_accepted = await connection.read_flag()
            if not is_accepted:
                raise LookupError("the worker is no longer part of the fit")
            while (message := await queue.get()) is not None:
                await connection.write_frames(_split_into_frames(message))
            await connection.close()
        finally:
            connection.abort()

    def _open_connection(self, address: str) -> None:
        def start_writer() -> Future:
            return asyncio.run_coroutine_threadsafe(self._write_messages(address), self.event_loop)

        def report_failure(writer: Future) -> None:
            error = "canceled" if writer.cancelled() else writer.exception()
            if error:
                self.on_failure(f"the connection to {address} failed ({error})")

        self.queues_by_address[address] = asyncio.Queue()
        # In the task's context, Dask would retain metrics for every message until the fit ends.
        writer = contextvars.Context().run(start_writer)
        writer.add_done_callback(report_failure)

    def send_message(self, address: str, message: Message | None) -> None:
        """Queue ``message`` without blocking or copying it. None closes the connection."""
        if address not in self.queues_by_address:
            self._open_connection(address)
        self.event_loop.call_soon_threadsafe(self.queues_by_address[address].put_nowait, message)

    def close(self) -> None:
        """Close every connection after its queued messages have been written."""
        for address in self.queues_by_address:
            self.send_message(address, None)
