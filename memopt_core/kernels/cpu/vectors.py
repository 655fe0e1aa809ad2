"""Vector operations that Numba's own vectoriser does not find."""

from typing import Any

from llvmlite import binding, ir
from numba import config, types
from numba.core import cgutils
from numba.extending import intrinsic

from memopt_core.kernels.cpu.intrinsics import element_pointer, load_vector, shuffle

SIDE = 8
DOT_LENGTH = 64
LANES = 16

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
