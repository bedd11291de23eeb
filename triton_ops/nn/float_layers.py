"""The float layers that can be quantized. transformers is never imported."""

import dis
import inspect
from typing import Any

import torch
from torch import Tensor, nn

from ..internals import has_hooks
from .compatibility import has_unmodified_forward, is_dispatched_by_accelerate


def _find_linear_base(layer: Any) -> Any:
    """Return `nn.Linear` or Hugging Face's `Conv1D` if `layer` is an instance of it, or None."""
    for base in type(layer).__mro__:
        name = f"{base.__module__}.{base.__name__}"
        if base is nn.Linear or name == "transformers.pytorch_utils.Conv1D":
            return base
    return None


def derives_from_linear(layer: Any) -> bool:
    return _find_linear_base(layer) is not None


def is_linear(layer: Any) -> bool:
    """Return whether `layer` is exactly an `nn.Linear` or a `Conv1D`, not a subclass."""
    return type(layer) is _find_linear_base(layer)


def get_linear_weight(layer: Any) -> Tensor:
    """Return the weight of `layer` as `[out_features, in_features]`; `Conv1D` transposes it."""
    return layer.weight if isinstance(layer, nn.Linear) else layer.weight.T


# A `forward` that uses only these names, and no constant, is a polynomial in its tensors.
_MATMUL_NAMES = frozenset({
    "F", "T", "bias", "forward", "functional", "linear", "matmul", "nn", "super", "t", "torch",
    "weight",
})  # fmt: skip


def _is_matmul_expression(forward: Any) -> bool:
    if not inspect.isfunction(forward):
        return False
    code = forward.__code__
    return (
        code.co_argcount == 2
        and set(code.co_freevars) <= {"__class__"}
        and set(code.co_names) <= _MATMUL_NAMES
        and all(constant in (None, forward.__doc__) for constant in code.co_consts)
        and all(
            i.opname not in ("LOAD_SMALL_INT", "COMPARE_OP") for i in dis.get_instructions(code)
        )
    )


def _computes_linear(cls: Any, has_bias: bool) -> bool:
    """Return whether the overridden `forward` of `cls` computes the same as `nn.Linear`."""
    subclasses = cls.__mro__[: cls.__mro__.index(nn.Linear)]
    overrides = [vars(base)["forward"] for base in subclasses if "forward" in vars(base)]
    if not all(map(_is_matmul_expression, overrides)):
        return False
    values = torch.arange(45, dtype=torch.float64, device="cpu").square().sin()
    x, weight, bias = values[:20].view(2, 2, 5), values[20:40].view(4, 5), values[40:44]
    probe = object.__new__(cls)
    nn.Module.__init__(probe)
    probe.weight, probe.bias = weight, bias if has_bias else None
    expected = nn.functional.linear(x, weight, probe.bias)
    try:
        actual = probe.forward(x)
        return actual.shape == expected.shape and torch.allclose(actual, expected)
    except (AttributeError, RuntimeError, TypeError):
        return False


def has_custom_forward(layer: Any, cls: Any) -> bool:
    """Return whether `layer`, as an instance of `cls`, may compute more than a linear map."""
    base = _find_linear_base(layer)
    is_wrapped = "forward" in vars(layer) and not is_dispatched_by_accelerate(layer)
    if is_wrapped or cls.__call__ is not base.__call__ or not has_unmodified_forward(base):
        return True
    if cls.forward is base.forward:
        return False
    return not (base is nn.Linear and _computes_linear(cls, layer.bias is not None))


def is_offloaded(layer: Any) -> bool:
    return is_dispatched_by_accelerate(layer) and layer.weight.is_meta


def check_is_only_linear(linear: Any, replacement: str) -> None:
    """Raise if a new layer of the class named `replacement` would lose what `linear` computes."""
    cls = type(linear)
    if not derives_from_linear(linear):
        raise TypeError(f"linear must be a torch.nn.Linear or a Conv1D, got {cls.__name__}")
    if hasattr(linear, "quantized_weight"):
        raise TypeError(f"linear must be a float layer, got an already quantized {cls.__name__}")
    if has_custom_forward(linear, cls):
        raise TypeError(
            f"linear must not have a custom forward, which {replacement} would skip, got a "
            f"{cls.__name__} with one; merge its extra computation into a torch.nn.Linear"
        )
    if is_offloaded(linear):
        raise ValueError("the weight of linear is offloaded; load it before converting the layer")
    weight = get_linear_weight(linear)
    if has_hooks(linear) and not weight.is_meta:
        # Read-only hooks are common, as in calibration. A probe call detects the other kind.
        probe = torch.arange(2 * weight.shape[1]).sin().view(2, -1).to(weight)
        probe[1] *= 1024  # for a hook that changes only large values
        with torch.no_grad():
            is_unchanged = linear(probe).nan_to_num().equal(linear.forward(probe).nan_to_num())
        if not is_unchanged:
            raise ValueError(f"a hook changes the output of linear; {replacement} would skip it")
