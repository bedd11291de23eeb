"""A quantized layer can be used wherever the `nn.Linear` that it was converted from could."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional

import triton_ops
from triton_ops import quantize_model
from triton_ops.nn import Int8Linear, QuantizedLinear

from ..tiny_models import (
    build_tiny_model,
    compute_relative_distance,
    get_quantized_names,
    make_tokens,
)

SCHEMES = ["w8a8", "fp8", "w8a16", "w4a16", "w4a16_asym"]


@pytest.fixture(autouse=True)
def _select_torch_backend():
    with triton_ops.backend("torch"):
        yield


def quantize_layer(layer, scheme="w8a16"):
    return quantize_model(nn.Sequential(layer), scheme)[0]


def test_conversion_preserves_hooks_references_and_attributes(device):
    layer, x = nn.Linear(16, 8, device=device).eval(), torch.randn(4, 16, device=device) * 50
    layer.tag, gradients = "tag", []
    layer.register_forward_pre_hook(lambda module, args: args[0] * 2)
    handle = layer.register_forward_hook(lambda module, args, output: output.clamp(-9, 9))
    layer.register_full_backward_hook(lambda module, inputs, outputs: gradients.append(inputs))
    expected = layer(x.requires_grad_())
    assert quantize_layer(layer) is layer and type(layer) is QuantizedLinear
    actual = layer(x)
    assert compute_relative_distance(actual, expected) < 0.05
    actual.sum().backward()
    assert (len(gradients), layer.tag, layer.training) == (1, "tag", False)
    handle.remove()
    assert layer(x).abs().max() > 9


def test_forward_accepts_input_and_x_keywords():
    layer, x = quantize_layer(nn.Linear(8, 8)), torch.randn(2, 8)
    assert torch.equal(layer(input=x), layer(x)) and torch.equal(layer(x=x), layer(x))


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_weight_returns_dequantized_values(scheme, mode, device):
    linear = nn.Linear(128, 6, device=device)
    weight = QuantizedLinear.from_linear(linear, scheme).weight
    expected = weight.clone()
    assert type(expected) is torch.Tensor
    assert compute_relative_distance(expected, linear.weight) < 0.1
    assert (weight.shape, weight.dtype) == (linear.weight.shape, linear.weight.dtype)
    x = torch.randn(3, 128, device=device)
    for read in (
        lambda w: functional.linear(x, w),
        lambda w: x @ w.T,
        lambda w: w[1:, ::2].t().contiguous(),
        lambda w: w.reshape(2, -1)[1] * 1,
        lambda w: torch.cat(w.chunk(2)[::-1]),
        lambda w: w.data.to(torch.float64),
        lambda w: w.to(device, copy=True).add_(1),
        lambda w: torch.zeros_like(w).copy_(w),
        lambda w: torch.tensor(w.tolist()),
        lambda w: torch.from_numpy(w.detach().cpu().numpy()),
        lambda w: pickle.loads(pickle.dumps(copy.deepcopy(w))),
    ):
        with mode():
            assert torch.equal(read(weight), read(expected))


def test_weight_includes_smoothing_and_excludes_padding():
    linear, x = nn.Linear(13, 5), torch.randn(9, 13) * torch.randn(13).exp()
    assert compute_relative_distance(Int8Linear.from_linear(linear, x).weight, linear.weight) < 0.03


@pytest.mark.parametrize("scheme", ["w8a8", "w4a16"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_weight_mutation_raises(scheme, mode):
    layer = quantize_layer(nn.Linear(128, 4), scheme)
    expected = layer.weight.clone()
    for write in (
        lambda: layer.weight.mul_(2),
        lambda: layer.weight.data.copy_(expected),
        lambda: layer.weight.T[0].zero_(),
        lambda: layer.weight.__setitem__(0, 1.0),
        lambda: torch.add(expected, 1, out=layer.weight),
        lambda: setattr(layer.weight, "data", expected),
        lambda: setattr(layer, "weight", expected),
        lambda: setattr(layer, "weight", nn.Parameter(expected)),
        lambda: setattr(layer, "weight", layer.weight[:2]),
        layer.reset_parameters,
    ):
        with mode(), pytest.raises(RuntimeError, match="float"):
            write()
    layer.weight = layer.weight
    assert torch.equal(layer.weight, expected)


class WeightReader(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(2))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x) @ layer.weight
        return x


@pytest.mark.parametrize("mode", ["eager", "compile", "export", "strict_export"])
def test_parent_can_read_weight_through_variable(mode, device):
    model, x = WeightReader().to(device), torch.randn(4, 16, device=device, requires_grad=True)
    expected, function = model(x), quantize_model(model)
    assert len(get_quantized_names(model)) == 2
    if mode == "compile":
        function = torch.compile(model, fullgraph=True, backend="eager")
    elif mode != "eager":
        program = torch.export.export(model, (x,), strict=mode != "export")
        torch.export.save(program, file := io.BytesIO())
        function = torch.export.load(file).module()
    actual = function(x)
    assert compute_relative_distance(actual, expected) < 0.03
    gradients = [torch.autograd.grad(y.sum(), x)[0] for y in (actual, expected)]
    assert compute_relative_distance(*gradients) < 0.03


@pytest.mark.parametrize("scheme", ["w8a8", "fp8", "w4a16"])
@pytest.mark.parametrize("offloads", [False, True])
def test_accelerate_moves_and_offloads_quantized_weight(scheme, offloads, device):
    hooks = pytest.importorskip("accelerate.hooks")
    model = quantize_model(nn.Sequential(nn.Linear(128, 8)), scheme)
    x, dtypes = torch.randn(2, 128, device=device), [buffer.dtype for buffer in model.buffers()]
    expected = copy.deepcopy(model).to(device)(x)
    hook = hooks.AlignDevicesHook(device, offloads, offload_buffers=True, place_submodules=True)
    hooks.add_hook_to_module(model, hook)
    assert torch.equal(model(x), expected) and torch.equal(model(x), expected)
    assert [(type(b), b.dtype) for b in model.buffers()] == [(torch.Tensor, d) for d in dtypes]


def test_quantize_model_converts_layer_with_device_hook(device):
    hooks = pytest.importorskip("accelerate.hooks")
    layer = hooks.add_hook_to_module(nn.Linear(8, 8), hooks.AlignDevicesHook(device))
    expected, x = QuantizedLinear.from_linear(layer), torch.randn(2, 8)
    assert torch.equal(quantize_layer(layer, "w8a8")(x), expected(x.to(device)))


class MatmulLinear(nn.Linear):
    def forward(self, input):
        return input @ self.weight.T + self.bias


class UnbiasedLinear(nn.Linear):
    def forward(self, input):
        return functional.linear(input, self.weight)


class ClampedLinear(nn.Linear):
    def forward(self, input):
        return super().forward(input).clamp(-1000, 1000)


class DescribedLinear(nn.Linear):
    def describe(self):
        return "linear"


def normalize_rows(module, args):
    module.weight.data = functional.normalize(module.weight.data)


def test_quantize_model_skips_layer_with_custom_behavior():
    classes = (MatmulLinear, UnbiasedLinear, ClampedLinear, DescribedLinear, nn.Linear, nn.Linear)
    model = nn.Sequential(*(cls(8, 8) for cls in classes))
    model[4].register_forward_pre_hook(normalize_rows)
    model[5].scheme = "the user's"
    expected = model(x := torch.randn(4, 8))
    with pytest.warns(UserWarning) as records:
        quantize_model(model)
    assert str(records[0].message).splitlines()[1:] == [
        "  1: this UnbiasedLinear has a custom forward",
        "  2: this ClampedLinear has a custom forward",
        "  3: its class DescribedLinear defines describe",
        "  4: a hook uses its weight",
        "  5: it has an attribute scheme, which a QuantizedLinear has too",
    ]
    assert get_quantized_names(model) == ["0"]
    assert compute_relative_distance(model(x), expected) < 0.02


def test_quantize_model_skips_conv1d_whose_layout_is_read():
    conv1d = pytest.importorskip("transformers.pytorch_utils").Conv1D
    model = WeightReader()
    model.layers[0] = conv1d(16, 16)
    with pytest.warns(UserWarning, match="layers.0: .* weight layout of a Conv1D"):
        assert get_quantized_names(quantize_model(model)) == ["layers.1"]


def test_interrupted_conversion_restores_layer(monkeypatch):
    def raise_interrupt(layer, cls):
        raise KeyboardInterrupt

    model, x = nn.Sequential(nn.Linear(8, 8)), torch.randn(2, 8)
    expected = model(x)
    monkeypatch.setattr("triton_ops.quantization.conversion.change_class", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        quantize_model(model)
    assert type(model[0]) is nn.Linear and torch.equal(model(x), expected)


def test_init_weights_skips_quantized_layer():
    model, ids = quantize_model(build_tiny_model("qwen2", num_hidden_layers=1)), make_tokens(1, 4)
    expected = model.double()(ids).logits
    model.resize_token_embeddings(100, mean_resizing=False)
    model.init_weights()
    assert torch.equal(model(ids).logits[..., :96], expected)


class CastsToOwnDtype(nn.Sequential):
    def forward(self, x):
        return super().forward(x.to(next(self.parameters()).dtype))


class CastsToChildDtype(nn.ModuleDict):
    def forward(self, x):
        return self.norm(self.mlp(x.to(next(self.mlp.parameters()).dtype)))


@pytest.mark.parametrize("reads_child", [False, True])
def test_quantize_model_skips_layer_read_through_parameters(reads_child):
    layers, x = (nn.Linear(8, 8), nn.Linear(8, 8)), torch.randn(3, 8, dtype=torch.float64)
    model = CastsToOwnDtype(*layers)
    if reads_child:
        model = CastsToChildDtype({"norm": nn.LayerNorm(8), "mlp": nn.Sequential(*layers)})
    expected = model(x)
    with pytest.warns(UserWarning, match=r"0: a parent module calls parameters"):
        quantize_model(model, "w8a16")
    with triton_ops.backend("torch"):
        assert compute_relative_distance(model(x), expected) < 0.02
    assert [isinstance(layer, QuantizedLinear) for layer in layers] == [False, True]


def test_quantize_model_skips_head_of_compiled_model():
    model = nn.ModuleDict({"body": nn.Linear(8, 8), "score": nn.Linear(8, 1)})
    quantize_model(torch.compile(model, backend="eager"))
    assert isinstance(model.body, QuantizedLinear) and type(model.score) is nn.Linear
