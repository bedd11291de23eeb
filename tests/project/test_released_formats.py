"""Files written by earlier releases still load. data/README.md lists their source commits."""

import json
from pathlib import Path

import pytest
import torch
from torch.export.passes import move_to_device_pass

from triton_ops import Quant
from triton_ops.nn import Int8Linear

DATA_DIRECTORY = Path(__file__).parents[1] / "data"


def test_export_load_runs_released_program(backend, device):
    extra_files = {"expected.json": ""}
    program = torch.export.load(DATA_DIRECTORY / "released_program.pt2", extra_files=extra_files)
    (x,), _ = program.example_inputs
    actual = move_to_device_pass(program, device).module()(x.to(device))
    expected = [torch.tensor(values) for values in json.loads(extra_files["expected.json"])]
    torch.testing.assert_close([output.cpu() for output in actual], expected)


@pytest.mark.parametrize("name", ["plain", "fed", "static"])
def test_int8_linear_loads_released_state_dict(name, backend, device):
    saved = torch.load(DATA_DIRECTORY / "released_int8_linear.pt", map_location=device)
    layer = Int8Linear(12, 20)
    if name != "plain":
        quant = Quant(per="tensor", scales=torch.ones(())) if name == "static" else None
        layer = Int8Linear(12, 20, act_method="swiglu", quant=quant).feed(Int8Linear(10, 6))
    layer.to(device).load_state_dict(saved[name]["state"])
    torch.testing.assert_close(layer(saved["x"]), saved[name]["out"])
