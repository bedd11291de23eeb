"""The gradient guard: a backward pass through a quantized output raises."""

import copy
import io

import pytest
import torch
from torch import nn

import triton_ops
from triton_ops import Quant, Quantized, dequantize, fused_bias_act, quantize, rms_norm
from triton_ops.nn import Int8Linear

from .test_pytorch_features import _fresh_compiler  # noqa: F401

INT8_ARGUMENTS = {"quant_scale": 0.25, "quant_max_bound": 127, "quant_min_bound": -127}


def make_static_quant(x):
    return Quant(per="tensor", scales=x.new_full((), 0.1).detach())


def copy_to_float_buffer(x, values):
    out = torch.zeros_like(x)
    out[:] = values
    return out


PRODUCERS = {
    "norm": lambda x: rms_norm(x, [8], quant=Quant()),
    "static": lambda x: fused_bias_act(x, quant=make_static_quant(x)),
    "fp8": lambda x: triton_ops.gated_act(x, x, quant=Quant(torch.float8_e4m3fn)),
    "quantize": lambda x: quantize(x, Quant()),
    "paddle": lambda x: Quantized(fused_bias_act(x, **INT8_ARGUMENTS), make_static_quant(x).scales),
}
CONSUMERS = {
    "dequantize": lambda x, quantized: dequantize(*quantized),
    "product": lambda x, quantized: quantized.values.float() * quantized.scales,
    "values_only": lambda x, quantized: quantized.values.T.contiguous().T.to(x.dtype) * 0.1,
    "concatenated": lambda x, quantized: (
        torch.cat([quantized.values, quantized.values]).chunk(2)[1].float()
    ),
    "written": lambda x, quantized: copy_to_float_buffer(x, quantized.values),
}
EXECUTION_MODES = {
    "eager": lambda module, x: module,
    "compile": lambda module, x: torch.compile(module, fullgraph=True, backend="aot_eager"),
    "export": lambda module, x: torch.export.export(module, (x.detach(),)).module(),
    "func": lambda module, x: torch.func.grad(lambda x: module(x).sum()),
}
raises_guard_error = pytest.raises(RuntimeError, match="fake_quantize")


class SkipConnection(nn.Module):
    """Computes `x + branch(x)`. `x` always gets a gradient, so autograd alone would not raise."""

    def __init__(self, branch):
        super().__init__()
        self.branch = branch

    def forward(self, x):
        return x + self.branch(x)


def assert_backward_raises(branch, mode, device):
    x = torch.randn(3, 8, device=device, requires_grad=True)
    function = EXECUTION_MODES[mode](SkipConnection(branch), x)
    if mode == "func":
        with raises_guard_error:
            function(x)
        return
    out = function(x)
    with torch.no_grad():
        torch.testing.assert_close(out, x + branch(x))
    with raises_guard_error:
        out.sum().backward()


@pytest.mark.parametrize("producer", PRODUCERS)
@pytest.mark.parametrize("consumer", CONSUMERS)
def test_backward_raises_for_each_producer_and_consumer(producer, consumer, backend, device):
    assert_backward_raises(
        lambda x: CONSUMERS[consumer](x, PRODUCERS[producer](x)), "eager", device
    )


@pytest.mark.parametrize("mode", ["compile", "export", "func"])
@pytest.mark.parametrize(
    ("producer", "consumer"),
    [
        ("norm", "dequantize"),
        ("static", "values_only"),
        ("quantize", "product"),
        ("paddle", "concatenated"),
    ],
)
def test_backward_raises_in_each_execution_mode(producer, consumer, mode, either_backend, device):
    assert_backward_raises(lambda x: CONSUMERS[consumer](x, PRODUCERS[producer](x)), mode, device)


@pytest.mark.parametrize("mode", EXECUTION_MODES)
def test_backward_through_pre_norm_sum_raises(mode, either_backend, device):
    assert_backward_raises(
        lambda x: triton_ops.add_rms_norm(x, x, [8], quant=Quant())[1], mode, device
    )


@pytest.mark.parametrize("mode", EXECUTION_MODES)
@pytest.mark.parametrize("is_static", [False, True])
def test_backward_through_int8_linear_chain_raises(is_static, mode, either_backend, device):
    linear = nn.Linear(8, 8, device=device)
    first_layer = Int8Linear.from_linear(
        linear, quant=make_static_quant(linear.bias) if is_static else None
    )
    assert_backward_raises(first_layer.feed(Int8Linear.from_linear(linear)), mode, device)


@pytest.mark.parametrize("producer", ["norm", "static"])
def test_backward_through_scales_raises_when_values_are_detached(producer, backend, device):
    assert_backward_raises(
        lambda x: (quantized := PRODUCERS[producer](x)).values.data.float() * quantized.scales,
        "eager",
        device,
    )


def test_backward_raises_when_only_weight_requires_grad(backend, device):
    weight = torch.ones(8, device=device, requires_grad=True)
    quantized = rms_norm(torch.randn(3, 8, device=device), [8], weight, quant=Quant())
    with raises_guard_error:
        (dequantize(*quantized) + weight).sum().backward()


def test_jvp_through_quantized_output_raises(either_backend, device):
    x = torch.randn(3, 8, device=device)
    with pytest.raises(RuntimeError, match="jvp"):
        torch.func.jvp(SkipConnection(lambda x: dequantize(*PRODUCERS["norm"](x))), (x,), (x,))


def test_backward_that_bypasses_quantized_output_succeeds(backend, device):
    x, gain = (torch.randn(3, 8, device=device, requires_grad=True) for _ in range(2))
    quantized = PRODUCERS["norm"](x)
    assert torch.equal(
        torch.autograd.grad((dequantize(*quantized) * gain).sum(), gain)[0], dequantize(*quantized)
    )
    (x + dequantize(quantized.values.detach(), quantized.scales.detach())).sum().backward()
    assert (x.grad == 1).all()


def test_guarded_values_save_and_copy_as_base_tensors(backend, device):
    quantized = PRODUCERS["norm"](torch.randn(3, 8, device=device, requires_grad=True))
    torch.save(quantized, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert type(loaded) is Quantized and torch.equal(loaded.scales, quantized.scales)
    for values in (loaded.values, copy.deepcopy(quantized.values)):
        assert type(values) is torch.Tensor and torch.equal(values, quantized.values)
        assert repr(values) == repr(quantized.values)


@pytest.mark.parametrize("mode", ["eager", "compile"])
@pytest.mark.parametrize("quant", [None, Quant()], ids=["float", "quantized"])
def test_backward_raises_through_op_with_another_trainable_input(quant, mode, backend, device):
    x, bias = (torch.randn(shape, device=device, requires_grad=True) for shape in ((3, 8), (8,)))

    def run_branch(x):
        out = fused_bias_act(
            quantize(x, Quant()).values.int(), bias, compute_dtype="fp32", quant=quant
        )
        return out if quant is None else out.values.float()

    out = EXECUTION_MODES[mode](SkipConnection(run_branch), x)(x)
    with raises_guard_error:
        torch.autograd.grad(out.sum(), x)


def test_guarded_values_convert_to_frozen_parameter(backend, device):
    quantized = quantize(torch.randn(3, 8, device=device, requires_grad=True), Quant())
    weight = nn.Parameter(quantized.values, requires_grad=False)
    scales = nn.Parameter(quantized.scales)
    dequantize(weight, scales).sum().backward()
    assert torch.equal(scales.grad, quantized.values.sum(1, keepdim=True).float())


WRITE_OPS = {
    "setitem": lambda buffer, values: buffer.__setitem__(slice(None), values),
    "copy": lambda buffer, values: buffer.copy_(values),
    "copy_to_view": lambda buffer, values: buffer[1].copy_(values[1]),
    "add": lambda buffer, values: buffer.add_(values),
    "out": lambda buffer, values: torch.cat([values], out=buffer),
}


@pytest.mark.parametrize("write_op", WRITE_OPS)
def test_backward_through_existing_integer_buffer_raises(write_op, backend, device):
    x = torch.randn(3, 8, device=device, requires_grad=True)
    buffer, quantized = torch.zeros_like(x, dtype=torch.int8), quantize(x, Quant())
    for _ in range(2):
        WRITE_OPS[write_op](buffer.zero_(), quantized.values)
        assert torch.equal(buffer[1], quantized.values[1])
        with raises_guard_error:
            (dequantize(buffer, quantized.scales) + x).sum().backward(retain_graph=True)
    assert not dequantize(buffer.detach_(), quantized.scales).requires_grad


def test_write_into_integer_parameter_raises(backend, device):
    values = quantize(torch.randn(3, 8, device=device, requires_grad=True), Quant()).values
    parameter = nn.Parameter(values.new_zeros(3, 8).data, requires_grad=False)
    with pytest.raises(RuntimeError, match="cannot be written into a Parameter"):
        parameter.copy_(values)
