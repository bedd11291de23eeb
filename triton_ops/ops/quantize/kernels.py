"""The pointwise function for the gradient of `fake_quantize` with static scales."""

import triton
import triton.language as tl

from ...epilogue.rounding_kernels import make_safe_divisor, quantize, upcast_qdata


@triton.jit
def straight_through(
    out_grad: tl.tensor, x: tl.tensor, scales: tl.tensor, clip: tl.tensor, QUANT: tl.constexpr
) -> tl.tuple:
    """Return the gradients of `x` and `scales`. `x` is clipped where `abs(x / scales) >= clip`."""
    scales = scales.to(tl.float32)  # the dtype in which scales are stored
    divisor = make_safe_divisor(scales).to(x.dtype)
    is_clipped = tl.abs(x) >= tl.abs(divisor) * clip
    qdata = upcast_qdata(quantize(x, scales, QUANT), x.dtype, QUANT)
    scales_derivative = qdata - tl.where(is_clipped, 0, x * (1 / divisor))
    return tl.where(is_clipped, 0, out_grad), out_grad * scales_derivative
