"""Emit a formula as CUDA source, with an explicit type for every value."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from gpuboost.codegen.tracer import INFIX_OPERATORS, Formula, Symbol, SymbolicArray, trace_formula


def _get_operand_names(instruction: Symbol) -> list[Any]:
    """Return each operand's variable name. A literal or a field name is returned unchanged."""
    return [getattr(operand, "name", operand) for operand in instruction.operands]


def _emit_body(
    instructions: list[Symbol], emit_statement: Callable[[Symbol], str]
) -> Iterator[str]:
    """Yield one line for each instruction, indented by its loop depth."""
    depth = 1
    for instruction in instructions:
        yield "    " * depth + emit_statement(instruction)
        if instruction.operation == "loop":
            depth += 1
        elif instruction.operation == "end":
            depth -= 1


def get_cuda_type_name(dtype: np.dtype, structs: dict[str, np.dtype]) -> str:
    """Return the key of a structured ``dtype`` in ``structs``, or a type of ``common.cuh``."""
    if dtype.names is not None:
        return next(name for name, struct_dtype in structs.items() if struct_dtype == dtype)
    return "bool" if dtype.kind == "b" else f"{dtype.kind}{8 * dtype.itemsize}"


def _emit_cuda_expression(instruction: Symbol) -> str:
    operands = _get_operand_names(instruction)
    float_suffix = "f" if instruction.dtype == np.float32 else ""
    match instruction.operation:
        case "constant" if instruction.dtype.kind == "f":
            return float(operands[0]).hex() + float_suffix
        case "constant":
            integer_suffix = "ULL" if instruction.dtype.kind == "u" else "LL"
            return f"{int(operands[0])}{integer_suffix}"
        case "astype" | "variable":
            return operands[0]
        case "floor_divide":
            return f"{operands[0]} / {operands[1]}"
        case "field":
            return f"{operands[0]}.{operands[1]}"
        case "where":
            return f"{operands[0]} ? {operands[1]} : {operands[2]}"
        case "view":
            return f"bit_cast<{get_cuda_type_name(instruction.dtype, {})}>({operands[0]})"
        case "negative":
            return f"-{operands[0]}"
        case "absolute":
            return f"fabs{float_suffix}({operands[0]})"
        case operation if operation in INFIX_OPERATORS:
            return f"{operands[0]} {INFIX_OPERATORS[operation]} {operands[1]}"
        case operation:
            return f"{operation}{float_suffix}({operands[0]})"


def _emit_cuda_statement(structs: dict[str, np.dtype], instruction: Symbol) -> str:
    name = instruction.name
    operands = _get_operand_names(instruction)
    type_name = get_cuda_type_name(instruction.dtype, structs)
    match instruction.operation:
        case "load":
            if instruction.dtype.names:
                type_name += "&"  # a struct is not copied
            return f"[[maybe_unused]] const {type_name} {name} = {operands[0]}[{operands[1]}];"
        case "store":
            return f"{operands[0]}[{operands[1]}]{operands[3]} = {operands[2]};"
        case "loop":
            return f"for (i64 {name} = 0; {name} < {operands[0]}; ++{name}) {{"
        case "assign":
            return f"{operands[0]} = {operands[1]};"
        case "end":
            return "}"
        case _:
            expression = _emit_cuda_expression(instruction)
            return f"[[maybe_unused]] {type_name} {name} = ({type_name})({expression});"


def emit_cuda_source(function: Formula, name: str, structs: dict[str, np.dtype]) -> str:
    """Return the source of a CUDA device function called ``name``.

    A single result is returned, and several are written to trailing reference parameters.
    ``structs`` maps each CUDA struct name to its dtype.
    """
    trace = trace_formula(function)
    parameters = []
    for argument in trace.arguments:
        type_name = get_cuda_type_name(argument.dtype, structs)
        if isinstance(argument, SymbolicArray):
            parameters.append(f"{type_name}* {argument.name}")
        else:
            parameters.append(f"const {type_name}& {argument.name}")
    body = list(_emit_body(trace.instructions, partial(_emit_cuda_statement, structs)))
    if len(trace.results) == 1:
        return_type = get_cuda_type_name(trace.results[0].dtype, structs)
        body.append(f"  return {trace.results[0].name};")
    else:
        return_type = "void"
        for index, result in enumerate(trace.results):
            parameters.append(f"{get_cuda_type_name(result.dtype, structs)}& result{index}")
            body.append(f"  result{index} = {result.name};")
    return "\n".join([f"DEVICE {return_type} {name}({', '.join(parameters)}) {{", *body, "}"])
