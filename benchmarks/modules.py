"""Host microseconds per call of each module, measured as in the host section. No GPU time."""

import copy
import functools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn

import triton_ops
from triton_ops.benchmark.report import Row
from triton_ops.benchmark.timing import INFERENCE, TRAINING, make_step, measure_wall_times
from triton_ops.nn.schemes import SCHEMES
from triton_ops.tuning import compile_only_driver

WIDTH = 128


class Mlp(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.act = nn.Linear(WIDTH, WIDTH), nn.GELU()

    def forward(self, x: Tensor) -> Tensor:
        return self.act(self.first(x))


class GatedMlp(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gate, self.up, self.down = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(3))
        self.act = nn.SiLU()

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.act(self.gate(x)) * self.up(x))


def _make_patched_pair(module: nn.Module) -> tuple[nn.Module, nn.Module]:
    return triton_ops.patch(copy.deepcopy(module)), module


def _make_quantized_pair(scheme: str) -> tuple[nn.Module, nn.Module]:
    linear = nn.Linear(WIDTH, WIDTH)
    return triton_ops.nn.QuantizedLinear.from_linear(linear, scheme), linear


# Each function returns this package's module and the PyTorch module that it replaces.
PAIR_FACTORIES: dict[str, Callable[[], tuple[nn.Module, nn.Module]]] = {
    "LayerNorm": lambda: (triton_ops.nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)),
    "RMSNorm": lambda: (triton_ops.nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)),
    "BiasAct": lambda: (triton_ops.nn.BiasAct(WIDTH), nn.GELU()),
    **{scheme: functools.partial(_make_quantized_pair, scheme) for scheme in SCHEMES},
    "patched LayerNorm": lambda: _make_patched_pair(nn.LayerNorm(WIDTH)),
    "patched MLP": lambda: _make_patched_pair(Mlp()),
    "patched gated MLP": lambda: _make_patched_pair(GatedMlp()),
}


def list_cases(names: Sequence[str]) -> list[tuple[str, str]]:
    cases = [(name, mode) for name in PAIR_FACTORIES for mode in (INFERENCE, TRAINING)]
    return [(name, mode) for name, mode in cases if name not in SCHEMES or mode == INFERENCE]


def measure_case(name: str, mode: str, n_calls: int = 200, n_rounds: int = 15) -> Iterator[Row]:
    compile_only_driver.install_driver("sm_90")
    torch.set_num_threads(1)
    torch.compiler.reset()
    ours, baseline = (module.requires_grad_(mode == TRAINING) for module in PAIR_FACTORIES[name]())
    tensors = {"x": torch.randn(2, WIDTH, requires_grad=mode == TRAINING)}
    implementations = {
        "ours": lambda x: ours(x),
        "PyTorch's": lambda x: baseline(x),
        "ours, compiled": torch.compile(lambda x: ours(x), fullgraph=True),
        "PyTorch's, compiled": torch.compile(lambda x: baseline(x), fullgraph=True),
    }
    # As by default on a GPU, compiled code uses the Triton kernels only for a quantized layer.
    row: Row = {"workload": name, "pass": mode}
    for suffix, backend in (
        ("", "triton"),
        (", compiled", "triton" if name in SCHEMES else "auto"),
    ):
        labels = ["ours" + suffix, "PyTorch's" + suffix]
        with triton_ops.backend(backend):
            steps = {label: make_step(implementations[label], tensors) for label in labels}
            row |= measure_wall_times(steps, n_calls, n_rounds)
    yield row
