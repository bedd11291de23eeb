"""PEFT's adapters work over quantized layers, whether they are added before or after."""

import copy

import pytest
import torch

import triton_ops
from triton_ops import load_quantized, quantize_model
from triton_ops.nn.schemes import SCHEMES

from ..tiny_models import (
    SIZES,
    build_tiny_model,
    compute_relative_distance,
    get_quantized_names,
    make_tokens,
)

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")


@pytest.fixture(autouse=True)
def _select_torch_backend():
    with triton_ops.backend("torch"):
        yield


def build_model(family="llama"):
    return build_tiny_model(family, num_hidden_layers=1, initializer_range=0.08)


def add_lora(model, **options):
    """Add adapters with nonzero weights that depend only on their shapes."""
    torch.manual_seed(1)
    options = {"target_modules": "all-linear", "init_lora_weights": False, "r": 4} | options
    return peft.get_peft_model(model, peft.LoraConfig(**options)).eval()


def get_trainable_names(model):
    return [name for name, parameter in model.named_parameters() if parameter.requires_grad]


def compute_gradients(model, ids):
    model(ids, labels=ids).loss.backward()
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


@pytest.mark.parametrize(
    ("family", "scheme", "use_dora"),
    [("llama", "w8a8", False), ("llama", "w8a16", True), ("gpt2", "w8a16", False)],
)
@pytest.mark.parametrize("quantizes_first", [False, True])
def test_adapter_gradients_match_float_model(family, scheme, use_dora, quantizes_first, device):
    model, ids = build_model(family).to(device), make_tokens(2, 6, device=device)
    reference = add_lora(copy.deepcopy(model), use_dora=use_dora)
    if quantizes_first:
        model = add_lora(quantize_model(model, scheme), use_dora=use_dora)
    else:
        model = quantize_model(add_lora(model, use_dora=use_dora), scheme)
    names = get_quantized_names(model)
    assert len(names) == (7 if family == "llama" else 4)
    assert all(name.endswith(".base_layer") for name in names)
    assert compute_relative_distance(model(ids).logits, reference(ids).logits) < 0.08
    actual, expected = compute_gradients(model, ids), compute_gradients(reference, ids)
    assert actual.keys() == expected.keys()
    assert all(compute_relative_distance(actual[name], expected[name]) < 0.2 for name in expected)


def test_quantize_model_keeps_bias_trainable():
    model, ids = add_lora(build_model("qwen2"), bias="all"), make_tokens(2, 6)
    expected = compute_gradients(copy.deepcopy(model), ids)
    state_dict = quantize_model(model, "w8a16").state_dict()
    model.load_state_dict(state_dict)
    assert compute_gradients(model, ids).keys() == expected.keys()


@pytest.mark.parametrize("family", ["roberta", "distilbert"])
@pytest.mark.parametrize("quantizes_first", [False, True])
def test_classification_head_trains_and_saves(family, quantizes_first, tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(family, **SIZES, hidden_dim=128)
    base = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    reference = add_lora(copy.deepcopy(base), task_type="SEQ_CLS")
    if quantizes_first:
        model = add_lora(quantize_model(copy.deepcopy(base), "w8a16"), task_type="SEQ_CLS")
    else:
        model = quantize_model(copy.deepcopy(reference), "w8a16")
    assert get_trainable_names(model) == get_trainable_names(reference)
    model.save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(quantize_model(base, "w8a16"), tmp_path)
    assert torch.equal(loaded(ids := make_tokens(1, 6)).logits, model(ids).logits)


def test_quantize_model_skips_modules_to_save():
    reference = add_lora(build_model(), target_modules=["q_proj"], modules_to_save=["mlp"])
    model = quantize_model(copy.deepcopy(reference), "w8a16")
    assert len(get_quantized_names(model)) == 4
    torch.testing.assert_close(*map(peft.get_peft_model_state_dict, (model, reference)))


def test_patched_mlp_applies_its_adapters(launches, device):
    model = add_lora(quantize_model(build_model().to(device), "w8a16"), target_modules=["up_proj"])
    actual = model(ids := make_tokens(1, 2, device=device)).logits
    with triton_ops.backend("torch"):
        assert compute_relative_distance(actual, model(ids).logits) < 1e-5


def test_saved_adapter_loads_onto_quantized_checkpoint(tmp_path):
    pytest.importorskip("compressed_tensors")
    model = quantize_model(add_lora(build_model()), "w4a16", skip=["o_proj"])
    ids = make_tokens(1, 6)
    expected = model(ids).logits
    model.save_pretrained(tmp_path / "adapter")
    model.unload().save_pretrained(tmp_path / "base")
    loaded = peft.PeftModel.from_pretrained(load_quantized(tmp_path / "base"), tmp_path / "adapter")
    assert torch.equal(loaded(ids).logits, expected)


@pytest.mark.parametrize("safe_merge", [False, True])
@pytest.mark.parametrize("scheme", ["w8a8", "w4a16"])
def test_merge_raises_and_preserves_model(scheme, safe_merge):
    model, ids = add_lora(quantize_model(build_model(), scheme)), make_tokens(1, 6)
    expected = model(ids).logits
    with pytest.raises(RuntimeError, match="in the float model, and then quantize"):
        model.merge_and_unload(safe_merge=safe_merge)
    assert torch.equal(model(ids).logits, expected)


def test_pissa_initialization_raises():
    with pytest.raises(RuntimeError, match="read-only"):
        add_lora(quantize_model(build_model()), init_lora_weights="pissa")


def test_quantize_model_skips_adapted_head_and_dora_conv1d():
    model = add_lora(build_model("gpt2"), target_modules=["c_attn"], use_dora=True)
    with pytest.warns(UserWarning, match="c_attn.base_layer: its adapter depends on"):
        assert len(get_quantized_names(quantize_model(model))) == 3
    model = quantize_model(add_lora(build_model(), target_modules=["lm_head"]))
    assert not any("lm_head" in name for name in get_quantized_names(model))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_trainer_with_gradient_checkpointing_matches_sgd_and_reloads(scheme, tmp_path):
    transformers = pytest.importorskip("transformers")
    build_model().save_pretrained(tmp_path / "base")
    ids, config = make_tokens(2, 6), triton_ops.QuantizationConfig(scheme)

    def load_base():
        cls = transformers.AutoModelForCausalLM
        return cls.from_pretrained(tmp_path / "base", quantization_config=config)

    model, reference = (add_lora(load_base(), task_type="CAUSAL_LM") for _ in range(2))
    arguments = transformers.TrainingArguments(
        tmp_path, per_device_train_batch_size=2, max_steps=1, optim="sgd", learning_rate=1.0,
        max_grad_norm=0, activation_checkpointing=True, use_cpu=True, report_to=[], save_steps=1,
    )  # fmt: skip
    dataset = [{"input_ids": row, "labels": row} for row in ids]
    transformers.Trainer(model, arguments, train_dataset=dataset).train()
    gradients = compute_gradients(reference, ids)
    assert len(gradients) == 14
    for name, gradient in gradients.items():
        update = reference.get_parameter(name) - model.get_parameter(name)
        assert compute_relative_distance(update, gradient) < 1e-4
    loaded = peft.PeftModel.from_pretrained(load_base(), tmp_path / "checkpoint-1")
    assert torch.equal(loaded(ids).logits, model.eval()(ids).logits)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_backward_pass_keeps_no_dequantized_weight(scheme, backend, device):
    model = add_lora(quantize_model(build_model().to(device), scheme), target_modules=["q_proj"])
    parameters, sizes = {p.data_ptr() for p in model.parameters()}, []

    def record_size(tensor):
        if tensor.dtype == torch.float32 and tensor.data_ptr() not in parameters:
            sizes.append(tensor.numel())
        return tensor

    hooks = torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor)
    with triton_ops.backend(backend), hooks:
        model(make_tokens(1, 2, device=device))
    assert 0 < max(sizes) < 64 * 128  # the size of k_proj, the smallest weight
