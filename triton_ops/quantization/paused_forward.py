"""Runs a model's `forward` as a coroutine that pauses before chosen linear layers.

Many passes can then advance together, one layer at a time, with no knowledge of the model's
structure and without computing anything twice. They are greenlets, since each thread would
allocate its own OpenMP workers and cuBLAS workspace.
"""

import contextlib
import contextvars
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import greenlet
import torch
from torch import Tensor, nn
from torch.nn import functional

from ..nn.float_layers import get_linear_weight
from .calibration import make_arguments
from .selection import get_ancestors, get_linear_layers


class PausedForward(greenlet.greenlet):
    """One pass of `model` over `batch`. It pauses in the layers of `intercept_layers`.

    Attributes:
        layer: the layer that is about to run, or None once the pass has finished.
        input: the input of `layer`.
    """

    def __init__(self, model: nn.Module, batch: Any) -> None:
        args, kwargs = make_arguments(model, batch)
        super().__init__(functools.partial(model, *args, **kwargs))
        self.gr_context = contextvars.copy_context()
        self.layer: Any = None
        self.input: Any = None
        self.masks = [
            mask != 0
            for name, mask in kwargs.items()
            if name.endswith("attention_mask") and isinstance(mask, Tensor) and mask.ndim == 2
        ]
        self._autocast_states = {
            device: (torch.get_autocast_dtype(device), torch.is_autocast_enabled(device))
            for device in ("cpu", "cuda")[: 1 + torch.cuda.is_available()]
        }

    def advance(self, weight: Tensor | None = None) -> None:
        """Run `layer` with `weight`, `[out_features, in_features]`, and on to the next pause."""
        self.layer = self.input = None
        self.switch(*(() if weight is None else (weight,)))

    def close(self) -> None:
        """Unwind the pass, so that the model's `finally` blocks run and its tensors are freed."""
        self.layer = self.input = None
        if self:
            self.throw()

    def get_tokens(self) -> Tensor:
        """Return `input` as `[n_tokens, in_features]`, without the tokens that a mask excludes."""
        shape, masks = self.input.shape[:-1], []
        for mask in self.masks:
            if shape[:2] == mask.shape or shape == (mask.numel(),):
                masks.append(mask.flatten())
            elif shape[:2] == mask.shape[::-1]:
                masks.append(mask.T.flatten())
        tokens = self.input
        if masks:  # an encoder's mask and a decoder's may have one shape; then both apply
            is_kept = torch.stack(masks).all(0).to(tokens.device)
            tokens = tokens.reshape(len(is_kept), -1)[is_kept]
        return tokens.reshape(-1, self.input.shape[-1])

    def wait_for_weight(self, layer: Any, x: Tensor, ancestors: list[nn.Module]) -> Tensor:
        """Pause until `advance`. The other passes cannot change this one's modes or attributes."""
        self.layer, self.input = layer, x
        attributes = [dict(vars(module)) for module in ancestors]
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            for device, state in self._autocast_states.items():
                stack.enter_context(torch.autocast(device, *state))
            weight: Tensor = self.parent.switch()
        for module, values in zip(ancestors, attributes, strict=True):
            vars(module).update(values)
        return weight


def _forward_linear(
    layer: Any, ancestors: list[nn.Module], input: Any = None, *, x: Any = None
) -> Tensor:
    weight, bias, current = get_linear_weight(layer), layer.bias, greenlet.getcurrent()
    x = (input if x is None else x).to(weight.device)
    if isinstance(current, PausedForward):
        weight = current.wait_for_weight(layer, x, ancestors)
    return functional.linear(x, weight, bias)


@contextlib.contextmanager
def _override_forward(layer: Any, ancestors: list[nn.Module]) -> Iterator[None]:
    original = vars(layer).get("forward")  # accelerate's dispatch sets one
    try:
        layer.forward = functools.partial(_forward_linear, layer, ancestors)
        yield
    finally:
        vars(layer).pop("forward", None)
        if original:
            layer.forward = original


def intercept_layers(
    model: nn.Module, layers: Mapping[Any, Any], stack: contextlib.ExitStack
) -> dict[Any, contextlib.ExitStack]:
    """Make each `PausedForward` pause in `layers`, until `stack` or the layer's own one closes."""
    interceptions = {}
    for name, layer in get_linear_layers(model).items():
        if layer in layers and layer not in interceptions:
            ancestors = [module for module, _ in get_ancestors(model, name)]
            interceptions[layer] = stack.enter_context(contextlib.ExitStack())
            interceptions[layer].enter_context(_override_forward(layer, ancestors))
    return interceptions
