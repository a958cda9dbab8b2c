"""A hash of the source that compiled code is built from, for keys of on-disk caches."""

import hashlib
from functools import cache
from pathlib import Path

# Compiled loops and kernels inline functions, constants and struct layouts from these packages.
COMPILED_PACKAGES = (
    "backends",
    "codegen",
    "data",
    "explain",
    "formulas",
    "metrics",
    "model",
    "objectives",
    "parameters",
    "training",
    "tree",
    "utils",
)


@cache
def compute_source_hash() -> str:
    package_directory = Path(__file__).parents[1]
    digest = hashlib.sha256()
    for package in COMPILED_PACKAGES:
        for path in sorted((package_directory / package).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:12]
