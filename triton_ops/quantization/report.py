"""Tells the user which weights stay in float, why, and what to do about it."""

import collections
import math
import warnings
from typing import Any

from torch import nn

from ..nn.float_layers import derives_from_linear, get_linear_weight
from ..nn.schemes import LinearScheme
from .selection import ADAPTER, HEAD, QUANTIZED, SKIPPED, get_linear_layers

_EXPECTED_REASONS = (None, SKIPPED, HEAD, ADAPTER, QUANTIZED)
_EXPERTS_REASON = "the experts of a mixture are not linear layers; use a tool like llm-compressor"
_MIN_SUGGESTED_GROUP_SIZE = 32  # smaller groups do not run in the fused kernel


def get_expert_modules(model: nn.Module) -> dict[str, nn.Module]:
    """Return the modules that hold the weights of a mixture's experts as stacked parameters."""
    return {
        name: module
        for name, module in model.named_modules()
        if ("experts" in name.split(".") or "Experts" in type(module).__name__)
        and not derives_from_linear(module)
        and any(parameter.ndim > 1 for parameter in module.parameters(recurse=False))
    }


def format_names(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _suggest_group_size(widths: list[int], group_size: int) -> str:
    divisor = math.gcd(group_size, *widths)
    if divisor >= _MIN_SUGGESTED_GROUP_SIZE:
        return f"pass group_size={divisor}"
    return "pass a group_size that divides in_features, or use 'w8a16' without one"


def _count_weights(layer: Any) -> int:
    if isinstance(layer, nn.Linear):
        return layer.in_features * layer.out_features
    return layer.weight.numel()


def report_float_weights(
    model: nn.Module, schemes: dict[str, LinearScheme], reasons: dict[str, str | None]
) -> None:
    """Warn once about weights that unexpectedly stay in float. Raise if no layer is selected."""
    layers, experts = get_linear_layers(model), get_expert_modules(model)
    if QUANTIZED in reasons.values() and set(reasons.values()) <= set(_EXPECTED_REASONS[1:]):
        raise ValueError(
            f"this {type(model).__name__} is already quantized; to change its scheme, load the "
            "float model again"
        )
    has_selection = None in reasons.values()
    names_by_reason = collections.defaultdict(list)
    for name, reason in reasons.items():
        if reason and not (has_selection and reason in _EXPECTED_REASONS):
            names_by_reason[reason].append(name)
    indivisible = [name for name, reason in reasons.items() if str(reason).startswith("groups of")]
    widths = {name: get_linear_weight(layers[name]).shape[1] for name in indivisible}
    lines = ""
    for reason, names in names_by_reason.items():
        lines += f"\n  {format_names(names)}: {reason}"
        if names[0] in widths:
            lines += f"; {_suggest_group_size([*widths.values()], schemes[names[0]].group_size)}"
    if experts:
        lines += f"\n  {format_names(list(experts))}: {_EXPERTS_REASON}"
    if not has_selection:
        raise ValueError(f"this {type(model).__name__} has no linear layer to quantize{lines}")
    if lines:
        expert_count = sum(p.numel() for m in experts.values() for p in m.parameters(False))
        float_layers = {layers[name] for names in names_by_reason.values() for name in names}
        body = {layer for name, layer in layers.items() if reasons.get(name) not in (HEAD, ADAPTER)}
        float_count = expert_count + sum(map(_count_weights, float_layers))
        total_count = expert_count + sum(map(_count_weights, body))
        summary = f"{float_count / total_count:.0%} of the weights of linear layers and experts"
        warnings.warn(f"{summary} stay in float:{lines}", stacklevel=4)
