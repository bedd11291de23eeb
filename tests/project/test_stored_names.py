"""The names stored in exported programs and tuning tables match those of earlier releases."""

import itertools
import json
from pathlib import Path

import pytest
import torch

import triton_ops
from triton_ops.benchmark.workloads import LAYERS, WORKLOADS
from triton_ops.tuning.calls import record_calls

from ..cases import CASES, QUANTIZED_CASES

pytestmark = pytest.mark.compiled

DATA_DIRECTORY = Path(__file__).parents[1] / "data"
SHAPES = ((8192, 4096), (4, 65536), (1, 128))
parametrize_releases = pytest.mark.parametrize(
    "path", sorted(DATA_DIRECTORY.glob("released_names*.json")), ids=lambda path: path.stem
)


def collect_variants():
    """Return "kernel: variant" for each config that the workloads and the shared cases look up."""
    with record_calls(launch=False) as calls:
        for workload, shape in itertools.product(WORKLOADS.values(), SHAPES):
            if workload.supports_width(shape[1]):
                forward = workload.run_forward(*shape, torch.bfloat16, "cpu", workload.has_backward)
                workload.run_backward(*forward)
        for workload in LAYERS.values():
            workload.run_forward(1, 256, torch.bfloat16, "cpu", False)
            workload.run_forward(8, 256, torch.bfloat16, "cpu", False)
        for case in CASES.values():
            outputs = case(**case.make_tensors("cpu"))
            torch.autograd.backward(outputs, [torch.empty_like(output) for output in outputs])
        for case in QUANTIZED_CASES.values():
            case(**{name: tensor.detach() for name, tensor in case.make_tensors("cpu").items()})
        x = torch.empty(4, 64, requires_grad=True)
        triton_ops.add_rms_norm(x, x, 64, dropout_p=0.5)[0].sum().backward()
        triton_ops.scale(torch.view_as_complex(x.view(4, 32, 2)), 2j).abs().sum().backward()
        triton_ops.scale(x.int(), 2)
        triton_ops.fake_quantize(x, triton_ops.Quant(scales=torch.ones(4, 1))).sum().backward()
    return {f"{key.kernel}: {key.variant}" for call in calls for key in call.list_tuning_keys()}


@parametrize_releases
def test_table_variants_keep_released_names(path):
    assert set(json.loads(path.read_bytes())["variants"]) <= collect_variants()


@parametrize_releases
def test_registered_ops_keep_released_schemas(path):
    schemas = {str(schema) for schema in torch._C._jit_get_all_schemas()}
    assert set(json.loads(path.read_bytes())["schemas"]) <= schemas


def test_autograd_functions_keep_released_names():
    names = triton_ops.autograd.__all__
    assert [getattr(triton_ops.autograd, name).__name__ for name in names] == names
