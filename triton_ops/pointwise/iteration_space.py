"""The iteration space of broadcast tensors, collapsed to rows and columns."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..runtime.flattened_rows import RowShape
from ..runtime.layouts import Axes, merge_axes
from ..runtime.runtime_args import bucket_rows
from ..runtime.specs import TensorSpec


class View(NamedTuple):
    """A tensor's sizes and strides, aligned with the result's axes. Size 1 is broadcast."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]  # 0 along an axis of size 1
    spec: TensorSpec
    # Whether each element counts once despite broadcasting: an output is written once, and an input
    # reads as zero in its repeats.
    count_once: bool = False

    def get_size(self, axis: int) -> int:
        """Return the size of the negative `axis`, which is right-aligned as in broadcasting."""
        return self.sizes[axis] if -axis <= len(self.sizes) else 1

    def get_stride(self, axis: int) -> int:
        return self.strides[axis] if self.get_size(axis) > 1 else 0

    def split_groups(self, n_cols: int, group_size: int) -> "View":
        """Return the view with a last axis of `n_cols` split into (groups, `group_size`).

        If it has one value per group, it is broadcast within each group.
        """
        n_groups, stride = self.get_size(-1), self.get_stride(-1)
        sizes, strides = (n_groups, 1), (stride, 0)
        if n_groups == n_cols:
            sizes, strides = (n_cols // group_size, group_size), (stride * group_size, stride)
        return self._replace(sizes=self.sizes[:-1] + sizes, strides=self.strides[:-1] + strides)


class BroadcastLayout(NamedTuple):
    """A view's axes for the kernel. A field is empty if all its strides are 0."""

    rows: Axes
    cols: Axes
    # Nonzero offsets mark the repeats of a view that has `count_once` set.
    row_repeats: Axes = ()
    col_repeats: Axes = ()
    # `(is_e5m2,)` for fp8, which is passed as bytes because some targets lack the types.
    fp8: tuple[Any, ...] = ()


def make_view(source: Any, sizes: Sequence[int] | None = None, *, count_once: bool = False) -> Any:
    """Return the `View` of a tensor or `TensorSpec`, or None. `sizes` may add or drop 1s."""
    if source is None:
        return None
    is_tensor = isinstance(source, Tensor)
    spec = TensorSpec(source.shape, source.dtype) if is_tensor else source
    sizes = tuple(spec.shape if sizes is None else sizes)
    if [n for n in sizes if n != 1] != [n for n in spec.shape if n != 1]:
        raise ValueError(f"a tensor of shape {list(spec.shape)} cannot be aligned as {list(sizes)}")
    dimensions = zip(spec.shape, source.stride() if is_tensor else spec.strides, strict=True)
    strides = (stride for size, stride in dimensions if size != 1)
    return View(sizes, tuple(0 if size == 1 else next(strides) for size in sizes), spec, count_once)


class IterationSpace:
    """The row and column axes of `views`.

    The columns are the innermost axes along which every view has a uniform stride.
    """

    def __init__(self, views: Sequence[View], dense_axis: int | None = None) -> None:
        rank = max(len(view.sizes) for view in views)
        self.sizes = [max(view.get_size(axis) for view in views) for axis in range(-rank, 0)]
        axes = [axis for axis in range(-rank, 0) if self.sizes[axis] > 1]
        if any(view.get_size(axis) not in (1, self.sizes[axis]) for view in views for axis in axes):
            raise ValueError(f"the shapes {[list(view.sizes) for view in views]} do not broadcast")
        if dense_axis is not None:
            axes.sort(key=lambda axis: axis == dense_axis - rank)
        self.row_axes, self.col_axes = axes[:-1], axes[-1:]
        while self.row_axes and all(self._continues_columns(view) for view in views):
            self.col_axes.insert(0, self.row_axes.pop())
        self.n_rows, self.n_cols = map(self.count_elements, (self.row_axes, self.col_axes))
        self.width = self.sizes[-1] if self.sizes else 1

    def get_bucket_shape(self) -> RowShape:
        """Return the rows and columns of the largest call in this call's shape bucket."""
        n_batch_rows = math.prod(self.sizes[:-1])
        count = (self.n_rows if self.row_axes else self.n_cols) * bucket_rows(n_batch_rows)
        count //= n_batch_rows
        return RowShape(count, self.n_cols) if self.row_axes else RowShape(1, count)

    def _continues_columns(self, view: View) -> bool:
        outer, inner = self.row_axes[-1], self.col_axes[0]
        is_uniform = view.get_stride(outer) == view.get_stride(inner) * self.sizes[inner]
        return is_uniform and (view.get_size(outer) == 1) == (view.get_size(inner) == 1)

    def count_elements(self, axes: Sequence[int]) -> int:
        return math.prod(self.sizes[axis] for axis in axes)

    def get_varying_row_axes(self, view: View) -> tuple[int, ...]:
        """Return the row axes along which `view` is not broadcast."""
        return tuple(axis for axis in self.row_axes if view.get_size(axis) > 1)

    def varies_along_cols(self, view: View) -> bool:
        return all(view.get_size(axis) > 1 for axis in self.col_axes)

    def is_full(self, view: View) -> bool:
        return all(view.get_size(axis) > 1 for axis in (*self.row_axes, *self.col_axes))

    def is_partially_broadcast(self, view: View) -> bool:
        """Return whether `view` is broadcast, but varies along the columns and another axis."""
        n_axes = len(self.col_axes) + len(self.get_varying_row_axes(view))
        return n_axes > 1 and self.varies_along_cols(view) and not self.is_full(view)

    def compute_layout(self, view: View, row_order: Sequence[int]) -> BroadcastLayout:
        """Return the layout of `view` for a row index that spans the axes in `row_order`."""

        def merge_strides(axes: Sequence[int], get_stride: Callable[[int], int]) -> Axes:
            strides = [get_stride(axis) for axis in axes]
            return merge_axes([self.sizes[axis] for axis in axes], strides) if any(strides) else ()

        def get_repeat_stride(axis: int) -> int:
            return int(view.count_once and view.get_size(axis) == 1)

        return BroadcastLayout(
            merge_strides(row_order, view.get_stride),
            merge_strides(self.col_axes, view.get_stride),
            merge_strides(row_order, get_repeat_stride),
            merge_strides(self.col_axes[-1:], get_repeat_stride),
        )
