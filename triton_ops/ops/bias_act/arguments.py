"""The arguments of `fused_bias_act`, their validation, and the properties derived from them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...checks import (
    FLOATS,
    check_choice,
    check_number,
    check_operand,
    check_tensor,
    get_parameter_dtypes,
)
from ...epilogue.rounding_reference import QuantRange
from ...reference.activations import ALL_NAMES, GATED
from ...reference.scale_and_bias import check_scales
from ...runtime.layouts import get_width

COMPUTE_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
DEFAULT_DTYPE: Any = "default"
E4M3_MAX = 448.0
FLOAT32_MAX = torch.finfo(torch.float32).max


class Operands(NamedTuple):
    x: Tensor
    bias: Tensor | None = None
    dequant_scales: Tensor | None = None
    shift: Tensor | None = None
    smooth: Tensor | None = None
    row_scales: Tensor | None = None
    up: Tensor | None = None  # for `gated_act`; a gated `act_method` uses the second half of `x`


class Attributes(NamedTuple):
    act_method: str = "gelu"
    compute_dtype: torch.dtype = DEFAULT_DTYPE
    quant_scale: float = -1.0
    quant_round_type: int = 0
    quant_max_bound: float = 0.0
    quant_min_bound: float = 0.0


class GatedAttributes(NamedTuple):
    act_method: str = "silu"


def compute_result_shape(x: Tensor, attributes: Attributes) -> tuple[int, ...]:
    if attributes.act_method in GATED:
        return (*x.shape[:-1], x.shape[-1] // 2)
    return tuple(x.shape)


def get_result_dtype(attributes: Attributes) -> torch.dtype:
    if attributes.quant_scale <= 0:
        return attributes.compute_dtype
    return torch.float8_e4m3fn if attributes.quant_max_bound == E4M3_MAX else torch.int8


def get_static_range(attributes: Attributes) -> QuantRange | None:
    """Return the range for quantization by `quant_scale`, or None if that is disabled."""
    if attributes.quant_scale <= 0:
        return None
    low, high = attributes.quant_min_bound, attributes.quant_max_bound
    # As in Paddle, fp8 ignores `quant_round_type`.
    ties_away = attributes.quant_round_type == 1 and high != E4M3_MAX
    return QuantRange(get_result_dtype(attributes), low, high, ties_away)


def check_arguments(operands: Operands, attributes: Attributes) -> Attributes:
    act_method, compute_dtype, *quant_attributes = attributes
    x = operands.x
    check_tensor("x", x, (*FLOATS, torch.int32))
    check_choice("act_method", act_method, ALL_NAMES)
    dtype = _check_compute_dtype(compute_dtype, x.dtype)

    in_width, is_gated = get_width(x), act_method in GATED
    out_width = in_width // 2 if is_gated else in_width
    if is_gated and in_width % 2:
        raise ValueError(
            f"act_method {act_method!r} requires x to have an even last dimension, "
            f"got shape {list(x.shape)}"
        )

    dtypes = get_parameter_dtypes(dtype)
    check_scales(operands.dequant_scales, operands.row_scales, x, x.shape[:-1], in_width, dtypes)
    check_operand("bias", operands.bias, x, dtypes, (in_width,))
    check_operand("shift", operands.shift, x, dtypes, (out_width,))
    check_operand("smooth", operands.smooth, x, dtypes, (out_width,))
    return Attributes(act_method, dtype, *_check_quant(*quant_attributes))


def _check_compute_dtype(compute_dtype: Any, x_dtype: torch.dtype) -> torch.dtype:
    check_choice("compute_dtype", compute_dtype, ("default", *COMPUTE_DTYPES, *FLOATS))
    if compute_dtype == "default":
        if x_dtype == torch.int32:
            raise ValueError(
                "compute_dtype must be 'fp32', 'fp16', 'bf16' or a float dtype when x is int32, "
                "got 'default'"
            )
        return x_dtype
    dtype = COMPUTE_DTYPES.get(compute_dtype, compute_dtype)
    if x_dtype not in (torch.int32, dtype):
        raise ValueError(
            f"compute_dtype must be 'default' or x's dtype, {x_dtype}, got {compute_dtype!r}"
        )
    return dtype


def _check_quant(
    scale: Any, round_type: Any, high: Any, low: Any
) -> tuple[float, int, float, float]:
    scale = check_number("quant_scale", scale)
    check_choice("quant_round_type", round_type, (0, 1))
    high = check_number("quant_max_bound", high)
    low = check_number("quant_min_bound", low)
    if scale <= 0:
        return -1.0, 0, 0.0, 0.0

    if high == E4M3_MAX:
        is_valid = -E4M3_MAX <= low < high
    else:
        is_valid = -128 <= low < high and 0 < high <= 127 and low == int(low) and high == int(high)
    if not is_valid:
        raise ValueError(
            "quant_max_bound must be 448 (fp8) or an integer from 1 to 127 (int8), and "
            "quant_min_bound must be smaller: at least -448 (fp8) or an integer from -128 (int8); "
            f"got quant_max_bound={high} and quant_min_bound={low}"
        )
    if not high * scale <= FLOAT32_MAX:
        raise ValueError(f"quant_scale * quant_max_bound must fit a float32, got {scale} * {high}")
    return scale, int(round_type), high, low
