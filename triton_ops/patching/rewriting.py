"""Finds the regions of a module's graph that a kernel can compute, and replaces them.

A region runs at its last node. So its earlier nodes may only move past nodes that are known to
have no side effect.
"""

import operator

from torch import fx

from .activation_rules import fuse_activation
from .guards import Guards
from .inlining import inline_linear_calls
from .norm_rules import fuse_native_norm, fuse_residual, fuse_whole_norm
from .sharing import share_norm_output


def rewrite_graph(graph: fx.Graph, guards: Guards) -> tuple[str, ...]:
    """Return the name of the function that each fused region of `graph` now calls."""
    if label := fuse_whole_norm(graph, guards):
        return (label,)
    labels = []
    for rule in (fuse_native_norm, share_norm_output, fuse_activation, fuse_residual):
        for node in list(graph.nodes):
            if node.users and (label := rule(node, guards)):
                labels.append(label)
    if labels:
        inline_linear_calls(graph, guards)
    for node in reversed(graph.nodes):  # such as the read of a weight whose dtype became a guard
        if node.target in (getattr, operator.getitem) and not node.users:
            graph.erase_node(node)
    return tuple(labels)
