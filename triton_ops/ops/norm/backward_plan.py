"""Selects the config and the grid of the norms' backward kernels."""

import math
from collections.abc import Sequence
from typing import Any

from ...kernels import output_plan
from ...runtime import layouts, row_tiling
from ...runtime.configs import TuningKey, join_present_fields
from ...runtime.device import DeviceInfo
from ...runtime.launch import Launch, cdiv
from ...runtime.plans import Plan, Run
from ...runtime.precision import get_compute_dtype
from ...runtime.row_tiling import MULTI_PASS_TILING, RowTiling
from ...runtime.runtime_args import RuntimeArgs, bucket_rows
from ...runtime.specs import TensorSpec
from .arguments import Normalization, Results, Saved
from .backward_kernels import norm_backward, norm_backward_row_sums
from .backward_tiling import ResidentTiling, choose_resident_tiling
from .forward_plan import get_common_constants, get_variant_suffix

# Up to this many row tiles get a single program, which saves the launch that adds partial sums.
MAX_TILES_IN_SINGLE_BLOCK = 2


def plan_backward(
    device_info: DeviceInfo,
    names: Sequence[str],
    grads: Results,
    saved: Saved,
    norm: Normalization,
    grad_specs: Any,
) -> Plan:
    """Plan the gradients in `grad_specs`, from the fields of `grads` and `saved` in `names`."""
    summed, dtype = saved.summed, get_compute_dtype(saved.summed.dtype)
    matrices = {"out_grad": grads.out, "summed": summed, "summed_grad": grads.summed, "x": saved.x}
    matrix_layouts: dict[str, Any] = {
        f"{name}_layout": layouts.get_matrix_layout(t, -norm.n_axes) for name, t in matrices.items()
    }
    constants = get_common_constants(summed, dtype, norm, *matrix_layouts.values()) | matrix_layouts
    constants["weight_axes"] = layouts.get_vector_axes(saved.weight)
    n_rows, n_cols = math.prod(row_shape := summed.shape[: -norm.n_axes]), constants["n_cols"]
    max_rows = bucket_rows(n_rows)

    suffix = f"{get_variant_suffix(norm, grads)} for {join_present_fields(grad_specs)}"
    tuning_key = TuningKey("norm_backward", "any", suffix, summed.dtype, n_cols, max_rows)
    needs_row_sums = grads.out is not None and any(grad_specs._replace(weight=None, bias=None))
    loads = [(t, matrix_layouts[f"{n}_layout"], constants["ALIGN"]) for n, t in matrices.items()]
    resident = ResidentTiling()
    if needs_row_sums:
        resident = choose_resident_tiling(device_info, tuning_key, loads, grads, saved, grad_specs)
    config, tiling, n_stages, packs_input, is_paired = resident
    if tiling:
        needs_row_sums, n_col_tiles = False, 1 + is_paired  # the kernel computes them in registers
        n_programs = config.programs_per_multiprocessor * device_info.multiprocessors
        max_blocks = max(n_programs // n_col_tiles, 1)
        if n_stages == 1 < config.num_stages:  # without pipelining, a second program hides latency
            max_blocks *= 2
        min_rows = max_rows if max_rows <= MAX_TILES_IN_SINGLE_BLOCK * tiling.rows else 1
        n_blocks = output_plan.count_row_blocks(max_rows, tiling.rows, max_blocks, min_rows)
    else:
        config = device_info.get_config(tuning_key._replace(kernel="norm_backward_columns"))
        tile = config.choose_tile(max_rows, n_cols, summed.itemsize)
        tiling = RowTiling(config.num_warps, 1, *tile)
        n_col_tiles = cdiv(n_cols, tiling.cols)
        n_programs = config.programs_per_multiprocessor * device_info.multiprocessors
        n_blocks = output_plan.count_row_blocks(max_rows, tile[0], cdiv(n_programs, n_col_tiles))

    def compute_sizes(runtime_args: RuntimeArgs) -> dict[str, int]:
        actual_rows = runtime_args.scale_count(n_rows)
        sizes = {"n_programs": n_blocks * n_col_tiles, "n_rows": actual_rows}
        block_rows = output_plan.count_rows_per_block(actual_rows, tiling.rows, n_blocks)
        return sizes | {"rows_per_program": block_rows}

    # Such a program occupies a multiprocessor by itself, so it can use all the registers.
    is_exclusive = n_stages > 1 or tiling.tiles_per_row > 4
    scales_axes = layouts.get_vector_axes(saved.dequant_scales)
    row_scales_axes = layouts.get_vector_axes(saved.row_scales)
    launch = Launch(
        norm_backward,
        compute_sizes,
        tiling.num_warps,
        row_tiling.get_register_limit(tiling.num_warps, uses_few_registers=False)
        if is_exclusive
        else None,
        mean_grad_axes=layouts.get_vector_axes(grads.mean),
        variance_grad_axes=layouts.get_vector_axes(grads.variance),
        dequant_scales_axes=scales_axes,
        row_scales_axes=row_scales_axes,
        n_col_tiles=n_col_tiles,
        N_STAGES=n_stages,
        PACKS_INPUT=packs_input,
        IS_PAIRED=is_paired,
        MAX_VECTOR_COLS=row_tiling.get_max_vector_cols(tiling, summed.itemsize),
        **tiling.get_constants(),
        **constants,
    )
    n_partials = dict.fromkeys(("weight_grad", "bias_grad", "input_bias_grad"), n_blocks)
    n_partials["dequant_scales_grad"] = n_blocks * (1 if scales_axes else n_col_tiles)
    n_partials["row_scales_grad"] = n_col_tiles * (1 if row_scales_axes else n_blocks)
    inputs = [*names, "row_sums"] if needs_row_sums else names
    outputs = output_plan.get_gradient_outputs(grad_specs)
    run_main = output_plan.plan_outputs(device_info, launch, inputs, outputs, n_partials, dtype)
    supports_dynamic_rows = norm.n_axes == 1 and not (grad_specs.row_scales and row_scales_axes)
    if not needs_row_sums:
        return Plan(run_main, supports_dynamic_rows)

    sums_spec = TensorSpec((2, *row_shape), dtype)
    run_row_sums = _plan_row_sums(device_info, names, sums_spec, constants)
    # With too few rows, the leading 2 of `sums_spec` could be mistaken for a row dimension.
    supports_dynamic_rows &= row_tiling.split_row(n_cols)[0] == 1 and n_rows > 2 ** len(row_shape)

    def run(runtime_args: RuntimeArgs, *tensors: Any) -> Any:
        return run_main(runtime_args, *tensors, *run_row_sums(runtime_args, *tensors))

    return Plan(run, supports_dynamic_rows)


def _plan_row_sums(
    device_info: DeviceInfo, names: Sequence[str], spec: TensorSpec, constants: dict[str, Any]
) -> Run:
    """Plan `norm_backward_row_sums`, which takes the tensors in `names` and writes `spec`."""
    n_rows = math.prod(spec.shape[1:])
    n_splits, split_cols = row_tiling.split_row(constants["n_cols"])
    constants = constants | MULTI_PASS_TILING.get_constants()
    constants.update(split_cols=split_cols, n_splits=n_splits)

    def compute_sizes(runtime_args: RuntimeArgs) -> dict[str, int]:
        actual_rows = runtime_args.scale_count(n_rows)
        return {"n_programs": actual_rows * n_splits, "n_rows": actual_rows}

    launch = Launch(norm_backward_row_sums, compute_sizes, MULTI_PASS_TILING.num_warps, **constants)
    inputs = [n if n in ("out_grad", "summed", "stats", "weight") else None for n in names]
    outputs, n_partials = {"row_sums": spec}, {"row_sums": n_splits}
    return output_plan.plan_outputs(device_info, launch, inputs, outputs, n_partials, spec.dtype)
