"""The buffers of a quantized layer: their defaults, and the checks on what is loaded into them.

Loaders such as transformers' fill only the buffers that a new layer has, and do so without
`load_state_dict`. So every layer saves the same keys, and a buffer is checked as it is assigned.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ..internals import without_torch_function
from ..reference.activations import ALIASES
from ..runtime.specs import TensorSpec
from .dequantized_weight import READ_ONLY_MESSAGE, DequantizedWeight

QDATA_NAMES, SCALE_NAMES = ("weight", "weight_packed"), ("weight_scale", "weight_scales")
SMOOTHING_NAMES = ("input_smooth", "output_smooth")  # None while they are all ones
OPTIONAL_NAMES = (*SMOOTHING_NAMES, "act_code")  # a checkpoint may omit these
ACT_CODE_BYTES = 16


class Buffers(dict[str, Any]):
    """A layer's `_buffers`, which keeps the entry "weight" quantized.

    To move or offload a buffer, accelerate reads the attribute of that name and writes to this dict
    directly. It writes the `DequantizedWeight`, or the stored values cast to that tensor's dtype.
    """

    def __setitem__(self, name: str, value: Any) -> None:
        if name == "weight" and value is not None and (stored := self.get(name)) is not None:
            if isinstance(value, DequantizedWeight):
                value = value.qdata
            elif value.dtype != stored.dtype:
                upcast, value = value, value.to(stored.dtype)
                if not value.is_meta and not torch.equal(value.to(upcast.dtype), upcast):
                    raise RuntimeError(READ_ONLY_MESSAGE)
        super().__setitem__(name, value)


class _Unloaded(Tensor):
    """A buffer on the meta device.

    Where a checkpoint lacks it, transformers calls `empty_like` and leaves the memory as it is.
    """

    make_default: Callable[[], Tensor]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with without_torch_function():
            result = func(*args, **kwargs or {})
        if func is torch.empty_like and not result.is_meta:
            return args[0].make_default().to(result.device)
        return result

    def __deepcopy__(self, memo: Any) -> Tensor:
        return _mark_unloaded(self, self.make_default)


def _mark_unloaded(buffer: Tensor, make_default: Callable[[], Tensor]) -> Tensor:
    unloaded = buffer.detach().as_subclass(_Unloaded)
    unloaded.make_default = make_default
    return unloaded


def _reject_missing_scales() -> Tensor:
    raise RuntimeError("the checkpoint has no weight scales, which this quantized layer requires")


def changes_values(smooth: Tensor | None) -> bool:
    """Return whether the smoothing factors `smooth` are loaded and not all ones."""
    return smooth is not None and not smooth.is_meta and bool((smooth != 1).any())


def make_default_buffer(layer: Any, name: str) -> Tensor:
    """Return the value, on the CPU, of a buffer in `OPTIONAL_NAMES` that a checkpoint lacks."""
    if name == "act_code":
        text = ALIASES.get(layer.act_method, layer.act_method).ljust(ACT_CODE_BYTES)
        return torch.tensor(list(text.encode()), dtype=torch.uint8, device="cpu")
    width = layer.in_features if name == "input_smooth" else layer.result_features
    return torch.ones(width, dtype=torch.float32, device="cpu")


def make_buffers(
    layer: Any, specs: Mapping[str, TensorSpec], output_scales: Tensor | None, device: Any
) -> Buffers:
    """Return the buffers of a new `layer`. The first entry of `specs` is the quantized weight."""
    buffers = Buffers()
    for name, spec in specs.items():
        is_scale = name in (*SCALE_NAMES, "input_scale")
        buffers[name] = torch.full(spec.shape, is_scale, dtype=spec.dtype, device=device)
    device = next(iter(buffers.values())).device
    buffers |= {"bias": buffers.get("bias"), "output_scales": None}
    if output_scales is not None:
        buffers["output_scales"] = output_scales.detach().to(device, copy=True)
    buffers |= {name: make_default_buffer(layer, name).to(device) for name in OPTIONAL_NAMES}
    if device.type == "meta":
        for name in OPTIONAL_NAMES:
            buffers[name] = _mark_unloaded(buffers[name], make_default_buffer(layer, name).clone)
        for name in buffers.keys() & SCALE_NAMES:
            buffers[name] = _mark_unloaded(buffers[name], _reject_missing_scales)
    sort_buffers(buffers)
    return buffers


def sort_buffers(buffers: dict[str, Any]) -> None:
    """Move each None to the end: `torch.export` miscounts buffers that follow a None."""
    for name in [name for name, buffer in buffers.items() if buffer is None]:
        buffers[name] = buffers.pop(name)


def mark_scales_loaded(buffers: dict[str, Any]) -> None:
    """Make the meta scales in `buffers` ordinary tensors, which a loader may leave unfilled."""
    for name in buffers.keys() & SCALE_NAMES:
        buffers[name] = buffers[name].detach()


def check_buffer(layer: Any, name: str, value: Tensor, prefix: str = "") -> None:
    """Raise if `value` was saved for another scheme or activation than that of `layer`."""
    expected = (layer.scheme.qdata_name, layer.quantized_weight.dtype)
    if name in QDATA_NAMES and (name, value.dtype) != expected:
        raise RuntimeError(
            f"{prefix}{name} is {value.dtype}, and this layer has a {expected[0]} in "
            f"{expected[1]}; convert a float layer with from_linear"
        )
    is_act_code = name == "act_code" and not value.is_meta
    if is_act_code and not torch.equal(value.cpu(), make_default_buffer(layer, name)):
        act_method = bytes(value.byte().tolist()).decode().strip()
        raise RuntimeError(
            f"{prefix}weight was saved for act_method={act_method!r}, and this layer has "
            f"{layer.act_method!r}"
        )


def read_state_dict(layer: Any, state_dict: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """Return the checked buffers for `layer`, or none if `state_dict` lacks its weight."""
    optional = () if layer.has_compressed_tensors_format else OPTIONAL_NAMES
    required = [name for name in layer._buffers if name not in OPTIONAL_NAMES]
    names = (*required, *optional, *QDATA_NAMES, "weight_zero_point", "input_scale")
    saved = {name: state_dict[prefix + name] for name in names if prefix + name in state_dict}
    if not saved.keys() & QDATA_NAMES:
        return {}
    for name, tensor in saved.items():
        check_buffer(layer, name, tensor, prefix)
    defaults = {name: make_default_buffer(layer, name) for name in optional}
    device = saved[layer.scheme.qdata_name].device
    saved = {name: default.to(device) for name, default in defaults.items()} | saved
    for name in names:
        tensors = saved.get(name), defaults.get(name, layer._buffers.get(name))
        shapes = [None if tensor is None else list(tensor.shape) or [1] for tensor in tensors]
        if shapes[0] != shapes[1]:
            actual, expected = ("absent" if s is None else f"of shape {s}" for s in shapes)
            raise RuntimeError(f"{prefix}{name} is {actual} in the checkpoint, and {expected} here")
    return saved
