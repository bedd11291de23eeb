"""`cross_entropy` and `linear_cross_entropy` against float64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional
from torch.profiler import profile

import triton_ops
from triton_ops import cross_entropy, linear_cross_entropy

from .. import oracles
from ..compare import FLOATS, assert_all_close, assert_close
from ..views import VIEWS, make_strided_view
from .utilities import configure_hypothesis, record_saved_tensors

OPTIONS = {
    "default": {},
    "sum": {"reduction": "sum", "logit_scale": 0.25},
    "none": {"reduction": "none", "softcap": 2.0},
    "all": {"weight": True, "label_smoothing": 0.1, "softcap": 30.0, "logit_scale": 3.0},
}


def make_target(shape, n_classes, device):
    target = torch.randint(n_classes, shape)
    target.view(-1)[1::3] = -100
    return target.to(device)


def make_options(name, n_classes, device):
    options = dict(OPTIONS[name])
    if "weight" in options:
        options["weight"] = torch.rand(n_classes, device=device) + 0.1
    return options


def assert_matches_float64(logits, target, make_grad=torch.randn_like, **options):
    exact_logits = logits.detach().double().requires_grad_()
    actual = cross_entropy(logits.requires_grad_(), target, **options)
    expected = oracles.cross_entropy(exact_logits, target, **options)
    assert actual.dtype == torch.promote_types(logits.dtype, torch.float32)
    assert_close(actual, expected)
    # Scaled, so that the absolute tolerance does not hide the gradient of a mean.
    grad = make_grad(actual) * target.numel()
    assert_all_close(
        torch.autograd.grad(actual, logits, grad),
        torch.autograd.grad(expected, exact_logits, grad.double()),
    )


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(("n_rows", "n_classes"), [(70, 10), (3, 8), (4, 9001)])
def test_cross_entropy_matches_float64(name, dtype, n_rows, n_classes, backend, device):
    logits = 3 * torch.randn(n_rows, n_classes, device=device, dtype=dtype)
    target = make_target((n_rows,), n_classes, device)
    assert_matches_float64(logits, target, **make_options(name, n_classes, device))


@pytest.mark.in_every_sample
def test_cross_entropy_takes_three_launches_and_saves_one_float_per_row(launches, device):
    logits = torch.randn(5, 16400, device=device, dtype=torch.bfloat16)
    with record_saved_tensors() as saved:
        cross_entropy(logits.requires_grad_(), target := make_target((5,), 16400, device))
    assert sum(t.numel() for t in saved if t is not logits and t is not target) == 5 + 1
    launches.clear()
    assert_matches_float64(logits, target)
    assert launches == ["cross_entropy_rows", "cross_entropy_reduce", "cross_entropy_rows"]


@configure_hypothesis(max_examples=25)
@given(data=st.data())
def test_cross_entropy_matches_float64_for_random_layouts(backend, device, data):
    torch.manual_seed(data.draw(st.integers(0, 999)))
    n_rows, n_classes = data.draw(st.integers(1, 9)), data.draw(st.integers(1, 70))
    views = st.sampled_from([lambda t: t, *VIEWS])
    logits = torch.randn(n_rows, n_classes, device=device, dtype=data.draw(st.sampled_from(FLOATS)))
    target = make_target((n_rows,), n_classes, device).to(
        data.draw(st.sampled_from([torch.int32, torch.int64]))
    )
    options = make_options(data.draw(st.sampled_from(list(OPTIONS))), n_classes, device)
    if "weight" in options:
        options["weight"] = data.draw(views)(options["weight"])
    assert_matches_float64(data.draw(views)(logits), data.draw(views)(target), **options)


@pytest.mark.parametrize("offset", [200, -300, 1e4, -1e30])
def test_cross_entropy_is_accurate_for_large_logits(offset, backend, device):
    logits = torch.randn(6, 300, device=device)
    logits[2:] += offset
    assert_matches_float64(logits, make_target((6,), 300, device), label_smoothing=0.1)


@pytest.mark.parametrize("softcap", [None, 5.0])
def test_cross_entropy_accepts_masked_logits(softcap, backend, device):
    logits = torch.randn(3, 9000, device=device)
    logits[:, 5:8990], logits[0, :4] = -torch.inf, -torch.inf
    assert_matches_float64(logits, torch.tensor([8999, 0, 4], device=device), softcap=softcap)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_cross_entropy_propagates_non_finite_target_logit(value, backend, device):
    logits, target = torch.randn(2, 40, device=device), torch.tensor([3, 7], device=device)
    logits[0, 3] = value
    logits.requires_grad_()
    losses = [
        f(logits, target, reduction="none") for f in (cross_entropy, functional.cross_entropy)
    ]
    actual, expected = [(loss, *torch.autograd.grad(loss.sum(), logits)) for loss in losses]
    torch.testing.assert_close(actual, expected, equal_nan=True)


@pytest.mark.parametrize("invalid_class", [-1, 8, 2**40])
@pytest.mark.parametrize("name", OPTIONS)
def test_out_of_range_target_gives_nan(invalid_class, name, backend, device):
    logits = torch.randn(2, 8, device=device, requires_grad=True)
    target = torch.tensor([invalid_class, 1], device=device)
    loss = cross_entropy(logits, target, **make_options(name, 8, device)).view(-1)[0]
    assert loss.isnan() and torch.autograd.grad(loss, logits)[0][0].isnan().all()


@pytest.mark.parametrize("n_rows", [0, 3])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("is_linear", [False, True])
def test_loss_without_targets_matches_pytorch(n_rows, reduction, is_linear, either_backend, device):
    x = torch.randn(n_rows, 8, device=device, requires_grad=True)
    weight = torch.randn(5, 8, device=device, requires_grad=True)
    target = torch.full((n_rows,), -100, device=device)
    if is_linear:
        actual = linear_cross_entropy(x, weight, target, reduction=reduction)
    else:
        actual = cross_entropy(x @ weight.T, target, reduction=reduction)
    expected = functional.cross_entropy(x @ weight.T, target, reduction=reduction)
    torch.testing.assert_close(actual, expected, equal_nan=True)
    assert not any(grad.any() for grad in torch.autograd.grad(actual.sum(), (x, weight)))


@pytest.mark.parametrize(
    ("make_input", "target_shape", "uses_kernel"),
    [
        (lambda x: x[0, 0], (), True),
        (lambda x: x[0, 0], (1,), True),
        (lambda x: x.transpose(1, 2), (2, 3), True),
        (lambda x: x.transpose(1, 2).contiguous(), (2, 3), False),
        (lambda x: x[0], None, False),
    ],
    ids=["vector", "vector_and_vector", "adjacent_classes", "strided_classes", "probabilities"],
)
def test_module_accepts_every_form_of_pytorch(
    make_input, target_shape, uses_kernel, launches, device
):
    logits, weight = make_input(torch.randn(2, 3, 5, device=device)), torch.rand(5, device=device)
    if target_shape is None:
        target = torch.rand_like(logits).softmax(-1)
    else:
        target = torch.randint(5, target_shape, device=device)
    options = {"reduction": "sum", "ignore_index": 2 if target_shape else -100}
    actual = triton_ops.nn.CrossEntropyLoss(weight, **options)(logits, target)
    assert_close(
        actual,
        torch.nn.CrossEntropyLoss(weight.double(), **options)(
            logits.double(), target.double() if target_shape is None else target
        ),
    )
    assert bool(launches) == uses_kernel


def test_cross_entropy_handles_offsets_above_int32_max(launches, memory_lock, device):
    storage = torch.empty(2**31 + 64, dtype=torch.float16, device=device)  # mostly uncommitted
    logits = storage.as_strided((3, 8), (2**30, 1)).copy_(torch.randn(3, 8))
    assert_matches_float64(logits, torch.tensor([1, 7, 4], device=device))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        (
            {"target": torch.zeros(3, dtype=torch.int64)},
            ValueError,
            r"target must have shape \[2\]",
        ),
        ({"target": [0, 1]}, TypeError, "target must be a torch.Tensor"),
        ({"target": torch.zeros(2, dtype=torch.bool)}, TypeError, "target must have dtype"),
        ({"weight": torch.ones(3)}, ValueError, r"weight must have shape \[4\]"),
        ({"reduction": "avg"}, ValueError, "reduction must be"),
        ({"label_smoothing": 1.5}, ValueError, "label_smoothing must be from 0 to 1, got 1.5"),
        ({"softcap": 0}, ValueError, "softcap must be positive"),
        ({"logit_scale": -1}, ValueError, "logit_scale must be positive"),
    ],
)
def test_losses_reject_invalid_argument(changes, error, message, either_backend, device):
    arguments = {"target": torch.zeros(2, dtype=torch.int64)} | changes
    arguments = {k: v.to(device) if torch.is_tensor(v) else v for k, v in arguments.items()}
    with pytest.raises(error, match=message):
        cross_entropy(torch.ones(2, 4, device=device), **arguments)
    with pytest.raises(error, match=message):
        linear_cross_entropy(*[torch.ones(n, 8, device=device) for n in (2, 4)], **arguments)


def make_linear_inputs(row_shape, n_classes, dtype, device):
    shapes = (*row_shape, 32), (n_classes, 32), (n_classes,)
    tensors = [torch.randn(shape, device=device) * 0.4 for shape in shapes]
    return [t.to(dtype).requires_grad_() for t in tensors], make_target(
        row_shape, n_classes, device
    )


def run_linear_loss(tensors, target, **options):
    return linear_cross_entropy(*tensors[:2], target, linear_bias=tensors[2], **options)


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("chunk_size", [16, 2048])
def test_linear_cross_entropy_matches_float64(name, dtype, chunk_size, backend, device):
    tensors, target = make_linear_inputs((3, 11), 50, dtype, device)
    options = make_options(name, 50, device)
    tensors[0] = make_strided_view(tensors[0])
    exact = [t.detach().double().requires_grad_() for t in tensors]
    actual = run_linear_loss(tensors, target, chunk_size=chunk_size, **options)
    expected = oracles.cross_entropy(functional.linear(*exact), target, **options)
    assert_close(actual, expected)
    grad = 33 * torch.randn_like(actual)
    first, second = (torch.autograd.grad(actual, tensors, grad, retain_graph=True) for _ in "12")
    assert_all_close(first, torch.autograd.grad(expected, exact, grad.double()))
    assert all(map(torch.equal, first, second))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("uses_autocast", [False, True])
def test_16_bit_linear_gradients_are_as_accurate_as_unfused(dtype, uses_autocast, backend, device):
    tensors, target = make_linear_inputs(
        (400,), 64, torch.float32 if uses_autocast else dtype, device
    )
    exact = [t.detach().double().requires_grad_() for t in tensors]
    with torch.autocast(device, dtype, enabled=uses_autocast):
        fused = run_linear_loss(tensors, target, chunk_size=16)
        unfused = functional.cross_entropy(functional.linear(*tensors).float(), target)
    expected = torch.autograd.grad(
        1000 * oracles.cross_entropy(functional.linear(*exact), target), exact
    )

    def compute_errors(loss):  # with a loss scale, as from a gradient scaler
        gradients = torch.autograd.grad(1000 * loss, tensors)
        return torch.stack([(a - b).norm() for a, b in zip(gradients, expected, strict=True)])

    # Without a float32 matmul output, as on a CPU, each chunk's product is rounded once more.
    assert (compute_errors(fused) <= 1.5 * compute_errors(unfused)).all()


@pytest.mark.parametrize(
    ("trainable", "is_grad_enabled", "n_matmuls"),
    [((True, True), True, 3), ((True, False), True, 2), ((True, True), False, 1)],
)
def test_linear_cross_entropy_computes_only_needed_gradients(
    trainable, is_grad_enabled, n_matmuls, launches, device
):
    (x, weight, _), target = make_linear_inputs((48,), 50, torch.float32, device)
    x, weight = x.requires_grad_(trainable[0]), weight.requires_grad_(trainable[1])
    with torch.set_grad_enabled(is_grad_enabled), profile(record_shapes=True) as profiler:
        loss = linear_cross_entropy(x, weight, target, chunk_size=16)
        if is_grad_enabled:
            loss.backward()
    matmuls = [event for event in profiler.events() if event.name in ("aten::mm", "aten::addmm")]
    assert len(matmuls) == 3 * n_matmuls
    assert not any(48 in shape for event in matmuls for shape in event.input_shapes)


def test_linear_cross_entropy_saves_no_logits(backend, device):
    tensors, target = make_linear_inputs((200,), 100, torch.float32, device)
    with record_saved_tensors() as saved:
        run_linear_loss(tensors, target)
    assert max(tensor.numel() for tensor in saved) == 200 * 32
