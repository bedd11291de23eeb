"""Selects the config and the grid of the cross-entropy kernels."""

import math
from typing import Any

from torch import Tensor

from ...dispatch.operator import Specs
from ...kernels.casts import COMPUTE_DTYPES
from ...runtime import layouts
from ...runtime.configs import TuningKey
from ...runtime.device import DeviceInfo
from ...runtime.launch import Launch, cdiv
from ...runtime.plans import Plan
from ...runtime.precision import get_compute_dtype
from ...runtime.runtime_args import RuntimeArgs
from ...runtime.specs import TensorSpec
from .arguments import Attributes, Operands, Saved
from .kernels import cross_entropy_reduce, cross_entropy_rows

# The online softmax rescales its sums once for this many tiles, which are loaded concurrently.
MAX_TILES_PER_ITERATION = 4


def _get_axes(tensor: Tensor | None) -> layouts.Axes | None:
    """Return the axes of `tensor`. Unlike `get_vector_axes`, a single element is still masked."""
    return None if tensor is None else layouts.get_vector_axes(tensor) or (1,)


def _get_target_constants(operands: Operands, attributes: Attributes) -> dict[str, Any]:
    return {
        "target_axes": _get_axes(operands.target),
        "weight_axes": _get_axes(operands.weight),
        "n_rows": operands.target.numel(),
        "n_cols": operands.logits.shape[-1],
        "ignore_index": attributes.ignore_index,
    }


def build_rows_launch(
    device_info: DeviceInfo,
    direction: str,
    operands: Operands,
    attributes: Attributes,
    out_grad: Tensor | None = None,
    log_sum_exp: Tensor | None = None,
) -> Launch:
    """Return the unbound launch of `cross_entropy_rows`. `direction` is its tuning variant."""
    logits, constants = operands.logits, _get_target_constants(operands, attributes)
    n_cols, is_capped = logits.shape[-1], attributes.softcap != math.inf
    suffix = "softcap" * is_capped
    config = device_info.get_config(
        TuningKey("cross_entropy", direction, suffix, logits.dtype, n_cols, None)
    )
    # The tile determines the order of summation, so it must not depend on the number of rows.
    min_cols = cdiv(n_cols, MAX_TILES_PER_ITERATION)
    tile_rows, tile_cols = config.choose_tile(2**31, min_cols, logits.itemsize)
    sizes = {"n_programs": cdiv(constants["n_rows"], tile_rows)}
    layout = layouts.get_matrix_layout(logits)
    return Launch(
        cross_entropy_rows,
        lambda runtime_args: sizes,
        config.num_warps,
        logits_layout=layout,
        log_sum_exp_axes=_get_axes(log_sum_exp) or (1,),
        out_grad_axes=layouts.get_vector_axes(out_grad),
        smoothing=attributes.label_smoothing,
        scale=attributes.logit_scale / (attributes.softcap if is_capped else 1),
        softcap=attributes.softcap if is_capped else 0.0,
        IS_SMOOTHED=attributes.label_smoothing != 0,
        IS_SCALED=is_capped or attributes.logit_scale != 1,
        IS_CAPPED=is_capped,
        COMPUTE_DTYPE=COMPUTE_DTYPES[get_compute_dtype(logits.dtype)],
        ALIGN=min(layouts.compute_alignment(n_cols, layout), tile_cols),
        TILE_ROWS=tile_rows,
        TILE_COLS=tile_cols,
        N_TILES=min(cdiv(n_cols, tile_cols), MAX_TILES_PER_ITERATION),
        **constants,
    )


def build_reduction_launch(operands: Operands, attributes: Attributes) -> Launch:
    """Return the unbound launch of `cross_entropy_reduce`, for a mean or a sum."""
    return Launch(
        cross_entropy_reduce,
        lambda runtime_args: {"n_programs": 1},
        num_warps=16,
        IS_MEAN=attributes.reduction == "mean",
        TILE_ROWS=4096,
        **_get_target_constants(operands, attributes),
    )


def plan_forward(
    device_info: DeviceInfo, operands: Operands, attributes: Attributes, specs: Specs
) -> Plan:
    """Plan the loss. `specs` may continue with the log-sum-exp, and then the total weight."""
    allocators = [device_info.make_allocator(spec) for spec in specs]
    rows = build_rows_launch(device_info, "forward", operands, attributes)
    rows.bind_pointers(*Operands._fields, "losses", *["log_sum_exp"][: len(specs) - 1])

    def run_unreduced(runtime_args: RuntimeArgs, *tensors: Any) -> list[Tensor]:
        outputs = [allocate(runtime_args) for allocate in allocators]
        rows.run(runtime_args, *tensors, *outputs)
        return outputs

    if attributes.reduction == "none":
        return Plan(run_unreduced)
    allocate_losses = device_info.make_allocator(TensorSpec(operands.target.shape, specs[0].dtype))
    reduction = build_reduction_launch(operands, attributes)
    reduction.bind_pointers(
        "losses", "target", "weight", "out", *["total_weight"] * (len(specs) == 3)
    )

    def run(runtime_args: RuntimeArgs, logits: Any, target: Any, weight: Any) -> list[Tensor]:
        outputs = [allocate(runtime_args) for allocate in allocators]
        losses = allocate_losses(runtime_args)
        rows.run(runtime_args, logits, target, weight, losses, *outputs[1:2])
        reduction.run(runtime_args, losses, target, weight, outputs[0], *outputs[2:])
        return outputs

    return Plan(run)


def plan_backward(
    device_info: DeviceInfo, grad: Tensor, saved: Saved, attributes: Attributes, spec: TensorSpec
) -> Plan:
    operands, allocate = Operands(*saved[:3]), device_info.make_allocator(spec)
    rows = build_rows_launch(device_info, "backward", operands, attributes, grad, saved.log_sum_exp)
    rows.bind_pointers("out_grad", *Saved._fields, "logits_grad")

    def run(runtime_args: RuntimeArgs, *tensors: Any) -> list[Tensor]:
        rows.run(runtime_args, *tensors, logits_grad := allocate(runtime_args))
        return [logits_grad]

    return Plan(run)
