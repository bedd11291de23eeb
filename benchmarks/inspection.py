"""Records a workload's launches with the compile-only driver, and analyzes their machine code."""

from collections.abc import Sequence

import torch

from triton_ops.backends import backend
from triton_ops.benchmark.workloads import Workload
from triton_ops.tuning import compile_only_driver
from triton_ops.tuning.compile_only_driver import LaunchRecord
from triton_ops.tuning.machine_code import disassemble


def record_launches(
    workload: Workload,
    n_rows: int,
    n_cols: int,
    dtype: torch.dtype = torch.bfloat16,
    target: str = "sm_90",
) -> tuple[list[LaunchRecord], list[LaunchRecord]]:
    """Return the launches of the forward pass of `workload`, and of its backward pass if any."""
    driver = compile_only_driver.install_driver(target)
    with backend("triton"), driver.record_launches() as forward:
        outputs, tensors = workload.run_forward(n_rows, n_cols, dtype, "cpu", workload.has_backward)
    with driver.record_launches() as backward:
        workload.run_backward(outputs, tensors)
    return forward, backward


def count_elements_per_thread(record: LaunchRecord) -> float:
    """Return the register-resident elements per thread in the launch `record`, on NVIDIA."""
    arguments, (num_warps, *_) = record.named_arguments, record.metadata
    if "TILE_HEADS" in arguments:
        n_tiles, head_width = arguments["TILE_HEADS"], 2 * arguments["TILE_PAIRS"]
        tile_elements = arguments["TILE_TOKENS"] * (head_width + arguments["TILE_UNROTATED"])
    else:
        n_tiles = arguments.get("TILES_PER_ROW") or arguments.get("N_TILES", 1)
        tile_elements = arguments["TILE_ROWS"] * arguments["TILE_COLS"]
    return n_tiles * tile_elements / (32 * num_warps)


def count_instructions_per_element(record: LaunchRecord) -> float:
    n_instructions = _count_hot_instructions(disassemble(record.binary.code).listing)
    return n_instructions / count_elements_per_thread(record)


def _count_hot_instructions(listing: Sequence[tuple[str, ...]]) -> int:
    """Count the instructions in `listing`, excluding the cold paths that only rare values reach.

    Those are the code that ptxas moves past the last exit, and a norm's recomputation of its row
    statistics, recognized as a range that a branch can skip and that reduces without memory access.
    """
    opcodes = {int(address, 16): opcode for address, _, opcode, _ in listing}
    for branch_address, predicate, opcode, operands in listing:
        if opcode.startswith("BRA") and (predicate or "," in operands):
            skipped = range(int(branch_address, 16) + 16, int(operands.split()[-1], 16), 16)
            names = {opcodes.get(address, "").partition(".")[0] for address in skipped}
            if "SHFL" in names and not names & {"LDG", "LDGSTS", "STG"}:
                opcodes = {address: op for address, op in opcodes.items() if address not in skipped}
    last_exit = max(address for address, opcode in opcodes.items() if opcode == "EXIT")
    return sum(address <= last_exit for address in opcodes)
