"""Tests specific to the normalization functions and modules."""

import functools
import itertools

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional

import triton_ops
from triton_ops import add_layer_norm, add_rms_norm, layer_norm, layer_norm_with_stats, rms_norm
from triton_ops.ops.norm import backward_tiling
from triton_ops.runtime.plans import clear_plan_caches

from .. import oracles, paddle_cases
from ..cases import CASES, Case
from ..compare import FLOATS, assert_all_close, assert_close, assert_matches_oracle
from ..views import VIEWS
from .utilities import record_saved_tensors

NORM_CASES = {name: case for name, case in CASES.items() if "norm" in case.name}


@pytest.mark.parametrize("case", paddle_cases.get_cases("layer_norm"))
def test_layer_norm_with_stats_matches_paddle(case, backend, device):
    paddle_cases.check_case(layer_norm_with_stats, case, device, has_float32_attribute=True)


@pytest.mark.parametrize(
    "case", paddle_cases.get_cases("fused_layer_norm") + paddle_cases.get_cases("fused_rms_norm")
)
def test_residual_norms_match_paddle(case, backend, device):
    arrays, attrs = paddle_cases.load_case(case, device), case["attrs"]
    x, residual = arrays["x"], arrays.get("residual")
    quant = None
    if attrs["quant_scale"] > 0:
        scale = torch.tensor(1 / (attrs["quant_scale"] * attrs["quant_max_bound"]), device=device)
        rounding = ("even", "away")[attrs["quant_round_type"]]
        quant = triton_ops.Quant(arrays["out"].dtype, "tensor", rounding=rounding, scales=scale)
    out, pre_norm_sum = (add_layer_norm if case["op"] == "fused_layer_norm" else add_rms_norm)(
        x,
        residual if residual is None else residual * attrs.get("residual_alpha", 1),
        x.shape[attrs["begin_norm_axis"] :],
        arrays["norm_weight"],
        bias=arrays.get("norm_bias"),
        eps=attrs["epsilon"],
        input_bias=arrays.get("bias"),
        quant=quant,
    )
    if quant:
        out, arrays["out"] = out.values.float(), arrays["out"].float()
    actual = {"out": out} if residual is None else {"out": out, "residual_out": pre_norm_sum}
    paddle_cases.assert_matches_arrays(actual, arrays, case)


def get_op_info(name):
    pytest.importorskip("expecttest")
    from torch.testing._internal.common_methods_invocations import op_db

    return next(op for op in op_db if op.name == name)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(
    ("name", "function", "torch_function"),
    [
        ("nn.functional.layer_norm", layer_norm, functional.layer_norm),
        ("native_layer_norm", layer_norm, functional.layer_norm),
        ("nn.functional.rms_norm", rms_norm, functional.rms_norm),
    ],
)
def test_norm_matches_pytorch_on_op_info_samples(
    name, function, torch_function, dtype, backend, device
):
    for sample in get_op_info(name).sample_inputs(device, dtype, requires_grad=True):
        args = (sample.input, *sample.args)
        float64_args = [
            arg.detach().double().requires_grad_() if torch.is_tensor(arg) else arg for arg in args
        ]
        out = function(*args, **sample.kwargs)
        assert out.dtype == torch_function(*args, **sample.kwargs).dtype
        default_eps = {"eps": 2**-23} if function is rms_norm and dtype != torch.float64 else {}
        expected = torch_function(*float64_args, **{**default_eps, **sample.kwargs})
        grad = torch.randn_like(out)
        actual = (out, *torch.autograd.grad(out, list(filter(torch.is_tensor, args)), grad))
        expected = (
            expected,
            *torch.autograd.grad(expected, list(filter(torch.is_tensor, float64_args)), grad),
        )
        assert_all_close(actual, expected)


@pytest.mark.parametrize(
    ("name", "function"), [("nn.functional.rms_norm", rms_norm), ("native_layer_norm", layer_norm)]
)
def test_norm_rejects_op_info_error_inputs(name, function, either_backend, device):
    errors = list(get_op_info(name).error_inputs(device))
    assert errors
    for error in errors:
        with pytest.raises(ValueError, match=r"^(normalized_shape|weight|bias) must"):
            function(error.sample_input.input, *error.sample_input.args)


@pytest.mark.parametrize("case", NORM_CASES.values(), ids=NORM_CASES)
@pytest.mark.parametrize(
    ("n_rows", "n_cols"), [(19, 768), (5, 5120), (2, 11008), (2, 20001), (2, 40000)]
)
def test_norm_matches_float64_for_each_row_tiling(
    case, n_rows, n_cols, launches, larger_tiles, device
):
    assert_matches_oracle(case, case.make_tensors(device, (n_rows,), n_cols, torch.float16))
    assert launches


@pytest.mark.parametrize(
    "n_cols", [4, 12, pytest.param(776, marks=pytest.mark.in_every_sample), 5120]
)
def test_add_layer_norm_accepts_16_bit_input_with_float32_residual(
    n_cols, launches, larger_tiles, device
):
    tensors = CASES["add_layer_norm"].make_tensors(device, (7,), n_cols)
    tensors["input"] = tensors["input"].detach().bfloat16().requires_grad_()
    assert_matches_oracle(CASES["add_layer_norm"], tensors)
    assert "norm_backward" in launches


@pytest.mark.parametrize("name", ["layer_norm", "scaled_add_rms_norm"])
@pytest.mark.parametrize(
    ("n_cols", "dtype"), [(2050, torch.bfloat16), (300, torch.float16), (2049, torch.float32)]
)
def test_norm_backward_matches_float64_for_pipelined_narrow_loads(
    name, n_cols, dtype, launches, larger_tiles, device
):
    assert_matches_oracle(CASES[name], CASES[name].make_tensors(device, (9,), n_cols, dtype))
    assert "norm_backward" in launches


@pytest.mark.in_every_sample
@pytest.mark.parametrize(("n_cols", "dtype"), [(11008, torch.bfloat16), (14336, torch.float16)])
def test_layer_norm_backward_with_packed_input_matches_float64(
    n_cols, dtype, launches, larger_tiles, monkeypatch, device
):
    monkeypatch.setattr(backward_tiling, "_should_pack_input", lambda *args: True)
    clear_plan_caches()
    case = CASES["layer_norm"]
    assert_matches_oracle(case, case.make_tensors(device, (5,), n_cols, dtype))
    clear_plan_caches()
    assert "norm_backward" in launches and "norm_backward_row_sums" not in launches


@pytest.mark.parametrize(
    ("name", "n_cols"),
    [
        pytest.param("layer_norm", 16384, marks=pytest.mark.in_every_sample),
        ("layer_norm", 12296),  # the second half has an empty last tile
        ("with_stats", 11000),
        ("add_layer_norm", 12288),
        ("scaled_add_rms_norm", 10248),
    ],
)
def test_norm_backward_with_paired_programs_matches_float64(
    name, n_cols, launches, larger_tiles, monkeypatch, device
):
    monkeypatch.setattr(backward_tiling, "_should_pack_input", lambda *args: False)
    monkeypatch.setattr(backward_tiling, "MIN_PAIRED_STAGES", 1)
    clear_plan_caches()
    assert_matches_oracle(
        CASES[name], CASES[name].make_tensors(device, (5,), n_cols, torch.float16)
    )
    clear_plan_caches()
    assert "norm_backward" in launches and "norm_backward_row_sums" not in launches


@pytest.mark.parametrize("name", ["with_stats", "scaled_add_rms_norm"])
def test_norm_backward_uses_row_sums_kernel_for_wide_float64_rows(
    name, launches, larger_tiles, device
):
    assert_matches_oracle(CASES[name], CASES[name].make_tensors(device, (2,), 16500, torch.float64))
    assert "norm_backward_row_sums" in launches


@pytest.mark.parametrize(("n_rows", "n_cols"), [(2, 131073), (65537, 8)])
def test_layer_norm_handles_large_row_and_column_counts(
    n_rows, n_cols, backend, larger_tiles, device
):
    assert_matches_oracle(
        CASES["layer_norm"], CASES["layer_norm"].make_tensors(device, (n_rows,), n_cols)
    )


@pytest.mark.parametrize("name", ["with_stats", "scaled_add_rms_norm"])
def test_norm_splits_wide_rows_across_programs(name, launches, larger_tiles, device):
    tensors = CASES[name].make_tensors(device, (2,), 2**17 + 4104)
    with torch.no_grad():  # give each split a different mean
        next(iter(tensors.values())).add_(torch.linspace(-3, 5, 2**17 + 4104, device=device))
    assert_matches_oracle(CASES[name], tensors)
    assert launches.count("norm_forward") == 2


@pytest.mark.parametrize("n_cols", [4, 1000, 40001, 140001])
def test_layer_norm_keeps_precision_with_large_mean(n_cols, backend, larger_tiles, device):
    tensors = CASES["with_stats"].make_tensors(device, (2,), n_cols)
    tensors["x"] = (tensors["x"].detach() + 40000).requires_grad_()
    assert_matches_oracle(CASES["with_stats"], tensors)


@pytest.mark.parametrize("n_cols", [7, 777, 40001, 140001])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_layer_norm_maps_constant_row_to_zero(n_cols, dtype, backend, device):
    x = torch.tensor([[40000.1], [0.3], [0.0]], device=device).to(dtype).expand(3, n_cols)
    out, mean, variance = layer_norm_with_stats(x)
    assert_close(mean, x[:, 0].double())
    assert_all_close((out, variance), (torch.zeros_like(out), torch.zeros_like(variance)))


@pytest.mark.parametrize("n_cols", [7, 1001, 20001, 140001])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_layer_norm_maps_huge_constant_row_to_zero(n_cols, dtype, backend, larger_tiles, device):
    values = torch.tensor([[1.1e27], [-3.3e38], [7.7e14]], device=device).to(dtype)
    out, mean, variance = layer_norm_with_stats(values.expand(3, n_cols))
    assert not out.any() and not variance.any() and torch.equal(mean, values[:, 0].float())


@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
@pytest.mark.parametrize(
    ("n_cols", "dtype", "magnitude", "eps"),
    [
        pytest.param(8, torch.float32, 1e-20, 0, marks=pytest.mark.in_every_sample),
        (8, torch.float32, 1e-35, 0),
        (768, torch.bfloat16, 2.0**100, 1e-5),
        (1001, torch.float32, 1e37, 1e-5),
        (40001, torch.float32, 1e20, 1e-5),
        (40001, torch.float32, 1e-25, 0),
        (140001, torch.float32, 1e35, 1e-5),
        (140001, torch.float32, 1e-25, 0),
        (24, torch.float64, 2.0**800, 0),
        (24, torch.float64, 2.0**-800, 0),
    ],
    ids=str,
)
def test_norm_handles_rows_whose_squares_overflow_or_underflow(
    name, n_cols, dtype, magnitude, eps, backend, larger_tiles, device
):
    unit_x = torch.randn(2, n_cols, device=device).to(dtype)
    magnitudes = torch.tensor([[magnitude], [1]], dtype=torch.float64, device=device)
    x, grad = (unit_x * magnitudes).to(dtype).requires_grad_(), torch.randn_like(unit_x)
    actual = getattr(triton_ops, name)(x, [n_cols], eps=eps)
    # A norm is scale-invariant if `eps` is rescaled too, so the oracle can use an in-range row.
    rescaled_x = (x.detach() / magnitudes).requires_grad_()
    expected = torch.stack(
        [
            getattr(oracles, name)(row, eps=eps / factor / factor)
            for row, factor in zip(rescaled_x, (magnitude, 1), strict=True)
        ]
    )
    assert_close(actual, expected)
    actual_grad, expected_grad = (
        torch.autograd.grad(y, t, grad.to(y.dtype))[0]
        for y, t in ((actual, x), (expected, rescaled_x))
    )
    assert_close((actual_grad * magnitudes).to(dtype), expected_grad)
    if backend == "triton":
        assert torch.equal(actual[1], getattr(triton_ops, name)(unit_x, [n_cols], eps=eps)[1])


def test_layer_norm_row_with_large_mean_does_not_affect_other_rows(backend, device):
    x = torch.randn(3, 100, device=device)
    expected = layer_norm(x, [100])
    x[1] += 40000
    assert torch.equal(layer_norm(x, [100])[::2], expected[::2])


def test_layer_norm_variance_excludes_masked_lanes(backend, device):
    stats = layer_norm_with_stats(torch.tensor([[1.0, 2.0, 3.0]], device=device))
    assert stats.variance.item() == pytest.approx(2 / 3)


@pytest.mark.parametrize("n_cols", [24, 40001, 140001])
def test_norm_confines_nan_to_its_row(n_cols, backend, device):
    x = torch.randn(3, n_cols, device=device)
    x[1, -1] = torch.nan
    for result in (*layer_norm_with_stats(x), rms_norm(x, [n_cols])):
        assert result[1].isnan().all()
        assert result[::2].isfinite().all()


@pytest.mark.parametrize(
    ("name", "output_indices"),
    [
        *[
            ("with_stats", output_indices)
            for n in (1, 2)
            for output_indices in itertools.combinations(range(3), n)
        ],
        *itertools.product(["add_layer_norm", "scaled_add_rms_norm"], [(0,), (1,)]),
    ],
    ids=str,
)
def test_norm_backward_handles_subset_of_outputs(name, output_indices, backend, device):
    assert_matches_oracle(
        CASES[name], CASES[name].make_tensors(device), output_indices=output_indices
    )


def test_variance_backward_leaves_scale_and_bias_grads_none(backend, device):
    tensors = CASES["with_stats"].make_tensors(device)
    CASES["with_stats"](**tensors)[2].sum().backward()
    assert [t.grad is None for t in tensors.values()] == [False, True, True]


@pytest.mark.parametrize("axis", [0, 1, 2, 3, -2, -4])
@pytest.mark.parametrize("view", VIEWS[:3])
def test_layer_norm_with_stats_accepts_any_begin_norm_axis(axis, view, backend, device):
    shape = (2, 3, 4, 5)
    case = Case("layer_norm_with_stats", {}, {"begin_norm_axis": axis})
    shapes = {"x": shape, "scale": shape[axis:], "bias": shape[axis:]}
    tensors = {
        name: view(torch.randn(size, device=device, requires_grad=True))
        for name, size in shapes.items()
    }
    assert_matches_oracle(case, tensors, make_grad=lambda out: view(torch.randn_like(out)))


def test_add_layer_norm_normalizes_over_two_axes(backend, device):
    x, residual = torch.randn(2, 5, 3, 4, device=device)
    bias, scales, row_scales = (torch.randn(size, device=device) for size in ((3, 4), 12, 5))
    out, pre_norm_sum = add_layer_norm(
        x, residual, (3, 4), input_bias=bias, dequant_scales=scales, row_scales=row_scales
    )
    expected_sum = x.double() * row_scales.view(5, 1, 1) * scales.view(3, 4) + bias + residual
    assert_all_close(
        (out, pre_norm_sum), (functional.layer_norm(expected_sum, (3, 4)), expected_sum)
    )


@pytest.mark.parametrize("name", ["add_layer_norm", "add_rms_norm"])
@pytest.mark.parametrize(
    ("x_dtype", "residual_dtype", "out_dtype", "expected"),
    [
        (torch.bfloat16, torch.float32, None, (torch.bfloat16, torch.float32)),
        (torch.float16, None, None, (torch.float16, torch.float16)),
        (torch.float32, torch.float32, torch.bfloat16, (torch.bfloat16, torch.float32)),
        (torch.int32, torch.bfloat16, None, (torch.bfloat16, torch.bfloat16)),
        (torch.int32, torch.float64, None, (torch.float64, torch.float64)),
        (torch.int32, None, None, (torch.float32, torch.float32)),
    ],
    ids=str,
)
def test_residual_norm_infers_output_dtypes(
    name, x_dtype, residual_dtype, out_dtype, expected, backend, device
):
    attributes = {
        "out_dtype": out_dtype,
        "eps": 1e-5,
        **({} if residual_dtype else {"residual": None}),
    }
    case = Case(
        name, {"input": "*C", "weight": "C", "dequant_scales": "C", "row_scales": "*"}, attributes
    )
    tensors = case.make_tensors(device)
    tensors["input"] = (
        (tensors["input"].detach() * 9).to(x_dtype).requires_grad_(x_dtype != torch.int32)
    )
    if residual_dtype:
        tensors["residual"] = (
            torch.randn(2, 19, 24, device=device).to(residual_dtype).requires_grad_()
        )
    assert tuple(out.dtype for out in case(**tensors)) == expected
    assert_matches_oracle(case, tensors)


@pytest.mark.parametrize("name", ["dequant_scales", "row_scales"])
def test_add_layer_norm_accepts_single_element_scales(name, backend, device):
    case = Case("add_layer_norm", {"input": "*C", "residual": "*C", name: "1"}, {})
    assert_matches_oracle(case, case.make_tensors(device))


def test_add_layer_norm_saves_sum_instead_of_input_and_residual(launches, device):
    tensors = CASES["add_layer_norm"].make_tensors(device)
    with record_saved_tensors() as saved_tensors:
        _, pre_norm_sum = CASES["add_layer_norm"](**tensors)
    assert [t.data_ptr() for t in saved_tensors if t.shape == pre_norm_sum.shape] == [
        pre_norm_sum.data_ptr()
    ]


def test_add_rms_norm_input_and_residual_grads_do_not_alias(backend, device):
    x, residual = (torch.randn(3, 8, device=device, requires_grad=True) for _ in range(2))
    add_rms_norm(x, residual, [8])[1].sum().backward()
    x.sum().backward()
    assert (x.grad.unique().tolist(), residual.grad.unique().tolist()) == ([2], [1])


def test_layer_norm_bias_grad_of_3d_input_does_not_modify_incoming_grad(backend, device):
    x, other = (torch.randn(2, 3, 8, device=device, requires_grad=True) for _ in range(2))
    bias = torch.zeros(8, device=device, requires_grad=True)
    (layer_norm(x, [8], bias=bias) + other).backward(torch.ones_like(x))
    assert (bias.grad.tolist(), other.grad.unique().tolist()) == ([6] * 8, [1])


@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
@pytest.mark.parametrize("weight_dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_norm_output_dtype_matches_pytorch_under_cuda_autocast(
    name, dtype, weight_dtype, either_backend
):
    torch.set_autocast_enabled("cuda", True)  # `torch.autocast("cuda")` requires a real GPU
    try:
        with FakeTensorMode():
            x = torch.empty(2, 8, dtype=dtype, device="cuda")
            weight = torch.empty(8, dtype=weight_dtype, device="cuda")
            actual, expected = (
                getattr(module, name)(x, (8,), weight) for module in (triton_ops, functional)
            )
            with_out_dtype = getattr(triton_ops, name)(x, (8,), weight, out_dtype=torch.bfloat16)
    finally:
        torch.set_autocast_enabled("cuda", False)
    assert (actual.dtype, with_out_dtype.dtype) == (expected.dtype, torch.bfloat16)


@pytest.mark.parametrize(
    ("name", "kwargs"),
    [
        ("LayerNorm", {}),
        ("LayerNorm", {"bias": False, "eps": 0.1}),
        ("LayerNorm", {"elementwise_affine": False}),
        ("RMSNorm", {}),
        ("RMSNorm", {"elementwise_affine": False, "eps": 0.1}),
    ],
    ids=str,
)
def test_norm_modules_match_pytorch_modules(name, kwargs, backend, device):
    torch_module = getattr(torch.nn, name)((3, 8), **kwargs, device=device, dtype=torch.float64)
    for parameter in torch_module.parameters():
        torch.nn.init.normal_(parameter)
    module = getattr(triton_ops.nn, name)((3, 8), **kwargs, device=device, dtype=torch.float64)
    module.load_state_dict(torch_module.state_dict())
    assert isinstance(module, type(torch_module))
    x = torch.randn(5, 3, 8, dtype=torch.float64, device=device, requires_grad=True)
    assert_all_close(
        *[
            (m(x), *torch.autograd.grad(m(x), [x, *m.parameters()], x.cos()))
            for m in (module, torch_module)
        ]
    )


def test_bias_act_module_computes_output_and_bias_grad(backend, device):
    module = triton_ops.nn.BiasAct(4, "reglu", device=device)
    module.load_state_dict({"bias": torch.tensor([1.0, -1.0, 2.0, 2.0])})
    out = module(torch.zeros(4, device=device))
    out.sum().backward()
    assert (out.tolist(), module.bias.grad.tolist()) == ([2, 0], [2, 0, 1, 0])


def test_norm_rejects_weight_passed_as_normalized_shape(either_backend, device):
    x = torch.ones(4, 8, device=device)
    for function in (rms_norm, layer_norm, functools.partial(add_rms_norm, x)):
        with pytest.raises(TypeError, match=r"normalized_shape must be sizes.*the weight comes"):
            function(x, x[0])
