"""The disk cache of the Numba backend's loops, and what happens on a miss. No Numba is imported."""

import contextlib
import os
import sys
import time
from collections.abc import Iterator
from contextvars import ContextVar
from functools import cache
from hashlib import sha256
from importlib import metadata
from pathlib import Path

from gpuboost.utils.disk_cache import DEFAULT_CACHE_DIRECTORY, read_cache_entry, write_cache_entry
from gpuboost.utils.source_hash import compute_source_hash
from gpuboost.utils.terminal import print_status

# A marker is an empty cache entry. These record that the loops which grow a tree are cached, and
# that everything which `compile_kernels` compiles is.
TRAINING_MARKER = "training"
COMPLETE_MARKER = "complete"

_CODEGEN_VARIABLES = ("NUMBA_CPU_NAME", "NUMBA_CPU_FEATURES", "NUMBA_OPT", "NUMBA_BOUNDSCHECK")

# The `time.monotonic` value after which a cache miss raises `CompilationDeferred`.
COMPILATION_DEADLINE: ContextVar[float] = ContextVar("deadline", default=float("inf"))
compiling_thread_ids: list[int] = []  # an entry for each function that Numba is compiling


class CompilationDeferred(Exception):
    """A loop is not cached, and ``COMPILATION_DEADLINE`` has passed."""


@cache
def _get_cache_name() -> str:
    """Return a directory name that identifies all that the machine code depends on."""
    import llvmlite.binding as llvm

    settings = [os.environ.get(name) for name in _CODEGEN_VARIABLES]
    cpu_name = settings[0] or llvm.get_host_cpu_name()
    cpu_features = settings[1]
    if cpu_features is None and cpu_name != "generic":
        cpu_features = llvm.get_host_cpu_features().flatten()
    versions = [sys.implementation.cache_tag, *map(metadata.version, ("numba", "llvmlite"))]
    key = repr((versions, settings, llvm.get_process_triple(), cpu_name, cpu_features))
    return f"loops-{compute_source_hash()}-{sha256(key.encode()).hexdigest()[:8]}"


def get_cache_directories() -> list[Path]:
    """Return the directories to read, in order. The first writable one is written."""
    names = "NUMBA_CACHE_DIR", "GPUBOOST_CACHE_DIR"
    roots = [os.environ[name] for name in names if os.environ.get(name)]
    roots = roots or [str(Path(__file__).with_name("__pycache__"))]
    return [
        Path(os.path.expanduser(root), _get_cache_name())
        for root in (*roots, DEFAULT_CACHE_DIRECTORY)
    ]


def has_cached_loops() -> bool:
    return any(any(directory.glob("*.nbc")) for directory in get_cache_directories())


def has_marker(name: str) -> bool:
    return read_cache_entry(get_cache_directories(), name) is not None


def write_marker(name: str) -> Path | None:
    """Return the directory that was written, or None if none is writable."""
    return write_cache_entry(get_cache_directories(), name, b"")


@cache
def record_training_loops() -> None:
    if not has_marker(TRAINING_MARKER):
        write_marker(TRAINING_MARKER)


@contextlib.contextmanager
def limit_compilation(seconds: float) -> Iterator[None]:
    """Raise ``CompilationDeferred`` instead of starting to compile a loop after ``seconds``."""
    token = COMPILATION_DEADLINE.set(time.monotonic() + seconds)
    try:
        yield
    finally:
        COMPILATION_DEADLINE.reset(token)


@cache
def report_compilation() -> None:
    """Say once why the process is waiting."""
    print_status(
        "gpuboost is compiling its CPU loops, once. `gpuboost compile` does it in advance."
    )


def handle_cache_miss(entry_name: str) -> None:
    for directory in get_cache_directories():
        if os.path.exists(directory / entry_name):  # it is damaged, so the cache needs repair
            with contextlib.suppress(OSError):
                (directory / COMPLETE_MARKER).unlink()
    if time.monotonic() >= COMPILATION_DEADLINE.get():
        raise CompilationDeferred
    report_compilation()
