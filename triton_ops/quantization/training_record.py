"""The entry of a transformers config that records the schemes of quantization-aware training."""

import collections
from typing import Any

from torch import nn

from ..nn.schemes import SCHEMES, LinearScheme, find_scheme
from .selection import get_linear_layers, is_transformers_model, strip_wrappers

CONFIG_KEY = "triton_ops_fake_quantization"


def strip_name(model: Any, name: str) -> str:
    """Return the name of a layer without the parts that depend on the head or on a wrapper."""
    return strip_wrappers(name).removeprefix(f"{model.base_model_prefix}.")


def get_trained_schemes(model: nn.Module) -> dict[str, LinearScheme]:
    """Return the scheme of each layer that is fake-quantized now."""
    layers = get_linear_layers(model).items()
    return {name: m.trained_scheme for name, m in layers if hasattr(m, "trained_scheme")}


def make_record(model: Any) -> list[dict[str, Any]]:
    names_by_scheme = collections.defaultdict(list)
    for name, scheme in get_trained_schemes(model).items():
        names_by_scheme[scheme].append(strip_name(model, name))
    scheme_names = {scheme._replace(group_size=0): name for name, scheme in SCHEMES.items()}
    record = []
    for scheme, names in names_by_scheme.items():
        name = scheme_names[scheme._replace(group_size=0)]
        record.append({"scheme": name, "group_size": scheme.group_size or None, "layers": names})
    return record


def read_recorded_schemes(module: Any, prefix: str = "") -> dict[str, LinearScheme]:
    """Return the scheme of each layer that was fake-quantized when its checkpoint was saved."""
    record = is_transformers_model(module) and getattr(module.config, CONFIG_KEY, None)
    schemes: dict[str, LinearScheme] = {}
    if not record:
        for child_name, child in module.named_children():
            schemes |= read_recorded_schemes(child, f"{prefix}{child_name}.")
        return schemes
    for group in record:
        schemes |= {n: find_scheme(group["scheme"], group["group_size"]) for n in group["layers"]}
    names = {name: strip_name(module, name) for name in get_linear_layers(module)}
    return {prefix + name: schemes[key] for name, key in names.items() if key in schemes}
