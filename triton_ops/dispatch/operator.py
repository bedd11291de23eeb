"""The base class of operators. `Dispatcher` decides when each method runs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..runtime.device import DeviceInfo
from ..runtime.plans import Plan
from ..runtime.specs import TensorSpec
from .gradients import differentiate_reference
from .schema import Fields, Schema, Tensors

type Specs = Sequence[TensorSpec]


class SingleResult(NamedTuple):
    out: Tensor


class Operator[Operands, Attributes](ABC):
    """A subclass sets `name`, `operands` and `settings_type`, and defines the abstract methods.

    `Operands` is a named tuple of the tensors of a call, of which all but the first may be None.
    `Attributes` is a named tuple of its other arguments. `grad_specs` is an `Operands` that holds
    the `TensorSpec` of each gradient to compute, and None elsewhere. `grads` is the named tuple of
    the results, holding their gradients, and None for an unused result.

    The `autograd.Function` gets `name` in CamelCase, and the docstring of the subclass. `name` and
    `argument_names` are a stored format, because exported programs contain them.
    """

    name: str
    argument_names = ""  # of the op, such as "x bias? eps"; by default, the field names
    operands: Fields
    settings_type: Any  # the class of `Attributes`
    results = Fields(SingleResult)
    saved: Fields  # what `save_for_backward` saves; by default, the operands
    has_gradient = True
    n_derived_attributes = 0  # how many of the last attributes only `check` sets
    # Attributes that can change between calls of one plan, which reads them from `RuntimeArgs`.
    dynamic_scalars: Sequence[str] = ()
    exposes_reference_to_compiler = True  # a quantizing call is a registered op regardless
    guards_scales = True  # False leaves dynamic scales outside the gradient guard where possible

    def __init__(self) -> None:
        self.saved = getattr(self, "saved", self.operands)
        self.schema = Schema(self.operands, self.settings_type, self.argument_names.split())

    @abstractmethod
    def check(self, operands: Operands, attributes: Attributes) -> Attributes:
        """Raise on invalid arguments, and return `attributes` cast to their declared types."""

    @abstractmethod
    def infer_result_specs(self, operands: Operands, attributes: Attributes) -> Specs:
        """Return the shape and dtype of each result."""

    @abstractmethod
    def compute_reference(self, operands: Operands, attributes: Attributes) -> Sequence[Tensor]:
        """Return the results, computed with differentiable PyTorch operators."""

    @abstractmethod
    def plan_forward(
        self, device_info: DeviceInfo, operands: Operands, attributes: Attributes, specs: Specs
    ) -> Plan:
        """Return a plan that takes the operands and returns a tensor for each of `specs`.

        `specs` are the results and, if a backward pass can follow, the auxiliary outputs. The
        first result is never empty.
        """

    @abstractmethod
    def plan_backward(
        self, device_info: DeviceInfo, grads: Any, saved: Any, attributes: Attributes, specs: Any
    ) -> Plan:
        """Return a plan that takes `grads`, then `saved`, and returns the gradients in `specs`."""

    # Override these if the backward pass reads other tensors than the operands.

    def infer_auxiliary_specs(self, operands: Operands, attributes: Attributes) -> Specs:
        """Return the specs of the tensors that the forward kernel writes only for backward."""
        return ()

    def save_for_backward(self, ctx: Any, tensors: Tensors, outputs: Sequence[Tensor]) -> None:
        """Save tensors in `ctx`. `outputs` ends with the auxiliary outputs if kernels ran."""
        ctx.save_for_backward(*tensors)

    def compute_gradients(self, ctx: Any, grads: Any, compute: Callable[..., Any]) -> Operands:
        """Return the operands' gradients. An override can `compute` fewer and derive the rest."""
        return compute(ctx, grads, ctx.grad_specs)

    def compute_reference_gradients(
        self, grads: Any, saved: Any, attributes: Attributes, grad_specs: Any
    ) -> Tensors:
        """Return the operands' gradients, computed with differentiable PyTorch operators."""

        def reference(*tensors: Tensor) -> Sequence[Tensor]:
            return self.compute_reference(self.operands.tuple_type(*tensors), attributes)

        return differentiate_reference(reference, saved, grad_specs, grads)

    def fill_saved_stats(self, saved: Any, attributes: Attributes) -> None:  # noqa: B027
        """Overwrite the auxiliary outputs in `saved` to match its random inputs, for a sweep."""

    def prefers_function(self, tensors: Tensors) -> bool:
        """Whether the PyTorch backend should also train through the `autograd.Function`."""
        return False

    # Override these if a result or a gradient is not contiguous.

    def apply_memory_format(
        self, results: Sequence[Tensor], operands: Operands, attributes: Attributes
    ) -> list[Tensor]:
        """Return the `results` of `compute_reference` with the strides of their specs."""
        return [result.contiguous() for result in results]

    def infer_gradient_specs(self, grads: Any, saved: Any, attributes: Any, grad_specs: Any) -> Any:
        """Return `grad_specs` in the memory format that the backward kernel writes."""
        return grad_specs

    # Override these as needed.

    def has_rows(self, name: str) -> bool:
        """Whether the shape of the operand or saved tensor `name` can depend on the input's rows.

        Calls share a plan only if all their other tensors have equal shapes.
        """
        return name == self.operands.names[0]

    def is_quantizing(self, attributes: Attributes) -> bool:
        """Whether the first result is quantized. `attributes` may not be checked yet."""
        return False

    def check_public_call(self, operands: Operands, attributes: Attributes) -> None:  # noqa: B027
        """Raise on a probable mistake. Unlike `check`, this is not applied to exported programs."""

    def get_public_name(self, attributes: Attributes) -> str:
        """Return the name of the public function that makes a call with `attributes`."""
        return self.name
