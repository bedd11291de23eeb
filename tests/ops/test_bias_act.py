"""Tests specific to `fused_bias_act` and `gated_act`."""

import pytest
import torch

from triton_ops import fused_bias_act, gated_act
from triton_ops.autograd import FusedBiasAct, GatedAct

from .. import oracles, paddle_cases
from ..cases import CASES, Case
from ..compare import FLOATS, assert_close, assert_matches_oracle


def convert_to_ordinals(quantized):
    """Map int8 or fp8 values to integers, so that adjacent representable values differ by 1."""
    if quantized.dtype == torch.int8:
        return quantized.int()
    return (quantized.view(torch.uint8) & 0x7F).int() * quantized.float().sign()


@pytest.mark.parametrize("case", paddle_cases.get_cases("fused_bias_act"))
def test_fused_bias_act_matches_paddle(case, backend, device):
    inputs = paddle_cases.load_case(case, device)
    expected = inputs.pop("out")
    actual = fused_bias_act(**inputs, **case["attrs"])
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if actual.itemsize == 1:
        has_exact_ties = case["id"][-2:] in ("32", "33", "34")
        assert (convert_to_ordinals(actual) - convert_to_ordinals(expected)).abs().max() <= (
            0 if has_exact_ties else 1
        )
    else:
        atol = paddle_cases.TOLERANCES[case["dtypes"]["out"]] * expected.abs().max().item()
        torch.testing.assert_close(actual, expected, rtol=0, atol=atol)


@pytest.mark.parametrize(
    ("name", "axes"),
    [
        *[(name, "C") for name in ("bias", "shift", "smooth")],
        *[("dequant_scales", axes) for axes in ("C", "1C", "C1", "", "1", "11")],
        *[("row_scales", axes) for axes in ("*", "*1", "", "1", "1111")],
    ],
)
def test_fused_bias_act_accepts_each_operand_shape(name, axes, backend, device):
    case = Case("fused_bias_act", {"x": "*C", name: axes}, {})
    assert_matches_oracle(case, case.make_tensors(device))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("name", ["all_operands", "packed_all_operands"])
def test_fused_bias_act_accepts_int32_input(name, dtype, backend, device):
    case = CASES[name]._replace(attributes={**CASES[name].attributes, "compute_dtype": dtype})
    tensors = case.make_tensors(device, dtype=dtype)
    # The values far exceed float16's range, as the outputs of a real int8 matmul do.
    tensors["x"] = (tensors["x"].detach().float() * 1e6).int()
    tensors["dequant_scales"] = (tensors["dequant_scales"].detach().float() / 1e6).requires_grad_()
    assert assert_matches_oracle(case, tensors).dtype == dtype


def test_fused_bias_act_accepts_0d_input(backend, device):
    x = torch.tensor(0.5, device=device, requires_grad=True)
    bias = torch.ones(1, device=device, requires_grad=True)
    out = fused_bias_act(x, bias, act_method="relu2")
    out.backward()
    assert (out.tolist(), x.grad.tolist(), bias.grad.tolist()) == (2.25, 3.0, [3.0])


@pytest.mark.parametrize(("row_shape", "n_cols"), [((65537,), 8), ((2,), 131073)], ids=str)
def test_fused_bias_act_handles_large_row_and_column_counts(
    row_shape, n_cols, backend, larger_tiles, device
):
    case = CASES["bias_gelu"]
    assert_matches_oracle(case, case.make_tensors(device, row_shape, n_cols))


def test_row_scales_grad_reduces_more_partial_sums_than_tile_rows(backend, device):
    case = Case("fused_bias_act", {"x": "*C", "row_scales": "*"}, {"act_method": "relu"})
    assert_matches_oracle(case, case.make_tensors(device, (2,), 64 * 130, torch.float64))


def test_fused_bias_act_backward_accepts_expanded_grad(backend, device):
    x = torch.ones(4, 8, device=device, requires_grad=True)
    bias = torch.zeros(8, device=device, requires_grad=True)
    fused_bias_act(x, bias, act_method="relu").sum().backward()
    assert (x.grad.tolist(), bias.grad.tolist()) == ([[1.0] * 8] * 4, [4.0] * 8)


@pytest.mark.parametrize(("shape", "n_rows"), [((120, 8), 120), ((2, 3, 8), 6)])
def test_bias_grad_counts_each_row_once(shape, n_rows, backend, device):
    x, grad = torch.ones(2, *shape, device=device)
    bias = torch.zeros(8, device=device, requires_grad=True)
    other = torch.zeros(shape, device=device, requires_grad=True)
    (fused_bias_act(x, bias, act_method="relu") + other).backward(grad)
    assert bias.grad.tolist() == [n_rows] * 8
    assert (other.grad == 1).all()


def test_fused_bias_act_accepts_zero_rows(either_backend, device):
    """A mixture-of-experts layer makes this call for an expert that receives no tokens."""
    bias = torch.ones(16, device=device, requires_grad=True)
    out = fused_bias_act(torch.ones(0, 16, device=device), bias, act_method="swiglu")
    out.sum().backward()
    assert (out.shape, bias.grad.tolist()) == ((0, 8), [0.0] * 16)


def test_smooth_grad_excludes_masked_lanes(backend, device):
    # A masked lane past the last row computes relu2(bias), which overflows.
    x, bias = torch.full((3, 4), -1e30, device=device), torch.full((4,), 1e30, device=device)
    smooth = torch.ones(4, device=device, requires_grad=True)
    fused_bias_act(x, bias, smooth=smooth, act_method="relu2").sum().backward()
    assert smooth.grad.tolist() == [0.0] * 4


def test_fused_bias_act_output_does_not_alias_input(backend, device):
    x = torch.ones(4, 8, device=device)
    fused_bias_act(x, act_method="identity").zero_()
    assert (x == 1).all()


@pytest.mark.parametrize("create_graph", [False, True])
def test_gated_act_accepts_same_tensor_as_gate_and_up(create_graph, backend, device):
    x = torch.randn(5, 8, dtype=torch.float64, device=device, requires_grad=True)
    (x_grad,) = torch.autograd.grad(gated_act(x, x).sum(), x, create_graph=create_graph)
    assert_close(x_grad, torch.autograd.grad(oracles.gated_act(x, x).sum(), x)[0])


def test_autograd_functions_accept_positional_arguments(backend, device):
    def apply_bias_act(x, bias):
        return FusedBiasAct.apply(x, bias, None, None, None, None, "gelu", "default", -1, 0, 0, 0)

    def apply_gated_act(gate, up):
        return GatedAct.apply(gate, up, "silu")

    for case, function in (
        (CASES["bias_gelu"], apply_bias_act),
        (CASES["gated_act"], apply_gated_act),
    ):
        assert_matches_oracle(case, case.make_tensors(device), function)
