"""`quantized_linear` against float64, for every weight format, at small and large M."""

import contextlib
from typing import NamedTuple

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn

import triton_ops
from triton_ops import Quant, Quantized, dequantize, quantize, quantized_linear
from triton_ops.nn import QuantizedLinear
from triton_ops.tuning import sweep
from triton_ops.tuning.calls import record_calls

from .. import oracles
from ..compare import assert_close
from ..views import make_misaligned_view, make_padded_view, make_strided_view, make_transposed_view
from .utilities import record_saved_tensors

E4M3 = torch.float8_e4m3fn
SCHEMES = ["w8a8", "fp8", "w8a16", "w4a16"]


class WeightFormat(NamedTuple):
    dtype: torch.dtype = torch.int8  # int32 means packed
    bits: int = 8
    block: tuple = (1, 0)  # (outputs, inputs) per scale; 0 means the whole axis
    has_zero_points: bool = False
    input_granularity: str | None = None  # `Quant.per` of the input; None for a float input


WEIGHT_FORMATS = {
    "w8a8": WeightFormat(input_granularity="token"),
    "w8a8_groups": WeightFormat(block=(1, 64), input_granularity="group"),
    "w8_signed": WeightFormat(),
    "w8a16": WeightFormat(torch.int32),
    "w8a16_asymmetric": WeightFormat(torch.int32, block=(1, 128), has_zero_points=True),
    "w4a16": WeightFormat(torch.int32, 4, (1, 128)),
    "w4a16_channels": WeightFormat(torch.int32, 4),
    "w4a16_asymmetric": WeightFormat(torch.int32, 4, (1, 32), has_zero_points=True),
    "fp8": WeightFormat(E4M3, input_granularity="token"),
    "fp8_static": WeightFormat(E4M3, block=(0, 0), input_granularity="tensor"),
    "fp8_block": WeightFormat(E4M3, block=(16, 128), input_granularity="group"),
    "fp8_weight": WeightFormat(E4M3),
}
parametrize_weight_formats = pytest.mark.parametrize("format_name", WEIGHT_FORMATS)
parametrize_paths = pytest.mark.parametrize("path", ["small_m", "tiled", "torch"])


@contextlib.contextmanager
def select_path(path):
    """Force calls of up to 256 rows onto the matmul `path`: "small_m", "tiled" or "torch"."""
    with (
        triton_ops.override("linear_few_rows", max_rows=256 * (path == "small_m")),
        triton_ops.override("linear_tiled", max_rows=256 * (path == "tiled")),
    ):
        yield


def pack_int32(codes, bits):
    """Pack `bits`-bit `codes` into int32 words, using Python integers and no package code."""
    codes_per_word = 32 // bits
    words = [
        [
            sum(code << bits * i for i, code in enumerate(row[start : start + codes_per_word]))
            for start in range(0, len(row), codes_per_word)
        ]
        for row in codes.tolist()
    ]
    return torch.tensor(words).to(torch.int32)


def make_layer_arguments(format_name, n_in, n_out, device):
    """Return random `quantized_linear` arguments, and the dequantized weight in float64."""
    weight_format = WEIGHT_FORMATS[format_name]
    offset = 2 ** (weight_format.bits - 1)
    block_rows, block_cols = weight_format.block[0] or n_out, weight_format.block[1] or n_in
    scales_shape = -(-n_out // block_rows), -(-n_in // block_cols)
    scales = (torch.rand(scales_shape) + 0.5) / offset / n_in**0.5

    def expand_blocks(per_block):
        expanded = per_block.repeat_interleave(block_rows, 0).repeat_interleave(block_cols, 1)
        return expanded[:n_out, :n_in]

    qdata = torch.randint(-offset, offset, (n_out, n_in))
    weight = (
        pack_int32(qdata + offset, weight_format.bits)
        if weight_format.dtype == torch.int32
        else qdata.to(weight_format.dtype)
    )
    qdata = weight.double() if weight_format.dtype == E4M3 else qdata.double()
    arguments = {"weight": weight, "scales": scales, "bias": torch.randn(n_out)}
    if weight_format.has_zero_points:
        zero_points = torch.randint(-offset, offset, scales.shape)
        packed_zero_points = pack_int32(zero_points.T + offset, weight_format.bits)
        arguments["zero_points"] = packed_zero_points.T.contiguous()
        qdata = qdata - expand_blocks(zero_points)
    arguments = {key: t.to(device) for key, t in arguments.items()} | {"bits": weight_format.bits}
    if weight_format.block[0] > 1:
        arguments["block"] = weight_format.block
    if granularity := weight_format.input_granularity:
        static_scale = torch.tensor(2.0**-6, device=device) if granularity == "tensor" else None
        arguments["input_quant"] = Quant(weight_format.dtype, granularity, scales=static_scale)
    return arguments, (qdata * expand_blocks(scales.double())).to(device)


def compute_expected_output(x, arguments, weight, act_method="identity", smooth=None):
    if quant := arguments.get("input_quant"):
        x = dequantize(*quantize(x, quant), torch.float64)
    product = x.double() @ weight.T + arguments["bias"].double()
    return oracles.fused_bias_act(product, act_method=act_method) * (
        1 if smooth is None else smooth
    )


def assert_close_normwise(actual, expected):
    """Assert a looser bound than `assert_close`, relative to the largest expected magnitude.

    PyTorch's matmuls round their operands and their product to the output dtype. On some GPUs, the
    fp8 matmul also accumulates with less precision than float16.
    """
    bound = 4 * max(torch.finfo(actual.dtype).eps, 2**-10 if actual.is_cuda else 2**-20)
    assert (actual.double() - expected).abs().max() <= bound * expected.abs().max()


@parametrize_weight_formats
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("row_shape", [(), (2, 9), (40,)], ids=str)
def test_small_m_matmul_matches_float64(format_name, dtype, row_shape, backend, device):
    arguments, weight = make_layer_arguments(format_name, 384, 40, device)
    x = torch.randn(*row_shape, 384, device=device, dtype=dtype)
    assert_close(quantized_linear(x, **arguments), compute_expected_output(x, arguments, weight))


@pytest.mark.in_every_sample
@parametrize_weight_formats
def test_small_m_bfloat16_call_launches_expected_kernels(format_name, launches, device):
    arguments, weight = make_layer_arguments(format_name, 1024, 72, device)
    x = torch.randn(5, 1024, device=device, dtype=torch.bfloat16)
    actual = quantized_linear(x, **arguments)
    quantize_launches = ["bias_act_forward"] * bool(WEIGHT_FORMATS[format_name].input_granularity)
    assert launches == [*quantize_launches, "quantized_matmul"]
    assert_close(actual, compute_expected_output(x, arguments, weight))


@pytest.mark.parametrize("format_name", ["w8a8", "fp8"])
@pytest.mark.parametrize(
    ("n_rows", "n_in", "dtype"),
    [
        (1, 17001, torch.float16),
        (2, 50, torch.float32),
        pytest.param(3, 4352, torch.bfloat16, marks=pytest.mark.in_every_sample),
    ],
    ids=str,
)
def test_small_m_matmul_fuses_input_quantization(
    format_name, n_rows, n_in, dtype, launches, device
):
    arguments, weight = make_layer_arguments(format_name, n_in, 24, device)
    x = torch.randn(n_rows, n_in, device=device, dtype=dtype)
    x[0, -1], x[2:] = 20, 0
    actual = quantized_linear(x, **arguments)
    assert launches == ["quantized_matmul"]
    assert_close(actual, compute_expected_output(x, arguments, weight))
    if format_name == "w8a8":  # integer accumulation is exact in any order
        quantized_x = quantize(x, Quant())
        assert torch.equal(actual, quantized_linear(quantized_x, **arguments, out_dtype=dtype))


@parametrize_weight_formats
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("act_method", ["identity", "swiglu"])
def test_pytorch_matmul_matches_float64(format_name, dtype, act_method, launches, device):
    arguments, weight = make_layer_arguments(format_name, 256, 48, device)
    x = torch.randn(5, 14, 256, device=device, dtype=dtype)
    with select_path("torch"):
        actual = quantized_linear(x, **arguments, act_method=act_method)
    assert launches and "quantized_matmul" not in launches
    assert_close_normwise(actual, compute_expected_output(x, arguments, weight, act_method))


@parametrize_weight_formats
@pytest.mark.parametrize(
    ("n_rows", "n_in", "dtype", "act_method", "n_launches"),
    [
        (40, 256, torch.bfloat16, "identity", 1),
        (33, 1152, torch.float16, "swiglu", 2),
        (70, 2048, torch.bfloat16, "gelu", 2),
        (200, 384, torch.float32, "swiglu", 1),
    ],
    ids=str,
)
def test_tiled_matmul_matches_float64(
    format_name, n_rows, n_in, dtype, act_method, n_launches, launches, device
):
    """The cases with `n_launches` of 2 use split-K."""
    arguments, weight = make_layer_arguments(format_name, n_in, 80, device)
    x = torch.randn(n_rows, n_in, device=device, dtype=dtype)
    with triton_ops.override("linear_tiled", warps_per_multiprocessor=64):
        actual = quantized_linear(x, **arguments, act_method=act_method)
    quantizes_input = bool(WEIGHT_FORMATS[format_name].input_granularity)
    assert launches[quantizes_input:] == ["quantized_matmul"] * n_launches
    has_fp8_sums = n_rows > 64 and WEIGHT_FORMATS[format_name].dtype == E4M3 and quantizes_input
    assert_matches = assert_close_normwise if has_fp8_sums and actual.is_cuda else assert_close
    assert_matches(actual, compute_expected_output(x, arguments, weight, act_method))


@pytest.mark.parametrize("act_method", ["identity", "swiglu"])
def test_block_scaled_fp8_prefill_matches_float64(act_method, launches, larger_tiles, device):
    """On sm_90, this layer has enough tiles for the kernel's largest ones."""
    arguments, weight = make_layer_arguments("fp8_block", 256, 1760, device)
    x = torch.randn(260, 256, device=device, dtype=torch.bfloat16)
    actual = quantized_linear(x, **arguments, act_method=act_method)
    assert launches
    assert_close_normwise(actual, compute_expected_output(x, arguments, weight, act_method))


def test_tiled_matmul_covers_several_groups_of_row_tiles(launches, device):
    arguments, weight = make_layer_arguments("w8a8", 64, 130, device)
    x = torch.randn(300, 64, device=device)
    with triton_ops.override("linear_tiled", tile_rows=16, tile_outputs=64):
        assert_close(
            quantized_linear(x, **arguments), compute_expected_output(x, arguments, weight)
        )


@pytest.mark.parametrize("group_size", [1, 5, 25])
@pytest.mark.parametrize("has_zero_points", [False, True])
def test_quantized_linear_accepts_4_bit_groups_that_split_a_byte(
    group_size, has_zero_points, backend, device, monkeypatch
):
    monkeypatch.setitem(
        WEIGHT_FORMATS, "odd", WeightFormat(torch.int32, 4, (1, group_size), has_zero_points)
    )
    arguments, weight = make_layer_arguments("odd", 75, 9, device)
    x = torch.randn(2, 75, device=device)
    assert_close(quantized_linear(x, **arguments), compute_expected_output(x, arguments, weight))


@pytest.mark.parametrize(
    ("n_in", "group_size", "view"),
    [
        pytest.param(1152, 128, torch.clone, marks=pytest.mark.in_every_sample),
        (320, 64, make_padded_view),
        (256, 128, make_misaligned_view),
        (256, 64, make_transposed_view),
        (200, 0, torch.clone),
        (203, 0, lambda x: nn.functional.pad(x, (0, 5), value=torch.nan)[:, :-5]),
    ],
)
@pytest.mark.parametrize("has_zero_points", [False, True])
def test_nibble_planes_match_float64_for_each_input_layout(
    n_in, group_size, view, has_zero_points, launches, device, monkeypatch
):
    weight_format = WeightFormat(torch.int32, 4, (1, group_size), has_zero_points)
    monkeypatch.setitem(WEIGHT_FORMATS, "planes", weight_format)
    arguments, weight = make_layer_arguments("planes", n_in, 44, device)
    x = torch.randn(3, n_in, device=device, dtype=torch.bfloat16)
    actual = quantized_linear(view(x), **arguments, act_method="swiglu")
    assert launches == ["quantized_matmul"]
    assert_close(actual, compute_expected_output(x, arguments, weight, "swiglu"))


@parametrize_paths
@pytest.mark.parametrize("format_name", ["w8a16", "w4a16", "fp8", "fp8_block", "w8a8_groups"])
def test_smoothed_float16_input_does_not_overflow(format_name, path, backend, device):
    arguments, weight = make_layer_arguments(format_name, 256, 16, device)
    arguments["scales"] /= 64
    x = torch.randn(3, 256, device=device).half()
    x[1, 5], input_smooth = 3e4, torch.full((256,), 16.0, device=device)
    with select_path(path):
        actual = quantized_linear(x, **arguments, input_smooth=input_smooth)
    assert_close_normwise(actual, compute_expected_output(x * input_smooth, arguments, weight / 64))


@parametrize_paths
@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("large_half", ["gate", "up"])
@pytest.mark.parametrize("is_packed", [False, True])
def test_float16_gate_and_up_do_not_overflow(scheme, large_half, is_packed, path, backend, device):
    """`large_half` is 80000, above float16's range, but the output and gradient are in range."""
    weights = torch.tensor([8, 2**-14][:: 1 if large_half == "gate" else -1], device=device)
    x = torch.zeros(3, 128, device=device, dtype=torch.float16)
    x[:, 5] = 1e4

    def build_layer(values, act_method="identity"):
        linear = nn.Linear(128, 16 * len(values), bias=False, device=device)
        linear.weight.data[:] = values.repeat_interleave(16)[:, None]
        return QuantizedLinear.from_linear(linear, scheme, act_method=act_method)

    with select_path(path):
        if is_packed:
            actual = build_layer(weights, "swiglu")(x.requires_grad_())
        else:
            gate, up = build_layer(weights[:1]), build_layer(weights[1:])
            actual = gate.forward_with_activation(x.requires_grad_(), "silu", up)
        (x_grad,) = torch.autograd.grad(actual, x, torch.ones_like(actual))
    x_float64 = x.detach().double().requires_grad_()
    expected = nn.functional.silu(x_float64.sum(1) * weights[0]) * x_float64.sum(1) * weights[1]
    assert_close_normwise(actual, expected[:, None])
    assert_close_normwise(x_grad, torch.autograd.grad(16 * expected.sum(), x_float64)[0])


@pytest.mark.parametrize("format_name", ["w8a8", "w8a16", "w4a16_channels", "fp8"])
@settings(max_examples=6, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(n_rows=st.integers(0, 70), n_in=st.integers(1, 300), n_out=st.integers(1, 70))
def test_quantized_linear_accepts_any_shape(
    format_name, n_rows, n_in, n_out, either_backend, device
):
    arguments, weight = make_layer_arguments(format_name, n_in, n_out, device)
    x = torch.randn(n_rows, n_in, device=device)
    actual = quantized_linear(x, **arguments)
    expected = compute_expected_output(x, arguments, weight)
    (assert_close if n_rows <= 64 else assert_close_normwise)(actual, expected)


@pytest.mark.parametrize("format_name", ["w8a8", "w4a16_asymmetric", "fp8_block"])
@pytest.mark.parametrize(
    "view", [make_strided_view, make_misaligned_view, make_padded_view, make_transposed_view]
)
@pytest.mark.parametrize("n_rows", [2, 3, 35])
def test_quantized_linear_accepts_any_strides(format_name, view, n_rows, backend, device):
    arguments, weight = make_layer_arguments(format_name, 256, 24, device)
    x = torch.randn(2, n_rows, 256, device=device)
    strided_arguments = {
        key: view(value)
        for key, value in arguments.items()
        if torch.is_tensor(value) and key != "weight"
    }
    qdata = arguments["weight"]
    strided_arguments["weight"] = (
        view(qdata.float()).to(qdata.dtype) if qdata.itemsize == 1 else view(qdata)
    )
    actual = quantized_linear(view(x), **arguments | strided_arguments)
    (assert_close if n_rows < 35 else assert_close_normwise)(
        actual, compute_expected_output(x, arguments, weight)
    )


@pytest.mark.parametrize("format_name", ["w8a8", "w4a16_asymmetric", "fp8_block"])
@pytest.mark.parametrize("act_method", ["gelu", "relu2", "geglu", "swiglu"])
def test_quantized_linear_applies_activation_and_smoothing(
    format_name, act_method, backend, device
):
    arguments, weight = make_layer_arguments(format_name, 256, 52, device)
    x = torch.randn(5, 256, device=device)
    smooth = torch.rand(26 if "glu" in act_method else 52, device=device)
    input_smooth = 2.0 ** torch.randint(-2, 3, (256,), device=device)
    actual = quantized_linear(
        x, **arguments, act_method=act_method, smooth=smooth, input_smooth=input_smooth
    )
    assert_close(
        actual, compute_expected_output(x * input_smooth, arguments, weight, act_method, smooth)
    )


OUTPUT_QUANTS = {
    "static": (Quant(per="tensor", scales=torch.tensor(0.02)), 1),
    "group_8": (Quant(per="group", group_size=8), 1),
    "group_48": (Quant(per="group", group_size=48), 1),
    "group_fp8": (Quant(E4M3, "group"), 1),
    "token": (Quant(), 2),
    "tensor": (Quant(per="tensor"), None),
}


@pytest.mark.parametrize("quant_name", OUTPUT_QUANTS)
@pytest.mark.parametrize("n_rows", [3, 70])
def test_quantized_linear_quantizes_output(quant_name, n_rows, launches, device):
    quant, n_launches = OUTPUT_QUANTS[quant_name]
    arguments, weight = make_layer_arguments("w8a8", 128, 768, device)
    if quant.scales is not None:
        quant = Quant(per="tensor", scales=quant.scales.to(device))
    x = torch.randn(n_rows, 128, device=device)
    unquantized = compute_expected_output(x, arguments, weight, "swiglu")
    quantized_x = quantize(x, Quant())
    launches.clear()
    values, scales = quantized_linear(quantized_x, **arguments, act_method="swiglu", quant=quant)
    assert n_rows > 64 or n_launches in (None, len(launches))
    expected = quantize(unquantized.float(), quant)
    torch.testing.assert_close(scales, expected.scales)
    # Values near a tie may round differently.
    assert (values.float() != expected.values.float()).float().mean() < 1e-3


def test_quantized_linear_confines_nan_and_infinity_to_their_rows(backend, device):
    for format_name in ("w4a16", "fp8_static", "w8a8", "fp8"):
        arguments, weight = make_layer_arguments(format_name, 128, 16, device)
        x = torch.randn(3, 128, device=device)
        x[0, 5], x[1, 7] = torch.nan, torch.inf
        actual = quantized_linear(x, **arguments)
        assert actual[0].isnan().all() and (
            format_name == "fp8_static" or not actual[1].isfinite().any()
        )
        assert_close(actual[2], compute_expected_output(x[2], arguments, weight))


@pytest.mark.parametrize("format_name", ["w8a8", "w4a16_asymmetric", "fp8_block"])
@pytest.mark.parametrize("act_method", ["identity", "gelu", "swiglu"])
@pytest.mark.parametrize("bias_requires_grad", [False, True])
def test_quantized_linear_computes_input_and_bias_gradients(
    format_name, act_method, bias_requires_grad, backend, device
):
    arguments, weight = make_layer_arguments(format_name, 128, 20, device)
    input_smooth = 2.0 ** torch.randint(-2, 3, (128,), device=device)
    x = torch.randn(2, 3, 128, device=device, requires_grad=True)
    trainable = [x, arguments["bias"].requires_grad_()] if bias_requires_grad else [x]
    with record_saved_tensors() as saved_tensors:
        actual = quantized_linear(x, **arguments, act_method=act_method, input_smooth=input_smooth)
    assert any(t is x for t in saved_tensors) == (act_method != "identity" or bias_requires_grad)
    assert all(t.nbytes < 4 * weight.numel() for t in saved_tensors)

    smoothed = x * input_smooth
    if quant := arguments.pop("input_quant", None):
        rounded = dequantize(*quantize(smoothed.detach(), quant), torch.float64)
        smoothed = smoothed + (rounded - smoothed).detach()
    expected = compute_expected_output(smoothed, arguments, weight, act_method)
    grad = torch.randn_like(actual)
    for actual_grad, expected_grad in zip(
        *(torch.autograd.grad(y, trainable, grad.to(y)) for y in (actual, expected)), strict=True
    ):
        assert_close(actual_grad, expected_grad)


def test_quantized_linear_hessian_matches_float64(either_backend, device):
    arguments, weight = make_layer_arguments("w4a16", 128, 4, device)
    x = torch.randn(128, device=device)
    compute_loss = lambda x: quantized_linear(x, **arguments, act_method="tanh").sum()  # noqa: E731
    expected = torch.func.hessian(
        lambda x: compute_expected_output(x, arguments, weight, "tanh").sum()
    )(x)
    assert_close(torch.func.hessian(compute_loss)(x), expected)
    assert_close(torch.autograd.functional.hessian(compute_loss, x), expected)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_from_linear_matches_fake_quantized_weight(scheme, backend, device):
    linear, x = nn.Linear(256, 20, device=device), torch.randn(3, 256, device=device)
    layer = QuantizedLinear.from_linear(linear, scheme)
    quant = {"fp8": Quant(E4M3), "w4a16": Quant(per="group", bits=4)}.get(scheme, Quant())
    effective_x = oracles.fake_quantize(x, quant) if scheme in ("w8a8", "fp8") else x.double()
    assert_close(
        layer(x), effective_x @ oracles.fake_quantize(linear.weight, quant).T + linear.bias
    )
    size_fraction = sum(t.nbytes for t in layer.buffers()) / linear.weight.half().nbytes
    assert size_fraction < (0.29 if scheme == "w4a16" else 0.52)
    with torch.autocast(device, torch.bfloat16):
        assert layer(x).dtype == torch.bfloat16


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_state_dict_round_trip_and_dtype_casts_preserve_output(scheme, dtype, backend, device):
    linear, x = nn.Linear(128, 20, device=device, dtype=dtype), torch.randn(3, 128, device=device)
    layer = QuantizedLinear.from_linear(linear, scheme, x, act_method="gelu")
    loaded = QuantizedLinear(128, 20, dtype=torch.bfloat16, scheme=scheme, act_method="gelu")
    loaded.to(device).load_state_dict(layer.state_dict())
    assert torch.equal(loaded.half().float()(x), layer(x))
    other_scheme_layers = [
        QuantizedLinear.from_linear(linear, other_scheme, act_method="gelu")
        for other_scheme in SCHEMES
        if other_scheme != scheme
    ]
    for other in (linear, *other_scheme_layers):
        with pytest.raises(RuntimeError, match="weight"):
            loaded.load_state_dict(other.state_dict(), strict=False)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("n_rows", [2, 70])
def test_forward_with_activation_matches_separate_gate_and_up_calls(
    scheme, n_rows, backend, device
):
    gate, up = (
        QuantizedLinear.from_linear(nn.Linear(128, 32, device=device), scheme) for _ in "gu"
    )
    x = torch.randn(n_rows, 128, device=device, requires_grad=True)
    outputs = (
        gate.forward_with_activation(x, "silu", up),
        nn.functional.silu(gate(x).double()) * up(x),
    )
    assert_close(*outputs)
    assert_close(*(torch.autograd.grad(out.sum(), x)[0] for out in outputs))


@pytest.mark.parametrize("scheme", ["w8a8", "w4a16"])
@pytest.mark.parametrize("tracer", ["compile", "export"])
def test_traced_layer_uses_one_graph_for_all_batch_sizes(scheme, tracer, backend, device):
    layer = QuantizedLinear.from_linear(
        nn.Linear(128, 16, device=device), scheme, act_method="gelu"
    )
    torch.compiler.reset()
    traced = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    if tracer == "export":
        dynamic_shapes = ({0: torch.export.Dim("rows")},)
        example_inputs = (torch.randn(4, 128, device=device),)
        traced = torch.export.export(layer, example_inputs, dynamic_shapes=dynamic_shapes).module()
    with torch._dynamo.config.patch(error_on_recompile=True):
        for n_rows in (3, 2, 20, 70):
            x = torch.randn(n_rows, 128, device=device, requires_grad=True)
            assert_close(traced(x), layer(x))
            assert_close(*(torch.autograd.grad(f(x).sum(), x)[0] for f in (traced, layer)))


@parametrize_paths
@pytest.mark.parametrize("n_rows", [1, 100])
def test_max_rows_override_selects_matmul_path(path, n_rows, launches, device):
    arguments, weight = make_layer_arguments("w8a8", 128, 16, device)
    x = torch.randn(n_rows, 128, device=device)
    with select_path(path):
        assert_close(
            quantized_linear(x, **arguments), compute_expected_output(x, arguments, weight)
        )
    assert ("quantized_matmul" in launches) == (path != "torch")


@pytest.mark.parametrize("format_name", ["w8a8", "w4a16"])
@pytest.mark.parametrize(("n_rows", "kernel"), [(3, "linear_few_rows"), (40, "linear_tiled")])
def test_all_tuning_candidates_are_correct(format_name, n_rows, kernel, launches, device):
    arguments, _ = make_layer_arguments(format_name, 256, 32, device)
    with record_calls() as calls:
        quantized_linear(torch.randn(n_rows, 256, device=device).bfloat16(), **arguments)
    job = next(job for job in sweep.make_jobs(calls) if job.tuning_key.kernel == kernel)
    assert sweep.filter_correct_candidates(job, job.candidates) == job.candidates


def test_quantized_linear_rejects_invalid_arguments(either_backend, device):
    x = torch.ones(3, 128, device=device)
    (int4_arguments, _), (int8_arguments, _) = (
        make_layer_arguments("w4a16", 128, 8, device),
        make_layer_arguments("w8a8", 128, 8, device),
    )
    for function, message in [
        (lambda: quantized_linear(x[:, :64], **int4_arguments), r"weight must have shape \[8, 8\]"),
        (lambda: quantized_linear(x[:, :64], **int8_arguments), r"x must have shape \[3, 128\]"),
        (lambda: quantized_linear(x, **int4_arguments | {"bits": 3}), "bits must be 4 or 8"),
        (
            lambda: quantized_linear(x, **int4_arguments | {"scales": x.new_ones(8, 3)}),
            "3 groups must divide",
        ),
        (
            lambda: quantized_linear(x, **int4_arguments, block=(4, 64)),
            r"scales must have shape \[2, 2\]",
        ),
        (lambda: quantized_linear(quantize(x, Quant()), **int4_arguments), "takes a float input"),
        (
            lambda: quantized_linear(Quantized(x, x), **int8_arguments),
            "x must have dtype torch.int8",
        ),
        (
            lambda: quantized_linear(x, **int8_arguments, zero_points=x),
            "zero_points require a packed weight",
        ),
        (
            lambda: quantized_linear(x, **int8_arguments | {"input_quant": Quant(E4M3)}),
            "the weight's dtype",
        ),
        (lambda: QuantizedLinear(576, 8, scheme="w4a16"), "128 do not divide its 576 inputs"),
        (lambda: QuantizedLinear(8, 8, scheme="int3"), "scheme must be 'w8a8' or"),
        (lambda: QuantizedLinear(8, 8, group_size=4), "for 'w8a16', 'w4a16' or"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            function()


@pytest.mark.parametrize("row_shape", [(0,), (3, 0)], ids=str)
def test_quantized_linear_accepts_zero_rows(row_shape, either_backend, device):
    arguments, _ = make_layer_arguments("w8a8", 128, 16, device)
    x = torch.empty(*row_shape, 128, device=device, requires_grad=True)
    out = quantized_linear(x, **arguments)
    assert out.shape == (*row_shape, 16) and torch.autograd.grad(out.sum(), x)[0].shape == x.shape
