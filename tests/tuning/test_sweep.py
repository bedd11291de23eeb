"""End-to-end tests of the sweep, and the correctness of every candidate config."""

import pytest
import torch

import triton_ops
from triton_ops.benchmark.workloads import WORKLOADS
from triton_ops.cli.main import main
from triton_ops.runtime import configs, tables
from triton_ops.runtime.config_types import Config, RowConfig
from triton_ops.tuning.calls import record_calls

from ..cases import CASES
from ..compare import assert_matches_oracle
from ..views import make_transposed_view

sweep = pytest.importorskip("triton_ops.tuning.sweep", exc_type=ImportError)
pytestmark = pytest.mark.usefixtures("launches", "tables_directory")
OPTIONS = ["--ops", "gated_silu", "--shapes", "4x64"]


@pytest.fixture
def two_candidates(monkeypatch):
    """Limit each `Config` to two candidates, and report the second as twice as fast."""
    time_candidates = sweep._time_candidates

    def make_fake_samples(*args):
        return {config: [config.num_warps] * 2 for config in time_candidates(*args)}

    monkeypatch.setattr(Config, "list_candidates", lambda self: [self, self._replace(num_warps=2)])
    monkeypatch.setattr(sweep, "N_RETIMING_ROUNDS", 2)
    monkeypatch.setattr(sweep, "_time_candidates", make_fake_samples)


def read_entries(directory):
    return [entry for path in directory.glob("*.json") for entry in tables.read_table(path)]


@pytest.mark.parametrize(
    ("kernel", "default_key", "name", "shape"),
    [
        ("bias_act_forward", "small", "packed_all_operands", (2, 1025)),
        ("bias_act_forward", "large", "bias_gelu", (9, 1025)),
        ("bias_act_forward", "transposed", "bias_gelu", (70, 33)),
        ("bias_act_forward_rows", "any", "bias_gelu", (3, 1025)),
        ("bias_act_backward", "no_sums", "gated_act", (3, 1025)),
        ("bias_act_backward", "one_sum", "bias_gelu", (37, 65)),
        ("bias_act_backward", "several_sums", "all_operands", (37, 17)),
        ("bias_act_backward", "transposed", "bias_gelu", (70, 33)),
        ("norm_forward", "any", "add_layer_norm", (3, 1025)),
        ("norm_backward", "any", "with_stats", (9, 520)),
        ("norm_backward_columns", "any", "rms_norm", (37, 65)),
        ("broadcast_map", "small", "mul_tanh_column", (3, 1025)),
        ("broadcast_map", "large", "gelu_add_row", (9, 1025)),
        ("broadcast_map", "sums", "gelu_add_row", (37, 65)),
        ("add_partial_sums", "any", "bias_gelu", (70, 33)),
    ],
)
def test_every_candidate_matches_reference(kernel, default_key, name, shape, device, pytestconfig):
    n_rows, n_cols = shape
    n_rows *= 70 if pytestconfig.option.tier != "interpreter" and default_key == "large" else 1
    tensors = CASES[name].make_tensors(device, (n_rows,), n_cols)
    if kernel == "norm_backward_columns":  # also used for narrow rows if the input needs no grad
        tensors["input"].requires_grad_(False)
    if default_key == "transposed":
        tensors = {key: make_transposed_view(t) for key, t in tensors.items()}
    if kernel.endswith("forward") or default_key in ("small", "large"):
        tensors = {key: t.detach() for key, t in tensors.items()}
    with record_calls() as calls:
        assert_matches_oracle(CASES[name], tensors)
        if kernel.endswith("rows"):
            triton_ops.fused_bias_act(**tensors, quant=triton_ops.Quant())
    job = next(job for job in sweep.make_jobs(calls) if job.tuning_key[:2] == (kernel, default_key))
    assert len(job.candidates) > 3
    assert sweep.filter_correct_candidates(job, job.candidates) == job.candidates


def test_filter_correct_candidates_detects_missed_write(device, monkeypatch):
    with record_calls() as calls:
        triton_ops.fused_bias_act(torch.randn(3, 1032, device=device))
    (job,) = sweep.make_jobs(calls)
    monkeypatch.setattr("triton_ops.ops.bias_act.plan.cdiv", lambda n, d: max(n // d, 1))
    assert sweep.filter_correct_candidates(job, job.candidates[:1]) == []


def test_select_fastest_keeps_default_within_noise():
    assert sweep.select_fastest({"default": [10, 10, 10.1], "other": [9, 9, 9.1]}) == "other"
    assert sweep.select_fastest({"default": [9, 10, 11], "other": [8, 9, 10]}) == "default"
    assert sweep.select_fastest({"default": [10, 10, 10], "other": [9.9, 9.9, 9.9]}) == "default"


@pytest.mark.not_emulated
def test_autotune_tunes_recorded_calls(two_candidates, tables_directory, device):
    case = CASES["bias_gelu"]
    tensors = case.make_tensors(device, (5,), 64)
    case(**tensors)  # a call with a cached plan must still be recorded
    with triton_ops.autotune() as rows:
        assert_matches_oracle(case, tensors)
        assert read_entries(tables_directory) == []
        random_state = torch.get_rng_state()
    assert torch.equal(random_state, torch.get_rng_state())
    assert [(row["kernel"], row["sizes"], row["speed-up"]) for row in rows] == [
        ("bias_act_backward", "8 x 64", 2),
        ("bias_act_forward", "8 x 64", 2),
    ]
    with record_calls() as calls:
        assert_matches_oracle(case, tensors)
    assert {c.config.num_warps for call in calls for c in call.choose_configs().values()} == {2}
    if device == "cpu":  # a GPU never uses the interpreter's entries
        assert {entry["arch"] for entry in read_entries(tables_directory)} == {"interpreter"}
        (tuning_key,) = next(iter(calls)).list_tuning_keys()
        assert configs.choose_config(tuning_key, "sm_90", bool).config.num_warps == 4


def test_autotune_saves_nothing_after_error_or_without_calls(tables_directory, device):
    with pytest.raises(KeyError), triton_ops.autotune():
        triton_ops.fused_bias_act(torch.ones(4, device=device))
        raise KeyError
    with pytest.warns(UserWarning, match="no call"), triton_ops.autotune():
        pass
    assert read_entries(tables_directory) == []


def test_norm_forward_tuning_key_omits_row_count(device):
    with record_calls(launch=False) as calls:
        for n_rows in (1, 5000):
            triton_ops.layer_norm(torch.empty(n_rows, 64, device=device), 64)
    assert [job.tuning_key.sizes for job in sweep.make_jobs(calls)] == [{"n_cols": 64}]


@pytest.mark.not_emulated
def test_tune_command_respects_budget_and_resumes(two_candidates, tables_directory, capsys):
    main(["tune", *OPTIONS, "--budget", "0"])
    assert capsys.readouterr().out.count("not reached") == 2
    main(["tune", *OPTIONS, "--forward-only"])
    forward_entries = read_entries(tables_directory)
    main(["tune", *OPTIONS])
    assert capsys.readouterr().out.count("already tuned") == 1
    assert len(forward_entries) == 1 and read_entries(tables_directory)[1:] == forward_entries
    main(["configs", "--ops", "gated_silu", "--shapes", "8x64"])
    assert capsys.readouterr().out.count("timed at {'n_rows': 4, 'n_cols': 64} in") == 2


@pytest.mark.not_emulated
def test_tune_command_continues_after_failure(
    two_candidates, tables_directory, monkeypatch, capsys
):
    run_job = sweep._run_job

    def fail_forward_job(job, candidates):
        return run_job(job, candidates) if "backward" in job.tuning_key.kernel else 1 / 0

    monkeypatch.setattr(sweep, "_run_job", fail_forward_job)
    with pytest.raises(SystemExit, match="1"):
        main(["tune", *OPTIONS])
    assert "failed: ZeroDivisionError" in capsys.readouterr().out
    assert [entry["kernel"] for entry in read_entries(tables_directory)] == ["bias_act_backward"]


@pytest.mark.not_emulated
def test_tune_command_rejects_corrupt_table(two_candidates, tables_directory):
    main(["tune", *OPTIONS, "--forward-only"])
    (path,) = tables_directory.glob("*.json")
    path.write_text("{")
    with pytest.warns(UserWarning), pytest.raises(SystemExit, match=path.name):
        configs.load_index.cache_clear()
        main(["tune", *OPTIONS])
    assert path.read_text() == "{"


@pytest.mark.parametrize("name", WORKLOADS)
def test_default_configs_match_reference_for_every_workload(name, device):
    workload = WORKLOADS[name]
    with record_calls(launch=False) as calls:
        outputs, tensors = workload.run_forward(
            4, 128, torch.bfloat16, device, workload.has_backward
        )
        workload.run_backward(outputs, tensors)
    jobs = sweep.make_jobs(calls)
    assert jobs
    for job in jobs:
        assert sweep.filter_correct_candidates(job, job.candidates[:1]) == job.candidates[:1]


@pytest.mark.not_emulated
def test_autotune_supports_int8_linear(two_candidates, device, monkeypatch):
    monkeypatch.setattr(RowConfig, "list_candidates", lambda self: [self])
    layer = triton_ops.nn.Int8Linear.from_linear(torch.nn.Linear(8, 8, device=device))
    with triton_ops.autotune() as rows:
        layer(torch.randn(3, 8, device=device))
    assert [row["wrong"] for row in rows] == [0, 0]
