"""Workloads: the function calls that the compile tests, the sweep and the benchmarks cover."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..checks import FLOATS
from ..epilogue.quant_spec import Quant
from ..ops.bias_act.api import fused_bias_act, gated_act
from ..ops.cross_entropy.api import cross_entropy, linear_cross_entropy
from ..ops.dequantize.api import dequantize, fake_channel_wise_dequantize_max_abs
from ..ops.elementwise.api import fused_elemwise_activation
from ..ops.linear.api import quantized_linear
from ..ops.norm.api import add_layer_norm, add_rms_norm, layer_norm, layer_norm_with_stats, rms_norm
from ..ops.quantize.api import fake_quantize, quantize
from ..ops.rotary.api import apply_rotary_embedding
from ..ops.scale.api import scale


class Argument(NamedTuple):
    """A tensor argument, whose shape `axes` gives with one character per dimension.

    R is `n_rows`, N is `n_rows / 8`, C is `n_cols`, P is `2 * n_cols`, and a digit is that size.
    For a weight, Q is `n_cols / 4`, E is `n_cols / 8`, and G is the number of 128-column groups.
    For attention, G is the query heads, K the key heads, and D their width. H is a hidden size.
    """

    axes: str
    dtype: torch.dtype | None = None  # None for the dtype that the workload is run in
    is_trainable: bool = True
    is_transposed: bool = False  # whether its axes 1 and 2 are swapped in memory


_Arguments = dict[str, Argument]


class Workload(NamedTuple):
    """A public function with its tensor `arguments` and its other keyword `options`."""

    function: Callable[..., Any]
    arguments: _Arguments
    options: dict[str, Any]
    has_backward: bool = True

    def supports_width(self, n_cols: int) -> bool:
        if self.function is quantized_linear:  # whose weight is square
            return n_cols % 128 == 0 and n_cols <= 2**15
        if self.function is apply_rotary_embedding:
            return n_cols % 128 == 0
        quant = self.options.get("quant")
        return not quant or quant.per != "group" or n_cols % quant.group_size == 0

    def bind(self, n_cols: int) -> Callable[..., Any]:
        """Return the function with every argument bound except the tensors, for width `n_cols`."""
        is_norm = self.function.__name__.endswith("_norm")
        shape = {"normalized_shape": (n_cols,)} if is_norm else {}
        return functools.partial(self.function, **self.options, **shape)

    def make_tensors(
        self,
        n_rows: int,
        n_cols: int,
        dtype: torch.dtype = torch.bfloat16,
        device: str = "cpu",
        *,
        fill: bool = True,
        requires_grad: bool = False,
    ) -> dict[str, Tensor]:
        """Return random arguments. Without `fill` they are uninitialized, so any size is cheap."""
        sizes = {"R": n_rows, "C": n_cols, "P": 2 * n_cols, "N": -(-n_rows // 8)}
        sizes |= {"Q": n_cols // 4, "E": n_cols // 8, "G": n_cols // 128}
        sizes |= {"K": -(-n_cols // 512), "D": 128, "H": 64 * -(-n_cols // 2048)}
        tensors = {}
        for name, argument in self.arguments.items():
            shape = [sizes[axis] if axis in sizes else int(axis) for axis in argument.axes]
            tensor_dtype = argument.dtype or dtype
            if name == "residual":  # which is never narrower than the input
                tensor_dtype = torch.promote_types(tensor_dtype, dtype)
            tensor = torch.empty(shape, dtype=tensor_dtype, device=device)
            if argument.is_transposed:
                tensor = tensor.view(shape[0], shape[2], shape[1], -1).transpose(1, 2).detach()
            if tensor_dtype in FLOATS:
                std = sizes["H"] ** -0.5 if name == "linear_weight" else 1  # for logits near 1
                tensor = tensor.normal_(0, std) if fill else tensor
                tensor.requires_grad_(requires_grad and argument.is_trainable)
            elif name == "target":
                tensor.random_(n_cols)
            elif fill and tensor_dtype.is_floating_point:  # fp8, which has no `normal_`
                tensor.copy_(torch.randn(shape, device=device))
            elif fill:
                tensor.random_(-4, 5)
            tensors[name] = tensor
        return tensors

    def run_forward(
        self, n_rows: int, n_cols: int, dtype: torch.dtype, device: str, requires_grad: bool
    ) -> tuple[tuple[Tensor, ...], dict[str, Tensor]]:
        """Call the function on uninitialized tensors, and return its outputs and those tensors."""
        tensors = self.make_tensors(
            n_rows, n_cols, dtype, device, fill=False, requires_grad=requires_grad
        )
        return as_tuple(self.bind(n_cols)(**tensors)), tensors

    @staticmethod
    def run_backward(outputs: tuple[Tensor, ...], tensors: dict[str, Tensor]) -> None:
        """Compute the gradients of `tensors` from uninitialized gradients of `outputs`."""
        if leaves := [tensor for tensor in tensors.values() if tensor.requires_grad]:
            torch.autograd.grad(outputs, leaves, [torch.empty_like(output) for output in outputs])


def as_tuple(results: Any) -> tuple[Tensor, ...]:
    """Flatten `results` to a tuple of tensors. A `Quantized` contributes its values and scales."""
    return (results,) if isinstance(results, Tensor) else sum(map(as_tuple, results), ())


def _make_elementwise(x_axes: str, y_axes: str, *functors: str) -> Workload:
    arguments = {"x": Argument(x_axes), "y": Argument(y_axes)}
    return Workload(fused_elemwise_activation, arguments, {"functor_list": functors})


def _make_quantizing(
    function: Callable[..., Any], arguments: _Arguments, quant: Quant | None = None, **options: Any
) -> Workload:
    return Workload(function, arguments, {"quant": quant or Quant(), **options}, has_backward=False)


E4M3 = torch.float8_e4m3fn
_MATRIX, _VECTOR = Argument("RC"), Argument("C")
_FP32_VECTOR, _ROW_SCALES = Argument("C", torch.float32), Argument("R", torch.float32)
_TARGET = Argument("R", torch.int64)
_ACCUMULATOR = Argument("RC", torch.int32)
_DEQUANT_SCALES = {"dequant_scales": _FP32_VECTOR, "row_scales": _ROW_SCALES}
_INT8 = {"quant_scale": 0.25, "quant_max_bound": 127, "quant_min_bound": -127}
_FP8 = {"quant_scale": 0.25, "quant_max_bound": 448, "quant_min_bound": -448}
_BIASED = {"x": _MATRIX, "bias": _VECTOR}
_PACKED = {"x": Argument("RP"), "bias": Argument("P")}
_GATE_UP = {"gate": _MATRIX, "up": _MATRIX}
_WEIGHTED = {"input": _MATRIX, "weight": _VECTOR}
_AFFINE = {**_WEIGHTED, "bias": _VECTOR}

WORKLOADS = {
    "bias_gelu": Workload(fused_bias_act, _BIASED, {}),
    "bias_gelu_int8": Workload(fused_bias_act, _BIASED, _INT8, has_backward=False),
    "bias_gelu_fp8": Workload(fused_bias_act, _BIASED, _FP8, has_backward=False),
    "bias_swiglu": Workload(fused_bias_act, _PACKED, {"act_method": "swiglu"}),
    "gated_gelu_tanh": Workload(gated_act, _GATE_UP, {"act_method": "gelu_tanh"}),
    "gated_silu": Workload(gated_act, _GATE_UP, {"act_method": "silu"}),
    # The operator's highest register usage.
    "geglu_every_operand": Workload(
        fused_bias_act,
        {
            **_PACKED,
            "dequant_scales": Argument("P", torch.float32),
            "shift": _VECTOR,
            "smooth": _VECTOR,
            "row_scales": _ROW_SCALES,
        },
        {"act_method": "geglu"},
    ),
    "layer_norm": Workload(layer_norm, _AFFINE, {}),
    "layer_norm_with_stats": Workload(
        layer_norm_with_stats, {"x": _MATRIX, "scale": _FP32_VECTOR, "bias": _FP32_VECTOR}, {}
    ),
    "rms_norm": Workload(rms_norm, _WEIGHTED, {"eps": 1e-6}),
    "add_rms_norm": Workload(add_rms_norm, {**_WEIGHTED, "residual": _MATRIX}, {"eps": 1e-6}),
    "add_layer_norm": Workload(
        add_layer_norm,
        {**_AFFINE, "residual": Argument("RC", torch.float32), "input_bias": _VECTOR},
        {},
    ),
    "quantize_token": _make_quantizing(quantize, {"x": _MATRIX}),
    "quantize_tensor_fp8": _make_quantizing(quantize, {"x": _MATRIX}, Quant(E4M3, "tensor")),
    "bias_gelu_token": _make_quantizing(fused_bias_act, _BIASED),
    "gated_silu_group_fp8": _make_quantizing(gated_act, _GATE_UP, Quant(E4M3, "group")),
    # The operation between the two int8 matmuls of a SmoothQuant MLP, and the one after them.
    "int32_gelu_token": _make_quantizing(
        fused_bias_act,
        {"x": _ACCUMULATOR, "bias": _FP32_VECTOR, **_DEQUANT_SCALES, "smooth": _FP32_VECTOR},
        compute_dtype="bf16",
    ),
    "int32_add_rms_norm_token": _make_quantizing(
        add_rms_norm,
        {"input": _ACCUMULATOR, "weight": _VECTOR, "residual": _MATRIX, **_DEQUANT_SCALES},
        eps=1e-6,
    ),
    "layer_norm_token": _make_quantizing(layer_norm, _AFFINE),
    "rms_norm_group_fp8": _make_quantizing(rms_norm, _WEIGHTED, Quant(E4M3, "group"), eps=1e-6),
    "fake_quantize_token": Workload(fake_quantize, {"x": _MATRIX}, {"quant": Quant()}),
    "dequantize_token": Workload(
        dequantize,
        {"values": Argument("RC", torch.int8), "scales": Argument("R1", torch.float32)},
        {"out_dtype": torch.bfloat16},
        has_backward=False,
    ),
    "relu_add": _make_elementwise("RC", "RC", "relu", "elementwise_add"),
    "gelu_add_row": _make_elementwise("RC", "C", "gelu", "elementwise_add"),
    "mul_sigmoid_column": _make_elementwise("RC", "R1", "elementwise_mul", "sigmoid"),
    "relu_add_channel": _make_elementwise("N8C", "81", "relu", "elementwise_add"),
    "mul_tanh_scalar": _make_elementwise("RC", "1", "elementwise_mul", "tanh"),
    "scale": Workload(scale, {"x": _MATRIX}, {"scale": 1.5, "bias": 0.5}),
    "cross_entropy": Workload(cross_entropy, {"input": _MATRIX, "target": _TARGET}, {}),
    "linear_cross_entropy": Workload(
        linear_cross_entropy,
        {"input": Argument("RH"), "linear_weight": Argument("CH"), "target": _TARGET},
        {},
    ),
    "rotary_embedding": Workload(
        apply_rotary_embedding,
        {
            "query": Argument("1GRD", is_transposed=True),
            "key": Argument("1KRD", is_transposed=True),
            **dict.fromkeys(("cos", "sin"), Argument("1RD", is_trainable=False)),
        },
        {},
    ),
    "dequantize_int8": Workload(
        fake_channel_wise_dequantize_max_abs,
        {"x": Argument("RC", torch.int8), "scales": Argument("R")},
        {},
    ),
}


def _make_linear(weight: Argument, scales: str, zero_points: str = "", **options: Any) -> Workload:
    arguments = {"x": _MATRIX, "weight": weight, "scales": Argument(scales)}
    arguments |= {"zero_points": Argument(zero_points, torch.int32)} if zero_points else {}
    return Workload(quantized_linear, arguments, options, has_backward=False)


# The sweep covers these too. layers.py benchmarks them, since the weight dominates their time.
LAYERS = {
    "w8a8": _make_linear(Argument("CC", torch.int8), "C1", input_quant=Quant()),
    "fp8": _make_linear(Argument("CC", E4M3), "C1", input_quant=Quant(E4M3)),
    "w8a16": _make_linear(Argument("CQ", torch.int32), "C1"),
    "w4a16": _make_linear(Argument("CE", torch.int32), "CG", bits=4),
    "w4a16_asym": _make_linear(Argument("CE", torch.int32), "CG", "EG", bits=4),
}
