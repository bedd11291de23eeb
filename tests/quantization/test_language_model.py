"""End-to-end tests on a tiny language model; docs/examples/check_model.py uses a real one."""

import runpy
from pathlib import Path

import pytest
import torch

EXAMPLES = Path(__file__).parents[2] / "docs/examples"
pytestmark = pytest.mark.in_every_sample


@pytest.fixture
def check_script(monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.syspath_prepend(EXAMPLES)
    return runpy.run_path(EXAMPLES / "check_model.py")


@pytest.fixture
def model(device):
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=64,
        hidden_size=72,
        intermediate_size=192,
        eos_token_id=None,
        num_hidden_layers=2,
        num_attention_heads=3,
        initializer_range=0.1,
    )
    return transformers.LlamaForCausalLM(config).to(device).eval()


def test_patched_bfloat16_model_matches_generation_and_gradients(
    check_script, model, launches, device
):
    tokens = torch.randint(3, 64, (1, 12), device=device)
    actual, expected = check_script["generate_continuations"](model, tokens, 6)
    assert actual.shape == (1, 18) and torch.equal(actual, expected)
    errors = check_script["training_errors"](model, tokens)
    # Each is measured against float32, so that bfloat16's own error sets the bound.
    assert errors["patched"].gradients <= 1.1 * errors["unpatched"].gradients < 0.05
    assert errors["patched"].loss == pytest.approx(errors["unpatched"].loss, rel=2**-8)
    assert errors["patched float32"].gradients < 1e-5
    assert launches.count("bias_act_backward") == 4 and launches.count("norm_backward") == 10


def test_int8_perplexity_matches_torch_backend(check_script, model, launches, device):
    calibration, evaluation_tokens = torch.randint(3, 64, (2, 48), device=device)
    perplexities = check_script["int8_perplexities"](model, calibration, evaluation_tokens)
    assert perplexities["kernels"] == pytest.approx(perplexities["PyTorch"], rel=0.01)
    assert launches.count("quantized_matmul") == 12


def test_gpt2_mlp_example_matches_float_mlp(monkeypatch, launches, device):
    transformers = pytest.importorskip("transformers")
    monkeypatch.syspath_prepend(EXAMPLES)
    example = runpy.run_path(EXAMPLES / "gpt2_mlp.py")
    config = transformers.GPT2Config(vocab_size=8, n_embd=32, n_layer=1, n_head=2)
    mlp = transformers.GPT2Model(config).h[0].mlp.to(device).eval().requires_grad_(False)
    x = torch.randn(24, 32, device=device)
    hidden, expected = mlp.act(mlp.c_fc(x)), mlp(x)
    torch.testing.assert_close(example["fused"](mlp, x), expected)
    quantized = example["int8"](mlp, x, (hidden.min().item(), hidden.max().item()))
    assert (quantized - expected).norm() < 0.03 * expected.norm()
