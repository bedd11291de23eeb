"""`patch` matches a module by the function that it computes, and skips uncertain matches."""

import copy
import pickle
import random
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional

import triton_ops
from triton_ops import patch, patched, unpatch

from ..tiny_models import build_tiny_model, compute_relative_distance, make_tokens

CALLS, FLAGS = [], {"double": False}
IS_DOUBLED = False


def build_module(forward):
    class Module(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.bias = (nn.Parameter(torch.randn(8)) for _ in range(2))
            self.first, self.up, self.wide = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 16)
            self.norm, self.act, self.drop = nn.LayerNorm(8), nn.SiLU(), nn.Dropout(0.5)
            self.identity, self.eps = nn.Identity(), 1e-3

    Module.forward = forward
    return Module().eval()


def normalize_rms(x, eps=1e-3, axis=-1):
    return x * (x.pow(2).mean(axis, keepdim=True) + eps).rsqrt()


def subtract_mean(x):
    return x - x.mean(-1, keepdim=True)


def apply_packed_gate(self, x):
    gate, up = self.wide(x).chunk(2, dim=-1)
    return up * self.act(gate)


def apply_explicit_gelu(self, x):
    h = self.first(x)
    return 0.5 * h * (1 + torch.erf(h / 2**0.5))


def apply_pre_norm(self, x):
    x = x + self.first(x)
    return x + self.up(self.norm(x))


def clamp_conditionally(self, x):
    out = self.act(self.first(x))
    if out.dtype == torch.float32 and not (out < 0.5).all():
        return out.clamp(max=torch.finfo(out.dtype).max * 0) + x
    return out * 2


RECOGNIZED_FORWARDS = {
    "before_branch": (clamp_conditionally, "fused_bias_act"),
    "offset": (
        lambda self, x: (normalize_rms(x.float()) * (1 + self.weight.float())).type_as(x),
        "rms_norm",
    ),
    "no_weight": (lambda self, x: normalize_rms(x, self.eps), "rms_norm"),
    "by_sum": (
        lambda self, x: x / ((x * x).sum(-1, keepdim=True) / x.shape[-1]).sqrt(),
        "rms_norm",
    ),
    "bias_first": (
        lambda self, x: self.bias + self.weight * normalize_rms(subtract_mean(x)),
        "layer_norm",
    ),
    "no_source": (eval("lambda self, x: normalize_rms(x) * self.weight"), "rms_norm"),
    "native_norm_call": (lambda self, x: functional.layer_norm(x.mT, (4,)).mT + 1, "layer_norm"),
    "function": (lambda self, x: self.drop(functional.gelu(self.first(x))), "fused_bias_act"),
    "in_place": (lambda self, x: functional.relu(self.first(x), inplace=True), "fused_bias_act"),
    "explicit_gelu": (apply_explicit_gelu, "fused_bias_act"),
    "packed": (apply_packed_gate, "fused_bias_act"),
    "up_first": (lambda self, x: self.up(x) * self.act(self.first(x)), "gated_act"),
    "post_norm": (lambda self, x: self.norm(self.drop(self.first(x)) + x), "add_layer_norm"),
    "pre_norm": (apply_pre_norm, "add_layer_norm"),
}


def run_forward_backward(module, *inputs):
    out = module(*inputs)
    out = getattr(out, "logits", out)
    leaves = [t for t in (*inputs, *module.parameters()) if t.requires_grad]
    gradients = torch.autograd.grad(out.float().sin().sum(), leaves, materialize_grads=True)
    return out, torch.cat([gradient.flatten() for gradient in gradients])


def assert_patch_preserves_accuracy(module, *inputs):
    """Assert that patching `module` at most doubles its error against float64, plus 2 eps."""
    float64_inputs = [
        t.detach().double().requires_grad_() if t.is_floating_point() else t for t in inputs
    ]
    with triton_ops.backend("torch"):
        unpatched = run_forward_backward(module, *inputs)
        # A forward's casts to float32 would make the reference no better than `unpatched`.
        reference, to_float = copy.deepcopy(module).double(), torch.Tensor.float
        for child in reference.modules():
            if "Rotary" in type(child).__name__:  # some also cast with `.to(torch.float)`
                child.forward = mock.patch.object(torch.Tensor, "float", to_float)(child.forward)
        with mock.patch.object(torch.Tensor, "float", torch.Tensor.double):
            exact = run_forward_backward(reference, *float64_inputs)
    results = run_forward_backward(patch(module), *inputs)
    for actual, baseline, expected in zip(results, unpatched, exact, strict=True):
        assert (actual.dtype, actual.shape) == (baseline.dtype, baseline.shape)
        error, baseline_error = (compute_relative_distance(t, expected) for t in (actual, baseline))
        assert error <= 2 * baseline_error + 2 * torch.finfo(actual.dtype).eps


@pytest.mark.parametrize("name", RECOGNIZED_FORWARDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_patch_fuses_recognized_forward(name, dtype, launches, device):
    (forward, label), x = (
        RECOGNIZED_FORWARDS[name],
        torch.randn(3, 4, 8, device=device, dtype=dtype),
    )
    module = build_module(forward).to(device, dtype)
    assert_patch_preserves_accuracy(module, x.requires_grad_())
    assert patched(module)[""] == label and launches


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x, gate: normalize_rms(x * functional.silu(gate)) * self.weight,
        lambda self, x, gate: normalize_rms(x) * self.weight * torch.sigmoid(gate.float()),
    ],
    ids=["before", "after"],
)
def test_patch_fuses_gated_norm(forward, launches, device):
    module = build_module(forward).to(device)
    assert_patch_preserves_accuracy(
        module, *torch.randn(2, 3, 8, device=device, requires_grad=True)
    )
    assert patched(module)[""] == "rms_norm" and "norm_forward" in launches


def increment_attribute(self, x):
    self.eps += 1
    return normalize_rms(x)


def mutate_input(self, x):
    x *= 2
    return normalize_rms(x)


def run_without_grad(self, x):
    with torch.no_grad():
        return normalize_rms(x)


def compare_result_with_none(self, x):
    other = self.identity(None)
    return self.act(self.first(x if other is None else other))


def mutate_sum(self, x):
    total = x + self.first(x)
    total += 1
    return self.norm(total)


def loop_on_value(self, x):
    h = self.act(self.first(x))
    while h.max() > 1:
        h = h / 2
    return h


def match_on_result(self, x):
    match self.identity((x, x)):
        case (first, _):
            return first
    return self.act(self.first(x))


UNFUSED_FORWARDS = {
    "branch_on_set": lambda self, x: x if x.ndim in {2, 3} else self.act(self.first(x)),
    "branch_on_string": lambda self, x: (
        x if f"{x.dtype}" == "torch.float16" else self.act(self.first(x))
    ),
    "branch_on_attribute": lambda self, x: (
        self.act(self.first(x)) if hasattr(self.up(x), "T") else x
    ),
    "used_after_branch": lambda self, x: self.act(h := self.first(x)) + (h if x.any() else 0),
    "mutate_child_output": lambda self, x: functional.silu(self.drop(x), inplace=True) * x,
    "gate_used_twice": lambda self, x: self.act(h := self.first(x)) * self.up(x) + h,
    "loop_on_value": loop_on_value,
    "match_on_result": match_on_result,
    "another_axis": lambda self, x: normalize_rms(x, axis=1),
    "eps_outside": lambda self, x: x / (x.pow(2).mean(-1, keepdim=True).sqrt() + 1e-3),
    "unbiased": lambda self, x: subtract_mean(x) * (x.var(-1, keepdim=True) + 1e-5).rsqrt(),
    "scaled": lambda self, x: normalize_rms(x) * 1.001,
    "clamped": lambda self, x: normalize_rms(x.clamp(max=1e4)),
    "detached": lambda self, x: x * (x.detach().pow(2).mean(-1, keepdim=True) + 1e-3).rsqrt(),
    "rounded": lambda self, x: normalize_rms(x).to(torch.float16).float(),
    "branch_on_size": lambda self, x: normalize_rms(x) if x.shape[0] < 1000 else x,
    "branch_on_type": lambda self, x: x if isinstance(x, torch.Tensor) else normalize_rms(x),
    "branch_on_identity": lambda self, x: x if x.dtype is torch.float16 else normalize_rms(x),
    "branch_on_mode": lambda self, x: x if torch.is_grad_enabled() else normalize_rms(x),
    "branch_on_random": lambda self, x: normalize_rms(x) if random.random() < 2 else x,
    "logs": lambda self, x: CALLS.append(1) or normalize_rms(x),
    "clipped_relu": lambda self, x: (h := self.first(x)).relu() - (h - 1e6).relu(),
    "increment_attribute": increment_attribute,
    "mutate_input": mutate_input,
    "run_without_grad": run_without_grad,
    "compare_result_with_none": compare_result_with_none,
    "mutate_sum": mutate_sum,
}


@pytest.mark.parametrize("name", UNFUSED_FORWARDS)
def test_patch_skips_unrecognized_forward(name):
    module = build_module(UNFUSED_FORWARDS[name])
    assert "" not in patched(patch(module))
    assert module.eps == 1e-3 and not CALLS  # tracing has no side effects


def test_guards_are_checked_on_each_call(launches, device, monkeypatch):
    def forward(self, x):
        return normalize_rms(x, self.eps) * (
            2 if IS_DOUBLED or FLAGS["double"] or self.training else 1
        )

    module, x = patch(build_module(forward).to(device)), torch.randn(3, 8, device=device)
    for transform, is_fused in [
        (lambda patcher: None, True),
        (lambda patcher: patcher.setattr(module, "eps", 0.5), True),
        (lambda patcher: patcher.setattr(module, "training", True), False),
        (lambda patcher: patcher.setitem(FLAGS, "double", True), False),
        (lambda patcher: patcher.setitem(globals(), "IS_DOUBLED", True), False),
    ]:
        with monkeypatch.context() as patcher:
            transform(patcher)
            launches.clear()
            torch.testing.assert_close(module(x), forward(module, x))
            assert bool(launches) == is_fused


def test_patched_sequential_supports_slicing_and_pickling(launches, device):
    model = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Dropout(0), nn.Linear(8, 8)).to(device)
    x = torch.randn(3, 8, device=device)
    expected = model(x), model[:2](x), model[1:](x)
    model = pickle.loads(pickle.dumps(patch(model)))
    torch.testing.assert_close((model(x), model[:2](x), model[1:](x)), expected)
    assert launches == ["bias_act_forward"] * 2


@pytest.mark.not_emulated
@pytest.mark.parametrize(
    ("family", "dtype"),
    [
        (family, dtype)
        for family in ("gemma2", "olmo2", "olmo", "cohere", "phi3", "mixtral", "gpt_oss", "opt")
        for dtype in (torch.float32, torch.bfloat16)
    ],
    ids=str,
)
def test_patch_preserves_accuracy_of_decoder(family, dtype, launches, device):
    experts = {
        "num_local_experts": 2,
        "num_experts_per_tok": 2,
        "experts_implementation": "batched_mm",
    }
    options = experts if family in ("mixtral", "gpt_oss") else {}
    model = build_tiny_model(family, dtype, num_hidden_layers=1, **options).to(device)
    assert_patch_preserves_accuracy(model, make_tokens(1, 4, device=device))
    assert launches.count("bias_act_forward") == 1 and launches.count("norm_forward") >= 2


@pytest.mark.parametrize("is_view", [False, True])
def test_patch_preserves_argument_mutation(is_view, launches, device):
    def forward(self, x, mask):
        changed = mask.T if self.is_view else mask
        changed &= x[:2, :2] > 100
        return self.act(self.first(x))

    module, mask = build_module(forward).to(device), torch.ones(2, 2, device=device).bool()
    module.is_view = is_view
    patch(module)(torch.randn(3, 8, device=device), mask)
    assert launches and not mask.any()


def test_patched_forward_takes_each_branch(launches, device):
    module = patch(build_module(clamp_conditionally).to(device))
    for dtype, size in [(torch.float32, 100), (torch.float32, 0), (torch.float16, 100)]:
        x = torch.randn(3, 8, device=device, dtype=dtype) * size
        launches.clear()
        torch.testing.assert_close(module.to(dtype)(x), clamp_conditionally(module, x))
        assert launches == ["bias_act_forward"]


@pytest.mark.not_emulated
@pytest.mark.parametrize(
    ("family", "options", "n_mlps"),
    [
        ("t5", {"d_ff": 64, "feed_forward_proj": "gated-gelu", "num_decoder_layers": 1}, 2),
        ("bart", {"encoder_ffn_dim": 64, "decoder_ffn_dim": 64, "decoder_layers": 1}, 2),
        ("distilbert", {"hidden_dim": 64}, 1),
    ],
)
def test_patch_preserves_encoder_output(family, options, n_mlps, launches, device):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 96, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(family, **sizes, **options)
    model = transformers.AutoModel.from_config(config).to(device)
    ids = make_tokens(1, 4, device=device)
    inputs = {"input_ids": ids} | ({"decoder_input_ids": ids} if config.is_encoder_decoder else {})
    expected = model.eval()(**inputs)[0]
    torch.testing.assert_close(patch(model)(**inputs)[0], expected)
    assert launches.count("bias_act_forward") == n_mlps


def test_patch_fuses_bert_dropout_residual_and_norm(launches, device):
    block = build_tiny_model("bert").bert.encoder.layer[0].output.to(device).train()
    x, residual = torch.randn(64, 256, device=device), torch.randn(64, 128, device=device)
    block.dropout.p, block.dense.weight.data = 0.5, block.dense.weight.data * 50
    outs = [transform(block)(x, residual) for transform in (unpatch, patch)]
    assert launches == ["norm_forward"]
    eval_output = block.eval()(x, residual)
    expected, actual = (compute_relative_distance(out, eval_output) for out in outs)
    assert actual == pytest.approx(expected, rel=0.1)


def test_patched_layer_is_checkpointed_once(launches, device):
    model = build_tiny_model("llama", num_hidden_layers=1).to(device).train()
    ids = make_tokens(1, 4, device=device)
    expected = run_forward_backward(model, ids)
    patch(model).gradient_checkpointing_enable()
    torch.testing.assert_close(run_forward_backward(model, ids), expected, rtol=1e-4, atol=1e-4)
    assert launches.count("norm_forward") == 3 + 2


@pytest.mark.not_emulated
@pytest.mark.parametrize("is_patched_first", [False, True])
def test_patch_composes_with_liger(is_patched_first, launches, device, monkeypatch):
    liger = pytest.importorskip("liger_kernel.transformers.monkey_patch")
    model = build_tiny_model("llama", num_hidden_layers=1).to(device)
    ids = make_tokens(1, 4, device=device)
    expected = run_forward_backward(model, ids)
    if device == "cpu":  # Liger's kernel does not run in the interpreter
        norm = lambda x, weight, eps, *args: normalize_rms(x, eps) * weight  # noqa: E731
        monkeypatch.setattr("liger_kernel.ops.LigerRMSNormFunction.apply", norm)

    def apply_liger_patch(
        model,
    ):  # what its `apply_liger_kernel_to_llama(model=...)` does to each norm
        for name, module in model.named_modules():
            if name.endswith("norm"):
                liger._patch_rms_norm_module(module, in_place=False)

    for transform in (patch, apply_liger_patch) if is_patched_first else (apply_liger_patch, patch):
        transform(model)
    torch.testing.assert_close(run_forward_backward(model, ids), expected, rtol=1e-4, atol=1e-4)
    rotary = "rotary_embedding"
    assert launches == [rotary, "bias_act_forward", "bias_act_backward", rotary]
    assert not any(name.endswith("norm") for name in patched(model))
