"""The arguments of `apply_rotary_embedding`, and their validation."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...checks import FLOATS, check_choice, check_shape, check_tensor
from ...dispatch.schema import INFERRED


class Operands(NamedTuple):
    query: Tensor
    key: Tensor | None
    cos: Tensor
    sin: Tensor


class Results(NamedTuple):
    out: Tensor
    key_out: Tensor | None


class Attributes(NamedTuple):
    interleaved: bool = False
    out_dtype: torch.dtype = INFERRED
    # Whether the results and gradients have their tokens outside their heads in memory.
    is_token_major: bool = INFERRED


def check_arguments(operands: Operands, attributes: Attributes) -> Attributes:
    (query, key, cos, sin), (interleaved, out_dtype, is_token_major) = operands, attributes
    check_tensor("query", query, FLOATS)
    if query.ndim != 4:
        raise ValueError(f"query must be [batch, heads, tokens, head_dim], got {list(query.shape)}")
    n_batches, _, n_tokens, head_dim = query.shape
    if key is not None:
        check_tensor("key", key, (query.dtype,), query.device)
        n_heads = key.shape[1] if key.ndim == 4 else 1
        check_shape("key", key, (n_batches, n_heads, n_tokens, head_dim))
    check_tensor("cos", cos, FLOATS, query.device)
    check_tensor("sin", sin, FLOATS, query.device)
    rotary_dim = cos.shape[-1] if cos.ndim else head_dim
    check_shape("cos", cos, (1, n_tokens, rotary_dim), (n_batches, n_tokens, rotary_dim))
    check_shape("sin", sin, tuple(cos.shape))
    if rotary_dim % 2 or not 0 < rotary_dim <= head_dim:
        raise ValueError(
            f"the last size of cos must be even, and from 2 to head_dim={head_dim}, "
            f"got {rotary_dim}"
        )
    check_choice("interleaved", interleaved, (False, True))
    check_choice("out_dtype", out_dtype, (None, *FLOATS))
    if is_token_major is None:
        is_token_major = bool(query.stride(1) < query.stride(2))
    return Attributes(bool(interleaved), out_dtype or query.dtype, is_token_major)
