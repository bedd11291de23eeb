"""The PyTorch reference for scales, and for rounding to 8-bit values."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

# Prevents division by zero for all-zero data, and has a finite reciprocal.
MIN_SCALE = 2.0**-126


class QuantRange(NamedTuple):
    """The rounding rule: clamp to [`low`, `high`], then round to `dtype`."""

    dtype: torch.dtype
    low: float
    high: float
    ties_away: bool

    @property
    def clip(self) -> float:
        """The clipping threshold: smaller values round to at most `high` without the clamp."""
        if self.dtype == torch.int8:
            return self.high + 0.5
        return self.high + 2 ** math.floor(math.log2(self.high)) * torch.finfo(self.dtype).eps / 2


def round_and_saturate(scaled: Tensor, quant_range: QuantRange) -> Tensor:
    dtype, low, high, ties_away = quant_range

    def round_in_place(x: Tensor) -> Tensor:
        return (x.round_().nan_to_num_(0.0) if dtype == torch.int8 else x).to(dtype)

    scaled = scaled.detach().clamp(low, high)
    if not ties_away:
        return round_in_place(scaled)
    scaled = scaled if dtype == torch.int8 else scaled.float()
    nearest = round_in_place(scaled.clone()).to(scaled.dtype)
    away = round_in_place(scaled.nextafter(2 * scaled)).to(scaled.dtype)
    return torch.where(away - scaled == scaled - nearest, away, nearest).to(dtype)


def compute_scales(absmax: Tensor, quant_range: QuantRange) -> Tensor:
    # Divide by a tensor, because a GPU multiplies by the rounded reciprocal of a Python scalar.
    absmax = absmax.float()
    return (absmax / torch.full_like(absmax, quant_range.high)).clamp(min=MIN_SCALE)


def make_safe_divisor(scales: Tensor) -> Tensor:
    """Return `scales` adjusted so that inf / inf gives inf, and 0 / 0 gives 0."""
    scales = scales.masked_fill(scales.abs() < MIN_SCALE, MIN_SCALE)
    return scales.masked_fill(scales == math.inf, 1 / MIN_SCALE)
