"""Reading and writing floats of any width. bf16 goes through integers, so it rounds alike everywhere."""

import triton
import triton.language as tl

from memopt_core.kernels import noise

_HIGH_WORD_FACTOR = tl.constexpr(noise.HIGH_WORD_FACTOR)
_FIRST_FACTOR = tl.constexpr(noise.FIRST_FACTOR)
_SECOND_FACTOR = tl.constexpr(noise.SECOND_FACTOR)


@triton.jit
def noise_bits(key: tl.tensor, positions: tl.tensor) -> tl.tensor:
    bits = ((positions ^ key) + (positions >> 32) * _HIGH_WORD_FACTOR).to(tl.uint32)
    bits = (bits ^ (bits >> 16)) * _FIRST_FACTOR
    bits = (bits ^ (bits >> 15)) * _SECOND_FACTOR
    return bits ^ (bits >> 16)


@triton.jit
def scalar(value: tl.tensor, REAL: tl.constexpr) -> tl.tensor:
    return tl.full((), value, REAL)


@triton.jit
def load(pointers: tl.tensor, valid: tl.tensor, REAL: tl.constexpr) -> tl.tensor:
    values = tl.load(pointers, mask=valid, other=0.0)
    if values.dtype == tl.bfloat16:
        bits = values.to(tl.uint16, bitcast=True).to(tl.uint32) << 16
        result = bits.to(tl.float32, bitcast=True).to(REAL)
    else:
        result = values.to(REAL)
    return result


@triton.jit
def store(pointers: tl.tensor, values: tl.tensor, valid: tl.tensor, noise: tl.tensor) -> None:
    """Write `values`, rounding to a half format by the low 16 bits of `noise`."""
    if pointers.dtype.element_ty == tl.bfloat16:
        bits = (values.to(tl.float32).to(tl.uint32, bitcast=True) + (noise & 0xFFFF)) >> 16
        result = tl.where(values != values, 0x7FC0, bits).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    elif pointers.dtype.element_ty == tl.float16:
        # The gap between fp16 neighbours stops shrinking at 2**-24, where small weights live.
        signed = values.to(tl.int32, bitcast=True)
        exponent = tl.maximum((signed >> 23) & 0xFF, 113)
        gap = ((exponent - 10) << 23).to(tl.float32, bitcast=True)
        gaps_per_unit = ((264 - exponent) << 23).to(tl.float32, bitcast=True)
        gaps = tl.floor(tl.abs(values) * gaps_per_unit + ((noise & 0xFFFF) >> 3).to(tl.float32) * (1 / 8192))
        result = (gaps * tl.where(signed < 0, -gap, gap)).to(tl.float16)
    else:
        result = values.to(pointers.dtype.element_ty)
    tl.store(pointers, result, mask=valid)
