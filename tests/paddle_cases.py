"""Loader and checks for Paddle's reference values. data/README.md describes their source."""

import json
from pathlib import Path

import numpy
import pytest
import torch

from .compare import as_tuple, compute_gradients

DATA_DIRECTORY = Path(__file__).parent / "data"
# Tolerances by the dtype of `x`, relative to the largest expected magnitude.
TOLERANCES = {"float64": 1e-12, "float32": 2e-5, "float16": 3e-3, "bfloat16": 2e-2}
TOLERANCES |= {"complex64": TOLERANCES["float32"], "complex128": TOLERANCES["float64"]}


def get_cases(op):
    cases = json.loads((DATA_DIRECTORY / "paddle_cases.json").read_text(encoding="utf-8"))
    return [pytest.param(case, id=case["id"]) for case in cases if case["op"] == op]


def load_case(case, device):
    with numpy.load(DATA_DIRECTORY / "paddle_cases.npz") as arrays:
        return {
            name: torch.from_numpy(arrays[f"{case['id']}/{name}"])
            .to(getattr(torch, dtype))
            .to(device)
            for name, dtype in case["dtypes"].items()
        }


def assert_matches_arrays(actual_tensors, arrays, case, has_float32_attribute=False):
    tolerance = TOLERANCES.get(case["dtypes"]["x"], 0)
    if has_float32_attribute:
        tolerance = max(tolerance, 1e-7)
    for name, actual in actual_tensors.items():
        atol = tolerance and tolerance * arrays[name].abs().max().item()
        torch.testing.assert_close(actual, arrays[name], rtol=0, atol=atol)


def check_case(function, case, device, has_float32_attribute=False):
    """Run `function` on a case's inputs and attributes, and check its outputs and gradients."""
    arrays = load_case(case, device)
    inputs = {name: arrays[name] for name in case["inputs"]}
    trainable = {
        name: inputs[name.removesuffix("_grad")].requires_grad_() for name in case["grads"]
    }
    attrs = {k: complex(**v) if isinstance(v, dict) else v for k, v in case["attrs"].items()}
    outputs = as_tuple(function(**inputs, **attrs))
    actual_tensors = dict(zip(case["outputs"], outputs, strict=True))
    if trainable:
        actual_tensors |= zip(
            trainable, compute_gradients(outputs[0], trainable, arrays["out_grad"]), strict=True
        )
    assert_matches_arrays(actual_tensors, arrays, case, has_float32_attribute)
