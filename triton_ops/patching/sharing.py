"""Shares a norm's output between its quantized consumers, such as q, k and v.

The norm quantizes its output once if they take 8-bit activations, and up to three of them run in
one launch. The parent's graph passes a `SharedInput` in place of the float output, to a quantized
layer or to a child whose bytecode shows that it only passes it to such layers. So no code can
mutate the float output between the norm and a layer that would have read it.
"""

import inspect
from typing import Any

import torch
from torch import Tensor, fx

from ..dispatch.gradients import needs_gradient
from ..internals import is_compiling, is_traced, is_transformed
from ..nn.compatibility import is_supported_input
from ..nn.quantized_linear import QuantizedLinear
from ..nn.shared_input import METADATA, SharedInput
from ..ops.linear.arguments import MAX_GROUP_LAYERS
from ..ops.norm.dispatchers import NORM_WITH_FLOATS
from .children import calls_layer, get_child, match_child_norm, runs_only_forward
from .dataflow import find_argument_consumers
from .fused import ChildNorm, Region, mark_quantized_fusion
from .graphs import is_child_call, is_unary_child_call, replace_region
from .guards import Guards
from .module_state import record_fallback, record_inlined_call
from .subclasses import get_class_forward
from .tracing import unwrap_forward, unwrap_kernel_routing


def _find_layer_paths(user: fx.Node, value: fx.Node, guards: Guards) -> dict[str, bool] | None:
    """Return the modules that `user` applies to `value`, or None if it does anything else.

    Each maps to whether its call is simple, as in `find_argument_consumers`.
    """
    if not is_child_call(user):
        return None
    child, path = get_child(user, guards), user.meta["child"]
    if isinstance(child, QuantizedLinear):
        return {path: True} if is_unary_child_call(user) else None
    arguments = dict(enumerate(user.args)) | user.kwargs
    keys = [key for key, argument in arguments.items() if argument is value]
    nested = list[fx.Node]()
    fx.map_arg(tuple(arguments.values()), nested.append)
    forward, deprecated_keywords = unwrap_forward(unwrap_kernel_routing(get_class_forward(child)))
    if len(keys) != 1 or nested.count(value) != 1 or not inspect.isfunction(forward):
        return None
    names = find_argument_consumers(forward.__code__, keys[0], METADATA)
    children = vars(child)["_modules"]
    if not names or deprecated_keywords & arguments.keys() or not names.keys() & children:
        return None
    paths = {f"{path}._modules[{name!r}]": names[name] for name in names if name in children}
    # For a float model, this is the only guard that is added.
    if not issubclass(guards.add(f"type({next(iter(paths))})"), QuantizedLinear):
        return None
    if any(guards.add(f"hasattr({path}, {name!r})") for name in names if name not in children):
        return None
    guards.add_call(get_class_forward, path)
    return paths if guards.add_call(runs_only_forward, path) else None


def _accepts_shared_input(layer: Any, scheme: Any, dtype: torch.dtype) -> bool:
    """Return whether `layer` gives the same result for a `SharedInput` made for `scheme`."""
    return (
        isinstance(layer, QuantizedLinear)
        and (layer.scheme, layer.dtype) == (scheme, dtype)
        and layer._buffers["input_smooth"] is None
        and type(layer).forward is QuantizedLinear.forward
        and runs_only_forward(layer)
    )


def _has_dynamic_input_scales(layer: Any) -> bool:
    return layer.scheme.quantizes_input and not layer.scheme.has_input_scale


def _fuses_activation(module: Any) -> bool:
    """Return whether `module`, such as a gated MLP, already runs its layers in one kernel."""
    label = getattr(module, "triton_ops_label", None) or ""
    return "gated_act" in label or "fused_bias_act" in label


def _can_join_group(layer: Any) -> bool:
    return layer.has_no_epilogue() and not layer.scheme.has_input_scale


def _create_shared_norm(norm: ChildNorm, layer: QuantizedLinear, get_group: Any) -> Region:
    """Return a function that computes `norm`, both quantized for `layer` and in float."""
    quant: Any = layer.scheme.input_quant()
    dtype, label = layer.dtype, norm.form.label

    def shared_norm(owner: Any, module: Any, x: Any) -> Any:
        tensors = (x, *norm.get_parameters(module))
        if _is_inference_input(x) and not needs_gradient(tensors):
            attributes = norm.get_attributes(module, *tensors[1:], x)
            if attributes and attributes[3] == dtype:
                record_inlined_call(module, label)
                attributes = (*attributes, norm.form.weight_offset, 0.0)
                quantized, output = NORM_WITH_FLOATS.call_quantized(tensors, attributes, quant)
                return SharedInput(output, quantized, get_group(owner)), output
        record_fallback(owner, label, "its layers needed a float input, as for a gradient")
        return (output := module(x)), output

    return mark_quantized_fusion(shared_norm)


def _create_shared_float(get_group: Any) -> Region:
    """Return a function that wraps a norm's output for layers with float activations."""

    def share_float(owner: Any, x: Any) -> Any:
        return SharedInput(x, x, get_group(owner)) if _is_inference_input(x) else x

    return mark_quantized_fusion(share_float)


def _is_inference_input(x: Any) -> bool:
    if type(x) is not Tensor or needs_gradient((x,)) or is_transformed():
        return False
    return (is_compiling() or not is_traced()) and is_supported_input(x)


def share_norm_output(call: fx.Node, guards: Guards) -> str | None:
    """Rewrite a call of a norm whose first users are quantized layers with one scheme."""
    if not is_unary_child_call(call) or calls_layer(call, guards):
        return None
    # This keeps the guards below out of the graphs that only have an activation or a dropout.
    if next(get_child(call, guards).parameters(recurse=False), None) is None:
        return None
    consumers: list[fx.Node] = []
    group: list[str] = []
    layer: Any = None
    for user in sorted(call.users):  # any other user could change the result for the later ones
        if not (paths := _find_layer_paths(user, call, guards)):
            break
        layer = layer or guards.evaluate(next(iter(paths)))
        expected = guards.bind(layer.scheme), guards.bind(layer.dtype)
        if not all(guards.add_call(_accepts_shared_input, path, *expected) for path in paths):
            break
        consumers.append(user)
        if not guards.add_call(_fuses_activation, user.meta["child"]):
            group += [p for p in paths if paths[p] and guards.add_call(_can_join_group, p)]
    group = group[:MAX_GROUP_LAYERS] if len(group) > 1 else []
    is_quantized = consumers and _has_dynamic_input_scales(layer)
    if not ((is_quantized or group) and (norm := match_child_norm(call, guards))):
        return None
    get_group = guards.compile_getter(group)
    with call.graph.inserting_after(call):
        if is_quantized:
            shared = call.graph.node_copy(call)
        else:
            owner = next(iter(call.graph.nodes))
            shared = call.graph.call_function(_create_shared_float(get_group), (owner, call))
    for user in consumers:
        user.replace_input_with(call, shared)
    if not is_quantized:
        return "quantized_linear"
    function = _create_shared_norm(norm, layer, get_group)
    replace_region([call, shared], function, call.args, (shared, call))
    return norm.form.label
