"""Gives a module another class in place, so that its parameters, hooks and children stay."""

import inspect
import types
from typing import Any

from torch import nn

from .bytecode import get_referenced_values


def get_original_class(cls: Any) -> Any:
    return cls.__bases__[0] if "triton_ops_label" in vars(cls) else cls


def get_class_forward(module: nn.Module) -> Any:
    """Return the `forward` that the class of `module` runs, or whose fused form it runs."""
    forward = type(module).forward
    is_fused = forward is getattr(type(module), "triton_ops_forward", None)
    return get_original_class(type(module)).forward if is_fused else forward


def _is_bound_forward(value: Any, module: nn.Module) -> bool:
    is_method = type(value) is types.MethodType
    return is_method and value == types.MethodType(type(module).forward, module)


def _find_saved_forwards(module: nn.Module) -> list[str]:
    """Return the attributes in which a wrapper of `forward`, such as accelerate's, has kept it."""
    return [name for name, value in vars(module).items() if _is_bound_forward(value, module)]


def change_class(module: nn.Module, cls: Any) -> None:
    names = _find_saved_forwards(module)
    module.__class__ = cls
    vars(module).update(dict.fromkeys(names, types.MethodType(cls.forward, module)))


def has_foreign_forward(module: nn.Module) -> bool:
    """Return whether `module.forward` was replaced, not just wrapped, by other code."""
    if (original := get_original_class(type(module))) is not type(module):
        if get_class_forward(module) is not original.forward:
            return True
        wrapper = getattr(module.forward, "__func__", module.forward)
        references = get_referenced_values(wrapper) if inspect.isfunction(wrapper) else ()
        if any(_is_bound_forward(value, module) for value in references):
            return False
    return "forward" in vars(module) and not _find_saved_forwards(module)


def has_generated_class(module: nn.Module) -> bool:
    """Return whether PyTorch relies on a class that it generated for `module`."""
    generators = ("torch.distributed", "torch.nn.utils.parametrize")
    return any(cls.__module__.startswith(generators) for cls in type(module).__mro__)
