"""Selects the config and the grid of the `fused_bias_act` kernels, and builds their plans."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...epilogue.plan import Epilogue, get_storage_view, make_encoding
from ...kernels import activations, output_plan
from ...kernels.casts import COMPUTE_DTYPES
from ...kernels.output_plan import count_row_blocks, count_rows_per_block, plan_outputs
from ...reference.activations import GATED, get_base_name
from ...runtime import layouts, row_tiling
from ...runtime.configs import TuningKey, join_present_fields
from ...runtime.device import DeviceInfo
from ...runtime.flattened_rows import RowShape, flatten_rows
from ...runtime.launch import Launch, cdiv
from ...runtime.plans import Plan
from ...runtime.precision import get_compute_dtype
from ...runtime.row_tiling import MULTI_PASS_TILING, RowTiling
from ...runtime.runtime_args import RuntimeArgs, bucket_rows
from ...runtime.specs import TensorSpec
from .arguments import Attributes, Operands, get_result_dtype, get_static_range
from .kernels import bias_act_backward, bias_act_forward

# Wider quantization groups use the row tiling, which masks no lanes and uses more warps.
MAX_TILED_GROUP_COLS = 256


def _get_common_constants(
    operands: Operands, attributes: Attributes, grad_layout: layouts.Layout | None = None
) -> dict[str, Any]:
    """Return the arguments that the forward and backward kernels have in common."""
    is_packed = attributes.act_method in GATED
    n_cols = layouts.get_width(operands.x) // (2 if is_packed else 1)
    x_layout, up_layout = map(layouts.get_matrix_layout, (operands.x, operands.up))
    is_float64 = attributes.compute_dtype == torch.float64
    vectors = "bias", "dequant_scales", "shift", "smooth", "row_scales"
    return {
        **{f"{name}_axes": layouts.get_vector_axes(getattr(operands, name)) for name in vectors},
        "x_layout": x_layout,
        "up_layout": up_layout,
        "n_cols": n_cols,
        "ACTIVATION": getattr(activations, get_base_name(attributes.act_method)),
        "FAST": get_result_dtype(attributes).itemsize <= 2 and not is_float64,
        "PACKED": is_packed,
        "COMPUTE_DTYPE": COMPUTE_DTYPES[get_compute_dtype(attributes.compute_dtype)],
        "ALIGN": layouts.compute_alignment(n_cols, x_layout, up_layout, grad_layout),
    }


def _try_flatten_rows(constants: dict[str, Any], tensors: Sequence[Any], min_rows: int) -> RowShape:
    """Flatten the rows of the full-size `tensors` if that widens loads, and update `constants`.

    The rows stay as they are if fewer than `min_rows` flattened rows would remain.
    """
    shape = RowShape(bucket_rows(math.prod(tensors[0].shape[:-1])), constants["n_cols"])
    is_aligned = constants["ALIGN"] * tensors[0].itemsize >= 16
    if is_aligned or constants["PACKED"] or constants["row_scales_axes"]:
        return shape
    is_contiguous = all(tensor is None or tensor.is_contiguous() for tensor in tensors)
    if not is_contiguous or not (flat := flatten_rows(shape.n_rows, shape.n_cols, 8, min_rows)):
        return shape
    for name, value in constants.items():
        if name.endswith("_layout"):
            constants[name] = value and layouts.Layout((flat.n_cols,), (1,))
        elif name.endswith("_axes"):
            constants[name] = flat.repeat_axes(value)
    constants.update(n_cols=flat.n_cols, ALIGN=8)
    return flat


def _build_forward_launch(
    device_info: DeviceInfo, operands: Operands, attributes: Attributes, epilogue: Epilogue
) -> Launch:
    x, constants = operands.x, _get_common_constants(operands, attributes)
    n_rows, n_cols = math.prod(x.shape[:-1]), constants["n_cols"]
    shape = RowShape(bucket_rows(n_rows), n_cols)
    size = "large" if device_info.is_saturated_by(x.nbytes // n_rows * shape.n_rows) else "small"
    is_transposed = layouts.is_transposed(constants["x_layout"], constants["up_layout"])
    default_key = "transposed" if is_transposed else size
    suffix = f"{attributes.act_method} {join_present_fields(operands)} to {epilogue.suffix}"
    tuning_key = TuningKey("bias_act_forward", default_key, suffix, x.dtype, n_cols, shape.n_rows)

    group_size, max_registers, n_stages = epilogue.dynamic_group_size, None, 1
    if epilogue.fits_tiles(MAX_TILED_GROUP_COLS):
        config = device_info.get_config(tuning_key)
        if not epilogue.has_positional_scales:
            shape = _try_flatten_rows(constants, (x, operands.up), min_rows=0)
        rows, cols = config.choose_tile(shape.n_rows, shape.n_cols, x.itemsize)
        if cols < group_size:
            rows, cols = max(rows * cols // group_size, 1), group_size
        mode, tiling = "tile", RowTiling(config.num_warps, 1, rows, cols)
        n_col_tiles = cdiv(shape.used_cols, cols)
    else:
        constants["ALIGN"] = align = math.gcd(constants["ALIGN"], group_size)
        wide_loads = layouts.has_wide_loads(x, constants["x_layout"], align)
        wide_loads &= layouts.has_wide_loads(operands.up, constants["up_layout"], align)
        registers = get_compute_dtype(attributes.compute_dtype).itemsize // 4  # per element
        registers *= 1 if x.itemsize == 2 and not constants["PACKED"] else 2
        tuning_key = tuning_key._replace(
            kernel="bias_act_forward_rows", default_key="any", n_cols=group_size
        )
        _, resident_tiling = row_tiling.choose_row_tiling(
            device_info, tuning_key, registers, max_warps=16, wide_loads=wide_loads
        )
        mode = "single_pass" if resident_tiling else "multi_pass"
        tiling, n_col_tiles = resident_tiling or MULTI_PASS_TILING, n_cols // group_size
        uses_few_registers = wide_loads and registers == 1
        max_registers = row_tiling.get_register_limit(tiling.num_warps, uses_few_registers)
        if resident_tiling and wide_loads:
            pipelined = [t for t in operands._replace(row_scales=None) if t is not None]
            n_bytes = sum(t.itemsize for t in pipelined) * (2 if constants["PACKED"] else 1)
            n_stages = row_tiling.choose_exclusive_stages(device_info, tiling, n_bytes)
    n_blocks = device_info.multiprocessors if n_stages > 1 else None
    qmax = float(attributes.quant_max_bound)

    def compute_sizes(runtime_args: RuntimeArgs) -> dict[str, Any]:
        rows, last_cols = shape.resize_rows(runtime_args.scale_count(n_rows))
        return {
            "n_programs": min(cdiv(rows, tiling.rows), n_blocks or rows) * n_col_tiles,
            "n_rows": rows,
            "last_cols": last_cols,
            "multiplier": runtime_args.scalars.get("quant_scale", attributes.quant_scale) * qmax,
        }

    constants |= tiling.get_constants() | epilogue.get_constants(n_cols, mode == "tile")
    constants.update(n_col_tiles=n_col_tiles, n_blocks=n_blocks)
    constants.update(REDUCTION_MODE=mode, N_STAGES=n_stages)
    return Launch(bias_act_forward, compute_sizes, tiling.num_warps, max_registers, **constants)


def plan_fused(
    device_info: DeviceInfo,
    names: Sequence[str],
    operands: Operands,
    attributes: Attributes,
    epilogue: Epilogue,
) -> Plan:
    """Return a plan that takes the result, its scales, and the `operands` listed in `names`."""
    launch = _build_forward_launch(device_info, operands, attributes, epilogue)
    run = plan_outputs(device_info, launch, ("out", "quant_scales", *names), {})
    return Plan(run, supports_dynamic_rows=True)


def plan_forward(
    device_info: DeviceInfo,
    names: Sequence[str],
    operands: Operands,
    attributes: Attributes,
    spec: TensorSpec,
) -> Plan:
    """Return a plan that takes the `operands` listed in `names` and returns a result of `spec`."""
    epilogue = Epilogue(suffix=str(spec.dtype))
    if quant_range := get_static_range(attributes):
        epilogue = epilogue._replace(encoding=make_encoding(device_info, quant_range))
    launch = _build_forward_launch(device_info, operands, attributes, epilogue)
    if not (view_as_storage := get_storage_view(device_info, spec.dtype)):
        run_directly = plan_outputs(device_info, launch, names, {"out": spec})
        return Plan(run_directly, supports_dynamic_rows=True)
    launch.bind_pointers("out", *names)
    allocate = device_info.make_allocator(spec)

    def run(runtime_args: RuntimeArgs, *tensors: Tensor | None) -> tuple[Tensor]:
        launch.run(runtime_args, view_as_storage(out := allocate(runtime_args)), *tensors)
        return (out,)

    return Plan(run, supports_dynamic_rows=True)


def plan_backward(
    device_info: DeviceInfo,
    names: Sequence[str],
    grad: Tensor,
    operands: Operands,
    attributes: Attributes,
    grad_specs: Any,
) -> Plan:
    """Plan the gradients in `grad_specs`, from `grad` and the `operands` listed in `names`."""
    x, grad_layout = operands.x, layouts.get_matrix_layout(grad)
    constants = _get_common_constants(operands, attributes, grad_layout)
    constants["out_grad_layout"] = grad_layout
    n_rows, n_cols = math.prod(grad.shape[:-1]), constants["n_cols"]
    # Every gradient but those of x and up is a reduction, with an accumulator tile in registers.
    n_sums = sum(map(bool, grad_specs._replace(x=None, up=None)))
    default_key = ("no_sums", "one_sum", "several_sums")[min(n_sums, 2)]
    if layouts.is_transposed(constants["x_layout"], constants["up_layout"], grad_layout):
        default_key = "transposed"
    suffix = f"{attributes.act_method} {join_present_fields(operands)}"
    key = TuningKey("bias_act_backward", default_key, suffix, x.dtype, n_cols, bucket_rows(n_rows))
    config, min_rows = device_info.get_config(key), output_plan.MIN_ROWS_PER_BLOCK if n_sums else 0
    shape = _try_flatten_rows(constants, (x, operands.up, grad), min_rows)
    tile_rows, tile_cols = config.choose_tile(shape.n_rows, shape.n_cols, x.itemsize)
    n_col_tiles = cdiv(shape.used_cols, tile_cols)

    n_blocks = 0  # without reductions, each program processes one tile
    if max_programs := config.programs_per_multiprocessor * device_info.multiprocessors:
        max_blocks = cdiv(max_programs, n_col_tiles)
        n_blocks = count_row_blocks(shape.n_rows, tile_rows, max_blocks)
    n_programs, max_registers = n_blocks * n_col_tiles, None
    if n_sums > 1 and len(constants["x_layout"].rows) > 1:  # row offsets then need divisions
        max_registers = row_tiling.get_register_limit(config.num_warps, uses_few_registers=False)

    def compute_sizes(runtime_args: RuntimeArgs) -> dict[str, Any]:
        rows, last_cols = shape.resize_rows(runtime_args.scale_count(n_rows))
        block_rows = count_rows_per_block(rows, tile_rows, n_blocks) if n_blocks else None
        return {
            "n_programs": n_programs or cdiv(rows, tile_rows) * n_col_tiles,
            "n_rows": rows,
            "last_cols": last_cols,
            "rows_per_program": block_rows,
        }

    constants.update(n_col_tiles=n_col_tiles, TILE_ROWS=tile_rows, TILE_COLS=tile_cols)
    launch = Launch(bias_act_backward, compute_sizes, config.num_warps, max_registers, **constants)
    per_column, has_row_scales = n_blocks * shape.n_flattened, bool(constants["row_scales_axes"])
    n_partials = dict.fromkeys(("bias_grad", "shift_grad", "smooth_grad"), per_column) | {
        "dequant_scales_grad": per_column if constants["dequant_scales_axes"] else n_programs,
        "row_scales_grad": n_col_tiles if has_row_scales else n_programs,
    }
    outputs = output_plan.get_gradient_outputs(grad_specs)
    dtype = get_compute_dtype(attributes.compute_dtype)
    run = plan_outputs(device_info, launch, ("out_grad", *names), outputs, n_partials, dtype)
    return Plan(run, supports_dynamic_rows=not (grad_specs.row_scales and has_row_scales))
