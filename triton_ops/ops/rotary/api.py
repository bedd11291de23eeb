"""`apply_rotary_embedding`."""

from typing import overload

import torch
from torch import Tensor

from ...dispatch.dispatcher import Dispatcher
from .operator import RotaryEmbeddingOperator


# fmt: off
@overload
def apply_rotary_embedding(
    query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]: ...
@overload
def apply_rotary_embedding(
    query: Tensor, key: None, cos: Tensor, sin: Tensor, *, interleaved: bool = False,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, None]: ...
# fmt: on
def apply_rotary_embedding(
    query: Tensor,
    key: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: bool = False,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Apply rotary position embeddings to `query` and `key`, in one launch in each direction.

    The first `rotary_dim` features of each head become `x * cos + swap(x) * sin`, and the others
    are copied. `swap` gives `(-second_half, first_half)`, or with `interleaved`, `(-odd, even)` in
    each pair of adjacent features.

    Args:
        query: a float tensor, `[batch, heads, tokens, head_dim]`, with any strides.
        key: `[batch, key_heads, tokens, head_dim]` with the dtype of `query`, or None.
        cos, sin: float tensors, `[batch or 1, tokens, rotary_dim]`. The two values of a pair may
            differ. If these need a gradient, the backward pass runs PyTorch's operators.
        interleaved: whether a pair is two adjacent features.
        out_dtype: the dtype of the results; by default, that of `query`.

    Returns:
        The rotated query and key. They are contiguous, unless `query` is a transposed view of
        `[batch, tokens, heads, head_dim]`. They and their gradients then have that layout too.

    Example:
        >>> query = torch.tensor([1.0, 2.0]).view(1, 1, 1, 2)
        >>> cos, sin = torch.zeros(1, 1, 2), torch.ones(1, 1, 2)
        >>> apply_rotary_embedding(query, 2 * query, cos, sin)[1].flatten().tolist()
        [-4.0, 2.0]
    """
    results = ROTARY_EMBEDDING.call((query, key, cos, sin), (interleaved, out_dtype, None))
    return results[0], None if key is None else results[1]


ROTARY_EMBEDDING = Dispatcher(RotaryEmbeddingOperator())
