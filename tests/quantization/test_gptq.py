"""Calibrated rounding: the solver against float64, and the driver on modules of every structure."""

import copy
import weakref

import pytest
import torch
from torch import nn

import triton_ops
from triton_ops import quantize_model
from triton_ops.nn import QuantizedLinear
from triton_ops.nn.schemes import find_scheme
from triton_ops.nn.weight_rounding import round_weight
from triton_ops.quantization import gptq, memory_budget

from ..tiny_models import SIZES, build_tiny_model, compute_relative_distance, make_tokens

sequential = pytest.importorskip("triton_ops.quantization.sequential")  # which needs greenlet
SCHEMES = ["w8a16", "w4a16", "w4a16_asym"]
pytestmark = pytest.mark.filterwarnings("error:some layers got plain rounding")


@pytest.fixture(autouse=True)
def _run_inference_in_torch():
    with triton_ops.backend("torch"), torch.no_grad():
        yield


def make_inputs(n_tokens, width=64):
    """Return correlated features. Each call draws from the same distribution."""
    mixing = torch.randn(width, width, generator=torch.Generator().manual_seed(0))
    return torch.randn(n_tokens, width) * torch.logspace(0, -2, width) @ mixing


def build_module(forward, *names):
    module = type("Block", (nn.Module,), {"forward": forward})()
    for name in names:
        setattr(module, name, nn.Linear(64, 64))
    return module


def build_mlp(depth=3):
    return nn.Sequential(*(m for _ in range(depth) for m in (nn.Linear(64, 64), nn.GELU())))


def quantize_copy(model, batches, scheme="w4a16"):
    return quantize_model(copy.deepcopy(model), scheme, calibration=batches, group_size=32)


def compute_error_ratio(model, batches, x, scheme="w4a16"):
    """Return the error on `x` with calibration, over the error without it."""
    calibrated, plain = (quantize_copy(model, b, scheme)(x) for b in (batches, None))
    expected = model(x)
    if not isinstance(expected, torch.Tensor):
        calibrated, plain, expected = calibrated[0], plain[0], expected[0]
    errors = [compute_relative_distance(actual, expected) for actual in (calibrated, plain)]
    return errors[0] / errors[1]


def round_with_explicit_inverses(weight, x, float_x, rounded, bits):
    """Return the integers of optimal brain quantization in float64, for the scales of `rounded`."""
    weight, x, float_x = weight.double(), x.double(), float_x.double()
    energy, n_cols = x.square().sum(0), x.shape[1]
    hessian = x.T @ x + (0.01 * energy.mean() + energy * n_cols / len(x)).diag()
    weight = weight + weight @ (float_x - x).T @ x @ hessian.inverse()
    offsets = (
        torch.zeros_like(rounded.scales) if rounded.zero_points is None else rounded.zero_points
    )
    scales, offsets = (
        t.double().repeat_interleave(n_cols // t.shape[1], 1) for t in (rounded.scales, offsets)
    )
    qdata, order = torch.empty_like(weight), energy.argsort(descending=True)
    for step, column in enumerate(order):
        scale, offset, remaining = scales[:, column], offsets[:, column], order[step:]
        values = (weight[:, column] / scale).round() + offset
        qdata[:, column] = values.clamp(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
        error = weight[:, column] - (qdata[:, column] - offset) * scale
        inverse = hessian[remaining][:, remaining].inverse()
        weight[:, remaining] -= error[:, None] * inverse[0] / inverse[0, 0]
    return qdata


@pytest.mark.parametrize("name", SCHEMES)
def test_solver_matches_float64(name):
    weight, float_x = torch.randn(40, 160), make_inputs(300, 160)
    x, scheme = float_x + torch.randn_like(float_x) / 4, find_scheme(name, 32)
    statistics = gptq.InputStatistics(160, weight.device)
    for rows, float_rows in zip(x.split(128), float_x.split(128), strict=True):
        statistics.add(rows, float_rows)
    rounded = gptq.round_with_gptq(weight, statistics, scheme)
    expected = round_with_explicit_inverses(weight, x, float_x, rounded, scheme.bits)
    # A tie that float32 rounds the other way changes the rest of its row.
    assert (rounded.qdata == expected).all(1).float().mean() >= 0.9


@pytest.mark.parametrize("name", ["w4a16", "w4a16_asym"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("is_calibrated", [False, True])
def test_scales_are_positive_for_zero_tiny_and_one_signed_groups(name, dtype, is_calibrated):
    model = nn.Sequential(nn.Linear(64, 5, bias=False)).to(dtype)
    weight = model[0].weight
    weight[0], weight[1], weight[2] = 0, weight[1].abs(), -weight[2].abs()
    weight[3] *= 1e-3 if dtype == torch.float16 else 1e-25
    batches = [torch.randn(2000, 64).to(dtype)] if is_calibrated else None
    layer = quantize_copy(model, batches, name)[0]
    assert (layer.weight_scale > 0).all() and not layer.weight[0].any()
    assert all(compute_relative_distance(layer.weight[i], weight[i]) < 0.15 for i in range(1, 5))


@pytest.mark.parametrize("seed", range(5))
def test_asymmetric_rounding_is_within_half_a_step(seed):
    torch.manual_seed(seed)
    weight = torch.randn(13, 96) + torch.randn(13, 1) * 2
    linear = nn.Linear(96, 13)
    linear.weight.copy_(weight)
    layer = QuantizedLinear.from_linear(linear, "w4a16_asym", group_size=32)
    groups = weight.double().view(13, 3, 32)
    steps = (groups.amax(2, True).clamp(min=0) - groups.amin(2, True).clamp(max=0)) / 15
    assert ((layer.weight.view(13, 3, 32) - groups).abs() <= steps * 0.50001).all()
    assert torch.equal(round_weight(weight, layer.scheme, weight.dtype).dequantize(), layer.weight)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(("n_tokens", "limit"), [(16, 0.95), (1024, 0.6)])
def test_calibration_reduces_error_on_other_inputs(scheme, n_tokens, limit, device):
    model, batches = build_mlp().to(device), iter(make_inputs(n_tokens).chunk(2))
    assert compute_error_ratio(model, batches, make_inputs(500).to(device), scheme) < limit


@pytest.mark.parametrize("family", ["llama", "gpt2", "bert", "opt"])
@pytest.mark.parametrize("is_patched", [False, True])
def test_calibration_reduces_error_of_transformers(family, is_patched):
    model, ids = build_tiny_model(family, initializer_range=0.08), make_tokens(8, 32)
    if is_patched:
        triton_ops.patch(model)
    assert compute_error_ratio(model, ids.split(4), make_tokens(4, 32)) < 0.85


def test_layers_see_quantized_and_float_inputs_of_their_predecessors(monkeypatch):
    model, x, recorded = build_mlp(), make_inputs(100), []
    monkeypatch.setattr(
        sequential,
        "round_with_gptq",
        lambda *args: recorded.append(args[1]) or gptq.round_with_gptq(*args),
    )
    quantized = quantize_copy(model, x.split(60))
    rows, float_rows = quantized[:4](x), model[:4](x)
    assert compute_relative_distance(recorded[2].hessian, rows.T @ rows) < 1e-5
    correlation = (float_rows - rows).T @ rows
    assert compute_relative_distance(recorded[2].error_correlation, correlation) < 1e-3


def call_twice(self, x):
    return self.last(self.first(self.first(x).relu()))


def store_shape(self, x):
    self.shape = x.shape
    return self.last(self.first(x.flatten()[None].view(-1, 64)).view(self.shape))


def enter_autocast(self, x):
    with torch.autocast("cpu"):
        x = self.first(x)
        assert torch.is_autocast_enabled("cpu") and x.dtype == torch.bfloat16
    with torch.enable_grad():
        x = self.last(x.float())
    assert x.dtype == torch.float32
    return x


def route_tokens(self, x):
    hidden = self.first(x)
    output, is_routed = hidden.clone(), hidden[:, 0] > 0
    if is_routed.any():
        output[is_routed] = self.last(hidden[is_routed])
    return output * hidden[:, :1].abs()


@pytest.mark.parametrize("forward", [call_twice, store_shape, enter_autocast, route_tokens])
def test_calibration_follows_any_forward(forward):
    model = build_module(forward, "last", "first")
    batches = make_inputs(600).split([1, 1, 1, 297, 300])
    assert compute_error_ratio(model, batches, make_inputs(500)) < 0.7
    assert not torch.is_autocast_enabled("cpu") and not torch.is_grad_enabled()


def test_unreached_and_degenerate_layers_get_plain_rounding_and_are_named():
    def forward(self, x):
        return self.zero(x * 0), self.infinite(x / 0), self.regular(x)

    model = build_module(forward, "unused", "zero", "infinite", "regular")
    message = "unused: calibration did not reach it\n  zero, infinite: its Hessian is singular"
    with pytest.warns(UserWarning, match=message):
        actual = quantize_copy(model, [make_inputs(100)])
    for name, plain in quantize_copy(model, None).named_children():
        assert torch.equal(actual.get_submodule(name).weight, plain.weight) == (name != "regular")


@pytest.mark.parametrize("family", ["bert", "opt", "t5"])
def test_padding_does_not_affect_the_result(family):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(family, **SIZES, d_ff=64, ffn_dim=64)
    model, ids = transformers.AutoModel.from_config(config).eval(), make_tokens(3, 12)
    mask, results = torch.arange(12) < torch.tensor([[12], [5], [9]]), []
    for padding in (3, 4):
        batch = {"input_ids": ids.where(mask, padding), "attention_mask": mask.long()}
        if family == "t5":
            batch["decoder_input_ids"] = ids[:, :7].where(mask[:, :7], padding)
            batch["decoder_attention_mask"] = mask[:, :7].long()
        copied = copy.deepcopy(model)
        skip = ["wo"] if family == "t5" else []
        quantize_model(copied, "w4a16", calibration=[batch], group_size=32, skip=skip)
        results.append(copied.state_dict())
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_work_is_linear_and_memory_constant_in_the_depth():
    def measure(depth):
        model, outputs, live_counts = build_mlp(depth), [], []

        def record_output(module, args, output):
            outputs.append(weakref.ref(output))
            live_counts.append(sum(reference() is not None for reference in outputs))

        for activation in model[1::2]:
            activation.register_forward_hook(record_output)
        quantize_model(model, "w8a16", calibration=make_inputs(40).chunk(4))
        assert all(reference() is None for reference in outputs)
        return len(outputs), max(live_counts)

    (_, shallow_peak), (n_calls, deep_peak) = measure(3), measure(12)
    assert n_calls <= 12 * (2 * 4 + 1) and deep_peak == shallow_peak


def test_calibration_uses_the_leading_batches_that_fit_in_memory(monkeypatch):
    model, batches, outputs = build_mlp(), make_inputs(4000).split(500), []
    expected = quantize_copy(model, batches[:3])
    for activation in model[1::2]:
        activation.register_forward_hook(lambda _, __, out: outputs.append(weakref.ref(out)))

    def simulate_gpu(device):
        """A paused pass holds 128 KB. Three pairs of them fit beside the solver, and not four."""
        return sum(out.nbytes for reference in outputs if (out := reference()) is not None), 1.3e6

    monkeypatch.setattr(memory_budget, "get_memory_usage", simulate_gpu)
    with pytest.warns(UserWarning, match="only the first 3 of the 8 inputs"):
        actual = quantize_copy(model, batches)
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_layer_keeps_its_hook_and_the_value_of_its_buffer():
    def count_call(module, args):
        module.call_count.add_(1)

    model, x = build_mlp(1), make_inputs(50)
    model[0].register_buffer("call_count", torch.zeros(()))
    model[0].register_forward_pre_hook(count_call)
    quantized = quantize_copy(model, [x], "w8a16")
    assert compute_relative_distance(quantized(x), model(x)) < 0.01
    assert quantized[0].call_count == 1 and not list(quantized.parameters())


def test_kv_cache_is_disabled_only_during_calibration():
    model, caches = build_tiny_model("llama"), []
    model.model.layers[0].register_forward_pre_hook(
        lambda _, __, kwargs: caches.append(kwargs["cache"]), with_kwargs=True
    )
    quantize_model(model.train(), "w8a16", calibration=[make_tokens(1, 8)])
    assert set(caches) == {None} and model.config.use_cache and model.training
    model.eval()(make_tokens(1, 8))
    assert caches[-1] is not None


@pytest.mark.parametrize("is_inside_forward", [False, True])
def test_interrupt_leaves_a_correct_model_that_can_be_finished(is_inside_forward, monkeypatch):
    model, x = build_mlp(), make_inputs(200)
    expected = model(x)

    def interrupt_after_first_layer(*args):
        if isinstance(model[0], QuantizedLinear):
            raise KeyboardInterrupt
        return None if is_inside_forward else gptq.round_with_gptq(*args)

    with monkeypatch.context() as patches, pytest.raises(KeyboardInterrupt):
        if is_inside_forward:
            patches.setattr(model[1], "_forward_hooks", {0: interrupt_after_first_layer})
        else:
            patches.setattr(sequential, "round_with_gptq", interrupt_after_first_layer)
        quantize_model(model, "w8a16", calibration=x.chunk(2))
    assert [type(layer) for layer in model[::2]] == [QuantizedLinear, nn.Linear, nn.Linear]
    assert not any("forward" in vars(layer) for layer in model)
    assert compute_relative_distance(model(x), expected) < 0.01
    quantize_model(model, "w8a16", calibration=x.chunk(2))
    assert isinstance(model[4], QuantizedLinear)
    assert compute_relative_distance(model(x), expected) < 0.01


@pytest.mark.parametrize(
    ("batches", "error", "message"),
    [
        ([], ValueError, "needs at least one input"),
        ([torch.ones(2, 64), "text"], TypeError, "got str"),
        ([torch.ones(2, 64), torch.ones(2, 63)], RuntimeError, "63"),
    ],
)
def test_bad_calibration_leaves_the_model_unchanged(batches, error, message):
    model = build_mlp()
    with pytest.raises(error, match=message):
        quantize_model(model, "w8a16", calibration=batches)
    assert all(type(layer) is nn.Linear and "forward" not in vars(layer) for layer in model[::2])
