"""Machine and vector operations that Numba does not offer, in portable LLVM IR."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import carray, types
from numba.core import cgutils
from numba.extending import intrinsic

from memopt_core.kernels.cpu.runtime import inline

MASK_LANES = 32
SIDE = 8
DOT_LENGTH = 64
LANES = 16

_I32 = ir.IntType(32)


@intrinsic
def at(typing_context: Any, values: Any, index: Any) -> Any:
    """Return a pointer to this entry of a contiguous array, or to the entry this far from another pointer."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        is_array = isinstance(values, types.Array)
        first = context.make_array(values)(context, builder, arguments[0]).data if is_array else arguments[0]
        return builder.gep(first, [arguments[1]])

    return types.CPointer(values.dtype)(values, types.intp), generate


@intrinsic
def pointer_at(typing_context: Any, address: Any, dtype: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

    return types.CPointer(dtype.dtype)(types.int64, dtype), generate


@inline
def array_at(address: int, size: int, dtype: Any) -> Any:
    return carray(pointer_at(address, dtype), size)


def offset(builder: Any, pointer: Any, stride: Any, count: int) -> Any:
    return builder.gep(pointer, [builder.mul(stride, stride.type(count))])


def load_vector(builder: Any, pointer: Any, lanes: int) -> Any:
    vector = ir.VectorType(pointer.type.pointee, lanes)
    return builder.load(builder.bitcast(pointer, vector.as_pointer()), align=1, typ=vector)


def store_vector(builder: Any, vector: Any, pointer: Any) -> None:
    builder.store(vector, builder.bitcast(pointer, vector.type.as_pointer()), align=1)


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
def mask_at_most(typing_context: Any, pointer: Any, bound: Any) -> Any:
    """Return a bit for each of the `MASK_LANES` integers from `pointer` on, set if it is at most `bound`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        values = load_vector(builder, arguments[0], MASK_LANES)
        first_lane = builder.insert_element(ir.Constant(values.type, ir.Undefined), arguments[1], _I32(0))
        bounds = shuffle(builder, first_lane, first_lane, [0] * MASK_LANES)
        mask = builder.bitcast(builder.icmp_signed("<=", values, bounds), ir.IntType(MASK_LANES))
        return builder.zext(mask, ir.IntType(64))

    return types.int64(pointer, pointer.dtype), generate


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
def transpose_square(typing_context: Any, source: Any, stride: Any, target: Any, target_stride: Any) -> Any:
    """Transpose `SIDE` by `SIDE` floats in registers."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        read, read_stride, write, write_stride = arguments
        rows = [load_vector(builder, offset(builder, read, read_stride, row), SIDE) for row in range(SIDE)]
        for distance in (1, 2, 4):  # swap the off-diagonal blocks of each size
            low = [lane + (SIDE - distance if lane & distance else 0) for lane in range(SIDE)]
            high = [lane + distance for lane in low]
            rows = [
                shuffle(builder, rows[row & ~distance], rows[row | distance], high if row & distance else low)
                for row in range(SIDE)
            ]
        for row, vector in enumerate(rows):
            store_vector(builder, vector, offset(builder, write, write_stride, row))
        return context.get_dummy_value()

    return types.void(source, types.intp, target, types.intp), generate


@intrinsic
def dot(typing_context: Any, left: Any, right: Any) -> Any:
    """Return the dot product of `DOT_LENGTH` floats, summed in a fixed order."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        total, lanes = None, LANES
        for start in range(0, DOT_LENGTH, LANES):
            factors = [load_vector(builder, builder.gep(pointer, [_I32(start)]), LANES) for pointer in arguments]
            product = builder.fmul(*factors, flags=["contract"])
            total = product if total is None else builder.fadd(total, product, flags=["contract"])
        while lanes > 1:
            lanes //= 2
            halves = [shuffle(builder, total, total, list(range(start, start + lanes))) for start in (0, lanes)]
            total = builder.fadd(*halves)
        return builder.extract_element(total, _I32(0))

    return left.dtype(left, right), generate


def patch_product(rows: int, vectors: int) -> Any:
    """Build an intrinsic for `out = left·right`, or `+=` with `adds`, on a patch that stays in registers meanwhile.

    The patch has this many rows, and this many vectors of `LANES` in each. An operand is a pointer and its row stride,
    and `left` also has its stride along a row.
    """
    places = [(row, vector) for row in range(rows) for vector in range(vectors)]

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        out, out_stride, left, left_stride, left_step, right, right_stride, depth, adds = arguments
        lanes = depth.type(LANES)
        targets = [offset(builder, offset(builder, out, out_stride, row), lanes, vector) for row, vector in places]
        before = [load_vector(builder, target, LANES) for target in targets]
        sums = [cgutils.alloca_once_value(builder, builder.select(adds, each, each.type(None))) for each in before]
        with cgutils.for_range(builder, depth) as loop:
            column = builder.gep(left, [builder.mul(loop.index, left_step)])
            line = builder.gep(right, [builder.mul(loop.index, right_stride)])
            terms = [load_vector(builder, offset(builder, line, lanes, vector), LANES) for vector in range(vectors)]
            for (row, vector), total in zip(places, sums, strict=True):
                factor = load_vector(builder, offset(builder, column, left_stride, row), 1)
                spread = shuffle(builder, factor, factor, [0] * LANES)
                product = builder.fmul(spread, terms[vector], flags=["contract"])
                builder.store(builder.fadd(builder.load(total), product, flags=["contract"]), total)
        for target, total in zip(targets, sums, strict=True):
            store_vector(builder, builder.load(total), target)
        return context.get_dummy_value()

    @intrinsic
    def multiply(
        typing_context: Any,
        out: Any, out_stride: Any, left: Any, left_stride: Any, left_step: Any, right: Any, right_stride: Any,
        depth: Any, adds: Any,
    ) -> Any:  # fmt: skip
        index = types.intp
        return types.void(out, index, left, index, index, right, index, index, types.boolean), generate

    return multiply
