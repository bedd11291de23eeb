"""Loads a quantized weight as `[outputs, BLOCK_K]` tiles, optionally batched; one scale per row."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...kernels.casts import upcast
from ...kernels.optional import get_or_default
from ...kernels.tiles import cast_and_store, get_program_position
from .unpack_kernels import convert_to_operand, unpack_bytes, unpack_nibble_plane, unpack_nibbles


class Weight(NamedTuple):
    qdata_ptr: Any
    scales_ptr: Any
    zero_points_ptr: Any
    layout: Any  # a `WeightLayout`


class WeightFormat(NamedTuple):
    BITS: Any
    GROUP_SIZE: Any  # a constant, to avoid an integer division in every loop iteration
    BLOCK_K: Any
    DOT_DTYPE: Any  # the dtype of the operands of `tl.dot`
    PTX_UNIT: Any
    EVEN_K: Any  # whether every K block is in bounds
    N_PLANES: Any  # 4 for `load_nibble_planes`, otherwise 1


@triton.jit
def compute_group_index(k_starts: tl.tensor, GROUP_SIZE: tl.constexpr) -> tl.tensor:
    """Return the quantization group of each index in `k_starts`. A size of 0 means one group."""
    return k_starts // GROUP_SIZE if GROUP_SIZE else k_starts * 0


@triton.jit
def _load_codes(
    weight: Weight, outputs: tl.tensor, k_starts: tl.tensor, DTYPE: tl.constexpr,
    FORMAT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return the stored bits of the K blocks at `k_starts`, as elements of `DTYPE`.

    All `outputs` must be rows of `weight`. Clamping them once is cheaper than masking each load.
    """
    N_BYTES: tl.constexpr = DTYPE.primitive_bitwidth // 8
    N_CODES: tl.constexpr = DTYPE.primitive_bitwidth // FORMAT.BITS
    indices = k_starts // N_CODES + tl.arange(0, (FORMAT.BLOCK_K + N_CODES - 1) // N_CODES)
    offsets = outputs * weight.layout.row_stride // N_BYTES + indices
    pointers = weight.qdata_ptr.to(tl.pointer_type(DTYPE)) + offsets
    if FORMAT.EVEN_K:
        codes = tl.load(pointers)
    else:
        codes = tl.load(pointers, indices < weight.layout.row_bytes // N_BYTES, other=0.0)
    return codes


@triton.jit
def load_zero_points(
    weight: Weight, outputs: tl.tensor, mask: tl.tensor, k_starts: tl.tensor, FORMAT: tl.constexpr
) -> tl.tensor:
    """Return the unsigned zero points, which are packed along the output features, or None."""
    BITS: tl.constexpr = FORMAT.BITS
    zero_points = None
    if weight.zero_points_ptr is not None:
        strides = weight.layout.zero_points_strides
        offsets = outputs // (32 // BITS) * strides[0]
        offsets += compute_group_index(k_starts, FORMAT.GROUP_SIZE) * strides[1]
        words = tl.load(weight.zero_points_ptr + offsets, mask, other=0)
        zero_points = (words >> (outputs % (32 // BITS) * BITS).to(tl.int32)) & (2**BITS - 1)
    return zero_points


@triton.jit
def load_qdata(
    weight: Weight, outputs: tl.tensor, k_starts: tl.tensor, zero_point: tl.tensor,
    FORMAT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return the quantized values of the K blocks at `k_starts`, minus `zero_point` if given."""
    BITS: tl.constexpr = FORMAT.BITS
    STORED_DTYPE: tl.constexpr = weight.qdata_ptr.dtype.element_ty
    IS_PACKED: tl.constexpr = STORED_DTYPE == tl.int32
    stored = _load_codes(weight, outputs, k_starts, tl.uint8 if IS_PACKED else STORED_DTYPE, FORMAT)
    if not IS_PACKED:
        qdata = convert_to_operand(stored, FORMAT.DOT_DTYPE, FORMAT.PTX_UNIT)
    elif BITS == 8:
        qdata = unpack_bytes(stored, zero_point, FORMAT.DOT_DTYPE, FORMAT.PTX_UNIT)
    elif FORMAT.BLOCK_K == 1:  # the two nibbles of a byte may be in different groups
        codes = (stored.to(tl.int32) >> k_starts % 2 * 4) & 15
        qdata = (codes - get_or_default(zero_point, 8)).to(FORMAT.DOT_DTYPE)
    else:
        qdata = unpack_nibbles(stored, zero_point, FORMAT.DOT_DTYPE, FORMAT.PTX_UNIT)
    return qdata


@triton.jit
def load_nibble_planes(
    weight: Weight, outputs: tl.tensor, k_starts: tl.tensor, FORMAT: tl.constexpr
) -> tl.tuple:
    """Return the 4-bit values of the K blocks at `k_starts`, as `N_PLANES` tiles.

    Plane `i` has every fourth input feature from `i`. Two of its values are 16 bits apart in the
    stored weight, as they are in a tensor core operand, so one mask unpacks both.
    """
    codes, planes = _load_codes(weight, outputs, k_starts, tl.uint16, FORMAT), ()
    for i in tl.static_range(FORMAT.N_PLANES):
        planes += (unpack_nibble_plane(codes, i, FORMAT.DOT_DTYPE, FORMAT.PTX_UNIT),)
    return planes


@triton.jit
def load_scales(
    weight: Weight, outputs: tl.tensor, mask: tl.tensor, k_starts: tl.tensor, FORMAT: tl.constexpr
) -> tl.tensor:
    layout = weight.layout
    offsets = outputs // layout.block_rows * layout.scales_strides[0]
    offsets += compute_group_index(k_starts, FORMAT.GROUP_SIZE) * layout.scales_strides[1]
    return tl.load(weight.scales_ptr + offsets, mask, other=0)


@triton.jit
def linear_dequantize(
    qdata_ptr: tl.tensor, scales_ptr: tl.tensor, zero_points_ptr: tl.tensor, out_ptr: tl.tensor,
    layout: tl.tuple, n_out: tl.tensor, n_in: tl.tensor, n_col_tiles: tl.tensor,
    BITS: tl.constexpr, COMPUTE_DTYPE: tl.constexpr, BLOCK_K: tl.constexpr,
    N_K_BLOCKS: tl.constexpr, GROUP_SIZE: tl.constexpr, TILE_ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Write the dequantized weight to `out_ptr`, for PyTorch's matmul."""
    row_tile, col_tile = get_program_position(n_col_tiles)
    outputs = row_tile * TILE_ROWS + tl.arange(0, TILE_ROWS)[None, :, None]
    k_blocks = col_tile.to(tl.int32) * N_K_BLOCKS + tl.arange(0, N_K_BLOCKS)[:, None, None]
    k_starts = k_blocks * BLOCK_K
    weight, is_output = Weight(qdata_ptr, scales_ptr, zero_points_ptr, layout), outputs < n_out
    FORMAT: tl.constexpr = WeightFormat(BITS, GROUP_SIZE, BLOCK_K, tl.float32, None, False, 1)
    is_block = is_output & (k_starts < n_in)
    zero_points = load_zero_points(weight, outputs, is_block, k_starts, FORMAT)
    qdata = load_qdata(weight, tl.minimum(outputs, n_out - 1), k_starts, zero_points, FORMAT)
    scales = upcast(load_scales(weight, outputs, is_block, k_starts, FORMAT), COMPUTE_DTYPE)
    cols = k_starts + tl.arange(0, BLOCK_K)[None, None, :]
    offsets, values = outputs * n_in + cols, qdata.to(COMPUTE_DTYPE) * scales
    cast_and_store(out_ptr, offsets, values, is_output & (cols < n_in))
