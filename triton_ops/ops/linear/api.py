"""`quantized_linear`."""

from typing import Any, overload

import torch
from torch import Tensor

from ...dispatch.dispatcher import Dispatcher
from ...epilogue.operator import QuantizingDispatcher, QuantizingOperator
from ...epilogue.quant_spec import Quant, Quantized, get_quant_attributes
from ...runtime.precision import get_autocast_dtype
from .operator import QuantizedLinearOperator

NO_UP_WEIGHT = (None,) * 4


def get_result_dtype(x: Any, dtype: torch.dtype | None) -> torch.dtype | None:
    """Return the autocast dtype where `nn.Linear` would use it for `x`, and otherwise `dtype`."""
    autocast_dtype = get_autocast_dtype(x) if isinstance(x, Tensor) else None
    return autocast_dtype if autocast_dtype and torch.float64 not in (dtype, x.dtype) else dtype


def call_linear(tensors: Any, attribute_values: Any, quant: Quant | None) -> Any:
    if quant is None:
        return LINEAR.call(tensors, attribute_values)[0]
    return QUANTIZED_LINEAR.call_quantized(tensors, attribute_values, quant)[0]


def _parse_input_quant(quant: Quant | None, weight: Any) -> tuple[Any, bool, int]:
    """Return `(input_scale, quantizes_input, input_group)` for the argument `input_quant`."""
    if quant is None:
        return None, False, 0
    get_quant_attributes(quant)  # raises a TypeError unless it is a Quant
    is_static = quant.scales is not None
    if (
        (quant.dtype, quant.bits, quant.rounding) != (getattr(weight, "dtype", None), 8, "even")
        or quant.per not in (("tensor",) if is_static else ("token", "group"))
    ):  # fmt: skip
        raise ValueError(
            "input_quant must have the weight's dtype and 8 bits rounded to even, with dynamic "
            f"scales per token or per group, or a static scale per tensor; got {quant}"
        )
    return quant.scales, True, quant.group_size or 0


# fmt: off
@overload
def quantized_linear(
    x: Tensor | Quantized, weight: Tensor, scales: Tensor, bias: Tensor | None = None, *,
    bits: int = 8, zero_points: Tensor | None = None, block: tuple[int, int] | None = None,
    input_quant: Quant | None = None, input_smooth: Tensor | None = None,
    act_method: str = "identity", smooth: Tensor | None = None,
    out_dtype: torch.dtype | None = None, quant: None = None,
) -> Tensor: ...
@overload
def quantized_linear(
    x: Tensor | Quantized, weight: Tensor, scales: Tensor, bias: Tensor | None = None, *,
    bits: int = 8, zero_points: Tensor | None = None, block: tuple[int, int] | None = None,
    input_quant: Quant | None = None, input_smooth: Tensor | None = None,
    act_method: str = "identity", smooth: Tensor | None = None,
    out_dtype: torch.dtype | None = None, quant: Quant,
) -> Quantized: ...
# fmt: on
def quantized_linear(
    x: Tensor | Quantized,
    weight: Tensor,
    scales: Tensor,
    bias: Tensor | None = None,
    *,
    bits: int = 8,
    zero_points: Tensor | None = None,
    block: tuple[int, int] | None = None,
    input_quant: Quant | None = None,
    input_smooth: Tensor | None = None,
    act_method: str = "identity",
    smooth: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    quant: Quant | None = None,
) -> Tensor | Quantized:
    """Compute `act((x * input_smooth) @ ((weight - zero_points) * scales).T + bias) * smooth`.

    The layer has K input features and N output features. The result's width W is N, or N / 2 for
    a gated activation.

    Args:
        x: `[..., K]`, float, or a `Quantized` in the weight's dtype with per-token, per-group or
            per-tensor scales. A float `x` gets a straight-through gradient.
        weight: `[N, K]` in int8 or float8_e4m3fn, or `[N, ceil(K * bits / 32)]` in int32 words,
            packed in the compressed-tensors format. A packed weight requires a float `x` and no
            `input_quant`.
        scales: float, `[N]`, `[N, n_groups]` or one element. With `block`, the shape is
            `[ceil(N / block[0]), ceil(K / block[1])]`.
        bias: float, `[N]`.
        bits: the bit width of a packed weight, 4 or 8.
        zero_points: int32, `[ceil(N * bits / 32), n_groups]`, packed along the output features.
            It requires a packed weight with scales for each output feature.
        block: the number of output and input features that share a scale, such as `(128, 128)`.
        input_quant: how to quantize a float `x`, which is otherwise not quantized. It must have the
            weight's dtype, 8 bits and `rounding="even"`, and either dynamic per-token or per-group
            scales or a static per-tensor scale.
        input_smooth: float, `[K]`. It requires a float `x`.
        act_method: any activation of `fused_bias_act`.
        smooth: float, `[W]`.
        out_dtype: the result's float dtype. The default is the autocast dtype, or else `x.dtype`,
            or float32 for a `Quantized`.
        quant: if given, the result is a `Quantized`, computed from the unrounded values. A backward
            pass through it raises.

    Returns:
        A new contiguous `[..., W]` tensor in `out_dtype`, or a `Quantized` with `quant`.

    Example:
        >>> weight, scales = torch.tensor([[1, 2], [3, -4]]).char(), torch.tensor([0.5, 2.0])
        >>> quantized_linear(torch.tensor([[2.0, 1.0]]), weight, scales).tolist()
        [[2.0, 4.0]]
    """
    x, x_scales = x if isinstance(x, Quantized) else (x, None)
    input_scale, *input_attributes = _parse_input_quant(input_quant, weight)
    if block is not None and not (isinstance(block, (tuple, list)) and len(block) == 2):
        raise TypeError(f"block must be two sizes, such as (128, 128), got {block!r}")
    scale_operands = (smooth, x_scales, input_scale, input_smooth)
    tensors = (x, weight, scales, zero_points, bias, *NO_UP_WEIGHT, *scale_operands)
    dtype = out_dtype or get_result_dtype(x, None)
    return call_linear(
        tensors, (act_method, dtype, bits, *(block or (0, 0)), *input_attributes), quant
    )


LINEAR = Dispatcher(QuantizedLinearOperator())
QUANTIZED_LINEAR = QuantizingDispatcher(QuantizingOperator(QuantizedLinearOperator()))
