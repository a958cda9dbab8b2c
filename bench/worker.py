"""Run calls in a child process that is replaced after an exception, a crash or a timeout."""

import multiprocessing
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any


class WorkerError(Exception):
    """The call raised an exception, exceeded its timeout or terminated the child process."""


def _serve_calls(connection: Connection) -> None:
    """Run each function received on ``connection``, and reply with (result, error message)."""
    while True:
        function = connection.recv()
        try:
            connection.send((function(), None))
        except Exception as error:
            traceback.print_exc(limit=-3)
            connection.send((None, f"{type(error).__name__}: {error}"))


class Worker:
    """A child process that starts at the first call.

    A CUDA error can corrupt the context, so no process is reused after a failure.
    """

    def __init__(self) -> None:
        self._process: Any = None

    def _start_process(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._connection, child_connection = context.Pipe()
        self._process = context.Process(target=_serve_calls, args=(child_connection,), daemon=True)
        self._process.start()
        child_connection.close()  # so that a crash raises EOFError in the parent

    def call(self, function: Callable[[], Any], timeout_seconds: float) -> Any:
        """Return the result of the picklable ``function``, or raise ``WorkerError``."""
        if self._process is None:
            self._start_process()
        try:
            self._connection.send(function)
            if self._connection.poll(timeout_seconds):
                result, error_message = self._connection.recv()
                if error_message is None:
                    return result
            else:
                error_message = f"timeout after {timeout_seconds:.3g} s"
        except (EOFError, OSError):
            self._process.join(1)
            error_message = f"the process exited with code {self._process.exitcode}"
        self.close()
        raise WorkerError(error_message)

    def close(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.join(10)
            self._connection.close()
            self._process = None
