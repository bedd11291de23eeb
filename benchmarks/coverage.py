"""Counts the model types that `patch` fully covers, with their default configs on the meta device.

Run it with `python -m benchmarks.coverage`. It identifies norms and MLPs by their class names,
which `patch` does not use.
"""

import argparse
import collections
import importlib.util
import re
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import transformers
from torch import nn
from tqdm import tqdm
from transformers import AutoModel, AutoModelForCausalLM
from transformers.models.auto import modeling_auto

import triton_ops
from triton_ops.benchmark.timing import measure_wall_time

NORM_NAME = re.compile(
    r"(?<!Batch)(?<!Group)(?<!Instance)(?<!Weight)Norm(Gated|NoScale|2d|1P|Fp32)?$"
)
MLP_NAME = re.compile(r"(MLP|Mlp|FeedForward|Feedforward|FFN|Intermediate|Experts|ActDense|GLU)$")
ROTARY_NAME = re.compile(r"Rotary|RoPE|Rope")
VISION_AND_SPEECH_TYPES = (
    "vit", "deit", "beit", "dinov2", "swin", "convnext", "clip", "siglip", "whisper", "wav2vec2",
    "hubert", "wavlm", "audio-spectrogram-transformer", "moonshine",
)  # fmt: skip
TIMM_MODELS = (
    "vit_base_patch16_224", "deit3_base_patch16_224", "beit_base_patch16_224", "convnext_base",
    "eva02_base_patch14_224", "swin_base_patch4_window7_224", "mixer_b16_224", "gmixer_24_224",
    "aimv2_large_patch14_224", "vit_base_patch16_siglip_224",
)  # fmt: skip


def _build_model(auto_class: Any, model_type: str) -> nn.Module:
    return auto_class.from_config(transformers.AutoConfig.for_model(model_type))


def iterate_model_factories() -> Iterator[tuple[str, str, Callable[[], nn.Module]]]:
    """Yield each model's group, its name, and a function that builds it."""
    for name in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        yield "causal language", name, partial(_build_model, AutoModelForCausalLM, name)
    for name in VISION_AND_SPEECH_TYPES:
        yield "vision and speech", name, partial(_build_model, AutoModel, name)
    if importlib.util.find_spec("timm"):
        import timm

        yield from (("timm", name, partial(timm.create_model, name)) for name in TIMM_MODELS)


def _is_inline_mlp(module: nn.Module) -> bool:
    return {"fc1", "fc2"} <= dict(module.named_children()).keys()


def find_unfused_classes(model: nn.Module) -> set[str]:
    """Return the class names of the norms and MLPs in `model` that contain no fused operation."""
    labels, unfused_classes = triton_ops.patched(model), set()
    for name, module in model.named_modules():
        class_name = type(module).__name__
        fusions = " ".join(labels.get(path, "") for path, _ in module.named_modules(prefix=name))
        is_mlp = MLP_NAME.search(class_name) or _is_inline_mlp(module)
        is_norm = NORM_NAME.search(class_name)
        if (is_norm and "norm" not in fusions) or (is_mlp and "act" not in fusions):
            unfused_classes.add(class_name)
    return unfused_classes


def check_language_model_fusions(model: Any) -> dict[str, bool]:
    """Return whether the loss of `model` is fused, and its rotary embedding if it has one.

    The model is on the meta device and does not run, so this is what `explain` would predict.
    """
    labels = " ".join(triton_ops.patched(model).values())
    results = {"loss": "cross_entropy" in labels}
    if any(ROTARY_NAME.search(type(module).__name__) for module in model.modules()):
        results["rotary embedding"] = "apply_rotary_embedding" in labels
    return results


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    counts = collections.defaultdict[str, collections.Counter[str]](collections.Counter)
    slowest = 0.0, ""
    for group, name, make_model in tqdm(list(iterate_model_factories()), disable=None):
        try:
            with torch.device("meta"):
                model = make_model()
        except Exception:  # the default config of some model types is invalid
            counts[group]["not built"] += 1
            continue
        seconds = measure_wall_time(partial(triton_ops.patch, model)) / 1e6
        slowest = max(slowest, (seconds, name))
        if unfused_classes := find_unfused_classes(model):
            tqdm.write(f"{name}: {', '.join(sorted(unfused_classes))}")
        counts[group]["partly covered" if unfused_classes else "fully covered"] += 1
        if group == "causal language":
            for feature, is_fused in check_language_model_fusions(model).items():
                counts[feature]["fused" if is_fused else "not fused"] += 1
                if not is_fused:
                    tqdm.write(f"{name}: its {feature}")
    for group, count in counts.items():
        print(f"{group}: {', '.join(f'{n} {status}' for status, n in sorted(count.items()))}")
    print(f"The longest patch took {slowest[0]:.2f} s, for {slowest[1]}.")


if __name__ == "__main__":
    main()
