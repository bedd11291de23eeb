"""Backend selection: whether a call runs the Triton kernels or the PyTorch reference."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import torch
from torch import Tensor

from .checks import check_choice
from .internals import INTERPRETING, TRITON_INSTALLED, is_traced

BACKEND_NAMES = ("auto", "triton", "torch")


def _check_backend(name: str, argument: str) -> str:
    check_choice(argument, name, BACKEND_NAMES)
    if name == "triton" and not TRITON_INSTALLED:
        raise ValueError(f"{argument} is 'triton', but Triton is not installed; use 'auto'")
    return name


_ENV_VARIABLE = "TRITON_OPS_BACKEND"
_default_backend = _check_backend(os.environ.get(_ENV_VARIABLE) or "auto", _ENV_VARIABLE)
_current_backend = _default_backend
# Keyed by a token per `with` block, so that blocks in different threads may exit in any order.
_active_contexts: dict[object, str] = {}
_lock = threading.Lock()
# Non-empty while a sweep records the calls of a model on the meta device.
meta_planning_tokens: list[object] = []


@contextmanager
def backend(name: str) -> Iterator[None]:
    """Select the backend inside a `with` block.

    The selection is process-wide, like that of `torch.nn.attention.sdpa_kernel`, because autograd
    recomputes checkpointed layers on its own threads. Outside any block, the environment variable
    `TRITON_OPS_BACKEND` selects the backend, and the default is "auto".

    Args:
        name: "triton" for the kernels, "torch" for the PyTorch reference, or "auto" for the
            kernels on GPU tensors and the reference on other tensors.

    Returns:
        A context manager that restores the previous backend on exit.

    Raises:
        ValueError: On entry, if `name` is unknown, or is "triton" and Triton is not installed.

    Example:
        >>> with backend("torch"):
        ...     backend_for(torch.ones(4))
        'torch'
    """
    global _current_backend
    token = object()
    with _lock:
        _current_backend = _active_contexts[token] = _check_backend(name, "backend")
    try:
        yield
    finally:
        with _lock:
            del _active_contexts[token]
            _current_backend = next(reversed(_active_contexts.values()), _default_backend)


def uses_triton_backend(tensor: Tensor) -> bool:
    if _current_backend == "auto":
        return TRITON_INSTALLED if tensor.is_cuda else INTERPRETING and tensor.is_cpu
    return _current_backend == "triton" and (not tensor.is_meta or bool(meta_planning_tokens))


def compiler_traces_reference() -> bool:
    """Return whether a compiler or exporter is tracing, and should trace the PyTorch reference.

    A compiler can fuse the reference with adjacent ops, whereas a custom op is a fusion barrier.
    """
    # `is_compiling` is process-wide, and `is_traced` is specific to this thread.
    return _current_backend == "auto" and torch.compiler.is_compiling() and is_traced()


def backend_for(tensor: Tensor) -> Literal["triton", "interpreter", "torch"]:
    """Return the implementation that a call on `tensor` would run.

    Args:
        tensor: A tensor of any shape and dtype. Only its device matters.

    Returns:
        "triton" for compiled kernels, "interpreter" for kernels in Triton's interpreter
        (`TRITON_INTERPRET=1`), or "torch" for the PyTorch reference.

    Example:
        >>> backend_for(torch.empty(4, device="meta"))
        'torch'
    """
    if not uses_triton_backend(tensor):
        return "torch"
    return "interpreter" if INTERPRETING else "triton"
