"""The pointwise functions of `fused_elemwise_activation`.

`MODE` is "f(x+y)", "f(x*y)", "x+f(y)" or "x*f(y)". f is `ACTIVATION`, or multiplication by
`factor` if that is None.
"""

import triton
import triton.language as tl

from ...kernels.optional import add_optional, get_or_default, multiply_optional


@triton.jit
def _apply_unary(
    x: tl.tensor, factor: tl.tensor, ACTIVATION: tl.constexpr, FAST: tl.constexpr
) -> tl.tuple:
    """Return f(x) and its derivative. An `ACTIVATION` of None selects the functor "scale"."""
    if ACTIVATION is None:
        value, derivative = x * factor, factor
    else:
        value, derivative = ACTIVATION(x, FAST)
    return value, derivative


@triton.jit
def fused_forward(
    x: tl.tensor, y: tl.tensor, factor: tl.tensor,
    MODE: tl.constexpr, ACTIVATION: tl.constexpr, FAST: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    if MODE == "f(x+y)" or MODE == "f(x*y)":
        intermediate = x + y if MODE == "f(x+y)" else x * y
        out, _ = _apply_unary(intermediate, factor, ACTIVATION, FAST)
    else:
        intermediate, _ = _apply_unary(y, factor, ACTIVATION, FAST)
        out = x + intermediate if MODE == "x+f(y)" else x * intermediate
    return out, intermediate


@triton.jit
def fused_backward(
    out_grad: tl.tensor, intermediate_grad: tl.tensor, x: tl.tensor, y: tl.tensor, out: tl.tensor,
    factor: tl.tensor,
    COMPUTE_DTYPE: tl.constexpr, MODE: tl.constexpr, ACTIVATION: tl.constexpr, FAST: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Return the gradients of `x` and `y`. An operand is None if no required gradient uses it.

    If `out` is not None, `ACTIVATION` computes the derivative from it.
    """
    zero = tl.zeros((1, 1), COMPUTE_DTYPE)
    grad, x, y = get_or_default(out_grad, zero), get_or_default(x, zero), get_or_default(y, zero)
    if MODE == "f(x+y)" or MODE == "f(x*y)":
        if out_grad is None:
            dx = intermediate_grad
        elif out is None:
            intermediate = x + y if MODE == "f(x+y)" else x * y
            _, derivative = _apply_unary(intermediate, factor, ACTIVATION, FAST)
            dx = add_optional(grad * derivative, intermediate_grad)
        else:
            dx = add_optional(grad * ACTIVATION(out), intermediate_grad)
        dy = dx
        if MODE == "f(x*y)":
            dx, dy = dx * y, dx * x
    else:
        value, derivative = _apply_unary(y, factor, ACTIVATION, FAST)
        dx, dy = grad, grad
        if MODE == "x*f(y)":
            dx, dy = grad * value, grad * x
        dy = multiply_optional(add_optional(dy, intermediate_grad), derivative)
    return dx, dy
