"""GPU time and peak memory of a language model's training step with its loss, in bfloat16."""

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..patching.api import patch
from . import baselines, memory, timing
from .architectures import make_token_ids
from .report import Row, describe_error

_DECODER = {"num_hidden_layers": 8, "use_cache": False, "tie_word_embeddings": True}
# The widths and vocabularies of Llama 3.2 1B, Qwen3 0.6B, Gemma 3 1B and BERT base.
MODELS: dict[str, dict[str, Any]] = {
    "llama": {
        **_DECODER, "hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32,
        "num_key_value_heads": 8, "vocab_size": 128256,
    },
    "qwen3": {
        **_DECODER, "hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16,
        "num_key_value_heads": 8, "vocab_size": 151936,
    },
    "gemma3_text": {
        **_DECODER, "hidden_size": 1152, "intermediate_size": 6912, "num_attention_heads": 4,
        "num_key_value_heads": 1, "vocab_size": 262144,
    },
    "bert": {},
}  # fmt: skip
N_TOKENS = 8192


def list_cases(names: Sequence[str]) -> list[tuple[str]]:
    """Return the arguments of `measure_case`, which do not depend on the workloads `names`."""
    return [(model_type,) for model_type in MODELS]


def build_language_model(model_type: str, device: torch.device | str) -> Any:
    import transformers

    config = transformers.AutoConfig.for_model(model_type, **MODELS[model_type])
    kind = "MaskedLM" if model_type == "bert" else "CausalLM"
    with torch.device(device):
        model = getattr(transformers, f"AutoModelFor{kind}").from_config(
            config, dtype=torch.bfloat16
        )
    return model.train()


def run_step(model: Any, ids: Tensor) -> None:
    """Run the forward and backward passes. An optimizer would be the same for each contender."""
    model(input_ids=ids, labels=ids).loss.backward()
    model.zero_grad()


def _measure_step(
    model_type: str, transform: Callable[[Any], Any], ids: Tensor, n_rounds: int
) -> Row:
    torch.compiler.reset()
    model = build_language_model(model_type, ids.device)
    with baselines.restore_globals(sys.modules[type(model).__module__]):
        if (model := transform(model)) is None:
            return {}
        step = functools.partial(run_step, model, ids)
        time_us = timing.measure_wall_times({"step": step}, 3, n_rounds, ids.device)["step"]
        row: Row = {"pass": timing.TRAINING, "ms": time_us / 1e3}
        if ids.is_cuda:
            row["peak MB"] = (memory.measure_peak_bytes(step) + torch.cuda.memory_allocated()) / 1e6
        return row


def measure_case(model_type: str, n_tokens: int = N_TOKENS, n_rounds: int = 5) -> Iterator[Row]:
    ids = make_token_ids(n_tokens, timing.get_device())
    transforms: dict[str, Callable[[Any], Any]] = {
        "eager": lambda model: model,
        "ours": functools.partial(patch, return_logits=False),
        "torch.compile": torch.compile,
    }
    if baselines.LIGER_INSTALLED and ids.is_cuda:
        transforms["Liger"] = functools.partial(baselines.patch_with_liger, fuses_loss=True)
    for label, transform in transforms.items():
        try:
            row = _measure_step(model_type, transform, ids, n_rounds)
        except Exception as error:  # a baseline's failure is reported as a result
            row = {"error": describe_error(error)}
        if row:
            yield {"workload": model_type, "tokens": ids.numel(), "contender": label, **row}
