"""Run from an empty directory: an installed package finds its tables and runs its kernels."""

import sys
from pathlib import Path

import torch

import triton_ops
from triton_ops.runtime.tables import get_shipped_directory

site = Path(sys.argv[1])
assert Path(triton_ops.__file__).is_relative_to(site), triton_ops.__file__
assert get_shipped_directory().is_relative_to(site), get_shipped_directory()
assert (get_shipped_directory() / "defaults.json").is_file()
assert (site / "triton_ops/py.typed").exists()

x = torch.randn(4, 96, requires_grad=True)
assert triton_ops.backend_for(x) == "interpreter"
ours = triton_ops.scale(triton_ops.fused_bias_act(triton_ops.layer_norm(x, 96)), 2)
exact = 2 * torch.nn.functional.gelu(torch.nn.functional.layer_norm(x, [96]))
torch.testing.assert_close(ours, exact)
torch.testing.assert_close(*(torch.autograd.grad(out.sum(), x) for out in (ours, exact)))
