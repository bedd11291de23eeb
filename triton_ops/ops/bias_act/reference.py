"""The PyTorch reference of `fused_bias_act`, for the `torch` backend and higher derivatives."""

from torch import Tensor

from ...epilogue.rounding_reference import round_and_saturate
from ...reference.activations import ACTIVATIONS, GATED, get_base_name
from ...reference.scale_and_bias import dequantize_and_bias
from ...runtime.precision import as_scalar, get_compute_dtype
from .arguments import Attributes, Operands, get_static_range


def compute_unrounded(operands: Operands, attributes: Attributes) -> Tensor:
    """Return the result in the compute dtype, before it is downcast or quantized."""
    x, bias, dequant_scales, shift, smooth, row_scales, up = operands
    # Type promotion upcasts the other operands.
    values = x.to(get_compute_dtype(attributes.compute_dtype))
    values = dequantize_and_bias(values, row_scales, dequant_scales, bias)

    if attributes.act_method in GATED:
        values, up = values.chunk(2, dim=-1)
    values = ACTIVATIONS[get_base_name(attributes.act_method)](values)
    if up is not None:
        values = values * up

    if shift is not None:
        values = values + shift
    if smooth is not None:
        values = values * smooth
    return values[0] if values.ndim > x.ndim else values  # a 0-d x has 1-d operands


def compute_bias_act(operands: Operands, attributes: Attributes) -> Tensor:
    values = compute_unrounded(operands, attributes)
    if quant_range := get_static_range(attributes):
        multiplier = as_scalar(attributes.quant_scale) * quant_range.high
        return round_and_saturate(values * multiplier, quant_range)
    return values.to(attributes.compute_dtype)
