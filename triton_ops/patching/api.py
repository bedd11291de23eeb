"""`patch`, `unpatch`, `patched` and `explain`."""

import collections
import inspect
import warnings
from collections.abc import Iterable
from typing import Any

from torch import nn

from ..checks import check_choice
from .dataflow import mutates_call_argument
from .explanation import describe_module, has_been_called
from .fused import COPIES_INPUT
from .loss import DROPS_LOGITS, get_loss_label
from .module_state import reset_state
from .patched_classes import (
    create_instance,
    format_labels,
    get_label,
    get_patched_class,
    has_patched_class,
    is_patched,
    predict_specialization,
)
from .subclasses import change_class, get_original_class


def patch[Model: nn.Module](model: Model, *, return_logits: bool = True) -> Model:
    """Make a model's norms, activations, rotary embeddings and loss run the kernels, in place.

    Each recognized module becomes an instance of a subclass of its class, so its parameters, hooks,
    children and `state_dict` are unchanged. It runs its original `forward` on the PyTorch backend
    and inside a compiler or an exporter. `patched` lists the patched modules, and `explain` reports
    why the others were not fused. If nothing can be fused, this warns.

    Args:
        model: any `nn.Module`, on any device. Patching it again is safe.
        return_logits: if False, a call of a language model with `labels` fuses the output head into
            the loss, and returns `logits=None`. That saves the memory of the logits.

    Returns:
        `model`.

    Example:
        >>> model = patch(nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 4)))
        >>> patched(model), list(model(torch.ones(2, 4)).shape)
        ({'': 'fused_bias_act'}, [2, 4])
    """
    check_choice("return_logits", return_logits, (False, True))
    for module in _get_modules(model).values():
        vars(module).pop(DROPS_LOGITS, None)
        if not return_logits and get_loss_label(module):
            vars(module)[DROPS_LOGITS] = True
    if not patched(patch_quietly(model)):
        message = f"patch found nothing to fuse in this {type(model).__name__}; see explain(model)"
        warnings.warn(message, stacklevel=2)
    return model


def patch_quietly[Model: nn.Module](model: Model) -> Model:
    """Patch `model` as `patch` does, without the warning."""
    modules = _get_modules(model).values()
    copying_modules = _find_modules_with_mutated_inputs(modules)
    unpatched = collections.defaultdict[type, list[nn.Module]](list)
    patched_classes = set[type]()
    # Children come first, since a parent's guards name their classes.
    for module in reversed(modules):
        reset_state(module)
        label = format_labels(predict_specialization(module).labels)
        cls = get_original_class(type(module))
        if label and module in copying_modules and cls is not nn.LayerNorm:  # it saves its input
            vars(module)[COPIES_INPUT] = True
        if has_patched_class(module):
            if label:
                vars(module)["triton_ops_label"] = label
            patched_classes.add(cls)
        elif label:
            _change_to_patched_class(module, label)
            patched_classes.add(cls)
        else:
            unpatched[cls].append(module)
    # Instances that shared a class before patching must still share one.
    for cls in patched_classes & unpatched.keys():
        for module in unpatched[cls]:
            _change_to_patched_class(module, None)
    return model


def unpatch[Model: nn.Module](model: Model) -> Model:
    """Undo `patch`, in place.

    Args:
        model: any `nn.Module`. Its unpatched submodules and its quantized layers are unchanged.

    Returns:
        `model`.

    Example:
        >>> type(unpatch(patch(nn.LayerNorm(4)))) is nn.LayerNorm
        True
    """
    for module in _get_modules(model).values():
        reset_state(module)
        vars(module).pop(DROPS_LOGITS, None)
        if (original := get_original_class(type(module))) is not type(module):
            vars(module).pop("triton_ops_label", None)
            change_class(module, original)
            vars(module).pop(COPIES_INPUT, None)
        elif has_patched_class(module):  # another library subclassed it after `patch`
            vars(module)["triton_ops_label"] = None
    return model


def patched(model: nn.Module) -> dict[str, str]:
    """List the patched modules of a model.

    Args:
        model: any `nn.Module`.

    Returns:
        A dict from each patched module's name, as in `named_modules`, to the comma-separated names
            of the `triton_ops` functions that it calls.

    Example:
        >>> patched(patch(nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4))))
        {'1': 'layer_norm'}
    """
    labels = {name: get_label(module) for name, module in _get_modules(model).items()}
    return {name: label for name, label in labels.items() if label}


def explain(model: nn.Module) -> str:
    """Report which norms, MLPs and blocks of a model are fused, and why the others are not.

    Once the model has run, this describes each module's latest call. Before that, it predicts a
    call with contiguous tensors on a device that runs the kernels.

    Args:
        model: any `nn.Module`, patched or not.

    Returns:
        One line of text per module class, with the number of instances for each outcome.

    Example:
        >>> print(explain(patch(nn.Sequential(nn.LayerNorm(4), nn.GroupNorm(2, 4)))))
        LayerNorm: 1 fused as layer_norm
        GroupNorm: 1 not fused, since no kernel computes what it does
        No patched module has been called yet, so this is a prediction.
    """
    modules = _get_modules(model).values()
    has_model_run = any(map(has_been_called, modules))
    outcomes: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for module in modules:
        if outcome := describe_module(module, has_model_run):
            outcomes[type(module).__name__][outcome] += 1
    lines = []
    for name, counts in outcomes.items():
        lines.append(f"{name}: " + "; ".join(f"{count} {text}" for text, count in counts.items()))
    if not has_model_run and any(map(is_patched, modules)):
        lines.append("No patched module has been called yet, so this is a prediction.")
    return "\n".join(lines) or f"This {type(model).__name__} has no norm and no MLP."


def _get_modules(model: nn.Module) -> dict[str, nn.Module]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    return dict(model.named_modules())


def _find_modules_with_mutated_inputs(modules: Iterable[nn.Module]) -> set[nn.Module]:
    """Return each module that has a statement like `x += self.child(x)`, and its descendants."""
    descendants = set[nn.Module]()
    for module in modules:  # parents come first
        forward = inspect.unwrap(inspect.getattr_static(type(module), "forward"))
        is_mutating = inspect.isfunction(forward) and mutates_call_argument(forward.__code__)
        if is_mutating or module in descendants:
            descendants.update([module, *module.children()])
    return descendants


def _change_to_patched_class(module: nn.Module, label: str | None) -> None:
    cls: type = type(module)
    change_class(module, get_patched_class(cls))
    vars(module)["triton_ops_label"] = label


def _new(original: Any, label: str) -> Any:
    """The pickles of release 0.1.0 refer to this function."""
    return create_instance(original)
