"""Counts the bytes that a call reads and writes, saves for backward, and allocates at its peak."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from .baselines import Implementation
from .timing import Step
from .workloads import as_tuple


@contextmanager
def record_saved_tensors() -> Iterator[dict[int, int]]:
    """Yield a dict that maps the address of each storage that autograd saves to its byte size."""
    sizes: dict[int, int] = {}

    def record_size(tensor: Tensor) -> Tensor:
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor):
        yield sizes


def count_saved_bytes(function: Implementation, tensors: dict[str, Tensor]) -> int:
    """Return the bytes that `function` saves for backward when it is called on `tensors`."""
    with record_saved_tensors() as sizes:
        function(**tensors)
    return sum(sizes.values())


def compute_min_traffic(function: Implementation, tensors: dict[str, Tensor]) -> int:
    """Return the bytes that `function` moves if it accesses each input and output only once."""
    with record_saved_tensors() as saved:
        outputs = as_tuple(function(**tensors))
    accessed = [*tensors.values(), *outputs]
    if leaves := [tensor for tensor in tensors.values() if tensor.requires_grad]:
        grad_outputs = [torch.empty_like(output) for output in outputs]
        gradients = torch.autograd.grad(outputs, leaves, grad_outputs)
        # Deduplicated by address, since one buffer may serve as two gradients.
        accessed += {tensor.data_ptr(): tensor for tensor in (*grad_outputs, *gradients)}.values()
    return sum(tensor.nbytes for tensor in accessed) + sum(saved.values())


def measure_peak_bytes(step: Step) -> int:
    """Return the peak bytes that `step` allocates on the current GPU, above the prior usage."""
    torch.cuda.reset_peak_memory_stats()
    initial_bytes = torch.cuda.memory_allocated()
    step()
    return torch.cuda.max_memory_allocated() - initial_bytes
