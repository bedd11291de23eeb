"""Untuned shapes, layouts and dtypes, on sm_90 with the compile-only driver. No GPU time."""

import collections
import functools
import itertools
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import triton
from torch import Tensor
from torch.utils._pytree import tree_leaves

from triton_ops.benchmark.report import Row
from triton_ops.benchmark.timing import Step, measure_wall_time
from triton_ops.benchmark.workloads import WORKLOADS, as_tuple
from triton_ops.runtime.plans import clear_plan_caches
from triton_ops.tuning import compile_only_driver
from triton_ops.tuning.compile_only_driver import LaunchRecord
from triton_ops.tuning.machine_code import disassemble

from .inspection import count_instructions_per_element

# Every public function that has its own kernel, and each kind of broadcast.
SURVEYED_WORKLOADS = (
    "bias_gelu", "bias_swiglu", "gated_silu", "layer_norm", "layer_norm_with_stats", "rms_norm",
    "add_layer_norm", "add_rms_norm", "gelu_add_row", "mul_sigmoid_column", "scale",
    "dequantize_int8", "dequantize_token", "quantize_token", "fake_quantize_token",
    "bias_gelu_token", "layer_norm_token",
)  # fmt: skip
ROW_COUNTS, WIDTHS = (1, 7, 300, 50000), (8, 100, 1000, 4097, 14336, 50257, 262144)
MAX_ELEMENTS = 2**30  # limits the virtual memory to what any machine can allocate
VIEWS: dict[str, Callable[[Tensor], Tensor]] = {
    "contiguous": lambda t: t,
    "transposed": lambda t: t.new_empty(t.shape[::-1]).T,
    "sliced": lambda t: t.new_empty(len(t), 2 * t.shape[1])[:, : t.shape[1]],
    "misaligned": lambda t: t.new_empty(t.numel() + 1)[1:].view(t.shape),
}
# 1 if higher is worse, else -1. The last four apply only to inputs that could saturate a GPU.
METRICS = {
    "host us": 1, "new row count, in warm calls": 1, "first call s": 1, "launches": 1,
    "bytes / least": 1, "partial sums / least": 1, "registers": 1, "spilled bytes": 1,
    "instructions per element": 1, "load bytes": -1, "% idle lanes": 1,
    "programs per multiprocessor": -1,
}  # fmt: skip


def list_cases(names: Sequence[str]) -> list[tuple[str, int, int, str, str]]:
    shapes = [s for s in itertools.product(ROW_COUNTS, WIDTHS) if math.prod(s) <= MAX_ELEMENTS]
    inputs = [(*shape, "bfloat16", "contiguous") for shape in (*shapes, (10**6, 8), (3, 2**22))]
    inputs += [(3000, 1000, "bfloat16", view) for view in list(VIEWS)[1:]]
    inputs += [(300, 4097, dtype, "contiguous") for dtype in ("float16", "float32", "float64")]
    return [(name, *case) for name in names if name in SURVEYED_WORKLOADS for case in inputs]


def _describe_traffic(records: Sequence[LaunchRecord]) -> Row:
    """Estimate the memory traffic of `records` from their tensors and their passes over a row."""
    partials = [t for record in records for t in record.named_arguments.get("partials_ptrs", ())]
    partial_bytes = {id(tensor): tensor.nbytes for tensor in partials}
    tensor_bytes, accessed_bytes = {}, 0
    for record in records:
        arguments = record.named_arguments
        mode = arguments.get("REDUCTION_MODE", "")
        n_passes = 2 + bool(arguments.get("GROUP_COLS")) if mode == "multi_pass" else 1
        unused_pointer = {"statistics": "out_ptr", "normalize": "summed_ptr"}.get(mode)
        for name in arguments.keys() - {unused_pointer}:
            n_accesses = n_passes if name in ("x_ptr", "residual_ptr") else 1
            for tensor in tree_leaves(arguments[name]):
                if isinstance(tensor, Tensor) and id(tensor) not in partial_bytes:
                    tensor_bytes[tensor.data_ptr()] = tensor.nbytes
                    accessed_bytes += tensor.nbytes * n_accesses
    min_bytes = sum(tensor_bytes.values())
    return {
        "bytes / least": accessed_bytes / min_bytes,
        "partial sums / least": 2 * sum(partial_bytes.values()) / min_bytes,
    }


def _describe_launches(records: Sequence[LaunchRecord], is_large: bool) -> Row:
    """Return the static metrics of `records`, and if `is_large`, those of the main kernel."""
    kernels = [disassemble(record.binary.code) for record in records]
    row: Row = {"launches": len(records), **_describe_traffic(records)}
    row["registers"] = max(code.registers for code in kernels)
    row["spilled bytes"] = max(code.spilled_bytes for code in kernels)
    if is_large:
        launch = [record for record in records if record.binary.name != "add_partial_sums"][-1]
        arguments, loads = launch.named_arguments, disassemble(launch.binary.code).count_loads()
        tile_cols = arguments.get("TILES_PER_ROW", 1) * arguments["TILE_COLS"]
        dimensions = (arguments["n_rows"], arguments["TILE_ROWS"]), (arguments["n_cols"], tile_cols)
        utilization = math.prod(size / (size + -size % tile) for size, tile in dimensions)
        row["instructions per element"] = count_instructions_per_element(launch)
        row["load bytes"] = max(loads, key=lambda size: size * loads[size])
        row["% idle lanes"] = 100 * (1 - utilization)
        row["programs per multiprocessor"] = launch.grid[0] / compile_only_driver.TARGETS["sm_90"]
    return row


def _make_steps(name: str, n_rows: int, n_cols: int, dtype: str, view: str) -> dict[str, Step]:
    """Return the steps of workload `name`, to run in order. "prepare" builds the autograd graph."""
    workload = WORKLOADS[name]
    tensors = workload.make_tensors(n_rows, n_cols, getattr(torch, dtype), fill=False)
    tensors = {key: VIEWS[view](t) if t.ndim == 2 else t for key, t in tensors.items()}
    forward = functools.partial(workload.bind(n_cols), **tensors)
    if not workload.has_backward:
        return {"forward": forward}
    leaves = {k: t.detach().requires_grad_() for k, t in tensors.items() if t.is_floating_point()}
    graph: dict[str, Any] = {"inputs": list(leaves.values())}

    def build_graph() -> None:
        graph["outputs"] = as_tuple(forward(**leaves))
        graph["grad_outputs"] = [torch.empty_like(output) for output in graph["outputs"]]

    def run_backward() -> None:
        torch.autograd.grad(**graph, retain_graph=True)

    return {"forward": forward, "prepare": build_graph, "backward": run_backward}


def measure_case(name: str, n_rows: int, n_cols: int, dtype: str, view: str) -> Iterator[Row]:
    driver = compile_only_driver.install_driver("sm_90")
    rows: dict[str, Row] = {}
    steps = _make_steps(name, n_rows, n_cols, dtype, view)
    for mode, step in steps.items():
        with driver.record_launches() as records, triton.knobs.compilation.scope():
            triton.knobs.compilation.always_compile = True  # bypasses the disk cache
            first_call_seconds = measure_wall_time(step) / 1e6
        if mode != "prepare" and records:
            rows[mode] = _describe_launches(records, n_rows * n_cols >= 2**21)
            if first_call_seconds > 0.02:  # otherwise an earlier case has compiled the kernels
                rows[mode]["first call s"] = first_call_seconds

    # A larger CPU output is allocated as new pages from the OS, a cost that a GPU output lacks.
    if n_rows * n_cols <= 2**15:
        for mode, row in rows.items():
            row["host us"] = statistics.median(measure_wall_time(steps[mode]) for _ in range(50))
        clear_plan_caches()  # an earlier case may have planned the following row counts
        cold_times = collections.defaultdict(list)
        for new_n_rows in range(n_rows + 1, n_rows + 10):
            for mode, step in _make_steps(name, new_n_rows, n_cols, dtype, view).items():
                cold_times[mode].append(measure_wall_time(step))
        for mode, row in rows.items():
            cold_time = statistics.median(cold_times[mode])
            row["new row count, in warm calls"] = cold_time / row["host us"]

    description = f"{n_rows} x {n_cols} {dtype} {view}"
    for mode, row in rows.items():
        yield {"workload": name, "pass": mode, "input": description, **row}
