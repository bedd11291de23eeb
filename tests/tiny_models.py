"""Tiny, random transformers models."""

import pytest
import torch

SIZES = {
    "vocab_size": 96, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "pad_token_id": 0,
    "bos_token_id": 1, "eos_token_id": 2, "max_position_embeddings": 64,
}  # fmt: skip
FAMILY_SIZES = {"opt": {"ffn_dim": 256, "word_embed_proj_dim": 128}}


def build_tiny_model(family, dtype=torch.float32, **options):
    transformers = pytest.importorskip("transformers")
    model_options = {
        name: options.pop(name) for name in options.keys() & {"experts_implementation"}
    }
    options = SIZES | FAMILY_SIZES.get(family, {}) | options
    config = transformers.AutoConfig.for_model(family, **options)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, **model_options)
    for parameter in model.parameters():
        if parameter.ndim == 1:  # which would otherwise be all ones or all zeros
            parameter.data += torch.randn_like(parameter) / 8
    return model.eval()


def make_tokens(*shape, device="cpu"):
    return torch.randint(3, SIZES["vocab_size"], shape, device=device)


def compute_relative_distance(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def build_llava():
    """Return a model whose checkpoint keys differ from its module names."""
    transformers = pytest.importorskip("transformers")
    vision = {"model_type": "clip_vision_model", "image_size": 16, "patch_size": 8}
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        text_config={"model_type": "llama", **SIZES, "num_hidden_layers": 1},
        vision_config=vision | sizes | {"num_hidden_layers": 1},
    )
    return transformers.LlavaForConditionalGeneration(config).eval()


def get_quantized_names(model):
    from triton_ops.nn import QuantizedLinear

    return [name for name, m in model.named_modules() if isinstance(m, QuantizedLinear)]
