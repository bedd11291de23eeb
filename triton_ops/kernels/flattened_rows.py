"""Tail handling for `runtime.flattened_rows`. `last_cols` is None for unflattened rows.

The last few elements, the tail, may not fill a 16-byte access. A mask that split an access would
make every access narrow, so the main pass skips the tail and one program makes a second pass.
"""

import triton
import triton.language as tl

from .tiles import Tile, assume_aligned


@triton.jit
def get_columns(col_tile: tl.tensor, last_cols: tl.tensor, TILE_COLS: tl.constexpr) -> tl.tensor:
    cols = col_tile * TILE_COLS + tl.arange(0, TILE_COLS)[None, :]
    # Indexing a repeated vector takes a division, which is much cheaper in 32 bits.
    return cols if last_cols is None else cols.to(tl.uint32)


@triton.jit
def has_tail(last_cols: tl.tensor, ALIGN: tl.constexpr, TILE_COLS: tl.constexpr) -> tl.tensor:
    """Return whether this program runs the tail pass: the first one in the tail's columns does."""
    first_col = tl.program_id(0).to(tl.int64) * TILE_COLS
    return (first_col < last_cols) & (first_col + TILE_COLS > assume_aligned(last_cols, ALIGN))


@triton.jit
def get_pass_tile(
    first_row: tl.tensor, cols: tl.tensor, n_rows: tl.tensor, n_cols: tl.tensor,
    last_cols: tl.tensor, IS_TAIL: tl.constexpr, ALIGN: tl.constexpr, TILE_ROWS: tl.constexpr,
) -> Tile:  # fmt: skip
    """Return the tile of the main or tail pass. Its row mask also bounds the last row's columns."""
    lanes = tl.arange(0, TILE_ROWS)[:, None]
    rows = tl.cast(n_rows - 1 if IS_TAIL else first_row, tl.int64) + lanes
    if last_cols is None:
        mask = rows < n_rows
    elif IS_TAIL:
        mask = (lanes == 0) & (cols >= assume_aligned(last_cols, ALIGN)) & (cols < last_cols)
    else:
        mask = rows < tl.where(cols < assume_aligned(last_cols, ALIGN), n_rows, n_rows - 1)
    return Tile(rows, mask, cols, cols < n_cols)
