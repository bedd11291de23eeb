"""Wraps an operator so that the epilogue of its forward kernel quantizes the first result."""

import functools
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..dispatch.dispatcher import Dispatcher
from ..dispatch.gradient_guard import GradientGuardTensor, guard_results
from ..dispatch.operator import Operator, Specs
from ..dispatch.schema import AttributeValues, Fields, Schema, Tensors
from ..internals import TRITON_INSTALLED
from ..runtime.device import DeviceInfo
from ..runtime.plans import Plan
from ..runtime.specs import TensorSpec
from . import reference
from .quant_spec import (
    Quant,
    Quantized,
    QuantSpec,
    check_quant_shape,
    check_quant_spec,
    compute_scales_shape,
    get_quant_attributes,
)

if TRITON_INSTALLED:
    from .plan import Epilogue, plan_quantized


QUANT_ARGUMENT_NAMES = "dtype per axis group_size bits rounding"  # for the fields of `QuantSpec`


class Producer[Operands, Attributes](Operator[Operands, Attributes]):
    """An operator whose forward kernel can quantize its first result."""

    @abstractmethod
    def compute_unrounded(self, operands: Operands, attributes: Attributes) -> Sequence[Tensor]:
        """Return the results of `compute_reference`, with the first in the compute dtype."""

    @abstractmethod
    def plan_fused(
        self, device_info: DeviceInfo, operands: Any, attributes: Any, epilogue: "Epilogue"
    ) -> Plan:
        """Return a plan that takes `(out, scales, *operands)` and returns the other results."""


class NonDifferentiableOperator[Operands, Attributes](Operator[Operands, Attributes]):
    """An operator whose last tensor is `static_scales`, and last attributes are a `QuantSpec`."""

    has_gradient = False

    def is_quantizing(self, attributes: Any) -> bool:
        return True

    def plan_backward(self, *args: Any, **kwargs: Any) -> Plan:
        raise RuntimeError(f"{self.name} has no gradient")


class QuantizingDispatcher(Dispatcher):
    def call_quantized(self, tensors: Tensors, values: AttributeValues, quant: Quant) -> Any:
        """Return a tuple of a `Quantized` and the producer's other results."""
        values, scales = (*values, *get_quant_attributes(quant)), quant.scales
        qdata, *others = self.call((*tensors, scales), values)
        if scales is None:
            others, scales = others[:-1], others[-1]
        else:
            if scales.requires_grad or (quant.per == "tensor" and scales.ndim):
                scales = scales.detach().reshape(() if quant.per == "tensor" else scales.shape)
            if isinstance(qdata, GradientGuardTensor) and qdata.error_node is not None:
                results = qdata.qdata, scales
                _, scales = guard_results(results, qdata.error_node, self.operator.guards_scales)
        return Quantized(qdata, scales), *others


class QuantizingOperands(NamedTuple):
    producer: Any
    static_scales: Tensor | None


class QuantizingAttributes(NamedTuple):
    producer: Any
    quant_spec: QuantSpec


class _QuantizingSchema(Schema):
    """The arguments of `producer`, followed by `static_scales` and the fields of `QuantSpec`."""

    def __init__(self, producer: Schema) -> None:
        self.producer, self.tensors = producer, (*producer.tensors, "Tensor? static_scales")
        quant_attributes = Fields(QuantSpec).declare(QUANT_ARGUMENT_NAMES.split())
        self.attributes = producer.attributes + quant_attributes

    def unflatten_operands(self, tensors: Tensors) -> QuantizingOperands:
        return QuantizingOperands(self.producer.unflatten_operands(tensors[:-1]), tensors[-1])

    def unflatten_attributes(self, attribute_values: AttributeValues) -> QuantizingAttributes:
        count = len(self.producer.attributes)
        attributes = self.producer.unflatten_attributes(attribute_values[:count])
        return QuantizingAttributes(attributes, QuantSpec(*attribute_values[count:]))

    def flatten_attributes(self, attributes: QuantizingAttributes) -> AttributeValues:
        return (*attributes.producer, *attributes.quant_spec)


class QuantizingOperator(NonDifferentiableOperator[QuantizingOperands, QuantizingAttributes]):
    """Returns the quantized values, the other results of `producer`, and any dynamic scales."""

    def __init__(self, producer: Producer) -> None:
        self.producer, self.name = producer, f"{producer.name}_quantized"
        self.operands = self.saved = producer.operands
        self.schema = _QuantizingSchema(producer.schema)

    def has_rows(self, name: str) -> bool:
        return name == "static_scales" or self.producer.has_rows(name)

    def get_public_name(self, attributes: QuantizingAttributes) -> str:
        return f"{self.producer.get_public_name(attributes.producer)}, quantized"

    def check(self, operands: QuantizingOperands, attributes: QuantizingAttributes) -> Any:
        (inputs, static_scales), quant_spec = operands, check_quant_spec(attributes.quant_spec)
        checked = self.producer.check(inputs, attributes.producer)
        out, *_ = self.producer.infer_result_specs(inputs, checked)
        check_quant_shape(quant_spec, out.shape, static_scales, inputs.x.device)
        return QuantizingAttributes(checked, quant_spec)

    def infer_result_specs(self, operands: QuantizingOperands, attributes: Any) -> Specs:
        out, *others = self.producer.infer_result_specs(operands.producer, attributes.producer)
        if operands.static_scales is None:
            shape = compute_scales_shape(attributes.quant_spec, out.shape)
            others.append(TensorSpec(shape, torch.float32))
        return [TensorSpec(out.shape, attributes.quant_spec.dtype), *others]

    def compute_reference(self, operands: QuantizingOperands, attributes: Any) -> list[Tensor]:
        out, *others = self.producer.compute_unrounded(operands.producer, attributes.producer)
        qdata, *scales = reference.quantize(out, operands.static_scales, attributes.quant_spec)
        return [qdata, *others, *scales]

    def plan_forward(
        self, device_info: DeviceInfo, operands: QuantizingOperands, attributes: Any, specs: Specs
    ) -> Plan:
        (inputs, static_scales), (producer_attributes, quant_spec) = operands, attributes
        fuse = functools.partial(self.producer.plan_fused, device_info, inputs, producer_attributes)
        return plan_quantized(device_info, fuse, quant_spec, specs[0], static_scales)
