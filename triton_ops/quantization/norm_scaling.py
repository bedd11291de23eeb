"""Divides the output of a norm by a factor for each feature, through the norm's parameters."""

from typing import Any

import torch
from torch import Tensor, nn


def is_norm_like(module: nn.Module) -> bool:
    weight = dict(module.named_parameters(recurse=False)).get("weight")
    return weight is not None and weight.ndim == 1 and next(module.children(), None) is None


def compute_relative_error(actual: Tensor, expected: Tensor) -> float:
    """Return the relative L2 error of `actual`, or inf if its non-finite values differ."""
    actual, expected = actual.float(), expected.float()
    is_equal = (actual == expected) | (actual.isnan() & expected.isnan())
    difference = (actual - expected).masked_fill(is_equal, 0).norm()
    error = difference / expected.nan_to_num(0, 0, 0).norm().clamp(min=torch.finfo().tiny)
    return error.nan_to_num(torch.inf).item()


def divide_parameters(norm: Any, factors: Tensor, weight_offset: int) -> dict[Tensor, Tensor]:
    """Return the new value of each parameter, if `norm` multiplies by `weight + weight_offset`."""
    factors = factors.to(norm.weight.device)
    values = {norm.weight: (norm.weight.float() + weight_offset) / factors - weight_offset}
    if isinstance(bias := getattr(norm, "bias", None), Tensor):
        values[bias] = bias / factors
    return {parameter: value.to(parameter.dtype) for parameter, value in values.items()}


def find_weight_offset(norm: Any, args: Any, kwargs: Any, output: Tensor) -> int | None:
    """Return the offset for which `divide_parameters` divides the last axis of `output`, if any."""
    tensors = [t for t in (norm.weight, getattr(norm, "bias", None)) if isinstance(t, Tensor)]
    if any(tensor.shape != output.shape[-1:] for tensor in tensors):
        return None
    factors = (torch.arange(output.shape[-1], device=output.device) % 3 - 1.0).exp2()
    tolerance = 2 * max(torch.finfo(tensor.dtype).eps for tensor in (output, norm.weight))
    originals = {tensor: tensor.data for tensor in tensors}
    for offset in (0, 1):
        try:
            for parameter, value in divide_parameters(norm, factors, offset).items():
                parameter.data = value
            actual = norm.forward(*args, **kwargs)
        finally:
            for parameter, value in originals.items():
                parameter.data = value
        if compute_relative_error(actual * factors, output) <= tolerance:
            return offset
    return None
