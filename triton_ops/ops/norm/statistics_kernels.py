"""Loads the pre-norm sum and computes each row's mean and variance.

The mean is represented as `mean_hi + mean_lo`. `mean_hi` is subtracted first, which is exact for
values near it, so a large mean causes no loss of precision in the variance or the result.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...kernels.casts import downcast, upcast
from ...kernels.dropout import Dropout, apply_dropout
from ...kernels.interpreter import dynamic_range
from ...kernels.optional import add_optional, multiply_optional
from ...kernels.rows import average_rows, get_column_tile, load_columns, sum_rows
from ...kernels.scale_and_bias import dequantize_and_bias
from ...kernels.tiles import Operand, Tile, load_tile, load_vector, store_tile
from ...runtime import row_tiling

MAX_SPLITS = tl.constexpr(row_tiling.MAX_SPLITS)


class NormInputs(NamedTuple):
    """The operands of the pre-norm sum."""

    x: Operand
    row_scales: Operand
    dequant_scales: Operand
    input_bias: Operand
    residual: Operand
    dropout: Dropout


class RowSlice(NamedTuple):
    """The region that one program processes: columns `start` to `stop` of `rows`."""

    inputs: NormInputs
    summed_ptr: Any
    rows: Any
    row_mask: Any
    n_cols: Any
    start: Any
    stop: Any


class ResidentRows(NamedTuple):
    row_slice: RowSlice
    tiles: Any  # the column tiles that make up complete rows of the pre-norm sum


class SplitStatistics(NamedTuple):
    """The buffer with the `Statistics` of each split of a row that several programs process."""

    ptr: Any
    count: Any
    width: Any
    row: Any
    n_cols: Any


class KernelParams(NamedTuple):
    SUBTRACT_MEAN: Any
    HAS_MEAN_LO: Any
    SUM_DTYPE: Any  # the dtype that the sum is rounded to
    COMPUTE_DTYPE: Any
    ALIGN: Any
    TILE_COLS: Any
    WEIGHT_OFFSET: Any


class Statistics(NamedTuple):
    mean_hi: Any
    mean_lo: Any
    scaled_variance: Any  # the variance times scale**2
    scale: Any  # 1, except for a row whose squares would overflow or underflow


@triton.jit
def load_weight(
    weight: Operand, tile: Tile, OFFSET: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    values = load_columns(weight, tile, DTYPE)
    return values + OFFSET if OFFSET != 0 else values


@triton.jit
def load_sum(inputs: NormInputs, tile: Tile, PARAMS: tl.constexpr) -> tl.tensor:
    """Return `tile` of the pre-norm sum, rounded to `SUM_DTYPE`, with masked columns zeroed."""
    DTYPE: tl.constexpr = PARAMS.COMPUTE_DTYPE
    x = load_tile(inputs.x, tile, PARAMS.ALIGN, DTYPE)
    row_scales = load_vector(inputs.row_scales, tile.rows, tile.row_mask, DTYPE)
    scales = load_columns(inputs.dequant_scales, tile, DTYPE)
    total = dequantize_and_bias(x, row_scales, scales, load_columns(inputs.input_bias, tile, DTYPE))
    total = apply_dropout(total, tile, inputs.dropout)
    total = add_optional(total, load_tile(inputs.residual, tile, PARAMS.ALIGN, DTYPE))
    return tl.where(tile.col_mask, upcast(downcast(total, PARAMS.SUM_DTYPE), DTYPE), 0)


@triton.jit
def get_slice_tile(
    row_slice: RowSlice, INDEX: tl.constexpr, TILES_PER_ROW: tl.constexpr, PARAMS: tl.constexpr
) -> Tile:
    rows, row_mask = row_slice.rows, row_slice.row_mask
    return get_column_tile(
        rows, row_mask, 0, row_slice.n_cols, INDEX, TILES_PER_ROW, PARAMS.TILE_COLS
    )


@triton.jit
def _compute_refined_mean(tile: tl.tensor, n_cols: tl.tensor) -> tl.tensor:
    """Return the row means of `tile`, refined once so that they are exact for constant rows."""
    total, count = sum_rows(tile), tl.cast(n_cols, tile.dtype)
    mean = total * (1 / count)
    return mean + tl.fma(-mean, count, total) * (1 / count)


@triton.jit
def compute_resident_statistics(
    resident: ResidentRows, scale: tl.tensor, PARAMS: tl.constexpr
) -> tl.tuple:
    """Return `mean_hi`, `mean_lo` and the variance of the `resident` rows times `scale`."""
    tiles, n_cols = resident.tiles, resident.row_slice.n_cols
    TILES_PER_ROW: tl.constexpr = len(tiles)
    mean_hi = tl.zeros((tiles[0].shape[0], 1), tiles[0].dtype)
    mean_lo = mean_hi
    if PARAMS.SUBTRACT_MEAN:
        total = multiply_optional(tiles[0], scale)
        for i in tl.static_range(1, TILES_PER_ROW):
            total += multiply_optional(tiles[i], scale)
        mean_hi = _compute_refined_mean(total, n_cols)

    offsets = tl.zeros_like(tiles[0])
    squares = offsets
    for i in tl.static_range(TILES_PER_ROW):
        tile = get_slice_tile(resident.row_slice, i, TILES_PER_ROW, PARAMS)
        offset = tl.where(tile.col_mask, multiply_optional(tiles[i], scale) - mean_hi, 0)
        offsets += offset
        squares += offset * offset
    if PARAMS.HAS_MEAN_LO:
        mean_lo = _compute_refined_mean(offsets, n_cols)
        variance = _compute_refined_mean(squares, n_cols) - mean_lo * mean_lo
        variance = tl.maximum(variance, 0, tl.PropagateNan.ALL)
    else:
        variance = average_rows(squares, n_cols)
    return mean_hi, mean_lo, variance


@triton.jit
def compute_streaming_statistics(
    row_slice: RowSlice, scale: tl.tensor, PARAMS: tl.constexpr
) -> tl.tuple:
    """Return `mean_hi`, `mean_lo` and the variance of `row_slice` times `scale`; store the sum.

    Each lane accumulates its own mean and sum of squares with Welford's algorithm.
    """
    inputs, summed_ptr, rows, row_mask, n_cols, start, stop = row_slice
    COMPUTE_DTYPE: tl.constexpr = PARAMS.COMPUTE_DTYPE
    TILE_COLS: tl.constexpr = PARAMS.TILE_COLS
    width = stop - start
    lanes = tl.arange(0, TILE_COLS)[None, :].to(tl.int64)
    means = tl.zeros((rows.shape[0], TILE_COLS), COMPUTE_DTYPE)
    squares, mean_hi = means, tl.zeros(rows.shape, COMPUTE_DTYPE)
    if PARAMS.SUBTRACT_MEAN:
        first_tile = Tile(rows, row_mask, start + lanes, lanes < width)
        first_values = multiply_optional(load_sum(inputs, first_tile, PARAMS), scale)
        mean_hi = _compute_refined_mean(first_values, tl.minimum(width, TILE_COLS))

    count = tl.zeros((), COMPUTE_DTYPE)
    for first_col in dynamic_range(start, stop, TILE_COLS):
        tile = Tile(rows, row_mask, first_col + lanes, first_col + lanes < stop)
        values = load_sum(inputs, tile, PARAMS)
        store_tile(summed_ptr, tile, n_cols, values)
        values = multiply_optional(values, scale)
        if PARAMS.SUBTRACT_MEAN:
            count += 1
            delta = tl.where(tile.col_mask, values - mean_hi - means, 0)
            means += delta * (1 / count)
            squares += delta * delta * (1 - 1 / count)
        else:
            squares += values * values

    mean_lo = tl.zeros(rows.shape, COMPUTE_DTYPE)
    if PARAMS.SUBTRACT_MEAN:
        counts = tl.where(lanes <= (width - 1) % TILE_COLS, count, count - 1)
        mean_lo = _compute_refined_mean(means * counts, width)
        squares += (means - mean_lo) * (means - mean_lo) * counts
    return mean_hi, mean_lo, average_rows(squares, width)


@triton.jit
def store_split_statistics(splits_ptr: tl.tensor, statistics: Statistics) -> None:
    """Store `statistics` at this program's index. Each program has one split of one row."""
    offset = 4 * tl.program_id(0).to(tl.int64) + tl.zeros((1, 1), tl.int64)
    for i in tl.static_range(4):
        tl.store(splits_ptr + offset + i, statistics[i])


@triton.jit
def combine_split_statistics(
    splits: SplitStatistics, scale: tl.tensor, PARAMS: tl.constexpr
) -> tl.tuple:
    """Return `mean_hi`, `mean_lo` and the variance of a row times `scale`, from its `splits`."""
    # Use 1D tensors and a scalar scale: broadcasting with a column gives every thread all splits.
    index = tl.arange(0, MAX_SPLITS).to(tl.int64)
    if scale is not None:
        scale = tl.sum(scale)
    is_split = index < splits.count
    hi_ptr = splits.ptr + 4 * splits.count * splits.row
    lo_ptr, variance_ptr, scale_ptr = hi_ptr + 1, hi_ptr + 2, hi_ptr + 3
    mean_hi = multiply_optional(tl.load(hi_ptr) + tl.load(lo_ptr), scale)
    means = multiply_optional(tl.load(hi_ptr + 4 * index, is_split, other=0), scale) - mean_hi
    means += multiply_optional(tl.load(lo_ptr + 4 * index, is_split, other=0), scale)
    means = tl.where(is_split, means, 0)
    rescale = multiply_optional(1 / tl.load(scale_ptr + 4 * index, is_split, other=1), scale)
    variances = tl.load(variance_ptr + 4 * index, is_split, other=0) * rescale * rescale
    widths = tl.minimum(splits.n_cols - index * splits.width, splits.width)
    fractions = widths.to(means.dtype) / splits.n_cols
    mean_lo = tl.sum(fractions * means)
    squares = fractions * (variances + (means - mean_lo) * (means - mean_lo))
    column = tl.zeros((1, 1), means.dtype)
    return column + mean_hi, column + mean_lo, column + tl.sum(tl.where(is_split, squares, 0))


@triton.jit
def compute_statistics(
    REDUCE: tl.constexpr, inputs: tl.tuple, PARAMS: tl.constexpr, eps: tl.tensor
) -> Statistics:
    """Return the `Statistics` of rows, with a second, scaled pass if squares are out of range.

    `REDUCE(inputs, scale, PARAMS)` returns `mean_hi`, `mean_lo` and the variance of the rows times
    `scale`.
    """
    mean_hi, mean_lo, variance = REDUCE(inputs, None, PARAMS)
    # Scaling by 2**±SHIFT brings any variance outside 2**±MAX_EXPONENT well inside that range.
    MAX_EXPONENT: tl.constexpr = 900 if variance.dtype == tl.float64 else 100
    SHIFT: tl.constexpr = 600 if variance.dtype == tl.float64 else 80
    one = tl.full(variance.shape, 1, variance.dtype)
    is_large = ~(variance < one * 2.0**MAX_EXPONENT)
    is_small = variance + eps < one * 2.0**-MAX_EXPONENT
    # With a larger mean, such a small variance implies a constant row.
    is_small &= tl.abs(mean_hi) < one * 2.0 ** (-SHIFT / 4)
    is_extreme = is_large | is_small
    scale = one
    if tl.max(is_extreme.to(tl.int32)) > 0:
        scale = tl.where(is_large, one * 2.0**-SHIFT, tl.where(is_small, one * 2.0**SHIFT, one))
        inverse = tl.where(is_large, one * 2.0**SHIFT, one * 2.0**-SHIFT)
        new_hi, new_lo, new_variance = REDUCE(inputs, scale, PARAMS)
        # The comparison lets the compiler fold a `mean_hi` or `mean_lo` that is always 0.
        mean_hi = tl.where(is_extreme, tl.where(new_hi == 0, 0, new_hi * inverse), mean_hi)
        mean_lo = tl.where(is_extreme, tl.where(new_lo == 0, 0, new_lo * inverse), mean_lo)
        variance = tl.where(is_extreme, new_variance, variance)
        scale = tl.where(is_large & (variance == 0), one, scale)  # or eps would underflow too
    return Statistics(mean_hi, mean_lo, variance, scale)


@triton.jit
def compute_rstd(stats: Statistics, eps: tl.tensor) -> tl.tensor:
    return tl.rsqrt(stats.scaled_variance + eps * stats.scale * stats.scale) * stats.scale
