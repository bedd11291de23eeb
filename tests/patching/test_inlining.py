"""A patched module skips a linear child's `__call__` only while that has no effect."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

from triton_ops import patch

pytestmark = pytest.mark.not_emulated


class GatedMlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = (nn.Linear(8, 8) for _ in range(3))

    def forward(self, x):
        return self.down(nn.functional.silu(self.gate(x)) * self.up(x))


def add_hook_during_forward(model):
    def add_hook(module, args):
        model.down.register_forward_hook(lambda _, __, output: output + 1)

    model.gate.register_forward_pre_hook(add_hook)


def replace_parameter(model):
    weight = model.down.weight * 2
    del model.down.weight
    model.down.weight = weight


@pytest.mark.parametrize(
    "modify",
    [
        add_hook_during_forward,
        replace_parameter,
        lambda model: vars(model.down).update(bias=None),
        lambda model: setattr(model.down, "forward", torch.neg),
        lambda model: setattr(model, "down", nn.Tanh()),
        lambda model: parametrize.register_parametrization(model.down, "weight", nn.Tanh()),
    ],
)
def test_modified_linear_child_is_called(modify, launches, device):
    reference, x = GatedMlp().to(device), torch.randn(3, 8, device=device)
    model = patch(copy.deepcopy(reference))
    torch.testing.assert_close(model(x), reference(x))
    modify(model)
    modify(reference)
    torch.testing.assert_close(model(x), reference(x))
    assert launches == ["bias_act_forward"] * 2


def test_replaced_linear_forward_is_called(launches, device, monkeypatch):
    model, x = patch(GatedMlp().to(device)), torch.randn(3, 8, device=device)
    model(x)
    monkeypatch.setattr(nn.Linear, "forward", lambda self, x: x + 1)
    torch.testing.assert_close(model(x), nn.functional.silu(x + 1) * (x + 1) + 1)
