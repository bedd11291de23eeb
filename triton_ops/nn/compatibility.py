"""Checks for whether a kernel can replace the `forward` of a module."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ..checks import FLOATS
from ..dispatch.sharding import is_distributed
from ..internals import is_jit_tracing, is_traced

_HAS_JIT_TRACER = hasattr(torch.jit, "trace")  # if False, calls skip the tracing check


def is_supported_input(x: Any) -> bool:
    """Return whether `x` is a dense float tensor that the kernels accept.

    The result is False under tracers that support only PyTorch's own modules.
    """
    is_known_type = type(x) is Tensor or type(x) is nn.Parameter or is_distributed(x)
    # The exporter passes its own tensor subclass.
    if not (is_known_type or (isinstance(x, Tensor) and is_traced() and not is_dynamo_compiling())):
        return False
    is_dense_float = x.dtype in FLOATS and x.layout is torch.strided and not x.is_nested
    return is_dense_float and not (_HAS_JIT_TRACER and is_jit_tracing())


def has_unmodified_forward(cls: type[nn.Module]) -> bool:
    """Return False if another library has replaced or wrapped `cls.forward`."""
    forward = cls.forward
    if getattr(forward, "__module__", None) != cls.__module__ or hasattr(forward, "__wrapped__"):
        return False
    # Dynamo misreads `__qualname__`.
    return is_dynamo_compiling() or forward.__qualname__ == f"{cls.__name__}.forward"


def is_dispatched_by_accelerate(module: nn.Module) -> bool:
    """Return whether `module.forward` is wrapped only by accelerate's `device_map` hook."""
    has_hook = type(module.__dict__.get("_hf_hook")).__name__ == "AlignDevicesHook"
    return has_hook and getattr(module._old_forward, "__func__", None) is type(module).forward
