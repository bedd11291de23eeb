"""GPU time of quantized layers and of a bfloat16 `nn.Linear`, in eager mode and CUDA graphs."""

import copy
import functools
import importlib.util
import itertools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import nn

from ..nn import QuantizedLinear
from ..nn.schemes import SCHEMES
from . import baselines, timing
from .report import Row, describe_error

# (in_features, out_features) of the MLP layers of 8B and 70B models.
SHAPES = ((4096, 14336), (14336, 4096), (8192, 28672), (28672, 8192))


def list_cases(names: Sequence[str]) -> list[tuple[str, int, int, int]]:
    """Return the arguments of `measure_case`, which do not depend on the workloads `names`."""
    cases = itertools.product((1, 16, 64, 256, 2048), SHAPES, SCHEMES)
    return [(scheme, n_rows, *shape) for n_rows, shape, scheme in cases]


@torch.no_grad()
def measure_case(scheme: str, n_rows: int, n_inputs: int, n_outputs: int) -> Iterator[Row]:
    """Yield the time of a float layer, and of each implementation of `scheme`, on `n_rows`."""
    device = timing.get_device()
    linear = nn.Linear(n_inputs, n_outputs, bias=False, device=device, dtype=torch.bfloat16)
    x = torch.randn(n_rows, n_inputs, device=device, dtype=torch.bfloat16)
    factories: dict[str, Callable[[], nn.Module]] = {
        "eager": lambda: copy.deepcopy(linear),
        "ours": lambda: QuantizedLinear.from_linear(linear, scheme),
    }
    if importlib.util.find_spec("torchao"):
        factories["torchao"] = lambda: baselines.quantize_with_torchao(linear, scheme)
    name = f"{scheme} to {n_outputs}"
    case = {"workload": name, "pass": "forward", "rows": n_rows, "columns": n_inputs}
    n_sets = timing.count_buffer_sets(linear.weight.nbytes // 4, device)
    for label, make_layer in factories.items():
        try:
            steps = [functools.partial(make_layer(), x) for _ in range(n_sets)]
            row: Row = {"GPU us": timing.measure_gpu_time(steps, device)}
            row |= timing.measure_wall_times({"wall us": steps[0]}, 20, 5, device)
        except Exception as error:  # a baseline's failure is reported as a result
            row = {"error": describe_error(error)}
        yield {**case, "contender": label, **row}
