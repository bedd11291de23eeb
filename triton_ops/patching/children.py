"""What a rewrite may assume about the child that a node calls. Each assumption becomes a guard."""

from typing import Any

from torch import fx, nn

from ..internals import has_hooks
from ..nn.compatibility import has_unmodified_forward, is_dispatched_by_accelerate
from ..nn.float_layers import derives_from_linear, is_linear
from ..nn.quantized_linear import QuantizedLinear
from .fused import ChildNorm
from .graphs import compile_graph, is_unary_child_call
from .guards import Guards
from .patterns import match_norm
from .proxies import Untraceable
from .subclasses import get_class_forward, get_original_class
from .tracing import Signature, trace


def runs_only_forward(module: nn.Module) -> bool:
    """Return whether calling `module` does no more than its class's `forward`."""
    if has_hooks(module) or type(module).__call__ is not nn.Module.__call__:
        return False
    # Accelerate's hook can be skipped if it loads no weights: the next layer moves its own input.
    is_wrapped = "forward" in module.__dict__
    return not is_wrapped or (is_dispatched_by_accelerate(module) and not module.state_dict())


def _is_unmodified_quantized(layer: Any) -> bool:
    is_unmodified = type(layer).forward is QuantizedLinear.forward
    return is_unmodified and layer.has_no_epilogue() and runs_only_forward(layer)


def get_child(node: fx.Node, guards: Guards) -> Any:
    return guards.evaluate(node.meta["child"])


def calls_layer(node: Any, guards: Guards) -> bool:
    """Return whether `node` calls a linear layer, or a wrapper of one such as LoRA's."""
    if not is_unary_child_call(node):
        return False
    child = get_child(node, guards)
    modules = [child, *child.children()] if hasattr(child, "in_features") else [child]
    return any(derives_from_linear(m) or isinstance(m, QuantizedLinear) for m in modules)


def calls_unmodified_linear(node: Any, guards: Guards) -> bool:
    """Return whether `node` only computes `functional.linear` with a float layer's parameters."""
    if not is_unary_child_call(node):
        return False
    layer = get_child(node, guards)
    if isinstance(layer, QuantizedLinear) or not is_linear(layer):
        return False
    guards.add(f"{guards.bind(type(layer))}.forward")
    is_unmodified = has_unmodified_forward(type(layer))
    return is_unmodified and guards.add_call(runs_only_forward, node.meta["child"])


def calls_quantized_matmul(node: Any, guards: Guards) -> bool:
    """Return whether `node` only computes a quantized layer's matmul and bias."""
    if not is_unary_child_call(node) or not isinstance(get_child(node, guards), QuantizedLinear):
        return False
    return guards.add_call(_is_unmodified_quantized, node.meta["child"])


def trace_child(node: fx.Node, guards: Guards) -> fx.Graph | None:
    """Return the graph of the leaf module that `node` calls, if the call can be inlined."""
    if not is_unary_child_call(node) or list((child := get_child(node, guards)).children()):
        return None
    if not guards.add_call(runs_only_forward, path := node.meta["child"]):
        return None
    for cls in (type(child), get_original_class(type(child))):
        guards.add(f"{guards.bind(cls)}.forward")
    try:
        return trace(guards, path, get_class_forward(child), Signature())
    except Untraceable:
        return None


def trace_stateless_child(node: fx.Node, guards: Guards) -> fx.Graph | None:
    if not is_unary_child_call(node) or calls_layer(node, guards):
        return None
    has_parameters = next(get_child(node, guards).parameters(), None) is not None
    return None if has_parameters else trace_child(node, guards)


def match_child_norm(node: fx.Node, guards: Guards) -> ChildNorm | None:
    """Return the norm that `node` calls, if its parent could compute that instead."""
    if calls_layer(node, guards) or not (graph := trace_child(node, guards)):
        return None
    if not (norm := match_norm(graph, guards)):
        return None
    parameters = vars(get_child(node, guards))["_parameters"]
    names = {f"{node.meta['child']}._parameters[{name!r}]": name for name in parameters}
    paths: list[Any] = [read and read.meta["path"] for read in (norm.weight, norm.bias)]
    if any(path and path not in names for path in paths):
        return None
    return ChildNorm(norm.form, compile_graph(graph), (names.get(paths[0]), names.get(paths[1])))
