"""Tests of the demo, the examples in the docs and docstrings, and the benchmark baselines."""

import ast
import doctest
import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from triton_ops.benchmark import baselines
from triton_ops.benchmark.workloads import WORKLOADS, as_tuple

DEFINITION_TYPES = (ast.ClassDef, ast.FunctionDef)
ROOT = Path(__file__).parents[2]
CODE_BLOCKS = [
    pytest.param(code, id=page.name)
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    for code in re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
]


def test_demo_trains_and_quantizes_model(needs_triton):
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    del environment["TRITON_INTERPRET"]
    command = [sys.executable, ROOT / "docs/examples/demo.py"]
    output = subprocess.check_output(command, env=environment, text=True)
    assert "Backend: Triton kernels" in output
    first_loss, *_, last_loss = map(float, re.findall(r"loss (\S+)", output))
    assert last_loss < first_loss / 10
    errors = dict(re.findall(r"(\w+): +(\d\S+e\S+)", output))
    assert float(errors["output"]) < 1e-5
    assert float(errors["gradients"]) < 1e-5
    assert float(errors["int8"]) < 0.05


@pytest.mark.parametrize("code", CODE_BLOCKS)
def test_code_block_launches_kernel(code, launches, device, tables_directory):
    with torch.device(device):
        exec(code, {})
    assert launches


@pytest.mark.parametrize(
    "path",
    [p for p in sorted(ROOT.glob("triton_ops/**/*.py")) if b">>>" in p.read_bytes()],
    ids=lambda p: f"{p.parent.name}.{p.stem}",
)
def test_docstring_examples_pass(path, either_backend, device):
    module = importlib.import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
    # `doctest.testmod` would skip a class whose `__module__` is the public package.
    nodes = ast.walk(ast.parse(path.read_text("utf-8")))
    docstrings = [ast.get_docstring(n) for n in nodes if isinstance(n, DEFINITION_TYPES)]
    text, scope = "\n\n".join(filter(None, docstrings)), {**vars(module), "torch": torch}
    examples = doctest.DocTestParser().get_doctest(text, scope, path.name, None, None)
    with torch.device(device):
        results = doctest.DocTestRunner().run(examples)
    assert results.attempted and not results.failed


@pytest.mark.parametrize("name", WORKLOADS)
def test_eager_baseline_matches_workload(name, launches, device):
    tensors = WORKLOADS[name].make_tensors(8, 128, torch.float32, device)
    results = WORKLOADS[name].bind(128)(**tensors), baselines.EAGER_BASELINES[name](**tensors)
    for actual, expected in zip(*map(as_tuple, results), strict=True):
        assert actual.dtype == expected.dtype
        # A value on the rounding boundary between two 8-bit values may round either way.
        assert torch.isclose(actual.float(), expected.float(), atol=1e-4).float().mean() > 0.99
