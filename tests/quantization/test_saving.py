"""`save_pretrained` writes a config that describes the tensors that it stores."""

import copy
import json
import pickle
import re

import pytest
import torch
from torch import nn

import triton_ops
from triton_ops import fake_quantize_model, load_quantized, quantize_model
from triton_ops.quantization import api, saving

from ..tiny_models import (
    build_llava,
    build_tiny_model,
    compute_relative_distance,
    get_quantized_names,
    make_tokens,
)

pytest.importorskip("compressed_tensors")
transformers = pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")
pytestmark = pytest.mark.filterwarnings("ignore:.* stay in float", "ignore:.* float activations")


@pytest.fixture(autouse=True)
def _run_inference_in_torch():
    with triton_ops.backend("torch"), torch.no_grad():
        yield


def build_model(family="llama", **options):
    return build_tiny_model(family, num_hidden_layers=1, initializer_range=0.08, **options)


def save_model(model, directory):
    """Return the saved config and tensors."""
    model.save_pretrained(directory)
    config = json.loads((directory / "config.json").read_bytes())
    return config, safetensors.load_file(directory / "model.safetensors")


def assert_both_loaders_agree(model, directory, tolerance=0):
    expected = model(ids := make_tokens(1, 6)).logits
    assert compute_relative_distance(load_quantized(directory)(ids).logits, expected) <= tolerance
    actual = type(model).from_pretrained(directory)(ids).logits
    assert compute_relative_distance(actual, expected) < 1e-5


def is_ignored(name, config):
    return any(
        re.match(entry[3:], name) if entry.startswith("re:") else entry == name
        for entry in config["quantization_config"]["ignore"]
    )


@pytest.mark.parametrize("name", ["model", "model.layers", "model.layers.0.mlp"])
def test_save_pretrained_describes_quantized_submodule(name, tmp_path):
    quantize_model((model := build_model()).get_submodule(name), "w8a16")
    model.save_pretrained(tmp_path)
    assert_both_loaders_agree(model, tmp_path)


def test_save_pretrained_unties_quantized_head(tmp_path):
    model = build_model(tie_word_embeddings=True)
    quantize_model(nn.Sequential(model.lm_head), "w8a16")
    model.save_pretrained(tmp_path)
    assert_both_loaders_agree(model, tmp_path)


def test_save_pretrained_works_on_submodule_of_quantized_model(tmp_path):
    model, ids = quantize_model(build_model(), skip=["mlp"]).model, make_tokens(1, 6)
    model.save_pretrained(tmp_path)
    assert torch.equal(load_quantized(tmp_path)(ids)[0], model(ids)[0])


@pytest.mark.parametrize("scheme", ["w8a8", "fp8", "w4a16"])
def test_saved_encoder_reloads_for_caller_that_bypasses_hooks(scheme, tmp_path, recwarn):
    """sentence-transformers calls `forward` directly."""
    model, ids = quantize_model(build_model("bert").bert, scheme, skip=["query"]), make_tokens(1, 6)
    model.save_pretrained(tmp_path)
    assert any("float activations" in str(w.message) for w in recwarn) == (scheme != "w4a16")
    loaded, expected = transformers.AutoModel.from_pretrained(tmp_path), model(ids)[0]
    if scheme == "w8a8":
        assert compute_relative_distance(loaded.forward(ids)[0], expected) < 0.03
    if scheme != "w4a16":
        quantize_model(loaded, scheme, skip=["query"])
    assert compute_relative_distance(loaded.forward(ids)[0], expected) < 1e-5


@pytest.mark.parametrize("scheme", ["w8a8", "w4a16"])
def test_save_pretrained_validates_state_dict_argument(scheme, tmp_path):
    float_state_dict = (model := build_model()).state_dict()
    quantize_model(model, scheme)
    with pytest.raises(RuntimeError, match=r"state_dict, .*q_proj\.weight is torch\.float32"):
        model.save_pretrained(tmp_path, state_dict=float_state_dict)
    assert not any(tmp_path.iterdir())
    model.save_pretrained(tmp_path, state_dict=model.state_dict())
    assert torch.equal(load_quantized(tmp_path)(ids := make_tokens(1, 6)).logits, model(ids).logits)


def test_save_pretrained_describes_layer_replaced_after_loading(tmp_path):
    quantize_model(build_model(), "w8a16").save_pretrained(tmp_path / "first")
    model = load_quantized(tmp_path / "first")
    model.model.layers[0].mlp.down_proj = nn.Linear(256, 128, bias=False)
    model.save_pretrained(tmp_path)
    assert_both_loaders_agree(model, tmp_path)


def test_save_pretrained_rejects_int8_linear(tmp_path):
    mlp = (model := build_model()).model.layers[0].mlp
    mlp.down_proj = triton_ops.nn.Int8Linear.from_linear(mlp.down_proj)
    with pytest.raises(ValueError, match=r"cannot describe model\.layers\.0\.mlp\.down_proj"):
        quantize_model(model).save_pretrained(tmp_path)


def test_save_pretrained_does_not_modify_shared_config(tmp_path):
    model = quantize_model(build_model())
    model.save_pretrained(tmp_path / "quantized")
    for config in (model.config, load_quantized(tmp_path / "quantized").config):
        assert "quantization_config" not in save_model(type(model)(config), tmp_path)[0]


def test_unpickled_layer_wraps_save_pretrained(monkeypatch):
    data, classes = pickle.dumps(quantize_model(nn.Sequential(nn.Linear(8, 8)))), []
    monkeypatch.setattr(saving, "_wrap_save_pretrained", classes.append)
    pickle.loads(data)
    assert classes == [transformers.PreTrainedModel]


def test_interrupted_quantization_saves_and_resumes(tmp_path, monkeypatch):
    model, quantize_layer = build_model(), api.quantize_layer
    expected = quantize_model(copy.deepcopy(model), "w8a16")

    def interrupt_fourth_layer(layer, scheme):
        if len(get_quantized_names(model)) == 3:
            raise KeyboardInterrupt
        quantize_layer(layer, scheme)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(api, "quantize_layer", interrupt_fourth_layer)
        quantize_model(model, "w8a16")
    model.save_pretrained(tmp_path)
    assert_both_loaders_agree(model, tmp_path)
    torch.testing.assert_close(quantize_model(model, "w8a16").state_dict(), expected.state_dict())


MIXTURES = {
    "mixtral": ({"num_local_experts": 2}, "block_sparse_moe"),
    "qwen2_moe": (
        {"num_experts": 4, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 128},
        "mlp",
    ),
}


@pytest.mark.parametrize("family", MIXTURES)
def test_save_pretrained_preserves_and_ignores_routers_and_experts(family, tmp_path):
    options, block_name = MIXTURES[family]
    _, float_tensors = save_model(model := build_model(family, **options), tmp_path / "float")
    config, tensors = save_model(quantize_model(model, "w8a16"), tmp_path)
    for key, tensor in float_tensors.items():
        name = key.removesuffix(".weight")
        if tensor.ndim == 2 and ".layers." in key:
            assert is_ignored(name, config) == (key in tensors) != (f"{key}_packed" in tensors)
    # vLLM looks up this name, whatever the checkpoint calls the projection.
    assert is_ignored(f"model.layers.0.{block_name}.experts.0.gate_proj", config)
    assert_both_loaders_agree(model, tmp_path)


def test_save_pretrained_splits_llama4_experts(tmp_path):
    model = build_model("llama4_text", num_local_experts=2, intermediate_size_mlp=128)
    quantize_model(model, "w8a16").save_pretrained(tmp_path)
    assert_both_loaders_agree(model, tmp_path, tolerance=1e-5)


def test_ignore_lists_stored_name_of_each_float_layer(tmp_path):
    model = quantize_model(build_llava(), "w8a16", skip=["vision_tower", "down_proj"])
    config, tensors = save_model(model, tmp_path)
    names = {key[: -len(".weight")] for key in tensors if re.search(r"(_proj|fc\d)\.weight$", key)}
    assert len(names) == 7 and names <= set(config["quantization_config"]["ignore"])
    assert_both_loaders_agree(model, tmp_path)


@pytest.mark.parametrize("name", ["k_proj", "gate_proj"])
def test_save_pretrained_warns_on_mixed_schemes_that_vllm_concatenates(name, tmp_path):
    with pytest.warns(UserWarning, match=f"vLLM cannot load .*{name}"):
        quantize_model(build_model(), skip=[name]).save_pretrained(tmp_path)


def test_save_pretrained_records_training_scheme_and_layers(tmp_path):
    model = fake_quantize_model(build_model(), "w4a16", group_size=32, skip=["mlp"])
    expected = model(ids := make_tokens(1, 6)).logits
    model.save_pretrained(tmp_path)
    for convert in (fake_quantize_model, quantize_model, lambda m: quantize_model(m, "w4a16")):
        loaded = convert(type(model).from_pretrained(tmp_path))
        assert torch.equal(loaded(ids).logits, expected)
    assert "triton_ops_fake_quantization" not in save_model(loaded, tmp_path / "quantized")[0]
    base_model = quantize_model(transformers.AutoModel.from_pretrained(tmp_path))
    assert len(get_quantized_names(base_model)) == 4
    with pytest.warns(UserWarning, match="was trained for"):
        other = quantize_model(type(model).from_pretrained(tmp_path), "w8a8")
    assert len(get_quantized_names(other)) == 7


@pytest.mark.parametrize("scheme", ["w8a8", "w4a16"])
def test_load_state_dict_accepts_quantized_classifier(scheme):
    """Earlier versions quantized each layer inside a classifier."""
    saved = transformers.RobertaForSequenceClassification(build_model("roberta").config).eval()
    loaded = quantize_model(copy.deepcopy(saved), scheme)
    quantize_model(nn.Sequential(saved), scheme)
    assert "classifier.dense" in {*get_quantized_names(saved)} - {*get_quantized_names(loaded)}
    loaded = pickle.loads(pickle.dumps(loaded))
    loaded.load_state_dict(saved.state_dict())
    assert torch.equal(loaded(ids := make_tokens(1, 6)).logits, saved(ids).logits)
