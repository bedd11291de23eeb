"""Every public function under training features: checkpointing, autocast, gradcheck, copying."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import gradcheck, gradgradcheck
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import triton_ops
from triton_ops.dispatch.dispatcher import DISPATCHERS

from ..cases import CASES, QUANTIZED_CASES, parametrize_cases
from ..compare import assert_all_close, assert_matches_oracle, compute_gradients, to_float64
from .test_pytorch_features import CaseModule, _fresh_compiler, make_positional  # noqa: F401

ALL_CASES = CASES | QUANTIZED_CASES


def test_cases_cover_all_public_functions():
    functions = {case.name for case in ALL_CASES.values()} | {"fused_elemwise_add_activation"}
    # test_language_model_ops.py covers these.
    functions |= {"cross_entropy", "linear_cross_entropy", "apply_rotary_embedding"}
    non_operator_names = {"Quant", "Quantized", "autograd", "nn", "autotune", "override", "backend"}
    non_operator_names |= {"backend_for", "patch", "patched", "unpatch", "explain", "NormWithStats"}
    non_operator_names |= {"quantize_model", "fake_quantize_model", "load_quantized"}
    non_operator_names |= {"QuantizationConfig"}
    assert functions == set(triton_ops.__all__) - non_operator_names


class OpRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "triton_ops":
            self.calls.append((op, args))
        return op(*args, **kwargs or {})


def record_op_calls(case, device):
    tensors = case.make_tensors(device, (3,), 8)
    with OpRecorder() as recorder:
        if (out := case(**tensors)[0]).requires_grad:
            compute_gradients(out, tensors, torch.randn_like(out), allow_unused=True)
    return recorder.calls


# "soft_cap" belongs to a docs example, and only patched models call the other two.
OPS_WITHOUT_CASE = ("soft_cap", "norm_with_floats_quantized", "quantized_linear_group")
OPS_WITHOUT_CASE += ("cross_entropy", "linear_cross_entropy", "rotary_embedding")


@pytest.mark.parametrize("name", [name for name in DISPATCHERS if name not in OPS_WITHOUT_CASE])
def test_registered_op_passes_opcheck(name, launches, device):
    with FakeTensorMode(), torch.no_grad():
        case = next(
            candidate
            for candidate in ALL_CASES.values()
            if record_op_calls(candidate, device)[0][0]._opname == name
        )
    for op, args in record_op_calls(case, device):
        if op._opname.endswith("backward") or case in QUANTIZED_CASES.values():
            args = [arg.detach() if torch.is_tensor(arg) else arg for arg in args]
        assert set(torch.library.opcheck(op, tuple(args)).values()) == {"SUCCESS"}


@parametrize_cases
def test_op_compiles_with_static_shapes(case, launches, device):
    compiled = torch.compile(lambda **t: case(**t), fullgraph=True, backend="aot_eager")
    assert_matches_oracle(case, case.make_tensors(device, (5,)), compiled)
    assert len(launches) >= 2


@parametrize_cases
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_op_supports_checkpointing(case, use_reentrant, backend, device):
    tensors = case.make_tensors(device, (5,))
    float64_tensors = to_float64(tensors)
    outputs = checkpoint(
        make_positional(case, tensors), *tensors.values(), use_reentrant=use_reentrant
    )
    sum(out.sin().sum() for out in (*outputs, *case.run_oracle(**float64_tensors))).backward()
    assert_all_close(*([t.grad for t in group.values()] for group in (tensors, float64_tensors)))


@parametrize_cases
def test_backward_accepts_saved_tensors_unpacked_with_other_strides(case, launches, device):
    def unpack(tensor):
        return torch.stack([tensor, tensor], -1)[..., 1].to(device)

    def call_with_hooks(**tensors):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().cpu(), unpack):
            return case(**tensors)

    assert_matches_oracle(case, case.make_tensors(device, (5,)), call_with_hooks)
    assert len(launches) >= 2


@parametrize_cases
def test_op_supports_autocast_with_grad_scaler(case, backend, device):
    tensors = case.make_tensors(device, (5,), dtype=torch.float16, parameter_dtype=torch.float32)
    gain = torch.ones((), device=device, requires_grad=True)
    input_name, optimizer = next(iter(tensors)), torch.optim.SGD([gain], 1.0)
    float64_tensors = to_float64(tensors | {"gain": gain})
    float64_gain = float64_tensors.pop("gain")

    def compute_loss(function, tensors, gain):
        return function(**tensors | {input_name: tensors[input_name] * gain})[0].float().mean()

    compute_loss(case.run_oracle, float64_tensors, float64_gain).backward()
    # The first loss scale overflows float16, so the scaler must skip that optimizer step.
    for scale, expected in ((2.0**40, 1.0), (16.0, 1 - float64_gain.grad.item())):
        scaler = torch.amp.GradScaler(device, init_scale=scale)
        optimizer.zero_grad()
        with torch.autocast(device, torch.float16):
            scaled_loss = scaler.scale(compute_loss(case, tensors, gain))
        scaled_loss.backward()
        scaler.step(optimizer)
        assert gain.item() == pytest.approx(expected, abs=3e-3)


@parametrize_cases
def test_op_passes_gradcheck_and_gradgradcheck(case, backend, device):
    tensors = case.make_tensors(device, (2,), 3, torch.float64)
    function, inputs = make_positional(case, tensors), tuple(tensors.values())
    assert gradcheck(function, inputs, fast_mode=True, check_forward_ad=True)
    assert gradgradcheck(function, inputs, fast_mode=True)


@parametrize_cases
def test_func_grad_and_jvp_match_float64(case, either_backend, device):
    tensors = {
        name: t.detach() for name, t in case.make_tensors(device, (2,), 3, torch.float64).items()
    }

    def compute_derivatives(function):
        grads = torch.func.grad(lambda t: sum(out.sin().sum() for out in function(**t)))(tensors)
        tangents = torch.func.jvp(lambda t: function(**t), (tensors,), (tensors,))[1]
        return [*grads.values(), *tangents]

    assert_all_close(compute_derivatives(case), compute_derivatives(case.run_oracle))


@pytest.mark.parametrize("case", ALL_CASES.values(), ids=ALL_CASES)
def test_fake_and_meta_outputs_match_real_shapes_and_dtypes(case, launches, device):
    tensors = case.make_tensors(device, (3,))
    expected = case(**tensors)
    with FakeTensorMode() as mode:
        fake_outputs = case(**{name: mode.from_tensor(t) for name, t in tensors.items()})
    for actual in (fake_outputs, case(**case.make_tensors("meta", (3,)))):
        assert [(t.shape, t.dtype) for t in actual] == [(t.shape, t.dtype) for t in expected]


@pytest.mark.parametrize("case", QUANTIZED_CASES.values(), ids=QUANTIZED_CASES)
def test_quantizing_op_matches_eager_in_each_execution_mode(case, backend, device):
    """The expected values are the eager outputs, which test_quantize.py checks."""
    tensors = case.make_tensors(device, (5,))
    detached_tensors = {name: t.detach() for name, t in tensors.items()}
    expected_outputs = case(**tensors)
    with torch.inference_mode(), torch.autocast(device, torch.float16):
        outputs_by_mode = [case(**detached_tensors)]
    with ThreadPoolExecutor(2) as pool:
        outputs_by_mode += pool.map(lambda _: case(**tensors), range(2))
    outputs_by_mode += [
        torch.compile(CaseModule(case), fullgraph=True, backend="aot_eager")(tensors),
        torch.export.export(CaseModule(case), (detached_tensors,)).module()(tensors),
        checkpoint(lambda: case(**tensors), use_reentrant=False),
        [
            out[0]
            for out in torch.vmap(lambda t: case(**t))(
                {name: t[None] for name, t in detached_tensors.items()}
            )
        ],
    ]
    for outputs in outputs_by_mode:
        for out, expected in zip(outputs, expected_outputs, strict=True):
            torch.testing.assert_close(out.float(), expected.float())
    if case.name == "fake_quantize":
        for outputs in outputs_by_mode[3:6]:
            assert (compute_gradients(outputs[0].sum(), tensors)[0] == 1).all()


@pytest.mark.parametrize(
    "make_module",
    [
        triton_ops.nn.LayerNorm,
        triton_ops.nn.RMSNorm,
        triton_ops.nn.BiasAct,
        lambda n: triton_ops.nn.Int8Linear.from_linear(torch.nn.Linear(n, n), torch.ones(n)),
        lambda n: triton_ops.patch(torch.nn.LayerNorm(n)),
    ],
)
def test_modules_support_deepcopy_and_pickle(make_module, launches, device):
    module, x = make_module(8).to(device), torch.randn(3, 8, device=device)
    for parameter in module.parameters():
        parameter.data.normal_()
    expected, copies = module(x), [copy.deepcopy(module), pickle.loads(pickle.dumps(module))]
    for tensor in module.state_dict().values():
        tensor.zero_()
    for module_copy in copies:
        launches.clear()
        assert (
            type(module_copy) is type(module) and torch.equal(module_copy(x), expected) and launches
        )
