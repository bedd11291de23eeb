"""Fuses the loss of a language model, by deferring its head's result during a call with labels."""

import contextlib
import dataclasses
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn import functional

from ..backends import uses_triton_backend
from ..internals import find_checkpoint_pass, get_view_base, has_hooks, is_traced, is_transformed
from ..nn.compatibility import has_unmodified_forward, is_supported_input
from ..runtime.precision import get_autocast_dtype
from .deferred_logits import DeferredLogits, Form, HeadCall, LazyValue
from .module_state import STATES, create_state
from .specializations import Specialization

DROPS_LOGITS = "triton_ops_drops_logits"  # an attribute of a model, for `return_logits=False`


def _find_labels_index(cls: type) -> int | None:
    """Return the position of `labels` among the arguments of `forward`, without `self`."""
    forward = getattr(cls, "forward", None)
    if not hasattr(cls, "get_output_embeddings") or not inspect.isfunction(forward):
        return None
    names = list(inspect.signature(forward).parameters)[1:]
    return names.index("labels") if "labels" in names else None


def _get_head(model: Any) -> nn.Module | None:
    try:
        head = model.get_output_embeddings()
    except (AttributeError, NotImplementedError):
        return None
    return head if isinstance(head, nn.Module) else None


def get_loss_label(model: nn.Module) -> str:
    """Return the function that computes the loss of `model`, or "" if it has no output head."""
    if _find_labels_index(type(model)) is None or (head := _get_head(model)) is None:
        return ""
    is_linear = DROPS_LOGITS in vars(model) and _is_unmodified_linear(head)
    return "linear_cross_entropy" if is_linear else "cross_entropy"


def _is_unmodified_linear(head: Any) -> bool:
    return (
        type(head).forward is nn.Linear.forward
        and type(head).__call__ is nn.Module.__call__
        and has_unmodified_forward(nn.Linear)
        and "forward" not in vars(head)
        and not has_hooks(head)
        and type(head.weight) is nn.Parameter
        and type(head.bias) in (nn.Parameter, type(None))
    )


def _is_deferrable(x: Any) -> bool:
    return type(x) is Tensor and is_supported_input(x) and x.ndim > 1 and not x.is_meta


def _defer_matmul(head: Any, x: Tensor, calls: list[HeadCall]) -> Tensor:
    # The copy is safe from in-place operators, and each alias has a gradient of its own.
    tensors: Any = x.clone(), *[p if p is None else p.view_as(p) for p in (head.weight, head.bias)]
    calls.append(call := HeadCall([t for t in tensors if t is not None], tensors[1:]))
    dtype = (x.dtype != torch.float64 and get_autocast_dtype(x)) or x.dtype
    metadata = torch.empty(*x.shape[:-1], len(head.weight), dtype=dtype, device="meta")
    return call.defer(
        LazyValue(call, lambda: functional.linear(*tensors)), metadata, Form(tensors[0])
    )


def _defer_operators(logits: Tensor, calls: list[HeadCall]) -> Tensor:
    # An in-place operator on a view sends the gradient directly to its base.
    base = get_view_base(logits)
    calls.append(call := HeadCall([logits if base is None else base], None))
    metadata = torch.empty_strided(logits.shape, logits.stride(), dtype=logits.dtype, device="meta")
    return call.defer(LazyValue(call, lambda: logits), metadata, Form(logits))


@contextlib.contextmanager
def _intercept_head(head: Any, defers_matmul: bool) -> Iterator[list[HeadCall]]:
    """Make `head` return deferred tensors in this thread, and yield the list of its calls."""
    calls, thread = list[HeadCall](), threading.get_ident()

    def forward(input: Any) -> Any:
        # A checkpoint's recomputation runs later, and would save other tensors.
        if threading.get_ident() == thread and _is_deferrable(input) and not find_checkpoint_pass():
            return _defer_matmul(head, input, calls)
        return nn.Linear.forward(head, input)

    def replace_result(module: Any, args: Any, result: Any) -> Any:
        if threading.get_ident() != thread or module is not head or not _is_deferrable(result):
            return None
        is_fusable = uses_triton_backend(result) and not find_checkpoint_pass()
        return _defer_operators(result, calls) if is_fusable else None

    with contextlib.ExitStack() as stack:
        if defers_matmul:
            vars(head)["forward"] = forward
            stack.callback(vars(head).pop, "forward", None)
        else:
            stack.enter_context(head.register_forward_hook(replace_result))
        yield calls


def _resolve_output(value: Any) -> Any:
    """Return `value` with each deferred tensor computed, or None if its matmul was fused."""
    if type(value) is DeferredLogits:
        call = value.call
        is_dropped = call.parameters and call.has_fused_loss and not call.is_materialized
        return None if is_dropped else value.value.get()
    if type(value) in (tuple, list):
        return type(value)(map(_resolve_output, value))
    if dataclasses.is_dataclass(value) and isinstance(value, dict):  # as a `ModelOutput` is
        if any(type(item) is DeferredLogits for item in value.values()):
            return type(value)(**{name: _resolve_output(item) for name, item in value.items()})
    elif type(value) is dict:
        return {name: _resolve_output(item) for name, item in value.items()}
    return value


def _drop_logits(output: Any) -> Any:
    if not isinstance(output, dict) or not {"loss", "logits"} <= output.keys():
        return output
    return type(output)(**{name: None if name == "logits" else output[name] for name in output})


def _describe_calls(calls: list[HeadCall]) -> Specialization:
    fused = [call for call in calls if call.has_fused_loss]
    labels = tuple("linear_cross_entropy" if c.parameters else "cross_entropy" for c in fused)
    if calls:
        return Specialization("" if fused else "its loss is no plain cross-entropy", labels=labels)
    return Specialization("it had no labels, or its head gave no tensor that the kernels take")


def add_loss_fusion(cls: type, method: Callable[..., Any]) -> Callable[..., Any]:
    """Return `method`, the `forward` for a subclass of `cls`, with a fused loss if it has one."""
    if (labels_index := _find_labels_index(cls)) is None:
        return method

    @functools.wraps(method, updated=())
    def forward_with_fused_loss(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if getattr(self, "triton_ops_label", None) is None:
            return method(self, *args, **kwargs)
        labels = args[labels_index] if labels_index < len(args) else kwargs.get("labels")
        drops_logits = labels is not None and DROPS_LOGITS in self.__dict__
        if is_dynamo_compiling() or is_traced() or is_transformed():
            output = method(self, *args, **kwargs)
            return _drop_logits(output) if drops_logits else output
        if (head := _get_head(self)) is None:
            return method(self, *args, **kwargs)
        if labels is None:
            output, calls = method(self, *args, **kwargs), []
        else:
            with _intercept_head(head, drops_logits and _is_unmodified_linear(head)) as calls:
                output = _resolve_output(method(self, *args, **kwargs))
            for call in calls:
                call.materialize()  # any tensor that the model has stored, before a weight changes
        (STATES.get(id(self)) or create_state(self)).last_call = _describe_calls(calls)
        return output

    return forward_with_fused_loss
