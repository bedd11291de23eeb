"""Checkpoints round-trip between this package and compressed-tensors."""

import copy
import json

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import triton_ops
from triton_ops import load_quantized, quantize_model
from triton_ops.nn import QuantizedLinear

from ..tiny_models import build_tiny_model, compute_relative_distance, make_tokens

compressed_tensors = pytest.importorskip("compressed_tensors")
transformers = pytest.importorskip("transformers")
SCHEMES = ["w8a8", "fp8", "w8a16", "w4a16", "w4a16_asym"]
PRESETS = ["W8A8", "FP8_DYNAMIC", "FP8", "FP8_BLOCK", "W8A16", "W4A16", "W4A16_ASYM"]
FAMILIES = ["llama", "qwen2", "phi3", "opt", "gemma2", "gpt_neox", "mixtral"]


@pytest.fixture(autouse=True)
def _run_inference_in_torch():
    with triton_ops.backend("torch"), torch.no_grad():
        yield


def load_with_transformers(directory):
    return transformers.AutoModelForCausalLM.from_pretrained(directory)


def save_with_compressed_tensors(model, preset, directory):
    """Quantize `model` with `preset` and save it, using only compressed-tensors."""
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    config = QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    apply_quantization_config(model, config)
    for layer in model.modules():
        if scheme := getattr(layer, "quantization_scheme", None):
            n_rows, n_cols = (*layer.weight_scale.shape, 1)[:2]
            blocks = layer.weight.reshape(n_rows, -1, n_cols, layer.in_features // n_cols)
            low, high = blocks.amin((1, 3)), blocks.amax((1, 3))
            scales, zeros = calculate_qparams(low, high, scheme.weights)
            layer.weight_scale.copy_(scales.view_as(layer.weight_scale))
            layer.weight_zero_point.copy_(zeros.view_as(layer.weight_scale))
            if hasattr(layer, "input_scale"):
                layer.input_scale.fill_(2**-6)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(directory, max_shard_size="200KB")
    compressor.update_config(directory)


def get_tolerance(name):
    """Return the tolerance for a scheme. compressed-tensors scales an int8 input by 127.5 instead
    of 127, so it rounds differently.
    """
    return {"w8a8": 0.03, "w8a16": 1e-5, "w4a16": 1e-5, "w4a16_asym": 1e-5}.get(name.lower(), 0.02)


@pytest.mark.parametrize(
    ("family", "scheme"),
    [*(("llama", s) for s in SCHEMES), *zip(FAMILIES[1:], [*SCHEMES, "w8a16"], strict=True)],
)
def test_saved_checkpoint_loads_with_both_loaders(family, scheme, tmp_path):
    ids = make_tokens(2, 9)
    skip = ["layers.0.mlp"] if family == "llama" else []
    model = quantize_model(build_tiny_model(family), scheme, calibration=[ids], skip=skip)
    model.save_pretrained(tmp_path)
    loaded = load_quantized(tmp_path)
    assert torch.equal(loaded(ids).logits, model(ids).logits)
    actual = load_with_transformers(tmp_path)(ids).logits
    assert compute_relative_distance(actual, model(ids).logits) < get_tolerance(scheme)
    assert loaded.generate(ids, max_new_tokens=2, min_new_tokens=2).shape == (2, 11)


@pytest.mark.parametrize("preset", PRESETS)
def test_compressed_tensors_checkpoint_round_trips(preset, tmp_path):
    save_with_compressed_tensors(build_tiny_model("qwen2", num_key_value_heads=4), preset, tmp_path)
    assert (tmp_path / "model.safetensors.index.json").exists()
    ids, model = make_tokens(2, 9), load_quantized(tmp_path, device_map="cpu")
    assert sum(isinstance(m, QuantizedLinear) for m in model.modules()) == 14
    expected = load_with_transformers(tmp_path)(ids).logits
    assert compute_relative_distance(model(ids).logits, expected) < get_tolerance(preset)
    model.save_pretrained(tmp_path / "again")
    assert torch.equal(load_with_transformers(tmp_path / "again")(ids).logits, expected)


def test_mixed_scheme_bfloat16_checkpoint_loads_with_and_without_head(tmp_path):
    ids, model = make_tokens(1, 9), build_tiny_model("llama", torch.bfloat16)
    quantize_model(quantize_model(model, "w4a16", skip=["self_attn"]), "w8a16", skip=["o_proj"])
    model.save_pretrained(tmp_path)
    assert torch.equal(load_quantized(tmp_path)(ids).logits, model(ids).logits)
    base = transformers.AutoModel.from_pretrained(tmp_path)
    actual, expected = base(ids).last_hidden_state, model.model(ids).last_hidden_state
    assert compute_relative_distance(actual, expected) < 0.02


@pytest.mark.parametrize("scheme", ["w8a8", "w4a16"])
def test_conv1d_checkpoint_loads_only_with_load_quantized(scheme, tmp_path):
    ids, model = make_tokens(1, 9), quantize_model(build_tiny_model("gpt2"), scheme)
    model.save_pretrained(tmp_path)
    assert torch.equal(load_quantized(tmp_path)(ids).logits, model(ids).logits)
    with pytest.raises(ValueError, match="load_quantized"):
        load_with_transformers(tmp_path)


def test_load_quantized_supports_disk_offload_and_deepcopy(tmp_path):
    ids, model = make_tokens(1, 9), quantize_model(build_tiny_model("llama"), "w4a16")
    model.save_pretrained(tmp_path)
    device_map = {f"model.{n}": "cpu" for n in ("embed_tokens", "layers.0", "norm", "rotary_emb")}
    device_map |= {"model.layers.1": "disk", "lm_head": "cpu"}
    loaded = load_quantized(tmp_path, device_map=device_map, offload_folder=tmp_path / "offloaded")
    assert torch.equal(loaded(ids).logits, model(ids).logits)
    assert torch.equal(copy.deepcopy(load_quantized(tmp_path))(ids).logits, model(ids).logits)


@pytest.mark.parametrize("scheme", ["w8a8", "fp8"])
def test_load_quantized_allocates_no_float_weight(scheme, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # a mode sees only its own thread
    quantize_model(build_tiny_model("llama"), scheme).save_pretrained(tmp_path)
    dtypes = set()

    class DtypeRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            out = function(*args, **kwargs or {})
            if torch.is_tensor(out) and not out.is_meta and out.shape == (256, 128):
                dtypes.add(out.dtype)
            return out

    with DtypeRecorder():
        load_quantized(tmp_path)
    assert dtypes and all(dtype.itemsize == 1 for dtype in dtypes)


UNSUPPORTED_EDITS = {
    "quant_method='gptq'": lambda c, group: c.update(quant_method="gptq"),
    "kv_cache_scheme": lambda c, group: c.update(kv_cache_scheme=group["weights"]),
    "transform_config": lambda c, group: c.update(transform_config={"config_groups": {"u": {}}}),
    "sparsity_config": lambda c, group: c.update(sparsity_config={"format": "sparse-24-bitmask"}),
    "no config_groups": lambda c, group: c.pop("config_groups"),
    "reordered groups": lambda c, group: group["weights"].update(actorder="group"),
    "3-bit int weights": lambda c, group: group["weights"].update(num_bits=3),
    "the format 'marlin-24'": lambda c, group: group.update(format="marlin-24"),
    "output_activations": lambda c, group: group.update(output_activations={"num_bits": 8}),
    "8-bit int input_activations": lambda c, group: group.update(input_activations={"num_bits": 8}),
    "lacks model.layers.0.self_attn.q_proj.weight_zero": lambda c, group: group["weights"].update(
        symmetric=False
    ),
    "q_proj.weight_scale of shape": lambda c, group: group["weights"].update(group_size=64),
    "is not quantized": lambda c, group: c.clear(),
}


@pytest.mark.parametrize("message", UNSUPPORTED_EDITS)
def test_load_quantized_names_unsupported_setting(message, tmp_path):
    quantize_model(build_tiny_model("llama"), "w4a16").save_pretrained(tmp_path)
    config = json.loads((path := tmp_path / "config.json").read_bytes())
    stored = config["quantization_config"]
    UNSUPPORTED_EDITS[message](stored, stored["config_groups"]["group_0"])
    path.write_text(json.dumps(config))
    with pytest.raises(ValueError, match=message):
        load_quantized(tmp_path)


def test_load_quantized_rejects_quantized_experts(tmp_path):
    from safetensors.torch import load_file, save_file

    (model := build_tiny_model("mixtral")).save_pretrained(tmp_path / "float")
    quantize_model(model).save_pretrained(tmp_path)
    state = load_file(tmp_path / "model.safetensors")
    state = {key: tensor for key, tensor in state.items() if "experts" not in key}
    for key, weight in load_file(tmp_path / "float/model.safetensors").items():
        if "experts" in key:
            state[key], state[f"{key}_scale"] = triton_ops.quantize(weight, triton_ops.Quant())
    save_file(state, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="experts"):
        load_quantized(tmp_path)
