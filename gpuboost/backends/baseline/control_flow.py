"""Loops, branches and variables for a kernel. Python runs each body once, to trace it."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from gpuboost.codegen.tracer import Trace

ACTIVE_TRACE: ContextVar[Trace] = ContextVar("active_trace")


def create_variable(value: Any) -> Any:
    """Return a copy of ``value`` that ``assign_variable`` may change."""
    return ACTIVE_TRACE.get().declare_variable(value)


def assign_variable(variable: Any, value: Any) -> None:
    trace = variable.trace
    typed_value = trace.ensure_typed_symbol(value, variable.dtype)
    trace.record_operation("assign", variable.dtype, variable, typed_value)


def iter_range(*bounds: Any) -> Iterator[Any]:
    """Loop over ``range(end)`` or ``range(begin, end)`` in int64. The body must not ``break``."""
    trace = ACTIVE_TRACE.get()
    begin, end = (create_variable(bound).astype(np.int64) for bound in (0, *bounds)[-2:])
    yield begin + trace.record_operation("loop", np.int64, end - begin)
    trace.record_operation("end", np.int64)


@contextmanager
def branch_if(condition: Any) -> Iterator[None]:
    """Run the body only if ``condition`` holds. Values computed in it are not valid afterward."""
    trace = ACTIVE_TRACE.get()
    trace.record_operation("branch", np.int64, create_variable(condition))
    yield
    trace.record_operation("end", np.int64)


def add_to_element(array: Any, index: Any, addend: Any) -> None:
    """Trace ``array[index] += addend``."""
    array[index] = array[index] + addend
