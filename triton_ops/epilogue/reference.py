"""The PyTorch reference for quantization by a `QuantSpec`."""

from torch import Tensor

from .quant_spec import QuantSpec, compute_scales_shape, get_quant_range
from .rounding_reference import compute_scales, make_safe_divisor, round_and_saturate


def align_scales(x: Tensor, scales: Tensor, quant_spec: QuantSpec) -> tuple[Tensor, Tensor]:
    """Return views of `x` and `scales` that broadcast against each other."""
    if quant_spec.per == "group":
        return x.unflatten(-1, (scales.shape[-1], quant_spec.group_size)), scales[..., None]
    return x, scales.reshape(compute_scales_shape(quant_spec, x.shape))


def compute_dynamic_scales(x: Tensor, quant_spec: QuantSpec) -> Tensor:
    shape, abs_x = compute_scales_shape(quant_spec, x.shape), x.detach().abs()
    if x.numel() == 0:
        absmax = abs_x.new_zeros(shape)
    elif quant_spec.per == "channel":
        absmax = abs_x.movedim(quant_spec.axis, 0).reshape(x.shape[quant_spec.axis], -1).amax(1)
    else:
        absmax = abs_x.reshape(*shape, -1).amax(-1)
    return compute_scales(absmax.reshape(shape), get_quant_range(quant_spec))


def quantize(x: Tensor, static: Tensor | None, quant_spec: QuantSpec) -> list[Tensor]:
    """Return the quantized values of `x`, followed by its scales if `static` scales are None."""
    scales = compute_dynamic_scales(x, quant_spec) if static is None else static.detach()
    values, divisor = align_scales(x.detach(), scales, quant_spec)
    qdata = round_and_saturate(values / make_safe_divisor(divisor), get_quant_range(quant_spec))
    return [qdata.reshape(x.shape), *([scales] if static is None else [])]
