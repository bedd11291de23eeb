"""Bit-exact tests of the static int8 and fp8 quantization epilogue of `fused_bias_act`."""

import math
from decimal import ROUND_HALF_EVEN, ROUND_HALF_UP, Decimal

import pytest
import torch

from triton_ops import fused_bias_act

from ..cases import CASES
from ..compare import to_float64

FP8 = torch.float8_e4m3fn


def quantize_with_bounds(x, qmax, qmin, round_type=0):
    """Quantize `x` to [`qmin`, `qmax`] with a multiplier of 1."""
    return fused_bias_act(
        x, None, None, None, None, "identity", "default", 1 / qmax, round_type, qmax, qmin
    )


def append_adjacent_floats(x):
    return torch.cat([x, x.nextafter(x + 1), x.nextafter(x - 1)])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(("round_type", "mode"), [(0, ROUND_HALF_EVEN), (1, ROUND_HALF_UP)])
@pytest.mark.parametrize(("qmax", "qmin"), [(127, -127), (127, -128), (7, -8), (100, 5)])
def test_int8_epilogue_rounds_ties_and_adjacent_floats(
    dtype, round_type, mode, qmax, qmin, backend, device
):
    x = append_adjacent_floats(torch.arange(-140, 140, 0.5, dtype=dtype, device=device))
    rounded = [int(Decimal(value).to_integral_value(mode)) for value in x.tolist()]
    actual = quantize_with_bounds(x, qmax, qmin, round_type)
    assert actual.dtype == torch.int8
    assert actual.tolist() == [min(max(value, qmin), qmax) for value in rounded]


def test_fp8_epilogue_rounds_ties_and_adjacent_floats(backend, device):
    representable = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    x = append_adjacent_floats(
        torch.cat([representable, (representable[1:] + representable[:-1]) / 2])
    )
    x = torch.cat([x, -x]).clamp(-448, 448)
    actual = quantize_with_bounds(x.to(device), 448, -448)
    assert actual.dtype == FP8
    assert torch.equal(actual.cpu().view(torch.uint8), x.to(FP8).view(torch.uint8))


@pytest.mark.parametrize("round_type", [0, 1])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_epilogue_saturates_and_handles_nan(round_type, dtype, backend, device):
    x = torch.tensor([1000, -1000, math.inf, -math.inf, math.nan], dtype=dtype, device=device)
    assert quantize_with_bounds(x, 127, -127, round_type).tolist() == [127, -127, 127, -127, 0]
    *saturated, nan = quantize_with_bounds(x, 448, -448, round_type).float().tolist()
    assert saturated == [448, -448, 448, -448]
    assert math.isnan(nan)


@pytest.mark.parametrize(("qmax", "dtype"), [(127, torch.int8), (448, FP8)], ids=str)
@pytest.mark.parametrize("name", ["all_operands", "packed_all_operands"])
def test_fused_bias_act_quantizes_int32_input_with_all_operands(name, qmax, dtype, backend, device):
    case = CASES[name]
    tensors = case.make_tensors(device)
    tensors["x"] = (tensors["x"].detach() * 3).int()
    quant_kwargs = {"quant_scale": 0.2, "quant_max_bound": qmax, "quant_min_bound": -qmax}
    actual = fused_bias_act(**tensors, **case.attributes, compute_dtype="fp16", **quant_kwargs)
    assert (actual.dtype, actual.requires_grad) == (dtype, False)

    expected = (case.run_oracle(**to_float64(tensors))[0] * 0.2 * qmax).clamp(-qmax, qmax)
    half_ulp = 0.5 if dtype == torch.int8 else (expected.abs() / 16).clamp(min=2**-10)
    assert ((actual.double() - expected).abs() <= half_ulp + 1e-3).all()
