"""Compiled `quantized_linear` kernels: instructions, spills and shared memory on every target."""

import math
import random

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import triton_ops
from triton_ops import Quant, quantized_linear
from triton_ops.nn import QuantizedLinear
from triton_ops.nn.schemes import SCHEMES
from triton_ops.ops.linear import kernel_plan
from triton_ops.ops.linear.group_operator import LINEAR_GROUP
from triton_ops.tuning.compile_only_driver import TARGETS
from triton_ops.tuning.machine_code import disassemble

from .test_linear_group import make_call, make_layers
from .test_quantized_linear import WEIGHT_FORMATS
from .test_targets import assert_valid_binaries

pytestmark = pytest.mark.compiled


def record_linear_launches(
    driver, format_name, n_rows, n_in, n_out, dtype=torch.bfloat16, **kwargs
):
    """Call `quantized_linear` with `WEIGHT_FORMATS[format_name]` and return its launch records."""
    weight_format = WEIGHT_FORMATS[format_name]
    weight = torch.empty(
        n_out,
        -(-n_in * weight_format.bits // (8 * weight_format.dtype.itemsize)),
        dtype=weight_format.dtype,
    )
    block = weight_format.block[0] or n_out, weight_format.block[1] or n_in
    scales = torch.empty(-(-n_out // block[0]), -(-n_in // block[1]), dtype=dtype)
    if weight_format.has_zero_points:
        kwargs["zero_points"] = weight.new_empty(n_out * weight_format.bits // 32, scales.shape[1])
    if weight_format.block[0] > 1:
        kwargs["block"] = block
    if weight_format.input_granularity:
        static_scale = torch.ones(()) if weight_format.input_granularity == "tensor" else None
        kwargs["input_quant"] = Quant(
            weight_format.dtype, weight_format.input_granularity, scales=static_scale
        )
    x = torch.empty(n_rows, n_in, dtype=dtype)
    with driver.record_launches() as records:
        quantized_linear(x, weight, scales, bits=weight_format.bits, **kwargs)
    return records


def find_matmul_launch(records):
    return next(record for record in records if record.binary.name == "quantized_matmul")


@pytest.mark.parametrize("format_name", ["w8a8", "fp8", "w8a16", "w4a16", "fp8_block"])
@pytest.mark.parametrize(("n_rows", "n_in", "n_out"), [(1, 14336, 4096), (16, 4096, 11008)])
def test_small_m_matmul_prefetches_weight_and_fills_multiprocessors(
    format_name, n_rows, n_in, n_out, driver
):
    assert_valid_binaries(
        records := record_linear_launches(driver, format_name, n_rows, n_in, n_out), "sm_90"
    )
    matmul = find_matmul_launch(records)
    assert matmul.named_arguments["N_STAGES"] >= 3 and math.prod(matmul.grid) >= 128
    assert 16 in disassemble(matmul.binary.code).count_loads()


@pytest.mark.parametrize(
    ("format_name", "opcode"),
    [
        ("w4a16", "HGMMA"),
        ("w8a16", "HGMMA"),
        ("w8a8", "IGMMA"),
        ("fp8", "QGMMA"),
        ("fp8_block", "QGMMA"),
    ],
)
def test_tiled_matmul_uses_wgmma_without_spills(format_name, opcode, driver):
    assert_valid_binaries(
        records := record_linear_launches(driver, format_name, 256, 4096, 14336), "sm_90"
    )
    listing = disassemble(find_matmul_launch(records).binary.code).listing
    assert any(instruction.startswith(opcode) for _, _, instruction, _ in listing)


@pytest.mark.parametrize("act_method", ["identity", "swiglu"])
def test_block_scaled_fp8_prefill_is_one_matmul_launch(act_method, driver):
    records = record_linear_launches(driver, "fp8_block", 2048, 4096, 4096, act_method=act_method)
    assert_valid_binaries(records, "sm_90")
    assert [record.binary.name for record in records] == ["bias_act_forward", "quantized_matmul"]


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("n_rows", [1, 16])
def test_quantized_linear_decode_call_runs_no_aten_ops(scheme, n_rows, driver):
    layer = QuantizedLinear.from_linear(torch.nn.Linear(256, 128), scheme)
    x = torch.empty(n_rows, 256)
    layer(x)
    with (
        profile(activities=[ProfilerActivity.CPU]) as profiler,
        driver.record_launches() as records,
    ):
        layer(x)
    assert [event.name for event in profiler.events() if event.name.startswith("aten::")] == []
    assert len(records) == 1 + (n_rows > 4 and SCHEMES[scheme].quantizes_input)


@pytest.mark.parametrize("format_name", WEIGHT_FORMATS)
@pytest.mark.parametrize("target", TARGETS)
def test_default_config_fits_shared_memory(format_name, target, driver):
    """Triton raises when a kernel needs more shared memory than the target has."""
    choose = random.Random(f"{format_name} {target}").choice
    feature_counts = choose(
        [(2048, 512), (4096, 4096), (4096, 14336), (11008, 4096), (8192, 28672)]
    )
    dtype = choose([torch.float16, torch.bfloat16, torch.float32])
    act_method = choose(["identity", "swiglu"])
    n_rows = 1 if target == "sm_75" else choose([1, 4, 16, 64, 256])
    driver.set_current_device(target)
    # On sm_75 the call falls back to PyTorch's matmul, which executes on the CPU, so keep it small.
    if target == "sm_75":
        feature_counts = 2048, 64
    records = record_linear_launches(
        driver, format_name, n_rows, *feature_counts, dtype, act_method=act_method
    )
    names = [record.binary.name for record in records]
    assert ("quantized_matmul" in names) == (target != "sm_75")


@pytest.mark.parametrize("format_name", ["w4a16_channels", "w8a8", "fp8"])
@pytest.mark.parametrize(("n_rows", "target"), [(4, "sm_86"), (64, "gfx942")])
def test_default_config_fits_target_at_odd_widths(format_name, n_rows, target, driver):
    driver.set_current_device(target)
    records = record_linear_launches(
        driver, format_name, n_rows, 1001, 8192, torch.float32, act_method="swiglu"
    )
    assert find_matmul_launch(records).binary.device == target


def test_launch_reduces_num_stages_until_kernel_fits(driver, monkeypatch):
    monkeypatch.setattr(kernel_plan, "_estimate_shared_bytes", lambda *arguments: (1, 0))
    driver.set_current_device("sm_86")
    with triton_ops.override("linear_tiled", tile_rows=128, tile_outputs=128, num_stages=5):
        records = record_linear_launches(driver, "w8a8", 2048, 4096, 4096)
    assert 1 < find_matmul_launch(records).named_arguments["N_STAGES"] < 5


@pytest.mark.parametrize("format_name", ["w8a8", "w4a16"])
@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_group_launch_keeps_vectorized_loads(format_name, target, driver):
    layers = make_layers(format_name, 2048, (512, 128, 128), "cpu")
    with driver.use_device(target):
        call = make_call(torch.empty(8, 2048, dtype=torch.bfloat16), layers)
        with driver.record_launches() as records:
            LINEAR_GROUP.call(*call)
        (single,) = record_linear_launches(driver, format_name, 8, 2048, 768)[-1:]
    assert_valid_binaries(records, target)
    (group,) = records
    assert group.grid == single.grid
    if target == "sm_90":
        loads = [disassemble(record.binary.code).count_loads()[16] for record in (group, single)]
        assert loads[0] == loads[1] > 0
