"""Maps between the keys of a transformers model's `state_dict` and those of its checkpoint.

transformers renames, splits and merges tensors as it loads them, and reverses that as it saves.
"""

import copy
from collections.abc import Container, Iterable
from typing import Any, NamedTuple


class MappedKey(NamedTuple):
    keys: list[str]  # several if the tensor is split
    operations: list[str]  # the class names of the conversions that change the tensor


def _map_key(key: str, conversions: list[Any], is_saving: bool) -> MappedKey:
    """Return the converted keys of `key`.

    Loading applies all renamings and then one converter; saving does so in reverse.
    """

    def rename_key(key: str) -> str:
        for conversion in conversions:
            if not hasattr(conversion, "operations"):
                key = conversion.rename_source_key(key)[0]
        return key

    keys, operations = [key if is_saving else rename_key(key)], []
    for converter in conversions:
        if hasattr(converter, "operations"):
            first_key, pattern = converter.rename_source_key(keys[0])
            if pattern is not None:
                targets = converter.target_patterns
                keys = [first_key.replace(targets[0], target) for target in targets]
                operations = [type(operation).__name__ for operation in converter.operations]
                break
    return MappedKey([rename_key(key) for key in keys] if is_saving else keys, operations)


def _map_saved_keys(model: Any) -> dict[str, MappedKey]:
    from transformers.conversion_mapping import get_model_conversion_mapping

    conversions = getattr(model, "_weight_conversions", None)
    if conversions is None:
        defaults = get_model_conversion_mapping(model, add_legacy=False)
        conversions = [c for c in defaults if type(c).__name__ != "PrefixChange"]
    conversions = [conversion.reverse_transform() for conversion in reversed(conversions)]
    # `state_dict()` may be a collective operation, and only one rank may be saving.
    tensors = dict(model.named_parameters(remove_duplicate=False))
    tensors.update(model.named_buffers(remove_duplicate=False))
    return {key: _map_key(key, conversions, is_saving=True) for key in tensors}


def get_checkpoint_keys(model: Any) -> dict[str, list[str]]:
    """Return the keys that `save_pretrained` stores each entry of the `state_dict` under."""
    mapped_keys = _map_saved_keys(model).items()
    return {key: [name.replace("*", "0") for name in mapped.keys] for key, mapped in mapped_keys}


def converts_weights(model: Any) -> bool:
    """Return whether saving `model` splits, merges or permutes a layer's weight."""
    mapped_keys = _map_saved_keys(model).values()
    return any(operations and keys[0].endswith(".weight") for keys, operations in mapped_keys)


def preserves_layers(model: Any, layer_names: Container[str]) -> bool:
    """Return whether saving keeps each named layer's tensors unchanged, under one prefix."""
    prefixes: dict[str, str] = {}
    for key, mapped in _map_saved_keys(model).items():
        name, _, suffix = key.rpartition(".")
        prefix, _, stored_suffix = mapped.keys[0].rpartition(".")
        expected = prefixes.setdefault(name, prefix), suffix
        if name in layer_names and (mapped.operations or (prefix, stored_suffix) != expected):
            return False
    return True


def map_stored_keys(
    model: Any, stored_keys: Iterable[str], model_keys: Container[str], key_mapping: Any
) -> dict[str, MappedKey]:
    """Return the entries of `model_keys` that `from_pretrained` loads each stored tensor into."""
    from transformers.conversion_mapping import get_model_conversion_mapping

    conversions = copy.deepcopy(get_model_conversion_mapping(model, key_mapping))
    prefix = f"{model.base_model_prefix}."

    def adjust_prefix(key: str) -> str:
        stripped = key.removeprefix(prefix)
        if stripped != key and stripped in model_keys:
            return stripped
        return prefix + key if prefix + key in model_keys else key

    mapped_keys = {}
    for key in stored_keys:
        keys, operations = _map_key(key, conversions, is_saving=False)
        if adjust_prefix(keys[0]) not in model_keys and key in model_keys:
            keys, operations = [key], []
        mapped_keys[key] = MappedKey([adjust_prefix(key) for key in keys], operations)
    return mapped_keys
