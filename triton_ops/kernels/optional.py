"""Arithmetic with optional operands. An absent operand is None."""

import triton
import triton.language as tl


@triton.jit
def multiply_optional(x: tl.tensor, factor: tl.tensor) -> tl.tensor:
    if factor is not None:
        x = x * factor
    return x


@triton.jit
def add_optional(x: tl.tensor, term: tl.tensor) -> tl.tensor:
    if term is not None:
        x = x + term
    return x


@triton.jit
def get_or_default(value: tl.tensor, default: tl.tensor) -> tl.tensor:
    return default if value is None else value
