"""Loads a compressed-tensors checkpoint through a quantizer that is registered with transformers.

Only `load_quantized` imports this module, since both libraries are optional.
"""

import copy
import fnmatch
import os
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from compressed_tensors.quantization import QuantizationConfig
from compressed_tensors.utils import match_targets
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..nn.float_layers import get_linear_weight
from ..nn.quantized_linear import QuantizedLinear
from ..nn.schemes import LinearScheme
from .conversion import convert_layer
from .report import format_names
from .saving import SPLIT_EXPERTS_CLASS
from .selection import find_class_reason
from .stored_config import (
    CONV1D_FORMAT,
    PASSTHROUGH_TARGET,
    LoadedConfig,
    check_config,
    parse_scheme,
    pop_stored_config,
)
from .stored_tensors import (
    QUANTIZATION_SUFFIXES,
    StoredLayer,
    find_mismatch,
    find_quantized_layers,
    read_headers,
)

# Never saved: transformers ignores an unknown quant_method, and would load int8 as floats.
LOADER_METHOD = "triton_ops"
HUB_ARGUMENTS = (
    "cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token",
    "trust_remote_code",
)  # fmt: skip
_QUANTIZED_ENDINGS = ("_scale", "_packed", "_zero_point", "_g_idx")


@register_quantization_config(LOADER_METHOD)
class _Config(QuantizationConfigMixin):
    def __init__(
        self, stored: dict[str, Any], key_mapping: Any = None, quant_method: str = LOADER_METHOD
    ) -> None:
        self.stored, self.key_mapping, self.quant_method = stored, key_mapping, quant_method


def parse_targets(stored: dict[str, Any]) -> dict[str, LinearScheme]:
    """Return the scheme of each target of the `quantization_config` `stored`."""
    check_config(stored)
    config = copy.deepcopy({k: stored[k] for k in ("config_groups", "format") if stored.get(k)})
    for group in config["config_groups"].values():
        if isinstance(group, dict) and group.get("format") == CONV1D_FORMAT:
            group["format"] = None
    parsed = QuantizationConfig.model_validate(config)
    groups = [g for g in parsed.config_groups.values() if g.targets != [PASSTHROUGH_TARGET]]
    return {target: parse_scheme(g, parsed.format) for g in groups for target in g.targets}


def _choose_scheme(
    name: str, linear: Any, stored: StoredLayer, targets: dict[str, LinearScheme]
) -> LinearScheme:
    """Return the scheme that the config gives a layer under its module name or its stored name."""
    stored_name = next(iter(stored.values())).key.rpartition(".")[0]
    aliases = (name, None), (stored_name, None), (name, linear)  # names take priority over classes
    matches = [t for alias, module in aliases for t in match_targets(alias, module, targets)]
    candidates = [targets[matches[0]]] if matches else list(dict.fromkeys(targets.values()))
    mismatches = [find_mismatch(name, linear, stored, scheme) for scheme in candidates]
    if all(mismatches):
        raise ValueError(f"the checkpoint {mismatches[0]}")
    if mismatches.count(None) > 1:
        raise ValueError(f"the checkpoint quantizes {name}, which matches none of its targets")
    return candidates[mismatches.index(None)]


def _get_layer_dtype(model: Any, name: str, linear: Any) -> torch.dtype:
    """Return the dtype of the layer `name`.

    A model may keep a layer in float32, and cast its input to the dtype of its weight.
    """
    plan = model._get_dtype_plan(linear.weight.dtype)
    dtypes = (plan[key] for key in plan if fnmatch.fnmatchcase(f".{name}.", f"*.{key}.*"))
    return next(dtypes, linear.weight.dtype)


def _make_empty_layer(
    linear: Any, stored: StoredLayer, scheme: LinearScheme, dtype: torch.dtype
) -> QuantizedLinear:
    """Return a layer on the meta device, whose scales and bias have their stored dtypes."""
    n_out, n_in = get_linear_weight(linear).shape
    layer = QuantizedLinear(n_in, n_out, linear.bias is not None, "meta", dtype, scheme=scheme)
    for suffix in stored.keys() & {"weight_scale", "input_scale", "bias"}:
        if (buffer := layer._buffers.get(suffix)) is not None:
            tensor = stored[suffix]
            shape = buffer.shape if tensor.shape is None or suffix == "bias" else tensor.shape
            layer._buffers[suffix] = torch.empty(shape, dtype=tensor.dtype, device="meta")
    return layer


def _split_experts(model: Any, stored_keys: Any) -> None:
    """Give each expert its own linear layers if the checkpoint does, as transformers would."""
    if any(".experts.0.gate_proj." in key for key in stored_keys):
        cls = MODULES_TO_PATCH_FOR_QUANTIZATION[SPLIT_EXPERTS_CLASS]["module_name"]
        for name, module in list(model.named_modules()):
            if type(module).__name__ == SPLIT_EXPERTS_CLASS:
                model.set_submodule(name, cls(model.config.get_text_config()))


def _untie_layers(model: Any, names: Any) -> None:
    """Untie the layers in `names`: a quantized head has its own weight, despite the config."""
    for key in [key for key in model.all_tied_weights_keys if key.rpartition(".")[0] in names]:
        del model.all_tied_weights_keys[key]
        for config in (model.config, model.config.get_text_config(decoder=True)):
            config.tie_word_embeddings = False


@register_quantizer(LOADER_METHOD)
class _Quantizer(HfQuantizer):
    requires_calibration, is_trainable, is_compileable = True, True, True

    def is_serializable(self) -> bool:
        return True

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: list[str], **kwargs: Any
    ) -> None:
        options, tensors = self.quantization_config, read_headers(checkpoint_files)
        _split_experts(model, tensors)
        self.layers = find_quantized_layers(model, tensors, options.key_mapping)
        if not self.layers:
            raise ValueError("the checkpoint has a quantization_config, but no quantized layer")
        targets = parse_targets(options.stored)
        for name, stored in self.layers.items():
            linear = model.get_submodule(name)
            if isinstance(linear, QuantizedLinear):  # already converted under another name
                continue
            if reason := find_class_reason(linear):
                raise ValueError(f"the checkpoint quantizes {name}, but {reason}")
            scheme = _choose_scheme(name, linear, stored, targets)
            dtype = _get_layer_dtype(model, name, linear)
            convert_layer(linear, _make_empty_layer(linear, stored, scheme, dtype))
        _untie_layers(model, self.layers)

    def get_new_dtype(self, converter: Any, param: Any, dtype: torch.dtype | None) -> Any:
        """Return None for a quantized layer, so `_keep_in_fp32_modules` does not cast it."""
        name = converter.target_patterns[0].rpartition(".")[0]
        return None if name in self.layers else super().get_new_dtype(converter, param, dtype)

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        for name, stored in self.layers.items():
            layer = model.get_submodule(name)
            if layer.scheme.is_packed and "weight_shape" not in stored:
                shape = (layer.out_features, layer.in_features)
                layer.weight_shape = layer.weight_shape.new_tensor(shape)
        model.config.quantization_config = LoadedConfig(self.quantization_config.stored)
        del model.hf_quantizer  # the model saves itself, and may be cast and copied as any other
        model.is_quantized = False


def _walk_subclasses(cls: Any) -> Iterator[type]:
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _walk_subclasses(subclass)


def _find_saved_class(config: Any) -> Any:
    """Return the class that saved `config`, or the auto class that builds it, if there is one."""
    name, auto_map = (config.architectures or [""])[0], getattr(config, "auto_map", None) or {}
    auto_names = [key for key, path in auto_map.items() if str(path).endswith(f".{name}")]
    cls = getattr(transformers, name, None)
    # A checkpoint's own code may define a class that transformers has too, with another config.
    if auto_names and not (cls and isinstance(config, cls.config_class)):
        return getattr(transformers, auto_names[0], None)
    if cls:
        return cls
    matches = {c for c in _walk_subclasses(transformers.PreTrainedModel) if c.__name__ == name}
    return matches.pop() if len(matches) == 1 else None


def load_model(name_or_path: Any, arguments: dict[str, Any]) -> Any:
    hub_arguments = {name: arguments[name] for name in HUB_ARGUMENTS if name in arguments}
    config = arguments.pop("config", None) or name_or_path
    if isinstance(config, (str, os.PathLike)):
        config = transformers.AutoConfig.from_pretrained(config, **hub_arguments)
    config = copy.deepcopy(config)
    if not (stored := pop_stored_config(config)):
        raise ValueError(f"{name_or_path} is not quantized; use from_pretrained and quantize_model")
    parse_targets(stored)  # which raises before the weights are downloaded
    options = {"stored": stored, "key_mapping": arguments.get("key_mapping")}
    config.quantization_config = {"quant_method": LOADER_METHOD, **options}
    saved_class = _find_saved_class(config)
    # transformers changes a config only when it has loaded that itself.
    for option in [o for o in arguments if o != "dtype" and o in config.to_dict()]:
        setattr(config, option, arguments.pop(option))
    returns_info = arguments.pop("output_loading_info", False)
    model_class = saved_class or transformers.AutoModelForCausalLM
    arguments |= {"config": config, "output_loading_info": True}
    model, loading_info = model_class.from_pretrained(name_or_path, **arguments)
    _check_loading_info(model, loading_info)
    keys = {*loading_info["missing_keys"], *loading_info["unexpected_keys"]}
    keys = {key for key in keys if not key.endswith(QUANTIZATION_SUFFIXES)}
    if keys and not saved_class:
        raise ValueError(
            f"the checkpoint has architectures={config.architectures}, and a "
            f"{type(model).__name__} differs from it in {format_names(sorted(keys))}; import the "
            "checkpoint's class, and no other of that name, before calling load_quantized"
        )
    return (model, loading_info) if returns_info else model


def _check_loading_info(model: Any, loading_info: dict[str, Any]) -> None:
    """Raise for missing or unexpected quantized tensors in `loading_info`. transformers only logs
    these keys, and would leave a layer uninitialized or unscaled.
    """
    layers = {name for name, m in model.named_modules() if isinstance(m, QuantizedLinear)}
    missing = sorted(k for k in loading_info["missing_keys"] if k.rpartition(".")[0] in layers)
    if missing := [key for key in missing if not key.endswith(".weight_shape")]:
        raise ValueError(f"the checkpoint lacks {format_names(missing)}")
    unexpected = [
        key
        for key in loading_info["unexpected_keys"]
        if key.endswith(_QUANTIZED_ENDINGS)
        and not (key.rpartition(".")[0] in layers and key.endswith(QUANTIZATION_SUFFIXES))
    ]
    if names := format_names(sorted(unexpected)):
        raise ValueError(f"the checkpoint has quantized tensors that match no layer: {names}")
