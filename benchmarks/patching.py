"""Launches, bytes moved and peak memory of a training step, counted without running its kernels."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile
from torch.utils import _python_dispatch

import triton_ops
from triton_ops import internals
from triton_ops.benchmark import training
from triton_ops.benchmark.architectures import make_token_ids
from triton_ops.benchmark.report import Row
from triton_ops.internals import get_tensor_leaves, map_tensors
from triton_ops.tuning import compile_only_driver

TRANSFORMS: dict[str, Any] = {
    "unpatched": triton_ops.unpatch,
    "patched": triton_ops.patch,
    "patched, no logits": functools.partial(triton_ops.patch, return_logits=False),
}
# Operators on tensors with more elements than this are not computed.
MAX_COMPUTED_ELEMENTS = 2**16
list_cases = training.list_cases


def _count_bytes(tensors: list[Tensor]) -> int:
    """Return the bytes of the distinct `tensors`. An expanded tensor counts as its storage."""
    return sum(
        {
            (t.data_ptr(), t.shape): min(t.nbytes, t.untyped_storage().nbytes()) for t in tensors
        }.values()
    )


def _skip_operator(op: Any, args: Any, kwargs: Any) -> Any:
    """Return uninitialized results of the ATen operator `op`."""
    if mutated := internals.get_mutated_arguments(op, args, kwargs):
        return mutated[0]
    args, kwargs = map_tensors(lambda t: t.to("meta"), (args, kwargs))
    results = op(*args, **{**kwargs, **({"device": "meta"} if "device" in kwargs else {})})
    return map_tensors(lambda t: torch.empty_strided(t.shape, t.stride(), dtype=t.dtype), results)


class _Counter(_python_dispatch.TorchDispatchMode):
    """Counts the Triton launches and the ATen operators that write values, with their bytes."""

    n_launches = n_bytes = 0

    def count_launch(self, source: Any, metadata: Any, grid: Any, arguments: Any) -> None:
        self.n_launches += 1
        self.n_bytes += _count_bytes(get_tensor_leaves(arguments))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, op.__name__
        inputs = get_tensor_leaves((args, kwargs))
        is_view = op.is_view or name.startswith("_unsafe_view")
        if is_view or "empty" in name or any(t.is_meta for t in inputs):
            return op(*args, **kwargs)
        is_large = any(t.is_floating_point() and t.numel() > MAX_COMPUTED_ELEMENTS for t in inputs)
        results = _skip_operator(op, args, kwargs) if is_large else op(*args, **kwargs)
        if any(t.numel() for t in get_tensor_leaves(results)):
            self.n_launches += 1
            self.n_bytes += _count_bytes([*inputs, *get_tensor_leaves(results)])
        return results


def _count_step(model: Any, ids: Tensor) -> Row:
    driver = compile_only_driver.install_driver("sm_90")
    with (
        profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler,
        _Counter() as counter,
        # The package must run as it does without a dispatch mode.
        mock.patch.object(internals, "_count_dispatch_modes", lambda: 0),
        mock.patch.object(_python_dispatch, "_is_in_torch_dispatch_mode", False),
        mock.patch.object(driver, "execute", counter.count_launch),
    ):
        training.run_step(model, ids)
    events = profiler.profiler.kineto_results.events()
    allocations = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
    peak_bytes = max(itertools.accumulate(n_bytes for _, n_bytes in allocations))
    weight_bytes = sum(parameter.nbytes for parameter in model.parameters())
    return {
        "launches": counter.n_launches,
        "GB moved": counter.n_bytes / 1e9,
        "peak GB": (peak_bytes + weight_bytes) / 1e9,
    }


def measure_case(model_type: str, n_tokens: int = training.N_TOKENS) -> Iterator[Row]:
    model = training.build_language_model(model_type, "meta").to_empty(device="cpu")
    model.tie_weights()
    for buffer in model.buffers():  # some hold indices
        buffer.zero_()
    ids = make_token_ids(n_tokens, "cpu")
    for label, transform in TRANSFORMS.items():
        _count_step(transform(model), ids)  # which traces the modules, and compiles
        yield {"workload": model_type, "model": label, **_count_step(model, ids)}
