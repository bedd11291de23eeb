"""The prologue of a kernel: dequantization scales and bias."""

import triton
import triton.language as tl

from .optional import add_optional, multiply_optional


@triton.jit
def dequantize_and_bias(
    x: tl.tensor, row_scales: tl.tensor, col_scales: tl.tensor, bias: tl.tensor
) -> tl.tensor:
    return add_optional(multiply_optional(multiply_optional(x, row_scales), col_scales), bias)
