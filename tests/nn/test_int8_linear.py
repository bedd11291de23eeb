"""`Int8Linear`, compared with the float layer that it is created from."""

import copy
import io

import pytest
import torch
from torch import nn

from triton_ops import Quant, dequantize, quantize
from triton_ops.nn import Int8Linear

from .. import oracles
from ..compare import assert_close
from ..tiny_models import compute_relative_distance


@pytest.fixture(autouse=True)
def _enforce_cuda_int_mm_constraints(monkeypatch):
    """Enforce the shape and layout constraints of CUDA's `torch._int_mm` on every device."""
    int_mm = torch._int_mm

    def checked_int_mm(a, b):
        assert a.shape[0] > 16 and b.shape[0] % 8 == b.shape[1] % 8 == 0
        assert a.is_contiguous() and b.T.is_contiguous()
        return int_mm(a, b)

    monkeypatch.setattr(torch, "_int_mm", checked_int_mm)


def make_input_with_outliers(device):
    x = torch.randn(64, 40, device=device)
    x[:, 3] *= 100
    return x


@pytest.mark.parametrize("rows", [(), (1,), (16,), (17,), (2, 20), (0,)], ids=str)
@pytest.mark.parametrize(("n_in", "n_out", "bias"), [(32, 16, True), (13, 5, False)])
def test_forward_matches_product_of_quantized_operands(rows, n_in, n_out, bias, backend, device):
    linear, x = nn.Linear(n_in, n_out, bias, device), torch.randn(*rows, n_in, device=device)
    layer = Int8Linear.from_linear(linear)
    expected = oracles.fake_quantize(x, Quant()) @ oracles.fake_quantize(linear.weight, Quant()).T
    expected = expected + linear.bias if bias else expected
    assert_close(layer(x), expected)
    assert_close(layer(quantize(x, Quant())), expected)


def test_smoothing_reduces_error_for_float_and_quantized_input(backend, device):
    linear, x = nn.Linear(40, 24, device=device), make_input_with_outliers(device)
    linear.weight.data[:, 3] /= 100
    unsmoothed, smoothed = Int8Linear.from_linear(linear), Int8Linear.from_linear(linear, x)
    assert (
        compute_relative_distance(smoothed(x), linear(x))
        < compute_relative_distance(unsmoothed(x), linear(x)) / 5
    )
    quantized_x = quantize(x, Quant(per="tensor"))
    assert compute_relative_distance(smoothed(quantized_x), linear(dequantize(*quantized_x))) < 0.02


def test_smoothing_handles_feature_that_is_zero_in_calibration(backend, device):
    linear, x = nn.Linear(40, 24, device=device), torch.randn(64, 40, device=device)
    layer = Int8Linear.from_linear(linear, x * (torch.arange(40, device=device) > 0))
    assert compute_relative_distance(layer(x), linear(x)) < 0.03


def build_mlp(device, x):
    up, down = nn.Linear(40, 48, device=device), nn.Linear(24, 40, device=device)
    hidden = oracles.fused_bias_act(up(x), act_method="swiglu").float()
    producer = Int8Linear.from_linear(up, x, act_method="swiglu")
    return producer.feed(Int8Linear.from_linear(down, hidden)), down(hidden)


def test_feed_has_no_float_intermediate(launches, device):
    layers, expected = build_mlp(device, x := torch.randn(64, 40, device=device))
    launches.clear()
    assert compute_relative_distance(layers(x), expected) < 0.03
    assert launches == ["bias_act_forward", "quantized_matmul", "quantized_matmul"]
    assert layers[0](x).values.dtype == torch.int8


def test_state_dict_deepcopy_and_casts_preserve_scales(backend, device):
    layers, _ = build_mlp(device, x := make_input_with_outliers(device))
    torch.save(layers.state_dict(), file := io.BytesIO())
    state = torch.load(io.BytesIO(file.getvalue()))
    loaded = Int8Linear(40, 48, act_method="swiglu").feed(Int8Linear(24, 40)).to(device)
    loaded.load_state_dict(state)
    assert torch.equal(loaded(x), layers(x))
    half = copy.deepcopy(layers).half()
    assert half(x).dtype == torch.float16
    assert torch.equal(half.float()(x), layers(x))
    # A weight that was saved without smoothing must not inherit any.
    linear = nn.Linear(40, 48, device=device)
    unsmoothed = Int8Linear.from_linear(linear, act_method="swiglu", quant=Quant())
    loaded[0].load_state_dict(unsmoothed.state_dict())
    assert torch.equal(loaded[0](x).values, unsmoothed(x).values)


def test_state_dict_includes_static_output_scales(backend, device):
    def make_quant(scale):
        return Quant(per="tensor", scales=torch.tensor(scale))

    layer = Int8Linear(8, 8, device=device, quant=make_quant(1.0))
    source = Int8Linear.from_linear(nn.Linear(8, 8, device=device), quant=make_quant(0.25))
    layer.load_state_dict(source.state_dict())
    assert layer(torch.ones(8, device=device)).scales == 0.25


def test_forward_supports_autocast_compile_and_backward(backend, device, monkeypatch):
    monkeypatch.setattr(torch, "_int_mm", torch.ops.aten._int_mm)
    layer = Int8Linear.from_linear(nn.Linear(13, 16, device=device))
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for n_rows in (3, 40):
        x = torch.randn(n_rows, 13, device=device, requires_grad=True)
        assert torch.equal(compiled(x.detach()), layer(x))
    weight = dequantize(layer.quantized_weight[:, :13], layer.weight_scales[:, None])
    for function in (layer, compiled):
        assert_close(torch.autograd.grad(function(x).sum(), x)[0], weight.sum(0).expand_as(x))
    with torch.autocast(device, torch.bfloat16):
        assert layer(x).dtype == torch.bfloat16


def test_invalid_arguments_raise(either_backend, device):
    linear, x = nn.Linear(8, 4, device=device), torch.ones(3, 8, device=device)
    layer = Int8Linear.from_linear(linear)
    for function, message in [
        (lambda: layer(x[:, :7]), r"x must have shape \[3, 8\], got \[3, 7\]"),
        (lambda: layer(quantize(x, Quant(per="channel", axis=1))), "x.scales must have shape"),
        (lambda: layer(quantize(x, Quant(torch.float8_e5m2))), "x must have dtype torch.int8"),
        (lambda: layer.feed(layer), "following must have 4 in_features, got 8"),
        (lambda: Int8Linear.from_linear(linear, x / 0), "only finite values"),
        (lambda: Int8Linear.from_linear(linear, x, alpha=2), "alpha must be from 0 to 1"),
        (lambda: Int8Linear.from_linear(linear, alpha=0.8), "alpha requires calibration"),
        (lambda: Int8Linear.from_linear(nn.Identity()), "must be a torch.nn.Linear"),
        (lambda: Int8Linear(200000, 8), "in_features must be 1 to"),
        (lambda: Int8Linear(8, 8, quant="int8"), "quant must be a triton_ops.Quant"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            function()


def build_layers_with_outliers(device):
    up, down = nn.Linear(40, 24, device=device), nn.Linear(24, 40, device=device)
    down.weight.data[:, :3] *= 30
    x = torch.randn(64, 40, device=device)
    hidden = up(x).detach()
    return up, Int8Linear.from_linear(down, hidden), x, hidden, down(hidden)


def test_feed_preserves_range_of_static_scales(backend, device):
    up, consumer, x, hidden, expected = build_layers_with_outliers(device)
    producer = Int8Linear.from_linear(
        up, quant=Quant(per="tensor", scales=hidden.abs().max() / 127)
    )
    unchained_error = compute_relative_distance(consumer(producer(x)), expected)
    assert compute_relative_distance(producer.feed(consumer)(x), expected) <= unchained_error < 0.03


def test_feed_keeps_layers_correct_alone_and_in_other_chains(backend, device):
    up, consumer, x, hidden, expected = build_layers_with_outliers(device)
    producer, other = Int8Linear.from_linear(up), Int8Linear.from_linear(up)
    pairs = [producer.feed(consumer), other.feed(consumer), producer.feed(consumer)]
    assert pairs[0][1].quantized_weight is consumer.quantized_weight
    for out in (*(pair(x) for pair in pairs), consumer(hidden), consumer(producer(x))):
        assert compute_relative_distance(out, expected) < 0.03
    assert compute_relative_distance(dequantize(*producer(x)), hidden) < 0.02
    with pytest.raises(ValueError, match="already has an output_smooth"):
        pairs[0][0].feed(consumer)


INCOMPATIBLE_STATE_DICTS = {
    "float8_e4m3fn": lambda linear, state: {
        **state,
        "weight": linear.weight.to(torch.float8_e4m3fn),
    },
    "float32": lambda linear, state: linear.state_dict(),
    "act_method='gelu'": lambda linear, state: Int8Linear.from_linear(
        linear, act_method="gelu"
    ).state_dict(),
    "weight_scales is absent": lambda linear, state: {"weight": state["weight"]},
    "bias is of shape": lambda linear, state: {**state, "bias": state["bias"][1:]},
    "output_scales is of shape": lambda linear, state: {**state, "output_scales": state["bias"]},
}


@pytest.mark.parametrize("message", INCOMPATIBLE_STATE_DICTS)
@pytest.mark.parametrize("strict", [False, True])
def test_load_state_dict_rejects_incompatible_checkpoint_atomically(message, strict, device):
    x, other = make_input_with_outliers(device), nn.Linear(40, 8, device=device)
    layer = Int8Linear.from_linear(nn.Linear(40, 8, device=device), x)
    before, state = (
        layer(x),
        INCOMPATIBLE_STATE_DICTS[message](other, Int8Linear.from_linear(other).state_dict()),
    )
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(state, strict)
    assert torch.equal(layer(x), before)


@pytest.mark.parametrize("is_smoothed", [False, True])
@pytest.mark.parametrize("omits_defaults", [False, True])
def test_from_pretrained_restores_layers(is_smoothed, omits_defaults, tmp_path):
    transformers = pytest.importorskip("transformers")

    class Model(transformers.PreTrainedModel):
        config_class, act_method = transformers.PretrainedConfig, "swiglu"

        def __init__(self, config):
            super().__init__(config)
            self.norm = nn.LayerNorm(40)
            self.mlp = Int8Linear(40, 48, act_method=self.act_method).feed(Int8Linear(24, 40))
            self.post_init()

    model, x = Model(transformers.PretrainedConfig()), make_input_with_outliers("cpu")
    model.mlp = build_mlp("cpu", x)[0]
    if not is_smoothed:
        model.mlp[0].input_smooth = model.mlp[0].output_smooth = None
    state = model.state_dict()
    if omits_defaults:
        state = {k: t for k, t in state.items() if "act_code" not in k}
        state = {k: t for k, t in state.items() if "smooth" not in k or (t != 1).any()}
    model.save_pretrained(tmp_path, state_dict=state)
    assert torch.equal(Model.from_pretrained(tmp_path).mlp(x), model.mlp(x))
    if not omits_defaults:
        Model.act_method = "geglu"
        with pytest.raises(RuntimeError, match="saved for act_method='swiglu'"):
            Model.from_pretrained(tmp_path)


def test_from_linear_rejects_custom_forward_and_mutating_hooks(monkeypatch):
    class Adapted(nn.Linear):
        def forward(self, x):
            return super().forward(x) + 1

    wrapped, hooked, observed = (nn.Linear(8, 8) for _ in range(3))
    wrapped.forward = torch.clone
    hooked.register_forward_hook(lambda module, inputs, out: out * 2)
    observed.register_forward_hook(lambda module, inputs, out: None)
    for linear in (Adapted(8, 8), wrapped, hooked):
        with pytest.raises((TypeError, ValueError), match="Int8Linear would skip"):
            Int8Linear.from_linear(linear)
    x = torch.randn(3, 8)
    assert compute_relative_distance(Int8Linear.from_linear(observed)(x), observed(x)) < 0.02
    monkeypatch.setattr(nn.Linear, "forward", lambda self, x: x)
    with pytest.raises(TypeError, match="Int8Linear would skip"):
        Int8Linear.from_linear(nn.Linear(8, 8))


@pytest.mark.parametrize("assign", [False, True])
def test_meta_layer_loads_state_dict(assign, backend, device):
    source = Int8Linear.from_linear(
        nn.Linear(40, 8, device=device), x := make_input_with_outliers(device)
    )
    layer = copy.deepcopy(Int8Linear(40, 8, device="meta"))
    if not assign:
        layer.to_empty(device=device)
    layer.load_state_dict(source.state_dict(), assign=assign)
    assert torch.equal(layer(x), source(x))
