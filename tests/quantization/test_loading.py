"""`load_quantized` infers the layers from the stored tensors and checks them against the config."""

import json

import pytest
import torch

import triton_ops
from triton_ops import Quant, load_quantized, quantize_model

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
pytestmark = pytest.mark.filterwarnings("ignore:.* float activations")
LAYER = "model.layers.0.mlp.up_proj"


@pytest.fixture(autouse=True)
def _run_inference_in_torch():
    with triton_ops.backend("torch"), torch.no_grad():
        yield


def save_edited(model, directory, edit):
    """Save `model`, after calling `edit(config, quantization_config, tensors)`."""
    model.save_pretrained(directory)
    config = json.loads((directory / "config.json").read_bytes())
    path = directory / "model.safetensors"
    tensors = {key: tensor.clone() for key, tensor in safetensors.load_file(path).items()}
    edit(config, config["quantization_config"], tensors)
    (directory / "config.json").write_text(json.dumps(config))
    safetensors.save_file(tensors, path, {"format": "pt"})


def build_model(scheme, **options):
    return quantize_model(build_tiny_model("llama", num_hidden_layers=1, **options), scheme)


def set_tensor(suffix, compute):
    """Return an edit that sets a tensor of `LAYER` to `compute(its scales)`."""
    return lambda config, stored, tensors: tensors.update(
        {f"{LAYER}.{suffix}": compute(tensors[f"{LAYER}.weight_scale"])}
    )


def set_inputs(**fields):
    return lambda _, stored, __: stored["config_groups"]["group_0"]["input_activations"].update(
        fields
    )


def set_config(**fields):
    return lambda config, stored, tensors: stored.update(fields)


def set_format(config, stored, tensors):
    stored["format"] = "int-quantized"
    del stored["config_groups"]["group_0"]["format"]


def move_to_compression_config(config, stored, tensors):
    config["compression_config"] = {"quantization_config": config.pop("quantization_config")}


def rename_class(**fields):
    return lambda config, stored, tensors: config.update(architectures=["Unknown"], **fields)


VARIANTS = {
    "renamed_causal_model": ("w8a8", rename_class()),
    "frozen": ("fp8", set_config(quantization_status="frozen")),
    "mislabeled_format": ("fp8", set_format),
    "preset_name": ("w8a8", set_config(config_groups={"W8A8": ["Linear"]})),
    "float_layer_not_ignored": ("w8a8", set_config(ignore=None)),
    "quantized_layer_ignored": ("w8a8", set_config(ignore=["re:.*up_proj"])),
    "compression_config": ("w8a8", move_to_compression_config),
    "dynamic_tensor_inputs": ("fp8", set_inputs(strategy="tensor")),
    "zero_points_of_zero": ("w8a8", set_tensor("weight_zero_point", lambda s: (s * 0).char())),
    "vector_of_scales": ("w8a8", set_tensor("weight_scale", torch.flatten)),
    "groups_in_order": ("w4a16", set_tensor("weight_g_idx", lambda s: torch.zeros(128).int())),
    "no_weight_shape": ("w4a16", lambda _, __, tensors: tensors.pop(f"{LAYER}.weight_shape")),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_load_quantized_accepts_config_variant(variant, tmp_path):
    (scheme, edit), ids = VARIANTS[variant], make_tokens(1, 6)
    save_edited(model := build_model(scheme), tmp_path, edit)
    loaded = load_quantized(tmp_path)
    assert torch.equal(loaded(ids).logits, model(ids).logits)
    for key, tensor in loaded.state_dict().items():
        assert torch.equal(tensor.flatten(), model.state_dict()[key].flatten())


def cast_weight(dtype):
    return lambda _, __, tensors: tensors.update(
        {(key := f"{LAYER}.weight"): tensors[key].to(dtype)}
    )


def quantize_embedding(config, stored, tensors):
    key = "model.embed_tokens.weight"
    tensors[key], tensors[f"{key}_scale"] = triton_ops.quantize(tensors[key], Quant())


CONTRADICTIONS = {
    "weight in torch.float32": cast_weight(torch.float32),
    "weight in torch.float8_e4m3fn": cast_weight(torch.float8_e4m3fn),
    "weight in torch.uint8": cast_weight(torch.uint8),
    "lacks .*weight_scale": lambda _, __, tensors: tensors.pop(f"{LAYER}.weight_scale"),
    "weight_zero_point, which": set_tensor("weight_zero_point", lambda s: (s * 0 + 1).char()),
    "weight_g_idx, which": set_tensor("weight_g_idx", lambda s: torch.arange(128) % 2),
    "embed_tokens, a Embedding": quantize_embedding,
    "match no layer: other.weight_scale": lambda _, __, tensors: tensors.update(
        {"other.weight_scale": torch.ones(1)}
    ),
}


@pytest.mark.parametrize("message", CONTRADICTIONS)
def test_load_quantized_rejects_tensor_that_contradicts_config(message, tmp_path):
    save_edited(build_model("w8a8"), tmp_path, CONTRADICTIONS[message])
    with pytest.raises(ValueError, match=message):
        load_quantized(tmp_path)


@pytest.mark.parametrize("scheme", ["fp8", "w4a16"])
def test_load_quantized_preserves_scale_and_bias_dtypes(scheme, tmp_path):
    model = build_model(scheme, mlp_bias=True).to(torch.bfloat16)
    model.save_pretrained(tmp_path)
    actual = load_quantized(tmp_path).state_dict()
    torch.testing.assert_close(actual, model.state_dict(), rtol=0, atol=0)


def test_load_quantized_matches_stored_names_in_text_config(tmp_path):
    def edit(config, stored, tensors):
        stored["ignore"] = []
        for group in stored["config_groups"].values():
            group["targets"] = [t for t in group["targets"] if not t.startswith(("re:", "model."))]
        config["text_config"]["quantization_config"] = config.pop("quantization_config")

    model, ids = build_llava(), make_tokens(1, 6)
    quantize_model(model.model.language_model.layers[0].mlp, "w4a16")
    save_edited(quantize_model(model, skip=["vision_tower"]), tmp_path, edit)
    assert torch.equal(load_quantized(tmp_path)(ids).logits, model(ids).logits)


def test_load_quantized_unties_quantized_head(tmp_path):
    def edit(config, stored, tensors):
        weight = triton_ops.quantize(tensors["model.embed_tokens.weight"], Quant())
        tensors["lm_head.weight"], tensors["lm_head.weight_scale"] = weight

    save_edited(model := build_model("w8a8", tie_word_embeddings=True), tmp_path, edit)
    loaded, ids = load_quantized(tmp_path), make_tokens(1, 6)
    loaded.tie_weights()
    assert "lm_head" in get_quantized_names(loaded)
    assert compute_relative_distance(loaded(ids).logits, model(ids).logits) < 0.03


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_load_quantized_supports_parent_that_reads_weight(dtype, tmp_path):
    """T5 casts the input of `wo` to the dtype of its weight, and keeps `wo` out of float16."""

    def edit(config, stored, tensors):
        for key in [key for key in tensors if key.endswith(".wo.weight")]:
            weight = triton_ops.quantize(tensors[key], Quant(torch.float8_e4m3fn))
            tensors[key], tensors[f"{key}_scale"] = weight

    config = transformers.T5Config(vocab_size=96, d_model=64, d_ff=64, num_layers=1, num_heads=1)
    with pytest.warns(UserWarning, match="reads its weight"):
        model = quantize_model(transformers.T5EncoderModel(config).eval(), "fp8")
    save_edited(model, tmp_path, edit)
    loaded, ids = load_quantized(tmp_path, dtype=dtype), make_tokens(1, 6)
    layer = loaded.encoder.block[0].layer[1].DenseReluDense.wo
    assert layer.quantized_weight.dtype == torch.float8_e4m3fn
    assert layer.weight.dtype == torch.float32
    assert compute_relative_distance(loaded(ids)[0], model(ids)[0]) < 0.1


@pytest.mark.parametrize("scheme", ["w8a8", "fp8"])
def test_load_quantized_supports_offloaded_buffers(scheme, tmp_path):
    (model := build_model(scheme)).save_pretrained(tmp_path)
    device_map = {f"model.{name}": "cpu" for name in ("embed_tokens", "norm", "rotary_emb")}
    device_map |= {"model.layers.0": "disk", "lm_head": "cpu"}
    loaded = load_quantized(
        tmp_path, device_map=device_map, offload_folder=tmp_path / "disk", offload_buffers=True
    )
    assert torch.equal(loaded(ids := make_tokens(1, 6)).logits, model(ids).logits)


class RewardModel(transformers.LlamaForSequenceClassification):
    pass


def test_load_quantized_resolves_custom_class(tmp_path):
    model, ids = quantize_model(RewardModel(build_model("w8a8").config).eval()), make_tokens(1, 6)
    model.save_pretrained(tmp_path)
    assert torch.equal(load_quantized(tmp_path)(ids).logits, model(ids).logits)
    auto_map = {"AutoModelForSequenceClassification": "modeling.Unknown"}
    save_edited(model, tmp_path, rename_class(auto_map=auto_map))
    loaded = load_quantized(tmp_path, trust_remote_code=False)
    assert torch.equal(loaded(ids).logits, model(ids).logits)
    save_edited(model, tmp_path, rename_class())
    with pytest.raises(ValueError, match=r"LlamaForCausalLM differs .* lm_head\.weight, score"):
        load_quantized(tmp_path)


def test_load_quantized_accepts_config_path(tmp_path):
    (model := build_model("w8a8")).save_pretrained(tmp_path)
    path = (tmp_path / "config.json").rename(tmp_path / "other.json")
    loaded = load_quantized(tmp_path, config=path)
    assert torch.equal(loaded(ids := make_tokens(1, 6)).logits, model(ids).logits)
