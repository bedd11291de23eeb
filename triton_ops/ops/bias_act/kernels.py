"""The forward and backward kernels of `fused_bias_act`. `n_cols` is the width of the result.

With `PACKED`, each row of x, the bias and the dequant scales is a gate half, then an up half.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...epilogue.kernels import OutputDescriptor, store_group, store_result, store_wide_group
from ...epilogue.rounding_kernels import round_and_saturate
from ...kernels.casts import cast_scalar
from ...kernels.flattened_rows import get_columns, get_pass_tile, has_tail
from ...kernels.interpreter import dynamic_range
from ...kernels.optional import add_optional, multiply_optional
from ...kernels.reductions import accumulate, store_sums, store_total
from ...kernels.rows import broadcast_to_rows, get_column_tile
from ...kernels.scale_and_bias import dequantize_and_bias
from ...kernels.tiles import (
    Operand,
    Tile,
    assume_aligned,
    get_program_position,
    load_tile,
    load_vector,
    store_tile,
)


class BiasActInputs(NamedTuple):
    x: Operand
    bias: Operand
    dequant_scales: Operand
    shift: Operand
    smooth: Operand
    row_scales: Operand
    up: Operand
    n_cols: Any


class KernelParams(NamedTuple):
    ACTIVATION: Any
    FAST: Any
    PACKED: Any
    COMPUTE_DTYPE: Any
    ALIGN: Any


@triton.jit
def _compute_tile(inputs: BiasActInputs, tile: Tile, PARAMS: tl.constexpr) -> tl.tensor:
    """Load `tile` of the `inputs`, and return its result before quantization."""
    rows, row_mask, cols, col_mask = tile
    COMPUTE_DTYPE: tl.constexpr = PARAMS.COMPUTE_DTYPE
    x = load_tile(inputs.x, tile, PARAMS.ALIGN, COMPUTE_DTYPE)
    row_scales = load_vector(inputs.row_scales, rows, row_mask, COMPUTE_DTYPE)
    scales = load_vector(inputs.dequant_scales, cols, col_mask, COMPUTE_DTYPE)
    bias = load_vector(inputs.bias, cols, col_mask, COMPUTE_DTYPE)
    shift = load_vector(inputs.shift, cols, col_mask, COMPUTE_DTYPE)
    smooth = load_vector(inputs.smooth, cols, col_mask, COMPUTE_DTYPE)
    if PARAMS.PACKED:
        up_cols = inputs.n_cols + cols
        up_tile = Tile(rows, row_mask, up_cols, col_mask)
        x_up = load_tile(inputs.x, up_tile, PARAMS.ALIGN, COMPUTE_DTYPE)
        up_scales = load_vector(inputs.dequant_scales, up_cols, col_mask, COMPUTE_DTYPE)
        up_bias = load_vector(inputs.bias, up_cols, col_mask, COMPUTE_DTYPE)
        up = dequantize_and_bias(x_up, row_scales, up_scales, up_bias)
    else:
        up = load_tile(inputs.up, tile, PARAMS.ALIGN, COMPUTE_DTYPE)
    value, _ = PARAMS.ACTIVATION(dequantize_and_bias(x, row_scales, scales, bias), PARAMS.FAST)
    return multiply_optional(add_optional(multiply_optional(value, up), shift), smooth)


@triton.jit(do_not_specialize=["n_rows", "n_cols", "last_cols", "n_col_tiles", "group_cols"])
def bias_act_forward(
    out_ptr: tl.tensor, quant_scales_ptr: tl.tensor, x_ptr: tl.tensor, bias_ptr: tl.tensor,
    dequant_scales_ptr: tl.tensor, shift_ptr: tl.tensor, smooth_ptr: tl.tensor,
    row_scales_ptr: tl.tensor, up_ptr: tl.tensor,
    quant_layout: tl.tuple, x_layout: tl.tuple, bias_axes: tl.tuple, dequant_scales_axes: tl.tuple,
    shift_axes: tl.tuple, smooth_axes: tl.tuple, row_scales_axes: tl.tuple, up_layout: tl.tuple,
    n_rows: tl.tensor, n_cols: tl.tensor, last_cols: tl.tensor, n_col_tiles: tl.tensor,
    group_cols: tl.tensor, n_groups: tl.tensor, n_blocks: tl.tensor, multiplier: tl.float64,
    QUANT: tl.constexpr, ACTIVATION: tl.constexpr, FAST: tl.constexpr, PACKED: tl.constexpr,
    COMPUTE_DTYPE: tl.constexpr, ALIGN: tl.constexpr, REDUCTION_MODE: tl.constexpr,
    TILES_PER_ROW: tl.constexpr, N_STAGES: tl.constexpr, TILE_ROWS: tl.constexpr,
    TILE_COLS: tl.constexpr,
) -> None:  # fmt: skip
    """Compute one tile per program, or one quantization group in each of its rows.

    `REDUCTION_MODE` is "tile" for the former. For the latter it is "single_pass" if the group stays
    in registers, and "multi_pass" if the group is read twice.
    """
    n_cols = assume_aligned(n_cols, ALIGN)
    row_tile, col_tile = get_program_position(n_col_tiles)
    rows = row_tile * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    row_mask = rows < n_rows
    inputs = BiasActInputs(
        Operand(x_ptr, x_layout), Operand(bias_ptr, bias_axes),
        Operand(dequant_scales_ptr, dequant_scales_axes), Operand(shift_ptr, shift_axes),
        Operand(smooth_ptr, smooth_axes), Operand(row_scales_ptr, row_scales_axes),
        Operand(up_ptr, up_layout), n_cols,
    )  # fmt: skip
    PARAMS: tl.constexpr = KernelParams(ACTIVATION, FAST, PACKED, COMPUTE_DTYPE, ALIGN)
    group_cols = assume_aligned(group_cols, ALIGN)
    quant_scales = Operand(quant_scales_ptr, quant_layout)
    output = OutputDescriptor(out_ptr, quant_scales, n_cols, group_cols, n_groups)

    if REDUCTION_MODE == "tile":
        cols = get_columns(col_tile, last_cols, TILE_COLS)
        for IS_TAIL in tl.static_range(1 if last_cols is None else 2):
            if not IS_TAIL or has_tail(last_cols, ALIGN, TILE_COLS):
                tile = get_pass_tile(
                    row_tile * TILE_ROWS, cols, n_rows, n_cols, last_cols, IS_TAIL, ALIGN, TILE_ROWS
                )
                out = _compute_tile(inputs, tile, PARAMS)
                if QUANT is not None and quant_scales_ptr is None:  # Paddle's `quant_scale`
                    qdata = round_and_saturate(out * cast_scalar(multiplier, out.dtype), QUANT)
                    store_tile(out_ptr, tile, n_cols, qdata)
                else:
                    store_result(output, out, tile, col_tile * TILE_COLS, QUANT)
    elif REDUCTION_MODE == "single_pass":
        if n_blocks is None:  # one row tile per program, so the compiler removes the loop
            origin, start, stop, step = row_tile * TILE_ROWS, 0, 1, 1
        else:
            origin, start, stop, step = 0, row_tile * TILE_ROWS, n_rows, n_blocks * TILE_ROWS
        for first_row in dynamic_range(start, stop, step, num_stages=N_STAGES):
            loop_rows = origin + first_row + tl.arange(0, TILE_ROWS)[:, None]
            loop_mask = loop_rows < n_rows
            results = ()
            for i in tl.static_range(TILES_PER_ROW):
                lanes = get_column_tile(
                    loop_rows, loop_mask, 0, group_cols, i, TILES_PER_ROW, TILE_COLS
                )
                # Each row loads the vectors separately; see `load_columns`.
                cols = broadcast_to_rows(col_tile * group_cols + lanes.cols, loop_rows)
                tile = Tile(loop_rows, loop_mask, cols, lanes.col_mask)
                results += (_compute_tile(inputs, tile, PARAMS),)
            store_group(output, results, loop_rows, loop_mask, col_tile, QUANT)
    else:
        store_wide_group(
            output, _compute_tile, inputs, PARAMS, rows, row_mask, col_tile, QUANT, TILE_COLS
        )


@triton.jit(do_not_specialize=["n_rows", "n_cols", "last_cols", "n_col_tiles", "rows_per_program"])
def bias_act_backward(
    out_grad_ptr: tl.tensor, x_ptr: tl.tensor, bias_ptr: tl.tensor, dequant_scales_ptr: tl.tensor,
    shift_ptr: tl.tensor, smooth_ptr: tl.tensor, row_scales_ptr: tl.tensor, up_ptr: tl.tensor,
    x_grad_ptr: tl.tensor, bias_grad_ptr: tl.tensor, dequant_scales_grad_ptr: tl.tensor,
    shift_grad_ptr: tl.tensor, smooth_grad_ptr: tl.tensor, row_scales_grad_ptr: tl.tensor,
    up_grad_ptr: tl.tensor,
    out_grad_layout: tl.tuple, x_layout: tl.tuple, bias_axes: tl.tuple,
    dequant_scales_axes: tl.tuple, shift_axes: tl.tuple, smooth_axes: tl.tuple,
    row_scales_axes: tl.tuple, up_layout: tl.tuple,
    n_rows: tl.tensor, n_cols: tl.tensor, last_cols: tl.tensor, n_col_tiles: tl.tensor,
    rows_per_program: tl.tensor,
    ACTIVATION: tl.constexpr, FAST: tl.constexpr, PACKED: tl.constexpr, COMPUTE_DTYPE: tl.constexpr,
    ALIGN: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_COLS: tl.constexpr,
) -> None:  # fmt: skip
    """Compute the gradients of one row block in one column of tiles per program.

    A program writes the final dx and dup, and partial sums of the other gradients. The compiler
    eliminates any computation whose output pointer is None.
    """
    n_cols = assume_aligned(n_cols, ALIGN)
    x_cols = 2 * n_cols if PACKED else n_cols
    row_block, col_tile = get_program_position(n_col_tiles)
    cols = get_columns(col_tile, last_cols, TILE_COLS)
    col_mask = cols < n_cols

    inputs = BiasActInputs(
        Operand(x_ptr, x_layout), Operand(bias_ptr, bias_axes),
        Operand(dequant_scales_ptr, dequant_scales_axes), Operand(shift_ptr, shift_axes),
        Operand(smooth_ptr, smooth_axes), Operand(row_scales_ptr, row_scales_axes),
        Operand(up_ptr, up_layout), n_cols,
    )  # fmt: skip

    scales = load_vector(inputs.dequant_scales, cols, col_mask, COMPUTE_DTYPE)
    zero_rows = tl.zeros((TILE_ROWS, 1), cols.dtype)  # biases are loaded per row: `load_columns`
    bias = load_vector(inputs.bias, broadcast_to_rows(cols, zero_rows), col_mask, COMPUTE_DTYPE)
    shift = load_vector(inputs.shift, cols, col_mask, COMPUTE_DTYPE)
    smooth = load_vector(inputs.smooth, cols, col_mask, COMPUTE_DTYPE)
    if PACKED:
        up_cols = n_cols + cols
        up_scales = load_vector(inputs.dequant_scales, up_cols, col_mask, COMPUTE_DTYPE)
        up_indices = broadcast_to_rows(up_cols, zero_rows)
        up_bias = load_vector(inputs.bias, up_indices, col_mask, COMPUTE_DTYPE)

    zeros = tl.zeros((TILE_ROWS, TILE_COLS), COMPUTE_DTYPE)
    dbias, dscales, dup_bias, dup_scales = zeros, zeros, zeros, zeros
    dshift, dsmooth, drow_scale = zeros, zeros, zeros

    if rows_per_program is None:  # the compiler then removes the loop
        origin, start, stop = row_block * TILE_ROWS, 0, TILE_ROWS
    else:
        origin, start = 0, row_block * rows_per_program
        stop = tl.minimum(start + rows_per_program, n_rows)
    for IS_TAIL in tl.static_range(1 if last_cols is None else 2):
        if IS_TAIL:
            start, stop = 0, has_tail(last_cols, ALIGN, TILE_COLS).to(tl.int32)
        for first_row in dynamic_range(start, stop, TILE_ROWS):
            tile = get_pass_tile(
                origin + first_row, cols, n_rows, n_cols, last_cols, IS_TAIL, ALIGN, TILE_ROWS
            )
            rows, row_mask = tile.rows, tile.row_mask
            mask = row_mask & col_mask

            grad = load_tile(Operand(out_grad_ptr, out_grad_layout), tile, ALIGN, COMPUTE_DTYPE)
            x = load_tile(inputs.x, tile, ALIGN, COMPUTE_DTYPE)
            row_scales = load_vector(inputs.row_scales, rows, row_mask, COMPUTE_DTYPE)
            if PACKED:
                up_tile = Tile(rows, row_mask, up_cols, col_mask)
                x_up = load_tile(inputs.x, up_tile, ALIGN, COMPUTE_DTYPE)
                up = dequantize_and_bias(x_up, row_scales, up_scales, up_bias)
            else:
                up = load_tile(inputs.up, tile, ALIGN, COMPUTE_DTYPE)
            value, derivative = ACTIVATION(dequantize_and_bias(x, row_scales, scales, bias), FAST)

            dproduct = multiply_optional(grad, smooth)
            dshift = accumulate(dshift, dproduct, mask)
            shifted = add_optional(multiply_optional(value, up), shift)
            dsmooth = accumulate(dsmooth, grad * shifted, mask)

            dgate = multiply_optional(dproduct, up) * derivative
            dbias = accumulate(dbias, dgate, mask)
            dscales = accumulate(dscales, dgate * multiply_optional(x, row_scales), mask)
            drow = dgate * multiply_optional(x, scales)
            dx = multiply_optional(multiply_optional(dgate, scales), row_scales)
            store_tile(x_grad_ptr, tile, x_cols, dx)

            dup = dproduct * value
            store_tile(up_grad_ptr, tile, n_cols, dup)
            if PACKED:
                dup_bias = accumulate(dup_bias, dup, mask)
                dup_scales = accumulate(dup_scales, dup * multiply_optional(x_up, row_scales), mask)
                drow += dup * multiply_optional(x_up, up_scales)
                dx_up = multiply_optional(multiply_optional(dup, up_scales), row_scales)
                store_tile(x_grad_ptr, up_tile, x_cols, dx_up)

            if row_scales_axes is None:
                drow_scale = accumulate(drow_scale, drow, mask)
            else:
                drow = tl.where(mask, drow, 0)
                store_sums(row_scales_grad_ptr, col_tile * n_rows + rows, drow, row_mask, 1)

    store_sums(shift_grad_ptr, row_block * n_cols + cols, dshift, col_mask, 0)
    store_sums(smooth_grad_ptr, row_block * n_cols + cols, dsmooth, col_mask, 0)
    x_offset = row_block * x_cols
    store_sums(bias_grad_ptr, x_offset + cols, dbias, col_mask, 0)
    if PACKED:
        store_sums(bias_grad_ptr, x_offset + up_cols, dup_bias, col_mask, 0)
    if dequant_scales_axes is None:
        store_total(dequant_scales_grad_ptr, dscales + dup_scales)
    else:
        store_sums(dequant_scales_grad_ptr, x_offset + cols, dscales, col_mask, 0)
        if PACKED:
            store_sums(dequant_scales_grad_ptr, x_offset + up_cols, dup_scales, col_mask, 0)
    if row_scales_axes is None:
        store_total(row_scales_grad_ptr, drow_scale)
