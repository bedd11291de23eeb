"""Finds the quantized layers of a checkpoint from the dtypes and shapes of its tensors."""

import collections
import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.modeling_utils import str_to_torch_dtype

from ..nn.float_layers import get_linear_weight
from ..nn.quantized_linear import QuantizedLinear
from ..nn.schemes import LinearScheme
from .checkpoint_names import map_stored_keys
from .selection import get_linear_layers

QUANTIZATION_SUFFIXES = (
    "weight_packed", "weight_scale", "weight_zero_point", "weight_g_idx", "weight_shape",
    "weight_global_scale", "input_scale", "input_zero_point", "input_global_scale",
)  # fmt: skip
# These conversions only select rows, so they apply to a weight and its scales alike.
_ROW_OPERATIONS = frozenset({"Chunk", "Concatenate", "Interleave", "Split"})


class StoredTensor(NamedTuple):
    key: str
    dtype: torch.dtype
    shape: tuple[int, ...] | None  # None if transformers splits or merges the tensor
    load: Callable[[], Tensor]


type StoredLayer = dict[str, StoredTensor]  # by the last component of the key


def _load_tensor(path: str, key: str) -> Tensor:
    with safe_open(path, "pt") as file:
        return file.get_tensor(key)


def read_headers(paths: Iterable[str]) -> dict[str, StoredTensor]:
    """Return the metadata of each tensor in the checkpoint files, without reading the data."""
    tensors = {}
    for path in map(str, paths):
        if not path.endswith(".safetensors"):
            for key, tensor in torch.load(path, "cpu", weights_only=True, mmap=True).items():
                tensors[key] = StoredTensor(key, tensor.dtype, tuple(tensor.shape), tensor.clone)
            continue
        with safe_open(path, "pt") as file:
            for key in file.keys():  # noqa: SIM118
                header, load = file.get_slice(key), functools.partial(_load_tensor, path, key)
                dtype = str_to_torch_dtype[header.get_dtype()]
                tensors[key] = StoredTensor(key, dtype, tuple(header.get_shape()), load)
    return tensors


def _is_float(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize > 1


def find_quantized_layers(
    model: Any, tensors: dict[str, StoredTensor], key_mapping: Any
) -> dict[str, StoredLayer]:
    """Return the stored tensors of each quantized layer. Raise for any other quantized module."""
    state_dict, modules = model.state_dict(), dict(model.named_modules(remove_duplicate=False))
    names = {n for n, m in get_linear_layers(model).items() if not isinstance(m, QuantizedLinear)}
    model_keys = {*state_dict, *(f"{n}.{s}" for n in modules for s in QUANTIZATION_SUFFIXES)}
    layers: dict[str, StoredLayer] = collections.defaultdict(dict)
    quantized_names = set()
    for stored_key, mapped in map_stored_keys(model, tensors, model_keys, key_mapping).items():
        tensor = tensors[stored_key]
        for key in mapped.keys:
            name, _, suffix = key.rpartition(".")
            layers[name][suffix] = tensor._replace(shape=None) if mapped.operations else tensor
            if key in state_dict:
                is_8_bit = tensor.dtype.itemsize == 1 and tensor.dtype != torch.bool
                is_quantized = is_8_bit and _is_float(state_dict[key].dtype)
            else:
                is_quantized = name in modules and stored_key.endswith(QUANTIZATION_SUFFIXES)
            if is_quantized and (name not in names or set(mapped.operations) - _ROW_OPERATIONS):
                raise ValueError(
                    f"the checkpoint quantizes {stored_key}, which does not load into a linear "
                    f"layer as it is stored; load_quantized does not support that for {name}, a "
                    f"{type(modules[name]).__name__}"
                )
            if is_quantized:
                quantized_names.add(name)
    return {name: layers[name] for name in modules if name in quantized_names}


def _is_redundant(suffix: str, tensor: StoredTensor, scheme: LinearScheme) -> bool:
    """Return whether `tensor`, which `scheme` does not have, leaves the output unchanged."""
    if suffix in ("weight_zero_point", "input_zero_point"):
        return not tensor.load().float().any()
    if suffix == "weight_g_idx":
        indices = tensor.load()
        in_order = torch.arange(len(indices), device="cpu") // (scheme.group_size or len(indices))
        return bool((indices == -1).all() or (indices == in_order).all())
    return suffix == "weight_shape"


def find_mismatch(name: str, linear: Any, stored: StoredLayer, scheme: LinearScheme) -> str | None:
    """Return how the tensors `stored` for the layer `name` contradict `scheme`."""
    n_out, n_in = get_linear_weight(linear).shape
    if reason := scheme.get_validation_error(n_in):
        return f"quantizes {name}, but {reason}"
    specs = scheme.make_specs(n_in, n_out, torch.float32)
    for suffix, spec in specs.items():
        if (tensor := stored.get(suffix)) is None:
            return f"lacks {name}.{suffix}"
        is_scale = spec.dtype == torch.float32
        if not (_is_float(tensor.dtype) if is_scale else tensor.dtype == spec.dtype):
            expected = "a float dtype" if is_scale else spec.dtype
            return f"has {tensor.key} in {tensor.dtype}, where its config requires {expected}"
        if tensor.shape is not None and tensor.shape != tuple(spec.shape):
            actual, expected_sizes = ([n for n in s if n != 1] for s in (tensor.shape, spec.shape))
            if not is_scale or actual != expected_sizes or len(actual) > 1:
                shape, required = list(tensor.shape), list(spec.shape)
                return f"has {tensor.key} of shape {shape}, where its config requires {required}"
    for suffix, tensor in stored.items():
        is_extra = suffix in QUANTIZATION_SUFFIXES and suffix not in specs
        if is_extra and not _is_redundant(suffix, tensor, scheme):
            return f"has {tensor.key}, which its config does not describe"
    return None
