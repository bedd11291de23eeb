"""The arguments of the two losses, and their validation."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...checks import (
    FLOATS,
    check_choice,
    check_int,
    check_number,
    check_operand,
    check_shape,
    check_tensor,
)
from ...dispatch.schema import INFERRED

TARGET_DTYPES = (torch.int64, torch.int32, torch.uint8)


class Operands(NamedTuple):
    logits: Tensor  # the classes are the last axis
    target: Tensor
    weight: Tensor | None = None


class Saved(NamedTuple):
    logits: Tensor
    target: Tensor
    weight: Tensor | None
    log_sum_exp: Tensor | None  # None if PyTorch ran the forward pass
    total_weight: Tensor | None  # the divisor of a mean


class Attributes(NamedTuple):
    ignore_index: int = -100
    reduction: str = "mean"
    label_smoothing: float = 0.0
    softcap: float = INFERRED  # infinity, once checked, if there is no cap
    logit_scale: float = 1.0


class LinearOperands(NamedTuple):
    x: Tensor
    linear_weight: Tensor
    target: Tensor
    linear_bias: Tensor | None = None
    weight: Tensor | None = None


class LinearSaved(NamedTuple):
    x: Tensor
    linear_weight: Tensor
    target: Tensor
    linear_bias: Tensor | None
    weight: Tensor | None
    # The gradients of the sum of the losses, if the forward pass computed them.
    x_grad: Tensor | None
    linear_weight_grad: Tensor | None
    linear_bias_grad: Tensor | None


class LinearAttributes(NamedTuple):
    ignore_index: int = -100
    reduction: str = "mean"
    label_smoothing: float = 0.0
    softcap: float = INFERRED
    logit_scale: float = 1.0
    chunk_size: int = 2048
    # Which gradients the forward pass computes, as names in `TRAINABLE_NAMES` joined by spaces.
    precomputed: str = ""

    @property
    def loss(self) -> Attributes:
        return Attributes._make(self[: len(Attributes._fields)])


TRAINABLE_NAMES = ("x", "linear_weight", "linear_bias")


def check_attributes(attributes: Attributes) -> Attributes:
    ignore_index, reduction, smoothing, softcap, scale = attributes
    check_choice("reduction", reduction, ("mean", "sum", "none"))
    if not 0 <= (smoothing := check_number("label_smoothing", smoothing)) <= 1:
        raise ValueError(f"label_smoothing must be from 0 to 1, got {smoothing}")
    if not (softcap := math.inf if softcap is None else check_number("softcap", softcap)) > 0:
        raise ValueError(f"softcap must be positive or None, got {softcap}")
    if not 0 < (scale := check_number("logit_scale", scale)) < math.inf:
        raise ValueError(f"logit_scale must be positive and finite, got {scale}")
    return Attributes(check_int("ignore_index", ignore_index), reduction, smoothing, softcap, scale)


def _check_targets(x: Tensor, target: Tensor, weight: Tensor | None, n_classes: int) -> None:
    if n_classes == 0:
        raise ValueError("the number of classes must be positive, got 0")
    check_tensor("target", target, TARGET_DTYPES, x.device)
    check_shape("target", target, tuple(x.shape[:-1]))
    check_operand("weight", weight, x, FLOATS, (n_classes,))


def _check_input(x: Tensor) -> None:
    check_tensor("input", x, FLOATS)
    if x.ndim == 0:
        raise ValueError("input must have at least one dimension, got a scalar")


def check_operands(operands: Operands) -> None:
    _check_input(operands.logits)
    _check_targets(*operands, operands.logits.shape[-1])


def check_linear_arguments(
    operands: LinearOperands, attributes: LinearAttributes
) -> LinearAttributes:
    x, linear_weight, target, linear_bias, weight = operands
    _check_input(x)
    check_tensor("linear_weight", linear_weight, (x.dtype,), x.device)
    if linear_weight.ndim != 2 or linear_weight.shape[1] != x.shape[-1]:
        expected, actual = f"[classes, {x.shape[-1]}]", list(linear_weight.shape)
        raise ValueError(f"linear_weight must have shape {expected}, got {actual}")
    check_operand("linear_bias", linear_bias, x, (x.dtype,), (linear_weight.shape[0],))
    _check_targets(x, target, weight, linear_weight.shape[0])
    if (chunk_size := check_int("chunk_size", attributes.chunk_size)) < 1:
        raise ValueError(f"chunk_size must be positive, got {chunk_size}")
    loss = check_attributes(attributes.loss)
    # A gradient that is not scaled yet could underflow float16, or be needed for each row.
    can_precompute = x.dtype != torch.float16 and loss.reduction != "none"
    requested = attributes.precomputed.split() if can_precompute else []
    names = [n for n in TRAINABLE_NAMES if n in requested and getattr(operands, n) is not None]
    return LinearAttributes(*loss, chunk_size, " ".join(names))
