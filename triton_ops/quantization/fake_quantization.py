"""The linear layer of quantization-aware training."""

import functools
from typing import Any

import torch
from torch import Tensor

from ..dispatch.gradients import needs_gradient
from ..nn.float_layers import get_linear_weight
from ..nn.schemes import LinearScheme
from ..nn.weight_rounding import fake_quantize_weight, round_weight
from ..ops.linear.api import quantized_linear
from ..ops.quantize.api import fake_quantize


class _StraightThroughLinear(torch.autograd.Function):
    """Returns the quantized layer's `result`, with the gradients of `linear(x, weight, bias)`.

    A float matmul of the rounded operands would differ slightly from the deployed layer, and the
    next layer's rounding amplifies that difference.
    """

    @staticmethod
    def forward(x: Tensor, weight: Tensor, bias: Tensor | None, result: Tensor) -> Tensor:
        return result.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:2])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        (x, weight), (grad,) = ctx.saved_tensors, grads
        needs_x, needs_weight, needs_bias, _ = ctx.needs_input_grad
        rows = grad.reshape(-1, weight.shape[0])
        grad_x = grad @ weight.to(grad.dtype) if needs_x else None
        grad_weight = rows.T @ x.reshape(-1, x.shape[-1]).to(grad.dtype) if needs_weight else None
        return grad_x, grad_weight, rows.sum(0) if needs_bias else None, None


def _fake_quantized_linear(x: Tensor, weight: Tensor, bias: Any, scheme: LinearScheme) -> Tensor:
    quant = scheme.input_quant()
    with torch.no_grad():
        qdata, scales, zero_points = round_weight(weight, scheme, weight.dtype).pack(scheme)
        result = quantized_linear(
            x, qdata, scales, bias, bits=scheme.bits, zero_points=zero_points, input_quant=quant
        )
    if not needs_gradient((x, weight, bias)):
        return result
    rounded = fake_quantize_weight(weight, scheme)
    x = fake_quantize(x, quant) if quant else x
    return _StraightThroughLinear.apply(x, rounded, bias, result)


@functools.cache
def make_fake_quantized_class(original: Any, scheme: LinearScheme) -> Any:
    """Return a subclass of `original` for `scheme`, so a layer keeps its parameters and hooks."""

    class FakeQuantized(original):
        trained_scheme = scheme

        def forward(self, input: Tensor) -> Tensor:
            return _fake_quantized_linear(input, get_linear_weight(self), self.bias, scheme)

        def __reduce_ex__(self, protocol: Any) -> Any:  # pickle cannot find this class by name
            return _create_layer, (original, scheme), self.__getstate__()

    FakeQuantized.__name__ = f"FakeQuantized{original.__name__}"
    return FakeQuantized


def _create_layer(original: Any, scheme: LinearScheme) -> Any:
    """Return an uninitialized fake-quantized layer. Pickles refer to this function by name."""
    return object.__new__(make_fake_quantized_class(original, scheme))


def get_float_class(layer: Any) -> Any:
    """Return the class that `layer` had before `fake_quantize_model`."""
    cls = type(layer)
    return cls.__bases__[0] if "trained_scheme" in vars(cls) else cls
