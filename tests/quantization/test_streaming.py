"""`from_pretrained` with a `QuantizationConfig` gives the model that `quantize_model` gives."""

import pickle
import subprocess
import sys

import pytest
import torch

import triton_ops
from triton_ops import QuantizationConfig, fake_quantize_model, quantize_model

from ..tiny_models import SIZES, build_llava, build_tiny_model, get_quantized_names, make_tokens

transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")
pytestmark = pytest.mark.filterwarnings("ignore:.*stay in float")


@pytest.fixture(autouse=True)
def _run_inference_in_torch():
    with triton_ops.backend("torch"), torch.no_grad():
        yield


def check_equivalence(cls, directory, options, **arguments):
    torch.manual_seed(0)
    expected = quantize_model(cls.from_pretrained(directory, **arguments), **options)
    torch.manual_seed(0)
    config = pickle.loads(pickle.dumps(QuantizationConfig(**options)))
    actual = cls.from_pretrained(directory, quantization_config=config, **arguments)
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert repr(actual) == repr(expected) and vars(actual).keys() == vars(expected).keys()
    assert actual.config.to_dict() == expected.config.to_dict()
    assert triton_ops.patched(actual) == triton_ops.patched(expected)
    return actual, expected


@pytest.mark.parametrize(
    ("family", "options", "dtype"),
    [
        ("llama", {}, torch.bfloat16),
        ("qwen2", {"scheme": "fp8", "skip": "layers.0"}, torch.float32),
        ("gpt2", {"scheme": "w4a16_asym", "group_size": 32}, torch.float16),
        ("gpt_neox", {"scheme": "w8a16"}, torch.float32),
        ("mixtral", {"scheme": "w4a16", "skip": ["k_proj"]}, torch.bfloat16),
    ],
)
def test_sharded_tied_checkpoint_equals_quantize_model(family, options, dtype, tmp_path):
    model, ids = build_tiny_model(family, tie_word_embeddings=True), make_tokens(1, 5)
    model.save_pretrained(tmp_path, max_shard_size="200KB")
    actual, expected = check_equivalence(
        transformers.AutoModelForCausalLM, tmp_path, options, dtype=dtype
    )
    assert actual.get_output_embeddings().weight is actual.get_input_embeddings().weight
    assert torch.equal(actual(ids).logits, expected(ids).logits)
    actual.save_pretrained(tmp_path / "quantized")
    loaded = triton_ops.load_quantized(tmp_path / "quantized")
    assert torch.equal(loaded(ids).logits, expected(ids).logits)


def test_renamed_keys_and_device_map(tmp_path):
    (model := build_llava()).save_pretrained(tmp_path)
    check_equivalence(type(model), tmp_path, {"scheme": "w8a16"}, device_map="cpu")


def test_layers_that_stay_in_float32_and_missing_layers(tmp_path):
    config = transformers.T5Config(vocab_size=96, d_model=32, d_ff=64, num_layers=1, num_heads=2)
    transformers.T5EncoderModel(config).save_pretrained(tmp_path)
    cls = transformers.T5ForConditionalGeneration
    check_equivalence(cls, tmp_path, {"scheme": "w8a16"}, dtype=torch.float16)


def test_default_scheme_is_the_trained_one(tmp_path):
    model = fake_quantize_model(build_tiny_model("llama"), "w4a16_asym", skip=["mlp"])
    model.save_pretrained(tmp_path)
    actual, _ = check_equivalence(transformers.LlamaForCausalLM, tmp_path, {})
    assert torch.equal(actual(ids := make_tokens(1, 5)).logits, model(ids).logits)


def test_float_weights_are_never_held_together(tmp_path, monkeypatch):
    from triton_ops.quantization import streaming

    build_tiny_model("llama").save_pretrained(tmp_path)
    sizes, select_layers = {}, streaming.select_layers

    def record_sizes(model, *args):
        sizes.update({n: p.untyped_storage().nbytes() for n, p in model.named_parameters()})
        return select_layers(model, *args)

    monkeypatch.setattr(streaming, "select_layers", record_sizes)
    config = QuantizationConfig("w4a16")
    model = transformers.AutoModel.from_pretrained(tmp_path, quantization_config=config)
    assert [sizes[f"{name}.weight"] for name in get_quantized_names(model)] == [4] * 14


@pytest.mark.parametrize(
    ("options", "arguments", "error", "message"),
    [
        ({}, {"device_map": {"model": "cpu", "lm_head": "disk"}}, ValueError, "'lm_head': 'disk'"),
        ({}, {"device_map": "auto", "max_memory": {"cpu": 200_000}}, ValueError, "offloads"),
        ({"skip": ["typo"]}, {}, ValueError, "'typo', which matches none"),
        ({"scheme": "w4a16", "group_size": 96}, {}, ValueError, "groups of 96"),
        ({"scheme": "w3a16"}, {}, ValueError, "w3a16"),
        ({}, {"intermediate_size": 2 * SIZES["intermediate_size"]}, RuntimeError, "mismatched"),
    ],
)
def test_bad_arguments_are_rejected(options, arguments, error, message, tmp_path):
    build_tiny_model("llama").save_pretrained(tmp_path)
    with pytest.raises(error, match=message):
        config = QuantizationConfig(**options)
        transformers.LlamaForCausalLM.from_pretrained(
            tmp_path, quantization_config=config, **arguments
        )


def test_creating_the_config_does_not_import_transformers():
    code = (
        "import sys, triton_ops; triton_ops.QuantizationConfig()"
        "; exit('transformers' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
