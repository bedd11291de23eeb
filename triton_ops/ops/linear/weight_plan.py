"""Describes the layout of a quantized weight for the kernels, and plans its dequantization."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...kernels.casts import COMPUTE_DTYPES
from ...runtime.device import DeviceInfo
from ...runtime.launch import Launch, cdiv
from ...runtime.plans import Run
from ...runtime.precision import get_compute_dtype
from ...runtime.runtime_args import RuntimeArgs
from ...runtime.specs import TensorSpec
from .arguments import Attributes, Weight, get_scale_block
from .weight_kernels import linear_dequantize

MAX_BLOCK_K = 128  # all input features of a K block share one scale


class WeightLayout(NamedTuple):
    row_stride: int  # in bytes
    row_bytes: int
    block_rows: int
    scales_strides: tuple[int, ...]
    zero_points_strides: tuple[int, ...]


def get_weight_layout(weight: Weight, n_in: int, attributes: Attributes) -> WeightLayout:
    qdata, scales, zero_points, _ = weight
    return WeightLayout(
        qdata.stride(0) * qdata.itemsize,
        qdata.shape[1] * qdata.itemsize,
        get_scale_block(weight, n_in, attributes)[0],
        (*scales.stride(), 0, 0)[:2],
        () if zero_points is None else zero_points.stride(),
    )


def get_group_size(weight: Weight, n_in: int, attributes: Attributes) -> int:
    """Return the number of input features that share a scale of `weight`, or 0 if all do."""
    block_cols = get_scale_block(weight, n_in, attributes)[1]
    return block_cols if block_cols < n_in else 0


def view_as_bytes(device_info: DeviceInfo, qdata: Any) -> Tensor:
    """Return `qdata`, viewed as uint8 if it is fp8 and the device does not support that type."""
    is_fp8 = qdata is not None and qdata.dtype == torch.float8_e4m3fn
    return qdata.view(torch.uint8) if is_fp8 and not device_info.supports_fp8_cast else qdata


def plan_dequantize(
    device_info: DeviceInfo, weight: Weight, n_in: int, attributes: Attributes, dtype: torch.dtype
) -> Run:
    """Return a function `(runtime_args, weight)` that dequantizes a `Weight` to `dtype`."""
    layout, n_out = get_weight_layout(weight, n_in, attributes), len(weight.qdata)
    group_size = get_group_size(weight, n_in, attributes)
    block_k = math.gcd(MAX_BLOCK_K, group_size)
    tile_rows, n_k_blocks = 8, 512 // block_k
    n_col_tiles = cdiv(n_in, n_k_blocks * block_k)
    sizes = {"n_programs": cdiv(n_out, tile_rows) * n_col_tiles}
    launch = Launch(
        linear_dequantize,
        lambda runtime_args: sizes,
        num_warps=4,
        layout=layout,
        n_out=n_out,
        n_in=n_in,
        n_col_tiles=n_col_tiles,
        BITS=attributes.weight_bits,
        COMPUTE_DTYPE=COMPUTE_DTYPES[get_compute_dtype(dtype)],
        GROUP_SIZE=group_size,
        BLOCK_K=block_k,
        N_K_BLOCKS=n_k_blocks,
        TILE_ROWS=tile_rows,
    ).bind_pointers("qdata", "scales", "zero_points", "out")
    allocate = device_info.make_allocator(TensorSpec((n_out, n_in), dtype), has_dynamic_rows=False)

    def run(runtime_args: RuntimeArgs, weight: Weight) -> Tensor:
        qdata, out = view_as_bytes(device_info, weight.qdata), allocate(runtime_args)
        launch.run(runtime_args, qdata, weight.scales, weight.zero_points, out)
        return out

    return run
