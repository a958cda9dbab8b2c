"""Compile CUDA source with g++, and cache the libraries on disk by a hash of the source."""

import ctypes
import hashlib
import re
import subprocess
import uuid
from functools import cache
from pathlib import Path

_SOURCE_DIRECTORY = Path(__file__).parent
_CACHE_DIRECTORY = _SOURCE_DIRECTORY.parents[1] / "build" / "emulator"
_COMMON_FLAGS = ["-std=c++17", "-O1", "-shared", "-fPIC", "-fno-strict-aliasing", "-w"]
_SANITIZER_FLAGS = [
    "-fsanitize=alignment,bounds,shift,signed-integer-overflow,float-cast-overflow",
    "-fsanitize-undefined-trap-on-error",
]


def _build_library(source, flags):
    """Return the path of the shared library, and compile it unless it is cached."""
    digest = hashlib.sha256(repr((source, flags)).encode()).hexdigest()
    path = _CACHE_DIRECTORY / f"{digest[:20]}.so"
    if not path.exists():
        _CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
        temporary_path = path.with_suffix(f".{uuid.uuid4().hex}")
        command = ["g++", *_COMMON_FLAGS, *flags, "-x", "c++", "-", "-o", temporary_path]
        process = subprocess.run(command, input=source, capture_output=True, text=True)
        if process.returncode:
            raise RuntimeError(process.stderr)
        temporary_path.replace(path)
    return path


@cache
def load_runtime():
    """Load runtime.cpp, and make its symbols visible to the kernel libraries."""
    path = _build_library((_SOURCE_DIRECTORY / "runtime.cpp").read_text(), ["-O2"])
    # PyDLL holds the GIL during calls, so two Python threads cannot launch concurrently.
    library = ctypes.PyDLL(path, ctypes.RTLD_GLOBAL)
    library.emulator_launch.restype = ctypes.c_char_p
    return library


def compile_kernels(code, options):
    """Return a library that has an entry point ``run_<name>`` for each kernel in ``code``."""
    load_runtime()
    entry_points = [
        f'extern "C" void run_{name}(void** arguments) {{ call_kernel({name}, arguments); }}'
        for name in re.findall(r"^KERNEL\(\w+\) (\w+)", code, re.MULTILINE)
    ]
    header = (_SOURCE_DIRECTORY / "cuda.h").read_text()
    # Like NVRTC, fuse multiply-adds unless `options` forbids it.
    fma_flags = ["-ffp-contract=off"] if "--fmad=false" in options else ["-O2", "-march=native"]
    source = "\n".join([header, code, *entry_points])
    return ctypes.CDLL(_build_library(source, _SANITIZER_FLAGS + fma_flags))
