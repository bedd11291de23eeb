"""Passes the dynamic scalars of a compiled graph to a registered op.

The compiler would recompile for each new value of an op's float argument. Such a scalar is
therefore passed as a CPU tensor to the op's `with_numbers` overload, with a placeholder of 1 in
the attribute.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..internals import is_compiling
from .operator import Operator
from .schema import AttributeValues, Tensors


class CastsScalars:
    """A mixin for an operator whose `check` casts its `dynamic_scalars` to the input's dtype.

    Calls with different scalars then share a plan only if the input is a floating-point tensor.
    """

    def may_reuse_plans(self, values: AttributeValues) -> bool:
        """Return False if attribute values that compare equal to `values` can need another plan."""
        return True


def _to_tensor_if_symbolic(value: Any) -> Tensor | None:
    from torch.fx.experimental.symbolic_shapes import has_static_value  # slow to import

    if type(value) not in (int, float) or has_static_value(value):
        return None
    dtype = torch.int64 if isinstance(value, int) else torch.float64
    return torch.ones((), dtype=dtype, device="cpu") * value


def extract_dynamic_scalars(operator: Operator, attributes: Any) -> tuple[Any, Tensors]:
    """Return `attributes` with placeholders, and a tensor or None for each of its fields.

    The second value is empty if none of `operator.dynamic_scalars` is symbolic.
    """
    if not (names := operator.dynamic_scalars) or not is_compiling():
        return attributes, []
    # A placeholder must not turn quantization on, as it would for a `quant_scale` of -1.
    # torch 2.11 can branch on a symbolic bool, but cannot compare one with a constant.
    with_placeholders = attributes._replace(**dict.fromkeys(names, 1))
    if operator.is_quantizing(with_placeholders) and not operator.is_quantizing(attributes):
        return attributes, []
    tensors = {name: _to_tensor_if_symbolic(getattr(attributes, name)) for name in names}
    placeholders = {name: 1 for name, tensor in tensors.items() if tensor is not None}
    scalars = [tensors.get(name) for name in attributes._fields] if placeholders else []
    return attributes._replace(**placeholders), scalars


def restore_dynamic_scalars(args: Sequence[Any], n_tensors: int) -> list[Any]:
    """Return the arguments of an op, given the `args` of its `with_numbers` overload."""
    *args, scalars = args
    for index, scalar in enumerate(scalars, n_tensors):
        if scalar is not None:
            args[index] = scalar.item()
    return args
