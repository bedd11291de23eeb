"""The arguments of `fused_elemwise_activation` and their validation."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...checks import FLOATS, check_int, check_number, check_tensor, get_parameter_dtypes
from ...dispatch.schema import INFERRED
from ...reference.activations import UNGATED_NAMES, get_base_name

BINARY_FUNCTORS = {"elementwise_add": "+", "elementwise_mul": "*"}
UNARY_FUNCTORS = ("scale", *UNGATED_NAMES)


class Operands(NamedTuple):
    x: Tensor
    y: Tensor


class Results(NamedTuple):
    out: Tensor | None
    intermediate: Tensor | None


class Saved(NamedTuple):
    """The tensors saved for backward. Each is None if no required gradient depends on it."""

    x: Tensor | None
    y: Tensor | None
    out: Tensor | None


class Attributes(NamedTuple):
    functor_list: tuple[str, str]
    axis: int = -1
    scale: float = INFERRED
    save_intermediate_out: bool = False
    # The result axis that corresponds to each operand's first axis.
    x_axis: int = 0
    y_axis: int = 0


def get_mode(attributes: Attributes) -> str:
    """Return the kernel's `MODE`: "f(x+y)", "f(x*y)", "x+f(y)" or "x*f(y)"."""
    outer, inner = attributes.functor_list
    if outer in BINARY_FUNCTORS:
        return f"x{BINARY_FUNCTORS[outer]}f(y)"
    return f"f(x{BINARY_FUNCTORS[inner]}y)"


def is_unary_inner(attributes: Attributes) -> bool:
    """Return whether the intermediate is f(y), with y's shape, rather than x + y or x * y."""
    return attributes.functor_list[0] in BINARY_FUNCTORS


def get_unary_name(attributes: Attributes) -> str:
    """Return "scale" or a key of `ACTIVATIONS`. As in Paddle, "gelu" is the tanh form here only."""
    outer, inner = attributes.functor_list
    name = inner if outer in BINARY_FUNCTORS else outer
    return "gelu_tanh" if name == "gelu" else get_base_name(name)


def compute_aligned_shape(shape: Sequence[int], first_axis: int, rank: int) -> tuple[int, ...]:
    """Pad `shape` with 1s to `rank` axes, from `first_axis`. As in Paddle, drop extra final 1s."""
    return (*[1] * first_axis, *shape, *[1] * rank)[:rank]


def check_arguments(x: Any, y: Any, attributes: Attributes) -> Attributes:
    functors, axis, scale, save_intermediate_out, _, _ = attributes
    check_tensor("x", x, FLOATS)
    y_dtypes = (torch.float16, torch.bfloat16) if x.dtype == torch.float32 else (x.dtype,)
    check_tensor("y", y, get_parameter_dtypes(*y_dtypes), x.device)
    binary, unary = list(BINARY_FUNCTORS), list(UNARY_FUNCTORS)
    if not (
        isinstance(functors, (tuple, list))
        and len(functors) == 2
        and any(a in binary and b in unary for a, b in (functors, functors[::-1]))
    ):
        raise ValueError(
            f"functor_list must pair one of {binary} with one of {unary}, "
            f"in either order, got {functors!r}"
        )
    if "scale" in functors and scale is None:
        raise ValueError("scale must be a number when functor_list contains 'scale', got None")
    scale = 1.0 if scale is None else check_number("scale", scale)
    (outer, inner), first_axes = functors, _find_first_axes(x, y, axis)
    return Attributes((outer, inner), axis, scale, bool(save_intermediate_out), *first_axes)


def _find_first_axes(x: Tensor, y: Tensor, axis: Any) -> tuple[int, int]:
    """Return `x_axis` and `y_axis`, given the `axis` at which the lower-rank operand starts."""
    rank = max(x.ndim, y.ndim)
    if check_int("axis", axis) == -1 or (axis >= 0 and x.ndim == y.ndim and x.shape == y.shape):
        return rank - x.ndim, rank - y.ndim

    def fits_at_axis(operand: Tensor) -> bool:
        return 0 <= axis <= rank and all(size == 1 for size in operand.shape[rank - axis :])

    if y.ndim <= x.ndim and fits_at_axis(y):
        return 0, axis
    if x.ndim <= y.ndim and fits_at_axis(x):
        return axis, 0
    raise ValueError(
        f"axis must be -1, or the axis at which the lower-rank operand starts in the other, "
        f"got {axis} for shapes {list(x.shape)} and {list(y.shape)}"
    )
