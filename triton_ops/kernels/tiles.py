"""Indexing, loads and stores of strided tiles. `runtime.layouts` defines the layouts.

An optional pointer may be None. A load from it returns None, and its uses are compiled away.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .casts import downcast, upcast


class Tile(NamedTuple):
    """Row and column indices with their masks. Indices are int64, so no offset overflows."""

    rows: Any  # shape [TILE_ROWS, 1]
    row_mask: Any
    cols: Any  # shape [1, TILE_COLS]
    col_mask: Any


class Operand(NamedTuple):
    ptr: Any
    layout: Any  # a `Layout`, or the `Axes` of a vector


@triton.jit
def assume_aligned(n: tl.tensor, ALIGN: tl.constexpr) -> tl.tensor:
    """Return `n`, a multiple of `ALIGN`, in a form that lets the compiler infer the alignment."""
    return tl.cast(n // ALIGN, tl.int64) * ALIGN


@triton.jit
def get_program_position(n_col_tiles: tl.tensor) -> tl.tuple:
    """Return this program's (row, column) tile index. Only grid axis 0 is unlimited in size."""
    # Unsigned division takes fewer instructions.
    program, n_col_tiles = tl.program_id(0).to(tl.uint32), tl.cast(n_col_tiles, tl.uint32)
    return (program // n_col_tiles).to(tl.int64), (program % n_col_tiles).to(tl.int64)


@triton.jit
def compute_offsets(axes: tl.tuple, index: tl.tensor, ALIGN: tl.constexpr) -> tl.tensor:
    offsets = tl.zeros(index.shape, tl.int64)
    for i in tl.static_range(0, len(axes) - 1, 2):
        size = tl.cast(axes[i + 1], index.dtype)
        offsets += (index % size).to(tl.int64) * assume_aligned(axes[i], ALIGN)
        index = index // size
    return offsets + index.to(tl.int64) * assume_aligned(axes[len(axes) - 1], ALIGN)


@triton.jit
def compute_offsets_and_mask(
    row_axes: tl.tuple, col_axes: tl.tuple, tile: Tile, ALIGN: tl.constexpr
) -> tl.tuple:
    """Return the offsets and mask of `tile`, with size 1 along the axes that are broadcast."""
    offsets, mask = tl.zeros((1, 1), tl.int64), tl.full((1, 1), True, tl.int1)
    if len(col_axes) > 0:
        offsets, mask = compute_offsets(col_axes, tile.cols, 1), tile.col_mask
    if len(row_axes) > 0:
        offsets += compute_offsets(row_axes, tile.rows, ALIGN if len(col_axes) > 0 else 1)
        mask &= tile.row_mask
    return offsets, mask


@triton.jit
def load_tile(
    matrix: Operand, tile: Tile, ALIGN: tl.constexpr, COMPUTE_DTYPE: tl.constexpr
) -> tl.tensor:
    if matrix.ptr is None:
        values = None
    else:
        mask = tile.row_mask & tile.col_mask
        offsets = compute_offsets(matrix.layout.rows, tile.rows, ALIGN)
        offsets += compute_offsets(matrix.layout.cols, tile.cols, 1)
        values = upcast(tl.load(matrix.ptr + offsets, mask, other=0.0), COMPUTE_DTYPE)
    return values


@triton.jit
def load_vector(
    vector: Operand, index: tl.tensor, mask: tl.tensor, COMPUTE_DTYPE: tl.constexpr
) -> tl.tensor:
    """Load a per-row or per-column `vector` at `index`, or one value if its layout is None."""
    if vector.ptr is None:
        values = None
    elif vector.layout is None:
        values = upcast(tl.load(vector.ptr), COMPUTE_DTYPE)
    else:
        offsets = compute_offsets(vector.layout, index, 1)
        values = upcast(tl.load(vector.ptr + offsets, mask, other=0.0), COMPUTE_DTYPE)
    return values


@triton.jit
def cast_and_store(ptr: tl.tensor, offsets: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    if ptr is not None:
        tl.store(ptr + offsets, downcast(values, ptr.dtype.element_ty), mask)


@triton.jit
def store_tile(ptr: tl.tensor, tile: Tile, n_cols: tl.tensor, values: tl.tensor) -> None:
    """Store `values` at `tile` of a contiguous matrix with `n_cols` columns."""
    cast_and_store(ptr, tile.rows * n_cols + tile.cols, values, tile.row_mask & tile.col_mask)
