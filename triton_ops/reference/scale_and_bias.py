"""The prologue (dequantization scales and bias) in PyTorch, and validation of its scales."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from ..checks import check_operand
from ..dispatch.gradients import reshape_with_copied_gradient


def check_scales(
    dequant_scales: Any,
    row_scales: Any,
    x: Tensor,
    rows: Sequence[int],
    n_cols: int,
    dtypes: Collection[torch.dtype],
) -> None:
    col_shapes = (n_cols,), (1, n_cols), (n_cols, 1)
    check_operand("dequant_scales", dequant_scales, x, dtypes, *col_shapes, allow_scalar=True)
    check_operand("row_scales", row_scales, x, dtypes, tuple(rows), (*rows, 1), allow_scalar=True)


def dequantize_and_bias(
    values: Tensor, row_scales: Tensor | None, col_scales: Tensor | None, bias: Tensor | None
) -> Tensor:
    """Return `values * row_scales * col_scales + bias`. The last axis is the columns."""
    if row_scales is not None:
        is_scalar = row_scales.numel() == 1
        values = values * row_scales.reshape(() if is_scalar else (*values.shape[:-1], 1))
    if col_scales is not None:
        values = values * col_scales.flatten()
    if bias is not None:
        values = values + reshape_with_copied_gradient(bias, [bias.numel()])
    return values


def get_scales_axes(operands: Any, axis: int, is_column: bool) -> dict[str, int]:
    """Return {operand name: its axis} for the scales that vary along the input's `axis`, if any."""
    scales = operands.dequant_scales if is_column else operands.row_scales
    if scales is None or scales.numel() == 1:
        return {}
    return {"dequant_scales": int(scales.shape[0] == 1)} if is_column else {"row_scales": axis}
