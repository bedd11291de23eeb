"""A tensor that records what a model does to its logits, and fuses that into `cross_entropy`.

It defers casts, scaling, a soft cap, and views of its rows. Any other use computes the real tensors
and then runs on those, so code that is not recognized gets the results of the unpatched model.
"""

import contextlib
import functools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.nn import functional

from ..checks import FLOATS
from ..dispatch.gradients import needs_gradient
from ..internals import get_version, make_wrapper_tensor, map_tensors, without_torch_function
from ..ops.cross_entropy.api import cross_entropy, linear_cross_entropy
from ..runtime.precision import get_autocast_dtype

_METADATA = frozenset({"shape", "size", "ndim", "dim", "numel", "dtype", "device", "is_cuda"})
_MULTIPLICATIONS = frozenset({"mul", "__mul__", "__rmul__"})
_DIVISIONS = frozenset({"div", "__truediv__"})
_RESHAPES = frozenset({"view", "reshape", "flatten", "contiguous"})


class Form(NamedTuple):
    """The logits are `scale * z`, or `softcap * tanh(scale * z)`, where z comes from `source`."""

    source: Tensor  # z, or the head's input. Its rows are those of the logits, in any shape.
    scale: float = 1.0
    softcap: float | None = None

    def multiply(self, factor: float) -> "Form":
        if self.softcap is None:
            return self._replace(scale=self.scale * factor)
        return self._replace(softcap=self.softcap * factor)


class HeadCall:
    """One call of an output head, and the deferred tensors that derive from its result."""

    def __init__(self, anchors: Sequence[Tensor], parameters: tuple[Any, Any] | None) -> None:
        """`parameters` are the weight and the bias, if the matmul is deferred too.

        Every gradient of the result passes through `anchors`, none of which depends on another.
        """
        self.parameters, self.example = parameters, anchors[0]
        self.anchors = [tensor for tensor in anchors if needs_gradient((tensor,))]
        self.edges = [get_gradient_edge(tensor) for tensor in self.anchors]
        self.modes = self.get_modes()
        self.tensors: list[weakref.ref[DeferredLogits]] = []
        self.is_materialized = self.has_fused_loss = False

    def get_modes(self) -> tuple[bool, torch.dtype | None]:
        return torch.is_grad_enabled(), get_autocast_dtype(self.example)

    def replay(self, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """Run `function` with the grad mode and the autocast state of the head's call."""
        is_grad_enabled, dtype = self.modes
        autocast: Any = contextlib.nullcontext()
        if dtype != self.get_modes()[1]:
            autocast = torch.autocast(self.example.device.type, dtype, enabled=bool(dtype))
        with torch.set_grad_enabled(is_grad_enabled), autocast:
            return function(*inputs)

    def defer(self, value: "LazyValue", metadata: Tensor, form: Form) -> Tensor:
        """Return a tensor like the meta tensor `metadata`, which stands for `value`."""
        tensor = _Connect.apply(value, metadata, *self.anchors)
        vars(tensor).update(call=self, value=value, metadata=metadata, form=form)
        self.tensors.append(weakref.ref(tensor))
        return tensor

    def materialize(self) -> None:
        """Compute every live tensor, before an operator that may modify one of them in place."""
        self.is_materialized = True
        for reference in self.tensors:
            if (tensor := reference()) is not None:
                tensor.value.get()


class LazyValue:
    """`function(*inputs)`, where the inputs are the values of the `parents`."""

    def __init__(
        self, call: HeadCall, function: Callable[..., Tensor], *parents: "LazyValue"
    ) -> None:
        self.call, self.function, self.parents = call, function, parents
        self.result: Tensor | None = None

    def get(self) -> Tensor:
        if self.result is None:
            self.result = self.call.replay(self.function, *[p.get() for p in self.parents])
            self.version = get_version(self.result)
        return self.result

    def is_modified(self) -> bool:
        is_modified = self.result is not None and get_version(self.result) != self.version
        return is_modified or any(parent.is_modified() for parent in self.parents)

    def recompute(self) -> Tensor:
        """Return the value with a new graph, which no other backward pass can have freed."""
        return self.call.replay(self.function, *[parent.recompute() for parent in self.parents])


class _Connect(torch.autograd.Function):
    """Gives a deferred tensor a gradient, for a custom Function, which takes it unmaterialized."""

    @staticmethod
    def forward(ctx: Any, value: LazyValue, metadata: Tensor, *anchors: Tensor) -> Tensor:
        ctx.value = value
        return make_wrapper_tensor(DeferredLogits, metadata, value.call.example.device)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        options: Any = {"retain_graph": True, "create_graph": torch.is_grad_enabled()}
        result = ctx.value.get() if ctx.value.is_modified() else ctx.value.recompute()
        return None, None, *torch.autograd.grad(result, ctx.value.call.edges, grads, **options)


class DeferredLogits(Tensor):
    call: HeadCall
    value: LazyValue
    metadata: Tensor
    form: Form

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if args and type(tensor := args[0]) is cls and not tensor.call.is_materialized:
            if (func.__self__.__name__ if name == "__get__" else name) in _METADATA:
                with without_torch_function():
                    return func(*args, **kwargs)
            if tensor.call.modes == tensor.call.get_modes():
                is_loss = func is functional.cross_entropy
                handle: Any = _fuse_loss if is_loss else functools.partial(_defer_operator, func)
                if (result := handle(*args, **kwargs)) is not None:
                    return result
        args, kwargs = map_tensors(_materialize, (args, kwargs))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = map_tensors(_materialize, (args, kwargs or {}))
        return op(*args, **kwargs)


def _materialize(tensor: Tensor) -> Tensor:
    if type(tensor) is not DeferredLogits:
        return tensor
    tensor.call.materialize()
    return tensor.value.get()


def _selects_rows(index: Any, rank: int) -> bool:
    """Return whether `index` has only slices, and keeps the whole last axis."""
    items = index if type(index) is tuple else (index,)
    slices = [item for item in items if item is not ...]
    if not all(type(item) is slice for item in slices):
        return False
    bounds = [bound for item in slices for bound in (item.start, item.stop, item.step)]
    reaches_last = items[-1] is not ... and (len(slices) == rank or len(slices) < len(items))
    has_int_bounds = all(bound is None or type(bound) is int for bound in bounds)
    return bool(items) and has_int_bounds and (not reaches_last or items[-1] == slice(None))


def _derive_form(name: str, tensor: DeferredLogits, values: Sequence[Any]) -> Form | None:
    """Return the form after the operator `name` with the other arguments `values`, if known."""
    form = tensor.form
    value: Any = values[0] if len(values) == 1 else None
    if name in _MULTIPLICATIONS | _DIVISIONS and type(value) in (int, float):
        is_valid = 1e-6 < value < 1e6
        return form.multiply(value if name in _MULTIPLICATIONS else 1 / value) if is_valid else None
    if name == "tanh" and not values and form.softcap is None:
        return form._replace(softcap=1.0)
    if name == "__getitem__" and value != () and _selects_rows(value, tensor.metadata.ndim):
        shape = *tensor.metadata.shape[:-1], form.source.shape[-1]
        return form._replace(source=form.source.reshape(shape)[value])
    is_upcast = name == "float" or (name == "to" and value in FLOATS[2:3])
    return form if is_upcast or name in _RESHAPES else None


def _defer_operator(func: Any, tensor: DeferredLogits, *args: Any, **kwargs: Any) -> Tensor | None:
    values = (*args, *kwargs.values())
    if any(isinstance(value, Tensor) for value in values):
        return None
    if (form := _derive_form(getattr(func, "__name__", ""), tensor, values)) is None:
        return None
    metadata, before = func(tensor.metadata, *args, **kwargs), tensor.metadata
    # This excludes `view(dtype)`, a cast of float64, and a shape that splits or joins rows.
    has_valid_dtype = metadata.dtype == before.dtype or (
        metadata.itemsize > before.itemsize and metadata.shape == before.shape
    )
    if not has_valid_dtype or metadata.shape[-1:] != before.shape[-1:]:
        return None
    value = LazyValue(tensor.call, lambda x: func(x, *args, **kwargs), tensor.value)
    return tensor.call.defer(value, metadata, form)


def _fuse_loss(
    tensor: DeferredLogits,
    target: Any,
    size_average: Any = None,
    reduce: Any = None,
    **options: Any,
) -> Tensor | None:
    """Return `functional.cross_entropy` of `tensor`, or None if no kernel takes that form."""
    call, (source, scale, softcap), weight = tensor.call, tensor.form, options.get("weight")
    if (
        (size_average, reduce, tensor.metadata.ndim) != (None, None, 2)
        or type(target) is not Tensor
        or (target.dtype, target.shape) != (torch.int64, tensor.metadata.shape[:1])
        or not (weight is None or (type(weight) is Tensor and not weight.requires_grad))
        or not math.isfinite(scale := scale * (softcap or 1))
    ):
        return None
    options |= {"logit_scale": scale, "softcap": softcap}
    target = target.reshape(source.shape[:-1])
    if call.parameters is not None:
        matrix, bias = call.parameters
        loss = linear_cross_entropy(source, matrix, target, linear_bias=bias, **options)
    else:
        loss = cross_entropy(source.movedim(-1, min(source.ndim - 1, 1)), target, **options)
    call.has_fused_loss = True
    loss = loss.reshape(-1) if loss.ndim or options["reduction"] == "none" else loss
    return loss if call.modes[1] else loss.to(tensor.metadata.dtype)  # autocast gives float32
