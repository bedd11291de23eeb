"""Identifies a function that computes a rotary embedding, however it is written.

Its graph may only multiply, add and rearrange features, so it computes one polynomial of its
arguments. If that agrees with a known form on random inputs in float64, then it is that form.
"""

import functools
import inspect
import itertools
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from ..checks import FLOATS
from ..ops.rotary.operator import rotate
from .graphs import get_name, is_in_place
from .guards import Guards
from .patterns import evaluate_graph, is_close, is_tensor_indexing
from .proxies import Untraceable
from .tracing import OTHER, TENSOR, Signature, trace

_ROTARY_CALLS = frozenset({
    "add", "sub", "mul", "neg", "floordiv", "cat", "concat", "stack", "chunk", "split", "unbind",
    "unsqueeze", "flatten", "view", "reshape", "transpose", "contiguous", "repeat_interleave",
    "to", "type_as", "float", "getattr", "getitem", "size", "unpack_values",
})  # fmt: skip
# How a function derives a value for each rotated feature from its `cos` or `sin` argument.
_TABLE_EXPANSIONS: tuple[Callable[[Tensor], Tensor], ...] = (
    lambda table: table,
    lambda table: torch.cat([table, table], -1),
    lambda table: torch.stack([table, table], -1).flatten(-2),
    lambda table: torch.cat([table[..., : table.shape[-1] // 2]] * 2, -1),
    lambda table: torch.stack([table[..., : table.shape[-1] // 2]] * 2, -1).flatten(-2),
)
_PROBE_SIZES = ((2, 3, 5, 2), (3, 7, 4, 1))  # batch, heads, tokens, and the batch of the tables


class RotaryForm(NamedTuple):
    head_axis: int  # 1 or 2; the other is the tokens
    interleaved: bool
    is_sin_first: bool
    expand_table: Callable[[Tensor], Tensor]
    deinterleaves: bool  # whether the even features first move before the odd ones
    out_dtype: Any = None

    def get_heads(self, heads: list[Tensor]) -> list[Tensor]:
        if not self.deinterleaves:
            return heads
        return [torch.cat([x[..., ::2], x[..., 1::2]], -1) for x in heads]

    def get_tables(self, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
        cos, sin = (second, first) if self.is_sin_first else (first, second)
        return self.expand_table(cos), self.expand_table(sin)


def _call_function(self: Any, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)  # noqa: F821


def _indexes_only_features(index: Any) -> bool:
    """Return whether `index` keeps every batch, head and token, however many there are."""
    items = list(index) if type(index) is tuple else [index]
    if items[0] is ... or len([item for item in items if item is not None]) == 4:
        items = items[:-1] if items[-1] is not None else items
    return all(item is None or item is ... or item == slice(None) for item in items)


def _is_rotary_call(node: fx.Node) -> bool:
    if get_name(node) not in _ROTARY_CALLS or is_in_place(node):
        return False
    if get_name(node) == "getitem" and is_tensor_indexing(node):
        container = get_name(node.args[0])
        is_sequence = container in ("chunk", "split", "unbind", "unpack_values")
        return is_sequence or _indexes_only_features(node.args[1])
    # A cast to a narrow dtype, or to a named device, would change the function.
    constants = (*node.args, *node.kwargs.values())
    if any(isinstance(value, torch.dtype) and value not in FLOATS[2:] for value in constants):
        return False
    return all(v in ("shape", "dtype", "device") for v in constants if isinstance(v, str))


def _trace_call(function: Any, guards: Guards, args: Any, kwargs: Any) -> fx.Graph | None:
    values = (*args, *kwargs.values())
    kinds = [TENSOR if isinstance(v, Tensor) else OTHER if type(v) is int else v for v in values]
    caller = types.FunctionType(_call_function.__code__, {"function": function})
    try:
        graph = trace(guards, "self", caller, Signature(tuple(kinds), tuple(kwargs)))
    except Untraceable:
        return None
    return graph if all(_is_rotary_call(node) for node in graph.nodes if get_name(node)) else None


def _generate_probes(tensors: list[Tensor], head_axis: int) -> Iterator[list[Tensor]]:
    """Yield random CPU tensors in float64, with the last sizes of `tensors`."""
    options: Any = {"generator": torch.Generator().manual_seed(0), "dtype": torch.float64}
    for n_batches, n_heads, n_tokens, n_tables in _PROBE_SIZES:
        shapes = [(n_batches, n_heads + 3 * i, n_tokens) for i in range(len(tensors) - 2)]
        shapes = [(b, h, t) if head_axis == 1 else (b, t, h) for b, h, t in shapes]
        pairs = zip([*shapes, (n_tables, n_tokens), (n_tables, n_tokens)], tensors, strict=True)
        yield [torch.randn(*shape, t.shape[-1], device="cpu", **options) for shape, t in pairs]


def _matches_form(form: RotaryForm, probe: list[Tensor], actual: Any) -> bool:
    heads, (cos, sin) = form.get_heads(probe[:-2]), form.get_tables(*probe[-2:])
    outputs = actual if len(heads) == 2 else (actual,)
    if cos.shape[-1] % 2 or not 0 < cos.shape[-1] <= heads[0].shape[-1]:
        return False
    axis = form.head_axis
    expected = [rotate(x.transpose(1, axis), cos, sin, form.interleaved) for x in heads]
    expected = [out.transpose(1, axis) for out in expected]
    has_same_type = type(outputs) is tuple and len(outputs) == len(heads)
    return has_same_type and all(map(is_close, outputs, expected))


@torch.no_grad()
def match_rotary_call(function: Any, args: Any, kwargs: Any, guards: Guards) -> RotaryForm | None:
    """Return the form of `function` for arguments like these, at any batch, heads and tokens.

    Its tensors must be a query, optionally a key, and two tables. Its result is one tensor, or a
    tuple of two. `guards` gets the globals that it reads.
    """
    values = (*args, *kwargs.values())
    tensors = [value for value in values if isinstance(value, Tensor)]
    if (
        [t.ndim for t in tensors] not in ([4, 3, 3], [4, 4, 3, 3])
        or len({(t.dtype, t.shape[-1]) for t in tensors[:-2]}) > 1
        or not all(t.dtype in FLOATS and t.device == tensors[0].device for t in tensors)
        or not (graph := _trace_call(function, guards, args, kwargs))
    ):
        return None
    _, *placeholders = graph.find_nodes(op="placeholder")

    def substitute(probe: list[Tensor]) -> list[Any]:
        remaining = iter(probe)
        return [next(remaining) if isinstance(value, Tensor) else value for value in values]

    for axis in (1, 2):
        choices = itertools.product((False, True), (False, True), _TABLE_EXPANSIONS, (False, True))
        forms = [RotaryForm(axis, *choice) for choice in choices]
        for probe in _generate_probes(tensors, axis):
            actual = evaluate_graph(graph, dict(zip(placeholders, substitute(probe), strict=True)))
            forms = [form for form in forms if _matches_form(form, probe, actual)]
        if forms:
            cast = substitute([p.to(t.dtype) for p, t in zip(probe, tensors, strict=True)])
            result = function(*cast[: len(args)], **dict(zip(kwargs, cast[len(args) :])))  # noqa: B905
            first, *others = result if type(result) is tuple else (result,)
            if all(out.dtype == first.dtype for out in others):
                return forms[0]._replace(out_dtype=first.dtype)
    return None


@functools.cache
def is_rotary_function(function: Any) -> bool:
    """Return whether `function` is a rotary embedding when it gets its required arguments."""
    code = function.__code__
    n_required = code.co_argcount - len(function.__defaults__ or ())
    if n_required not in (3, 4) or code.co_flags & inspect.CO_VARARGS:
        return False
    heads = [torch.empty(1, 1, 1, 16, dtype=torch.float32, device="cpu")] * (n_required - 2)
    tables = [heads[0].new_empty(1, 1, width) for width in (16, 8)]
    guards = Guards(nn.Module())
    return any(match_rotary_call(function, (*heads, t, t), {}, guards) for t in tables)
