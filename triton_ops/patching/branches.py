"""Makes one graph of a `forward` that branches on a tensor, by tracing each branch.

The nodes before the first branch can be fused. The rest becomes one node, which takes the branch
that the `forward` would.
"""

from collections.abc import Callable
from typing import Any

from torch import fx

from .graphs import compile_graph, extract_region

MAX_BRANCHES = 2  # on one path, since each doubles the traces
Decisions = tuple[bool, ...]


class UndecidedBranch(Exception):
    """A trace has reached a branch for which it has no decision."""


def join_branches(trace: Callable[[Decisions], fx.Graph], decisions: Decisions = ()) -> fx.Graph:
    """Return one graph for all branches.

    `trace` follows the given decisions, and records a call of `bool` for each.
    """
    try:
        return trace(decisions)
    except UndecidedBranch:
        if len(decisions) == MAX_BRANCHES:
            raise
    graphs = [join_branches(trace, (*decisions, outcome)) for outcome in (False, True)]
    # Both graphs have the same nodes up to this branch.
    end = [i for i, node in enumerate(graphs[0].nodes) if node.target is bool][len(decisions)] + 1
    prefixes = [list(graph.nodes)[:end] for graph in graphs]
    live_indices = [
        i for i in range(end) if any(user > p[-1] for p in prefixes for user in p[i].users)
    ]
    branches = [_compile_suffix([nodes[i] for i in live_indices], nodes[-1]) for nodes in prefixes]

    def take_branch(condition: bool, *values: Any) -> Any:
        return branches[condition](*values)

    graph, nodes = graphs[0], prefixes[0]
    for node in reversed(list(graph.nodes)[end:]):
        graph.erase_node(node)
    graph.output(graph.call_function(take_branch, (nodes[-1], *[nodes[i] for i in live_indices])))
    return graph


def _compile_suffix(inputs: list[fx.Node], condition: fx.Node) -> Callable[..., Any]:
    *nodes, output = [node for node in condition.graph.nodes if node > condition]
    return compile_graph(extract_region(nodes, inputs, output.args[0]))
