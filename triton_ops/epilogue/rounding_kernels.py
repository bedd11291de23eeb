"""The device code for scales, rounding, saturation and NaN that all quantizing kernels share.

`QUANT` is a `plan.Encoding`.
"""

import math

import triton
import triton.language as tl

from ..kernels.casts import decode_fp8, encode_fp8, round_to_int8
from ..kernels.interpreter import INTERPRETED
from . import rounding_reference

MIN_SCALE = tl.constexpr(rounding_reference.MIN_SCALE)
INFINITY = tl.constexpr(math.inf)


@triton.jit
def _clamp(x: tl.tensor, QUANT: tl.constexpr) -> tl.tensor:
    """Clamp `x` to the range of `QUANT`. Constant symmetric bounds take one sm_90 instruction."""
    if x.dtype == tl.float64:  # Triton would emit that instruction, which has no float64 form
        result = tl.where(x < QUANT.low, QUANT.low, tl.where(x > QUANT.high, QUANT.high, x))
    else:
        result = tl.clamp(x, QUANT.low, QUANT.high, tl.PropagateNan.ALL)
    return result


@triton.jit
def round_and_saturate(x: tl.tensor, QUANT: tl.constexpr) -> tl.tensor:
    """Saturate and round scaled values. NaN becomes 0 in int8 and stays NaN in fp8."""
    x = _clamp(x, QUANT)
    if QUANT.dtype == "int8":
        x = tl.where(x == x, x, 0)
    else:
        x = x.to(tl.float32)
    if QUANT.ties_away:  # setting the lowest mantissa bit changes the rounding of ties only
        bits = x.to(tl.int64 if x.dtype == tl.float64 else tl.int32, bitcast=True)
        x = (bits | 1).to(x.dtype, bitcast=True)

    if QUANT.dtype == "int8":
        result = round_to_int8(x)
    elif QUANT.has_fp8_cast:
        result = x.to(tl.float8e5 if QUANT.dtype == "float8_e5m2" else tl.float8e4nv)
    else:
        result = encode_fp8(x, tl.constexpr(QUANT.dtype))
    return result


@triton.jit
def upcast_qdata(qdata: tl.tensor, COMPUTE_DTYPE: tl.constexpr, QUANT: tl.constexpr) -> tl.tensor:
    if qdata.dtype == tl.uint8:
        qdata = decode_fp8(qdata, tl.constexpr(QUANT.dtype))
    return qdata.to(tl.float32).to(COMPUTE_DTYPE)


@triton.jit
def _fma(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    if INTERPRETED:  # the interpreter's `fma` rounds the product
        result = (a.to(tl.float64) * b.to(tl.float64) + c.to(tl.float64)).to(tl.float32)
    else:
        result = tl.fma(a, b, c)
    return result


@triton.jit
def _refine_quotient(
    quotient: tl.tensor, x: tl.tensor, divisor: tl.tensor, inverse: tl.tensor
) -> tl.tensor:
    """Correct `quotient = x * inverse` to `x / divisor` with two FMAs, so that ties are exact."""
    return _fma(_fma(quotient, divisor, x * -1), inverse * -1, quotient)


@triton.jit
def compute_scales(absmax: tl.tensor, QMAX: tl.constexpr) -> tl.tensor:
    qmax, inverse = tl.full((), QMAX, tl.float32), tl.full((), 1 / QMAX, tl.float32)
    is_inf = absmax == INFINITY
    scales = tl.where(is_inf, absmax, _refine_quotient(absmax * inverse, absmax, qmax, inverse))
    return tl.where(scales < MIN_SCALE, MIN_SCALE, scales)


@triton.jit
def make_safe_divisor(scales: tl.tensor) -> tl.tensor:
    """Return `scales` adjusted so that inf / inf gives inf, and 0 / 0 gives 0."""
    scales = tl.where(tl.abs(scales) < MIN_SCALE, MIN_SCALE, scales)
    return tl.where(scales == INFINITY, 1 / MIN_SCALE, scales)


@triton.jit
def quantize(x: tl.tensor, scales: tl.tensor, QUANT: tl.constexpr) -> tl.tensor:
    divisor = make_safe_divisor(scales).to(x.dtype)
    if x.dtype == tl.float64:
        quotient = x / divisor
    else:
        inverse = 1 / divisor
        quotient = _refine_quotient(_clamp(x * inverse, QUANT), x, divisor, inverse)
    return round_and_saturate(quotient, QUANT)
