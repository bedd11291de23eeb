"""The arguments of the norms and their validation."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...checks import (
    FLOATS,
    check_axis,
    check_choice,
    check_number,
    check_operand,
    check_tensor,
    get_parameter_dtypes,
)
from ...dispatch.schema import INFERRED, Shape
from ...reference.scale_and_bias import check_scales
from ...runtime.precision import get_compute_dtype


class Operands(NamedTuple):
    x: Tensor
    weight: Tensor | None = None
    bias: Tensor | None = None
    residual: Tensor | None = None
    input_bias: Tensor | None = None
    dequant_scales: Tensor | None = None
    row_scales: Tensor | None = None
    seed: Tensor | None = None  # for dropout


class Saved(NamedTuple):
    summed: Tensor  # the pre-norm sum, which is the input if nothing was added to it
    stats: Tensor | None  # None if the reference ran the forward pass
    weight: Tensor | None
    x: Tensor | None = None  # only for the gradients of the scales
    dequant_scales: Tensor | None = None
    row_scales: Tensor | None = None
    seed: Tensor | None = None


class Results(NamedTuple):
    out: Tensor | None
    summed: Tensor | None = None
    mean: Tensor | None = None
    variance: Tensor | None = None
    floats: Tensor | None = None  # `out` before it is quantized


class StatsAttributes(NamedTuple):
    epsilon: float = 1e-5
    begin_norm_axis: int = 1  # negative after validation, so it also applies to batched gradients


LAST_AXIS: Any = "last"


class NormAttributes(NamedTuple):
    normalized_shape: Shape = LAST_AXIS
    eps: float = 1e-5
    centred: bool = True
    out_dtype: torch.dtype = INFERRED
    any_weight_dtype: bool = False


class FullAttributes(NamedTuple):
    """`NormAttributes` plus newer fields. Exported programs fix the schemas of its ops."""

    normalized_shape: Shape = LAST_AXIS
    eps: float = 1e-5
    centred: bool = True
    out_dtype: torch.dtype = INFERRED
    any_weight_dtype: bool = False
    weight_offset: float = 0.0
    dropout_p: float = 0.0


class Normalization(NamedTuple):
    """The kernel parameters that `StatsAttributes`, `NormAttributes` or `FullAttributes` imply."""

    n_axes: int  # the last `n_axes` axes are normalized together
    eps: float
    subtract_mean: bool  # False for an RMS norm
    weight_offset: float = 0.0
    dropout_p: float = 0.0


def split_shape(shape: Sequence[int], n_axes: int) -> tuple[tuple[int, ...], int]:
    """Split `shape` into its leading dimensions and the product of its last `n_axes`."""
    return tuple(shape[:-n_axes]), math.prod(shape[-n_axes:])


def get_sum_dtype(x: Tensor, residual: Tensor | None, out_dtype: torch.dtype | None) -> torch.dtype:
    if residual is not None:
        return residual.dtype
    return (out_dtype or torch.float32) if x.dtype == torch.int32 else x.dtype


def check_norm_with_stats(operands: Operands, attributes: StatsAttributes) -> StatsAttributes:
    x, scale, bias = operands.x, operands.weight, operands.bias
    check_tensor("x", x, FLOATS)
    axis = check_axis("begin_norm_axis", attributes.begin_norm_axis, x)
    epsilon = check_number("epsilon", attributes.epsilon)
    if not epsilon >= 0:
        raise ValueError(f"epsilon must be at least 0, got {epsilon}")
    shapes = (math.prod(x.shape[axis:]),), tuple(x.shape[axis:])
    dtypes = get_parameter_dtypes(x.dtype)
    check_operand("scale", scale, x, dtypes, *shapes)
    check_operand("bias", bias, x, dtypes if scale is None else [scale.dtype], *shapes)
    return StatsAttributes(epsilon, axis - x.ndim)


def check_norm(operands: Operands, attributes: Any, x_dtypes: Sequence[torch.dtype]) -> Any:
    """Validate the arguments, and return a normalized `NormAttributes` or `FullAttributes`."""
    shape, eps, centred, out_dtype, any_weight_dtype, *extra_attributes = attributes
    x, weight, bias, residual, input_bias, dequant_scales, row_scales, seed = operands
    check_tensor("input", x, x_dtypes)
    shape = _check_normalized_shape(shape, x)
    check_choice("out_dtype", out_dtype, (None, *FLOATS))
    residual_dtypes = FLOATS if x.dtype == torch.int32 else get_parameter_dtypes(x.dtype)
    if x.dtype == torch.float64:  # a float32 sum would lose the input's precision
        residual_dtypes = [x.dtype]
    check_operand("residual", residual, x, residual_dtypes, tuple(x.shape))

    sum_dtype = get_sum_dtype(x, residual, out_dtype)
    out_dtype = out_dtype or (sum_dtype if x.dtype == torch.int32 else x.dtype)
    dtypes = get_parameter_dtypes(x.dtype, sum_dtype, out_dtype)
    check_operand("weight", weight, x, FLOATS if any_weight_dtype else dtypes, shape)
    check_operand("bias", bias, x, FLOATS if any_weight_dtype else dtypes, shape)
    check_operand("input_bias", input_bias, x, dtypes, shape)
    check_scales(dequant_scales, row_scales, x, *split_shape(x.shape, len(shape)), dtypes)

    if eps is None and not centred:
        eps = torch.finfo(get_compute_dtype(sum_dtype)).eps
    eps = check_number("eps", eps)
    checked = NormAttributes(shape, eps, bool(centred), out_dtype, bool(any_weight_dtype))
    if not extra_attributes:
        return checked
    offset = check_number("weight_offset", extra_attributes[0])
    dropout_p = check_number("dropout_p", extra_attributes[1])
    if offset and weight is None:
        raise ValueError(f"weight_offset requires a weight, got {offset} with weight=None")
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"dropout_p must be from 0 to 1, got {dropout_p}")
    check_operand("seed", seed, x, (torch.int64,), ())
    return FullAttributes(*checked, offset, dropout_p)


def _check_normalized_shape(shape: Any, x: Tensor) -> tuple[int, ...]:
    shape = x.shape[-1:] if isinstance(shape, str) and shape == LAST_AXIS else shape
    sizes = tuple(shape) if isinstance(shape, (tuple, list)) else (shape,)
    # Under `torch.jit.trace` each size is a 0-dimensional tensor.
    if any(isinstance(size, Tensor) and size.ndim for size in sizes):
        raise TypeError(
            "normalized_shape must be sizes, such as input.shape[-1:], got a tensor; "
            "the weight comes after it"
        )
    if not sizes or len(sizes) > x.ndim or sizes != tuple(x.shape[-len(sizes) :]):
        raise ValueError(
            f"normalized_shape must be one or more trailing dimensions of the input's shape, "
            f"{list(x.shape)}, got {shape!r}"
        )
    return tuple(x.shape[-len(sizes) :])
