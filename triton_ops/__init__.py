"""PaddlePaddle's fused operators for PyTorch, as Triton kernels."""

from . import autograd, nn
from .backends import backend, backend_for
from .epilogue.quant_spec import Quant, Quantized
from .ops.bias_act.api import fused_bias_act, gated_act
from .ops.cross_entropy.api import cross_entropy, linear_cross_entropy
from .ops.dequantize.api import (
    dequantize,
    fake_channel_wise_dequantize_max_abs,
    fake_dequantize_max_abs,
)
from .ops.elementwise.api import fused_elemwise_activation, fused_elemwise_add_activation
from .ops.linear.api import quantized_linear
from .ops.norm.api import (
    NormWithStats,
    add_layer_norm,
    add_rms_norm,
    layer_norm,
    layer_norm_with_stats,
    rms_norm,
)
from .ops.quantize.api import fake_quantize, quantize
from .ops.rotary.api import apply_rotary_embedding
from .ops.scale.api import div_scale, scale
from .patching.api import explain, patch, patched, unpatch
from .quantization.api import fake_quantize_model, load_quantized, quantize_model
from .quantization.config import QuantizationConfig
from .tuning.api import autotune, override

__all__ = [
    "NormWithStats",
    "Quant",
    "QuantizationConfig",
    "Quantized",
    "add_layer_norm",
    "add_rms_norm",
    "apply_rotary_embedding",
    "autograd",
    "autotune",
    "backend",
    "backend_for",
    "cross_entropy",
    "dequantize",
    "div_scale",
    "explain",
    "fake_channel_wise_dequantize_max_abs",
    "fake_dequantize_max_abs",
    "fake_quantize",
    "fake_quantize_model",
    "fused_bias_act",
    "fused_elemwise_activation",
    "fused_elemwise_add_activation",
    "gated_act",
    "layer_norm",
    "layer_norm_with_stats",
    "linear_cross_entropy",
    "load_quantized",
    "nn",
    "override",
    "patch",
    "patched",
    "quantize",
    "quantize_model",
    "quantized_linear",
    "rms_norm",
    "scale",
    "unpatch",
]
