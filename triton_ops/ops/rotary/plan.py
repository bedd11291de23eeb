"""Selects the config and the grid of the rotary embedding kernel."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ...dispatch.operator import Specs
from ...kernels.casts import COMPUTE_DTYPES
from ...runtime.configs import TuningKey
from ...runtime.device import DeviceInfo
from ...runtime.launch import Launch, cdiv
from ...runtime.plans import Plan
from ...runtime.precision import get_compute_dtype
from ...runtime.runtime_args import RuntimeArgs, bucket_rows
from .arguments import Operands
from .kernels import rotary_embedding


def _round_up_to_power_of_two(n: int) -> int:
    return n and bucket_rows(n)


def _get_strides(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    """Return `strides` with 0 for an axis of size 1, which broadcasts it and keeps it aligned."""
    return tuple(0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True))


def plan_rotation(
    device_info: DeviceInfo, operands: Operands, specs: Specs, interleaved: bool, is_backward: bool
) -> Plan:
    """Return a plan that takes the `operands`, and returns a tensor for each of `specs`."""
    query, key, cos, sin = operands
    (n_batches, n_query_heads, n_tokens, head_dim), rotary_dim = query.shape, cos.shape[-1]
    n_rows, n_key_heads = n_batches * n_tokens, 0 if key is None else key.shape[1]
    if n_rows >= 2**31:
        raise ValueError(f"batch times tokens must be below 2**31, got {n_rows}")
    tensors = {"query": query, "key": key, "cos": cos.unsqueeze(1), "sin": sin.unsqueeze(1)}
    strides: dict[str, Any] = dict.fromkeys(["key_strides", "key_out_strides"])
    for name, tensor in tensors.items():
        if tensor is not None:
            strides[f"{name}_strides"] = _get_strides(tensor.shape, tensor.stride())
    for name, spec in zip(("query", "key"), specs, strict=False):
        strides[f"{name}_out_strides"] = _get_strides(spec.shape, spec.strides)

    suffix = "interleaved" * interleaved
    tuning_key = TuningKey("rotary_embedding", "any", suffix, query.dtype, head_dim, None)
    config = device_info.get_config(tuning_key)
    tile_pairs = _round_up_to_power_of_two(rotary_dim // 2)
    tile_unrotated = _round_up_to_power_of_two(head_dim - rotary_dim)
    # `max_row_bytes` is what a program loads of one token, and `tile_bytes` what it loads in all.
    head_bytes = _round_up_to_power_of_two(head_dim) * query.itemsize
    tile_heads = min(max(config.max_row_bytes // head_bytes, 1), 4)
    tile_tokens = max(config.tile_bytes // (tile_heads * head_bytes), 1)
    n_head_tiles = cdiv(n_query_heads, tile_heads) + cdiv(n_key_heads, tile_heads)
    sizes = {"n_programs": cdiv(n_rows, tile_tokens) * n_head_tiles}
    dtypes = query.dtype, specs[0].dtype, cos.dtype, sin.dtype
    launch = Launch(
        rotary_embedding,
        lambda runtime_args: sizes,
        config.num_warps,
        n_rows=n_rows,
        n_tokens=n_tokens,
        n_query_heads=n_query_heads,
        n_key_heads=n_key_heads,
        IS_BACKWARD=is_backward,
        COMPUTE_DTYPE=COMPUTE_DTYPES[get_compute_dtype(*dtypes)],
        ALIGN=math.gcd(8, *[n for values in strides.values() if values for n in values[:3]]),
        INTERLEAVED=interleaved,
        ROTARY_DIM=rotary_dim,
        HEAD_DIM=head_dim,
        TILE_TOKENS=tile_tokens,
        TILE_PAIRS=tile_pairs,
        TILE_UNROTATED=tile_unrotated,
        TILE_HEADS=tile_heads,
        **strides,
    ).bind_pointers(*Operands._fields, *("query_out", "key_out")[: len(specs)])
    allocators = [device_info.make_allocator(spec) for spec in specs]

    def run(runtime_args: RuntimeArgs, *tensors: Any) -> list[Tensor]:
        outputs = [allocate(runtime_args) for allocate in allocators]
        launch.run(runtime_args, *tensors, *outputs)
        return outputs

    return Plan(run)
