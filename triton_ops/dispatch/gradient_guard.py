"""Makes a backward pass through a quantized result raise.

Rounding has no gradient, so autograd would silently omit every operation upstream of it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..checks import FLOATS
from ..internals import get_view_base, is_traced


# A custom op, so that a compiled graph raises when its backward pass runs, not when it is traced.
@torch.library.custom_op("triton_ops::refuse_gradient", mutates_args=())
def _raise_gradient_error(grad: Tensor) -> Tensor:
    raise RuntimeError(
        "a quantized result has no gradient, so this backward pass would miss some; to train, "
        "apply triton_ops.fake_quantize to the unquantized result instead, or detach what is "
        "quantized if it is not meant to train"
    )


_raise_gradient_error.register_fake(lambda grad: grad.new_empty(()))
_raise_gradient_error.register_vmap(lambda info, in_dims, grad: (_raise_gradient_error(grad), None))


class _ErrorNode(torch.autograd.Function):
    """The error node of one `source`."""

    generate_vmap_rule = True

    @staticmethod
    def forward(source: Tensor) -> Tensor:
        return source.new_full((), -0.0, dtype=torch.float32)  # x + -0.0 is x, also for x = -0.0

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        ctx.shape, ctx.dtype = inputs[0].shape, inputs[0].dtype

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        return _raise_gradient_error(grads[0].detach()).to(ctx.dtype).expand(ctx.shape)


def make_error_node(sources: Sequence[Tensor]) -> Tensor:
    """Return a zero that depends on `sources`, and raises when a backward pass reaches it."""
    return torch.stack([_ErrorNode.apply(source) for source in sources]).amax()


class GradientGuardTensor(Tensor):
    """Quantized values whose source needs a gradient. Derived floats get `error_node`.

    An integer tensor cannot be part of the autograd graph, so this class propagates the node.
    """

    qdata: Tensor
    error_node: Tensor | None  # None once detached

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        error_nodes: list[Tensor] = []
        first, out, args = args[:1], (kwargs or {}).get("out"), _unwrap(args, error_nodes)
        kwargs = {name: _unwrap(value, error_nodes) for name, value in (kwargs or {}).items()}
        result = function(*args, **kwargs)
        # `nn.Parameter` requires `detach` and `requires_grad_` to preserve the class.
        if function is Tensor.detach:
            return _make_guard_tensor(result, None)
        if function is Tensor.detach_:
            first[0].error_node = None
        if function in (Tensor.requires_grad_, Tensor.detach_):
            return first[0]
        if not error_nodes or function in _DETACHING_FUNCTIONS or not torch.is_grad_enabled():
            return result
        error_node = sum(error_nodes[1:], error_nodes[0])
        written = args[0] if function is Tensor.__setitem__ else result
        is_in_place = any(written is argument for argument in (*args, kwargs.get("out")))
        if is_in_place and isinstance(written, Tensor) and written.dtype in FLOATS:
            written.add_(error_node)
            return result
        if is_in_place and isinstance(written, Tensor) and written.dtype != torch.bool:
            for target in (*first, out):
                if target is written or (isinstance(target, cls) and target.qdata is written):
                    _guard_in_place(target, error_node)
        return attach_error_node(result, error_node)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.qdata.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.qdata.clone()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.qdata)


_DETACHING_FUNCTIONS = (torch.detach, vars(Tensor.__base__)["data"].__get__)


def _unwrap(value: Any, error_nodes: list[Tensor]) -> Any:
    """Return `value` with its guard tensors unwrapped, and append their nodes to `error_nodes`."""
    if isinstance(value, (tuple, list)) and not isinstance(value, torch.Size):
        items = [_unwrap(item, error_nodes) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, GradientGuardTensor):
        error_nodes.extend([] if value.error_node is None else [value.error_node])
        return value.qdata
    return value


def attach_error_node(result: Any, error_node: Tensor | None) -> Any:
    """Attach `error_node` to each tensor in `result`, so that a backward pass through it raises."""
    if error_node is None:
        return result
    if isinstance(result, (tuple, list)) and not isinstance(result, torch.Size):
        return type(result)([attach_error_node(item, error_node) for item in result])
    if not isinstance(result, Tensor) or result.dtype == torch.bool:
        return result
    if result.dtype in FLOATS:
        return result + error_node.to(result.device, result.dtype)
    return _make_guard_tensor(result, error_node)


def guard_results(results: Sequence[Tensor], error_node: Tensor, guards_scales: bool) -> Any:
    """Attach `error_node` to the quantized `results[0]`, and to the other results.

    Without `guards_scales`, the others stay constants if the first one carries the node.
    """
    qdata, *others = results
    # A tracer's tensor cannot be replaced by a `GradientGuardTensor`.
    if type(qdata) is Tensor and (is_dynamo_compiling() or not is_traced()):
        qdata = attach_error_node(qdata, error_node)
    if guards_scales or not isinstance(qdata, GradientGuardTensor):
        others = attach_error_node(others, error_node)
    return [qdata, *others]


def _make_guard_tensor(values: Tensor, error_node: Tensor | None) -> Tensor:
    if isinstance(values, GradientGuardTensor):  # requantized, so it has a second source
        error_nodes = [] if error_node is None else [error_node]
        values = _unwrap(values, error_nodes)
        error_node = sum(error_nodes[1:], error_nodes[0])
    guarded = values.as_subclass(GradientGuardTensor)
    guarded.qdata, guarded.error_node = values, error_node
    return guarded


def _guard_in_place(target: Tensor, error_node: Tensor) -> None:
    """Make the existing integer tensor `target`, and the base that it views, carry `error_node`."""
    if isinstance(target, GradientGuardTensor):  # whose own error node is a term of `error_node`
        target.error_node = error_node
        return
    if type(target) is not Tensor:
        raise RuntimeError(
            f"quantized values whose source needs a gradient cannot be written into a "
            f"{type(target).__name__}; detach them, or write under torch.no_grad()"
        )
    base, qdata = get_view_base(target), target.detach()
    if base is not None:
        _guard_in_place(base, error_node)
    target.__class__ = GradientGuardTensor
    vars(target).update(qdata=qdata, error_node=error_node)
