"""Limits GPTQ's calibration batches to those whose activations fit in GPU memory together."""

import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from ..nn.float_layers import get_linear_weight

_USABLE_FRACTION = 0.75  # the rest is for the temporaries of one pass, and for fragmentation
_SOLVER_BYTES = 6 * 4  # per element of a layer's Hessian: six float32 matrices of that size


def count_elements(batch: Any) -> int:
    values = batch.values() if isinstance(batch, Mapping) else [batch]
    return sum(value.numel() for value in values if isinstance(value, Tensor))


def get_memory_usage(device: torch.device) -> tuple[int, float]:
    """Return the bytes that tensors take on `device`, and the bytes available for more."""
    if device.type != "cuda":
        return 0, math.inf
    allocated = torch.cuda.memory_allocated(device)
    cached = torch.cuda.memory_reserved(device) - allocated
    return allocated, torch.cuda.mem_get_info(device)[0] + cached


class MemoryBudget:
    """Measures one pass over the largest batch, and extrapolates to the other batches."""

    def __init__(self, layers: Iterable[Any]) -> None:
        devices = {layer.weight.device for layer in layers}
        self.initial_usage = {device: get_memory_usage(device) for device in devices}
        self.max_passes = math.inf

    def record_pause(self, layer: Any) -> None:
        """Account for what the measured pass holds while it is paused at `layer`."""
        weight = get_linear_weight(layer)
        allocated, available = self.initial_usage[weight.device]
        pass_bytes = max(1, get_memory_usage(weight.device)[0] - allocated)
        usable_bytes = available * _USABLE_FRACTION - _SOLVER_BYTES * weight.shape[1] ** 2
        self.max_passes = min(self.max_passes, usable_bytes / pass_bytes)

    def count_fitting_batches(self, batches: list[Any]) -> int:
        """Return how many leading `batches` fit with two passes each; at least one."""
        sizes = [max(1, count_elements(batch)) for batch in batches]
        max_elements = self.max_passes / 2 * max(sizes)
        return max(1, sum(total <= max_elements for total in itertools.accumulate(sizes)))
