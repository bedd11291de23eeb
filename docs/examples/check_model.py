"""Run a pretrained language model through the compiled kernels, and compare it with PyTorch.

It needs transformers, and downloads the model. Without a GPU, run it from a checkout with
`--emulate sm_90`, which executes the compiled code on the CPU and takes about 20 minutes.
"""

import argparse
import copy
import importlib
import math
import sys
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import triton_ops

WINDOW_LENGTH = 512
PROMPT = "The capital of France is"
QUESTIONS = (
    "Why is the sky blue?",
    "What is the capital of France?",
    "Write a haiku about winter.",
    "Name three primary colours.",
)


class TrainingResult(NamedTuple):
    loss: float
    gradients: float  # the relative L2 error against the float32 gradients


@torch.no_grad()
def compute_perplexity(model: Any, tokens: Tensor) -> float:
    windows = [window[None] for window in tokens.split(WINDOW_LENGTH) if len(window) > 1]
    losses = [model(w, labels=w).loss.item() * (w.numel() - 1) for w in windows]
    return math.exp(sum(losses) / sum(w.numel() - 1 for w in windows))


def make_bfloat16_models(model: Any) -> dict[str, Any]:
    unpatched = copy.deepcopy(model).bfloat16()
    return {"patched": triton_ops.patch(copy.deepcopy(unpatched)), "unpatched": unpatched}


def generate_continuations(model: Any, prompt: Tensor, n_tokens: int) -> list[Tensor]:
    """Return the greedy continuations of `prompt` by the patched and unpatched bfloat16 models."""
    options = {"do_sample": False, "max_new_tokens": n_tokens}
    return [m.generate(prompt, **options) for m in make_bfloat16_models(model).values()]


@torch.no_grad()
def describe_agreement(model: Any, prompt: Tensor) -> str:
    """Describe where the patched and unpatched continuations of `prompt` first differ.

    bfloat16 has a spacing of 0.125 or 0.25 at these logits, so a smaller gap can change the argmax.
    """
    actual, expected = (tokens[0] for tokens in generate_continuations(model, prompt, 32))
    for index in range(prompt.numel(), min(len(actual), len(expected))):
        if actual[index] != expected[index]:
            logits = model(actual[None, :index]).logits[0, -1]
            gap = logits[actual[index]] - logits[expected[index]]
            return (
                f"identical for {index - prompt.numel()} tokens; in float32, the logits of the two "
                f"next tokens are {gap.abs():.3f} apart"
            )
    return f"identical for all {len(actual) - prompt.numel()} tokens"


def training_errors(model: Any, tokens: Tensor) -> dict[str, TrainingResult]:
    results = {}
    float32_models = {"float32": model, "patched float32": triton_ops.patch(copy.deepcopy(model))}
    for label, candidate in (float32_models | make_bfloat16_models(model)).items():
        loss = candidate(tokens, labels=tokens).loss
        gradients = torch.autograd.grad(loss, list(candidate.parameters()))
        results[label] = loss.item(), torch.cat([g.flatten().float() for g in gradients])
    _, expected = results["float32"]
    return {
        label: TrainingResult(loss, ((gradients - expected).norm() / expected.norm()).item())
        for label, (loss, gradients) in results.items()
    }


@torch.no_grad()
def int8_perplexities(model: Any, calibration: Tensor, eval_tokens: Tensor) -> dict[str, float]:
    with triton_ops.backend("torch"):
        perplexities = {"float32": compute_perplexity(model, eval_tokens)}
        model = triton_ops.quantize_model(copy.deepcopy(model), calibration=[calibration[None]])
        perplexities["PyTorch"] = compute_perplexity(model, eval_tokens)
    return perplexities | {"kernels": compute_perplexity(model, eval_tokens)}


@torch.no_grad()
def count_matching_tokens(model: Any, prompt: Tensor, scheme: str, n_tokens: int) -> int:
    """Return how many of a quantized model's first `n_tokens` greedy tokens match PyTorch's."""
    group_size = 64 if scheme == "w4a16" else None
    model = triton_ops.quantize_model(copy.deepcopy(model), scheme, group_size=group_size)
    options = {"do_sample": False, "min_new_tokens": n_tokens, "max_new_tokens": n_tokens}
    actual = model.generate(prompt, **options)
    with triton_ops.backend("torch"):
        expected = model.generate(prompt, **options)
    return int((actual == expected)[0, prompt.numel() :].cumprod(0).sum())


def install_emulator(arch: str) -> None:
    sys.path.insert(0, str(Path(__file__).parents[2]))
    importlib.import_module("tests.emulator.launcher").install_emulator(arch)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--emulate", metavar="ARCH", help="the target, such as sm_90")
    args = parser.parse_args()
    if args.emulate:
        install_emulator(args.emulate)
    elif not torch.cuda.is_available():
        parser.error("no GPU is available; pass --emulate sm_90")
    device = "cpu" if args.emulate else "cuda"
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device)

    def encode_text(text: str) -> Tensor:
        tokens = tokenizer(text, truncation=True, max_length=3 * WINDOW_LENGTH).input_ids
        return torch.tensor(tokens, device=device)

    text = encode_text("".join(sorted(topics.values())))
    with triton_ops.backend("triton"):
        for question in QUESTIONS:
            chat = [{"role": "user", "content": question}]
            prompt = question
            if tokenizer.chat_template:
                prompt = tokenizer.apply_chat_template(
                    chat, add_generation_prompt=True, tokenize=False
                )
            print(question, describe_agreement(model, encode_text(prompt)[None]), flush=True)
        prompt_ids, n_tokens = encode_text(PROMPT)[None], 4 if args.emulate else 32
        for scheme in ("w8a8", "fp8", "w8a16", "w4a16"):
            n_matching = count_matching_tokens(model, prompt_ids, scheme, n_tokens)
            print(f"{scheme:>9}: {n_matching} of {n_tokens} tokens match PyTorch's", flush=True)
        for label, result in training_errors(model, text[None, :64]).items():
            print(f"{label:>9}: loss {result.loss:.4f}, gradient error {result.gradients:.2g}")
        # The emulator would take hours for these matmuls, so `max_rows=0` selects PyTorch's.
        with triton_ops.override("linear_tiled", **({"max_rows": 0} if args.emulate else {})):
            perplexities = int8_perplexities(model, text[:WINDOW_LENGTH], text[WINDOW_LENGTH:])
        for label, value in perplexities.items():
            print(f"{label:>9}: perplexity {value:.3f}")


if __name__ == "__main__":
    main()
