"""The layer norm and RMS norm functions."""

from collections.abc import Sequence
from typing import Any, NamedTuple, overload

import torch
from torch import Tensor

from ...epilogue.quant_spec import Quant, Quantized
from ...internals import get_autocast_devices, register_serializable
from .dispatchers import WITH_STATS, call_add_norm, call_norm

# The device types on which PyTorch's norms return float32 under autocast. They vary by version.
_LAYER_NORM_UPCAST_DEVICES = get_autocast_devices("layer_norm")
_RMS_NORM_UPCAST_DEVICES = get_autocast_devices("rms_norm")


class NormWithStats(NamedTuple):
    """The result of `layer_norm_with_stats`: the output and the statistics of each row."""

    out: Tensor
    mean: Tensor
    variance: Tensor


register_serializable(NormWithStats)


def _is_upcast(x: Any, device_types: frozenset[str]) -> bool:
    """Return whether autocast would run a norm of `x` in float32 on one of `device_types`."""
    if not isinstance(x, Tensor):
        return False
    device_type = "cuda" if x.is_cuda else "cpu" if x.is_cpu else x.device.type  # `type` is slow
    return (
        device_type in device_types
        and torch.is_autocast_enabled(device_type)
        and x.dtype != torch.float64
    )


def _make_hashable(normalized_shape: Any) -> Any:
    return tuple(normalized_shape) if isinstance(normalized_shape, list) else normalized_shape


def layer_norm_with_stats(
    x: Tensor,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    epsilon: float = 1e-5,
    begin_norm_axis: int = 1,
) -> NormWithStats:
    """Compute `(x - mean) / sqrt(variance + epsilon) * scale + bias` and return the statistics too.

    Args:
        x: a float tensor. The axes from `begin_norm_axis` on are normalized together, as N columns.
        scale: `[N]` or `x.shape[begin_norm_axis:]`, in the dtype of `x` or float32.
        bias: the same shapes and dtypes. If both are given, it must have the dtype of `scale`.
        epsilon: a nonnegative number that is added to the variance.
        begin_norm_axis: the first normalized axis, which may be negative.

    Returns:
        `NormWithStats(out, mean, variance)`. `out` has the shape and dtype of `x`. The statistics
        are float32 (float64 for float64), with the shape `x.shape[:begin_norm_axis]`. The variance
        is biased and excludes `epsilon`. Both are 0 when N is 0. Gradients flow through all three.

    Example:
        >>> stats = layer_norm_with_stats(torch.tensor([[40000.0, 40001.0, 40002.0, 40003.0]]))
        >>> stats.mean.tolist(), stats.variance.tolist()
        ([40001.5], [1.25])
    """
    return NormWithStats(*WITH_STATS.call((x, scale, bias), (epsilon, begin_norm_axis)))


# fmt: off
@overload
def layer_norm(
    input: Tensor, normalized_shape: Sequence[int] | int, weight: Tensor | None = None,
    bias: Tensor | None = None, eps: float = 1e-5, *, out_dtype: torch.dtype | None = None,
    weight_offset: float = 0.0, quant: None = None,
) -> Tensor: ...
@overload
def layer_norm(
    input: Tensor, normalized_shape: Sequence[int] | int, weight: Tensor | None = None,
    bias: Tensor | None = None, eps: float = 1e-5, *, out_dtype: torch.dtype | None = None,
    weight_offset: float = 0.0, quant: Quant,
) -> Quantized: ...
# fmt: on
def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int] | int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    out_dtype: torch.dtype | None = None,
    weight_offset: float = 0.0,
    quant: Quant | None = None,
) -> Tensor | Quantized:
    """Compute `(input - mean) / sqrt(variance + eps) * (weight + weight_offset) + bias`.

    It is a replacement for `torch.nn.functional.layer_norm`.

    Args:
        input: `[..., *normalized_shape]`, float.
        normalized_shape: the trailing sizes of `input` that are normalized together.
        weight: `normalized_shape`, in the dtype of `input` or of the result, or float32.
        bias: the same shape and dtypes as `weight`.
        eps: added to the variance.
        out_dtype: the result's float dtype. Under autocast, it saves the cast after the norm. The
            default is the dtype that PyTorch's function returns, under autocast too.
        weight_offset: a number that is added to `weight` in float32. Gemma uses 1.
        quant: if given, the result is a `Quantized`, computed from the unrounded values. A backward
            pass through it raises.

    Returns:
        A new contiguous tensor with the shape of `input`, or a `Quantized` with `quant`.

    Example:
        >>> x, bias = torch.tensor([[1.0, 5.0]]), torch.tensor([10.0, 10.0])
        >>> layer_norm(x, [2], bias=bias).round().tolist()
        [[9.0, 11.0]]
    """
    is_upcast = _is_upcast(input, _LAYER_NORM_UPCAST_DEVICES)
    if is_upcast and out_dtype is None:
        out_dtype = torch.float32
    attribute_values = (_make_hashable(normalized_shape), eps, True, out_dtype, is_upcast)
    return call_norm((input, weight, bias), attribute_values, weight_offset, quant)


# fmt: off
@overload
def rms_norm(
    input: Tensor, normalized_shape: Sequence[int] | int, weight: Tensor | None = None,
    eps: float | None = None, *, bias: Tensor | None = None, out_dtype: torch.dtype | None = None,
    weight_offset: float = 0.0, quant: None = None,
) -> Tensor: ...
@overload
def rms_norm(
    input: Tensor, normalized_shape: Sequence[int] | int, weight: Tensor | None = None,
    eps: float | None = None, *, bias: Tensor | None = None, out_dtype: torch.dtype | None = None,
    weight_offset: float = 0.0, quant: Quant,
) -> Quantized: ...
# fmt: on
def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int] | int,
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    weight_offset: float = 0.0,
    quant: Quant | None = None,
) -> Tensor | Quantized:
    """Compute `input / sqrt(mean(input**2) + eps) * (weight + weight_offset) + bias`.

    It is a replacement for `torch.nn.functional.rms_norm`.

    Args:
        input: `[..., *normalized_shape]`, float.
        normalized_shape: the trailing sizes of `input` that are normalized together.
        weight: `normalized_shape`, in any float dtype.
        eps: added to the mean square. The default is `finfo.eps` of float32, or of float64 for
            float64.
        bias: `normalized_shape`, in any float dtype.
        out_dtype: the result's float dtype. The default is the dtype that PyTorch's function
            returns, under autocast too.
        weight_offset: a number that is added to `weight` in float32. Gemma uses 1.
        quant: if given, the result is a `Quantized`, computed from the unrounded values. A backward
            pass through it raises.

    Returns:
        A new contiguous tensor with the shape of `input`, or a `Quantized` with `quant`.

    Example:
        >>> x, weight = torch.tensor([[3.0, -3.0]]), torch.tensor([1.0, 2.0])
        >>> rms_norm(x, [2], weight, weight_offset=1.0).round().tolist()
        [[2.0, -3.0]]
    """
    if out_dtype is None and _is_upcast(input, _RMS_NORM_UPCAST_DEVICES):
        out_dtype = torch.float32
    attribute_values = (_make_hashable(normalized_shape), eps, False, out_dtype, True)
    return call_norm((input, weight, bias), attribute_values, weight_offset, quant)


# fmt: off
@overload
def add_layer_norm(
    input: Tensor, residual: Tensor | None, normalized_shape: Sequence[int] | int,
    weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5, *,
    input_bias: Tensor | None = None, dequant_scales: Tensor | None = None,
    row_scales: Tensor | None = None, out_dtype: torch.dtype | None = None,
    weight_offset: float = 0.0, dropout_p: float = 0.0, quant: None = None,
) -> tuple[Tensor, Tensor]: ...
@overload
def add_layer_norm(
    input: Tensor, residual: Tensor | None, normalized_shape: Sequence[int] | int,
    weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5, *,
    input_bias: Tensor | None = None, dequant_scales: Tensor | None = None,
    row_scales: Tensor | None = None, out_dtype: torch.dtype | None = None,
    weight_offset: float = 0.0, dropout_p: float = 0.0, quant: Quant,
) -> tuple[Quantized, Tensor]: ...
# fmt: on
def add_layer_norm(
    input: Tensor,
    residual: Tensor | None,
    normalized_shape: Sequence[int] | int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    input_bias: Tensor | None = None,
    dequant_scales: Tensor | None = None,
    row_scales: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    weight_offset: float = 0.0,
    dropout_p: float = 0.0,
    quant: Quant | None = None,
) -> tuple[Tensor | Quantized, Tensor]:
    """Add a residual to `input`, and return the layer norm of the sum together with the sum.

        summed = dropout(input * row_scales * dequant_scales + input_bias) + residual
        out = (summed - mean) / sqrt(variance + eps) * (weight + weight_offset) + bias

    `weight`, `bias`, `input_bias` and the scales are optional. Each is float32, or has the float
    dtype of `input`, `summed` or `out`.

    Args:
        input: `[..., *normalized_shape]`, float, or the int32 result of an int8 matmul.
        residual: a tensor with the shape of `input`, or None, as in a first layer. It has the dtype
            of `input`, or float32 for a 16-bit `input`, or any float dtype for an int32 `input`.
        normalized_shape: the trailing sizes of `input` that are normalized together.
        weight: `normalized_shape`.
        bias: `normalized_shape`. It is added after normalization.
        eps: added to the variance.
        input_bias: `normalized_shape`.
        dequant_scales: `[C]`, `[1, C]`, `[C, 1]` or one element, for C normalized elements.
        row_scales: `[...]`, `[..., 1]` or one element.
        out_dtype: the dtype of `out`. The default is `input.dtype`, or `summed.dtype` for int32.
        weight_offset: a number that is added to `weight` in float32. Gemma uses 1.
        dropout_p: the probability of zeroing an element. The other elements are scaled by
            `1 / (1 - dropout_p)`. Dropout always applies, so pass 0 outside training.
        quant: if given, `out` is a `Quantized`, and a backward pass through either result raises.

    Returns:
        `(out, summed)`, both with the shape of `input`. `summed` has the dtype of `residual`.
        Without one, it has that of `input` (for int32, `out_dtype` or float32). `out` is computed
        from `summed` after rounding to that dtype. The backward pass reads `summed`, so do not
        modify it in place.

    Example:
        >>> out, summed = add_layer_norm(torch.tensor([1.0, 2.0]), torch.tensor([0.0, 3.0]), [2])
        >>> out.round().tolist(), summed.tolist()
        ([-1.0, 1.0], [1.0, 5.0])
    """
    return call_add_norm(
        (input, weight, bias, residual, input_bias, dequant_scales, row_scales),
        (_make_hashable(normalized_shape), eps, True, out_dtype, False),
        weight_offset,
        dropout_p,
        quant,
    )


# fmt: off
@overload
def add_rms_norm(
    input: Tensor, residual: Tensor | None, normalized_shape: Sequence[int] | int,
    weight: Tensor | None = None, eps: float | None = None, *, bias: Tensor | None = None,
    input_bias: Tensor | None = None, dequant_scales: Tensor | None = None,
    row_scales: Tensor | None = None, out_dtype: torch.dtype | None = None,
    weight_offset: float = 0.0, dropout_p: float = 0.0, quant: None = None,
) -> tuple[Tensor, Tensor]: ...
@overload
def add_rms_norm(
    input: Tensor, residual: Tensor | None, normalized_shape: Sequence[int] | int,
    weight: Tensor | None = None, eps: float | None = None, *, bias: Tensor | None = None,
    input_bias: Tensor | None = None, dequant_scales: Tensor | None = None,
    row_scales: Tensor | None = None, out_dtype: torch.dtype | None = None,
    weight_offset: float = 0.0, dropout_p: float = 0.0, quant: Quant,
) -> tuple[Quantized, Tensor]: ...
# fmt: on
def add_rms_norm(
    input: Tensor,
    residual: Tensor | None,
    normalized_shape: Sequence[int] | int,
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    bias: Tensor | None = None,
    input_bias: Tensor | None = None,
    dequant_scales: Tensor | None = None,
    row_scales: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    weight_offset: float = 0.0,
    dropout_p: float = 0.0,
    quant: Quant | None = None,
) -> tuple[Tensor | Quantized, Tensor]:
    """Add a residual to `input`, and return the RMS norm of the sum together with the sum.

        summed = dropout(input * row_scales * dequant_scales + input_bias) + residual
        out = summed / sqrt(mean(summed**2) + eps) * (weight + weight_offset) + bias

    `weight`, `bias`, `input_bias` and the scales are optional. Each is float32, or has the float
    dtype of `input`, `summed` or `out`.

    Args:
        input: `[..., *normalized_shape]`, float, or the int32 result of an int8 matmul.
        residual: a tensor with the shape of `input`, or None, as in a first layer. It has the dtype
            of `input`, or float32 for a 16-bit `input`, or any float dtype for an int32 `input`.
        normalized_shape: the trailing sizes of `input` that are normalized together.
        weight: `normalized_shape`.
        eps: added to the mean square. The default is `finfo.eps` of float32, or of float64 for
            float64.
        bias: `normalized_shape`. It is added after normalization.
        input_bias: `normalized_shape`.
        dequant_scales: `[C]`, `[1, C]`, `[C, 1]` or one element, for C normalized elements.
        row_scales: `[...]`, `[..., 1]` or one element.
        out_dtype: the dtype of `out`. The default is `input.dtype`, or `summed.dtype` for int32.
        weight_offset: a number that is added to `weight` in float32. Gemma uses 1.
        dropout_p: the probability of zeroing an element. The other elements are scaled by
            `1 / (1 - dropout_p)`. Dropout always applies, so pass 0 outside training.
        quant: if given, `out` is a `Quantized`, and a backward pass through either result raises.

    Returns:
        `(out, summed)`, both with the shape of `input`. `summed` has the dtype of `residual`.
        Without one, it has that of `input` (for int32, `out_dtype` or float32). `out` is computed
        from `summed` after rounding to that dtype. The backward pass reads `summed`, so do not
        modify it in place.

    Example:
        >>> out, summed = add_rms_norm(torch.tensor([1.0, 2.0]), torch.tensor([3.0, -6.0]), [2])
        >>> out.round().tolist(), summed.tolist()
        ([1.0, -1.0], [4.0, -4.0])
    """
    return call_add_norm(
        (input, weight, bias, residual, input_bias, dequant_scales, row_scales),
        (_make_hashable(normalized_shape), eps, False, out_dtype, False),
        weight_offset,
        dropout_p,
        quant,
    )
