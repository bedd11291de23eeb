"""The example operator in docs/examples/soft_cap.py, and the errors for common extension bugs."""

import pytest
import torch

pytest.importorskip("triton")

from docs.examples.soft_cap import SOFT_CAP, SoftCapOperator, backward, soft_cap
from triton_ops.pointwise.iteration_space import IterationSpace, make_view
from triton_ops.runtime.specs import TensorSpec

from ..compare import FLOATS, assert_all_close
from ..dispatch.test_pytorch_features import _fresh_compiler  # noqa: F401


def assert_matches_float64(function, x, bias):
    inputs = [t.detach().requires_grad_() for t in (x, bias)]
    float64_inputs = [t.detach().double().requires_grad_() for t in inputs]
    actual, expected = function(*inputs, 2.5), 2.5 * torch.tanh(sum(float64_inputs) / 2.5)
    grad = torch.randn_like(actual)
    assert_all_close(
        (actual, *torch.autograd.grad(actual, inputs, grad)),
        (expected, *torch.autograd.grad(expected, float64_inputs, grad.double())),
    )
    return actual


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(
    "shapes", [((8, 8), (8,)), ((3, 70, 9), (70, 1)), ((5,), (4, 1, 5)), ((40, 6), ())], ids=str
)
def test_output_and_gradients_match_float64(shapes, dtype, backend, device):
    assert_matches_float64(
        soft_cap, *(torch.randn(shape, device=device).to(dtype) for shape in shapes)
    )


def test_soft_cap_keeps_channels_last_in_eager_compiled_and_apply_calls(backend, device):
    x = torch.randn(2, 5, 3, 4, device=device).contiguous(memory_format=torch.channels_last)
    compiled = torch.compile(soft_cap, fullgraph=True, backend="aot_eager")
    for function in (soft_cap, compiled, SOFT_CAP.function.apply):
        assert (
            assert_matches_float64(function, x, torch.randn(5, 1, 4, device=device)).stride()
            == x.stride()
        )


def test_soft_cap_rejects_invalid_shapes_and_cap(either_backend, device):
    x = torch.ones(4, 8, device=device)
    with pytest.raises(ValueError, match=r"x and bias cannot broadcast.*\[4, 8\] and \[4\]"):
        soft_cap(x, x[:, 0])
    with pytest.raises(TypeError, match="cap must be a real Python number"):
        soft_cap(x, x, "30")
    # An operator that builds its own plan gets the same validation from these utilities.
    with pytest.raises(ValueError, match="do not broadcast"):
        IterationSpace([make_view(x), make_view(TensorSpec((4,), x.dtype))])
    with pytest.raises(ValueError, match=r"cannot be aligned as \[8, 4\]"):
        make_view(x, (8, 4))


def test_pointwise_function_with_unknown_parameter_raises(launches, device, monkeypatch):
    monkeypatch.setattr(SoftCapOperator, "forward_kernel", backward)
    x = torch.ones(2, 3, device=device)
    with pytest.raises(TypeError, match=r"takes 'out_grad', which is not one of \['x', 'bias'"):
        soft_cap(x, x)
