"""Loads the matmul's input as `[BLOCK_K, rows]` tiles, optionally batched.

A very small number of tokens is quantized on load. Every program repeats that work, which costs
less than a separate launch.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...epilogue.rounding_kernels import compute_scales, quantize
from ...kernels.casts import downcast, upcast
from ...kernels.interpreter import dynamic_range
from ...kernels.reductions import maximum, reduce_absmax
from ...kernels.rows import get_column_tile
from ...kernels.tiles import Operand, compute_offsets, load_tile
from .unpack_kernels import convert_to_operand
from .weight_kernels import compute_group_index


class MatmulInput(NamedTuple):
    matrix: Operand
    scales: Operand  # if `matrix` is already quantized
    rows: Any
    n_rows: Any
    n_in: Any
    token_scales: Any  # for each of `rows`, if this kernel quantizes `matrix`


@triton.jit
def compute_token_scales(
    matrix: Operand, rows: tl.tensor, n_rows: tl.tensor, n_in: tl.tensor,
    N_TOKENS: tl.constexpr, PARAMS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return the scales of `rows`, as `quantize` computes them. Requires `n_rows <= N_TOKENS`."""
    if PARAMS.INPUT_QUANT is None:
        scales = None
    else:
        TILE_COLS: tl.constexpr = 2048 * PARAMS.N_K_BLOCKS // N_TOKENS
        tokens = tl.arange(0, N_TOKENS)[:, None]
        absmax = tl.zeros((N_TOKENS, TILE_COLS), tl.float32)
        for first_col in dynamic_range(0, n_in, TILE_COLS):
            tile = get_column_tile(tokens, tokens < n_rows, first_col, n_in, 0, 1, TILE_COLS)
            absmax = maximum(absmax, load_tile(matrix, tile, PARAMS.ALIGN, tl.float32))
        token_scales = compute_scales(reduce_absmax(absmax, 1), PARAMS.INPUT_QUANT.high)
        scales = tl.sum(tl.where(tokens == rows[None, :], token_scales, 0), 0)
    return scales


@triton.jit
def _load_plane(x: MatmulInput, k_starts: tl.tensor, PARAMS: tl.constexpr) -> tl.tensor:
    """Return the input features of the plane at `k_starts` or, with `LOADS_INT64`, of all four."""
    STEP: tl.constexpr = PARAMS.FORMAT.N_PLANES
    N_FEATURES: tl.constexpr = STEP if PARAMS.LOADS_INT64 else 1  # per loaded element
    # A large tile clamps its row indices, which takes fewer instructions than a mask.
    rows = (x.rows if PARAMS.IS_BATCHED else tl.minimum(x.rows, x.n_rows - 1))[None, :]
    cols = k_starts // N_FEATURES
    cols += tl.arange(0, PARAMS.FORMAT.BLOCK_K // STEP)[:, None] * (STEP // N_FEATURES)
    offsets = compute_offsets(x.matrix.layout.rows, rows, PARAMS.ALIGN)
    base_ptr = x.matrix.ptr
    if PARAMS.LOADS_INT64:
        base_ptr = (base_ptr + offsets).to(tl.pointer_type(tl.int64))
        offsets = cols
    else:
        offsets += compute_offsets(x.matrix.layout.cols, cols, 1)
    if PARAMS.FORMAT.EVEN_K and not PARAMS.IS_BATCHED:
        values = tl.load(base_ptr + offsets)
    else:
        mask = rows < x.n_rows
        if not PARAMS.FORMAT.EVEN_K:
            mask &= cols < x.n_in // N_FEATURES
        values = tl.load(base_ptr + offsets, mask, other=0.0)
    return values


@triton.jit
def _convert_to_terms(x: MatmulInput, values: tl.tensor, PARAMS: tl.constexpr) -> tl.tuple:
    """Return a tuple of `DOT_DTYPE` terms that sum to `values`, which are loaded from `x`."""
    DOT_DTYPE: tl.constexpr = PARAMS.FORMAT.DOT_DTYPE
    if x.token_scales is not None:
        qdata = quantize(upcast(values, tl.float32), x.token_scales[None, :], PARAMS.INPUT_QUANT)
        terms = (convert_to_operand(qdata, DOT_DTYPE, None),)
    elif x.scales.ptr is not None:
        terms = (convert_to_operand(values, DOT_DTYPE, None),)
    elif values.dtype == DOT_DTYPE and PARAMS.INPUT_DTYPE == DOT_DTYPE:
        terms = (values,)
    elif PARAMS.INPUT_DTYPE != tl.float32 or DOT_DTYPE == tl.float32:
        rounded = downcast(upcast(values, tl.float32), PARAMS.INPUT_DTYPE)
        terms = (rounded if PARAMS.INPUT_DTYPE == DOT_DTYPE else upcast(rounded, DOT_DTYPE),)
    else:  # split into three bfloat16 terms; TF32 tensor cores would drop 13 mantissa bits
        terms = ()
        for _ in tl.static_range(3):
            high = (values.to(tl.uint32, bitcast=True) & 0xFFFF0000).to(tl.float32, bitcast=True)
            terms += (high.to(DOT_DTYPE),)
            values = tl.where(values == high, 0, values - high)
    return terms


@triton.jit
def load_input(x: MatmulInput, k_starts: tl.tensor, PARAMS: tl.constexpr) -> tl.tuple:
    """Return the tile of `x` at `k_starts`, as a tuple of terms for each plane of the weight."""
    if PARAMS.LOADS_INT64:
        words = _load_plane(x, k_starts, PARAMS)
    planes = ()
    for i in tl.static_range(PARAMS.FORMAT.N_PLANES):
        if PARAMS.LOADS_INT64:
            values = (words >> 16 * i).to(tl.int16).to(x.matrix.ptr.dtype.element_ty, bitcast=True)
        else:
            values = _load_plane(x, k_starts + i, PARAMS)
        planes += (_convert_to_terms(x, values, PARAMS),)
    return planes


@triton.jit
def load_input_scales(
    x: MatmulInput, rows: tl.tensor, mask: tl.tensor, k_starts: tl.tensor, PARAMS: tl.constexpr
) -> tl.tensor:
    """Return the scales of `x` at `rows`, which may lie along any axis, or None if it has none."""
    if x.token_scales is not None:
        scales = tl.reshape(x.token_scales, rows.shape)
    elif x.scales.ptr is None:
        scales = None
    else:
        offsets = compute_offsets(x.scales.layout.rows, rows, 1)
        offsets += compute_group_index(k_starts, PARAMS.INPUT_GROUP_SIZE) * x.scales.layout.cols[0]
        scales = upcast(tl.load(x.scales.ptr + offsets, mask & (rows < x.n_rows), 0), tl.float32)
    return scales
