"""Runs an operator on the local shards of `DTensor`s."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..runtime.layouts import compute_contiguous_strides
from .chunked_reference import RowWiseOperator
from .gradients import needs_gradient
from .operator import Operator
from .schema import AttributeValues, Tensors


def is_distributed(tensor: object) -> bool:
    # `isinstance` would import DTensor, which takes half a second.
    return type(tensor) is not Tensor and type(tensor).__name__ == "DTensor"


def call_on_shards(
    operator: Operator, call: Callable[..., Tensors], tensors: Tensors, values: AttributeValues
) -> Sequence[Tensor]:
    """Run `call` on local tensors. The input is gathered on axes that `operator` cannot shard."""
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    x, mesh = tensors[0], tensors[0].device_mesh
    operands = operator.schema.unflatten_operands(tensors)
    attributes = operator.check(operands, operator.schema.unflatten_attributes(values))
    for declaration, tensor in zip(operator.schema.tensors, tensors, strict=True):
        if tensor is not None and not (is_distributed(tensor) and tensor.device_mesh == mesh):
            raise TypeError(
                f"{declaration.split()[1]} must be a DTensor on the input's mesh, {mesh}, got "
                f"{type(tensor).__name__}; see torch.distributed.tensor.distribute_tensor"
            )
    if operator.is_quantizing(attributes) and needs_gradient(tensors):
        raise RuntimeError(
            "a quantized result has no gradient, and a DTensor input requires one; call this "
            "under torch.no_grad(), or train with triton_ops.fake_quantize"
        )
    # For each mesh dimension, the shard axis of each operand, or None to gather all of them.
    shard_axes = [
        operator.get_shard_axes(operands, attributes, placement.dim % x.ndim)
        if type(placement) is Shard and isinstance(operator, RowWiseOperator)
        else None
        for placement in x.placements
    ]

    def get_placements(index: int, unsharded: Any) -> list[Any]:
        def get_placement(axis: int | None) -> Any:
            return unsharded if axis is None else Shard(axis)

        names = operator.operands.names
        return [get_placement(a.get(names[index])) if a else Replicate() for a in shard_axes]

    def to_local(index: int, tensor: Any) -> Tensor:
        # The backward pass of `redistribute` fails for a parameter that gets no gradient.
        if list(tensor.placements) != (placements := get_placements(index, Replicate())):
            tensor = tensor.redistribute(mesh, placements)
        # A replicated operand gets a partial gradient from each shard of the input.
        return tensor.to_local(grad_placements=get_placements(index, Partial()))

    def from_local(result: Tensor, shape: torch.Size) -> Tensor:
        placements, stride = get_placements(0, None), compute_contiguous_strides(shape)
        return DTensor.from_local(result.contiguous(), mesh, placements, shape=shape, stride=stride)

    results = call([t if t is None else to_local(i, t) for i, t in enumerate(tensors)], values)
    specs = operator.infer_result_specs(operands, attributes)
    return [from_local(t, torch.Size(spec.shape)) for t, spec in zip(results, specs, strict=True)]
