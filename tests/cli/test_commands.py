"""Argument parsing and validation in the `triton-ops` command: models, shapes, counts and paths."""

import json

import pytest
import torch

import triton_ops
from triton_ops.benchmark import architectures
from triton_ops.cli import parsing
from triton_ops.cli.main import main
from triton_ops.runtime import configs, tables
from triton_ops.tuning import model_calls
from triton_ops.tuning.calls import record_calls

from ..tiny_models import build_tiny_model, make_tokens

sweep = pytest.importorskip("triton_ops.tuning.sweep", exc_type=ImportError)
pytestmark = pytest.mark.not_emulated


@pytest.mark.parametrize(
    ("model_type", "scheme"),
    [("llama", "w8a8"), ("llama", None), ("gpt2", "w4a16"), ("bert", None)],
)
def test_record_model_calls_matches_real_model(model_type, scheme, launches, device, tmp_path):
    model = build_tiny_model(model_type, torch.bfloat16).base_model.to(device)
    model.config.save_pretrained(tmp_path)
    with triton_ops.backend("torch"):
        model = triton_ops.quantize_model(model, scheme) if scheme else triton_ops.patch(model)
    with record_calls(launch=False) as expected, torch.no_grad():
        for n_tokens in (1, 60):
            model(make_tokens(1, n_tokens, device=device))
    target = torch.empty(0, device=device).device
    actual = model_calls.record_model_calls(
        str(tmp_path), scheme, [1, 60], torch.bfloat16, target, False
    )
    assert actual == expected and not launches


def test_make_jobs_sorts_by_cost_and_keeps_extreme_sizes(launches, device):
    with record_calls(launch=False) as calls:
        for n_rows in (1, 8192, 64):
            triton_ops.rms_norm(torch.empty(n_rows, 4096, device=device), 4096)
        for _ in range(100):
            triton_ops.gated_act(x := torch.empty(2, 64, device=device), x)
        triton_ops.scale(x, 2)
    jobs = sweep.make_jobs(calls)
    assert [job.describe()["function"] for job in jobs] == ["gated_act", "rms_norm", "scale"]
    timed_calls = jobs[1].smallest_call, jobs[1].call
    assert [call.tensor_metadata[0].shape[0] for call in timed_calls] == [1, 8192]


def test_parsers_accept_common_spellings():
    for text in ("half", "FP16", "torch.float16"):
        assert parsing.parse_dtype(text) == torch.float16
    assert parsing.parse_dtype("bf16") == torch.bfloat16
    for text in ("sm90", "SM_90", "sm_90a"):
        assert parsing.parse_target(text) == "sm_90"
    for text in ("sm_75", "sm_120", "gfx90a", "gfx1100"):
        assert parsing.parse_target(text) == text
    for text in ("4096,4096", "8x512x4096", "4,1024,4096"):
        assert parsing.parse_shape(text) == (4096, 4096)


def test_version_option_prints_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out.startswith("triton-ops ")


def test_tune_command_reports_errors_before_timing(tables_directory, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sweep, "_run_job", None)
    (tmp_path / "file").touch()
    for arguments, message in [
        (["--ops=w4a16", "--shapes=1x100"], "nothing matched"),
        (
            ["--ops=scale", "--shapes=1x8", f"--config-dir={tmp_path / 'file/tables'}"],
            "Not a directory",
        ),
        (["--shapes=1x8", "--scheme=fp8"], "cannot be used with --shapes"),
        (["--model=gpt2", "--ops=scale"], "cannot be used with --model"),
    ]:
        with pytest.raises(SystemExit, match=message):
            main(["tune", *arguments])
    main(
        ["tune", "--ops=scale", "--shapes=1x8", "--budget=0", f"--config-dir={tmp_path / 'other'}"]
    )
    assert "Calls will not read them" in capsys.readouterr().out


def run_command(capsys, *arguments):
    main([str(argument) for argument in arguments])
    return capsys.readouterr().out


@pytest.mark.parametrize(
    ("command", "option", "text"),
    [
        *(
            ("configs", "--shapes", text)
            for text in ("8,192x256", "64x256,1x256", "8,192,256", "0x8", "4096", "4kx8")
        ),
        ("configs", "--shapes", f"{2**40}x{2**40}"),
        *(("configs", "--tokens", text) for text in ("1,024", "0", "1.5", "9" * 30)),
        *(("tune", "--budget", text) for text in ("-1", "nan", "10m")),
        *(("configs", "--target", text) for text in ("sm_70", "sm_99", "gfx000", "h100")),
        *(("configs", "--model", text) for text in ("", "./missing_model")),
        ("configs", "--dtypes", "int8"),
        ("tune", "--config-dir", ""),
        ("bench", "--json", ""),
        ("bench", "--plot", "times"),
    ],
)
def test_main_rejects_invalid_value_and_names_option(command, option, text, capsys):
    with pytest.raises(SystemExit, match="2"):
        main([command, f"{option}={text}"])
    error = capsys.readouterr().err.splitlines()[-1]
    assert f"argument {option}: expected" in error and repr(text) in error


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("tune --preset=gpt2 --ops=scale --scheme=fp8", "--scheme has no effect with --ops"),
        ("tune --shapes=1x8 --target=sm_90 --force", "--force has no effect"),
        ("tune --shapes=1x8 --target=sm_90 --config-dir=tables", "--config-dir has no effect"),
        ("bench --shapes=1x8 --json=a.png --plot=./a.png", "must be different files"),
        (f"configs --ops=scale --shapes={2**31}x{2**30}", f"scale cannot run at {2**31}x"),
    ],
)
def test_main_rejects_option_without_effect(arguments, message):
    with pytest.raises(SystemExit, match=message):
        main(arguments.split())


def test_repeated_option_extends_list_and_never_replaces_value(capsys):
    repeated = "--ops scale --ops rms_norm --shapes 1x8 --shapes 1x64 --dtypes bf16 --dtypes fp16"
    combined = "--ops scale rms_norm --shapes 1x8 1x64 --dtypes bf16 fp16"
    expected = run_command(capsys, "configs", *combined.split())
    assert run_command(capsys, "configs", *repeated.split()) == expected
    with pytest.raises(SystemExit, match="2"):
        main(["configs", "--model=gpt2", "--model=bert"])
    assert "argument --model: takes one value" in capsys.readouterr().err


def test_configs_command_reports_unsupported_width(capsys):
    main(["configs", "--ops", "scale", "w4a16", "--shapes", "1x100"])
    assert "skipping --ops w4a16 at width 100" in capsys.readouterr().err


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_configs_command_accepts_every_float_dtype(dtype, capsys):
    assert dtype in run_command(capsys, "configs", "--shapes=2x128", f"--dtypes={dtype}")


def test_path_parsers_expand_home_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert parsing.parse_plot_path("~/times.png") == tmp_path / "times.png"
    assert parsing.parse_model("~") == str(tmp_path)


def test_parse_model_rejects_preset_that_shadows_directory(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "llama").mkdir()
    (tmp_path / "llama/config.json").touch()
    with pytest.raises(SystemExit, match="2"):
        main(["configs", "--model=llama"])
    assert "write ./llama" in capsys.readouterr().err
    assert parsing.parse_model("./llama") == str(tmp_path / "llama")


def save_quantized_model(directory, scheme, **options):
    pytest.importorskip("compressed_tensors")
    with triton_ops.backend("torch"):
        model = triton_ops.quantize_model(build_tiny_model("llama"), scheme, **options)
        model.save_pretrained(directory)


@pytest.mark.parametrize("scheme", ["w8a8", "fp8", "w8a16", "w4a16", "w4a16_asym"])
def test_model_option_uses_checkpoint_scheme(scheme, tmp_path, capsys):
    build_tiny_model("llama").config.save_pretrained(tmp_path / "float")
    save_quantized_model(tmp_path / "quantized", scheme)
    command = "configs", "--tokens=1", "--model"
    expected = run_command(capsys, *command, tmp_path / "float", "--scheme", scheme)
    assert run_command(capsys, *command, tmp_path / "quantized") == expected


def test_read_checkpoint_scheme_keeps_group_size(tmp_path):
    save_quantized_model(tmp_path, "w4a16", group_size=32)
    assert architectures.read_checkpoint_scheme(str(tmp_path)).group_size == 32
    path = tmp_path / "config.json"
    path.write_text(path.read_text().replace("quantization_config", "compression_config"))
    assert architectures.read_checkpoint_scheme(str(tmp_path)).group_size == 32


@pytest.mark.parametrize(
    ("old_text", "new_text", "message"),
    [
        ('"compressed-tensors"', '"awq"', "quant_method='awq'"),
        (
            '"group_size": 128, "num_bits": 4, "strategy": "group"',
            '"num_bits": 8, "strategy": "tensor"',
            "block_rows=0",
        ),
    ],
)
def test_unsupported_checkpoint_requires_scheme(old_text, new_text, message, tmp_path, capsys):
    save_quantized_model(tmp_path, "w4a16")
    path = tmp_path / "config.json"
    path.write_text(
        json.dumps(json.loads(path.read_text()), sort_keys=True).replace(old_text, new_text)
    )
    command = "configs", "--tokens=1", f"--model={tmp_path}"
    with pytest.raises(SystemExit, match=f"{message}.*--scheme"):
        main(command)
    assert "linear_few_rows" in run_command(capsys, *command, "--scheme=w4a16")


@pytest.mark.parametrize("budget_seconds", [-1, float("nan"), "60"])
def test_autotune_rejects_invalid_budget_on_entry(budget_seconds):
    with pytest.raises((ValueError, TypeError), match="budget_seconds"):
        triton_ops.autotune(budget_seconds).__enter__()


def test_configs_command_explains_unused_entries(tables_directory, launches, device, capsys):
    with record_calls(launch=False) as calls:
        x = torch.empty(8, 4096, dtype=torch.bfloat16, device=device)
        triton_ops.rms_norm(x, 4096, x[0])
    (job,) = sweep.make_jobs(calls)
    entry = {
        "kernel": "norm_forward",
        "variant": "any rms x weight",
        "dtype": "bfloat16",
        "arch": job.call.device_info.arch,
        "sizes": {"n_cols": 4096},
        "config": {"num_warps": 8},
        "source": {"kind": "untimed"},
    }
    changes = {
        "used": {},
        "unused: arch is gfx942": {"arch": "gfx942"},
        "unused: no call runs the kernel": {"kernel": "norm_backward"},
        "unused: no call of norm_forward has the dtype 'float16'": {"dtype": "float16"},
        "unused: no call of norm_forward has the variant 'any rsm'": {"variant": "any rsm"},
        "unused: no call's sizes": {"sizes": {"n_cols": 64}},
        "unused: another entry is nearer": {"sizes": {"n_cols": 2048}},
    }
    tables.merge_entries(
        tables_directory / "custom.json", [entry | change for change in changes.values()]
    )
    configs.load_index.cache_clear()
    command = "configs --ops=rms_norm --shapes=8x4096 --forward-only"
    output = run_command(capsys, *command.split())
    assert "| any rms x weight " in output
    for explanation in changes:
        assert f"custom.json: 1 entry {explanation}" in output
