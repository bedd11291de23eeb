"""Converts the bytes of a weight to tensor core operands.

At 4 bits this is most of the matmul's instructions. The compiler would convert one byte at a time,
so on NVIDIA inline PTX converts a thread's adjacent values together. `PTX_UNIT` is the unit of
conversion: a "word" in a batched `tl.dot`, a "pair" of values in a large tile, or None for no PTX.
A 4-bit word is unpacked as nibble planes, unless its K block is too short for them.
"""

import triton
import triton.language as tl

from ...kernels.casts import fp8_to_half
from ...kernels.optional import get_or_default

# Writing a small integer to the low mantissa bits of a float whose ULP is 1 adds it to that float:
# 128 in bfloat16, 1024 in float16. These snippets combine each integer with that float's bits.
_NIBBLE_PLANE = "shr.u32 $0, $1, $2; lop3.b32 $0, $0, 0x000F000F, {base}, 0xEA;"
NIBBLE_PLANE_TO_BFLOAT16 = tl.constexpr(_NIBBLE_PLANE.format(base="0x43004300"))
NIBBLE_PLANE_TO_FLOAT16 = tl.constexpr(_NIBBLE_PLANE.format(base="0x64006400"))
BYTES_TO_FLOAT16 = tl.constexpr("prmt.b32 $0, $2, 0x64, 0x4140; prmt.b32 $1, $2, 0x64, 0x4342;")
# The multiplication copies the byte's high nibble to bits 16 to 19.
_NIBBLE_PAIR = """
mul.lo.u32 $2, $3, 0x1001; lop3.b32 $2, $2, 0x000F000F, {base}, 0xEA; mov.b32 {{$0, $1}}, $2;
"""
NIBBLE_PAIR_TO_BFLOAT16 = tl.constexpr(_NIBBLE_PAIR.format(base="0x43004300"))
NIBBLE_PAIR_TO_FLOAT16 = tl.constexpr(_NIBBLE_PAIR.format(base="0x64006400"))
# bfloat16 has 7 mantissa bits, so a byte is (128 + low 7 bits) - (128 or 256, by the top bit).
_BYTE_PAIR = """
cvt.u32.u16 $0, $2; prmt.b32 $0, $0, 0x43, 0x4140;
lop3.b32 $1, $0, 0xFF80FF80, {flip}, 0x6A; and.b32 $0, $0, 0xFF7FFF7F;
"""
SIGNED_PAIR_TO_BFLOAT16 = tl.constexpr(_BYTE_PAIR.format(flip="0"))
CODE_PAIR_TO_BFLOAT16 = tl.constexpr(_BYTE_PAIR.format(flip="0x00800080"))


@triton.jit
def _flip_signs(values: tl.tensor, DTYPE: tl.constexpr, PTX_UNIT: tl.constexpr) -> tl.tensor:
    """Convert between int8 values and their unsigned codes, which are offset by 128."""
    if PTX_UNIT is None:
        flipped = values.to(tl.uint8, bitcast=True) ^ 0x80
    else:
        flipped = tl.inline_asm_elementwise(
            "xor.b32 $0, $1, 0x80808080;", "=r,r", [values], tl.uint8, is_pure=True, pack=4
        )
    return flipped.to(DTYPE, bitcast=True)


@triton.jit
def _remove_offsets(bits: tl.tensor, zero_point: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Return the codes in the low mantissa `bits` of a 16-bit `DTYPE`, minus `zero_point`."""
    BASE: tl.constexpr = 1024 if DTYPE == tl.float16 else 128
    return bits.to(DTYPE, bitcast=True) - tl.cast(BASE + zero_point, DTYPE)


@triton.jit
def _convert_byte_pairs(values: tl.tensor, ASSEMBLY: tl.constexpr) -> tl.tensor:
    low_bits, top_bit = tl.inline_asm_elementwise(
        ASSEMBLY, "=&r,=&r,h", [values], (tl.bfloat16, tl.bfloat16), is_pure=True, pack=2
    )
    return low_bits - top_bit


@triton.jit
def convert_to_operand(qdata: tl.tensor, DTYPE: tl.constexpr, PTX_UNIT: tl.constexpr) -> tl.tensor:
    """Convert int8 or e4m3 `qdata` exactly to `DTYPE`. uint8 input contains e4m3 bits."""
    if qdata.dtype == tl.uint8:
        qdata = fp8_to_half(qdata)
    elif qdata.dtype != tl.int8 and qdata.dtype != DTYPE:
        qdata = qdata.to(tl.float16)
    elif DTYPE == tl.float16 and PTX_UNIT is not None:
        qdata = unpack_bytes(_flip_signs(qdata, tl.uint8, PTX_UNIT), None, DTYPE, PTX_UNIT)
    elif DTYPE == tl.bfloat16 and PTX_UNIT == "pair":
        qdata = _convert_byte_pairs(qdata, SIGNED_PAIR_TO_BFLOAT16)
    if qdata.dtype == tl.float16 and DTYPE != tl.float16:
        qdata = qdata.to(tl.float32)
    return qdata.to(DTYPE)


@triton.jit
def unpack_bytes(
    codes: tl.tensor, zero_point: tl.tensor, DTYPE: tl.constexpr, PTX_UNIT: tl.constexpr
) -> tl.tensor:
    """Return `codes - zero_point` in `DTYPE`. A `zero_point` of None is 128."""
    if DTYPE == tl.float16 and PTX_UNIT is not None:
        biased = tl.inline_asm_elementwise(
            BYTES_TO_FLOAT16, "=&r,=&r,r", [codes], tl.float16, is_pure=True, pack=4
        )
        qdata = _remove_offsets(biased, get_or_default(zero_point, 128), DTYPE)
    else:
        if DTYPE == tl.bfloat16 and PTX_UNIT == "pair":
            qdata = _convert_byte_pairs(codes, CODE_PAIR_TO_BFLOAT16)
        else:
            qdata = _flip_signs(codes, tl.int8, PTX_UNIT).to(DTYPE)
        if zero_point is not None:
            qdata -= (zero_point - 128).to(DTYPE)
    return qdata


@triton.jit
def unpack_nibbles(
    codes: tl.tensor, zero_point: tl.tensor, DTYPE: tl.constexpr, PTX_UNIT: tl.constexpr
) -> tl.tensor:
    """Return each byte's low, then high nibble, minus `zero_point`. None is 8."""
    IS_HALF: tl.constexpr = DTYPE == tl.float16
    if PTX_UNIT is None:
        nibbles = tl.interleave(codes & 15, codes >> 4).to(tl.int32)
        qdata = (nibbles - get_or_default(zero_point, 8)).to(DTYPE)
    else:
        low, high, _ = tl.inline_asm_elementwise(
            NIBBLE_PAIR_TO_FLOAT16 if IS_HALF else NIBBLE_PAIR_TO_BFLOAT16, "=h,=h,=r,r",
            [codes.to(tl.uint32)], (tl.uint16, tl.uint16, tl.uint32), is_pure=True, pack=1,
        )  # fmt: skip
        qdata = _remove_offsets(tl.interleave(low, high), get_or_default(zero_point, 8), DTYPE)
    return qdata


@triton.jit
def unpack_nibble_plane(
    codes: tl.tensor, PLANE: tl.constexpr, DTYPE: tl.constexpr, PTX_UNIT: tl.constexpr
) -> tl.tensor:
    """Return nibble number `PLANE` of each of the 16-bit `codes`, minus 8."""
    IS_HALF: tl.constexpr = DTYPE == tl.float16
    if PTX_UNIT is None:
        qdata = (((codes.to(tl.int32) >> 4 * PLANE) & 15) - 8).to(DTYPE)
    else:
        biased = tl.inline_asm_elementwise(
            NIBBLE_PLANE_TO_FLOAT16 if IS_HALF else NIBBLE_PLANE_TO_BFLOAT16, "=r,r,r,r",
            [codes, tl.full(codes.shape, 4 * PLANE, tl.int32)], tl.uint16, is_pure=True, pack=2,
        )  # fmt: skip
        qdata = _remove_offsets(biased, 8, DTYPE)
    return qdata
