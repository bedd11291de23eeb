"""The device implementation of the dropout mask of `reference.dropout`."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..reference import dropout
from .casts import cast_scalar
from .tiles import Tile

N_ROUNDS = tl.constexpr(dropout.N_ROUNDS)


class Dropout(NamedTuple):
    seed_ptr: Any  # None for no dropout
    threshold: Any
    keep_scale: Any


@triton.jit
def apply_dropout(values: tl.tensor, tile: Tile, dropout: Dropout) -> tl.tensor:
    """Multiply `values` by the scaled mask. As in PyTorch, a dropped NaN stays NaN."""
    if dropout.seed_ptr is not None:
        rows, cols = tl.broadcast(tile.rows, tile.cols)
        # A thread holds a group's 8 columns, so the compiler computes their Philox rounds once.
        group, low, high = (cols >> 3).to(tl.uint32), rows.to(tl.uint32), (rows >> 32).to(tl.uint32)
        a, b, c, d = tl.philox(tl.load(dropout.seed_ptr), group, low, high, group * 0, N_ROUNDS)
        is_odd_word = (cols & 2) != 0
        word = tl.where((cols & 4) != 0, tl.where(is_odd_word, d, c), tl.where(is_odd_word, b, a))
        bits = tl.where((cols & 1) != 0, word >> 16, word & 0xFFFF).to(tl.int32)
        is_kept = bits >= dropout.threshold
        values *= tl.where(is_kept, cast_scalar(dropout.keep_scale, values.dtype), 0)
    return values
