"""Tests specific to `fused_elemwise_activation`, and of the pointwise operators' broadcasting."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import triton_ops
from triton_ops import fused_elemwise_activation

from .. import oracles, paddle_cases
from ..cases import Case
from ..compare import assert_all_close, assert_close, assert_matches_oracle, compute_gradients
from ..views import VIEWS
from .utilities import configure_hypothesis, record_saved_tensors

ADD, MUL = "elementwise_add", "elementwise_mul"
FUNCTOR_PAIRS = [
    pair
    for unary in ("scale", *oracles.UNGATED)
    for binary in (ADD, MUL)
    for pair in ([unary, binary], [binary, unary])
]


def make_case(functors, x_shape, y_shape, device, dtype=torch.float32, **attributes):
    case = Case(
        "fused_elemwise_activation", {}, {"functor_list": functors, "scale": -1.5, **attributes}
    )
    shapes = {"x": x_shape, "y": y_shape}
    return case, {
        name: torch.randn(shape, device=device).to(dtype).requires_grad_()
        for name, shape in shapes.items()
    }


@pytest.mark.parametrize(
    "case",
    paddle_cases.get_cases("fused_elemwise_activation")
    + paddle_cases.get_cases("fused_elemwise_add_activation"),
)
def test_fused_elemwise_matches_paddle(case, backend, device):
    paddle_cases.check_case(
        getattr(triton_ops, case["op"]), case, device, has_float32_attribute=True
    )


@pytest.mark.parametrize("functors", FUNCTOR_PAIRS, ids=" ".join)
def test_fused_elemwise_matches_float64_for_each_functor_pair(functors, backend, device):
    # Paddle computes a wrong gradient of `y` when it broadcasts without a saved intermediate.
    assert_matches_oracle(*make_case(functors, (5, 6), (6,), device, torch.float64))


@pytest.mark.parametrize(
    ("x_shape", "y_shape", "axis"),
    [
        # Paddle leaves the output uninitialized for the first three cases.
        ((2, 3), (1, 3), -1),
        ((2, 3, 2), (2, 1, 2), -1),
        ((70, 1), (1, 300), -1),
        ((70, 300), (70, 1), -1),
        ((70, 300), (), -1),
        ((9, 5, 4, 4), (5,), 1),
        ((5,), (40, 5, 300), 1),
        ((3, 70, 9), (3, 1, 9), -1),
        ((4, 1, 3, 1, 2), (5, 1, 6, 1), -1),
        ((), (), -1),
    ],
    ids=str,
)
@pytest.mark.parametrize("functors", [["silu", MUL], [MUL, "sigmoid"]], ids=" ".join)
def test_fused_elemwise_broadcasts_operands(x_shape, y_shape, axis, functors, backend, device):
    attributes = {"axis": axis, "save_intermediate_out": True}
    assert_matches_oracle(*make_case(functors, x_shape, y_shape, device, **attributes))


def test_fused_elemwise_ignores_trailing_size_1_dims_past_last_axis(backend, device):
    x, y = torch.zeros(2, 3, 4, device=device), torch.arange(3.0, device=device)
    out = fused_elemwise_activation(x, y.view(3, 1, 1), [ADD, "identity"], axis=1)
    assert torch.equal(out, x + y.view(3, 1))


@pytest.mark.parametrize("output_indices", [(0,), (1,), (0, 1)], ids=str)
@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("unary", ["scale", "tanh", "silu"])
@pytest.mark.parametrize("pattern", ["f+", "f*", "+f", "*f"])
def test_fused_elemwise_backward_handles_each_output_and_operand_subset(
    pattern, unary, create_graph, output_indices, launches, device
):
    functors = [{"f": unary, "+": ADD, "*": MUL}[symbol] for symbol in pattern]
    case, tensors = make_case(
        functors, (3, 1, 4), (2, 4), device, torch.float64, save_intermediate_out=True
    )
    for trainable_names in ("x", "y", "xy"):
        inputs = {
            name: t.detach().requires_grad_(name in trainable_names) for name, t in tensors.items()
        }
        losses = [
            sum(f(**inputs)[i].sin().sum() for i in output_indices) for f in (case, case.run_oracle)
        ]
        if losses[1].requires_grad:
            grad_kwargs = {"create_graph": create_graph, "materialize_grads": True}
            assert_all_close(*[compute_gradients(loss, inputs, **grad_kwargs) for loss in losses])
    assert launches


@pytest.mark.parametrize(
    ("functors", "expected"),
    [
        ([ADD, "scale"], []),
        (["scale", ADD], []),
        ([ADD, "gelu"], ["y"]),
        *[([name, ADD], ["out"]) for name in ("relu", "tanh", "sigmoid")],
        (["gelu", ADD], ["x", "y"]),
        ([MUL, "tanh"], ["x", "y"]),
    ],
    ids=str,
)
def test_fused_elemwise_saves_only_tensors_needed_for_backward(
    functors, expected, launches, device
):
    case, tensors = make_case(functors, (4, 8), (4, 8), device)
    with record_saved_tensors() as saved_tensors:
        tensors["out"] = case(**tensors)[0]
    assert [t.data_ptr() for t in saved_tensors] == [tensors[name].data_ptr() for name in expected]


@pytest.mark.parametrize("name", ["tanh", "sigmoid"])
def test_fused_elemwise_computes_16_bit_derivative_from_saved_output(name, launches, device):
    case, tensors = make_case([name, ADD], (5, 8), (8,), device, torch.bfloat16)
    (out,) = case(**tensors)
    out_float64 = out.double()
    derivative = 1 - out_float64**2 if name == "tanh" else out_float64 * (1 - out_float64)
    assert_all_close(compute_gradients(out.sum(), tensors), (derivative, derivative.sum(0)))


def test_fused_elemwise_keeps_channels_last(backend, device):
    case, tensors = make_case(
        [MUL, "tanh"], (2, 5, 3, 4), (5,), device, axis=1, save_intermediate_out=True
    )
    tensors["x"] = tensors["x"].contiguous(memory_format=torch.channels_last)
    assert assert_matches_oracle(case, tensors).is_contiguous(memory_format=torch.channels_last)


def test_fused_elemwise_handles_empty_output_with_nonempty_intermediate(either_backend, device):
    assert_matches_oracle(
        *make_case([MUL, "tanh"], (0, 3), (3,), device, save_intermediate_out=True)
    )


def test_scalar_grad_reduces_more_partial_sums_than_tile_columns(backend, device):
    case, tensors = make_case([MUL, "identity"], (40000,), (1,), device, torch.float64)
    assert_close(
        compute_gradients(case(**tensors)[0].sum(), tensors)[1], tensors["x"].sum().view(1)
    )


@configure_hypothesis(max_examples=120)
@given(data=st.data())
def test_fused_elemwise_matches_float64_for_random_shapes_and_strides(backend, device, data):
    torch.manual_seed(data.draw(st.integers(0, 999)))
    shape = data.draw(st.lists(st.sampled_from([2, 3, 8, 9]), max_size=4))

    def draw_operand_shape():
        sizes = [size if data.draw(st.booleans()) else 1 for size in shape]
        return sizes[data.draw(st.sampled_from([0, 0, 1, 2])) :]

    functors = data.draw(st.sampled_from(FUNCTOR_PAIRS))
    save_intermediate = data.draw(st.booleans())
    case, tensors = make_case(
        functors,
        draw_operand_shape(),
        draw_operand_shape(),
        device,
        torch.float64,
        save_intermediate_out=save_intermediate,
    )
    views = st.sampled_from([lambda t: t, *VIEWS])
    tensors = {name: data.draw(views)(t) for name, t in tensors.items()}
    assert_matches_oracle(
        case, tensors, make_grad=lambda out: data.draw(views)(torch.randn_like(out))
    )
