"""Plans a quantized layer as PyTorch matmuls, with Triton kernels before and after them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ...epilogue.plan import Epilogue
from ...internals import fp8_matmul, int8_matmul
from ...runtime.device import DeviceInfo
from ...runtime.plans import Run
from ...runtime.runtime_args import RuntimeArgs
from ...runtime.specs import TensorSpec
from ..bias_act import arguments as bias_act
from ..bias_act.plan import plan_fused
from ..dequantize.api import DEQUANTIZE
from . import arguments
from .arguments import WIDTH_MULTIPLE, Operands, get_intermediate_dtype, get_weights
from .kernel_plan import LinearCall
from .weight_plan import plan_dequantize

MIN_INT_MM_ROWS = 17  # required by `torch._int_mm` on CUDA
FLOAT16_MAX_EXPONENT = 15
FP8_WIDTH_MULTIPLE = 16  # `torch._scaled_mm` requires widths that are multiples of this


def plan_epilogue(
    device_info: DeviceInfo, inputs: Any, act_method: str, dtype: torch.dtype, epilogue: Epilogue
) -> Run:
    """Plan `fused_bias_act` as a function `(runtime_args, out, out_scales, *inputs)`."""
    attributes = bias_act.Attributes(act_method, dtype)
    return plan_fused(device_info, bias_act.Operands._fields, inputs, attributes, epilogue).run


def _can_multiply_qdata(call: LinearCall) -> bool:
    """Return whether PyTorch can multiply the quantized values, with all scales applied after."""
    device_info, operands, attributes = call
    has_fp8_widths = all(n % FP8_WIDTH_MULTIPLE == 0 for n in operands.weight.shape)
    has_fp8_matmul = device_info.supports_fp8_matmul and has_fp8_widths
    if operands.x.dtype != torch.int8 and not has_fp8_matmul:
        return False
    n_in, x_scales = operands.x.shape[-1], operands.x_scales
    is_per_token = x_scales is not None and (x_scales.numel() == 1 or x_scales.shape[-1] == 1)
    _, block_cols = arguments.get_scale_block(get_weights(operands)[0], n_in, attributes)
    return is_per_token and block_cols == n_in and not attributes.block_rows


def _multiply_int8(x: Tensor, qdata: Tensor) -> Tensor:
    """Return `x @ qdata.T` in int32, padding the operands to the sizes that CUDA requires."""
    (n_out, n_in), rows = qdata.shape, x.reshape(-1, x.shape[-1])
    n_rows, pad_cols = rows.shape[0], -n_in % WIDTH_MULTIPLE
    if n_rows < MIN_INT_MM_ROWS or pad_cols:
        rows = functional.pad(rows, (0, pad_cols, 0, max(MIN_INT_MM_ROWS - n_rows, 0)))
    if pad_cols or n_out % WIDTH_MULTIPLE:
        qdata = functional.pad(qdata, (0, pad_cols, 0, -n_out % WIDTH_MULTIPLE))
    # Row-major times column-major is the only layout that cuBLAS supports at every size.
    product = int8_matmul(rows.contiguous(), qdata.contiguous().T)
    return product[:n_rows, :n_out].contiguous().view(*x.shape[:-1], n_out)


def _multiply_fp8(x: Tensor, qdata: Tensor) -> Tensor:
    rows = x.reshape(-1, x.shape[-1]).contiguous()
    return fp8_matmul(rows, qdata.contiguous().T).view(*x.shape[:-1], len(qdata))


def multiply_floats(x: Tensor, matrix: Tensor, out: Tensor, bias: Tensor | None = None) -> Tensor:
    """Write `x @ matrix + bias` to `out`, with `x` rounded to the dtype of `matrix`.

    Without `bias`, `out` may be float32 with a float16 `matrix`. `out=` disables autocast.
    """
    rows = x.reshape(-1, x.shape[-1]).to(matrix.dtype)
    flat_out = out.view(len(rows), -1)
    if bias is not None:
        torch.addmm(bias.to(matrix.dtype), rows, matrix, out=flat_out)
    elif out.dtype == matrix.dtype or not out.is_cuda:  # only CUDA has `out_dtype`
        torch.mm(rows.to(out.dtype), matrix.to(out.dtype), out=flat_out)
    else:
        torch.mm(rows, matrix, out.dtype, out=flat_out)
    return out


def multiply_in_range(x: Tensor, matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `x @ matrix` in `dtype`, where a float32 `x` may exceed a float16 `matrix`'s range."""
    out = x.new_empty(*x.shape[:-1], matrix.shape[1], dtype=dtype)
    if (x.dtype, matrix.dtype) != (torch.float32, torch.float16):
        return multiply_floats(x, matrix, out)
    # Scale each row by a power of two, which is exact.
    exponents = torch.linalg.vector_norm(x, torch.inf, -1, keepdim=True).frexp().exponent
    scales = torch.exp2((exponents - FLOAT16_MAX_EXPONENT).clamp_(min=0))
    scaled = torch.div(x, scales, out=torch.empty_like(x, dtype=torch.float16))
    return multiply_floats(scaled, matrix, out).mul_(scales)


def plan_torch_matmul(
    call: LinearCall, epilogue: Epilogue, may_overflow: bool, result_dtype: torch.dtype | None
) -> Run:
    """Return a function `(runtime_args, out, out_scales, *operands)` for a preprocessed input.

    `may_overflow` says that the input's values can exceed the range of `attributes.out_dtype`.
    """
    if _can_multiply_qdata(call):
        return _plan_quantized_matmul(call, epilogue)
    _, operands, attributes = call
    needs_scaling = may_overflow and attributes.out_dtype == torch.float16
    is_final = result_dtype == attributes.out_dtype and arguments.is_linear(operands, attributes)
    if is_final and not needs_scaling:
        return _plan_float_linear(call)
    return _plan_float_matmul(call, epilogue, needs_scaling)


def _plan_product_epilogue(
    call: LinearCall, epilogue: Epilogue, product_dtype: torch.dtype, has_scales: bool
) -> Run:
    """Return a function `(runtime_args, out, out_scales, operands, products)`.

    It applies the bias, the activation and, with `has_scales`, the input's and the weight's scales
    to `products`, which has one matmul result per layer.
    """

    def attach_vectors(operands: Operands, products: Sequence[Tensor]) -> list[bias_act.Operands]:
        return [
            bias_act.Operands(product, weight.bias, weight.scales, row_scales=operands.x_scales)
            if has_scales
            else bias_act.Operands(product, weight.bias)
            for product, weight in zip(products, get_weights(operands), strict=False)
        ]

    device_info, operands, attributes = call
    shape = (*operands.x.shape[:-1], len(operands.weight))
    gate, *ups = attach_vectors(operands, [TensorSpec(shape, product_dtype).make_meta_tensor()] * 2)
    up_spec = TensorSpec(shape, get_intermediate_dtype(attributes))
    has_up_epilogue = bool(ups) and (has_scales or operands.up_bias is not None)
    if has_up_epilogue:
        run_up = plan_epilogue(device_info, ups[0], "identity", up_spec.dtype, Epilogue())
        allocate_up = device_info.make_allocator(up_spec)
    gate = gate._replace(smooth=operands.smooth, up=up_spec.make_meta_tensor() if ups else None)
    act_method, out_dtype = attributes.act_method, attributes.out_dtype
    run_gate = plan_epilogue(device_info, gate, act_method, out_dtype, epilogue)

    def run(
        runtime_args: RuntimeArgs, out: Tensor, out_scales: Any, operands: Operands, products: Any
    ) -> None:
        gate, *ups = attach_vectors(operands, products)
        up = ups[0].x if ups else None
        if has_up_epilogue:
            run_up(runtime_args, up := allocate_up(runtime_args), None, *ups[0])
        run_gate(runtime_args, out, out_scales, *gate._replace(smooth=operands.smooth, up=up))

    return run


def _plan_quantized_matmul(call: LinearCall, epilogue: Epilogue) -> Run:
    """Plan an int8 or fp8 matmul of the quantized values, whose epilogue applies both scales."""
    is_int8 = call.operands.x.dtype == torch.int8
    multiply, dtype = (_multiply_int8, torch.int32) if is_int8 else (_multiply_fp8, torch.float32)
    run_epilogue = _plan_product_epilogue(call, epilogue, dtype, has_scales=True)

    def run(runtime_args: RuntimeArgs, out: Tensor, out_scales: Any, *tensors: Any) -> None:
        operands = Operands(*tensors)
        products = [multiply(operands.x, weight.qdata) for weight in get_weights(operands)]
        run_epilogue(runtime_args, out, out_scales, operands, products)

    return run


def _plan_float_linear(call: LinearCall) -> Run:
    """Plan the weight's dequantization, and a float matmul that writes the final result."""
    device_info, operands, attributes = call
    dtype, n_in = attributes.out_dtype, operands.x.shape[-1]
    dequantize = plan_dequantize(device_info, get_weights(operands)[0], n_in, attributes, dtype)

    def run(runtime_args: RuntimeArgs, out: Tensor, out_scales: None, *tensors: Any) -> None:
        operands = Operands(*tensors)
        matrix = dequantize(runtime_args, get_weights(operands)[0]).T
        multiply_floats(_dequantize_input(operands, dtype), matrix, out, operands.bias)

    return run


def _plan_float_matmul(call: LinearCall, epilogue: Epilogue, needs_scaling: bool) -> Run:
    """Plan each weight's dequantization and float matmul, followed by the epilogue."""
    device_info, operands, attributes = call
    dtype, n_in = get_intermediate_dtype(attributes), operands.x.shape[-1]
    dequantizers = [
        plan_dequantize(device_info, weight, n_in, attributes, attributes.out_dtype)
        for weight in get_weights(operands)
    ]
    run_epilogue = _plan_product_epilogue(call, epilogue, dtype, has_scales=False)

    def run(runtime_args: RuntimeArgs, out: Tensor, out_scales: Any, *tensors: Any) -> None:
        operands = Operands(*tensors)
        x = _dequantize_input(operands, dtype)
        x = x if needs_scaling else x.to(attributes.out_dtype)
        products = [
            multiply_in_range(x, dequantize(runtime_args, weight).T, dtype)
            for weight, dequantize in zip(get_weights(operands), dequantizers, strict=True)
        ]
        run_epilogue(runtime_args, out, out_scales, operands, products)

    return run


def _dequantize_input(operands: Operands, dtype: torch.dtype) -> Tensor:
    """Return `operands.x` dequantized to `dtype`, or unchanged if it is not quantized."""
    if (scales := operands.x_scales) is None:
        return operands.x
    scales = scales.reshape(()) if scales.numel() == 1 else scales
    return DEQUANTIZE.call((operands.x.detach(), scales.detach()), (dtype,))[0]
