"""The two losses in PyTorch operators."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ...dispatch.gradients import differentiate_reference
from ...runtime.precision import get_compute_dtype
from .arguments import Attributes, LinearAttributes, LinearOperands

# PyTorch's operators hold several float32 copies of a chunk, where the kernels hold none.
MAX_CHUNK_SIZE = 512


def transform_logits(logits: Tensor, attributes: Attributes) -> Tensor:
    """Return `logits` in the compute dtype, after `logit_scale` and `softcap`."""
    logits, softcap = logits.to(get_compute_dtype(logits.dtype)), attributes.softcap
    if attributes.logit_scale != 1:
        logits = logits * attributes.logit_scale
    return logits if softcap == math.inf else softcap * torch.tanh(logits / softcap)


def _replace_invalid_targets(target: Tensor, n_classes: int, ignore_index: int) -> tuple[Any, Any]:
    """Return `target` with 0 for each class that is out of range, and a mask of those."""
    target = target.long()
    is_invalid = ((target < 0) | (target >= n_classes)) & (target != ignore_index)
    return target.masked_fill(is_invalid, 0), is_invalid


def compute_losses(logits: Tensor, target: Tensor, weight: Any, attributes: Attributes) -> Tensor:
    """Return the loss of each row, which is NaN if its target is out of range."""
    n_classes, logits = logits.shape[-1], transform_logits(logits, attributes)
    target, is_invalid = _replace_invalid_targets(target, n_classes, attributes.ignore_index)
    losses = functional.cross_entropy(
        logits.reshape(-1, n_classes),
        target.reshape(-1),
        None if weight is None else weight.to(logits.dtype),
        ignore_index=attributes.ignore_index,
        reduction="none",
        label_smoothing=attributes.label_smoothing,
    )
    return losses.view(target.shape) * torch.where(is_invalid, torch.nan, 1.0)


def compute_total_weight(
    target: Tensor, weight: Tensor | None, ignore_index: int, dtype: torch.dtype
) -> Tensor:
    """Return the divisor of a mean: the sum of the class weights of the targets that count."""
    is_counted = target.long() != ignore_index
    if weight is None:
        return is_counted.sum().to(dtype)
    indices = target.long().clamp(0, weight.shape[0] - 1).reshape(-1)
    return torch.where(is_counted.reshape(-1), weight.to(dtype)[indices], 0).sum()


def reduce_losses(losses: Tensor, target: Tensor, weight: Any, attributes: Attributes) -> Tensor:
    if attributes.reduction != "mean":
        return losses.sum() if attributes.reduction == "sum" else losses
    total_weight = compute_total_weight(target, weight, attributes.ignore_index, losses.dtype)
    return losses.sum() / total_weight


def compute_loss_grads(grad: Tensor, target: Tensor, weight: Any, attributes: Attributes) -> Tensor:
    """Return the gradient of each row's loss, given the `grad` of their reduction."""
    if attributes.reduction != "mean":
        return grad
    total_weight = compute_total_weight(target, weight, attributes.ignore_index, grad.dtype)
    # If every target is ignored, the mean is NaN and its gradients are 0, as in PyTorch.
    return grad / total_weight.masked_fill(total_weight == 0, torch.inf)


def _split_chunks(tensor: Tensor, n_row_axes: int, attributes: LinearAttributes) -> Any:
    rows = tensor.reshape(math.prod(tensor.shape[:n_row_axes]), *tensor.shape[n_row_axes:])
    return rows.split(min(attributes.chunk_size, MAX_CHUNK_SIZE))


def compute_linear_loss(operands: LinearOperands, attributes: LinearAttributes) -> Tensor:
    (x, linear_weight, target, linear_bias, weight), loss = operands, attributes.loss
    chunks = zip(*[_split_chunks(t, target.ndim, attributes) for t in (x, target)], strict=True)
    losses = [
        compute_losses(functional.linear(rows, linear_weight, linear_bias), targets, weight, loss)
        for rows, targets in chunks
    ]
    return reduce_losses(torch.cat(losses).view(target.shape), target, weight, loss)


def compute_linear_gradients(
    grad: Tensor, operands: LinearOperands, attributes: LinearAttributes, grad_specs: Any
) -> list[Tensor | None]:
    """Return the gradients of `operands`, recomputing the logits of one chunk at a time."""
    (x, _, target, _, weight), loss = operands, attributes.loss
    loss_grads = compute_loss_grads(grad, target, weight, loss).expand(target.shape)

    def compute_chunk(rows: Any, matrix: Any, targets: Any, bias: Any, weight: Any) -> Any:
        return [compute_losses(functional.linear(rows, matrix, bias), targets, weight, loss)]

    x_grads: list[Any] = []
    totals: list[Any] = [None] * (len(operands) - 1)
    chunks = [_split_chunks(t, target.ndim, attributes) for t in (x, target, loss_grads)]
    for rows, targets, grads in zip(*chunks, strict=True):
        inputs = operands._replace(x=rows, target=targets)
        x_grad, *terms = differentiate_reference(compute_chunk, inputs, grad_specs, [grads])
        x_grads.append(x_grad)
        for index, term in enumerate(terms):
            if term is not None:
                total = totals[index]
                totals[index] = term.to(grad.dtype) if total is None else total + term
    return [torch.cat(x_grads).view(x.shape) if grad_specs.x else None, *totals]
