"""`quantize_model` and `fake_quantize_model`."""

import copy
import pickle
import weakref
from collections import Counter

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

import triton_ops
from triton_ops import Quant, fake_quantize_model, quantize_model
from triton_ops.nn import QuantizedLinear

from .. import oracles
from ..compare import assert_all_close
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


class MixedLayers(nn.Module):
    def __init__(self):
        super().__init__()
        for name in ("plain", "tied", "twin", "read", "hooked"):
            self.add_module(name, nn.Linear(128, 128))
        self.twin.weight, self.alias = self.tied.weight, self.plain
        self.hooked.register_forward_hook(lambda module, args, out: out * 2)
        self.encoder = nn.TransformerEncoderLayer(128, 2, 128, batch_first=True)
        self.narrow = nn.Sequential(nn.Linear(128, 96), nn.Linear(96, 128))
        self.head = nn.Linear(128, 3)

    def forward(self, x):
        x = self.hooked(self.twin(self.tied(self.alias(self.plain(x)))))
        return self.head(self.narrow(self.encoder(self.read_weight(x))))

    def read_weight(self, x):
        return x @ self.read.weight


def test_quantize_model_warns_with_reason_for_each_float_layer():
    model, x = MixedLayers().eval(), torch.randn(2, 3, 128)
    expected = model(x)
    with pytest.warns(UserWarning) as records:
        quantize_model(model, "w8a16", group_size=64)
    assert str(records[0].message).splitlines() == [
        "71% of the weights of linear layers and experts stay in float:",
        "  tied, twin: its weight is tied to another module's",
        "  read, encoder.self_attn.out_proj, encoder.linear1 and 1 more: a parent module reads "
        "its weight directly",
        "  narrow.1: groups of 64 do not divide its 96 inputs; pass group_size=32",
    ]
    assert get_quantized_names(model) == ["plain", "hooked", "narrow.0"]
    assert model.alias is model.plain
    assert compute_relative_distance(model(x), expected) < 0.02


def test_warning_reports_float_fraction_and_valid_group_size():
    model = nn.Sequential(nn.Linear(192, 256), nn.Linear(256, 64))
    with pytest.warns(UserWarning, match=r"^75% .*\n  0: .*; pass group_size=64$"):
        quantize_model(model, "w4a16")


def test_warning_names_experts():
    with pytest.warns(UserWarning, match=r"^80% .*\n  model.layers.0.mlp.experts, .*of a mixture"):
        quantize_model(build_tiny_model("mixtral", num_local_experts=2))


@pytest.mark.parametrize("convert", [quantize_model, fake_quantize_model])
def test_conversion_rejects_quantized_model(convert):
    with pytest.raises(ValueError, match="already quantized"):
        convert(quantize_model(nn.Sequential(nn.Linear(8, 8))))


def test_quantize_model_frees_each_float_weight_before_next(monkeypatch):
    model, live_counts = nn.Sequential(*(nn.Linear(8, 8) for _ in range(4))), []
    weights = [weakref.ref(m.weight) for m in model]
    convert = QuantizedLinear._quantize_linear.__func__

    def count_live_weights(*args, **kwargs):
        live_counts.append(sum(weight() is not None for weight in weights))
        return convert(*args, **kwargs)

    monkeypatch.setattr(QuantizedLinear, "_quantize_linear", classmethod(count_live_weights))
    quantize_model(model, calibration=[torch.randn(3, 8)])
    assert live_counts == [4, 3, 2, 1]


def test_state_dict_loads_into_identically_quantized_model():
    first, second = (quantize_model(nn.Sequential(nn.Linear(128, 8)), "w4a16") for _ in range(2))
    assert set(first.state_dict()) == {
        f"0.{n}" for n in ("weight_packed", "weight_scale", "weight_shape", "bias")
    }
    second.load_state_dict(first.state_dict())
    assert torch.equal(second(x := torch.randn(128)), first(x))


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("precision", ["float32", "bfloat16", "autocast"])
def test_quantize_model_reproduces_fake_quantized_outputs(scheme, precision):
    model = build_tiny_model("llama", torch.bfloat16 if precision == "bfloat16" else torch.float32)
    optimizer, ids = torch.optim.Adam(model.parameters(), 1e-3), make_tokens(2, 9)
    fake_quantize_model(model, scheme, skip=["layers.1.mlp"])
    losses = []
    for _ in range(3):
        with torch.autocast("cpu", enabled=precision == "autocast"):
            losses.append(model(ids, labels=ids).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < losses[0]
    with torch.autocast("cpu", enabled=precision == "autocast"), torch.no_grad():
        trained = pickle.loads(pickle.dumps(model))(ids).logits
        assert torch.equal(quantize_model(model)(ids).logits, trained)
    assert len(get_quantized_names(model)) == 11


@pytest.mark.parametrize("scheme", ["w8a8", "w4a16"])
def test_fake_quantize_model_uses_straight_through_gradients(scheme, launches, device):
    model = fake_quantize_model(nn.Sequential(nn.Linear(128, 8, device=device)), scheme)
    x = torch.randn(2, 3, 128, device=device, requires_grad=True)
    weight, bias = model.parameters()
    quant = Quant() if scheme == "w8a8" else Quant(per="group", bits=4)
    rounded = [
        oracles.fake_quantize(x, quant) if scheme == "w8a8" else x,
        oracles.fake_quantize(weight, quant),
        bias,
    ]
    rounded = [t.detach().double().requires_grad_() for t in rounded]
    outs = model(x), nn.functional.linear(*rounded)
    assert_all_close(
        torch.autograd.grad(outs[0].sin().sum(), (x, weight, bias)),
        torch.autograd.grad(outs[1].sin().sum(), rounded),
    )


@pytest.mark.parametrize(
    ("scheme", "n_tokens", "n_launches"),
    [
        ("w8a8", 1, 7),
        ("w8a8", 5, 9),
        ("fp8", 5, 9),
        ("w4a16", 1, 7),
        ("w4a16_asym", 1, 7),
        ("w8a16", 5, 7),
    ],
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_quantized_llama_layer_has_expected_launch_count(
    scheme, n_tokens, n_launches, mode, launches, device
):
    model = quantize_model(build_tiny_model("llama", num_hidden_layers=1).to(device), scheme)
    ids = make_tokens(n_tokens, 1, device=device)
    with mode():
        with triton_ops.backend("torch"):
            expected = model(ids).logits
        launches.clear()
        assert compute_relative_distance(model(ids).logits, expected) < 1e-5
    assert len(launches) == n_launches + 1  # with the last norm
    assert launches.count("quantized_matmul") == 4


def test_quantized_model_input_gradient_matches_torch_backend(launches, device):
    model = quantize_model(build_tiny_model("llama", num_hidden_layers=1).to(device), "w4a16")
    x = torch.randn(1, 3, 128, device=device, requires_grad=True)
    (actual,) = torch.autograd.grad(model(inputs_embeds=x).logits.sin().sum(), x)
    with triton_ops.backend("torch"):
        (expected,) = torch.autograd.grad(model(inputs_embeds=x).logits.sin().sum(), x)
    assert compute_relative_distance(actual, expected) < 1e-5 and "linear_dequantize" in launches


@pytest.mark.not_emulated
@pytest.mark.parametrize("convert", [quantize_model, fake_quantize_model])
def test_converted_model_compiles_fullgraph(convert, launches, device):
    model = convert(build_tiny_model("llama", num_hidden_layers=1, use_cache=False).to(device))
    ids = make_tokens(1, 3, device=device)
    torch.compiler.reset()
    with triton_ops.backend("auto"):
        expected = model(ids).logits
        launches.clear()
        actual = torch.compile(model, fullgraph=True, backend="aot_eager")(ids).logits
    assert compute_relative_distance(actual, expected) < 1e-5
    assert launches.count("quantized_matmul") == 7


@pytest.mark.not_emulated
@pytest.mark.parametrize(("scheme", "n_norm_launches"), [("w8a8", 4), ("w4a16", 0)])
def test_compiled_model_keeps_quantized_fusions(scheme, n_norm_launches, launches, device):
    model = build_tiny_model("llama", num_hidden_layers=2, use_cache=False).to(device)
    model, counter = quantize_model(model, scheme), CompileCounterWithBackend("aot_eager")
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend=counter)
    for ids in make_tokens(2, 1, device=device).split(1):  # with no eager call before the first
        launches.clear()
        with torch.no_grad(), triton_ops.backend("auto"):
            actual = compiled(ids).logits
        assert Counter(launches) == Counter(quantized_matmul=8, norm_forward=n_norm_launches)
        with torch.no_grad(), triton_ops.backend("torch"):
            assert compute_relative_distance(actual, model(ids).logits) < 1e-5
    assert counter.frame_count == 1


@pytest.mark.not_emulated
def test_generate_with_static_cache_keeps_quantized_fusions(launches, device):
    from transformers import CompileConfig

    model = quantize_model(build_tiny_model("llama", num_hidden_layers=1).to(device))
    ids, counter = make_tokens(1, 2, device=device), CompileCounterWithBackend("aot_eager")
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}
    with triton_ops.backend("torch"):
        expected = model.generate(ids, **options)
    # `generate` copies the config, and would copy `counter` but not a function.
    config = CompileConfig(fullgraph=True, backend=lambda *args: counter(*args), mode=None)
    config._compile_all_devices = True
    torch.compiler.reset()
    with triton_ops.backend("auto"):
        actual = model.generate(
            ids, **options, cache_implementation="static", compile_config=config
        )
    assert torch.equal(actual, expected)
    assert (counter.frame_count, launches.count("quantized_matmul")) == (1, 4 * 4)


def test_invalid_arguments_raise_and_preserve_model():
    model = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8))
    trained, x = fake_quantize_model(copy.deepcopy(model), "fp8"), torch.randn(3, 8)
    expected = model(x)
    for function, message in [
        (lambda: quantize_model(model, "int8"), "scheme must be"),
        (lambda: quantize_model(model, "w4a16"), "no linear layer to quantize\n  1: groups of 128"),
        (lambda: quantize_model(model, skip=["mlp"]), "'mlp', which matches none"),
        (lambda: quantize_model(model, calibration=x), "list or iterator .* got Tensor"),
        (lambda: quantize_model(model, calibration=["text"]), "got str"),
        (lambda: quantize_model(model, calibration=[]), "at least one input"),
        (lambda: quantize_model(model, calibration=[x / 0]), "not finite"),
        (lambda: quantize_model(model[1]), "from_linear"),
        (lambda: quantize_model(trained, "w8a8"), "was trained for"),
        (lambda: quantize_model(trained, calibration=[x]), "would change"),
        (lambda: fake_quantize_model(trained), "already"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            function()
    assert torch.equal(model(x), expected) and model.training
