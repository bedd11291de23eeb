"""Accuracy of each activation function, including exhaustive tests over 16-bit inputs."""

import pytest
import torch

import triton_ops
from triton_ops import fused_bias_act
from triton_ops.reference.activations import ALL_NAMES

from .. import oracles
from ..cases import Case
from ..compare import assert_matches_oracle

parametrize_activations = pytest.mark.parametrize("act_method", oracles.UNGATED)


def make_all_finite_values(dtype, device):
    values = torch.arange(-(2**15), 2**15, device=device).to(torch.int16).view(dtype)
    return values[values.isfinite()]


def test_oracles_cover_all_activations():
    assert set(ALL_NAMES) == {*oracles.UNGATED, *oracles.GATED}


@parametrize_activations
@pytest.mark.parametrize(
    ("input_dtype", "dtype"),
    [
        (torch.float16, torch.float16),
        (torch.bfloat16, torch.bfloat16),
        (torch.float16, torch.float32),
    ],
    ids=str,
)
def test_activation_is_accurate_for_all_16_bit_inputs(
    act_method, input_dtype, dtype, backend, device
):
    x = make_all_finite_values(input_dtype, device).to(dtype).view(-1, 256)
    actual = fused_bias_act(x, act_method=act_method)
    expected = oracles.UNGATED[act_method](x.double())
    overflows = expected.to(dtype).isinf()
    assert torch.equal(actual[overflows], expected[overflows].to(dtype))
    # A float32 output has no final downcast to hide the arithmetic error, so allow 4 eps.
    eps = torch.finfo(dtype).eps * (4 if dtype == torch.float32 else 1)
    assert ((actual - expected).abs() <= eps * expected.abs() + 1e-6)[~overflows].all()


@parametrize_activations
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_activation_derivative_is_accurate_for_all_16_bit_inputs(
    act_method, dtype, backend, device
):
    x = make_all_finite_values(dtype, device).view(-1, 256).requires_grad_()
    (actual,) = torch.autograd.grad(fused_bias_act(x, act_method=act_method), x, torch.ones_like(x))
    x_float64 = x.detach().double().requires_grad_()
    (expected,) = torch.autograd.grad(oracles.UNGATED[act_method](x_float64).sum(), x_float64)
    is_close = (actual - expected).abs() <= torch.finfo(dtype).eps * expected.abs() + 1e-5
    assert is_close[expected.to(dtype).isfinite()].all()


@pytest.mark.parametrize("act_method", [*oracles.UNGATED, *oracles.GATED])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_output_and_gradients_match_float64(act_method, dtype, backend, device):
    case = Case("fused_bias_act", {"x": "*P", "bias": "P"}, {"act_method": act_method})
    assert_matches_oracle(case, case.make_tensors(device, (9,), dtype=dtype))


@parametrize_activations
def test_gated_act_matches_float64(act_method, backend, device):
    case = Case("gated_act", {"gate": "*C", "up": "*C"}, {"act_method": act_method})
    assert_matches_oracle(case, case.make_tensors(device, (9,), dtype=torch.float16))


@parametrize_activations
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_activation_handles_nan_and_infinity(act_method, dtype, backend, device):
    x = torch.tensor([torch.nan, torch.inf] * 32, dtype=dtype, device=device)
    actual = fused_bias_act(x, act_method=act_method)
    assert actual[0].isnan()
    assert (
        actual[1]
        == oracles.UNGATED[act_method](torch.tensor(1e100, dtype=torch.float64)).float().item()
    )


@parametrize_activations
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_backends_agree_on_extreme_inputs(act_method, dtype, launches, device):
    max_value, results = torch.finfo(dtype).max, []
    x = torch.tensor([-torch.inf, -max_value, max_value, torch.inf], dtype=dtype, device=device)
    for backend_name in ("triton", "torch"):
        with triton_ops.backend(backend_name):
            out = fused_bias_act(x.requires_grad_(), act_method=act_method)
        results.append((out, *torch.autograd.grad(out, x, torch.ones_like(x))))
    torch.testing.assert_close(*results, equal_nan=True)
    assert launches and (not act_method.startswith("gelu") or results[0][0][0] == 0)


@pytest.mark.parametrize("act_method", ["tanh", "gelu", "gelu_tanh", "silu"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_activation_keeps_relative_precision_for_tiny_inputs(act_method, dtype, backend, device):
    x = torch.logspace(-30, -0.3, 200, device=device).to(dtype)
    rtol = {torch.bfloat16: 2**-7, torch.float32: 1e-6, torch.float64: 1e-13}[dtype]
    actual = fused_bias_act(x, act_method=act_method).double()
    torch.testing.assert_close(actual, oracles.UNGATED[act_method](x.double()), rtol=rtol, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_fused_bias_act_rounds_once_to_nearest_even(dtype, backend, device):
    x = make_all_finite_values(dtype, device)[::7]
    # Multiplying by 1.5 adds half an ulp to odd significands, so every other product is a tie.
    smooth = torch.full(x.shape, 1.5, device=device)
    actual = fused_bias_act(x, smooth=smooth, act_method="identity")
    assert torch.equal(actual, (x.float() * 1.5).to(dtype))
