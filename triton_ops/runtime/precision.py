"""Compute dtypes, autocast, and helpers for references that depend on values."""

import torch
from torch.compiler import is_dynamo_compiling

from ..internals import is_traced, is_transformed
from .plans import is_dense_tensor


def get_compute_dtype(*dtypes: torch.dtype) -> torch.dtype:
    return torch.float64 if torch.float64 in dtypes else torch.float32


def can_read_values(x: torch.Tensor) -> bool:
    """Return whether a reference may branch on `x`'s values: no GPU sync, and no tracing."""
    return (
        x.is_cpu and not (is_traced() or is_transformed()) and is_dense_tensor(x) and x.numel() > 0
    )


def as_scalar(value: float, device: torch.device | str = "cpu") -> torch.Tensor:
    """Return `value` as a 0-d float64 tensor, to avoid specializing a compiled graph on it."""
    if is_dynamo_compiling():
        return torch.ones((), dtype=torch.float64, device=device) * value
    return torch.full((), value, dtype=torch.float64, device=device)


def get_autocast_dtype(x: torch.Tensor) -> torch.dtype | None:
    """Return the autocast dtype of `x`'s device, or None if autocast is disabled there."""
    device_type = "cuda" if x.is_cuda else "cpu" if x.is_cpu else x.device.type  # `type` is slow
    is_enabled = device_type != "meta" and torch.is_autocast_enabled(device_type)
    return torch.get_autocast_dtype(device_type) if is_enabled else None
