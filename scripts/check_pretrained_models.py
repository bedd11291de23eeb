"""Patches, quantizes and saves pretrained models, and reloads each one in a new process.

It needs the `models` extra and downloads about 1.9 GB, so CI does not run it. It exits with status
1 if patching changes a model's outputs, or if a reloaded model's differ from the saved one's.
"""

import argparse
import multiprocessing
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

import triton_ops

# The auto class of each model, and the group size that divides its widths.
MODELS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("AutoModelForCausalLM", 64),
    "openai-community/gpt2": ("AutoModelForCausalLM", 128),
    "google-t5/t5-small": ("AutoModelForSeq2SeqLM", 128),
    "google-bert/bert-base-uncased": ("AutoModelForMaskedLM", 128),
    "google/vit-base-patch16-224": ("AutoModelForImageClassification", 128),
    "openai/whisper-tiny": ("AutoModelForSpeechSeq2Seq", 128),
}
SCHEMES = ("w8a8", "fp8", "w8a16", "w4a16", "w4a16_asym")
PATCH_TOLERANCE = 1e-4
TEXT = "The capital of France is Paris, and the capital of Italy is Rome."
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def make_inputs(name: str, model: Any) -> dict[str, Tensor]:
    """Return seeded keyword arguments for `model`, whose name on the Hub is `name`."""
    config, generator = model.config, torch.Generator().manual_seed(0)
    if model.main_input_name == "pixel_values":
        inputs = torch.rand(1, 3, config.image_size, config.image_size, generator=generator)
    elif model.main_input_name == "input_features":
        shape = (1, config.num_mel_bins, 2 * config.max_source_positions)
        inputs = torch.rand(shape, generator=generator)
    else:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        inputs = tokenizer(TEXT, return_tensors="pt").input_ids
    batch = {model.main_input_name: inputs}
    if config.is_encoder_decoder:
        batch["decoder_input_ids"] = torch.tensor([[config.decoder_start_token_id, 264, 13]])
    return batch


@torch.no_grad()
def compute_logits(model: Any, inputs: dict[str, Tensor]) -> Tensor:
    return model(**{name: tensor.to(DEVICE) for name, tensor in inputs.items()}).logits.cpu()


def compute_error(actual: Tensor, expected: Tensor) -> float:
    """Return the relative L2 error of `actual`."""
    return ((actual - expected).norm() / expected.norm()).item()


def compare_reloaded(directory: Path) -> bool:
    """Return whether the checkpoint in `directory` gives the logits that are stored beside it."""
    inputs, expected = torch.load(directory / "expected.pt")
    transformers.logging.disable_progress_bar()
    model = triton_ops.load_quantized(directory, device_map=DEVICE)
    return torch.equal(compute_logits(model, inputs), expected)


def check_model(name: str, schemes: list[str], pool: ProcessPoolExecutor) -> bool:
    """Return whether model `name` matches after patching, and after reloading each of `schemes`."""
    class_name, group_size = MODELS[name]

    def load_model() -> Any:
        auto_class = getattr(transformers, class_name)
        return auto_class.from_pretrained(name, dtype=torch.float32).to(DEVICE)

    model = load_model()
    inputs = make_inputs(name, model)
    expected = compute_logits(model, inputs)
    error = compute_error(compute_logits(triton_ops.patch(model), inputs), expected)
    backend = triton_ops.backend_for(next(model.parameters()))
    print(f"{name}: {len(triton_ops.patched(model))} patched ({backend}), error {error:.1e}")
    is_correct = error <= PATCH_TOLERANCE
    for scheme in schemes:
        with warnings.catch_warnings(record=True, action="always", category=UserWarning) as records:
            model = triton_ops.quantize_model(
                load_model(),
                scheme,
                calibration=[inputs],
                group_size=group_size if scheme.startswith("w4") else None,
            )
        actual = compute_logits(model, inputs)
        with tempfile.TemporaryDirectory() as directory:
            model.save_pretrained(directory)
            torch.save((inputs, actual), Path(directory, "expected.pt"))
            is_equal = pool.submit(compare_reloaded, Path(directory)).result()
        n_layers = sum(isinstance(m, triton_ops.nn.QuantizedLinear) for m in model.modules())
        print(
            f"  {scheme}: {n_layers} layers, error {compute_error(actual, expected):.3f}, "
            f"reloaded outputs {'are equal' if is_equal else 'DIFFER'}"
        )
        for record in records or ():
            print("    " + str(record.message).replace("\n", "\n    "))
        is_correct &= is_equal
    return is_correct


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--schemes", nargs="*", choices=SCHEMES, default=["w8a8", "w4a16"])
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        results = [check_model(name, args.schemes, pool) for name in args.models]
    raise SystemExit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
