"""The steps of an FFT that runs on `LANES` complex lines at once. An entry is their real parts, then the imaginary."""

import cmath
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from memopt_core.kernels.cpu.intrinsics import (
    LANES,
    element_pointer,
    load_vector,
    offset,
    shuffle,
    store_vector,
    sum_of_lanes,
)

ENTRY = 2 * LANES

_FLOAT = ir.FloatType()
_VECTOR = ir.VectorType(_FLOAT, LANES)
_FLAGS = ["contract"]


@dataclass
class _Complex:
    """A vector of complex numbers whose arithmetic emits LLVM instructions."""

    builder: Any
    real: Any
    imag: Any

    def _each(self, operation: Any, other: "_Complex") -> "_Complex":
        pairs = (self.real, other.real), (self.imag, other.imag)
        return _Complex(self.builder, *(operation(*pair, flags=_FLAGS) for pair in pairs))

    def __add__(self, other: "_Complex") -> "_Complex":
        return self._each(self.builder.fadd, other)

    def __sub__(self, other: "_Complex") -> "_Complex":
        return self._each(self.builder.fsub, other)

    def _scaled(self, factor: Any) -> "_Complex":
        return self._each(self.builder.fmul, _Complex(self.builder, factor, factor))

    def times_i(self) -> "_Complex":
        return _Complex(self.builder, self.builder.fneg(self.imag), self.real)

    def conjugate(self) -> "_Complex":
        return _Complex(self.builder, self.real, self.builder.fneg(self.imag))

    def __mul__(self, other: "_Complex") -> "_Complex":
        return self._scaled(other.real) + self.times_i()._scaled(other.imag)

    def rotated(self, steps: int, whole: int) -> "_Complex":
        """Rotate clockwise by `steps / whole` of a circle."""
        if 4 * steps % whole == 0:
            return reduce(lambda value, _: value.times_i(), range(-4 * steps // whole % 4), self)
        root = cmath.exp(-2j * cmath.pi * steps / whole)
        return self * _Complex(self.builder, *(_VECTOR([part] * LANES) for part in (root.real, root.imag)))


def _entry(builder: Any, pointer: Any) -> _Complex:
    halves = (offset(builder, pointer, ir.IntType(64)(LANES), half) for half in (0, 1))
    return _Complex(builder, *(load_vector(builder, half, _FLOAT, LANES) for half in halves))


def _broadcast(builder: Any, pointer: Any, index: int) -> _Complex:
    """Load one complex number of a table into every lane."""
    pair = load_vector(builder, offset(builder, pointer, ir.IntType(64)(2), index), _FLOAT, 2)
    return _Complex(builder, *(shuffle(builder, pair, pair, [part] * LANES) for part in (0, 1)))


def _dft(values: Sequence[_Complex]) -> list[_Complex]:
    size = len(values)
    if size % 2:
        terms = ((value.rotated(row * place, size) for place, value in enumerate(values)) for row in range(size))
        return [reduce(operator.add, row) for row in terms]
    even = _dft(values[::2])
    odd = [value.rotated(place, size) for place, value in enumerate(_dft(values[1::2]))]
    return [*map(operator.add, even, odd), *map(operator.sub, even, odd)]


def butterfly(radix: int) -> Any:
    """Build an intrinsic that takes the DFT of `radix` entries in place, and applies their twiddle factors."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data, table = (element_pointer(context, builder, signature.args[at], *arguments[at : at + 2]) for at in (0, 3))
        places = [offset(builder, data, arguments[2], index) for index in range(radix)]
        for index, value in enumerate(_dft([_entry(builder, place) for place in places])):
            value = value * _broadcast(builder, table, index) if index else value
            store_vector(builder, value.real, places[index])
            store_vector(builder, value.imag, offset(builder, places[index], ir.IntType(64)(LANES), 1))
        return context.get_dummy_value()

    @intrinsic
    def run(typing_context: Any, data: Any, start: Any, stride: Any, twiddles: Any, twiddle_start: Any) -> Any:
        return types.void(data, types.intp, types.intp, twiddles, types.intp), generate

    return run


@intrinsic
def cosine_magnitudes(typing_context: Any, data: Any, own: Any, mirrored: Any, shifts: Any, shift: Any) -> Any:
    """Return twice the summed magnitudes of one DCT coefficient, over the two real lines in each complex one."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first, second = (
            _entry(builder, element_pointer(context, builder, data, arguments[0], place)) for place in arguments[1:3]
        )
        factor = _broadcast(builder, element_pointer(context, builder, shifts, *arguments[3:]), 0)
        parts = ((first + second.conjugate()) * factor).real, ((first - second.conjugate()) * factor).imag
        integers = ir.VectorType(ir.IntType(32), LANES)
        bits = (builder.and_(builder.bitcast(part, integers), integers([0x7FFFFFFF] * LANES)) for part in parts)
        return sum_of_lanes(builder, builder.fadd(*(builder.bitcast(each, _VECTOR) for each in bits)))

    return types.float32(data, types.intp, types.intp, shifts, types.intp), generate


@intrinsic
def copy_entry(typing_context: Any, source: Any, start: Any, target: Any, target_start: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        entry = load_vector(builder, element_pointer(context, builder, source, *arguments[:2]), _FLOAT, ENTRY)
        store_vector(builder, entry, element_pointer(context, builder, target, *arguments[2:]))
        return context.get_dummy_value()

    return types.void(source, types.intp, target, types.intp), generate
