"""Each benchmark section runs and is reported correctly. No test asserts a measured time."""

import functools
import json
import os
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
import torch

from benchmarks import code, cpu, gpu_run, host, modules, patching, report, results, survey
from benchmarks.__main__ import run_case
from triton_ops.benchmark import architectures, baselines, functions, timing, training
from triton_ops.benchmark.report import format_progress
from triton_ops.cli import bench
from triton_ops.cli.main import main

pytestmark = pytest.mark.compiled

SETUP = {"GPU": "Some GPU"}


@pytest.fixture(autouse=True)
def _disable_codegen_and_gpu(monkeypatch):
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def test_host_section_reports_ratio_to_baseline():
    (row,) = host.measure_case("gated_silu", timing.TRAINING, n_calls=1, n_rounds=1)
    assert row["ours / torch.compile"] == row["ours"] / row["torch.compile"]


def test_modules_section_times_eager_and_compiled():
    (row,) = modules.measure_case("patched MLP", timing.TRAINING, n_calls=1, n_rounds=1)
    assert row["ours"] > 0 and row["ours, compiled"] > 0


def test_bench_command_times_and_plots_each_model_pass(monkeypatch, driver, tmp_path):
    pytest.importorskip("transformers")
    sizes = {"model_type": "gpt2", "n_embd": 32, "n_layer": 1, "n_head": 2, "vocab_size": 100}
    monkeypatch.setitem(architectures.PRESETS, "gpt2", sizes)
    monkeypatch.setattr(bench, "has_gpu", lambda: True)
    monkeypatch.setattr(torch, "compile", lambda model: model)
    file_options = [f"--json={tmp_path / 'a.json'}", f"--plot={tmp_path / 'a.png'}"]
    with driver.record_launches() as records:
        main(["bench", "--model=gpt2", "--tokens", "1", "4", *file_options])
    rows = json.loads((tmp_path / "a.json").read_bytes())["rows"]
    passes = [row["pass"] for row in rows if row["contender"] == "ours"]
    assert passes == ["decoding", "forward", "training"]
    assert all(row["tokens/s"] == pytest.approx(1000 * row["tokens"] / row["ms"]) for row in rows)
    assert sum(record.binary.name == "bias_act_backward" for record in records) == 18
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_bench_command_reports_slowdown_and_speedup(monkeypatch, capsys, tmp_path):
    times = iter([1, 4, 2, 8, 16, 6, 3])  # a copy, ours and 3 baselines; then eager and our layer
    monkeypatch.setattr(timing, "measure_gpu_time", lambda steps, device: float(next(times)))
    monkeypatch.setattr(
        baselines, "get_liger_baseline", lambda name: baselines.EAGER_BASELINES[name]
    )
    with pytest.raises(SystemExit, match="needs a GPU"):
        main(command := ["bench", "--ops", "quantize_token", "w4a16", "--shapes", "2x128"])
    monkeypatch.setattr(bench, "has_gpu", lambda: True)
    main([*command, f"--plot={tmp_path / 'a.png'}"])
    lines = capsys.readouterr().out.splitlines()[1:5]
    headings, _, ours, layer = ([cell.strip() for cell in line.split("|")] for line in lines)
    assert [ours[headings.index(name)] for name in ("% of copy", "speedup")] == ["25.0", "0.50"]
    assert layer[headings.index("speedup")] == "2.00" and max(map(len, lines)) <= 100


TINY_LLAMA = {
    "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1,
    "vocab_size": 2048,
}  # fmt: skip


def test_patching_section_counts_fewer_launches_and_bytes(monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.setitem(training.MODELS, "llama", TINY_LLAMA)
    unpatched, patched, no_logits = patching.measure_case("llama", n_tokens=4096)
    assert all(patched[name] < unpatched[name] for name in ("launches", "GB moved"))
    logits_gb = 4096 * 2048 * 2 / 1e9
    assert no_logits["peak GB"] + logits_gb < patched["peak GB"] < unpatched["peak GB"] - logits_gb


def test_training_section_times_a_step_with_the_fused_loss(monkeypatch, driver):
    pytest.importorskip("transformers")
    monkeypatch.setitem(training.MODELS, "llama", TINY_LLAMA)
    monkeypatch.setattr(torch, "compile", lambda model: model)
    with driver.record_launches() as records:
        rows = list(training.measure_case("llama", n_tokens=8, n_rounds=1))
    assert [row["contender"] for row in rows if row["ms"] > 0] == ["eager", "ours", "torch.compile"]
    assert "cross_entropy_rows" in [record.binary.name for record in records]


@pytest.mark.parametrize("name", ["rotary_embedding", "cross_entropy"])
def test_code_section_counts_instructions_for_other_tilings(name):
    counts = [row["instructions per element at 4096"] for row in code.measure_case(name, [4096])]
    assert len(counts) == 2 and all(2 < count < 50 for count in counts)


def test_code_section_counts_launches_per_pass():
    rows = list(code.measure_case("bias_gelu", widths=[4096]))
    assert [(row["pass"], row["launches"]) for row in rows] == [("forward", 1), ("backward", 2)]


def test_cpu_section_reports_ratio_per_input():
    (row,) = cpu.measure_case("scale", timing.INFERENCE, n_rounds=1)
    assert len(row) == 2 + len(cpu.INPUTS) and row["float32, 8 x 768"] > 0


def test_survey_section_counts_traffic_and_ranks_worst_first():
    single_pass, multi_pass = (
        next(survey.measure_case("rms_norm", 64, n_cols, "bfloat16", view))
        for n_cols, view in ((2**15, "contiguous"), (2**16, "misaligned"))
    )
    assert single_pass["bytes / least"] == 1
    assert (single_pass["load bytes"], multi_pass["load bytes"]) == (16, 2)
    assert multi_pass["bytes / least"] == (3 * 64 + 1) / (2 * 64 + 1)  # x is read twice
    summary = report.summarize_survey([single_pass, single_pass, multi_pass])
    worst = {row["statistics"]: row["worst"] for row in summary}
    assert worst["load bytes"] == "2 (rms_norm forward, 64 x 65536 bfloat16 misaligned)"


# In 2 microseconds: 3 tensors of 2000 bytes forward, and 5 more backward.
@pytest.mark.parametrize(("mode", "bandwidth"), [(timing.INFERENCE, 3), (timing.TRAINING, 8)])
def test_gpu_section_reports_bandwidth_and_baseline_error(mode, bandwidth, monkeypatch):
    monkeypatch.setattr(
        timing, "measure_gpu_time", lambda steps, device: 2 * len([s() for s in steps])
    )
    monkeypatch.setattr(baselines, "get_liger_baseline", lambda name: lambda **tensors: 1 / 0)
    rows = {row["contender"]: row for row in functions.measure_case("gated_silu", mode, 10, 100)}
    assert rows.pop("Liger")["error"].startswith("ZeroDivisionError")
    assert [row["GB/s"] for row in rows.values()] == [bandwidth] * 4
    if mode == timing.TRAINING:
        assert (rows["ours"]["saved MB"], rows["eager"]["saved MB"]) == (0.004, 0.006)


def test_run_case_saves_error_and_keeps_other_cases(tmp_path):
    section = SimpleNamespace(measure_case=lambda name, n: [{"workload": name, "ratio": 1 / n}])
    path = tmp_path / "results.json"
    for n in (2, 0, 4):
        run_case(section, ("a", n), results.Recorder(path, "gpu", SETUP))
    rows = results.get_rows(results.read_results(path)["gpu"])
    assert [row.get("ratio") for row in rows] == [0.5, None, 0.25]
    assert "ZeroDivisionError" in rows[1]["error"]
    assert results.Recorder(path, "gpu", {"GPU": "Another"}).cases == {}


def test_update_page_shows_lowest_speedup(tmp_path):
    pytest.importorskip("matplotlib")
    recorder = results.Recorder(tmp_path / "some_gpu.json", "gpu", SETUP)
    for n_rows, times in ((1, {"ours": 2.0, "eager": 8.0}), (8192, {"ours": 50.0, "Liger": 40.0})):
        case = {"workload": "a", "pass": "forward", "rows": n_rows, "columns": 4096}
        rows = [
            {**case, "contender": name, "GPU us": t, "wall us": t, "% of copy": 4000 / t}
            for name, t in times.items()
        ]
        recorder.save(str(n_rows), rows)
    page = report.update_page("top <!-- gpu -->old<!-- end --> bottom", tmp_path, tmp_path)
    assert "| a | forward | 80.0 | 0.80 (Liger, 8192 x 4096) | 4.00 (eager, 1 x 4096) |" in page
    assert "old" not in page and page.startswith("top") and page.endswith("bottom")
    assert (tmp_path / "some_gpu.png").read_bytes().startswith(b"\x89PNG")


def test_update_page_rejects_dry_run_results(tmp_path):
    results.Recorder(tmp_path / "a.json", "gpu", {"GPU": results.DRY_RUN_DEVICE}).save("case", [])
    with pytest.raises(ValueError, match="dry run"):
        report.update_page("", tmp_path)


def test_performance_page_matches_saved_results():
    page = report.PAGE_PATH.read_text(encoding="utf-8")
    assert report.update_page(page, results.RESULTS_DIRECTORY) == page


def test_run_module_kills_command_at_deadline(tmp_path, monkeypatch):
    (tmp_path / "hang.py").write_text("import os, time; print(os.getpid()); time.sleep(600)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    stage = gpu_run.Stage("tests", tmp_path, dry_run=True)
    stage.deadline = time.monotonic() + 1.5
    assert not stage.run_module("hang")
    assert "timed out" in stage.log_path.read_text()
    with pytest.raises(ProcessLookupError):
        os.kill(int(stage.log_path.read_text().splitlines()[1]), 0)


def test_recorder_retries_interrupted_case_once(tmp_path):
    def raise_interrupt(name):
        raise KeyboardInterrupt

    for is_finished in (False, True):
        recorder = results.Recorder(tmp_path / "results.json", "gpu", SETUP)
        with pytest.raises(KeyboardInterrupt):
            run_case(SimpleNamespace(measure_case=raise_interrupt), ("a",), recorder)
        assert recorder.is_finished("a") == is_finished


@pytest.mark.parametrize(("n_reached", "status"), [(2, "is unfinished"), (9, "passed")])
def test_stage_passes_only_when_complete(n_reached, status, tmp_path, monkeypatch):
    (tmp_path / "some.py").write_text(f"print({format_progress('tune', n_reached, 9)!r})")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    stage = gpu_run.Stage("tune", tmp_path, dry_run=True)
    assert stage.describe_status(stage.run_module("some")).startswith(status)


def test_progress_plugin_resumes_and_survives_worker_crash(tmp_path):
    (tmp_path / "conftest.py").write_text(
        "from tests.selection import ProgressRecorder\n"
        "def pytest_configure(config):\n"
        "    config.option.progress = config.rootpath / 'progress'\n"
        "    config.pluginmanager.register(ProgressRecorder(config))\n"
    )
    (tmp_path / "test_some.py").write_text(
        "import os\ndef test_first(): pass\ndef test_crash(): os._exit(1)\ndef test_last(): pass\n"
    )
    environment = {**os.environ, "PYTHONPATH": str(gpu_run.ROOT)}
    for options in (["-k", "first"], ["-n1", "--dist=load"]):
        subprocess.run([sys.executable, "-m", "pytest", *options], cwd=tmp_path, env=environment)
    records = [json.loads(line) for line in (tmp_path / "progress").read_text().splitlines()]
    actual = [(record["test"][19:], record["outcome"]) for record in records if "test" in record]
    assert actual == [("first", "passed"), ("crash", "failed"), ("last", "passed")]
