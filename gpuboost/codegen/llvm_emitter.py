"""Emit a trace as LLVM IR, for the CPU.

A scalar is a value of its dtype, with ``i1`` for a boolean. An array or a struct is a pointer.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from gpuboost.codegen.tracer import Symbol, Trace

_INT64 = ir.IntType(64)
_BYTE = ir.IntType(8)

# The builder's method for each ufunc, on unsigned integers or booleans, signed integers and floats.
_BINARY_INSTRUCTIONS = {
    "add": ("add", "add", "fadd"),
    "subtract": ("sub", "sub", "fsub"),
    "multiply": ("mul", "mul", "fmul"),
    "divide": (None, None, "fdiv"),
    "floor_divide": ("udiv", "sdiv", None),
    "remainder": ("urem", "srem", None),
    "bitwise_and": ("and_", "and_", None),
    "bitwise_or": ("or_", "or_", None),
    "bitwise_xor": ("xor", "xor", None),
    "left_shift": ("shl", "shl", None),
    "right_shift": ("lshr", "ashr", None),
}
_PREDICATES = {
    "less": "<", "less_equal": "<=", "greater": ">", "greater_equal": ">=",
    "equal": "==", "not_equal": "!=",
}  # fmt: skip
_KIND_INDICES = {"b": 0, "u": 0, "i": 1, "f": 2}


def get_llvm_type(dtype: np.dtype) -> ir.Type:
    """Return the type of a scalar in a register."""
    if dtype.kind == "f":
        return ir.FloatType() if dtype.itemsize == 4 else ir.DoubleType()
    return ir.IntType(1 if dtype.kind == "b" else 8 * dtype.itemsize)


def _get_storage_type(dtype: np.dtype) -> ir.Type:
    if dtype.names:
        return ir.ArrayType(_BYTE, dtype.itemsize)
    return _BYTE if dtype.kind == "b" else get_llvm_type(dtype)


class _TraceEmitter:
    def __init__(self, builder: ir.IRBuilder, arguments: dict[str, ir.Value]) -> None:
        self.builder = builder
        self._values = arguments  # by symbol name; a variable's value is its address
        # For each open loop or branch: the block that follows it, and a loop's counter.
        self._open_blocks: list[tuple[ir.Block, ir.PhiInstr | None]] = []

    def read_symbol(self, symbol: Symbol) -> ir.Value:
        value = self._values[symbol.name]
        if symbol.operation == "variable":
            return self.builder.load(value, typ=get_llvm_type(symbol.dtype))
        return value

    def _emit_comparison(self, predicate: str, dtype: np.dtype, left: Any, right: Any) -> ir.Value:
        builder = self.builder
        compare_floats = builder.fcmp_unordered if predicate == "!=" else builder.fcmp_ordered
        compare = (builder.icmp_unsigned, builder.icmp_signed, compare_floats)
        return compare[_KIND_INDICES[dtype.kind]](predicate, left, right)

    def _emit_conversion(self, symbol: Symbol, dtype: Any) -> ir.Value:
        builder = self.builder
        value = self.read_symbol(symbol)
        source, target = symbol.dtype, np.dtype(dtype)
        if source == target:
            return value
        if target.kind == "b":
            return self._emit_comparison("!=", source, value, value.type(0))
        is_narrowing = target.itemsize < source.itemsize
        if source.kind == target.kind == "f":
            convert = builder.fptrunc if is_narrowing else builder.fpext
        elif source.kind == "f":
            convert = builder.fptosi if target.kind == "i" else builder.fptoui
        elif target.kind == "f":
            convert = builder.sitofp if source.kind == "i" else builder.uitofp
        elif is_narrowing:
            convert = builder.trunc
        else:
            convert = builder.sext if source.kind == "i" else builder.zext
        return convert(value, get_llvm_type(target))

    def _emit_offset(self, pointer: ir.Value, dtype: np.dtype, index: ir.Value) -> ir.Value:
        """Return the address of element ``index`` of the ``dtype`` array at ``pointer``."""
        element_type = _get_storage_type(dtype)
        elements = self.builder.bitcast(pointer, element_type.as_pointer())
        return self.builder.gep(elements, [index], inbounds=True)

    def _emit_field_address(self, pointer: ir.Value, struct_dtype: Any, name: str) -> ir.Value:
        field_dtype, offset = struct_dtype.fields[name][:2]
        address = self._emit_offset(pointer, np.dtype(np.uint8), _INT64(offset))
        return self.builder.bitcast(address, _get_storage_type(field_dtype).as_pointer())

    def _emit_element_address(self, array: Any, index: Symbol) -> ir.Value:
        index_value = self._emit_conversion(index, np.int64)
        return self._emit_offset(self._values[array.name], array.dtype, index_value)

    def _emit_load(self, address: ir.Value, dtype: np.dtype) -> ir.Value:
        if dtype.names:
            return address
        value = self.builder.load(address, align=1, typ=_get_storage_type(dtype))
        return self.builder.trunc(value, ir.IntType(1)) if dtype.kind == "b" else value

    def _emit_store(self, array: Any, index: Symbol, symbol: Symbol) -> None:
        address = self._emit_element_address(array, index)
        if array.field_name:
            address = self._emit_field_address(address, array.dtype, array.field_name)
        value = self._emit_conversion(symbol, "u1" if symbol.dtype.kind == "b" else symbol.dtype)
        self.builder.store(value, address, align=1)

    def _emit_variable(self, initial_value: ir.Value) -> ir.Value:
        block = self.builder.block
        self.builder.position_at_start(self.builder.function.entry_basic_block)
        address = self.builder.alloca(initial_value.type)
        self.builder.position_at_end(block)
        self.builder.store(initial_value, address)
        return address

    def _open_block(self, condition: ir.Value, counter: ir.PhiInstr | None) -> None:
        body_block = self.builder.append_basic_block()
        exit_block = self.builder.append_basic_block()
        self.builder.cbranch(condition, body_block, exit_block)
        self.builder.position_at_end(body_block)
        self._open_blocks.append((exit_block, counter))

    def _open_loop(self, n_iterations: ir.Value) -> ir.Value:
        builder = self.builder
        previous_block = builder.block
        header_block = builder.append_basic_block()
        builder.branch(header_block)
        builder.position_at_end(header_block)
        counter = builder.phi(_INT64)
        counter.add_incoming(_INT64(0), previous_block)
        self._open_block(builder.icmp_signed("<", counter, n_iterations), counter)
        return counter

    def _close_block(self) -> None:
        builder = self.builder
        exit_block, counter = self._open_blocks.pop()
        if counter is not None:
            counter.add_incoming(builder.add(counter, _INT64(1), flags=["nsw"]), builder.block)
        builder.branch(exit_block if counter is None else counter.parent)
        builder.position_at_end(exit_block)

    def _emit_ufunc(self, name: str, dtype: np.dtype, values: list[ir.Value]) -> ir.Value:
        """``dtype`` is that of the operands."""
        builder = self.builder
        value = values[0]
        if name in _PREDICATES:
            return self._emit_comparison(_PREDICATES[name], dtype, *values)
        if name in ("floor_divide", "remainder"):  # a zero divisor would trap
            is_zero = builder.icmp_unsigned("==", values[1], value.type(0))
            values = [value, builder.select(is_zero, value.type(1), values[1])]
        if name in _BINARY_INSTRUCTIONS:
            method_name: Any = _BINARY_INSTRUCTIONS[name][_KIND_INDICES[dtype.kind]]
            return getattr(builder, method_name)(*values)
        if name == "negative":
            return builder.fneg(value) if dtype.kind == "f" else builder.neg(value)
        if name == "absolute" and dtype.kind != "f":
            is_negative = self._emit_comparison("<", dtype, value, value.type(0))
            return builder.select(is_negative, builder.neg(value), value)
        intrinsic_name = "llvm.fabs" if name == "absolute" else f"llvm.{name}"
        return builder.call(builder.module.declare_intrinsic(intrinsic_name, [value.type]), values)

    def _emit_operation(self, instruction: Symbol) -> Any:
        operands = instruction.operands
        dtype = instruction.dtype
        match instruction.operation:
            case "constant":
                return get_llvm_type(dtype)(operands[0] + 0)  # a bool becomes an int
            case "astype":
                return self._emit_conversion(operands[0], dtype)
            case "view":
                return self.builder.bitcast(self.read_symbol(operands[0]), get_llvm_type(dtype))
            case "where":
                condition = self._emit_conversion(operands[0], np.bool_)
                result = self.builder.select(condition, *map(self.read_symbol, operands[1:]))
                # Without this, LLVM may turn it into a branch.
                result.set_metadata("unpredictable", self.builder.module.add_metadata([]))
                return result
            case "field":
                struct, name = operands
                address = self._emit_field_address(self.read_symbol(struct), struct.dtype, name)
                return self._emit_load(address, dtype)
            case "load":
                return self._emit_load(self._emit_element_address(*operands), dtype)
            case "store":
                return self._emit_store(*operands[:3])
            case "variable":
                return self._emit_variable(self.read_symbol(operands[0]))
            case "assign":
                variable, value = operands
                return self.builder.store(self.read_symbol(value), self._values[variable.name])
            case "loop":
                return self._open_loop(self._emit_conversion(operands[0], np.int64))
            case "branch":
                return self._open_block(self._emit_conversion(operands[0], np.bool_), None)
            case "end":
                return self._close_block()
            case name:
                values = [self.read_symbol(operand) for operand in operands]
                return self._emit_ufunc(name, operands[0].dtype, values)

    def emit_instruction(self, instruction: Symbol) -> None:
        self._values[instruction.name] = self._emit_operation(instruction)


def emit_llvm_instructions(
    builder: ir.IRBuilder, trace: Trace, argument_values: Sequence[ir.Value]
) -> list[ir.Value]:
    """Append ``trace`` to the builder's block, and return its results. Indices are unchecked."""
    names = [argument.name for argument in trace.arguments]
    emitter = _TraceEmitter(builder, dict(zip(names, argument_values, strict=True)))
    for instruction in trace.instructions:
        emitter.emit_instruction(instruction)
    return [emitter.read_symbol(result) for result in trace.results]
