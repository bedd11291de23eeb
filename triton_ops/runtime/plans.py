"""The plan cache: a call is validated and planned once per shape bucket."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..internals import is_zero_tensor
from . import device
from .device import DeviceInfo
from .layouts import merge_axes
from .runtime_args import RuntimeArgs, Shape, bucket_rows

MAX_PLANS = 2048
_DENSE_TYPES = (Tensor, torch.nn.Parameter)
_POSITIVE, _NEGATIVE = object(), object()
_caches: list["PlanCache"] = []


# Takes a `RuntimeArgs` and a call's tensors, allocates the outputs, launches, and returns them.
Run = Callable[..., Any]


class Plan(NamedTuple):
    run: Run
    supports_dynamic_rows: bool = False  # whether it is valid for every row shape in its bucket

    def bind_planned_call(self) -> Callable[..., Any]:
        """Return `run` as a function of the tensors, for exactly the call that was planned."""
        return functools.partial(self.run, RuntimeArgs((), (), {}))


def clear_plan_caches() -> None:
    """Discard all cached plans. Required whenever config selection may have changed."""
    for cache in _caches:
        cache.clear()


def is_dense_tensor(tensor: Tensor) -> bool:
    """Return whether `tensor`'s memory holds its values: no subclass, lazy negation or zero."""
    return type(tensor) in _DENSE_TYPES and not (tensor.is_neg() or is_zero_tensor(tensor))


class PlanCache(ABC):
    """A two-level cache: plans bound to one exact call, backed by plans per shape bucket.

    A call consists of its tensors, its attribute values and `needs_grad`, which specifies the
    gradients to compute.
    """

    def __init__(self, scalar_indices: Mapping[str, int], has_rows: Sequence[bool]) -> None:
        self._has_rows = has_rows  # per tensor, whether its shape can contain the row shape
        self._scalar_indices = tuple(scalar_indices.items())  # of the dynamic scalar attributes
        self._bound_plans: dict[tuple[Any, ...], Any] = {}
        self._bucket_plans: dict[tuple[Any, ...], Any] = {}
        _caches.append(self)

    @abstractmethod
    def make_plan(
        self, device_info: DeviceInfo, tensors: Any, attribute_values: Any, needs_grad: Any
    ) -> Plan:
        """Validate a call and return its plan."""

    @abstractmethod
    def may_reuse(self, attribute_values: Any) -> bool:
        """Return False if values equal to `attribute_values` could need a different plan."""

    @abstractmethod
    def supports_dynamic_scalars(self, x: Tensor) -> bool:
        """Return whether scalar attributes are passed to the kernel unchanged for input `x`."""

    def compute_metadata(self, tensors: Any, attribute_values: Any, needs_grad: Any) -> Any:
        """Return the metadata to cache with the bound plan of an exact call."""
        return None

    def remove_rows(self, needs_grad: Any, rows: Shape) -> Any:
        """Return `needs_grad` without the row shape `rows`, for the bucket key."""
        return needs_grad

    def __len__(self) -> int:
        return len(self._bound_plans)

    def clear(self) -> None:
        self._bound_plans.clear()
        self._bucket_plans.clear()

    def find_plan(
        self,
        x: Tensor,
        tensors: Any,
        attribute_values: Any,
        needs_grad: Any,
        dispatched: bool = False,
    ) -> Any:
        """Return (function of the tensors, metadata) for a call on `x`'s device.

        Return None unless all `tensors` are dense. PyTorch's dispatcher resolves other tensors, and
        `dispatched` indicates that it already has.
        """
        # The key has everything that validation, planning and Triton's specialization depend on.
        current_index = device.get_current_index()
        key: list[Any] = [attribute_values, needs_grad, current_index]
        try:
            for t in tensors:
                if t is None:
                    key.append(t)
                    continue
                # `is_dense_tensor`, inlined for speed. A lazy zero tensor has a null address.
                if not dispatched and (type(t) not in _DENSE_TYPES or t.is_neg()):
                    return None
                if not (address := t.data_ptr()) and is_zero_tensor(t):
                    return None
                key.append((t.shape, t.stride(), t.dtype, t.device, address % 16))
        except RuntimeError:  # no strides or no storage: sparse, nested or batched
            return None
        try:
            cached = self._bound_plans.get(call_key := tuple(key))
        except TypeError:  # an unhashable attribute, which the planner's validation will report
            call = tensors, attribute_values, needs_grad
            plan = self._plan_on_device(x, call, current_index)
            return plan.bind_planned_call(), self.compute_metadata(*call)
        return cached or self._bind_plan(x, tensors, call_key)

    def _bind_plan(self, x: Tensor, tensors: Any, call_key: tuple[Any, ...]) -> Any:
        """Find or make the plan for the bucket of `call_key`, and bind it to that call."""
        attribute_values, needs_grad, current_index, *tensor_keys = call_key
        call, rows = (tensors, attribute_values, needs_grad), tuple(x.shape)[:-1]
        static_values, scalars = self._extract_scalars(attribute_values, x)
        grad_key = needs_grad and self.remove_rows(needs_grad, rows)
        bucket_key = _compute_bucket_key(tensors, tensor_keys, self._has_rows, rows)
        key = static_values, grad_key, current_index, bucket_key

        plan, planned_rows = self._bucket_plans.get(key) or (None, rows)
        is_cacheable = True
        if plan is None or not (plan.supports_dynamic_rows or rows == planned_rows):
            plan, planned_rows = self._plan_on_device(x, call, current_index), rows
            if is_cacheable := self.may_reuse(attribute_values):
                _insert_bounded(self._bucket_plans, key, (plan, rows))
        run = functools.partial(plan.run, RuntimeArgs(rows, planned_rows, scalars))
        bound_plan = run, needs_grad and self.compute_metadata(*call)
        if is_cacheable:
            _insert_bounded(self._bound_plans, call_key, bound_plan)
        return bound_plan

    def _extract_scalars(self, attribute_values: Any, x: Tensor) -> tuple[Any, dict[str, float]]:
        """Return `attribute_values` with dynamic scalars replaced by signs, and those scalars."""
        if not (self._scalar_indices and self.supports_dynamic_scalars(x)):
            return attribute_values, {}
        static_values, scalars = list(attribute_values), {}
        for name, index in self._scalar_indices:
            # Validation distinguishes values in this range only by their sign.
            if type(value := attribute_values[index]) in (float, int) and 1e-30 < abs(value) < 1e30:
                static_values[index], scalars[name] = _POSITIVE if value > 0 else _NEGATIVE, value
        return tuple(static_values), scalars

    def _plan_on_device(self, x: Tensor, call: tuple[Any, Any, Any], current_index: Any) -> Plan:
        """Return `make_plan(device_info, *call)`, made and run with `x`'s device current."""
        if (index := device.get_device_index(x)) == current_index:
            return self.make_plan(device.get_device_info(x.device, current_index), *call)
        plan = device.run_on_device(index, self._plan_on_device, x, call, index)
        return plan._replace(run=functools.partial(device.run_on_device, index, plan.run))


def _insert_bounded(cache: dict[tuple[Any, ...], Any], key: tuple[Any, ...], value: Any) -> None:
    if len(cache) >= MAX_PLANS:  # clearing needs no lock, unlike evicting the oldest entry
        cache.clear()
    cache[key] = value


def _compute_bucket_key(
    tensors: Any, tensor_keys: Any, has_rows: Sequence[bool], rows: Shape
) -> tuple[Any, ...]:
    """Return `tensor_keys` without the row shape `rows`, as `split_shape_at_rows` locates it.

    If the shape of another tensor matches `rows` by coincidence, as a weight's can, the key keeps
    that shape and `rows`, so that the plan is not reused for another row count.
    """
    n_axes, n_rows = len(rows), math.prod(rows)
    key = [n_axes, n_rows and bucket_rows(n_rows)]
    for tensor, tensor_key, is_per_row in zip(tensors, tensor_keys, has_rows):  # noqa: B905
        if tensor is not None:
            shape = tuple(tensor_key[0])
            if not is_per_row:
                if shape[:n_axes] == rows or shape[1:] == rows:
                    tensor_key = (tensor_key, rows)
            elif shape[:n_axes] == rows:
                stride_key = tensor.is_contiguous() or _compute_stride_key(tensor, rows)
                tensor_key = (shape[n_axes:], stride_key, tensor_key[2:])
            elif shape[1:] == rows and tensor.is_contiguous():
                tensor_key = (shape[0], tensor_key[2:])
        key.append(tensor_key)
    return tuple(key)


def _compute_stride_key(tensor: Tensor, rows: Shape) -> Any:
    """Return the part of `tensor`'s strides that must be equal across a bucket."""
    strides = tensor.stride()
    row_axes = merge_axes(rows, strides[: len(rows)])
    return (row_axes, strides[len(rows) :]) if len(row_axes) == 1 else (rows, strides, None)
