"""Host microseconds per call, on 2 x 128 CPU tensors with the compile-only driver. No GPU time."""

from collections.abc import Iterator

import torch

import triton_ops
from triton_ops.benchmark import baselines
from triton_ops.benchmark.report import Row
from triton_ops.benchmark.timing import TRAINING, list_passes, make_step, measure_wall_times
from triton_ops.benchmark.workloads import WORKLOADS
from triton_ops.tuning import compile_only_driver

list_cases = list_passes


def measure_case(name: str, mode: str, n_calls: int = 200, n_rounds: int = 25) -> Iterator[Row]:
    compile_only_driver.install_driver("sm_90")
    torch.set_num_threads(1)
    tensors = WORKLOADS[name].make_tensors(2, 128, requires_grad=mode == TRAINING)
    functions = baselines.make_implementations(name, 128)
    with triton_ops.backend("triton"):
        steps = {label: make_step(function, tensors) for label, function in functions.items()}
        times = measure_wall_times(steps, n_calls, n_rounds)
    labels = [label for label in ("torch.compile", "Liger") if label in times]
    ratios = {f"ours / {label}": times["ours"] / times[label] for label in labels}
    yield {"workload": name, "pass": mode, **times, **ratios}
