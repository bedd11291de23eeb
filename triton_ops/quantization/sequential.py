"""Quantizes a model's layers with GPTQ, in the order in which the model calls them.

Each batch runs once with the float weights and once with the rounded ones. All passes pause at a
layer until it is rounded, so only the activations that are live there take memory.
"""

import collections
import contextlib
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

from ..nn.float_layers import get_linear_weight
from ..nn.schemes import LinearScheme
from .calibration import isolate_forward
from .conversion import quantize_layer
from .gptq import InputStatistics, round_with_gptq
from .memory_budget import MemoryBudget, count_elements
from .paused_forward import PausedForward, intercept_layers
from .report import format_names
from .selection import get_linear_layers, is_transformers_model

_NO_INPUT_MESSAGE = "calibration reached no linear layer; it needs at least one input"
_UNREACHED = "calibration did not reach it"
_UNUSABLE = "its Hessian is singular or not finite"


def quantize_sequentially(
    model: nn.Module, layers: Mapping[Any, LinearScheme], batches: Iterable[Any]
) -> None:
    """Quantize `layers`, and warn about those that get plain rounding."""
    if not (batches := list(batches)):
        raise ValueError(_NO_INPUT_MESSAGE)
    with isolate_forward(model), contextlib.ExitStack() as stack:
        for module in filter(is_transformers_model, model.modules()):
            config: Any = module.config
            if getattr(config, "use_cache", False):  # a KV cache would grow with the depth
                stack.callback(setattr, config, "use_cache", config.use_cache)
                config.use_cache = False
        quantizer, budget = _SequentialQuantizer(model, layers, stack), MemoryBudget(layers)
        calls = quantizer.list_calls(max(batches, key=count_elements), budget)
        if (batch_count := budget.count_fitting_batches(batches)) < len(batches):
            message = f"GPU memory holds the activations of only the first {batch_count} of the "
            warnings.warn(
                f"{message}{len(batches)} inputs, so calibration uses those", stacklevel=3
            )
        quantizer.run(batches[:batch_count], calls)
    names_by_reason = collections.defaultdict(list)
    for name, layer in get_linear_layers(model).items():
        if reason := quantizer.reasons.get(layer):
            names_by_reason[reason].append(name)
    if lines := [f"\n  {format_names(n)}: {reason}" for reason, n in names_by_reason.items()]:
        warnings.warn(f"some layers got plain rounding:{''.join(lines)}", stacklevel=3)


class _SequentialQuantizer:
    def __init__(
        self, model: nn.Module, layers: Mapping[Any, LinearScheme], stack: contextlib.ExitStack
    ) -> None:
        self.model, self.schemes, self.stack = model, layers, stack
        self.pending = intercept_layers(model, layers, stack)
        self.progress = stack.enter_context(tqdm(None, "quantizing", len(layers), disable=None))
        self.statistics: dict[Any, InputStatistics] = {}
        self.reasons: dict[Any, str] = {}  # why a layer got plain rounding

    def run(self, batches: list[Any], calls: list[Any]) -> None:
        """Quantize every layer. `calls`, from `list_calls`, predicts the order of the layers."""
        # A layer that is called again, as in ALBERT, keeps its float weight until its last call.
        call_indices: dict[Any, collections.deque[int]] = collections.defaultdict(collections.deque)
        for index, layer in enumerate(calls):
            call_indices[layer].append(index)
        pairs = [(self._start_pass(batch), self._start_pass(batch)) for batch in batches]
        passes = [forward for pair in pairs for forward in pair]
        if not any(forward.layer is not None for forward in passes):
            raise ValueError(_NO_INPUT_MESSAGE)
        definition_order = {layer: index for index, layer in enumerate(self.schemes)}

        def get_priority(layer: Any) -> tuple[int, int]:
            """A layer that is not in `calls` is on a branch, which must rejoin the others first."""
            return call_indices[layer][0] if call_indices[layer] else -1, definition_order[layer]

        while waiting := {forward.layer for forward in passes} - {None}:
            layer = min(waiting, key=get_priority)
            if call_indices[layer]:
                call_indices[layer].popleft()
            weight = rounded = get_linear_weight(layer)
            self._record_inputs(layer, pairs)
            if not call_indices[layer]:
                rounded = self._quantize_layer(layer)
            if not self.pending:
                break  # before the output head, whose logits are large
            for float_pass, rounded_pass in pairs:
                for forward, forward_weight in ((float_pass, weight), (rounded_pass, rounded)):
                    if forward.layer is layer:
                        forward.advance(forward_weight)
        for layer in list(self.pending):
            self._quantize_layer(layer)

    def _start_pass(self, batch: Any) -> PausedForward:
        forward = PausedForward(self.model, batch)
        self.stack.callback(forward.close)
        forward.advance()
        return forward

    def list_calls(self, batch: Any, budget: MemoryBudget) -> list[Any]:
        """Return the layers that `batch` calls, in order, and record its memory in `budget`."""
        forward, calls = self._start_pass(batch), []
        while forward.layer is not None:
            calls.append(forward.layer)
            budget.record_pause(forward.layer)
            forward.advance(get_linear_weight(forward.layer))
        return calls

    def _record_inputs(self, layer: Any, pairs: list[tuple[PausedForward, PausedForward]]) -> None:
        if layer not in self.statistics:
            weight = get_linear_weight(layer)
            self.statistics[layer] = InputStatistics(weight.shape[1], weight.device)
        for float_pass, rounded_pass in pairs:
            if rounded_pass.layer is layer:
                tokens = rounded_pass.get_tokens()
                float_tokens = float_pass.get_tokens() if float_pass.layer is layer else None
                self.statistics[layer].add(tokens, _match_tokens(tokens, float_tokens))

    def _quantize_layer(self, layer: Any) -> Tensor:
        """Convert `layer`, and return its dequantized weight."""
        weight, scheme = get_linear_weight(layer), self.schemes[layer]
        statistics, rounded = self.statistics.pop(layer, None), None
        if statistics is None or not statistics.token_count:
            self.reasons[layer] = _UNREACHED
        else:
            with torch.autocast(weight.device.type, enabled=False):
                rounded = round_with_gptq(weight, statistics, scheme)
            if rounded is None:
                self.reasons[layer] = _UNUSABLE
        self.pending.pop(layer).close()
        quantize_layer(layer, scheme, rounded.pack(scheme) if rounded else None)
        self.progress.update()
        return layer.weight.clone()


def _match_tokens(tokens: Tensor, float_tokens: Tensor | None) -> Tensor | None:
    """Return `float_tokens` with each row replaced that is evidently another token.

    A router may send different tokens to an expert in the two passes. Such a row differs by about
    1.4 times its norm, and correcting that difference would shrink the weight.
    """
    if float_tokens is None or float_tokens.shape != tokens.shape:
        return None
    tokens, float_tokens = tokens.float(), float_tokens.float()
    is_other = (float_tokens - tokens).norm(dim=1) > float_tokens.norm(dim=1)
    return tokens.where(is_other[:, None], float_tokens)
