"""An operator's plan caches, and the conditions under which calls share a plan."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..runtime.device import DeviceInfo
from ..runtime.plans import Plan, PlanCache
from ..runtime.runtime_args import RuntimeArgs, Shape, split_shape_at_rows
from ..runtime.specs import TensorSpec
from .dynamic_scalars import CastsScalars
from .operator import Operator, Specs
from .passes import BackwardPass, ForwardPass, plan_pass
from .reference_call import check_call, run_reference
from .schema import AttributeValues, Tensors

# The tensors of a shape bucket are less than twice the size of those that it was planned for. Past
# 2 GB, Triton would choose 64-bit sizes, and on AMD 64-bit offsets.
MAX_SHARED_BYTES = 2**30


class ForwardMetadata(NamedTuple):
    """What an `autograd.Function` keeps from its forward pass, except the tensors."""

    attributes: Any
    grad_specs: Any
    n_results: int
    is_empty: bool


class _OperatorPlans(PlanCache):
    def __init__(self, operator: Operator, has_rows: Sequence[bool]) -> None:
        indices = {n: operator.settings_type._fields.index(n) for n in operator.dynamic_scalars}
        super().__init__(indices, has_rows)
        self.operator = operator

    def may_reuse(self, values: AttributeValues) -> bool:
        return not isinstance(self.operator, CastsScalars) or self.operator.may_reuse_plans(values)

    def supports_dynamic_scalars(self, x: Tensor) -> bool:
        return not isinstance(self.operator, CastsScalars) or x.is_floating_point()


class ForwardPlans(_OperatorPlans):
    """The `needs_grad` of a call is its `needs_input_grad`, or None if no backward pass follows."""

    def __init__(self, operator: Operator) -> None:
        names = [*operator.operands.names, "static_scales"][: len(operator.schema.tensors)]
        super().__init__(operator, [True, *map(operator.has_rows, names[1:])])

    def compute_metadata(
        self, tensors: Tensors, values: AttributeValues, needs_grad: Any
    ) -> ForwardMetadata:
        operator, needs_input_grad = self.operator, needs_grad or ()
        operands, attributes = check_call(operator, tensors, values)
        specs = operator.infer_result_specs(operands, attributes)
        if any(needs_input_grad) and operator.is_quantizing(attributes):
            raise RuntimeError("a quantized result has no gradient; call the public function")
        pairs = zip(tensors, needs_input_grad)  # noqa: B905
        grads = [TensorSpec(t.shape, t.dtype) if needs_grad else None for t, needs_grad in pairs]
        is_empty = any([size == 0 for size in specs[0].shape])  # noqa: C419
        return ForwardMetadata(attributes, operator.operands.unflatten(grads), len(specs), is_empty)

    def make_plan(
        self, device_info: DeviceInfo, tensors: Tensors, values: AttributeValues, needs_grad: Any
    ) -> Plan:
        operator, metadata = self.operator, self.compute_metadata(tensors, values, needs_grad)
        forward = ForwardPass(metadata.attributes, has_auxiliary_outputs=needs_grad is not None)
        specs = forward.infer_output_specs(operator, tensors)
        if metadata.is_empty:  # no kernel runs in either pass; the other results can be non-empty
            allocators = [device_info.make_allocator(spec) for spec in specs[metadata.n_results :]]

            def run_empty(runtime_args: RuntimeArgs, *tensors: Tensor | None) -> list[Tensor]:
                results = run_reference(operator, tensors, values)
                return results + [allocate(runtime_args) for allocate in allocators]

            return Plan(run_empty)
        plan = plan_pass(operator, forward, device_info, tensors)
        is_shared = plan.supports_dynamic_rows and _is_below_size_limit(tensors, specs)
        return Plan(plan.run, is_shared and self._accepts_any_rows(tensors, values, forward, specs))

    def _accepts_any_rows(
        self, tensors: Tensors, values: AttributeValues, forward: ForwardPass, specs: Specs
    ) -> bool:
        """Whether `check` accepts other row sizes, and the outputs have them on the same axes.

        This is false if a shape matches the rows by coincidence, as the bias of a square does.
        """
        rows = tuple(tensors[0].shape)[:-1]
        # Distinct, unusual sizes, whose product cannot overflow the byte count of a tensor.
        first_size = min(2 ** (30 // max(len(rows), 1)), 10006) + 1
        probe = RuntimeArgs(tuple(range(first_size, first_size + len(rows))), rows, {})
        if probe.n_rows > 2**32:
            return False
        resized = [
            t if t is None else TensorSpec(probe.replace_rows(tuple(t.shape)), t.dtype)
            for t in tensors
        ]
        inputs = [spec and spec.make_meta_tensor() for spec in resized]
        try:
            _, attributes = check_call(self.operator, inputs, values)
        except (TypeError, ValueError):
            return False
        shapes = [tuple(spec.shape) for spec in forward.infer_output_specs(self.operator, inputs)]
        return (
            attributes == forward.attributes
            and shapes == [probe.replace_rows(tuple(spec.shape)) for spec in specs]
            and shapes[0][: len(rows)] == probe.rows
        )


class BackwardPlans(_OperatorPlans):
    """A call's attribute `values` are already checked, and its `needs_grad` is `grad_specs`."""

    def __init__(self, operator: Operator) -> None:
        grads = [True] * len(operator.results.names)
        super().__init__(operator, [*grads, *map(operator.has_rows, operator.saved.names)])

    def remove_rows(self, needs_grad: Any, rows: Shape) -> Any:
        return tuple(
            [
                s and (split_shape_at_rows(tuple(s.shape), rows) or s.shape, s.dtype)
                for s in needs_grad
            ]
        )

    def make_plan(
        self, device_info: DeviceInfo, tensors: Tensors, values: AttributeValues, needs_grad: Any
    ) -> Plan:
        plan = plan_pass(self.operator, BackwardPass(values, needs_grad), device_info, tensors)
        specs = [spec for spec in needs_grad if spec]
        return Plan(plan.run, plan.supports_dynamic_rows and _is_below_size_limit(tensors, specs))


def _is_below_size_limit(tensors: Tensors, specs: Specs) -> bool:
    sizes = [math.prod(spec.shape) * spec.dtype.itemsize for spec in specs]
    for tensor in tensors:
        if tensor is not None:
            spans = [n * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True)]
            sizes.append(max(tensor.numel(), *spans, 0) * tensor.itemsize)
    return max(sizes) < MAX_SHARED_BYTES
