"""Registers an operator with PyTorch's dispatcher, for compilers, tracers and tensor subclasses.

Eager calls on dense tensors bypass these ops, because dispatch costs more than the rest of a call.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..backends import uses_triton_backend
from ..internals import below_autograd, is_traced, is_transformed
from ..runtime.plans import is_dense_tensor
from .dynamic_scalars import restore_dynamic_scalars
from .gradients import get_first_tensor, needs_gradient
from .passes import BackwardPass, ForwardPass
from .plan_caches import BackwardPlans, ForwardPlans
from .reference_call import check_call, run_reference
from .schema import SPECS_SCHEMA, Tensors, make_hashable, unflatten_specs

_library = torch.library.Library("triton_ops", "DEF")
type OpFunction = Callable[..., Sequence[Tensor]]
type Implementations = tuple[OpFunction, OpFunction, OpFunction]  # run, fake and differentiate


def _are_dense(tensors: Tensors) -> bool:
    for tensor in tensors:  # a loop, because `all` would take twice as long
        if tensor is not None and (tensor.is_meta or not is_dense_tensor(tensor)):
            return False
    return True


def _define_overload(
    name: str, arguments: str, n_tensors: int, functions: Implementations, *tags: torch.Tag
) -> OpFunction:
    run, fake, differentiate = functions

    # `torch.library.register_autograd` would drop forward-mode tangents.
    def run_with_autograd(*args: Any) -> Sequence[Tensor]:
        tensors = args[:n_tensors]
        if is_transformed() or needs_gradient(tensors):
            return differentiate(*args)
        # A compiled graph calls this at run time, so redispatch is skipped where it has no effect.
        if not is_traced() and _are_dense(tensors):
            return run(*args)
        with below_autograd():
            return op(*args)

    _library.define(f"{name}({arguments}) -> Tensor[]", tags=[torch.Tag.pt2_compliant_tag, *tags])
    _library.impl(name, run, "CompositeExplicitAutograd")
    _library.impl(name, run_with_autograd, "Autograd")
    torch.library.register_fake(f"triton_ops::{name}", fake, lib=_library)
    packet, _, overload = name.partition(".")
    op = getattr(getattr(torch.ops.triton_ops, packet), overload or "default")
    return op


def _define_op(name: str, arguments: str, n_tensors: int, functions: Implementations) -> OpFunction:
    """Define an op and its `with_numbers` overload. Return a function of `(args, scalars)`."""
    run, fake, differentiate = functions

    def differentiate_with_scalars(*args: Any) -> Sequence[Tensor]:
        if is_traced():
            return differentiate(*args[:-1], scalars=args[-1])
        return differentiate(*restore_dynamic_scalars(args, n_tensors))

    def run_with_scalars(*args: Any) -> Sequence[Tensor]:
        return run(*restore_dynamic_scalars(args, n_tensors))

    op = _define_overload(name, arguments, n_tensors, functions)
    op_with_scalars = _define_overload(
        f"{name}.with_numbers",
        f"{arguments}, Tensor?[] numbers",
        n_tensors,
        (run_with_scalars, lambda *args: fake(*args[:-1]), differentiate_with_scalars),
        torch.Tag.cudagraph_unsafe,  # a replay would keep the captured scalars
    )
    return lambda args, scalars=(): op_with_scalars(*args, scalars) if scalars else op(*args)


def register_forward(plans: ForwardPlans, call_with_autograd: OpFunction) -> OpFunction:
    """Define the forward op, whose `with_extras` argument requests the auxiliary outputs.

    `call_with_autograd(tensors, attribute_values, scalars)` returns differentiable results.
    """
    operator, schema = plans.operator, plans.operator.schema
    n_tensors = len(schema.tensors)

    def split_arguments(args: Sequence[Any]) -> tuple[Tensors, Any, bool]:
        return args[:n_tensors], make_hashable(args[n_tensors:-1]), args[-1]

    def run(*args: Any) -> Sequence[Tensor]:
        tensors, values, has_auxiliary_outputs = split_arguments(args)
        # An exported program can run on a machine without a GPU.
        if not has_auxiliary_outputs and not uses_triton_backend(tensors[0]):
            return run_reference(operator, tensors, values)
        needs_grad = () if has_auxiliary_outputs else None
        return plans.find_plan(tensors[0], tensors, values, needs_grad, True)[0](*tensors)

    def fake(*args: Any) -> Sequence[Tensor]:
        tensors, values, has_auxiliary_outputs = split_arguments(args)
        forward = ForwardPass(check_call(operator, tensors, values)[1], has_auxiliary_outputs)
        return [spec.make_empty(args[0]) for spec in forward.infer_output_specs(operator, tensors)]

    def differentiate(*args: Any, scalars: Tensors = ()) -> Sequence[Tensor]:
        tensors, values, has_auxiliary_outputs = split_arguments(args)
        results = list(call_with_autograd(tensors, values, scalars))
        if has_auxiliary_outputs:  # a graph that was traced in training is differentiated again
            with below_autograd():
                results += op(args, scalars)[len(results) :]
        return results

    arguments = ", ".join([*schema.tensors, *schema.attributes, "bool with_extras"])
    op = _define_op(operator.name, arguments, n_tensors, (run, fake, differentiate))
    return op


def register_backward(plans: BackwardPlans) -> OpFunction:
    """Define the backward op, of the grads, the saved tensors, the attributes and `grad_specs`."""
    operator, name = plans.operator, f"{plans.operator.name}_backward"
    # One argument for each tensor, because the dispatcher does not resolve lazy tensors in a list.
    declarations = [f"Tensor? grad{i}" for i in range(len(operator.results.names))]
    declarations += [f"Tensor? saved{i}" for i in range(len(operator.saved.names))]
    n_tensors = len(declarations)

    def split_arguments(args: Sequence[Any]) -> tuple[Tensors, BackwardPass]:
        *values, sizes, ranks, dtypes = args[n_tensors:]
        attributes = operator.schema.unflatten_attributes(make_hashable(values))
        grad_specs = operator.operands.unflatten(unflatten_specs(sizes, ranks, dtypes))
        return args[:n_tensors], BackwardPass(attributes, grad_specs)

    def run(*args: Any) -> Sequence[Tensor]:
        tensors, backward = split_arguments(args)
        return plans.find_plan(get_first_tensor(args), tensors, *backward, True)[0](*tensors)

    def fake(*args: Any) -> Sequence[Tensor]:
        tensors, backward = split_arguments(args)
        specs = backward.infer_output_specs(operator, tensors)
        return [spec.make_empty(get_first_tensor(args)) for spec in specs]

    def differentiate(*args: Any, scalars: Tensors = ()) -> Sequence[Tensor]:
        raise RuntimeError(f"a traced {name} is not differentiable; trace with create_graph=True")

    arguments = ", ".join([*declarations, *operator.schema.attributes, SPECS_SCHEMA])
    return _define_op(name, arguments, n_tensors, (run, fake, differentiate))
