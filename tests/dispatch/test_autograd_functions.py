"""Tests of the public `torch.autograd.Function` classes in `triton_ops.autograd`."""

import inspect
import re
from pathlib import Path

import pytest
import torch

from triton_ops import autograd

from ..cases import CASES, Case
from ..compare import assert_matches_oracle
from .test_language_model_ops import FUNCTION_CALLS
from .test_pytorch_features import _fresh_compiler  # noqa: F401
from .test_training_loops import ALL_CASES

# For each Function: the equivalent case, and a call of `apply` with the fewest arguments.
MINIMAL_CALLS = {
    "FusedBiasAct": (CASES["bias_gelu"], lambda apply, x, bias: apply(x, bias)),
    "GatedAct": (CASES["gated_act"], lambda apply, gate, up: apply(gate, up)),
    "LayerNormWithStats": (
        CASES["with_stats"],
        lambda apply, **tensors: apply(*tensors.values(), begin_norm_axis=-1),
    ),
    "Norm": (CASES["layer_norm"], lambda apply, **tensors: apply(*tensors.values())),
    "AddNorm": (CASES["add_layer_norm"], lambda apply, **tensors: apply(**tensors, eps=1e-2)),
    "FusedElemwiseActivation": (
        CASES["gelu_add_row"],
        lambda apply, x, y: apply(x, y, ["gelu", "elementwise_add"]),
    ),
    "Scale": (CASES["scale"], lambda apply, x: apply(x, scale=1.5, bias=-0.3)),
    "Dequantize": (CASES["dequantize_tokens"], lambda apply, values, scales: apply(values, scales)),
    "FakeDequantizeMaxAbs": (
        CASES["dequantize"],
        lambda apply, x, scale: apply(x, scale, max_range=7),
    ),
    "FakeChannelWiseDequantizeMaxAbs": (
        Case("fake_channel_wise_dequantize_max_abs", {"x": "C*", "scales": "C"}, {}),
        lambda apply, x, scales: apply(x, scales),
    ),
    "FakeQuantize": (ALL_CASES["fake_quantized"], lambda apply, x: apply(x)),
}


@pytest.mark.parametrize("name", sorted(set(autograd.__all__) - FUNCTION_CALLS.keys()))
def test_apply_accepts_default_and_keyword_arguments(name, backend, device):
    (case, call), function = MINIMAL_CALLS[name], getattr(autograd, name)
    assert issubclass(function, torch.autograd.Function)
    out = assert_matches_oracle(
        case, case.make_tensors(device), lambda **tensors: call(function.apply, **tensors)
    )
    assert out.grad_fn.name() == f"{name}Backward"


@pytest.mark.parametrize("name", ["FusedBiasAct", "Norm", "AddNorm", "Scale"])
def test_apply_compiles(name, backend, device):
    (case, call), function = MINIMAL_CALLS[name], getattr(autograd, name)
    compiled = torch.compile(
        lambda **tensors: call(lambda *args, **kwargs: function.apply(*args, **kwargs), **tensors),
        backend="aot_eager",
    )
    assert_matches_oracle(case, case.make_tensors(device), compiled)


def test_docs_list_each_apply_signature():
    markdown = (Path(__file__).parents[2] / "docs/functions.md").read_text(encoding="utf-8")
    assert dict(re.findall(r"^\| `(\w+)\.apply([^`]*)` \|", markdown, re.MULTILINE)) == {
        name: str(inspect.signature(getattr(autograd, name).apply)) for name in autograd.__all__
    }


def test_apply_raises_same_errors_as_public_functions(either_backend, device):
    x = torch.ones(4, 8, device=device, requires_grad=True)
    qdata = autograd.FusedBiasAct.apply(x, quant_scale=1, quant_max_bound=127, quant_min_bound=-127)
    for call, message in [
        (lambda: (qdata + x).sum().backward(), "no gradient"),
        (lambda: autograd.GatedAct.apply(x), "missing a required argument: 'up'"),
        (lambda: autograd.FakeQuantize.apply(x, group_size=4), "needs per='group'"),
        (lambda: autograd.Dequantize.apply(x, x[:, 0]), "do not broadcast"),
    ]:
        with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
            call()
