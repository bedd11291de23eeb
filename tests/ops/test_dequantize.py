"""Tests specific to `fake_dequantize_max_abs` and `fake_channel_wise_dequantize_max_abs`."""

import math

import pytest
import torch

from triton_ops import fake_channel_wise_dequantize_max_abs, fake_dequantize_max_abs

from .. import paddle_cases
from ..cases import Case
from ..compare import assert_all_close, assert_matches_oracle


@pytest.mark.parametrize("case", paddle_cases.get_cases("fake_dequantize_max_abs"))
def test_fake_dequantize_max_abs_matches_paddle(case, backend, device):
    paddle_cases.check_case(fake_dequantize_max_abs, case, device)


@pytest.mark.parametrize("case", paddle_cases.get_cases("fake_channel_wise_dequantize_max_abs"))
def test_channel_wise_dequantize_matches_paddle(case, backend, device):
    def call_with_scale_list(x, scales0, scales1=None, **attrs):
        scales = [scales0] if scales1 is None else [scales0, scales1]
        return fake_channel_wise_dequantize_max_abs(x, scales, **attrs)

    paddle_cases.check_case(call_with_scale_list, case, device)


@pytest.mark.parametrize("axis", [0, 1, 2, -1])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize(
    "dtype", [torch.int8, torch.int32, torch.float16, torch.float8_e4m3fn], ids=str
)
def test_channel_wise_dequantize_accepts_convolution_weights(
    dtype, memory_format, axis, backend, device
):
    x = (torch.randn(6, 16, 3, 2, device=device) * 30).to(dtype, memory_format=memory_format)
    scales = torch.rand(x.shape[axis], device=device, requires_grad=True)
    case = Case("fake_channel_wise_dequantize_max_abs", {}, {"quant_axis": axis})
    out = assert_matches_oracle(case, {"x": x, "scales": scales})
    assert out.dtype == (dtype if dtype == torch.float16 else torch.float32)
    assert out.is_contiguous(memory_format=memory_format)


def test_channel_wise_dequantize_computes_gradients_of_both_scales(backend, device):
    inputs = [
        torch.randn(shape, device=device, requires_grad=True) for shape in ((40, 5, 8), (5, 1), ())
    ]
    x, channel_scales, tensor_scale = inputs
    actual = fake_channel_wise_dequantize_max_abs(x, [channel_scales, tensor_scale], [4, 2])
    expected, grad = x.double() * channel_scales * tensor_scale / 7, torch.randn_like(actual)
    assert_all_close(*[(t, *torch.autograd.grad(t, inputs, grad)) for t in (actual, expected)])


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_fake_dequantize_max_abs_decodes_all_fp8_values(dtype, backend, device):
    x = torch.arange(256, device=device).to(torch.uint8).view(dtype).requires_grad_()
    out = fake_dequantize_max_abs(x, torch.tensor(6.0, device=device), 3)
    torch.testing.assert_close(out, x.float() * 2, rtol=0, atol=0, equal_nan=True)
    out.sum().backward()
    assert x.grad.float().tolist() == [2] * 256


def test_channel_wise_dequantize_does_not_overflow_with_17_bits_and_large_scales(backend, device):
    x = torch.full((1, 1), 60000.0, device=device).half()
    scale = torch.full((1,), 60000.0, device=device).half()
    out = fake_channel_wise_dequantize_max_abs(x, [scale, scale], [17, 17], out_dtype=torch.float32)
    assert out.item() == pytest.approx(60000**3 / 65535**2, rel=1e-6)


def test_fake_dequantize_max_abs_returns_infinity_for_zero_max_range(backend, device):
    one = torch.ones(1, device=device)
    assert fake_dequantize_max_abs(one, one, 0).item() == math.inf
