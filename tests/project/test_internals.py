"""The private PyTorch and Triton APIs behave as `triton_ops.internals` assumes."""

import io

import pytest
import torch
import triton
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import triton_ops
from triton_ops import internals

pytestmark = pytest.mark.compiled


def evaluate_inside(predicate, run):
    """Return `predicate()`, evaluated inside a function that `run` calls on a tensor."""
    results = []
    run(lambda x: results.append(predicate()) or x + 1, torch.ones(2))
    return results[0]


def run_in_dual_level(function, x):
    with forward_ad.dual_level():
        function(x)


def test_is_transformed_detects_vmap_and_forward_ad():
    assert not internals.is_transformed()
    assert evaluate_inside(internals.is_transformed, lambda function, x: torch.vmap(function)(x))
    assert evaluate_inside(internals.is_transformed, run_in_dual_level)


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_is_traced_detects_make_fx(pre_dispatch):
    assert evaluate_inside(
        internals.is_traced, lambda function, x: make_fx(function, pre_dispatch=pre_dispatch)(x)
    )
    assert not internals.is_traced()


def test_is_zero_tensor_and_is_batched_detect_gradients():
    x = torch.ones(2, requires_grad=True)
    y, flags = x * 1, []
    y.register_hook(
        lambda g: flags.append((internals.is_zero_tensor(g), internals.is_batched([g])))
    )
    torch.autograd.grad(y.sgn().sum(), x, retain_graph=True)
    torch.autograd.grad(y, x, torch.eye(2), is_grads_batched=True)
    assert flags == [(True, False), (False, True)]


def test_below_autograd_disables_graph_recording():
    with internals.below_autograd():
        assert (torch.ones(1, requires_grad=True) * 2).grad_fn is None


def test_get_strided_allocator_applies_shape_strides_and_dtype():
    tensor = internals.get_strided_allocator("cpu")((2, 3), (3, 1), torch.bfloat16)
    assert (tensor.shape, tensor.stride(), tensor.dtype) == ((2, 3), (3, 1), torch.bfloat16)
    assert callable(internals.get_strided_allocator("cuda"))


class AddIsCompiling(torch.nn.Module):
    def forward(self, x):
        return x + internals.is_compiling()


def test_is_compiling_is_true_under_compile_and_false_under_export():
    module, x = AddIsCompiling(), torch.zeros(1)
    assert module(x) == 0
    assert torch.compile(module, fullgraph=True, backend="eager")(x) == 1
    for strict in (False, True):
        assert torch.export.export(module, (x,), strict=strict).module()(x) == 0


def test_get_version_counts_in_place_operations():
    assert internals.get_version(torch.zeros(2).add_(1).mul_(2)) == 2
    with torch.inference_mode():
        assert internals.get_version(torch.zeros(2).add_(1)) == 0


@internals.run_at_trace_time
def is_traced_by_dynamo():
    return torch.compiler.is_dynamo_compiling()


def test_run_at_trace_time_prevents_tracing():
    compiled = torch.compile(lambda x: x + is_traced_by_dynamo(), fullgraph=True, backend="eager")
    assert compiled(torch.zeros(())) == 0


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="removed from torch")
def test_is_jit_tracing_detects_jit_trace():
    assert evaluate_inside(internals.is_jit_tracing, torch.jit.trace)
    assert evaluate_inside(internals.is_traced, torch.jit.trace)
    assert not internals.is_jit_tracing()


def test_without_torch_function_drops_subclass():
    class Subclass(torch.Tensor):
        pass

    x = torch.ones(2).as_subclass(Subclass)
    with internals.without_torch_function():
        assert type(x + 1) is torch.Tensor


def test_get_view_base_returns_base_or_none():
    x = torch.ones(2)
    assert internals.get_view_base(x) is None
    assert internals.get_view_base(x[1:]) is x


def test_get_function_apply_records_backward():
    class Negate(torch.autograd.Function):
        forward = backward = staticmethod(lambda ctx, x: -x)

    x = torch.ones((), requires_grad=True)
    internals.get_function_apply(Negate)(x).backward()
    assert x.grad == -1


@pytest.mark.parametrize(
    ("matmul", "dtype", "out_dtype"),
    [
        (internals.int8_matmul, torch.int8, torch.int32),
        (internals.fp8_matmul, torch.float8_e4m3fn, torch.float32),
    ],
)
def test_8_bit_matmul_is_exact_on_small_integers(matmul, dtype, out_dtype):
    a, b = torch.randint(-8, 9, (2, 32, 32))
    actual = matmul(a.to(dtype), b.to(dtype).T)
    torch.testing.assert_close(actual, (a @ b.T).to(out_dtype), rtol=0, atol=0)


def test_get_tensor_leaves_flattens_nested_containers():
    x, y = torch.ones(1), torch.zeros(1)
    assert internals.get_tensor_leaves({"a": [x, 1], "b": (None, y)}) == [x, y]


def test_register_serializable_supports_export_round_trip():
    class QuantizedOutput(torch.nn.Module):
        def forward(self, x):
            return triton_ops.Quantized(x + 1, x + 2)

    x, buffer = torch.ones(1), io.BytesIO()
    torch.export.save(torch.export.export(QuantizedOutput(), (x,)), buffer)
    assert (
        type(torch.export.load(io.BytesIO(buffer.getvalue())).module()(x)) is triton_ops.Quantized
    )


@pytest.mark.parametrize("is_global", [False, True])
@pytest.mark.parametrize("hook", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_has_hooks_detects_module_and_global_hooks(hook, is_global):
    module = torch.nn.Identity()
    assert not internals.has_hooks(module)
    if is_global:
        register_hook = getattr(torch.nn.modules.module, f"register_module_{hook}_hook")
    else:
        register_hook = getattr(module, f"register_{hook}_hook")
    with register_hook(lambda *args: None):
        assert internals.has_hooks(module)


def test_get_autocast_devices_lists_devices_with_a_rule():
    devices = internals.get_autocast_devices("layer_norm")
    assert "cuda" in devices and "cpu" not in devices


def test_is_real_driver_is_false_only_for_compile_only_driver(monkeypatch):
    from triton.backends.nvidia.driver import CudaDriver

    assert not internals.is_real_driver()
    monkeypatch.setattr(internals.driver, "_active", CudaDriver.__new__(CudaDriver))
    assert internals.is_real_driver()


def test_launch_hooks_are_empty_chains_by_default():
    """Without `calls`, `make_direct_launcher` would take its slow path on every launch."""
    knobs = triton.knobs.runtime
    assert knobs.launch_enter_hook.calls == knobs.launch_exit_hook.calls == []
