"""The graphs that `torch.compile` and `torch.export` trace under the "auto" backend."""

import copy

import pytest
import torch
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.testing import EagerAndRecordGraphs
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor.decomposition import select_decomp_table

import triton_ops
from benchmarks.modules import WIDTH, GatedMlp, Mlp
from triton_ops.benchmark.baselines import EAGER_BASELINES
from triton_ops.benchmark.workloads import WORKLOADS

from ..cases import QUANTIZED_CASES, parametrize_cases_without_matmul
from ..compare import assert_close, assert_matches_oracle
from .test_pytorch_features import CaseModule

pytestmark = pytest.mark.not_emulated


@pytest.fixture(autouse=True)
def _auto_backend(launches):
    torch.compiler.reset()
    with triton_ops.backend("auto"), torch.compiler.config.patch(force_disable_caches=True):
        yield


def list_graph_ops(graph):
    return [str(node.target) for node in graph.nodes if node.op.startswith("call")]


@parametrize_cases_without_matmul
def test_float_ops_are_decomposed_when_traced(case, launches, device):
    tensors = case.make_tensors(device)
    compiled = torch.compile(lambda **t: case(**t), fullgraph=True, backend="aot_eager")
    assert_matches_oracle(case, tensors, compiled)
    program = torch.export.export(CaseModule(case), (tensors,))
    assert not any("triton_ops" in op for op in list_graph_ops(program.graph))
    assert not launches
    case(**tensors)
    assert launches


def test_autograd_function_is_decomposed_when_compiled(launches, device):
    compiled = torch.compile(
        lambda x: triton_ops.autograd.Norm.apply(x), fullgraph=True, backend="aot_eager"
    )
    x = torch.randn(3, 8, device=device, requires_grad=True)
    compiled(x).sum().backward()
    assert not launches


@pytest.mark.parametrize("case", QUANTIZED_CASES.values(), ids=QUANTIZED_CASES)
def test_quantizing_ops_launch_kernels_when_compiled(case, launches, device):
    tensors = {name: t.detach() for name, t in case.make_tensors(device).items()}
    torch.compile(lambda **t: case(**t), fullgraph=True, backend="aot_eager")(**tensors)
    assert len(launches) == 1


def test_patched_model_traces_to_same_graph_as_unpatched_model(launches, device):
    model = nn.Sequential(nn.LayerNorm(WIDTH), Mlp(), nn.RMSNorm(WIDTH), GatedMlp()).to(device)
    patched, x = triton_ops.patch(copy.deepcopy(model)), torch.randn(3, WIDTH, device=device)
    recorder = EagerAndRecordGraphs()
    for module in (model, patched):
        torch.compile(module, fullgraph=True, backend=recorder)(x)
    graphs = [graph_module.graph for graph_module in recorder.graphs]
    graphs += [torch.export.export(module, (x,)).graph for module in (model, patched)]
    assert list_graph_ops(graphs[0]) == list_graph_ops(graphs[1]) and list_graph_ops(
        graphs[2]
    ) == list_graph_ops(graphs[3])
    assert not launches
    with triton_ops.backend("triton"):
        torch.compile(patched, fullgraph=True, backend="aot_eager")(x)
    assert len(launches) == 4


@pytest.mark.parametrize(
    "name", ["bias_gelu", "gated_silu", "layer_norm_with_stats", "add_rms_norm", "relu_add"]
)
def test_decomposition_saves_at_most_16_bytes_per_row_more_than_pytorch(name, device):
    inductor_without_codegen = aot_autograd(
        fw_compiler=lambda graph, inputs: graph,
        partition_fn=min_cut_rematerialization_partition,
        decompositions=select_decomp_table(),
    )

    def measure_saved_bytes(function):
        sizes, tensors = [], WORKLOADS[name].make_tensors(8, 512, device=device, requires_grad=True)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes), id):
            torch.compile(lambda **t: function(**t), backend=inductor_without_codegen)(**tensors)
        return sum(sizes)

    assert (
        measure_saved_bytes(WORKLOADS[name].bind(512))
        <= measure_saved_bytes(EAGER_BASELINES[name]) + 8 * 16
    )


@pytest.mark.parametrize(("std", "mean"), [(1, 40000), (1e30, 0), (1e-30, 0)])
def test_compiled_layer_norm_handles_extreme_mean_and_std(std, mean, device):
    x = torch.randn(4, 1000, device=device) * std + mean
    x[0, 0] += 1000 * std
    compiled = torch.compile(lambda x: triton_ops.layer_norm(x, 1000, eps=0), backend="aot_eager")
    assert_close(compiled(x), torch.layer_norm(x.double(), [1000], eps=0))
