"""Two or three quantized layers with one input, such as an attention's q, k and v projections."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ...dispatch.dispatcher import Dispatcher
from ...dispatch.operator import Operator, Specs
from ...dispatch.schema import Fields, Tensors
from ...internals import TRITON_INSTALLED
from ...runtime.device import DeviceInfo
from ...runtime.plans import Plan
from .api import LINEAR
from .arguments import Attributes, GroupOperands, split_layers

if TRITON_INSTALLED:
    from .group_plan import plan_group


class GroupResults(NamedTuple):
    out: Tensor
    second_out: Tensor
    third_out: Tensor | None


class LinearGroupOperator(Operator[GroupOperands, Attributes]):
    """Returns the result of `quantized_linear` for each layer. For small M, that is one launch."""

    name = "quantized_linear_group"
    argument_names = (
        "x x_scales? weight scales zero_points? bias? "
        "second_weight second_scales second_zero_points? second_bias? "
        "third_weight? third_scales? third_zero_points? third_bias? "
        "act_method out_dtype weight_bits block_rows block_cols quantizes_input input_group"
    )
    operands, results, settings_type = Fields(GroupOperands), Fields(GroupResults), Attributes
    exposes_reference_to_compiler = False

    def check(self, operands: GroupOperands, attributes: Attributes) -> Attributes:
        checked = [LINEAR.operator.check(layer, attributes) for layer in split_layers(operands)]
        return checked[0]

    def has_rows(self, name: str) -> bool:
        return LINEAR.operator.has_rows(name)

    def infer_result_specs(self, operands: GroupOperands, attributes: Attributes) -> Specs:
        infer_specs = LINEAR.operator.infer_result_specs
        return [infer_specs(layer, attributes)[0] for layer in split_layers(operands)]

    def compute_reference(self, operands: GroupOperands, attributes: Any) -> Sequence[Tensor]:
        compute = LINEAR.operator.compute_reference
        return [compute(layer, attributes)[0] for layer in split_layers(operands)]

    def plan_forward(
        self, device_info: DeviceInfo, operands: GroupOperands, attributes: Attributes, specs: Specs
    ) -> Plan:
        return plan_group(device_info, operands, attributes, specs)

    def save_for_backward(self, ctx: Any, tensors: Tensors, outputs: Sequence[Tensor]) -> None:
        ctx.used_kernels = False  # a group is for inference, so its backward pass is the reference
        ctx.save_for_backward(*tensors)

    def plan_backward(self, *args: Any, **kwargs: Any) -> Plan:
        raise RuntimeError(f"{self.name} has no backward kernel")


LINEAR_GROUP = Dispatcher(LinearGroupOperator())
