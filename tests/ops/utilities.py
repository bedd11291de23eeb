"""Hypothesis settings and autograd instrumentation that the operator tests share."""

import contextlib

import torch
from hypothesis import HealthCheck, settings


def configure_hypothesis(max_examples):
    """Return a decorator for a deterministic property test that uses function-scoped fixtures."""
    return settings(
        max_examples=max_examples,
        deadline=None,
        derandomize=True,
        suppress_health_check=[HealthCheck.function_scoped_fixture],
    )


@contextlib.contextmanager
def record_saved_tensors():
    """Yield a list of the tensors that autograd saves for backward inside the block."""
    saved_tensors = []

    def pack_tensor(tensor):
        saved_tensors.append(tensor)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack_tensor, lambda tensor: tensor):
        yield saved_tensors
