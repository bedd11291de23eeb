"""`patch` fuses rotary embeddings and the loss of transformers models, and keeps their results."""

import copy
import gc
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional

import triton_ops
from triton_ops import explain, patch, patched, unpatch
from triton_ops.benchmark.memory import record_saved_tensors

from ..tiny_models import SIZES, build_tiny_model, compute_relative_distance, make_tokens

pytestmark = [pytest.mark.not_emulated, pytest.mark.filterwarnings("ignore")]

# Per family: its config options, and what distinguishes it.
FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    "gemma2": {"final_logit_softcapping": 0.5},
    "gemma3_text": {},  # norms of transposed heads
    "cohere": {"logit_scale": 4.0},  # interleaved pairs
    "granite": {"logits_scaling": 0.25},
    "glm": {},  # partial, with tables that the function interleaves
    "gpt_neox": {},  # partial
    "phi": {},  # partial, with a biased head
    "deepseek_v3": {  # pairs that are interleaved only in the input
        "num_key_value_heads": 4, "qk_rope_head_dim": 32, "kv_lora_rank": 16, "q_lora_rank": 16,
    },
    "mixtral": {"num_local_experts": 2, "output_router_logits": True},  # an auxiliary loss
}  # fmt: skip


def build_model(family, device, **options):
    options = FAMILIES.get(family, {}) | {"num_hidden_layers": 1, "use_cache": False} | options
    return build_tiny_model(family, initializer_range=0.1, **options).to(device)


def make_batch(device):
    ids = make_tokens(2, 6, device=device)
    return {"input_ids": ids, "labels": ids.masked_fill(ids % 4 == 0, -100)}


def run_step(model, batch, **kwargs):
    model.zero_grad()
    output = model(**batch, **kwargs)
    output.loss.backward()
    return output, torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


def assert_step_matches(model, batch, return_logits, tolerance=1e-5, **kwargs):
    """Compare a training step before and after `patch`, and return the latter's output."""
    expected, expected_grads = run_step(unpatch(model), batch, **kwargs)
    actual, grads = run_step(patch(model, return_logits=return_logits), batch, **kwargs)
    assert type(actual) is type(expected) and actual.loss.dtype == expected.loss.dtype
    assert compute_relative_distance(actual.loss, expected.loss) < tolerance
    assert compute_relative_distance(grads, expected_grads) < tolerance
    if actual.logits is not None:
        assert type(actual.logits) is torch.Tensor and actual.logits.dtype == expected.logits.dtype
        assert compute_relative_distance(actual.logits, expected.logits) < tolerance
    return actual


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("return_logits", [True, False])
def test_patch_fuses_loss_and_rotary_embedding(family, return_logits, launches, device):
    model = build_model(family, device)
    output = assert_step_matches(model, make_batch(device), return_logits)
    assert (output.logits is not None) == return_logits
    assert launches.count("rotary_embedding") == 2
    assert launches.count("cross_entropy_rows") == 1 + return_logits
    assert "not fused" not in explain(model).replace("not fused except", "") or family == "mixtral"
    assert patched(model)[""] == ("cross_entropy" if return_logits else "linear_cross_entropy")


@pytest.mark.parametrize("return_logits", [True, False])
@pytest.mark.parametrize("name", ["num_items_in_batch", "shift_labels", "ignore_index"])
def test_fused_loss_honors_loss_arguments(name, return_logits, launches, device):
    batch = make_batch(device)
    values = {
        "num_items_in_batch": 7,
        "shift_labels": batch["labels"].flip(1),
        "ignore_index": -100,
    }
    assert_step_matches(build_model("llama", device), batch, return_logits, **{name: values[name]})
    assert "cross_entropy_rows" in launches


@pytest.mark.parametrize("return_logits", [True, False])
def test_patch_fuses_masked_language_model_loss(return_logits, launches, device):
    transformers = pytest.importorskip("transformers")
    model = transformers.BertForMaskedLM(transformers.BertConfig(**SIZES)).to(device).eval()
    assert_step_matches(model, make_batch(device), return_logits)
    assert launches.count("cross_entropy_rows") == 1 + return_logits


@pytest.mark.parametrize("return_logits", [True, False])
@pytest.mark.parametrize("mode", ["autocast", "checkpointing", "lora"])
def test_fused_training_step_supports_mode(mode, return_logits, launches, device):
    model = build_model("llama", device, tie_word_embeddings=False).train()
    if mode == "checkpointing":
        model.gradient_checkpointing_enable()
    if mode == "lora":
        peft = pytest.importorskip("peft")
        config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
        model = peft.get_peft_model(model, config)
    with torch.autocast(device, torch.bfloat16, enabled=mode == "autocast"):
        tolerance = 2**-5 if mode == "autocast" else 1e-5
        output = assert_step_matches(model, make_batch(device), return_logits, tolerance)
    assert (output.logits is not None) == return_logits
    assert launches.count("rotary_embedding") == 2 + (mode == "checkpointing")


class SquaredSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits):
        ctx.save_for_backward(logits)
        return logits.square().sum()

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad * ctx.saved_tensors[0]


def compute_flat_loss(logits, labels):
    return functional.cross_entropy(logits.reshape(-1, logits.shape[-1]), labels.reshape(-1))


def modify_after_scaling(logits, labels):
    doubled = logits * 2
    logits.mul_(3)
    return compute_flat_loss(doubled + logits, labels)


def modify_before_function(logits, labels):
    logits[0].mul_(3)
    return SquaredSum.apply(logits)


def disable_grad_for_scaling(logits, labels):
    with torch.no_grad():
        constant = logits * 2
    return compute_flat_loss(constant, labels) * compute_flat_loss(logits, labels)


# Per loss: the function, and whether it launches the kernel.
CUSTOM_LOSSES = {
    "shifted": (lambda z, y: compute_flat_loss(z[..., :-1, :].contiguous(), y[:, 1:]), True),
    "unreduced": (
        lambda z, y: functional.cross_entropy(z.flatten(0, 1), y.flatten(), reduction="none")[3],
        True,
    ),
    "z_loss": (lambda z, y: compute_flat_loss(z, y) + z.logsumexp(-1).square().mean(), True),
    "negated": (lambda z, y: compute_flat_loss(z * -1, y), False),
    "two_caps": (lambda z, y: compute_flat_loss(z.tanh().tanh(), y), False),
    "some_classes": (lambda z, y: compute_flat_loss(z[..., :50], y.clamp(max=49)), False),
    "transposed": (lambda z, y: functional.cross_entropy(z.transpose(1, 2), y), False),
    "function": (lambda z, y: SquaredSum.apply(z.float() / 2), False),
    "function_and_operator": (lambda z, y: SquaredSum.apply(z := z.tanh()) + z.sum(), False),
    "in_place_and_function": (modify_before_function, False),
    "in_place": (modify_after_scaling, False),
    "no_grad": (disable_grad_for_scaling, False),
}


@pytest.mark.parametrize("name", CUSTOM_LOSSES)
@pytest.mark.parametrize("return_logits", [True, False])
def test_patch_preserves_custom_loss(name, return_logits, launches, device):
    model, (loss, is_fused) = build_model("llama", device), CUSTOM_LOSSES[name]
    model.loss_function = lambda logits, labels, **kwargs: loss(logits, labels)
    output = assert_step_matches(model, make_batch(device), return_logits)
    assert ("cross_entropy_rows" in launches) == is_fused
    assert (output.logits is None) == (is_fused and not return_logits and name != "z_loss")


@pytest.mark.parametrize("change", ["hook", "wrapper", "quantized"])
def test_modified_head_keeps_logits(change, launches, device):
    model = build_model("llama", device, tie_word_embeddings=False)
    if change == "hook":
        model.lm_head.register_forward_hook(lambda module, args, out: out.flip(-1))
    elif change == "wrapper":
        model.lm_head = nn.Sequential(model.lm_head, nn.Tanh())
    else:
        model.lm_head = triton_ops.nn.QuantizedLinear.from_linear(model.lm_head, "w8a16")
    assert assert_step_matches(model, make_batch(device), return_logits=False).logits is not None
    assert launches.count("cross_entropy_rows") == 2


def test_stored_logits_keep_their_value_after_a_weight_changes(launches, device):
    model, batch, stored = build_model("llama", device), make_batch(device), []
    expected = model(**batch).logits
    model.loss_function = lambda logits, labels, **_: (
        stored.append(logits) or compute_flat_loss(logits, labels)
    )
    patch(model, return_logits=False)(**batch)
    model.lm_head.weight.data.zero_()
    assert compute_relative_distance(stored[0], expected) < 1e-5


def test_dropped_logits_are_never_computed(either_backend, device):
    model = patch(build_model("llama", device, vocab_size=4000), return_logits=False)
    ids, sizes = make_tokens(5, 60, device=device), []
    gc.disable()  # a reference cycle would keep a deferred tensor alive, which computes it
    try:
        with record_saved_tensors() as saved, pytest.MonkeyPatch.context() as monkeypatch:
            monkeypatch.setattr("triton_ops.patching.deferred_logits.HeadCall.replay", sizes.append)
            assert model(ids, labels=ids, return_dict=False)[1:] in ((), (None,))
    finally:
        gc.enable()
    assert not sizes and max(saved.values()) < 300 * 4000 * 4
    assert model(ids).logits.shape == (5, 60, 4000)


def test_exception_leaves_head_unchanged(launches, device):
    model, batch = build_model("llama", device), make_batch(device)
    for return_logits in (True, False):
        with pytest.raises(ValueError, match="batch_size"):
            patch(model, return_logits=return_logits)(
                batch["input_ids"], labels=batch["labels"][:1]
            )
        assert "forward" not in vars(model.lm_head) and not model.lm_head._forward_hooks
    assert copy.deepcopy(model)(**batch).logits is None
    assert unpatch(model)(**batch).logits is not None


@pytest.mark.parametrize("return_logits", [True, False])
def test_patched_language_model_compiles_fullgraph(return_logits, launches, device):
    model, batch = build_model("llama", device), make_batch(device)
    _, expected_grads = run_step(model, batch)
    torch.compiler.reset()
    patch(model, return_logits=return_logits).compile(fullgraph=True, backend="aot_eager")
    with triton_ops.backend("auto"):
        actual, grads = run_step(model, batch)
    assert compute_relative_distance(grads, expected_grads) < 1e-5
    assert (actual.logits is not None) == return_logits


def test_trainer_gives_the_same_weights_and_evaluation_loss(launches, device, tmp_path):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    batches = [make_batch("cpu") for _ in range(2)]
    dataset = [{name: t[i] for name, t in batch.items()} for batch in batches for i in range(2)]
    arguments = transformers.TrainingArguments(
        tmp_path, per_device_train_batch_size=2, gradient_accumulation_steps=2, max_steps=1,
        optim="sgd", learning_rate=1.0, use_cpu=device == "cpu", report_to=[], save_strategy="no",
    )  # fmt: skip
    results, model = [], build_model("llama", device)
    for trained in (copy.deepcopy(model), patch(model, return_logits=False)):
        trainer = transformers.Trainer(trained, arguments, train_dataset=dataset)
        trainer.train()
        results.append((trainer.evaluate(dataset)["eval_loss"], trained.state_dict()))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)
    assert launches.count("cross_entropy_rows") == 3


def rotate_half(x):
    return torch.cat((-x[..., x.shape[-1] // 2 :], x[..., : x.shape[-1] // 2]), -1)


def rotate_first_tokens(q, k, cos, sin):
    return tuple((x * cos[:, None] + rotate_half(x) * sin[:, None])[:, :, :5] for x in (q, k))


def rotate_in_half_precision(q, k, cos, sin):
    return tuple(x * cos[:, None].to(torch.float16) + rotate_half(x) * sin[:, None] for x in (q, k))


def rotate_only_query(q, k, cos, sin):
    return q * cos[:, None] + rotate_half(q) * sin[:, None], k * 1


@pytest.mark.parametrize(
    "function", [rotate_first_tokens, rotate_in_half_precision, rotate_only_query]
)
def test_is_rotary_function_rejects_similar_function(function):
    assert not triton_ops.patching.rotary_patterns.is_rotary_function(function)


@pytest.mark.parametrize("name", ["apply_rotary_pos_emb", "rotate_half"])
def test_replaced_global_disables_rotary_fusion(name, launches, device, monkeypatch):
    model, batch = patch(build_model("llama", device)), make_batch(device)
    run_step(model, batch)
    replacements = {"apply_rotary_pos_emb": rotate_only_query, "rotate_half": torch.neg}
    monkeypatch.setattr(sys.modules[type(model).__module__], name, replacements[name])
    launches.clear()
    assert_step_matches(model, batch, return_logits=True)
    assert "rotary_embedding" not in launches
    monkeypatch.undo()
    run_step(model, batch)
    assert "rotary_embedding" in launches
