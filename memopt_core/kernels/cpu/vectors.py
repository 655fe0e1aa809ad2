"""Vector operations that Numba's own vectoriser does not find."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from memopt_core.kernels.cpu.intrinsics import element_pointer, load_vector, shuffle

SIDE = 8
DOT_LENGTH = 64
PATCH_ROWS = 4
PATCH_COLUMNS = 16

_FLOAT = ir.FloatType()
_DOT_LANES = 16


def _offset(builder: Any, pointer: Any, stride: Any, count: int) -> Any:
    return builder.gep(pointer, [builder.mul(stride, stride.type(count))])


def _store_vector(builder: Any, vector: Any, pointer: Any) -> None:
    builder.store(vector, builder.bitcast(pointer, vector.type.as_pointer()), align=1)


@intrinsic
def transpose_square(
    typing_context: Any,
    source: Any,
    start: Any,
    stride: Any,
    target: Any,
    target_start: Any,
    target_stride: Any,
) -> Any:
    """Transpose `SIDE` by `SIDE` floats in registers."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        read = element_pointer(context, builder, source, arguments[0], arguments[1])
        write = element_pointer(context, builder, target, arguments[3], arguments[4])
        rows = [load_vector(builder, _offset(builder, read, arguments[2], row), _FLOAT, SIDE) for row in range(SIDE)]
        for distance in (1, 2, 4):  # swap the off-diagonal blocks of each size
            low = [lane + (SIDE - distance if lane & distance else 0) for lane in range(SIDE)]
            high = [lane + distance for lane in low]
            rows = [
                shuffle(builder, rows[row & ~distance], rows[row | distance], high if row & distance else low)
                for row in range(SIDE)
            ]
        for row, vector in enumerate(rows):
            _store_vector(builder, vector, _offset(builder, write, arguments[5], row))
        return context.get_dummy_value()

    return types.void(source, types.intp, types.intp, target, types.intp, types.intp), generate


@intrinsic
def dot(typing_context: Any, left: Any, left_start: Any, right: Any, right_start: Any) -> Any:
    """The scalar product of `DOT_LENGTH` floats, summed in a fixed order."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointers = [
            element_pointer(context, builder, left, arguments[0], arguments[1]),
            element_pointer(context, builder, right, arguments[2], arguments[3]),
        ]
        total = None
        for start in range(0, DOT_LENGTH, _DOT_LANES):
            place = [ir.IntType(64)(start)]
            factors = [load_vector(builder, builder.gep(pointer, place), _FLOAT, _DOT_LANES) for pointer in pointers]
            product = builder.fmul(*factors, flags=["contract"])
            total = product if total is None else builder.fadd(total, product, flags=["contract"])
        lanes = _DOT_LANES
        while lanes > 1:
            lanes //= 2
            halves = [shuffle(builder, total, total, list(range(start, start + lanes))) for start in (0, lanes)]
            total = builder.fadd(*halves)
        return builder.extract_element(total, ir.IntType(32)(0))

    return types.float32(left, types.intp, right, types.intp), generate


@intrinsic
def multiply_add_patch(
    typing_context: Any,
    out: Any,
    out_start: Any,
    out_stride: Any,
    left: Any,
    left_start: Any,
    left_stride: Any,
    left_step: Any,
    right: Any,
    right_start: Any,
    right_stride: Any,
    depth: Any,
) -> Any:
    """`out += left·right` on `PATCH_ROWS` by `PATCH_COLUMNS` entries, which stay in registers meanwhile."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        element = context.get_value_type(out.dtype)
        out_pointer = element_pointer(context, builder, out, arguments[0], arguments[1])
        left_pointer = element_pointer(context, builder, left, arguments[3], arguments[4])
        right_pointer = element_pointer(context, builder, right, arguments[7], arguments[8])
        rows = [_offset(builder, out_pointer, arguments[2], row) for row in range(PATCH_ROWS)]
        sums = [cgutils.alloca_once_value(builder, load_vector(builder, row, element, PATCH_COLUMNS)) for row in rows]
        with cgutils.for_range(builder, arguments[10]) as loop:
            column = builder.gep(left_pointer, [builder.mul(loop.index, arguments[6])])
            row_pointer = builder.gep(right_pointer, [builder.mul(loop.index, arguments[9])])
            vector = load_vector(builder, row_pointer, element, PATCH_COLUMNS)
            for row, total in enumerate(sums):
                factor = load_vector(builder, _offset(builder, column, arguments[5], row), element, 1)
                product = builder.fmul(
                    shuffle(builder, factor, factor, [0] * PATCH_COLUMNS), vector, flags=["contract"]
                )
                builder.store(builder.fadd(builder.load(total), product, flags=["contract"]), total)
        for pointer, total in zip(rows, sums, strict=True):
            _store_vector(builder, builder.load(total), pointer)
        return context.get_dummy_value()

    index = types.intp
    return types.void(out, index, index, left, index, index, index, right, index, index, index), generate
