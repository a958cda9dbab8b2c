"""Trace a formula into a list of typed instructions.

The formula is called on ``Symbol`` objects that follow NumPy's type promotion rules, so a Python
literal takes the dtype of the other operand, exactly as it does when the formula runs on arrays.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Annotated, Any, NamedTuple, TypeVar, get_type_hints

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from gpuboost.codegen import structs

# Annotations for a formula's arguments: a NumPy array, a scalar or a Symbol of that dtype.
Bool = Annotated[Any, np.dtype("?")]
F32 = Annotated[Any, np.dtype("f4")]
F64 = Annotated[Any, np.dtype("f8")]
I32 = Annotated[Any, np.dtype("i4")]
I64 = Annotated[Any, np.dtype("i8")]
U32 = Annotated[Any, np.dtype("u4")]
U64 = Annotated[Any, np.dtype("u8")]
TreeParams = Annotated[Any, structs.TREE_PARAMS]
LossParams = Annotated[Any, structs.LOSS_PARAMS]

# Annotations for the flat arrays that an elementwise kernel indexes.
U8Array = Annotated[Any, np.dtype("u1"), "array"]
F32Array = Annotated[Any, np.dtype("f4"), "array"]
F64Array = Annotated[Any, np.dtype("f8"), "array"]
I32Array = Annotated[Any, np.dtype("i4"), "array"]
I64Array = Annotated[Any, np.dtype("i8"), "array"]
U32Array = Annotated[Any, np.dtype("u4"), "array"]
U64Array = Annotated[Any, np.dtype("u8"), "array"]
LossParamsArray = Annotated[Any, structs.LOSS_PARAMS, "array"]
FeatureArray = Annotated[Any, structs.FEATURE, "array"]
TreeParamsArray = Annotated[Any, structs.TREE_PARAMS, "array"]
RoundStateArray = Annotated[Any, structs.ROUND_STATE, "array"]
NodeArray = Annotated[Any, structs.NODE, "array"]

# The operator for each binary ufunc, by the ufunc's name.
INFIX_OPERATORS = {
    "add": "+", "subtract": "-", "multiply": "*", "divide": "/",
    "less": "<", "less_equal": "<=", "greater": ">", "greater_equal": ">=",
    "equal": "==", "not_equal": "!=",
    "bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^",
    "left_shift": "<<", "right_shift": ">>",
    "floor_divide": "//", "remainder": "%",  # only for non-negative integers
}  # fmt: skip
# A formula may use only these ufuncs, np.where, .astype, .view, indexing, `repeat_step`
# and `run_if`.
SUPPORTED_OPERATIONS = {*INFIX_OPERATORS, "negative", "absolute", "rint", "sqrt"}

Formula = Callable[..., Any]
FORMULA_REGISTRY: dict[str, Formula] = {}  # the functions decorated with `formula`, by name
_Function = TypeVar("_Function", bound=Formula)


def formula(function: _Function) -> _Function:
    """Register ``function``, so that CUDA kernels can call it by its name."""
    registered_function = FORMULA_REGISTRY.setdefault(function.__name__, function)
    if registered_function.__module__ != function.__module__:
        raise ValueError(
            f"The formula name {function.__name__!r} in {function.__module__} is already "
            f"registered by {registered_function.__module__}"
        )
    return function


@cache
def bind_formula(function: Formula, **formulas: Formula) -> Formula:
    """Return ``function`` with ``formulas`` bound to its keyword parameters.

    The result's name and module form a key of Numba's disk cache. They include the qualified name
    and the module of every component, because methods of different classes can have the same name.
    """
    components = [function, *formulas.values()]
    qualified_names = "_".join(component.__qualname__ for component in components)
    bound_formula: Any = partial(function, **formulas)
    bound_formula.__name__ = re.sub(r"\W", "_", qualified_names)  # emitted as an identifier
    bound_formula.__qualname__ = qualified_names
    bound_formula.__module__ = "_".join(component.__module__ for component in components)
    return bound_formula


@dataclass
class Trace:
    """A formula's arguments, its instructions in execution order, and its results."""

    name: str
    arguments: list[Symbol | SymbolicArray] = field(default_factory=list)
    instructions: list[Symbol] = field(default_factory=list)
    results: list[Symbol] = field(default_factory=list)

    def record_operation(self, operation: str, dtype: Any, *operands: Any) -> Symbol:
        """Append an instruction, and return the symbol of its result."""
        name = f"t{len(self.instructions)}"
        instruction = Symbol(self, name, np.dtype(dtype), operation, operands)
        self.instructions.append(instruction)
        return instruction

    def declare_variable(self, value: Any) -> Symbol:
        """Return a copy of ``value`` that a loop may assign to."""
        dtype = np.dtype(_get_operand_type(value))
        return self.record_operation("variable", dtype, self.ensure_typed_symbol(value, dtype))

    def ensure_typed_symbol(self, value: Any, dtype: np.dtype) -> Symbol:
        """Convert a literal to a constant of ``dtype``. A symbol must already have that dtype."""
        if not isinstance(value, Symbol):
            return self.record_operation("constant", dtype, dtype.type(value).item())
        if value.dtype != dtype:
            raise TypeError(f"{self.name} mixes {value.dtype} with {dtype}: convert with .astype")
        return value


def _get_operand_type(value: Any) -> Any:
    """Return the dtype of a symbol or a NumPy scalar, or the Python type of a literal."""
    return getattr(value, "dtype", type(value))


class Symbol(NDArrayOperatorsMixin):
    """A scalar or a struct in a trace: an argument, or ``operation`` applied to ``operands``."""

    def __init__(
        self, trace: Trace, name: str, dtype: np.dtype, operation: str = "", operands: tuple = ()
    ) -> None:
        self.trace = trace
        self.name = name
        self.dtype = dtype
        self.operation = operation
        self.operands = operands

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Symbol:
        if ufunc.__name__ not in SUPPORTED_OPERATIONS or method != "__call__" or kwargs:
            raise TypeError(f"{self.trace.name} uses np.{ufunc.__name__}, which is not portable")
        input_types = [_get_operand_type(value) for value in inputs]
        *operand_dtypes, result_dtype = ufunc.resolve_dtypes((*input_types, None))
        operands = map(self.trace.ensure_typed_symbol, inputs, operand_dtypes)
        return self.trace.record_operation(ufunc.__name__, result_dtype, *operands)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Symbol:
        if function is not np.where:
            raise TypeError(f"{self.trace.name} uses np.{function.__name__}, which is not portable")
        condition, *branches = args
        dtype = np.result_type(*(getattr(branch, "dtype", branch) for branch in branches))
        operands = [self.trace.ensure_typed_symbol(branch, dtype) for branch in branches]
        return self.trace.record_operation("where", dtype, condition, *operands)

    def astype(self, dtype: Any) -> Symbol:
        return self.trace.record_operation("astype", dtype, self)

    def view(self, dtype: Any) -> Symbol:
        return self.trace.record_operation("view", dtype, self)

    def __getitem__(self, field_name: str) -> Symbol:
        return self.trace.record_operation("field", self.dtype[field_name], self, field_name)

    def __bool__(self) -> bool:
        raise TypeError(f"{self.trace.name} branches on a traced value: use np.where")


class SymbolicArray:
    """A flat array argument in a trace. For structs, ``array["field"]`` is a view of one field."""

    def __init__(self, trace: Trace, name: str, dtype: np.dtype, field_name: str = "") -> None:
        self.trace = trace
        self.name = name
        self.dtype = dtype
        self.field_name = field_name

    def _to_index_symbol(self, index: Any) -> Symbol:
        if isinstance(index, Symbol):
            return index
        return self.trace.ensure_typed_symbol(index, np.dtype("i8"))

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, str):
            return SymbolicArray(self.trace, self.name, self.dtype, index)
        element = self.trace.record_operation(
            "load", self.dtype, self, self._to_index_symbol(index)
        )
        return element[self.field_name] if self.field_name else element

    def __setitem__(self, index: Any, value: Any) -> None:
        index_symbol = self._to_index_symbol(index)
        dtype = self.dtype[self.field_name] if self.field_name else self.dtype
        value_symbol = self.trace.ensure_typed_symbol(value, dtype)
        member = f".{self.field_name}" if self.field_name else ""
        self.trace.record_operation("store", dtype, self, index_symbol, value_symbol, member)


def _trace_loop(
    trace: Trace, n_iterations: Any, step: Formula, state: tuple, invariants: tuple
) -> tuple:
    """Record ``repeat_step`` as a loop, and return the variables that hold its final state."""
    variables = tuple(trace.declare_variable(value) for value in state)
    iteration = trace.record_operation("loop", np.int64, trace.declare_variable(n_iterations))
    # All results are copied before any is assigned, because a result may be another variable.
    results = [trace.declare_variable(value) for value in step(iteration, *variables, *invariants)]
    for variable, result in zip(variables, results, strict=True):
        typed_result = trace.ensure_typed_symbol(result, variable.dtype)
        trace.record_operation("assign", variable.dtype, variable, typed_result)
    trace.record_operation("end", np.int64)
    return variables


def _run_vectorized_loop(
    n_iterations: Any, step: Formula, state: tuple, invariants: tuple
) -> tuple:
    """Run ``repeat_step`` on NumPy arrays, each iteration on the items that are still active."""
    iteration_counts, *arrays = np.broadcast_arrays(n_iterations, *state, *invariants)
    state_arrays = [array.copy() for array in arrays[: len(state)]]
    invariant_arrays = arrays[len(state) :]
    active_indices = np.arange(len(iteration_counts))
    for iteration in range(iteration_counts.max(initial=0)):
        active_indices = active_indices[iteration_counts[active_indices] > iteration]
        arguments = [array[active_indices] for array in state_arrays + invariant_arrays]
        results = step(np.int64(iteration), *arguments)
        for state_array, result in zip(state_arrays, results, strict=True):
            state_array[active_indices] = result
    return tuple(state_arrays)


def repeat_step(n_iterations: Any, step: Formula, state: tuple, *invariants: Any) -> tuple:
    """Run ``state = step(iteration, *state, *invariants)`` in a loop, and return the final state.

    ``n_iterations`` may vary by item. On NumPy arrays, ``step`` receives only the items that are
    still active, so every value that varies by item must be passed in ``state`` or ``invariants``
    and not captured in its closure.
    """
    for value in (n_iterations, *state, *invariants):
        if isinstance(value, Symbol):
            return _trace_loop(value.trace, n_iterations, step, state, invariants)
    return _run_vectorized_loop(n_iterations, step, state, invariants)


def run_if(condition: Any, body: Formula, *arguments: Any) -> None:
    """Run ``body(*arguments)``, which stores its results, for the items that meet ``condition``.

    As in ``repeat_step``, every value that varies by item must be passed in ``arguments``.
    """

    def run_body(iteration: Any, *values: Any) -> tuple:
        body(*values)
        return ()

    repeat_step(np.where(condition, 1, 0), run_body, (), *arguments)


class FormulaArgument(NamedTuple):
    """A parameter of a formula. For an array, ``dtype`` is the element type."""

    name: str
    dtype: np.dtype
    is_array: bool


@cache
def get_formula_arguments(function: Formula) -> list[FormulaArgument]:
    """Return the parameters that are annotated with a dtype, which excludes bound formulas."""
    unbound_function = getattr(function, "func", function)
    arguments = []
    for name, hint in get_type_hints(unbound_function, include_extras=True).items():
        if name != "return" and hasattr(hint, "__metadata__"):
            dtype, *markers = hint.__metadata__
            arguments.append(FormulaArgument(name, dtype, is_array="array" in markers))
    return arguments


def trace_formula(function: Formula) -> Trace:
    """Call ``function`` on symbolic arguments, and return the recorded operations."""
    trace = Trace(function.__name__)
    for name, dtype, is_array in get_formula_arguments(function):
        argument_class = SymbolicArray if is_array else Symbol
        trace.arguments.append(argument_class(trace, name, dtype))
    results = function(*trace.arguments)
    if isinstance(results, tuple):
        trace.results = list(results)
    elif results is not None:
        trace.results = [results]
    return trace
