"""Compares every element of a workload's outputs and gradients with plain PyTorch in float64."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ..backends import backend
from ..checks import FLOATS, FP8
from ..epilogue.quant_spec import Quant
from ..ops.cross_entropy.api import linear_cross_entropy
from ..ops.linear.api import quantized_linear
from ..ops.norm.api import add_layer_norm, add_rms_norm
from ..ops.quantize.api import fake_quantize, quantize
from .workloads import Workload, as_tuple

# The error of float32 arithmetic and of the approximate activations, as docs/numerics.md states it.
COMPUTE_ERROR = 1e-5
# These round an intermediate value to the input's dtype: the pre-norm sum, or a matmul's.
ROUNDS_INTERMEDIATES = (add_layer_norm, add_rms_norm, quantized_linear, linear_cross_entropy)
# The fraction of 8-bit values that may round the other way, without and with such a rounding.
MAX_MISMATCH_FRACTION = {False: 0.02, True: 0.1}
# Matmuls of 4096 x 4096 that delay a stream, for longer than the host needs to launch a workload.
DELAY_MATMUL_COUNT = 8


class AccuracyCase:
    """Seeded inputs of `workload`, its float64 results, and a tolerance for each element."""

    def __init__(
        self, workload: Workload, n_rows: int, n_cols: int, dtype: torch.dtype, device: str
    ) -> None:
        self.workload, self.n_cols = workload, n_cols
        self.rounds_intermediates = workload.function in ROUNDS_INTERMEDIATES
        self.intermediate_eps = torch.finfo(dtype).eps * self.rounds_intermediates
        # The CPU's generator gives every device the same inputs.
        torch.manual_seed(0)
        arguments = workload.make_tensors(n_rows, n_cols, dtype, "cpu")
        # The workload's arguments, followed by the gradient of each output if it has a backward.
        self.inputs = [tensor.to(device) for tensor in arguments.values()]
        self.trainable_names = [
            name
            for name, t in arguments.items()
            if workload.has_backward and t.dtype in FLOATS and workload.arguments[name].is_trainable
        ]
        with backend("torch"):
            self.arguments = dict(zip(arguments, self.inputs, strict=True))
            outputs = as_tuple(workload.bind(n_cols)(**self.arguments))
            if self.trainable_names:
                self.inputs += [torch.randn(t.shape).to(device, t.dtype) for t in outputs]
            dtype_options = workload.options.keys() & {"compute_dtype", "out_dtype"}
            self.expected = self.run(
                [t.double() if t.dtype in FLOATS else t for t in self.inputs],
                **dict.fromkeys(dtype_options, torch.float64),
            )
            self.boundary_error = self._compute_boundary_error()
        self.labels = [f"output {index}" for index in range(len(outputs))]
        self.labels += [f"the gradient of {name}" for name in self.trainable_names]
        self.dtypes = [t.dtype for t in outputs]
        self.dtypes += [arguments[name].dtype for name in self.trainable_names]

    def run(self, inputs: Sequence[Tensor], **options: torch.dtype) -> list[Tensor]:
        """Return the outputs and the gradients for `inputs`, ordered like `self.inputs`."""
        # New leaves, since autograd binds a leaf's gradient accumulator to the stream of its first
        # use, and a CUDA graph capture cannot synchronize with another stream.
        arguments = {
            name: tensor.detach().requires_grad_(name in self.trainable_names)
            for name, tensor in zip(self.workload.arguments, inputs, strict=False)
        }
        outputs = as_tuple(self.workload.bind(self.n_cols)(**arguments, **options))
        if not self.trainable_names:
            return list(outputs)
        leaves = [arguments[name] for name in self.trainable_names]
        gradients = torch.autograd.grad(outputs, leaves, inputs[len(arguments) :])
        return [*(output.detach() for output in outputs), *gradients]

    def _compute_boundary_error(self) -> Tensor | float:
        """Return the output error if each `x` on a rounding boundary rounds the other way."""
        options, arguments = self.workload.options, self.arguments
        if self.workload.function is fake_quantize:
            return _compute_boundary_steps(arguments["x"], options["quant"])
        if quant := options.get("input_quant"):
            weight = arguments["weight"].double() * arguments["scales"].double()
            return _compute_boundary_steps(arguments["x"], quant) @ weight.abs().T
        return 0.0

    def compute_tolerance(self, index: int) -> Tensor:
        """Return the largest error that rounding explains in each element of result `index`."""
        magnitude, dtype = self.expected[index].double().abs(), self.dtypes[index]
        absmax = magnitude.max().item()
        boundary_error = self.boundary_error if index == 0 else 0.0
        # A broadcast operand's gradient is a sum, whose error stays when its terms cancel.
        is_gradient = index >= len(self.labels) - len(self.trainable_names)
        term_count = self.expected[0].numel() / magnitude.numel() if is_gradient else 1
        tolerance = COMPUTE_ERROR * max(absmax, math.sqrt(term_count), 1)
        tolerance += 2 * self.intermediate_eps * absmax
        # An 8-bit reference is rounded too, so it can be a whole quantization step away.
        if dtype == torch.int8:
            rounding_error = torch.ones_like(magnitude)
        elif dtype in FP8:
            rounding_error = torch.finfo(dtype).eps * magnitude.clamp(min=torch.finfo(dtype).tiny)
        else:
            rounding_error = torch.finfo(dtype).eps / 2 * (magnitude + boundary_error)
        return rounding_error + tolerance + boundary_error

    def find_errors(self, results: Sequence[Tensor]) -> Iterator[str]:
        """Yield a message for each of `results`, from `run`, that differs from the reference."""
        for index, (actual, expected) in enumerate(zip(results, self.expected, strict=True)):
            label, dtype = self.labels[index], self.dtypes[index]
            if (actual.shape, actual.dtype) != (expected.shape, dtype):
                yield (
                    f"{label} is wrong: got {actual.dtype} {list(actual.shape)}, "
                    f"expected {dtype} {list(expected.shape)}"
                )
                continue
            actual, expected = actual.double(), expected.double()
            # Negated, so that a NaN counts as wrong.
            is_wrong = ~((actual - expected).abs() <= self.compute_tolerance(index))
            if wrong_indices := is_wrong.nonzero()[:1].tolist():
                first_index = tuple(wrong_indices[0])
                yield (
                    f"{label} is wrong in {int(is_wrong.sum())} of {actual.numel()} elements: "
                    f"at {list(first_index)} got {actual[first_index].item():.7g}, "
                    f"expected {expected[first_index].item():.7g}"
                )
            elif dtype.itemsize == 1:
                fraction = (actual != expected).double().mean().item()
                if fraction > MAX_MISMATCH_FRACTION[self.rounds_intermediates]:
                    yield f"{label} is wrong: {fraction:.1%} of its values round the other way"


def _compute_boundary_steps(x: Tensor, quant: Quant) -> Tensor:
    """Return the quantization step where `x` is on a rounding boundary, and 0 elsewhere."""
    x = x.double()
    static_quant = dataclasses.replace(quant, scales=quantize(x, quant).scales)
    lower, upper = (fake_quantize(x * (1 + sign * COMPUTE_ERROR), static_quant) for sign in (-1, 1))
    return (upper - lower).abs()


def _run_on_stream(case: AccuracyCase, stream: torch.cuda.Stream) -> list[Tensor]:
    """Run `case` on inputs that `stream` writes late, so a launch on another stream reads zeros."""
    inputs = [torch.zeros_like(tensor) for tensor in case.inputs]
    matrix = torch.ones(4096, 4096, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(DELAY_MATMUL_COUNT):
            torch.mm(matrix, matrix)
        for destination, source in zip(inputs, case.inputs, strict=True):
            destination.copy_(source)
        results = case.run(inputs)
    torch.cuda.synchronize()
    return results


def _run_in_cuda_graph(case: AccuracyCase, stream: torch.cuda.Stream) -> list[Tensor]:
    """Capture `case` on zeros and replay it on its inputs, to detect a launch outside the graph."""
    inputs = [torch.zeros_like(tensor) for tensor in case.inputs]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):  # which first synchronizes the device
        results = case.run(inputs)
    for destination, source in zip(inputs, case.inputs, strict=True):
        destination.copy_(source)
    graph.replay()
    torch.cuda.synchronize()  # before the graph and `inputs` are freed
    return results


def check_workload(
    workload: Workload, n_rows: int, n_cols: int, dtype: torch.dtype, device: str
) -> list[str]:
    """Return a message per incorrect result of `workload`. On a GPU, also check repeatability."""
    case = AccuracyCase(workload, n_rows, n_cols, dtype, device)
    with backend("triton"):
        results = case.run(case.inputs)
        errors = list(case.find_errors(results))
        if device != "cuda":
            return errors
        # The first rerun is also the warm-up that a capture needs on its stream.
        stream = torch.cuda.Stream()
        reruns = {"on another stream": _run_on_stream, "in a CUDA graph": _run_in_cuda_graph}
        return errors + [
            f"{label} differs from the first run when it is computed {context}"
            for context, rerun in reruns.items()
            for label, first, second in zip(case.labels, results, rerun(case, stream), strict=True)
            if not torch.allclose(first.double(), second.double(), rtol=0, atol=0, equal_nan=True)
        ]
