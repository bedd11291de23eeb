"""Planning of a pointwise pass: forward, or backward with the reductions for broadcast operands."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from ..checks import FP8
from ..kernels.casts import COMPUTE_DTYPES
from ..kernels.output_plan import MIN_ROWS_PER_BLOCK, count_row_blocks, plan_outputs
from ..runtime.configs import TuningKey
from ..runtime.device import DeviceInfo
from ..runtime.flattened_rows import RowShape, flatten_rows
from ..runtime.launch import Launch, cdiv
from ..runtime.plans import Plan
from ..runtime.runtime_args import RuntimeArgs
from .function import N_CONSTANTS, N_INPUTS, N_OUTPUTS, PointwiseFunction, name_by_index, pad_values
from .iteration_space import IterationSpace, View
from .kernels import broadcast_map

FLAT_ROW_COLS = 256  # the row width for an input without row axes; any aligned width works


def plan_map(
    device_info: DeviceInfo,
    function: PointwiseFunction,
    inputs: Mapping[str, View | None],
    outputs: Sequence[View | None],
    *,
    dense_axis: int | None = None,
    reduce_absmax: bool = False,
) -> Plan:
    """Return a plan that applies `function` to the `inputs`, and lists the non-None `outputs`.

    A broadcast output is the sum of its repeats, or their absmax with `reduce_absmax`, unless its
    view has `count_once` set. `dense_axis` is iterated innermost.
    """
    outputs = pad_values("outputs", outputs, N_OUTPUTS)
    space = IterationSpace([view for view in (*inputs.values(), *outputs) if view], dense_axis)
    # Outputs that keep the same row axes share a pass. Full and scalar outputs join the first.
    passes: dict[tuple[int, ...], list[int]] = {}
    unconstrained = []
    for index, view in enumerate(outputs):
        if view and _get_keep_mode(space, view) in ("all", "nothing"):
            unconstrained.append(index)
        elif view:
            passes.setdefault(space.get_varying_row_axes(view), []).append(index)
    passes = passes or {(): []}
    next(iter(passes.values())).extend(unconstrained)

    plans = []
    for axes, indices in passes.items():
        views = [view if index in indices else None for index, view in enumerate(outputs)]
        plans.append(_plan_pass(device_info, function, space, axes, inputs, views, reduce_absmax))

    def run_passes(runtime_args: RuntimeArgs, *tensors: Tensor | None) -> list[Tensor]:
        results: dict[int, Tensor] = {}
        for plan, indices in zip(plans, passes.values(), strict=True):
            results.update(zip(sorted(indices), plan.run(runtime_args, *tensors), strict=True))
        return [results[index] for index in sorted(results)]

    run, supports_dynamic_rows = plans[0] if len(plans) == 1 else Plan(run_passes)

    def run_on_bytes(runtime_args: RuntimeArgs, *tensors: Tensor | None) -> list[Tensor]:
        views = [t.view(torch.uint8) if t is not None and t.dtype in FP8 else t for t in tensors]
        return run(runtime_args, *views)

    has_fp8 = any(map(_get_fp8_name, inputs.values()))
    return Plan(run_on_bytes if has_fp8 else run, supports_dynamic_rows and dense_axis is None)


def _get_fp8_name(view: View | None) -> str:
    return str(view.spec.dtype).removeprefix("torch.") if view and view.spec.dtype in FP8 else ""


def _get_keep_mode(space: IterationSpace, view: View | None) -> str:
    """Return the kernel's `KEEP` mode for `view`."""
    if view is None or view.count_once or space.is_full(view):
        return "all"
    if space.get_varying_row_axes(view):
        return "layer" if space.varies_along_cols(view) else "rows"
    return "cols" if space.varies_along_cols(view) else "nothing"


def _flatten_layouts(
    space: IterationSpace, shape: RowShape, layouts: Sequence[Any], align: int, min_rows: int
) -> tuple[RowShape, list[Any]] | None:
    """Return the flattened `shape` and `layouts`, if each tensor is contiguous or row-invariant."""
    if space.row_axes:
        rows = flatten_rows(shape.n_rows, shape.n_cols, align, min_rows)
    else:
        rows = flatten_rows(shape.n_cols, 1, FLAT_ROW_COLS)
    if rows is None or space.n_cols == 1:
        return None
    flattened: list[Any] = []
    for layout in layouts:
        if layout is None or not any(layout._replace(fp8=())):
            flattened.append(layout)
        elif layout.row_repeats or layout.col_repeats:
            return None
        elif (layout.rows, layout.cols) == ((space.n_cols,) if space.row_axes else (), (1,)):
            flattened.append(layout._replace(rows=(rows.n_cols,)))
        elif space.row_axes and not layout.rows:
            flattened.append(layout._replace(cols=rows.repeat_axes(layout.cols)))
        else:
            return None
    return rows, flattened


def _plan_pass(
    device_info: DeviceInfo,
    function: PointwiseFunction,
    space: IterationSpace,
    kept_row_axes: Sequence[int],
    inputs: Mapping[str, View | None],
    outputs: Sequence[View | None],
    reduce_absmax: bool,
) -> Plan:
    keep_modes = tuple(_get_keep_mode(space, view) for view in outputs)
    has_reduction = any(mode != "all" for mode in keep_modes)
    # The kept axes are innermost and form a slice. The reduction is over the slices.
    row_order = [*(axis for axis in space.row_axes if axis not in kept_row_axes), *kept_row_axes]
    views = (*pad_values("input tensors", list(inputs.values()), N_INPUTS), *outputs)
    layouts: list[Any] = [view and space.compute_layout(view, row_order) for view in views]
    for index, name in enumerate(map(_get_fp8_name, views)):
        if name:
            layouts[index] = layouts[index]._replace(fp8=(tl.constexpr(name == "float8_e5m2"),))

    itemsizes = [view.spec.dtype.itemsize for view in views if view and space.is_full(view)] or [4]
    itemsize = max(*itemsizes, 2) if function.compute_dtype.itemsize == 4 else 8
    row_strides = [s for layout in layouts if layout and layout.cols for s in layout.rows[::2]]
    max_align = max(16 // min(itemsizes), 8)
    # Without row axes, the batch is part of the columns, and only the last axis has a fixed size.
    is_flat = not space.row_axes
    align = math.gcd(max_align, space.width if is_flat else space.n_cols, *row_strides)
    # Attention scores grow with each token. Limit their specializations, to avoid a compilation for
    # each sequence length.
    is_mask_like = any(space.is_partially_broadcast(view) for view in views if view)
    if is_mask_like and align * itemsize < 16:
        align = 1
    shape = space.get_bucket_shape()
    max_rows, max_cols = shape.n_rows, shape.n_cols
    if align * min(itemsizes) < 16:
        min_flattened_rows = MIN_ROWS_PER_BLOCK if "cols" in keep_modes else 0
        if flattened := _flatten_layouts(space, shape, layouts, max_align, min_flattened_rows):
            (shape, layouts), align = flattened, max_align

    is_large = is_mask_like or device_info.is_saturated_by(max_rows * max_cols * itemsize)
    default_key = "sums" if has_reduction else "large" if is_large else "small"
    modes = [_get_keep_mode(space, view) for view in views if view]
    suffix = " ".join([function.get_variant(), *filter(None, map(_get_fp8_name, views)), *modes])
    dtype = next(view.spec.dtype for view in views if view)
    tuning_key = TuningKey("broadcast_map", default_key, suffix, dtype, max_cols, max_rows)
    config = device_info.get_config(tuning_key)
    tile_rows, tile_cols = config.choose_tile(shape.n_rows, shape.n_cols, itemsize)
    if is_mask_like:
        tile_rows, tile_cols = config.choose_coarse_tile(space.n_cols, itemsize)
    # Use one tile shape, because this width changes with the batch size.
    if is_flat and not shape.last_cols:
        tile_rows, tile_cols = 1, config.tile_bytes // itemsize
    if align * itemsize < 16:  # each element's load then needs registers for its address
        tile_rows = cdiv(tile_rows, 2)
    n_col_tiles = cdiv(shape.used_cols, tile_cols)

    slice_rows = space.count_elements(kept_row_axes) if kept_row_axes else tile_rows
    slice_programs = cdiv(slice_rows, tile_rows) * n_col_tiles
    n_blocks = 1
    if has_reduction:
        max_programs = config.programs_per_multiprocessor * device_info.multiprocessors
        min_rows = 1 if is_flat else MIN_ROWS_PER_BLOCK  # a flat row block writes a single sum
        min_slices = cdiv(min_rows, 1 if "layer" in keep_modes else tile_rows)
        n_slices = cdiv(space.n_rows if kept_row_axes else shape.n_rows, slice_rows)
        n_blocks = count_row_blocks(n_slices, 1, cdiv(max_programs, slice_programs), min_slices)
    scalars = function.get_scalar_arguments()
    dynamic_scalars = [(name, value) for name, value in scalars.items() if callable(value)]

    def get_sizes(runtime_args: RuntimeArgs) -> dict[str, Any]:
        count = runtime_args.scale_count(space.n_cols if is_flat else space.n_rows)
        (n_rows, last_cols), n_cols = shape.resize_rows(count), shape.n_cols
        if is_flat and not last_cols:
            n_rows, n_cols = 1, count
        # With a reduction, each program writes a partial sum, so the program count is fixed.
        col_tiles = n_col_tiles if has_reduction or last_cols else cdiv(n_cols, tile_cols)
        n_tiles = cdiv(n_rows, tile_rows) * col_tiles
        arguments = {
            "n_programs": n_blocks * slice_programs if has_reduction else n_tiles,
            "n_rows": n_rows,
            "n_cols": n_cols,
            "last_cols": last_cols,
            "n_col_tiles": col_tiles,
            "slices_per_block": cdiv(n_rows, slice_rows * n_blocks) if has_reduction else None,
        }
        for name, get_scalar in dynamic_scalars:
            arguments[name] = get_scalar(runtime_args)
        return arguments

    constants = pad_values("constants", [*function.constants.values()], N_CONSTANTS)
    launch = Launch(
        broadcast_map,
        get_sizes,
        config.num_warps,
        in_layouts=tuple(layouts[:N_INPUTS]),
        out_layouts=tuple(layouts[N_INPUTS:]),
        slice_rows=slice_rows,
        **scalars,
        parameter_indices=tuple(map(tl.constexpr, function.get_parameter_indices(inputs))),
        FUNCTION=function.function,
        **name_by_index("CONSTANT", constants),
        **name_by_index("KEEP", keep_modes),
        ABSMAX=reduce_absmax,
        DTYPE=COMPUTE_DTYPES[function.compute_dtype],
        ALIGN=align,
        TILE_ROWS=tile_rows,
        TILE_COLS=tile_cols,
    )
    n_partials = {
        "all": 1,
        "layer": n_blocks,
        "cols": n_blocks * shape.n_flattened,
        "rows": n_blocks * n_col_tiles,
        "nothing": n_blocks * slice_programs,
    }
    # The plan receives an input that has no view, but the kernel does not read it.
    input_names = [f"in{index}" if view else None for index, view in enumerate(inputs.values())]
    specs = {f"out{index}": view.spec for index, view in enumerate(outputs) if view}
    counts = name_by_index("out", [n_partials[mode] for mode in keep_modes])
    sum_dtype = function.compute_dtype
    run = plan_outputs(device_info, launch, input_names, specs, counts, sum_dtype, reduce_absmax)
    # Otherwise the layouts contain the sizes of row axes, which differ between calls.
    needs_row_sizes = any(len(item.rows) > 1 or item.row_repeats for item in layouts if item)
    return Plan(run, supports_dynamic_rows=not (needs_row_sizes or kept_row_axes))
