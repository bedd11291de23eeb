"""The call history of each patched module. Copies of a module do not inherit it."""

import dataclasses
import weakref
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling


@dataclasses.dataclass(slots=True)
class ModuleState:
    specializations: dict[Any, Any] = dataclasses.field(default_factory=dict)  # by signature
    trace_count: int = 0
    last_call: Any = None  # its `Specialization`, or the label under which the parent ran it
    fallbacks: tuple[tuple[str, str], ...] = ()  # a label and a reason for each unfused region


STATES: dict[int, ModuleState] = {}  # by the module's `id`, which is faster than a weak reference


def create_state(module: nn.Module) -> ModuleState:
    weakref.finalize(module, STATES.pop, id(module), None).atexit = False
    return STATES.setdefault(id(module), ModuleState())


def reset_state(module: nn.Module) -> None:
    if id(module) in STATES:
        STATES[id(module)] = ModuleState()


def record_fallback(module: nn.Module, label: str, reason: str) -> None:
    """Record that in this call of `module`, a region with `label` ran PyTorch's operators."""
    if not is_dynamo_compiling() and (state := STATES.get(id(module))):
        state.fallbacks += ((label, reason),)


def record_inlined_call(module: nn.Module, label: str) -> None:
    """Record that the parent of `module` ran the kernel `label` instead of calling it."""
    if not is_dynamo_compiling():
        state = STATES.get(id(module)) or create_state(module)
        state.last_call, state.fallbacks = label, ()
