"""Fuses the rotary embedding that a `forward` applies through a global function.

An attention's `forward` is rarely traceable, so it is not rewritten as a graph. A copy of its
code refers to another global name instead, whose function runs the kernel where that is equivalent.
"""

import functools
import inspect
import threading
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ..dispatch.checkpointing import record_choice, replay_choice
from ..internals import find_checkpoint_pass, is_traced, is_transformed
from ..nn.compatibility import is_supported_input
from ..ops.rotary.api import apply_rotary_embedding
from .bytecode import get_instructions
from .guards import Guards
from .module_state import record_fallback
from .rotary_patterns import RotaryForm, is_rotary_function, match_rotary_call
from .symbols import get_package
from .tracing import Signature, unwrap_forward, unwrap_kernel_routing

ROTARY_LABEL = "apply_rotary_embedding"
MAX_FORMS = 64  # of one function; more means that an argument changes constantly
_current = threading.local()  # has the `module` whose `forward` is running, for `explain`


def _get_function(value: Any) -> Any:
    """Return the Python function that calling `value` runs, or None.

    The `kernels` package wraps a function in a module, so that a model can replace it.
    """
    if isinstance(value, nn.Module) and get_package(forward := type(value).forward) == "kernels":
        cells = dict(zip(forward.__code__.co_freevars, forward.__closure__ or (), strict=True))
        value = "func" in cells and "forward" not in vars(value) and cells["func"].cell_contents
    return value if inspect.isfunction(value) else None


def _is_kernelized(module: nn.Module) -> bool:
    """Return whether the `kernels` package has replaced a function for `module`."""
    return any("forward" in vars(f) for f in vars(module).get("_kernel_funcs", {}).values())


def _run_kernel(form: RotaryForm, tensors: list[Tensor]) -> Any:
    """Return the result for `tensors`, or None if their shapes are not those of `form`."""
    heads, tables = tensors[:-2], tensors[-2:]
    if form.head_axis == 2:
        heads = [x.transpose(1, 2) for x in heads]
    query, key = heads[0], heads[-1]
    n_batches, _, n_tokens, _ = query.shape
    if (
        tables[0].shape[:2] not in ((1, n_tokens), (n_batches, n_tokens))
        or tables[0].shape != tables[1].shape
        or (key.shape[0], key.shape[2]) != (n_batches, n_tokens)
    ):
        return None
    (cos, sin), heads = form.get_tables(*tables), form.get_heads(heads)
    results: Any = apply_rotary_embedding(
        heads[0],
        heads[1] if len(heads) == 2 else None,
        cos,
        sin,
        interleaved=form.interleaved,
        out_dtype=form.out_dtype,
    )[: len(heads)]
    if form.head_axis == 2:
        results = tuple([out.transpose(1, 2) for out in results])
    return results if len(heads) == 2 else results[0]


def _describe_argument(value: Any) -> Any:
    if type(value) is Tensor:
        return value.ndim, value.shape[-1:], value.dtype, value.device
    return (type(value), value) if value is None or type(value) in (int, bool) else object


def _create_fused_function(scope: dict[str, Any], name: str) -> Callable[..., Any]:
    """Return a replacement for the function `scope[name]`, which it looks up at each call."""
    forms: dict[Any, tuple[RotaryForm | None, Any]] = {}  # each with the check of its guards

    def find_form(function: Any, args: Any, kwargs: Any) -> RotaryForm | None:
        key = function, *map(_describe_argument, (*args, *kwargs.values())), *kwargs
        form, check_guards = forms.get(key, (None, None))
        if check_guards is None or not check_guards(None):
            # A tracer would record the pattern matching.
            if object in key or len(forms) >= MAX_FORMS or is_traced() or is_transformed():
                return None
            form = match_rotary_call(function, args, kwargs, guards := Guards(nn.Module()))
            forms[key] = form, guards.compile()
        return form

    def fused_rotary_embedding(*args: Any, **kwargs: Any) -> Any:
        function = _get_function(scope[name])
        frame, recomputation = (torch.is_grad_enabled() and find_checkpoint_pass()) or (None, None)
        if recomputation:
            form = replay_choice(frame, recomputation, name, None)
        else:
            form = find_form(function, args, kwargs) if function else None
            if frame:
                record_choice(frame, name, form)
        tensors = [value for value in (*args, *kwargs.values()) if type(value) is Tensor]
        is_supported = form and all(map(is_supported_input, tensors))
        if form and is_supported and (results := _run_kernel(form, tensors)) is not None:
            return results
        record_fallback(_current.module, ROTARY_LABEL, f"no kernel takes its arguments for {name}")
        return scope[name](*args, **kwargs)

    return fused_rotary_embedding


@functools.cache
def _redirect_globals(function: Any, names: frozenset[str]) -> Any:
    """Return a copy of `function` that calls the fused form of each global in `names`."""
    code, scope = function.__code__, function.__globals__
    aliases = {name: f"_triton_ops_{name}" for name in names}
    for name, alias in aliases.items():
        scope.setdefault(alias, _create_fused_function(scope, name))
    code = code.replace(co_names=tuple(aliases.get(name, name) for name in code.co_names))
    copy = types.FunctionType(code, scope, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def fuse_rotary_calls(method: Any, signature: Signature, guards: Guards) -> Any:
    """Return `method` with fused rotary embeddings, taking the `signature` by position, or None."""
    function, deprecated_keywords = unwrap_forward(unwrap_kernel_routing(method))
    if not inspect.isfunction(function) or deprecated_keywords & set(signature.keywords):
        return None
    scope, instructions = function.__globals__, get_instructions(function.__code__)
    # `co_names` also holds the names of attributes, which must stay as they are.
    names = frozenset(
        name
        for name in function.__code__.co_names
        if {i.operation for i in instructions if i.argument == name} == {"load_global"}
        and (callee := _get_function(scope.get(name)))
        and is_rotary_function(callee)
    )
    if not names or guards.add_call(_is_kernelized, "self"):
        return None
    copy, keywords = _redirect_globals(function, names), signature.keywords
    n_positional = len(signature.argument_types) - len(keywords)

    def run_with_fused_rotary(module: Any, *values: Any) -> Any:
        args, kwargs = values[:n_positional], dict(zip(keywords, values[n_positional:]))  # noqa: B905
        if is_dynamo_compiling():
            return function(module, *args, **kwargs)
        _current.module = module
        try:
            return copy(module, *args, **kwargs)
        finally:
            _current.module = None

    return run_with_fused_rotary
