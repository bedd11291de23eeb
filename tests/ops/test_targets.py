"""The kernels compile for every target without spills. The emulator tier checks their values."""

import dataclasses
import itertools

import pytest
import torch

from benchmarks.inspection import record_launches
from triton_ops import (
    Quant,
    div_scale,
    fake_dequantize_max_abs,
    fake_quantize,
    fused_bias_act,
    layer_norm,
    scale,
)
from triton_ops.benchmark.workloads import WORKLOADS
from triton_ops.tuning.compile_only_driver import TARGETS
from triton_ops.tuning.machine_code import disassemble

pytestmark = pytest.mark.compiled

parametrize_targets = pytest.mark.parametrize("target", TARGETS)


def assert_valid_binaries(records, target):
    assert records
    for record in records:
        assert record.binary.device == target
        assert record.binary.code.startswith(b"\x7fELF")
        if target.startswith("sm_"):
            assert disassemble(record.binary.code).spilled_bytes == 0


# NVIDIA targets share most of the compiler, so the less common ones are assigned round-robin.
@pytest.mark.parametrize(
    ("name", "target"),
    [
        (name, target)
        for name, rotating_target in zip(WORKLOADS, itertools.cycle(["sm_80", "sm_89", "sm_100"]))
        for target in ("sm_90", rotating_target, "gfx942")
    ],
)
def test_workload_compiles_with_expected_launch_counts(name, target):
    forward, backward = record_launches(WORKLOADS[name], 4096, 4096, target=target)
    forward_counts = {"quantize_tensor_fp8": 3, "cross_entropy": 2, "linear_cross_entropy": 3}
    assert len(forward) == forward_counts.get(name, 1)
    has_backward_kernel = WORKLOADS[name].has_backward
    has_backward_kernel &= name not in ("fake_quantize_token", "linear_cross_entropy")
    assert len(backward) in ((1, 2) if has_backward_kernel else (0,))
    assert_valid_binaries(forward + backward, target)


@pytest.mark.parametrize(
    ("dtype", "target"),
    [(torch.float16, "gfx942"), (torch.float32, "sm_90"), (torch.float64, "sm_90")],
    ids=str,
)
@pytest.mark.parametrize(
    ("name", "n_cols"),
    [("geglu_every_operand", 4096), ("layer_norm", 768), ("add_rms_norm", 65536)],
)
def test_kernels_compile_for_each_float_dtype(name, n_cols, dtype, target):
    forward, backward = record_launches(WORKLOADS[name], 4096, n_cols, dtype, target)
    assert_valid_binaries(forward + backward, target)


@pytest.mark.parametrize("target", ["sm_100", "gfx942"])
@pytest.mark.parametrize("name", ["bias_gelu", "gelu_add_row", "layer_norm"])
def test_kernels_compile_for_flattened_and_split_rows(name, target):
    forward, backward = record_launches(WORKLOADS[name], 259, 140001, target=target)
    assert_valid_binaries(forward + backward, target)


@parametrize_targets
@pytest.mark.parametrize(("qmax", "qmin"), [(127, -127), (7, -8), (448, -448)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_static_quantization_epilogue_compiles(dtype, qmax, qmin, target, driver):
    driver.set_current_device(target)
    with driver.record_launches() as records:
        out = fused_bias_act(
            torch.empty(4, 64, dtype=dtype),
            quant_scale=0.5,
            quant_round_type=1,
            quant_max_bound=qmax,
            quant_min_bound=qmin,
        )
    assert out.dtype == (torch.float8_e4m3fn if qmax == 448 else torch.int8)
    assert_valid_binaries(records, target)


@pytest.mark.parametrize(
    ("quant", "dtype", "target"),
    [
        (Quant(torch.float8_e5m2, "group", group_size=12, rounding="away"), torch.float16, "sm_80"),
        (Quant(torch.float8_e5m2, "channel", axis=-1), torch.bfloat16, "sm_90"),
        (Quant(per="group", group_size=1, rounding="away"), torch.float64, "sm_90"),
        (Quant(torch.float8_e4m3fn, "channel"), torch.float32, "gfx942"),
        (Quant(per="tensor"), torch.float64, "sm_100"),
    ],
)
def test_quantization_kernels_compile_for_each_granularity(quant, dtype, target, driver):
    driver.set_current_device(target)
    x = torch.empty(3, 50, 48, dtype=dtype, requires_grad=True)
    with driver.record_launches() as records:
        fake_quantize(x, quant)
        static_quant = dataclasses.replace(
            quant, scales=layer_norm(x.detach(), 48, quant=quant).scales
        )
        static_quant.scales.requires_grad_()
        layer_norm(x, 48, quant=static_quant)
        fake_quantize(x, static_quant).backward(x.detach())
    assert_valid_binaries(records, target)


@pytest.mark.parametrize("target", ["sm_80", "gfx942"])
@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.uint8, torch.int64, torch.float64, torch.complex64], ids=str
)
def test_scale_compiles_for_each_dtype(dtype, target, driver):
    driver.set_current_device(target)
    x, divisor = (torch.ones(n, dtype=dtype, requires_grad=dtype.is_complex) for n in (64, 1))
    with driver.record_launches() as records:
        scale(x, 2, 1)
        out = div_scale(x, divisor)
        if out.requires_grad:
            out.backward(out.detach())
    assert_valid_binaries(records, target)


@pytest.mark.parametrize("target", ["sm_80", "gfx942"])
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_dequantize_compiles_for_fp8_input(dtype, target, driver):
    driver.set_current_device(target)
    with driver.record_launches() as records:
        fake_dequantize_max_abs(torch.empty(64, dtype=dtype), torch.ones(1), 448)
    assert_valid_binaries(records, target)
