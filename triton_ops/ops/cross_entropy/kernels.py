"""The kernels of the cross-entropy loss. A program takes whole rows, and skips ignored ones.

With z the transformed logits, p = softmax(z), t the target, w the class weights, e the label
smoothing and C the number of classes:

    loss = (1 - e) * w[t] * -log(p[t]) + e / C * sum(w * -log(p))
    dz = ((1 - e) * w[t] + e / C * sum(w)) * p - (1 - e) * w[t] * onehot(t) - e / C * w
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...kernels.activations import LOG2_E, tanh
from ...kernels.casts import cast_scalar
from ...kernels.interpreter import dynamic_range
from ...kernels.optional import multiply_optional
from ...kernels.tiles import (
    Operand,
    Tile,
    assume_aligned,
    cast_and_store,
    compute_offsets,
    load_tile,
    load_vector,
    store_tile,
)

# Up to this, rounding a log-sum-exp to float32 changes a probability by less than 1e-5 of itself.
MAX_SAVED_LOG_SUM_EXP = tl.constexpr(256)


class Targets(NamedTuple):
    classes: Any
    is_counted: Any  # false for an ignored row, and beyond the last row
    is_valid: Any  # whether it is counted, and its class is in range
    weights: Any  # 0 if it is not counted, and NaN if its class is out of range


class Logits(NamedTuple):
    matrix: Operand
    rows: Any
    row_mask: Any
    n_cols: Any
    scale: Any  # the factor before the tanh, or None
    softcap: Any  # the factor after it, or None if there is no tanh


class KernelParams(NamedTuple):
    DTYPE: Any
    ALIGN: Any
    TILE_COLS: Any
    N_TILES: Any  # per loop iteration


@triton.jit
def _load_targets(
    target: Operand, weight: Operand, rows: tl.tensor, n_rows: tl.tensor, n_cols: tl.tensor,
    ignore_index: tl.tensor, DTYPE: tl.constexpr,
) -> Targets:  # fmt: skip
    offsets = compute_offsets(target.layout, rows, 1)
    classes = tl.load(target.ptr + offsets, rows < n_rows, other=0).to(tl.int64)
    is_counted = (rows < n_rows) & (classes != ignore_index)
    is_valid = is_counted & (classes >= 0) & (classes < n_cols)
    weights = multiply_optional(is_valid.to(DTYPE), load_vector(weight, classes, is_valid, DTYPE))
    weights = tl.where(is_counted & ~is_valid, float("nan"), weights)
    return Targets(classes, is_counted, is_valid, weights)


@triton.jit
def _get_tile(logits: Logits, first_col: tl.tensor, PARAMS: tl.constexpr) -> Tile:
    lanes = tl.arange(0, PARAMS.TILE_COLS)[None, :]
    # Comparing in int32 takes half the instructions.
    n_lanes = tl.minimum(logits.n_cols - first_col, PARAMS.TILE_COLS).to(tl.int32)
    n_lanes = n_lanes // PARAMS.ALIGN * PARAMS.ALIGN
    return Tile(logits.rows, logits.row_mask, first_col + lanes.to(tl.int64), lanes < n_lanes)


@triton.jit
def _load_logits(logits: Logits, tile: Tile, PARAMS: tl.constexpr) -> tl.tuple:
    """Return z, which is -inf beyond the last column, and its derivative."""
    z = multiply_optional(load_tile(logits.matrix, tile, PARAMS.ALIGN, PARAMS.DTYPE), logits.scale)
    derivative = multiply_optional(tl.full((), 1, PARAMS.DTYPE), logits.scale)
    if logits.softcap is not None:
        z, derivative = tanh(z, FAST=False)
        z, derivative = z * logits.softcap, derivative * (logits.scale * logits.softcap)
    return tl.where(tile.col_mask, z, -float("inf")), derivative


@triton.jit
def _exp(x: tl.tensor) -> tl.tensor:
    return tl.exp2(x * LOG2_E)  # `tl.exp` spends three more instructions on subnormal results


@triton.jit
def _get_finite_or_zero(x: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(x) < float("inf"), x, 0)


@triton.jit
def _reduce_rows(
    logits: Logits, weight: Operand, offset: tl.tensor, PARAMS: tl.constexpr
) -> tl.tuple:
    """Return each row's max(z), log(sum(exp(z - max(z)))) and sum(w * (z - offset)).

    This is an online softmax in each lane, so the loop needs no barrier.
    """
    totals = tl.zeros((logits.rows.shape[0], PARAMS.TILE_COLS), PARAMS.DTYPE)
    maxima, weighted = totals - float("inf"), totals
    for start in dynamic_range(0, logits.n_cols, PARAMS.N_TILES * PARAMS.TILE_COLS):
        tiles, previous = (), maxima
        for i in tl.static_range(PARAMS.N_TILES):
            tile = _get_tile(logits, start + i * PARAMS.TILE_COLS, PARAMS)
            z, _ = _load_logits(logits, tile, PARAMS)
            tiles += (z,)
            maxima = tl.maximum(maxima, z)
            weights = load_vector(weight, tile.cols, tile.col_mask, PARAMS.DTYPE)
            weighted += multiply_optional(tl.where(tile.col_mask, z - offset, 0), weights)
        shift = tl.where(maxima == -float("inf"), 0, maxima)
        totals *= _exp(previous - shift)
        for i in tl.static_range(PARAMS.N_TILES):
            totals += _exp(tiles[i] - shift)
    row_max = tl.max(maxima, 1, keep_dims=True)
    total = tl.sum(totals * _exp(maxima - row_max), 1, keep_dims=True)
    return row_max, tl.log(total), tl.sum(weighted, 1, keep_dims=True)


@triton.jit
def _sum_class_weights(weight: Operand, n_cols: tl.tensor, PARAMS: tl.constexpr) -> tl.tensor:
    if weight.ptr is None:
        total = n_cols.to(PARAMS.DTYPE)
    else:
        totals = tl.zeros((PARAMS.TILE_COLS,), PARAMS.DTYPE)
        for start in dynamic_range(0, n_cols, PARAMS.TILE_COLS):
            cols = start + tl.arange(0, PARAMS.TILE_COLS)
            totals += load_vector(weight, cols, cols < n_cols, PARAMS.DTYPE)
        total = tl.sum(totals)
    return total


@triton.jit(do_not_specialize=["n_rows", "n_cols", "ignore_index"])
def cross_entropy_rows(
    logits_ptr: tl.tensor, target_ptr: tl.tensor, weight_ptr: tl.tensor, losses_ptr: tl.tensor,
    log_sum_exp_ptr: tl.tensor, out_grad_ptr: tl.tensor, total_weight_ptr: tl.tensor,
    logits_grad_ptr: tl.tensor,
    logits_layout: tl.tuple, target_axes: tl.tuple, weight_axes: tl.tuple,
    log_sum_exp_axes: tl.tuple, out_grad_axes: tl.tuple,
    n_rows: tl.tensor, n_cols: tl.tensor, ignore_index: tl.tensor, smoothing: tl.float64,
    scale: tl.float64, softcap: tl.float64,
    IS_SMOOTHED: tl.constexpr, IS_SCALED: tl.constexpr, IS_CAPPED: tl.constexpr,
    COMPUTE_DTYPE: tl.constexpr, ALIGN: tl.constexpr, TILE_ROWS: tl.constexpr,
    TILE_COLS: tl.constexpr, N_TILES: tl.constexpr,
) -> None:  # fmt: skip
    """Write the losses if `losses_ptr` is given, and the gradient if `logits_grad_ptr` is.

    The former also writes `log_sum_exp_ptr`, and the latter alone reads it. The gradient may
    overwrite the logits.
    """
    DTYPE: tl.constexpr = COMPUTE_DTYPE
    PARAMS: tl.constexpr = KernelParams(DTYPE, ALIGN, TILE_COLS, N_TILES)
    n_cols = assume_aligned(n_cols, ALIGN)
    rows = tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    row_mask, weight = rows < n_rows, Operand(weight_ptr, weight_axes)
    targets = _load_targets(
        Operand(target_ptr, target_axes), weight, rows, n_rows, n_cols, ignore_index, DTYPE
    )
    scale = cast_scalar(scale, DTYPE) if IS_SCALED else None
    softcap = cast_scalar(softcap, DTYPE) if IS_CAPPED else None
    matrix = Operand(logits_ptr, logits_layout)
    logits = Logits(matrix, rows, targets.is_counted, n_cols, scale, softcap)
    # The coefficients of -log(p[t]), of each w * -log(p), and their total.
    target_factor, class_factor = targets.weights, 0
    total_factor = target_factor
    if IS_SMOOTHED:
        target_factor *= cast_scalar(1 - smoothing, DTYPE)
        class_factor = cast_scalar(smoothing, DTYPE) / n_cols.to(DTYPE)
        class_total = class_factor * _sum_class_weights(weight, n_cols, PARAMS)
        total_factor = target_factor + class_total

    offsets = compute_offsets(log_sum_exp_axes, rows, 1)
    if losses_ptr is not None:
        target_tile = Tile(rows, targets.is_valid, targets.classes, targets.is_valid)
        target_z, _ = _load_logits(logits, target_tile, PARAMS)
        offset = _get_finite_or_zero(target_z)  # which keeps the weighted sum from cancelling
        row_max, log_total, weighted = _reduce_rows(logits, weight, offset, PARAMS)
        losses = target_factor * (row_max - target_z + log_total)
        if IS_SMOOTHED:
            losses += class_total * (row_max - offset + log_total) - class_factor * weighted
        cast_and_store(losses_ptr, rows, tl.where(targets.is_counted, losses, 0), row_mask)
        cast_and_store(log_sum_exp_ptr, offsets, row_max + log_total, row_mask)
    else:
        row_max = tl.load(log_sum_exp_ptr + offsets, targets.is_counted, other=0)
        log_total, is_rounded = tl.zeros_like(row_max), tl.abs(row_max) > MAX_SAVED_LOG_SUM_EXP
        if tl.max(is_rounded.to(tl.int32)) > 0:
            exact_max, exact_log_total, _ = _reduce_rows(logits, weight, 0, PARAMS)
            row_max = tl.where(is_rounded, exact_max, row_max)
            log_total = tl.where(is_rounded, exact_log_total, 0)

    if logits_grad_ptr is not None:
        grad = load_vector(Operand(out_grad_ptr, out_grad_axes), rows, row_mask, DTYPE)
        if total_weight_ptr is not None:
            grad /= tl.load(total_weight_ptr)
        for start in dynamic_range(0, n_cols, N_TILES * TILE_COLS):
            loaded = ()
            for i in tl.static_range(N_TILES):  # a load cannot move above an earlier store
                tile = _get_tile(logits, start + i * TILE_COLS, PARAMS)
                loaded += (_load_logits(logits, tile, PARAMS),)
            for i in tl.static_range(N_TILES):
                tile = _get_tile(logits, start + i * TILE_COLS, PARAMS)
                z, derivative = loaded[i]
                dz = total_factor * _exp(z - row_max - log_total)
                position = targets.classes - (start + i * TILE_COLS)
                position = tl.minimum(tl.maximum(position, -1), TILE_COLS)
                is_target = tl.arange(0, TILE_COLS)[None, :] == position.to(tl.int32)
                dz = tl.where(is_target, dz - target_factor, dz)
                if IS_SMOOTHED:
                    weights = load_vector(weight, tile.cols, tile.col_mask, DTYPE)
                    dz -= multiply_optional(class_factor, weights)
                dz = multiply_optional(dz * derivative, grad)
                out_tile = Tile(rows, row_mask, tile.cols, tile.col_mask)
                store_tile(logits_grad_ptr, out_tile, n_cols, tl.where(targets.is_counted, dz, 0))


@triton.jit(do_not_specialize=["n_rows", "n_cols", "ignore_index"])
def cross_entropy_reduce(
    losses_ptr: tl.tensor, target_ptr: tl.tensor, weight_ptr: tl.tensor, out_ptr: tl.tensor,
    total_weight_ptr: tl.tensor, target_axes: tl.tuple, weight_axes: tl.tuple,
    n_rows: tl.tensor, n_cols: tl.tensor, ignore_index: tl.tensor,
    IS_MEAN: tl.constexpr, TILE_ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Write the sum or the weighted mean of the losses. One program adds them in a fixed order."""
    DTYPE: tl.constexpr = losses_ptr.dtype.element_ty
    target, weight = Operand(target_ptr, target_axes), Operand(weight_ptr, weight_axes)
    losses, weights = tl.zeros((TILE_ROWS,), DTYPE), tl.zeros((TILE_ROWS,), DTYPE)
    for start in dynamic_range(0, tl.cast(n_rows, tl.int64), TILE_ROWS):
        rows = start + tl.arange(0, TILE_ROWS).to(tl.int64)
        losses += tl.load(losses_ptr + rows, rows < n_rows, other=0)
        if IS_MEAN:
            targets = _load_targets(target, weight, rows, n_rows, n_cols, ignore_index, DTYPE)
            weights += targets.weights
    total_weight = tl.sum(weights) if IS_MEAN else 1
    tl.store(out_ptr, tl.sum(losses) / total_weight)
    if total_weight_ptr is not None:
        tl.store(total_weight_ptr, total_weight)
