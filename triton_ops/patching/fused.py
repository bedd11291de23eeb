"""The functions that replace regions of a graph.

Each `create_` function takes the compiled region as `original`, and returns a function whose first
argument is the patched module. That function falls back to `original` for an input on which a
kernel would differ from PyTorch by more than rounding.

The fallback depends only on the tensors. Any other condition, such as a hook, is a guard, so that
both passes of a checkpoint make the same choice.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn import functional

from ..checks import FLOATS
from ..dispatch.gradients import needs_gradient
from ..internals import is_traced, may_be_checkpointed
from ..nn.compatibility import is_supported_input
from ..nn.float_layers import get_linear_weight
from ..ops.bias_act.api import fused_bias_act, gated_act
from ..ops.norm.api import layer_norm, rms_norm
from ..ops.norm.dispatchers import call_add_norm, call_norm
from ..reference.activations import GATED
from ..runtime.precision import get_autocast_dtype
from .module_state import record_fallback, record_inlined_call
from .patterns import NormForm

Region = Callable[..., Any]
# An attribute of a module whose input may be changed in place later. The kernel of a norm or of a
# quantized activation saves that input for the backward pass, which the module may not do.
COPIES_INPUT = "triton_ops_copies_input"
_UNSUPPORTED_LAYOUT = "its input was transposed, or not a dense floating-point tensor"
_MISMATCHED_OPERANDS = "its operands were transposed, or differed in shape, dtype or device"
_UNSUPPORTED_NORM = "its input was transposed, or did not match its parameters"


def mark_quantized_fusion(function: Region) -> Region:
    """Mark `function` as a fusion of quantized layers, which a compiler cannot find by itself."""
    vars(function)["is_quantized_fusion"] = True
    return function


def _is_row_major(x: Tensor) -> bool:
    """Return whether PyTorch's pointwise results, which keep x's order, are contiguous."""
    if x.is_contiguous():
        return True
    dimensions = zip(x.shape, x.stride(), strict=True)
    strides = [stride for size, stride in dimensions if size > 1 and stride]
    return all([a >= b for a, b in zip(strides, strides[1:], strict=False)])  # noqa: C419, RUF007


def _is_fusable(x: Any) -> bool:
    return is_supported_input(x) and _is_row_major(x)


def _are_fusable(a: Any, b: Any) -> bool:
    return _is_fusable(a) and _is_fusable(b) and a.shape == b.shape and a.device == b.device


def _create_empty_batch(x: Tensor) -> Tensor:
    """Return a zero-row tensor like `x`, to infer an output dtype without a kernel launch."""
    return x.new_empty(0, *x.shape[-1:])


def call_without_bias(layer: Any, x: Any) -> tuple[Any, Tensor | None]:
    """Return the output of the unmodified linear `layer`, and its bias if not yet added."""
    bias = layer.bias
    # Not for a quantized or sharded weight, which is a subclass.
    if type(bias) is nn.Parameter and type(layer.weight) is nn.Parameter and is_supported_input(x):
        weight = get_linear_weight(layer)
        if bias.shape == weight.shape[:1]:  # `linear` also broadcasts other shapes
            out = functional.linear(x, weight)
            return out, bias if bias.dtype in (out.dtype, torch.float32) else bias.to(out.dtype)
    return layer(x), None


def create_activation(method: str, is_dtype_observable: bool, original: Region) -> Region:
    """Return a fused activation of `(owner, linear layer or None, x, *children of original)`.

    Autocast computes `pow` in float32, so an activation written with it may return float32. That
    dtype is reproduced if `is_dtype_observable`: a linear consumer would cast it back anyway.
    """
    is_packed = method in GATED

    def fused_activation(owner: Any, layer: Any, x: Any, *children: Any) -> Any:
        x, bias = (x, None) if layer is None else call_without_bias(layer, x)
        if bias is None and not _is_fusable(x):
            record_fallback(owner, "fused_bias_act", _UNSUPPORTED_LAYOUT)
            return original(x, *children)
        if is_packed and x.size(-1) % 2:  # the halves may still broadcast
            record_fallback(owner, "fused_bias_act", _MISMATCHED_OPERANDS)
            return original(x if bias is None else x + bias.to(x.dtype), *children)
        out = fused_bias_act(x, bias, act_method=method)
        if is_dtype_observable and get_autocast_dtype(x):
            return out.to(original(_create_empty_batch(x), *children).dtype)
        return out

    return fused_activation


def create_gate(method: str, is_dtype_observable: bool, original: Region) -> Region:
    """Return a fused `act(gate) * up` of `(owner, gate, up, *children)`.

    The arguments are those of `create_activation`.
    """

    def fused_gate(owner: Any, gate: Any, up: Any, *children: Any) -> Any:
        if not _are_fusable(gate, up) or gate.dtype != up.dtype:
            record_fallback(owner, "gated_act", _MISMATCHED_OPERANDS)
            return original(gate, up, *children)
        out = gated_act(gate, up, method)
        if is_dtype_observable and get_autocast_dtype(gate):
            empty = _create_empty_batch(gate)
            return out.to(original(empty, empty.clone(), *children).dtype)
        return out

    return fused_gate


def create_quantized_activation(method: str) -> Region:
    """Return a function that runs `method` in the epilogue of a quantized layer."""

    def fused_quantized_activation(owner: Any, layer: Any, x: Any, up_layer: Any = None) -> Any:
        if COPIES_INPUT in owner.__dict__ and isinstance(x, Tensor) and needs_gradient((x,)):
            x = x.clone()
        return layer.forward_with_activation(x, method, up_layer)

    return mark_quantized_fusion(fused_quantized_activation)


def create_native_norm(name: str, original: Region) -> Region:
    """Return a replacement for a call of `functional.layer_norm` or `rms_norm`, by `name`."""
    kernel: Any = layer_norm if name == "layer_norm" else rms_norm
    is_supported = is_supported_input if name == "layer_norm" else _is_fusable

    def fused_native_norm(owner: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
        if is_supported(x):
            return kernel(x, *args, **kwargs)
        record_fallback(owner, name, _UNSUPPORTED_LAYOUT)
        return original(x, *args, **kwargs)

    return fused_native_norm


class NormCall:
    """A module that computes a norm. `original` takes the module and its arguments."""

    def __init__(self, form: NormForm, original: Region) -> None:
        self.form, self.original, self._cache = form, original, dict[Any, Any]()

    def get_attributes(self, module: Any, weight: Any, bias: Any, x: Tensor, args: Any = ()) -> Any:
        """Return the attribute values for the norm's dispatcher, or False if `x` is unsupported."""
        if not x.ndim or (self.form.keeps_memory_order and not _is_row_major(x)):
            return False
        if is_dynamo_compiling():
            return self._make_attributes(module, weight, bias, x, args)
        weight_dtype = None if weight is None else weight.dtype
        bias_dtype = None if bias is None else bias.dtype
        key: Any = (x.dtype, x.size(-1), x.is_cuda, get_autocast_dtype(x), weight_dtype, bias_dtype)
        if args:
            key = (*key, *[getattr(arg, "dtype", None) for arg in args])
        if (attributes := self._cache.get(key)) is None:
            attributes = self._make_attributes(module, weight, bias, x, args)
            if not is_traced():  # selective checkpointing needs the same operators in both passes
                self._cache[key] = attributes
        return attributes

    def _make_attributes(self, module: Any, weight: Any, bias: Any, x: Tensor, args: Any) -> Any:
        are_floats = all([t is None or t.dtype in FLOATS for t in (weight, bias)])  # noqa: C419
        if not are_floats or self.form.width not in (None, x.size(-1)):
            return False
        empty = [_create_empty_batch(t) if isinstance(t, Tensor) else t for t in (x, *args)]
        with torch.no_grad():
            out_dtype = self.original(module, *empty).dtype
        return (x.size(-1),), self.form.eps, self.form.subtract_mean, out_dtype, True


def create_norm(call: NormCall) -> Region:
    """Return a replacement for a whole norm module. The caller has checked its input type."""
    (position, method), offset = call.form.gate or (None, ""), call.form.weight_offset
    label = call.form.label

    def fused_norm(module: Any, weight: Any, bias: Any, x: Tensor, *args: Any) -> Any:
        if not (attributes := call.get_attributes(module, weight, bias, x, args)):
            # Transposed heads are normalized in their memory order, which the result keeps.
            if x.ndim == 4 and not _is_row_major(x) and _is_row_major(tokens := x.transpose(1, 2)):
                return fused_norm(module, weight, bias, tokens, *args).transpose(1, 2)
            record_fallback(module, label, _UNSUPPORTED_NORM)
            return call.original(module, x, *args)
        if COPIES_INPUT in module.__dict__ and needs_gradient((x, weight, bias)):
            x = x.clone()
        return call_norm((x, weight, bias), attributes, offset)

    def fused_gated_norm(module: Any, weight: Any, bias: Any, x: Tensor, *args: Any) -> Any:
        gate = args[0]
        is_fusable = _are_fusable(x, gate)
        attributes = is_fusable and call.get_attributes(module, weight, bias, x, args)
        if not attributes:
            record_fallback(module, label, _MISMATCHED_OPERANDS)
            return call.original(module, x, *args)
        if COPIES_INPUT in module.__dict__ and needs_gradient((x, gate, weight, bias)):
            x, gate = x.clone(), gate.clone()
        if position == "before":
            return call_norm((_apply_gate(gate, x, method), weight, bias), attributes, offset)
        out = call_norm((x, weight, bias), attributes, offset)
        return _apply_gate(gate, out, method).to(out.dtype)

    return fused_gated_norm if position else fused_norm


def _apply_gate(gate: Tensor, up: Tensor, method: str) -> Tensor:
    dtype = torch.promote_types(gate.dtype, up.dtype)
    return gated_act(gate.to(dtype), up.to(dtype), method)


class ChildNorm(NormCall):
    """A norm that its parent computes, from the parameters with these `names`."""

    def __init__(self, form: NormForm, original: Region, names: tuple[Any, Any]) -> None:
        super().__init__(form, original)
        self.names = names

    def get_parameters(self, module: Any) -> tuple[Any, Any]:
        (weight_name, bias_name), parameters = self.names, module._parameters
        return weight_name and parameters[weight_name], bias_name and parameters[bias_name]


def create_add_norm(norm: ChildNorm, dropout_p: float, original: Region) -> Region:
    """Return a function that computes `dropout(x) + residual` and returns `(norm, sum)`."""
    label, offset = f"add_{norm.form.label}", norm.form.weight_offset

    def fused_add_norm(owner: Any, x: Any, residual: Any, module: Any, *children: Any) -> Any:
        if _are_fusable(x, residual):
            weight, bias = norm.get_parameters(module)
            is_swapped = x.itemsize > residual.itemsize and not dropout_p
            addend, base = (residual, x) if is_swapped else (x, residual)
            is_wider = base.dtype == torch.float32 and addend.itemsize == 2
            has_valid_dtypes = base.dtype == addend.dtype or is_wider
            attributes = has_valid_dtypes and norm.get_attributes(module, weight, bias, base)
            if attributes:
                p = dropout_p
                # The other pass may run unfused, and must draw the same mask.
                if p and not is_dynamo_compiling() and may_be_checkpointed():
                    addend, p = functional.dropout(addend, p), 0.0
                record_inlined_call(module, label)
                tensors = (addend, weight, bias, base, None, None, None)
                out, pre_norm_sum = call_add_norm(tensors, attributes, offset, p)
                is_copied = COPIES_INPUT in module.__dict__ and out.requires_grad
                return out, pre_norm_sum.clone() if is_copied else pre_norm_sum
        record_fallback(owner, label, _MISMATCHED_OPERANDS)
        return original(x, residual, module, *children)

    return fused_add_norm
