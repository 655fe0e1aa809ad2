"""Reading and writing floats of any width: uint16 arrays hold bf16, and int16 arrays hold fp16."""

from typing import Any

import numpy as np
from numba import float32, int32, types, uint32
from numba.extending import overload

from memopt_core.kernels.cpu.intrinsics import bits_of_float, float_from_bits
from memopt_core.kernels.cpu.runtime import Array, inline
from memopt_core.kernels.noise import FIRST_FACTOR, HIGH_WORD_FACTOR, SECOND_FACTOR

_INLINED = {"forceinline": True, "error_model": "numpy"}


@inline
def noise_bits(key: int, position: int) -> Any:
    bits = uint32((position ^ key) + (position >> 32) * HIGH_WORD_FACTOR)
    bits = uint32(uint32(bits ^ (bits >> 16)) * uint32(FIRST_FACTOR))
    bits = uint32(uint32(bits ^ (bits >> 15)) * uint32(SECOND_FACTOR))
    return uint32(bits ^ (bits >> 16))


@inline
def _from_bf16(bits: Any) -> Any:
    return float_from_bits(uint32(uint32(bits) << 16))


@inline
def _to_bf16(value: Any, noise: Any) -> Any:
    bits = uint32(bits_of_float(value) + uint32(noise & 0xFFFF))
    return np.uint16(0x7FC0) if value != value else np.uint16(bits >> 16)


@inline
def _from_fp16(bits: Any) -> Any:
    magnitude = int32(bits & 0x7FFF)
    rebias = uint32(224 << 23) if magnitude >= int32(0x7C00) else uint32(112 << 23)
    normal = uint32(uint32(magnitude << 13) + rebias)
    subnormal = bits_of_float(float32(magnitude) * float32(2.0**-24))
    return float_from_bits(uint32((subnormal if magnitude < int32(0x400) else normal) | uint32((bits & 0x8000) << 16)))


@inline
def _to_fp16(value: Any, noise: Any) -> Any:
    magnitude = abs(value) if abs(value) < float32(65536) else float32(65536)
    exponent = max(int32(bits_of_float(magnitude) >> 23), int32(113))
    gaps_per_unit = float_from_bits(uint32((264 - exponent) << 23))
    gaps = int32(magnitude * gaps_per_unit + float32(int32((noise & 0xFFFF) >> 3)) * float32(2.0**-13))
    bits = int32(0x7E00) if value != value else min(int32(((exponent - 113) << 10) + gaps), int32(0x7C00))
    return np.int16(bits | int32((bits_of_float(value) >> 16) & 0x8000))


def load(array: Array, index: int) -> Any:
    """Read `array[index]` as fp32 or better. The index is never negative."""
    raise TypeError("load is for compiled code only")


def store(array: Array, index: int, value: Any, noise: Any) -> None:
    """Write `value`, rounding to a half format by the low 16 bits of `noise`."""
    raise TypeError("store is for compiled code only")


@overload(load, jit_options=_INLINED, strict=False)
def _load(array: Any, index: Any) -> Any:
    if array.dtype == types.uint16:
        return lambda array, index: _from_bf16(array[np.uintp(index)])
    if array.dtype == types.int16:
        return lambda array, index: _from_fp16(array[np.uintp(index)])
    return lambda array, index: array[np.uintp(index)]


@overload(store, jit_options=_INLINED, strict=False)
def _store(array: Any, index: Any, value: Any, noise: Any) -> Any:
    def store_bf16(array: Array, index: int, value: Any, noise: Any) -> None:
        array[np.uintp(index)] = _to_bf16(float32(value), noise)

    def store_fp16(array: Array, index: int, value: Any, noise: Any) -> None:
        array[np.uintp(index)] = _to_fp16(float32(value), noise)

    def store_exactly(array: Array, index: int, value: Any, noise: Any) -> None:
        array[np.uintp(index)] = value

    return {types.uint16: store_bf16, types.int16: store_fp16}.get(array.dtype, store_exactly)
