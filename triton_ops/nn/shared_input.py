"""The input of several quantized layers, which quantizes it once and computes them together."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..dispatch.gradients import needs_gradient
from ..epilogue.quant_spec import Quantized
from ..internals import get_version
from ..ops.linear.api import get_result_dtype
from ..ops.linear.group_operator import LINEAR_GROUP

METADATA = frozenset({"shape", "size", "ndim", "dim", "dtype", "device"})


class SharedInput:
    """Replaces `float_value` in code that only reads its `METADATA`, or passes it to layers.

    `value` is what those layers take: the same tensor, or a `Quantized` of it. The first call of a
    layer in `group` computes all of them, and each later one takes its pending result.
    """

    def __init__(self, float_value: Tensor, value: Tensor | Quantized, group: Any) -> None:
        self.float_value, self.value, self.group = float_value, value, group
        self.pending: list[Any] = []

    def __getattr__(self, name: str) -> Any:
        if name not in METADATA:
            raise AttributeError(name)
        return getattr(self.float_value, name)

    def take_result(self, layer: Any) -> Tensor | None:
        """Return the result of `layer`, or None if it must compute that itself."""
        for member in self.group:
            if member is layer:
                self.pending, self.group = self._compute_group(), ()
                break
        for index, (member, state, result) in enumerate(self.pending):
            if member is layer:
                del self.pending[index]  # a second call must not return the same tensor
                return result if state == self._get_state(layer) else None
        return None

    def _get_state(self, layer: Any) -> list[Any]:
        """Return what the result of `layer` depends on, and could change before its call."""
        state: list[Any] = [get_result_dtype(self.float_value, None), torch.is_grad_enabled()]
        if not is_dynamo_compiling():
            state += [(id(t), get_version(t)) for t in layer._get_operands() if t is not None]
        return state

    def _compute_group(self) -> list[Any]:
        first = self.group[0]
        is_quantized = isinstance(self.value, Quantized)
        tensors = [*self.value] if is_quantized else [self.value, None]
        for layer in self.group:
            tensors += layer._get_operands()
        if needs_gradient(tensors):
            return []
        tensors += [None] * (LINEAR_GROUP.n_tensors - len(tensors))
        dtype = get_result_dtype(tensors[0], first.dtype if is_quantized else None)
        results = LINEAR_GROUP.call(tensors, ("identity", dtype, *first._options))
        pairs = zip(self.group, results, strict=True)
        return [(layer, self._get_state(layer), result) for layer, result in pairs]
