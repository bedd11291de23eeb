"""The backward kernels of the norms.

With c the centered row, r = 1 / sqrt(variance + eps), n = c * r and u = grad * weight:
dsum = r * (u - mean(u) - n * mean(u * n)) + (dmean + 2 * c * dvariance) / N + dsummed.
An RMS norm subtracts no mean, so it has no mean(u) term.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...kernels.casts import pack_halves, unpack_halves
from ...kernels.dropout import Dropout, apply_dropout
from ...kernels.interpreter import dynamic_range
from ...kernels.optional import add_optional, multiply_optional
from ...kernels.reductions import store_sums, store_total
from ...kernels.rows import add_at_index, get_column_tile, get_split_bounds, load_columns, sum_rows
from ...kernels.tiles import (
    Operand,
    Tile,
    assume_aligned,
    cast_and_store,
    get_program_position,
    load_tile,
    load_vector,
    store_tile,
)
from .statistics_kernels import load_weight


class SavedStats(NamedTuple):
    rstd: Any
    mean_hi: Any
    mean_lo: Any


class RowTerms(NamedTuple):
    """Tiles whose sums over a row are sum(u * n) and sum(u)."""

    un: Any
    u: Any


@triton.jit
def _load_stats(
    stats_ptr: tl.tensor, rows: tl.tensor, n_rows: tl.tensor, SUBTRACT_MEAN: tl.constexpr
) -> SavedStats:
    mask = rows < n_rows
    rstd = tl.load(stats_ptr + rows, mask, other=0)
    mean_hi = tl.zeros_like(rstd)
    mean_lo = mean_hi
    if SUBTRACT_MEAN:
        mean_hi = tl.load(stats_ptr + rows + n_rows, mask, other=0)
        mean_lo = tl.load(stats_ptr + rows + n_rows + n_rows, mask, other=0)
    return SavedStats(rstd, mean_hi, mean_lo)


@triton.jit
def _center_tile(values: tl.tensor, stats: SavedStats, tile: Tile) -> tl.tensor:
    return tl.where(tile.col_mask, values - stats.mean_hi - stats.mean_lo, 0)


@triton.jit
def _add_row_terms(
    terms: RowTerms, normalized: tl.tensor, out_grad: Operand, weight: Operand, tile: Tile,
    ALIGN: tl.constexpr, WEIGHT_OFFSET: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Return `terms` plus those of `tile`, and then the gradient and u of `tile`.

    Masked lanes have a zero gradient, so they contribute nothing.
    """
    grad = load_tile(out_grad, tile, ALIGN, normalized.dtype)
    u = multiply_optional(grad, load_weight(weight, tile, WEIGHT_OFFSET, normalized.dtype))
    return RowTerms(terms.un + u * normalized, terms.u + u), grad, u


@triton.jit(do_not_specialize=["n_rows", "n_cols", "split_cols"])
def norm_backward_row_sums(
    out_grad_ptr: tl.tensor, summed_ptr: tl.tensor, stats_ptr: tl.tensor, weight_ptr: tl.tensor,
    row_sums_ptr: tl.tensor,
    out_grad_layout: tl.tuple, summed_layout: tl.tuple, weight_axes: tl.tuple,
    n_rows: tl.tensor, n_cols: tl.tensor, split_cols: tl.tensor, n_splits: tl.tensor,
    SUBTRACT_MEAN: tl.constexpr, COMPUTE_DTYPE: tl.constexpr, ALIGN: tl.constexpr,
    TILE_ROWS: tl.constexpr, TILE_COLS: tl.constexpr, WEIGHT_OFFSET: tl.constexpr,
) -> None:  # fmt: skip
    """Write sum(u * n) and sum(u) to `[n_splits, 2, n_rows]`, for rows that exceed registers."""
    n_cols = assume_aligned(n_cols, ALIGN)
    row_tile, split = get_program_position(n_splits)
    start, stop = get_split_bounds(split, split_cols, n_cols, ALIGN)
    rows = row_tile * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    row_mask = rows < n_rows
    stats = _load_stats(stats_ptr, rows, n_rows, SUBTRACT_MEAN)
    out_grad, summed = Operand(out_grad_ptr, out_grad_layout), Operand(summed_ptr, summed_layout)
    weight = Operand(weight_ptr, weight_axes)
    zeros = tl.zeros((TILE_ROWS, TILE_COLS), COMPUTE_DTYPE)
    terms = RowTerms(zeros, zeros)
    for first_col in dynamic_range(start, stop, TILE_COLS):
        tile = get_column_tile(rows, row_mask, first_col, n_cols, 0, 1, TILE_COLS)
        values = load_tile(summed, tile, ALIGN, COMPUTE_DTYPE)
        normalized = _center_tile(values, stats, tile) * stats.rstd
        terms = _add_row_terms(terms, normalized, out_grad, weight, tile, ALIGN, WEIGHT_OFFSET)[0]
    offsets = 2 * split * n_rows + rows
    cast_and_store(row_sums_ptr, offsets, sum_rows(terms.un), row_mask)
    cast_and_store(row_sums_ptr, offsets + n_rows, sum_rows(terms.u), row_mask)


@triton.jit(
    do_not_specialize=["n_rows", "n_cols", "n_col_tiles", "rows_per_program", "dropout_threshold"]
)
def norm_backward(
    out_grad_ptr: tl.tensor, summed_grad_ptr: tl.tensor, mean_grad_ptr: tl.tensor,
    variance_grad_ptr: tl.tensor, summed_ptr: tl.tensor, stats_ptr: tl.tensor,
    weight_ptr: tl.tensor, x_ptr: tl.tensor, dequant_scales_ptr: tl.tensor,
    row_scales_ptr: tl.tensor, row_sums_ptr: tl.tensor, x_grad_ptr: tl.tensor,
    weight_grad_ptr: tl.tensor, bias_grad_ptr: tl.tensor, residual_grad_ptr: tl.tensor,
    input_bias_grad_ptr: tl.tensor, dequant_scales_grad_ptr: tl.tensor,
    row_scales_grad_ptr: tl.tensor, seed_ptr: tl.tensor,
    out_grad_layout: tl.tuple, summed_grad_layout: tl.tuple, mean_grad_axes: tl.tuple,
    variance_grad_axes: tl.tuple, summed_layout: tl.tuple, weight_axes: tl.tuple,
    x_layout: tl.tuple, dequant_scales_axes: tl.tuple, row_scales_axes: tl.tuple,
    n_rows: tl.tensor, n_cols: tl.tensor, n_col_tiles: tl.tensor, rows_per_program: tl.tensor,
    dropout_threshold: tl.tensor, keep_scale: tl.float64,
    SUBTRACT_MEAN: tl.constexpr, COMPUTE_DTYPE: tl.constexpr, ALIGN: tl.constexpr,
    N_STAGES: tl.constexpr, TILES_PER_ROW: tl.constexpr, TILE_ROWS: tl.constexpr,
    TILE_COLS: tl.constexpr, WEIGHT_OFFSET: tl.constexpr, MAX_VECTOR_COLS: tl.constexpr,
    PACKS_INPUT: tl.constexpr, IS_PAIRED: tl.constexpr,
) -> None:  # fmt: skip
    """Compute the gradients of one row block per program, and store its partial sums last.

    A program keeps complete rows in registers or, with each row's sums in `row_sums_ptr`,
    processes one column of tiles. Two options extend the first case to wider rows:

    - With `PACKS_INPUT`, a program keeps two 16-bit inputs per register during the row's reduction,
      and centers them again afterwards.
    - With `IS_PAIRED`, two adjacent programs keep half of a row each. Each also reads the other
      half for the row's sums. The later of two such reads hits the L2 cache.
    """
    DTYPE: tl.constexpr = COMPUTE_DTYPE
    INPUT_DTYPE: tl.constexpr = summed_ptr.dtype.element_ty
    n_cols = assume_aligned(n_cols, ALIGN)
    inv_n_cols = 1 / n_cols.to(DTYPE)
    row_block, col_tile = get_program_position(n_col_tiles)
    # Multiple column tiles cover a complete row, so `col_tile` is 0. Making that a constant avoids
    # a ptxas register spill at 6 tiles, but causes one from 7 tiles.
    first_col = (
        0 if TILES_PER_ROW > 1 and TILES_PER_ROW < 7 else col_tile * (TILES_PER_ROW * TILE_COLS)
    )
    stop = n_cols
    if IS_PAIRED:
        half_cols = tl.cdiv(n_cols, 2 * ALIGN) * ALIGN
        first_col, stop = get_split_bounds(col_tile, half_cols, n_cols, ALIGN)
        other_first_col, other_stop = get_split_bounds(1 - col_tile, half_cols, n_cols, ALIGN)
    if ALIGN < 8 and weight_ptr is not None:
        # Adding this zero hides the weight's alignment. With wider loads than the rows have, the
        # compiler would convert each tile between two layouts through shared memory.
        weight_ptr += tl.program_id(1) * ALIGN
    out_grad, summed = Operand(out_grad_ptr, out_grad_layout), Operand(summed_ptr, summed_layout)
    weight = Operand(weight_ptr, weight_axes)

    zeros = tl.zeros((TILE_ROWS, TILE_COLS), DTYPE)
    # One accumulator per column tile.
    dweight = ()
    for _ in tl.static_range(TILES_PER_ROW):
        dweight += (zeros,)
    dbias, dinput_bias, dscales = dweight, dweight, dweight
    drow_scale = zeros

    block_start = row_block * rows_per_program
    block_end = tl.minimum(block_start + rows_per_program, n_rows)
    for first_row in dynamic_range(block_start, block_end, TILE_ROWS, num_stages=N_STAGES):
        rows = first_row + tl.arange(0, TILE_ROWS)[:, None]
        row_mask = rows < n_rows
        stats = _load_stats(stats_ptr, rows, n_rows, SUBTRACT_MEAN)
        rstd = stats.rstd
        row_scales = load_vector(Operand(row_scales_ptr, row_scales_axes), rows, row_mask, DTYPE)

        u, centered, inputs, packed, terms = (), (), (), (), RowTerms(zeros, zeros)
        for i in tl.static_range(TILES_PER_ROW if IS_PAIRED else 0):
            tile = get_column_tile(
                rows, row_mask, other_first_col, other_stop, i, TILES_PER_ROW, TILE_COLS,
                MAX_VECTOR_COLS,
            )  # fmt: skip
            normalized = _center_tile(load_tile(summed, tile, ALIGN, DTYPE), stats, tile) * rstd
            terms = _add_row_terms(terms, normalized, out_grad, weight, tile, ALIGN, WEIGHT_OFFSET)[
                0
            ]
        for i in tl.static_range(TILES_PER_ROW):
            tile = get_column_tile(
                rows, row_mask, first_col, stop, i, TILES_PER_ROW, TILE_COLS, MAX_VECTOR_COLS
            )
            inputs += (load_tile(summed, tile, ALIGN, DTYPE),)
            centered += (_center_tile(inputs[i], stats, tile),)
            if out_grad_ptr is not None:
                normalized = centered[i] * rstd
                terms, grad, tile_u = _add_row_terms(
                    terms, normalized, out_grad, weight, tile, ALIGN, WEIGHT_OFFSET
                )
                u += (tile_u,)
                dweight = add_at_index(dweight, i, grad * normalized)
                dbias = add_at_index(dbias, i, grad)
            if PACKS_INPUT and i % 2 == 1:
                # `n_col_tiles` is 1. The compiler cannot know that, and so cannot undo the packing.
                packed += (pack_halves(inputs[i - 1], inputs[i], INPUT_DTYPE) | (n_col_tiles - 1),)
        if row_sums_ptr is None:
            sum_un, sum_u = sum_rows(terms.un), sum_rows(terms.u)
        else:
            sum_un = tl.load(row_sums_ptr + rows, row_mask, other=0)
            sum_u = tl.load(row_sums_ptr + rows + n_rows, row_mask, other=0)
        dmean = load_vector(Operand(mean_grad_ptr, mean_grad_axes), rows, row_mask, DTYPE)
        dvariance = load_vector(
            Operand(variance_grad_ptr, variance_grad_axes), rows, row_mask, DTYPE
        )

        drow = zeros
        for i in tl.static_range(TILES_PER_ROW):
            tile = get_column_tile(
                rows, row_mask, first_col, stop, i, TILES_PER_ROW, TILE_COLS, MAX_VECTOR_COLS
            )
            dsum, tile_centered = zeros, centered[i]
            if i // 2 < len(packed):
                values = unpack_halves(packed[i // 2], INPUT_DTYPE)[i % 2]
                tile_centered = _center_tile(values, stats, tile)
            if out_grad_ptr is not None:
                dsum = u[i] - tile_centered * rstd * (sum_un * inv_n_cols)
                if SUBTRACT_MEAN:
                    # With one column the gradient is 0, but an FMA would leave rounding error.
                    dsum = (dsum - sum_u * inv_n_cols) * tl.where(n_cols > 1, rstd, 0)
                else:
                    dsum *= rstd
            if dmean is not None:
                dsum += dmean * inv_n_cols
            if dvariance is not None:
                dsum += tile_centered * (2 * inv_n_cols * dvariance)
            dsummed = load_tile(Operand(summed_grad_ptr, summed_grad_layout), tile, ALIGN, DTYPE)
            dsum = add_optional(dsum, dsummed)

            x = load_tile(Operand(x_ptr, x_layout), tile, ALIGN, DTYPE)
            scales = load_columns(Operand(dequant_scales_ptr, dequant_scales_axes), tile, DTYPE)
            store_tile(residual_grad_ptr, tile, n_cols, dsum)
            dsum = apply_dropout(dsum, tile, Dropout(seed_ptr, dropout_threshold, keep_scale))
            dx = multiply_optional(multiply_optional(dsum, scales), row_scales)
            store_tile(x_grad_ptr, tile, n_cols, dx)
            dsum = tl.where(row_mask & tile.col_mask, dsum, 0)
            dinput_bias = add_at_index(dinput_bias, i, dsum)
            dproduct = multiply_optional(dsum, x)  # the gradient of `scales * row_scales`
            dscales = add_at_index(dscales, i, multiply_optional(dproduct, row_scales))
            drow += multiply_optional(dproduct, scales)
        if row_scales_axes is None:
            drow_scale += drow
        else:
            store_sums(row_scales_grad_ptr, col_tile * n_rows + rows, drow, row_mask, 1)

    dscale = zeros
    for i in tl.static_range(TILES_PER_ROW):
        tile = get_column_tile(row_block, True, first_col, stop, i, TILES_PER_ROW, TILE_COLS)
        offsets = row_block * n_cols + tile.cols
        store_sums(weight_grad_ptr, offsets, dweight[i], tile.col_mask, 0)
        store_sums(bias_grad_ptr, offsets, dbias[i], tile.col_mask, 0)
        store_sums(input_bias_grad_ptr, offsets, dinput_bias[i], tile.col_mask, 0)
        if dequant_scales_axes is not None:
            store_sums(dequant_scales_grad_ptr, offsets, dscales[i], tile.col_mask, 0)
        dscale += dscales[i]
    if dequant_scales_axes is None:
        store_total(dequant_scales_grad_ptr, dscale)
    if row_scales_axes is None:
        store_total(row_scales_grad_ptr, drow_scale)
