"""Connects the checks, reference and pointwise functions of `fused_elemwise_activation`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...dispatch.gradients import get_first_tensor, would_adopt_gradient
from ...dispatch.operator import Specs
from ...dispatch.schema import Fields, Tensors
from ...internals import TRITON_INSTALLED
from ...pointwise.function import PointwiseFunction
from ...pointwise.operator import PointwiseOperator
from ...reference.activations import DERIVATIVES_FROM_OUTPUT
from ...runtime.device import DeviceInfo
from ...runtime.plans import Plan
from ...runtime.precision import get_compute_dtype
from ...runtime.runtime_args import make_scalar_getter
from ...runtime.specs import TensorSpec
from . import reference
from .arguments import (
    Attributes,
    Operands,
    Results,
    Saved,
    check_arguments,
    compute_aligned_shape,
    get_mode,
    get_unary_name,
    is_unary_inner,
)

if TRITON_INSTALLED:
    from ...kernels import activations
    from . import kernels


def _make_function(
    function: Any, attributes: Attributes, dtype: torch.dtype, suffix: str = ""
) -> PointwiseFunction:
    name, mode = get_unary_name(attributes), get_mode(attributes)
    activation = None if name == "scale" else getattr(activations, name + suffix)
    constants = {"MODE": mode, "ACTIVATION": activation, "FAST": dtype.itemsize == 2}
    scalars = {"factor": make_scalar_getter("scale", attributes.scale)}
    return PointwiseFunction(function, get_compute_dtype(dtype), scalars, constants)


def _drop_unused_x(grads: Results, saved: Saved, attributes: Any) -> tuple[Saved, Attributes]:
    """Remove x from `saved` if only f(y) has a gradient, so that backward has the shape of y."""
    if grads.out is None and is_unary_inner(attributes):
        return saved._replace(x=None), attributes._replace(y_axis=0)
    return saved, attributes


class FusedElemwiseActivationOperator(PointwiseOperator[Operands, Attributes]):
    """As `fused_elemwise_activation`."""

    name = "fused_elemwise_activation"
    argument_names = "x y functor_list axis scale save_intermediate_out x_axis y_axis"
    operands, results, saved = Fields(Operands), Fields(Results), Fields(Saved)
    settings_type, n_derived_attributes = Attributes, 2
    dynamic_scalars = ("scale",)

    def check(self, operands: Operands, attributes: Attributes) -> Attributes:
        attributes = check_arguments(operands.x, operands.y, attributes)
        self.compute_result_shape(operands, attributes)
        return attributes

    def align_shape(self, name: str, shape: Sequence[int], rank: int, attributes: Any) -> Any:
        has_y_shape = name == "y" or (name == "intermediate" and is_unary_inner(attributes))
        first_axis = attributes.x_axis if name == "x" else attributes.y_axis if has_y_shape else 0
        return compute_aligned_shape(shape, first_axis, rank)

    def infer_contiguous_specs(self, operands: Operands, attributes: Attributes) -> Specs:
        (out,) = super().infer_contiguous_specs(operands, attributes)
        if not attributes.save_intermediate_out:
            return [out]
        return [out, TensorSpec(operands.y.shape, out.dtype) if is_unary_inner(attributes) else out]

    def make_views(self, fields: Any, shape: Sequence[int], attributes: Any, operands: Any) -> Any:
        views = super().make_views(fields, shape, attributes, operands)
        if view := views.get("intermediate"):
            views["intermediate"] = view._replace(count_once=True)
        return views

    def compute_reference(self, operands: Operands, attributes: Attributes) -> Sequence[Tensor]:
        return reference.compute_forward(operands.x, operands.y, attributes)

    def get_forward_function(self, operands: Operands, attributes: Attributes) -> PointwiseFunction:
        return _make_function(kernels.fused_forward, attributes, operands.x.dtype)

    def save_for_backward(self, ctx: Any, tensors: Tensors, outputs: Sequence[Tensor]) -> None:
        (x, y), grad_specs = tensors, ctx.grad_specs
        ctx.mode, name = get_mode(ctx.attributes), get_unary_name(ctx.attributes)
        ctx.may_share = not (would_adopt_gradient(x) or would_adopt_gradient(y))
        is_linear = name in ("scale", "identity")
        if ctx.mode == "f(x+y)" and name in DERIVATIVES_FROM_OUTPUT:
            ctx.save_for_backward(None, None, outputs[0])
            return
        is_product = "*" in ctx.mode
        saves_x = (is_product and grad_specs.y) or (ctx.mode.startswith("f") and not is_linear)
        needs_derivative = not is_linear and (grad_specs.y or ctx.mode != "x+f(y)")
        saves_y = (is_product and grad_specs.x) or needs_derivative
        ctx.save_for_backward(x if saves_x else None, y if saves_y else None, None)

    def compute_gradients(self, ctx: Any, grads: Any, compute: Callable[..., Any]) -> Any:
        dx, dy = ctx.grad_specs
        if ctx.mode.startswith("x") and grads.out is None:  # f(y) does not depend on x
            return compute(ctx, grads, ctx.grad_specs._replace(x=None))
        if ctx.may_share and ctx.mode == "x+f(y)" and dx and dx.shape == grads.out.shape:
            return Operands(grads.out, compute(ctx, grads, ctx.grad_specs._replace(x=None)).y)
        if ctx.may_share and ctx.mode == "f(x+y)" and dx and dx == dy:  # equal gradients
            gradient = compute(ctx, grads, ctx.grad_specs._replace(y=None)).x
            return Operands(gradient, gradient)
        return compute(ctx, grads, ctx.grad_specs)

    def get_backward_function(
        self, grads: Results, saved: Saved, attributes: Attributes, grad_specs: Any
    ) -> PointwiseFunction:
        dtype, suffix = get_first_tensor(grads).dtype, "" if saved.out is None else "_slope"
        return _make_function(kernels.fused_backward, attributes, dtype, suffix)

    def infer_gradient_specs(self, grads: Any, saved: Any, attributes: Any, grad_specs: Any) -> Any:
        saved, attributes = _drop_unused_x(grads, saved, attributes)
        return super().infer_gradient_specs(grads, saved, attributes, grad_specs)

    def plan_backward(
        self, device_info: DeviceInfo, grads: Any, saved: Saved, attributes: Attributes, specs: Any
    ) -> Plan:
        saved, attributes = _drop_unused_x(grads, saved, attributes)
        return super().plan_backward(device_info, grads, saved, attributes, specs)

    def compute_reference_gradients(
        self, grads: Results, saved: Saved, attributes: Attributes, grad_specs: Any
    ) -> Any:
        return reference.compute_gradients(grads, saved, attributes, grad_specs)
