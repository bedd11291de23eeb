"""The method of a patched class, which chooses between a fused graph and the original method."""

import functools
from collections.abc import Callable
from typing import Any

from torch import is_grad_enabled
from torch.compiler import is_dynamo_compiling

from ..backends import backend, compiler_traces_reference, uses_triton_backend
from ..dispatch.checkpointing import record_choice, replay_choice
from ..dispatch.gradients import needs_gradient
from ..internals import find_checkpoint_pass, is_compiling
from ..nn.compatibility import is_supported_input
from ..nn.shared_input import SharedInput
from .module_state import STATES, create_state
from .specializations import Specialization, SpecializationCache, get_signature

_UNSUPPORTED_INPUT = Specialization("its first argument was not a dense floating-point tensor")
_TORCH_BACKEND = Specialization("the backend for its input was PyTorch")
_NOT_RECORDED = Specialization("it was not patched in the forward pass of this checkpoint")


def _get_checkpoint_key(module: Any) -> Any:
    """Return a key that identifies `module` in both passes of a checkpoint.

    An unlabeled module, such as a slice of a `Sequential`, may be a new object in each pass.
    """
    return id(module) if module.triton_ops_label else type(module)


def create_fused_method(cache: SpecializationCache) -> Callable[..., Any]:
    cls, name = cache.cls, cache.method_name

    @functools.wraps(getattr(cls, name), updated=())  # libraries read a method's parameters
    def fused_method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        # A wrapper may still call this after `unpatch`.
        if getattr(self, "triton_ops_label", None) is None:
            return getattr(cls, name)(self, *args, **kwargs)
        # A compiler fuses float operators by itself, but not the ops of quantized layers.
        fusion, is_reference = None, compiler_traces_reference()
        if is_reference and is_compiling():
            fusion = cache.search_quantized(self, get_signature(args, kwargs))
        if is_reference and fusion is None:
            return getattr(cls, name)(self, *args, **kwargs)
        x: Any = args[0] if args else next(iter(kwargs.values()), None)
        if type(x) is SharedInput:
            x = x.float_value
        choice: Any = None
        if not is_supported_input(x):
            choice = _UNSUPPORTED_INPUT
        elif not uses_triton_backend(x):
            choice = _TORCH_BACKEND
        if is_dynamo_compiling():
            if fusion is None:
                choice = choice or cache.search(self, get_signature(args, kwargs))
            elif not needs_gradient((x,)):  # whose backward pass would repeat matmuls
                choice = choice or fusion
        else:
            state = STATES.get(id(self)) or create_state(self)
            frame, recomputation = (is_grad_enabled() and find_checkpoint_pass()) or (None, None)
            if recomputation:
                key = _get_checkpoint_key(self)
                choice = replay_choice(frame, recomputation, key, _NOT_RECORDED)
                if choice.function and not uses_triton_backend(x):
                    with backend("triton"):
                        return choice.function(self, *args, *kwargs.values())
            else:
                choice = choice or cache.select(self, get_signature(args, kwargs), state)
                if frame:
                    record_choice(frame, _get_checkpoint_key(self), choice)
            state.last_call, state.fallbacks = choice, ()
        if choice is not None and choice.function is not None:
            return choice.function(self, *args, *kwargs.values())
        return getattr(cls, name)(self, *args, **kwargs)

    return fused_method
