"""The read-only float tensor that `QuantizedLinear.weight` returns."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..internals import (
    get_mutated_arguments,
    get_tensor_leaves,
    make_wrapper_tensor,
    without_torch_function,
)

READ_ONLY_MESSAGE = (
    "the weight of a QuantizedLinear is read-only, because rounding would erase a small update. "
    "To merge an adapter or change a weight, do so in the float model, and then quantize that model"
)


class DequantizedWeight(Tensor):
    """`dequantize(qdata)`, evaluated by each operator that reads it. It has no storage.

    Views and device moves stay lazy, so a write through one of them raises too.
    """

    _is_hf_initialized = True  # transformers initializes any weight that lacks this attribute
    qdata: Tensor
    _dequantize: Callable[[Tensor], Tensor]

    def __new__(
        cls, qdata: Tensor, dequantize: Callable[[Tensor], Tensor], metadata: Tensor
    ) -> "DequantizedWeight":
        """`metadata` is a meta tensor with the shape, strides and dtype of the result."""
        weight = make_wrapper_tensor(cls, metadata, qdata.device)
        weight.qdata, weight._dequantize = qdata, dequantize
        return weight

    def dequantize(self) -> Tensor:
        """Return the values in a new dense tensor."""
        return self._dequantize(self.qdata)

    def is_same_weight(self, other: Tensor) -> bool:
        """Return whether `other` is the same view of the same quantized tensor."""
        is_alias = isinstance(other, DequantizedWeight) and other.qdata is self.qdata
        return is_alias and (other.shape, other.stride()) == (self.shape, self.stride())

    @property
    def data(self) -> Tensor:
        return self

    @data.setter
    def data(self, value: Tensor) -> None:
        if not self.is_same_weight(value):
            raise RuntimeError(READ_ONLY_MESSAGE)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with without_torch_function():
            if getattr(func, "__name__", None) in _NOT_DISPATCHED:
                args = _dequantize_arguments(args)
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        mutated_tensors = get_tensor_leaves(get_mutated_arguments(op, args, kwargs))
        if any(isinstance(tensor, cls) for tensor in mutated_tensors):
            raise RuntimeError(READ_ONLY_MESSAGE)
        # In inference mode, composite operators such as `to` and `reshape` arrive undecomposed.
        if op.is_view and (result := op.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if op.is_view:
            return args[0]._make_views(lambda tensor: op(tensor, *args[1:], **kwargs))
        if op is torch.ops.aten._to_copy.default:
            source, device = args[0], kwargs.get("device") or args[0].device
            if device != source.device and kwargs.get("dtype") in (None, source.dtype):
                return cls(source.qdata.to(device), source._dequantize, source._make_metadata())
        kwargs = {name: _dequantize_arguments(value) for name, value in kwargs.items()}
        return op(*_dequantize_arguments(args), **kwargs)

    def _make_metadata(self) -> Tensor:
        return torch.empty_strided(self.shape, self.stride(), dtype=self.dtype, device="meta")

    def _make_views(self, apply_view: Callable[[Tensor], Any]) -> Any:
        """Return the lazy result of `apply_view`, which returns a view or a list of views."""

        def make_view(select: Callable[[Any], Tensor]) -> Tensor:
            def dequantize(qdata: Tensor) -> Tensor:
                return select(apply_view(self._dequantize(qdata)))

            with torch.inference_mode(self.is_inference()):  # a view shares its version counter
                return DequantizedWeight(self.qdata, dequantize, select(metadata))

        metadata = apply_view(self._make_metadata())
        if isinstance(metadata, Tensor):
            return make_view(lambda view: view)
        return [make_view(operator.itemgetter(index)) for index in range(len(metadata))]


# These methods read the storage without calling an operator.
_NOT_DISPATCHED = frozenset(
    {"__array__", "__deepcopy__", "__dlpack__", "__reduce_ex__", "__repr__", "numpy", "tolist"}
)


def _dequantize_arguments(value: Any) -> Any:
    if isinstance(value, DequantizedWeight):
        return value.dequantize()
    return type(value)(map(_dequantize_arguments, value)) if type(value) in (list, tuple) else value
