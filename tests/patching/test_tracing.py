"""A patched `forward` is correct for any Python construct, whether or not it is fused."""

import collections
import copy
import enum
import functools
import textwrap

import numpy
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.parametrizations import spectral_norm

from triton_ops import patch, patched, quantize_model, unpatch

pytestmark = [pytest.mark.not_emulated, pytest.mark.filterwarnings("ignore:patch found nothing")]
Pair = collections.namedtuple("Pair", "first second")
Mode = enum.Enum("Mode", "FAST SLOW")


class Schedule:
    def __init__(self):
        self.step = 1

    def advance(self):
        self.step += 1


class Counter(nn.Module):
    """Changes its own attributes, and the containers that it is given."""

    def __init__(self):
        super().__init__()
        self.count, self.history, self.last_input = 1.0, [1.0], None
        self.schedule = Schedule()

    def forward(self, x, output_list=None):
        self.count, self.last_input = self.count + 1, x.detach()
        self.history.append(self.count)
        self.schedule.advance()
        if output_list is not None:
            output_list.append(3.0)
        return x


class ReturnsDict(nn.Module):
    def forward(self, x):
        return {2: x, 3: x}


class Block(nn.Module):
    def __init__(self, **attributes):
        super().__init__()
        self.up, self.down, self.norm = nn.Linear(8, 8), nn.Linear(8, 8), nn.LayerNorm(8)
        self.identity, self.relu_in_place = nn.Identity(), nn.ReLU(inplace=True)
        self.counter, self.returns_dict = Counter(), ReturnsDict()
        self.activation, self.partial = functional.gelu, functools.partial(torch.mul, other=2)
        self.indices, self.table, self.pair = [1, 0], {"factor": 2}, Pair(2, 3)
        self.mode, self.numpy_factor, self.reads = Mode.FAST, numpy.float64(2), [0]
        self._path, self._method, self.node = "a", "b", 2
        for name, value in attributes.items():
            setattr(self, name, value)

    def run_mlp(self, x):
        return self.down(functional.gelu(self.up(x)))

    @property
    def read_count(self):
        self.reads[0] += 1
        return self.reads[0]

    @property
    def doubled_node(self):
        return 2 * self.node


def define_class(body, parameters=""):
    scope = {"torch": torch, "nn": nn, "F": functional, "Mode": Mode, "Block": Block}
    method = f"def forward(self, x, {parameters}):\n{textwrap.indent(body, ' ')}"
    exec(f"class Subject(Block):\n{textwrap.indent(method, ' ')}", scope)
    return scope["Subject"]


def run_forward_backward(module, x):
    out = module(x * 1)
    inputs = [x, *module.parameters()]
    return out, *torch.autograd.grad(out.sin().sum(), inputs, materialize_grads=True)


def assert_patch_preserves_results(body, device, parameters="", prepare=lambda module: None):
    """Return the labels of the patched module, after comparing two calls with the original."""
    modules = []
    for transform in (lambda module: module, patch):
        torch.manual_seed(0)
        modules.append(transform(define_class(body, parameters)().to(device, torch.float64)))
        prepare(modules[-1])
    x = torch.randn(2, 8, device=device, dtype=torch.float64, requires_grad=True)
    for _ in range(2):
        expected, actual = (run_forward_backward(module, x) for module in modules)
        torch.testing.assert_close(actual, expected)
    return patched(modules[1])


# Each is the factor of an MLP's result. The tracer implements these exactly.
FUSED_FACTORS = [
    "2 if self._path == 'a' and self._method == 'b' else 1",
    "self.node",
    "self.doubled_node",
    "2 if self.__class__.__name__ == 'Subject' else 1",
    "self.__dict__['node']",
    "self.pair.second",
    "self.partial(x)",
    "x[self.indices]",
    "x[:, self.indices].sum()",
    "2 if self.mode == Mode.FAST else 1",
    "2 if isinstance(self.indices, list) else 1",
    "2 if isinstance(self.node, (int, float)) else 1",
    "2 if isinstance(self.norm, nn.LayerNorm) else 1",
    "2 if hasattr(self, 'absent') else getattr(self, 'node', 1)",
    "x * self.numpy_factor",
    "(-2) ** x.shape[0]",
    "self.counter.count",
    "len(self.indices) + sum(self.indices) + self.table['factor']",
    "2 if self.indices[:1] == [1] else 1",
]
UNSUPPORTED_FACTORS = [
    "2 if self.activation == F.gelu else 1",
    "2 if self.activation != F.gelu else 1",
    "2 if self.activation in (F.gelu, F.relu) else 1",
    "2 if self.run_mlp == self.run_mlp else 1",
    "2 if self.activation.__name__ == 'gelu' else 1",
    "2 if self.indices == [1, 0] else 1",
    "2 if [1, 0] == self.indices else 1",
    "2 if self.indices == (1, 0) else 1",
    "2 if self.table == {'factor': 2} else 1",
    "2 if self.pair == (2, 3) else 1",
    "2 if 'factor' in self.table else 1",
    "2 if 'node' in self.__dict__ else 1",
    "2 if 'up' in self._modules else 1",
    "2 if self.__class__ == Block else 1",
    "2 if x.__class__.__name__ == 'Tensor' else 1",
    "2 if 'Linear' in f'{self.up}' else 1",
    "2 if 'gelu' in '%s' % (self.activation,) else 1",
    "2 if x.device.index is None else 1",
    "2 if x._base is None else 1",
    "2 if (self.identity(None) if self.node else self.node) is None else 1",
    "2 if x.clone().retain_grad() is None else 1",
    "getattr(self.identity(3), 'ndim', 2)",
    "self.read_count",
]


@pytest.mark.parametrize("factor", FUSED_FACTORS + UNSUPPORTED_FACTORS)
def test_patch_preserves_expression_value(factor, launches, device):
    labels = assert_patch_preserves_results(f"return ({factor}) * self.run_mlp(x)", device)
    if factor in FUSED_FACTORS:
        assert "" in labels and launches


STATEMENTS = {
    "child_attribute": "return self.run_mlp(self.counter(x)) * self.counter.count",
    "child_tensor": "h = self.run_mlp(self.counter(x))\n"
    "return h if self.counter.last_input is None else 2 * h",
    "child_list_item": "return self.run_mlp(self.counter(x)) * self.counter.history[-1]",
    "child_state": "return self.run_mlp(self.counter(x)) * self.counter.schedule.step",
    "scalar_gate": "return F.silu(x.sum()) * x.mean()",
    "empty_gate": "return (F.silu(x[:, :0]) * x[:, :0].sin()).sum() + x",
    "dropout_of_all": "return self.norm(x + F.dropout(self.up(x), 1.0))",
    "local_list": "items = [1.0]\nreturn self.run_mlp(self.counter(x, items)) * items[-1]",
    "attribute_list": "return self.run_mlp(self.counter(x, self.indices)) * len(self.indices)",
    "list_alias": "a = b = [x]\na += x.chunk(1)\nreturn self.run_mlp(x) * len(b)",
    "number_alias": "a = b = x.shape[0]\na += 1\nreturn self.run_mlp(x) * a / b",
    "unpacked_dict": "a, b = self.returns_dict(x)\nreturn self.run_mlp(x) * a + b",
    "shape_before_change": "h = self.run_mlp(x)\nshape = h.shape\nh.unsqueeze_(0)\n"
    "return h * shape[0]",
    "gate_alias": "y = x.detach().clone()\n"
    "return F.silu(self.identity(y)) * self.relu_in_place(y) + x",
    "relu_gate_changed_later": "y = F.relu(self.identity(x)) * self.norm.weight.exp()\n"
    "x += 1\nreturn y + x",
    "sliced_norm": "x = x.repeat(64, 1)[:100]\n"
    "return x * (x.pow(2).mean(-1, keepdim=True) + 1e-5).rsqrt()",
    "odd_halves": "gate, up = self.up(x)[:, :3].chunk(2, -1)\nreturn F.silu(gate) * up",
}


@pytest.mark.parametrize("name", STATEMENTS)
def test_patch_preserves_statement_effect(name, launches, device):
    assert_patch_preserves_results(STATEMENTS[name], device)


@pytest.mark.parametrize(
    "change",
    [
        "F.leaky_relu(h, 0.1, inplace=True)",
        "F.elu(h, 1.0, True)",
        "F.hardtanh(h, inplace=True)",
        "F.threshold(h, 0.1, 2.0, True)",
        "F.relu(h, 1)",
        "torch.relu_(h)",
        "nn.init.ones_(h.data)",
        "self.relu_in_place(h)",
    ],
)
def test_rewrite_does_not_cross_in_place_operator(change, launches, device):
    body = f"h = self.up(x)\nsummed = h + x\n{change}\nreturn self.norm(summed) + h"
    assert "" not in assert_patch_preserves_results(body, device)


class CenteringNorm(nn.Module):
    """Unlike the kernel, it does not save its input for the backward pass."""

    def forward(self, x):
        x = x - x.mean(-1, keepdim=True)
        return x * (x.pow(2).mean(-1, keepdim=True) + 1e-5).rsqrt()


@pytest.mark.parametrize(
    "body",
    [
        "x += self.up(self.norm(x))\nreturn x",
        "residual = x\nx = self.norm(x=x)\nreturn residual.add_(self.up(x))",
        "x = x + x.sin()\nx += self.up(self.norm(x))\nreturn x",
        "for layer in self.layers:\n x += layer(x)\nreturn x",
    ],
)
def test_patched_norm_allows_later_input_mutation(body, launches, device):
    def replace_norms(module):
        is_patched = bool(patched(module))
        module.norm = CenteringNorm()
        module.layers = nn.ModuleList([nn.Sequential(CenteringNorm())])
        if is_patched:
            patch(module)

    assert_patch_preserves_results(body, device, prepare=replace_norms)
    assert "norm_backward" in launches


def test_quantized_layer_allows_later_input_mutation(launches, device):
    module = define_class("x += self.run_mlp(x)\nreturn x")().to(device)
    quantize_model(module, "w8a16")
    unpatch(module)
    x = torch.randn(2, 8, device=device, requires_grad=True)
    (expected,) = torch.autograd.grad(module(x * 1).sum(), x)
    (actual,) = torch.autograd.grad(patch(module)(x * 1).sum(), x)
    torch.testing.assert_close(actual, expected)
    assert "" in patched(module)


def test_trace_does_not_mutate_default_argument(launches, device):
    body = "calls.append(1)\nreturn self.run_mlp(x) * len(calls)"
    assert "" not in assert_patch_preserves_results(body, device, "calls=[]")


def test_patch_preserves_slice_that_affects_only_large_inputs(launches, device):
    cls = define_class("x = x[:100]\nreturn x * (x.pow(2).mean(-1, keepdim=True) + 1e-5).rsqrt()")
    assert patch(cls())(torch.randn(101, 8, device=device)).shape == (100, 8)


def test_patched_forward_raises_on_too_many_values_to_unpack(launches, device):
    module = patch(define_class("rows, _ = x.shape\nreturn self.run_mlp(x) * rows")().to(device))
    assert "" in patched(module)
    with pytest.raises(ValueError, match="values to unpack"):
        module(torch.randn(1, 2, 8, device=device))


class StepFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, module):
        module.step += 1
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad, None


class Stepper(nn.Module):
    step = 1

    @property
    def next_step(self):
        self.step += 1

    @staticmethod
    def increment_step(module):
        module.step += 1


@pytest.mark.parametrize(
    ("method_name", "statement"),
    [
        ("forward", "setattr(self, 'STEP'.lower(), self.step + 1)"),
        ("forward", "vars(self).update(step=self.step + 1)"),
        ("forward", "self.next_step"),
        ("forward", "self.increment_step(self)"),
        ("forward", "StepFunction.apply(x, self)"),
        ("forward", "self.train(not self.training)"),
        ("__call__", "self.step += 1"),
    ],
)
def test_indirect_assignment_by_child_takes_effect(method_name, statement, launches, device):
    scope = {"Stepper": Stepper, "StepFunction": StepFunction}
    exec(f"class Child(Stepper):\n def {method_name}(self, x): {statement}; return x", scope)

    body = "return self.run_mlp(self.counter(x)) * (self.counter.step + self.counter.training)"
    modules = [define_class(body)(counter=scope["Child"]()).to(device)]
    modules.append(patch(copy.deepcopy(modules[0])))
    x = torch.randn(2, 8, device=device)
    for _ in range(2):
        torch.testing.assert_close(modules[1](x), modules[0](x))


@pytest.mark.parametrize("hook_owner", ["child", "grandchild", "every_module"])
def test_hook_assignment_to_parent_takes_effect(hook_owner, launches, device):
    def increment_node(layer, *arguments):
        if isinstance(layer, nn.Linear):
            module.node += 1

    module = define_class("return F.gelu(self.up(self.block(x))) * self.node")().to(device)
    module.block, x = nn.Sequential(module.down), torch.randn(2, 8, device=device)
    unscaled = module(x) / module.node
    patch(module)(x)
    with {
        "child": module.up.register_forward_hook,
        "grandchild": module.down.register_forward_hook,
        "every_module": nn.modules.module.register_module_forward_hook,
    }[hook_owner](increment_node):
        torch.testing.assert_close(module(x), unscaled * module.node)
    launches.clear()
    module(x)
    assert launches


def test_guards_do_not_update_spectral_norm(launches, device):
    reference = define_class("return self.run_mlp(x) * self.up.weight.sum()")().to(device)
    spectral_norm(reference.up)
    for vector in reference.up.buffers():  # far from convergence
        vector.normal_()
    module, x = patch(copy.deepcopy(reference)), torch.randn(2, 8, device=device)
    torch.testing.assert_close(module(x), reference(x))
    torch.testing.assert_close(module.state_dict(), reference.state_dict())


def test_hook_output_reflects_in_place_activation(launches, device):
    module, outputs = patch(define_class("return self.relu_in_place(self.up(x))")().to(device)), []
    module.up.register_forward_hook(lambda layer, inputs, output: outputs.append(output))
    assert torch.equal(module(torch.randn(2, 8, device=device)), outputs[0])


def test_patch_preserves_child_call_order(launches, device):
    body = "up = self.up(x)\nreturn F.silu(self.down(x)) * up"
    module, calls = patch(define_class(body)().to(device)), []
    for layer in (module.up, module.down):
        layer.register_forward_pre_hook(lambda layer, inputs: calls.append(layer))
    module(torch.randn(2, 8, device=device))
    assert calls == [module.up, module.down] and launches


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (1.0, nn.Parameter(torch.ones(()))),
        (1.0, nn.Parameter(torch.ones(8))),
        ((1.0,), (torch.ones((), requires_grad=True),)),
        (1, 1.0),
        (True, 1),
        (0.0, -0.0),
        (torch.ones(()), 1.0),
    ],
    ids=lambda value: type(value).__name__,
)
def test_guard_distinguishes_equal_values_of_different_types(first, second, launches, device):
    factor = "self.factor[0]" if type(first) is tuple else "self.factor"
    cls = define_class(f"return self.run_mlp(x), torch.ones_like(x).bool() * {factor}")
    x = torch.randn(2, 8, device=device)
    patch(cls(factor=first).to(device))(x)
    module = cls(factor=second).to(device)
    expected, actual = module(x)[1], patch(copy.deepcopy(module))(x)[1]
    assert (actual.dtype, actual.requires_grad) == (expected.dtype, expected.requires_grad)
    assert torch.equal(actual, expected) and torch.equal(actual.signbit(), expected.signbit())


def test_guard_checks_python_module_attribute(launches, device):
    cls = define_class("return self.run_mlp(x) * self.library.sigmoid(x).sum()")
    x = torch.randn(2, 8, device=device)
    patch(cls(library=torch).to(device))(x)
    with pytest.raises(AttributeError, match="sigmoid"):
        patch(cls(library=torch.linalg).to(device))(x)
