"""Makes transformers' `save_pretrained` describe the quantized layers of the model that it saves.

The caller may quantize a submodule, and save a model around it that this package has never seen.
So `PreTrainedModel.save_pretrained` itself is wrapped. It is unchanged for any other model.
"""

import contextlib
import copy
import functools
import inspect
import re
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from ..nn.quantized_linear import QuantizedLinear
from ..nn.quantized_state import check_buffer
from .checkpoint_names import converts_weights, get_checkpoint_keys, preserves_layers
from .report import format_names, get_expert_modules
from .selection import get_linear_layers, strip_wrappers
from .stored_config import LoadedConfig, add_passthrough_group, make_config
from .training_record import CONFIG_KEY, make_record, strip_name

# vLLM concatenates each of these groups into one layer, which has one scheme.
_CONCATENATED_NAMES = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
# transformers builds a module for each expert of this class if the checkpoint is quantized.
SPLIT_EXPERTS_CLASS = "Llama4TextExperts"


class SaveHook:
    """Wraps `save_pretrained`. Each converted layer holds one, so unpickling it does so too."""

    def __init__(self) -> None:
        if module := sys.modules.get("transformers.modeling_utils"):
            _wrap_save_pretrained(module.PreTrainedModel)

    def __reduce__(self) -> Any:
        return SaveHook, ()


@functools.cache
def _wrap_save_pretrained(cls: Any) -> None:
    original = cls.save_pretrained

    @functools.wraps(original)
    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
        layers, record = _get_quantized_layers(self), make_record(self)
        is_stale = isinstance(getattr(self.config, "quantization_config", None), LoadedConfig)
        saves_adapter = getattr(self, "_hf_peft_config_loaded", False)
        if saves_adapter or not (layers or record or is_stale):
            return original(self, *args, **kwargs)
        config = copy.copy(self.config)  # which other models may share
        overrides = {"config": config}
        if is_stale:
            del config.quantization_config
        vars(config).pop(CONFIG_KEY, None)
        if record:
            setattr(config, CONFIG_KEY, record)
        bound = inspect.signature(original).bind_partial(self, *args, **kwargs)
        if layers:
            _check_layers(self, layers)
            _check_state_dict(bound.arguments.get("state_dict") or {}, layers)
            tied_keys = getattr(self, "all_tied_weights_keys", ())
            if any(key.rpartition(".")[0] in layers for key in tied_keys):
                config.tie_word_embeddings = False  # the quantized head has its own weight
            if not preserves_layers(self, layers):
                overrides["_weight_conversions"] = []
        with _override_attributes(self, overrides):
            if layers:
                config.quantization_config = _describe_layers(self, layers)
            if layers and (experts := _get_experts_to_split(self)):
                state_dict = bound.arguments.get("state_dict") or self.state_dict()
                bound.arguments["state_dict"] = _split_experts(state_dict, experts)
            return original(*bound.args, **bound.kwargs)

    cls.save_pretrained = save_pretrained


@contextlib.contextmanager
def _override_attributes(model: Any, overrides: dict[str, Any]) -> Iterator[None]:
    attributes = vars(model)
    originals = {name: attributes[name] for name in overrides if name in attributes}
    try:
        attributes.update(overrides)
        yield
    finally:
        for name in overrides.keys() - originals.keys():
            attributes.pop(name, None)
        attributes.update(originals)


def _get_quantized_layers(model: Any) -> dict[str, Any]:
    """Return the layers of `model` that a loader must convert; its constructor builds the rest."""
    layers = {n: m for n, m in get_linear_layers(model).items() if isinstance(m, QuantizedLinear)}
    return {name: layer for name, layer in layers.items() if layer.has_compressed_tensors_format}


def _check_layers(model: Any, layers: dict[str, Any]) -> None:
    if getattr(model, "hf_quantizer", None) is not None:
        raise ValueError(
            f"this model also has layers of {type(model.hf_quantizer).__name__}, and one "
            "quantization_config cannot describe both; quantize the float model instead"
        )
    all_layers = get_linear_layers(model)
    quantized_names = [name for name, m in all_layers.items() if isinstance(m, QuantizedLinear)]
    unconverted = [name for name in quantized_names if name not in layers]
    if unconverted and type(model).__module__.startswith("transformers."):
        raise ValueError(
            f"a quantization_config cannot describe {format_names(unconverted)}, which "
            "quantize_model did not convert; save the state_dict instead"
        )
    schemes = {name: layer.scheme for name, layer in layers.items()}
    names, mixed = all_layers.keys(), []
    for name in names:
        for group in _CONCATENATED_NAMES:
            if name.endswith(f".{group[0]}"):
                siblings = [name.removesuffix(group[0]) + sibling for sibling in group]
                if set(siblings) <= names and len(set(map(schemes.get, siblings))) > 1:
                    mixed += siblings
    if mixed:
        warnings.warn(
            f"vLLM cannot load this checkpoint, because it concatenates {format_names(mixed)}, "
            "whose schemes differ. Skip all of q_proj, k_proj and v_proj or none, and likewise "
            "gate_proj and up_proj",
            stacklevel=3,
        )


def _check_state_dict(state_dict: dict[str, Tensor], layers: dict[str, Any]) -> None:
    """Raise if `state_dict` does not match `layers`, from which the config is derived."""
    for key, tensor in state_dict.items():
        name, _, suffix = key.rpartition(".")
        if name in layers:
            check_buffer(layers[name], suffix, tensor, f"in state_dict, {name}.")


def _describe_layers(model: Any, layers: dict[str, Any]) -> dict[str, Any]:
    """Return the `quantization_config`, with each layer under every name that a loader may use."""
    checkpoint_keys = get_checkpoint_keys(model)
    prefix = re.escape(f"{model.base_model_prefix}.")

    def get_aliases(name: str) -> list[str]:
        """Return the module names, with and without a head, and the stored names for vLLM."""
        keys = checkpoint_keys.get(f"{name}.weight") or checkpoint_keys.get(f"{name}.weight_packed")
        stored = [key.rpartition(".")[0] for key in keys or ()]
        aliases = [strip_wrappers(alias) for alias in (name, *stored)]
        if name.startswith(f"{model.base_model_prefix}.") or model.base_model is model:
            aliases.append(f"re:({prefix})?{re.escape(strip_name(model, name))}$")
        return list(dict.fromkeys(aliases))

    # vLLM builds routers and experts as linear layers, so the target "Linear" selects them.
    experts = get_expert_modules(model)
    float_names = [name for name in get_linear_layers(model) if name not in layers]
    for name, module in model.named_modules():
        is_router = re.search(r"Router|Gating|Gate(?![a-z])", type(module).__name__)
        if is_router and f"{name}.weight" in checkpoint_keys:
            float_names.append(name)
    ignore = [alias for name in float_names for alias in get_aliases(name)]
    for name in experts:
        keys = [key for key in checkpoint_keys if key.startswith(f"{name}.")]
        for stored in (name, *(k.rpartition(".")[0] for key in keys for k in checkpoint_keys[key])):
            stem = re.sub(r"\.\d+\.\w+$", "", stored)  # without the expert's index and projection
            ignore.append(rf"re:.*\.{re.escape('.'.join(stem.split('.')[-3:]))}(\.|$)")
    targets = {name: get_aliases(name) for name in layers}
    quantized_aliases = {alias for aliases in targets.values() for alias in aliases}
    ignore = [alias for alias in dict.fromkeys(ignore) if alias not in quantized_aliases]
    config = make_config(layers, targets, ignore)
    if not model.can_generate() and len(config["config_groups"]) == 1:
        # Otherwise transformers decompresses in a pre-hook of the model, which never runs if the
        # caller invokes `forward` directly, as sentence-transformers does.
        config["dequantize"] = True
        if any(layer.scheme.quantizes_input for layer in layers.values()):
            warnings.warn(
                "from_pretrained and sentence-transformers will load this checkpoint with float "
                "activations, so their outputs will differ from this model's. For the same "
                "outputs, use triton_ops.load_quantized. For a float32 model, quantize_model on "
                "the loaded one also works, with the same scheme and skip and no calibration",
                stacklevel=3,
            )
    if converts_weights(model):
        add_passthrough_group(config)
    return config


def _get_experts_to_split(model: Any) -> list[str]:
    experts = get_expert_modules(model)
    return [name for name in experts if type(experts[name]).__name__ == SPLIT_EXPERTS_CLASS]


def _split_experts(state_dict: dict[str, Tensor], names: list[str]) -> dict[str, Tensor]:
    """Return `state_dict` with the stacked weights of the modules `names` as linear layers."""
    state_dict = dict(state_dict)
    for name in names:
        gate, up = state_dict.pop(f"{name}.gate_up_proj").chunk(2, dim=-1)
        down = state_dict.pop(f"{name}.down_proj")
        for projection, weights in (("gate_proj", gate), ("up_proj", up), ("down_proj", down)):
            for index, weight in enumerate(weights):
                state_dict[f"{name}.{index}.{projection}.weight"] = weight.T.cpu().contiguous()
    return state_dict
