"""Compilation, export, tracing and higher-order derivatives give correct gradients or raise."""

import io

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import triton_ops

from ..cases import CASES, parametrize_cases
from ..compare import (
    assert_all_close,
    assert_close,
    assert_matches_oracle,
    compute_gradients,
    to_float64,
)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    # A cached graph would hide changes to the code that AOTAutograd traces.
    with torch.compiler.config.patch(force_disable_caches=True):
        yield


def make_positional(function, tensors):
    names = list(tensors)
    return lambda *values: function(**dict(zip(names, values, strict=True)))


class CaseModule(torch.nn.Module):
    def __init__(self, case):
        super().__init__()
        self.case = case

    def forward(self, tensors):
        return self.case(**tensors)


@parametrize_cases
def test_compile_uses_one_graph_for_all_row_counts(case, backend, device, request):
    # On the PyTorch backend, Inductor would spend most of the test's time compiling C++.
    compiler = "inductor" if backend == "triton" else "aot_eager"
    compiled = torch.compile(
        lambda **tensors: case(**tensors), fullgraph=True, dynamic=True, backend=compiler
    )
    with torch._dynamo.config.patch(error_on_recompile=True):
        for n_rows in (3, 5, 9, 70):
            assert_matches_oracle(case, case.make_tensors(device, (n_rows,)), compiled)
    if backend == "triton":
        assert sum(name != "add_partial_sums" for name in request.getfixturevalue("launches")) == 8


@pytest.mark.parametrize("qmax", [127, 448])
def test_compiled_static_quantization_matches_eager(qmax, backend, device):
    def quantize_bias_act(x, bias, scale):
        return triton_ops.fused_bias_act(
            x, bias, quant_scale=scale, quant_max_bound=qmax, quant_min_bound=-qmax
        )

    compiled = torch.compile(quantize_bias_act, fullgraph=True, dynamic=True, backend="aot_eager")
    for n_rows, scale in ((3, 0.5), (5, 0.25), (9, 0.125)):
        args = (*CASES["bias_gelu"].make_tensors(device, (n_rows,)).values(), scale)
        actual = compiled(*args)
        assert not actual.requires_grad
        assert torch.equal(actual.float(), quantize_bias_act(*args).float())


def test_autograd_function_compiles_with_dynamic_shapes(backend, device):
    def apply_gated_act(gate, up):
        return triton_ops.autograd.GatedAct.apply(gate, up, "silu")

    compiled = torch.compile(apply_gated_act, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_matches_oracle(CASES["gated_act"], CASES["gated_act"].make_tensors(device), compiled)


def test_compiled_function_respects_backend_selection(launches, device):
    compiled = torch.compile(triton_ops.gated_act, fullgraph=True, backend="aot_eager")
    x = torch.randn(3, 8, device=device)
    for backend_name, n_launches in (("torch", 0), ("triton", 1), ("torch", 1)):
        with triton_ops.backend(backend_name):
            compiled(x, x)
        assert len(launches) == n_launches


@parametrize_cases
@pytest.mark.parametrize("strict", [False, True])
def test_export_preserves_gradients(case, strict, backend, device):
    module = CaseModule(case)
    detached_tensors = {name: t.detach() for name, t in case.make_tensors(device).items()}
    exported = (
        torch.export.export(module, (detached_tensors,), strict=strict)
        .run_decompositions()
        .module()
    )
    assert_matches_oracle(case, case.make_tensors(device), lambda **tensors: exported(tensors))


def test_exported_program_supports_torch_backend_and_forward_ad(launches, device):
    case = CASES["bias_gelu"]
    tensors = case.make_tensors(device)
    exported = torch.export.export(CaseModule(case), (tensors,)).module()
    with triton_ops.backend("torch"):
        assert_matches_oracle(case, tensors, lambda **tensors: exported(tensors))
    assert_tangents_match_oracle(case, lambda **tensors: exported(tensors), device)
    assert not launches


@pytest.mark.filterwarnings(
    "ignore"
)  # `torch.jit` is deprecated, and emits a warning for every shape check.
@pytest.mark.parametrize(
    "trace",
    [
        lambda f, args: make_fx(f)(*args),
        lambda f, args: make_fx(f, pre_dispatch=True)(*args),
        pytest.param(
            lambda f, args: torch.jit.trace(f, args),
            marks=pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="removed from torch"),
        ),
    ],
    ids=["make_fx", "pre_dispatch", "jit"],
)
def test_tracers_record_call(trace, backend, device):
    case = CASES["bias_gelu"]
    example_inputs = tuple(t.detach() for t in case.make_tensors(device).values())
    traced = trace(lambda x, bias: case(x=x, bias=bias), example_inputs)
    assert_matches_oracle(case, case.make_tensors(device), lambda x, bias: traced(x, bias))


@parametrize_cases
def test_second_derivatives_match_float64(case, backend, device):
    def compute_second_derivatives(function, tensors):
        first_derivatives = compute_gradients(
            sum(out.sin().sum() for out in function(**tensors)), tensors, create_graph=True
        )
        return compute_gradients(sum(grad.square().sum() for grad in first_derivatives), tensors)

    tensors = case.make_tensors(device, (3,), 4, torch.float64)
    for actual, expected in zip(
        compute_second_derivatives(case, tensors),
        compute_second_derivatives(case.run_oracle, tensors),
        strict=True,
    ):
        assert_close(actual, expected)


def assert_tangents_match_oracle(case, function, device):
    with forward_ad.dual_level():
        tensors = case.make_tensors(device)
        duals = {
            name: forward_ad.make_dual(t.detach(), torch.randn_like(t))
            for name, t in tensors.items()
        }
        actual, expected = (
            [forward_ad.unpack_dual(out).tangent for out in f(**duals)]
            for f in (function, case.run_oracle)
        )
        assert_all_close(actual, expected)


@parametrize_cases
def test_forward_ad_matches_float64(case, either_backend, device):
    assert_tangents_match_oracle(case, case, device)


@parametrize_cases
def test_vmap_of_jacrev_matches_float64(case, either_backend, device):
    tensors = case.make_tensors(device, (2,), 3, torch.float64)
    batch = [torch.stack([t.detach(), t.detach() / 2]) for t in tensors.values()]
    actual, expected = (
        torch.func.vmap(torch.func.jacrev(make_positional(f, tensors)))(*batch)
        for f in (case, case.run_oracle)
    )
    assert_all_close(actual, expected)


@parametrize_cases
def test_vectorized_jacobian_matches_float64(case, backend, device):
    tensors = case.make_tensors(device, (2,), 3, torch.float64)
    actual, expected = (
        torch.autograd.functional.jacobian(
            make_positional(f, tensors), tuple(tensors.values()), vectorize=True
        )
        for f in (case, case.run_oracle)
    )
    for actual_jacobians, expected_jacobians in zip(actual, expected, strict=True):
        assert_all_close(actual_jacobians, expected_jacobians)


def test_backward_raises_after_saved_input_is_modified(launches, device):
    x = torch.randn(3, 8, device=device, requires_grad=True) * 1
    out = triton_ops.fused_bias_act(x)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@parametrize_cases
def test_op_supports_tensor_subclasses_and_inference_mode(case, backend, device):
    class TensorSubclass(torch.Tensor):
        pass

    tensors = case.make_tensors(device)
    assert_matches_oracle(
        case, {name: t.as_subclass(TensorSubclass) for name, t in tensors.items()}
    )
    with torch.inference_mode():
        outputs = case(**tensors)
    assert outputs[0].is_inference()
    assert_all_close(outputs, case.run_oracle(**to_float64(tensors)))


DYNAMIC_SCALAR_CALLS = {
    "scale": lambda x, scalar: triton_ops.scale(x, scalar),
    "bias": lambda x, scalar: triton_ops.scale(x, 2.0, scalar, bias_after_scale=False),
    "divisor": lambda x, scalar: triton_ops.div_scale(x, scalar),
    "functor": lambda x, scalar: triton_ops.fused_elemwise_activation(
        x, x, ["scale", "elementwise_mul"], scale=scalar
    ),
    "max_range": lambda x, scalar: triton_ops.fake_dequantize_max_abs(x, x.new_ones(1), scalar),
    "quant_scale": lambda x, scalar: triton_ops.fused_bias_act(
        x.detach(), quant_scale=scalar, quant_max_bound=127, quant_min_bound=-127
    ),
}


@pytest.mark.parametrize(
    ("name", "step"), [*((name, 0.1) for name in DYNAMIC_SCALAR_CALLS), ("scale", 3)]
)
def test_dynamic_scalar_compiles_at_most_two_graphs(name, step, backend, device):
    function, counter = DYNAMIC_SCALAR_CALLS[name], CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(function, fullgraph=True, backend=counter)
    x = torch.randn(3, 8, dtype=torch.float64, device=device, requires_grad=True)
    for scalar in [step * n for n in range(1, 12)]:
        outputs = compiled(x, scalar), function(x, scalar)
        torch.testing.assert_close(*outputs, rtol=1e-14, atol=0)
        if outputs[1].requires_grad:
            assert_all_close(*(torch.autograd.grad(out.sum(), x) for out in outputs))
    assert counter.frame_count <= 2


@parametrize_cases
@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="removed from torch")
def test_jit_trace_matches_float64(case, either_backend, device):
    example_inputs = case.make_tensors(device)
    traced = torch.jit.trace(
        make_positional(case, example_inputs), tuple(example_inputs.values()), check_trace=False
    )
    assert_matches_oracle(case, case.make_tensors(device), lambda **t: traced(*t.values()))


class NamedTupleOutputModule(torch.nn.Module):
    def forward(self, x):
        return triton_ops.quantize(x, triton_ops.Quant()), triton_ops.layer_norm_with_stats(x)


def test_public_types_round_trip_through_save_and_export(backend, device):
    x, module = torch.randn(3, 8, device=device), NamedTupleOutputModule()
    torch.export.save(torch.export.export(module, (x,)), program_file := io.BytesIO())
    torch.save((*module(x), triton_ops.Quant(per="group")), outputs_file := io.BytesIO())
    *loaded, quant = torch.load(io.BytesIO(outputs_file.getvalue()), weights_only=True)
    assert quant == triton_ops.Quant(per="group")
    for outputs in (loaded, torch.export.load(io.BytesIO(program_file.getvalue())).module()(x)):
        for actual, expected in zip(outputs, module(x), strict=True):
            assert actual._fields == expected._fields
            torch.testing.assert_close(tuple(actual), tuple(expected))
