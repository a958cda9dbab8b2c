"""Entry point of the ``gpuboost`` command: dependency check, signal handling and error reporting.

The module that implements a command is imported only when that command runs.
"""

import os
import signal
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec

from gpuboost.cli.messages import format_error, print_diagnostic

_REQUIRED_PACKAGES = ("duckdb", "pyarrow", "typer")
_TERMINATION_SIGNAL_NAMES = ("SIGINT", "SIGTERM", "SIGHUP")  # Windows has no SIGHUP


@contextmanager
def _handle_termination_signals() -> Iterator[None]:
    """Convert a termination signal into ``SystemExit(128 + signal_number)``, with no traceback.

    The handler raises an exception so that the stack unwinds and temporary files are removed. The
    signal is also recorded, because a library may convert that exception to another type. Signals
    that are ignored on entry stay ignored.
    """
    received_signals: list[int] = []

    def handle_signal(signal_number: int, frame: object) -> None:
        received_signals.append(signal_number)
        raise KeyboardInterrupt

    previous_handlers = {}
    for signal_number in signal.Signals:
        if signal_number.name not in _TERMINATION_SIGNAL_NAMES:
            continue
        if signal.getsignal(signal_number) != signal.SIG_IGN:
            previous_handlers[signal_number] = signal.signal(signal_number, handle_signal)
    try:
        yield
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
        if received_signals:
            raise SystemExit(128 + received_signals[0])


def _print_warning(message: Warning | str, *args: object, **kwargs: object) -> None:
    """Replace ``warnings.showwarning``: print the message without its source location."""
    print_diagnostic(str(message))


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit code.

    An error is printed to stderr as one line, or raised if ``GPUBOOST_TRACEBACK`` is set.

    Parameters
    ----------
    arguments : sequence of str, optional
        The command line without the program name. Defaults to ``sys.argv[1:]``.

    Returns
    -------
    int
        0 on success, 2 for a usage error that Typer detects, and 1 for any other error.
    """
    missing_packages = [name for name in _REQUIRED_PACKAGES if find_spec(name) is None]
    if missing_packages:
        print_diagnostic(
            "the command line requires packages that are not installed: "
            f"pip install {' '.join(missing_packages)}"
        )
        return 1
    if arguments is None:
        arguments = sys.argv[1:]
    command_line = list(arguments) or ["--help"]
    try:
        with _handle_termination_signals(), warnings.catch_warnings():
            from gpuboost.cli.app import app

            warnings.showwarning = _print_warning
            exit_code = app(command_line, prog_name="gpuboost", standalone_mode=False)
            sys.stdout.flush()
        return exit_code or 0
    except BrokenPipeError:
        # Python flushes stdout at exit, which would raise the same error again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except Exception as error:
        if os.environ.get("GPUBOOST_TRACEBACK"):
            raise
        print_diagnostic(f"error: {format_error(error)}")
        return getattr(error, "exit_code", 1)
