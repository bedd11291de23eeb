"""A call's results do not depend on the calls that were planned before it."""

import random

import pytest
import torch

import triton_ops
from triton_ops.runtime.launch import Launch
from triton_ops.runtime.plans import clear_plan_caches

from ..cases import CASES
from ..compare import as_tuple, assert_close

# Sizes come from few values, so that rows, widths and group counts often coincide.
SIZES = (2, 3, 4)


def draw_case(generator, device):
    case = generator.choice(list(CASES.values()))
    width, axis_count = generator.choice(SIZES), generator.choice((1, 1, 2))
    return lambda: (case, case.make_tensors(device, generator.choices(SIZES, k=axis_count), width))


def draw_linear(generator, device):
    output_count = generator.choice((4, 8))
    act_method = generator.choice(("identity", "gelu"))
    weight = torch.randint(-9, 9, (output_count, 384), dtype=torch.int8, device=device)

    def draw_call():
        row_count, group_count = generator.choice([(3, 3), (4, 4), (3, 4), (4, 3), (2, 2)])
        scales = torch.rand(output_count, group_count, device=device) / 64
        x = torch.randn(row_count, 384, device=device, requires_grad=True)
        options = {"act_method": act_method}
        return lambda x: triton_ops.quantized_linear(x, weight, scales, **options), {"x": x}

    return draw_call


def draw_broadcast(generator, device):
    def draw_call():
        size, width = generator.choice(SIZES), generator.choice((1, 4))
        shapes = generator.choice([((size, width), (size, 1)), ((size, 1), (size,))])
        x, y = (torch.randn(shape, device=device, requires_grad=True) for shape in shapes)
        functors = ["elementwise_mul", "tanh"]
        return lambda x, y: triton_ops.fused_elemwise_activation(x, y, functors), {"x": x, "y": y}

    return draw_call


def run_forward_and_backward(function, tensors):
    outputs = as_tuple(function(**tensors))
    gradients = torch.autograd.grad(outputs[0], list(tensors.values()), outputs[0].detach())
    return [*outputs, *gradients]


@pytest.mark.parametrize(
    ("draw_operator", "seed"),
    [
        (draw, seed)
        for draw, count in ((draw_case, 12), (draw_linear, 3), (draw_broadcast, 2))
        for seed in range(count)
    ],
)
def test_warm_plan_cache_matches_cold_cache(draw_operator, seed, launches, device):
    draw_call = draw_operator(random.Random(seed), device)
    calls = [draw_call() for _ in range(10)]
    clear_plan_caches()
    warm_results = [run_forward_and_backward(*call) for call in calls]
    assert launches
    for call, actual in zip(calls, warm_results, strict=True):
        clear_plan_caches()
        torch.testing.assert_close(actual, run_forward_and_backward(*call), rtol=0, atol=0)


@pytest.mark.parametrize("rank", [4, 5, 6, 9, 20])
def test_planning_accepts_high_rank_tensors(rank, launches, device):
    x = torch.randn([2, 3, *[1] * (rank - 4), 2, 2], dtype=torch.complex128, device=device)
    torch.testing.assert_close(triton_ops.scale(x, 2 + 1j, 1j), x * (2 + 1j) + 1j)
    assert_close(triton_ops.layer_norm(x.real, 2), torch.layer_norm(x.real, [2]))


@pytest.mark.parametrize("names", [("x", "bais"), ("x", "x"), ("x", "n_rows")])
def test_bind_pointers_rejects_unknown_or_duplicate_name(names, needs_triton):
    from triton_ops.ops.bias_act.kernels import bias_act_forward

    with pytest.raises(ValueError, match=f"got '{names[1]}'"):
        Launch(bias_act_forward, dict, 4).bind_pointers(*names)
