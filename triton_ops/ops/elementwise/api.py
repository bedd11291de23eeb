"""`fused_elemwise_activation`."""

from collections.abc import Sequence
from typing import Literal, overload

from torch import Tensor

from ...dispatch.dispatcher import Dispatcher
from .operator import FusedElemwiseActivationOperator


# fmt: off
@overload
def fused_elemwise_activation(
    x: Tensor, y: Tensor, functor_list: Sequence[str], axis: int = -1, scale: float | None = None,
    save_intermediate_out: Literal[False] = False,
) -> Tensor: ...
@overload
def fused_elemwise_activation(
    x: Tensor, y: Tensor, functor_list: Sequence[str], axis: int = -1, scale: float | None = None,
    *, save_intermediate_out: Literal[True],
) -> tuple[Tensor, Tensor]: ...
@overload
def fused_elemwise_activation(
    x: Tensor, y: Tensor, functor_list: Sequence[str], axis: int = -1, scale: float | None = None,
    save_intermediate_out: bool = False,
) -> Tensor | tuple[Tensor, Tensor]: ...
# fmt: on
def fused_elemwise_activation(
    x: Tensor,
    y: Tensor,
    functor_list: Sequence[str],
    axis: int = -1,
    scale: float | None = None,
    save_intermediate_out: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Compute `f(x + y)`, `f(x * y)`, `x + f(y)` or `x * f(y)`.

    Args:
        x: a float tensor of any shape.
        y: a float tensor that broadcasts with `x` after alignment at `axis`. Either both have the
            same dtype, or one is float32 and the other is a 16-bit float.
        functor_list: `[outer, inner]`. One is "elementwise_add" or "elementwise_mul". The other
            is f: "scale", or an ungated activation of `fused_bias_act`. In this function only, as
            in Paddle, "gelu" is the tanh approximation and "gelu_erf" is the exact form.
        axis: the axis of the higher-rank operand at which the other operand's axes begin. -1
            aligns their last axes. Both operands then broadcast as in PyTorch.
        scale: the factor of the functor "scale", which requires it.
        save_intermediate_out: whether to return the inner functor's result too.

    Returns:
        `out`, or `(out, intermediate)`. `out` has the broadcast shape and the dtype of `x`.
        Gradients flow through both.

    Example:
        >>> x, per_row = torch.tensor([[1.0, -2.0], [3.0, -4.0]]), torch.tensor([1.0, 5.0])
        >>> fused_elemwise_activation(x, per_row, ["relu", "elementwise_add"], axis=0).tolist()
        [[2.0, 0.0], [8.0, 1.0]]
    """
    functors = tuple(functor_list) if isinstance(functor_list, list) else functor_list
    results = FUSED_ELEMWISE.call((x, y), (functors, axis, scale, save_intermediate_out))
    return (results[0], results[1]) if save_intermediate_out else results[0]


fused_elemwise_add_activation = fused_elemwise_activation
FUSED_ELEMWISE = Dispatcher(FusedElemwiseActivationOperator())
