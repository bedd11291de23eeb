"""Conversions between storage dtypes and the compute dtype."""

import math

import torch
import triton
import triton.language as tl

from .interpreter import INTERPRETED

_COMPUTE_DTYPE_NAMES = ("float32", "float64", "int32", "int64")
COMPUTE_DTYPES = {getattr(torch, name): getattr(tl, name) for name in _COMPUTE_DTYPE_NAMES}


@triton.jit
def cast_scalar(value: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Cast a scalar argument to `DTYPE`. In the interpreter it is a Python float, without `.to`."""
    if INTERPRETED and DTYPE.is_floating():  # the interpreter's `full` drops the sign of -0.0
        result = tl.full((), abs(value), DTYPE) * math.copysign(1, value)
    else:
        result = tl.full((), value, DTYPE)
    return result


@triton.jit
def upcast(x: tl.tensor, COMPUTE_DTYPE: tl.constexpr) -> tl.tensor:
    if x is None:
        result = None
    elif x.dtype == tl.bfloat16:
        # `.to` takes two instructions for every second value, and is inexact in the interpreter.
        bits = x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16
        result = bits.to(tl.float32, bitcast=True).to(COMPUTE_DTYPE)
    else:
        result = x.to(COMPUTE_DTYPE)
    return result


@triton.jit
def downcast(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Cast `x` to `DTYPE`, rounding to nearest with ties to even."""
    if INTERPRETED and tl.bfloat16 == DTYPE:  # the interpreter truncates
        bits = x.to(tl.float32).to(tl.uint32, bitcast=True)
        rounded = tl.where(x == x, _shift_right_rounded(bits, 16), 0x7FFF)
        x = rounded.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    return x.to(DTYPE)


@triton.jit
def _shift_right_rounded(bits: tl.tensor, SHIFT: tl.constexpr) -> tl.tensor:
    """Return `bits / 2**SHIFT`, rounded to nearest with ties to even."""
    return (bits + ((1 << (SHIFT - 1)) - 1) + ((bits >> SHIFT) & 1)) >> SHIFT


@triton.jit
def round_to_int8(x: tl.tensor) -> tl.tensor:
    """Round `x`, which must be in [-128, 127], to nearest with ties to even."""
    # Adding a constant whose ULP is 1 rounds `x`, and leaves the integer in the low bits.
    if x.dtype == tl.float64:
        rounded = (x + 1.5 * 2.0**52).to(tl.int64, bitcast=True)
    else:
        rounded = (x + 1.5 * 2.0**23).to(tl.int32, bitcast=True)
    return rounded.to(tl.int8)


@triton.jit
def encode_fp8(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Return the `DTYPE` bits nearest to float32 `x`, which must be in range or NaN."""
    MANTISSA_BITS: tl.constexpr = 2 if DTYPE == "float8_e5m2" else 3
    EXP_BIAS: tl.constexpr = 15 if DTYPE == "float8_e5m2" else 7
    magnitude = tl.abs(x)
    # Round off the extra mantissa bits, and rebias the exponent from 127.
    normal = _shift_right_rounded(magnitude.to(tl.int32, bitcast=True), 23 - MANTISSA_BITS)
    normal -= (127 - EXP_BIAS) << MANTISSA_BITS
    subnormal = round_to_int8(magnitude * 2.0 ** (EXP_BIAS + MANTISSA_BITS - 1)).to(tl.int32)
    code = tl.where(x == x, tl.where(magnitude < 2.0 ** (1 - EXP_BIAS), subnormal, normal), 0x7F)
    sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
    return (sign | code).to(tl.uint8)


@triton.jit
def fp8_to_half(byte: tl.tensor) -> tl.tensor:
    """Decode an e4m3 `byte`. Its bits, placed in a float16, give a value 2**8 times too small."""
    bits = byte.to(tl.uint16)
    bits = tl.where((bits & 0x7F) == 0x7F, 0x7E00, ((bits & 0x80) << 8) | ((bits & 0x7F) << 7))
    return bits.to(tl.uint16).to(tl.float16, bitcast=True) * tl.full((), 2**8, tl.float16)


@triton.jit
def decode_fp8(byte: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if DTYPE == "float8_e5m2":  # e5m2 is the high byte of a float16
        result = (byte.to(tl.uint16) << 8).to(tl.float16, bitcast=True)
    else:
        result = fp8_to_half(byte).to(tl.float32)
    return result


@triton.jit
def pack_halves(low: tl.tensor, high: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Return int32 words of the float32 `low` and `high`, which are exact in the 16-bit `DTYPE`."""
    low_bits = downcast(low, DTYPE).to(tl.uint16, bitcast=True).to(tl.int32)
    return downcast(high, DTYPE).to(tl.uint16, bitcast=True).to(tl.int32) << 16 | low_bits


@triton.jit
def unpack_halves(words: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    """Return the float32 `low` and `high` that `pack_halves` stored in `words`."""
    low = words.to(tl.uint16).to(DTYPE, bitcast=True)
    high = (words >> 16).to(tl.uint16).to(DTYPE, bitcast=True)
    return upcast(low, tl.float32), upcast(high, tl.float32)
