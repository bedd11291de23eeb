"""Checkpointed gradients are correct if a hook, mode or backend is active in only one pass."""

import contextlib
import copy
import functools

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import triton_ops

pytestmark = pytest.mark.not_emulated


class Block(nn.Module):
    """Its saved tensors share one shape, so the checkpoint's own check cannot detect a swap."""

    def __init__(self, dropout_p=0.0):
        super().__init__()
        self.gate, self.up, self.down = (nn.Linear(8, 8) for _ in range(3))
        self.activation, self.dropout, self.norm = nn.SiLU(), nn.Dropout(dropout_p), nn.RMSNorm(8)

    def forward(self, x):
        gate, up = self.gate(x), self.up(x)
        hidden = self.activation(self.down(up * self.activation(gate)))
        return self.norm(self.dropout(hidden) + x).sin()


def register_noop_hook(name, module):
    return module.get_submodule(name).register_forward_hook(lambda *arguments: None)


CONTEXTS = {
    "activation_hook": functools.partial(register_noop_hook, "activation"),
    "layer_hook": functools.partial(register_noop_hook, "down"),
    "norm_hook": functools.partial(register_noop_hook, "norm"),
    "flop_counter": lambda module: FlopCounterMode(display=False),
    "backend": lambda module: triton_ops.backend("torch"),
}


def call_with_offloading(module, x):
    with torch.autograd.graph.save_on_cpu():
        out = module(x)
    return out.exp()


CHECKPOINTS = {
    "offloading": lambda module, x: checkpoint(
        call_with_offloading, module, x, use_reentrant=False
    ),
    "non_reentrant": functools.partial(checkpoint, use_reentrant=False),
    "reentrant": functools.partial(checkpoint, use_reentrant=True),
    "nested": lambda module, x: checkpoint(
        lambda x: checkpoint(module, x, use_reentrant=False).exp().log(), x, use_reentrant=False
    ),
}


def compute_gradients(module, x, call, forward_context=None, backward_context=None):
    torch.manual_seed(0)
    module, x = copy.deepcopy(module), x.clone().requires_grad_()
    with forward_context(module) if forward_context else contextlib.nullcontext():
        out = call(module, x * 1)
    with backward_context(module) if backward_context else contextlib.nullcontext():
        out.sum().backward()
    return out, x.grad, *(parameter.grad for parameter in module.parameters())


@pytest.mark.parametrize("pass_name", ["forward", "backward"])
@pytest.mark.parametrize(
    ("checkpoint_name", "context_name"),
    [("non_reentrant", name) for name in CONTEXTS]
    + [(name, "norm_hook") for name in ("reentrant", "nested", "offloading")],
)
def test_patch_gradients_match_with_context_in_one_pass(
    checkpoint_name, context_name, pass_name, launches, device
):
    module, x = Block(dropout_p=0.5).to(device), torch.randn(8, 8, device=device)
    call, context = CHECKPOINTS[checkpoint_name], {f"{pass_name}_context": CONTEXTS[context_name]}
    expected = compute_gradients(module, x, call)
    actual = compute_gradients(triton_ops.patch(module), x, call, **context)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    if (checkpoint_name, pass_name) == ("non_reentrant", "backward"):
        assert launches.count("bias_act_forward") == 4 and launches.count("norm_forward") == 2


@pytest.mark.parametrize("pass_name", ["forward", "backward"])
def test_module_gradients_match_with_backend_in_one_pass(pass_name, launches, device):
    layers = [triton_ops.nn.RMSNorm(8), triton_ops.nn.BiasAct(8), triton_ops.nn.LayerNorm(8)]
    module, x = nn.Sequential(*layers).to(device), torch.randn(8, 8, device=device)
    module.append(nn.Softplus())
    call, context = CHECKPOINTS["non_reentrant"], {f"{pass_name}_context": CONTEXTS["backend"]}
    actual = compute_gradients(module, x, call, **context)
    assert launches.count("norm_forward") == (4 if pass_name == "backward" else 0)
    torch.testing.assert_close(actual, compute_gradients(module, x, call), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("pass_name", ["forward", "backward"])
def test_torch_backend_gradients_match_with_mode_in_one_pass(pass_name):
    layers = [triton_ops.nn.RMSNorm(8), triton_ops.nn.BiasAct(8), triton_ops.nn.LayerNorm(8)]
    module, x = nn.Sequential(*layers, nn.Softplus()), torch.randn(8, 8)
    call = CHECKPOINTS["non_reentrant"]
    context = {f"{pass_name}_context": CONTEXTS["flop_counter"]}
    with triton_ops.backend("torch"):
        expected = compute_gradients(module, x, lambda module, x: module(x))
        torch.testing.assert_close(compute_gradients(module, x, call, **context), expected)


def test_checkpoint_supports_sequential_slice_created_in_each_pass(launches, device):
    def call(module, x):
        return checkpoint(lambda x: module[:2](x), x, use_reentrant=False)

    module = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Tanh()).to(device)
    x = torch.randn(8, 8, device=device)
    expected = compute_gradients(module, x, call)
    actual = compute_gradients(triton_ops.patch(module), x, call)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    assert launches.count("bias_act_forward") == 2


def test_recomputation_replays_choice_of_each_call(launches, device):
    def call_twice(module, x):
        with next(contexts):
            x = module(x)
        return module(x)

    module, x = Block().to(device), torch.randn(8, 8, device=device)
    contexts = iter([contextlib.nullcontext()] * 3)
    expected = compute_gradients(module, x, call_twice)[1]
    contexts = iter([triton_ops.backend("torch"), *contexts])
    out = checkpoint(call_twice, triton_ops.patch(module), x.requires_grad_(), use_reentrant=False)
    for _ in range(2):
        (actual,) = torch.autograd.grad(out.sum(), x, retain_graph=True)
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def test_selective_checkpointing_works_on_first_call(launches, device):
    class Norm(nn.Module):  # a new class, so that nothing about it is cached
        def forward(self, x):
            return x * (x.pow(2).mean(-1, keepdim=True) + 1e-5).rsqrt()

    saved_operators = [torch.ops.aten.mul.Tensor, torch.ops.aten.mm.default]
    context_fn = functools.partial(create_selective_checkpoint_contexts, saved_operators)
    call = functools.partial(checkpoint, use_reentrant=False, context_fn=context_fn)
    module, x = nn.Sequential(Norm(), Block()).to(device), torch.randn(8, 8, device=device)
    expected = compute_gradients(module, x, call)
    actual = compute_gradients(triton_ops.patch(module), x, call)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    assert "norm_backward" in launches
