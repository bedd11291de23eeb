"""Quantized layers share a norm's output and a launch only if that cannot change a result."""

import textwrap

import pytest
import torch
from torch import nn

import triton_ops
from triton_ops.nn import QuantizedLinear

from ..tiny_models import compute_relative_distance

pytestmark = pytest.mark.not_emulated


def define_module(body, **children):
    scope = {"torch": torch}
    exec(f"def forward(self, x):\n{textwrap.indent(body, ' ')}", scope)
    module = type("Module", (nn.Module,), {"forward": scope["forward"]})()
    for name, child in children.items():
        module.add_module(name, child)
    return module


def build_block(attention_body, block_body="return self.attention(self.norm(x))", scheme="w8a8"):
    layers = {name: QuantizedLinear.from_linear(nn.Linear(32, 32), scheme) for name in "qkv"}
    attention = define_module(attention_body, q=layers["q"], k=layers["k"])
    return define_module(block_body, norm=nn.RMSNorm(32), attention=attention, v=layers["v"])


@torch.no_grad()
def count_quantizing_launches(block, launches, device):
    """Return how many layers quantized their own input, after checking the block's result."""
    x = torch.randn(5, 32, device=device)
    with triton_ops.backend("torch"):
        expected = block(x)
    launches.clear()
    assert compute_relative_distance(block(x), expected) < 1e-5
    return launches.count("bias_act_forward")


@pytest.mark.parametrize(
    ("attention_body", "expected_count"),
    [
        ("list(map(abs, ()))\nreturn self.q(x) + self.k(x)", 0),
        ("return self.q(x).view(x.shape) + self.k(x).to(x.dtype) * x.size(0)", 0),
        ("x = self.q(x)\nreturn self.k(x)", 1),
        ("q = self.q(x)\nx.data[:, :16] = 0\nreturn q + self.k(x)", 2),
        ("alias = x\nalias += 1\nreturn self.q(x) + self.k(x)", 2),
        ("if not self.training:\n x = self.q(x)\nreturn self.k(x) + x", 1),
        ("return self.q(x) + (lambda: x)()", 1),
    ],
)
def test_child_receives_quantized_norm_output(attention_body, expected_count, launches, device):
    block = triton_ops.patch(build_block(attention_body).to(device))
    assert count_quantizing_launches(block, launches, device) == expected_count


@pytest.mark.parametrize(
    ("statement", "expected_count"), [("pass", 0), ("h.data.mul_(2)", 1), ("h[:1].zero_()", 1)]
)
def test_use_of_float_output_disables_sharing(statement, expected_count, launches, device):
    body = f"h = self.norm(x)\nv = self.v(h)\n{statement}\nreturn v + self.attention(h) + h"
    block = triton_ops.patch(build_block("return self.q(x)", body).to(device))
    assert count_quantizing_launches(block, launches, device) == expected_count


def zero_output_features(module, inputs, output):
    output.data[:, :16] = 0  # which does not increment the version counter


def zero_input_features(module, inputs):
    inputs[0].data[:, :16] = 0


MUTATIONS = {
    "norm_hook": lambda block: block.norm.register_forward_hook(zero_output_features),
    "child_hook": lambda block: block.attention.register_forward_pre_hook(zero_input_features),
    "layer_hook": lambda block: block.attention.q.register_forward_pre_hook(zero_input_features),
    "float_layer": lambda block: block.attention.add_module("k", nn.Identity()),
    "other_scheme": lambda block: block.attention.add_module(
        "k", QuantizedLinear.from_linear(nn.Linear(32, 32).to(block.norm.weight), "fp8")
    ),
    "layer_dtype": lambda block: block.attention.half(),
}


@pytest.mark.parametrize("name", MUTATIONS)
def test_mutation_after_patch_disables_sharing(name, launches, device):
    block = triton_ops.patch(build_block("return self.q(x) + self.k(x)").to(device))
    MUTATIONS[name](block)
    assert count_quantizing_launches(block, launches, device) > 0


def test_shared_norm_receives_gradient(launches, device):
    block = triton_ops.patch(build_block("return self.q(x) + self.k(x)").to(device))
    block(torch.randn(5, 32, device=device)).sum().backward()
    assert block.norm.weight.grad.any()


def count_matmul_launches(block, launches, device):
    count_quantizing_launches(block, launches, device)
    return launches.count("quantized_matmul")


@pytest.mark.parametrize("scheme", ["w8a8", "w8a16"])
@pytest.mark.parametrize(
    ("attention_body", "expected_count"),
    [
        ("return self.q(x).relu_() + self.k(x)", 1),
        # A call in a branch does not join a group, whose launch could then be wasted.
        ("q = self.q(x)\nreturn q if self.training else self.k(x)", 1),
        ("return self.q(x).zero_() + self.q(x) + self.k(x)", 3),
        ("q = self.q(x)\nself.k.bias.neg_()\nk = self.k(x)\nself.k.bias.neg_()\nreturn q + k", 2),
        ("q = self.q(x)\nself.negate()\nk = self.k(x)\nself.negate()\nreturn q + k", 2),
        ("q = self.q(x)\nself.cast(True)\nk = self.k(x)\nself.cast(False)\nreturn q + k", 2),
    ],
)
def test_grouped_layers_match_separate_calls(
    attention_body, expected_count, scheme, launches, device
):
    block = build_block(attention_body, scheme=scheme).to(device)
    block.attention.negate = block.attention.k.bias.neg_
    block.attention.cast = lambda is_enabled: torch.set_autocast_enabled(device, is_enabled)
    if "cast" in attention_body:  # so that both backends round the same value to 16 bits
        block.attention.k.weight_scale.zero_()
    assert count_matmul_launches(triton_ops.patch(block), launches, device) == expected_count


@pytest.mark.parametrize("name", MUTATIONS)
def test_mutation_after_patch_keeps_weight_only_results(name, launches, device):
    block = build_block("return self.q(x) + self.k(x)", scheme="w8a16").to(device)
    assert count_matmul_launches(triton_ops.patch(block), launches, device) == 1
    MUTATIONS[name](block)
    assert count_matmul_launches(block, launches, device) >= 1
