"""Row and column layouts, through which a kernel reads any strided tensor without a copy."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

# The axes that one flat index spans: (stride, size, stride, size, ..., stride), innermost first.
# Axes with a uniform stride are merged, so this is usually a single stride.
Axes = tuple[int, ...]


class Layout(NamedTuple):
    rows: Axes
    cols: Axes


def get_width(tensor: Tensor) -> int:
    return tensor.shape[-1] if tensor.ndim else 1


def compute_contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides, stride = (), 1
    for size in shape[::-1]:
        strides, stride = (stride, *strides), stride * size  # type: ignore[assignment]
    return strides


def find_dense_axis(x: Tensor) -> int | None:
    """Return the axis of `x` that has stride 1, or None if there is none or it is the last."""
    if x.is_contiguous() or x.stride(-1) <= 1:
        return None
    for axis in range(x.ndim - 1):
        if x.stride(axis) == 1 and x.size(axis) > 1:
            return axis
    return None


def merge_axes(sizes: Sequence[int], strides: Sequence[int]) -> Axes:
    """Return the `Axes` for `sizes` and `strides`, which is empty for a single element."""
    merged: list[int] = []
    for size, stride in zip(reversed(sizes), reversed(strides), strict=True):
        if size == 1:
            continue
        if merged and stride == math.prod(merged[-2:]):
            merged[-1] *= size
        else:
            merged += [stride, size]
    return tuple(merged[:-1])


def get_matrix_layout(tensor: Tensor | None, first_col_axis: int = -1) -> Layout | None:
    if tensor is None:
        return None
    sizes, strides = tensor.shape, tensor.stride()
    cols = merge_axes(sizes[first_col_axis:], strides[first_col_axis:]) or (1,)
    # A single row gets the stride that it would have in a batch, because Triton specializes a
    # kernel on the stride, and the specialization determines the summation order.
    single_row_axes = (math.prod(sizes[first_col_axis:]) * cols[0],)
    return Layout(
        merge_axes(sizes[:first_col_axis], strides[:first_col_axis]) or single_row_axes, cols
    )


def get_vector_axes(tensor: Tensor | None) -> Axes | None:
    """Return the axes of a per-row or per-column `tensor`, or None if it has one element."""
    return None if tensor is None else merge_axes(tensor.shape, tensor.stride()) or None


def compute_alignment(n_cols: int, *layouts: Layout | None) -> int:
    """Return the largest power of two, up to 8, that divides `n_cols` and every row stride.

    Triton only specializes on multiples of 16, but 8 elements suffice for 16-byte loads. An
    alignment of 16 would make an int8 store gather 16 columns per thread through shared memory.
    """
    row_strides = (stride for layout in layouts if layout for stride in layout.rows[::2])
    return math.gcd(8, n_cols, *row_strides)


def has_wide_loads(
    tensor: Tensor | None, layout: Layout | None, align: int, n_bytes: int = 16
) -> bool:
    """Return whether a kernel can read `tensor` with loads of `n_bytes`. True if it is None."""
    if tensor is None or layout is None:
        return True
    return (
        layout.cols == (1,) and align * tensor.itemsize >= n_bytes and tensor.data_ptr() % 16 == 0
    )


def is_transposed(*layouts: Layout | None) -> bool:
    """Return whether any of `layouts` is column-major."""
    return any(layout and layout.rows[0] == 1 and layout.cols[0] > 1 for layout in layouts)
