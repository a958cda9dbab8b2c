"""Scalar machine operations that Numba does not expose."""

from typing import Any

import numba
from llvmlite import ir
from numba.extending import intrinsic

from gpuboost.backends.numba.runtime.numba_internals import declare_function, emit_element_address

_INT64 = ir.IntType(64)
_INT32 = ir.IntType(32)
_BYTE_POINTER = ir.IntType(8).as_pointer()


@intrinsic
def select(_: Any, condition: Any, if_true: Any, if_false: Any) -> Any:
    """Choose between two values of the same type without a branch."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.select(*values)

    return if_true(numba.boolean, if_true, if_true), generate_code


def _define_prefetch(locality: int) -> Any:
    @intrinsic
    def prefetch(_: Any, array: Any, index: Any) -> Any:
        def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
            address = emit_element_address(context, builder, signature, values)
            pointer = builder.bitcast(address, _BYTE_POINTER)
            function_type = ir.FunctionType(ir.VoidType(), [_BYTE_POINTER, _INT32, _INT32, _INT32])
            function = declare_function(builder.module, function_type, "llvm.prefetch.p0")
            read_access = _INT32(0)
            data_cache = _INT32(1)
            builder.call(function, [pointer, read_access, _INT32(locality), data_cache])

        return numba.void(array, numba.uint64), generate_code

    return prefetch


# Prefetch the cache line of `array.flat[index]`. An index that is out of bounds is harmless.
prefetch_l1 = _define_prefetch(locality=3)
prefetch_l2 = _define_prefetch(locality=2)


@intrinsic
def disable_vectorization(_: Any) -> Any:
    """Keep the enclosing loop scalar, to avoid slow gather instructions. Emits no instruction."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.asm(ir.FunctionType(ir.VoidType(), []), "", "", [], side_effect=True)

    return numba.void(), generate_code


@intrinsic
def bitcast_to_int64(_: Any, value: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.bitcast(values[0], _INT64)

    return numba.int64(numba.float64), generate_code


@intrinsic
def convert_int_to_float64(_: Any, value: Any) -> Any:
    """Convert an integer exactly, if its absolute value is below 2**51.

    Vector units before AVX-512 have no such conversion, so this adds it to the bits of 1.5 * 2**52.
    """

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        double = ir.DoubleType()
        biased_bits = builder.add(values[0], _INT64(0x4338 << 48))
        return builder.fsub(builder.bitcast(biased_bits, double), double(1.5 * 2.0**52))

    return numba.float64(numba.int64), generate_code


@intrinsic
def atomic_load(_: Any, words: Any, index: Any) -> Any:
    """Load the int64 ``words.flat[index]`` with acquire ordering."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = emit_element_address(context, builder, signature, values)
        return builder.load_atomic(address, "acquire", 8, typ=_INT64)

    return numba.int64(words, numba.int64), generate_code


@intrinsic
def atomic_add(_: Any, words: Any, index: Any, addend: Any) -> Any:
    """Add to the int64 ``words.flat[index]``, and return its previous value."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = emit_element_address(context, builder, signature, values)
        return builder.atomic_rmw("add", address, values[2], "seq_cst")

    return numba.int64(words, numba.int64, numba.int64), generate_code


@intrinsic
def atomic_compare_exchange(_: Any, words: Any, index: Any, expected: Any, desired: Any) -> Any:
    """Set ``words.flat[index]`` to ``desired`` if it equals ``expected``. Return whether it did."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = emit_element_address(context, builder, signature, values)
        result = builder.cmpxchg(address, values[2], values[3], "seq_cst")
        return builder.extract_value(result, 1)

    return numba.boolean(words, numba.int64, numba.int64, numba.int64), generate_code


@intrinsic
def call_c_function(_: Any, address: Any) -> Any:
    """Call the C function ``int f(void)`` at ``address``, and discard its result."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        function_type = ir.FunctionType(_INT32, [])
        builder.call(builder.inttoptr(values[0], function_type.as_pointer()), [])

    return numba.void(numba.int64), generate_code


@intrinsic
def load_word(_: Any, address: Any) -> Any:
    """Load the int64 at an integer ``address``."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(builder.inttoptr(values[0], _INT64.as_pointer()), typ=_INT64)

    return numba.int64(numba.int64), generate_code
