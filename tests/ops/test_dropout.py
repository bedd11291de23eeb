"""Tests of the `dropout_p` argument of `add_layer_norm` and `add_rms_norm`."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import triton_ops
from triton_ops import Quant, add_layer_norm, add_rms_norm, quantize

from ..compare import assert_all_close, assert_close
from .utilities import record_saved_tensors


def sample_dropout_mask(shape, p, device, n_axes=1):
    ones = torch.ones(shape, device=device)
    return add_rms_norm(ones, None, shape[-n_axes:], dropout_p=p)[1] != 0


@pytest.mark.parametrize(
    ("shape", "n_axes", "dtype"),
    [
        pytest.param((2, 9, 768), 1, torch.bfloat16, marks=pytest.mark.in_every_sample),
        pytest.param((9, 328), 1, torch.float32, marks=pytest.mark.in_every_sample),
        ((70, 3), 1, torch.float32),
        ((5, 7, 11), 2, torch.float32),
        ((2, 33001), 1, torch.float32),
        ((3, 20), 1, torch.float64),
    ],
    ids=str,
)
def test_output_and_gradients_match_float64_with_same_mask(shape, n_axes, dtype, backend, device):
    normalized_shape, p = shape[-n_axes:], 0.25
    shapes = (shape, shape, normalized_shape, normalized_shape, (*shape[:-n_axes], 1))
    tensors = [torch.randn(size, device=device, dtype=dtype, requires_grad=True) for size in shapes]
    with torch.random.fork_rng(), triton_ops.backend("torch"):
        mask = sample_dropout_mask(shape, p, device, n_axes)
    x, residual, weight, bias, scales = tensors
    outputs = add_layer_norm(
        x, residual, normalized_shape, weight, input_bias=bias, row_scales=scales, dropout_p=p
    )

    x, residual, weight, bias, scales = float64_tensors = [
        t.detach().double().requires_grad_() for t in tensors
    ]
    branch = x * scales.view(*scales.shape, *[1] * (n_axes - 1)) + bias
    pre_norm_sum = branch * mask / (1 - p) + residual
    rounded_sum = pre_norm_sum + (outputs[1] - pre_norm_sum).detach()
    expected_outputs = torch.layer_norm(rounded_sum, normalized_shape, weight), pre_norm_sum
    assert_all_close(outputs, expected_outputs)
    grads = [torch.randn_like(out) for out in outputs]
    expected_grads = torch.autograd.grad(
        expected_outputs, float64_tensors, [grad.double() for grad in grads]
    )
    for create_graph in (False, True):
        actual_grads = torch.autograd.grad(
            outputs, tensors, grads, retain_graph=True, create_graph=create_graph
        )
        assert_all_close(actual_grads, expected_grads)


def test_dropout_mask_is_independent_across_rows_columns_and_calls(backend, device):
    p = 0.3
    masks = torch.stack([sample_dropout_mask((128, 512), p, device) for _ in range(3)]).double()
    noise = (masks - (1 - p)) / (p * (1 - p)) ** 0.5
    tolerance = 4.5 / noise.numel() ** 0.5  # 4.5 standard errors of the mean
    assert noise.mean().abs() < tolerance
    for axis, lags in ((0, [1]), (1, [1, 2, 8, 64]), (2, [1, 2, 3, 4, 7, 8, 16, 256])):
        assert all((noise * noise.roll(lag, axis)).mean().abs() < tolerance for lag in lags)
    for axis in (1, 2):  # no row or column has a biased keep rate
        assert 0.75 < (noise.sum(axis) / noise.shape[axis] ** 0.5).var() < 1.25


def test_dropout_is_reproducible_under_checkpointing_and_saves_no_mask(backend, device):
    x = torch.randn(4, 64, device=device, requires_grad=True)

    def run_training_step(call_function):
        torch.manual_seed(5)
        out = call_function(lambda x: add_rms_norm(x, x, 64, dropout_p=0.5)[0], x)
        return out, *torch.autograd.grad(out.sin().sum(), x)

    with record_saved_tensors() as saved_tensors:
        expected = run_training_step(lambda f, x: f(x))
    # The saved tensors include the input of `sin`.
    assert backend == "torch" or sorted(t.numel() for t in saved_tensors) == [1, 4, 256, 256]
    actual = run_training_step(lambda f, x: checkpoint(f, x, use_reentrant=False))
    assert all(map(torch.equal, actual, expected))


@pytest.mark.parametrize("backend_name", ["auto", "triton"])
@pytest.mark.not_emulated
def test_compiled_dropout_samples_new_mask_per_call(backend_name, launches, device):
    torch.compiler.reset()
    x = torch.ones(8, 64, device=device, requires_grad=True)
    function = lambda x: add_rms_norm(x, None, 64, dropout_p=0.5)[1]  # noqa: E731
    with triton_ops.backend(backend_name):
        compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
        first, second = compiled(x), compiled(x)
    assert not torch.equal(first, second) and set(first.unique().tolist()) == {0, 2}
    assert torch.equal(torch.autograd.grad(first.sum(), x)[0], first)


def test_dropout_handles_boundary_arguments_and_quantized_output(backend, device):
    x, residual = torch.randn(2, 3, 16, device=device)
    assert torch.equal(add_rms_norm(x, residual, 16, dropout_p=1)[1], residual)
    assert add_rms_norm(x[:0], None, 16, dropout_p=0.5)[0].shape == (0, 16)
    quantized, pre_norm_sum = add_rms_norm(x, residual, 16, dropout_p=0.5, quant=Quant())
    assert_close(quantized.scales, quantize(torch.rms_norm(pre_norm_sum, [16]), Quant()).scales)
    with pytest.raises(ValueError, match="dropout_p must be from 0 to 1"):
        add_rms_norm(x, residual, 16, dropout_p=1.5)
