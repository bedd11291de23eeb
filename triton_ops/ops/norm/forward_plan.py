"""Selects the config and the grid of the norms' forward kernel."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...epilogue.plan import Epilogue
from ...kernels.casts import COMPUTE_DTYPES
from ...kernels.output_plan import plan_outputs
from ...reference.dropout import compute_keep_scale, compute_threshold
from ...runtime import layouts, row_tiling
from ...runtime.configs import TuningKey, join_present_fields
from ...runtime.device import DeviceInfo
from ...runtime.launch import Launch, cdiv
from ...runtime.plans import Plan, Run
from ...runtime.precision import get_compute_dtype
from ...runtime.row_tiling import MULTI_PASS_TILING
from ...runtime.runtime_args import RuntimeArgs, bucket_rows
from ...runtime.specs import TensorSpec
from .arguments import Normalization, Operands, split_shape
from .forward_kernels import norm_forward
from .statistics_kernels import Statistics


def get_common_constants(
    x: Tensor, dtype: torch.dtype, norm: Normalization, *matrix_layouts: layouts.Layout | None
) -> dict[str, Any]:
    """Return the arguments that the forward and backward kernels have in common."""
    _, n_cols = split_shape(x.shape, norm.n_axes)
    return {
        "n_cols": n_cols,
        "dropout_threshold": compute_threshold(norm.dropout_p),
        "keep_scale": compute_keep_scale(norm.dropout_p),
        "SUBTRACT_MEAN": norm.subtract_mean,
        "WEIGHT_OFFSET": norm.weight_offset,
        "COMPUTE_DTYPE": COMPUTE_DTYPES[dtype],
        "ALIGN": layouts.compute_alignment(n_cols, *matrix_layouts),
    }


def get_variant_suffix(norm: Normalization, tensors: Any) -> str:
    return f"{'layer' if norm.subtract_mean else 'rms'} {join_present_fields(tensors)}"


class _SplitLaunch(NamedTuple):
    """The two launches that normalize split rows, with the interface of a `Launch`."""

    statistics: Launch
    normalize: Launch
    allocate_splits: Run

    def bind_pointers(self, *names: str) -> None:
        self.statistics.bind_pointers("splits", *names)
        self.normalize.bind_pointers("splits", *names)

    def run(self, runtime_args: RuntimeArgs, *pointers: Tensor | None) -> None:
        splits = self.allocate_splits(runtime_args)
        self.statistics.run(runtime_args, splits, *pointers)
        self.normalize.run(runtime_args, splits, *pointers)


def _build_launch(
    device_info: DeviceInfo,
    operands: Operands,
    norm: Normalization,
    sum_spec: TensorSpec | None,
    epilogue: Epilogue,
) -> Any:
    """Return a `Launch` of `norm_forward`, or a `_SplitLaunch` if the rows are split."""
    x, group_size = operands.x, epilogue.dynamic_group_size
    x_layout = layouts.get_matrix_layout(x, -norm.n_axes)
    residual_layout = layouts.get_matrix_layout(operands.residual, -norm.n_axes)
    dtype = get_compute_dtype((sum_spec or x).dtype)
    constants = get_common_constants(x, dtype, norm, x_layout, residual_layout)
    n_rows, n_cols = math.prod(x.shape[: -norm.n_axes]), constants["n_cols"]
    wide_loads = layouts.has_wide_loads(x, x_layout, constants["ALIGN"])
    wide_loads &= layouts.has_wide_loads(operands.residual, residual_layout, constants["ALIGN"])
    registers_per_element = dtype.itemsize // 4 * (2 if sum_spec else 1)
    suffix = f"{get_variant_suffix(norm, operands)} {epilogue.suffix}"
    # The key omits the row count, because a different tiling would change the summation order.
    tuning_key = TuningKey("norm_forward", "any", suffix, x.dtype, n_cols, None)
    _, resident_tiling = row_tiling.choose_row_tiling(
        device_info, tuning_key, registers_per_element, max_warps=16, wide_loads=wide_loads
    )
    group_cols = 0
    if not epilogue.fits_tiles((resident_tiling or MULTI_PASS_TILING).cols):
        constants["ALIGN"] = math.gcd(constants["ALIGN"], group_size)
        group_cols = min(1 << (group_size - 1).bit_length(), MULTI_PASS_TILING.cols)
        resident_tiling = resident_tiling if group_size == n_cols else None
    tiling = resident_tiling or MULTI_PASS_TILING
    n_splits, split_cols = (1, n_cols) if group_cols else row_tiling.split_row(n_cols)
    for name in ("weight", "bias", "input_bias", "dequant_scales", "row_scales"):
        constants[f"{name}_axes"] = layouts.get_vector_axes(getattr(operands, name))

    def compute_sizes(runtime_args: RuntimeArgs) -> dict[str, int]:
        actual_rows = runtime_args.scale_count(n_rows)
        return {"n_programs": cdiv(actual_rows, tiling.rows) * n_splits, "n_rows": actual_rows}

    make_launch = functools.partial(
        Launch,
        norm_forward,
        compute_sizes,
        tiling.num_warps,
        row_tiling.get_register_limit(tiling.num_warps, wide_loads and dtype.itemsize == 4),
        x_layout=x_layout,
        residual_layout=residual_layout,
        eps=norm.eps,
        split_cols=split_cols,
        n_splits=n_splits,
        GROUP_COLS=group_cols,
        **epilogue.get_constants(n_cols, not group_cols, norm.n_axes),
        **tiling.get_constants(),
        **constants,
    )
    if n_splits == 1:
        return make_launch(REDUCTION_MODE="single_pass" if resident_tiling else "multi_pass")
    splits_spec = TensorSpec((bucket_rows(n_rows), n_splits, len(Statistics._fields)), dtype)
    statistics, normalize = [
        make_launch(REDUCTION_MODE=mode) for mode in ("statistics", "normalize")
    ]
    allocate = device_info.make_allocator(splits_spec, has_dynamic_rows=False)
    return _SplitLaunch(statistics, normalize, allocate)


def plan_fused(
    device_info: DeviceInfo,
    names: Sequence[str],
    operands: Operands,
    norm: Normalization,
    outputs: dict[str, TensorSpec],
    epilogue: Epilogue,
) -> Plan:
    """Plan a norm with a quantizing `epilogue`. `outputs` excludes the quantized result."""
    launch = _build_launch(device_info, operands, norm, outputs.get("summed"), epilogue)
    run = plan_outputs(device_info, launch, ("out", "quant_scales", *names), outputs)
    return Plan(run, supports_dynamic_rows=norm.n_axes == 1)


def plan_forward(
    device_info: DeviceInfo,
    names: Sequence[str],
    operands: Operands,
    norm: Normalization,
    outputs: dict[str, TensorSpec],
) -> Plan:
    """Plan a norm that takes the `operands` listed in `names` and returns `outputs`."""
    launch = _build_launch(device_info, operands, norm, outputs.get("summed"), Epilogue())
    run = plan_outputs(device_info, launch, names, outputs)
    return Plan(run, supports_dynamic_rows=norm.n_axes == 1)
