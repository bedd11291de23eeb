"""A new operator with fused gradients, in one file: `cap * tanh((x + bias) / cap)`."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from triton_ops.extend import Fields, PointwiseOperator, Router, tanh


class Operands(NamedTuple):
    x: Tensor
    bias: Tensor


class Attributes(NamedTuple):
    cap: float = 30.0


@triton.jit
def forward(x: tl.tensor, bias: tl.tensor, cap: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    value, _ = tanh((x + bias) / cap, FAST)
    return cap * value


@triton.jit
def backward(out_grad: tl.tensor, x: tl.tensor, bias: tl.tensor, cap: tl.tensor) -> tl.tuple:
    _, derivative = tanh((x + bias) / cap, FAST=False)
    grad = out_grad * derivative
    return grad, grad  # for x and bias; the framework sums the gradient of a broadcast operand


class SoftCapOperator(PointwiseOperator[Operands, Attributes]):
    """`cap * tanh((x + bias) / cap)`, where x and the bias broadcast as in PyTorch."""

    name = "soft_cap"
    operands, settings_type = Fields(Operands), Attributes
    forward_kernel, backward_kernel = forward, backward

    def in_pytorch(self, operands: Operands, attributes: Attributes) -> Tensor:
        return attributes.cap * torch.tanh((operands.x + operands.bias) / attributes.cap)


SOFT_CAP = Router(SoftCapOperator())


def soft_cap(x: Tensor, bias: Tensor, cap: float = 30.0) -> Tensor:
    return SOFT_CAP.call((x, bias), (cap,))[0]
