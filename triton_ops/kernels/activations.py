"""Activations. Each returns (value, derivative); an unused derivative is compiled away.

`FAST` allows a float32 approximation that is only accurate enough for results of up to 16 bits.
Constants are written inside expressions, because assigning one to a name rounds it to float32.
"""

import math

import triton
import triton.language as tl

LOG2_E = tl.constexpr(math.log2(math.e))
SQRT_HALF = tl.constexpr(math.sqrt(0.5))
INV_SQRT_2PI = tl.constexpr(1 / math.sqrt(2 * math.pi))
# gelu_tanh(x) = x * sigmoid(GELU_LINEAR * x + GELU_CUBIC * x**3)
GELU_LINEAR = tl.constexpr(2 * math.sqrt(2 / math.pi))
GELU_CUBIC = tl.constexpr(2 * math.sqrt(2 / math.pi) * 0.044715)


@triton.jit
def _positive_part(x: tl.tensor) -> tl.tensor:
    return tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _logistic(exponent: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    """Return 1 / (1 + 2**exponent). Callers fold log2(e) into their own constants."""
    denominator = 1 + tl.exp2(exponent)
    if FAST:  # 2 instructions where a division takes 6
        inverse_root = tl.rsqrt(denominator)
        result = inverse_root * inverse_root
    else:
        result = 1 / denominator
    return result


@triton.jit
def relu_slope(value: tl.tensor) -> tl.tensor:
    return tl.where(value <= 0, 0.0, 1.0).to(value.dtype)


@triton.jit
def sigmoid_slope(value: tl.tensor) -> tl.tensor:
    return value * (1 - value)


@triton.jit
def tanh_slope(value: tl.tensor) -> tl.tensor:
    return 1 - value * value


@triton.jit
def identity(x: tl.tensor, FAST: tl.constexpr) -> tl.tuple:
    return x, tl.full(x.shape, 1, x.dtype)


@triton.jit
def relu(x: tl.tensor, FAST: tl.constexpr) -> tl.tuple:
    return _positive_part(x), relu_slope(x)


@triton.jit
def relu2(x: tl.tensor, FAST: tl.constexpr) -> tl.tuple:
    positive = _positive_part(x)
    return positive * positive, 2 * positive


@triton.jit
def sigmoid(x: tl.tensor, FAST: tl.constexpr) -> tl.tuple:
    gate = _logistic(x * -LOG2_E, FAST)
    return gate, sigmoid_slope(gate)


@triton.jit
def silu(x: tl.tensor, FAST: tl.constexpr) -> tl.tuple:
    gate = _logistic(x * -LOG2_E, FAST)
    value = x * gate
    return value, gate + value * (1 - gate)


@triton.jit
def quick_gelu(x: tl.tensor, FAST: tl.constexpr) -> tl.tuple:
    gate = _logistic(x * (-1.702 * LOG2_E), FAST)
    value = x * gate
    return value, gate + value * (1 - gate) * 1.702


@triton.jit
def tanh(x: tl.tensor, FAST: tl.constexpr) -> tl.tuple:
    # Near 0 the logistic form suffers cancellation, so use the Taylor series where it is exact.
    SERIES_LIMIT: tl.constexpr = 1 / 32 if x.dtype == tl.float64 else 5 / 16
    x2 = x * x
    series = x + x * x2 * (((x2 * (62 / 2835) - 17 / 315) * x2 + 2 / 15) * x2 - 1 / 3)
    value = tl.where(tl.abs(x) < SERIES_LIMIT, series, 2 * _logistic(x * (-2 * LOG2_E), FAST) - 1)
    return value, tanh_slope(value)


@triton.jit
def gelu_tanh(x: tl.tensor, FAST: tl.constexpr) -> tl.tuple:
    x2 = x * x
    gate = _logistic(x * (x2 * (-GELU_CUBIC * LOG2_E) - GELU_LINEAR * LOG2_E), FAST)
    # The clamps prevent 0 * infinity. The sigmoid saturates well inside them.
    value = tl.maximum(x, -32.0) * gate
    inner_derivative = tl.minimum(x2, 1024.0) * (3 * GELU_CUBIC) + GELU_LINEAR
    return value, gate + tl.minimum(value, 32.0) * (1 - gate) * inner_derivative


@triton.jit
def gelu(x: tl.tensor, FAST: tl.constexpr) -> tl.tuple:
    if FAST:  # a third of erf's instructions; scripts/fit_gelu.py fits the coefficients
        # `tail` is exactly 0 at 16. The clamp prevents 0 * infinity in the value and derivative.
        magnitude = tl.minimum(tl.abs(x), 16.0)
        poly = (-0.000460771675 * magnitude + 0.00705811261) * magnitude - 0.0519498796
        poly = poly * magnitude - 0.459652047
        tail = tl.exp2((poly * magnitude - 1.15101816) * magnitude - 1)
        value = _positive_part(x) - magnitude * tail
        left_derivative = tail - magnitude * tl.exp2(x * x * (-0.5 * LOG2_E)) * INV_SQRT_2PI
        derivative = tl.where(x > 0, 1 - left_derivative, left_derivative)
    else:
        cdf = tl.erf(x * SQRT_HALF) * 0.5 + 0.5
        clamped = tl.maximum(x, -64.0)
        value = clamped * cdf
        x_exp = tl.minimum(clamped, 64.0) * tl.exp2(x * x * (-0.5 * LOG2_E))
        derivative = cdf + x_exp * INV_SQRT_2PI
    return value, derivative
