"""Calls `functional.linear` in place of a plain `nn.Linear` child, which saves host time.

That offsets part of the cost of a patched module's guards and of its kernel's dispatch.
"""

from typing import Any

from torch import Tensor, fx, nn
from torch.nn import functional

from ..internals import has_hooks
from ..nn.compatibility import has_unmodified_forward
from .children import get_child
from .graphs import is_unary_child_call
from .guards import Guards


def call_float_linear(layer: Any, x: Any) -> Tensor:
    """Return `layer(x)`. These checks are not guards, since an earlier child may add a hook."""
    parameters, attributes = layer._parameters, layer.__dict__
    # A library such as FSDP may replace a parameter by an ordinary attribute.
    is_modified = "forward" in attributes or "weight" in attributes or "bias" in attributes
    if is_modified or type(layer) is not nn.Linear or len(parameters) != 2 or has_hooks(layer):
        return layer(x)
    return functional.linear(x, parameters["weight"], parameters["bias"])


def inline_linear_calls(graph: fx.Graph, guards: Guards) -> None:
    for node in filter(is_unary_child_call, graph.nodes):
        if type(get_child(node, guards)) is nn.Linear and has_unmodified_forward(nn.Linear):
            guards.add(f"{guards.bind(nn.Linear)}.forward")
            node.op, node.target = "call_function", call_float_linear
