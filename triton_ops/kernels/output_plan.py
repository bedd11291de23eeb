"""Planning of a kernel's outputs: their allocation, and the reduction of partial sums."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..runtime.configs import TuningKey
from ..runtime.device import DeviceInfo
from ..runtime.launch import Launch, cdiv
from ..runtime.layouts import compute_alignment
from ..runtime.plans import Run
from ..runtime.runtime_args import RuntimeArgs
from ..runtime.specs import TensorSpec
from .reductions import add_partial_sums

# A row block writes and rereads one row of partial sums. This keeps that under 5% of its traffic.
MIN_ROWS_PER_BLOCK = 32


def count_row_blocks(
    n_rows: int, tile_rows: int, max_blocks: int, min_rows: int = MIN_ROWS_PER_BLOCK
) -> int:
    """Return the number of row blocks for `n_rows`. Each is one program's run of whole tiles."""
    return cdiv(n_rows, tile_rows * cdiv(max(cdiv(n_rows, max_blocks), min_rows), tile_rows))


def count_rows_per_block(n_rows: int, tile_rows: int, n_blocks: int) -> int:
    """Return the rows per block. Trailing blocks may be empty, as `n_blocks` is per bucket."""
    return tile_rows * cdiv(n_rows, tile_rows * n_blocks)


def get_gradient_outputs(grad_specs: Any) -> dict[str, TensorSpec]:
    """Return the specs of the required gradients, keyed by pointer name."""
    return {f"{name}_grad": spec for name, spec in grad_specs._asdict().items() if spec}


def plan_outputs(
    device_info: DeviceInfo,
    launch: Launch,
    inputs: Sequence[str | None],
    outputs: Mapping[str, TensorSpec],
    n_partials: Mapping[str, int] | None = None,
    sum_dtype: torch.dtype = torch.float32,
    reduce_absmax: bool = False,
) -> Run:
    """Return a function of `(runtime_args, *inputs)` that runs `launch` and lists the `outputs`.

    The kernel writes output `name` as `n_partials[name]` rows of `sum_dtype`, which one more launch
    reduces by sum, or by absmax with `reduce_absmax`. The shape of such an output cannot depend on
    the row shape. A single row is written directly, so a small batch takes one launch.
    """
    launch.bind_pointers(*inputs, *outputs)
    allocators, partials = [], {}
    for index, (name, spec) in enumerate(outputs.items()):
        if (count := (n_partials or {}).get(name, 1)) > 1:
            partials[index] = spec, count
            spec = TensorSpec((count, math.prod(spec.shape)), sum_dtype)
        allocators.append(device_info.make_allocator(spec, has_dynamic_rows=count == 1))
    reduce_partials = partials and _plan_reduction(device_info, partials, sum_dtype, reduce_absmax)

    def run(runtime_args: RuntimeArgs, *tensors: Tensor | None) -> list[Tensor]:
        buffers = [allocate(runtime_args) for allocate in allocators] if allocators else []
        launch.run(runtime_args, *tensors, *buffers)
        if reduce_partials:
            reduce_partials(runtime_args, buffers)
        return buffers

    def run_single_output(runtime_args: RuntimeArgs, *tensors: Tensor | None) -> list[Tensor]:
        launch.run(runtime_args, *tensors, out := allocators[0](runtime_args))
        return [out]

    # The special case has less overhead per call.
    return run_single_output if len(outputs) == 1 and not partials else run


def _plan_reduction(
    device_info: DeviceInfo,
    partials: dict[int, tuple[TensorSpec, int]],
    sum_dtype: torch.dtype,
    reduce_absmax: bool,
) -> Run:
    """Plan one launch that replaces the partial sums in a list of buffers by their totals.

    `partials` maps a buffer's index to the spec of its total and its number of rows.
    """
    indices = list(partials)
    specs, row_counts = zip(*partials.values(), strict=True)
    allocators = [device_info.make_allocator(spec, has_dynamic_rows=False) for spec in specs]
    col_counts = tuple(math.prod(spec.shape) for spec in specs)
    key = TuningKey("add_partial_sums", "any", "", sum_dtype, max(col_counts), max(row_counts))
    config = device_info.get_config(key)
    tile_rows, tile_cols = config.get_widest_tile(sum_dtype.itemsize)
    if max(col_counts) == 1:
        tile_rows, tile_cols = tile_rows * tile_cols, 1
    sizes = {"n_programs": cdiv(max(col_counts), tile_cols)}
    launch = Launch(
        add_partial_sums,
        lambda runtime_args: sizes,
        config.num_warps,
        grid_y=len(indices),
        row_counts=row_counts,
        col_counts=col_counts,
        ALIGNS=tuple(compute_alignment(n_cols) for n_cols in col_counts),
        ABSMAX=reduce_absmax,
        TILE_ROWS=tile_rows,
        TILE_COLS=tile_cols,
    ).bind_pointers("partials", "out")

    def reduce_partials(runtime_args: RuntimeArgs, buffers: list[Tensor]) -> None:
        totals = tuple([allocate(runtime_args) for allocate in allocators])
        launch.run(runtime_args, tuple([buffers[index] for index in indices]), totals)
        for index, total in zip(indices, totals, strict=True):
            buffers[index] = total

    return reduce_partials
