"""The reference of `apply_rotary_embedding`, connected to its checks and its plan."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...dispatch.gradients import make_zero_placeholder
from ...dispatch.operator import Operator, Specs
from ...dispatch.schema import Fields, Tensors
from ...internals import TRITON_INSTALLED
from ...runtime.device import DeviceInfo
from ...runtime.plans import Plan
from ...runtime.precision import get_compute_dtype
from ...runtime.specs import TensorSpec
from .arguments import Attributes, Operands, Results, check_arguments

if TRITON_INSTALLED:
    from .plan import plan_rotation


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Return the rotary embedding of `x`, in PyTorch operators and the dtype of their promotion."""
    rotated, unrotated = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
    if interleaved:
        swapped = torch.stack([-rotated[..., 1::2], rotated[..., ::2]], -1).reshape(rotated.shape)
    else:
        first, second = rotated.chunk(2, -1)
        swapped = torch.cat([-second, first], -1)
    rotated = rotated * cos.unsqueeze(1) + swapped * sin.unsqueeze(1)
    return torch.cat([rotated, unrotated], -1) if unrotated.shape[-1] else rotated


def _make_spec(shape: Sequence[int], dtype: torch.dtype, attributes: Attributes) -> TensorSpec:
    return TensorSpec(shape, dtype, axis_order=(0, 2, 1, 3) if attributes.is_token_major else None)


class RotaryEmbeddingOperator(Operator[Operands, Attributes]):
    """As `apply_rotary_embedding`. It saves only `cos` and `sin`, unless they need a gradient."""

    name = "rotary_embedding"
    argument_names = "query key? cos sin interleaved out_dtype is_token_major"
    operands, results = Fields(Operands), Fields(Results)
    settings_type, n_derived_attributes = Attributes, 1

    def check(self, operands: Operands, attributes: Attributes) -> Attributes:
        return check_arguments(operands, attributes)

    def get_public_name(self, attributes: Attributes) -> str:
        return "apply_rotary_embedding"

    def infer_result_specs(self, operands: Operands, attributes: Attributes) -> Specs:
        inputs = [x for x in operands[:2] if x is not None]
        return [_make_spec(x.shape, attributes.out_dtype, attributes) for x in inputs]

    def compute_reference(self, operands: Operands, attributes: Attributes) -> Sequence[Tensor]:
        (query, key, cos, sin), (interleaved, out_dtype, _) = operands, attributes
        dtype = get_compute_dtype(query.dtype, out_dtype, cos.dtype, sin.dtype)
        inputs = [x.to(dtype) for x in (query, key) if x is not None]
        return [rotate(x, cos, sin, interleaved).to(out_dtype) for x in inputs]

    def apply_memory_format(self, results: Any, operands: Any, attributes: Any) -> list[Tensor]:
        pairs = zip(results, self.infer_result_specs(operands, attributes), strict=True)
        return [t if t.stride() == s.strides else s.make_empty(t).copy_(t) for t, s in pairs]

    def plan_forward(
        self, device_info: DeviceInfo, operands: Operands, attributes: Attributes, specs: Specs
    ) -> Plan:
        return plan_rotation(device_info, operands, specs, attributes.interleaved, False)

    def save_for_backward(self, ctx: Any, tensors: Tensors, outputs: Sequence[Tensor]) -> None:
        if ctx.grad_specs.cos or ctx.grad_specs.sin:  # the kernel does not compute these
            ctx.used_kernels = False
            ctx.save_for_backward(*tensors)
        else:
            ctx.save_for_backward(None, None, *tensors[2:])

    def compute_gradients(self, ctx: Any, grads: Results, compute: Callable[..., Any]) -> Operands:
        specs = ctx.grad_specs
        query, key = [spec if grad is not None else None for spec, grad in zip(specs, grads)]  # noqa: B905
        return compute(ctx, grads, specs._replace(query=query, key=key))

    def infer_gradient_specs(self, grads: Any, saved: Any, attributes: Any, grad_specs: Any) -> Any:
        query, key = [s and _make_spec(s.shape, s.dtype, attributes) for s in grad_specs[:2]]
        return grad_specs._replace(query=query, key=key)

    def plan_backward(
        self, device_info: DeviceInfo, grads: Any, saved: Any, attributes: Attributes, specs: Any
    ) -> Plan:
        # The kernel's query is the first gradient that is needed, which may be the key's.
        first, second = (0, 1 if specs.key else 2) if specs.query else (1, 2)
        padded: Any = *grads, None
        operands = Operands(padded[first], padded[second], saved.cos, saved.sin)
        specs = [spec for spec in specs if spec]
        rotation = plan_rotation(device_info, operands, specs, attributes.interleaved, True).run

        def run(runtime_args: Any, *tensors: Any) -> Any:
            padded = *tensors[:2], None
            return rotation(runtime_args, padded[first], padded[second], *tensors[-2:])

        return Plan(run)

    def compute_reference_gradients(
        self, grads: Results, saved: Operands, attributes: Attributes, grad_specs: Any
    ) -> Tensors:
        if saved.query is None:  # the results are linear in the query and the key
            used = next(grad for grad in grads if grad is not None)
            query, key = [make_zero_placeholder(used if g is None else g) for g in grads]
            saved = saved._replace(query=query, key=key)
        return super().compute_reference_gradients(grads, saved, attributes, grad_specs)
