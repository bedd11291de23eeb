"""Small helpers on fx graphs."""

import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from torch import fx, nn

IN_PLACE_OPERATORS = (
    "iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow", "imatmul", "iand", "ior",
    "ixor", "ilshift", "irshift",
)  # fmt: skip
ARITHMETIC_CALLS = frozenset({"add", "sub", "mul", "truediv", "div", "neg", "pow", "square"})
POINTWISE_CALLS = ARITHMETIC_CALLS | {"gelu", "silu", "relu", "sigmoid", "tanh", "erf"}
NORM_CALLS = ARITHMETIC_CALLS | {
    "mean", "sum", "var", "norm", "sqrt", "rsqrt", "reciprocal", "layer_norm", "rms_norm", "silu",
    "sigmoid", "to", "type", "type_as", "float", "getattr", "getitem", "size",
}  # fmt: skip
# These change no tensor and draw no random number, unless they are given `inplace` or `out`.
_PURE_CALLS = POINTWISE_CALLS | NORM_CALLS | {
    "view", "reshape", "transpose", "permute", "contiguous", "flatten", "squeeze", "unsqueeze",
    "expand", "chunk", "split", "cat", "stack", "clone", "clamp", "exp", "softmax", "matmul",
    "linear", "dim", "floordiv", "eq", "ne", "lt", "le", "gt", "ge", "unpack_values",
}  # fmt: skip
_INPLACE_ARGUMENT_INDICES = {"relu": 1, "silu": 1, "dropout": 3}


def unpack_values(iterable: Any, count: int) -> tuple[Any, ...]:
    """Return the items of `iterable`, as an assignment to `count` targets would get them."""
    if len(items := tuple(iterable)) != count:
        raise ValueError(f"expected {count} values to unpack, got {len(items)}")
    return items


def get_name(node: Any) -> str:
    """Return the name of the function, method or operator that `node` calls, or else ""."""
    if not isinstance(node, fx.Node) or not node.op.startswith("call"):
        return ""
    return node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")


def is_child_call(node: Any) -> bool:
    return isinstance(node, fx.Node) and "child" in node.meta


def is_unary_child_call(node: Any) -> bool:
    return is_child_call(node) and len(node.args) == 2 and not node.kwargs


def is_in_place(node: fx.Node) -> bool:
    """Return whether a call whose name has an out-of-place form is told to write to a tensor."""
    index = _INPLACE_ARGUMENT_INDICES.get(get_name(node), len(node.args))
    return any((*node.args[index:], node.kwargs.get("inplace"), "out" in node.kwargs))


def is_pure(node: fx.Node) -> bool:
    """Return whether `node` is known to have no side effect. Any other call may have one."""
    return not get_name(node) or (get_name(node) in _PURE_CALLS and not is_in_place(node))


def can_be_none(node: fx.Node) -> bool:
    """Return whether `node` could yield None, which its proxy never is."""
    if node.target is operator.getitem and "path" not in node.meta:
        container = node.all_input_nodes[0]
        return not container.meta.get("is_tensor") and container.args[1:] != ("shape",)
    return not is_pure(node)


def compile_graph(graph: fx.Graph) -> Callable[..., Any]:
    return functools.partial(type(fx.GraphModule(nn.Module(), graph)).forward, None)


def extract_region(region: Iterable[fx.Node], inputs: Sequence[Any], outputs: Any) -> fx.Graph:
    """Return a graph of the nodes in `region`. An input that is not a node is ignored."""
    graph = fx.Graph()
    placeholders = [graph.placeholder(f"input{index}") for index in range(len(inputs))]
    pairs = zip(inputs, placeholders, strict=True)
    copies = {node: placeholder for node, placeholder in pairs if isinstance(node, fx.Node)}
    for node in sorted(region):
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(fx.map_arg(outputs, copies.__getitem__))
    return graph


def find_crossed_nodes(region: Iterable[fx.Node]) -> Iterator[fx.Node]:
    """Yield the other nodes that part of `region` moves past when it runs at its last node."""
    members = set(region)
    node, last = min(members), max(members)
    while (node := node.next) < last:
        if node not in members:
            yield node


def can_move(region: Iterable[fx.Node]) -> bool:
    return all(map(is_pure, find_crossed_nodes(region)))


def replace_region(
    region: Iterable[fx.Node], function: Callable[..., Any], inputs: Sequence[Any], outputs: Any
) -> None:
    """Replace `region` by `outputs = function(module, *inputs)`, at its last node."""
    nodes = sorted(region)
    graph = nodes[0].graph
    with graph.inserting_before(nodes[-1]):
        fused = graph.call_function(function, (next(iter(graph.nodes)), *inputs))
        if isinstance(outputs, fx.Node):
            outputs.replace_all_uses_with(fused)
        else:
            for index, output in enumerate(outputs):
                output.replace_all_uses_with(graph.call_function(operator.getitem, (fused, index)))
    for node in reversed(nodes):
        graph.erase_node(node)
