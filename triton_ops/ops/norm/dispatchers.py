"""Selects the norm operator that supports the attributes of a call."""

from typing import Any

from torch import Tensor

from ...backends import compiler_traces_reference
from ...dispatch.dispatcher import Dispatcher
from ...epilogue.operator import QuantizingDispatcher, QuantizingOperator
from ...epilogue.quant_spec import Quant
from ...reference.dropout import draw_seed
from . import operator


def _register(cls: Any) -> tuple[Dispatcher, QuantizingDispatcher]:
    return Dispatcher(cls()), QuantizingDispatcher(QuantizingOperator(cls()))


WITH_STATS = Dispatcher(operator.LayerNormWithStatsOperator())
NORM, QUANTIZED_NORM = _register(operator.NormOperator)
OFFSET_NORM, QUANTIZED_OFFSET_NORM = _register(operator.OffsetNormOperator)
ADD_NORM, QUANTIZED_ADD_NORM = _register(operator.AddNormOperator)
FULL_ADD_NORM, QUANTIZED_FULL_ADD_NORM = _register(operator.FullAddNormOperator)
NORM_WITH_FLOATS = QuantizingDispatcher(QuantizingOperator(operator.NormWithFloatsOperator()))


def call_norm(tensors: Any, values: Any, weight_offset: float, quant: Quant | None = None) -> Any:
    """Return the result for `tensors` and the `values` of `NormAttributes`."""
    dispatcher, quantizing = NORM, QUANTIZED_NORM
    if weight_offset != 0:
        dispatcher, quantizing = OFFSET_NORM, QUANTIZED_OFFSET_NORM
        values = (*values, weight_offset, 0.0)
    if quant is None:
        return dispatcher.call(tensors, values)[0]
    return quantizing.call_quantized(tensors, values, quant)[0]


def call_add_norm(
    tensors: Any, values: Any, weight_offset: float, dropout_p: float, quant: Quant | None = None
) -> Any:
    """Return `(out, summed)` for `tensors` and the `values` of `NormAttributes`."""
    dispatcher, quantizing = ADD_NORM, QUANTIZED_ADD_NORM
    if weight_offset != 0 or dropout_p != 0:
        x, shape, seed = tensors[0], values[0], None
        if dropout_p != 0 and isinstance(x, Tensor) and (quant or not compiler_traces_reference()):
            seed = draw_seed(x, len(shape) if isinstance(shape, tuple) else 1)
        dispatcher, quantizing = FULL_ADD_NORM, QUANTIZED_FULL_ADD_NORM
        tensors, values = (*tensors, seed), (*values, weight_offset, dropout_p)
    if quant is None:
        return tuple(dispatcher.call(tensors, values))
    return quantizing.call_quantized(tensors, values, quant)
