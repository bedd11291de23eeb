"""Connects the argument checks, the reference and the plans."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ...dispatch.gradients import make_zero_placeholder
from ...dispatch.operator import Specs
from ...dispatch.schema import Fields, Tensors
from ...epilogue.operator import Producer
from ...internals import TRITON_INSTALLED, is_transformed
from ...runtime.device import DeviceInfo
from ...runtime.plans import Plan
from ...runtime.specs import TensorSpec
from . import reference
from .arguments import Attributes, Operands, check_arguments, get_result_width, is_linear

if TRITON_INSTALLED:
    from ...epilogue.plan import Epilogue
    from . import plan


class QuantizedLinearOperator(Producer[Operands, Attributes]):
    """As `quantized_linear`. It saves its input only if an activation follows."""

    name = "quantized_linear"
    argument_names = (
        "x weight scales zero_points? bias? up_weight? up_scales? up_zero_points? up_bias? smooth? "
        "x_scales? input_scale? input_smooth? "
        "act_method out_dtype weight_bits block_rows block_cols quantizes_input input_group"
    )
    operands, settings_type = Fields(Operands), Attributes
    exposes_reference_to_compiler = False

    def check(self, operands: Operands, attributes: Attributes) -> Attributes:
        return check_arguments(operands, attributes)

    def has_rows(self, name: str) -> bool:
        return name in ("x", "x_scales")

    def infer_result_specs(self, operands: Operands, attributes: Attributes) -> Specs:
        shape = (*operands.x.shape[:-1], get_result_width(operands, attributes))
        return [TensorSpec(shape, attributes.out_dtype)]

    def compute_reference(self, operands: Operands, attributes: Attributes) -> Sequence[Tensor]:
        return [reference.compute_unrounded(operands, attributes).to(attributes.out_dtype)]

    def compute_unrounded(self, operands: Operands, attributes: Attributes) -> Sequence[Tensor]:
        return [reference.compute_unrounded(operands, attributes)]

    def plan_forward(
        self, device_info: DeviceInfo, operands: Operands, attributes: Attributes, specs: Specs
    ) -> Plan:
        return plan.plan_forward(device_info, operands, attributes, specs[0])

    def plan_fused(
        self,
        device_info: DeviceInfo,
        operands: Operands,
        attributes: Attributes,
        epilogue: "Epilogue",
    ) -> Plan:
        return plan.plan_fused(device_info, operands, attributes, epilogue)

    def prefers_function(self, tensors: Tensors) -> bool:
        """Prefer the Function, because autograd would save a float copy of the weight."""
        return isinstance(tensors[0], Tensor) and not is_transformed()

    def save_for_backward(self, ctx: Any, tensors: Tensors, outputs: Sequence[Tensor]) -> None:
        operands = Operands(*tensors)
        if any(ctx.grad_specs._replace(x=None)):  # the kernels compute only x's gradient
            ctx.used_kernels = False
        elif is_linear(operands, ctx.attributes):
            operands = operands._replace(x=None)  # type: ignore[arg-type]
        ctx.save_for_backward(*operands)

    def plan_backward(
        self, device_info: DeviceInfo, grads: Any, saved: Any, attributes: Attributes, specs: Any
    ) -> Plan:
        return plan.plan_backward(device_info, grads.out, saved, attributes, specs.x)

    def compute_reference_gradients(
        self, grads: Any, saved: Operands, attributes: Attributes, grad_specs: Any
    ) -> Any:
        if saved.x is None:
            saved = saved._replace(x=make_zero_placeholder(grads.out, grad_specs.x.shape))
        return super().compute_reference_gradients(grads, saved, attributes, grad_specs)
