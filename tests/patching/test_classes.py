"""The class of a patched module as other libraries see it, and the output of `explain`."""

import copy
import inspect
import pickle
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional

import triton_ops
from triton_ops import explain, patch, patched, unpatch
from triton_ops.patching import api, specializations

from .test_patch import TRACERS

pytestmark = pytest.mark.not_emulated


class Layer(nn.Module):
    """A layer whose instances are fused in different ways."""

    def __init__(self, activation=functional.gelu, has_norm=False):
        super().__init__()
        self.linear, self.activation = nn.Linear(8, 8), activation
        self.norm = nn.RMSNorm(8) if has_norm else None

    def forward(self, x):
        hidden = self.activation(self.linear(x))
        return hidden if self.norm is None else self.norm(hidden + x)


class ReducedLayer(Layer):
    def __reduce__(self):
        return type(self), (functional.relu,)


def test_patched_class_runs_reassigned_forward(monkeypatch, launches, device):
    module, x = patch(Layer(has_norm=True).to(device)), torch.randn(2, 8, device=device)
    module(x)
    monkeypatch.setattr(type(module.norm), "forward", lambda self, x: 2 * x)
    torch.testing.assert_close(module(x), 2 * (functional.gelu(module.linear(x)) + x))
    assert "RMSNorm: 1 not fused, since another library has replaced" in explain(module)


def test_explain_detects_wrapped_patched_forward(launches, device):
    module = patch(Layer().to(device))
    forward = module.forward
    module.forward = lambda x: 2 * forward(x)
    module(torch.randn(2, 8, device=device))
    assert launches and explain(module) == "Layer: 1 fused as fused_bias_act"


def test_patch_preserves_shared_class_and_its_metadata():
    model = patch(nn.Sequential(Layer(), Layer(has_norm=True), Layer(functional.mish)))
    assert patched(model) == {
        "0": "fused_bias_act",
        "1": "fused_bias_act, add_rms_norm",
        "1.norm": "rms_norm",
    }
    (cls,) = set(map(type, model))
    assert cls is not Layer and (str(cls), cls.__doc__) == (str(Layer), Layer.__doc__)
    assert inspect.getfile(cls) == __file__
    assert inspect.signature(cls.forward) == inspect.signature(Layer.forward)
    for duplicate in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert patched(duplicate) == patched(model)
    assert set(map(type, unpatch(model))) == {Layer}
    assert vars(model[0]).keys() == vars(Layer()).keys()


def test_patched_class_isinstance_matches_original():
    """FSDP's automatic wrapping finds a class by its name, and then uses `isinstance`."""
    model = patch(nn.Sequential(Layer(), ReducedLayer(), nn.LayerNorm(8)))
    matches = [[isinstance(module, type(other)) for module in model] for other in model]
    assert matches == [[True, True, False], [False, True, False], [False, False, True]]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tracer", TRACERS)
def test_patch_skips_traced_module(tracer):
    is_fx, x = tracer == "fx", torch.ones(8)
    traced = torch.fx.symbolic_trace(Layer()) if is_fx else torch.jit.trace(Layer(), x)
    model = nn.Sequential(traced, nn.LayerNorm(8))
    assert patched(copy.deepcopy(patch(model))) == {"1": "layer_norm"}


def test_patch_preserves_custom_reduce():
    assert pickle.loads(pickle.dumps(patch(ReducedLayer()))).activation is functional.relu


def test_legacy_pickle_constructor_returns_patched_module():
    module = api._new(nn.LayerNorm, "layer_norm")
    module.__setstate__(vars(nn.LayerNorm(8)))
    assert patched(module) == {"": "layer_norm"}


def test_symbolic_trace_accepts_patched_root():
    module, x = nn.LayerNorm(8), torch.randn(3, 8)
    assert torch.equal(module(x), torch.fx.symbolic_trace(patch(module))(x))


def test_patch_skips_final_class():
    class FinalMlp(Layer):
        def __init_subclass__(cls):
            raise TypeError("final")

    model = patch(nn.Sequential(FinalMlp(), nn.LayerNorm(8)))
    assert patched(model) == {"1": "layer_norm"}
    assert "FinalMlp: 1 not fused, since subclassing it raised TypeError('final')" in explain(model)


@pytest.mark.filterwarnings("ignore:patch found nothing")
def test_patch_skips_module_when_rewrite_raises(monkeypatch):
    class Mlp(Layer):
        pass

    monkeypatch.setattr(specializations, "rewrite_graph", lambda graph, guards: 1 / 0)
    assert "rewriting its forward raised ZeroDivisionError" in explain(patch(Mlp()))


@pytest.mark.parametrize("function", [patch, unpatch])
def test_interrupted_patch_leaves_correct_model(function, launches, device):
    def raise_interrupt(frame, event, argument):
        nonlocal remaining_lines
        if not frame.f_code.co_filename.endswith(("patching/api.py", "patching/subclasses.py")):
            return None
        remaining_lines -= event == "line"
        if remaining_lines < 0:
            raise KeyboardInterrupt
        return raise_interrupt

    original = nn.Sequential(Layer(has_norm=True), Layer(functional.mish)).to(device)
    x, previous_tracer = torch.randn(1, 8, device=device), sys.gettrace()
    expected, labels, checked_states = original(x), patched(patch(copy.deepcopy(original))), set()
    for line_count in range(1000):
        model, remaining_lines = copy.deepcopy(original), line_count
        model = patch(model) if function is unpatch else model
        sys.settrace(raise_interrupt)
        try:
            function(model)
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(previous_tracer)
        state = tuple((type(m), vars(m).get("triton_ops_label", "")) for m in model.modules())
        if state not in checked_states:
            checked_states.add(state)
            torch.testing.assert_close(model(x), expected)
            assert patched(patch(model)) == labels
    assert len(checked_states) > 3 and remaining_lines >= 0


def count_calls_in_patch(block_count):
    blocks = [(nn.LayerNorm(8), nn.Linear(8, 8), nn.GELU()) for _ in range(block_count)]
    model, calls = nn.Sequential(*[layer for block in blocks for layer in block]), []
    sys.setprofile(lambda frame, event, argument: calls.append(None))
    try:
        patch(model)
    finally:
        sys.setprofile(None)
    return len(calls)


def test_patch_cost_is_linear_in_model_size():
    _, small_count, large_count = map(count_calls_in_patch, (2, 5, 40))
    assert large_count < 8.5 * small_count


def test_explain_describes_latest_call(launches, device):
    model, x = patch(Layer(has_norm=True).to(device)), torch.randn(8, 8, device=device)
    fused = "Layer: 1 fused as fused_bias_act, add_rms_norm\nRMSNorm: 1 fused as "
    assert explain(model).startswith(fused + "rms_norm\nNo patched module has been called yet")
    model(x.mT)
    assert explain(model).splitlines() == [
        "Layer: 1 fused as fused_bias_act, but only in part, since its operands were transposed, "
        "or differed in shape, dtype or device",
        "RMSNorm: 1 fused as rms_norm",
    ]
    model.norm(x.mT)
    assert "RMSNorm: 1 not fused, since its input was transposed" in explain(model)
    with triton_ops.backend("torch"):
        model(x)
    assert explain(model).count("1 not fused, since the backend for its input was PyTorch") == 2
    model(x)
    assert explain(model) == fused + "add_rms_norm"
    with model.norm.register_forward_hook(lambda *arguments: None):
        model(x)
    assert explain(model) == "Layer: 1 fused as fused_bias_act\nRMSNorm: 1 fused as rms_norm"


def test_explain_reports_uncalled_module(launches, device):
    model = patch(nn.ModuleList([nn.LayerNorm(8), nn.LayerNorm(8)]).to(device))
    model[0](torch.randn(1, 8, device=device))
    assert explain(model) == "LayerNorm: 1 fused as layer_norm; 1 patched, but not called"


def test_explain_lists_unfused_block():
    lines = explain(patch(nn.TransformerEncoderLayer(8, 2, 8))).splitlines()
    assert lines[0].startswith(
        "TransformerEncoderLayer: 1 not fused except for its children, since"
    )


@pytest.mark.parametrize("shape", [(1,), (1, 8)], ids=str)
def test_patch_accepts_linear_with_broadcast_bias(shape, launches, device):
    module, x = Layer().to(device), torch.randn(2, 8, device=device)
    module.linear.bias = nn.Parameter(torch.randn(shape, device=device))
    expected = module(x)
    torch.testing.assert_close(patch(module)(x), expected)
    assert launches == ["bias_act_forward"]
