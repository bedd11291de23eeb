"""PTX's number formats. Floats are decoded to float64, which holds all of them exactly."""

import numpy as np

UNSIGNED = {1: np.bool_, 8: np.uint8, 16: np.uint16, 32: np.uint32, 64: np.uint64}
SIGNED = {8: np.int8, 16: np.int16, 32: np.int32, 64: np.int64}
FLOAT_BITS = {"e4m3": 8, "e5m2": 8, "f16": 16, "bf16": 16, "f32": 32, "tf32": 32, "f64": 64}
_NATIVE = {"f16": np.float16, "f32": np.float32, "tf32": np.float32, "f64": np.float64}


def _make_fp8_table(mantissa, bias):
    codes = np.arange(128)
    exponent, fraction = codes >> mantissa, (codes % 2**mantissa) / 2**mantissa
    return np.where(exponent == 0, fraction * 2, 1 + fraction) * 2.0 ** (exponent - bias)


_FP8_VALUES = {"e4m3": _make_fp8_table(3, 7), "e5m2": _make_fp8_table(2, 15)}
_FP8_VALUES["e4m3"][127:] = np.nan
_FP8_VALUES["e5m2"][124:] = [np.inf, np.nan, np.nan, np.nan]


def count_bits(ptx_type):
    """Return the width of `ptx_type`, such as "s32" or "bf16x2", in bits."""
    if ptx_type.endswith("x2"):
        return 2 * count_bits(ptx_type[:-2])
    return 1 if ptx_type == "pred" else FLOAT_BITS.get(ptx_type) or int(ptx_type[1:])


def decode(raw, ptx_type):
    """Return the bit patterns `raw` of `ptx_type` as float64 values."""
    if ptx_type in _FP8_VALUES:
        return _FP8_VALUES[ptx_type][raw & 127] * np.where(raw & 128, -1.0, 1.0)
    if ptx_type == "bf16":
        raw, ptx_type = raw.astype(np.uint32) << np.uint32(16), "f32"
    return raw.view(_NATIVE[ptx_type]).astype(np.float64)


def encode(x, ptx_type, rounding="rn"):
    """Return the bit patterns of `x` in `ptx_type`. fp8 saturates, like every PTX cast to it."""
    if ptx_type in _FP8_VALUES:
        finite = _FP8_VALUES[ptx_type][np.isfinite(_FP8_VALUES[ptx_type])]
        midpoints = (finite[1:] + finite[:-1]) / 2
        low, high = (np.searchsorted(midpoints, np.abs(x), side) for side in ("left", "right"))
        code = np.where(low % 2 == 0, low, high) | np.signbit(x) * 128
        return np.where(np.isnan(x), 127, code).astype(np.uint8)
    if ptx_type == "bf16":
        x_float32 = x.astype(np.float32)
        raw = _round_to_odd(x_float32, x - x_float32).view(np.uint32)
        raw = (raw + np.uint32(0x7FFF) + ((raw >> np.uint32(16)) & np.uint32(1))) >> np.uint32(16)
        raw = np.where(np.isnan(x), 0x7FFF, raw).astype(np.uint16)
    else:
        raw = x.astype(_NATIVE[ptx_type]).view(UNSIGNED[FLOAT_BITS[ptx_type]])
    if rounding != "rn":  # use the adjacent value if the nearest is in the wrong direction
        rounded = decode(raw, ptx_type)
        is_wrong = {"rz": np.abs(rounded) > np.abs(x), "rm": rounded > x, "rp": rounded < x}[
            rounding
        ]
        raw = np.where(is_wrong, np.where(np.abs(rounded) > np.abs(x), raw - 1, raw + 1), raw)
    return raw


def _round_to_odd(rounded, error):
    """Round to odd, given the `error` of `rounded`, so that a later rounding is still correct."""
    is_even = rounded.view(UNSIGNED[8 * rounded.itemsize]) % 2 == 0
    adjacent = np.nextafter(rounded, np.where(error > 0, np.inf, -np.inf).astype(rounded.dtype))
    return np.where(is_even & np.isfinite(error) & (error != 0), adjacent, rounded)


def fma(a, b, c, ptx_type):
    """Return `a * b + c` in float64, such that encoding it as `ptx_type` rounds only once."""
    if ptx_type == "f64":  # 11 guard bits, rather than exact
        return (a.astype(np.longdouble) * b + c).astype(np.float64)
    product = a * b
    total = product + c
    rounded_c = total - product  # the TwoSum algorithm gives the exact error of `total`
    return _round_to_odd(total, (product - (total - rounded_c)) + (c - rounded_c))


def flush_subnormals(x):
    return np.where(np.abs(x) < 2.0**-126, np.copysign(0.0, x), x)


def round_approximately(exact):
    """Return the farther float32 neighbor of `exact`: an error below 1 ulp, as a GPU may have."""
    nearest = exact.astype(np.float32)
    farthest = np.nextafter(nearest, np.where(exact > nearest, np.inf, -np.inf).astype(np.float32))
    keep = (nearest == exact) | ~np.isfinite(nearest) | ~np.isfinite(farthest) | (nearest == 0)
    keep |= np.abs(nearest) == 1  # a result that has saturated at 1 is kept
    return np.where(keep, nearest, farthest).astype(np.float64)


def concat_bits(parts):
    """Concatenate the bits of `parts` into one integer, least significant first."""
    bits = 8 * parts[0].itemsize
    packed_dtype = UNSIGNED[bits * len(parts)]
    return sum(part.astype(packed_dtype) << packed_dtype(bits * i) for i, part in enumerate(parts))
