"""An invalid argument raises an error that names it, on each backend, before any kernel launch."""

import math
from functools import partial

import pytest
import torch
from torch import ones

import triton_ops
from triton_ops import add_layer_norm, fused_bias_act, gated_act, layer_norm, layer_norm_with_stats

INT8_ARGUMENTS = {"quant_scale": 1.0, "quant_max_bound": 127, "quant_min_bound": -127}
BIAS_ACT_ERRORS = [
    ({"x": [1.0]}, TypeError, "x must be a torch.Tensor, got list"),
    ({"x": None}, TypeError, "x must be a torch.Tensor, got NoneType"),
    ({"x": ones(4, 8).long()}, TypeError, "x must have dtype .*int32, got torch.int64"),
    ({"x": ones(4, 8).to_sparse()}, TypeError, "x must be a dense tensor"),
    ({"x": ones(4, 8).int()}, ValueError, "compute_dtype must be .* when x is int32"),
    ({"x": ones(4, 7), "act_method": "swiglu"}, ValueError, r"even .* \[4, 7\]"),
    ({"act_method": "swish"}, ValueError, "act_method must be 'gelu'.*'reglu', got 'swish'"),
    ({"act_method": ["gelu"]}, ValueError, r"act_method .* got \['gelu'\]"),
    ({"compute_dtype": "fp16"}, ValueError, "compute_dtype .* torch.float32, got 'fp16'"),
    ({"compute_dtype": torch.int8}, ValueError, "compute_dtype .* got torch.int8"),
    ({"bias": 1.0}, TypeError, "bias must be a torch.Tensor, got float"),
    ({"bias": ones(7)}, ValueError, r"bias must have shape \[8\], got \[7\]"),
    ({"bias": ones(1)}, ValueError, r"bias must have shape \[8\], got \[1\]"),
    ({"bias": ones(8).double()}, TypeError, "bias must have dtype torch.float32, got .*64"),
    ({"bias": ones(8, device="meta")}, ValueError, "bias must be on the input's device"),
    ({"dequant_scales": ones(4)}, ValueError, r"dequant_scales .* one value, got \[4\]"),
    ({"dequant_scales": ones(2, 4)}, ValueError, r"dequant_scales .* got \[2, 4\]"),
    ({"row_scales": ones(8)}, ValueError, r"row_scales must have shape \[4\] or \[4, 1\]"),
    ({"shift": ones(8), "act_method": "geglu"}, ValueError, r"shift must have shape \[4\]"),
    ({"smooth": ones(8).int()}, TypeError, "smooth must have dtype"),
    ({"quant_scale": 1.0}, ValueError, "quant_max_bound=0.0 and quant_min_bound=0.0"),
    (
        {**INT8_ARGUMENTS, "quant_scale": ones(())},
        TypeError,
        "quant_scale must be a real Python number",
    ),
    ({**INT8_ARGUMENTS, "quant_scale": math.nan}, ValueError, "quant_scale .* got nan"),
    ({**INT8_ARGUMENTS, "quant_scale": 1e38}, ValueError, "quant_scale .* must fit a float32"),
    (
        {**INT8_ARGUMENTS, "quant_round_type": 2},
        ValueError,
        "quant_round_type must be 0 or 1, got 2",
    ),
    ({**INT8_ARGUMENTS, "quant_max_bound": 255}, ValueError, "quant_max_bound=255"),
    ({**INT8_ARGUMENTS, "quant_max_bound": 7.5}, ValueError, "quant_max_bound=7.5"),
    ({**INT8_ARGUMENTS, "quant_min_bound": -129}, ValueError, "quant_min_bound=-129"),
    ({**INT8_ARGUMENTS, "quant_min_bound": 127}, ValueError, "quant_min_bound=127"),
    ({**INT8_ARGUMENTS, "quant_max_bound": "127"}, TypeError, "quant_max_bound must be a real"),
]
GATED_ACT_ERRORS = [
    ({"gate": ones(4, 8).int()}, TypeError, "gate must have dtype"),
    ({"up": None}, TypeError, "up must be a torch.Tensor, got NoneType"),
    ({"up": ones(4, 8).half()}, TypeError, "up must have dtype torch.float32, got torch.float16"),
    ({"up": ones(8)}, ValueError, r"up must have shape \[4, 8\], got \[8\]"),
    ({"act_method": "swiglu"}, ValueError, "act_method must be .*'silu'.* got 'swiglu'"),
]
WITH_STATS_ERRORS = [
    ({"x": ones(4, 8).int()}, TypeError, "x must have dtype"),
    ({"begin_norm_axis": 2}, ValueError, "begin_norm_axis .* from -2 to 1, got 2"),
    ({"begin_norm_axis": "1"}, TypeError, "begin_norm_axis must be an int, got str"),
    ({"epsilon": -1e-5}, ValueError, "epsilon must be at least 0"),
    ({"scale": ones(4)}, ValueError, r"scale must have shape \[8\], got \[4\]"),
    (
        {"x": ones(4, 8).half(), "scale": ones(8), "bias": ones(8).half()},
        TypeError,
        "bias must have dtype torch.float32, got torch.float16",
    ),
]
NORM_ERRORS = [
    ({"input": ones(4, 8).cfloat()}, TypeError, "input must have dtype .* got torch.complex64"),
    ({"normalized_shape": [4]}, ValueError, r"normalized_shape .* \[4, 8\], got \(4,\)"),
    ({"normalized_shape": None}, ValueError, "normalized_shape .* got None"),
    ({"weight": ones(8).half()}, TypeError, "weight must have dtype torch.float32, got"),
    ({"bias": ones(1, 8)}, ValueError, r"bias must have shape \[8\], got \[1, 8\]"),
    ({"eps": None}, TypeError, "eps must be a real Python number, got NoneType"),
    ({"out_dtype": torch.int8}, ValueError, "out_dtype must be None or .* got torch.int8"),
]
ADD_NORM_ERRORS = [
    ({"residual": ones(8)}, ValueError, r"residual must have shape \[4, 8\], got \[8\]"),
    ({"residual": ones(4, 8).half()}, TypeError, "residual must have dtype torch.float32"),
    ({"input_bias": ones(4)}, ValueError, "input_bias must have shape"),
    ({"dequant_scales": ones(4)}, ValueError, "dequant_scales must have shape"),
    ({"row_scales": ones(8)}, ValueError, "row_scales must have shape"),
]
call_fused_elemwise = partial(
    triton_ops.fused_elemwise_activation, functor_list=["relu", "elementwise_add"]
)
FUSED_ELEMWISE_ERRORS = [
    (
        {"functor_list": ["swish", "elementwise_add"]},
        ValueError,
        "functor_list .*'scale', 'gelu'.*swish",
    ),
    ({"functor_list": ["relu", "tanh"]}, ValueError, "functor_list must pair one of"),
    ({"functor_list": "relu"}, ValueError, "functor_list .* got 'relu'"),
    ({"functor_list": ["scale", "elementwise_mul"]}, ValueError, "scale must be a number when"),
    ({"y": ones(4)}, ValueError, r"cannot broadcast.* \[4, 8\] and \[4\]"),
    ({"y": ones(4, 8).double()}, TypeError, "y must have dtype .* got torch.float64"),
    ({"y": ones(8), "axis": 2}, ValueError, "axis must be -1, or .* got 2"),
    ({"axis": -2}, ValueError, "axis must be -1, or .* got -2"),
]
INT_X = {"x": ones(4, 8, dtype=torch.int8)}
DIV_ERRORS = [
    ({**INT_X, "scale": 0}, ValueError, "integer division by zero"),
    ({**INT_X, "scale": 0.5}, ValueError, "integer division by zero: scale 0.5"),
    ({**INT_X, "scale": 256}, ValueError, "integer division by zero: scale 256"),
    ({**INT_X, "scale": 1e20}, ValueError, "scale must fit an int64"),
    ({**INT_X, "scale": math.nan}, ValueError, "scale must fit an int64 .* got nan"),
    ({"scale": ones(2)}, ValueError, r"scale must .* hold one value, got \[2\]"),
    ({"scale": "2"}, TypeError, "scale must be a Python number, got str"),
    ({"x": ones(4).to(torch.float8_e5m2)}, TypeError, "x must have dtype torch.bool"),
]


def call_channel_wise_dequantize(x, scales=None, n_scales=1, **kwargs):
    scales = ones(4, device=x.device) if scales is None else scales
    scales = [scales, *[scales[:1]] * (n_scales - 1)]
    return triton_ops.fake_channel_wise_dequantize_max_abs(x, scales, **kwargs)


DEQUANTIZE_ERRORS = [
    ({"scales": ones(5)}, ValueError, "scales must be a vector of 4 values.* quant_axis=0, got 5"),
    ({"n_scales": 2, "quant_bits": [8, 8]}, ValueError, "8 values.* x_num_col_dims=1, got 4"),
    ({"n_scales": 3}, ValueError, "scales must be .* one or two, got 3"),
    ({"scales": ones(8), "n_scales": 2}, ValueError, r"quant_bits .* 2 scales, got \[8\]"),
    ({"quant_bits": [1]}, ValueError, "quant_bits must have a number from 2"),
    ({"quant_axis": 2}, ValueError, "quant_axis must be an axis of x"),
    ({"scales": ones(4).int()}, TypeError, "scales must have dtype"),
]
ERRORS = [
    *[(call_fused_elemwise, ["x", "y"], *error) for error in FUSED_ELEMWISE_ERRORS],
    *[(triton_ops.div_scale, ["x"], *error) for error in DIV_ERRORS],
    *[(call_channel_wise_dequantize, ["x"], *error) for error in DEQUANTIZE_ERRORS],
    *[(layer_norm_with_stats, ["x"], *error) for error in WITH_STATS_ERRORS],
    *[(partial(layer_norm, normalized_shape=[8]), ["input"], *error) for error in NORM_ERRORS],
    *[
        (partial(add_layer_norm, normalized_shape=[8]), ["input", "residual"], *error)
        for error in ADD_NORM_ERRORS
    ],
    *[(fused_bias_act, ["x"], *error) for error in BIAS_ACT_ERRORS],
    *[(gated_act, ["gate", "up"], *error) for error in GATED_ACT_ERRORS],
]


@pytest.mark.parametrize(
    ("function", "tensor_names", "invalid_arguments", "error_type", "message"), ERRORS
)
@pytest.mark.parametrize("requires_grad", [False, True])
def test_invalid_argument_raises_before_any_launch(
    function,
    tensor_names,
    invalid_arguments,
    error_type,
    message,
    requires_grad,
    either_backend,
    device,
    request,
):
    valid_arguments = {
        name: ones(4, 8, device=device, requires_grad=requires_grad) for name in tensor_names
    }
    # This caches a plan, which must not let the invalid call skip validation.
    function(**valid_arguments)
    launches = request.getfixturevalue("launches") if either_backend == "triton" else []
    launches.clear()
    invalid_arguments = {
        k: v.to(device) if torch.is_tensor(v) and v.is_cpu else v
        for k, v in invalid_arguments.items()
    }
    with pytest.raises(error_type, match=message):
        function(**{**valid_arguments, **invalid_arguments})
    assert not launches
