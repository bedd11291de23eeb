"""The dropout mask in PyTorch, and the generation of its seed.

Philox maps a seed, a row and a group of 8 columns to 128 random bits, 16 for each column.
"""

from typing import Any

import torch
from torch import Tensor

from ..dispatch.sharding import is_distributed

N_ROUNDS = 7  # the minimum with which Philox passes every test in its authors' paper
N_RANDOM_VALUES = 2**16
_MASK32 = 0xFFFFFFFF
_MULTIPLIERS, _KEY_INCREMENTS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)


def compute_threshold(p: float) -> int:
    """Return the minimum 16-bit random value at which an element is kept, for drop rate `p`."""
    return round(p * N_RANDOM_VALUES)


def compute_keep_scale(p: float) -> float:
    return 1 / (1 - p) if p < 1 else 0.0


def draw_seed(x: Any, n_col_axes: int) -> Tensor:
    """Draw a seed from the generator of `x`'s device, as PyTorch's dropout draws its mask.

    The seed thus respects `torch.manual_seed` and checkpointing, and changes on each graph replay.
    The last `n_col_axes` axes of `x` are its columns.
    """
    seed = torch.randint(2**62, (), device=x.device)
    if not is_distributed(x):
        return seed
    from torch.distributed.tensor import DTensor, Replicate, Shard

    # Replicas need the same seed regardless of generator state, and shards need different seeds.
    mesh, placements = x.device_mesh, [Replicate()] * x.device_mesh.ndim
    n_row_axes = x.ndim - n_col_axes
    is_sharded = [type(p) is Shard and p.dim % x.ndim < n_row_axes for p in x.placements]
    seed = DTensor.from_local(seed, mesh, placements, run_check=not all(is_sharded)).to_local()
    shard_index = 0
    for size, index, has_shards in zip(mesh.shape, mesh.get_coordinate(), is_sharded, strict=True):
        shard_index = shard_index * size + index * has_shards
    return DTensor.from_local(seed + shard_index, mesh, placements)


def _compute_philox(seed: Tensor, counters: list[Tensor]) -> list[Tensor]:
    (c0, c1, c2, c3), k0, k1 = counters, seed & _MASK32, seed >> 32 & _MASK32
    for _ in range(N_ROUNDS):
        # An int64 product may overflow, but its 64 bits are still correct.
        product0, product1 = c0 * _MULTIPLIERS[0], c2 * _MULTIPLIERS[1]
        c0, c2 = (product1 >> 32 ^ c1 ^ k0) & _MASK32, (product0 >> 32 ^ c3 ^ k1) & _MASK32
        c1, c3 = product1 & _MASK32, product0 & _MASK32
        k0, k1 = k0 + _KEY_INCREMENTS[0] & _MASK32, k1 + _KEY_INCREMENTS[1] & _MASK32
    return [c0, c1, c2, c3]


def apply_dropout(values: Tensor, seed: Tensor | None, p: float) -> Tensor:
    """Apply dropout to `values`, whose last axis is the columns.

    If `seed` is None, use `torch.dropout`, which compilers recognize.
    """
    if seed is None or p == 0:
        return torch.dropout(values, p, train=True) if p else values
    rows = torch.arange(values.shape[:-1].numel(), device=values.device)[:, None]
    groups = torch.arange(-(-values.shape[-1] // 8), device=values.device)
    words = _compute_philox(seed, [groups, rows & _MASK32, rows >> 32, torch.zeros_like(rows)])
    masks = [bits >= compute_threshold(p) for word in words for bits in (word & 0xFFFF, word >> 16)]
    is_kept = torch.stack(masks, -1).flatten(1)[:, : values.shape[-1]].reshape(values.shape)
    return values * is_kept * compute_keep_scale(p)
