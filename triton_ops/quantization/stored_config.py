"""Converts between `LinearScheme` and the `quantization_config` of compressed-tensors."""

import collections
import types
from typing import Any

import torch

from ..nn.schemes import LinearScheme
from ..ops.linear.arguments import E4M3

METHOD = "compressed-tensors"
_METHOD_ALIASES = (METHOD, "compressed_tensors", "sparseml")
# Publishers mislabel these, so the stored tensors decide between them.
_SUPPORTED_FORMATS = (
    "dense", "float-quantized", "int-quantized", "mixed-precision", "naive-quantized",
    "pack-quantized",
)  # fmt: skip
# compressed-tensors skips a `Conv1D`, which would then get random weights. This unknown format
# makes it raise an error that shows the text.
CONV1D_FORMAT = "has Conv1D layers: open it with triton_ops.load_quantized"
PASSTHROUGH_TARGET = "re:(?!)experts"  # which matches no name


class LoadedConfig(dict[str, Any]):
    """The `quantization_config` of a model from `load_quantized`. Saving derives a new one."""


def _get_format(scheme: LinearScheme) -> str:
    if scheme.is_packed:
        return "pack-quantized"
    return "float-quantized" if scheme.dtype == E4M3 else "int-quantized"


def _make_group(scheme: LinearScheme) -> dict[str, Any]:
    value_type = {"type": "float" if scheme.dtype == E4M3 else "int", "num_bits": scheme.bits}
    weights: dict[str, Any] = {"strategy": "channel" if scheme.block_rows else "tensor"}
    if scheme.block_rows > 1:
        weights = {"strategy": "block", "block_structure": [scheme.block_rows, scheme.group_size]}
    elif scheme.group_size:
        weights = {"strategy": "group", "group_size": scheme.group_size}
    weights |= {"symmetric": not scheme.has_zero_points, "dynamic": False}
    inputs: dict[str, Any] = {"strategy": "tensor" if scheme.has_input_scale else "token"}
    if scheme.input_group:
        inputs = {"strategy": "group", "group_size": scheme.input_group}
    inputs |= {"symmetric": True, "dynamic": not scheme.has_input_scale}
    return {
        "format": _get_format(scheme),
        "weights": value_type | weights,
        "input_activations": value_type | inputs if scheme.quantizes_input else None,
    }


def make_config(
    layers: dict[str, Any], targets: dict[str, list[str]], ignore: list[str]
) -> dict[str, Any]:
    """Return the config for the quantized `layers`. `targets` has the entries that select each."""
    names = collections.defaultdict(list)
    for name, layer in layers.items():
        names[layer.scheme].append(name)
    has_conv1d = any(layer.was_conv1d for layer in layers.values())
    most_common, groups = max(names, key=lambda scheme: len(names[scheme])), {}
    for index, scheme in enumerate(names):
        group = groups[f"group_{index}"] = _make_group(scheme)
        group["targets"] = [target for name in names[scheme] for target in targets[name]]
        if scheme == most_common:
            group["targets"] = ["Linear", "Conv1D"] if has_conv1d else ["Linear"]
        if has_conv1d:
            group["format"] = CONV1D_FORMAT
    formats = set(map(_get_format, names))
    return {
        "quant_method": METHOD,
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": groups,
        "ignore": ignore,
    }


def add_passthrough_group(config: dict[str, Any]) -> None:
    """Add a group that selects no layer, so that transformers can load float experts.

    transformers decompresses each tensor that it merges or splits, with the scheme of the first
    group whose target mentions "experts". Only for fp8 does it accept a tensor without scales.
    """
    group = _make_group(LinearScheme(E4M3)) | {"targets": [PASSTHROUGH_TARGET]}
    config["config_groups"]["float_experts"] = group


def _make_error(feature: str) -> ValueError:
    return ValueError(f"the checkpoint has {feature}, which load_quantized does not support")


def pop_stored_config(config: Any) -> dict[str, Any] | None:
    """Remove the `quantization_config` from each location that publishers use, and return it."""
    owners = config, *(getattr(config, name, None) for name in config.sub_configs)
    keys = "quantization_config", "compression_config"
    candidates = [vars(o).pop(key, None) for o in owners if o is not None for key in keys]
    stored: Any = next(filter(None, candidates), None)
    stored = stored.to_dict() if hasattr(stored, "to_dict") else stored
    return stored and {**stored, **(stored.get("quantization_config") or {})}


def check_config(config: dict[str, Any]) -> None:
    """Raise if `config` has an unsupported setting that affects the model's output."""
    if (method := config.get("quant_method", METHOD)) not in _METHOD_ALIASES:
        raise _make_error(f"quant_method={method!r} in place of {METHOD!r}")
    for name in ("kv_cache_scheme", "transform_config", "moe_sparsity_config"):
        if config.get(name):
            raise _make_error(f"a {name}")
    if (sparse := (config.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise _make_error(f"a sparsity_config in the format {sparse!r}")
    if not config.get("config_groups"):
        raise ValueError("the checkpoint's quantization_config has no config_groups")
    for group in config["config_groups"].values():
        weights = (group.get("weights") or {}) if isinstance(group, dict) else {}
        if weights.get("actorder") in (True, "group", "dynamic"):
            raise _make_error(f"reordered groups (actorder={weights['actorder']!r})")


def _unwrap_enums(arguments: Any) -> Any:
    """Return `arguments` with each enum replaced by its string value, as in the config file."""
    fields = arguments and {name: getattr(value, "value", value) for name, value in arguments}
    return fields and types.SimpleNamespace(**fields)


def parse_scheme(group: Any, default_format: str) -> LinearScheme:
    """Return the `LinearScheme` for `group`, a compressed-tensors `QuantizationScheme`."""
    weights, inputs = _unwrap_enums(group.weights), _unwrap_enums(group.input_activations)
    if weights is None or group.output_activations is not None:
        raise _make_error("quantized output_activations" if weights else "a group without weights")
    weight_type = f"{weights.num_bits}-bit {weights.type}"
    is_packable = inputs is None and weights.type == "int"
    if weight_type not in ("8-bit int", "8-bit float", "4-bit int") or weights.dynamic:
        raise _make_error(f"{weight_type} weights")
    if weights.strategy not in ("tensor", "channel", "group", "block"):
        raise _make_error(f"the weight strategy {weights.strategy!r}")
    if not weights.symmetric and not (is_packable and weights.strategy in ("channel", "group")):
        raise _make_error(f"unpacked asymmetric {weight_type} weights per {weights.strategy}")
    if weights.scale_dtype not in (None, torch.float16, torch.bfloat16, torch.float32):
        raise _make_error(f"scales in {weights.scale_dtype}")
    blocks = {"tensor": (0, 0), "channel": (1, 0), "group": (1, weights.group_size)}
    block_rows, group_size = blocks.get(weights.strategy) or weights.block_structure
    dtype = E4M3 if weights.type == "float" else torch.int8
    scheme = LinearScheme(dtype, weights.num_bits, group_size=group_size, block_rows=block_rows)
    scheme = scheme._replace(has_zero_points=not weights.symmetric)
    if inputs is not None:
        scheme = _add_input_scheme(scheme, inputs, weight_type)
    stored = getattr(group.format, "value", group.format) or default_format
    if stored not in _SUPPORTED_FORMATS:
        raise _make_error(f"the format {stored!r} for {weight_type} weights")
    return scheme


def _add_input_scheme(scheme: LinearScheme, inputs: Any, weight_type: str) -> LinearScheme:
    value_type = f"{inputs.num_bits}-bit {inputs.type}"
    if value_type != weight_type or inputs.num_bits != 8:
        raise _make_error(f"{value_type} input_activations with {weight_type} weights")
    # A dynamic scale per tensor runs as one per token, which is never less accurate.
    strategies = ("token", "group", "tensor") if inputs.dynamic else ("tensor",)
    if not inputs.symmetric or inputs.strategy not in strategies:
        timing = "dynamic" if inputs.dynamic else "static"
        symmetry = "symmetric" if inputs.symmetric else "asymmetric"
        raise _make_error(f"{timing} {symmetry} input_activations per {inputs.strategy}")
    group = inputs.group_size if inputs.strategy == "group" else 0
    is_static = not inputs.dynamic
    return scheme._replace(quantizes_input=True, input_group=group, has_input_scale=is_static)
