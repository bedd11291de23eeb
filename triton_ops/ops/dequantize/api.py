"""`dequantize` and Paddle's two dequantization operators."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...dispatch.dispatcher import Dispatcher
from .operator import (
    DequantizeOperator,
    FakeChannelWiseDequantizeMaxAbsOperator,
    FakeDequantizeMaxAbsOperator,
    reject_ambiguous_groups,
)


def dequantize(values: Tensor, scales: Tensor, out_dtype: torch.dtype = torch.float32) -> Tensor:
    """Compute `values * scales`, which converts the fields of any `Quantized` back to float.

    Args:
        values: a float, integer or fp8 tensor of any shape.
        scales: a float tensor that broadcasts to `values`. If both have the same rank, its last
            size may instead divide that of `values`. Each scale then applies to one group of
            consecutive columns.
        out_dtype: the result's float dtype.

    Returns:
        A new contiguous tensor with the shape of `values`. Gradients flow to `scales`, and to
        `values` if they are float.

    Example:
        >>> dequantize(torch.tensor([1, 2, 3, 4]).char(), torch.tensor([10.0, 0.5])).tolist()
        [10.0, 20.0, 1.5, 2.0]
    """
    reject_ambiguous_groups(values, scales)
    return DEQUANTIZE.call((values, scales), (out_dtype,))[0]


def fake_dequantize_max_abs(
    x: Tensor, scale: Tensor, max_range: float, *, out_dtype: torch.dtype | None = None
) -> Tensor:
    """Compute `x * scale / max_range`.

    Args:
        x: a float, integer or fp8 tensor of any shape.
        scale: a float tensor of one element, the absmax of the original data.
        max_range: the quantized value that represents `scale`, such as 127.
        out_dtype: the result's float dtype. The default is `x.dtype` if that is a float of 16 bits
            or more, and otherwise the dtype of `scale`.

    Returns:
        A new tensor with the shape and memory format of `x`. Gradients flow to `scale`, and to `x`
        if it is float.

    Example:
        >>> qdata = torch.tensor([-8, 4], dtype=torch.int8)
        >>> fake_dequantize_max_abs(qdata, torch.tensor([3.0]), 8).tolist()
        [-3.0, 1.5]
    """
    return MAX_ABS.call((x, scale), (out_dtype, max_range))[0]


def fake_channel_wise_dequantize_max_abs(
    x: Tensor,
    scales: Tensor | Sequence[Tensor],
    quant_bits: Sequence[int] | int = (8,),
    quant_axis: int = 0,
    x_num_col_dims: int = 1,
    *,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Dequantize `x` with one scale for each channel c.

    With `qmax[i] = 2 ** (quant_bits[i] - 1) - 1`, one scale tensor gives
    `x * scales[0][c] / qmax[0]`, and two give `x * scales[0][c] * scales[1] / (qmax[0] * qmax[1])`.

    Args:
        x: a float, integer or fp8 tensor with C channels.
        scales: a float tensor `[C]`, or a sequence of that tensor and, optionally, a float tensor
            of one element.
        quant_bits: the bit width for each scale tensor, from 2 to 64.
        quant_axis: the channel axis when there is one scale tensor.
        x_num_col_dims: the channel axis when there are two.
        out_dtype: the result's float dtype. The default is `x.dtype` if that is a float of 16 bits
            or more, and otherwise the dtype of `scales[0]`.

    Returns:
        A new tensor with the shape and memory format of `x`. Gradients flow to `scales`, and to `x`
        if it is float.

    Example:
        >>> qdata = torch.tensor([[1, -1], [1, 0]], dtype=torch.int8)
        >>> fake_channel_wise_dequantize_max_abs(qdata, torch.tensor([2.0, 5.0]), [2]).tolist()
        [[2.0, -2.0], [5.0, 0.0]]
    """
    tensors = scales if isinstance(scales, (tuple, list)) else (scales,)
    if not 1 <= len(tensors) <= 2:
        raise ValueError(f"scales must be a tensor or a sequence of one or two, got {len(tensors)}")
    channel_scales, second_scale = tensors if len(tensors) == 2 else (*tensors, None)
    bits = tuple(quant_bits) if isinstance(quant_bits, list) else quant_bits
    axis = quant_axis if second_scale is None else x_num_col_dims
    return CHANNEL_WISE.call((x, channel_scales, second_scale), (out_dtype, bits, axis))[0]


DEQUANTIZE, MAX_ABS = Dispatcher(DequantizeOperator()), Dispatcher(FakeDequantizeMaxAbsOperator())
CHANNEL_WISE = Dispatcher(FakeChannelWiseDequantizeMaxAbsOperator())
