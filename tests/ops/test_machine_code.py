"""Static checks of the generated machine code, mostly for sm_90. No kernel is run or timed."""

import pytest
import torch

import triton_ops
from benchmarks.inspection import (
    count_elements_per_thread,
    count_instructions_per_element,
    record_launches,
)
from triton_ops.benchmark.workloads import WORKLOADS
from triton_ops.tuning import compile_only_driver
from triton_ops.tuning.machine_code import disassemble

pytestmark = pytest.mark.compiled

WIDTHS = [64, 72, 256, 768, 1000, 4096, 5120, 8192, 11008, 14336, 65536, 131072]


@pytest.mark.parametrize(
    ("name", "n_cols", "limit"),
    [
        ("bias_gelu", 4096, 18),
        ("bias_gelu_int8", 4096, 22),
        ("bias_gelu_token", 4096, 29),
        ("layer_norm", 4096, 19),
        ("layer_norm", 768, 19),
    ],
)
def test_instructions_per_element_stay_within_limit(name, n_cols, limit):
    (record,), _ = record_launches(WORKLOADS[name], 8192, n_cols)
    assert 8 < count_instructions_per_element(record) <= limit


@pytest.mark.parametrize("n_cols", WIDTHS)
@pytest.mark.parametrize(
    ("name", "n_forward_inputs", "n_backward_inputs"),
    [
        ("bias_gelu", 1, 2),
        ("bias_gelu_int8", 1, None),
        ("bias_swiglu", 2, 3),
        ("gated_silu", 2, 3),
        ("int32_gelu_token", 2, None),  # one int32 input counts as two bfloat16 inputs
        ("bias_gelu_token", 1, None),
        ("int32_add_rms_norm_token", 3, None),
        ("layer_norm", 1, 2),
        ("add_rms_norm", 2, 2),
        ("relu_add", 2, 2),
        ("gelu_add_row", 1, 2),
        ("mul_sigmoid_column", 1, 2),
        ("relu_add_channel", 1, 2),
        ("mul_tanh_scalar", 1, 2),
        ("scale", 1, 1),
    ],
)
def test_no_spills_and_16_byte_loads(name, n_forward_inputs, n_backward_inputs, n_cols):
    forward, backward = record_launches(WORKLOADS[name], 2**25 // n_cols, n_cols)
    for record in forward + backward:
        assert disassemble(record.binary.code).spilled_bytes == 0
    for records, n_tensors in ((forward, n_forward_inputs), (backward, n_backward_inputs)):
        for record in records[:1]:
            vectorized_bytes = 16 * disassemble(record.binary.code).count_loads()[16]
            assert vectorized_bytes >= n_tensors * 2 * count_elements_per_thread(record)


@pytest.mark.parametrize("n_cols", [12288, 14336, 16384])
def test_wide_layer_norm_backward_is_one_pipelined_pass(n_cols):
    _, (main, _) = record_launches(WORKLOADS["layer_norm"], 8192, n_cols)
    assert main.named_arguments["N_STAGES"] >= 3
    assert disassemble(main.binary.code).spilled_bytes == 0


@pytest.mark.parametrize(
    ("name", "n_cols"),
    [("cross_entropy", 32000), ("cross_entropy", 128256), ("rotary_embedding", 4096)],
)
def test_language_model_kernel_uses_16_byte_accesses(name, n_cols):
    (forward, *_), (backward,) = record_launches(WORKLOADS[name], 256, n_cols)
    for record, opcodes in ((forward, ["LDG"]), (backward, ["LDG", "STG"])):
        code = disassemble(record.binary.code)
        assert code.spilled_bytes == 0
        assert all(code.count_accesses(opcode)[16] >= 4 for opcode in opcodes)


@pytest.mark.parametrize("name", ["bias_gelu", "gated_silu", "gelu_add_row", "relu_add", "scale"])
def test_contiguous_rows_use_16_byte_accesses_at_odd_width(name):
    for record, *_ in record_launches(WORKLOADS[name], 301, 50257):
        code = disassemble(record.binary.code)
        assert code.spilled_bytes == 0
        for opcode in ("LDG", "STG"):
            assert 16 * code.count_accesses(opcode)[16] >= 2 * count_elements_per_thread(record)


@pytest.mark.parametrize("name", ["layer_norm", "quantize_token"])
def test_few_wide_rows_launch_enough_programs_for_all_multiprocessors(name):
    forward, backward = record_launches(WORKLOADS[name], 3, 2**22)
    main_records = [
        record for record in forward + backward if record.binary.name != "add_partial_sums"
    ]
    assert min(record.grid[0] for record in main_records) >= 4 * 132


def test_fp8_cast_is_native_only_on_targets_that_round_once():
    for target, is_native in (("sm_80", False), ("sm_89", False), ("sm_90", True)):
        (record,), _ = record_launches(WORKLOADS["bias_gelu_fp8"], 4096, 4096, target=target)
        opcodes = [opcode for _, _, opcode, _ in disassemble(record.binary.code).listing]
        assert any("SATFINITE.E4M3.F32" in opcode for opcode in opcodes) == is_native


@pytest.mark.parametrize("name", ["layer_norm", "layer_norm_with_stats", "add_layer_norm"])
def test_norm_backward_needs_third_launch_only_for_very_wide_rows(name):
    assert [len(records) for records in record_launches(WORKLOADS[name], 4096, 8192)] == [1, 2]
    assert [len(records) for records in record_launches(WORKLOADS[name], 4096, 20480)] == [1, 3]


@pytest.mark.parametrize("n_cols", [768, 5120, 11008])
def test_norm_tiles_pad_row_by_at_most_20_percent(n_cols):
    for record, *_ in record_launches(WORKLOADS["layer_norm"], 4096, n_cols):
        arguments = record.named_arguments
        n_tiles = arguments["TILES_PER_ROW"] * (1 + arguments.get("IS_PAIRED", False))
        assert n_cols <= n_tiles * arguments["TILE_COLS"] <= 1.2 * n_cols


@pytest.mark.parametrize(
    ("name", "n_cols", "dtype", "target"),
    [
        ("layer_norm", 1280, torch.bfloat16, "sm_90"),
        ("layer_norm_with_stats", 8, torch.float64, "sm_90"),
        ("layer_norm", 8192, torch.bfloat16, "sm_80"),
        ("add_rms_norm", 4096, torch.float32, "sm_89"),
    ],
    ids=str,
)
def test_norm_backward_prefetches_within_shared_memory_limit(name, n_cols, dtype, target):
    # Triton raises when it loads a kernel that needs more shared memory than the device has.
    _, (record, _) = record_launches(WORKLOADS[name], 4096, n_cols, dtype, target)
    assert disassemble(record.binary.code).count_accesses("LDGSTS")[16] > 0


@pytest.mark.parametrize(("n_cols", "load_bytes"), [(4098, 4), (4100, 8)])
def test_norm_backward_prefetches_rows_of_even_width(n_cols, load_bytes):
    _, (record, _) = record_launches(WORKLOADS["layer_norm"], 4096, n_cols)
    code = disassemble(record.binary.code)
    assert code.spilled_bytes == 0 and code.count_accesses("LDGSTS")[load_bytes] > 8


@pytest.mark.parametrize("n_cols", [768, 7168])
def test_norm_backward_stores_four_columns_per_thread_with_float32_residual(n_cols):
    x, residual, weight = (
        torch.empty(shape, dtype=dtype, requires_grad=True)
        for shape, dtype in (
            ((4096, n_cols), torch.bfloat16),
            ((4096, n_cols), torch.float32),
            (n_cols, torch.float32),
        )
    )
    driver = compile_only_driver.install_driver("sm_90")
    with triton_ops.backend("triton"):
        outputs = triton_ops.add_rms_norm(x, residual, n_cols, weight)
    with driver.record_launches() as records:
        torch.autograd.backward(outputs, [torch.empty_like(out) for out in outputs])
    code = disassemble(records[0].binary.code)
    assert code.spilled_bytes == 0
    # Four elements are 8 bytes of the gradient of `x`, and 16 bytes of that of `residual`.
    assert code.count_accesses("STG")[8] > 0 and code.count_accesses("STG")[16] > 0


def test_norm_backward_distributes_small_batch_over_programs():
    assert record_launches(WORKLOADS["layer_norm"], 16, 4096)[1][0].grid[0] == 16
    assert len(record_launches(WORKLOADS["layer_norm"], 2, 4096)[1]) == 1
