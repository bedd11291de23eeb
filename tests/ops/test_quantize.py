"""Tests of `quantize`, `dequantize`, `fake_quantize`, and every function's `quant` argument."""

import dataclasses
import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import linear

import triton_ops
from triton_ops import Quant, Quantized, dequantize, fake_quantize, quantize
from triton_ops.runtime import device as runtime_device

from .. import oracles, paddle_cases
from ..cases import CASES, Case
from ..compare import FLOATS, assert_close, to_float64
from ..views import VIEWS, make_padded_view
from .test_quantizing_epilogue import append_adjacent_floats
from .utilities import configure_hypothesis

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
DTYPES = [torch.int8, E4M3, E5M2]
QUANTS = {
    "token": Quant(),
    "tensor": Quant(E4M3, "tensor"),
    "first_axis": Quant(per="channel", bits=4),
    "middle_axis": Quant(E5M2, "channel", axis=1),
    "last_axis": Quant(per="channel", axis=-1, rounding="away"),
    "group": Quant(E4M3, "group", group_size=8),
    "odd_group": Quant(per="group", group_size=12),
}
PRODUCERS = {"quantize": Case("quantize", {"x": "*C"}, {})} | {
    name: CASES[name]
    for name in (
        "bias_gelu", "packed_all_operands", "gated_act",
        "layer_norm", "rms_norm", "add_layer_norm", "scaled_add_rms_norm",
    )
}  # fmt: skip
parametrize_quants = pytest.mark.parametrize("quant", QUANTS.values(), ids=QUANTS)
parametrize_producers = pytest.mark.parametrize("case", PRODUCERS.values(), ids=PRODUCERS)
parametrize_dtypes = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def call_quantized(case, tensors, quant):
    shape_kwargs = {"normalized_shape": tensors["input"].shape[-1:]} if "input" in tensors else {}
    out = getattr(triton_ops, case.name)(**tensors, **case.attributes, **shape_kwargs, quant=quant)
    return (out,) if isinstance(out, Quantized) else out


def assert_quantized_close(actual, unquantized, quant, tolerance=1e-5):
    """Assert that `actual` has the scales and nearest quantized values of `unquantized`.

    Both comparisons allow a relative error of `tolerance` before the rounding.
    """
    values, scales = actual
    assert isinstance(actual, Quantized) and values.is_contiguous()
    assert (values.dtype, scales.dtype, values.shape) == (
        quant.dtype,
        torch.float32,
        unquantized.shape,
    )
    values, scales = values.data, scales.detach()
    unquantized, qmax = unquantized.detach(), oracles.get_qmax(quant)
    expected_scales = (
        oracles.compute_scales(unquantized, quant)
        if quant.scales is None
        else quant.scales.double()
    )
    atol = tolerance * max(
        [1, *unquantized.abs().flatten().topk(min(unquantized.numel(), 1)).values.tolist()]
    )
    torch.testing.assert_close(scales.double(), expected_scales, rtol=tolerance, atol=atol / qmax)
    scales = oracles.expand_scales(scales.double(), unquantized, quant)
    lower_bound, upper_bound = (
        oracles.compute_qdata((unquantized + offset) / scales, quant) for offset in (-atol, atol)
    )
    assert ((lower_bound <= values.double()) & (values.double() <= upper_bound)).all()


def check_quantized_case(case, tensors, quant, function=call_quantized):
    actual, *pre_norm_sum = function(case, tensors, quant)
    oracle_kwargs = {"rounded_sum": pre_norm_sum[0].detach()} if pre_norm_sum else {}
    unquantized, *expected_sum = case.run_oracle(**to_float64(tensors), **oracle_kwargs)
    # With 16-bit inputs, the kernels use faster, less accurate activation functions.
    has_16_bit_input = any(t.itemsize == 2 for t in tensors.values())
    assert_quantized_close(actual, unquantized, quant, 5e-5 if has_16_bit_input else 1e-5)
    if pre_norm_sum:
        assert_close(pre_norm_sum[0], expected_sum[0])
    return actual


@parametrize_producers
@parametrize_quants
def test_quantized_output_matches_oracle_with_dynamic_and_static_scales(
    case, quant, backend, device
):
    tensors = case.make_tensors(device, (3, 5), 24, torch.bfloat16)
    scales = check_quantized_case(case, tensors, quant).scales
    check_quantized_case(case, tensors, replace(quant, scales=make_padded_view(scales * 0.6)))


@parametrize_producers
@pytest.mark.parametrize(
    ("n_cols", "group_size"),
    [(1, 0), (768, 0), (1001, 0), (33000, 0), (768, 128), (1536, 512), (600, 300), (33024, 128)],
)
def test_per_token_and_per_group_quantization_take_one_launch(
    case, n_cols, group_size, launches, device
):
    quant = Quant(per="group", group_size=group_size) if group_size else Quant()
    check_quantized_case(
        case, case.make_tensors(device, (1 if n_cols > 9999 else 3,), n_cols, torch.float16), quant
    )
    assert len(launches) == 1


@pytest.mark.parametrize("name", ["quantize", "layer_norm"])
@pytest.mark.parametrize("quant", [Quant(), Quant(per="group")], ids=["token", "group"])
def test_quantization_handles_very_wide_row(name, quant, launches, larger_tiles, device):
    check_quantized_case(
        PRODUCERS[name], PRODUCERS[name].make_tensors(device, (1,), 2**17 + 128), quant
    )


@pytest.mark.in_every_sample
def test_quantize_loops_over_wide_rows_with_few_programs(launches, device, monkeypatch):
    get_device_info = runtime_device.get_device_info
    small_device_fields = {"multiprocessors": 2, "shared_bytes": 2**17}
    monkeypatch.setattr(
        runtime_device,
        "get_device_info",
        lambda *args: dataclasses.replace(get_device_info(*args), **small_device_fields),
    )
    case = PRODUCERS["quantize"]
    check_quantized_case(case, case.make_tensors(device, (5,), 16384 + 8, torch.bfloat16), Quant())


@pytest.mark.parametrize("name", ["bias_gelu", "add_layer_norm"])
def test_int32_input_is_quantized_to_int8_in_one_launch(name, launches, device):
    case = CASES[name]
    tensors = case.make_tensors(device) | {
        "x" if "x" in case.axes else "input": torch.randint(-999, 999, (2, 19, 24))
        .int()
        .to(device),
        "dequant_scales": torch.rand(24, 1, device=device) / 10,
        "row_scales": torch.rand(2, 19, 1, device=device) / 10,
    }
    case = case._replace(attributes={"compute_dtype": "fp32"}) if name == "bias_gelu" else case
    check_quantized_case(case, tensors, Quant())
    assert len(launches) == 1


@parametrize_quants
def test_layer_norm_quantizes_output_normalized_over_several_axes(quant, backend, device):
    x = torch.randn(2, 3, 5, 24, device=device)
    unquantized = oracles.layer_norm_with_stats(x.double(), begin_norm_axis=2)[0]
    assert_quantized_close(
        actual := triton_ops.layer_norm(x, (5, 24), quant=quant), unquantized, quant
    )
    quant = replace(quant, scales=actual.scales / 2)
    assert_quantized_close(triton_ops.layer_norm(x, (5, 24), quant=quant), unquantized, quant)


@parametrize_producers
@configure_hypothesis(max_examples=20)
@given(data=st.data())
def test_quantized_output_matches_oracle_for_random_quants_shapes_and_layouts(
    case, backend, device, data
):
    torch.manual_seed(data.draw(st.integers(0, 999)))
    row_shape = data.draw(st.lists(st.integers(1, 4), max_size=2))
    group_size, dtype = data.draw(st.integers(1, 17)), data.draw(st.sampled_from(DTYPES))
    per = data.draw(st.sampled_from(["token", "tensor", "channel", "group"]))
    quant = Quant(
        dtype,
        per,
        axis=data.draw(st.integers(-1, len(row_shape))) if per == "channel" else None,
        group_size=group_size if per == "group" else None,
        bits=data.draw(st.integers(2, 8)) if dtype == torch.int8 else 8,
    )
    n_cols, views = group_size * data.draw(st.integers(1, 5)), st.sampled_from(VIEWS)
    tensors = case.make_tensors(device, row_shape, n_cols, data.draw(st.sampled_from(FLOATS)))
    tensors = {name: data.draw(views)(t) for name, t in tensors.items()}
    scales = check_quantized_case(case, tensors, quant).scales
    check_quantized_case(
        case, tensors, replace(quant, scales=data.draw(views)(scales * 0.7 + 1e-3))
    )


@parametrize_producers
@parametrize_quants
@pytest.mark.parametrize(("row_shape", "n_cols"), [((0, 2), 24), ((3, 2), 0)], ids=str)
def test_quantization_accepts_empty_tensors(case, quant, row_shape, n_cols, either_backend, device):
    assert (
        check_quantized_case(case, case.make_tensors(device, row_shape, n_cols), quant).scales > 0
    ).all()


@parametrize_dtypes
@pytest.mark.parametrize("rounding", ["even", "away"])
@pytest.mark.parametrize("scale", [1.0, 3.0, 41 / 64])
def test_quantize_rounds_ties_and_adjacent_floats(dtype, rounding, scale, backend, device):
    quant = Quant(dtype, rounding=rounding)
    representable = oracles.list_representable_values(quant).float()
    ties = (representable[1:] + representable[:-1]) / 2 * scale
    x = torch.cat([append_adjacent_floats(torch.cat([ties, -ties])), representable * scale]).to(
        device
    )
    for quant in (quant, replace(quant, scales=torch.tensor([scale], device=device))):  # noqa: B020
        values, scales = quantize(x, quant)
        assert scales.item() == scale
        assert torch.equal(
            values.double(), oracles.compute_qdata((x.double() / scale).float(), quant)
        )


@parametrize_dtypes
@pytest.mark.parametrize("per", ["token", "channel", "group"])
@pytest.mark.parametrize("input_dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_quantize_handles_zero_tiny_huge_and_nonfinite_rows(
    dtype, per, input_dtype, backend, device
):
    inf, nan = math.inf, math.nan
    rows = [[0, 0], [1e-40, 0], [1e-30, -1e-30], [3e38, -3e38], [-inf, 1], [1, nan]]
    x = torch.tensor(rows, dtype=input_dtype, device=device)
    quant = Quant(dtype, per, group_size=2 if per == "group" else None)
    values, scales = quantize(x[..., None] if per == "channel" else x, quant)
    values, scales, qmax = values.float().view(6, 2), scales.flatten(), oracles.get_qmax(quant)
    assert (scales[:4].isfinite() & (scales[:4] > 0)).all()
    assert scales[4] == inf and scales[5].isnan()
    assert values[0].tolist() == [0, 0] and abs(values[1, 0]) < 1
    assert values[2:5].tolist() == [[qmax, -qmax], [qmax, -qmax], [-qmax, 0]]
    assert (values[5] == 0).all() if dtype == torch.int8 else values[5].isnan().all()
    assert quantize(x, Quant(dtype, "tensor")).scales.isnan()


@parametrize_dtypes
@pytest.mark.parametrize("scale", [1, 0, 1e-44])
def test_quantize_saturates_with_static_scales(dtype, scale, backend, device):
    x = torch.tensor([1e6, -math.inf, 0, math.nan], device=device)
    quant = Quant(dtype, "tensor", scales=torch.tensor(float(scale), device=device))
    *values, nan = quantize(x, quant).values.float().tolist()
    assert values == [oracles.get_qmax(quant), -oracles.get_qmax(quant), 0]
    assert nan == 0 if dtype == torch.int8 else math.isnan(nan)


@pytest.mark.parametrize(
    "case",
    [
        case
        for granularity_prefix in ("", "channel_wise_")
        for dequantize_prefix in ("", "dequantize_")
        for case in paddle_cases.get_cases(
            f"fake_{granularity_prefix}quantize_{dequantize_prefix}abs_max"
        )
        if case.values[0]["attrs"]["bit_length"] <= 8
    ],
)
def test_quantize_and_fake_quantize_match_paddle(case, backend, device):
    arrays, attrs = paddle_cases.load_case(case, device), case["attrs"]
    quant = Quant(
        per="channel" if "quant_axis" in attrs else "tensor",
        axis=attrs.get("quant_axis"),
        bits=attrs["bit_length"],
        rounding=("even", "away")[attrs["round_type"]],
    )
    values, scales = quantize(x := arrays["x"].requires_grad_(), quant)
    actual = {"out": values.float(), "out_scale": scales.flatten() * oracles.get_qmax(quant)}
    if case["grads"]:
        actual["out"] = fake_quantize(x, quant)
        (actual["x_grad"],) = torch.autograd.grad(actual["out"], x, arrays["out_grad"])
    paddle_cases.assert_matches_arrays(actual, arrays, case)


@parametrize_quants
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_fake_quantize_equals_quantize_then_dequantize(quant, dtype, backend, device):
    x = torch.randn(3, 5, 24, dtype=dtype, device=device, requires_grad=True)
    grad = torch.randn_like(x)
    static_scales = quantize(x, quant).scales.mul(0.5).requires_grad_()
    for current_quant in (quant, replace(quant, scales=static_scales)):
        values, scales = quantize(x, current_quant)
        out = fake_quantize(x, current_quant)
        element_scales = oracles.expand_scales(scales.double(), x, quant)
        assert torch.equal(out, dequantize(values, scales, dtype))
        assert_close(out, values.double() * element_scales)

        ratio = x.detach().double() / element_scales
        clip_threshold = {E4M3: 464, E5M2: 61440}.get(quant.dtype, oracles.get_qmax(quant) + 0.5)
        is_in_range = ratio.abs() < clip_threshold
        assert is_in_range.all() == (current_quant is quant)
        trainable = [x] if current_quant is quant else [x, static_scales]
        x_grad, *scales_grads = torch.autograd.grad(out, trainable, grad)
        assert torch.equal(x_grad, grad * is_in_range)
    element_grads = grad * (values.double() - ratio * is_in_range)
    (expected_scales_grad,) = torch.autograd.grad(
        oracles.expand_scales(static_scales.double(), x, quant), static_scales, element_grads
    )
    assert_close(scales_grads[0], expected_scales_grad)


def test_fake_quantize_clips_gradient_like_pytorch(backend, device):
    x = torch.arange(-9, 9, 0.125, device=device, requires_grad=True)
    actual = fake_quantize(x, Quant(per="tensor", bits=4, scales=torch.ones((), device=device)))
    expected = torch.fake_quantize_per_tensor_affine(x, 1.0, 0, -7, 7)
    assert torch.equal(actual, expected)
    assert torch.equal(*(torch.autograd.grad(out.sum(), x)[0] for out in (actual, expected)))


def test_fake_quantize_supports_vmap_and_jvp(device):
    x = torch.tensor([[0.4, 9.0], [1.6, -2.5]], device=device)
    quant = Quant(per="tensor", bits=3, rounding="away", scales=torch.ones((), device=device))
    out, tangent = torch.func.jvp(torch.vmap(lambda x: fake_quantize(x, quant)), (x,), (x * 0 + 1,))
    assert (out.tolist(), tangent.tolist()) == ([[0, 3], [2, -3]], [[1, 0], [1, 1]])


@pytest.mark.parametrize("name", ["quantize", "bias_gelu", "gated_act", "scaled_add_rms_norm"])
def test_quantized_call_compiles_to_one_graph(name, backend, device):
    case = PRODUCERS[name]

    def call_with_traced_quant(case, tensors, quant):
        return call_quantized(
            case, tensors, Quant(per=quant.per, group_size=quant.group_size, scales=quant.scales)
        )

    for quant in (Quant(per="group", group_size=8), Quant(scales=torch.ones(1))):
        torch.compiler.reset()
        compiled = torch.compile(
            call_with_traced_quant, fullgraph=True, dynamic=True, backend="aot_eager"
        )
        with torch._dynamo.config.patch(error_on_recompile=True):
            for n_rows in (3, 5):
                if quant.scales is not None:
                    quant = Quant(scales=torch.rand(n_rows, 1, device=device) / 50 + 0.01)
                check_quantized_case(case, case.make_tensors(device, (n_rows,)), quant, compiled)


@pytest.mark.parametrize("per", ["tensor", "token", "group"])
def test_quantize_scales_are_compatible_with_scaled_mm(per, backend, device):
    x, weight = torch.randn(32, 256, device=device), torch.randn(16, 256, device=device)
    (a, a_scales), (b, b_scales) = (quantize(t, Quant(E4M3, per)) for t in (x, weight))
    expected = linear(dequantize(a, a_scales), dequantize(b, b_scales))
    arguments = [a, b.T, a_scales, b_scales.t()]
    if per == "group":
        arguments[2:] = a_scales.T.contiguous().T, b_scales.T.contiguous()
    has_kernel = (
        per == "tensor" if device == "cpu" else torch.cuda.get_device_capability() == (9, 0)
    )
    # If the device has no `_scaled_mm` kernel, meta tensors check only PyTorch's shape rules.
    actual = torch._scaled_mm(
        *(t if has_kernel else t.to("meta") for t in arguments), out_dtype=torch.bfloat16
    )
    assert actual.shape == expected.shape
    assert not has_kernel or (actual - expected).abs().max() < expected.abs().max() / 100


@pytest.mark.parametrize(
    ("arguments", "error_type", "message"),
    [
        ({"dtype": torch.uint8}, ValueError, "dtype must be torch.int8 or"),
        ({"per": "row"}, ValueError, "per must be 'tensor' or"),
        ({"bits": 1}, ValueError, "bits must be 2 to 8 .* got 1"),
        ({"dtype": E4M3, "bits": 4}, ValueError, "8 for fp8, got 4"),
        ({"rounding": "up"}, ValueError, "rounding must be"),
        ({"bits": 4, "group_size": 128}, ValueError, "group_size=128 needs per='group', got"),
        ({"per": "tensor", "axis": 0}, ValueError, "axis=0 needs per='channel', got"),
        ({"per": "group", "group_size": 0}, ValueError, "group_size must be at least 1"),
        ({"per": "group", "group_size": 5}, ValueError, r"group_size must divide .* 24\], got 5"),
        ({"per": "channel", "axis": 3}, ValueError, "axis must be an axis"),
        ({"scales": 0.5}, TypeError, "scales must be a torch.Tensor"),
        ({"scales": torch.ones(1).half()}, TypeError, "scales must have dtype torch.float32"),
        ({"scales": torch.ones(2, 19)}, ValueError, r"per token.* \[2, 19, 1\], got \[2, 19\]"),
        ({"per": "tensor", "scales": torch.ones(2)}, ValueError, "per tensor.* one value"),
        (None, TypeError, "quant must be a triton_ops.Quant, got str"),
    ],
)
@pytest.mark.parametrize("name", ["quantize", "bias_gelu", "add_layer_norm"])
def test_invalid_quant_raises(name, arguments, error_type, message, either_backend, device):
    if arguments and torch.is_tensor(arguments.get("scales")):
        arguments = {**arguments, "scales": arguments["scales"].to(device)}
    with pytest.raises(error_type, match=message):
        call_quantized(
            PRODUCERS[name],
            PRODUCERS[name].make_tensors(device),
            Quant(**arguments) if arguments else "int8",
        )


def test_conflicting_quant_arguments_and_invalid_dequantize_scales_raise(either_backend, device):
    x = torch.ones(4, 8, device=device)
    with pytest.raises(ValueError, match="either quant or the four numbers"):
        triton_ops.fused_bias_act(x, quant_scale=1, quant=Quant())
    with pytest.raises(ValueError, match=r"scales must broadcast .* got \[4, 3\]"):
        dequantize(x, x[:, :3])
    with pytest.raises(ValueError, match=r"shape \[4\] do not broadcast .* scales\[:, None\]"):
        dequantize(x, x[:, 0])
