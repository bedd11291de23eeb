"""The pointwise functions of `scale` and `div_scale`.

`MODE` is "s*x+b", "s*(x+b)" or "x/s". The scale s is the tensors `scale_real` and `scale_imag`,
or the scalars `number_real` and `number_imag` where those are None. A complex `x` is passed as
interleaved real and imaginary components.
"""

import triton
import triton.language as tl

from ...kernels.casts import upcast
from ...kernels.optional import get_or_default


@triton.jit
def _divide_rounded(x: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """Return `x / divisor`, correctly rounded. Triton's float32 `/` is approximate."""
    if x.dtype == tl.float64:
        result = x / divisor
    else:
        result = tl.div_rn(x, divisor)
    return result


@triton.jit
def _scale_and_add(x: tl.tensor, s: tl.tensor, b: tl.tensor, MODE: tl.constexpr) -> tl.tensor:
    return s * x + b if MODE == "s*x+b" else s * (x + b)


@triton.jit
def real_forward(
    x: tl.tensor, scale_real: tl.tensor, number_real: tl.tensor, bias_real: tl.tensor,
    MODE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    s = get_or_default(scale_real, number_real)
    return _divide_rounded(x, s) if MODE == "x/s" else _scale_and_add(x, s, bias_real, MODE)


@triton.jit
def real_backward(
    out_grad: tl.tensor, x: tl.tensor, scale_real: tl.tensor, number_real: tl.tensor,
    bias_real: tl.tensor, MODE: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Return the gradients of `x` and the scale. `x` is None unless the latter is needed."""
    grad, s, x = out_grad, get_or_default(scale_real, number_real), get_or_default(x, bias_real)
    if MODE == "x/s":
        dx = _divide_rounded(grad, s)
        ds = -dx * x * (1 / s)
    else:
        dx = grad * s
        ds = grad * (x if MODE == "s*x+b" else x + bias_real)
    return dx, ds, ds


@triton.jit
def integer_forward(
    x: tl.tensor, scale_real: tl.tensor, number_real: tl.tensor, bias_real: tl.tensor,
    COMPUTE_DTYPE: tl.constexpr, MODE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Evaluate `MODE` in `COMPUTE_DTYPE`. The store truncates the result, so overflow wraps."""
    s, b = number_real, bias_real
    if scale_real is not None:
        if scale_real.dtype == tl.bfloat16:
            scale_real = upcast(scale_real, tl.float32)
        s = scale_real.to(tl.int64).to(x.dtype).to(COMPUTE_DTYPE)
    x = x.to(COMPUTE_DTYPE)
    if MODE == "x/s":
        # Division by 0, or of the minimum integer by -1, is undefined in hardware.
        is_unit_or_zero = (s >= -1) & (s <= 1)
        out = tl.where(is_unit_or_zero, x * s, x // tl.where(is_unit_or_zero, 1, s))
    else:
        out = _scale_and_add(x, s, b, MODE)
    return out


@triton.jit
def bool_forward(
    x: tl.tensor, scale_real: tl.tensor, number_real: tl.tensor, bias_real: tl.tensor,
    MODE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    out, s, b = x != 0, number_real != 0, bias_real != 0
    if scale_real is not None:
        s = upcast(scale_real, tl.float64) != 0
    if MODE == "s*x+b":
        out = (s & out) | b
    elif MODE == "s*(x+b)":
        out = s & (out | b)
    return out


@triton.jit
def _split_complex(x: tl.tensor, zeros: tl.tensor) -> tl.tuple:
    """Return the real and imaginary components of `x`, broadcast to the shape of `zeros`."""
    x, _ = tl.broadcast(x, zeros)
    return tl.split(tl.reshape(x, (zeros.shape[0], zeros.shape[1] // 2, 2)))


@triton.jit
def _join_complex(real: tl.tensor, imag: tl.tensor) -> tl.tensor:
    return tl.reshape(tl.join(real, imag), (real.shape[0], real.shape[1] * 2))


@triton.jit
def _multiply_complex(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tl.tuple:
    """Return the real and imaginary components of (a + bi)(c + di)."""
    return a * c - b * d, a * d + b * c


@triton.jit
def _compute_multiplier(
    real: tl.tensor, imag: tl.tensor, default_real: tl.tensor, default_imag: tl.tensor,
    MODE: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Return the components of the scale, or of its reciprocal if `MODE` is a division."""
    c, d = get_or_default(real, default_real), get_or_default(imag, default_imag)
    if MODE == "x/s":
        magnitude = tl.maximum(tl.abs(c), tl.abs(d))  # prevents overflow and underflow of squares
        c, d = _divide_rounded(c, magnitude), _divide_rounded(d, magnitude)
        magnitude *= c * c + d * d
        c, d = _divide_rounded(c, magnitude), _divide_rounded(-d, magnitude)
    return c, d


@triton.jit
def complex_forward(
    x: tl.tensor, scale_real: tl.tensor, scale_imag: tl.tensor, number_real: tl.tensor,
    number_imag: tl.tensor, bias_real: tl.tensor, bias_imag: tl.tensor, zeros: tl.tensor,
    MODE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    a, b = _split_complex(x, zeros)
    c, d = _compute_multiplier(scale_real, scale_imag, number_real, number_imag, MODE)
    if MODE == "s*(x+b)":
        a, b = a + bias_real, b + bias_imag
    a, b = _multiply_complex(a, b, c, d)
    if MODE == "s*x+b":
        a, b = a + bias_real, b + bias_imag
    return _join_complex(a, b)


@triton.jit
def complex_backward(
    out_grad: tl.tensor, x: tl.tensor, scale_real: tl.tensor, scale_imag: tl.tensor,
    number_real: tl.tensor, number_imag: tl.tensor, bias_real: tl.tensor, bias_imag: tl.tensor,
    zeros: tl.tensor, MODE: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Return each gradient as `out_grad` times the conjugate derivative, as PyTorch does."""
    p, q = _split_complex(out_grad, zeros)
    a, b = _split_complex(get_or_default(x, bias_real), zeros)
    c, d = _compute_multiplier(scale_real, scale_imag, number_real, number_imag, MODE)
    if MODE == "s*(x+b)":
        a, b = a + bias_real, b + bias_imag
    elif MODE == "x/s":  # the derivative is -x / s**2
        a, b = _multiply_complex(a, b, c, d)
        a, b = _multiply_complex(a, b, -c, -d)
    dx_real, dx_imag = _multiply_complex(p, q, c, -d)
    ds_real, ds_imag = _multiply_complex(p, q, a, -b)
    padding = tl.zeros_like(p)
    dx = _join_complex(dx_real, dx_imag)
    return dx, _join_complex(ds_real, padding), _join_complex(ds_imag, padding)
