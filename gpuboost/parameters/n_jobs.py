"""Convert ``n_jobs`` to a thread count."""

from functools import cache

import joblib

from gpuboost.parameters.config import get_config
from gpuboost.parameters.validation import validate_integer

_count_available_cores = cache(joblib.cpu_count)  # respects affinity and container limits


def resolve_thread_count(n_jobs: int | None) -> int:
    """0 and -1 mean every available core, and -2 all but one. None is the global ``nthread``."""
    if n_jobs is None:
        n_jobs = get_config()["nthread"]
    if validate_integer("n_jobs", n_jobs, -1024, 1024) == 0:
        return _count_available_cores()
    if n_jobs > 0:
        return int(n_jobs)
    return max(_count_available_cores() + 1 + int(n_jobs), 1)
