"""The PyTorch reference implementation of `fused_elemwise_activation`."""

from typing import Any

import torch
from torch import Tensor

from ...dispatch import gradients
from ...reference.activations import ACTIVATIONS, DERIVATIVES_FROM_OUTPUT
from ...runtime.precision import get_compute_dtype
from .arguments import Attributes, compute_aligned_shape, get_mode, get_unary_name, is_unary_inner


def _apply_unary(values: Tensor, attributes: Attributes) -> Tensor:
    name = get_unary_name(attributes)
    return values * attributes.scale if name == "scale" else ACTIVATIONS[name](values)


def _align_and_upcast(tensor: Tensor, first_axis: int, rank: int, dtype: torch.dtype) -> Tensor:
    shape = compute_aligned_shape(tensor.shape, first_axis, rank)
    return gradients.reshape_with_copied_gradient(tensor, shape).to(get_compute_dtype(dtype))


def _apply_inner(x: Tensor, y: Tensor, attributes: Attributes) -> Tensor:
    """Return the intermediate result: f(y), x + y or x * y."""
    if is_unary_inner(attributes):
        return _apply_unary(y, attributes)
    return x + y if "+" in get_mode(attributes) else x * y


def _apply_outer(x: Tensor, intermediate: Tensor, attributes: Attributes) -> Tensor:
    if not is_unary_inner(attributes):
        return _apply_unary(intermediate, attributes)
    return x + intermediate if "+" in get_mode(attributes) else x * intermediate


def compute_forward(x: Tensor, y: Tensor, attributes: Attributes) -> list[Tensor]:
    rank = max(x.ndim, y.ndim)
    upcast_x = _align_and_upcast(x, attributes.x_axis, rank, x.dtype)
    upcast_y = _align_and_upcast(y, attributes.y_axis, rank, x.dtype)
    intermediate = _apply_inner(upcast_x, upcast_y, attributes)
    out = _apply_outer(upcast_x, intermediate, attributes).to(x.dtype)
    if not attributes.save_intermediate_out:
        return [out]
    # Copy it, because the outer functor may have saved it for backward or returned an alias.
    intermediate = intermediate.to(x.dtype, copy=True)
    if is_unary_inner(attributes):
        intermediate = gradients.reshape_with_copied_gradient(intermediate, y.shape)
    return [out, intermediate]


def compute_gradients(
    grads: Any, saved: Any, attributes: Attributes, grad_specs: Any
) -> list[Tensor | None]:
    """Return the gradients of x and y that `grad_specs` requires, from the `saved` tensors."""
    out_grad, intermediate_grad = grads
    x, y, out = saved
    grad = intermediate_grad if out_grad is None else out_grad
    if out_grad is None and is_unary_inner(attributes):
        y = gradients.make_zero_placeholder(grad) if y is None else y
        y = y.to(get_compute_dtype(grad.dtype))
        (y_grad,) = gradients.differentiate_reference(
            lambda y: [_apply_unary(y, attributes)], [y], [True], [grad]
        )
        return [None, y_grad]

    if out is not None and out_grad is not None:
        # `out` determines f's derivative, so only the inner functor remains to differentiate.
        out = out.to(get_compute_dtype(out.dtype))
        inner_grad = out_grad * DERIVATIVES_FROM_OUTPUT[get_unary_name(attributes)](out)
        intermediate_grad = inner_grad + (0 if intermediate_grad is None else intermediate_grad)
        out_grad = None

    def recompute_results(x: Tensor, y: Tensor) -> list[Tensor]:
        x = _align_and_upcast(x, attributes.x_axis, grad.ndim, grad.dtype).expand(grad.shape)
        y = _align_and_upcast(y, attributes.y_axis, grad.ndim, grad.dtype)
        intermediate = _apply_inner(x, y, attributes)
        out = _apply_outer(x, intermediate, attributes)
        if intermediate_grad is None:
            return [out, out]
        return [out, gradients.reshape_with_copied_gradient(intermediate, intermediate_grad.shape)]

    inputs = [
        gradients.make_zero_placeholder(grad, spec.shape if spec else ()) if t is None else t
        for t, spec in zip((x, y), grad_specs, strict=True)
    ]
    result_grads = out_grad, intermediate_grad
    return gradients.differentiate_reference(recompute_results, inputs, grad_specs, result_grads)
