"""Tests of backend selection."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import triton_ops
from triton_ops import backend, backend_for, fused_bias_act

ROOT = Path(__file__).parents[2]
PROGRAM = """
import torch, triton_ops
x = torch.tensor([-1.0, 2.0], requires_grad=True)
out = triton_ops.fused_bias_act(x, act_method="relu2")
out.sum().backward()
print(triton_ops.backend_for(x), out.tolist(), x.grad.tolist())
"""
BLOCK_TRITON_IMPORT = "import sys; sys.modules['triton'] = None"


def run_python(setup_code="", **environment):
    result = subprocess.run(
        [sys.executable, "-c", setup_code + PROGRAM],
        env={**os.environ, "TRITON_INTERPRET": "0", **environment},
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    return result.stdout.strip() or result.stderr.splitlines()[-1]


def test_auto_backend_selects_torch_on_cpu():
    assert run_python() == "torch [0.0, 4.0] [0.0, 4.0]"


def test_auto_backend_selects_interpreter_when_enabled(needs_triton):
    assert run_python(TRITON_INTERPRET="1") == "interpreter [0.0, 4.0] [0.0, 4.0]"


def test_environment_variable_selects_backend():
    assert run_python(TRITON_INTERPRET="1", TRITON_OPS_BACKEND="torch").startswith("torch [")
    assert "TRITON_OPS_BACKEND must be 'auto' or" in run_python(TRITON_OPS_BACKEND="cuda")


def test_missing_triton_falls_back_to_torch_unless_triton_is_requested():
    assert run_python(BLOCK_TRITON_IMPORT, TRITON_INTERPRET="1") == "torch [0.0, 4.0] [0.0, 4.0]"
    assert "Triton is not installed" in run_python(BLOCK_TRITON_IMPORT, TRITON_OPS_BACKEND="triton")


def test_triton_backend_rejects_cpu_tensors(needs_triton):
    assert run_python(TRITON_OPS_BACKEND="triton").startswith(
        "ValueError: the 'triton' backend needs tensors on a GPU, got one on cpu"
    )


def test_backend_contexts_can_exit_in_any_order(launches, device):
    x = torch.ones(1, device=device)
    first, second = backend("triton"), backend("torch")
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    assert backend_for(x) == "torch"
    second.__exit__(None, None, None)
    assert backend_for(x) != "torch"


def test_backend_rejects_unknown_name():
    with pytest.raises(ValueError, match=r"backend must be 'auto' or .* got 'gpu'"), backend("gpu"):
        pass


def test_backward_uses_backend_of_forward(launches, device):
    out = fused_bias_act(torch.ones(8, device=device, requires_grad=True))
    with triton_ops.backend("torch"):
        out.sum().backward()
    assert launches == ["bias_act_forward", "bias_act_backward"]


@pytest.mark.not_emulated
def test_bounds_check_detects_out_of_bounds_access(launches, device):
    if device != "cpu":
        pytest.skip("only the interpreter checks bounds")
    from triton.runtime.errors import InterpreterError

    from triton_ops.kernels.reductions import add_partial_sums

    partials, out = torch.ones(3, 4)[:2], torch.ones(4)
    with pytest.raises(InterpreterError, match="access outside every argument"):
        add_partial_sums[1, 1]((partials,), (out,), (3,), (4,), (1,), False, 4, 4)


def test_missing_private_torch_api_raises_instead_of_falling_back():
    setup_code = "import torch; del torch._C._are_functorch_transforms_active"
    assert re.match("AttributeError: .*_are_functorch_transforms_active", run_python(setup_code))
