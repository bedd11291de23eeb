"""Dispatches each forward or backward call to a plan, a registered op or the PyTorch reference."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..backends import backend, compiler_traces_reference, uses_triton_backend
from ..internals import (
    find_checkpoint_pass,
    get_function_apply,
    get_view_base,
    is_batched,
    is_compiling,
    is_jit_tracing,
    is_traced,
    is_transformed,
)
from .autograd_function import DynamicScalarsFunction, make_function
from .checkpointing import record_choice, replay_choice
from .chunked_reference import compute_chunked_gradients, should_chunk
from .dynamic_scalars import extract_dynamic_scalars
from .gradient_guard import GradientGuardTensor, attach_error_node, guard_results, make_error_node
from .gradients import get_first_tensor, needs_gradient
from .operator import Operator
from .plan_caches import BackwardPlans, ForwardPlans
from .reference_call import check_call, run_reference
from .registration import register_backward, register_forward
from .schema import AttributeValues, Tensors, flatten_specs
from .sharding import call_on_shards, is_distributed

DISPATCHERS: dict[str, "Dispatcher"] = {}


class Dispatcher:
    """Makes `operator` callable, and registers its ops and its `autograd.Function`."""

    def __init__(self, operator: Operator) -> None:
        DISPATCHERS[operator.name] = self
        self.operator, self.schema = operator, operator.schema
        self.n_tensors = len(self.schema.tensors)
        self._has_list_attributes = any("[]" in attribute for attribute in self.schema.attributes)
        self._may_quantize = type(operator).is_quantizing is not Operator.is_quantizing
        # For the attributes, and the last two arguments of `DynamicScalarsFunction`.
        self._no_gradients = (None,) * (len(self.schema.attributes) + 2)
        self.forward_plans, self.backward_plans = ForwardPlans(operator), BackwardPlans(operator)
        self.forward_op = register_forward(self.forward_plans, self._differentiate_op)
        if operator.has_gradient:
            self.function = make_function(operator, self)
            self.backward_op = register_backward(self.backward_plans)
            self._apply = get_function_apply(self.function)

    def call(self, tensors: Tensors, values: AttributeValues) -> Sequence[Tensor]:
        """Return the results for the operands `tensors` and the attribute `values`.

        Both are flat tuples, to save host time. They become named tuples when a call is checked.
        """
        x = tensors[0]
        if type(x) is not Tensor:
            if is_distributed(x):
                return call_on_shards(self.operator, self.call, tensors, values)
            if isinstance(x, GradientGuardTensor):  # a Function bypasses its __torch_function__
                results = self.call((x.qdata, *tensors[1:]), values)
                return attach_error_node(results, x.error_node if torch.is_grad_enabled() else None)
        uses_triton = isinstance(x, Tensor) and uses_triton_backend(x)
        if is_transformed():
            return self._differentiate(tensors, values, uses_triton=False)
        if is_traced():
            if not is_dynamo_compiling() and needs_gradient(tensors) and find_checkpoint_pass():
                return self._call_in_checkpoint(self._trace, tensors, values, uses_triton)
            return self._trace(tensors, values, uses_triton)
        if needs_gradient(tensors):
            if find_checkpoint_pass():
                return self._call_in_checkpoint(self._differentiate, tensors, values, uses_triton)
            return self._differentiate(tensors, values, uses_triton)
        if not uses_triton:
            return run_reference(self.operator, tensors, values)
        if entry := self.forward_plans.find_plan(x, tensors, values, None):
            return entry[0](*tensors)
        return self._call_op(tensors, values)

    def _call_in_checkpoint(
        self, method: Callable[..., Any], tensors: Tensors, values: AttributeValues, default: bool
    ) -> Sequence[Tensor]:
        """Call `method` so that both passes of the checkpoint save the same tensors.

        `default` is whether the Triton backend is selected. A recomputation can override it.
        """
        frame, recomputation = find_checkpoint_pass() or (None, None)
        if recomputation is None:
            record_choice(frame, self, uses_triton := default)
        else:
            uses_triton = replay_choice(frame, recomputation, self, default)
        name = "triton" if uses_triton else "torch"
        with nullcontext() if uses_triton == default else backend(name):
            # On a CPU, a reference uses other operators under a dispatch mode. It therefore runs
            # inside the Function, as a kernel does, where autograd does not record them.
            is_cpu_reference = not uses_triton and getattr(tensors[0], "is_cpu", False)
            if is_cpu_reference and not (self.is_quantizing(values) or compiler_traces_reference()):
                return self._differentiate(tensors, values, uses_triton=True)
            return method(tensors, values, uses_triton)

    def is_quantizing(self, values: AttributeValues) -> bool:
        unflatten = self.schema.unflatten_attributes
        return self._may_quantize and self.operator.is_quantizing(unflatten(values))

    def _differentiate(
        self, tensors: Tensors, values: AttributeValues, uses_triton: bool
    ) -> Sequence[Tensor]:
        """Return differentiable results, or quantized ones behind a gradient guard."""
        operator = self.operator
        if not (self._may_quantize and self.is_quantizing(values)):  # the flag saves a call
            if uses_triton or operator.prefers_function(tensors):
                results = self._apply(*tensors, *values)
                return results if type(results) is tuple else (results,)
            return run_reference(operator, tensors, values)
        inputs = [t.detach() if isinstance(t, Tensor) else t for t in tensors]
        outs = self.call(inputs, values) if uses_triton else run_reference(operator, inputs, values)
        floats = [t for t in tensors if t is not None and t.is_floating_point()]
        # Under `vmap`, `requires_grad` is False even if a gradient is needed.
        if sources := [t for t in floats if t.requires_grad or is_transformed()]:
            return guard_results(outs, make_error_node(sources), operator.guards_scales)
        return outs

    def _differentiate_op(self, tensors: Tensors, values: AttributeValues, scalars: Tensors) -> Any:
        if not scalars:
            return self._differentiate(tensors, values, not is_transformed())
        results = DynamicScalarsFunction.apply(*tensors, *values, self, scalars)
        return results if type(results) is tuple else (results,)

    def _trace(self, tensors: Tensors, values: AttributeValues, uses_triton: bool) -> Tensors:
        if is_jit_tracing() and self._has_list_attributes:  # `torch.jit.trace` cannot record lists
            return self._differentiate(tensors, values, uses_triton=False)
        is_compiled, uses_op = is_compiling(), uses_triton and not self._traces_reference()
        if self.is_quantizing(values):
            if is_compiled and needs_gradient(tensors):
                return self._differentiate(tensors, values, uses_triton)
            # A traced reference has no guard against a gradient that is needed at run time.
            uses_op = uses_triton or not is_compiled
        if uses_op:
            return self._call_op(tensors, values)
        return run_reference(self.operator, tensors, values)

    def _traces_reference(self) -> bool:
        return self.operator.exposes_reference_to_compiler and compiler_traces_reference()

    def _call_op(self, tensors: Tensors, values: AttributeValues) -> Sequence[Tensor]:
        operator, schema = self.operator, self.schema
        attributes, scalars = extract_dynamic_scalars(operator, schema.unflatten_attributes(values))
        _, attributes = check_call(operator, tensors, schema.flatten_attributes(attributes))
        return self.forward_op((*tensors, *schema.flatten_attributes(attributes), False), scalars)

    def forward(self, ctx: Any, args: Sequence[Any], scalars: Tensors = ()) -> Any:
        """Implement the Function's `forward`. `scalars` come from `extract_dynamic_scalars`."""
        x, tensors, values = args[0], args[: self.n_tensors], tuple(args[self.n_tensors :])
        # Backward follows this choice, even if the `backend` block has ended by then.
        uses_triton, traced = isinstance(x, Tensor) and uses_triton_backend(x), is_traced()
        if traced and not scalars and self._traces_reference():
            uses_triton = uses_triton and self.is_quantizing(values)
        ctx.used_kernels, needs_grad = uses_triton, ctx.needs_input_grad
        operator, plans = self.operator, self.forward_plans
        if (
            uses_triton
            and not traced
            and (entry := plans.find_plan(x, tensors, values, needs_grad))
        ):
            plan, metadata = entry
            outputs = plan(*tensors)
        else:
            metadata = plans.compute_metadata(tensors, values, needs_grad)
            values = self.schema.flatten_attributes(metadata.attributes)
            if uses_triton:
                operands = self.schema.unflatten_operands(tensors)
                auxiliary_specs = operator.infer_auxiliary_specs(operands, metadata.attributes)
                outputs = self.forward_op((*tensors, *values, bool(auxiliary_specs)), scalars)
            else:
                # A Function's result cannot be modified in place if it is a view, and under Dynamo
                # torch 2.11 propagates zeros back through the result of a no-op cast.
                outputs = [
                    out.clone() if is_dynamo_compiling() or get_view_base(out) is not None else out
                    for out in run_reference(operator, tensors, values)
                ]

        ctx.attributes, ctx.grad_specs, n_results, ctx.is_empty = metadata
        ctx.scalars = scalars
        operator.save_for_backward(ctx, tensors, outputs)
        if n_results == 1:
            return outputs[0]
        ctx.set_materialize_grads(False)  # an unused result then costs nothing
        return tuple(outputs[:n_results])

    def backward(self, ctx: Any, grads: Tensors) -> tuple[Tensor | None, ...]:
        """Implement the Function's `backward`."""
        operator, n_arguments = self.operator, len(ctx.needs_input_grad)
        grads = operator.results.unflatten(grads)
        gradients = operator.compute_gradients(ctx, grads, self._compute_gradients)
        return (operator.operands.flatten(gradients) + self._no_gradients)[:n_arguments]

    def _compute_gradients(self, ctx: Any, grads: Any, grad_specs: Any) -> Any:
        operator, saved, attributes = self.operator, ctx.saved_tensors, ctx.attributes
        grad, operands = get_first_tensor(grads), operator.operands
        if grad is None or not any(grad_specs):
            return operands.unflatten(())
        is_first_order = not (torch.is_grad_enabled() or is_transformed() or is_batched(grads))
        if not ctx.used_kernels or not is_first_order or ctx.is_empty:
            args = grads, operator.saved.unflatten(saved), attributes, grad_specs
            is_chunked = is_first_order and should_chunk(operator, grads.out)
            gradients = is_chunked and compute_chunked_gradients(operator, *args)
            return operands.tuple_type(*(gradients or operator.compute_reference_gradients(*args)))
        tensors, plans = (*operator.results.flatten(grads), *saved), self.backward_plans
        if not is_traced() and (entry := plans.find_plan(grad, tensors, attributes, grad_specs)):
            outputs = iter(entry[0](*tensors))
        else:
            specs = flatten_specs(operands.flatten(grad_specs))
            outputs = iter(self.backward_op((*tensors, *attributes, *specs), ctx.scalars))
        return operands.tuple_type(*[next(outputs) if spec else None for spec in grad_specs])
