"""Builds the `torch.autograd.Function` of an operator."""

import inspect
from inspect import Parameter
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..internals import get_function_apply, is_transformed
from .gradient_guard import GradientGuardTensor
from .operator import Operator
from .schema import make_hashable


def _list_parameters(operator: Operator) -> list[Parameter]:
    """Return the parameters of `apply`: the operands, then the attributes that are not derived."""
    schema, attributes_type = operator.schema, operator.settings_type
    defaults: list[Any] = [None if "?" in tensor else Parameter.empty for tensor in schema.tensors]
    fields = attributes_type._fields[: len(schema.attributes) - operator.n_derived_attributes]
    defaults += [attributes_type._field_defaults.get(field, Parameter.empty) for field in fields]
    n_required = max(i + 1 for i, default in enumerate(defaults) if default is Parameter.empty)
    defaults[:n_required] = [Parameter.empty] * n_required  # a default cannot precede one of these
    return [
        Parameter(declaration.split()[1], Parameter.POSITIONAL_OR_KEYWORD, default=default)
        for declaration, default in zip(schema.tensors + schema.attributes, defaults, strict=False)
    ]


def make_function(operator: Operator, dispatcher: Any) -> Any:
    """Return a Function that delegates to the `Dispatcher` of `operator`."""
    parameters, schema = _list_parameters(operator), operator.schema
    signature, defaults = inspect.Signature(parameters), tuple(p.default for p in parameters)
    name, n_tensors = operator.name.title().replace("_", ""), len(schema.tensors)

    def forward(ctx: Any, *args: Any) -> Any:
        # Dynamo calls this without going through `apply`, unless a keyword breaks its graph.
        return dispatcher.forward(ctx, args + defaults[len(args) :])

    def backward(ctx: Any, *grads: Tensor) -> Any:
        return dispatcher.backward(ctx, grads)

    def apply(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        tensors, values = bound.args[:n_tensors], make_hashable(bound.args[n_tensors:])
        attributes = schema.unflatten_attributes(values)
        operator.check_public_call(schema.unflatten_operands(tensors), attributes)
        is_guarded = operator.is_quantizing(attributes) or type(tensors[0]) is GradientGuardTensor
        if is_guarded or is_dynamo_compiling() or is_transformed():
            results = dispatcher.call(tensors, values)
            return results[0] if len(results) == 1 else tuple(results)
        return get_function_apply(cls)(*tensors, *values)

    cls_parameter = Parameter("cls", Parameter.POSITIONAL_ONLY)
    vars(apply)["__signature__"] = inspect.Signature([cls_parameter, *parameters])
    members = {
        "__doc__": f"`{name}.apply{signature}`\n\n{inspect.getdoc(operator)}",
        "__module__": "triton_ops.autograd",
        "forward": staticmethod(forward),
        "backward": staticmethod(backward),
        "apply": classmethod(apply),
    }
    return type(name, (torch.autograd.Function,), members)


class DynamicScalarsFunction(torch.autograd.Function):
    """`apply(*tensors, *attribute_values, dispatcher, scalars)`, for a traced call."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        *arguments, ctx.dispatcher, scalars = args
        return ctx.dispatcher.forward(ctx, arguments, scalars)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return ctx.dispatcher.backward(ctx, grads)
