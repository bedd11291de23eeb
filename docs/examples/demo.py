"""Call a fused function, train a patched model, and quantize it. This needs no GPU."""

import copy
import os
import textwrap

import torch
from torch import Tensor, nn
from torch.nn import functional

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cpu":
    os.environ.setdefault("TRITON_INTERPRET", "1")  # must be set before Triton is imported

import triton_ops  # noqa: E402

BACKEND_DESCRIPTIONS = {
    "triton": "Triton kernels on the GPU",
    "interpreter": "Triton kernels in Triton's interpreter (no GPU; it shows values, not speed)",
    "torch": "PyTorch's operators (no Triton kernel runs)",
}


def compute_relative_error(actual: Tensor, expected: Tensor) -> float:
    return ((actual - expected).norm() / expected.norm()).item()


def call_fused_function(x: Tensor) -> None:
    bias = torch.randn_like(x[0])
    fused = triton_ops.fused_bias_act(x, bias, act_method="gelu")
    print("1. fused_bias_act runs bias + gelu in one kernel. Its relative error against PyTorch:")
    print(f"  output:    {compute_relative_error(fused, functional.gelu(x + bias)):.1e}")


def train_patched_model(model: nn.Module, x: Tensor, target: Tensor) -> None:
    print("2. patch makes a model call the kernels. The model then trains as before.")
    print(textwrap.indent(triton_ops.explain(triton_ops.patch(model)), "  "))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for step in range(41):
        optimizer.zero_grad()
        loss = functional.mse_loss(model(x), target)
        loss.backward()
        optimizer.step()
        if step % 20 == 0:
            print(f"  step {step:2}: loss {loss.item():.4f}")
    models = model, triton_ops.unpatch(copy.deepcopy(model))
    gradients = (torch.autograd.grad(m(x), list(m.parameters()), target) for m in models)
    max_error = max(map(compute_relative_error, *gradients))
    print(f"  gradients: {max_error:.1e} relative error against the unpatched model")


@torch.no_grad()
def quantize_to_int8(model: nn.Module, x: Tensor) -> None:
    print("3. quantize_model converts it to int8 weights and activations.")
    expected = model(x[:8])
    triton_ops.quantize_model(model, "w8a8", calibration=[x])
    error = compute_relative_error(model(x[:8]), expected)
    print(f"  int8:      {error:.1e} relative error against the float model")


def main() -> None:
    torch.manual_seed(0)
    x = torch.randn(128, 16, device=DEVICE)
    print("Backend:", BACKEND_DESCRIPTIONS[triton_ops.backend_for(x)])
    call_fused_function(x)
    layers = nn.Linear(16, 64), nn.GELU(), nn.LayerNorm(64), nn.Linear(64, 8)
    model = nn.Sequential(*layers).to(DEVICE)
    train_patched_model(model, x, torch.sin(x[:, :8]) * x[:, 8:])
    quantize_to_int8(model, x)
    print("On a GPU, `triton-ops check` tests every kernel and `triton-ops bench` times them.")


if __name__ == "__main__":
    main()
