"""PyTorch activations by name. Each has a jit function of the same name in `kernels`."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from ..runtime.precision import can_read_values

GELU_RELU_THRESHOLD = 2.0**32  # gelu equals relu well below this, and its cube fits a float32


def _gelu(x: Tensor, approximate: str = "none") -> Tensor:
    # PyTorch's gelu overflows near the largest floats: the value on CPUs, and the derivative in the
    # tanh form. The norm bounds every element, and takes half the time of finding min and max.
    if can_read_values(x) and torch.linalg.vector_norm(x.detach()).item() <= GELU_RELU_THRESHOLD:
        return functional.gelu(x, approximate=approximate)
    # `clamp` would drop the gradient of a NaN. With `masked_fill`, Triton 3.6 fails to compile one
    # of Inductor's backward kernels.
    limit = x.new_full((), GELU_RELU_THRESHOLD)
    result = functional.gelu(x.minimum(limit).maximum(-limit), approximate=approximate)
    return torch.where(x >= GELU_RELU_THRESHOLD, x, result)


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": _gelu,
    "gelu_tanh": partial(_gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": torch.relu,
    "relu2": lambda x: torch.relu(x).square(),
    "silu": functional.silu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "identity": torch.clone,  # a copy, so that the result never aliases the input
}
# Derivatives that need only the output. Each has a jit equivalent named `*_slope`.
DERIVATIVES_FROM_OUTPUT: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": lambda value: (~(value <= 0)).to(value.dtype),
    "sigmoid": lambda value: value * (1 - value),
    "tanh": lambda value: 1 - value * value,
}
ALIASES = {"gelu_erf": "gelu"}
# The gate activation of each gated activation.
GATED = {"geglu": "gelu", "geglu_tanh": "gelu_tanh", "swiglu": "silu", "reglu": "relu"}

UNGATED_NAMES = (*ACTIVATIONS, *ALIASES)
ALL_NAMES = (*UNGATED_NAMES, *GATED)


def get_base_name(name: str) -> str:
    """Return the key of `ACTIVATIONS` for `name`, which is any of `ALL_NAMES`."""
    return GATED.get(name) or ALIASES.get(name) or name
