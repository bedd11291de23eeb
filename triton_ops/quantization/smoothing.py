"""SmoothQuant over a whole model, folded into the producer of each group of layers."""

import warnings
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

from ..nn.float_layers import derives_from_linear, get_linear_weight
from ..nn.schemes import LinearScheme
from ..nn.smoothing import compute_smoothing_factors
from .calibration import compute_outputs, isolate_forward, make_arguments
from .dataflow import DataflowRecorder
from .norm_scaling import compute_relative_error, divide_parameters


def smooth_model(
    model: nn.Module, layers: Mapping[Any, LinearScheme], batches: Iterable[Any], alpha: float
) -> None:
    """Move the range of outlying input features of `layers` into their weights, or warn.

    The model computes the same function afterwards. If its outputs for the first batch change, or
    anything raises, every parameter gets its exact value back.
    """
    # New values are inference tensors only if the old ones are, so that they can still be trained.
    with torch.inference_mode(any(p.is_inference() for p in model.parameters())), torch.no_grad():
        reason = _apply_smoothing(model, layers, batches, alpha)
    if reason:
        warnings.warn(f"calibration had no effect, because {reason}", stacklevel=3)


def _apply_smoothing(
    model: nn.Module, layers: Mapping[Any, LinearScheme], batches: Iterable[Any], alpha: float
) -> str | None:
    """Return None, or the reason why no parameter has changed."""
    recorder, first_batch = _record_batches(model, layers, batches)
    if not (groups := recorder.find_groups()):
        return "no norm or linear layer is known to have only quantized layers as its consumers"
    expected, is_changed = compute_outputs(model, first_batch), False
    with ExitStack() as rollback:
        for producer, consumers in groups.items():
            absmax = torch.stack([recorder.absmax[layer].cpu() for layer in consumers]).amax(0)
            weights = [get_linear_weight(layer) for layer in consumers]
            factors = _compute_factors(weights, absmax, alpha)
            offset = recorder.weight_offsets.get(producer, 0)
            is_changed |= _fold_factors(producer, consumers, factors, offset, rollback)
        if not is_changed:
            return "smoothing would not reduce the rounding error"
        if not _are_close(compute_outputs(model, first_batch), expected, model):
            return "smoothing changed the model's outputs, and was undone"
        rollback.pop_all()
    return None


def _record_batches(
    model: nn.Module, layers: Mapping[Any, LinearScheme], batches: Iterable[Any]
) -> tuple[DataflowRecorder, Any]:
    """Return the recorder, and a copy of the first batch."""
    recorder, first_batch = DataflowRecorder(model, layers), None
    with isolate_forward(model):
        for batch in tqdm(batches, "calibrating", disable=None):
            if first_batch is None:
                args, kwargs = make_arguments(model, batch)
                first_batch = args[0] if args else kwargs
            recorder.record(*make_arguments(model, batch))
    if not recorder.absmax:
        raise ValueError("calibration reached no linear layer; it needs at least one input")
    if not all(absmax.isfinite().all() for absmax in recorder.absmax.values()):
        raise ValueError("calibration gave a layer an input that is not finite")
    return recorder, first_batch


def _are_close(actual: list[Tensor], expected: list[Tensor], model: nn.Module) -> bool:
    """Return whether the outputs `actual` match `expected` within the rounding of `model`.

    The factors are powers of two, but a norm that adds 1 to its weight rounds the new weight.
    """
    dtypes = {parameter.dtype for parameter in model.parameters() if parameter.is_floating_point()}
    tolerance = max(2**-9, *(4 * torch.finfo(dtype).eps for dtype in dtypes if dtype.itemsize > 1))
    return [t.shape for t in actual] == [t.shape for t in expected] and all(
        compute_relative_error(a, e) <= tolerance for a, e in zip(actual, expected, strict=True)
    )


def _compute_factors(weights: list[Tensor], absmax: Tensor, alpha: float) -> Tensor:
    """Return the smoothing factors as powers of two, which scale a 16-bit model exactly."""
    weight_absmax = torch.stack([w.abs().amax(0).to(weights[0].device) for w in weights]).float()
    return compute_smoothing_factors(weight_absmax, absmax, alpha).log2().round().exp2()


def _fold_factors(
    producer: Any, consumers: list[Any], factors: Tensor, offset: int, rollback: ExitStack
) -> bool:
    """Divide the producer's output and multiply the consumers' weights, if the dtypes allow it."""
    if (factors == 1).all():
        return False
    multipliers = [(m.weight, _align_factors(m, factors[None])) for m in consumers]
    if derives_from_linear(producer):
        multipliers.append((producer.weight, _align_factors(producer, 1 / factors[:, None])))
        multipliers += [] if producer.bias is None else [(producer.bias, 1 / factors)]
    with ExitStack() as group_rollback:
        if not derives_from_linear(producer):
            multiplier = producer.weight.float() + offset
            for parameter, value in divide_parameters(producer, factors, offset).items():
                group_rollback.callback(setattr, parameter, "data", parameter.data)
                parameter.data = value
            actual = (producer.weight.float() + offset) * factors.to(multiplier.device)
            if not _is_accurate(actual, multiplier, producer.weight.dtype):
                return False
        if not all(_scale_parameter(*pair, group_rollback) for pair in multipliers):
            return False
        rollback.push(group_rollback.pop_all())
    return True


def _align_factors(layer: Any, factors: Tensor) -> Tensor:
    """Return `factors`, shaped for `[out_features, in_features]`, in the layout of `layer`."""
    return factors if isinstance(layer, nn.Linear) else factors.T


def _is_accurate(actual: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    return compute_relative_error(actual, expected) <= 2 * max(torch.finfo(dtype).eps, 2**-23)


def _scale_parameter(parameter: Tensor, factors: Tensor, rollback: ExitStack) -> bool:
    """Multiply `parameter` by powers of two, unless that overflows or underflows too much.

    The storage is replaced, since another tensor may share it. To undo that without a copy of the
    parameter, only the elements that underflow are kept.
    """
    factors = factors.to(parameter.device)
    scaled = (parameter * factors).to(parameter.dtype)
    restored = (scaled / factors).to(parameter.dtype)
    if not _is_accurate(restored, parameter, parameter.dtype):
        return False
    indices = (restored != parameter).nonzero(as_tuple=True)
    values, is_applied = parameter[indices], True

    def restore_parameter() -> None:
        if is_applied:
            parameter.data = (parameter / factors).to(parameter.dtype).index_put_(indices, values)

    original = parameter.data
    try:
        parameter.data = scaled
        rollback.callback(restore_parameter)
    except BaseException:
        parameter.data, is_applied = original, False
        raise
    return True
