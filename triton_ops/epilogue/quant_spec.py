"""`Quant` and `Quantized`, their validation, and the shapes of their scales."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..checks import FP8, check_choice, check_int, check_shape, check_tensor
from ..internals import register_serializable
from .rounding_reference import QuantRange


class Quantized(NamedTuple):
    """A quantized tensor: `x ≈ values * scales`, with a group's scale repeated over the group.

    Attributes:
        values: The quantized values, with the shape of `x` and the dtype `Quant.dtype`.
        scales: The float32 scales, with the shape that `Quant.per` determines.

    Example:
        >>> from triton_ops import quantize
        >>> values, scales = quantize(torch.tensor([[2.0, -254.0]]), Quant())
        >>> values.tolist(), scales.tolist()
        ([[1, -127]], [[2.0]])
    """

    values: Tensor
    scales: Tensor


@dataclass(frozen=True)
class Quant:
    """A symmetric quantization scheme: `round(x / scale)`, saturated to `[-qmax, qmax]`.

    Args:
        dtype: The quantized dtype: int8, float8_e4m3fn or float8_e5m2.
        per: The granularity of the scales. For an `x` of shape `[..., C]`, their shape is `[]`
            for "tensor", `[..., 1]` for "token", all ones except at `axis` for "channel", and
            `[..., C / group_size]` for "group".
        axis: The channel axis. Only for `per="channel"`, where the default is 0.
        group_size: The columns per scale. Only for `per="group"`, where the default is 128.
        bits: The bit width for int8, from 2 to 8, with `qmax = 2 ** (bits - 1) - 1`. For fp8 it
            must be 8, and `qmax` is the dtype's largest finite value.
        rounding: "even" rounds ties to even, and "away" rounds them away from zero.
        scales: Static float32 scales with the shape above, which are read on the device. If None,
            each scale is `absmax / qmax`, and at least 2**-126.

    Example:
        >>> from triton_ops import quantize
        >>> values, scales = quantize(torch.ones(4, 64), Quant(per="group", group_size=32))
        >>> values.dtype, scales.shape
        (torch.int8, torch.Size([4, 2]))
    """

    dtype: torch.dtype = torch.int8
    per: str = "token"
    _: KW_ONLY
    axis: int | None = None
    group_size: int | None = None
    bits: int = 8
    rounding: str = "even"
    scales: Tensor | None = None

    def __post_init__(self) -> None:
        for name, per, default in (("axis", "channel", 0), ("group_size", "group", 128)):
            value = getattr(self, name)
            if value is None and self.per == per:
                object.__setattr__(self, name, default)
            elif value is not None and self.per != per:
                raise ValueError(f"{name}={value!r} needs per={per!r}, got per={self.per!r}")
        check_quant_spec(get_quant_attributes(self))
        if self.scales is not None:
            check_tensor("scales", self.scales, (torch.float32,))


register_serializable(Quantized)
register_serializable(Quant)


class QuantSpec(NamedTuple):
    """A `Quant` without its static scales."""

    dtype: torch.dtype = torch.int8
    per: str = "token"
    axis: int = 0
    group_size: int = 128
    bits: int = 8
    rounding: str = "even"


def get_quant_attributes(quant: Any) -> tuple[Any, ...]:
    if not isinstance(quant, Quant):
        raise TypeError(f"quant must be a triton_ops.Quant, got {type(quant).__name__}")
    axis = 0 if quant.axis is None else quant.axis
    group_size = 128 if quant.group_size is None else quant.group_size
    return quant.dtype, quant.per, axis, group_size, quant.bits, quant.rounding


def check_quant_spec(attribute_values: Sequence[Any]) -> QuantSpec:
    dtype, per, axis, group_size, bits, rounding = attribute_values
    check_choice("dtype", dtype, (torch.int8, *FP8))
    check_choice("per", per, ("tensor", "token", "channel", "group"))
    check_choice("rounding", rounding, ("even", "away"))
    if check_int("group_size", group_size) < 1:
        raise ValueError(f"group_size must be at least 1, got {group_size}")
    if not (2 if dtype == torch.int8 else 8) <= check_int("bits", bits) <= 8:
        raise ValueError(f"bits must be 2 to 8 for int8, and 8 for fp8, got {bits} for {dtype}")
    return QuantSpec(dtype, per, check_int("axis", axis), int(group_size), int(bits), rounding)


def check_quant_shape(
    quant_spec: QuantSpec, shape: Sequence[int], scales: Any, device: torch.device
) -> None:
    """Check `quant_spec` and the optional static `scales` against the input's `shape`."""
    per, axis, group_size = quant_spec.per, quant_spec.axis, quant_spec.group_size
    if per == "channel" and not -len(shape) <= axis < len(shape):
        raise ValueError(f"axis must be an axis of the shape {list(shape)}, got {axis}")
    if per == "group" and (len(shape) == 0 or shape[-1] % group_size):
        raise ValueError(f"group_size must divide the last size of {list(shape)}, got {group_size}")
    if scales is not None:
        name, scales_shape = f"scales (per {per})", compute_scales_shape(quant_spec, shape)
        check_tensor(name, scales, (torch.float32,), device)
        check_shape(name, scales, scales_shape, allow_scalar=per == "tensor")


def compute_scales_shape(quant_spec: QuantSpec, shape: Sequence[int]) -> tuple[int, ...]:
    if quant_spec.per == "tensor" or len(shape) == 0:
        return ()
    if quant_spec.per == "channel":
        return tuple([n if i == quant_spec.axis % len(shape) else 1 for i, n in enumerate(shape)])
    return (*shape[:-1], 1 if quant_spec.per == "token" else shape[-1] // quant_spec.group_size)


def get_quant_range(quant_spec: QuantSpec) -> QuantRange:
    is_int = quant_spec.dtype == torch.int8
    qmax = 2.0 ** (quant_spec.bits - 1) - 1 if is_int else torch.finfo(quant_spec.dtype).max
    return QuantRange(quant_spec.dtype, -qmax, qmax, quant_spec.rounding == "away")
