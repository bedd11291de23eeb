"""Rounds a linear layer's weight to the nearest values of a scheme, and packs the result."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..epilogue.quant_spec import Quant, QuantSpec, get_quant_attributes
from ..epilogue.reference import compute_dynamic_scales
from ..ops.linear.reference import pack_qdata
from ..ops.quantize.api import fake_quantize, quantize
from .schemes import LinearScheme

type PackedWeight = tuple[Tensor, Tensor, Tensor | None]  # qdata, scales and zero points


class RoundedWeight(NamedTuple):
    """Each group of input features has the values `(qdata - zero_point) * scale`."""

    qdata: Tensor  # `[out_features, in_features]`, signed and not packed
    scales: Tensor  # `[out_features, n_groups]`, in the dtype of the float weight
    zero_points: Tensor | None = None  # int8, in the shape of `scales`

    def dequantize(self) -> Tensor:
        groups = self.qdata.float().unflatten(1, (self.scales.shape[1], -1))
        if self.zero_points is not None:
            groups = groups - self.zero_points[..., None]
        return (groups * self.scales[..., None]).flatten(1).to(self.scales.dtype)

    def pack(self, scheme: LinearScheme) -> PackedWeight:
        """Return the tensors in the layouts of `scheme.make_specs`."""
        qdata, scales, zero_points = self
        if zero_points is not None:
            zero_points = pack_qdata(zero_points.T, scheme.bits).T.contiguous()
        qdata = pack_qdata(qdata, scheme.bits) if scheme.is_packed else qdata
        return qdata, scales.contiguous(), zero_points


def round_scales(exact: Tensor, dtype: torch.dtype) -> Tensor:
    """Round `exact` up to `dtype`, so that no value clips and no positive scale becomes zero."""
    scales = exact.to(dtype)
    return torch.where(scales < exact, scales.nextafter(scales + torch.inf), scales)


class GroupRanges(NamedTuple):
    """The extremes of each group and zero, `[out_features, n_groups, 1]`, and of the integers."""

    minimum: Tensor
    maximum: Tensor
    qmin: int
    qmax: int

    def compute_scales(self, has_zero_points: bool) -> Tensor:
        """Return the smallest scales with which the integers span each group."""
        if has_zero_points:
            n_steps = self.qmax - self.qmin
            scales = self.maximum / n_steps - self.minimum / n_steps
        else:
            scales = torch.maximum(self.minimum / self.qmin, self.maximum / self.qmax)
        return scales.clamp(min=2 * torch.finfo(torch.float32).tiny)

    def compute_zero_points(self, scales: Tensor) -> Tensor:
        """Return the zero points, as floats, that center each group on the integers."""
        offsets = (self.qmin + self.qmax - (self.minimum + self.maximum) / scales) / 2
        return offsets.round().clamp(self.qmin, self.qmax)


def split_groups(weight: Tensor, scheme: LinearScheme) -> tuple[Tensor, GroupRanges]:
    """Return `weight` in float32 as `[out_features, n_groups, group_size]`, and its ranges."""
    groups = weight.detach().float().unflatten(1, (-1, scheme.group_size or weight.shape[1]))
    minimum, maximum = groups.aminmax(dim=2, keepdim=True)
    qmax = 2 ** (scheme.bits - 1) - 1
    return groups, GroupRanges(minimum.clamp(max=0), maximum.clamp(min=0), -qmax - 1, qmax)


def _get_symmetric_quant(weight: Tensor, scheme: LinearScheme, dtype: torch.dtype) -> Quant:
    grouping: Any = {"per": "group", "group_size": scheme.group_size} if scheme.group_size else {}
    dynamic = Quant(scheme.dtype, bits=scheme.bits, **grouping)
    exact = compute_dynamic_scales(weight.detach(), QuantSpec(*get_quant_attributes(dynamic)))
    scales = round_scales(exact, dtype).float()
    return Quant(scheme.dtype, bits=scheme.bits, scales=scales, **grouping)


def round_weight(weight: Tensor, scheme: LinearScheme, dtype: torch.dtype) -> RoundedWeight:
    """Round `weight`, `[out_features, in_features]`, with scales in `dtype`."""
    if scheme.needs_checkpoint:
        raise ValueError(f"scheme is supported only when loaded from a checkpoint, got {scheme}")
    if not scheme.has_zero_points:
        qdata, scales = quantize(weight.detach(), _get_symmetric_quant(weight, scheme, dtype))
        return RoundedWeight(qdata, scales.to(dtype).view(len(weight), -1))
    groups, ranges = split_groups(weight, scheme)
    scales = round_scales(ranges.compute_scales(has_zero_points=True), dtype)
    zero_points = ranges.compute_zero_points(scales)
    qdata = (groups / scales).round_().add_(zero_points).clamp_(ranges.qmin, ranges.qmax)
    return RoundedWeight(qdata.flatten(1).char(), scales[..., 0], zero_points[..., 0].char())


def fake_quantize_weight(weight: Tensor, scheme: LinearScheme) -> Tensor:
    """Return the values of `round_weight`, with a straight-through gradient."""
    if scheme.has_zero_points:
        return round_weight(weight, scheme, weight.dtype).dequantize() + (weight - weight.detach())
    return fake_quantize(weight, _get_symmetric_quant(weight, scheme, weight.dtype))
