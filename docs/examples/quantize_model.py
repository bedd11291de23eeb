"""Quantize language models, save and reload them, and compare them with the float models.

It needs the `models` extra, and downloads the models. Without a GPU it runs the PyTorch backend.
The method "llm-compressor" needs that package.
"""

import argparse
import math
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoTokenizer

import triton_ops

MODELS = ("distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")
SCHEMES = ("w8a8", "fp8", "w8a16", "w4a16", "w4a16_asym")
METHODS = ("plain", "calibrated", "trained", "llm-compressor")
WINDOW_LENGTH, TRAINING_WINDOW_LENGTH = 512, 256
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def load_model(name: str) -> Any:
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(DEVICE)


@torch.no_grad()
def compare_models(model: Any, original: Any, windows: Tensor) -> str:
    """Describe the perplexity of `model` on `windows`, and its KL divergence from `original`."""
    totals = torch.zeros(3, device=DEVICE)
    for window in windows:
        actual, expected = (
            m(window[None]).logits[0, :-1].log_softmax(-1) for m in (model, original)
        )
        divergence = functional.kl_div(actual, expected, reduction="batchmean", log_target=True)
        losses = [
            functional.nll_loss(predictions, window[1:]) for predictions in (actual, expected)
        ]
        totals += torch.stack([*losses, divergence])
    loss, float_loss, mean_divergence = (totals / len(windows)).tolist()
    change = math.expm1(loss - float_loss)
    return f"perplexity {math.exp(float_loss):.2f} {change:+.1%}, KL {mean_divergence:.4f}"


def distill_model(model: Any, teacher: Any, tokens: Tensor) -> None:
    """Train on `teacher`'s predictions, as training on the text would itself lower perplexity."""
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-5)
    for window in tokens.view(-1, 1, TRAINING_WINDOW_LENGTH):
        with torch.no_grad():
            targets = teacher(window).logits[0].softmax(-1)
        functional.cross_entropy(model(window).logits[0], targets).backward()
        optimizer.step()
        optimizer.zero_grad()


def run_llm_compressor(model: Any, scheme: str, group_size: int | None, windows: Tensor) -> None:
    """Apply llm-compressor's GPTQ with its default options."""
    from compressed_tensors.quantization import preset_name_to_scheme
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import GPTQModifier

    group = preset_name_to_scheme(scheme, ["Linear"])
    group.weights.group_size = group_size
    recipe = GPTQModifier(config_groups={"group_0": group}, ignore=["lm_head"])
    rows: Any = [{"input_ids": row, "attention_mask": torch.ones_like(row)} for row in windows]
    dataset = torch.utils.data.DataLoader(rows)
    oneshot(model=model, dataset=dataset, recipe=recipe, num_calibration_samples=len(windows))


def quantize_with_method(
    model: Any, original: Any, scheme: str, method: str, windows: Tensor
) -> None:
    # 128 does not divide SmolLM2's width of 576.
    group_size = math.gcd(128, model.config.hidden_size) if scheme.startswith("w4") else None
    if method == "llm-compressor":
        run_llm_compressor(model, scheme, group_size, windows)
        return
    if method == "trained":
        triton_ops.fake_quantize_model(model, scheme, group_size=group_size)
        distill_model(model, original, windows)
    calibration = windows.split(1) if method == "calibrated" else None
    triton_ops.quantize_model(model, scheme, calibration=calibration, group_size=group_size)


def compare_methods(name: str, texts: list[str], args: argparse.Namespace) -> None:
    tokenizer, original = AutoTokenizer.from_pretrained(name), load_model(name)
    windows: list[Tensor] = []
    for text in texts:
        tokens = torch.tensor(tokenizer(text, verbose=False).input_ids, device=DEVICE)
        required = (args.eval_windows + (0 if windows else args.windows)) * WINDOW_LENGTH
        if len(tokens) < required:
            raise SystemExit(f"a text has {len(tokens)} tokens, and these options need {required}")
        windows.append(tokens.unfold(0, WINDOW_LENGTH, WINDOW_LENGTH))
    print(f"{name}, backend {triton_ops.backend_for(windows[0])}")
    for scheme in args.schemes:
        for method in args.methods:
            model, start = load_model(name), time.perf_counter()
            quantize_with_method(model, original, scheme, method, windows[0][: args.windows])
            seconds = time.perf_counter() - start
            with tempfile.TemporaryDirectory() as directory:
                model.save_pretrained(directory)
                model = triton_ops.load_quantized(directory, device_map=DEVICE)
                results = [
                    compare_models(model, original, w[-args.eval_windows :]) for w in windows
                ]
            print(f"  {scheme}, {method} ({seconds:.0f} s): {'; '.join(results)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--schemes", nargs="+", choices=SCHEMES, default=SCHEMES)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS[:2])
    parser.add_argument("--text", type=Path, help="a UTF-8 file; by default, Python's own manual")
    parser.add_argument("--other-text", type=Path, help="a second UTF-8 file, only to be scored")
    parser.add_argument("--windows", type=int, default=16, help="to calibrate or train on")
    parser.add_argument("--eval-windows", type=int, default=8, help="to score, from the text's end")
    args = parser.parse_args()
    if min(args.windows, args.eval_windows) < 1:
        parser.error("--windows and --eval-windows must be at least 1")
    texts = [] if args.text else ["".join(topics[name] for name in sorted(topics))]
    for path in filter(None, (args.text, args.other_text)):
        try:
            texts.append(path.read_text("utf-8-sig"))
        except (OSError, UnicodeError) as error:
            parser.error(f"cannot read {path} as UTF-8 text: {error}")
    for name in args.models:
        compare_methods(name, texts, args)


if __name__ == "__main__":
    main()
