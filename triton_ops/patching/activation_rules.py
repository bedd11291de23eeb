"""Rewrite rules for an activation that follows a layer or gates a product."""

from typing import Any, NamedTuple

from torch import fx, nn

from ..reference.activations import GATED
from . import fused
from .children import (
    calls_layer,
    calls_quantized_matmul,
    calls_unmodified_linear,
    get_child,
    trace_stateless_child,
)
from .graphs import (
    POINTWISE_CALLS,
    can_move,
    compile_graph,
    extract_region,
    find_crossed_nodes,
    get_name,
    is_child_call,
    is_in_place,
    is_pure,
    replace_region,
)
from .guards import Guards
from .patterns import match_activation

MAX_PATTERN_NODES = 16  # the tanh form of gelu has at most 9
_PACKED_METHODS = {gate: name for name, gate in GATED.items()}
# PyTorch saves their output, so their input may be changed afterwards. The kernel saves the input.
_OUTPUT_SAVING_METHODS = ("relu", "relu2")
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


class _Activation(NamedTuple):
    method: str
    nodes: list[fx.Node]  # the last is the result
    children: list[Any]  # the module that computes it, if one does
    calls: list[fx.Node]  # its operators, in that module's graph if there is one


def _find_pointwise_nodes(source: fx.Node) -> list[fx.Node]:
    """Return the first pointwise nodes that depend on nothing but `source`, in order."""
    nodes, candidates = list[fx.Node](), set(source.users)
    while candidates and len(nodes) < MAX_PATTERN_NODES:
        candidates.remove(node := min(candidates))
        if get_name(node) in POINTWISE_CALLS and set(node.all_input_nodes) <= {source, *nodes}:
            nodes.append(node)
            candidates.update(node.users)
    return nodes


def _find_activation(source: fx.Node, guards: Guards) -> _Activation | None:
    """Return the activation (a child, function or expression) that is the only use of `source`."""
    if len(source.users) > MAX_PATTERN_NODES:
        return None
    users = list(source.users)
    is_only_input = len(users) == 1 and users[0].args[1:] == (source,)
    if is_only_input and (graph := trace_stateless_child(users[0], guards)):
        method, calls = match_activation(graph), [node for node in graph.nodes if get_name(node)]
        return _Activation(method, users, [users[0].args[0]], calls) if method else None
    nodes = _find_pointwise_nodes(source)
    for count in range(len(nodes), 0, -1):
        region = nodes[:count]
        is_closed = all(set(node.users) <= set(region) for node in (source, *region[:-1]))
        if is_closed and (method := match_activation(extract_region(region, [source], region[-1]))):
            return _Activation(method, region, [], region)
    return None


def _is_dtype_observable(result: fx.Node, guards: Guards) -> bool:
    """Return whether `result` has a user other than a linear layer, which autocast would cast."""
    return not all(calls_layer(user, guards) for user in result.users)


def _find_other_factor(result: fx.Node) -> fx.Node | None:
    """Return `up` if the only use of `result` is `result * up`."""
    if len(result.users) != 1 or get_name(product := next(iter(result.users))) != "mul":
        return None
    factors = [node for node in product.all_input_nodes if node is not result]
    is_gate = len(factors) == 1 and "path" not in factors[0].meta and not product.kwargs
    return factors[0] if is_gate and factors[0] in product.args else None


def _find_split(gate: Any, up: Any) -> fx.Node | None:
    """Return the node that chunks a tensor's last axis into `gate` and `up`, in this order."""
    if get_name(gate) != "getitem" or get_name(up) != "getitem" or len(up.users) > 1:
        return None
    (split, gate_index), (up_split, up_index) = gate.args, up.args
    if split is not up_split or (gate_index, up_index) != (0, 1) or get_name(split) != "chunk":
        return None
    halves_last_axis = (*split.args[1:], *split.kwargs.values()) == (2, -1)
    return split if halves_last_axis and len(split.users) == 2 else None


def fuse_activation(source: fx.Node, guards: Guards) -> str | None:
    """Fuse the activation that consumes `source`. Return the kernel's label, or None."""
    if not (activation := _find_activation(source, guards)):
        return None
    # Any other child may return its own input, and a hook may keep the result.
    if any(map(is_in_place, activation.calls)) and not (
        calls_unmodified_linear(source, guards) or calls_quantized_matmul(source, guards)
    ):
        return None
    method, region = activation.method, activation.nodes
    if up := _find_other_factor(region[-1]):
        region = [*region, *region[-1].users]
        if method not in _PACKED_METHODS or not (split := _find_split(source, up)):
            return _fuse_gate(activation, source, up, region, guards)
        region, method = [split, source, up, *region], _PACKED_METHODS[method]
        source = split.all_input_nodes[0]
    elif not is_child_call(source) or (
        len(activation.calls) == 1 and not calls_layer(source, guards)
    ):
        return None  # PyTorch already runs this as one kernel
    elif method in _OUTPUT_SAVING_METHODS and not _returns_new_tensor(source, guards):
        return None
    if not can_move(region):
        return None
    result, inputs = region[-1], [None, source, *activation.children]
    original = compile_graph(extract_region(region, inputs[1:], result))
    function = fused.create_activation(method, _is_dtype_observable(result, guards), original)
    if is_child_call(source) and set(source.users) <= set(region) and can_move([source, *region]):
        if calls_quantized_matmul(source, guards):
            function = fused.create_quantized_activation(method)
            region, inputs = [source, *region], [*source.args]
        elif calls_unmodified_linear(source, guards):
            region, inputs = [source, *region], [*source.args, *activation.children]
    replace_region(region, function, inputs, result)
    return "fused_bias_act"


def _returns_new_tensor(node: fx.Node, guards: Guards) -> bool:
    if is_child_call(node):
        return calls_layer(node, guards) or type(get_child(node, guards)) in _CONVOLUTIONS
    return get_name(node) in POINTWISE_CALLS and not is_in_place(node)


def _fuse_gate(
    activation: _Activation, gate: fx.Node, up: fx.Node, region: list[fx.Node], guards: Guards
) -> str | None:
    result = region[-1]
    if (
        calls_quantized_matmul(gate, guards)
        and calls_quantized_matmul(up, guards)
        and (gate.args[1], len(up.users)) == (up.args[1], 1)
        and can_move([*region, gate, up])
        and guards.add(f"{gate.meta['child']}.can_fuse_with({up.meta['child']})")
    ):
        function = fused.create_quantized_activation(activation.method)
        replace_region([*region, gate, up], function, [*gate.args, up.args[0]], result)
        return "gated_act"
    is_unaliased = _returns_new_tensor(gate, guards)  # so no child can mutate it
    if activation.method in _OUTPUT_SAVING_METHODS and not (is_unaliased or _find_split(gate, up)):
        return None
    crossed = find_crossed_nodes(region)
    if not all(is_pure(node) or (is_unaliased and is_child_call(node)) for node in crossed):
        return None
    inputs = [gate, up, *activation.children]
    original = compile_graph(extract_region(region, inputs, result))
    function = fused.create_gate(activation.method, _is_dtype_observable(result, guards), original)
    replace_region(region, function, inputs, result)
    return "gated_act"
