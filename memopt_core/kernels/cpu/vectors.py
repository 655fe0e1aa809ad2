"""fp32 vector operations that Numba's own vectoriser does not find."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from memopt_core.kernels.cpu.intrinsics import element_pointer, load_vector, shuffle

SIDE = 8
DOT_LENGTH = 64

_FLOAT = ir.FloatType()
_DOT_LANES = 16


def _offset(builder: Any, pointer: Any, stride: Any, count: int) -> Any:
    return builder.gep(pointer, [builder.mul(stride, stride.type(count))])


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
            pointer = _offset(builder, write, arguments[5], row)
            builder.store(vector, builder.bitcast(pointer, vector.type.as_pointer()), align=1)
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
