"""Connects the argument checks, the reference and the plans."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ...checks import FLOATS, check_choice, check_number, check_shape, check_tensor
from ...dispatch.chunked_reference import RowWiseOperator, ShardAxes
from ...dispatch.operator import Specs
from ...dispatch.schema import Fields
from ...epilogue.operator import Producer
from ...internals import TRITON_INSTALLED
from ...reference.activations import GATED, UNGATED_NAMES
from ...reference.scale_and_bias import get_scales_axes
from ...runtime.device import DeviceInfo
from ...runtime.plans import Plan
from ...runtime.specs import TensorSpec
from . import reference
from .arguments import (
    Attributes,
    GatedAttributes,
    Operands,
    check_arguments,
    compute_result_shape,
    get_result_dtype,
)

if TRITON_INSTALLED:
    from ...epilogue.plan import Epilogue
    from . import plan


class FusedBiasActOperator(RowWiseOperator[Operands, Any], Producer[Operands, Any]):
    """As `fused_bias_act`. It saves only its inputs."""

    name = "fused_bias_act"
    argument_names = (
        "x bias? dequant_scales? shift? smooth? row_scales? "
        "act_method compute_dtype quant_scale quant_round_type quant_max_bound quant_min_bound"
    )
    operands = Fields(Operands, "x", "bias", "dequant_scales", "shift", "smooth", "row_scales")
    settings_type: Any = Attributes
    dynamic_scalars: Sequence[str] = ("quant_scale",)
    per_row = ("x", "up", "row_scales", "out")

    def get_kernel_attributes(self, operands: Operands, attributes: Any) -> Attributes:
        return attributes

    def check(self, operands: Operands, attributes: Any) -> Any:
        return check_arguments(operands, attributes)

    def is_quantizing(self, attributes: Any) -> bool:
        return check_number("quant_scale", attributes.quant_scale) > 0

    def get_shard_axes(self, operands: Operands, attributes: Any, axis: int) -> ShardAxes:
        is_column = axis == operands.x.ndim - 1
        if is_column and attributes.act_method in GATED:
            return None  # the gate and up halves would be on different ranks
        vectors = dict.fromkeys(("bias", "shift", "smooth"), 0 if is_column else None)
        return {"x": axis, "up": axis, **vectors, **get_scales_axes(operands, axis, is_column)}

    def infer_result_specs(self, operands: Operands, attributes: Any) -> Specs:
        attributes = self.get_kernel_attributes(operands, attributes)
        shape = compute_result_shape(operands.x, attributes)
        return [TensorSpec(shape, get_result_dtype(attributes))]

    def compute_reference(self, operands: Operands, attributes: Any) -> Sequence[Tensor]:
        return [
            reference.compute_bias_act(operands, self.get_kernel_attributes(operands, attributes))
        ]

    def compute_unrounded(self, operands: Operands, attributes: Any) -> Sequence[Tensor]:
        return [
            reference.compute_unrounded(operands, self.get_kernel_attributes(operands, attributes))
        ]

    def plan_forward(
        self, device_info: DeviceInfo, operands: Operands, attributes: Any, specs: Specs
    ) -> Plan:
        attributes = self.get_kernel_attributes(operands, attributes)
        return plan.plan_forward(device_info, self.operands.names, operands, attributes, specs[0])

    def plan_fused(
        self, device_info: DeviceInfo, operands: Operands, attributes: Any, epilogue: "Epilogue"
    ) -> Plan:
        attributes = self.get_kernel_attributes(operands, attributes)
        return plan.plan_fused(device_info, self.operands.names, operands, attributes, epilogue)

    def plan_backward(
        self, device_info: DeviceInfo, grads: Any, saved: Operands, attributes: Any, specs: Any
    ) -> Plan:
        names, attributes = self.operands.names, self.get_kernel_attributes(saved, attributes)
        return plan.plan_backward(device_info, names, grads.out, saved, attributes, specs)


class GatedActOperator(FusedBiasActOperator):
    """As `gated_act`. It saves only its inputs."""

    name, argument_names = "gated_act", "gate up act_method"
    operands = Fields(Operands, "x", "up")

    settings_type, dynamic_scalars = GatedAttributes, ()

    def get_kernel_attributes(self, operands: Operands, attributes: GatedAttributes) -> Attributes:
        return Attributes(attributes.act_method, operands.x.dtype)

    def check(self, operands: Any, attributes: GatedAttributes) -> GatedAttributes:
        gate, up = operands.x, operands.up
        check_tensor("gate", gate, FLOATS)
        check_tensor("up", up, (gate.dtype,), gate.device)
        check_shape("up", up, tuple(gate.shape))
        check_choice("act_method", attributes.act_method, UNGATED_NAMES)
        return attributes

    def is_quantizing(self, attributes: GatedAttributes) -> bool:
        return False
