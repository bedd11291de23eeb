"""Modules that run the kernels."""

from .int8_linear import Int8Linear
from .modules import BiasAct, CrossEntropyLoss, LayerNorm, RMSNorm
from .quantized_linear import QuantizedLinear

__all__ = ["BiasAct", "CrossEntropyLoss", "Int8Linear", "LayerNorm", "QuantizedLinear", "RMSNorm"]
