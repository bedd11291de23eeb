"""The arguments of `quantized_linear`, their validation, and the properties derived from them."""

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...checks import FLOATS, check_choice, check_int, check_operand, check_shape, check_tensor
from ...dispatch.schema import INFERRED, Tensors
from ...epilogue.quant_spec import QuantSpec
from ...reference.activations import ALL_NAMES, GATED, UNGATED_NAMES
from ...runtime.launch import cdiv

E4M3 = torch.float8_e4m3fn
PACKED = torch.int32
MAX_IN_FEATURES = 2**31 // (128 * 127)  # with more, an int32 sum of int8 products could overflow
MAX_GROUP_LAYERS = 3
WIDTH_MULTIPLE = 8  # on CUDA, `torch._int_mm` requires widths that are multiples of this


class Weight(NamedTuple):
    qdata: Any
    scales: Any
    zero_points: Any = None
    bias: Any = None


class Operands(NamedTuple):
    x: Tensor
    weight: Tensor
    scales: Tensor
    zero_points: Tensor | None = None
    bias: Tensor | None = None
    # A second layer, whose result multiplies the activated one.
    up_weight: Tensor | None = None
    up_scales: Tensor | None = None
    up_zero_points: Tensor | None = None
    up_bias: Tensor | None = None
    smooth: Tensor | None = None
    x_scales: Tensor | None = None  # if x is quantized already
    input_scale: Tensor | None = None  # a static scale for quantizing x
    input_smooth: Tensor | None = None


class GroupOperands(NamedTuple):
    """Two or three layers, each with the fields of `Weight`, and their common input."""

    x: Tensor
    x_scales: Tensor | None
    weight: Tensor
    scales: Tensor
    zero_points: Tensor | None
    bias: Tensor | None
    second_weight: Tensor
    second_scales: Tensor
    second_zero_points: Tensor | None
    second_bias: Tensor | None
    third_weight: Tensor | None
    third_scales: Tensor | None
    third_zero_points: Tensor | None
    third_bias: Tensor | None


class Attributes(NamedTuple):
    act_method: str = "identity"
    out_dtype: torch.dtype = INFERRED
    weight_bits: int = 8
    block_rows: int = 0  # if 0, the shape of the scales determines the quantization groups
    block_cols: int = 0
    quantizes_input: bool = False
    input_group: int = 0  # 0 for one group per token


def get_weights(operands: Operands) -> list[Weight]:
    """Return the layer's weight, followed by the up layer's if there is one."""
    weight = Weight(operands.weight, operands.scales, operands.zero_points, operands.bias)
    up = Weight(operands.up_weight, operands.up_scales, operands.up_zero_points, operands.up_bias)
    return [weight] if up.qdata is None else [weight, up]


def split_layers(operands: Tensors) -> list[Operands]:
    """Return the operands of `quantized_linear` for each layer in the `GroupOperands`."""
    x, x_scales, *tensors = operands
    layers = itertools.batched(tensors, len(Weight._fields))
    return [
        Operands(x, weight, scales, zero_points, bias, x_scales=x_scales)
        for weight, scales, zero_points, bias in layers
        if weight is not None
    ]


def get_result_width(operands: Operands, attributes: Attributes) -> int:
    return operands.weight.shape[0] // (2 if attributes.act_method in GATED else 1)


def is_linear(operands: Operands, attributes: Attributes) -> bool:
    """Return whether the call is only a matmul and a bias."""
    has_extra_operands = operands.smooth is not None or operands.up_weight is not None
    return attributes.act_method == "identity" and not has_extra_operands


def get_intermediate_dtype(attributes: Attributes) -> torch.dtype:
    """Return the dtype between two launches. float16 could overflow where the result does not."""
    return torch.float32 if attributes.out_dtype == torch.float16 else attributes.out_dtype


def get_scale_block(weight: Weight, n_in: int, attributes: Attributes) -> tuple[int, int]:
    """Return the numbers of output features and of input features that share a scale."""
    n_out = weight.qdata.shape[0]
    if attributes.block_rows:
        return attributes.block_rows, attributes.block_cols
    if weight.scales.numel() == 1:
        return n_out, n_in
    return 1, n_in * n_out // weight.scales.numel()


def get_input_quant_spec(operands: Operands, attributes: Attributes) -> QuantSpec | None:
    """Return how the call quantizes its input, or None if it does not."""
    if not attributes.quantizes_input or operands.x_scales is not None:
        return None
    if attributes.input_group:
        return QuantSpec(operands.weight.dtype, "group", group_size=attributes.input_group)
    return QuantSpec(operands.weight.dtype, "token" if operands.input_scale is None else "tensor")


def check_arguments(operands: Operands, attributes: Attributes) -> Attributes:
    act_method, out_dtype, bits, block_rows, block_cols, quantizes_input, input_group = attributes
    x, weight = operands.x, operands.weight
    check_tensor("weight", weight, (torch.int8, E4M3, PACKED))
    is_quantized = operands.x_scales is not None
    if weight.dtype == PACKED and (is_quantized or quantizes_input):
        conflict = "a quantized x" if is_quantized else "quantizes_input=True"
        raise TypeError(f"a packed weight takes a float input without quantization, got {conflict}")
    check_tensor("x", x, (weight.dtype,) if is_quantized else FLOATS, weight.device)
    if x.ndim == 0 or weight.ndim != 2 or x.shape[-1] == 0 or weight.shape[0] == 0:
        raise ValueError(
            "x must be [..., in_features] and weight [out_features, in_features], with both "
            f"feature counts positive, got {list(x.shape)} and {list(weight.shape)}"
        )
    check_choice("bits", bits, (4, 8) if weight.dtype == PACKED else (8,))
    act_methods = ALL_NAMES if operands.up_weight is None else UNGATED_NAMES
    check_choice("act_method", act_method, act_methods)
    if act_method in GATED and (n_out := weight.shape[0]) % 2:
        raise ValueError(f"act_method {act_method!r} requires even out_features, got {n_out}")
    check_choice("out_dtype", out_dtype, (None, *FLOATS))
    block = block_rows, block_cols
    if block != (0, 0) and min([check_int("each size in block", size) for size in block]) < 1:
        raise ValueError(f"block must be two positive sizes, got {block}")
    input_group = check_int("input_group", input_group)
    attributes = Attributes(
        act_method, out_dtype or (torch.float32 if is_quantized else x.dtype), int(bits),
        int(block_rows), int(block_cols), bool(quantizes_input), input_group,
    )  # fmt: skip

    gate, *ups = get_weights(operands)
    _check_weight(gate, x, attributes)
    for up in ups:
        for name, actual, expected in zip(Weight._fields, up, gate, strict=True):
            if (actual is None) != (expected is None):
                raise ValueError(f"both layers or neither must have {name}, got it for only one")
            if expected is not None:
                check_operand(f"up's {name}", actual, x, (expected.dtype,), tuple(expected.shape))
    _check_input(operands, attributes)
    check_operand("smooth", operands.smooth, x, FLOATS, (get_result_width(operands, attributes),))
    return attributes


def _check_weight(weight: Weight, x: Tensor, attributes: Attributes) -> None:
    (qdata, scales, zero_points, bias), n_in = weight, x.shape[-1]
    n_out, per_word = qdata.shape[0], 32 // attributes.weight_bits
    if qdata.dtype != PACKED:
        check_shape("x", x, (*x.shape[:-1], qdata.shape[1]))
    check_shape("weight", qdata, (n_out, cdiv(n_in, per_word) if qdata.dtype == PACKED else n_in))
    check_tensor("scales", scales, FLOATS, x.device)
    n_groups = scales.shape[1] if scales.ndim == 2 else 1
    if attributes.block_rows:
        shape = cdiv(n_out, attributes.block_rows), cdiv(n_in, attributes.block_cols)
        check_shape("scales", scales, shape)
    elif n_groups == 0 or n_in % n_groups:
        raise ValueError(f"the scales' {n_groups} groups must divide in_features, got {n_in}")
    else:
        check_shape("scales", scales, (n_out,), (n_out, n_groups), allow_scalar=True)
    if zero_points is not None and (
        qdata.dtype != PACKED or attributes.block_rows or scales.numel() != n_out * n_groups
    ):
        raise ValueError(
            "zero_points require a packed weight with scales per output feature and no block, "
            f"got a {qdata.dtype} weight and scales of shape {list(scales.shape)}"
        )
    check_operand("zero_points", zero_points, x, (PACKED,), (cdiv(n_out, per_word), n_groups))
    check_operand("bias", bias, x, FLOATS, (n_out,))


def _check_input(operands: Operands, attributes: Attributes) -> None:
    x, x_scales, n_in = operands.x, operands.x_scales, operands.x.shape[-1]
    n_groups, group_size, quantizes_input = 1, attributes.input_group, attributes.quantizes_input
    if x_scales is not None:
        check_tensor("x.scales", x_scales, FLOATS, x.device)
        n_groups = x_scales.shape[-1] if x_scales.ndim == x.ndim else 1
        check_shape("x.scales", x_scales, (*x.shape[:-1], n_groups), allow_scalar=True)
        if operands.input_smooth is not None:
            raise ValueError(f"input_smooth requires a float x, got a quantized {x.dtype} one")
    if n_groups == 0 or n_in % n_groups or group_size < 0 or n_in % (group_size or 1):
        actual = f"{n_groups} groups in x.scales and input_group={group_size}"
        raise ValueError(f"the input's groups must divide in_features={n_in}, got {actual}")
    if operands.input_scale is not None and (group_size or not quantizes_input):
        actual = f"quantizes_input={quantizes_input}, input_group={group_size}"
        raise ValueError(f"input_scale requires per-tensor input quantization, got {actual}")
    check_operand("input_scale", operands.input_scale, x, (torch.float32,), (), allow_scalar=True)
    check_operand("input_smooth", operands.input_smooth, x, FLOATS, (n_in,))
    is_integer = x.dtype == torch.int8 or (quantizes_input and operands.weight.dtype != E4M3)
    if is_integer and n_in > MAX_IN_FEATURES:
        raise ValueError(f"in_features must be at most {MAX_IN_FEATURES} for int8 x, got {n_in}")
