"""The rotary embedding kernel, which also computes its gradient.

A pair of features (a, b) becomes (a * cos_a - b * sin_a, b * cos_b + a * sin_b). The gradient is
the same map with (sin_a, sin_b) replaced by (-sin_b, -sin_a).
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...kernels.casts import upcast
from ...kernels.tiles import Operand, assume_aligned, cast_and_store, get_program_position


class KernelParams(NamedTuple):
    DTYPE: Any
    ALIGN: Any
    INTERLEAVED: Any
    ROTARY_DIM: Any
    HEAD_DIM: Any
    TILE_PAIRS: Any  # half of `ROTARY_DIM`, rounded up to a power of two
    TILE_UNROTATED: Any  # the other features of a head, likewise, or 0
    TILE_HEADS: Any


class Tokens(NamedTuple):
    batches: Any  # each has the shape [TILE_TOKENS, 1]
    positions: Any
    mask: Any


@triton.jit
def _compute_offsets(
    strides: tl.tuple, tokens: Tokens, head: tl.tensor, features: tl.tensor, ALIGN: tl.constexpr
) -> tl.tensor:
    offsets = tokens.batches * assume_aligned(strides[0], ALIGN)
    offsets += head * assume_aligned(strides[1], ALIGN)
    offsets += tokens.positions * assume_aligned(strides[2], ALIGN)
    return offsets + features.to(tl.int64) * strides[3]


@triton.jit
def _load_features(
    tensor: Operand, tokens: Tokens, head: tl.tensor, START: tl.constexpr, STOP: tl.constexpr,
    WIDTH: tl.constexpr, PARAMS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    features = START + tl.arange(0, WIDTH)[None, :]
    offsets = _compute_offsets(tensor.layout, tokens, head, features, PARAMS.ALIGN)
    mask = tokens.mask & (features < STOP)
    return upcast(tl.load(tensor.ptr + offsets, mask, other=0.0), PARAMS.DTYPE)


@triton.jit
def _store_features(
    tensor: Operand, tokens: Tokens, head: tl.tensor, START: tl.constexpr, STOP: tl.constexpr,
    values: tl.tensor, PARAMS: tl.constexpr,
) -> None:  # fmt: skip
    features = START + tl.arange(0, values.shape[1])[None, :]
    offsets = _compute_offsets(tensor.layout, tokens, head, features, PARAMS.ALIGN)
    cast_and_store(tensor.ptr, offsets, values, tokens.mask & (features < STOP))


@triton.jit
def _load_pairs(tensor: Operand, tokens: Tokens, head: tl.tensor, PARAMS: tl.constexpr) -> tl.tuple:
    DIM: tl.constexpr = PARAMS.ROTARY_DIM
    WIDTH: tl.constexpr = PARAMS.TILE_PAIRS
    if PARAMS.INTERLEAVED:
        values = _load_features(tensor, tokens, head, 0, DIM, 2 * WIDTH, PARAMS)
        first, second = tl.split(tl.reshape(values, (values.shape[0], WIDTH, 2)))
    else:
        first = _load_features(tensor, tokens, head, 0, DIM // 2, WIDTH, PARAMS)
        second = _load_features(tensor, tokens, head, DIM // 2, DIM, WIDTH, PARAMS)
    return first, second


@triton.jit
def _mask_head(tokens: Tokens, head: tl.tensor, n_heads: tl.tensor) -> Tokens:
    heads = head + tl.zeros_like(tokens.positions)  # the interpreter cannot broadcast a mask
    return Tokens(tokens.batches, tokens.positions, tokens.mask & (heads < n_heads))


@triton.jit
def _rotate_heads(
    x: Operand, out: Operand, tokens: Tokens, first_head: tl.tensor, n_heads: tl.tensor,
    cos: tl.tuple, sin: tl.tuple, PARAMS: tl.constexpr,
) -> None:  # fmt: skip
    DIM: tl.constexpr = PARAMS.ROTARY_DIM
    pairs, unrotated = (), ()
    for i in tl.static_range(PARAMS.TILE_HEADS):  # a load cannot move above an earlier store
        head = first_head + i
        active = _mask_head(tokens, head, n_heads)
        pairs += (_load_pairs(x, active, head, PARAMS),)
        if PARAMS.TILE_UNROTATED:
            rest = _load_features(
                x, active, head, DIM, PARAMS.HEAD_DIM, PARAMS.TILE_UNROTATED, PARAMS
            )
            unrotated += (rest,)
    for i in tl.static_range(PARAMS.TILE_HEADS):
        head = first_head + i
        active = _mask_head(tokens, head, n_heads)
        a, b = pairs[i]
        first, second = a * cos[0] - b * sin[0], b * cos[1] + a * sin[1]
        if PARAMS.INTERLEAVED:
            _store_features(out, active, head, 0, DIM, tl.interleave(first, second), PARAMS)
        else:
            _store_features(out, active, head, 0, DIM // 2, first, PARAMS)
            _store_features(out, active, head, DIM // 2, DIM, second, PARAMS)
        if PARAMS.TILE_UNROTATED:
            _store_features(out, active, head, DIM, PARAMS.HEAD_DIM, unrotated[i], PARAMS)


@triton.jit(do_not_specialize=["n_rows", "n_tokens", "n_query_heads", "n_key_heads"])
def rotary_embedding(
    query_ptr: tl.tensor, key_ptr: tl.tensor, cos_ptr: tl.tensor, sin_ptr: tl.tensor,
    query_out_ptr: tl.tensor, key_out_ptr: tl.tensor,
    query_strides: tl.tuple, key_strides: tl.tuple, cos_strides: tl.tuple, sin_strides: tl.tuple,
    query_out_strides: tl.tuple, key_out_strides: tl.tuple,
    n_rows: tl.tensor, n_tokens: tl.tensor, n_query_heads: tl.tensor, n_key_heads: tl.tensor,
    IS_BACKWARD: tl.constexpr, COMPUTE_DTYPE: tl.constexpr, ALIGN: tl.constexpr,
    INTERLEAVED: tl.constexpr, ROTARY_DIM: tl.constexpr, HEAD_DIM: tl.constexpr,
    TILE_TOKENS: tl.constexpr, TILE_PAIRS: tl.constexpr, TILE_UNROTATED: tl.constexpr,
    TILE_HEADS: tl.constexpr,
) -> None:  # fmt: skip
    """Rotate `TILE_HEADS` heads of the query or of the key, at `TILE_TOKENS` of `n_rows` tokens."""
    PARAMS: tl.constexpr = KernelParams(
        COMPUTE_DTYPE, ALIGN, INTERLEAVED, ROTARY_DIM, HEAD_DIM, TILE_PAIRS, TILE_UNROTATED,
        TILE_HEADS,
    )  # fmt: skip
    n_query_tiles = tl.cdiv(n_query_heads, TILE_HEADS)
    token_tile, head_tile = get_program_position(n_query_tiles + tl.cdiv(n_key_heads, TILE_HEADS))
    rows = token_tile.to(tl.uint32) * TILE_TOKENS + tl.arange(0, TILE_TOKENS)[:, None].to(tl.uint32)
    n_tokens = tl.cast(n_tokens, tl.uint32)
    tokens = Tokens((rows // n_tokens).to(tl.int64), (rows % n_tokens).to(tl.int64), rows < n_rows)
    cos = _load_pairs(Operand(cos_ptr, cos_strides), tokens, 0, PARAMS)
    sin = _load_pairs(Operand(sin_ptr, sin_strides), tokens, 0, PARAMS)
    if IS_BACKWARD:
        sin = -sin[1], -sin[0]
    if head_tile < n_query_tiles:
        query = Operand(query_ptr, query_strides)
        query_out, first_head = Operand(query_out_ptr, query_out_strides), head_tile * TILE_HEADS
        _rotate_heads(query, query_out, tokens, first_head, n_query_heads, cos, sin, PARAMS)
    elif key_ptr is not None:
        key, key_out = Operand(key_ptr, key_strides), Operand(key_out_ptr, key_out_strides)
        key_head = (head_tile - n_query_tiles) * TILE_HEADS
        _rotate_heads(key, key_out, tokens, key_head, n_key_heads, cos, sin, PARAMS)
