"""Fixed-width SIMD vectors, for loops that the compiler cannot vectorize automatically.

Vectors support Python's arithmetic and comparison operators. A scalar right operand is converted
to the lane type, and integers wrap around. LLVM maps the operations to the target's registers.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from gpuboost.backends.numba.runtime.jit import jit_inline
from gpuboost.backends.numba.runtime.numba_internals import emit_element_address, emit_tuple_members
from gpuboost.backends.protocol import HostAllocator

_LANE_INDEX = ir.IntType(32)

# Lane kinds, which index a tuple of instruction names.
_UNSIGNED, _SIGNED, _FLOAT = range(3)

# Emits a binary operation: emit(builder, lane_kind, left, right).
_Emitter = Callable[[Any, int, Any, Any], Any]


def allocate_aligned_bytes(
    shape: tuple[int, ...], allocate: HostAllocator = np.empty
) -> np.ndarray:
    """Return a uint8 array aligned to a cache line, so that no aligned vector spans two lines."""
    n_bytes = math.prod(shape)
    buffer = allocate((n_bytes + 64,), np.uint8)
    offset = -buffer.ctypes.data % 64
    return buffer[offset : offset + n_bytes].reshape(shape)


class SimdVectorType(types.Type):
    """The Numba type of a vector with ``n_lanes`` values of type ``dtype``."""

    def __init__(self, dtype: Any, n_lanes: int) -> None:
        self.dtype = dtype
        self.n_lanes = n_lanes
        super().__init__(f"Vector({dtype}, {n_lanes})")


@register_model(SimdVectorType)
class _SimdVectorModel(models.PrimitiveModel):
    """Represents a ``SimdVectorType`` as an LLVM vector."""

    def __init__(self, manager: Any, vector_type: SimdVectorType) -> None:
        lane_type = manager.lookup(vector_type.dtype).get_value_type()
        super().__init__(manager, vector_type, ir.VectorType(lane_type, vector_type.n_lanes))


def _emit_vector(builder: Any, lanes: list[Any]) -> Any:
    vector = ir.VectorType(lanes[0].type, len(lanes))(ir.Undefined)
    for lane_index, lane in enumerate(lanes):
        vector = builder.insert_element(vector, lane, _LANE_INDEX(lane_index))
    return vector


def _emit_lanes(builder: Any, vector: Any) -> list[Any]:
    return [
        builder.extract_element(vector, _LANE_INDEX(lane_index))
        for lane_index in range(vector.type.count)
    ]


def _emit_broadcast(
    context: Any, builder: Any, value: Any, value_type: Any, vector_type: SimdVectorType
) -> Any:
    """Cast and broadcast a scalar ``value`` to ``vector_type``. A vector is returned unchanged."""
    if isinstance(value_type, SimdVectorType):
        return value
    one_lane = _emit_vector(builder, [context.cast(builder, value, value_type, vector_type.dtype)])
    zero_indices = ir.VectorType(_LANE_INDEX, vector_type.n_lanes)(None)
    return builder.shuffle_vector(one_lane, one_lane, zero_indices)


def _get_lane_kind(dtype: Any) -> int:
    if isinstance(dtype, types.Float):
        return _FLOAT
    return _SIGNED if getattr(dtype, "signed", False) else _UNSIGNED


def _register_operator(function: Callable, emit: _Emitter, is_comparison: bool = False) -> None:
    """Implement ``function(vector, vector_or_scalar)`` in compiled code."""

    def infer_result_type(left: Any, right: Any) -> SimdVectorType | None:
        if isinstance(left, SimdVectorType) and (left == right or isinstance(right, types.Number)):
            return SimdVectorType(numba.boolean, left.n_lanes) if is_comparison else left
        return None

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        left_type, right_type = signature.args
        right = _emit_broadcast(context, builder, values[1], right_type, left_type)
        return emit(builder, _get_lane_kind(left_type.dtype), values[0], right)

    type_callable(function)(lambda context: infer_result_type)
    lower_builtin(function, SimdVectorType, types.Any)(generate_code)


def _create_instruction_emitter(*instructions: str) -> _Emitter:
    """``instructions`` names the builder's method for each lane kind."""

    def emit_instruction(builder: Any, lane_kind: int, left: Any, right: Any) -> Any:
        return getattr(builder, instructions[lane_kind])(left, right)

    return emit_instruction


def _create_comparison_emitter(predicate: str) -> _Emitter:
    instructions = "icmp_unsigned", "icmp_signed", "fcmp_ordered"

    def emit_comparison(builder: Any, lane_kind: int, left: Any, right: Any) -> Any:
        return getattr(builder, instructions[lane_kind])(predicate, left, right)

    return emit_comparison


def _emit_maximum(builder: Any, lane_kind: int, left: Any, right: Any) -> Any:
    is_greater = _create_comparison_emitter(">")(builder, lane_kind, left, right)
    return builder.select(is_greater, left, right)


def vector_maximum(left: Any, right: Any) -> Any:
    """Return ``left if left > right else right`` in each lane."""
    raise TypeError("vector_maximum can only be called from compiled code")


_register_operator(vector_maximum, _emit_maximum)
_register_operator(operator.add, _create_instruction_emitter("add", "add", "fadd"))
_register_operator(operator.sub, _create_instruction_emitter("sub", "sub", "fsub"))
_register_operator(operator.mul, _create_instruction_emitter("mul", "mul", "fmul"))
_register_operator(operator.truediv, _create_instruction_emitter("udiv", "sdiv", "fdiv"))
_register_operator(operator.and_, _create_instruction_emitter("and_", "and_"))
_register_operator(operator.lshift, _create_instruction_emitter("shl", "shl"))
_register_operator(operator.rshift, _create_instruction_emitter("lshr", "ashr"))
_register_operator(operator.eq, _create_comparison_emitter("=="), is_comparison=True)
_register_operator(operator.gt, _create_comparison_emitter(">"), is_comparison=True)
_register_operator(operator.lt, _create_comparison_emitter("<"), is_comparison=True)


def _emit_vector_pointer(
    vector_type: SimdVectorType, context: Any, builder: Any, signature: Any, values: Any
) -> Any:
    address = emit_element_address(context, builder, signature, values)
    return builder.bitcast(address, context.get_value_type(vector_type).as_pointer())


def _get_lane_count(n_lanes: Any) -> int:
    if not isinstance(n_lanes, types.IntegerLiteral):
        raise numba.TypingError(f"n_lanes must be a compile-time constant, got {n_lanes}")
    return int(n_lanes.literal_value)


@intrinsic(prefer_literal=True)
def load_vector(_: Any, array: Any, index: Any, n_lanes: Any) -> Any:
    """Load ``array.flat[index : index + n_lanes]``, without a bounds check."""
    vector_type = SimdVectorType(array.dtype, _get_lane_count(n_lanes))

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer = _emit_vector_pointer(vector_type, context, builder, signature, values)
        return builder.load(pointer, align=1, typ=context.get_value_type(vector_type))

    return vector_type(array, numba.uint64, n_lanes), generate_code


@intrinsic(prefer_literal=True)
def load_partial_vector(_: Any, array: Any, index: Any, n_values: Any, n_lanes: Any) -> Any:
    """Load ``n_values`` (at least 1) lanes without reading past them. The other lanes are 0."""
    vector_type = SimdVectorType(array.dtype, _get_lane_count(n_lanes))

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = emit_element_address(context, builder, signature, values)
        index_type = values[2].type
        lanes = []
        for lane_index in map(index_type, range(vector_type.n_lanes)):
            is_valid = builder.icmp_signed("<", lane_index, values[2])
            offset = builder.select(is_valid, lane_index, index_type(0))
            lane = builder.load(builder.gep(address, [offset]))
            lanes.append(builder.select(is_valid, lane, lane.type(0)))
        return _emit_vector(builder, lanes)

    return vector_type(array, numba.uint64, numba.int64, n_lanes), generate_code


@intrinsic
def store_vector(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """Store ``vector`` from ``array.flat[index]`` onward, without a bounds check."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        pointer = _emit_vector_pointer(vector, context, builder, signature, values)
        builder.store(values[2], pointer, align=1)

    return numba.void(array, numba.uint64, vector), generate_code


@intrinsic(prefer_literal=True)
def broadcast_scalar(_: Any, value: Any, n_lanes: Any) -> Any:
    vector_type = SimdVectorType(types.unliteral(value), _get_lane_count(n_lanes))

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _emit_broadcast(context, builder, values[0], vector_type.dtype, vector_type)

    return vector_type(vector_type.dtype, n_lanes), generate_code


@intrinsic
def convert_vector(_: Any, vector: Any, dtype: Any) -> Any:
    """Convert signed integers to floats or to narrower integers, or unsigned ones to wider."""
    result_type = SimdVectorType(dtype.dtype, vector.n_lanes)

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if isinstance(result_type.dtype, types.Float):
            emit_conversion = builder.sitofp
        elif result_type.dtype.bitwidth < vector.dtype.bitwidth:
            emit_conversion = builder.trunc
        else:
            emit_conversion = builder.zext
        return emit_conversion(values[0], context.get_value_type(result_type))

    return result_type(vector, dtype), generate_code


@intrinsic
def bitcast_vector(_: Any, vector: Any, dtype: Any) -> Any:
    """Reinterpret the bits of ``vector`` as lanes of ``dtype``, like ``ndarray.view``."""
    n_bits = vector.n_lanes * vector.dtype.bitwidth
    result_type = SimdVectorType(dtype.dtype, n_bits // dtype.dtype.bitwidth)

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.bitcast(values[0], context.get_value_type(result_type))

    return result_type(vector, dtype), generate_code


@intrinsic
def select_lanes(_: Any, condition: Any, if_true: Any, if_false: Any) -> Any:
    """Choose in each lane, like ``np.where``. ``if_false`` may be a scalar."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        false_vector = _emit_broadcast(context, builder, values[2], if_false, if_true)
        return builder.select(values[0], values[1], false_vector)

    return if_true(condition, if_true, if_false), generate_code


@intrinsic
def multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    """Return ``a * b + c``. Its rounding depends on the CPU, so a model must not depend on it."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        product = builder.fmul(values[0], values[1], flags=["contract"])
        return builder.fadd(product, values[2], flags=["contract"])

    return a(a, a, a), generate_code


@intrinsic
def shuffle_lanes(_: Any, vector: Any, indices: Any) -> Any:
    """Return the lanes at ``indices``: a vector, or a tuple in which -1 produces a zero."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        source, lane_indices = values
        lanes = []
        if isinstance(indices, SimdVectorType):
            for lane_index in _emit_lanes(builder, lane_indices):
                lanes.append(builder.extract_element(source, lane_index))
        else:
            for lane_index in emit_tuple_members(builder, lane_indices):
                lane = builder.extract_element(source, lane_index)
                is_negative = builder.icmp_signed("<", lane_index, lane_index.type(0))
                lanes.append(builder.select(is_negative, lane.type(0), lane))
        return _emit_vector(builder, lanes)

    n_lanes = indices.n_lanes if isinstance(indices, SimdVectorType) else len(indices)
    return SimdVectorType(vector.dtype, n_lanes)(vector, indices), generate_code


@intrinsic
def concatenate_vectors(_: Any, first: Any, second: Any) -> Any:
    n_lanes = 2 * first.n_lanes

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        lane_indices = ir.VectorType(_LANE_INDEX, n_lanes)(list(range(n_lanes)))
        return builder.shuffle_vector(values[0], values[1], lane_indices)

    return SimdVectorType(first.dtype, n_lanes)(first, first), generate_code


@intrinsic
def count_true_lanes(_: Any, mask: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        bits = builder.bitcast(values[0], ir.IntType(mask.n_lanes))
        return builder.ctpop(builder.zext(bits, ir.IntType(64)))

    return numba.uint64(mask), generate_code


@intrinsic
def extract_lane(_: Any, vector: Any, index: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.extract_element(*values)

    return vector.dtype(vector, numba.int64), generate_code


@jit_inline
def gather_four_lanes(array: Any, index0: int, index1: int, index2: int, index3: int) -> Any:
    """Load four elements as a vector. Scalar loads are faster than a gather instruction."""
    low_half = concatenate_vectors(load_vector(array, index0, 1), load_vector(array, index1, 1))
    high_half = concatenate_vectors(load_vector(array, index2, 1), load_vector(array, index3, 1))
    return concatenate_vectors(low_half, high_half)
