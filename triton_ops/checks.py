"""Argument validation. Each error names the argument, the requirement and the actual value."""

import numbers
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def _format_choices(choices: Collection[Any]) -> str:
    return " or ".join(repr(choice) for choice in choices)


def check_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    # Reject a tensor without comparing it, which would synchronize with the GPU.
    if isinstance(value, Tensor) or value not in tuple(choices):
        raise ValueError(f"{name} must be {_format_choices(choices)}, got {value!r}")


def check_number(name: str, value: Any) -> float:
    if not isinstance(value, (int, float, numbers.Real)):
        raise TypeError(f"{name} must be a real Python number, got {type(value).__name__}")
    return float(value)


def check_int(name: str, value: Any) -> int:
    if not isinstance(value, (int, numbers.Integral)):
        raise TypeError(f"{name} must be an int, got {type(value).__name__}")
    return int(value)


def check_axis(name: str, value: Any, x: Tensor) -> int:
    """Check that `value` is an axis of `x`, and return it as a non-negative index."""
    rank = x.ndim
    if not -rank <= check_int(name, value) < rank:
        raise ValueError(f"{name} must be an axis of x, from {-rank} to {rank - 1}, got {value}")
    return int(value) % rank


def check_tensor(
    name: str, value: Any, dtypes: Collection[torch.dtype], device: torch.device | None = None
) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(value).__name__}")
    if value.is_nested or value.layout != torch.strided:
        layout = "nested" if value.is_nested else value.layout
        raise TypeError(f"{name} must be a dense tensor, got a {layout} tensor")
    if value.dtype not in dtypes:
        raise TypeError(f"{name} must have dtype {_format_choices(dtypes)}, got {value.dtype}")
    if device is not None and value.device != device:
        raise ValueError(f"{name} must be on the input's device, {device}, got {value.device}")


def check_shape(
    name: str, value: Tensor, *shapes: tuple[int, ...], allow_scalar: bool = False
) -> None:
    # Compare ranks first, because comparing symbolic sizes adds a guard to a compiled graph.
    if any(value.ndim == len(shape) and value.shape == shape for shape in shapes):
        return
    if allow_scalar and value.numel() == 1:
        return
    expected = " or ".join(dict.fromkeys(str(list(shape)) for shape in shapes))
    if allow_scalar:
        expected += ", or hold one value"
    raise ValueError(f"{name} must have shape {expected}, got {list(value.shape)}")


def check_operand(
    name: str,
    value: Any,
    x: Tensor,
    dtypes: Collection[torch.dtype],
    *shapes: tuple[int, ...],
    allow_scalar: bool = False,
) -> None:
    """Check the dtype and shape of an optional tensor `value`, and that it is on `x`'s device."""
    if value is not None:
        check_tensor(name, value, dtypes, x.device)
        check_shape(name, value, *shapes, allow_scalar=allow_scalar)


def get_parameter_dtypes(*dtypes: torch.dtype) -> list[torch.dtype]:
    """Return the valid dtypes of a bias, weight or scale for inputs of `dtypes`."""
    return [dtype for dtype in FLOATS if dtype in dtypes or dtype == torch.float32]
