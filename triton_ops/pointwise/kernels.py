"""The kernel that applies a pointwise function to broadcast tensors, and reduces its results."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..kernels.casts import cast_scalar, decode_fp8, upcast
from ..kernels.flattened_rows import get_columns, get_pass_tile, has_tail
from ..kernels.interpreter import dynamic_range
from ..kernels.reductions import accumulate, store_sums, store_total
from ..kernels.tiles import (
    Operand,
    Tile,
    assume_aligned,
    cast_and_store,
    compute_offsets_and_mask,
    get_program_position,
)
from .function import N_FLOATS, N_INPUTS

N_VALUES = tl.constexpr(N_INPUTS + N_FLOATS + 1)  # non-constant function arguments


class PartialSumPosition(NamedTuple):
    """The position of a program's partial sums in their buffer."""

    row_block: Any
    program_index: Any  # among the programs that cover the same rows of a slice
    rows: Any  # within the slice
    slice_rows: Any
    cols: Any
    n_cols: Any


@triton.jit
def _is_first_repeat(layout: tl.tuple, tile: Tile) -> tl.tensor:
    """Return a mask of the first occurrence of each broadcast element in `tile`."""
    repeats, _ = compute_offsets_and_mask(layout.row_repeats, layout.col_repeats, tile, 1)
    return repeats == 0


@triton.jit
def _load(
    ptr: tl.tensor, layout: tl.tuple, tile: Tile, DTYPE: tl.constexpr, ALIGN: tl.constexpr
) -> tl.tensor:
    offsets, mask = compute_offsets_and_mask(layout.rows, layout.cols, tile, ALIGN)
    value = tl.load(ptr + offsets, mask, other=0.0)
    if len(layout.fp8) > 0:
        value = decode_fp8(value, "float8_e5m2" if layout.fp8[0] else "float8_e4m3fn")
    if len(layout.row_repeats) + len(layout.col_repeats) > 0:
        value = tl.where(_is_first_repeat(layout, tile), upcast(value, DTYPE), 0)
    return value


@triton.jit
def _upcast_if_float(value: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return upcast(value, DTYPE) if DTYPE.is_floating() else value


@triton.jit
def _write_output(
    out: Operand, results: tl.tuple, total: tl.tensor, tile: Tile,
    INDEX: tl.constexpr, KEEP: tl.constexpr, ABSMAX: tl.constexpr, ALIGN: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Store `results[INDEX]` if `KEEP` is "all", or else accumulate it. Return `total`."""
    if out.ptr is not None:
        mask = tile.row_mask & tile.col_mask
        if KEEP == "all":
            offsets, _ = compute_offsets_and_mask(out.layout.rows, out.layout.cols, tile, ALIGN)
            offsets, mask = tl.broadcast(offsets, mask & _is_first_repeat(out.layout, tile))
            cast_and_store(out.ptr, offsets, results[INDEX], mask)
        else:
            total = accumulate(total, results[INDEX], mask, ABSMAX)
    return total


@triton.jit
def _store_partial_sums(
    ptr: tl.tensor, total: tl.tensor, position: PartialSumPosition,
    KEEP: tl.constexpr, ABSMAX: tl.constexpr,
) -> None:  # fmt: skip
    row_block, program_index, rows, slice_rows, cols, n_cols = position
    if KEEP == "layer":
        offsets = (row_block * slice_rows + rows) * n_cols + cols
        cast_and_store(ptr, offsets, total, (rows < slice_rows) & (cols < n_cols))
    elif KEEP == "rows":
        store_sums(ptr, program_index * slice_rows + rows, total, rows < slice_rows, 1, ABSMAX)
    elif KEEP == "cols":
        store_sums(ptr, row_block * n_cols + cols, total, cols < n_cols, 0, ABSMAX)
    elif KEEP == "nothing":
        store_total(ptr, total, ABSMAX)


@triton.jit(
    do_not_specialize=[
        "n_rows", "n_cols", "last_cols", "n_col_tiles", "slice_rows", "slices_per_block",
        "int0", "int1",
    ]
)  # fmt: skip
def broadcast_map(
    in0_ptr: tl.tensor, in1_ptr: tl.tensor, in2_ptr: tl.tensor, in3_ptr: tl.tensor,
    in4_ptr: tl.tensor, out0_ptr: tl.tensor, out1_ptr: tl.tensor, out2_ptr: tl.tensor,
    in_layouts: tl.tuple, out_layouts: tl.tuple,
    n_rows: tl.tensor, n_cols: tl.tensor, last_cols: tl.tensor, n_col_tiles: tl.tensor,
    slice_rows: tl.tensor, slices_per_block: tl.tensor,
    float0: tl.float64, float1: tl.float64, float2: tl.float64, float3: tl.float64,
    int0: tl.int64, int1: tl.int64, parameter_indices: tl.tuple, FUNCTION: tl.constexpr,
    CONSTANT0: tl.constexpr, CONSTANT1: tl.constexpr, CONSTANT2: tl.constexpr,
    KEEP0: tl.constexpr, KEEP1: tl.constexpr, KEEP2: tl.constexpr, ABSMAX: tl.constexpr,
    DTYPE: tl.constexpr, ALIGN: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_COLS: tl.constexpr,
) -> None:  # fmt: skip
    """Apply `FUNCTION` to the inputs in the compute dtype `DTYPE`, and store or reduce its results.

    The rows form slices of `slice_rows`. A program processes one tile of each slice in a row block.
    `KEEP` is what an output retains: "all", or after a reduction over the slices, a whole slice
    ("layer"), its "rows", its "cols" or "nothing". Tuning tables store these words.
    `parameter_indices` come from `PointwiseFunction.get_parameter_indices`.
    """
    n_cols = assume_aligned(n_cols, ALIGN)
    row_tile, col_tile = get_program_position(n_col_tiles)
    row_block = tl.zeros((), tl.int64)
    if slices_per_block is None:  # no reduction, so the loop over slices is compiled away
        n_block_slices: tl.constexpr = 1
    else:
        n_block_slices = slices_per_block
        n_row_tiles = (tl.cast(slice_rows, tl.int64) + TILE_ROWS - 1) // TILE_ROWS
        row_block, row_tile = row_tile // n_row_tiles, row_tile % n_row_tiles
    rows_in_slice = row_tile * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    cols = get_columns(col_tile, last_cols, TILE_COLS)

    zeros = tl.zeros((TILE_ROWS, TILE_COLS), DTYPE)
    total0, total1, total2 = zeros, zeros, zeros
    if DTYPE.is_floating():
        scalar0, scalar1 = cast_scalar(float0, tl.float64), cast_scalar(float1, tl.float64)
    else:
        scalar0 = cast_scalar(int0, tl.int64).to(DTYPE)
        scalar1 = cast_scalar(int1, tl.int64).to(DTYPE)
    scalar2, scalar3 = cast_scalar(float2, tl.float64), cast_scalar(float3, tl.float64)
    CONSTANTS: tl.constexpr = (DTYPE, None, CONSTANT0, CONSTANT1, CONSTANT2)
    out0, out1 = Operand(out0_ptr, out_layouts[0]), Operand(out1_ptr, out_layouts[1])
    out2 = Operand(out2_ptr, out_layouts[2])

    for IS_TAIL in tl.static_range(1 if last_cols is None else 2):
        n_slices = has_tail(last_cols, ALIGN, TILE_COLS).to(tl.int32) if IS_TAIL else n_block_slices
        for step in dynamic_range(0, n_slices, 1):
            first_row = (row_block * n_block_slices + step) * slice_rows + row_tile * TILE_ROWS
            rows, row_mask, _, col_mask = get_pass_tile(
                first_row, cols, n_rows, n_cols, last_cols, IS_TAIL, ALIGN, TILE_ROWS
            )
            if slices_per_block is not None:
                row_mask &= rows_in_slice < slice_rows
            # Splitting a row index into axes takes divisions, which are much cheaper in 32 bits.
            row_indices = rows.to(tl.uint32) if n_rows.dtype == tl.int32 else rows
            tile = Tile(row_indices, row_mask, cols, col_mask)
            # Unrolled, because Triton cannot put a None that a function returns in a tuple.
            values = (
                in0_ptr if in0_ptr is None else _load(in0_ptr, in_layouts[0], tile, DTYPE, ALIGN),
                in1_ptr if in1_ptr is None else _load(in1_ptr, in_layouts[1], tile, DTYPE, ALIGN),
                in2_ptr if in2_ptr is None else _load(in2_ptr, in_layouts[2], tile, DTYPE, ALIGN),
                in3_ptr if in3_ptr is None else _load(in3_ptr, in_layouts[3], tile, DTYPE, ALIGN),
                in4_ptr if in4_ptr is None else _load(in4_ptr, in_layouts[4], tile, DTYPE, ALIGN),
                scalar0, scalar1, scalar2, scalar3, zeros,
            )  # fmt: skip
            results = FUNCTION(
                *[
                    _upcast_if_float(values[i], DTYPE) if i < N_VALUES else CONSTANTS[i - N_VALUES]
                    for i in parameter_indices
                ]
            )
            if isinstance(results, tl.tensor):
                results = (results,)
            total0 = _write_output(out0, results, total0, tile, 0, KEEP0, ABSMAX, ALIGN)
            total1 = _write_output(out1, results, total1, tile, 1, KEEP1, ABSMAX, ALIGN)
            total2 = _write_output(out2, results, total2, tile, 2, KEEP2, ABSMAX, ALIGN)

    program_index = row_block * n_col_tiles + col_tile
    position = PartialSumPosition(row_block, program_index, rows_in_slice, slice_rows, cols, n_cols)
    _store_partial_sums(out0_ptr, total0, position, KEEP0, ABSMAX)
    _store_partial_sums(out1_ptr, total1, position, KEEP1, ABSMAX)
    _store_partial_sums(out2_ptr, total2, position, KEEP2, ABSMAX)
