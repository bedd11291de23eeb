"""The PyTorch reference of the norms, for the `torch` backend and higher-order derivatives."""

from typing import Any

import torch
from torch import Tensor

from ...dispatch import gradients
from ...dispatch.gradients import reshape_with_copied_gradient
from ...internals import is_compiling
from ...reference.dropout import apply_dropout
from ...reference.scale_and_bias import dequantize_and_bias
from ...runtime.precision import can_read_values, get_compute_dtype
from .arguments import Normalization, Operands, Results, Saved, split_shape

MAX_RSTD = 2.0**50
MAX_MEAN_OFFSET = 2.0**20  # in standard deviations; a row with a larger mean may be constant


def reshape_to_rows(x: Tensor, n_axes: int, dtype: torch.dtype | None = None) -> Tensor:
    """Flatten the last `n_axes` of `x`, and upcast it to the compute dtype of `dtype` or `x`."""
    if n_axes > 1:
        rows, n_cols = split_shape(x.shape, n_axes)
        x = reshape_with_copied_gradient(x, (*rows, n_cols))
    return x.to(get_compute_dtype(dtype or x.dtype))


def _estimate_mean(rows: Tensor) -> Tensor:
    """Return approximate row means, detached. Subtracting them is exact and keeps derivatives."""
    first = rows.detach()[..., :1]
    # Relative to the first value, so it is exact for a constant row even if the sum overflows.
    return first + (rows.detach() - first).mean(-1, keepdim=True).nan_to_num(0, 0, 0)


def _is_rstd_in_range(rstd: Tensor) -> bool:
    """Return whether the squares that `rstd` was computed from did not overflow or underflow."""
    low, high = torch.aminmax(rstd.detach())
    return low.item() >= 1 / MAX_RSTD and high.item() <= MAX_RSTD


def _try_fast_normalize(rows: Tensor, weight: Any, bias: Any, norm: Normalization) -> Tensor | None:
    """Normalize `rows` with PyTorch's kernels. Return None if the statistics are out of range."""
    if not norm.subtract_mean:
        rstd = torch.rsqrt(rows.square().mean(-1, keepdim=True) + norm.eps)
        return _apply_affine(rows * rstd, weight, bias) if _is_rstd_in_range(rstd) else None
    arguments = rows.shape[-1:], weight, bias, norm.eps
    out, mean, rstd = torch.native_layer_norm(rows, *arguments)
    offsets = (mean * rstd).abs_()
    if not _is_rstd_in_range(rstd) or (max_offset := offsets.max().item()) > MAX_MEAN_OFFSET:
        return None
    if max_offset <= 1:
        return out
    # PyTorch loses precision in a row whose mean exceeds its standard deviation, so center it.
    return torch.layer_norm(rows - mean.masked_fill(offsets <= 1, 0), *arguments)


def _normalize_any_range(rows: Tensor, norm: Normalization) -> Tensor:
    """Normalize `rows` after scaling each to a magnitude near 1, which keeps squares in range."""
    # The largest output bounds each value's distance from the mean, so any value works as a shift.
    rows = rows - rows[..., :1].detach() if norm.subtract_mean else rows
    tiny = torch.finfo(rows.dtype).tiny
    absmax = rows.detach().abs().amax(-1, keepdim=True).nan_to_num(1, 1)
    factor = 1 / absmax.clamp(max(abs(norm.eps) ** 0.5, tiny), 1 / tiny)
    rows = rows * factor
    if norm.subtract_mean:
        rows = rows - rows.mean(-1, keepdim=True)
    return rows * torch.rsqrt(rows.square().mean(-1, keepdim=True) + factor * norm.eps * factor)


def _apply_affine(rows: Tensor, weight: Any, bias: Any) -> Tensor:
    rows = rows if weight is None else rows * weight
    return rows if bias is None else rows + bias


def normalize(rows: Tensor, weight: Any, bias: Any, norm: Normalization) -> Tensor:
    weight, bias = [
        t if t is None else reshape_with_copied_gradient(t, rows.shape[-1:]).to(rows.dtype)
        for t in (weight, bias)
    ]
    if norm.weight_offset:
        weight = weight + norm.weight_offset
    if rows.shape[-1] == 0:
        return _apply_affine(rows.clone(), weight, bias)
    # With a single column, PyTorch returns rounding error instead of a zero gradient.
    if can_read_values(rows) and rows.shape[-1] > 1:
        out = _try_fast_normalize(rows, weight, bias, norm)
        if out is not None:
            return out
    return _apply_affine(_normalize_any_range(rows, norm), weight, bias)


def compute_statistics(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean and the biased variance of each of `rows`."""
    if rows.numel() == 0:
        return rows.sum(-1), rows.square().sum(-1)
    mean_hi = _estimate_mean(rows)
    offsets = rows - mean_hi
    mean_lo = offsets.mean(-1, keepdim=True)
    return (mean_hi + mean_lo)[..., 0], (offsets - mean_lo).square().mean(-1)


def compute_saved_stats(summed: Tensor, norm: Normalization) -> Tensor:
    """Return the `stats` tensor that the forward kernel would save for the pre-norm sum."""
    rows = reshape_to_rows(summed, norm.n_axes)
    if not norm.subtract_mean:
        return torch.rsqrt(rows.square().mean(-1) + norm.eps)[None]
    mean, variance = compute_statistics(rows)
    return torch.stack([torch.rsqrt(variance + norm.eps), mean, torch.zeros_like(mean)])


def compute_pre_norm_sum(operands: Operands, norm: Normalization, dtype: torch.dtype) -> Tensor:
    """Return the rows of the pre-norm sum, before they are rounded to `dtype`."""
    x, _, _, residual, input_bias, dequant_scales, row_scales, seed = operands
    rows = reshape_to_rows(x, norm.n_axes, dtype)
    rows = dequantize_and_bias(rows, row_scales, dequant_scales, input_bias)
    rows = apply_dropout(rows, seed, norm.dropout_p)
    if residual is None:
        return rows.clone()
    return rows + reshape_with_copied_gradient(residual, rows.shape)


def round_straight_through(rows: Tensor, dtype: torch.dtype) -> Tensor:
    """Round the values of `rows` to `dtype` without rounding their gradient."""
    if is_compiling():  # Inductor does not round gradients, and would save the addends for this
        return rows.to(dtype).to(rows.dtype)
    return rows if rows.dtype == dtype else rows + (rows.to(dtype) - rows).detach()


def compute_gradients(grads: Results, saved: Saved, norm: Normalization, grad_specs: Any) -> Any:
    """Return the gradients that `grad_specs` requires, as `Operands`, from the `saved` tensors.

    The results are linear in each operand that was not saved, so zeros replace those.
    """
    shape, rows = saved.summed.shape, reshape_to_rows(saved.summed, norm.n_axes)
    placeholders = [s and gradients.make_zero_placeholder(rows, s.shape) for s in grad_specs]
    zeros: Any = Operands._make(placeholders)

    def recompute_results(rows: Tensor, weight: Any, bias: Any) -> list[Tensor]:
        out = reshape_with_copied_gradient(normalize(rows, weight, bias, norm), shape)
        return [out, reshape_with_copied_gradient(rows, shape), *compute_statistics(rows)]

    def recompute_sum(*tensors: Any) -> list[Tensor]:
        return [compute_pre_norm_sum(Operands(*tensors), norm, rows.dtype)]

    needs_grad = True, grad_specs.weight, grad_specs.bias
    sum_grad, weight_grad, bias_grad = gradients.differentiate_reference(
        recompute_results, (rows, saved.weight, zeros.bias), needs_grad, grads
    )
    x = gradients.get_first_tensor((saved.x, zeros.x, saved.summed))
    inputs = zeros._replace(
        x=x, dequant_scales=saved.dequant_scales, row_scales=saved.row_scales, seed=saved.seed
    )
    input_specs = grad_specs._replace(weight=None, bias=None)
    input_grads = gradients.differentiate_reference(recompute_sum, inputs, input_specs, [sum_grad])
    return Operands._make(input_grads)._replace(weight=weight_grad, bias=bias_grad)
