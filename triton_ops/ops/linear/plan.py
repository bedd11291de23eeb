"""Plans a quantized layer: input quantization, the matmul, and the backward pass."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...epilogue.plan import Epilogue, plan_quantized
from ...epilogue.quant_spec import compute_scales_shape
from ...runtime.device import DeviceInfo
from ...runtime.plans import Plan, Run
from ...runtime.runtime_args import RuntimeArgs
from ...runtime.specs import TensorSpec
from ..bias_act import arguments as bias_act
from ..bias_act import plan as bias_act_plan
from . import arguments, kernel_plan
from .arguments import E4M3, Attributes, Operands, get_intermediate_dtype, get_weights, is_linear
from .kernel_plan import MAX_FUSED_GROUP_COLS, LinearCall, plan_small_m, plan_tiled
from .torch_plan import multiply_in_range, plan_epilogue, plan_torch_matmul
from .weight_plan import plan_dequantize, view_as_bytes


def _plan_preprocessing(call: LinearCall) -> tuple[Operands, Run | None]:
    """Plan the input's smoothing and quantization.

    Return the operands after it, and a function `(runtime_args, x, input_smooth, input_scale)`
    that returns the new x and its scales. The function is None if x is used unchanged.
    """
    device_info, operands, attributes = call
    x, smooth, static_scale = operands.x, operands.input_smooth, operands.input_scale
    quant_spec = arguments.get_input_quant_spec(operands, attributes)
    if quant_spec is None and smooth is None:
        return operands, None
    inputs, identity = bias_act.Operands(x, smooth=smooth), bias_act.Attributes("identity", x.dtype)
    plan_args = device_info, ("x", "smooth"), inputs, identity
    dtype = quant_spec.dtype if quant_spec else get_intermediate_dtype(attributes)
    spec = TensorSpec(x.shape, dtype)
    operands = operands._replace(x=spec.make_meta_tensor(), input_smooth=None, input_scale=None)
    if quant_spec is None:
        run = bias_act_plan.plan_forward(*plan_args, spec).run
        return operands, lambda runtime_args, x, smooth, _: (*run(runtime_args, x, smooth), None)
    plan_producer = functools.partial(bias_act_plan.plan_fused, *plan_args)
    quantize = plan_quantized(device_info, plan_producer, quant_spec, spec, static_scale).run
    if static_scale is not None:
        return operands._replace(x_scales=static_scale), lambda *args: (*quantize(*args), args[-1])
    scales = TensorSpec(compute_scales_shape(quant_spec, x.shape), torch.float32)
    return operands._replace(x_scales=scales.make_meta_tensor()), quantize


def _plan_kernel(
    plan_matmul: Callable[..., Run], call: LinearCall, config: Any, epilogue: Epilogue
) -> Run:
    """Return a function `(runtime_args, out, out_scales, *KERNEL_OPERANDS)`."""
    device_info, operands, attributes = call
    is_fused = epilogue.dynamic_group_size <= MAX_FUSED_GROUP_COLS
    multiply = launch = plan_matmul(call, config, epilogue if is_fused else Epilogue())

    def multiply_bytes(runtime_args: RuntimeArgs, *tensors: Any) -> None:
        launch(runtime_args, *[view_as_bytes(device_info, t) for t in tensors])

    if operands.weight.dtype == E4M3 and not device_info.supports_fp8_cast:
        multiply = multiply_bytes
    if is_fused:
        return multiply
    # A token's scale depends on outputs of several programs, so a second launch quantizes.
    shape = (*operands.x.shape[:-1], arguments.get_result_width(operands, attributes))
    spec = TensorSpec(shape, torch.float32)
    inputs, allocate = bias_act.Operands(spec.make_meta_tensor()), device_info.make_allocator(spec)
    quantize = plan_epilogue(device_info, inputs, "identity", spec.dtype, epilogue)

    def run(runtime_args: RuntimeArgs, out: Tensor, out_scales: Tensor, *tensors: Any) -> None:
        multiply(runtime_args, result := allocate(runtime_args), None, *tensors)
        quantize(runtime_args, out, out_scales, *bias_act.Operands(result))

    return run


def _make_rows_contiguous(operands: Operands) -> Operands:
    """Copy each weight whose rows are strided, because the kernels read rows as adjacent bytes."""
    weights = {"weight": operands.weight, "up_weight": operands.up_weight}
    copies = {n: t.contiguous() for n, t in weights.items() if t is not None and t.stride(1) != 1}
    return operands._replace(**copies)


def plan_fused(
    device_info: DeviceInfo,
    operands: Operands,
    attributes: Attributes,
    epilogue: Epilogue,
    result_dtype: torch.dtype | None = None,
) -> Plan:
    """Return a plan that takes the result, its scales, and the `operands`.

    `result_dtype` is that of an unquantized result, which may be wider than `attributes.out_dtype`.
    """
    dense = _make_rows_contiguous(operands)
    raw_call = LinearCall(device_info, dense, attributes)
    preprocessed, preprocess = _plan_preprocessing(raw_call)
    call = kernel_call = raw_call._replace(operands=preprocessed)
    if is_upcast := preprocess is not None and preprocessed.x.dtype == torch.float32:
        # The kernel would otherwise round a smoothed float32 input to float16.
        kernel_call = call._replace(attributes=attributes._replace(out_dtype=torch.float32))
    fuses_quantization = kernel_plan.can_fuse_input_quantization(raw_call)
    config: Any = kernel_plan.choose_small_m_config(raw_call if fuses_quantization else call)
    if config and fuses_quantization:
        multiply, preprocess = _plan_kernel(plan_small_m, raw_call, config, epilogue), None
    elif config:
        multiply = _plan_kernel(plan_small_m, kernel_call, config, epilogue)
    elif config := kernel_plan.choose_tiled_config(call):
        multiply = _plan_kernel(plan_tiled, kernel_call, config, epilogue)
    else:
        may_overflow = is_upcast or preprocessed.x_scales is not None
        multiply = plan_torch_matmul(call, epilogue, may_overflow, result_dtype)

    def run(runtime_args: RuntimeArgs, out: Any, out_scales: Any, x: Any, *rest: Any) -> tuple[()]:
        *parameters, x_scales, input_scale, input_smooth = rest
        if preprocess:
            x, x_scales = preprocess(runtime_args, x, input_smooth, input_scale)
        multiply(runtime_args, out, out_scales, x, *parameters, x_scales)
        return ()

    def run_on_copies(runtime_args: RuntimeArgs, out: Any, out_scales: Any, *tensors: Any) -> Any:
        return run(runtime_args, out, out_scales, *_make_rows_contiguous(Operands(*tensors)))

    is_copied = dense.weight is not operands.weight or dense.up_weight is not operands.up_weight
    return Plan(run_on_copies if is_copied else run, supports_dynamic_rows=True)


def plan_forward(
    device_info: DeviceInfo, operands: Operands, attributes: Attributes, spec: TensorSpec
) -> Plan:
    epilogue = Epilogue(suffix=str(spec.dtype))
    run_fused = plan_fused(device_info, operands, attributes, epilogue, spec.dtype).run
    allocate = device_info.make_allocator(spec)

    def run(runtime_args: RuntimeArgs, *tensors: Any) -> tuple[Tensor]:
        run_fused(runtime_args, out := allocate(runtime_args), None, *tensors)
        return (out,)

    return Plan(run, supports_dynamic_rows=True)


def _split_layers(operands: Operands) -> list[Operands]:
    """Return the operands of each layer's matmul, without the activation and `smooth`."""
    inputs = {name: getattr(operands, name) for name in ("input_scale", "input_smooth")}
    return [Operands(operands.x, *weight, **inputs) for weight in get_weights(operands)]


def _plan_activation_backward(
    device_info: DeviceInfo, grad: Tensor, saved: Operands, attributes: Attributes
) -> Run:
    """Return a function `(runtime_args, grad, operands)` that lists each matmul's gradient."""
    if is_linear(saved, attributes):
        return lambda runtime_args, grad, operands: [grad]
    identity = attributes._replace(act_method="identity")
    spec = TensorSpec((*grad.shape[:-1], len(saved.weight)), get_intermediate_dtype(attributes))
    layers = _split_layers(saved)
    forwards = [plan_forward(device_info, layer, identity, spec).run for layer in layers]
    gate, up_spec = spec.make_meta_tensor(), spec if len(layers) > 1 else None
    inputs = bias_act.Operands(gate, smooth=saved.smooth, up=gate if up_spec else None)
    grad_specs: Any = bias_act.Operands(spec, up=up_spec)  # type: ignore[arg-type]
    activation = bias_act.Attributes(attributes.act_method, spec.dtype)
    backward = bias_act_plan.plan_backward(
        device_info, ("smooth", "x", "up"), grad, inputs, activation, grad_specs
    ).run

    def run(runtime_args: RuntimeArgs, grad: Tensor, operands: Operands) -> list[Tensor]:
        layers = zip(forwards, _split_layers(operands), strict=True)
        gate, *up = [forward(runtime_args, *layer)[0] for forward, layer in layers]
        return backward(runtime_args, grad, operands.smooth, gate, up[0] if up else None)

    return run


def plan_backward(
    device_info: DeviceInfo, grad: Tensor, saved: Operands, attributes: Attributes, x: TensorSpec
) -> Plan:
    """Plan the gradient of the input `x`. The pre-activations are recomputed instead of saved."""
    compute_layer_grads = _plan_activation_backward(device_info, grad, saved, attributes)
    dequantizers = [
        plan_dequantize(device_info, weight, x.shape[-1], attributes, attributes.out_dtype)
        for weight in get_weights(_make_rows_contiguous(saved))
    ]

    is_final = is_linear(saved, attributes) and saved.input_smooth is None
    is_final = is_final and x.dtype == attributes.out_dtype
    total_dtype = attributes.out_dtype if is_final else get_intermediate_dtype(attributes)

    def run(runtime_args: RuntimeArgs, grad: Tensor, *tensors: Any) -> list[Tensor]:
        operands = Operands(*tensors)
        weights = get_weights(_make_rows_contiguous(operands))
        grads = compute_layer_grads(runtime_args, grad, operands)
        total, *terms = [
            multiply_in_range(layer_grad, dequantize(runtime_args, weight), total_dtype)
            for layer_grad, dequantize, weight in zip(grads, dequantizers, weights, strict=True)
        ]
        for term in terms:
            total += term
        if operands.input_smooth is not None:
            total *= operands.input_smooth
        return [total.to(x.dtype)]

    return Plan(run, supports_dynamic_rows=True)
