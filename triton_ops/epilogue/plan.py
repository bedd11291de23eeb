"""Planning of a quantized result: its buffers, and the passes that compute its scales."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..checks import FP8
from ..pointwise.function import PointwiseFunction
from ..pointwise.iteration_space import View, make_view
from ..pointwise.plan import plan_map
from ..runtime.device import DeviceInfo
from ..runtime.layouts import Layout, merge_axes
from ..runtime.plans import Plan
from ..runtime.row_tiling import MAX_UNSPLIT_COLS
from ..runtime.runtime_args import RuntimeArgs, bucket_rows
from ..runtime.specs import TensorSpec
from .kernels import least_scale
from .quant_spec import QuantSpec, compute_scales_shape, get_quant_range
from .rounding_reference import QuantRange


class Encoding(NamedTuple):
    """The compile-time description of a quantized result: a kernel's `QUANT` argument."""

    dtype: str  # the name of the torch dtype
    low: float
    high: float
    ties_away: bool
    has_fp8_cast: bool  # whether the hardware rounds to fp8; otherwise the kernel encodes it
    is_dynamic: bool = False
    group_size: int = 1  # columns per scale, or 0 if a group does not fit in a tile


class Epilogue(NamedTuple):
    """The quantization parameters for a producer's launch."""

    encoding: Encoding | None = None
    dynamic_group_size: int = 0  # adjacent columns per dynamic scale, or 0 without dynamic scales
    static_scales: View | None = None  # has every axis of the result
    suffix: str = ""  # for the `TuningKey`

    @property
    def has_positional_scales(self) -> bool:
        """Whether an element's scale depends on its row or its column."""
        return bool(
            self.dynamic_group_size or (self.static_scales and any(self.static_scales.strides))
        )

    def fits_tiles(self, max_cols: int) -> bool:
        """Return whether a power-of-two tile of up to `max_cols` columns holds whole groups."""
        group_size = self.dynamic_group_size
        return group_size <= max_cols and group_size & (group_size - 1) == 0

    def get_constants(
        self, n_cols: int, groups_fit_tile: bool, n_col_axes: int = 1
    ) -> dict[str, Any]:
        """Return the kernel's arguments. Unless `groups_fit_tile`, it loops over each group."""
        layout, encoding = None, self.encoding
        if self.static_scales:
            sizes, strides = self.static_scales.sizes, self.static_scales.strides
            rows, cols = (
                merge_axes(sizes[axes], strides[axes]) if any(strides[axes]) else ()
                for axes in (slice(-n_col_axes), slice(-n_col_axes, None))
            )
            layout = Layout(rows, cols)
        if encoding and self.dynamic_group_size:
            encoding = encoding._replace(
                group_size=self.dynamic_group_size if groups_fit_tile else 0
            )
        return {
            "quant_layout": layout,
            "group_cols": self.dynamic_group_size,
            "n_groups": n_cols // (self.dynamic_group_size or n_cols),
            "QUANT": encoding,
        }


def make_encoding(device_info: DeviceInfo, quant_range: QuantRange, **fields: Any) -> Encoding:
    dtype, low, high, ties_away = quant_range
    name = str(dtype).removeprefix("torch.")
    return Encoding(name, low, high, ties_away, device_info.supports_fp8_cast, **fields)


def get_storage_view(
    device_info: DeviceInfo, dtype: torch.dtype
) -> Callable[[Tensor], Tensor] | None:
    """Return a function that views a result of `dtype` as bytes, or None if none is needed."""
    needs_view = dtype in FP8 and not device_info.supports_fp8_cast
    return (lambda out: out.view(torch.uint8)) if needs_view else None


def plan_quantized(
    device_info: DeviceInfo,
    plan_fused: Callable[[Epilogue], Plan],
    quant_spec: QuantSpec,
    spec: TensorSpec,
    static_scales: Tensor | None,
    source: Tensor | None = None,
) -> Plan:
    """Plan a producer with a quantized first result of `spec`.

    The plan takes the producer's tensors, then `static_scales`, and returns the results of a
    `QuantizingOperator`. If `spec.dtype` is a float of 16 bits or more, the values are dequantized
    again. `source` is the producer's only tensor, if the producer just copies it.
    """
    shape, quant_range = tuple(spec.shape) or (1,), get_quant_range(quant_spec)
    scales_shape, is_per_group = compute_scales_shape(quant_spec, shape), quant_spec.per == "group"
    allocate, as_bytes = device_info.make_allocator(spec), get_storage_view(device_info, spec.dtype)
    scales_spec = TensorSpec(compute_scales_shape(quant_spec, spec.shape), torch.float32)
    suffix = f"{spec.dtype} per {quant_spec.per}"
    group_size = quant_spec.group_size if is_per_group else 1

    def plan_dynamic(dynamic_group_size: int) -> Plan:
        encoding = make_encoding(device_info, quant_range, is_dynamic=True)
        return plan_fused(Epilogue(encoding, dynamic_group_size, suffix=f"dynamic {suffix}"))

    def plan_static(scales: Tensor | TensorSpec) -> Plan:
        view = make_view(scales, scales_shape or [1] * len(shape))
        view = view._replace(sizes=scales_shape if is_per_group else shape)
        encoding = make_encoding(device_info, quant_range, group_size=group_size)
        return plan_fused(Epilogue(encoding, static_scales=view, suffix=suffix))

    # Per-channel scales may have one of the row axes without the others.
    supports_dynamic_rows = quant_spec.per != "channel"
    if static_scales is not None:
        write, write_supports_dynamic_rows = plan_static(static_scales)

        def run_static(runtime_args: RuntimeArgs, *tensors: Any) -> tuple[Tensor, ...]:
            out, (*operands, scales) = allocate(runtime_args), tensors
            return out, *write(runtime_args, as_bytes(out) if as_bytes else out, scales, *operands)

        return Plan(run_static, supports_dynamic_rows and write_supports_dynamic_rows)

    # Per-channel scales along a matrix's first axis are per-token scales.
    is_per_token = scales_shape == (*shape[:-1], 1)
    # A few very wide rows would get only one program each. Both paths compute the same absmax.
    if source is not None and shape[-1] > MAX_UNSPLIT_COLS:
        is_per_token &= bucket_rows(math.prod(shape[:-1])) >= device_info.multiprocessors
    if is_per_group or is_per_token:
        write, write_supports_dynamic_rows = plan_dynamic(group_size if is_per_group else shape[-1])
        allocate_scales, reduce = device_info.make_allocator(scales_spec), None
    else:
        write, write_supports_dynamic_rows = plan_static(scales_spec)
        plan = _plan_scales(device_info, plan_dynamic, shape, scales_spec, quant_range.high, source)
        reduce = plan.run
        supports_dynamic_rows &= plan.supports_dynamic_rows

    def run(runtime_args: RuntimeArgs, *tensors: Any) -> tuple[Tensor, ...]:
        out, operands = allocate(runtime_args), tensors[:-1]
        scales = reduce(runtime_args, *operands)[0] if reduce else allocate_scales(runtime_args)
        other_results = write(runtime_args, as_bytes(out) if as_bytes else out, scales, *operands)
        return out, *other_results, scales

    return Plan(run, supports_dynamic_rows and write_supports_dynamic_rows)


def _plan_scales(
    device_info: DeviceInfo,
    plan_dynamic: Callable[[int], Plan],
    shape: Sequence[int],
    scales_spec: TensorSpec,
    qmax: float,
    source: Tensor | None,
) -> Plan:
    """Plan scales that span rows, as the maximum of the finer scales from a first pass."""

    def plan_maximum(values: Tensor | TensorSpec, qmax: float) -> Plan:
        function = PointwiseFunction(least_scale, torch.float32, constants={"QMAX": qmax})
        inputs, outputs = {"x": make_view(values)}, [make_view(scales_spec)]
        return plan_map(device_info, function, inputs, outputs, reduce_absmax=True)

    if source is not None:
        return plan_maximum(source, qmax)

    group_size = 1 if math.prod(scales_spec.shape[-1:]) > 1 else shape[-1]
    fine_spec = TensorSpec((*shape[:-1], shape[-1] // group_size), torch.float32)
    first_pass, second_pass = plan_dynamic(group_size), plan_maximum(fine_spec, 1.0)
    allocate = device_info.make_allocator(fine_spec)

    def run(runtime_args: RuntimeArgs, *tensors: Any) -> list[Tensor]:
        first_pass.run(runtime_args, None, fine_scales := allocate(runtime_args), *tensors)
        return second_pass.run(runtime_args, fine_scales)

    return Plan(run, first_pass.supports_dynamic_rows and second_pass.supports_dynamic_rows)
