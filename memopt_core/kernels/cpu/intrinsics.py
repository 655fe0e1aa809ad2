"""Machine operations that Numba does not expose, in portable LLVM IR."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import carray, types
from numba.core import cgutils
from numba.extending import intrinsic

from memopt_core.kernels.cpu.runtime import inline

MASK_LANES = 32

_I32 = ir.IntType(32)


def element_pointer(context: Any, builder: Any, array_type: Any, array: Any, index: Any) -> Any:
    return builder.gep(context.make_array(array_type)(context, builder, array).data, [index])


def load_vector(builder: Any, pointer: Any, element: Any, lanes: int) -> Any:
    vector = ir.VectorType(element, lanes)
    return builder.load(builder.bitcast(pointer, vector.as_pointer()), align=1, typ=vector)


def shuffle(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_I32, len(lanes)), lanes))


@intrinsic
def float_from_bits(typing_context: Any, bits: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], ir.FloatType())

    return types.float32(types.uint32), generate


@intrinsic
def bits_of_float(typing_context: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], _I32)

    return types.uint32(types.float32), generate


@intrinsic
def prefetch_at(typing_context: Any, address: Any) -> Any:
    """Start fetching a cache line into the L2 cache. An address out of range is harmless."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _I32, _I32, _I32])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        read, locality, data = _I32(0), _I32(2), _I32(1)
        builder.call(function, [builder.inttoptr(arguments[0], cgutils.voidptr_t), read, locality, data])
        return context.get_dummy_value()

    return types.void(types.intp), generate


@inline
def prefetch(array: Any, index: int) -> None:
    prefetch_at(np.intp(array.ctypes.data) + index * array.itemsize)


def _marking(*attributes: str) -> Any:
    """Build an intrinsic that gives LLVM these attributes of the function that calls it."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        for attribute in attributes:
            builder.function.attributes.add(attribute)
        return context.get_dummy_value()

    return intrinsic(lambda typing_context: (types.void(), generate))


# Numba optimises and assembles a function again in each of its callers, so large code is slow to compile.
never_inlined = _marking("noinline")
never_inlined_or_unrolled = _marking("noinline", "optsize")


@intrinsic
def mask_at_most(typing_context: Any, array: Any, index: Any, bound: Any) -> Any:
    """Return a bit for each of the `MASK_LANES` integers from `index` on, set if it is at most `bound`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = element_pointer(context, builder, array, arguments[0], arguments[1])
        values = load_vector(builder, pointer, arguments[2].type, MASK_LANES)
        first_lane = builder.insert_element(ir.Constant(values.type, ir.Undefined), arguments[2], _I32(0))
        bounds = shuffle(builder, first_lane, first_lane, [0] * MASK_LANES)
        mask = builder.bitcast(builder.icmp_signed("<=", values, bounds), ir.IntType(MASK_LANES))
        return builder.zext(mask, ir.IntType(64))

    return types.int64(array, types.intp, array.dtype), generate


@intrinsic
def count_bits(typing_context: Any, mask: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ctpop(arguments[0])

    return types.int64(types.int64), generate


@intrinsic
def lowest_bit(typing_context: Any, mask: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], cgutils.false_bit)

    return types.int64(types.int64), generate


@intrinsic
def _pointer(context: Any, address: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(types.voidptr))

    return types.voidptr(types.int64), build


@inline
def array_at(address: int, size: int, dtype: Any) -> Any:
    return carray(_pointer(address), size, dtype)
