"""Tests that require a GPU: streams, CUDA graphs, multiple devices and large inputs."""

import subprocess
import sys

import pytest
import torch

import triton_ops
from triton_ops.benchmark import functions as function_benchmarks
from triton_ops.benchmark.timing import TRAINING
from triton_ops.cli.main import main
from triton_ops.runtime import tables

from ..cases import CASES, parametrize_cases
from ..compare import assert_close, assert_matches_oracle, compute_gradients, to_float64
from ..tiny_models import build_tiny_model, make_tokens
from .test_quantized_linear import (
    assert_close_normwise,
    compute_expected_output,
    make_layer_arguments,
    parametrize_weight_formats,
)

pytestmark = pytest.mark.gpu


def run_training_step(case, tensors, grad):
    out = case(**tensors)[0]
    return out.detach(), *compute_gradients(out, tensors, grad)


def assert_step_matches_oracle(results, case, tensors, grad):
    expected_results = run_training_step(case.run_oracle, to_float64(tensors), grad.double())
    for actual, expected in zip(results, expected_results, strict=True):
        assert_close(actual, expected)


@parametrize_cases
@pytest.mark.parametrize(("n_rows", "n_cols"), [(4099, 4096), (70000, 72), (300, 50257)])
def test_output_matches_float64_for_large_inputs(case, n_rows, n_cols):
    # At 50257 columns, the square weight would take 19 GB in float64.
    if case.name == "quantized_linear":
        n_cols = min(n_cols, 5025)
    tensors = case.make_tensors("cuda", (n_rows,), n_cols, torch.bfloat16)
    for _ in range(2):  # the second call uses the fast launch path
        assert_matches_oracle(case, tensors)


@parametrize_cases
def test_kernels_launch_on_current_stream(case):
    tensors, grad = case.make_tensors("cuda"), torch.randn(2, 19, 24, device="cuda")
    run_training_step(case, tensors, grad)
    delayed_tensors = {name: torch.zeros_like(t) for name, t in tensors.items()}
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)  # a launch on any other stream would read the zeros
        for name, tensor in delayed_tensors.items():
            tensor.copy_(tensors[name].detach()).requires_grad_()
        results = run_training_step(case, delayed_tensors, grad)
    torch.cuda.synchronize()
    assert_step_matches_oracle(results, case, tensors, grad)


@parametrize_cases
def test_cuda_graph_captures_call_with_new_row_count(case):
    assert_matches_oracle(case, case.make_tensors("cuda", (50,)))
    tensors, grad = case.make_tensors("cuda", (777,)), torch.randn(777, 24, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run_training_step(case, tensors, grad)
    for tensor in (*tensors.values(), grad):
        tensor.detach().normal_()
    graph.replay()
    assert_step_matches_oracle(results, case, tensors, grad)


@parametrize_cases
@pytest.mark.parametrize("backend_name", ["auto", "triton"])
def test_compiled_call_runs_in_cuda_graphs(case, backend_name):
    torch.compiler.reset()
    compiled = torch.compile(lambda **t: case(**t), fullgraph=True, mode="reduce-overhead")
    for _ in range(4):  # warmup, capture, then replays with new data
        torch.compiler.cudagraph_mark_step_begin()
        tensors, grad = case.make_tensors("cuda", (91,)), torch.randn(91, 24, device="cuda")
        with triton_ops.backend(backend_name):
            assert_step_matches_oracle(
                run_training_step(compiled, tensors, grad), case, tensors, grad
            )


@parametrize_cases
def test_training_step_does_not_synchronize(case):
    tensors, grad = case.make_tensors("cuda", (91,)), torch.randn(91, 24, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = run_training_step(case, tensors, grad)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_step_matches_oracle(results, case, tensors, grad)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_call_on_second_gpu_creates_no_context_on_first_gpu():
    program = (
        "import torch, triton_ops; triton_ops.scale(torch.ones(8, device='cuda:1'), 2); "
        "print(torch._C._cuda_hasPrimaryContext(0))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "False"


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@parametrize_cases
def test_call_accepts_tensors_on_non_current_gpu(case):
    for device in ("cuda:0", "cuda:1", "cuda:1"):
        assert assert_matches_oracle(case, case.make_tensors(device)).device == torch.device(device)
        assert torch.cuda.current_device() == 0


def test_fused_bias_act_handles_numel_above_int32_max(memory_lock):
    if torch.cuda.mem_get_info()[0] < 16 * 2**30:
        pytest.skip("needs 16 GiB")
    case = CASES["bias_gelu"]
    x = torch.randn(2**19 + 3, 4096, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    bias = torch.randn(4096, device="cuda")
    out, x_grad = run_training_step(case, {"x": x, "bias": bias}, x.detach())
    assert_step_matches_oracle(
        (out[-5:], x_grad[-5:]), case, {"x": x[-5:], "bias": bias}, x[-5:].detach()
    )


@parametrize_weight_formats
@pytest.mark.parametrize("n_rows", [1, 16, 64, 300])
def test_quantized_linear_replays_in_cuda_graph_at_model_size(format_name, n_rows):
    arguments, weight = make_layer_arguments(format_name, 4096, 1024, "cuda")
    x = torch.randn(n_rows, 4096, device="cuda", dtype=torch.bfloat16)
    triton_ops.quantized_linear(x, **arguments)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        actual = triton_ops.quantized_linear(x, **arguments)
    x.normal_()
    graph.replay()
    expected = compute_expected_output(x, arguments, weight)
    (assert_close if n_rows <= 64 else assert_close_normwise)(actual, expected)


@pytest.mark.parametrize("format_name", ["w8a16", "w8_signed", "w4a16_channels", "fp8_weight"])
@pytest.mark.parametrize("tile_outputs", [64, 128])
def test_tiled_matmul_waits_before_it_converts_the_next_weights(format_name, tile_outputs):
    arguments, weight = make_layer_arguments(format_name, 4096, 256, "cuda")
    x = torch.randn(256, 4096, device="cuda", dtype=torch.bfloat16)
    with triton_ops.override(
        "linear_tiled", tile_outputs=tile_outputs, tile_inputs=64, num_warps=4
    ):
        actual = triton_ops.quantized_linear(x, **arguments)
    assert_close(actual, compute_expected_output(x, arguments, weight))


@pytest.mark.parametrize("scheme", ["w8a8", "w4a16"])
def test_generate_with_static_cache_skips_no_cuda_graph(scheme):
    from torch._dynamo.utils import counters

    model = triton_ops.quantize_model(build_tiny_model("llama").cuda(), scheme)
    from transformers import CompileConfig

    ids, options = make_tokens(1, 3, device="cuda"), {"max_new_tokens": 8, "min_new_tokens": 8}
    torch.compiler.reset()
    counters.clear()
    with triton_ops.backend("auto"):
        expected = model.generate(ids, **options)
        options |= {
            "cache_implementation": "static",
            "compile_config": CompileConfig(fullgraph=True),
        }
        assert torch.equal(model.generate(ids, **options), expected)
    assert counters["stats"]["unique_graphs"] == 1
    assert counters["inductor"]["cudagraph_skips"] == 0


def test_check_command_passes():
    main(["check", "--ops", "add_rms_norm", "bias_gelu_token", "w4a16"])


def test_dropout_samples_new_mask_per_graph_replay():
    x, graph = torch.ones(64, 256, device="cuda"), torch.cuda.CUDAGraph()
    triton_ops.add_rms_norm(x, None, 256, dropout_p=0.5)
    with torch.cuda.graph(graph):
        _, pre_norm_sum = triton_ops.add_rms_norm(x, None, 256, dropout_p=0.5)
    masks = [graph.replay() or pre_norm_sum.clone() for _ in range(2)]
    assert 0.45 < (masks[0] == masks[1]).float().mean() < 0.55


def test_measure_case_reports_gpu_time_and_peak_memory():
    rows = {
        row["contender"]: row
        for row in function_benchmarks.measure_case("gated_silu", TRAINING, 64, 1024)
    }
    assert all(rows[name]["GPU us"] > 0 for name in ("copy", "ours", "eager", "torch.compile"))
    assert 0 < rows["ours"]["peak MB"] < rows["eager"]["peak MB"]


def test_autotune_saves_timed_configs_with_correct_outputs(tables_directory):
    case = CASES["bias_gelu"]
    tensors = case.make_tensors("cuda", (512,), 1024, torch.bfloat16)
    with triton_ops.autotune() as rows:
        assert_matches_oracle(case, tensors)
    assert all(row["timed"] > 1 and row["wrong"] == 0 for row in rows), rows
    (path,) = tables_directory.glob("*.json")
    gpu_names = {entry["source"]["gpu"] for entry in tables.read_table(path)}
    assert gpu_names == {torch.cuda.get_device_name()}
    assert_matches_oracle(case, tensors)
