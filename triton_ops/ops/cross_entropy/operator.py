"""Connects the argument checks, the references and the plans of the two losses."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ...dispatch.operator import Operator, Specs
from ...dispatch.schema import Fields, Tensors
from ...internals import TRITON_INSTALLED, is_transformed
from ...runtime.device import DeviceInfo
from ...runtime.plans import Plan
from ...runtime.precision import get_compute_dtype
from ...runtime.specs import TensorSpec
from . import arguments, reference
from .arguments import Attributes, LinearAttributes, LinearOperands, LinearSaved, Operands, Saved

if TRITON_INSTALLED:
    from . import linear_plan, plan

_ATTRIBUTES = "ignore_index reduction label_smoothing softcap logit_scale"


def _infer_loss_spec(x: Tensor, reduction: str) -> TensorSpec:
    return TensorSpec(x.shape[:-1] if reduction == "none" else (), get_compute_dtype(x.dtype))


class CrossEntropyOperator(Operator[Operands, Attributes]):
    """As `cross_entropy`, with the classes on the last axis of `input`."""

    name, argument_names = "cross_entropy", f"input target weight? {_ATTRIBUTES}"
    operands, saved, settings_type = Fields(Operands), Fields(Saved), Attributes

    def check(self, operands: Operands, attributes: Attributes) -> Attributes:
        arguments.check_operands(operands)
        return arguments.check_attributes(attributes)

    def infer_result_specs(self, operands: Operands, attributes: Attributes) -> Specs:
        return [_infer_loss_spec(operands.logits, attributes.reduction)]

    def infer_auxiliary_specs(self, operands: Operands, attributes: Attributes) -> Specs:
        reductions = ["none", "mean"] if attributes.reduction == "mean" else ["none"]
        return [_infer_loss_spec(operands.logits, reduction) for reduction in reductions]

    def compute_reference(self, operands: Operands, attributes: Attributes) -> Sequence[Tensor]:
        logits, target, weight = operands
        losses = reference.compute_losses(logits, target, weight, attributes)
        return [reference.reduce_losses(losses, target, weight, attributes)]

    def plan_forward(
        self, device_info: DeviceInfo, operands: Operands, attributes: Attributes, specs: Specs
    ) -> Plan:
        return plan.plan_forward(device_info, operands, attributes, specs)

    def save_for_backward(self, ctx: Any, tensors: Tensors, outputs: Sequence[Tensor]) -> None:
        if ctx.grad_specs.weight:  # the reference raises PyTorch's error
            ctx.used_kernels = False
        ctx.save_for_backward(*tensors, *[*outputs[1:], None, None][:2])

    def fill_saved_stats(self, saved: Any, attributes: Attributes) -> None:
        saved.log_sum_exp.copy_(reference.transform_logits(saved.logits, attributes).logsumexp(-1))
        if (total := saved.total_weight) is not None:
            targets = saved.target, saved.weight, attributes.ignore_index
            total.copy_(reference.compute_total_weight(*targets, total.dtype))

    def plan_backward(
        self, device_info: DeviceInfo, grads: Any, saved: Saved, attributes: Attributes, specs: Any
    ) -> Plan:
        return plan.plan_backward(device_info, grads.out, saved, attributes, specs.logits)

    def compute_reference_gradients(
        self, grads: Any, saved: Saved, attributes: Attributes, grad_specs: Any
    ) -> Tensors:
        return super().compute_reference_gradients(grads, saved[:3], attributes, grad_specs)


class LinearCrossEntropyOperator(Operator[LinearOperands, LinearAttributes]):
    """As `linear_cross_entropy`, with no autocast.

    `precomputed` lists the gradients that the forward pass computes, from "x", "linear_weight" and
    "linear_bias", separated by spaces. For any other, the backward pass recomputes the logits.
    """

    name = "linear_cross_entropy"
    argument_names = (
        f"input linear_weight target linear_bias? weight? {_ATTRIBUTES} chunk_size precomputed"
    )
    operands, saved, settings_type = Fields(LinearOperands), Fields(LinearSaved), LinearAttributes
    exposes_reference_to_compiler = False  # which would save the logits of every chunk

    def check(self, operands: LinearOperands, attributes: LinearAttributes) -> LinearAttributes:
        return arguments.check_linear_arguments(operands, attributes)

    def infer_result_specs(self, operands: LinearOperands, attributes: LinearAttributes) -> Specs:
        return [_infer_loss_spec(operands.x, attributes.reduction)]

    def infer_auxiliary_specs(self, operands: LinearOperands, attributes: Any) -> Specs:
        tensors = [getattr(operands, name) for name in attributes.precomputed.split()]
        return [TensorSpec(tensor.shape, get_compute_dtype(tensor.dtype)) for tensor in tensors]

    def compute_reference(self, operands: LinearOperands, attributes: Any) -> Sequence[Tensor]:
        return [reference.compute_linear_loss(operands, attributes)]

    def plan_forward(
        self, device_info: DeviceInfo, operands: LinearOperands, attributes: Any, specs: Specs
    ) -> Plan:
        return linear_plan.plan_forward(device_info, operands, attributes, specs)

    def prefers_function(self, tensors: Tensors) -> bool:
        """Prefer the Function, because autograd would save the logits of every chunk."""
        return isinstance(tensors[0], Tensor) and not is_transformed()

    def save_for_backward(self, ctx: Any, tensors: Tensors, outputs: Sequence[Tensor]) -> None:
        if ctx.grad_specs.weight:  # the reference raises PyTorch's error
            ctx.used_kernels = False
        gradients = dict(zip(ctx.attributes.precomputed.split(), outputs[1:], strict=False))
        ctx.save_for_backward(*tensors, *[gradients.get(n) for n in arguments.TRAINABLE_NAMES])

    def plan_backward(
        self, device_info: DeviceInfo, grads: Any, saved: LinearSaved, attributes: Any, specs: Any
    ) -> Plan:
        return linear_plan.plan_backward(device_info, grads.out, saved, attributes, specs)

    def compute_reference_gradients(
        self, grads: Any, saved: LinearSaved, attributes: LinearAttributes, grad_specs: Any
    ) -> Tensors:
        operands = LinearOperands(*saved[:5])
        return reference.compute_linear_gradients(grads.out, operands, attributes, grad_specs)
