"""The jit function that computes a tile of a pointwise operator, with its bound arguments."""

import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

# The number of kernel parameters of each kind.
N_INPUTS, N_OUTPUTS, N_FLOATS, N_INTS, N_CONSTANTS = 5, 3, 4, 2, 3


class PointwiseFunction(NamedTuple):
    """A jit `function` with its scalars and constants. It takes any of these by name, in any order:

    - an input, which is None if absent, and is upcast if `compute_dtype` is a float;
    - one of `scalars`, in `compute_dtype`. A new value does not recompile. One that the operator
      lists in `dynamic_scalars` is specified as a function of the `RuntimeArgs`;
    - one of `constants`, or `COMPUTE_DTYPE`, as a `tl.constexpr`;
    - `zeros`, a full tile of zeros.

    It returns one value per output, as a tuple if there are several.
    """

    function: Any
    compute_dtype: torch.dtype
    scalars: Mapping[str, Any] = {}
    constants: Mapping[str, Any] = {}

    def get_parameter_indices(self, inputs: Mapping[str, Any]) -> list[int]:
        """Return the index of each parameter of `function` among the kernel's available values."""
        n_scalars = N_FLOATS if self.compute_dtype.is_floating_point else N_INTS
        available = [
            *pad_values("input tensors", list(inputs), N_INPUTS),
            *pad_values("scalars", list(self.scalars), n_scalars),
            *[None] * (N_FLOATS - n_scalars),
            "zeros", "COMPUTE_DTYPE", "None",
            *pad_values("constants", list(self.constants), N_CONSTANTS),
        ]  # fmt: skip
        indices = []
        for name, parameter in get_parameter_names(self.function).items():
            if name not in available and parameter.default is not None:
                valid = [candidate for candidate in available if candidate not in (None, "None")]
                message = f"{self.function.__name__} takes {name!r}, which is not one of {valid}"
                raise TypeError(message)
            is_absent = name not in available or inputs.get(name, True) is None
            indices.append(available.index("None" if is_absent else name))
        return indices

    def get_scalar_arguments(self) -> dict[str, Any]:
        """Return the kernel's `float*` and `int*` arguments."""
        scalars, is_float = list(self.scalars.values()), self.compute_dtype.is_floating_point
        floats = [value if callable(value) else float(value) for value in scalars if is_float]
        arguments = name_by_index("float", pad_values("scalars", floats, N_FLOATS, 0.0))
        ints = pad_values("scalars", [] if is_float else scalars, N_INTS, 0)
        return arguments | name_by_index("int", ints)

    def get_variant(self) -> str:
        """Return this function's part of a tuning table's variant."""
        words = [getattr(value, "__name__", value) for value in self.constants.values()]
        return " ".join([self.function.__name__, *[w for w in words if isinstance(w, str)]])


@functools.cache
def get_parameter_names(function: Any) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(function.fn).parameters


def pad_values(
    description: str, values: Sequence[Any], length: int, fill_value: Any = None
) -> list[Any]:
    if len(values) > length:
        raise ValueError(
            f"a pointwise pass supports at most {length} {description}, got {len(values)}"
        )
    return [*values, *[fill_value] * (length - len(values))]


def name_by_index(prefix: str, values: Sequence[Any]) -> dict[str, Any]:
    """Return `values` keyed by `prefix` and their index: "out0", "out1" and so on."""
    return {f"{prefix}{index}": value for index, value in enumerate(values)}
