"""Fine-tune a pretrained model for a few steps, patched and unpatched, and compare the results.

With --qlora, it instead trains LoRA adapters on the bfloat16 model and on a quantized one, which
also needs peft.

It needs transformers, and downloads the model. Without a GPU, set TRITON_INTERPRET=1, because a
patched model runs its original `forward` on the PyTorch backend.
"""

import argparse
import functools
import itertools
import tempfile
from typing import Any

import torch
from torch import Tensor
from torch.profiler import profile
from transformers import (
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    AutoTokenizer,
    Trainer,
    TrainingArguments,
)

import triton_ops

TEXT = "A kernel that reads its input once leaves the memory bus free for other work."


def run_forward(model: Any, tokens: Tensor) -> tuple[Any, float]:
    """Return the model's output and the megabytes of activations saved for the backward pass."""
    saved_bytes = {}

    def record_size(tensor: Tensor) -> Tensor:
        saved_bytes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor):
        output = model(tokens, labels=tokens)
    for parameter in model.parameters():
        saved_bytes.pop(parameter.untyped_storage().data_ptr(), None)
    return output, sum(saved_bytes.values()) / 1e6


def train_model(model: Any, tokens: Tensor, n_steps: int) -> Tensor:
    """Train for `n_steps`, and print and return the losses."""
    optimizer, losses = torch.optim.SGD(model.parameters(), 1e-4), []
    for _ in range(n_steps):
        output, megabytes = run_forward(model, tokens)
        output.loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(output.loss.item())
    n_patched, curve = len(triton_ops.patched(model)), " ".join(f"{loss:.5f}" for loss in losses)
    print(f"{n_patched:3} modules patched: losses {curve}; {megabytes:.2f} MB saved")
    return torch.tensor(losses)


def train_adapters(name: str, config: Any, tokens: Tensor, n_steps: int) -> None:
    """Train LoRA under `Trainer` with gradient checkpointing, and print its losses and memory."""
    import peft

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.bfloat16, device_map=tokens.device, quantization_config=config
    )
    model = peft.get_peft_model(
        model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
    )
    weight_bytes = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    dataset = [{"input_ids": row, "labels": row} for row in tokens.cpu()]
    with tempfile.TemporaryDirectory() as directory, profile(profile_memory=True) as profiler:
        arguments = TrainingArguments(
            directory, max_steps=n_steps, learning_rate=1e-3, activation_checkpointing=True,
            logging_steps=1, report_to=[], save_strategy="no", use_cpu=tokens.is_cpu,
        )  # fmt: skip
        trainer = Trainer(model, arguments, train_dataset=dataset)
        trainer.train()
    allocations = sorted(
        (event.start_ns(), event.nbytes())
        for event in profiler.profiler.kineto_results.events()
        if event.name() == "[memory]" and event.device_type().name.lower() == tokens.device.type
    )
    peak_bytes = weight_bytes + max(itertools.accumulate(size for _, size in allocations))
    curve = " ".join(f"{log['loss']:.3f}" for log in trainer.state.log_history if "loss" in log)
    memory = f"weights {weight_bytes / 1e6:.0f} MB, peak {peak_bytes / 1e6:.0f} MB"
    print(f"{config.scheme if config else 'bfloat16'}: losses {curve}; {memory}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--masked", action="store_true", help="for a BERT-type model")
    parser.add_argument("--steps", type=int, choices=range(1, 101), default=3, metavar="N")
    parser.add_argument("--qlora", metavar="SCHEME", help="a scheme of quantize_model")
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokens = tokenizer(TEXT, return_tensors="pt").input_ids.to(device)
    print(f"{args.model}, {tokens.numel()} tokens, backend {triton_ops.backend_for(tokens)}")
    if args.qlora:
        group_size = 64 if args.qlora.startswith("w4") else None
        for config in (None, triton_ops.QuantizationConfig(args.qlora, group_size)):
            train_adapters(args.model, config, tokens, args.steps)
        return

    curves = []
    for transform in (triton_ops.unpatch, functools.partial(triton_ops.patch, return_logits=False)):
        model_class = AutoModelForMaskedLM if args.masked else AutoModelForCausalLM
        # `from_pretrained` returns it in eval mode, so dropout does not affect the comparison.
        model = model_class.from_pretrained(args.model, dtype=torch.float32).to(device)
        curves.append(train_model(transform(model), tokens, args.steps))
    print(f"The losses differ by at most {(curves[0] - curves[1]).abs().max():.1e}.")


if __name__ == "__main__":
    main()
