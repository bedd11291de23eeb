"""The forward kernel of the norms, with single-pass, multi-pass and split reductions."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...epilogue.kernels import OutputDescriptor, store_group, store_result, store_wide_group
from ...kernels.casts import cast_scalar, downcast, upcast
from ...kernels.dropout import Dropout
from ...kernels.interpreter import dynamic_range
from ...kernels.optional import add_optional, multiply_optional
from ...kernels.rows import broadcast_to_rows, get_column_tile, get_split_bounds, load_columns
from ...kernels.tiles import (
    Operand,
    Tile,
    assume_aligned,
    cast_and_store,
    get_program_position,
    store_tile,
)
from .statistics_kernels import (
    KernelParams,
    NormInputs,
    ResidentRows,
    RowSlice,
    SplitStatistics,
    Statistics,
    combine_split_statistics,
    compute_resident_statistics,
    compute_rstd,
    compute_statistics,
    compute_streaming_statistics,
    get_slice_tile,
    load_sum,
    load_weight,
    store_split_statistics,
)


class Affine(NamedTuple):
    weight: Operand
    bias: Operand
    floats_ptr: Any  # receives the result before quantization
    n_cols: Any


class RowState(NamedTuple):
    """The state needed to normalize any tile of a set of rows."""

    inputs: NormInputs
    affine: Affine
    stats: Statistics
    rstd: Any


@triton.jit
def _normalize(values: tl.tensor, state: RowState, tile: Tile, PARAMS: tl.constexpr) -> tl.tensor:
    normalized = (values - state.stats.mean_hi - state.stats.mean_lo) * state.rstd
    weight = load_weight(state.affine.weight, tile, PARAMS.WEIGHT_OFFSET, values.dtype)
    bias = load_columns(state.affine.bias, tile, values.dtype)
    result = add_optional(multiply_optional(normalized, weight), bias)
    if state.affine.floats_ptr is not None:  # round first, to match `quantize` of the stored floats
        result = upcast(downcast(result, state.affine.floats_ptr.dtype.element_ty), values.dtype)
        store_tile(state.affine.floats_ptr, tile, state.affine.n_cols, result)
    return result


@triton.jit
def _load_and_normalize(state: RowState, tile: Tile, PARAMS: tl.constexpr) -> tl.tensor:
    return _normalize(load_sum(state.inputs, tile, PARAMS), state, tile, PARAMS)


@triton.jit
def _normalize_single_pass(
    row_slice: RowSlice, affine: Affine, eps: tl.tensor, output: OutputDescriptor,
    PARAMS: tl.constexpr, QUANT: tl.constexpr, IS_ONE_GROUP: tl.constexpr,
    TILES_PER_ROW: tl.constexpr,
) -> Statistics:  # fmt: skip
    """Load each row of `row_slice` into registers once, normalize it, and return its statistics.

    The loops are separate because a store would delay the loads that follow it.
    """
    tiles, results = (), ()
    for i in tl.static_range(TILES_PER_ROW):
        tile = get_slice_tile(row_slice, i, TILES_PER_ROW, PARAMS)
        tiles += (load_sum(row_slice.inputs, tile, PARAMS),)
    for i in tl.static_range(TILES_PER_ROW):
        tile = get_slice_tile(row_slice, i, TILES_PER_ROW, PARAMS)
        store_tile(row_slice.summed_ptr, tile, row_slice.n_cols, tiles[i])

    resident = ResidentRows(row_slice, tiles)
    stats = compute_statistics(compute_resident_statistics, resident, PARAMS, eps)
    state = RowState(row_slice.inputs, affine, stats, compute_rstd(stats, eps))
    for i in tl.static_range(TILES_PER_ROW):
        tile = get_slice_tile(row_slice, i, TILES_PER_ROW, PARAMS)
        results += (_normalize(tiles[i], state, tile, PARAMS),)
    if IS_ONE_GROUP:
        store_group(output, results, row_slice.rows, row_slice.row_mask, 0, QUANT)
    else:
        for i in tl.static_range(TILES_PER_ROW):
            tile = get_slice_tile(row_slice, i, TILES_PER_ROW, PARAMS)
            store_result(output, results[i], tile, i * PARAMS.TILE_COLS, QUANT)
    return stats


@triton.jit
def _normalize_multi_pass(
    row_slice: RowSlice, state: RowState, output: OutputDescriptor,
    PARAMS: tl.constexpr, QUANT: tl.constexpr, GROUP_COLS: tl.constexpr,
) -> None:  # fmt: skip
    """Reload and normalize `row_slice` tile by tile; twice if quantization groups span tiles."""
    rows, row_mask, n_cols = row_slice.rows, row_slice.row_mask, row_slice.n_cols
    if GROUP_COLS:
        GROUPS_PER_TILE: tl.constexpr = PARAMS.TILE_COLS // GROUP_COLS
        for first_group in dynamic_range(0, output.n_groups, GROUPS_PER_TILE):
            groups = first_group + tl.arange(0, GROUPS_PER_TILE)[:, None].to(tl.int64)
            store_wide_group(
                output, _load_and_normalize, state, PARAMS, rows, row_mask, groups, QUANT,
                GROUP_COLS,
            )  # fmt: skip
    else:
        for first_col in dynamic_range(row_slice.start, row_slice.stop, PARAMS.TILE_COLS):
            tile = get_column_tile(rows, row_mask, first_col, n_cols, 0, 1, PARAMS.TILE_COLS)
            store_result(output, _load_and_normalize(state, tile, PARAMS), tile, first_col, QUANT)


@triton.jit(do_not_specialize=["n_rows", "n_cols", "split_cols", "group_cols", "dropout_threshold"])
def norm_forward(
    x_ptr: tl.tensor, weight_ptr: tl.tensor, bias_ptr: tl.tensor, residual_ptr: tl.tensor,
    input_bias_ptr: tl.tensor, dequant_scales_ptr: tl.tensor, row_scales_ptr: tl.tensor,
    quant_scales_ptr: tl.tensor, out_ptr: tl.tensor, summed_ptr: tl.tensor, mean_ptr: tl.tensor,
    variance_ptr: tl.tensor, stats_ptr: tl.tensor, splits_ptr: tl.tensor, floats_ptr: tl.tensor,
    seed_ptr: tl.tensor,
    quant_layout: tl.tuple, x_layout: tl.tuple, weight_axes: tl.tuple, bias_axes: tl.tuple,
    residual_layout: tl.tuple, input_bias_axes: tl.tuple, dequant_scales_axes: tl.tuple,
    row_scales_axes: tl.tuple,
    n_rows: tl.tensor, n_cols: tl.tensor, split_cols: tl.tensor, n_splits: tl.tensor,
    group_cols: tl.tensor, n_groups: tl.tensor, eps: tl.float64, dropout_threshold: tl.tensor,
    keep_scale: tl.float64,
    QUANT: tl.constexpr, SUBTRACT_MEAN: tl.constexpr, COMPUTE_DTYPE: tl.constexpr,
    ALIGN: tl.constexpr, REDUCTION_MODE: tl.constexpr, GROUP_COLS: tl.constexpr,
    TILES_PER_ROW: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_COLS: tl.constexpr,
    WEIGHT_OFFSET: tl.constexpr,
) -> None:  # fmt: skip
    """Normalize `TILE_ROWS` rows, or one split of a row, per program.

    `REDUCTION_MODE` is one of:

    - "single_pass": each row stays in registers, as `TILES_PER_ROW` column tiles.
    - "multi_pass": a row that is too wide for that is read twice.
    - "statistics", then "normalize": a still wider row has one program per split. The first launch
      writes the statistics of each split to `splits_ptr`, and the second normalizes.

    `GROUP_COLS` is 0 unless groups with dynamic scales span column tiles. In that case a
    register-resident row is one group, and a multi-pass row is read a third time, with
    `GROUP_COLS` lanes per group.

    `stats_ptr` is `[1 or 3, n_rows]`: 1 / sqrt(variance + eps) and, with `SUBTRACT_MEAN`,
    `mean_hi` and `mean_lo`.
    """
    if summed_ptr is None:
        SUM_DTYPE: tl.constexpr = COMPUTE_DTYPE
    else:
        SUM_DTYPE: tl.constexpr = summed_ptr.dtype.element_ty  # type: ignore[no-redef]
    n_cols = assume_aligned(n_cols, ALIGN)
    row_tile, split = get_program_position(n_splits)
    rows = row_tile * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    row_mask = rows < n_rows
    start, stop = get_split_bounds(split, split_cols, n_cols, ALIGN)
    inputs = NormInputs(
        Operand(x_ptr, x_layout), Operand(row_scales_ptr, row_scales_axes),
        Operand(dequant_scales_ptr, dequant_scales_axes), Operand(input_bias_ptr, input_bias_axes),
        Operand(residual_ptr, residual_layout), Dropout(seed_ptr, dropout_threshold, keep_scale),
    )  # fmt: skip
    row_slice = RowSlice(inputs, summed_ptr, rows, row_mask, n_cols, start, stop)
    weight, bias = Operand(weight_ptr, weight_axes), Operand(bias_ptr, bias_axes)
    affine = Affine(weight, bias, floats_ptr, n_cols)
    group_cols = assume_aligned(group_cols, ALIGN)
    quant_scales = Operand(quant_scales_ptr, quant_layout)
    output = OutputDescriptor(out_ptr, quant_scales, n_cols, group_cols, n_groups)
    eps = cast_scalar(eps, COMPUTE_DTYPE)
    # The rounding error of `mean_hi` is far below the spacing of 16-bit values.
    stored_ptr = x_ptr if summed_ptr is None else summed_ptr
    STORED_BITS: tl.constexpr = stored_ptr.dtype.element_ty.primitive_bitwidth
    HAS_MEAN_LO: tl.constexpr = SUBTRACT_MEAN and STORED_BITS > 16
    PARAMS: tl.constexpr = KernelParams(
        SUBTRACT_MEAN, HAS_MEAN_LO, SUM_DTYPE, COMPUTE_DTYPE, ALIGN, TILE_COLS, WEIGHT_OFFSET
    )

    if REDUCTION_MODE == "single_pass":
        stats = _normalize_single_pass(
            row_slice, affine, eps, output, PARAMS, QUANT, GROUP_COLS, TILES_PER_ROW
        )
    elif REDUCTION_MODE == "statistics":
        stats = compute_statistics(compute_streaming_statistics, row_slice, PARAMS, eps)
        store_split_statistics(splits_ptr, stats)
    else:
        if REDUCTION_MODE == "multi_pass":
            stats = compute_statistics(compute_streaming_statistics, row_slice, PARAMS, eps)
        else:
            splits = SplitStatistics(splits_ptr, n_splits, split_cols, row_tile, n_cols)
            stats = compute_statistics(combine_split_statistics, splits, PARAMS, eps)
        state = RowState(inputs, affine, stats, compute_rstd(stats, eps))
        _normalize_multi_pass(row_slice, state, output, PARAMS, QUANT, GROUP_COLS)

    if REDUCTION_MODE != "statistics":
        row_mask &= broadcast_to_rows(split, rows) == 0
        cast_and_store(mean_ptr, rows, stats.mean_hi + stats.mean_lo, row_mask)
        variance = stats.scaled_variance / stats.scale / stats.scale
        cast_and_store(variance_ptr, rows, variance, row_mask)
        cast_and_store(stats_ptr, rows, compute_rstd(stats, eps), row_mask)
        if SUBTRACT_MEAN:
            cast_and_store(stats_ptr, rows + n_rows, stats.mean_hi, row_mask)
            cast_and_store(stats_ptr, rows + n_rows + n_rows, stats.mean_lo, row_mask)
