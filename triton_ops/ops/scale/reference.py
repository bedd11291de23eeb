"""The PyTorch reference implementation of `scale` and `div_scale`."""

from typing import Any

import torch
from torch import Tensor

from ...runtime.precision import as_scalar, get_compute_dtype


def _apply_scale(x: Tensor, scale: Tensor, bias: Any, mode: str) -> Tensor:
    if mode == "x/s":
        return x / scale
    return x * scale + bias if mode == "s*x+b" else (x + bias) * scale


def compute_forward(tensors: Any, scalar: Any, bias: Any, mode: str, is_complex: bool) -> Tensor:
    """Evaluate `mode`. `tensors` are x and the scale's two components, which override `scalar`."""
    x, real, imag = tensors
    if x.is_floating_point():
        dtype = get_compute_dtype(x.dtype)
        scalar_real = scalar.real if is_complex else scalar
        # Use a tensor: on a GPU, PyTorch divides by a Python scalar through its reciprocal.
        scale = as_scalar(scalar_real, x.device) if real is None else real.reshape(())
        if not is_complex:
            return _apply_scale(x.to(dtype), scale.to(dtype), bias, mode).to(x.dtype)
        imag = as_scalar(scalar.imag, x.device) if imag is None else imag.reshape(())
        scale = torch.complex(scale.to(dtype), imag.to(dtype))
        out = _apply_scale(torch.complex(x[..., 0], x[..., 1]), scale, bias, mode)
        return torch.stack([out.real, out.imag], -1)

    scale = x.new_full((), scalar) if real is None else real.reshape(())
    if x.dtype == torch.bool:
        return x.clone() if mode == "x/s" else _apply_scale(x, scale.bool(), bool(bias), mode)
    scale = scale.long().to(x.dtype)
    if mode != "x/s":
        return _apply_scale(x, scale, bias, mode)
    # Division by 0, or of the minimum integer by -1, would crash the process.
    is_unit_or_zero = (scale.long() >= -1) & (scale.long() <= 1)
    quotient = x.div(torch.where(is_unit_or_zero, 1, scale), rounding_mode="trunc")
    return torch.where(is_unit_or_zero, x * scale, quotient)
