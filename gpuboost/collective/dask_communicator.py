"""The ``Communicator`` whose ranks are Dask workers."""

import contextlib
import math
import pickle
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from gpuboost.collective import dask_internals
from gpuboost.collective.communicator import CollectiveAborted, Communicator
from gpuboost.collective.dask_transport import (
    FIT_CANCELED_REASON,
    Message,
    Sender,
    get_receive_queues_by_fit,
)
from gpuboost.collective.nccl import NcclCommunicator, create_nccl_communicator


class _PickleCodec:
    """Encodes any picklable value. It has the same interface as ``IntegerSumCodec``."""

    def encode_message(self, value: Any, destination_rank: int) -> Message:
        return pickle.dumps(value, protocol=5)

    def decode_message(self, message: Message, template: Any) -> Any:
        return pickle.loads(message)


def _create_buffer_pair() -> deque[np.ndarray]:
    return deque([np.empty(0, np.uint8), np.empty(0, np.uint8)])


class IntegerSumCodec:
    """Encodes an int64 array, as int32 if every value is in range.

    Dask configures malloc to release large blocks immediately, so the page faults of a new array
    cost more than the copy. Each destination rank therefore has two send buffers, used
    alternately. A buffer is reused only after the destination has replied to the message in the
    other buffer, which implies that it has consumed the earlier one.
    """

    def __init__(self) -> None:
        self._buffers_by_rank = defaultdict[int, deque[np.ndarray]](_create_buffer_pair)

    def encode_message(self, sums: np.ndarray, destination_rank: int) -> Message:
        """Copy ``sums`` into the next send buffer of ``destination_rank``, and return a view."""
        is_in_int32_range = sums.min(initial=0) >= -(2**31) and sums.max(initial=0) < 2**31
        n_bytes = sums.nbytes // 2 if is_in_int32_range else sums.nbytes
        buffers = self._buffers_by_rank[destination_rank]
        buffers.rotate()
        if len(buffers[0]) < n_bytes:
            buffers[0] = np.empty(n_bytes, np.uint8)
        message = buffers[0][:n_bytes].data
        self.decode_message(message, sums)[...] = sums
        return message

    def decode_message(self, message: Message, template: np.ndarray) -> np.ndarray:
        """Return a view of ``message`` with the shape of the int64 array ``template``."""
        dtype = "<i4" if len(message) < template.nbytes else "<i8"
        return np.ndarray(template.shape, dtype, message)


class DaskCommunicator(Communicator):
    """One rank of a fit. Create it inside the Dask task, after ``open_receive_queues``.

    ``addresses`` lists the workers in rank order. ``traffic_counters`` holds the number of
    collective operations over Dask and the number of bytes that this rank sent in them.
    """

    def __init__(self, worker: Any, fit_id: str, addresses: list[str]) -> None:
        self.addresses = addresses
        self.rank = addresses.index(worker.address)
        self.world_size = len(addresses)
        self.traffic_counters: Counter[str] = Counter()
        self._task_state = dask_internals.get_current_task_state(worker)
        self._sum_codec = IntegerSumCodec()
        self._nccl: NcclCommunicator | None = None
        self._is_transport_selected = False
        receive_queues = get_receive_queues_by_fit(worker).get(fit_id)
        if receive_queues is None:
            raise CollectiveAborted(FIT_CANCELED_REASON)
        self.receive_queues = receive_queues
        self.sender = Sender(worker, fit_id, on_failure=receive_queues.close)

    def _check_canceled(self) -> None:
        """Raise ``CollectiveAborted`` if the task was canceled or a connection failed."""
        if dask_internals.is_task_canceled(self._task_state):
            self.receive_queues.close("the Dask task was canceled")
        if self.receive_queues.failure_reason:
            raise CollectiveAborted(self.receive_queues.failure_reason)

    def _allreduce_with_codec(
        self, value: Any, reduce_function: Callable, codec: _PickleCodec | IntegerSumCodec
    ) -> Any:
        """Allreduce by recursive doubling over the largest power-of-two group of ranks.

        An extra rank, outside that group, sends its value to rank ``rank - group_size`` and
        receives the result from it.
        """

        def send_value(local_value: Any, destination_rank: int) -> None:
            message = codec.encode_message(local_value, destination_rank)
            self.sender.send_message(self.addresses[destination_rank], message)
            self.traffic_counters["bytes"] += len(message)

        def receive_value(source_rank: int) -> Any:
            address = self.addresses[source_rank]
            message = self.receive_queues.receive_message(address, self._check_canceled)
            return codec.decode_message(message, value)

        self._check_canceled()
        self.traffic_counters["collectives"] += 1
        n_steps = self.world_size.bit_length() - 1
        group_size = 1 << n_steps
        if self.rank >= group_size:
            send_value(value, self.rank - group_size)
            return receive_value(self.rank - group_size)

        extra_rank = self.rank + group_size
        has_extra_rank = extra_rank < self.world_size
        if has_extra_rank:
            value = reduce_function(value, receive_value(extra_rank))
        for step in range(n_steps):
            partner_rank = self.rank ^ (1 << step)
            send_value(value, partner_rank)
            partner_value = receive_value(partner_rank)
            if self.rank < partner_rank:
                value = reduce_function(value, partner_value)
            else:
                value = reduce_function(partner_value, value)
        if has_extra_rank:
            send_value(value, extra_rank)
        return value

    def allreduce(self, value: Any, reduce_function: Callable[[Any, Any], Any]) -> Any:
        return self._allreduce_with_codec(value, reduce_function, _PickleCodec())

    def allreduce_sum_in_place(self, backend: Any, sums: Any) -> None:
        """Sum through NCCL if every rank can use it, else over Dask. The first call decides."""
        if self.world_size == 1:
            return
        if not self._is_transport_selected and not backend.is_host:
            self._nccl = create_nccl_communicator(backend, self, self._check_canceled)
        self._is_transport_selected = True
        if self._nccl is not None:
            self._nccl.allreduce_sum(sums.memory, math.prod(sums.shape), self._check_canceled)
            return
        host_sums = sums if backend.is_host else backend.download_array(sums)
        signed_sums = host_sums.view(np.int64)
        add_in_place = partial(np.add, out=signed_sums)
        signed_sums[...] = self._allreduce_with_codec(signed_sums, add_in_place, self._sum_codec)
        if not backend.is_host:
            backend.copy(backend.upload_array(host_sums), sums)

    def wait_for_nccl_ranks(self) -> None:
        """Run a barrier before ``close``, which would discard data that NCCL has not sent yet."""
        if self._nccl is not None:
            with contextlib.suppress(CollectiveAborted):  # this rank's model is already complete
                self.allreduce_any(False)

    def close(self) -> None:
        """Close the outgoing connections, and free the NCCL communicator."""
        self.sender.close()
        if self._nccl is not None:
            self._nccl.abort()
