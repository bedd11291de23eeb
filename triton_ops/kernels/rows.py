"""Register-resident rows, stored as a tuple of column tiles of power-of-two width.

A width of 768 thus takes three tiles of 256 columns instead of one of 1024.
"""

import triton
import triton.language as tl

from .tiles import Operand, Tile, assume_aligned, load_vector


@triton.jit
def get_column_tile(
    rows: tl.tensor, row_mask: tl.tensor, first_col: tl.tensor, n_cols: tl.tensor,
    INDEX: tl.constexpr, N_TILES: tl.constexpr, TILE_COLS: tl.constexpr,
    MAX_VECTOR_COLS: tl.constexpr = None,
) -> Tile:  # fmt: skip
    """Return column tile `INDEX` of `rows`. Only the last of the `N_TILES` needs a column mask.

    `MAX_VECTOR_COLS` limits the adjacent columns that the compiler assigns to one thread.
    """
    cols = first_col + INDEX * TILE_COLS + tl.arange(0, TILE_COLS)[None, :].to(tl.int64)
    if MAX_VECTOR_COLS is not None:
        cols = tl.max_contiguous(tl.multiple_of(cols, (1, MAX_VECTOR_COLS)), (1, MAX_VECTOR_COLS))
    if INDEX == N_TILES - 1:
        mask = cols < n_cols
    else:
        mask = tl.full(cols.shape, True, tl.int1)
    return Tile(rows, row_mask, cols, mask)


@triton.jit
def get_split_bounds(
    split_index: tl.tensor, split_cols: tl.tensor, n_cols: tl.tensor, ALIGN: tl.constexpr
) -> tl.tuple:
    """Return the start and stop columns of split `split_index`, as `split_row` defines it."""
    split_cols = assume_aligned(split_cols, ALIGN)
    return split_index * split_cols, tl.minimum((split_index + 1) * split_cols, n_cols)


@triton.jit
def add_at_index(tiles: tl.tuple, INDEX: tl.constexpr, term: tl.tensor) -> tl.tuple:
    """Return `tiles` with `term` added to `tiles[INDEX]`."""
    result = ()
    for i in tl.static_range(len(tiles)):
        result += (tiles[i] + term if i == INDEX else tiles[i],)
    return result


@triton.jit
def broadcast_to_rows(index: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """Broadcast `index` to `rows`. Also for masks: Triton 3.9's interpreter rejects scalar ones."""
    return index + tl.zeros_like(rows)


@triton.jit
def sum_rows(tile: tl.tensor) -> tl.tensor:
    return tl.sum(tile, 1, keep_dims=True)


@triton.jit
def average_rows(tile: tl.tensor, count: tl.tensor) -> tl.tensor:
    return sum_rows(tile) * (1 / tl.cast(count, tile.dtype))


@triton.jit
def load_columns(vector: Operand, tile: Tile, COMPUTE_DTYPE: tl.constexpr) -> tl.tensor:
    """Load the per-column `vector` separately for each row of `tile`.

    A single load for all rows would be broadcast through shared memory, with two barriers.
    """
    cols = broadcast_to_rows(tile.cols, tile.rows)
    return load_vector(vector, cols, tile.col_mask, COMPUTE_DTYPE)
