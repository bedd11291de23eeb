"""`cross_entropy` and `linear_cross_entropy`."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ...checks import FLOATS, check_tensor
from ...dispatch.dispatcher import Dispatcher
from ...dispatch.sharding import is_distributed
from ...runtime.precision import get_autocast_dtype
from .arguments import TRAINABLE_NAMES, Attributes, check_attributes
from .operator import CrossEntropyOperator, LinearCrossEntropyOperator
from .reference import transform_logits


def _has_probabilities(target: Any) -> bool:
    return isinstance(target, Tensor) and target.is_floating_point()


def _call_pytorch(input: Tensor, target: Tensor, weight: Any, values: Any) -> Tensor:
    attributes = check_attributes(Attributes(*values))
    logits = transform_logits(input, attributes)
    return functional.cross_entropy(
        logits,
        target.to(logits.dtype) if _has_probabilities(target) else target.long(),
        None if weight is None else weight.to(logits.dtype),
        ignore_index=attributes.ignore_index,
        reduction=attributes.reduction,
        label_smoothing=attributes.label_smoothing,
    )


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    logit_scale: float = 1.0,
) -> Tensor:
    """Compute `torch.nn.functional.cross_entropy`, with no float32 copy of 16-bit logits.

    A target that is out of range gives a loss of NaN. Class probabilities, `DTensor`s, and inputs
    of three or more dimensions whose classes are not adjacent in memory run PyTorch's operators.

    Args:
        input: float logits, `[C]`, `[N, C]` or `[N, C, d1, ...]`.
        target: int64, int32 or uint8 class indices, shaped like `input` without C, or float class
            probabilities shaped like `input`.
        weight: a float weight for each class, `[C]`.
        ignore_index: rows with this target have no loss and no gradient, and are not read.
        reduction: "mean", which is weighted by `weight`, "sum" or "none".
        label_smoothing: the fraction of the target that is spread over all classes, from 0 to 1.
        softcap: if given, the logits become `softcap * tanh(logits / softcap)`.
        logit_scale: a positive factor for the logits, applied before `softcap`.

    Returns:
        A scalar, or the loss of each target for "none". It is float32 (float64 for float64).

    Example:
        >>> logits = torch.zeros(2, 4, dtype=torch.bfloat16)
        >>> round(cross_entropy(logits, torch.tensor([3, -100])).exp().item(), 4)
        4.0
    """
    values = (ignore_index, reduction, label_smoothing, softcap, logit_scale)
    if isinstance(input, Tensor) and isinstance(target, Tensor):
        has_strided_classes = input.ndim > 2 and input.stride(1) != 1
        if has_strided_classes or target.is_floating_point() or is_distributed(input):
            check_tensor("input", input, FLOATS)
            return _call_pytorch(input, target, weight, values)
        if input.ndim > 2:
            input = input.movedim(1, -1)
        elif input.ndim == 1 and target.shape == (1,):  # which PyTorch accepts too
            target = target[0]
    return CROSS_ENTROPY.call((input, target, weight), values)[0]


def _autocast(tensor: Any, dtype: torch.dtype) -> Any:
    is_cast = isinstance(tensor, Tensor) and tensor.dtype in FLOATS[:3]
    return tensor.to(dtype) if is_cast else tensor


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    chunk_size: int = 2048,
) -> Tensor:
    """Compute `cross_entropy(linear(input, linear_weight, linear_bias), target)` in chunks of rows.

    Only one chunk's logits exist at a time. For a mean or a sum, the forward pass also computes
    the gradients, so a training step takes three matmuls, like the unfused form. For "none" and in
    float16, the backward pass recomputes the logits, which is a fourth. Autocast applies as it
    does to `linear`. Class probabilities and a `linear_weight` of `[C, d1, ..., H]` run PyTorch's
    operators on all the logits.

    Args:
        input: a float tensor, `[..., H]`.
        linear_weight: `[C, H]`, with the dtype of `input`.
        target: int64, int32 or uint8 class indices, `[...]`.
        linear_bias: `[C]`, with the dtype of `input`.
        weight, ignore_index, reduction, label_smoothing, softcap, logit_scale: as in
            `cross_entropy`.
        chunk_size: the most rows in a chunk, rounded up to a multiple of 16. Fewer rows take less
            memory and more time, since each chunk updates the whole gradient of `linear_weight`.

    Returns:
        A scalar, or `[...]` for "none". It is float32 (float64 for float64).

    Example:
        >>> hidden, head = torch.randn(2, 5, 16), torch.zeros(100, 16, requires_grad=True)
        >>> loss = linear_cross_entropy(hidden, head, torch.randint(100, (2, 5)))
        >>> round(loss.exp().item(), 2)
        100.0
    """
    values = (ignore_index, reduction, label_smoothing, softcap, logit_scale)
    if isinstance(input, Tensor) and (dtype := get_autocast_dtype(input)):
        input, linear_weight, linear_bias = [
            _autocast(tensor, dtype) for tensor in (input, linear_weight, linear_bias)
        ]
    if _has_probabilities(target) or getattr(linear_weight, "ndim", 0) > 2:
        bias = None if linear_bias is None else linear_bias.flatten()
        logits = functional.linear(input, linear_weight.flatten(0, -2), bias)
        if input.ndim > 2:
            raise ValueError(f"input must be [N, H] or [H] in this form, got {list(input.shape)}")
        return _call_pytorch(logits.unflatten(-1, linear_weight.shape[:-1]), target, weight, values)
    pairs = zip(TRAINABLE_NAMES, (input, linear_weight, linear_bias), strict=True)
    names = [name for name, tensor in pairs if getattr(tensor, "requires_grad", False)]
    precomputed = " ".join(names) if torch.is_grad_enabled() else ""
    tensors = (input, linear_weight, target, linear_bias, weight)
    return LINEAR_CROSS_ENTROPY.call(tensors, (*values, chunk_size, precomputed))[0]


CROSS_ENTROPY = Dispatcher(CrossEntropyOperator())
LINEAR_CROSS_ENTROPY = Dispatcher(LinearCrossEntropyOperator())
