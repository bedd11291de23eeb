"""The pointwise functions of dequantization."""

import triton
import triton.language as tl

from ...kernels.optional import multiply_optional


@triton.jit
def dequantize_forward(
    scales: tl.tensor, factor: tl.tensor, x: tl.tensor, second_scale: tl.tensor = None
) -> tl.tensor:
    return x * multiply_optional(scales * factor, second_scale)


@triton.jit
def dequantize_backward(
    out_grad: tl.tensor, factor: tl.tensor, x: tl.tensor, scales: tl.tensor,
    second_scale: tl.tensor = None,
) -> tl.tuple:  # fmt: skip
    """Return the gradients of `x`, `scales` and `second_scale`. Only the last two need `x`."""
    grad = out_grad * factor
    grad_times_x = multiply_optional(grad, x)
    x_grad = multiply_optional(grad * scales, second_scale)
    return x_grad, multiply_optional(grad_times_x, second_scale), grad_times_x * scales
