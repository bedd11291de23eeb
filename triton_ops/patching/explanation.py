"""Describes what one module runs, for `explain`."""

import collections
import re
from collections.abc import Iterable

from torch import nn

from .module_state import STATES
from .patched_classes import format_labels, is_patched, predict_specialization
from .specializations import Specialization
from .subclasses import has_foreign_forward

# The modules that a user would expect to be fused. `patch` itself reads no class name.
_REPORTED_CLASS_NAMES = re.compile(r"Norm|MLP|Mlp|Feed[Ff]orward|FFN|Intermediate|Experts")


def has_been_called(module: nn.Module) -> bool:
    return (state := STATES.get(id(module))) is not None and state.last_call is not None


def _describe_call(specialization: Specialization, fallbacks: Iterable[tuple[str, str]]) -> str:
    labels = collections.Counter(specialization.labels)
    labels.subtract(label for label, _ in fallbacks)
    reason = specialization.reason or " and ".join(dict.fromkeys(text for _, text in fallbacks))
    if not (fused_labels := format_labels(+labels)):
        return f"not fused, since {reason}"
    return f"fused as {fused_labels}" + (f", but only in part, since {reason}" if reason else "")


def describe_module(module: nn.Module, has_model_run: bool) -> str | None:
    """Return the words that follow a count in `explain`, or None if `module` is not listed."""
    if has_been_called(module) and not has_foreign_forward(module):
        state = STATES[id(module)]
        if isinstance(state.last_call, str):
            return f"fused as {state.last_call}"
        return _describe_call(state.last_call, state.fallbacks)
    if is_patched(module):
        if has_model_run:
            return "patched, but not called"
        return _describe_call(predict_specialization(module), ())
    is_reported = _REPORTED_CLASS_NAMES.search(type(module).__name__)
    if not is_reported and not _is_block_with_norm(module):
        return None
    specialization = predict_specialization(module)
    if specialization.labels:
        return f"that patch would fuse as {format_labels(specialization.labels)}"
    if any(map(is_patched, module.children())):
        return f"not fused except for its children, since {specialization.reason}"
    return f"not fused, since {specialization.reason}"


def _is_block_with_norm(module: nn.Module) -> bool:
    """Return whether `module` looks like a block, whose residuals could join its norms."""
    if isinstance(module, (nn.Sequential, nn.ModuleList, nn.ModuleDict)):
        return False
    names = [type(child).__name__ for child in module.children()]
    return len(names) > 1 and any("Norm" in name for name in names)
