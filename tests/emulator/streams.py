"""Emulated streams. Operations are deferred until a synchronization, the worst case on a GPU.

The default stream runs operations immediately, so a fault is raised by the launch that caused it.
"""

import threading
from types import SimpleNamespace

_thread_state = threading.local()


class CaptureError(RuntimeError):
    """An operation that stream capture does not permit."""


class Stream:
    """A queue of callables, with the interface of ``cupy.cuda.Stream``."""

    def __init__(self, non_blocking=False, is_eager=False):
        self._queue = []
        self._is_eager = is_eager
        self._captured_operations = None  # a list during capture

    @property
    def ptr(self):
        return self

    @property
    def done(self):
        return not self._queue

    def __enter__(self):
        _get_stream_stack().append(self)
        return self

    def __exit__(self, *exception_info):
        _get_stream_stack().pop()

    def check_not_capturing(self, description):
        if self._captured_operations is not None:
            raise CaptureError(f"{description} during stream capture")

    def enqueue(self, operation):
        if self._is_eager:
            operation()
        elif self._captured_operations is not None:
            self._captured_operations.append(operation)
        else:
            self._queue.append(operation)

    def synchronize(self):
        self.check_not_capturing("synchronizing")
        while self._queue:
            self._queue.pop(0)()

    def record(self, event):
        event.stream = self
        return event

    def wait_event(self, event):
        """Fork from a capturing stream, or join a branch, which then runs before earlier ones."""
        source = event.stream
        assert source._captured_operations is not None, "only waits in a capture are emulated"
        if self._captured_operations is None:
            self._captured_operations = []
        else:
            self._captured_operations[:0] = source._captured_operations
            source._captured_operations = None

    def begin_capture(self):
        if self._is_eager:
            raise CaptureError("cannot capture on the default stream")
        self._captured_operations = []

    def end_capture(self):
        operations = self._captured_operations
        self._captured_operations = None

        def launch(stream):
            for operation in operations:
                stream.enqueue(operation)

        return SimpleNamespace(graph=operations, launch=launch)


_DEFAULT_STREAM = Stream(is_eager=True)


def _get_stream_stack():
    return _thread_state.__dict__.setdefault("stack", [_DEFAULT_STREAM])


def get_current_stream():
    """Return the calling thread's current stream."""
    return _get_stream_stack()[-1]
