"""`patch` changes only the rounding of randomly generated `forward` methods."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.nn import functional

import triton_ops

from .test_patterns import build_module

# Each statement computes `new` from the earlier values `a` and `b`.
ASSIGNMENTS = [
    "{new} = self.first({a})",
    "{new} = self.up({a})",
    "{new} = self.act({a})",
    "{new} = self.act(self.first({a}))",
    "{new} = functional.gelu({a})",
    "{new} = {a} * torch.sigmoid({a})",
    "{new} = {a} * {b}",
    "{new} = {a} * self.up({b})",
    "{new} = {a} + {b}",
    "{new} = self.drop({a})",
    "{new} = self.norm({a})",
    "{new} = self.norm({a} + {b})",
    "{new} = self.identity({a})",
    "{new} = {a}[:]",
    "{new} = {a} if {b}[0, 0] > 0.3 else -{a}",
    "{new} = {a} * (2 if self.function == functional.gelu else 3)",
    "{new} = {a} * (2 if self.indices == [1, 0] else 3)",
    "{new} = {a}[self.indices]",
    "{new} = {a} * (2 if self._method == 'double' else 3)",
    "{new} = {a} * (2 if self.__class__.__name__ == 'Module' else 3)",
    "{new} = {a} * (2 if 'eps' in self.__dict__ else 3)",
    "{new} = self.factor * {a}",
    "{new} = {a} * (2 if self.factor is None else 3)",
    "{new} = {a}.view(tuple(size for size in (-1, 8)))",
    "{new} = self.function(self.first({a}))",
    # An in-place mutation of an operand, between the nodes of a region that could be fused.
    "{new} = {a} + {b}; {change}; {new} = self.norm({new})",
    "{new} = self.drop({a}); {new} = {b} + {new}; {change}; {new} = self.norm({new})",
    "{new} = self.first({a}); {change}; {new} = self.act({new})",
    "{new} = self.act(self.identity({a})); {change}; {new} = {new} * {b}",
    "{new}_gate, {new}_up = self.wide({a}).chunk(2, -1); {new} = self.act({new}_gate) * {new}_up",
]
MUTATIONS = [
    "{new} = self.relu_in_place({a})",
    "{new} = functional.silu({a}, inplace=True)",
    "{new} = functional.leaky_relu({a}, 0.1, inplace=True)",
    "{new} = functional.elu({a}, 1.0, True)",
    "{new} = functional.hardtanh({a}, inplace=True)",
    "{new} = torch.sin_({a})",
    "{new} = {a}.mul_(2)",
    "{new} = {a}; {new} += 1",
]


def generate_forward_source(rng):
    names, lines = ["x"], []
    for index in range(rng.randint(3, 7)):
        a, b = rng.choice(names[-2:]), rng.choice(names)
        template = rng.choice(MUTATIONS if rng.random() < 0.2 else ASSIGNMENTS)
        change = rng.choice(MUTATIONS).format(new="_", a=a)
        lines.append(template.format(new=f"v{index}", a=a, b=b, change=change))
        names.append(f"v{index}")
    lines.append(f"return {names[-1]}, {rng.choice(['x', *names])}")
    return "def forward(self, x):" + "".join(f"\n    {line}" for line in lines)


def compute_outputs_and_gradients(module, x, is_training):
    with torch.set_grad_enabled(is_training):
        outs = module(x * 1)
        if not is_training:
            return outs
        loss = sum(out.sin().sum() for out in outs)
        return *outs, *torch.autograd.grad(loss, [x, *module.parameters()], materialize_grads=True)


@pytest.mark.not_emulated
@pytest.mark.filterwarnings("ignore:patch found nothing")
@pytest.mark.parametrize("seed", range(4))
def test_patch_preserves_random_forward(seed, launches, device):
    rng = random.Random(seed)
    for _ in range(25):
        source, scope = generate_forward_source(rng), {"torch": torch, "functional": functional}
        exec(source, scope)
        module = build_module(scope["forward"]).to(device, torch.float64)
        module.relu_in_place, module.function = nn.ReLU(inplace=True), functional.gelu
        module.indices, module._method, module.factor = [1, 0], "double", 1.0
        triton_ops.patch(copy.deepcopy(module))  # whose specializations the class then shares
        module.factor = rng.choice([1.0, nn.Parameter(torch.ones_like(module.weight))])
        patched = triton_ops.patch(copy.deepcopy(module))
        x = torch.randn(2, 8, device=device, dtype=torch.float64, requires_grad=True)
        for is_training in (False, True):
            try:
                expected = compute_outputs_and_gradients(module, x, is_training)
            except RuntimeError:  # the forward mutates a tensor that autograd saved
                continue
            actual = compute_outputs_and_gradients(patched, x, is_training)
            torch.testing.assert_close(actual, expected, msg=source)
    assert launches
