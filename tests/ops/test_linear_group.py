"""The op that computes two or three quantized layers, against each layer in float64."""

import pytest
import torch

from triton_ops import quantize
from triton_ops.ops.linear.group_operator import LINEAR_GROUP

from ..compare import assert_close
from ..views import make_misaligned_view
from .test_quantized_linear import compute_expected_output, make_layer_arguments

GROUP_FORMATS = ["w8a8", "w8a8_groups", "w8a16", "w4a16", "w4a16_asymmetric", "fp8", "fp8_block"]


def make_layers(format_name, n_in, widths, device):
    return [make_layer_arguments(format_name, n_in, width, device) for width in widths]


def make_call(x, layers):
    """Return the tensors and the attribute values of a call on `x`, quantized if necessary."""
    first, _ = layers[0]
    tensors = [*quantize(x, first["input_quant"])] if "input_quant" in first else [x, None]
    names = "weight", "scales", "zero_points", "bias"
    tensors += [layer.get(name) for layer, _ in layers for name in names]
    values = "identity", x.dtype, first["bits"], *first.get("block", (0, 0)), False, 0
    return tensors + [None] * (LINEAR_GROUP.n_tensors - len(tensors)), values


def assert_matches_float64(x, layers):
    results = LINEAR_GROUP.call(*make_call(x, layers))
    for actual, layer in zip(results, layers, strict=True):
        assert actual.is_contiguous()
        assert_close(actual, compute_expected_output(x, *layer))


@pytest.mark.in_every_sample
@pytest.mark.parametrize("format_name", GROUP_FORMATS)
def test_small_m_group_takes_one_launch(format_name, launches, device):
    layers = make_layers(format_name, 256, (80, 16, 48), device)
    assert_matches_float64(torch.randn(3, 256, device=device, dtype=torch.bfloat16), layers)
    assert launches.count("quantized_matmul") == 1


@pytest.mark.parametrize("format_name", ["w8a8", "w4a16"])
@pytest.mark.parametrize("widths", [(1, 2), (33, 7, 130), (2, 65, 1)], ids=str)
@pytest.mark.parametrize("row_shape", [(), (2, 7), (40,)], ids=str)
def test_group_matches_float64(format_name, widths, row_shape, backend, device):
    layers = make_layers(format_name, 256, widths, device)
    assert_matches_float64(torch.randn(*row_shape, 256, device=device), layers)


def test_group_plan_serves_other_row_counts(launches, device):
    layers = make_layers("w4a16", 128, (7, 6, 5), device)  # widths that equal the row counts
    for n_rows in (5, 7, 6, 8):
        assert_matches_float64(torch.randn(n_rows, 128, device=device), layers)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("bias", lambda bias: bias.half()),
        ("bias", lambda bias: bias.repeat_interleave(2)[::2]),
        ("scales", lambda scales: scales.T.contiguous().T),
        ("weight", make_misaligned_view),
        ("weight", lambda weight: weight.T.contiguous().T),
    ],
)
def test_group_with_different_layouts_launches_each_layer(name, change, launches, device):
    layers = make_layers("w4a16", 256, (24, 16, 16), device)
    layers[2][0][name] = change(layers[2][0][name])
    assert_matches_float64(torch.randn(2, 256, device=device), layers)
    assert launches.count("quantized_matmul") == 3


def test_group_input_gradient_matches_float64(backend, device):
    layers = make_layers("w4a16", 128, (8, 4, 4), device)
    x = torch.randn(2, 128, device=device, requires_grad=True)
    q, _, v = LINEAR_GROUP.call(*make_call(x, layers))
    (actual,) = torch.autograd.grad(q.sum() + v.sum(), x)
    assert_close(actual, (layers[0][1].sum(0) + layers[2][1].sum(0)).expand(2, -1))


@pytest.mark.not_emulated
def test_group_op_passes_opcheck(launches, device):
    layers = make_layers("w8a8", 64, (8, 4), device)
    tensors, values = make_call(torch.randn(2, 64, device=device), layers)
    op = torch.ops.triton_ops.quantized_linear_group.default
    assert set(torch.library.opcheck(op, (*tensors, *values, False)).values()) == {"SUCCESS"}
