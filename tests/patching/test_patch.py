"""`patch` on tiny, randomly initialized models."""

import copy
import functools

import pytest
import torch
from torch import nn

import triton_ops
from triton_ops import patch, patched, unpatch
from triton_ops.benchmark.memory import record_saved_tensors

SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
ENCODER = {**SIZES, "intermediate_size": 48, "initializer_range": 0.3}
DECODER = {**ENCODER, "vocab_size": 50, "num_key_value_heads": 2, "head_dim": 16, "pad_token_id": 0}
# Per family: config options, patched module count, norm launch count and MLP launch count.
FAMILIES = {
    "gpt2": ({**SIZES, "vocab_size": 50, "initializer_range": 0.3}, 5, 3, 1),
    "bert": ({**ENCODER, "vocab_size": 50}, 6, 3, 1),
    "vit": ({**ENCODER, "image_size": 8, "patch_size": 4}, 5, 3, 1),
    "llama": (DECODER, 6, 3, 1),
    "qwen3": (DECODER, 8, 5, 1),
    "gemma": (DECODER, 6, 3, 1),
}


def build_model_and_input(family, device):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(family, **FAMILIES[family][0])
    model = transformers.AutoModel.from_config(config).to(device).eval()
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data.normal_(0.5, 0.3)
    x = torch.randn(2, 3, 8, 8) if family == "vit" else torch.randint(1, 50, (2, 5))
    return model, x.to(device)


def run_forward_backward(model, x):
    out = model(x).last_hidden_state
    parameters = list(model.parameters())
    loss = out.float().sin().sum()
    return out, *torch.autograd.grad(loss, parameters, allow_unused=True, materialize_grads=True)


class Mlp(nn.Module):
    def __init__(self, act=None):
        super().__init__()
        self.first, self.act, self.second = nn.Linear(8, 16), act or nn.GELU(), nn.Linear(16, 8)

    def forward(self, x):
        """This docstring must not affect tracing."""
        hidden = self.first(x)
        return self.second(self.act(hidden))


@pytest.mark.parametrize("family", FAMILIES)
def test_patch_preserves_outputs_gradients_and_state(family, launches, device):
    model, x = build_model_and_input(family, device)
    expected, state, original_repr = (
        run_forward_backward(model, x),
        model.state_dict(keep_vars=True),
        repr(model),
    )
    assert patch(patch(model)) is model
    _, n_patched, n_norms, n_mlps = FAMILIES[family]
    assert len(patched(model)) == repr(model).count("[triton_ops.") == n_patched
    torch.testing.assert_close(run_forward_backward(model, x), expected, rtol=1e-4, atol=1e-4)
    assert launches.count("norm_forward") == n_norms
    assert launches.count("bias_act_backward") == n_mlps
    patched_state = model.state_dict(keep_vars=True)
    assert list(patched_state) == list(state) and all(
        patched_state[key] is state[key] for key in state
    )
    assert repr(unpatch(model)) == original_repr and patched(model) == {}
    assert all(map(torch.equal, run_forward_backward(model, x), expected))


@pytest.mark.parametrize("family", ["gpt2", "bert", "llama"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_patch_preserves_output_dtypes_under_autocast(family, dtype, launches, device):
    model, x = build_model_and_input(family, device)
    model, dtypes = model.to(dtype), []

    def record_dtype(module, args, out):
        dtypes.append((out[0] if isinstance(out, tuple) else out).dtype)

    for name in patched(patch(model)):
        model.get_submodule(name).register_forward_hook(record_dtype)
    with torch.autocast(device, torch.float16):
        model(x), unpatch(model)(x)
    assert launches and dtypes[: len(dtypes) // 2] == dtypes[len(dtypes) // 2 :]


def test_patch_preserves_each_recognized_activation(launches, device):
    activations = pytest.importorskip("transformers.activations")
    modules = [nn.GELU(), nn.GELU("tanh")]
    modules += [activations.ACT2FN[name] for name in activations.ACT2FN if name != "xielu"]
    x = torch.randn(64, 8, dtype=torch.float64, device=device) * 4
    for act in modules:
        mlp = Mlp(act).to(device, torch.float64)
        torch.testing.assert_close(mlp(x), patch(mlp)(x), rtol=0, atol=1e-9)
    assert len(launches) >= 14


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_patched_model_compiles_fullgraph_and_exports(family, launches, device):
    model, x = build_model_and_input(family, device)
    model.config.use_cache = False
    expected = run_forward_backward(model, x)
    torch.compiler.reset()
    compiled = torch.compile(patch(model), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(run_forward_backward(compiled, x), expected, rtol=1e-4, atol=1e-4)
    assert launches.count("bias_act_backward") == 1
    exported = torch.export.export(model, (x,)).module()
    torch.testing.assert_close(exported(x).last_hidden_state, expected[0], rtol=1e-4, atol=1e-4)
    assert launches.count("bias_act_forward") == 2


def test_patch_reduces_saved_activations_of_gated_mlp(launches, device):
    mlp = build_model_and_input("llama", device)[0].layers[0].mlp.requires_grad_(False)
    x, saved_bytes = torch.randn(10, 32, device=device, requires_grad=True), []
    for transform in (unpatch, patch):
        with record_saved_tensors() as sizes:
            out = transform(mlp)(x)
        saved_bytes.append(sum(size for size in sizes.values() if size == 10 * 48 * 4))
    assert out.requires_grad and saved_bytes == [3 * 1920, 2 * 1920]


class Lora(nn.Linear):
    def forward(self, x):
        return super().forward(x) + x.sum(-1, keepdim=True)


MUTATIONS = {
    "first_hook": lambda m: m.first.register_forward_hook(lambda m, i, out: out * 2),
    "pre_hook": lambda m: m.first.register_forward_pre_hook(lambda m, i: i[0] * 2),
    "backward_hook": lambda m: m.first.register_full_backward_hook(lambda m, i, o: (i[0] * 2,)),
    "act_hook": lambda m: m.act.register_forward_hook(lambda m, i, out: out + 1),
    "global_hook": lambda m: nn.modules.module.register_module_forward_hook(lambda m, i, o: o * 2),
    "lora": lambda m: setattr(m.first, "__class__", Lora),
    "instance_forward": lambda m: setattr(m.first, "forward", lambda x: x.repeat(1, 2)),
    "another_act": lambda m: setattr(m, "act", nn.Mish()),
    "no_bias": lambda m: setattr(m.first, "bias", None),
}


@pytest.mark.parametrize("name", MUTATIONS)
def test_mutation_after_patch_takes_effect(name, launches, device):
    mlp, x = patch(Mlp().to(device)), torch.randn(3, 8, device=device, requires_grad=True)
    handle = MUTATIONS[name](mlp)
    try:
        outs = [transform(mlp)(x) for transform in (patch, unpatch)]
        torch.testing.assert_close(*((out, *torch.autograd.grad(out.sum(), x)) for out in outs))
    finally:
        if handle:
            handle.remove()
    assert bool(launches) == (name not in ("act_hook", "global_hook", "another_act"))


def test_patch_fuses_linear_bias_into_activation(launches, device, monkeypatch):
    mlp, biases, linear = patch(Mlp().to(device)), [], nn.functional.linear
    monkeypatch.setattr(nn.functional, "linear", lambda *a: biases.append(a[2:]) or linear(*a))
    mlp(torch.ones(8, device=device))
    assert [len(bias) for bias in biases] == [0, 1]


def test_patch_warns_when_nothing_is_fused():
    replaced = nn.LayerNorm(8)
    replaced.forward = torch.clone
    parametrized = nn.utils.parametrize.register_parametrization(nn.LayerNorm(8), "bias", nn.Tanh())
    model = nn.ModuleList([replaced, parametrized, Mlp(nn.Mish())])
    with pytest.warns(UserWarning, match="nothing to fuse"):
        assert patched(patch(model)) == {}
    assert triton_ops.explain(model.extend([nn.RMSNorm(8)])).splitlines() == [
        "LayerNorm: 1 not fused, since another library has replaced its forward",
        "ParametrizedLayerNorm: 1 not fused, since it is parametrized or sharded; patch it first",
        "Mlp: 1 not fused, since no kernel computes what it does",
        "RMSNorm: 1 that patch would fuse as rms_norm",
    ]
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module"):
        patch([model])


def test_unpatch_handles_subclassed_module(launches, device):
    norm, x = patch(nn.RMSNorm(8, device=device)), torch.randn(3, 8, device=device)
    norm = copy.deepcopy(nn.utils.parametrize.register_parametrization(norm, "weight", nn.Tanh()))
    for transform, count in ((patch, 1), (unpatch, 1), (patch, 2)):
        torch.testing.assert_close(transform(norm)(x), nn.functional.rms_norm(x, [8], norm.weight))
        assert len(launches) == count
    with triton_ops.backend("torch"):
        assert torch.equal(norm(x), nn.functional.rms_norm(x, [8], norm.weight))


def double_output(forward):
    return functools.wraps(forward)(lambda self, x: 2 * forward(self, x))


@pytest.mark.parametrize("cls", [nn.Linear, nn.GELU, nn.LayerNorm, nn.RMSNorm, Mlp])
@pytest.mark.parametrize("is_patched_first", [False, True])
def test_patch_runs_forward_replaced_on_class(cls, is_patched_first, launches, device, monkeypatch):
    model = nn.ModuleList([Mlp(), nn.LayerNorm(8), nn.RMSNorm(8)]).to(device)
    patched_model, x = copy.deepcopy(model), torch.randn(3, 8, device=device)
    if is_patched_first:
        patch(patched_model)
    monkeypatch.setattr(cls, "forward", double_output(cls.forward))
    torch.testing.assert_close([m(x) for m in patch(patched_model)], [m(x) for m in model])
    assert launches


class Convolutions(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = (nn.Conv2d(4, 4, 1) for _ in range(3))
        self.act = nn.ReLU()

    def forward(self, x):
        return torch.relu(self.gate(x)) ** 2


class GatedConvolutions(Convolutions):
    def forward(self, x):
        return self.down(self.act(self.gate(x)) * self.up(x))


@pytest.mark.parametrize("build_module", [Convolutions, GatedConvolutions, lambda: nn.RMSNorm(5)])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_patch_preserves_memory_format(build_module, memory_format, launches, device):
    module, x = build_module().to(device), torch.randn(2, 4, 3, 5, device=device)
    x = x.contiguous(memory_format=memory_format)
    torch.testing.assert_close(patch(module)(x), unpatch(module)(x), check_stride=True)
    assert bool(launches) == (memory_format == torch.contiguous_format)


def test_patch_supports_device_map(launches, device, tmp_path):
    pytest.importorskip("accelerate")
    model, x = build_model_and_input("llama", device)
    model.save_pretrained(tmp_path)
    device_map = {"embed_tokens": device, "rotary_emb": device, "layers": "disk", "norm": device}
    loaded = type(model).from_pretrained(tmp_path, device_map=device_map, offload_folder=tmp_path)
    with torch.no_grad():
        expected = model(x).last_hidden_state
        # A norm with an offloaded weight cannot be fused with the residual addition.
        assert patched(patch(model)).keys() - patched(patch(loaded)).keys() == {"layers.0"}
        for transform in (patch, unpatch):
            actual = transform(loaded)(x).last_hidden_state
            torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    assert sorted(launches) == ["bias_act_forward", *["norm_forward"] * 3, "rotary_embedding"]


def test_unpatch_handles_wrapped_forward(launches, device):
    accelerate = pytest.importorskip("accelerate")
    model, x = nn.Sequential(nn.LayerNorm(8), Mlp()), torch.randn(3, 8)
    expected = model(x).to(device)
    accelerate.cpu_offload(patch(model), device)
    bound_forward = model[0]._old_forward  # as a closure would keep it
    for transform, count in ((unpatch, 0), (patch, 2), (unpatch, 2)):
        torch.testing.assert_close(transform(model)(x), expected)
        assert len(launches) == count
    accelerate.hooks.remove_hook_from_submodules(model)
    assert torch.equal(bound_forward(x), model[0](x))


def call_with_jagged_tensor(module, x):
    return module(torch.nested.nested_tensor([x, x[:2]], layout=torch.jagged)).unbind()[0]


def call_with_tensor_subclass(module, x):
    from torch.testing._internal.two_tensor import TwoTensor

    return module(TwoTensor(x, x)).a


NEEDS_JIT = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="torch.jit.trace is gone")
TRACERS = [pytest.param("jit", marks=NEEDS_JIT), "fx"]
CALL_MODES = {
    "jit": lambda module, x: torch.jit.trace(module, x[:2])(x),
    "fx": lambda module, x: torch.fx.symbolic_trace(module)(x),
    "jagged": call_with_jagged_tensor,
    "subclass": call_with_tensor_subclass,
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("call", [*TRACERS, "jagged", "subclass"])
@pytest.mark.parametrize("name", ["LayerNorm", "RMSNorm"])
def test_norms_support_tracers_and_tensor_subclasses(name, call, either_backend, device):
    reference = nn.Sequential(getattr(nn, name)(8), Mlp()).to(device)
    x = torch.randn(3, 8, device=device)
    patched_model = patch(copy.deepcopy(reference))
    for model in (
        patched_model,
        nn.Sequential(getattr(triton_ops.nn, name)(8, device=device), patched_model[1]),
    ):
        torch.testing.assert_close(CALL_MODES[call](model, x), reference(x))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("call", TRACERS)
def test_int8_linear_and_bias_act_are_traceable(call, backend, device):
    layer = triton_ops.nn.Int8Linear.from_linear(nn.Linear(8, 8, device=device))
    model = nn.Sequential(layer, triton_ops.nn.BiasAct(8, device=device))
    x = torch.randn(3, 8, device=device)
    assert torch.equal(CALL_MODES[call](model, x), model(x))
