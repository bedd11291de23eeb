"""Candidates are compiled and filtered without a GPU, and a launch uses a table's config."""

import pytest
import torch

import triton_ops
from triton_ops.cli.main import main
from triton_ops.runtime import configs, tables
from triton_ops.runtime.config_types import Config
from triton_ops.runtime.plans import clear_plan_caches
from triton_ops.tuning import sweep
from triton_ops.tuning.calls import record_calls
from triton_ops.tuning.precompile import compile_candidate

pytestmark = pytest.mark.compiled

SPILLING_CONFIG = Config(tile_bytes=32768, max_row_bytes=32768, num_warps=1)


def record_single_job(function, *shape):
    with record_calls(launch=False) as calls:
        function(torch.empty(shape, dtype=torch.bfloat16))
    (job,) = sweep.make_jobs(calls)
    return job


def test_tune_command_with_target_only_compiles(tables_directory, monkeypatch, capsys):
    monkeypatch.setattr(Config, "list_candidates", lambda self: [self, SPILLING_CONFIG])
    monkeypatch.setattr("triton_ops.tuning.precompile.count_workers", lambda: 1)
    main(["tune", "--target=sm_90", "--ops=gated_silu", "--shapes=64x16384", "--forward-only"])
    lines = capsys.readouterr().out.splitlines()[2:]
    default, spilling = ([cell.strip() for cell in line.split("|")[-4:-1]] for line in lines)
    assert default == ["0", "16", "the default"]
    assert int(spilling[0]) > 0 and spilling[2] == "spills"
    assert list(tables_directory.iterdir()) == []


def test_filter_compiled_candidates_drops_spills_errors_and_duplicates():
    job = record_single_job(lambda x: triton_ops.gated_act(x, x), 64, 16384)
    default = job.candidates[0]
    duplicate = default._replace(programs_per_multiprocessor=1)
    invalid, distinct = default._replace(num_warps=3), default._replace(num_warps=8)
    job = job._replace(candidates=[default, SPILLING_CONFIG, duplicate, invalid, distinct])
    results = [compile_candidate(job.call, job.tuning_key, config) for config in job.candidates]
    assert sweep._filter_compiled_candidates(job, results) == [default, distinct]


def test_compile_candidate_reads_amd_registers(driver):
    driver.set_current_device("gfx942")
    job = record_single_job(triton_ops.fused_bias_act, 64, 4096)
    result = compile_candidate(job.call, job.tuning_key, job.candidates[0])
    assert 8 <= result.registers <= 128 and result.spilled_bytes == 0


@pytest.mark.parametrize(("arch", "num_warps"), [("sm_90", 2), ("sm_80", 4)])
def test_table_entry_applies_only_to_its_arch(arch, num_warps, tables_directory, driver):
    job = record_single_job(lambda x: triton_ops.rms_norm(x, 512), 8, 512)
    entry = {**job.make_key_fields(), "config": {"num_warps": 2}, "source": {"kind": "untimed"}}
    tables.merge_entries(tables_directory / "custom.json", [entry])
    configs.load_index.cache_clear()
    clear_plan_caches()
    driver.set_current_device(arch)
    with driver.record_launches() as records:
        triton_ops.rms_norm(torch.empty(300, 256, dtype=torch.bfloat16), 256)
    assert records[0].metadata[0] == num_warps
