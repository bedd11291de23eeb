"""PyTorch's features on the losses and the rotary embedding, whose shapes fit no `Case`."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import triton_ops

from .. import oracles
from ..compare import as_tuple, assert_all_close
from .test_training_loops import OpRecorder

pytestmark = pytest.mark.not_emulated


def make_target(x):
    return torch.arange(x.shape[0], device=x.device) % 4


def make_tables(x):
    angles = torch.arange(x.shape[2], device=x.device)[None, :, None] + x.new_ones(4).cumsum(0)
    return angles.cos(), angles.sin()


# For each op: the input shapes, in which None is the row count, the function, and its oracle.
CALLS = {
    "cross_entropy": (
        [(None, 6)],
        lambda x: triton_ops.cross_entropy(x, make_target(x), softcap=3.0),
        lambda x: oracles.cross_entropy(x, make_target(x), softcap=3.0),
    ),
    "linear_cross_entropy": (
        [(None, 8), (6, 8)],
        lambda x, weight: triton_ops.linear_cross_entropy(x, weight, make_target(x)),
        lambda x, weight: oracles.cross_entropy(x @ weight.T, make_target(x)),
    ),
    "rotary_embedding": (
        [(1, 2, None, 6), (1, 1, None, 6)],
        lambda query, key: triton_ops.apply_rotary_embedding(query, key, *make_tables(query)),
        lambda *heads: [oracles.apply_rotary_embedding(x, *make_tables(x)) for x in heads],
    ),
}
# For each public Function: its op, and the same call through `apply`.
FUNCTION_CALLS = {
    "CrossEntropy": ("cross_entropy", lambda apply, x: apply(x, make_target(x), softcap=3.0)),
    "LinearCrossEntropy": (
        "linear_cross_entropy",
        lambda apply, x, weight: apply(x, weight, target=make_target(x)),
    ),
    "RotaryEmbedding": (
        "rotary_embedding",
        lambda apply, query, key: apply(query, key, *make_tables(query)),
    ),
}
parametrize_ops = pytest.mark.parametrize("name", CALLS)


def make_inputs(name, device, n_rows=5, dtype=torch.float32):
    shapes = [[size or n_rows for size in shape] for shape in CALLS[name][0]]
    inputs = [torch.randn(shape, device=device, dtype=dtype) for shape in shapes]
    inputs = [x.transpose(1, 2).contiguous().transpose(1, 2) if x.ndim == 4 else x for x in inputs]
    return [x.requires_grad_() for x in inputs]


def assert_matches_float64(name, function, inputs):
    def run(function, inputs):
        outputs = as_tuple(function(*inputs))
        return *outputs, *torch.autograd.grad(sum(out.sin().sum() for out in outputs), inputs)

    exact = [x.detach().double().requires_grad_() for x in inputs]
    assert_all_close(run(function, inputs), run(CALLS[name][2], exact))


@pytest.mark.parametrize("function_name", FUNCTION_CALLS)
def test_apply_accepts_default_and_keyword_arguments(function_name, backend, device):
    name, call = FUNCTION_CALLS[function_name]
    apply = getattr(triton_ops.autograd, function_name).apply
    count = len(CALLS[name][0]) if name == "rotary_embedding" else 1
    inputs = make_inputs(name, device)
    assert_matches_float64(name, lambda *inputs: as_tuple(call(apply, *inputs))[:count], inputs)


@parametrize_ops
@pytest.mark.parametrize("backend_name", ["auto", "triton"])
def test_op_compiles_with_dynamic_rows(name, backend_name, launches, device):
    torch.compiler.reset()
    compiled = torch.compile(CALLS[name][1], fullgraph=True, backend="aot_eager")
    with triton_ops.backend(backend_name):
        for n_rows in (5, 7, 9):
            assert_matches_float64(name, compiled, make_inputs(name, device, n_rows))
    assert bool(launches) == (backend_name == "triton" or name == "linear_cross_entropy")


@parametrize_ops
def test_exported_op_keeps_gradients(name, launches, device):
    module = type("Wrapper", (torch.nn.Module,), {"forward": lambda _, *x: CALLS[name][1](*x)})()
    inputs = make_inputs(name, device)
    program = torch.export.export(module, tuple(x.detach() for x in inputs))
    assert_matches_float64(name, program.module(), inputs)
    assert launches


@parametrize_ops
def test_op_passes_opcheck(name, launches, device):
    inputs = make_inputs(name, device)
    with OpRecorder() as recorder:
        torch.autograd.grad(sum(out.sum() for out in as_tuple(CALLS[name][1](*inputs))), inputs)
    assert [op._opname for op, _ in recorder.calls] == [name, f"{name}_backward"]
    for op, args in recorder.calls:
        args = [arg.detach() if torch.is_tensor(arg) else arg for arg in args]
        assert set(torch.library.opcheck(op, tuple(args)).values()) == {"SUCCESS"}


@parametrize_ops
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_op_supports_checkpointing(name, use_reentrant, backend, device):
    inputs = make_inputs(name, device)
    exact = [x.detach().double().requires_grad_() for x in inputs]
    outputs = checkpoint(CALLS[name][1], *inputs, use_reentrant=use_reentrant)
    for results in (outputs, CALLS[name][2](*exact)):
        sum(out.sin().sum() for out in as_tuple(results)).backward()
    assert_all_close([x.grad for x in inputs], [x.grad for x in exact])


@parametrize_ops
def test_op_passes_gradcheck_in_every_mode(name, backend, device):
    function, inputs = CALLS[name][1], make_inputs(name, device, 2, torch.float64)
    options = {"check_batched_grad": True, "fast_mode": True}
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(function, inputs, **options)


@parametrize_ops
def test_op_supports_vmap_of_grad(name, either_backend, device):
    inputs = [torch.stack([x, 2 * x]).detach() for x in make_inputs(name, device)]

    def compute_gradients(function, inputs):
        compute_loss = lambda *x: sum(out.sin().sum() for out in as_tuple(function(*x)))  # noqa: E731
        return [torch.vmap(torch.func.grad(compute_loss))(*inputs)]

    expected = compute_gradients(CALLS[name][2], [x.double() for x in inputs])
    assert_all_close(compute_gradients(CALLS[name][1], inputs), expected)
