"""Helpers for backward passes in PyTorch, and for gradients that share memory."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..internals import get_view_base, is_transformed


def needs_gradient(tensors: Sequence[Any]) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:  # a loop, because `any` would double the cost of this function
            if getattr(tensor, "requires_grad", False):
                return True
    return False


def get_first_tensor(tensors: Sequence[Any]) -> Any:
    for tensor in tensors:
        if tensor is not None:
            return tensor
    return None


def make_zero_placeholder(template: Tensor, shape: Sequence[int] | None = None) -> Tensor:
    """Return zeros like `template`, for an unsaved input in which the reference is linear."""
    # `template.new_zeros` would be batched if `template` is a batch of gradients.
    zero = torch.zeros((), dtype=template.dtype, device=template.device)
    return zero.expand(template.shape if shape is None else shape)


def would_adopt_gradient(tensor: Tensor) -> bool:
    """Whether a gradient for `tensor` must not share memory with another gradient.

    A leaf copies a gradient that has other references. A gradient that passes through a view is a
    new tensor on the same storage, which the leaf keeps as `.grad` and later accumulates into.
    """
    base = get_view_base(tensor)
    return base is not None and base.is_leaf


def reshape_with_copied_gradient(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """Reshape `tensor` so that its gradient is never a view; see `would_adopt_gradient`."""
    if len(actual_shape := tensor.shape) == len(shape) and actual_shape == tuple(shape):
        return tensor
    return tensor.reshape(1, *shape).select(0, 0)  # a view whose backward pass copies


def differentiate_reference(
    reference: Callable[..., Sequence[Tensor]],
    inputs: Sequence[Any],
    needs_grad: Sequence[Any],
    grads: Sequence[Tensor | None],
) -> list[Tensor | None]:
    """Return the gradients of the `inputs` that `needs_grad` marks. None in `grads` is unused."""

    def compute_used_results(*primals: Tensor) -> list[Tensor]:
        remaining = iter(primals)
        pairs = zip(inputs, needs_grad, strict=True)
        results = reference(*[next(remaining) if is_needed else t for t, is_needed in pairs])
        return [out for out, grad in zip(results, grads, strict=False) if grad is not None]

    primals = [t for t, is_needed in zip(inputs, needs_grad, strict=True) if is_needed]
    used_grads = [grad for grad in grads if grad is not None]
    gradients: Sequence[Tensor | None]
    if not primals:
        gradients = []
    # Dynamo and transforms support only `vjp`, which raises under saved-tensor hooks.
    elif torch.compiler.is_dynamo_compiling() or is_transformed():
        gradients = torch.func.vjp(compute_used_results, *primals)[1](used_grads)
    else:
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            # Views separate the gradients of inputs that alias or depend on each other.
            views = [
                t.view_as(t) if t.requires_grad else t.detach().requires_grad_() for t in primals
            ]
            results = compute_used_results(*views)
            outs = [out for out in results if out.requires_grad]
            out_grads = [g for g, out in zip(used_grads, results, strict=True) if out.requires_grad]
            gradients = torch.autograd.grad(
                outs, views, out_grads, create_graph=create_graph, allow_unused=True
            )
    remaining = iter(gradients)
    return [next(remaining) if is_needed else None for is_needed in needs_grad]
