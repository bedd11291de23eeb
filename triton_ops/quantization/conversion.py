"""Converts a linear layer in place, so that its hooks and all references to it stay valid."""

from typing import Any

from torch import nn

from ..nn.quantized_linear import QuantizedLinear
from ..nn.quantized_state import sort_buffers
from ..nn.schemes import LinearScheme
from ..nn.weight_rounding import PackedWeight
from ..patching.subclasses import change_class
from .fake_quantization import make_fake_quantized_class
from .saving import SaveHook
from .selection import find_class_reason, get_linear_layers

_MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))


def quantize_layer(layer: Any, scheme: LinearScheme, packed: PackedWeight | None = None) -> None:
    """Convert `layer`, to the weight `packed` if it is given and otherwise by plain rounding."""
    convert_layer(layer, QuantizedLinear._quantize_linear(layer, packed=packed, scheme=scheme))


def quantize_stored_layers(
    schemes: dict[str, LinearScheme], model: nn.Module, state_dict: Any, prefix: str, *args: Any
) -> None:
    """Quantize each layer that `state_dict` has scales for, as a `load_state_dict` pre-hook."""
    for name, layer in get_linear_layers(model).items():
        is_stored = name in schemes and f"{prefix}{name}.weight_scale" in state_dict
        if is_stored and not isinstance(layer, QuantizedLinear) and not find_class_reason(layer):
            quantize_layer(layer, schemes[name])


def fake_quantize_layer(layer: Any, scheme: LinearScheme) -> None:
    _replace_class_and_state(layer, make_fake_quantized_class(layer.__class__, scheme), {})


def convert_layer(layer: Any, quantized: QuantizedLinear) -> None:
    """Turn `layer` into a `QuantizedLinear` that has the tensors and options of `quantized`."""
    quantized._use_compressed_tensors_format()
    parameters = {k: v for k, v in layer._parameters.items() if k not in ("weight", "bias")}
    if layer.bias is not None and layer.bias.requires_grad and not layer.weight.requires_grad:
        parameters["bias"] = layer.bias  # it is being fine-tuned without the weight
        del quantized._buffers["bias"]
    quantized._buffers.update(layer._buffers)
    sort_buffers(quantized._buffers)
    state = {k: v for k, v in vars(quantized).items() if k not in _MODULE_ATTRIBUTES}
    state |= {"_buffers": quantized._buffers, "_parameters": parameters}
    state["was_conv1d"] = not isinstance(layer, nn.Linear)
    _replace_class_and_state(layer, QuantizedLinear, state)


def _replace_class_and_state(layer: Any, cls: Any, state: dict[str, Any]) -> None:
    """Set `cls` and `state` on `layer` atomically, even if a `KeyboardInterrupt` arrives."""
    old_class, old_state = type(layer), vars(layer)
    new_state = {**old_state, **state, "_save_hook": SaveHook()}
    try:
        layer.__dict__ = new_state
        change_class(layer, cls)
    except BaseException:
        layer.__class__, layer.__dict__ = old_class, old_state
        raise
