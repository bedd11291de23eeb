"""Calibration preserves the float model's function and buffers, and warns if it has no effect."""

import copy
import types
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional

import triton_ops
from triton_ops import quantize_model
from triton_ops.nn.schemes import find_scheme
from triton_ops.quantization import smoothing

from ..tiny_models import build_tiny_model, compute_relative_distance, make_tokens

pytestmark = pytest.mark.filterwarnings("ignore:calibration had no effect")


@pytest.fixture(autouse=True)
def _select_torch_backend():
    with triton_ops.backend("torch"):
        yield


def smooth_model(model, batch):
    """Smooth without quantizing, and return the names of the tensors that changed."""
    layers = [
        module
        for name, module in model.named_modules()
        if type(module).__name__ in ("Linear", "Conv1D")
        and "head" not in name
        and "cls" not in name
    ]
    before = copy.deepcopy(model.state_dict())
    smoothing.smooth_model(model, dict.fromkeys(layers, find_scheme("w8a8")), [batch], 0.5)
    return [key for key, value in model.state_dict().items() if not value.equal(before[key])]


@pytest.mark.parametrize(
    ("family", "changed_count"),
    [("llama", 16), ("gemma2", 16), ("gpt2", 12), ("opt", 20), ("bert", 0)],
)
def test_smoothing_preserves_logits(family, changed_count, device):
    model, ids = build_tiny_model(family).to(device), make_tokens(2, 9, device=device)
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1 and name.endswith("weight") and ".0." in name:
            parameter.data[:2] *= 60
    expected = model(ids).logits
    assert len(smooth_model(model, {"input_ids": ids})) == changed_count
    assert compute_relative_distance(model(ids).logits, expected) < 1e-5


def compute_errors(model, scheme, x):
    """Return the quantization error on `x`, without and with calibration."""
    models = [quantize_model(copy.deepcopy(model), scheme, calibration=c) for c in (None, [x])]
    return [compute_relative_distance(quantized(x), model(x)) for quantized in models]


def test_smoothing_reduces_error_with_outliers():
    model = nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 8))
    model[0].weight.data[:2] *= 100
    model[1].weight.data[:, :2] /= 100
    x = torch.randn(50, 64)
    baseline_error, smoothed_error = compute_errors(model, "w8a8", x)
    assert smoothed_error < baseline_error / 5


def build_block(forward, **children):
    """Return a module with a `norm` that has outliers, a linear layer `proj`, and `children`."""
    block = type("Block", (nn.Module,), {"forward": forward})()
    block.norm, block.proj = nn.LayerNorm(32), nn.Linear(32, 32)
    block.norm.weight.data = torch.randn(32).exp()
    for name, child in children.items():
        setattr(block, name, child)
    return block


def return_in_object(self, x, flag=False):
    hidden = self.norm(x)
    output = types.SimpleNamespace(hidden=hidden, projected=self.proj(hidden))
    return output.hidden if flag else output


def store_in_attribute(self, x, flag=False):
    self.hidden = self.norm(x)
    return self.proj(self.hidden)


def return_early(self, x, flag=False):
    hidden = self.norm(x)
    if flag:
        return hidden
    return self.proj(hidden)


def skip_consumer(self, x, flag=False):
    x = self.norm(x)
    if not flag:
        x = self.proj(x)
    return x


def add_in_training(self, x, flag=False):
    hidden = self.norm(x)
    return self.proj(hidden) + (hidden if self.training else 0)


def add_if(output, residual, flag):
    return output + residual if flag else output


def branch_in_helper(self, x, flag=False):
    hidden = self.norm(x)
    return add_if(self.proj(hidden), hidden, flag)


def add_in_loop(self, x, flag=False):
    hidden = self.norm(x)
    output = self.proj(hidden)
    for _ in range(flag):
        output = output + hidden
    return output


def reuse_norm_weight(self, x, flag=False):
    return self.proj(self.norm(x)) + functional.layer_norm(x, [32], self.norm.weight)


def reuse_consumer_weight(self, x, flag=False):
    layer = self.proj
    return layer(self.norm(x)) + functional.linear(x, layer.weight)


def reuse_norm(self, x, flag=False):
    return self.proj(self.norm(x)) + (self.norm(-x) if flag else 0)


def reuse_consumer(self, x, flag=False):
    return self.proj(x) if flag else self.proj(self.norm(x))


def select_consumer(self, x, flag=False):
    return list(self.children())[1 + flag](self.norm(x))


def read_storage(self, x, flag=False):
    hidden = self.norm(x)
    return self.proj(hidden) + torch.tensor(hidden.tolist())


@pytest.mark.parametrize(
    "forward",
    [
        return_in_object, return_early, skip_consumer, add_in_training, branch_in_helper,
        add_in_loop, reuse_norm_weight, reuse_consumer_weight, reuse_norm, reuse_consumer,
        read_storage,
    ],
)  # fmt: skip
@torch.no_grad()
def test_smoothing_skips_producer_with_other_uses(forward):
    model, x = build_block(forward), torch.randn(8, 32)
    expected = model(x, flag=True)
    with pytest.warns(UserWarning, match="calibration had no effect, because no norm"):
        assert smooth_model(model, x) == []
    assert torch.equal(model(x, flag=True), expected) and model.training


@pytest.mark.parametrize("other", [nn.Linear(32, 32), nn.Tanh()], ids=["linear", "tanh"])
def test_unreached_module_prevents_smoothing(other):
    assert smooth_model(build_block(select_consumer, other=other), torch.randn(8, 32)) == []


def test_stored_or_hooked_output_prevents_smoothing():
    x, model = torch.randn(8, 32), build_block(lambda self, x: self.proj(self.norm(x)))
    model.norm.register_forward_hook(lambda module, args, output: None)
    assert smooth_model(model, x) == smooth_model(build_block(store_in_attribute), x) == []


def test_smoothing_preserves_submodule_output():
    encoder = nn.Sequential(nn.Linear(32, 32), build_block(None).norm)
    model, x = nn.Sequential(encoder, nn.Linear(32, 8)), torch.randn(8, 32)
    expected = encoder(x)
    smooth_model(model, x)
    assert torch.equal(encoder(x), expected)


def test_unrelated_branch_allows_smoothing():
    def forward(self, x, mask=None):
        hidden = self.norm(x)
        if hidden.ndim != 2:
            raise ValueError(hidden.shape)
        if mask is not None:
            x = x * mask
        return x + self.proj(hidden)

    changed = smooth_model(build_block(forward), torch.randn(8, 32))
    assert changed == ["norm.weight", "proj.weight"]


class CheckedNorm(nn.RMSNorm):
    def forward(self, x):
        if x.ndim != 2:
            raise ValueError(x.shape)
        return super().forward(x)


class ShiftedNorm(nn.RMSNorm):
    def forward(self, x, shift=None):
        output = super().forward(x)
        return output if shift is None else output + shift


@pytest.mark.parametrize(("norm_class", "is_smoothed"), [(CheckedNorm, True), (ShiftedNorm, False)])
def test_untaken_branch_in_norm_prevents_smoothing_unless_it_raises(norm_class, is_smoothed):
    model = nn.Sequential(norm_class(32), nn.Linear(32, 32))
    assert bool(smooth_model(model, torch.randn(8, 32) * torch.randn(32).exp())) == is_smoothed


def test_smoothing_preserves_tensor_that_aliases_weight():
    model = build_block(lambda self, x: self.proj(self.norm(x)) * self.gain)
    model.gain, x = model.norm.weight.detach(), torch.randn(8, 32)
    expected = model(x)
    assert smooth_model(model, x) and torch.equal(model(x), expected)


@pytest.mark.parametrize(
    ("norm", "shape"),
    [
        (nn.GroupNorm(4, 16), (2, 16, 16)),
        (nn.BatchNorm1d(16), (2, 16, 16)),
        (nn.BatchNorm2d(16), (2, 16, 3, 16)),
        (nn.InstanceNorm1d(16, affine=True), (2, 16, 16)),
        (nn.PReLU(16), (8, 16)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_smoothing_skips_weight_that_scales_another_axis(norm, shape):
    x = torch.randn(shape) * torch.randn(16).exp()
    assert smooth_model(nn.Sequential(norm, nn.Linear(16, 16)), x) == []


def test_calibration_restores_buffers_and_modes():
    class Counter(nn.Module):
        def forward(self, x):
            self.count += 1
            self.last = x.detach().mean(0)
            return x

    model = nn.Sequential(Counter(), nn.BatchNorm1d(8), nn.Linear(8, 8), nn.Dropout().eval())
    model[0].count, model[0].last = nn.Buffer(torch.zeros(())), nn.Buffer(torch.zeros(8))
    changed = smooth_model(model, torch.randn(64, 8) * torch.randn(8).exp() + 3)
    assert changed == ["1.weight", "2.weight"]
    assert [module.training for module in model] == [True, True, True, False]


@torch.no_grad()
def test_quantized_consumer_prevents_smoothing(launches, device):
    def forward(self, x):
        hidden = self.norm(x)
        return self.proj(hidden) + self.other(hidden)

    model = build_block(forward, other=nn.Linear(32, 32)).to(device)
    x, weight = torch.randn(8, 32, device=device), model.norm.weight.clone()
    quantize_model(quantize_model(model, skip=["proj"]), calibration=[x])
    assert torch.equal(model.norm.weight, weight)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_smoothing_rolls_back_exactly_if_outputs_change(dtype):
    def forward(self, x):  # the recorder does not see this read of the weight
        with torch._C.DisableTorchFunction():
            gain = self.norm.weight * 1
        return self.proj(self.norm(x)) * gain

    model = build_block(forward).to(dtype)
    model.proj.weight.data[0] *= 1e-4  # these underflow in float16
    with pytest.warns(UserWarning, match="changed the model's outputs, and was undone"):
        assert smooth_model(model, torch.randn(8, 32, dtype=dtype)) == []


@pytest.mark.parametrize("call_index", [0, 1, 2])
def test_interrupted_smoothing_rolls_back(call_index, monkeypatch):
    model = nn.Sequential(build_block(None).norm, nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 8))
    model[1].weight.data[:2] *= 50
    expected, calls, scale_parameter = copy.deepcopy(model), [], smoothing._scale_parameter

    def interrupt_scaling(*args):
        if len(calls) == call_index:
            raise KeyboardInterrupt
        calls.append(args)
        return scale_parameter(*args)

    monkeypatch.setattr(smoothing, "_scale_parameter", interrupt_scaling)
    with pytest.raises(KeyboardInterrupt):
        quantize_model(model, calibration=[torch.randn(8, 32)])
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)


@torch.inference_mode()
def test_smoothing_supports_inference_mode_model():
    model, x = build_block(lambda self, x: self.proj(self.norm(x))), torch.randn(8, 32)
    expected = model(x)
    assert smooth_model(model, x) and torch.equal(model(x), expected)


def test_calibration_warning_points_at_caller():
    with pytest.warns(UserWarning, match="calibration had no effect") as records:
        quantize_model(nn.Sequential(nn.Linear(8, 8)), calibration=[torch.randn(2, 8)])
    assert records[0].filename == __file__


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_effective_calibration_does_not_warn(mode):
    model = build_block(lambda self, x: self.proj(self.norm(x)))
    with warnings.catch_warnings(action="error"), mode():
        quantize_model(model, calibration=iter([torch.randn(8, 32)]))
    model.norm(torch.randn(8, 32)).sum().backward()
    assert isinstance(model.proj, triton_ops.nn.QuantizedLinear) and model.norm.weight.grad.any()
