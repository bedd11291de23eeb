"""Identifies the norm or activation that a graph computes, however it is written or cast.

A graph of only smooth operations computes one analytic function. So if it agrees with a known
pattern at several random points, in float64, then it is that pattern.
"""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from ..reference.activations import ACTIVATIONS
from .graphs import NORM_CALLS, POINTWISE_CALLS, get_name, is_pure
from .guards import Guards

# A lone sigmoid or tanh is more often a router's or a pooler's than an MLP's.
_ACTIVATIONS = ("gelu", "gelu_tanh", "quick_gelu", "silu", "relu", "relu2")
_REDUCTIONS = ("mean", "sum", "var", "norm", "layer_norm", "rms_norm")
_GATE_POSITIONS = {"before": ("silu",), "after": ("silu", "sigmoid")}


class NormForm(NamedTuple):
    subtract_mean: bool
    eps: float | None
    weight_offset: float
    width: int | None  # None if the norm accepts any width
    keeps_memory_order: bool
    gate: tuple[str, str] | None  # its position, and its activation

    @property
    def label(self) -> str:
        return "layer_norm" if self.subtract_mean else "rms_norm"


class Norm(NamedTuple):
    form: NormForm
    weight: fx.Node | None
    bias: fx.Node | None


class _Float64Interpreter(fx.Interpreter):
    def __init__(self, graph: fx.Graph) -> None:
        super().__init__(nn.Module(), graph=graph)
        self.extra_traceback = False

    def call_method(self, target: Any, args: Any, kwargs: Any) -> Any:
        is_cast = target in ("to", "type", "type_as", "float")
        return args[0] if is_cast else super().call_method(target, args, kwargs)


def is_close(actual: Any, expected: Tensor) -> bool:
    has_same_shape = isinstance(actual, Tensor) and actual.shape == expected.shape
    return has_same_shape and torch.allclose(actual, expected, rtol=1e-8, atol=1e-9)


def evaluate_graph(graph: fx.Graph, values: dict[fx.Node, Any]) -> Any:
    """Run `graph` on `values`, with None for any other placeholder. Return None if it fails."""
    env: dict[fx.Node, Any] = dict.fromkeys(graph.find_nodes(op="placeholder"))
    try:
        env |= {node: v.clone() if isinstance(v, Tensor) else v for node, v in values.items()}
        return _Float64Interpreter(graph).run(initial_env=env)
    except (RuntimeError, TypeError, IndexError, AttributeError, ValueError):
        return None


def match_activation(graph: fx.Graph) -> str | None:
    """Return the name of the activation that `graph` applies to its last placeholder, or None."""
    *_, x = graph.find_nodes(op="placeholder")
    nodes = [node for node in graph.nodes if get_name(node)]
    if any(get_name(node) not in POINTWISE_CALLS for node in nodes):
        return None
    if any(get_name(node) == "relu" and node.args[0] is not x for node in nodes):
        return None  # its kink could lie outside the sample points
    magnitudes = torch.logspace(-3, 3, 41, dtype=torch.float64, device="cpu")
    actual = evaluate_graph(graph, {x: (points := torch.cat([-magnitudes, magnitudes]))})
    matches = (name for name in _ACTIVATIONS if is_close(actual, ACTIVATIONS[name](points)))
    return next(matches, None)


def _find_constants(nodes: list[fx.Node]) -> list[Any]:
    arguments: list[Any] = []
    for node in nodes:
        fx.node.map_aggregate((node.args, node.kwargs), arguments.append)
    return [value for value in arguments if not isinstance(value, fx.Node)]


def is_tensor_indexing(node: fx.Node) -> bool:
    """Return whether `node` indexes a tensor.

    A slice could select all of a test input but only part of a larger one.
    """
    if get_name(node) != "getitem":
        return False
    container = node.all_input_nodes[0]
    return get_name(container) != "size" and container.args[1:] != ("shape",)


def _has_only_norm_calls(nodes: list[fx.Node], paths: Iterable[str], guards: Guards) -> bool:
    """Return whether `nodes` include a reduction, and only operations that a norm may use.

    A deliberate downcast or a device transfer changes the function, so it is rejected.
    """
    constants = _find_constants(nodes)
    narrow_dtypes = {value for value in constants if isinstance(value, torch.dtype)}
    narrow_dtypes -= {torch.float32, torch.float64}
    return (
        all(get_name(node) in NORM_CALLS and not is_tensor_indexing(node) for node in nodes)
        and any(get_name(node) in _REDUCTIONS for node in nodes)
        and (not narrow_dtypes or narrow_dtypes <= {guards.add(f"{p}.dtype") for p in paths})
        and all(value in ("dtype", "shape") for value in constants if isinstance(value, str))
    )


def _compute_norm(form: NormForm, x: Tensor, gate: Any, weight: Any, bias: Any) -> Tensor:
    position, activation = form.gate or (None, "identity")
    x = x * ACTIVATIONS[activation](gate) if position == "before" else x
    if form.subtract_mean:
        x = x - x.mean(-1, keepdim=True)
    x = functional.rms_norm(x, x.shape[-1:], eps=form.eps)
    x = x if weight is None else x * (weight + form.weight_offset)
    x = x if bias is None else x + bias
    return x * ACTIVATIONS[activation](gate) if position == "after" else x


def _generate_inputs(widths: list[int]) -> Iterator[list[Tensor]]:
    """Yield `[x, gate, weight, bias]` samples, with row magnitudes that distinguish any eps."""
    generator = torch.Generator().manual_seed(0)
    options: Any = {"generator": generator, "dtype": torch.float64, "device": "cpu"}
    magnitudes = torch.logspace(1, -9, 6, dtype=torch.float64, device="cpu")
    for rows, width in zip([(6,), (2, 3), (3, 1, 2)], itertools.cycle(widths), strict=False):
        x, gate = torch.randn(2, *rows, width, **options)
        yield [(x + 0.5) * magnitudes.view(*rows, 1), gate, *torch.randn(2, width, **options)]


def _find_result_nodes(graph: fx.Graph) -> list[fx.Node]:
    """Return the nodes of `graph` between its output and its arguments or parameters."""
    nodes, pending = dict[fx.Node, None](), list(graph.output_node().all_input_nodes)
    for node in pending:
        if node.op != "placeholder" and "path" not in node.meta and node not in nodes:
            nodes[node] = None
            pending += node.all_input_nodes
    return list(nodes)


def _find_normalized_shapes(nodes: list[fx.Node]) -> set[tuple[int, ...]]:
    """Return the constant `normalized_shape` arguments of the PyTorch norms in `nodes`."""
    norm_calls = [node for node in nodes if get_name(node) in ("layer_norm", "rms_norm")]
    shapes: Any = [node.args[1] for node in norm_calls if node.args[1:]]
    shapes = [tuple(shape) for shape in shapes if isinstance(shape, (tuple, list))]
    return {shape for shape in shapes if all(type(size) is int for size in shape)}


def _list_candidates(
    nodes: list[fx.Node], width: Any, has_weight: bool, is_gated: bool
) -> list[NormForm]:
    keeps_order = not any(get_name(node) == "layer_norm" for node in nodes)
    gates: Any = [(position, name) for position, names in _GATE_POSITIONS.items() for name in names]
    numbers = [value for value in _find_constants(nodes) if type(value) is float and value >= 0]
    eps_values, offsets = dict.fromkeys([*numbers, None, 0.0]), (0.0, 1.0) if has_weight else (0.0,)
    choices = itertools.product((False, True), eps_values, offsets, gates if is_gated else [None])
    return [
        NormForm(subtract_mean, eps, offset, width, keeps_order, gate)
        for subtract_mean, eps, offset, gate in choices
        if not (subtract_mean and eps is None)
    ]


def match_norm(graph: fx.Graph, guards: Guards) -> Norm | None:
    """Return the norm that the module `graph` computes from an input and an optional gate."""
    _, *arguments = graph.find_nodes(op="placeholder")
    inputs, nodes = [node for node in arguments if node.users], _find_result_nodes(graph)
    reads = [node for node in graph.nodes if "path" in node.meta and node.users]
    parameters = {node.meta["path"]: node for node in reads}
    if (
        len(parameters) > 2
        or inputs not in (arguments[:1], arguments[:2])
        or not inputs
        or not all(map(is_pure, graph.nodes))
        or not _has_only_norm_calls(nodes, parameters, guards)
    ):
        return None
    shapes = {tuple(guards.add(f"{path}.shape")) for path in parameters}
    shapes |= _find_normalized_shapes(nodes)
    if len(shapes) > 1 or any(len(shape) != 1 or shape[0] < 2 for shape in shapes):
        return None
    width = shapes.pop()[0] if shapes else None

    # The other nodes only lead to the parameters, and would need a real module.
    skipped_nodes = dict.fromkeys({node for node in graph.nodes if get_name(node)} - set(nodes))
    for paths in itertools.permutations(parameters):  # the weight's, and then the bias's
        forms = _list_candidates(nodes, width, bool(parameters), len(inputs) == 2)
        for x, gate, *vectors in _generate_inputs([width] if width else [16, 24]):
            values = dict(zip(inputs, (x, gate), strict=False))
            values |= {node: vectors[paths.index(node.meta["path"])] for node in reads}
            actual = evaluate_graph(graph, skipped_nodes | values)
            operands: Any = (x, gate, *vectors[: len(paths)], None, None)[:4]
            forms = [form for form in forms if is_close(actual, _compute_norm(form, *operands))]
        if forms:
            return Norm(forms[0], *(*[parameters[path] for path in paths], None, None)[:2])
    return None
