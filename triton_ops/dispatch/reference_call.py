"""Checks the flat arguments of a call, and runs the call on the PyTorch backend."""

from typing import Any

from torch import Tensor

from .chunked_reference import compute_chunked_results, should_chunk
from .gradients import needs_gradient
from .operator import Operator
from .schema import AttributeValues, Tensors
from .sharding import is_distributed


def check_call(operator: Operator, tensors: Tensors, values: AttributeValues) -> tuple[Any, Any]:
    """Return `tensors` as the operands' named tuple, and the checked attribute `values`."""
    schema = operator.schema
    for declaration, tensor in zip(schema.tensors, tensors, strict=False):
        if is_distributed(tensor):
            raise TypeError(
                f"{declaration.split()[1]} is a DTensor, which needs a DTensor as the input, and "
                "the public function rather than its autograd Function"
            )
    operands = schema.unflatten_operands(tensors)
    return operands, operator.check(operands, schema.unflatten_attributes(values))


def run_reference(operator: Operator, tensors: Tensors, values: AttributeValues) -> list[Tensor]:
    checked = check_call(operator, tensors, values)
    is_chunked = should_chunk(operator, tensors[0]) and not needs_gradient(tensors)
    results = is_chunked and compute_chunked_results(operator, *checked)
    return results or operator.apply_memory_format(operator.compute_reference(*checked), *checked)
