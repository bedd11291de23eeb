"""The shape, dtype and memory order of a tensor that is not allocated yet."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .layouts import compute_contiguous_strides


class TensorSpec(NamedTuple):
    shape: Sequence[int]
    dtype: torch.dtype
    dense_axis: int | None = None  # the axis with stride 1, or None if that is the last
    axis_order: Sequence[int] | None = None  # or all axes, from the outermost in memory

    @property
    def strides(self) -> tuple[int, ...]:
        if self.dense_axis is None and self.axis_order is None:
            return compute_contiguous_strides(self.shape)
        order = list(self.axis_order or range(len(self.shape)))
        if self.dense_axis is not None:
            order.append(order.pop(self.dense_axis))
        strides = compute_contiguous_strides([self.shape[axis] for axis in order])
        return tuple([strides[order.index(axis)] for axis in range(len(order))])

    def make_meta_tensor(self) -> Tensor:
        """Return a meta tensor of this spec, for planning the launches that will read it."""
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="meta")

    def make_empty(self, like: Tensor) -> Tensor:
        """Return an uninitialized tensor of this spec, with the subclass and device of `like`."""
        if self.dense_axis is None and self.axis_order is None:
            return like.new_empty(self.shape, dtype=self.dtype)
        return like.new_empty_strided(self.shape, self.strides, dtype=self.dtype)
