"""Times steps on the host and on the GPU. A step is a function without arguments."""

import functools
import statistics
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .baselines import Implementation
from .workloads import WORKLOADS, as_tuple

Step = Callable[[], object]
Timer = Callable[[], float]
MAX_BUFFER_SETS = 64
INFERENCE, TRAINING = "forward", "forward+backward"


def get_device() -> torch.device:
    """Return the current GPU, or the CPU for a dry run."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def list_passes(names: Sequence[str]) -> list[tuple[str, str]]:
    """Return `(name, mode)` for each mode that each of the workloads `names` supports."""
    passes = [(name, mode) for name in names for mode in (INFERENCE, TRAINING)]
    return [(n, mode) for n, mode in passes if mode == INFERENCE or WORKLOADS[n].has_backward]


def make_step(function: Implementation, tensors: dict[str, Tensor]) -> Step:
    """Return a step that calls `function`, and its backward if any of `tensors` requires grad."""
    if not (leaves := [tensor for tensor in tensors.values() if tensor.requires_grad]):
        return functools.partial(function, **tensors)
    grad_outputs = [torch.randn_like(output) for output in as_tuple(function(**tensors))]
    return lambda: torch.autograd.grad(function(**tensors), leaves, grad_outputs)


def measure_wall_time(*steps: Step, device: torch.device | None = None) -> float:
    """Run `steps` in order, and return the mean microseconds per step, synchronizing `device`."""
    synchronize = torch.get_device_module(device or "cpu").synchronize
    synchronize()
    start = time.perf_counter()
    for step in steps:
        step()
    synchronize()
    return (time.perf_counter() - start) * 1e6 / len(steps)


def measure_wall_times(
    steps: dict[str, Step], n_calls: int, n_rounds: int, device: torch.device | None = None
) -> dict[str, float]:
    """Return the median microseconds per call of each of `steps`, over `n_rounds` of `n_calls`.

    The steps are interleaved, so that background load affects them all. A warm-up round is added.
    """
    samples: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(1 + n_rounds):
        for name, step in steps.items():
            samples[name].append(measure_wall_time(*[step] * n_calls, device=device))
    return {name: statistics.median(times[1:]) for name, times in samples.items()}


def count_buffer_sets(n_bytes: int, device: torch.device) -> int:
    """Return how many buffer sets of `n_bytes` evict each other from the L2 cache of `device`.

    Inputs so small that `MAX_BUFFER_SETS` of them fit are latency-bound, whether cached or not.
    """
    if device.type != "cuda":
        return 1
    l2_bytes = torch.cuda.get_device_properties(device).L2_cache_size
    return min(max(-(-4 * l2_bytes // n_bytes), 2), MAX_BUFFER_SETS)


def make_timer(steps: Sequence[Step], device: torch.device) -> Timer:
    """Return a function that runs `steps` on `device` and returns the microseconds per step."""
    if device.type != "cuda":  # the interpreter or a dry run, whose times do not predict a GPU's
        return functools.partial(measure_wall_time, *steps)

    steps[0]()  # compiles and loads the kernels
    graph = torch.cuda.CUDAGraph()
    # Another thread, such as a data loader's, may use the GPU during the capture.
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        # Keeping the results alive gives each step separate output buffers.
        results = [step() for step in steps]

    def time_replays() -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        graph.replay()  # keeps the GPU busy while the host queues the timed replays
        start.record()
        for _ in range(3):
            graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) * 1000 / (3 * len(results))

    return time_replays


def measure_gpu_time(steps: Sequence[Step], device: torch.device) -> float:
    """Return the median microseconds per step in a CUDA graph of `steps`, without host time."""
    timer = make_timer(steps, device)
    return statistics.median(timer() for _ in range(5))
