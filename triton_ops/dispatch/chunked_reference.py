"""Runs the reference of a row-wise operator on a CPU in chunks of rows.

Its float32 copies of 16-bit tensors then stay in the cache, and add little to the peak memory.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..runtime.precision import can_read_values
from ..runtime.specs import TensorSpec
from .operator import Operator
from .schema import Tensors

ELEMENTS_PER_THREAD = 2**17
MIN_CHUNKS = 4
type ShardAxes = dict[str, int | None] | None


class RowWiseOperator[Operands, Attributes](Operator[Operands, Attributes]):
    """An operator with independent rows, which can be split into chunks or DTensor shards."""

    per_row: Sequence[str]  # the tensors whose leading axes are the rows; empty disables chunking

    def has_rows(self, name: str) -> bool:
        return name in self.per_row

    def prefers_function(self, tensors: Tensors) -> bool:
        return should_chunk(self, tensors[0])

    def count_col_axes(self, attributes: Attributes) -> int:
        """Return how many trailing axes of the input are columns."""
        return 1

    def get_row_axis(
        self, name: str, shape: Sequence[int], axis: int, rank: int, attributes: Attributes
    ) -> int | None:
        """Return the axis of tensor `name` along `axis` of a result of `rank`, if it has one."""
        return axis if name in self.per_row else None

    def get_shard_axes(self, operands: Operands, attributes: Attributes, axis: int) -> ShardAxes:
        """Return the axis on which to shard each operand when the input is sharded on `axis`.

        Other operands are replicated, and the results are sharded like the input. A return value
        of None gathers the input instead.
        """
        return None


def _count_chunk_elements() -> int:
    return ELEMENTS_PER_THREAD * torch.get_num_threads()


def _is_half(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16)


def should_chunk(operator: Operator, x: Any) -> bool:
    if not (_is_half(x) and can_read_values(x) and x.ndim > 1):
        return False
    is_large = x.numel() >= MIN_CHUNKS * _count_chunk_elements()
    return is_large and isinstance(operator, RowWiseOperator) and bool(operator.per_row)


class _Chunk(NamedTuple):
    """The range from `start` to `start + length` along `axis` of a result of `rank`."""

    operator: RowWiseOperator
    attributes: Any
    rank: int
    axis: int
    start: int
    length: int

    def find_axis(self, name: str, value: Any) -> int | None:
        if value is None or math.prod(value.shape) == 1:
            return None
        return self.operator.get_row_axis(name, value.shape, self.axis, self.rank, self.attributes)

    def narrow(self, name: str, value: Any) -> Any:
        """Return this chunk of the tensor or spec `value`, or all of it if it has no rows."""
        if (axis := self.find_axis(name, value)) is None:
            return value
        if isinstance(value, TensorSpec):
            shape = (*value.shape[:axis], self.length, *value.shape[axis + 1 :])
            return TensorSpec(shape, value.dtype)
        return value.narrow(axis, self.start, self.length)

    def narrow_fields(self, values: Any) -> Any:
        """Narrow each field. Tensors without rows become float32, to accumulate their gradients."""
        pairs = [(self.narrow(name, value), value) for name, value in values._asdict().items()]
        return type(values)(*[t.float() if t is full and _is_half(t) else t for t, full in pairs])


def _split_rows(operator: Any, shape: Sequence[int], attributes: Any) -> list[_Chunk]:
    """Return the chunks along the longest row axis of `shape`, or none if its size is 1."""
    rows = shape[: len(shape) - operator.count_col_axes(attributes)]
    size = max(rows, default=1)
    step = max(_count_chunk_elements() * size // max(math.prod(shape), 1), 1)
    return [
        _Chunk(operator, attributes, len(shape), rows.index(size), start, min(step, size - start))
        for start in range(0, size if size > 1 else 0, step)
    ]


def compute_chunked_results(operator: Operator, operands: Any, attributes: Any) -> list[Tensor]:
    """Return the results, or an empty list if the rows cannot be split."""
    specs = operator.infer_result_specs(operands, attributes)
    chunks = _split_rows(operator, specs[0].shape, attributes)
    results = [spec.make_empty(operands[0]) for spec in specs] if chunks else []
    for chunk in chunks:
        chunk_results = operator.compute_reference(chunk.narrow_fields(operands), attributes)
        for name, out, values in zip(operator.results.names, results, chunk_results, strict=False):
            chunk.narrow(name, out).copy_(values)
    return results


def compute_chunked_gradients(
    operator: Operator, grads: Any, saved: Any, attributes: Any, grad_specs: Any
) -> list[Tensor | None]:
    """Return the operands' gradients, or an empty list if the rows cannot be split."""
    chunks = _split_rows(operator, grads.out.shape, attributes)
    # The gradient of a result without rows would be counted once for each chunk.
    used_grads = [(name, grad) for name, grad in grads._asdict().items() if grad is not None]
    if not chunks or any(chunks[0].find_axis(*item) is None for item in used_grads):
        return []
    totals: dict[str, Any] = dict.fromkeys(grad_specs._fields)
    for chunk in chunks:
        chunk_grads, inputs, specs = map(chunk.narrow_fields, (grads, saved, grad_specs))
        gradients = operator.compute_reference_gradients(chunk_grads, inputs, attributes, specs)
        for (name, spec), gradient in zip(grad_specs._asdict().items(), gradients, strict=True):
            if chunk.find_axis(name, spec) is not None:
                totals[name] = spec.make_empty(grads.out) if totals[name] is None else totals[name]
                chunk.narrow(name, totals[name]).copy_(gradient)
            elif gradient is not None:
                totals[name] = gradient if totals[name] is None else totals[name] + gradient
    return list(totals.values())
