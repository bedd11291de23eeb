"""The argument checks and pointwise functions of `scale` and `div_scale`."""

import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...checks import FLOATS, INTEGERS, check_choice, check_operand, check_tensor
from ...dispatch.dynamic_scalars import CastsScalars
from ...dispatch.schema import AttributeValues, Fields, Tensors
from ...internals import TRITON_INSTALLED
from ...pointwise.function import PointwiseFunction
from ...pointwise.operator import PointwiseOperator
from ...runtime.precision import get_compute_dtype
from ...runtime.runtime_args import make_scalar_getter
from . import reference

if TRITON_INSTALLED:
    from . import kernels

_REALS = (int, float, numbers.Real, torch.SymInt, torch.SymFloat)
MODES = ("s*x+b", "s*(x+b)", "x/s")
# Complex tensors reach the operator as real views, but are listed for the error message.
DTYPES = (torch.bool, *INTEGERS, *FLOATS, torch.complex64, torch.complex128)


class Operands(NamedTuple):
    x: Tensor
    scale_real: Tensor | None = None
    scale_imag: Tensor | None = None


class Attributes(NamedTuple):
    scale: complex = 1.0
    bias: complex = 0.0
    mode: str = "s*x+b"
    is_complex: bool = False


def _cast_scalar(name: str, value: Any, dtype: torch.dtype, is_complex: bool) -> Any:
    """Cast `value` to `dtype` as Paddle does, except that floats keep double precision."""
    if not isinstance(value, (*_REALS, numbers.Complex)):
        raise TypeError(f"{name} must be a Python number, got {type(value).__name__}")
    if is_complex:
        return complex(value)
    if not isinstance(value, _REALS):
        value = value.real
    if dtype.is_floating_point:
        return float(value)
    if dtype == torch.bool:
        return int(value != 0)
    if not -(2**63) <= value < 2**63:
        raise ValueError(f"{name} must fit an int64 when x is {dtype}, got {value!r}")
    limits = torch.iinfo(dtype)
    return (int(value) - limits.min) % 2**limits.bits + limits.min


def _make_function(dtype: torch.dtype, attributes: Attributes, direction: str) -> PointwiseFunction:
    scale, bias = attributes.scale, attributes.bias
    scalars: dict[str, Any] = {"number_real": scale.real, "bias_real": bias.real}
    if dtype.is_floating_point:
        prefix, dtype = "complex" if attributes.is_complex else "real", get_compute_dtype(dtype)
        scale_getter = make_scalar_getter("scale", scale.real)
        scalars = {"number_real": scale_getter, "number_imag": scale.imag}
        scalars |= {"bias_real": make_scalar_getter("bias", bias.real), "bias_imag": bias.imag}
    else:
        prefix = "bool" if dtype == torch.bool else "integer"
        dtype = torch.int64 if dtype == torch.int64 else torch.int32
    function = getattr(kernels, f"{prefix}_{direction}")
    return PointwiseFunction(function, dtype, scalars, {"MODE": attributes.mode})


class ScaleOperator(CastsScalars, PointwiseOperator[Operands, Attributes]):
    """As `scale`, where `mode` is "s*x+b" or "s*(x+b)", or as `div_scale`, where it is "x/s".

    `scale_real` and `scale_imag`, if not None, replace the scalar `scale`. With `is_complex`, x and
    the result are `torch.view_as_real` views.
    """

    name, argument_names = "scale", "x scale_real? scale_imag? scale bias mode is_complex"
    operands, settings_type = Fields(Operands), Attributes
    dynamic_scalars = ("scale", "bias")

    def check(self, operands: Operands, attributes: Attributes) -> Attributes:
        (x, *parts), (number, bias, mode, is_complex) = operands, attributes
        check_tensor("x", x, (torch.float32, torch.float64) if is_complex else DTYPES)
        if x.is_complex() or (is_complex and x.shape[-1:] != (2,)):
            raise ValueError(
                f"x must be the `torch.view_as_real` of a complex tensor, got {x.dtype} {x.shape}"
            )
        for part in parts:
            check_operand("scale", part, x, (torch.bool, *INTEGERS, *FLOATS), (), allow_scalar=True)
        check_choice("mode", mode, MODES)
        scale = _cast_scalar("scale", number, x.dtype, is_complex)
        if mode == "x/s" and x.dtype in INTEGERS and scale == 0:
            raise ValueError(f"integer division by zero: scale {number!r} is 0 as a {x.dtype}")
        bias = _cast_scalar("bias", bias, x.dtype, is_complex)
        return Attributes(scale, bias, mode, bool(is_complex))

    def may_reuse_plans(self, values: AttributeValues) -> bool:
        attributes = Attributes(*values)  # 0.0 and -0.0 are equal as keys, but not as divisors
        return attributes.mode != "x/s" or attributes.scale != 0

    def compute_result_shape(self, operands: Operands, attributes: Attributes) -> Sequence[int]:
        return operands.x.shape

    def align_shape(self, name: str, shape: Sequence[int], rank: int, attributes: Any) -> Any:
        return [1] * rank if name.startswith("scale") else shape

    def keeps_memory_order(self, attributes: Attributes) -> bool:
        return not attributes.is_complex  # the real and imaginary parts must stay adjacent

    def compute_reference(self, operands: Operands, attributes: Attributes) -> Sequence[Tensor]:
        return [reference.compute_forward(operands, *attributes)]

    def get_forward_function(self, operands: Operands, attributes: Attributes) -> PointwiseFunction:
        return _make_function(operands.x.dtype, attributes, "forward")

    def save_for_backward(self, ctx: Any, tensors: Tensors, outputs: Sequence[Tensor]) -> None:
        (x, *parts), specs = tensors, ctx.grad_specs
        ctx.save_for_backward(x if specs.scale_real or specs.scale_imag else None, *parts)

    def get_backward_function(
        self, grads: Any, saved: Operands, attributes: Attributes, grad_specs: Any
    ) -> PointwiseFunction:
        return _make_function(grads.out.dtype, attributes, "backward")
