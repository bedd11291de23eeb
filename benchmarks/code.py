"""Statistics of the sm_90 machine code for bfloat16: the worst over widths from 64 to 131072."""

from collections.abc import Iterator, Sequence

from triton_ops.benchmark.report import Row
from triton_ops.benchmark.workloads import WORKLOADS
from triton_ops.tuning.compile_only_driver import LaunchRecord
from triton_ops.tuning.machine_code import disassemble

from .inspection import count_instructions_per_element, record_launches

# Instructions are counted at the first width.
WIDTHS = (4096, 64, 128, 256, 768, 1000, 11008, 65536, 131072)
N_ELEMENTS = 2**25


def _describe_launches(records_by_width: Sequence[list[LaunchRecord]]) -> Row:
    """Return the worst resource usage of one pass. The first launch is its main kernel."""
    kernels = [disassemble(r.binary.code) for records in records_by_width for r in records]
    main_kernels = [disassemble(records[0].binary.code) for records in records_by_width]
    return {
        "launches": max(map(len, records_by_width)),
        "instructions per element at 4096": count_instructions_per_element(records_by_width[0][0]),
        "registers": max(code.registers for code in kernels),
        "spilled bytes": max(code.spilled_bytes for code in kernels),
        "load bytes": min(max(code.count_loads()) for code in main_kernels),
    }


def list_cases(names: Sequence[str]) -> list[tuple[str]]:
    """`linear_cross_entropy` has the kernels of `cross_entropy`, and its matmuls would execute."""
    return [(name,) for name in names if name != "linear_cross_entropy"]


def measure_case(name: str, widths: Sequence[int] = WIDTHS) -> Iterator[Row]:
    widths = list(filter(WORKLOADS[name].supports_width, widths))
    recorded = [record_launches(WORKLOADS[name], N_ELEMENTS // width, width) for width in widths]
    for mode, *records_by_width in zip(("forward", "backward"), *recorded, strict=True):
        if records_by_width[0]:
            yield {"workload": name, "pass": mode, **_describe_launches(records_by_width)}
