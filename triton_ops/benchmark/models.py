"""GPU time of a whole model in bfloat16: a training step, a forward pass, and decoding."""

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..patching.api import patch
from ..quantization.api import quantize_model
from . import baselines, memory, timing
from .architectures import build_model, make_token_ids
from .report import Row, describe_error

Transform = Callable[[Any], Any]  # returns None for a model that it does not support


def list_cases(names: Sequence[str]) -> list[tuple[Any, ...]]:
    """Return the arguments of `measure_case`, which do not depend on the workloads `names`."""
    patched = [(name, n) for n in (8192, 128) for name in ("llama-small", "gpt2", "bert")]
    quantized = [("llama-small", 8192, "w8a8"), ("llama-small", 1, "w4a16")]
    return [*patched, ("llama-small", 1), *quantized]


def precompile_case(name: str, n_tokens: int, scheme: str | None = None) -> None:
    """Run each implementation of model `name` once, to fill the compilers' disk caches."""
    list(measure_case(name, n_tokens, scheme, n_rounds=1))


def _make_steps(model: nn.Module, ids: Tensor, train: bool) -> Iterator[tuple[str, timing.Step]]:
    """Yield each pass's name and step. A single token is decoded with a one-token KV cache."""
    with torch.no_grad():
        cache = getattr(model.eval()(ids), "past_key_values", None) if ids.numel() == 1 else None
    mode, options = ("forward", {}) if cache is None else ("decoding", {"past_key_values": cache})
    yield mode, torch.no_grad()(functools.partial(model, ids, **options))
    if train and ids.numel() > 1:
        optimizer = torch.optim.SGD(model.train().parameters(), 1e-5)

        def run_training_step() -> None:
            model(ids).last_hidden_state.float().square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

        yield "training", run_training_step


def _measure_implementation(
    name: str, transform: Transform, ids: Tensor, train: bool, n_rounds: int
) -> Iterator[Row]:
    """Build model `name`, apply `transform`, and yield the time and memory of each pass."""
    torch.compiler.reset()
    model = build_model(name, torch.bfloat16, ids.device)
    try:
        with baselines.restore_globals(sys.modules[type(model).__module__]):
            if (model := transform(model)) is None:
                return
            for mode, step in _make_steps(model, ids, train):
                time_us = timing.measure_wall_times({mode: step}, 3, n_rounds, ids.device)[mode]
                row = {"pass": mode, "ms": time_us / 1e3, "tokens/s": ids.numel() / time_us * 1e6}
                if ids.is_cuda:
                    peak_bytes = memory.measure_peak_bytes(step) + torch.cuda.memory_allocated()
                    row["peak MB"] = peak_bytes / 1e6
                yield row
    except Exception as error:  # a baseline's failure is reported as a result
        yield {"error": describe_error(error)}


def measure_case(
    name: str, n_tokens: int, scheme: str | None = None, n_rounds: int = 5
) -> Iterator[Row]:
    """Yield a row per pass and implementation. Ours quantizes with `scheme`, or else patches."""
    ids = make_token_ids(n_tokens, timing.get_device())
    transforms: dict[str, Transform] = {
        "eager": lambda model: model,
        "ours": (lambda model: quantize_model(model, scheme)) if scheme else patch,
        "torch.compile": torch.compile,
    }
    if baselines.LIGER_INSTALLED and ids.is_cuda:
        transforms["Liger"] = baselines.patch_with_liger
    case = {"workload": f"{name} {scheme or ''}".strip(), "tokens": ids.numel()}
    for label, transform in transforms.items():
        for row in _measure_implementation(name, transform, ids, not scheme, n_rounds):
            yield {**case, "contender": label, **row}
