"""Tests specific to `scale` and `div_scale`."""

import math

import pytest
import torch

import triton_ops
from triton_ops import div_scale, scale

from .. import oracles, paddle_cases
from ..views import VIEWS

INTEGER_DTYPES = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]


@pytest.mark.parametrize(
    "case", paddle_cases.get_cases("scale") + paddle_cases.get_cases("div_scale")
)
def test_scale_and_div_scale_match_paddle(case, backend, device):
    # Paddle's gradient is wrong: it does not conjugate the scale.
    if case["dtypes"]["x"].startswith("complex"):
        case = {**case, "grads": []}
    paddle_cases.check_case(getattr(triton_ops, case["op"]), case, device)


def wrap_integer(value, dtype):
    limits = torch.iinfo(dtype)
    return (value - limits.min) % (limits.max - limits.min + 1) + limits.min


@pytest.mark.parametrize("as_tensor", [False, True])
@pytest.mark.parametrize("scalar", [1, -1, 2.9, -1.9, 300, 2**31 + 5, 2**53 + 1])
@pytest.mark.parametrize("dtype", INTEGER_DTYPES, ids=str)
def test_integer_scale_truncates_and_wraps(dtype, scalar, as_tensor, backend, device):
    limits = torch.iinfo(dtype)
    values = [limits.min, limits.max, 0, 7, wrap_integer(-7, dtype)]
    x = torch.tensor(values, dtype=dtype, device=device)
    scale_value = wrap_integer(int(scalar), dtype)
    scale_argument = torch.tensor(scalar, device=device) if as_tensor else scalar
    assert scale(x, scale_argument, -3.7).tolist() == [
        wrap_integer(scale_value * value - 3, dtype) for value in values
    ]
    assert scale(x, scale_argument, 200, False).tolist() == [
        wrap_integer(scale_value * (value + 200), dtype) for value in values
    ]
    quotients = [
        abs(value) // abs(scale_value) * (-1 if value * scale_value < 0 else 1) for value in values
    ]
    assert div_scale(x, scale_argument).tolist() == [
        wrap_integer(quotient, dtype) for quotient in quotients
    ]


def test_div_scale_handles_zero_integer_tensor_divisor(backend, device):
    x, zero = torch.tensor([5, -5], device=device), torch.tensor(0, device=device)
    assert triton_ops.autograd.Scale.apply(x, zero, None, 1, 0, "x/s", False).tolist() == [0, 0]
    if device == "cpu":
        with pytest.raises(ValueError, match="integer division by zero"):
            div_scale(x, zero)


@pytest.mark.parametrize("scale_value", [0, 0.5])
@pytest.mark.parametrize("bias", [0, -2])
def test_scale_and_div_scale_accept_bool_input(scale_value, bias, backend, device):
    x = torch.tensor([False, True], device=device)
    for scale_argument in (scale_value, torch.tensor(scale_value, device=device)):
        assert scale(x, scale_argument, bias).tolist() == [bool(bias), bool(scale_value or bias)]
        assert scale(x, scale_argument, bias, False).tolist() == [
            bool(scale_value and bias),
            bool(scale_value),
        ]
        assert div_scale(x, scale_argument).tolist() == [False, True]


def test_scale_keeps_precision_of_python_scalars(backend, device):
    ones = torch.ones(2, dtype=torch.float64, device=device)
    assert scale(ones, 1 + 2**-52).tolist() == [1 + 2**-52] * 2
    assert scale(ones, 0, 1e-300).tolist() == [1e-300] * 2
    # The scale exceeds float16's range.
    assert scale(ones.half() / 1024, 102400.0).tolist() == [100] * 2


def test_div_scale_is_correctly_rounded_and_keeps_sign_of_zero(backend, device):
    x = torch.arange(1.0, 2000, device=device)
    assert torch.equal(div_scale(x, 3), (x.double() / 3).float())
    for zero in (0.0, -0.0, 0.0):
        assert div_scale(x[:1], zero).item() == math.copysign(math.inf, zero)


@pytest.mark.parametrize("view", [lambda t: t, torch.conj, VIEWS[0], VIEWS[2]])
@pytest.mark.parametrize("scale_type", ["number", "complex tensor", "real tensor"])
@pytest.mark.parametrize(
    ("name", "kwargs"),
    [
        ("scale", {"bias": 1 - 2j}),
        ("scale", {"bias": 3j, "bias_after_scale": False}),
        ("div_scale", {}),
    ],
)
@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128], ids=str)
def test_complex_scale_and_gradients_match_complex128(
    dtype, name, kwargs, scale_type, view, backend, device
):
    x = torch.randn(3, 5, dtype=dtype, device=device, requires_grad=True)
    scale_value = 0.5 - 2j
    if scale_type != "number":
        scale_value = torch.randn(
            1, dtype=dtype if scale_type == "complex tensor" else dtype.to_real(), device=device
        )
    inputs = [view(x), *([] if scale_type == "number" else [scale_value.requires_grad_()])]
    grad = torch.randn_like(x)

    def run_training_step(module, x, scale_value=scale_value):
        out = getattr(module, name)(x, scale_value, **kwargs)
        return out, *torch.autograd.grad(out, inputs, grad.to(out.dtype))

    complex128_inputs = [t.to(torch.complex128) for t in inputs]
    tolerance = 1e-5 if dtype == torch.complex64 else 1e-12
    for actual, expected in zip(
        run_training_step(triton_ops, *inputs),
        run_training_step(oracles, *complex128_inputs),
        strict=True,
    ):
        assert (actual - expected).abs().max() <= tolerance * expected.abs().max()


def test_div_scale_does_not_overflow_with_huge_complex_divisor(backend, device):
    x = torch.tensor([2e30 + 0j], device=device)
    assert div_scale(x, 1e30 + 1e30j).item() == pytest.approx(1 - 1j)


def test_scale_discards_imaginary_parts_for_real_input(backend, device):
    x = torch.ones(1, device=device)
    assert scale(x, 2 + 5j, 1j).item() == scale(x, torch.tensor(2 + 5j, device=device)).item() == 2


@pytest.mark.parametrize("bias_after_scale", [False, True])
def test_scale_computes_gradient_of_tensor_scale(bias_after_scale, backend, device):
    x, scale_value = torch.tensor([1.0, 2.0], device=device), torch.tensor([[3.0]], device=device)
    scale(x, scale_value.requires_grad_(), 10, bias_after_scale).sum().backward()
    assert scale_value.grad.tolist() == [[3 if bias_after_scale else 23]]
