"""Machine and vector operations that Numba does not offer, in portable LLVM IR."""

from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import carray, config, types
from numba.core import cgutils
from numba.extending import intrinsic

from memopt_core.kernels.cpu.runtime import inline

MASK_LANES = 32
SIDE = 8
DOT_LENGTH = 64
LANES = 16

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


# A patch is (rows, vectors of `LANES` in each row): as many sums as the registers hold. Its shape changes no result.
_HAS_32_REGISTERS = "+avx512f" in (config.CPU_FEATURES or binding.get_host_cpu_features().flatten())
WIDE_PATCH, TALL_PATCH = ((8, 2), (16, 1)) if _HAS_32_REGISTERS else ((4, 1), (4, 1))

_FLOAT = ir.FloatType()


def offset(builder: Any, pointer: Any, stride: Any, count: int) -> Any:
    return builder.gep(pointer, [builder.mul(stride, stride.type(count))])


def store_vector(builder: Any, vector: Any, pointer: Any) -> None:
    builder.store(vector, builder.bitcast(pointer, vector.type.as_pointer()), align=1)


def sum_of_lanes(builder: Any, total: Any) -> Any:
    lanes = LANES
    while lanes > 1:
        lanes //= 2
        halves = [shuffle(builder, total, total, list(range(start, start + lanes))) for start in (0, lanes)]
        total = builder.fadd(*halves)
    return builder.extract_element(total, ir.IntType(32)(0))


@intrinsic
def transpose_square(
    typing_context: Any, source: Any, start: Any, stride: Any, target: Any, target_start: Any, target_stride: Any
) -> Any:
    """Transpose `SIDE` by `SIDE` floats in registers."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        read = element_pointer(context, builder, source, arguments[0], arguments[1])
        write = element_pointer(context, builder, target, arguments[3], arguments[4])
        rows = [load_vector(builder, offset(builder, read, arguments[2], row), _FLOAT, SIDE) for row in range(SIDE)]
        for distance in (1, 2, 4):  # swap the off-diagonal blocks of each size
            low = [lane + (SIDE - distance if lane & distance else 0) for lane in range(SIDE)]
            high = [lane + distance for lane in low]
            rows = [
                shuffle(builder, rows[row & ~distance], rows[row | distance], high if row & distance else low)
                for row in range(SIDE)
            ]
        for row, vector in enumerate(rows):
            store_vector(builder, vector, offset(builder, write, arguments[5], row))
        return context.get_dummy_value()

    return types.void(source, types.intp, types.intp, target, types.intp, types.intp), generate


@intrinsic
def dot(typing_context: Any, left: Any, left_start: Any, right: Any, right_start: Any) -> Any:
    """Return the dot product of `DOT_LENGTH` floats, summed in a fixed order."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointers = [
            element_pointer(context, builder, left, arguments[0], arguments[1]),
            element_pointer(context, builder, right, arguments[2], arguments[3]),
        ]
        total = None
        for start in range(0, DOT_LENGTH, LANES):
            place = [ir.IntType(64)(start)]
            factors = [load_vector(builder, builder.gep(pointer, place), _FLOAT, LANES) for pointer in pointers]
            product = builder.fmul(*factors, flags=["contract"])
            total = product if total is None else builder.fadd(total, product, flags=["contract"])
        return sum_of_lanes(builder, total)

    return types.float32(left, types.intp, right, types.intp), generate


def patch_product(rows: int, vectors: int) -> Any:
    """Build an intrinsic for `out += left·right` on a patch of this shape, which stays in registers meanwhile."""
    places = [(row, vector) for row in range(rows) for vector in range(vectors)]

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        element, lanes = context.get_value_type(signature.args[0].dtype), ir.IntType(64)(LANES)
        out, left, right = (
            element_pointer(context, builder, signature.args[place], arguments[place], arguments[place + 1])
            for place in (0, 3, 7)
        )
        targets = [offset(builder, offset(builder, out, arguments[2], row), lanes, vector) for row, vector in places]
        sums = [cgutils.alloca_once_value(builder, load_vector(builder, each, element, LANES)) for each in targets]
        with cgutils.for_range(builder, arguments[10]) as loop:
            column = builder.gep(left, [builder.mul(loop.index, arguments[6])])
            line = builder.gep(right, [builder.mul(loop.index, arguments[9])])
            terms = [load_vector(builder, offset(builder, line, lanes, at), element, LANES) for at in range(vectors)]
            for (row, vector), total in zip(places, sums, strict=True):
                factor = load_vector(builder, offset(builder, column, arguments[5], row), element, 1)
                spread = shuffle(builder, factor, factor, [0] * LANES)
                product = builder.fmul(spread, terms[vector], flags=["contract"])
                builder.store(builder.fadd(builder.load(total), product, flags=["contract"]), total)
        for target, total in zip(targets, sums, strict=True):
            store_vector(builder, builder.load(total), target)
        return context.get_dummy_value()

    @intrinsic
    def multiply_add(
        typing_context: Any,
        out: Any, out_start: Any, out_stride: Any,
        left: Any, left_start: Any, left_stride: Any, left_step: Any,
        right: Any, right_start: Any, right_stride: Any,
        depth: Any,
    ) -> Any:  # fmt: skip
        index = types.intp
        return types.void(out, index, index, left, index, index, index, right, index, index, index), generate

    return multiply_add
