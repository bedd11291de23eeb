"""`scale` and `div_scale`."""

from typing import Any

import torch
from torch import Tensor

from ...checks import INTEGERS
from ...dispatch.dispatcher import Dispatcher
from ...dispatch.sharding import is_distributed
from ...internals import is_traced, is_transformed
from ...runtime.layouts import find_dense_axis
from .operator import ScaleOperator


def scale(
    x: Tensor, scale: complex | Tensor = 1.0, bias: complex = 0.0, bias_after_scale: bool = True
) -> Tensor:
    """Compute `scale * x + bias`, or `scale * (x + bias)`, in the dtype of `x`.

    **For an integer `x`, the scalars are first cast to its dtype**, as in Paddle. PyTorch would
    promote to float instead. They truncate toward zero (0.5 becomes 0) and wrap around (300 becomes
    44 in int8), and so does the result. For bool, `*` is "and" and `+` is "or". For a real `x`, a
    scalar's imaginary part is dropped.

    Args:
        x: a bool, integer, float, complex64 or complex128 tensor of any shape.
        scale: a number, or a tensor of one element on the device of `x`. A tensor is read without
            a host synchronization, and gets a gradient if it requires one.
        bias: a number.
        bias_after_scale: True selects `scale * x + bias`, and False `scale * (x + bias)`.

    Returns:
        A new tensor with the shape, dtype and memory format of `x`.

    Example:
        >>> scale(torch.tensor([1.0, 2.0]), 2.5, 1).tolist()
        [3.5, 6.0]
        >>> scale(torch.tensor([1, 100], dtype=torch.int8), 2.5).tolist()
        [2, -56]
    """
    return _call_scale(x, scale, bias, "s*x+b" if bias_after_scale else "s*(x+b)")


def div_scale(x: Tensor, scale: complex | Tensor = 1.0) -> Tensor:
    """Compute `x / scale` in the dtype of `x`. **An integer quotient truncates toward zero.**

    Args:
        x: a bool, integer, float, complex64 or complex128 tensor of any shape. The values of a
            bool `x` are unchanged, as in Paddle.
        scale: a number, or a tensor of one element on the device of `x`. It is cast as in the
            function `scale`.

    Returns:
        A new tensor with the shape, dtype and memory format of `x`.

    Raises:
        ValueError: if `x` is an integer tensor and `scale` is 0 in its dtype. A GPU or traced
            `scale` is not checked, which avoids a synchronization, and gives a quotient of 0.

    Example:
        >>> div_scale(torch.tensor([-7, 7]), 2).tolist()
        [-3, 3]
    """
    if isinstance(scale, Tensor) and getattr(x, "dtype", None) in INTEGERS:
        is_readable = scale.is_cpu and not is_traced() and not is_transformed()
        if is_readable and scale.numel() == 1 and scale.real.long().to(x.dtype) == 0:
            raise ValueError(f"integer division by zero: scale {scale.item()} is 0 as a {x.dtype}")
    return _call_scale(x, scale, 0.0, "x/s")


def _call_scale(x: Tensor, scale: Any, bias: Any, mode: str) -> Tensor:
    is_complex = isinstance(x, Tensor) and x.is_complex()
    real, imag, scalar = None, None, scale
    if isinstance(scale, Tensor):
        real, scalar = scale, 1
        if real.is_complex():
            real, imag = real.real, real.imag if is_complex else None
    if not is_complex:
        return SCALE.call((x, real, imag), (scalar, bias, mode, False))[0]
    # `view_as_real` adds an innermost axis for (real, imag), which hides the memory format of `x`.
    if not is_distributed(x) and (dense_axis := find_dense_axis(x)) is not None:
        return _call_scale(x.movedim(dense_axis, -1), scale, bias, mode).movedim(-1, dense_axis)
    real_view = torch.view_as_real(x.resolve_conj())
    return torch.view_as_complex(SCALE.call((real_view, real, imag), (scalar, bias, mode, True))[0])


SCALE = Dispatcher(ScaleOperator())
