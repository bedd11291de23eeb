"""`quantize` and `fake_quantize`, which run the `fused_bias_act` kernel with no activation."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...checks import FLOATS, check_tensor
from ...dispatch.gradients import needs_gradient, would_adopt_gradient
from ...dispatch.operator import Operator, Specs
from ...dispatch.schema import Fields, Tensors
from ...epilogue import reference
from ...epilogue.operator import QUANT_ARGUMENT_NAMES, NonDifferentiableOperator
from ...epilogue.quant_spec import (
    Quant,
    QuantSpec,
    check_quant_shape,
    check_quant_spec,
    compute_scales_shape,
    get_quant_range,
)
from ...epilogue.rounding_reference import make_safe_divisor, round_and_saturate
from ...internals import TRITON_INSTALLED
from ...pointwise.function import PointwiseFunction
from ...pointwise.iteration_space import make_view
from ...runtime.device import DeviceInfo
from ...runtime.plans import Plan
from ...runtime.precision import can_read_values, get_compute_dtype
from ...runtime.specs import TensorSpec
from ..bias_act import arguments as bias_act

if TRITON_INSTALLED:
    from ...epilogue.plan import make_encoding, plan_quantized
    from ...pointwise.plan import plan_map
    from ..bias_act.plan import plan_fused
    from .kernels import straight_through


class Operands(NamedTuple):
    x: Tensor
    static_scales: Tensor | None = None


class _QuantizeBase(Operator[Operands, QuantSpec]):
    argument_names = f"x static_scales? {QUANT_ARGUMENT_NAMES}"
    operands, settings_type = Fields(Operands), QuantSpec

    def has_rows(self, name: str) -> bool:
        return True

    def check(self, operands: Operands, attributes: QuantSpec) -> QuantSpec:
        x, quant_spec = operands.x, check_quant_spec(attributes)
        check_tensor("x", x, FLOATS)
        check_quant_shape(quant_spec, x.shape, operands.static_scales, x.device)
        return quant_spec

    def plan_forward(
        self, device_info: DeviceInfo, operands: Operands, attributes: QuantSpec, specs: Specs
    ) -> Plan:
        x, static = operands
        identity = bias_act.Operands(x), bias_act.Attributes("identity", x.dtype)
        fuse = functools.partial(plan_fused, device_info, ["x"], *identity)
        return plan_quantized(device_info, fuse, attributes, specs[0], static, source=x)


class QuantizeOperator(_QuantizeBase, NonDifferentiableOperator[Operands, QuantSpec]):
    name = "quantize"
    guards_scales = False  # calibration uses them as constants

    def infer_result_specs(self, operands: Operands, attributes: QuantSpec) -> Specs:
        shape, out = operands.x.shape, TensorSpec(operands.x.shape, attributes.dtype)
        if operands.static_scales is not None:
            return [out]
        return [out, TensorSpec(compute_scales_shape(attributes, shape), torch.float32)]

    def compute_reference(self, operands: Operands, attributes: QuantSpec) -> Sequence[Tensor]:
        x, static = operands
        return reference.quantize(x.to(get_compute_dtype(x.dtype)), static, attributes)


class FakeQuantizeOperator(_QuantizeBase):
    """As `fake_quantize`, with the fields of its `Quant`."""

    name = "fake_quantize"
    exposes_reference_to_compiler = False  # a compiler could round unlike `quantize`

    def check_public_call(self, operands: Operands, attributes: QuantSpec) -> None:
        defaults, fields = QuantSpec._field_defaults, attributes._asdict()
        # `Quant` rejects a field that would be ignored.
        Quant(**{name: value for name, value in fields.items() if value != defaults[name]})

    def infer_result_specs(self, operands: Operands, attributes: QuantSpec) -> Specs:
        return [TensorSpec(operands.x.shape, operands.x.dtype)]

    def compute_reference(self, operands: Operands, attributes: QuantSpec) -> Sequence[Tensor]:
        (source, static), quant_spec = operands, attributes
        x = source.to(get_compute_dtype(source.dtype))
        scales = reference.compute_dynamic_scales(x, quant_spec) if static is None else static
        x, scales = reference.align_scales(x, scales, quant_spec)
        divisor = make_safe_divisor(scales.detach()).to(x.dtype)
        quotient = x.detach() / divisor
        qdata = round_and_saturate(quotient, get_quant_range(quant_spec)).to(x.dtype)
        out = qdata * scales.to(x.dtype)
        if can_read_values(x) and not needs_gradient(operands):
            return [out.reshape(source.shape).to(source.dtype)]
        # `surrogate` cancels in the result, and supplies the straight-through derivatives.
        surrogate = x.nan_to_num(0, 0, 0)
        if static is not None:
            is_clipped = x.abs() >= divisor.abs() * get_quant_range(quant_spec).clip
            scaled = quotient.masked_fill(is_clipped, 0).nan_to_num(0) * scales.nan_to_num(0, 0, 0)
            surrogate = surrogate.masked_fill(is_clipped, 0) - scaled
        return [(out - (surrogate.detach() - surrogate)).reshape(source.shape).to(source.dtype)]

    def prefers_function(self, tensors: Tensors) -> bool:
        x, static = tensors  # with dynamic scales, the Function's backward pass is free
        return static is None and isinstance(x, Tensor) and can_read_values(x)

    def plan_forward(
        self, device_info: DeviceInfo, operands: Operands, attributes: QuantSpec, specs: Specs
    ) -> Plan:
        run, is_shared = super().plan_forward(device_info, operands, attributes, specs)
        return Plan(lambda runtime_args, x, static: run(runtime_args, x, static)[:1], is_shared)

    def save_for_backward(self, ctx: Any, tensors: Tensors, outputs: Sequence[Tensor]) -> None:
        x, static = tensors
        ctx.is_dynamic, ctx.must_copy = static is None, would_adopt_gradient(x)
        if not ctx.is_dynamic:
            ctx.save_for_backward(x, static)

    def compute_gradients(self, ctx: Any, grads: Any, compute: Callable[..., Any]) -> Any:
        if ctx.is_dynamic:  # dynamic scales never clip
            return Operands(grads.out.clone() if ctx.must_copy else grads.out)
        return compute(ctx, grads, ctx.grad_specs)

    def plan_backward(
        self, device_info: DeviceInfo, grads: Any, saved: Any, attributes: QuantSpec, specs: Any
    ) -> Plan:
        (x, static), quant_range = saved, get_quant_range(attributes)
        constants = {"QUANT": make_encoding(device_info, quant_range)}
        dtype, shape = get_compute_dtype(x.dtype), compute_scales_shape(attributes, x.shape)
        function = PointwiseFunction(straight_through, dtype, {"clip": quant_range.clip}, constants)
        views = [make_view(t) for t in (grads.out, x, specs.x)]
        views += [make_view(t, shape) for t in (static, specs.static_scales)]
        if attributes.per == "group":
            views = [v and v.split_groups(x.shape[-1], attributes.group_size) for v in views]
        grad, values, x_grad, scales, scales_grad = views
        inputs = {"out_grad": grad, "x": values, "scales": scales}
        return plan_map(device_info, function, inputs, [x_grad, scales_grad])
