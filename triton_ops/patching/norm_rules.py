"""Rewrite rules for a norm module, a call of a PyTorch norm, and a norm after a residual."""

import inspect
from typing import Any

from torch import fx
from torch.nn import functional

from . import fused
from .children import match_child_norm, trace_stateless_child
from .graphs import can_move, compile_graph, extract_region, get_name, is_in_place, replace_region
from .guards import Guards
from .patterns import match_norm


def fuse_whole_norm(graph: fx.Graph, guards: Guards) -> str | None:
    """Replace all of `graph` if it computes a norm. Return the kernel's label, or None."""
    if not (norm := match_norm(graph, guards)):
        return None
    module, *arguments = placeholders = graph.find_nodes(op="placeholder")
    nodes, output = [node for node in graph.nodes if get_name(node)], graph.output_node()
    original = compile_graph(extract_region(nodes, placeholders, output.args[0]))
    function = fused.create_norm(fused.NormCall(norm.form, original))
    with graph.inserting_before(output):
        output.args = (graph.call_function(function, (module, norm.weight, norm.bias, *arguments)),)
    graph.eliminate_dead_code()
    return norm.form.label


def fuse_native_norm(node: fx.Node, guards: Guards) -> str | None:
    """Replace `node` if it calls a PyTorch norm. Return the kernel's label, or None."""
    if node.target not in (functional.layer_norm, functional.rms_norm) or not node.args:
        return None
    name = get_name(node)
    node.target = fused.create_native_norm(name, node.target)
    node.args = (next(iter(node.graph.nodes)), *node.args)
    return name


def _get_dropout_probability(node: Any) -> float | None:
    """Return the probability with which a call of `functional.dropout` drops an element."""
    if getattr(node, "target", None) is not functional.dropout or is_in_place(node):
        return None
    call = inspect.signature(functional.dropout).bind(*node.args, **node.kwargs)
    call.apply_defaults()
    p, is_training = call.arguments["p"], call.arguments["training"]
    is_constant = isinstance(p, (int, float)) and type(is_training) is bool
    return float(p) * is_training if is_constant and 0 <= p <= 1 else None


def _match_dropout(node: fx.Node, guards: Guards) -> tuple[float, Any, list[Any]] | None:
    """Return `(probability, input, child modules)` if `node` is a dropout with one user."""
    if len(node.users) > 1:
        return None
    if (p := _get_dropout_probability(node)) is not None and node.args:
        return p, node.args[0], []
    graph = trace_stateless_child(node, guards)
    calls = [call for call in graph.nodes if get_name(call)] if graph else []
    is_only_call = graph and len(calls) == 1 and graph.output_node().args == (calls[0],)
    if is_only_call and (p := _get_dropout_probability(calls[0])) is not None:
        return p, node.args[1], [node.args[0]]
    return None


def fuse_residual(node: fx.Node, guards: Guards) -> str | None:
    """Fuse `norm(dropout(x) + residual)`, where `node` is the sum and the norm is a child.

    The sum may have later uses. Return the kernel's label, or None.
    """
    terms: Any = node.all_input_nodes
    if get_name(node) != "add" or len(terms) != 2 or node.args != tuple(terms) or node.kwargs:
        return None
    region = [node, call := min(node.users)]
    if call.args[1:] != (node,) or not can_move(region):
        return None
    if not (norm := match_child_norm(call, guards)):
        return None
    dropout_p, children = 0.0, list[Any]()
    residual, x = sorted(terms)
    if (dropout := _match_dropout(x, guards)) and can_move([x, *region]):
        region, (dropout_p, x, children) = [x, *region], dropout
    inputs, outputs = [x, residual, call.args[0], *children], (call, node)
    original = compile_graph(extract_region(region, inputs, outputs))
    replace_region(region, fused.create_add_norm(norm, dropout_p, original), inputs, outputs)
    return f"add_{norm.form.label}"
