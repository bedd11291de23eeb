"""A plan that is reused for another call makes the same launches as that call's own plan."""

import random

import pytest
import torch

import triton_ops
from triton_ops import Quant
from triton_ops.dispatch.passes import observers
from triton_ops.runtime.plans import clear_plan_caches

from ..cases import CASES, QUANTIZED_CASES
from ..compare import as_tuple
from ..views import make_padded_view
from .test_launches import normalize_record

pytestmark = pytest.mark.compiled


@pytest.fixture
def planned_passes():
    """Collect the passes that are planned during the test."""
    passes = []
    clear_plan_caches()
    observers.append(lambda operator, operator_pass, *_: passes.append(operator_pass))
    yield passes
    observers.pop()


def record_step(function, tensors, driver):
    """Return the launches of a forward and backward pass, and the metadata of their outputs."""
    with driver.record_launches() as records:
        outputs = as_tuple(function(**tensors))
        trainable = [t for t in tensors.values() if t.requires_grad]
        grads = [torch.empty_like(outputs[0])]
        input_grads = torch.autograd.grad(outputs[0], trainable, grads) if trainable else ()
    layouts = [(t.shape, t.stride(), t.dtype) for t in (*outputs, *input_grads)]
    return [normalize_record(record, list(tensors.values())) for record in records], layouts


def assert_warm_cache_matches_cold(calls, driver):
    warm_results = [record_step(*call, driver) for call in calls]
    for call, actual in zip(calls, warm_results, strict=True):
        clear_plan_caches()
        assert actual == record_step(*call, driver)


@pytest.mark.parametrize("name", [*CASES, *QUANTIZED_CASES])
def test_shared_plan_matches_own_plan_across_row_shapes(name, driver):
    case, generator = (CASES | QUANTIZED_CASES)[name], random.Random(name)
    # Include sizes that equal the width or the number of a norm's statistics, which are ambiguous.
    shapes = [(n,) for n in (1, 2, 3, 4, 5, 7, 8, 13, 16, 70, 100)]
    shapes += [(3, 3), (8, 8), (1, 8), (8, 1), (2, 3), (5, 2), (7, 9), (2, 2), (1, 3)]
    calls = []
    for rows in generator.sample(shapes, len(shapes)):
        tensors = case.make_tensors("cpu", rows, 8)
        if name not in CASES:
            tensors = {key: tensor.detach() for key, tensor in tensors.items()}
        calls.append((case, tensors))
    assert_warm_cache_matches_cold(calls, driver)


@pytest.mark.parametrize("name", ["bias_gelu", "rms_norm", "gelu_add_row", "div_by_tensor"])
@pytest.mark.parametrize(
    ("n_cols", "make_view"), [(13, torch.clone), (64, make_padded_view), (20000, torch.clone)]
)
def test_plan_is_shared_for_odd_padded_and_wide_rows(
    name, n_cols, make_view, driver, planned_passes
):
    case = CASES[name]
    calls = [
        (case, {k: make_view(t) for k, t in case.make_tensors("cpu", (n,), n_cols).items()})
        for n in (37, 33, 63, 50)
    ]
    for call in calls:
        record_step(*call, driver)
    assert len(planned_passes) == 2  # forward and backward
    assert_warm_cache_matches_cold(calls, driver)


SCALAR_CALLS = {
    "scale": lambda x, n: triton_ops.scale(x, n, -n),
    "divisor": lambda x, n: triton_ops.div_scale(x, n),
    "functor": lambda x, n: triton_ops.fused_elemwise_activation(
        x, x, ["scale", "elementwise_mul"], scale=n
    ),
    "max_range": lambda x, n: triton_ops.fake_dequantize_max_abs(x, torch.ones(1), n),
}


@pytest.mark.parametrize("name", SCALAR_CALLS)
def test_plan_is_shared_across_dynamic_scalars(name, driver, planned_passes):
    x = torch.empty(5, 64, requires_grad=True)
    scalars = (0.5, 3, 0.25, 1e10, -2.0, -7, 0.0, 1e-40, float("inf"))
    calls = [(lambda x, n=n: SCALAR_CALLS[name](x, n), {"x": x}) for n in scalars]
    for call in calls[:4]:
        record_step(*call, driver)
    assert len(planned_passes) == 2
    assert_warm_cache_matches_cold(calls, driver)


def test_call_is_validated_when_its_bucket_has_a_plan():
    empty = torch.empty
    for function, valid, invalid in [
        (lambda n: triton_ops.fused_bias_act(empty(n, 8), empty(n)), 8, 7),
        (lambda n: triton_ops.gated_act(empty(n, 8), empty(8, 8)), 8, 7),
        (lambda n: triton_ops.layer_norm(empty(2, n, 8), (8, 8)), 8, 7),
        (lambda n: triton_ops.div_scale(empty(8, dtype=torch.int32), n), 2.0, 0.5),
        (
            lambda rows: triton_ops.quantize(
                empty(*rows, 8), Quant(per="channel", scales=empty(*rows, 1))
            ),
            (4, 1),
            (2, 2),
        ),
    ]:
        function(valid)
        with pytest.raises(ValueError):
            function(invalid)


def test_direct_launcher_passes_addresses_to_real_driver(driver, monkeypatch):
    monkeypatch.setattr("triton_ops.internals.is_real_driver", lambda: True)
    clear_plan_caches()
    x = torch.empty(4, 64)
    with driver.record_launches() as records:
        outputs = [triton_ops.fused_bias_act(x) for _ in range(2)]
    clear_plan_caches()
    addresses = {"x_ptr": x.data_ptr(), "out_ptr": outputs[1].data_ptr()}
    assert records[1].named_arguments == records[0].named_arguments | addresses


@pytest.mark.parametrize("mask", ["B11n", "B1nn", "11nn"])
def test_growing_attention_scores_bound_compilations(mask, driver):
    binaries = set()
    for n in [*range(2, 70), 100, 127, 128, 255, 256, 500, 512]:
        shape = [{"B": 2, "1": 1, "n": n}[axis] for axis in mask]
        tensors = {"x": torch.empty(2, 4, n, n, requires_grad=True), "y": torch.empty(shape)}
        records, _ = record_step(
            lambda x, y: triton_ops.fused_elemwise_activation(
                x, y, ["scale", "elementwise_add"], scale=0.5
            ),
            tensors,
            driver,
        )
        binaries |= {id(record.binary) for record in records}
    assert len(binaries) <= 12
