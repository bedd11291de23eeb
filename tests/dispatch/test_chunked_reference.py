"""The chunked reference: the PyTorch backend processes large 16-bit CPU tensors in row blocks."""

import pytest
import torch
from torch.profiler import profile

import triton_ops
from triton_ops.dispatch import chunked_reference

from ..cases import CASES, parametrize_cases
from ..compare import assert_matches_oracle, compute_gradients
from ..views import make_transposed_view


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(chunked_reference, "ELEMENTS_PER_THREAD", 128)
    with triton_ops.backend("torch"):
        yield


@parametrize_cases
@pytest.mark.parametrize("row_shape", [(24,), (1, 37), (23, 2)], ids=str)
def test_output_and_gradients_match_float64(case, row_shape):
    assert_matches_oracle(case, case.make_tensors("cpu", row_shape, dtype=torch.bfloat16))


@parametrize_cases
def test_chunked_output_has_same_strides_as_unchunked_output(case, monkeypatch):
    tensors = case.make_tensors("cpu", (3, 20), dtype=torch.float16, parameter_dtype=torch.float32)
    tensors = {name: make_transposed_view(t) for name, t in tensors.items()}
    out = assert_matches_oracle(case, tensors)
    monkeypatch.setattr(chunked_reference, "ELEMENTS_PER_THREAD", 2**20)
    assert out.stride() == case(**tensors)[0].stride()


@pytest.mark.parametrize("name", ["bias_gelu", "layer_norm", "rms_norm", "gelu_add_row", "scale"])
def test_training_step_peak_memory_is_below_three_times_input_size(name, monkeypatch):
    monkeypatch.setattr(chunked_reference, "ELEMENTS_PER_THREAD", 2**12)
    tensors = CASES[name].make_tensors("cpu", (512,), 512, torch.bfloat16)
    grad = torch.ones(512, 512, dtype=torch.bfloat16)
    with profile(profile_memory=True) as profiler:
        compute_gradients(CASES[name](**tensors), tensors, [grad])
    events = [
        event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"
    ]
    allocation_deltas = torch.tensor(
        [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    )
    assert 2 <= allocation_deltas.cumsum(0).max() / grad.nbytes < 3
