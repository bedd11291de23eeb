"""Records the calls that a transformers model makes, using only its config."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..backends import backend
from ..benchmark.architectures import build_model, make_token_ids
from ..patching.api import patch_quietly
from ..quantization.api import quantize_model
from .calls import CallCounter, record_calls


class _FalseForMetaValues(TorchFunctionMode):
    """Returns False when a model reads a meta tensor's value, as in padding and packing checks."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        reads_value = func in (Tensor.__bool__, Tensor.__contains__, Tensor.item)
        return False if reads_value and args[0].is_meta else func(*args, **kwargs or {})


def record_model_calls(
    name: str,
    scheme: Any,
    token_counts: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    with_training: bool,
) -> CallCounter:
    """Return the model's calls on `device`, from a run on the meta device.

    The model is quantized with `scheme`, a name or a `LinearScheme`, or only patched if it is None.
    """
    model = build_model(name, dtype, "meta")
    model = quantize_model(model, scheme) if scheme else patch_quietly(model)
    recorder = record_calls(launch=False, meta_target=device)
    with backend("triton"), recorder as calls, _FalseForMetaValues():
        for n_tokens in token_counts:
            ids = make_token_ids(n_tokens, "meta")
            with torch.no_grad():
                model.eval()(ids)
            if with_training and not scheme and n_tokens > 1:
                model.train()(ids).last_hidden_state.sum().backward()
    return calls
