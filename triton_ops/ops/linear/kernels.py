"""The matmul kernel for a quantized weight, with the epilogue of `fused_bias_act`.

The weight is the left operand, which Hopper's tensor cores read from the registers that it was
unpacked in. An accumulator is therefore `[outputs, rows]`. There are two ways to use the warps:

- With `IS_BATCHED`, each warp processes different K blocks, as one batch entry of a batched
  `tl.dot`. That keeps many loads in flight for a narrow tile, which suits small M.
- Otherwise the warps share one large tile. A layer with too few tiles splits K over programs
  (split-K), and a second launch adds the partial sums.

Every sum has a fixed order.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...epilogue.kernels import OutputDescriptor, store_group, store_result
from ...kernels.casts import upcast
from ...kernels.interpreter import dynamic_range
from ...kernels.optional import multiply_optional
from ...kernels.scale_and_bias import dequantize_and_bias
from ...kernels.tiles import Operand, Tile, load_vector
from .input_kernels import MatmulInput, compute_token_scales, load_input, load_input_scales
from .weight_kernels import (
    Weight,
    WeightFormat,
    load_nibble_planes,
    load_qdata,
    load_scales,
    load_zero_points,
)

ROW_TILES_PER_GROUP = tl.constexpr(16)


class Layer(NamedTuple):
    weight: Weight
    bias: Operand
    first_output: Any


class KernelParams(NamedTuple):
    FORMAT: Any
    SCALE_IN_LOOP: Any  # otherwise the epilogue applies the weight's scales
    INPUT_GROUP_SIZE: Any  # 0 if the epilogue applies the input's scales
    IS_BATCHED: Any
    N_K_BLOCKS: Any  # per loop iteration
    N_STAGES: Any
    ALIGN: Any
    LOADS_INT64: Any  # whether one element of an input load has a feature of each nibble plane
    INPUT_DTYPE: Any  # the dtype that a float input is rounded to
    INPUT_QUANT: Any  # an `Encoding`, if this kernel quantizes the input


@triton.jit
def _locate_tile(n_row_tiles: tl.tensor) -> tl.tuple:
    """Return the row and column index of this program's tile.

    Consecutive programs process a group of row tiles, column by column, so that most loads of the
    weight and the input hit the L2 cache.
    """
    program = tl.program_id(0).to(tl.uint32)
    n_row_tiles = tl.cast(n_row_tiles, tl.uint32)
    group_programs = tl.num_programs(0).to(tl.uint32) // n_row_tiles * ROW_TILES_PER_GROUP
    first_row_tile = program // group_programs * ROW_TILES_PER_GROUP
    group_height = tl.minimum(n_row_tiles - first_row_tile, ROW_TILES_PER_GROUP).to(tl.uint32)
    index = program % group_programs
    row_tile = first_row_tile + index % group_height
    return row_tile.to(tl.int64), (index // group_height).to(tl.int64)


@triton.jit
def _select_layer(
    layer: tl.tuple, next_layer: tl.tuple, col_tile: tl.tensor, TILE_COLS: tl.constexpr
) -> tl.tuple:
    """Return the layer that has `col_tile`, its index there, and whether that is `next_layer`.

    A layer is `(out_ptr, weight_ptr, scales_ptr, n_cols)`.
    """
    n_tiles = tl.cdiv(layer[3], TILE_COLS)
    is_next = col_tile >= n_tiles
    selected = ()
    for i in tl.static_range(len(layer)):
        selected += (tl.where(is_next, next_layer[i], layer[i]),)
    return selected, tl.where(is_next, col_tile - n_tiles, col_tile), is_next


@triton.jit
def _load_block_qparams(
    layer: Layer, x: MatmulInput, cols: tl.tensor, k_starts: tl.tensor, PARAMS: tl.constexpr
) -> tl.tuple:
    """Return the scales at `k_starts` and, for a batched `tl.dot`, the zero points if any."""
    outputs, mask = layer.first_output + cols[:, None], k_starts < x.n_in
    loaded = (load_scales(layer.weight, outputs, mask, k_starts, PARAMS.FORMAT),)
    if PARAMS.IS_BATCHED and layer.weight.zero_points_ptr is not None:
        loaded += (load_zero_points(layer.weight, outputs, mask, k_starts, PARAMS.FORMAT),)
    return loaded


@triton.jit
def _multiply_planes(weights: tl.tuple, inputs: tl.tuple, sums: tl.tensor) -> tl.tensor:
    """Return `sums` plus the product of each term in `inputs` with its plane of `weights`."""
    for plane in tl.static_range(len(inputs)):
        for term in tl.static_range(len(inputs[plane])):
            sums = tl.dot(weights[plane], inputs[plane][term], sums, out_dtype=sums.dtype)
    return sums


@triton.jit
def _accumulate_blocks(
    state: tl.tuple, layer: Layer, x: MatmulInput, inputs: tl.tuple, cols: tl.tensor,
    k_starts: tl.tensor, PARAMS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Add the K blocks at `k_starts` to `state`, which is `(sums, qparams of these blocks)`.

    The qparams are loaded one iteration ahead, since the compiler does not prefetch 16-bit loads.
    """
    FORMAT: tl.constexpr = PARAMS.FORMAT
    sums, qparams = state
    weight, outputs = layer.weight, layer.first_output + cols[:, None]
    zero_points = None
    if not PARAMS.IS_BATCHED:
        zero_points = load_zero_points(weight, outputs, k_starts < x.n_in, k_starts, FORMAT)
    if FORMAT.N_PLANES > 1:
        weights = load_nibble_planes(weight, outputs, k_starts, FORMAT)
    else:
        weights = (load_qdata(weight, outputs, k_starts, zero_points, FORMAT),)
    if PARAMS.SCALE_IN_LOOP:
        zeros = tl.zeros(sums.shape, tl.int32 if FORMAT.DOT_DTYPE == tl.int8 else tl.float32)
        products = _multiply_planes(weights, inputs, zeros).to(tl.float32)
        if len(qparams) > 1:
            # Subtracting zero points from the weights would send those through shared memory.
            ones = tl.full(weights[0].shape, 1, FORMAT.DOT_DTYPE)
            input_sums = _multiply_planes((ones, ones, ones, ones), inputs, zeros)
            products -= input_sums * (qparams[1] - 2 ** (FORMAT.BITS - 1))
        if PARAMS.INPUT_GROUP_SIZE:
            products *= load_input_scales(x, x.rows[None, :], k_starts < x.n_in, k_starts, PARAMS)
        sums += products * upcast(qparams[0], tl.float32)
        next_starts = k_starts + PARAMS.N_K_BLOCKS * FORMAT.BLOCK_K
        qparams = _load_block_qparams(layer, x, cols, next_starts, PARAMS)
    else:
        sums = _multiply_planes(weights, inputs, sums)
    return sums, qparams


@triton.jit
def _compute_sums(
    x: MatmulInput, gate: Layer, up: Layer, cols: tl.tensor, n_iterations: tl.tensor,
    PARAMS: tl.constexpr, IS_GATED: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Return the sums of `gate` and `up` over this program's split of K."""
    IS_INTEGER: tl.constexpr = PARAMS.FORMAT.DOT_DTYPE == tl.int8 and not PARAMS.SCALE_IN_LOOP
    SUM_DTYPE: tl.constexpr = tl.int32 if IS_INTEGER else tl.float32
    K_STRIDE: tl.constexpr = PARAMS.N_K_BLOCKS * PARAMS.FORMAT.BLOCK_K
    if PARAMS.IS_BATCHED:
        zeros = tl.zeros((PARAMS.N_K_BLOCKS, cols.shape[0], x.rows.shape[0]), SUM_DTYPE)
        k_offsets = tl.arange(0, PARAMS.N_K_BLOCKS)[:, None, None] * PARAMS.FORMAT.BLOCK_K
    else:
        zeros = tl.zeros((cols.shape[0], x.rows.shape[0]), SUM_DTYPE)
        k_offsets = tl.zeros((1, 1), tl.int32)
    start = tl.program_id(1) * n_iterations * K_STRIDE
    stop = tl.minimum(start + n_iterations * K_STRIDE, x.n_in)
    state = zeros, _load_block_qparams(gate, x, cols, start + k_offsets, PARAMS)
    up_state = state
    if IS_GATED:
        up_state = zeros, _load_block_qparams(up, x, cols, start + k_offsets, PARAMS)
    for k in dynamic_range(start, stop, K_STRIDE, num_stages=PARAMS.N_STAGES):
        k_starts = k + k_offsets
        inputs = load_input(x, k_starts, PARAMS)
        state = _accumulate_blocks(state, gate, x, inputs, cols, k_starts, PARAMS)
        if IS_GATED:
            up_state = _accumulate_blocks(up_state, up, x, inputs, cols, k_starts, PARAMS)
    if PARAMS.IS_BATCHED:
        sums = tl.sum(state[0], 0), tl.sum(up_state[0], 0)
    else:
        sums = state[0], up_state[0]
    return sums if IS_GATED else (sums[0], sums[0])


@triton.jit
def _sum_splits(
    pointers: tl.tensor, mask: tl.tensor, split_stride: tl.tensor, N_SPLITS: tl.constexpr
) -> tl.tensor:
    total = tl.load(pointers, mask, other=0)
    for split in tl.static_range(1, N_SPLITS):
        total += tl.load(pointers + split * split_stride, mask, other=0)
    return total


@triton.jit
def _dequantize_sums(
    sums: tl.tensor, layer: Layer, x: MatmulInput, tile: Tile, PARAMS: tl.constexpr
) -> tl.tensor:
    """Return the result of `layer`, from `sums` of `[rows, cols]`."""
    outputs = layer.first_output + tile.cols
    x_scales, scales = None, None
    if not PARAMS.INPUT_GROUP_SIZE:
        x_scales = load_input_scales(x, tile.rows, tile.row_mask, 0, PARAMS)
    if not PARAMS.SCALE_IN_LOOP:
        stored = load_scales(layer.weight, outputs, tile.col_mask, 0, PARAMS.FORMAT)
        scales = upcast(stored, tl.float32)
    bias = load_vector(layer.bias, outputs, tile.col_mask, tl.float32)
    return dequantize_and_bias(sums.to(tl.float32), x_scales, scales, bias)


@triton.jit(do_not_specialize=["n_rows", "n_row_tiles", "n_iterations"])
def quantized_matmul(
    out_ptr: tl.tensor, quant_scales_ptr: tl.tensor, partials_ptr: tl.tensor, x_ptr: tl.tensor,
    x_scales_ptr: tl.tensor, smooth_ptr: tl.tensor, weight_ptr: tl.tensor, scales_ptr: tl.tensor,
    zero_points_ptr: tl.tensor, bias_ptr: tl.tensor, up_weight_ptr: tl.tensor,
    up_scales_ptr: tl.tensor, up_zero_points_ptr: tl.tensor, up_bias_ptr: tl.tensor,
    second_out_ptr: tl.tensor, second_weight_ptr: tl.tensor, second_scales_ptr: tl.tensor,
    second_zero_points_ptr: tl.tensor, second_bias_ptr: tl.tensor, third_out_ptr: tl.tensor,
    third_weight_ptr: tl.tensor, third_scales_ptr: tl.tensor, third_zero_points_ptr: tl.tensor,
    third_bias_ptr: tl.tensor,
    quant_layout: tl.tuple, x_layout: tl.tuple, x_scales_layout: tl.tuple, smooth_axes: tl.tuple,
    layout: tl.tuple, bias_axes: tl.tuple, up_layout: tl.tuple, up_bias_axes: tl.tuple,
    n_rows: tl.tensor, n_row_tiles: tl.tensor, n_in: tl.tensor, n_cols: tl.tensor,
    n_iterations: tl.tensor, group_cols: tl.tensor, n_groups: tl.tensor, other_widths: tl.tuple,
    QUANT: tl.constexpr, ACTIVATION: tl.constexpr, FAST: tl.constexpr, PACKED: tl.constexpr,
    BITS: tl.constexpr, DOT_DTYPE: tl.constexpr, INPUT_DTYPE: tl.constexpr,
    SCALE_IN_LOOP: tl.constexpr, INPUT_GROUP_SIZE: tl.constexpr, ALIGN: tl.constexpr,
    BLOCK_K: tl.constexpr, IS_BATCHED: tl.constexpr, N_K_BLOCKS: tl.constexpr,
    N_STAGES: tl.constexpr, PTX_UNIT: tl.constexpr, EVEN_K: tl.constexpr,
    N_PLANES: tl.constexpr, LOADS_INT64: tl.constexpr, TILES_PER_GROUP: tl.constexpr,
    TILE_ROWS: tl.constexpr, TILE_COLS: tl.constexpr, INPUT_QUANT: tl.constexpr,
    N_TOKENS: tl.constexpr, N_SPLITS: tl.constexpr, GROUP_SIZE: tl.constexpr,
) -> None:  # fmt: skip
    """Compute one result tile per program, or one quantization group of `TILES_PER_GROUP` tiles.

    With `PACKED`, the weight's second half is the up layer.

    With `partials_ptr`, which is `[splits, layers, n_rows, n_cols]`, this is one of split-K's two
    launches. The first has `N_SPLITS` 0, and stores the sums of `n_iterations` iterations. The
    second adds `N_SPLITS` of those, and runs the epilogue.

    With `second_weight_ptr`, the grid has the column tiles of two or three layers in turn. They
    share the input and the layouts, and `other_widths` has the `n_cols` of the later ones.
    """
    FORMAT: tl.constexpr = WeightFormat(
        BITS, GROUP_SIZE, BLOCK_K, DOT_DTYPE, PTX_UNIT, EVEN_K, N_PLANES
    )
    PARAMS: tl.constexpr = KernelParams(
        FORMAT, SCALE_IN_LOOP, INPUT_GROUP_SIZE, IS_BATCHED, N_K_BLOCKS, N_STAGES, ALIGN,
        LOADS_INT64, INPUT_DTYPE, INPUT_QUANT,
    )  # fmt: skip
    row_tile, col_tile = _locate_tile(n_row_tiles)
    if second_weight_ptr is not None:
        layer = out_ptr, weight_ptr, scales_ptr, n_cols
        second = second_out_ptr, second_weight_ptr, second_scales_ptr, other_widths[0]
        layer, col_tile, is_second = _select_layer(layer, second, col_tile, TILE_COLS)
        if zero_points_ptr is not None:
            zero_points_ptr = tl.where(is_second, second_zero_points_ptr, zero_points_ptr)
        if bias_ptr is not None:
            bias_ptr = tl.where(is_second, second_bias_ptr, bias_ptr)
        if third_weight_ptr is not None:
            third = third_out_ptr, third_weight_ptr, third_scales_ptr, other_widths[1]
            layer, col_tile, is_third = _select_layer(layer, third, col_tile, TILE_COLS)
            if zero_points_ptr is not None:
                zero_points_ptr = tl.where(is_third, third_zero_points_ptr, zero_points_ptr)
            if bias_ptr is not None:
                bias_ptr = tl.where(is_third, third_bias_ptr, bias_ptr)
        out_ptr, weight_ptr, scales_ptr, n_cols = layer
    weight = Weight(weight_ptr, scales_ptr, zero_points_ptr, layout)
    gate = Layer(weight, Operand(bias_ptr, bias_axes), 0)
    if PACKED:
        up = Layer(gate.weight, gate.bias, n_cols)
    else:
        up_weight = Weight(up_weight_ptr, up_scales_ptr, up_zero_points_ptr, up_layout)
        up = Layer(up_weight, Operand(up_bias_ptr, up_bias_axes), 0)
    IS_GATED: tl.constexpr = PACKED or up_weight_ptr is not None
    first_col = col_tile * (group_cols if TILES_PER_GROUP else TILE_COLS)

    rows = row_tile * TILE_ROWS + tl.arange(0, TILE_ROWS)
    matrix, x_scales = Operand(x_ptr, x_layout), Operand(x_scales_ptr, x_scales_layout)
    token_scales = compute_token_scales(matrix, rows, n_rows, n_in, N_TOKENS, PARAMS)
    x = MatmulInput(matrix, x_scales, rows, n_rows, n_in, token_scales)
    STORES_PARTIALS: tl.constexpr = partials_ptr is not None and N_SPLITS == 0
    layer_stride = tl.cast(n_rows, tl.int64) * n_cols
    split_stride = layer_stride * (2 if IS_GATED else 1)

    results = ()
    for i in tl.static_range(TILES_PER_GROUP if TILES_PER_GROUP else 1):
        cols = first_col + i * TILE_COLS + tl.arange(0, TILE_COLS)
        tile = Tile(rows[:, None], rows[:, None] < n_rows, cols[None, :], cols[None, :] < n_cols)
        offsets, mask = tile.rows * n_cols + tile.cols, tile.row_mask & tile.col_mask
        if N_SPLITS:
            sums = _sum_splits(partials_ptr + offsets, mask, split_stride, N_SPLITS)
            if IS_GATED:
                offsets += layer_stride
                up_sums = _sum_splits(partials_ptr + offsets, mask, split_stride, N_SPLITS)
        else:
            outputs = tl.minimum(cols, n_cols - 1)
            sums, up_sums = _compute_sums(x, gate, up, outputs, n_iterations, PARAMS, IS_GATED)
            sums, up_sums = tl.trans(sums), tl.trans(up_sums)
        if STORES_PARTIALS:
            offsets += tl.program_id(1) * split_stride
            tl.store(partials_ptr + offsets, sums, mask)
            if IS_GATED:
                tl.store(partials_ptr + offsets + layer_stride, up_sums, mask)
        else:
            result, _ = ACTIVATION(_dequantize_sums(sums, gate, x, tile, PARAMS), FAST)
            if IS_GATED:
                result *= _dequantize_sums(up_sums, up, x, tile, PARAMS)
            smooth = Operand(smooth_ptr, smooth_axes)
            factors = load_vector(smooth, tile.cols, tile.col_mask, tl.float32)
            results += (multiply_optional(result, factors),)

    quant_scales = Operand(quant_scales_ptr, quant_layout)
    output = OutputDescriptor(out_ptr, quant_scales, n_cols, group_cols, n_groups)
    if TILES_PER_GROUP:
        store_group(output, results, tile.rows, tile.row_mask, col_tile, QUANT)
    elif not STORES_PARTIALS:
        store_result(output, results[0], tile, first_col, QUANT)
