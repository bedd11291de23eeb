"""Builds a transformers model with random weights from its config, and inputs for it."""

import copy
import math
from typing import Any

import torch
from torch import Tensor

from ..nn.schemes import LinearScheme
from ..quantization.stored_config import pop_stored_config

# Model configs that need no download. "gpt2" and "bert" have their base sizes.
PRESETS: dict[str, dict[str, Any]] = {
    "gpt2": {"model_type": "gpt2"},
    "bert": {"model_type": "bert"},
    "llama": {"model_type": "llama", "intermediate_size": 11008},
    "llama-8b": {"model_type": "llama", "intermediate_size": 14336, "num_key_value_heads": 8},
    "llama-small": {
        "model_type": "llama",
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 8,
    },
}
SEQUENCE_LENGTH = 512  # more tokens are split into a batch, since most models limit the length


def _load_config(name: str) -> tuple[Any, dict[str, Any] | None]:
    """Return the float config of the text model `name`, and its `quantization_config` if any."""
    import transformers

    if name in PRESETS:
        return transformers.AutoConfig.for_model(**copy.deepcopy(PRESETS[name])), None
    config = transformers.AutoConfig.from_pretrained(name)
    return config.get_text_config(), pop_stored_config(config)


def read_checkpoint_scheme(name: str) -> LinearScheme | None:
    """Return the scheme of a quantized checkpoint, or None for a float model.

    Raises ValueError unless the checkpoint has one scheme, which `quantize_model` can produce.
    """
    if not (quantization := _load_config(name)[1]):
        return None
    from ..quantization.loading import parse_targets  # needs compressed-tensors

    advice = "pass the nearest --scheme, or run the loaded model inside triton_ops.autotune()"
    try:
        schemes = set(parse_targets(quantization).values())
    except ValueError as error:
        raise ValueError(f"--model {name}: {error}; {advice}") from error
    if len(schemes) != 1:
        raise ValueError(f"--model {name} must have 1 scheme, got {len(schemes)}; {advice}")
    (scheme,) = schemes
    if scheme.needs_checkpoint:
        raise ValueError(f"--model {name} has {scheme}, which needs its stored weights; {advice}")
    return scheme


def build_model(name: str, dtype: torch.dtype, device: torch.device | str) -> Any:
    """Return the headless model `name` (a preset, directory or Hub name) with random weights."""
    import transformers

    config, _ = _load_config(name)
    with torch.device(device):
        model = transformers.AutoModel.from_config(config, dtype=dtype)
    if model.main_input_name != "input_ids" or model.config.is_encoder_decoder:
        raise ValueError(f"--model must take only input_ids, got {name}; use triton_ops.autotune()")
    return model


def make_token_ids(n_tokens: int, device: torch.device | str) -> Tensor:
    """Return a batch of random token IDs with at least `n_tokens` elements."""
    n_sequences = math.ceil(n_tokens / SEQUENCE_LENGTH)
    return torch.randint(3, 50, (n_sequences, math.ceil(n_tokens / n_sequences)), device=device)
