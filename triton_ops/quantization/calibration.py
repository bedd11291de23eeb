"""Runs a model on calibration inputs without changing its mode or its buffers."""

import contextlib
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..backends import backend
from ..internals import get_tensor_leaves
from ..nn.quantized_linear import QuantizedLinear


@contextlib.contextmanager
def _restore_buffers(module: nn.Module) -> Iterator[None]:
    """Undo changes to the buffers of `module`, and to the attributes that may describe them."""
    attributes, buffers, values = dict(vars(module)), dict(module._buffers), {}
    del attributes["_parameters"], attributes["_buffers"]  # which quantizing the module replaces
    for name, buffer in module.named_buffers(recurse=False):
        if not (buffer.is_meta or nn.parameter.is_lazy(buffer) or buffer.layout != torch.strided):
            values[name] = buffer.clone()
    try:
        yield
    finally:
        is_changed = False
        for name, value in values.items():
            original: Any = buffers[name]
            is_changed |= getattr(module, name, None) is not original
            if not torch.equal(original, value):
                original.data, is_changed = value, True
        if is_changed:
            module._buffers.update(buffers)
            vars(module).update(attributes)


@contextlib.contextmanager
def isolate_forward(model: nn.Module) -> Iterator[None]:
    """Run `model` in eval mode and in eager PyTorch, and then restore its modes and buffers."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        stack.enter_context(backend("torch"))  # a recorder would not see a kernel launch
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        for module in model.modules():
            # `eval()` is not used, because some modules merge weights in their `train` method.
            stack.callback(setattr, module, "training", module.training)
            module.training = False
            if module._buffers and not isinstance(module, QuantizedLinear):
                stack.enter_context(_restore_buffers(module))
        yield


def make_arguments(model: nn.Module, batch: Any) -> tuple[list[Any], dict[str, Any]]:
    """Return copies of the inputs in `batch`, on the device of `model`."""
    devices = (parameter.device for parameter in model.parameters() if not parameter.is_meta)
    device = next(devices, None)

    def copy_value(value: Any) -> Any:
        return value.to(device, copy=True) if isinstance(value, Tensor) else value

    if isinstance(batch, Mapping):
        return [], {name: copy_value(value) for name, value in batch.items()}
    if not isinstance(batch, Tensor):
        raise TypeError(
            "calibration must hold the model's inputs, as tensors or dicts of keyword arguments, "
            f"got {type(batch).__name__}"
        )
    return [copy_value(batch)], {}


def compute_outputs(model: nn.Module, batch: Any) -> list[Tensor]:
    """Return the output tensors for `batch`. Each call draws the same random numbers."""
    args, kwargs = make_arguments(model, batch)
    gpus = {parameter.device for parameter in model.parameters() if parameter.is_cuda}
    with isolate_forward(model), torch.random.fork_rng(gpus, device_type="cuda"):
        output = model(*args, **kwargs)
    tensors = get_tensor_leaves(output) or get_tensor_leaves(getattr(output, "__dict__", ()))
    return [tensor.clone() for tensor in tensors]
