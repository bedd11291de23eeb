"""The PyTorch reference of `quantized_linear`, and the compressed-tensors packing format."""

import torch
from torch import Tensor
from torch.nn import functional

from ...epilogue.reference import quantize
from ...runtime.precision import get_autocast_dtype, get_compute_dtype
from ..bias_act import arguments as bias_act
from ..bias_act.reference import compute_unrounded as activate
from .arguments import (
    PACKED,
    Attributes,
    Operands,
    Weight,
    get_input_quant_spec,
    get_intermediate_dtype,
    get_scale_block,
    get_weights,
)


def pack_qdata(qdata: Tensor, bits: int) -> Tensor:
    """Pack int8 `qdata` into int32 words as unsigned, offset `bits`-bit codes, low bits first."""
    codes = qdata.view(torch.uint8) + 2 ** (bits - 1)
    codes = functional.pad(codes, (0, -codes.shape[-1] % (32 // bits))).contiguous()
    packed = codes if bits == 8 else codes[:, ::2] | codes[:, 1::2] << 4
    return packed.flatten().view(PACKED).view(len(qdata), packed.shape[1] // 4)


def _unpack_codes(words: Tensor, bits: int, count: int) -> Tensor:
    """Return the first `count` unsigned codes along the last axis of `words`."""
    shifts = torch.arange(0, 32, bits, dtype=PACKED, device=words.device)
    return (words[..., None] >> shifts).bitwise_and_(2**bits - 1).flatten(-2)[..., :count]


def dequantize_weight(
    weight: Weight, n_in: int, attributes: Attributes, dtype: torch.dtype
) -> Tensor:
    (qdata, scales, zero_points, _), n_out = weight, weight.qdata.shape[0]
    block_rows, block_cols = get_scale_block(weight, n_in, attributes)
    is_packed = qdata.dtype == PACKED
    groups = (_unpack_codes(qdata, attributes.weight_bits, n_in) if is_packed else qdata).to(dtype)
    if n_in % block_cols:
        groups = functional.pad(groups, (0, -n_in % block_cols))
    groups = groups.unflatten(-1, (-1, block_cols))
    if zero_points is not None:
        groups = groups - _unpack_codes(zero_points.T, attributes.weight_bits, n_out).T[..., None]
    elif is_packed:
        groups = groups - 2 ** (attributes.weight_bits - 1)
    scales = scales.reshape(-1, 1, groups.shape[1]).to(dtype).expand(-1, block_rows, -1)
    return (groups * scales.flatten(0, 1)[:n_out, :, None]).flatten(1)[:, :n_in]


def _dequantize_input(qdata: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    n_groups = 1 if scales.numel() == 1 else scales.shape[-1]
    groups = qdata.to(dtype).unflatten(-1, (n_groups, -1))
    return (groups * (scales.reshape(()) if scales.numel() == 1 else scales[..., None])).flatten(-2)


def _apply_linear(x: Tensor, weight: Weight, attributes: Attributes) -> Tensor:
    matrix = dequantize_weight(weight, x.shape[-1], attributes, x.dtype)
    bias = None if weight.bias is None else weight.bias.to(x.dtype)
    if not get_autocast_dtype(x):
        return functional.linear(x, matrix, bias)
    with torch.autocast(x.device.type, enabled=False):  # autocast would downcast both operands
        return functional.linear(x, matrix, bias)


def _round_input(operands: Operands, attributes: Attributes, dtype: torch.dtype) -> Tensor:
    """Return x in `dtype`, smoothed, and quantized or rounded as the kernels do."""
    if operands.x_scales is not None:
        return _dequantize_input(operands.x, operands.x_scales, dtype)
    x, static_scale = operands.x.to(dtype), operands.input_scale
    x = x if operands.input_smooth is None else (x * operands.input_smooth).to(dtype)
    if quant_spec := get_input_quant_spec(operands, attributes):
        qdata, *dynamic_scales = quantize(x, static_scale, quant_spec)
        scales = dynamic_scales[0] if static_scale is None else static_scale.detach()
        rounded = _dequantize_input(qdata, scales, dtype)
    else:
        is_smoothed = operands.input_smooth is not None
        stored_dtype = get_intermediate_dtype(attributes) if is_smoothed else attributes.out_dtype
        rounded = x.detach().to(stored_dtype).to(dtype)
    finite = x.nan_to_num(0, 0, 0)  # straight-through estimator for the rounding
    return rounded + (finite - finite.detach())


def compute_unrounded(operands: Operands, attributes: Attributes) -> Tensor:
    """Return the result before downcasting. Use floats: int8 matmul is very slow on many CPUs."""
    dtype = get_compute_dtype(attributes.out_dtype, operands.x.dtype)
    x = _round_input(operands, attributes, dtype)
    gate, *up = [_apply_linear(x, weight, attributes) for weight in get_weights(operands)]
    epilogue_operands = bias_act.Operands(gate, smooth=operands.smooth, up=up[0] if up else None)
    return activate(epilogue_operands, bias_act.Attributes(attributes.act_method, dtype))
