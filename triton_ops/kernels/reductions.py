"""Per-program partial sums of a broadcast operand's gradient, and the kernel that adds them.

The summation order is fixed, so that gradients are bitwise deterministic. With `ABSMAX`, the
reduction is the maximum absolute value instead of the sum.
"""

import triton
import triton.language as tl

from .interpreter import dynamic_range
from .tiles import assume_aligned, cast_and_store


@triton.jit
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Return the larger of `abs(a)` and `abs(b)`, propagating NaN."""
    return tl.maximum(tl.abs(a), tl.abs(b), tl.PropagateNan.ALL)


@triton.jit
def reduce_absmax(tile: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """Return the absmax of float32 `tile` along `AXIS`. Comparing as integers propagates NaN."""
    bits = tile.to(tl.int32, bitcast=True) & 0x7FFFFFFF
    return tl.max(bits, AXIS, keep_dims=True).to(tl.float32, bitcast=True)


@triton.jit
def accumulate(
    total: tl.tensor, term: tl.tensor, mask: tl.tensor, ABSMAX: tl.constexpr = False
) -> tl.tensor:
    return tl.where(mask, maximum(total, term) if ABSMAX else total + term, total)


@triton.jit
def store_total(ptr: tl.tensor, tile: tl.tensor, ABSMAX: tl.constexpr = False) -> None:
    """Reduce `tile` to one value, and store it at this program's index."""
    if ptr is not None:
        total = tl.sum(reduce_absmax(reduce_absmax(tile, 1), 0) if ABSMAX else tile)
        cast_and_store(ptr, tl.program_id(0), total, None)


@triton.jit
def store_sums(
    ptr: tl.tensor, offsets: tl.tensor, tile: tl.tensor, mask: tl.tensor,
    AXIS: tl.constexpr, ABSMAX: tl.constexpr = False,
) -> None:  # fmt: skip
    if ptr is not None:
        totals = reduce_absmax(tile, AXIS) if ABSMAX else tl.sum(tile, AXIS, keep_dims=True)
        cast_and_store(ptr, offsets, totals, mask)


@triton.jit
def _reduce_rows(
    partials_ptr: tl.tensor, out_ptr: tl.tensor, n_rows: tl.tensor, n_cols: tl.tensor,
    ABSMAX: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_COLS: tl.constexpr,
) -> None:  # fmt: skip
    first_col = tl.program_id(0).to(tl.int64) * TILE_COLS
    if first_col < n_cols:
        cols = first_col + tl.arange(0, TILE_COLS)[None, :]
        total = tl.zeros((TILE_ROWS, TILE_COLS), partials_ptr.dtype.element_ty)
        for first_row in dynamic_range(0, n_rows, TILE_ROWS):
            rows = first_row + tl.arange(0, TILE_ROWS)[:, None].to(tl.int64)
            mask = (rows < n_rows) & (cols < n_cols)
            partials = tl.load(partials_ptr + rows * n_cols + cols, mask, other=0)
            total = accumulate(total, partials, True, ABSMAX)
        store_sums(out_ptr, cols, total, cols < n_cols, 0, ABSMAX)


@triton.jit
def add_partial_sums(
    partials_ptrs: tl.tuple, out_ptrs: tl.tuple, row_counts: tl.tuple, col_counts: tl.tuple,
    ALIGNS: tl.constexpr, ABSMAX: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_COLS: tl.constexpr,
) -> None:  # fmt: skip
    """Reduce each matrix in `partials_ptrs` over its rows. Grid axis 1 selects the matrix."""
    for i in tl.static_range(len(out_ptrs)):
        if tl.program_id(1) == i:
            n_cols = assume_aligned(col_counts[i], ALIGNS[i])
            _reduce_rows(
                partials_ptrs[i], out_ptrs[i], row_counts[i], n_cols, ABSMAX, TILE_ROWS, TILE_COLS
            )
