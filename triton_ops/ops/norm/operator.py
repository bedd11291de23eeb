"""Connects the argument checks, the reference and the plans."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...checks import FLOATS
from ...dispatch.chunked_reference import RowWiseOperator, ShardAxes
from ...dispatch.gradients import (
    get_first_tensor,
    reshape_with_copied_gradient,
    would_adopt_gradient,
)
from ...dispatch.operator import Specs
from ...dispatch.schema import Fields, Tensors
from ...epilogue.operator import Producer
from ...internals import TRITON_INSTALLED
from ...reference.scale_and_bias import get_scales_axes
from ...runtime.device import DeviceInfo
from ...runtime.plans import Plan
from ...runtime.precision import get_compute_dtype
from ...runtime.specs import TensorSpec
from . import reference
from .arguments import (
    FullAttributes,
    Normalization,
    NormAttributes,
    Operands,
    Results,
    Saved,
    StatsAttributes,
    check_norm,
    check_norm_with_stats,
    get_sum_dtype,
    split_shape,
)

if TRITON_INSTALLED:
    from ...epilogue.plan import Epilogue
    from .backward_plan import plan_backward
    from .forward_plan import plan_forward, plan_fused


_ADD_TENSORS = "input weight? bias? residual? input_bias? dequant_scales? row_scales?"
_ATTRIBUTES = "normalized_shape eps centred out_dtype any_weight_dtype"


class NormBase(RowWiseOperator[Operands, Any]):
    """The base of the norm operators, which save the normalized input and its row statistics."""

    operands = Fields(Operands, "x", "weight", "bias")
    saved = Fields(Saved, "summed", "stats", "weight")
    per_row: Sequence[str] = ("x", "residual", "row_scales", *Results._fields)

    @abstractmethod
    def get_normalization(self, attributes: Any) -> Normalization: ...

    def has_rows(self, name: str) -> bool:
        return name == "stats" or name in NormBase.per_row

    def count_col_axes(self, attributes: Any) -> int:
        return self.get_normalization(attributes).n_axes

    def get_shard_axes(self, operands: Operands, attributes: Any, axis: int) -> ShardAxes:
        if axis >= operands.x.ndim - self.get_normalization(attributes).n_axes:
            return None
        return {"x": axis, "residual": axis, **get_scales_axes(operands, axis, is_column=False)}

    def infer_auxiliary_specs(self, operands: Operands, attributes: Any) -> Specs:
        norm = self.get_normalization(attributes)
        rows, _ = split_shape(operands.x.shape, norm.n_axes)
        summed = self.results.unflatten(self.infer_result_specs(operands, attributes)).summed
        dtype = get_compute_dtype((summed or operands.x).dtype)
        return [TensorSpec((3 if norm.subtract_mean else 1, *rows), dtype)]

    def save_for_backward(self, ctx: Any, tensors: Tensors, outputs: Sequence[Tensor]) -> None:
        x, weight, _ = tensors
        ctx.save_for_backward(x, outputs[-1] if ctx.used_kernels else None, weight)

    def fill_saved_stats(self, saved: Any, attributes: Any) -> None:
        norm = self.get_normalization(attributes)
        saved.stats.copy_(reference.compute_saved_stats(saved.summed, norm))

    def plan_forward(
        self, device_info: DeviceInfo, operands: Operands, attributes: Any, specs: Specs
    ) -> Plan:
        outputs = dict(zip((*self.results.names, "stats"), specs, strict=False))
        norm = self.get_normalization(attributes)
        return plan_forward(device_info, self.operands.names, operands, norm, outputs)

    def plan_backward(
        self, device_info: DeviceInfo, grads: Results, saved: Any, attributes: Any, specs: Any
    ) -> Plan:
        names = [*(f"{name}_grad" for name in self.results.names), *self.saved.names]
        norm = self.get_normalization(attributes)
        plan = plan_backward(device_info, names, grads, saved, norm, specs)
        if saved.stats.is_contiguous():
            return plan

        # A saved-tensor hook has returned the statistics with other strides.
        def run(runtime_args: Any, *tensors: Any) -> Any:
            pairs = zip(names, tensors, strict=True)
            inputs = [t.contiguous() if name == "stats" else t for name, t in pairs]
            return plan.run(runtime_args, *inputs)

        return Plan(run)

    def compute_reference_gradients(
        self, grads: Results, saved: Saved, attributes: Any, grad_specs: Any
    ) -> Any:
        norm = self.get_normalization(attributes)
        return reference.compute_gradients(grads, saved, norm, grad_specs)

    def compute_gradients(
        self, ctx: Any, grads: Results, compute: Callable[..., Any], grad_specs: Any = None
    ) -> Any:
        grad_specs = grad_specs or ctx.grad_specs
        if grads.out is None:  # no other result depends on the weight or the bias
            grad_specs = grad_specs._replace(weight=None, bias=None)
        return compute(ctx, grads, grad_specs)


class LayerNormWithStatsOperator(NormBase):
    """As `layer_norm_with_stats`. It returns `(out, mean, variance)`."""

    name = "layer_norm_with_stats"
    argument_names, settings_type = "x scale? bias? epsilon begin_norm_axis", StatsAttributes
    results = Fields(Results, "out", "mean", "variance")

    def check(self, operands: Operands, attributes: StatsAttributes) -> StatsAttributes:
        return check_norm_with_stats(operands, attributes)

    def get_normalization(self, attributes: StatsAttributes) -> Normalization:
        return Normalization(-attributes.begin_norm_axis, attributes.epsilon, subtract_mean=True)

    def infer_result_specs(self, operands: Operands, attributes: StatsAttributes) -> Specs:
        x = operands.x
        statistic = TensorSpec(x.shape[: attributes.begin_norm_axis], get_compute_dtype(x.dtype))
        return [TensorSpec(x.shape, x.dtype), statistic, statistic]

    def compute_reference(
        self, operands: Operands, attributes: StatsAttributes
    ) -> Sequence[Tensor]:
        x, norm = operands.x, self.get_normalization(attributes)
        rows = reference.reshape_to_rows(x, norm.n_axes)
        out = reference.normalize(rows, operands.weight, operands.bias, norm)
        out = reshape_with_copied_gradient(out, x.shape)
        return [out.to(x.dtype), *reference.compute_statistics(rows)]


class NormOperator(NormBase, Producer[Operands, Any]):
    """As `layer_norm`, or with `centred=False` as `rms_norm`, by default over the last axis.

    `any_weight_dtype` allows a weight and a bias of any float dtype.
    """

    name, argument_names = "norm", f"input weight? bias? {_ATTRIBUTES}"
    settings_type: Any = NormAttributes
    results = Fields(Results, "out")

    def check(self, operands: Operands, attributes: NormAttributes) -> NormAttributes:
        return check_norm(operands, attributes, FLOATS)

    def get_public_name(self, attributes: NormAttributes) -> str:
        prefix = "add_" if "summed" in self.results.names else ""
        return f"{prefix}{'layer' if attributes.centred else 'rms'}_norm"

    def get_normalization(self, attributes: NormAttributes) -> Normalization:
        others: Any = attributes[len(NormAttributes._fields) :]  # the rest of `FullAttributes`
        n_axes = len(attributes.normalized_shape)
        return Normalization(n_axes, attributes.eps, attributes.centred, *others)

    def infer_result_specs(self, operands: Operands, attributes: NormAttributes) -> Specs:
        return [TensorSpec(operands.x.shape, attributes.out_dtype)]

    def compute_reference(self, operands: Operands, attributes: NormAttributes) -> Sequence[Tensor]:
        out, *others = self.compute_unrounded(operands, attributes)
        return [out.to(attributes.out_dtype), *others]

    def compute_unrounded(self, operands: Operands, attributes: NormAttributes) -> Sequence[Tensor]:
        x, norm = operands.x, self.get_normalization(attributes)
        rows = reference.reshape_to_rows(x, norm.n_axes)
        out = reference.normalize(rows, operands.weight, operands.bias, norm)
        return [reshape_with_copied_gradient(out, x.shape)]

    def plan_fused(
        self, device_info: DeviceInfo, operands: Operands, attributes: Any, epilogue: "Epilogue"
    ) -> Plan:
        specs = self.infer_result_specs(operands, attributes)
        outputs = dict(zip(self.results.names[1:], specs[1:], strict=True))
        norm = self.get_normalization(attributes)
        return plan_fused(device_info, self.operands.names, operands, norm, outputs, epilogue)


class OffsetNormOperator(NormOperator):
    """As `Norm`, with `weight_offset`."""

    name, settings_type = "offset_norm", FullAttributes
    argument_names = f"input weight? bias? {_ATTRIBUTES} weight_offset dropout_p"


class NormWithFloatsOperator(OffsetNormOperator):
    """A producer for `QuantizingOperator` that also returns the unquantized result."""

    name = "norm_with_floats"
    results = Fields(Results, "out", "floats")

    def infer_result_specs(self, operands: Operands, attributes: NormAttributes) -> Specs:
        return [*super().infer_result_specs(operands, attributes)] * 2

    def compute_unrounded(self, operands: Operands, attributes: NormAttributes) -> Sequence[Tensor]:
        (out,) = super().compute_unrounded(operands, attributes)
        return [(floats := out.to(attributes.out_dtype)).to(out.dtype), floats]


class AddNormOperator(NormOperator):
    """As `add_layer_norm` or `add_rms_norm`, with `Norm`'s attributes. Returns `(out, summed)`."""

    name, argument_names = "add_norm", f"{_ADD_TENSORS} {_ATTRIBUTES}"
    operands, saved = Fields(Operands, *Operands._fields[:-1]), Fields(Saved, *Saved._fields[:-1])
    results = Fields(Results, "out", "summed")

    def check(self, operands: Operands, attributes: NormAttributes) -> NormAttributes:
        return check_norm(operands, attributes, (*FLOATS, torch.int32))

    def infer_result_specs(self, operands: Operands, attributes: NormAttributes) -> Specs:
        x, dtype = operands.x, attributes.out_dtype
        sum_dtype = get_sum_dtype(x, operands.residual, dtype)
        return [TensorSpec(x.shape, dtype), TensorSpec(x.shape, sum_dtype)]

    def compute_unrounded(self, operands: Operands, attributes: NormAttributes) -> Sequence[Tensor]:
        _, summed = self.infer_result_specs(operands, attributes)
        norm = self.get_normalization(attributes)
        rows = reference.compute_pre_norm_sum(operands, norm, summed.dtype)
        stored = reference.round_straight_through(rows, summed.dtype)
        out = reference.normalize(stored, operands.weight, operands.bias, norm)
        out, rows = [reshape_with_copied_gradient(t, summed.shape) for t in (out, rows)]
        return [out, rows.to(summed.dtype)]

    def save_for_backward(self, ctx: Any, tensors: Tensors, outputs: Sequence[Tensor]) -> None:
        x, weight, _, residual, _, dequant_scales, row_scales, *seed = tensors
        (_, summed, *auxiliary), grad_specs = outputs, ctx.grad_specs
        saved_x = x if grad_specs.dequant_scales or grad_specs.row_scales else None
        stats = get_first_tensor(auxiliary)
        ctx.save_for_backward(summed, stats, weight, saved_x, dequant_scales, row_scales, *seed)
        # The input and the residual may have the same gradient, which is then written once.
        ctx.shares_gradient = (
            dequant_scales is None
            and row_scales is None
            and get_first_tensor(seed) is None
            and grad_specs.x is not None
            and grad_specs.residual is not None
            and x.dtype == residual.dtype
            and not (would_adopt_gradient(x) or would_adopt_gradient(residual))
        )

    def compute_gradients(
        self, ctx: Any, grads: Results, compute: Callable[..., Any], grad_specs: Any = None
    ) -> Any:
        if not ctx.shares_gradient:
            return super().compute_gradients(ctx, grads, compute)
        grad_specs = ctx.grad_specs._replace(residual=None)
        gradients = super().compute_gradients(ctx, grads, compute, grad_specs)
        return gradients._replace(residual=gradients.x)


class FullAddNormOperator(AddNormOperator):
    """As `AddNorm`, with `weight_offset`, and with `dropout_p` and its seed."""

    name, settings_type = "full_add_norm", FullAttributes
    operands, saved = Fields(Operands), Fields(Saved)
    argument_names = f"{_ADD_TENSORS} seed? {_ATTRIBUTES} weight_offset dropout_p"
    per_row = ()  # the dropout mask depends on the row index
