"""GPU time in bfloat16. GB/s counts each input and output once, for every implementation."""

import contextlib
import functools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from . import baselines, memory, timing
from .report import Row, describe_error
from .timing import TRAINING, make_step
from .workloads import WORKLOADS

# In order of priority, because a time budget may skip the last ones.
SHAPES = (
    (32768, 4096), (256, 4096), (1, 4096), (8192, 11008), (4096, 768), (32, 14336),
    (16384, 1000), (2048, 4097), (512, 50257),
)  # fmt: skip


def list_cases(
    names: Sequence[str], shapes: Sequence[tuple[int, int]] = SHAPES
) -> list[tuple[str, str, int, int]]:
    """Return the arguments of `measure_case` for the workloads `names` at `shapes`."""
    cases = [(name, mode, *shape) for shape in shapes for name, mode in timing.list_passes(names)]
    return [case for case in cases if WORKLOADS[case[0]].supports_width(case[3])]


def _make_tensors(name: str, mode: str, n_rows: int, n_cols: int) -> dict[str, Tensor]:
    workload, device = WORKLOADS[name], timing.get_device().type
    return workload.make_tensors(n_rows, n_cols, device=device, requires_grad=mode == TRAINING)


def precompile_case(name: str, mode: str, n_rows: int, n_cols: int) -> None:
    """Run each implementation of workload `name` once, to fill the compilers' disk caches."""
    for function in baselines.make_implementations(name, n_cols).values():
        with contextlib.suppress(Exception):  # `measure_case` gets the same error, and reports it
            make_step(function, _make_tensors(name, mode, n_rows, n_cols))()


def measure_case(name: str, mode: str, n_rows: int, n_cols: int) -> Iterator[Row]:
    """Yield the time and memory of a plain copy and of each implementation of workload `name`."""
    device = timing.get_device()
    make_tensors = functools.partial(_make_tensors, name, mode, n_rows, n_cols)
    n_bytes = memory.compute_min_traffic(WORKLOADS[name].bind(n_cols), make_tensors())
    n_sets = timing.count_buffer_sets(n_bytes, device)
    # A copy with the same memory traffic: half of it reads, and half writes.
    sources = torch.randint(256, (n_sets, n_bytes // 32 * 16), dtype=torch.uint8, device=device)
    copy_time = timing.measure_gpu_time([source.clone for source in sources], device)
    del sources

    def describe_speed(time: float) -> Row:
        return {"GPU us": time, "GB/s": n_bytes / time / 1e3, "% of copy": 100 * copy_time / time}

    rows, first_steps = {"copy": describe_speed(copy_time)}, {}
    for label, function in baselines.make_implementations(name, n_cols).items():
        try:
            # New tensors for each implementation, because Liger's backward overwrites its inputs.
            steps = [make_step(function, make_tensors()) for _ in range(n_sets)]
            rows[label] = describe_speed(timing.measure_gpu_time(steps, device))
            rows[label]["saved MB"] = memory.count_saved_bytes(function, make_tensors()) / 1e6
            if device.type == "cuda":
                rows[label]["peak MB"] = memory.measure_peak_bytes(steps[0]) / 1e6
            first_steps[label] = steps[0]
        except Exception as error:  # a baseline's failure is reported as a result
            rows[label] = {"error": describe_error(error)}

    n_calls = max(min(int(2000 / copy_time), 50), 3)
    for label, wall_time in timing.measure_wall_times(first_steps, n_calls, 5, device).items():
        rows[label]["wall us"] = wall_time
    case = {"workload": name, "pass": mode, "rows": n_rows, "columns": n_cols}
    yield from ({**case, "contender": label, **row} for label, row in rows.items())
