"""Float64 oracles, written from the operators' definitions. They share no code with the package."""

import math

import torch


def _sigmoid(x):
    return 0.5 + 0.5 * torch.tanh(x / 2)


def _gelu_tanh(x):
    return x / 2 * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


UNGATED = {
    "gelu": lambda x: x * torch.special.ndtr(x),
    "gelu_erf": lambda x: x / 2 * (1 + torch.erf(x / math.sqrt(2))),
    "gelu_tanh": _gelu_tanh,
    "quick_gelu": lambda x: x * _sigmoid(1.702 * x),
    "relu": lambda x: torch.where(x <= 0, 0, x),
    "relu2": lambda x: torch.where(x <= 0, 0, x * x),
    "silu": lambda x: x * _sigmoid(x),
    "sigmoid": _sigmoid,
    "tanh": torch.tanh,
    "identity": lambda x: x * 1,
}
GATED = {"geglu": "gelu", "geglu_tanh": "gelu_tanh", "swiglu": "silu", "reglu": "relu"}


def _apply_prologue(x, row_scales, dequant_scales, bias):
    rows = x.double().reshape(math.prod(x.shape[:-1]), x.shape[-1])
    if row_scales is not None:
        rows = rows * row_scales.reshape(row_scales.numel(), 1)
    if dequant_scales is not None:
        rows = rows * dequant_scales.reshape(1, dequant_scales.numel())
    return rows + bias


def fused_bias_act(
    x,
    bias=0,
    dequant_scales=None,
    shift=0,
    smooth=1,
    row_scales=None,
    act_method="gelu",
    compute_dtype=None,
):
    rows = _apply_prologue(x, row_scales, dequant_scales, bias)
    if act_method in GATED:
        half_width = x.shape[-1] // 2
        rows = UNGATED[GATED[act_method]](rows[:, :half_width]) * rows[:, half_width:]
    else:
        rows = UNGATED[act_method](rows)
    return ((rows + shift) * smooth).reshape(*x.shape[:-1], rows.shape[-1])


def gated_act(gate, up, act_method="silu"):
    return UNGATED[act_method](gate) * up


def layer_norm_with_stats(x, scale=1, bias=0, epsilon=1e-5, begin_norm_axis=1):
    rows = x.flatten(begin_norm_axis)
    n_cols = max(rows.shape[-1], 1)
    mean = rows.sum(-1) / n_cols
    centered = rows - mean[..., None]
    variance = (centered * centered).sum(-1) / n_cols
    out = (centered / (variance[..., None] + epsilon).sqrt()).reshape(x.shape)
    return out * scale + bias, mean, variance


def layer_norm(input, weight=1, bias=0, eps=1e-5, out_dtype=None):
    return layer_norm_with_stats(input, weight, bias, eps, -1)[0]


def rms_norm(input, weight=1, bias=0, eps=2**-23, out_dtype=None):
    mean_square = (input * input).sum(-1, keepdim=True) / max(input.shape[-1], 1)
    return input / (mean_square + eps).sqrt() * weight + bias


def _make_add_norm(norm):
    def add_norm(
        input,
        residual,
        input_bias=0,
        dequant_scales=None,
        row_scales=None,
        rounded_sum=None,
        **kwargs,
    ):
        pre_norm_sum = _apply_prologue(input, row_scales, dequant_scales, input_bias).reshape(
            input.shape
        )
        pre_norm_sum = pre_norm_sum if residual is None else pre_norm_sum + residual
        rounding_error = 0 if rounded_sum is None else rounded_sum - pre_norm_sum.detach()
        return norm(pre_norm_sum + rounding_error, **kwargs), pre_norm_sum

    return add_norm


add_layer_norm, add_rms_norm = _make_add_norm(layer_norm), _make_add_norm(rms_norm)


def fused_elemwise_activation(x, y, functor_list, axis=-1, scale=None, save_intermediate_out=False):
    functors = {
        **UNGATED,
        "gelu": UNGATED["gelu_tanh"],
        "scale": lambda v: v * scale,
        "elementwise_add": torch.add,
        "elementwise_mul": torch.mul,
    }
    outer, inner = (functors[name] for name in functor_list)

    def align_shape(tensor, other):
        needs_trailing_dims = axis >= 0 and tensor.ndim < other.ndim
        return (
            tensor.reshape(*tensor.shape, *[1] * (other.ndim - axis - tensor.ndim))
            if needs_trailing_dims
            else tensor
        )

    if functor_list[0].startswith("elementwise"):
        intermediate = inner(y)
        out = outer(align_shape(x, y), align_shape(intermediate, x))
    else:
        intermediate = inner(align_shape(x, y), align_shape(y, x))
        out = outer(intermediate)
    return (out, intermediate) if save_intermediate_out else out


def scale(x, scale=1.0, bias=0.0, bias_after_scale=True):
    scale = scale.sum() if torch.is_tensor(scale) else scale
    return scale * x + bias if bias_after_scale else scale * (x + bias)


def div_scale(x, scale=1.0):
    return x / (scale.sum() if torch.is_tensor(scale) else scale)


def fake_dequantize_max_abs(x, scale, max_range):
    return x * scale.sum() / max_range


def fake_channel_wise_dequantize_max_abs(x, scales, quant_bits=(8,), quant_axis=0, out_dtype=None):
    channels_last = x.double().movedim(quant_axis, -1) * scales / (2 ** (quant_bits[0] - 1) - 1)
    return channels_last.movedim(-1, quant_axis)


def quantize(x):
    """Return `x`: the oracle of a quantizing function gives the value before quantization."""
    return x


def dequantize(values, scales, out_dtype=None):
    return values * scales


def quantized_linear(x, weight, scales):
    return x.double() @ (weight.double() * scales[:, None]).T


def list_representable_values(quant):
    """Return the finite, non-negative values that `quant` can represent, in ascending order."""
    if quant.dtype == torch.int8:
        return torch.arange(2 ** (quant.bits - 1), dtype=torch.float64)
    values = torch.arange(128, dtype=torch.uint8, device="cpu").view(quant.dtype).double()
    return values[values.isfinite()]


def get_qmax(quant):
    return list_representable_values(quant)[-1].item()


def compute_qdata(scaled, quant):
    representable = list_representable_values(quant).to(scaled.device)
    magnitudes = scaled.detach().double().abs().contiguous()
    midpoints = (representable[1:] + representable[:-1]) / 2
    index_down, index_up = (
        torch.bucketize(magnitudes, midpoints, right=right) for right in (False, True)
    )
    index = (
        index_up
        if quant.rounding == "away"
        else torch.where(index_down % 2 == 0, index_down, index_up)
    )
    return representable[index] * scaled.detach().sign()


def compute_scales(x, quant):
    absmax, axes = x.detach().double().abs(), range(x.ndim)
    if quant.per == "group":
        absmax = absmax.reshape(*x.shape[:-1], x.shape[-1] // quant.group_size, quant.group_size)
    if quant.per != "tensor":
        is_channel = quant.per == "channel"
        axes = [i for i in axes if i != quant.axis % x.ndim] if is_channel else [absmax.ndim - 1]
    for axis in axes:
        zero = absmax.sum(axis, keepdim=True) * 0
        absmax = torch.cat([absmax, zero], axis).amax(axis, keepdim=True)
    absmax = {"tensor": absmax.sum(), "group": absmax[..., 0:1].sum(-1)}.get(quant.per, absmax)
    return (absmax / get_qmax(quant)).clamp(min=2**-126)


def expand_scales(scales, x, quant):
    """Expand `scales` to one scale per element of `x`."""
    if quant.per == "group":
        return scales.repeat_interleave(quant.group_size, -1)
    return scales.expand(x.shape)


def fake_quantize(x, quant):
    """Quantize and dequantize `x` with dynamic scales, with a straight-through gradient."""
    element_scales = expand_scales(compute_scales(x, quant), x, quant)
    return compute_qdata(x / element_scales, quant) * element_scales + (x - x.detach())


def cross_entropy(
    input, target, weight=None, ignore_index=-100, reduction="mean", label_smoothing=0.0,
    softcap=None, logit_scale=1.0,
):  # fmt: skip
    """The classes are the last axis."""
    logits, n_classes = input * logit_scale, input.shape[-1]
    logits = logits if softcap is None else softcap * torch.tanh(logits / softcap)
    shifted = logits - logits.detach().amax(-1, keepdim=True)
    surprisal = shifted.exp().sum(-1, keepdim=True).log() - shifted
    weight = input.new_ones(n_classes) if weight is None else weight.double()
    is_counted = target != ignore_index
    classes = torch.where(is_counted, target, 0).long()[..., None]
    target_weights = weight[classes].squeeze(-1) * is_counted
    losses = (1 - label_smoothing) * target_weights * surprisal.gather(-1, classes).squeeze(-1)
    if label_smoothing:
        losses = losses + label_smoothing * (weight * surprisal).mean(-1) * is_counted
    if reduction == "none":
        return losses
    return losses.sum() / (target_weights.sum() if reduction == "mean" else 1)


def apply_rotary_embedding(x, cos, sin, interleaved=False):
    """Rotate one tensor, by indexing each feature's partner."""
    width = cos.shape[-1]
    features = torch.arange(width, device=x.device)
    partners = features ^ 1 if interleaved else (features + width // 2) % width
    signs = torch.where(features < partners, -1, 1)
    rotated = x[..., :width] * cos[:, None] + signs * x[..., partners] * sin[:, None]
    return torch.cat([rotated, x[..., width:]], -1)
