"""`quantize` and `fake_quantize`."""

from torch import Tensor

from ...dispatch.dispatcher import Dispatcher
from ...epilogue.operator import QuantizingDispatcher
from ...epilogue.quant_spec import Quant, Quantized, get_quant_attributes
from .operator import FakeQuantizeOperator, QuantizeOperator


def quantize(x: Tensor, quant: Quant) -> Quantized:
    """Compute `round(x / scales)`, saturated to the range of the quantized dtype.

    NaN becomes 0 in int8 and stays NaN in fp8. A dynamic scale is NaN if its elements include a
    NaN, and infinite if they include an infinity.

    Args:
        x: a float tensor of any shape.
        quant: the quantized dtype, the granularity of the scales, the rounding mode and any static
            scales.

    Returns:
        `Quantized(values, scales)`. `values` has the shape of `x` and `quant.dtype`. `scales` is
        float32, in the shape that `Quant` documents, and is a constant for autograd. A backward
        pass that would reach `x` through `values` raises.

    Example:
        >>> values, scales = quantize(torch.tensor([[254.0, -5.0], [0.0, 0.0]]), Quant())
        >>> values.tolist(), scales[0].item()
        ([[127, -2], [0, 0]], 2.0)
    """
    return QUANTIZE.call_quantized((x,), (), quant)[0]


def fake_quantize(x: Tensor, quant: Quant) -> Tensor:
    """Compute exactly `dequantize(*quantize(x, quant), x.dtype)`, with a straight-through gradient.

    The gradient of `x` is zero where static scales clip it, that is, where `x / scale` would round
    to a magnitude above qmax, the largest quantized value. For a quantized value q, the derivative
    with respect to a static scale is `q - x / scale`, or q where `x` is clipped. Dynamic scales are
    constants for autograd.

    Args:
        x: a float tensor of any shape.
        quant: the quantized dtype, the granularity of the scales, the rounding mode and any static
            scales.

    Returns:
        A new tensor with the shape and dtype of `x`.

    Example:
        >>> x = torch.tensor([0.4, 1.6, 9.0], requires_grad=True)
        >>> out = fake_quantize(x, Quant(per="tensor", bits=3, scales=torch.tensor(1.0)))
        >>> out.tolist(), torch.autograd.grad(out.sum(), x)[0].tolist()
        ([0.0, 2.0, 3.0], [1.0, 1.0, 0.0])
    """
    attribute_values = get_quant_attributes(quant)
    return FAKE_QUANTIZE.call((x, quant.scales), attribute_values)[0]


QUANTIZE = QuantizingDispatcher(QuantizeOperator())
FAKE_QUANTIZE = Dispatcher(FakeQuantizeOperator())
