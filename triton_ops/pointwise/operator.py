"""The base of an operator that computes each element from the same elements of its operands."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..checks import FLOATS, check_number, check_tensor, get_parameter_dtypes
from ..dispatch.chunked_reference import RowWiseOperator
from ..dispatch.gradients import get_first_tensor, make_zero_placeholder
from ..dispatch.operator import Specs
from ..internals import TRITON_INSTALLED
from ..runtime.device import DeviceInfo
from ..runtime.layouts import find_dense_axis
from ..runtime.plans import Plan
from ..runtime.precision import get_compute_dtype
from ..runtime.specs import TensorSpec
from .function import PointwiseFunction, get_parameter_names
from .iteration_space import make_view

if TRITON_INSTALLED:
    from .plan import plan_map


class PointwiseOperator[Operands, Attributes](RowWiseOperator[Operands, Attributes]):
    """An operator whose operands broadcast as in PyTorch. Broadcast gradients are summed for it.

    A subclass defines `name`, `operands`, `settings_type`, `in_pytorch` and two jit functions, as
    docs/examples/soft_cap.py shows. Both functions take operands and float attributes by name, and
    other attributes and `FAST` as uppercase constants. `backward_kernel` also takes `out_grad`,
    and returns a gradient for each operand. The other methods are optional overrides.
    """

    forward_kernel: Any
    backward_kernel: Any
    per_row = ("out",)  # `get_row_axis` finds the others

    def in_pytorch(self, operands: Operands, attributes: Attributes) -> Tensor:
        """Return the result in PyTorch. `operands` are already in the compute dtype."""
        raise NotImplementedError

    def check(self, operands: Any, attributes: Any) -> Any:
        x = operands[0]
        for declaration, tensor in zip(self.schema.tensors, operands, strict=True):
            schema_type, name = declaration.split()
            if tensor is not None or schema_type == "Tensor":
                dtypes = FLOATS if tensor is x else get_parameter_dtypes(x.dtype)
                check_tensor(name, tensor, dtypes, None if tensor is x else x.device)
        self.compute_result_shape(operands, attributes)
        floats = [name for name, cls in type(attributes).__annotations__.items() if cls is float]
        return attributes._replace(**{n: check_number(n, getattr(attributes, n)) for n in floats})

    def compute_result_shape(self, operands: Any, attributes: Any) -> Sequence[int]:
        pairs = zip(operands._fields, operands, strict=True)
        shapes = {name: tensor.shape for name, tensor in pairs if tensor is not None}
        rank = max(map(len, shapes.values()))
        aligned = [self.align_shape(n, sizes, rank, attributes) for n, sizes in shapes.items()]
        shape = list(aligned[0])
        for sizes in aligned[1:]:
            for axis, size in enumerate(sizes):
                if shape[axis] == 1:
                    shape[axis] = size
                elif size != 1 and size != shape[axis]:
                    raise ValueError(
                        f"{' and '.join(shapes)} cannot broadcast: their shapes "
                        f"{_format_shapes(shapes.values())} align as {_format_shapes(aligned)}"
                    )
        return tuple(shape)

    def align_shape(self, name: str, shape: Sequence[int], rank: int, attributes: Any) -> Any:
        """Return the `shape` of tensor `name`, with a size of 1 for each missing result axis."""
        return (*[1] * (rank - len(shape)), *shape)

    def has_rows(self, name: str) -> bool:
        return True

    def get_row_axis(
        self, name: str, shape: Sequence[int], axis: int, rank: int, attributes: Any
    ) -> int | None:
        sizes = self.align_shape(name, shape, rank, attributes)
        return _find_unaligned_axis(shape, (*[1] * (rank - len(sizes)), *sizes), axis)

    def keeps_memory_order(self, attributes: Any) -> bool:
        """Whether the results keep a channels-last or transposed layout of the first operand."""
        return True

    def infer_contiguous_specs(self, operands: Any, attributes: Any) -> Specs:
        """Return the shapes and dtypes of the results, without a memory format."""
        return [TensorSpec(self.compute_result_shape(operands, attributes), operands[0].dtype)]

    def compute_reference(self, operands: Any, attributes: Any) -> Sequence[Tensor]:
        dtype = operands[0].dtype
        upcast = [t if t is None else t.to(get_compute_dtype(dtype)) for t in operands]
        return [self.in_pytorch(self.operands.tuple_type(*upcast), attributes).to(dtype, copy=True)]

    def get_forward_function(self, operands: Any, attributes: Any) -> PointwiseFunction:
        return _make_function(self.forward_kernel, operands[0].dtype, attributes)

    def get_backward_function(
        self, grads: Any, saved: Any, attributes: Any, grad_specs: Any
    ) -> PointwiseFunction:
        return _make_function(self.backward_kernel, grads.out.dtype, attributes)

    def compute_reference_gradients(
        self, grads: Any, saved: Any, attributes: Any, grad_specs: Any
    ) -> Any:
        """A subclass can save None for the first operand if the result is linear in it."""
        x, *others = saved
        saved = (make_zero_placeholder(grads.out) if x is None else x, *others)
        return super().compute_reference_gradients(grads, saved, attributes, grad_specs)

    def make_views(self, fields: Any, shape: Sequence[int], attributes: Any, operands: Any) -> Any:
        """Map each name in `fields` to its `View`. In backward, `operands` is the saved tuple."""
        views = dict.fromkeys(fields._fields)
        for name, t in fields._asdict().items():
            if t is not None:
                views[name] = make_view(t, self.align_shape(name, t.shape, len(shape), attributes))
        return views

    def _find_dense_axis(self, tensor: Tensor, rank: int, attributes: Any) -> int | None:
        is_kept = tensor.ndim == rank and self.keeps_memory_order(attributes)
        return find_dense_axis(tensor) if is_kept else None

    def _set_dense_axis(self, specs: Any, axis: int | None, rank: int, attributes: Any) -> Any:
        """Return the named tuple `specs`, with the result's `axis` innermost where they have it."""
        if axis is None:
            return specs
        updated = []
        for name, spec in zip(specs._fields, specs, strict=True):
            dense_axis = spec and self.get_row_axis(name, spec.shape, axis, rank, attributes)
            updated.append(spec and spec._replace(dense_axis=dense_axis))
        return type(specs)(*updated)

    def infer_result_specs(self, operands: Any, attributes: Any) -> Specs:
        specs = self.infer_contiguous_specs(operands, attributes)
        rank = len(specs[0].shape)
        axis, count = self._find_dense_axis(operands[0], rank, attributes), len(specs)
        return self._set_dense_axis(self.results.unflatten(specs), axis, rank, attributes)[:count]

    def apply_memory_format(self, results: Any, operands: Any, attributes: Any) -> list[Tensor]:
        if self._find_dense_axis(operands[0], results[0].ndim, attributes) is None:
            return super().apply_memory_format(results, operands, attributes)
        specs = self.infer_result_specs(operands, attributes)
        return [
            out if out.stride() == spec.strides else spec.make_empty(out).copy_(out)
            for out, spec in zip(results, specs, strict=True)
        ]

    def plan_forward(
        self, device_info: DeviceInfo, operands: Any, attributes: Any, specs: Specs
    ) -> Plan:
        shape = specs[0].shape
        inputs = self.make_views(operands, shape, attributes, operands)
        outputs = self.make_views(self.results.unflatten(specs), shape, attributes, operands)
        inputs = {name: inputs[name] for name in self.operands.names}
        function = self.get_forward_function(operands, attributes)
        axis = self._find_dense_axis(operands[0], len(shape), attributes)
        return plan_map(device_info, function, inputs, list(outputs.values()), dense_axis=axis)

    def _find_backward_layout(self, grads: Any, saved: Any, attributes: Any) -> tuple[Any, Any]:
        """Return the result's shape, and the dense axis of the first input with that shape."""
        shape, tensors = get_first_tensor(grads).shape, [*saved, *grads]
        full = [t for t in tensors if t is not None and t.ndim == len(shape) and t.shape == shape]
        return shape, self._find_dense_axis(full[0], len(shape), attributes)

    def infer_gradient_specs(self, grads: Any, saved: Any, attributes: Any, grad_specs: Any) -> Any:
        shape, dense_axis = self._find_backward_layout(grads, saved, attributes)
        return self._set_dense_axis(grad_specs, dense_axis, len(shape), attributes)

    def plan_backward(
        self, device_info: DeviceInfo, grads: Any, saved: Any, attributes: Any, specs: Any
    ) -> Plan:
        shape, axis = self._find_backward_layout(grads, saved, attributes)
        grad_views, saved_views, outputs = (
            self.make_views(fields, shape, attributes, saved) for fields in (grads, saved, specs)
        )
        inputs = {f"{name}_grad": view for name, view in grad_views.items()}
        inputs |= {name: saved_views[name] for name in self.saved.names}
        function = self.get_backward_function(grads, saved, attributes, specs)
        return plan_map(device_info, function, inputs, list(outputs.values()), dense_axis=axis)


def _format_shapes(shapes: Iterable[Sequence[int]]) -> str:
    return " and ".join([str(list(shape)) for shape in shapes])


def _find_unaligned_axis(shape: Sequence[int], aligned: Sequence[int], axis: int) -> int | None:
    """Return the axis of `shape` that became `axis` of `aligned`, or None if it is broadcast."""
    if aligned[axis] == 1:
        return None
    non_unit_axes = [index for index, size in enumerate(shape) if size != 1]
    return non_unit_axes[sum([size != 1 for size in aligned[:axis]])]


def _make_function(function: Any, dtype: torch.dtype, attributes: Any) -> PointwiseFunction:
    values = {**attributes._asdict(), "fast": dtype.itemsize == 2}
    names = get_parameter_names(function)
    scalars = {name: value for name, value in values.items() if name in names}
    constants = {name.upper(): value for name, value in values.items() if name.upper() in names}
    return PointwiseFunction(function, get_compute_dtype(dtype), scalars, constants)
