"""The direct launch path, which runs on GPUs but never in the interpreter."""

import pytest
import torch
import triton
from torch.profiler import ProfilerActivity, profile

from triton_ops import Quant, fake_quantize, fused_bias_act, layer_norm, quantize, scale
from triton_ops.ops.bias_act.api import BIAS_ACT
from triton_ops.runtime import device, plans
from triton_ops.runtime.plans import clear_plan_caches

from ..cases import CASES, parametrize_cases, parametrize_cases_without_matmul
from ..compare import as_tuple, compute_gradients
from ..views import make_misaligned_view, make_padded_view

pytestmark = pytest.mark.compiled


def normalize_record(record, inputs):
    """Return `record` with `inputs` replaced by their ids, and other tensors by their metadata."""

    def normalize(value):
        if isinstance(value, tuple):
            return tuple(map(normalize, value))
        if not torch.is_tensor(value):
            return type(value), value
        is_input = any(value is tensor for tensor in inputs)
        return id(value) if is_input else (value.shape, value.stride(), value.dtype)

    return record._replace(hooks=None, arguments=normalize(record.arguments))


def record_step(case, tensors, grad, driver):
    with driver.record_launches() as records:
        out = as_tuple(case(**tensors))[0]
        if out.requires_grad:
            compute_gradients(out, tensors, grad)
    return [normalize_record(record, [*tensors.values(), grad]) for record in records]


@parametrize_cases
@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_direct_launcher_passes_same_arguments_as_triton(case, target, driver, monkeypatch):
    driver.set_current_device(target)
    tensors = case.make_tensors("cpu")
    grad = torch.empty_like(case(**tensors)[0])
    record_step(case, tensors, grad, driver)
    monkeypatch.setattr(driver, "stream", 1234)  # differs from the stream during planning
    with monkeypatch.context() as patch:
        patch.setattr(triton.JITFunction, "run", None)
        direct_records = record_step(case, tensors, grad, driver)
    clear_plan_caches()
    assert direct_records == record_step(case, tensors, grad, driver)
    assert {record.stream for record in direct_records} == {1234}


def test_direct_launcher_passes_launch_hooks(driver):
    x, knobs = torch.empty(4, 64), triton.knobs.runtime
    fused_bias_act(x)
    with driver.record_launches() as records:
        fused_bias_act(x)
        knobs.launch_enter_hook.add(print)
        try:
            fused_bias_act(x)
        finally:
            knobs.launch_enter_hook.remove(print)
    without_hook, with_hook = records
    assert without_hook.hooks == (None, None, None)
    assert with_hook.hooks[0].get()["name"] == "bias_act_forward"
    assert with_hook.hooks[1:] == (knobs.launch_enter_hook, knobs.launch_exit_hook)
    assert normalize_record(without_hook, [x]) == normalize_record(with_hook, [x])


def make_leaf(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, requires_grad=True)


INT8_ARGUMENTS = {"quant_scale": 0.5, "quant_max_bound": 127, "quant_min_bound": -127}
# Each value is (the arguments of a planned call, a change that requires a new plan).
CHANGES = {
    "misaligned x": ({}, {"x": make_misaligned_view(make_leaf(64, 64))}),
    "misaligned bias": ({}, {"bias": make_misaligned_view(make_leaf(64))}),
    "misaligned grad": ({}, {"grad": make_misaligned_view(make_leaf(64, 64))}),
    "row stride": ({}, {"x": make_leaf(64, 65)[:, :64]}),
    "column stride": ({}, {"x": make_leaf(64, 64).t()}),
    "bias stride": ({}, {"bias": make_leaf(128)[::2]}),
    "expanded grad": ({}, {"grad": make_leaf(1).expand(64, 64)}),
    "one row": ({}, {"x": make_leaf(1, 64), "grad": make_leaf(1, 64)}),
    "one scale": ({"dequant_scales": make_leaf(64)}, {"dequant_scales": make_leaf(1)}),
    "dtype": ({}, {"x": make_leaf(64, 64, dtype=torch.float16), "grad": make_leaf(64, 64).half()}),
    "frozen bias": ({}, {"bias": make_leaf(64).detach()}),
    "different operand": ({"shift": make_leaf(64)}, {"shift": None, "smooth": make_leaf(64)}),
    "activation": ({}, {"act_method": "relu"}),
    "scale": (INT8_ARGUMENTS, {"quant_scale": 0.25}),
    "bound": (INT8_ARGUMENTS, {"quant_min_bound": -128}),
    "rounding": (INT8_ARGUMENTS, {"quant_round_type": 1}),
    "device": ({}, {"target": "sm_80"}),
}


@pytest.mark.parametrize(("planned_arguments", "change"), CHANGES.values(), ids=CHANGES)
def test_plan_cache_misses_when_call_changes(planned_arguments, change, driver):
    def record_call(grad, target="sm_90", **arguments):
        driver.set_current_device(target)
        tensors = {name: value for name, value in arguments.items() if torch.is_tensor(value)}
        return record_step(lambda **_: fused_bias_act(**arguments), tensors, grad, driver)

    arguments = {
        "x": make_leaf(64, 64),
        "bias": make_leaf(64),
        "grad": make_leaf(64, 64),
        **planned_arguments,
    }
    before, after = record_call(**arguments), record_call(**{**arguments, **change})
    clear_plan_caches()
    assert after == record_call(**{**arguments, **change})
    assert after != before


def test_launch_uses_tensor_device_instead_of_current_device(driver, monkeypatch):
    case = CASES["bias_gelu"]
    tensors = case.make_tensors("cpu")
    grad = torch.empty_like(case(**tensors)[0])
    clear_plan_caches()
    monkeypatch.setattr(device, "get_device_index", lambda tensor: "sm_80")
    # Each record's stream then holds the current device and the device that was queried.
    monkeypatch.setattr(driver, "get_current_stream", lambda device: (driver.device, device))
    for _ in range(2):
        records = record_step(case, tensors, grad, driver)
        assert {(r.binary.device, *r.stream) for r in records} == {("sm_80",) * 3}
        assert driver.get_current_device() == "sm_90"
    clear_plan_caches()


# At an odd width, backward has one more specialization, for batches large enough to flatten.
@pytest.mark.parametrize(("n_cols", "max_binaries"), [(768, 6), (1001, 7)])
def test_bias_act_bounds_compilations_across_row_counts(n_cols, max_binaries, driver):
    case = CASES["bias_gelu"]
    binaries = set()
    for n_rows in [*range(1, 301), 1000, 4096]:
        tensors = {"x": make_leaf(n_rows, n_cols), "bias": make_leaf(n_cols)}
        records = record_step(case, tensors, make_leaf(n_rows, n_cols), driver)
        binaries |= {id(record.binary) for record in records}
    assert len(binaries) <= max_binaries


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.complex64], ids=str)
def test_scale_does_not_recompile_for_new_scalar(dtype, driver):
    x = torch.empty(4, 64, dtype=dtype)
    with driver.record_launches() as records:
        for value in (0, 1, 16, -3, 2.5, 2**40, True):
            scale(x, value, value)
    assert len({id(record.binary) for record in records}) == 1
    assert len({record.arguments[8:] for record in records}) == 6


def test_plan_cache_size_is_bounded():
    for n_rows in range(1, 10001):
        fused_bias_act(torch.empty(n_rows, 8))
    assert len(BIAS_ACT.forward_plans) <= plans.MAX_PLANS < 10000


@parametrize_cases_without_matmul
def test_strided_inputs_run_no_aten_ops(case, driver):
    tensors = {
        name: make_padded_view(t) for name, t in case.make_tensors("cpu", (2, 40), 64).items()
    }
    grad = make_padded_view(torch.empty_like(case(**tensors)[0]))
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        forward, *backward = record_step(case, tensors, grad, driver)
    assert [event.name for event in profiler.events() if event.name.startswith("aten::")] == []
    assert len(backward) in (1, 2)
    assert all(id(tensor) in forward.arguments for tensor in tensors.values())
    assert id(grad) in backward[0].arguments


def test_bias_act_backward_launches_once_for_small_batch(driver):
    case = CASES["bias_gelu"]
    assert (
        len(record_step(case, case.make_tensors("cpu", (32,), 64), make_leaf(32, 64), driver)) == 2
    )


def test_launch_propagates_driver_error(driver, monkeypatch):
    class FailingRecords(list):
        def append(self, record):
            raise RuntimeError("out of resources")

    monkeypatch.setattr(driver, "_records", FailingRecords())
    with pytest.raises(RuntimeError, match="out of resources"):
        fused_bias_act(torch.empty(4, 64))


@parametrize_cases
def test_torch_compile_launches_same_kernels_as_eager(case, driver):
    torch.compiler.reset()
    compiled = torch.compile(lambda **tensors: case(**tensors)[0], fullgraph=True, dynamic=True)
    for n_rows in (3, 5, 70):
        tensors = case.make_tensors("cpu", (n_rows,))
        grad = torch.empty_like(case(**tensors)[0])
        expected = record_step(case, tensors, grad, driver)
        actual = record_step(compiled, tensors, grad, driver)
        assert [(r.binary, r.grid) for r in actual] == [(r.binary, r.grid) for r in expected]


def test_compile_hook_receives_every_kernel(driver, monkeypatch):
    kernel_names = []

    def record_name(fn, **_):
        kernel_names.append(fn.name)

    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", record_name)
    driver.set_current_device("sm_86")  # a target with no compiled kernels yet
    x, quant = make_leaf(70, 64), Quant(per="tensor", scales=torch.ones((), requires_grad=True))
    quantize(x, Quant(per="tensor"))
    layer_norm(x, [64], quant=Quant())
    fake_quantize(layer_norm(fused_bias_act(x), [64]), quant).backward(x.detach())
    prefixes = {name.rpartition("_")[0] for name in kernel_names}
    assert prefixes == {"bias_act", "norm", "broadcast", "add_partial"}
