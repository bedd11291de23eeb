"""`fused_bias_act` and `gated_act`."""

from typing import overload

import torch
from torch import Tensor

from ...dispatch.dispatcher import Dispatcher
from ...epilogue.operator import QuantizingDispatcher, QuantizingOperator
from ...epilogue.quant_spec import Quant, Quantized
from .operator import FusedBiasActOperator, GatedActOperator


# fmt: off
@overload
def fused_bias_act(
    x: Tensor, bias: Tensor | None = None, dequant_scales: Tensor | None = None,
    shift: Tensor | None = None, smooth: Tensor | None = None, act_method: str = "gelu",
    compute_dtype: str | torch.dtype = "default", quant_scale: float = -1,
    quant_round_type: int = 0, quant_max_bound: float = 0, quant_min_bound: float = 0, *,
    row_scales: Tensor | None = None, quant: None = None,
) -> Tensor: ...
@overload
def fused_bias_act(
    x: Tensor, bias: Tensor | None = None, dequant_scales: Tensor | None = None,
    shift: Tensor | None = None, smooth: Tensor | None = None, act_method: str = "gelu",
    compute_dtype: str | torch.dtype = "default", quant_scale: float = -1,
    quant_round_type: int = 0, quant_max_bound: float = 0, quant_min_bound: float = 0, *,
    row_scales: Tensor | None = None, quant: Quant,
) -> Quantized: ...
# fmt: on
def fused_bias_act(
    x: Tensor,
    bias: Tensor | None = None,
    dequant_scales: Tensor | None = None,
    shift: Tensor | None = None,
    smooth: Tensor | None = None,
    act_method: str = "gelu",
    compute_dtype: str | torch.dtype = "default",
    quant_scale: float = -1,
    quant_round_type: int = 0,
    quant_max_bound: float = 0,
    quant_min_bound: float = 0,
    *,
    row_scales: Tensor | None = None,
    quant: Quant | None = None,
) -> Tensor | Quantized:
    """Compute `(act(x * row_scales * dequant_scales + bias) + shift) * smooth`.

    Every tensor except `x` is optional, and has `compute_dtype` or float32. The result's width W
    is C, or C / 2 for a gated activation.

    Args:
        x: `[..., C]`, float, or the int32 result of an int8 matmul.
        bias: `[C]`.
        dequant_scales: `[C]`, `[1, C]`, `[C, 1]` or one element.
        shift: `[W]`.
        smooth: `[W]`.
        act_method: "gelu" (also "gelu_erf"), "gelu_tanh", "quick_gelu", "relu", "relu2",
            "silu", "sigmoid", "tanh" or "identity". The gated activations "geglu", "geglu_tanh",
            "swiglu" and "reglu" activate the first half of each row and multiply it by the second.
        compute_dtype: the dtype of an unquantized result: "fp32", "fp16", "bf16" or a
            `torch.dtype`. An int32 `x` requires it. For a float `x` it must be `x.dtype`.
        quant_scale: `1 / absmax`. If it is positive, the result is multiplied by
            `quant_max_bound * quant_scale`, clamped to the bounds and rounded. A backward pass
            through that result raises.
        quant_round_type: 0 rounds int8 ties to even, and 1 rounds them away from zero.
        quant_max_bound: 448 selects float8_e4m3fn. 1 to 127 selects int8, in which NaN becomes 0.
        quant_min_bound: the lower bound, usually `-quant_max_bound`.
        row_scales: `[...]`, `[..., 1]` or one element.
        quant: how to quantize the result. It excludes the four `quant_*` arguments.

    Returns:
        A new contiguous `[..., W]` tensor in `compute_dtype`, or in int8 or float8_e4m3fn if
        `quant_scale` is positive. With `quant`, a `Quantized` whose values have that shape.

    Example:
        >>> x, bias = torch.tensor([[-2.0, 0.0, 3.0]]), torch.ones(3)
        >>> fused_bias_act(x, bias, act_method="relu").tolist()
        [[0.0, 1.0, 4.0]]
        >>> int8 = dict(quant_scale=1 / 4, quant_max_bound=127, quant_min_bound=-127)
        >>> fused_bias_act(x, bias, act_method="relu", **int8).tolist()
        [[0, 32, 127]]
    """
    tensors = (x, bias, dequant_scales, shift, smooth, row_scales)
    paddle_quant = (quant_scale, quant_round_type, quant_max_bound, quant_min_bound)
    attribute_values = (act_method, compute_dtype, *paddle_quant)
    if quant is None:
        return BIAS_ACT.call(tensors, attribute_values)[0]
    if paddle_quant != (-1, 0, 0, 0):
        raise ValueError(
            "pass either quant or the four numbers quant_scale, quant_round_type, quant_max_bound "
            f"and quant_min_bound, got quant and {paddle_quant}"
        )
    return QUANTIZED_BIAS_ACT.call_quantized(tensors, attribute_values, quant)[0]


# fmt: off
@overload
def gated_act(
    gate: Tensor, up: Tensor, act_method: str = "silu", *, quant: None = None,
) -> Tensor: ...
@overload
def gated_act(
    gate: Tensor, up: Tensor, act_method: str = "silu", *, quant: Quant,
) -> Quantized: ...
# fmt: on
def gated_act(
    gate: Tensor, up: Tensor, act_method: str = "silu", *, quant: Quant | None = None
) -> Tensor | Quantized:
    """Compute `act(gate) * up`.

    Args:
        gate: a float tensor of any shape.
        up: a tensor with the shape and dtype of `gate`.
        act_method: any ungated activation of `fused_bias_act`.
        quant: if given, the result is a `Quantized`, computed from the unrounded values. A backward
            pass through it raises.

    Returns:
        A new contiguous tensor with the shape and dtype of `gate`, or a `Quantized` with `quant`.

    Example:
        >>> gated_act(torch.tensor([-1.0, 2.0]), torch.tensor([5.0, 3.0]), "relu").tolist()
        [0.0, 6.0]
    """
    if quant is None:
        return GATED_ACT.call((gate, up), (act_method,))[0]
    return QUANTIZED_GATED_ACT.call_quantized((gate, up), (act_method,), quant)[0]


BIAS_ACT, GATED_ACT = Dispatcher(FusedBiasActOperator()), Dispatcher(GatedActOperator())
QUANTIZED_BIAS_ACT = QuantizingDispatcher(QuantizingOperator(FusedBiasActOperator()))
QUANTIZED_GATED_ACT = QuantizingDispatcher(QuantizingOperator(GatedActOperator()))
