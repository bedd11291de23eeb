"""Time of the PyTorch backend on one CPU thread, relative to the eager baseline."""

from collections.abc import Iterator

import torch

import triton_ops
from triton_ops.benchmark import baselines
from triton_ops.benchmark.report import Row
from triton_ops.benchmark.timing import TRAINING, list_passes, make_step, measure_wall_times
from triton_ops.benchmark.workloads import WORKLOADS

INPUTS = ((torch.float32, 1024, 1536), (torch.bfloat16, 1024, 1536), (torch.float32, 8, 768))


list_cases = list_passes


def measure_case(name: str, mode: str, n_rounds: int = 15) -> Iterator[Row]:
    torch.set_num_threads(1)
    workload = WORKLOADS[name]
    row: Row = {"workload": name, "pass": mode}
    for dtype, n_rows, n_cols in INPUTS:
        tensors = workload.make_tensors(n_rows, n_cols, dtype, requires_grad=mode == TRAINING)
        functions = {"ours": workload.bind(n_cols), "eager": baselines.EAGER_BASELINES[name]}
        with triton_ops.backend("torch"):
            steps = {label: make_step(function, tensors) for label, function in functions.items()}
            times = measure_wall_times(steps, max(400 // n_rows, 2), n_rounds)
        column = f"{str(dtype).removeprefix('torch.')}, {n_rows} x {n_cols}"
        row[column] = times["ours"] / times["eager"]
    yield row
