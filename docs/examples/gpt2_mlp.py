"""Run the first MLP of distilbert/distilgpt2 through the fused kernel, in float32 and in int8.

It needs the `transformers` extra, and downloads the model (350 MB) on the first run. Without a GPU,
importing `demo` enables Triton's interpreter.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from demo import BACKEND_DESCRIPTIONS, DEVICE, compute_relative_error, triton_ops
from torch import Tensor
from transformers import AutoModel, AutoTokenizer

MODEL = "distilbert/distilgpt2"
# Both are in the public domain: the openings of Pride and Prejudice and of Moby-Dick.
TEXT = (
    "It is a truth universally acknowledged, that a single man in possession of a good fortune, "
    "must be in want of a wife. However little known the feelings or views of such a man may be "
    "on his first entering a neighbourhood, this truth is so well fixed in the minds of the "
    "surrounding families, that he is considered as the rightful property of some one or other "
    "of their daughters."
)
CALIBRATION_TEXT = (
    "Call me Ishmael. Some years ago, never mind how long precisely, having little or no money in "
    "my purse, and nothing particular to interest me on shore, I thought I would sail about a "
    "little and see the watery part of the world. It is a way I have of driving off the spleen "
    "and regulating the circulation."
)


def capture_mlp_input(model: Any, tokenizer: Any, text: str) -> Tensor:
    """Return the input of the model's first MLP for `text`, with one row per token."""
    inputs = []
    with model.h[0].mlp.register_forward_pre_hook(lambda _, args: inputs.append(args[0][0])):
        model(**tokenizer(text, return_tensors="pt").to(DEVICE))
    return inputs[0].detach()


def fused(mlp: Any, x: Tensor) -> Tensor:
    hidden = triton_ops.fused_bias_act(x @ mlp.c_fc.weight, mlp.c_fc.bias, act_method="gelu_tanh")
    return mlp.c_proj(hidden)


def int8(mlp: Any, x: Tensor, hidden_range: tuple[float, float]) -> Tensor:
    """Run both matmuls of `mlp` in int8, with one fused kernel between them."""
    # gelu's output is mostly nonnegative, so `shift` centers `hidden_range` in the int8 range.
    low, high = hidden_range
    shift, absmax = torch.full_like(mlp.c_fc.bias, -(low + high) / 2), (high - low) / 2
    x_qdata, x_scales = triton_ops.quantize(x, triton_ops.Quant())
    fc_qdata, fc_scales = triton_ops.quantize(mlp.c_fc.weight.T, triton_ops.Quant())
    proj_qdata, proj_scales = triton_ops.quantize(mlp.c_proj.weight.T, triton_ops.Quant())
    hidden_qdata = triton_ops.fused_bias_act(
        torch._int_mm(x_qdata, fc_qdata.T),
        mlp.c_fc.bias,
        fc_scales,
        shift,
        row_scales=x_scales,
        act_method="gelu_tanh",
        compute_dtype="fp32",
        quant_scale=1 / absmax,
        quant_max_bound=127,
        quant_min_bound=-127,
    )
    proj_scales = proj_scales.flatten()
    unshifted_bias = mlp.c_proj.bias - proj_qdata.float() @ shift * proj_scales
    return torch._int_mm(hidden_qdata, proj_qdata.T) * proj_scales * (absmax / 127) + unshifted_bias


def train_mlp(mlp: Any, forward: Callable[[Any, Tensor], Tensor], x: Tensor) -> str:
    """Train a copy of `mlp` to halve its output, and return the formatted loss of each step."""
    mlp = copy.deepcopy(mlp)
    target = mlp(x).detach() / 2
    optimizer = torch.optim.SGD(mlp.parameters(), lr=0.05)
    losses = []
    for _ in range(4):
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(forward(mlp, x), target)
        loss.backward()
        optimizer.step()
        losses.append(f"{loss.item():.5f}")
    return " ".join(losses)


def main() -> None:
    torch.manual_seed(0)
    model = AutoModel.from_pretrained(MODEL).to(DEVICE).eval()
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    mlp = model.h[0].mlp
    x = capture_mlp_input(model, tokenizer, TEXT).requires_grad_()
    print(f"Backend: {BACKEND_DESCRIPTIONS[triton_ops.backend_for(x)]}")
    print(f"Relative error against the original MLP, on {len(x)} tokens:")

    expected, actual = mlp(x), fused(mlp, x)
    print(f"  output: {compute_relative_error(actual, expected):.1e}")
    inputs, grad = {"input": x, **dict(mlp.named_parameters())}, torch.randn_like(expected)
    gradients = (
        torch.autograd.grad(out, list(inputs.values()), grad) for out in (actual, expected)
    )
    for name, error in zip(inputs, map(compute_relative_error, *gradients), strict=True):
        print(f"  gradient of {name}: {error:.1e}")

    with torch.no_grad():
        calibration = mlp.act(mlp.c_fc(capture_mlp_input(model, tokenizer, CALIBRATION_TEXT)))
        hidden_range = calibration.min().item(), calibration.max().item()
        quantized = int8(mlp, x, hidden_range)
        with triton_ops.backend("torch"):
            reference = int8(mlp, x, hidden_range)
    print(f"  int8 output: {compute_relative_error(quantized, expected):.2e}")
    print(
        f"  int8 output of the PyTorch backend: {compute_relative_error(reference, expected):.2e}"
    )

    print("Training losses, original:", train_mlp(mlp, lambda mlp, x: mlp(x), x))
    print("Training losses, fused:   ", train_mlp(mlp, fused, x))


if __name__ == "__main__":
    main()
