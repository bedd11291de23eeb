"""Properties that every operator must have, tested on each case in cases.py."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ..cases import (
    CASES,
    QUANTIZED_CASES,
    Case,
    parametrize_cases,
    parametrize_cases_without_matmul,
)
from ..compare import (
    FLOATS,
    assert_all_close,
    assert_close,
    assert_matches_oracle,
    compute_gradients,
    to_float64,
)
from ..views import VIEWS, make_transposed_view
from .utilities import configure_hypothesis, record_saved_tensors


@parametrize_cases
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_output_and_gradients_match_float64(case, dtype, backend, device):
    assert assert_matches_oracle(case, case.make_tensors(device, dtype=dtype)).dtype == dtype


@parametrize_cases
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_op_accepts_float32_parameters_under_autocast(case, dtype, backend, device):
    tensors = case.make_tensors(device, dtype=dtype, parameter_dtype=torch.float32)
    with torch.autocast(device, torch.bfloat16):
        if case.name == "layer_norm":  # CUDA autocast runs layer_norm in float32
            dtype = torch.layer_norm(tensors["input"], [24]).dtype
        assert assert_matches_oracle(case, tensors).dtype == dtype


@parametrize_cases
@pytest.mark.parametrize(
    ("row_shape", "n_cols"),
    [((), 5), ((1,), 1), ((70,), 1), ((3,), 1025), ((40,), 300), ((2, 1, 3, 2), 7), ((260,), 64)],
    ids=str,
)
def test_op_matches_float64_for_each_shape(case, row_shape, n_cols, backend, device):
    assert_matches_oracle(case, case.make_tensors(device, row_shape, n_cols, torch.float16))


@pytest.mark.parametrize("name", [name for name in CASES if "norm" not in CASES[name].name])
@pytest.mark.parametrize(("n_rows", "n_cols"), [(259, 35), (256, 3), (67, 12), (7, 301)])
def test_op_matches_float64_when_rows_are_flattened_for_alignment(
    name, n_rows, n_cols, launches, device
):
    tensors = CASES[name].make_tensors(device, (n_rows,), n_cols, torch.bfloat16)
    assert_matches_oracle(CASES[name], tensors)


def test_fused_bias_act_reduces_all_gradients_over_flattened_rows(launches, device):
    case = CASES["all_operands"]
    case = case._replace(axes={**case.axes, "row_scales": "1"})
    assert_matches_oracle(case, case.make_tensors(device, (261,), 35, torch.float16))


@pytest.mark.parametrize("name", ["bias_gelu", "gelu_add_row"])
def test_op_handles_single_very_wide_row(name, launches, larger_tiles, device):
    assert_matches_oracle(CASES[name], CASES[name].make_tensors(device, (1,), 2**18 + 3))


@parametrize_cases_without_matmul
@pytest.mark.parametrize(("row_shape", "n_cols"), [((0,), 8), ((3, 0), 8), ((4,), 0)], ids=str)
def test_op_accepts_empty_tensors(case, row_shape, n_cols, either_backend, device):
    assert_matches_oracle(case, case.make_tensors(device, row_shape, n_cols))


@parametrize_cases
@pytest.mark.parametrize("view", VIEWS)
def test_op_accepts_strided_inputs_and_grad(case, view, backend, device):
    tensors = {name: view(t) for name, t in case.make_tensors(device, (3, 2, 6), 16).items()}
    assert_matches_oracle(case, tensors, make_grad=lambda out: view(torch.randn_like(out)))


@parametrize_cases
@pytest.mark.parametrize(
    "strides", [(0, 2**30, 1), (0, 1, 2**29), (2**31 + 16, 8, 1)], ids=["rows", "columns", "batch"]
)
def test_op_handles_offsets_above_int32_max(case, strides, backend, memory_lock, device):
    if device == "cuda" and torch.cuda.mem_get_info()[1] < 32 * 2**30:
        pytest.skip("needs 10 GiB in addition to the other workers' memory")
    row_shape = (2, 3) if strides[0] else (1, 3)
    # Only the written pages are committed to memory. Each view has a distinct storage offset.
    storage = torch.empty(2**32 + 2**30, dtype=torch.float16, device=device).untyped_storage()
    storage_offsets = iter(range(0, 1024, 64))

    def copy_with_large_strides(t):
        if t.ndim != 3 or t.shape[:-1] != row_shape:
            return t
        view = (
            t.new_empty(0).set_(storage, next(storage_offsets), t.shape, strides).copy_(t.detach())
        )
        return view.requires_grad_(t.requires_grad)

    tensors = {
        name: copy_with_large_strides(t)
        for name, t in case.make_tensors(device, row_shape, 5, torch.float16).items()
    }
    assert_matches_oracle(
        case, tensors, make_grad=lambda out: copy_with_large_strides(torch.randn_like(out))
    )


@parametrize_cases
def test_backward_computes_each_gradient_separately(case, backend, device):
    tensors = case.make_tensors(device, (40,), 8)
    for trainable_name in tensors:
        inputs = {
            name: t.detach().requires_grad_(name == trainable_name) for name, t in tensors.items()
        }
        assert_matches_oracle(case, inputs)


@parametrize_cases
def test_op_is_deterministic_and_does_not_modify_inputs(case, backend, device):
    tensors = case.make_tensors(device, (70,))
    grads = [torch.randn_like(out) for out in case(**tensors)]
    original_values = [t.detach().clone() for t in (*tensors.values(), *grads)]
    first, second = (
        (*(outputs := case(**tensors)), *compute_gradients(outputs, tensors, grads)) for _ in "12"
    )
    assert all(map(torch.equal, first, second))
    assert all(map(torch.equal, original_values, (*tensors.values(), *grads)))


def assert_single_rows_match_batch(case, tensors, row_indices):
    batch_outputs = case(**tensors)
    for index in row_indices:
        row_tensors = {
            name: t[index : index + 1] if "*" in case.axes[name] else t
            for name, t in tensors.items()
        }
        for actual, batch_output in zip(case(**row_tensors), batch_outputs, strict=True):
            assert torch.equal(actual, batch_output[index : index + 1])


@parametrize_cases_without_matmul
def test_row_output_is_independent_of_batch_config(case, launches, pytestconfig, device):
    # `n_rows` is large enough to select the large-input config, which a single row does not use.
    n_rows = 40 if pytestconfig.option.tier == "interpreter" else 4300
    assert_single_rows_match_batch(
        case, case.make_tensors(device, (n_rows,), 512, torch.bfloat16), [5]
    )
    assert len(launches) == 2


# At each of these widths, consecutive rows start at different alignments.
ODD_WIDTHS = [(1001, torch.float32), (1002, torch.float32), (1004, torch.bfloat16)]


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, id=name, marks=[pytest.mark.in_every_sample] * (name == "with_stats"))
        for name, case in (CASES | QUANTIZED_CASES).items()
        if case.name != "quantized_linear"
    ],
)
@pytest.mark.parametrize(("n_cols", "dtype"), ODD_WIDTHS, ids=str)
def test_row_output_is_independent_of_row_alignment(case, n_cols, dtype, launches, device):
    tensors = {
        name: t.detach() for name, t in case.make_tensors(device, (9,), n_cols, dtype).items()
    }
    assert_single_rows_match_batch(case, tensors, [0, 1, 2, 3, 8])
    assert launches


def make_channels_last(tensor):
    memory_format = torch.channels_last if tensor.ndim == 4 else torch.contiguous_format
    return (
        tensor.detach().contiguous(memory_format=memory_format).requires_grad_(tensor.requires_grad)
    )


# Cases whose backward can pass the incoming gradient through unchanged, which risks aliasing.
PASS_THROUGH_CASES = {
    f"{outer} {inner}": Case(
        "fused_elemwise_activation", {"x": "*C", "y": axes}, {"functor_list": [outer, inner]}
    )
    for outer, inner, axes in [
        ("relu", "elementwise_add", "*C"),
        ("identity", "elementwise_add", "C"),
        ("elementwise_add", "identity", "*C"),
    ]
} | {
    "identity": Case("fused_bias_act", {"x": "*C", "shift": "C"}, {"act_method": "identity"}),
    "biased_rms_norm": Case("rms_norm", {"input": "*C", "bias": "C"}, {}),
    "fake_quantize": QUANTIZED_CASES["fake_quantized"],
}
parametrize_differentiable_cases = pytest.mark.parametrize(
    "case", (CASES | PASS_THROUGH_CASES).values(), ids=CASES | PASS_THROUGH_CASES
)


@parametrize_differentiable_cases
@pytest.mark.parametrize(
    ("row_shape", "apply_layout"),
    [
        ((2, 3, 4), lambda t: t),
        ((2, 3, 4), make_channels_last),
        ((5,), make_transposed_view),
        ((1,), lambda t: t),
        ((), lambda t: t),
    ],
    ids=["contiguous", "channels_last", "transposed", "one_row", "vector"],
)
def test_gradients_accumulate_over_several_backward_passes(
    case, row_shape, apply_layout, backend, device
):
    tensors = {name: apply_layout(t) for name, t in case.make_tensors(device, row_shape, 4).items()}
    float64_tensors = to_float64(tensors)
    for output_index, output in enumerate(case(**tensors)):
        original_grad = (grad := apply_layout(torch.randn_like(output))).clone()
        for leaf in (*tensors.values(), *float64_tensors.values()):
            leaf.grad = None
        for _ in range(3):
            case(**tensors)[output_index].backward(grad)
        assert torch.equal(grad, original_grad)
        (3 * case.run_oracle(**float64_tensors)[output_index]).backward(original_grad.double())
        pairs = zip(tensors.values(), float64_tensors.values(), strict=True)
        for leaf, float64_leaf in pairs:
            if float64_leaf.grad is not None:
                assert_close(leaf.grad, float64_leaf.grad)


@parametrize_differentiable_cases
def test_leaf_gradients_do_not_alias_when_inputs_are_views(case, launches, device):
    tensors = case.make_tensors(device, (5,))
    outputs = case(**{name: t.view(t.shape) for name, t in tensors.items()})
    torch.autograd.backward(outputs, grads := [torch.randn_like(out) for out in outputs])
    addresses = [t.data_ptr() for t in (*grads, *(leaf.grad for leaf in tensors.values()))]
    assert len(set(addresses)) == len(addresses)


@parametrize_differentiable_cases
def test_output_supports_in_place_modification(case, backend, device):
    tensors = case.make_tensors(device, (5,))
    float64_tensors, out = to_float64(tensors), case(**tensors)[0]
    loss, expected_loss = torch.relu_(out).sum(), case.run_oracle(**float64_tensors)[0].relu().sum()
    # An outer relu saves its output for backward, so that output must not be modified.
    if "relu" not in case.attributes.get("functor_list", [])[:1]:
        assert_all_close(
            compute_gradients(loss, tensors), compute_gradients(expected_loss, float64_tensors)
        )


@parametrize_cases_without_matmul
def test_forward_saves_no_full_size_temporary(case, launches, device):
    tensors = case.make_tensors(device)
    with record_saved_tensors() as saved_tensors:
        outputs = case(**tensors)
    input_and_output_addresses = {t.data_ptr() for t in (*tensors.values(), *outputs)}
    max_statistics_numel = 3 * 2 * 19 if "norm" in case.name else 0
    assert (
        sum(t.numel() for t in saved_tensors if t.data_ptr() not in input_and_output_addresses)
        <= max_statistics_numel
    )


@parametrize_cases
def test_op_accepts_lazily_negated_input(case, backend, device):
    def make_negated_view(t):
        view = torch.complex(t.detach(), -t.detach()).conj().imag
        assert view.is_neg()
        return view.requires_grad_(t.requires_grad)

    tensors = {name: make_negated_view(t) for name, t in case.make_tensors(device).items()}
    assert_matches_oracle(
        case, tensors, make_grad=lambda out: make_negated_view(torch.randn_like(out))
    )


@parametrize_cases
def test_backward_accepts_zero_tensor_grad(case, backend, device):
    tensors = case.make_tensors(device)
    # The gradient of `sgn` is a ZeroTensor, which has no storage.
    for gradient in compute_gradients(case(**tensors)[0].sgn().sum(), tensors):
        assert not gradient.any()


@parametrize_cases
def test_op_is_thread_safe(case, backend, device):
    inputs = [case.make_tensors(device, (n,)) for n in range(1, 7)]
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda tensors: case(**tensors), inputs))
    for out, tensors in zip(results, inputs, strict=True):
        assert_all_close(out, case.run_oracle(**to_float64(tensors)))


@parametrize_cases
@configure_hypothesis(max_examples=12)
@given(data=st.data())
def test_op_matches_float64_for_random_shapes_dtypes_and_layouts(case, backend, device, data):
    torch.manual_seed(data.draw(st.integers(0, 999)))
    row_shape = data.draw(st.lists(st.integers(1, 5), max_size=3))
    n_cols, dtype = data.draw(st.integers(1, 80)), data.draw(st.sampled_from(FLOATS))
    views = st.sampled_from([lambda t: t, *VIEWS])
    tensors = {
        name: data.draw(views)(t.detach().requires_grad_(data.draw(st.booleans())))
        for name, t in case.make_tensors(device, row_shape, n_cols, dtype).items()
    }
    grad_view = data.draw(views)
    assert_matches_oracle(case, tensors, make_grad=lambda out: grad_view(torch.randn_like(out)))
