"""Fixtures for the backends and the training cases."""

import pytest

from gpuboost.backends.numba import NumbaBackend
from gpuboost.backends.numpy import NumpyBackend
from tests.backends.primitives.driver import CASES


@pytest.fixture
def numpy_backend():
    """The reference backend, with its context active."""
    backend = NumpyBackend()
    with backend.activate_context():
        yield backend


@pytest.fixture(params=["numpy", "cpu:1", "cpu:3", "emulator", "gpu"])
def backend(request, monkeypatch):
    """Each backend, with its context active. The number after "cpu:" is the thread count."""
    name, _, n_threads = request.param.partition(":")
    if name == "numpy":
        backend = NumpyBackend()
    elif name == "cpu":
        # Small inputs would otherwise run on one thread.
        monkeypatch.setattr(NumbaBackend, "min_nanoseconds_per_thread", 1.0)
        backend = NumbaBackend(int(n_threads))
    else:
        backend = request.getfixturevalue(name)
    with backend.activate_context():
        yield backend


@pytest.fixture(params=CASES)
def case(request):
    """Each of ``CASES``."""
    return CASES[request.param]
