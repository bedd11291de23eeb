"""Baselines: the workloads in eager PyTorch, `torch.compile`, Liger-Kernel and torchao."""

import contextlib
import copy
import functools
import importlib.util
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .workloads import E4M3, WORKLOADS

LIGER_INSTALLED = importlib.util.find_spec("liger_kernel") is not None
TORCHAO_CONFIGS = {
    "w8a8": "Int8DynamicActivationInt8WeightConfig",
    "fp8": "Float8DynamicActivationFloat8WeightConfig",
    "w8a16": "Int8WeightOnlyConfig",
    "w4a16": "Int4WeightOnlyConfig",
    "w4a16_asym": "Int4WeightOnlyConfig",
}
Implementation = Callable[..., Any]  # takes a workload's tensors as keyword arguments


def _quantize_static_int8(values: Tensor) -> Tensor:
    return (values * (127 * 0.25)).round().clamp(-127, 127).to(torch.int8)


def _quantize_static_fp8(values: Tensor) -> Tensor:
    return (values * (448 * 0.25)).clamp(-448, 448).to(E4M3)


def _apply_gate(activation: Callable[[Tensor], Tensor], packed: Tensor) -> Tensor:
    gate, up = packed.chunk(2, dim=-1)
    return activation(gate) * up


def _quantize_absmax(values: Tensor, absmax: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    qmax = 127 if dtype == torch.int8 else 448
    scales = (absmax.float() / qmax).clamp(min=1e-30)
    values = values / scales
    return (values.round() if dtype == torch.int8 else values).to(dtype), scales


def _quantize_per_token(x: Tensor) -> tuple[Tensor, Tensor]:
    return _quantize_absmax(x, x.abs().amax(-1, keepdim=True), torch.int8)


def _quantize_per_group(values: Tensor) -> tuple[Tensor, Tensor]:
    groups = values.unflatten(-1, (-1, 128))
    qdata, scales = _quantize_absmax(groups, groups.abs().amax(-1, keepdim=True), E4M3)
    return qdata.flatten(-2), scales.squeeze(-1)


def _fake_quantize(x: Tensor) -> Tensor:
    qdata, scales = _quantize_per_token(x.detach())
    return x + ((qdata * scales).to(x.dtype) - x.detach())


def _run_layer_norm(input: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.layer_norm(input, weight.shape, weight, bias)


def _run_rms_norm(input: Tensor, weight: Tensor) -> Tensor:
    return functional.rms_norm(input, weight.shape, weight, 1e-6)


def _run_int32_gelu_token(
    x: Tensor, bias: Tensor, dequant_scales: Tensor, smooth: Tensor, row_scales: Tensor
) -> tuple[Tensor, Tensor]:
    activations = functional.gelu(x * row_scales[:, None] * dequant_scales + bias)
    return _quantize_per_token(activations * smooth)


def _run_int32_add_rms_norm_token(
    input: Tensor, weight: Tensor, residual: Tensor, dequant_scales: Tensor, row_scales: Tensor
) -> tuple[Tensor, ...]:
    pre_norm_sum = (input * row_scales[:, None] * dequant_scales + residual).to(residual.dtype)
    return *_quantize_per_token(_run_rms_norm(pre_norm_sum, weight)), pre_norm_sum


def _run_geglu_every_operand(
    x: Tensor,
    bias: Tensor,
    dequant_scales: Tensor,
    shift: Tensor,
    smooth: Tensor,
    row_scales: Tensor,
) -> Tensor:
    packed = x * row_scales[:, None] * dequant_scales + bias
    return ((_apply_gate(functional.gelu, packed) + shift) * smooth).to(x.dtype)


def _run_layer_norm_with_stats(x: Tensor, scale: Tensor, bias: Tensor) -> tuple[Tensor, ...]:
    x_float = x.float()
    variance, mean = torch.var_mean(x_float, -1, correction=0)
    return _run_layer_norm(x_float, scale, bias).to(x.dtype), mean, variance


def _run_add_rms_norm(input: Tensor, weight: Tensor, residual: Tensor) -> tuple[Tensor, ...]:
    pre_norm_sum = input + residual
    return _run_rms_norm(pre_norm_sum, weight), pre_norm_sum


def _run_add_layer_norm(
    input: Tensor, weight: Tensor, bias: Tensor, residual: Tensor, input_bias: Tensor
) -> tuple[Tensor, ...]:
    pre_norm_sum = residual + input + input_bias
    return _run_layer_norm(pre_norm_sum, weight.float(), bias.float()).to(input.dtype), pre_norm_sum


def _run_rotary_embedding(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> Any:
    def rotate(x: Tensor) -> Tensor:
        first, second = x.chunk(2, dim=-1)
        return x * cos[:, None] + torch.cat([-second, first], dim=-1) * sin[:, None]

    return rotate(query), rotate(key)


EAGER_BASELINES: dict[str, Implementation] = {
    "bias_gelu": lambda x, bias: functional.gelu(x + bias),
    "bias_gelu_int8": lambda x, bias: _quantize_static_int8(functional.gelu(x + bias)),
    "bias_gelu_fp8": lambda x, bias: _quantize_static_fp8(functional.gelu(x + bias)),
    "bias_swiglu": lambda x, bias: _apply_gate(functional.silu, x + bias),
    "gated_gelu_tanh": lambda gate, up: functional.gelu(gate, approximate="tanh") * up,
    "gated_silu": lambda gate, up: functional.silu(gate) * up,
    "geglu_every_operand": _run_geglu_every_operand,
    "layer_norm": _run_layer_norm,
    "layer_norm_with_stats": _run_layer_norm_with_stats,
    "rms_norm": _run_rms_norm,
    "add_rms_norm": _run_add_rms_norm,
    "add_layer_norm": _run_add_layer_norm,
    "quantize_token": _quantize_per_token,
    "quantize_tensor_fp8": lambda x: _quantize_absmax(x, x.abs().amax(), E4M3),
    "bias_gelu_token": lambda x, bias: _quantize_per_token(functional.gelu(x + bias)),
    "gated_silu_group_fp8": lambda gate, up: _quantize_per_group(functional.silu(gate) * up),
    "int32_gelu_token": _run_int32_gelu_token,
    "int32_add_rms_norm_token": _run_int32_add_rms_norm_token,
    "layer_norm_token": lambda **tensors: _quantize_per_token(_run_layer_norm(**tensors)),
    "rms_norm_group_fp8": lambda input, weight: _quantize_per_group(_run_rms_norm(input, weight)),
    "fake_quantize_token": _fake_quantize,
    "dequantize_token": lambda values, scales: (values * scales).bfloat16(),
    "relu_add": lambda x, y: torch.relu(x + y),
    "gelu_add_row": lambda x, y: functional.gelu(x + y, approximate="tanh"),
    "mul_sigmoid_column": lambda x, y: x * torch.sigmoid(y),
    "relu_add_channel": lambda x, y: torch.relu(x + y),
    "mul_tanh_scalar": lambda x, y: x * torch.tanh(y),
    "scale": lambda x: x * 1.5 + 0.5,
    "cross_entropy": lambda input, target: functional.cross_entropy(input.float(), target),
    "linear_cross_entropy": lambda input, linear_weight, target: functional.cross_entropy(
        functional.linear(input, linear_weight).float(), target
    ),
    "rotary_embedding": _run_rotary_embedding,
    "dequantize_int8": lambda x, scales: x * (scales[:, None] / 127),
}


def get_liger_baseline(name: str) -> Implementation | None:
    """Return Liger-Kernel's implementation of workload `name`, or None if there is none."""
    if not LIGER_INSTALLED:
        return None
    from liger_kernel import ops
    from liger_kernel.transformers import functional as liger

    functions: dict[str, Implementation] = {
        "gated_gelu_tanh": lambda gate, up: ops.LigerGELUMulFunction.apply(gate, up),
        "gated_silu": lambda gate, up: ops.LigerSiLUMulFunction.apply(gate, up),
        "layer_norm": lambda input, weight, bias: ops.LigerLayerNormFunction.apply(
            input, weight, bias, 1e-5
        ),
        "rms_norm": lambda input, weight: ops.LigerRMSNormFunction.apply(input, weight, 1e-6),
        "add_rms_norm": lambda input, weight, residual: ops.LigerFusedAddRMSNormFunction.apply(
            input, residual, weight, 1e-6
        ),
        "cross_entropy": lambda input, target: liger.liger_cross_entropy(input, target),
        "linear_cross_entropy": lambda input, linear_weight, target: (
            liger.liger_fused_linear_cross_entropy(input, linear_weight, target)
        ),
        "rotary_embedding": lambda query, key, cos, sin: liger.liger_rope(query, key, cos, sin),
    }
    return functions.get(name)


def make_implementations(name: str, n_cols: int) -> dict[str, Implementation]:
    """Return this package's implementation of workload `name` and each baseline, by label.

    The call resets `torch.compile`, so finish with one result before requesting the next.
    """
    torch.compiler.reset()  # past its recompile limit, torch.compile silently runs eagerly
    implementations: dict[str, Implementation] = {
        "ours": WORKLOADS[name].bind(n_cols),
        "eager": EAGER_BASELINES[name],
        "torch.compile": torch.compile(EAGER_BASELINES[name], fullgraph=True, dynamic=False),
    }
    if function := get_liger_baseline(name):
        implementations["Liger"] = function
    if name == "linear_cross_entropy" and hasattr(functional, name):
        options = vars(nn)["LinearCrossEntropyOptions"]()
        implementations["torch chunked"] = functools.partial(
            getattr(functional, name), options=options
        )
    return implementations


@contextlib.contextmanager
def restore_globals(module: ModuleType) -> Iterator[None]:
    """Undo Liger's changes to a model's Python `module`, which would affect all later models."""
    original = dict(vars(module))
    try:
        yield
    finally:
        vars(module).update(original)


def patch_with_liger(model: Any, fuses_loss: bool = False) -> nn.Module | None:
    """Return `model` with Liger-Kernel's patch, or None if there is none for its model type."""
    from liger_kernel.transformers import monkey_patch

    if apply_patch := monkey_patch.MODEL_TYPE_TO_APPLY_LIGER_FN.get(model.config.model_type):
        apply_patch(model=model, fused_linear_cross_entropy=fuses_loss)
    return apply_patch and model


def quantize_with_torchao(linear: nn.Linear, scheme: str) -> nn.Module:
    """Return a copy of `linear` that is quantized with torchao's equivalent of `scheme`."""
    from torchao import quantization

    model = nn.Sequential(copy.deepcopy(linear))
    quantization.quantize_(model, getattr(quantization, TORCHAO_CONFIGS[scheme])())
    return model
