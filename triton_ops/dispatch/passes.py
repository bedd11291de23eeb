"""A checked forward or backward call: everything that its plan depends on, except the tensors."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..runtime.device import DeviceInfo
from ..runtime.plans import Plan
from .operator import Operator, Specs
from .schema import Tensors


class ForwardPass(NamedTuple):
    """A forward call, whose `tensors` are the operands."""

    attributes: Any
    has_auxiliary_outputs: bool

    def infer_output_specs(self, operator: Operator, tensors: Tensors) -> Specs:
        arguments = operator.schema.unflatten_operands(tensors), self.attributes
        auxiliary = operator.infer_auxiliary_specs(*arguments) if self.has_auxiliary_outputs else ()
        return [*operator.infer_result_specs(*arguments), *auxiliary]

    def make_plan(self, operator: Operator, device_info: DeviceInfo, tensors: Tensors) -> Plan:
        operands = operator.schema.unflatten_operands(tensors)
        specs = self.infer_output_specs(operator, tensors)
        return operator.plan_forward(device_info, operands, self.attributes, specs)

    def compute_reference(self, operator: Operator, tensors: Tensors) -> Sequence[Tensor]:
        operands = operator.schema.unflatten_operands(tensors)
        return operator.compute_reference(operands, self.attributes)


class BackwardPass(NamedTuple):
    """A backward call, whose `tensors` are a gradient for each result, then the saved tensors."""

    attributes: Any
    grad_specs: Any  # the operands' named tuple, with the `TensorSpec` of each gradient to compute

    def get_arguments(self, operator: Operator, tensors: Tensors) -> tuple[Any, Any, Any, Any]:
        """Return the `grads`, `saved`, `attributes` and `grad_specs` of the operator's methods."""
        n_grads = len(operator.results.names)
        grads = operator.results.unflatten(tensors[:n_grads])
        saved = operator.saved.unflatten(tensors[n_grads:])
        return grads, saved, self.attributes, operator.infer_gradient_specs(grads, saved, *self)

    def infer_output_specs(self, operator: Operator, tensors: Tensors) -> Specs:
        return [spec for spec in self.get_arguments(operator, tensors)[-1] if spec]

    def make_plan(self, operator: Operator, device_info: DeviceInfo, tensors: Tensors) -> Plan:
        return operator.plan_backward(device_info, *self.get_arguments(operator, tensors))

    def compute_reference(self, operator: Operator, tensors: Tensors) -> Sequence[Tensor]:
        gradients = operator.compute_reference_gradients(*self.get_arguments(operator, tensors))
        return [gradient for gradient, spec in zip(gradients, self.grad_specs, strict=True) if spec]


Pass = ForwardPass | BackwardPass
# Each observer is called with the arguments of `plan_pass`, and can return a substitute plan.
observers: list[Callable[..., Plan | None]] = []


def plan_pass(operator: Operator, call: Pass, device_info: DeviceInfo, tensors: Tensors) -> Plan:
    for observer in observers:
        if substitute := observer(operator, call, device_info, tensors):
            return substitute
    return call.make_plan(operator, device_info, tensors)
