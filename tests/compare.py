"""Assertions that compare outputs and gradients with float64 oracles."""

import torch

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def assert_close(actual, expected):
    """Assert equality up to one rounding to `actual.dtype` plus the arithmetic error before it."""
    expected = expected.detach()
    magnitude = max(1.0, expected.abs().max().item()) if expected.numel() else 1.0
    arithmetic_tolerance = 1e-12 if actual.dtype == torch.float64 else 1e-5
    torch.testing.assert_close(
        actual.detach().double(),
        expected.double(),
        rtol=torch.finfo(actual.dtype).eps / 2,
        atol=arithmetic_tolerance * magnitude,
    )


def to_float64(tensors):
    return {
        name: tensor.detach().double().contiguous().requires_grad_(tensor.requires_grad)
        for name, tensor in tensors.items()
    }


def as_tuple(outputs):
    return (outputs,) if torch.is_tensor(outputs) else sum(map(as_tuple, outputs), ())


def assert_all_close(actual, expected):
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        assert_close(actual_tensor, expected_tensor)


def compute_gradients(outputs, tensors, grads=None, **kwargs):
    trainable = [tensor for tensor in tensors.values() if tensor.requires_grad]
    return torch.autograd.grad(outputs, trainable, grads, **kwargs)


def assert_matches_oracle(
    case, tensors, function=None, make_grad=torch.randn_like, output_indices=None
):
    """Compare the outputs and gradients of `function` (default: `case`) with the oracle's.

    Only the outputs at `output_indices` (default: all) receive a gradient. Returns the first
    output.
    """
    float64_tensors = to_float64(tensors)
    outputs = as_tuple((function or case)(**tensors))
    # The residual norms normalize the pre-norm sum after it is rounded to its dtype, so the oracle
    # must use the same rounded value.
    oracle_kwargs = {"rounded_sum": outputs[1].detach()} if case.name.startswith("add_") else {}
    expected_outputs = case.run_oracle(**float64_tensors, **oracle_kwargs)
    assert_all_close(outputs, expected_outputs)
    assert all(out.is_contiguous() or case.is_pointwise for out in outputs)
    output_indices = [
        i for i in output_indices or range(len(outputs)) if expected_outputs[i].requires_grad
    ]
    if output_indices:
        grads = [make_grad(outputs[i]) for i in output_indices]
        grad_kwargs = {"allow_unused": True, "materialize_grads": True}
        assert_all_close(
            compute_gradients([outputs[i] for i in output_indices], tensors, grads, **grad_kwargs),
            compute_gradients(
                [expected_outputs[i] for i in output_indices],
                float64_tensors,
                [g.double() for g in grads],
                **grad_kwargs,
            ),
        )
    return outputs[0]
