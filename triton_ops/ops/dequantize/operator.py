"""The argument checks, references and pointwise functions of the dequantize operators."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...checks import (
    FLOATS,
    FP8,
    INTEGERS,
    check_axis,
    check_choice,
    check_int,
    check_number,
    check_operand,
    check_shape,
    check_tensor,
)
from ...dispatch.operator import Specs
from ...dispatch.schema import INFERRED, Fields, Tensors
from ...internals import TRITON_INSTALLED
from ...pointwise.function import PointwiseFunction
from ...pointwise.operator import PointwiseOperator
from ...runtime.precision import as_scalar, get_compute_dtype
from ...runtime.specs import TensorSpec

if TRITON_INSTALLED:
    from . import kernels


class Operands(NamedTuple):
    x: Tensor
    scales: Tensor
    second_scale: Tensor | None = None


class MaxAbsAttributes(NamedTuple):
    out_dtype: torch.dtype = INFERRED
    max_range: float = 127.0


class ChannelAttributes(NamedTuple):
    out_dtype: torch.dtype = INFERRED
    quant_bits: tuple[int, ...] = (8,)
    axis: int = 0


class DequantizeAttributes(NamedTuple):
    out_dtype: torch.dtype = torch.float32


class _DequantizeOperator(PointwiseOperator[Operands, Any]):
    """`x * scales * second_scale / qmax`."""

    operands = Fields(Operands, "x", "scales")

    @abstractmethod
    def get_qmax(self, attributes: Any) -> float: ...

    def get_group_size(self, shape: Sequence[int], scales: Tensor) -> int:
        """Return how many adjacent columns of `shape` share a scale, or 1 if `scales` broadcast."""
        return 1

    def _check_operands(self, operands: Operands, scales_name: str, out_dtype: Any) -> torch.dtype:
        x, scales, _ = operands
        check_tensor("x", x, (*FLOATS, *FP8, *INTEGERS))
        check_tensor(scales_name, scales, FLOATS, x.device)
        check_choice("out_dtype", out_dtype, (None, *FLOATS))
        return out_dtype or (x.dtype if x.dtype in FLOATS else scales.dtype)

    def _get_factor(self, attributes: Any) -> Any:
        if not (qmax := self.get_qmax(attributes)):
            return math.inf
        if self.dynamic_scalars:
            return lambda runtime_args: 1 / runtime_args.scalars.get("max_range", qmax)
        return 1 / qmax

    def _get_compute_dtype(self, tensors: Sequence[Any], attributes: Any) -> torch.dtype:
        return get_compute_dtype(attributes.out_dtype, *[t.dtype for t in tensors if t is not None])

    def align_shape(self, name: str, shape: Sequence[int], rank: int, attributes: Any) -> Any:
        return shape if name in ("x", "out") else [1] * rank

    def infer_contiguous_specs(self, operands: Operands, attributes: Any) -> Specs:
        return [TensorSpec(operands.x.shape, attributes.out_dtype)]

    def make_views(self, fields: Any, shape: Sequence[int], attributes: Any, operands: Any) -> Any:
        views = super().make_views(fields, shape, attributes, operands)
        if (size := self.get_group_size(shape, operands.scales)) == 1:
            return views
        return {name: view and view.split_groups(shape[-1], size) for name, view in views.items()}

    def compute_reference(self, operands: Operands, attributes: Any) -> Sequence[Tensor]:
        (x, scales, second), dtype = operands, self._get_compute_dtype(operands, attributes)
        aligned = scales.reshape(self.align_shape("scales", scales.shape, x.ndim, attributes))
        factor = aligned.to(dtype) * (1 / as_scalar(self.get_qmax(attributes))).to(dtype)
        factor = factor if second is None else factor * second.reshape(()).to(dtype)
        if (size := self.get_group_size(x.shape, scales)) > 1:
            groups = x.to(dtype).unflatten(-1, (scales.shape[-1], size))
            return [(groups * factor[..., None]).flatten(-2).to(attributes.out_dtype)]
        return [(x.to(dtype) * factor).to(attributes.out_dtype)]

    def get_forward_function(self, operands: Operands, attributes: Any) -> PointwiseFunction:
        dtype, factor = self._get_compute_dtype(operands, attributes), self._get_factor(attributes)
        return PointwiseFunction(kernels.dequantize_forward, dtype, {"factor": factor})

    def save_for_backward(self, ctx: Any, tensors: Tensors, outputs: Sequence[Tensor]) -> None:
        (x, *scales), grad_specs = tensors, ctx.grad_specs
        if grad_specs.x and x.dtype in FP8:  # autograd casts a gradient to its input's dtype
            ctx.grad_specs = grad_specs._replace(x=TensorSpec(x.shape, torch.float32))
        ctx.save_for_backward(x if grad_specs.scales or grad_specs.second_scale else None, *scales)

    def get_backward_function(
        self, grads: Any, saved: Operands, attributes: Any, grad_specs: Any
    ) -> PointwiseFunction:
        dtype = self._get_compute_dtype((*saved, *grad_specs), attributes)
        scalars = {"factor": self._get_factor(attributes)}
        return PointwiseFunction(kernels.dequantize_backward, dtype, scalars)


class FakeDequantizeMaxAbsOperator(_DequantizeOperator):
    """As `fake_dequantize_max_abs`."""

    name = "fake_dequantize_max_abs"
    argument_names, settings_type = "x scale out_dtype max_range", MaxAbsAttributes
    dynamic_scalars = ("max_range",)

    def check(self, operands: Operands, attributes: MaxAbsAttributes) -> MaxAbsAttributes:
        out_dtype = self._check_operands(operands, "scale", attributes.out_dtype)
        check_shape("scale", operands.scales, (1,), allow_scalar=True)
        return MaxAbsAttributes(out_dtype, check_number("max_range", attributes.max_range))

    def get_qmax(self, attributes: MaxAbsAttributes) -> float:
        return attributes.max_range


class FakeChannelWiseDequantizeMaxAbsOperator(_DequantizeOperator):
    """As `fake_channel_wise_dequantize_max_abs`, with the scales along `axis`."""

    name = "fake_channel_wise_dequantize_max_abs"
    argument_names = "x scales second_scale? out_dtype quant_bits axis"
    operands, settings_type = Fields(Operands), ChannelAttributes

    def check(self, operands: Operands, attributes: ChannelAttributes) -> ChannelAttributes:
        (x, scales, second), (out_dtype, bits, axis) = operands, attributes
        out_dtype = self._check_operands(operands, "scales", out_dtype)
        check_operand("scales[1]", second, x, FLOATS, (1,), allow_scalar=True)
        axis_name = "quant_axis" if second is None else "x_num_col_dims"
        axis = check_axis(axis_name, axis, x)
        if scales.numel() != x.shape[axis] or sum([size != 1 for size in scales.shape]) > 1:
            raise ValueError(
                f"scales must be a vector of {x.shape[axis]} values, the size of x along "
                f"{axis_name}={axis}, got {scales.numel()} in shape {list(scales.shape)}"
            )
        bits = tuple(bits) if isinstance(bits, (tuple, list)) else (bits,)
        n_scales = 1 if second is None else 2
        if len(bits) != n_scales or not all(2 <= check_int("quant_bits", n) <= 64 for n in bits):
            raise ValueError(
                f"quant_bits must have a number from 2 to 64 for each of the {n_scales} scales, "
                f"got {list(bits)}"
            )
        return ChannelAttributes(out_dtype, bits, axis)

    def get_qmax(self, attributes: ChannelAttributes) -> float:
        return math.prod([2.0 ** (bits - 1) - 1 for bits in attributes.quant_bits])

    def align_shape(self, name: str, shape: Sequence[int], rank: int, attributes: Any) -> Any:
        if name == "scales":
            return [math.prod(shape) if axis == attributes.axis else 1 for axis in range(rank)]
        return super().align_shape(name, shape, rank, attributes)


def reject_ambiguous_groups(values: Any, scales: Any) -> None:
    has_lower_rank = 0 < getattr(scales, "ndim", 0) < getattr(values, "ndim", 0)
    if has_lower_rank and scales.shape[-1] not in (1, values.shape[-1]):
        raise ValueError(
            f"scales of shape {list(scales.shape)} do not broadcast to values of shape "
            f"{list(values.shape)}; give scales the rank of values, as in "
            "scales[:, None] for rows or scales[None] for groups of columns"
        )


class DequantizeOperator(_DequantizeOperator):
    """As `dequantize`."""

    name = "dequantize"
    argument_names, settings_type = "values scales out_dtype", DequantizeAttributes

    def check(self, operands: Operands, attributes: DequantizeAttributes) -> DequantizeAttributes:
        values, scales, _ = operands
        check_tensor("values", values, (*FLOATS, *FP8, *INTEGERS))
        check_tensor("scales", scales, FLOATS, values.device)
        check_choice("out_dtype", attributes.out_dtype, FLOATS)
        shape = list(values.shape)
        if (size := self.get_group_size(shape, scales)) > 1:
            shape[-1] = shape[-1] // size
        pairs = zip(reversed(scales.shape), reversed(shape), strict=False)
        if scales.ndim > values.ndim or any(n != 1 and n != full for n, full in pairs):
            raise ValueError(
                f"scales must broadcast to the shape of values, {list(values.shape)}, or to it "
                f"with a divisor of its last size, got {list(scales.shape)}"
            )
        return attributes

    def check_public_call(self, operands: Operands, attributes: Any) -> None:
        reject_ambiguous_groups(operands.x, operands.scales)

    def get_qmax(self, attributes: DequantizeAttributes) -> float:
        return 1

    def get_group_size(self, shape: Sequence[int], scales: Tensor) -> int:
        n_groups = scales.shape[-1] if scales.ndim and len(shape) else 1
        return max(shape[-1] // n_groups, 1) if n_groups > 1 and shape[-1] % n_groups == 0 else 1

    def align_shape(self, name: str, shape: Sequence[int], rank: int, attributes: Any) -> Any:
        return shape  # broadcasts as in PyTorch

    def keeps_memory_order(self, attributes: DequantizeAttributes) -> bool:
        return False
