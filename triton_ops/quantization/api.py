"""`quantize_model`, `fake_quantize_model` and `load_quantized`."""

import functools
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from ..checks import check_number
from ..nn.float_layers import derives_from_linear
from ..nn.schemes import LinearScheme, find_scheme
from ..patching.api import patch_quietly
from .conversion import fake_quantize_layer, quantize_layer, quantize_stored_layers
from .report import report_float_weights
from .selection import find_head_modules, find_skip_reasons, get_linear_layers
from .smoothing import smooth_model
from .training_record import get_trained_schemes, read_recorded_schemes


class _DefaultScheme(str):
    """Marks the default `scheme`, to distinguish it from an explicit "w8a8"."""


DEFAULT_SCHEME = _DefaultScheme("w8a8")


def quantize_model[Model: nn.Module](
    model: Model,
    scheme: str = DEFAULT_SCHEME,
    *,
    calibration: Iterable[Tensor | Mapping[str, Any]] | None = None,
    skip: Sequence[str] = (),
    group_size: int | None = None,
    alpha: float = 0.5,
) -> Model:
    """Quantize a model's linear layers and `patch` it, in place.

    Each layer becomes an `nn.QuantizedLinear` and keeps its hooks. A warning names each layer that
    must stay in float, and the reason. The `save_pretrained` of a transformers model then writes a
    compressed-tensors checkpoint. A model from `fake_quantize_model` gets the scheme and the layers
    that it was trained with.

    Args:
        model: an `nn.Module` that contains `nn.Linear` or Hugging Face `Conv1D` layers.
        scheme: "w8a8", "fp8", "w8a16", "w4a16" or "w4a16_asym", as in
            `nn.QuantizedLinear.from_linear`.
        calibration: sample inputs of the model, each a tensor or a dict of keyword arguments.
            With "w8a8" and "fp8", SmoothQuant is folded into the norm or the layer before each
            linear layer. With the other schemes, the weights are rounded with GPTQ.
        skip: patterns for the layers to keep in float, such as "down_proj" or "layers.0". `*` is a
            wildcard. The output head is always skipped.
        group_size: the number of input features per weight scale. The default is 128 for 4 bits
            and all of them for "w8a16". The other schemes do not accept it.
        alpha: SmoothQuant's migration strength, from 0 to 1. GPTQ does not use it.

    Returns:
        `model`.

    Example:
        >>> model = quantize_model(nn.Sequential(nn.Linear(128, 4)), "w4a16")
        >>> list(model(torch.ones(2, 128)).shape), list(model[0].weight_packed.shape)
        ([2, 4], [4, 16])
    """
    _check_model(model)
    if not 0 <= check_number("alpha", alpha) <= 1:
        raise ValueError(f"alpha must be from 0 to 1, got {alpha}")
    if isinstance(calibration, (Tensor, Mapping, str)):
        actual = type(calibration).__name__
        raise TypeError(f"calibration must be a list or iterator of model inputs, got {actual}")
    if trained := get_trained_schemes(model):
        if conflict := _find_conflict(trained, scheme, group_size):
            raise ValueError(f"the model was trained for {conflict}; omit scheme and group_size")
        if calibration is not None or skip:
            raise ValueError("calibration and skip would change what the model was trained with")
    schemes = trained or choose_schemes(model, scheme, group_size)
    layers = select_layers(model, schemes, skip)
    if calibration is not None and not any(s.quantizes_input for s in layers.values()):
        from .sequential import quantize_sequentially  # only this needs greenlet

        quantize_sequentially(model, layers, calibration)
    else:
        if calibration is not None:
            smooth_model(model, layers, calibration, alpha)
        for layer, layer_scheme in layers.items():
            quantize_layer(layer, layer_scheme)
    return finish_quantization(model, schemes)


def fake_quantize_model[Model: nn.Module](
    model: Model,
    scheme: str = DEFAULT_SCHEME,
    *,
    skip: Sequence[str] = (),
    group_size: int | None = None,
) -> Model:
    """Prepare a model for quantization-aware training and `patch` it, in place.

    Its linear layers round as those of `quantize_model` do, but keep their float parameters, and
    gradients use the straight-through estimator. The `save_pretrained` of a transformers model
    records the scheme and the layers. After reloading, they are the defaults of this function and
    of `quantize_model`.

    Args:
        model: an `nn.Module` that contains `nn.Linear` or Hugging Face `Conv1D` layers.
        scheme: "w8a8", "fp8", "w8a16", "w4a16" or "w4a16_asym".
        skip: patterns for the layers to exclude, as in `quantize_model`.
        group_size: the number of input features per weight scale, as in `quantize_model`.

    Returns:
        `model`.

    Example:
        >>> model = fake_quantize_model(nn.Sequential(nn.Linear(128, 4)), "w4a16")
        >>> model(torch.ones(2, 128)).sum().backward()
        >>> list(model[0].weight.grad.shape), list(quantize_model(model)[0].weight_packed.shape)
        ([4, 128], [4, 16])
    """
    _check_model(model)
    if get_trained_schemes(model):
        raise ValueError("fake_quantize_model has been applied to this model already")
    layers = select_layers(model, choose_schemes(model, scheme, group_size), skip)
    for layer, layer_scheme in layers.items():
        fake_quantize_layer(layer, layer_scheme)
    return patch_quietly(model)


def load_quantized(name_or_folder: str | os.PathLike[str], **from_pretrained_arguments: Any) -> Any:
    """Load and `patch` a transformers model from a compressed-tensors checkpoint.

    No float copy of a quantized weight is allocated. This needs the `models` extra.

    Args:
        name_or_folder: a Hugging Face Hub model ID, or a local checkpoint directory.
        **from_pretrained_arguments: passed to `from_pretrained`, such as `dtype` or `device_map`.

    Returns:
        The model, with an `nn.QuantizedLinear` for each quantized layer. With
            `output_loading_info=True`, a tuple of the model and transformers' loading info.

    Raises:
        ValueError: if the checkpoint is not quantized, has an unsupported setting, or has tensors
            that contradict its config. The message names the setting or the tensor.

    Example:
        >>> quantize_model(model, "w4a16").save_pretrained("model-w4a16")  # doctest: +SKIP
        >>> model = load_quantized("model-w4a16", device_map="cuda")  # doctest: +SKIP
    """
    try:
        from .loading import load_model
    except ImportError as error:
        message = f'load_quantized needs `pip install "triton_ops[models]"`: {error}'
        raise ImportError(message) from error
    loaded = load_model(name_or_folder, from_pretrained_arguments)
    patch_quietly(loaded[0] if isinstance(loaded, tuple) else loaded)
    return loaded


def _check_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module) or derives_from_linear(model):
        raise TypeError(
            f"model must be an nn.Module that holds linear layers, got {type(model).__name__}; "
            "for one layer, use nn.QuantizedLinear.from_linear"
        )


def _find_conflict(
    trained: dict[str, LinearScheme], scheme: str, group_size: int | None
) -> LinearScheme | None:
    """Return a scheme in `trained` that contradicts the caller's `scheme` or `group_size`."""
    for candidate in trained.values():
        is_default = isinstance(scheme, _DefaultScheme)
        requested = find_scheme(candidate if is_default else scheme, group_size)
        if candidate != requested._replace(group_size=group_size or candidate.group_size):
            return candidate
    return None


def choose_schemes(
    model: nn.Module, scheme: str, group_size: int | None
) -> dict[str, LinearScheme]:
    """Return the scheme for each candidate layer: the one recorded in training, or the caller's."""
    if recorded := read_recorded_schemes(model):
        if not (conflict := _find_conflict(recorded, scheme, group_size)):
            return recorded
        message = f"the model was trained for {conflict}; omit scheme and group_size to use it"
        warnings.warn(message, stacklevel=3)
    return dict.fromkeys(get_linear_layers(model), find_scheme(scheme, group_size))


def select_layers(
    model: nn.Module, schemes: dict[str, LinearScheme], skip: Sequence[str]
) -> dict[nn.Module, LinearScheme]:
    reasons = find_skip_reasons(model, schemes, skip)
    report_float_weights(model, schemes, reasons)
    return {model.get_submodule(name): schemes[name] for name in schemes if not reasons[name]}


def finish_quantization[Model: nn.Module](model: Model, schemes: dict[str, LinearScheme]) -> Model:
    """Patch a model whose layers have been converted."""
    # A `state_dict` of an earlier version may have layers of the head quantized.
    heads = find_head_modules(model)
    if head := {name: schemes[name] for name in schemes if model.get_submodule(name) in heads}:
        model.register_load_state_dict_pre_hook(functools.partial(quantize_stored_layers, head))
    return patch_quietly(model)
