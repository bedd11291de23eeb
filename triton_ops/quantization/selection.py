"""Selects the linear layers that can be quantized, and gives a reason for each other layer."""

import collections
import dis
import fnmatch
import functools
import inspect
import itertools
import types
from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn

from ..internals import get_forward_hooks
from ..nn.float_layers import (
    derives_from_linear,
    get_linear_weight,
    has_custom_forward,
    is_offloaded,
)
from ..nn.quantized_linear import QuantizedLinear
from ..nn.schemes import LinearScheme
from ..ops.linear.arguments import MAX_IN_FEATURES
from ..patching.bytecode import walk_code
from .fake_quantization import get_float_class

HEAD_NAMES = ("lm_head", "head", "classifier", "score")
SKIPPED, HEAD, ADAPTER = "it is in skip", "it is the output head", "it is part of an adapter"
QUANTIZED = "it is already quantized"
_SHARDED = "its weight is sharded; load the full state_dict into an unsharded model first"
_WRAPPED_MODULE_NAMES = (
    "base_layer", "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_orig_mod",
)  # fmt: skip
# A subclass may define these and lose nothing when its instance becomes a `QuantizedLinear`.
_REPLACEABLE_METHODS = frozenset({"forward", "reset_parameters", "extra_repr"})


def is_transformers_model(module: nn.Module) -> bool:
    return hasattr(type(module), "base_model_prefix")


def get_linear_layers(model: nn.Module) -> dict[str, Any]:
    """Return the float and quantized linear layers, under each of their names."""
    named = model.named_modules(remove_duplicate=False)
    return {name: module for name, module in named if derives_from_linear(module)}


def count_owners(model: nn.Module) -> collections.Counter[int]:
    """Return the number of modules that hold each parameter, by its `id`."""
    parameters = (module.parameters(recurse=False) for module in model.modules())
    return collections.Counter(map(id, itertools.chain.from_iterable(parameters)))


def get_ancestors(model: nn.Module, name: str) -> list[tuple[nn.Module, str]]:
    """Return each ancestor of the module `name`, outermost first, with its child's name."""
    path = name.split(".")
    return [(model.get_submodule(".".join(path[:i])), path[i]) for i in range(len(path))]


def strip_wrappers(name: str) -> str:
    """Return the name that a layer has without adapters, sharding, checkpointing or compilation."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPED_MODULE_NAMES)


def _match_pattern(name: str, pattern: str) -> bool:
    """Return whether `pattern` matches consecutive components of the layer's `name`."""
    names = (name, strip_wrappers(name))
    return any(fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*") for name in names)


def _find_forward_code(cls: type) -> Iterator[types.CodeType]:
    """Yield the code of `forward`, and of each method that it may call."""
    pending, visited = ["forward"], set()
    while pending:
        visited.add(name := pending.pop())
        methods = [inspect.unwrap(vars(base).get(name)) for base in cls.__mro__]  # type: ignore[arg-type]
        for method in filter(inspect.isfunction, methods):
            for code in walk_code(method.__code__):
                pending += set(code.co_names) - visited - set(vars(nn.Module))
                yield code


@functools.cache
def _find_reads(cls: type, member: str) -> set[tuple[str | None, str | None]]:
    """Return `(owner, attribute)` for each `owner.member.attribute` that `forward` may evaluate.

    `owner` is "self", an attribute or else None, and `attribute` is None if none follows.
    """
    reads = set()
    for code in _find_forward_code(cls):
        instructions = [i for i in dis.get_instructions(code) if i.opname != "EXTENDED_ARG"]
        names = [i.argval if i.opname == "LOAD_ATTR" else None for i in instructions]
        for index, name in enumerate(names):
            if name == member:
                operand = instructions[index - 1].argval  # a tuple if it loads two variables
                is_self = (operand[-1:] if isinstance(operand, tuple) else (operand,)) == ("self",)
                reads.add(("self" if is_self else names[index - 1], names[index + 1]))
    return reads


def _is_first_parameter_read(layer: nn.Module, ancestors: list[tuple[Any, str]]) -> bool:
    """Return whether an ancestor's `next(parameters())` needs the parameters of `layer`."""
    owners = set()
    for module, child_name in ancestors:
        names = {owner for owner, _ in _find_reads(module.__class__, "parameters")}
        owners |= {module} if "self" in names else set()
        owners |= {module.get_submodule(child_name)} if child_name in names else set()
    for owner in owners:
        holders = [module for module in owner.modules() if list(module.parameters(recurse=False))]
        if holders[:1] == [layer] and all(map(derives_from_linear, holders)):
            return True
    return False


def _find_context_reason(layer: Any, ancestors: list[tuple[Any, str]]) -> str | None:
    """Return why the code around `layer` needs its float weight."""
    parent, name = ancestors[-1]
    is_adapted = hasattr(parent, "adapter_layer_names")
    classes = [module.__class__ for module, _ in ancestors[: -1 if is_adapted else None]]
    reads = {read for cls in classes for read in _find_reads(cls, "weight") if read[0] != "self"}
    if is_adapted and len(ancestors) > 1:
        name = ancestors[-2][1]
    # This would give the right result, but dequantize the weight on each call.
    if any(owner == name and attribute != "device" for owner, attribute in reads):
        return "a parent module reads its weight directly"
    if _is_first_parameter_read(layer, ancestors):
        return "a parent module calls parameters(), and a quantized layer has none"
    if is_adapted and hasattr(parent, "parameter_name"):
        return "its adapter parametrizes its weight; use target_modules, not target_parameters"
    hooks = [getattr(hook, "__code__", None) for hook in get_forward_hooks(layer)]
    if any("weight" in code.co_names for hook in hooks if hook for code in walk_code(hook)):
        return "a hook uses its weight"
    if isinstance(layer, nn.Linear):
        return None
    # A converted `Conv1D` has the transposed weight.
    is_standard_lora = hasattr(parent, "lora_A") and not getattr(parent, "lora_variant", None)
    if is_adapted and not is_standard_lora:
        return "its adapter depends on the weight layout of a Conv1D; add it after quantizing"
    if any(owner is None and attribute not in ("device", "dtype") for owner, attribute in reads):
        return "a parent module may depend on the weight layout of a Conv1D"
    return None


def find_class_reason(layer: Any) -> str | None:
    """Return what `layer` would lose by becoming a `QuantizedLinear`."""
    cls = get_float_class(layer)
    if has_custom_forward(layer, cls):
        return f"this {cls.__name__} has a custom forward"
    if isinstance(layer, nn.Linear):
        for base in set(cls.__mro__) - set(nn.Linear.__mro__):
            names = {name for name in vars(base) if not name.startswith("__")}
            if names := names - _REPLACEABLE_METHODS:
                return f"its class {base.__name__} defines {min(names)}"
    attribute_names = {*vars(layer), *layer._parameters, *layer._buffers, *layer._modules}
    if names := attribute_names & _get_reserved_names():
        return f"it has an attribute {min(names)}, which a QuantizedLinear has too"
    return None


@functools.cache
def _get_reserved_names() -> set[str]:
    layer = QuantizedLinear(8, 8, device="meta")
    names = {*dir(layer), "weight_packed", "weight_shape", "weight_zero_point", "input_scale"}
    return names - {*dir(nn.Linear(8, 8, device="meta")), "_is_hf_initialized"}


def _find_layer_reason(layer: Any, scheme: LinearScheme) -> str | None:
    if getattr(layer, "_is_fsdp_managed_module", False):
        return _SHARDED
    if not all(name in layer._parameters for name in ("weight", "bias")):
        return "its weight or bias is computed from other parameters"
    if reason := find_class_reason(layer):
        return reason
    if is_offloaded(layer):
        return "its weight is offloaded"
    if hasattr(layer.weight, "device_mesh"):
        return _SHARDED
    if type(layer.weight) is not nn.Parameter or not layer.weight.is_floating_point():
        return "its weight is not a floating-point nn.Parameter"
    n_out, n_in = get_linear_weight(layer).shape
    if not (n_out and 0 < n_in <= MAX_IN_FEATURES):
        return f"its shape is unsupported: in_features={n_in}, out_features={n_out}"
    return scheme.get_validation_error(n_in)


def find_head_modules(model: Any) -> set[nn.Module]:
    root = getattr(model, "_orig_mod", model)  # the module inside `torch.compile`'s wrapper
    root = root.get_base_model() if hasattr(type(root), "get_base_model") else root  # PEFT's
    heads = [child for name, child in root.named_children() if name in HEAD_NAMES]
    if is_transformers_model(root):
        # PEFT trains these in full for a classification task, and they may hold several layers.
        classifiers = [child for name, child in root.named_children() if "classifier" in name]
        heads += [module for child in classifiers for module in child.modules()]
    for module in model.modules():
        if get_head := getattr(module, "get_output_embeddings", None):
            heads.append(get_head())
    adapted = [m for head in heads if hasattr(head, "adapter_layer_names") for m in head.modules()]
    return {*heads, *adapted}


def _is_adapter_child(module: nn.Module, child_name: str) -> bool:
    """Return whether the child `child_name` of `module` belongs to a PEFT adapter.

    PEFT saves each copy in `modules_to_save` under the keys of the original module.
    """
    names = getattr(module, "adapter_layer_names", ())
    return child_name in names or "modules_to_save" in names


def find_skip_reasons(
    model: nn.Module, schemes: dict[str, LinearScheme], skip: Sequence[str]
) -> dict[str, str | None]:
    """Return why each linear layer in `schemes` cannot take its scheme, or None if it can."""
    layers, owner_counts = get_linear_layers(model), count_owners(model)
    skip = [skip] if isinstance(skip, str) else list(skip)
    for pattern in skip:
        if not any(_match_pattern(name, pattern) for name in layers):
            raise ValueError(f"skip has {pattern!r}, which matches none of the linear layers")
    heads = find_head_modules(model)
    reasons: dict[nn.Module, str | None] = {}
    for name, scheme in schemes.items():
        layer, ancestors = layers[name], get_ancestors(model, name)
        if isinstance(layer, QuantizedLinear):
            reason: str | None = QUANTIZED
        elif any(_match_pattern(name, pattern) for pattern in skip):
            reason = SKIPPED
        elif any(_is_adapter_child(module, child) for module, child in ancestors):
            reason = ADAPTER
        elif layer in heads:
            reason = HEAD
        elif any(owner_counts[id(parameter)] > 1 for parameter in layer.parameters()):
            reason = "its weight is tied to another module's"
        else:
            reason = _find_context_reason(layer, ancestors) or _find_layer_reason(layer, scheme)
        reasons[layer] = reasons.get(layer) or reason  # a layer may have several names
    return {name: reasons[layers[name]] for name in schemes}
