"""Test cases for the shared tests. Add a case here to run those tests on a new operator."""

from typing import NamedTuple

import pytest
import torch

import triton_ops

from . import oracles
from .compare import as_tuple


class Case(NamedTuple):
    name: str  # the function's name in both `triton_ops` and `oracles`
    # Axis codes per tensor: "*" is `row_shape`, "C" is `n_cols`, "P" is 2 * `n_cols`, "1" is 1.
    axes: dict[str, str]
    attributes: dict

    @property
    def is_pointwise(self):
        """Whether the operator is pointwise, so that its output may keep the input's layout."""
        return self.name.endswith(("activation", "scale", "max_abs"))

    def __call__(self, **tensors):
        """Call the `triton_ops` function on `tensors` and return its outputs as a flat tuple."""
        inferred_kwargs = (
            {"normalized_shape": tensors["input"].shape[-1:]} if "input" in tensors else {}
        )
        if self.name == "dequantize":
            inferred_kwargs = {"out_dtype": tensors["values"].dtype}
        function = getattr(triton_ops, self.name)
        tensors = {**self.make_frozen_weights(tensors), **tensors}
        return as_tuple(function(**tensors, **self.attributes, **inferred_kwargs))

    def make_frozen_weights(self, tensors):
        """Return a square, non-trainable weight and its scales for `quantized_linear`, else {}."""
        if self.name != "quantized_linear":
            return {}
        indices = torch.arange(tensors["x"].shape[-1], device=tensors["x"].device)
        qdata = (indices[:, None] * 5 + indices * 3) % 15 - 7
        return {"weight": qdata.to(torch.int8), "scales": 2.0 ** -(5 + indices % 3)}

    def run_oracle(self, **tensors):
        attributes = dict(self.attributes)
        if weight_offset := attributes.pop("weight_offset", 0):
            tensors["weight"] = tensors["weight"] + weight_offset
        oracle = getattr(oracles, self.name)
        return as_tuple(oracle(**tensors, **self.make_frozen_weights(tensors), **attributes))

    def make_tensors(
        self, device, row_shape=(2, 19), n_cols=24, dtype=torch.float32, parameter_dtype=None
    ):
        """Return random tensor arguments that require gradients.

        Full-size tensors (axes "*C" or "*P") have `dtype`. The others have `parameter_dtype`, which
        defaults to `dtype`.
        """
        axis_sizes = {"*": row_shape, "C": (n_cols,), "P": (2 * n_cols,), "1": (1,)}
        tensors = {}
        for name, axes in self.axes.items():
            values = torch.randn([size for axis in axes for size in axis_sizes[axis]])
            tensor_dtype = dtype if axes in ("*C", "*P") else parameter_dtype or dtype
            tensors[name] = values.to(device, tensor_dtype).requires_grad_()
        return tensors


CASES = {
    "bias_gelu": Case("fused_bias_act", {"x": "*C", "bias": "C"}, {}),
    "all_operands": Case(
        "fused_bias_act",
        {
            "x": "*C",
            "bias": "C",
            "dequant_scales": "C1",
            "shift": "C",
            "smooth": "C",
            "row_scales": "*1",
        },
        {"act_method": "gelu_tanh"},
    ),
    "packed_all_operands": Case(
        "fused_bias_act",
        {
            "x": "*P",
            "bias": "P",
            "dequant_scales": "1P",
            "shift": "C",
            "smooth": "C",
            "row_scales": "*",
        },
        {"act_method": "swiglu"},
    ),
    "packed_single_scales": Case(
        "fused_bias_act",
        {"x": "*P", "dequant_scales": "", "row_scales": "1"},
        {"act_method": "geglu"},
    ),
    "gated_act": Case("gated_act", {"gate": "*C", "up": "*C"}, {}),
    "with_stats": Case(
        "layer_norm_with_stats", {"x": "*C", "scale": "C", "bias": "C"}, {"begin_norm_axis": -1}
    ),
    "layer_norm": Case("layer_norm", {"input": "*C", "weight": "C", "bias": "C"}, {}),
    "rms_norm": Case("rms_norm", {"input": "*C", "weight": "C"}, {"eps": 1e-2}),
    "add_layer_norm": Case(
        "add_layer_norm",
        {"input": "*C", "residual": "*C", "weight": "C", "bias": "C", "input_bias": "C"},
        {"eps": 1e-2},
    ),
    "scaled_add_rms_norm": Case(
        "add_rms_norm",
        {
            "input": "*C",
            "residual": "*C",
            "weight": "C",
            "bias": "C",
            "dequant_scales": "C",
            "row_scales": "*",
        },
        {"eps": 1e-2},
    ),
    "offset_rms_norm": Case(
        "rms_norm", {"input": "*C", "weight": "C"}, {"eps": 1e-2, "weight_offset": 1}
    ),
    "offset_add_layer_norm": Case(
        "add_layer_norm",
        {"input": "*C", "residual": "*C", "weight": "C"},
        {"eps": 1e-2, "weight_offset": 1},
    ),
    "gelu_add_row": Case(
        "fused_elemwise_activation",
        {"x": "*C", "y": "C"},
        {"functor_list": ["gelu", "elementwise_add"]},
    ),
    "mul_tanh_column": Case(
        "fused_elemwise_activation",
        {"x": "*C", "y": "*1"},
        {"functor_list": ["elementwise_mul", "tanh"], "save_intermediate_out": True},
    ),
    "relu_add": Case(
        "fused_elemwise_activation",
        {"x": "*C", "y": "*C"},
        {"functor_list": ["relu", "elementwise_add"], "save_intermediate_out": True},
    ),
    "scale": Case("scale", {"x": "*C"}, {"scale": 1.5, "bias": -0.3}),
    "div_by_tensor": Case("div_scale", {"x": "*C", "scale": "1"}, {}),
    "linear": Case("quantized_linear", {"x": "*C"}, {}),
    "dequantize": Case("fake_dequantize_max_abs", {"x": "*C", "scale": "1"}, {"max_range": 7}),
    "dequantize_tokens": Case("dequantize", {"values": "*C", "scales": "*1"}, {}),
    "dequantize_channels": Case(
        "fake_channel_wise_dequantize_max_abs",
        {"x": "*C", "scales": "C"},
        {"quant_bits": [4], "quant_axis": -1},
    ),
}

_CASES_WITH_QUANT = ("bias_gelu", "gated_act", "rms_norm", "add_layer_norm")
_CASES_WITH_QUANT += ("offset_rms_norm", "offset_add_layer_norm", "linear")
# These cases have no differentiable oracle. test_quantize.py checks their values.
QUANTIZED_CASES = {
    f"{name}_quantized": case._replace(attributes={**case.attributes, "quant": triton_ops.Quant()})
    for name, case in {
        "x": Case("quantize", {"x": "*C"}, {}),
        "fake": Case("fake_quantize", {"x": "*C"}, {}),
        **{name: CASES[name] for name in _CASES_WITH_QUANT},
    }.items()
}

parametrize_cases = pytest.mark.parametrize("case", CASES.values(), ids=CASES)
# `quantized_linear` is not decomposed under a compiler, has its own weight, and requires at least
# one input feature. The low bits of its float matmul may depend on the row count.
CASES_WITHOUT_MATMUL = {
    name: case for name, case in CASES.items() if case.name != "quantized_linear"
}
parametrize_cases_without_matmul = pytest.mark.parametrize(
    "case", CASES_WITHOUT_MATMUL.values(), ids=CASES_WITHOUT_MATMUL
)
