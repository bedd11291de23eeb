"""`triton-ops check` accepts rounding errors, and rejects a single wrong element."""

import pytest
import torch

import triton_ops
from triton_ops.benchmark.accuracy import AccuracyCase
from triton_ops.cli.check import GPU_SHAPES, INTERPRETER_SHAPES
from triton_ops.cli.main import main
from triton_ops.cli.options import ALL_WORKLOADS

pytestmark = pytest.mark.not_emulated


def run_torch_backend(name, shape, device):
    """Return a case, and its results from an implementation that rounds as the kernels may."""
    case = AccuracyCase(ALL_WORKLOADS[name], *shape, device)
    with triton_ops.backend("torch"):
        return case, case.run(case.inputs)


def replace_element(tensor, flat_index, value):
    values = tensor.double().flatten().clone()
    values[flat_index] = value
    return values.view(tensor.shape).to(tensor.dtype)


def test_check_command_passes_and_reports_interpreter(launches, device, capsys):
    main(["check"])
    output = capsys.readouterr().out
    assert "PASSED" in output and ("interpreter" in output) == (device == "cpu")
    kernels = {"norm_backward", "bias_act_backward", "broadcast_map", "quantized_matmul"}
    assert kernels <= set(launches)


def test_check_command_detects_approximate_gelu(launches, tables_directory, monkeypatch):
    from triton_ops.kernels import activations

    monkeypatch.setattr(activations, "gelu", activations.gelu_tanh)
    with pytest.raises(SystemExit, match=r"bias_gelu, .*is wrong(.|\n)*FAILED"):
        main(["check", "--ops", "bias_gelu"])


@pytest.mark.parametrize("name", ["int32_add_rms_norm_token", "bias_gelu_token"])
def test_check_command_reports_index_of_wrong_int8_value(name, launches, monkeypatch):
    workload, bind = ALL_WORKLOADS[name], type(ALL_WORKLOADS[name]).bind

    def bind_with_error(self, n_cols):
        def call(**arguments):
            results = bind(self, n_cols)(**arguments)
            quantized = results if isinstance(results, triton_ops.Quantized) else results[0]
            if triton_ops.backend_for(quantized.values) != "torch":
                quantized.values[1, 2] = -128
            return results

        return call

    monkeypatch.setattr(type(workload), "bind", bind_with_error)
    with pytest.raises(SystemExit, match=r"output 0 is wrong in 1 of .* at \[1, 2\] got -128"):
        main(["check", "--ops", name])


@pytest.mark.parametrize("name", ALL_WORKLOADS)
def test_find_errors_reports_one_wrong_element_in_any_result(name, device):
    case, results = run_torch_backend(name, INTERPRETER_SHAPES[0], device)
    assert list(case.find_errors(results)) == []
    for index, tensor in enumerate(results):
        values = tensor.double().flatten()
        argmax, argmin = values.abs().argmax(), values.abs().argmin()
        largest, smallest = values[argmax].item(), values[argmin].item()
        errors = [(argmax, 0), (argmax, -largest), (argmax, 0.7 * largest)]
        errors.append((argmin, smallest + (-0.1 if smallest > 0 else 0.1) * abs(largest)))
        if tensor.is_floating_point():
            errors.append((-1, torch.nan))
        if tensor.itemsize > 1:
            errors.append((0, torch.inf))
        for flat_index, value in errors:
            corrupted = list(results)
            corrupted[index] = replace_element(tensor, flat_index, value)
            (message,) = case.find_errors(corrupted)
            assert message.startswith(f"{case.labels[index]} is wrong in 1 of")


@pytest.mark.parametrize("name", ALL_WORKLOADS)
def test_find_errors_accepts_rounding_at_large_width(name, device):
    case, results = run_torch_backend(name, GPU_SHAPES[1], device)
    assert list(case.find_errors(results)) == []


def test_find_errors_limits_fraction_of_off_by_one_values(device):
    case, (values, scales) = run_torch_backend("quantize_token", INTERPRETER_SHAPES[0], device)
    shifted = values - values.sign()
    assert list(case.find_errors([replace_element(values, 0, shifted[0, 0].item()), scales])) == []
    (message,) = case.find_errors([shifted, scales])
    assert "round the other way" in message


def test_find_errors_reports_wrong_shape_and_dtype(device):
    case, (output, gradient) = run_torch_backend("scale", INTERPRETER_SHAPES[0], device)
    shape_message, dtype_message = case.find_errors([output[None], gradient.float()])
    assert "[1, 5, 128]" in shape_message and "got torch.float32" in dtype_message
