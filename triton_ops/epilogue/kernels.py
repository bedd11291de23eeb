"""A kernel's epilogue: stores a result, quantized unless `QUANT` is None.

A quantization group is the columns that share a dynamic scale: a whole row if it is per token.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..kernels.interpreter import dynamic_range
from ..kernels.reductions import maximum, reduce_absmax
from ..kernels.rows import broadcast_to_rows, get_column_tile
from ..kernels.tiles import Operand, Tile, cast_and_store, compute_offsets_and_mask, store_tile
from .rounding_kernels import compute_scales, quantize, upcast_qdata


class OutputDescriptor(NamedTuple):
    # If None, only the scales are stored. If its dtype has 16 bits or more, the quantized values
    # are dequantized again (fake quantization).
    out_ptr: Any
    scales: Operand  # has a layout only if the scales are static
    n_cols: Any
    group_cols: Any
    n_groups: Any


@triton.jit
def _quantize_output(
    out_ptr: tl.tensor, values: tl.tensor, scales: tl.tensor, QUANT: tl.constexpr
) -> tl.tensor:
    result = quantize(values, scales, QUANT)
    if out_ptr.dtype.element_ty.primitive_bitwidth > 8:
        result = upcast_qdata(result, values.dtype, QUANT) * scales
    return result


@triton.jit
def store_result(
    output: OutputDescriptor, values: tl.tensor, tile: Tile, first_col: tl.tensor,
    QUANT: tl.constexpr,
) -> None:  # fmt: skip
    """Store the `values` of `tile`, which starts at `first_col` and has only whole groups."""
    if QUANT is not None:
        GROUP_SIZE: tl.constexpr = QUANT.group_size
        if QUANT.is_dynamic:
            N_GROUPS: tl.constexpr = values.shape[1] // GROUP_SIZE
            groups = tl.reshape(values, (values.shape[0], N_GROUPS, GROUP_SIZE))
            scales = compute_scales(reduce_absmax(groups.to(tl.float32), 2), QUANT.high)
            index = first_col // GROUP_SIZE + tl.arange(0, N_GROUPS)[None, :]
            flat_scales = tl.reshape(scales, (values.shape[0], N_GROUPS))
            pointers = output.scales.ptr + tile.rows * output.n_groups + index
            tl.store(pointers, flat_scales, tile.row_mask & (index < output.n_groups))
            if output.out_ptr is not None:
                qdata = _quantize_output(output.out_ptr, groups, scales, QUANT)
                values = tl.reshape(qdata, values.shape)
        else:
            scales_tile = Tile(tile.rows, tile.row_mask, tile.cols // GROUP_SIZE, tile.col_mask)
            offsets, mask = compute_offsets_and_mask(
                output.scales.layout.rows, output.scales.layout.cols, scales_tile, 1
            )
            scales = tl.load(output.scales.ptr + offsets, mask, other=1)
            values = _quantize_output(output.out_ptr, values, scales, QUANT)
    store_tile(output.out_ptr, tile, output.n_cols, values)


@triton.jit
def store_group(
    output: OutputDescriptor, tiles: tl.tuple, rows: tl.tensor, row_mask: tl.tensor,
    group_index: tl.tensor, QUANT: tl.constexpr,
) -> None:  # fmt: skip
    """Quantize and store group `group_index` of `rows`, whose values are the column `tiles`."""
    N_TILES: tl.constexpr = len(tiles)
    TILE_COLS: tl.constexpr = tiles[0].shape[1]
    last = get_column_tile(rows, row_mask, 0, output.group_cols, N_TILES - 1, N_TILES, TILE_COLS)
    absmax = tl.where(last.col_mask, tiles[N_TILES - 1], 0).to(tl.float32)
    for i in tl.static_range(N_TILES - 1):
        absmax = maximum(absmax, tiles[i].to(tl.float32))
    scales = _store_scales(output, absmax, rows, row_mask, group_index, QUANT)
    if output.out_ptr is not None:
        for i in tl.static_range(N_TILES):
            tile = get_column_tile(rows, row_mask, 0, output.group_cols, i, N_TILES, TILE_COLS)
            offsets = rows * output.n_cols + group_index * output.group_cols + tile.cols
            qdata = _quantize_output(output.out_ptr, tiles[i], scales, QUANT)
            cast_and_store(output.out_ptr, offsets, qdata, row_mask & tile.col_mask)


@triton.jit
def store_wide_group(
    output: OutputDescriptor, COMPUTE: tl.constexpr, inputs: tl.tuple, PARAMS: tl.constexpr,
    rows: tl.tensor, row_mask: tl.tensor, group_index: tl.tensor,
    QUANT: tl.constexpr, TILE_COLS: tl.constexpr,
) -> None:  # fmt: skip
    """Like `store_group`, but evaluate `COMPUTE(inputs, tile, PARAMS)` in two passes.

    If there is one row, `group_index` may be a column vector of indices.
    """
    row_mask &= broadcast_to_rows(group_index, rows) < output.n_groups
    absmax = tl.zeros((row_mask.shape[0], TILE_COLS), tl.float32)
    for start in dynamic_range(0, output.group_cols, TILE_COLS):
        lanes = get_column_tile(rows, row_mask, start, output.group_cols, 0, 1, TILE_COLS)
        values = COMPUTE(inputs, _offset_to_group(output, lanes, group_index), PARAMS)
        absmax = maximum(absmax, tl.where(lanes.col_mask, values, 0).to(tl.float32))
    scales = _store_scales(output, absmax, rows, row_mask, group_index, QUANT)
    if output.out_ptr is not None:
        for start in dynamic_range(0, output.group_cols, TILE_COLS):
            lanes = get_column_tile(rows, row_mask, start, output.group_cols, 0, 1, TILE_COLS)
            tile = _offset_to_group(output, lanes, group_index)
            qdata = _quantize_output(output.out_ptr, COMPUTE(inputs, tile, PARAMS), scales, QUANT)
            cast_and_store(output.out_ptr, rows * output.n_cols + tile.cols, qdata, tile.col_mask)


@triton.jit
def _offset_to_group(output: OutputDescriptor, tile: Tile, group_index: tl.tensor) -> Tile:
    """Convert the columns of `tile` from offsets within group `group_index` to row offsets."""
    cols = group_index * output.group_cols + tile.cols
    return Tile(tile.rows, tile.row_mask, cols, tile.row_mask & tile.col_mask)


@triton.jit
def _store_scales(
    output: OutputDescriptor, absmax: tl.tensor, rows: tl.tensor, row_mask: tl.tensor,
    group_index: tl.tensor, QUANT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    scales = compute_scales(reduce_absmax(absmax, 1), QUANT.high)
    tl.store(output.scales.ptr + rows * output.n_groups + group_index, scales, row_mask)
    return scales


@triton.jit
def least_scale(x: tl.tensor, QMAX: tl.constexpr) -> tl.tensor:
    """Return each element's own scale. Their maximum is a per-tensor or per-channel scale."""
    return compute_scales(tl.abs(x), QMAX)
