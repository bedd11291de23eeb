"""`apply_rotary_embedding` against float64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from triton_ops import apply_rotary_embedding

from .. import oracles
from ..compare import FLOATS, assert_all_close
from ..views import VIEWS
from .utilities import configure_hypothesis, record_saved_tensors


def make_inputs(device, n_tokens=5, head_dim=16, rotary_dim=16, dtype=torch.float32, n_tables=1):
    """Return a query and a key that are transposed views, as in attention, with cos and sin."""
    shapes = [(2, n_tokens, n_heads, head_dim) for n_heads in (6, 2)]
    heads = [torch.randn(shape, device=device, dtype=dtype).transpose(1, 2) for shape in shapes]
    tables = torch.randn(2, n_tables, n_tokens, rotary_dim, device=device, dtype=dtype)
    return [*(x.requires_grad_() for x in heads), *tables]


def assert_matches_float64(inputs, used=(0, 1), make_grad=torch.randn_like, **options):
    exact = [t.detach().double().requires_grad_(t.requires_grad) for t in inputs]
    actual = apply_rotary_embedding(*inputs, **options)
    interleaved = options.get("interleaved", False)
    expected = [oracles.apply_rotary_embedding(x, *exact[2:], interleaved) for x in exact[:2]]
    assert_all_close(actual, expected)
    used = [index for index in used if expected[index].requires_grad]
    grads = [make_grad(actual[index]) for index in used]

    def compute_gradients(outputs, leaves):
        leaves, outputs = [t for t in leaves if t.requires_grad], [outputs[i] for i in used]
        own_grads = [grad.to(outputs[0].dtype) for grad in grads]
        return torch.autograd.grad(outputs, leaves, own_grads, materialize_grads=True)

    assert_all_close(
        gradients := compute_gradients(actual, inputs), compute_gradients(expected, exact)
    )
    return actual, gradients


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("head_dim", "rotary_dim"), [(64, 64), (80, 20), (3, 2)])
def test_rotary_embedding_matches_float64(
    dtype, interleaved, head_dim, rotary_dim, backend, device
):
    inputs = make_inputs(device, 19, head_dim, rotary_dim, dtype, n_tables=2)
    assert_matches_float64(inputs, interleaved=interleaved)


@pytest.mark.in_every_sample
@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary_embedding_takes_one_launch_and_keeps_layout(interleaved, launches, device):
    inputs = make_inputs(device, 9, 128, 128, torch.bfloat16)
    outputs, gradients = assert_matches_float64(inputs, interleaved=interleaved)
    assert launches == ["rotary_embedding"] * 2
    assert all(t.transpose(1, 2).is_contiguous() for t in (*outputs, *gradients))
    with record_saved_tensors() as saved:
        apply_rotary_embedding(*inputs)
    assert [t.shape for t in saved] == [t.shape for t in inputs[2:]]


@configure_hypothesis(max_examples=25)
@given(data=st.data())
def test_rotary_embedding_matches_float64_for_random_layouts(backend, device, data):
    torch.manual_seed(data.draw(st.integers(0, 999)))
    rotary_dim = 2 * data.draw(st.integers(1, 9))
    sizes = data.draw(st.integers(1, 6)), rotary_dim + data.draw(st.integers(0, 5)), rotary_dim
    views = st.sampled_from([lambda t: t, *VIEWS])
    inputs = make_inputs(device, *sizes, n_tables=data.draw(st.integers(1, 2)))
    inputs, grad_view = [data.draw(views)(t) for t in inputs], data.draw(views)
    assert_matches_float64(
        inputs,
        make_grad=lambda out: grad_view(torch.randn_like(out)),
        interleaved=data.draw(st.booleans()),
    )


@pytest.mark.parametrize("used", [(0, 1), (0,), (1,)], ids=str)
@pytest.mark.parametrize("trainable", [(0, 1), (1, 2), (0, 1, 2, 3)], ids=str)
def test_rotary_embedding_computes_each_gradient_separately(used, trainable, backend, device):
    inputs = [t.detach().requires_grad_(i in trainable) for i, t in enumerate(make_inputs(device))]
    assert_matches_float64(inputs, used)


@pytest.mark.parametrize("index", [0, 1])
def test_rotary_embedding_accepts_one_trainable_input(index, backend, device):
    inputs = [t.detach().requires_grad_(i == index) for i, t in enumerate(make_inputs(device))]
    assert_matches_float64(inputs)


def test_rotary_embedding_accepts_float32_tables_and_no_key(backend, device):
    query, key, cos, sin = make_inputs(device)
    query, key = [x.detach().bfloat16().requires_grad_() for x in (query, key)]
    (expected, _), _ = assert_matches_float64([query, key, cos, sin], out_dtype=torch.float32)
    actual, no_key = apply_rotary_embedding(query, None, cos, sin)
    assert no_key is None and torch.equal(actual, expected.bfloat16())
    assert torch.autograd.grad(actual.sum(), query)[0].dtype == torch.bfloat16


def test_rotary_embedding_accepts_no_tokens(either_backend, device):
    assert_matches_float64(make_inputs(device, n_tokens=0))


@pytest.mark.parametrize(
    ("index", "change", "error", "message"),
    [
        (0, lambda t: t[0], ValueError, r"query must be \[batch, heads, tokens, head_dim\]"),
        (1, lambda t: t[:, :, 1:], ValueError, r"key must have shape \[2, 2, 5, 16\]"),
        (1, lambda t: t.half(), TypeError, "key must have dtype"),
        (2, lambda t: t[0], ValueError, r"cos must have shape \[1, 5, 16\] or \[2, 5, 16\]"),
        (3, lambda t: t[..., :8], ValueError, r"sin must have shape \[1, 5, 16\]"),
    ],
)
def test_rotary_embedding_rejects_invalid_argument(
    index, change, error, message, either_backend, device
):
    inputs = make_inputs(device)
    inputs[index] = change(inputs[index])
    with pytest.raises(error, match=message):
        apply_rotary_embedding(*inputs)


@pytest.mark.parametrize("rotary_dim", [0, 7, 18])
def test_rotary_embedding_rejects_invalid_rotary_dim(rotary_dim, either_backend, device):
    with pytest.raises(ValueError, match=f"even, and from 2 to head_dim=16, got {rotary_dim}"):
        apply_rotary_embedding(*make_inputs(device, rotary_dim=rotary_dim))
